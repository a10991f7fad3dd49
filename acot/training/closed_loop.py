"""Closed-loop evaluation of a run's checkpoints, on scenes that neither recording nor `acot eval` uses."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch

from acot import __version__
from acot.checkpoints.manifest import Manifest, get_checkpoint_directory, read_manifest
from acot.checkpoints.selection import select_embodiment
from acot.config import TrainConfig
from acot.config.train import EVAL_SCENE_KEYS
from acot.envs.pool import PoolConfig, SimulatorPool
from acot.envs.protocol import Scene, SceneSplit
from acot.envs.schedule import schedule_episodes, select_tasks
from acot.errors import AcotError, ConfigError
from acot.evaluation.closed_loop import run_episodes
from acot.evaluation.summary import Outcome
from acot.policies.network_policy import NetworkPolicy, load_policy
from acot.training.checkpointing import add_validation_metrics
from acot.training.memory import release_cached_memory
from acot.training.metrics import MetricsLogger
from acot.training.result import format_success
from acot.training.train_state import TrainState
from acot.types import Policy, ProgressCallback, ignore_progress
from acot.utils.filesystem import write_text
from acot.utils.signals import PREEMPTION_SIGNALS, STOP_SIGNALS, abort_on_signals

logger = logging.getLogger(__name__)

SCENE_SEED = 0  # Not train.seed, so that all runs are paired by scene.


class _FirstPlanReached(Exception):
    """Ends the check of a suite, once a policy has accepted its first observations."""


class _ProbeSampler:
    """A `Sampler` for a network that has no weights yet."""

    device, precision, flow_steps = "cpu", "float32", 1

    def sample(self, *_: Any, **__: Any) -> NoReturn:
        raise _FirstPlanReached

    def warm_up(self, requests: int = 1, samples: int = 1) -> None:
        """There is nothing to compile."""


def validate_eval_settings(config: TrainConfig) -> None:
    for name in sorted(key.removeprefix("train.") for key in (*EVAL_SCENE_KEYS, "train.eval_every")):
        value = getattr(config, name)
        if not config.eval_suite and value and value != TrainConfig.model_fields[name].default:
            raise ConfigError(f'train.{name} requires train.eval_suite, such as "pick". Set it too.')


def validate_eval_suite(config: TrainConfig, manifest: Manifest) -> None:
    """Raise unless train.eval_suite starts, and fits the robot, cameras and vocabulary of `manifest`."""
    try:
        with _open_pool(config) as pool, suppress(_FirstPlanReached):
            scenes = _schedule_scenes(pool, config)
            manifest = select_embodiment(manifest, pool.metadata.embodiment, "the run")
            policy = NetworkPolicy(config.out, manifest, _ProbeSampler())
            # A scene of an external simulator takes seconds to load.
            _collect_outcomes(pool, policy, scenes if pool.is_built_in else scenes[:1], ignore_progress)
    except AcotError as error:
        raise ConfigError(f'train.eval_suite = "{config.eval_suite}": {error}') from None


def is_evaluation_pending(config: TrainConfig, step: int) -> bool:
    """Whether the saved checkpoint at `step` is due for an evaluation that has not finished."""
    checkpoint = get_checkpoint_directory(config.out, step)
    return config.is_evaluation_step(step) and "success_rate" not in read_manifest(checkpoint).validation


def evaluate_checkpoint(state: TrainState, metrics_logger: MetricsLogger, progress: ProgressCallback) -> None:
    """Score the checkpoint of the current step. A stop signal aborts this, and a failure is only a warning.

    The policy is a separate copy of the saved weights, so it cannot affect the training state.
    """
    config, checkpoint = state.config, get_checkpoint_directory(state.config.out, state.step)
    _release_device_memory(state)
    scores = None
    try:
        with abort_on_signals(*STOP_SIGNALS, *PREEMPTION_SIGNALS):
            scores = _compute_scores(checkpoint, config, state.context.device, progress)
    except AcotError as error:
        logger.warning("Step %d has no success rate, because its evaluation failed: %s", state.step, error)
    _release_device_memory(state)
    if scores:
        metrics_logger.write({"step": state.step} | {f"validation_{name}": scores[name] for name in scores})
        add_validation_metrics(checkpoint, scores)
        logger.info("Step %d: %s.", state.step, format_success(scores))


def _release_device_memory(state: TrainState) -> None:
    """The policy and the training activations take turns in the same memory."""
    if state.context.device.type == "cuda":
        state.accumulator.release_graphs()
        release_cached_memory(state.context.device)


def _compute_scores(
    checkpoint: Path, config: TrainConfig, device: torch.device, progress: ProgressCallback
) -> dict[str, float]:
    """Also write each episode's outcome to the run directory, for `acot compare`."""
    with _open_pool(config) as pool:
        policy = load_policy(
            str(checkpoint), str(device), real_time=False, embodiment=pool.metadata.embodiment
        )
        outcomes = _collect_outcomes(pool, policy, _schedule_scenes(pool, config), progress)
        report = {
            "checksum": policy.metadata.checksum,
            "split": "validation",
            "suite": config.eval_suite,
            "seed": SCENE_SEED,
            "protocol": {"suite_options": config.eval_options} | pool.metadata.protocol,
            "versions": {"acot": __version__} | pool.metadata.versions,
            "outcomes": outcomes,
        }
    write_text(config.out / f"eval-validation-{policy.manifest.step}.json", json.dumps(report))
    success_count = sum(bool(outcome["success"]) for outcome in outcomes)
    return {
        "success_rate": success_count / len(outcomes),
        "success_count": success_count,
        "episode_count": len(outcomes),
    }


def _open_pool(config: TrainConfig) -> SimulatorPool:
    assert config.eval_suite
    return SimulatorPool(config.eval_suite, PoolConfig(suite_options=config.eval_options))


def _schedule_scenes(pool: SimulatorPool, config: TrainConfig) -> list[Scene]:
    tasks = select_tasks(pool.metadata.tasks, config.eval_tasks)
    return schedule_episodes(
        pool.metadata.tasks, tasks, config.eval_episodes, SCENE_SEED, SceneSplit.VALIDATION
    )


def _collect_outcomes(
    pool: SimulatorPool, policy: Policy, scenes: list[Scene], progress: ProgressCallback
) -> list[Outcome]:
    """Raise at a simulator error, which would otherwise count against the checkpoint."""
    outcomes = []
    for rollout in run_episodes(pool, policy, scenes, progress):
        if error := rollout.outcome.get("error"):
            raise AcotError(f"The simulator failed twice in task '{rollout.scene.task}'. {error}")
        outcomes.append(rollout.outcome)
    return sorted(outcomes, key=lambda outcome: outcome["episode"])
