"""The functions that job processes run: a variant's timing trial, or a run's training and evaluation."""

import tempfile
import time
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from acot.ablation.storage import AblationRun, read_json, write_json
from acot.checkpoints.manifest import get_checkpoint_directory, read_manifest
from acot.config import Config, DatasetConfig
from acot.envs.built_in import get_built_in_env_class
from acot.envs.pool import PoolConfig
from acot.evaluation.config import DatasetEvaluationConfig, SuiteEvaluationConfig
from acot.evaluation.embodiment_selection import append_embodiment_name
from acot.evaluation.runner import evaluate_dataset, evaluate_suite
from acot.policies.network_policy import load_policy
from acot.training.trainer import train
from acot.types import ProgressCallback
from acot.utils.filesystem import TEMPORARY_PREFIX

TRAINING_STAGE = "Training"  # The progress stage that the trainer reports after each step
WARM_UP_STEPS = 20
MIN_TIMED_STEPS = 10
TRIAL_SAVE_EVERY = 100
TRIAL_BUDGET_FRACTION = 0.05  # Of ablate.cpu_minutes
MAX_TRIAL_SECONDS = 15  # CPU time
IN_PROCESS_POOL_CONFIG = PoolConfig(workers=0)  # The scheduler already runs one job per core.
# The conditions by which `acot compare` pairs a run's outcomes with other evaluations
STORED_CONDITIONS = {
    "suite",
    "seed",
    "checkpoint",
    "checksum",
    "precision",
    "flow_steps",
    "protocol",
    "versions",
}


class _TrialFinished(Exception):
    """Stops training once enough steps have been timed."""


def override_train_config(config_tables: dict[str, Any], **overrides: Any) -> Config:
    return Config.model_validate(config_tables | {"train": config_tables.get("train", {}) | overrides})


def run_timing_trial(
    progress: ProgressCallback, config: dict[str, Any], record_path: str, cpu_minutes: float
) -> None:
    """Write to the variant's record how many steps fit in `cpu_minutes`, including checkpointing."""
    path, target_seconds = Path(record_path), min(MAX_TRIAL_SECONDS, TRIAL_BUDGET_FRACTION * 60 * cpu_minutes)
    step_seconds: list[float] = []
    save_step_seconds: list[float] = []
    last_time = 0.0

    def record_time(stage: str, step: int, total: int, status: str) -> None:
        nonlocal last_time
        previous_time, last_time = last_time, time.process_time()
        if stage == TRAINING_STAGE and step > WARM_UP_STEPS:
            (step_seconds if step % TRIAL_SAVE_EVERY else save_step_seconds).append(last_time - previous_time)
            progress("Timing", round(100 * min(1, sum(step_seconds) / target_seconds)), 100, "")
            if len(step_seconds) >= MIN_TIMED_STEPS and sum(step_seconds) >= target_seconds:
                raise _TrialFinished

    with (
        tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=path.parent) as temporary_directory,
        suppress(_TrialFinished),
    ):
        trial_config = override_train_config(
            config, out=temporary_directory, steps=10**6, save_every=TRIAL_SAVE_EVERY, log_to=[], eval_every=0
        )
        train(trial_config, progress=record_time)
        raise KeyboardInterrupt  # With this many steps, `train` returns only after a signal.
    seconds_per_save = max(0, fmean(save_step_seconds or step_seconds) - fmean(step_seconds))
    seconds_per_step = fmean(step_seconds) + seconds_per_save / override_train_config(config).train.save_every
    steps = max(1, int(60 * cpu_minutes / seconds_per_step))
    write_json(path, read_json(path) | {"steps": steps, "trial_seconds_per_step": seconds_per_step})


def train_and_evaluate(
    progress: ProgressCallback,
    config: dict[str, Any],
    suites: dict[str, int],
    datasets: dict[str, dict[str, Any]],
    scene_seed: int,
) -> None:
    """Train and evaluate, skipping what is already stored.

    `suites` maps names to episode counts, and `datasets` maps each HeldOutSet's key to its settings.
    """
    run_config = override_train_config(config)
    run, steps = AblationRun(run_config.train.out), run_config.train.steps
    if not run.has_checkpoint(steps):
        run.discard_evaluations()  # Any stored evaluations are of a deleted checkpoint.
        _train_run(run, run_config, progress)
    checkpoint = str(get_checkpoint_directory(run.directory, steps))
    load_embodiment = partial(load_policy, device=run_config.train.device, real_time=False)
    weights_id = read_manifest(Path(checkpoint)).compute_weights_id()
    conditions = {"weights_id": weights_id, "mujoco": version("mujoco")}
    run.discard_stale_evaluations(conditions)
    for suite, episode_count in suites.items():
        outcomes = run.read_outcomes(suite, scene_seed)
        if len(outcomes) >= episode_count:
            continue

        def report_progress(
            stage: str, completed_count: int, total: int, status: str, suite: str = suite
        ) -> None:
            progress(suite, completed_count, total, status)

        evaluation_config = SuiteEvaluationConfig(
            suite,
            episodes=episode_count,
            seed=scene_seed,
            start_index=len(outcomes),
            monitor=False,
            fail_fast=True,
            pool=IN_PROCESS_POOL_CONFIG,
        )
        policy = load_embodiment(checkpoint, embodiment=get_built_in_env_class(suite).embodiment)
        result = evaluate_suite(policy, evaluation_config, progress=report_progress)
        content = conditions | result.conditions.model_dump(mode="json", include=STORED_CONDITIONS)
        write_json(
            run.get_evaluation_path(suite, scene_seed), content | {"outcomes": outcomes + result.outcomes}
        )
    for key, settings in datasets.items():
        if not (path := run.get_evaluation_path(key, scene_seed)).exists():
            data_config = DatasetConfig(**settings["data_config"])
            assert data_config.path
            dataset_config = DatasetEvaluationConfig(
                data_config.path,
                data_config=data_config,
                seed=scene_seed,
                actions_per_chunk=settings["actions_per_chunk"],
            )
            policy = load_embodiment(append_embodiment_name(checkpoint, data_config.path, data_config))
            report = evaluate_dataset(policy, dataset_config, progress).serialize_report()
            write_json(path, {"weights_id": weights_id} | report)


def _train_run(run: AblationRun, config: Config, progress: ProgressCallback) -> None:
    """Store the CPU time since the first step at each checkpoint, so unsaved steps are not counted."""
    previous_seconds, start_time = run.read_cpu_seconds(), None

    def record_time(stage: str, step: int, total: int, status: str) -> None:
        nonlocal start_time
        if stage == TRAINING_STAGE:
            start_time = start_time or time.process_time()
            if run.has_checkpoint(step):
                write_json(
                    run.cpu_time_path, {"seconds": previous_seconds + time.process_time() - start_time}
                )
        progress(stage, step, total, status)

    if not train(config, resume=True, progress=record_time).finished:
        raise KeyboardInterrupt
