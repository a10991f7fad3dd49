"""The entry points: `evaluate_suite`, `merge_shards` and `evaluate_dataset`."""

import logging
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, cast

from acot.checkpoints.manifest import Manifest
from acot.compatibility.signature import get_signature
from acot.config import load_dataset_config
from acot.data.dataset import open_dataset
from acot.data.validation import raise_on_errors
from acot.envs.pool import SimulatorPool
from acot.envs.protocol import Scene, SceneSplit, Task
from acot.envs.schedule import filter_available_tasks, schedule_episodes, schedule_replay, select_tasks
from acot.errors import AcotError, ConfigError, format_truncated_list
from acot.evaluation.callbacks import EvaluationCallback
from acot.evaluation.closed_loop import create_monitor, run_episodes
from acot.evaluation.conditions import MonitorConfig, build_conditions, describe_policy
from acot.evaluation.config import DEFAULT_FIRST_PLANS, DatasetEvaluationConfig, SuiteEvaluationConfig
from acot.evaluation.dataset import build_evaluation_dataset, open_evaluation_dataset
from acot.evaluation.open_loop import OpenLoopMetrics, compute_open_loop_metrics
from acot.evaluation.outcome_log import (
    OUTCOME_LOG_FILENAME,
    OutcomeLog,
    merge_outcome_logs,
    resume_outcome_log,
)
from acot.evaluation.policy_source import CheckpointPolicy, LazyPolicy
from acot.evaluation.report import SuiteResult, build_result, reserve_output_directory, write_report
from acot.policies.validation import add_plan_validation
from acot.types import Policy, ProgressCallback, ignore_progress
from acot.utils.hub import format_uri

logger = logging.getLogger(__name__)

DATASET_DIRECTORY_PREFIX = "data"  # As in runs/eval/data-001


@dataclass(frozen=True)
class DatasetResult(OpenLoopMetrics):
    """The result of `evaluate_dataset`: the metrics, and the conditions under which they were measured."""

    held_out: bool | None  # None if the checkpoint's training episodes are unknown
    skipped: list[str]  # Episode names
    checkpoint: str
    checksum: str | None
    precision: str | None
    flow_steps: int | None
    seed: int
    dataset_episode_count: int
    data: str  # The dataset's path
    report_path: Path | None = None

    def serialize_report(self) -> dict[str, Any]:
        """The content of eval.json. The checksum is first, because a search reads only a report's head."""
        report = {"checksum": self.checksum} | asdict(self)
        del report["dataset_episode_count"], report["report_path"]
        return report


def evaluate_suite(
    policy: Policy | LazyPolicy[Policy] | None,
    config: SuiteEvaluationConfig,
    callbacks: Sequence[EvaluationCallback] = (),
    progress: ProgressCallback = ignore_progress,
) -> SuiteResult:
    """Evaluate a policy in closed loop on a simulator suite.

    Args:
        policy: The policy to roll out. None selects the suite's scripted expert.
        config: The suite, its episodes, the workers and the output directory.
        callbacks: Receivers of each finished rollout, such as a `FailureVideoRecorder`.
        progress: Called after each episode.

    Returns:
        The success metrics, each episode's outcome and the evaluation's conditions. An episode whose
        simulator failed twice is listed in `errors` and counts as a failure.

    Raises:
        ConfigError: If the tasks, the episode count or the shard are invalid for the suite.
        AcotError: If the policy is incompatible with the suite, the output directory is in use, or the
            simulator fails to start or fails repeatedly. With `config.fail_fast`, at the first error.
    """
    if policy is None and (config.monitor or config.first_plans):
        raise ConfigError("The scripted expert has no monitor. Remove --monitor and --first-plans.")
    if policy is None and config.pool.actions_per_chunk:
        raise ConfigError("--actions-per-chunk requires a policy, not the scripted expert.")
    with ExitStack() as stack:
        directory = None
        if config.output_directory is not None:
            reservation = reserve_output_directory(config.output_directory, config.suite, config.resume)
            directory = stack.enter_context(reservation)
        with SimulatorPool(config.suite, config.pool) as pool:
            tasks, scenes = _schedule_scenes(pool.metadata.tasks, config)
            if isinstance(policy, LazyPolicy):
                policy = policy.load(pool.metadata.embodiment)
            if policy is not None:
                policy = add_plan_validation(policy)
            conditions = build_conditions(pool, policy, tasks, scenes, _resolve_monitor(policy, config, pool))
            log = OutcomeLog(conditions, config.shard)
            if directory and (directory / OUTCOME_LOG_FILENAME).exists():
                log = resume_outcome_log(directory, conditions, config.shard)
                logger.info("Resuming after %d episodes.", len(log.outcomes) - len(log.error_ids))
            for callback in callbacks:
                callback.start_evaluation(directory)
            if directory:
                log.save(directory)
            _run_pending_episodes(pool, policy, scenes, log, callbacks, progress, config.fail_fast)
        result = build_result(log)
        if directory:
            result = replace(result, report_path=write_report(result.serialize_report(), directory))
        for callback in callbacks:
            callback.finish_evaluation()
        return result


def merge_shards(
    directories: Sequence[Path], output_directory: Path | Literal["auto"] = "auto"
) -> SuiteResult:
    """Merge the shards of one evaluation into a new outcome log and report. Videos are not copied.

    Args:
        directories: The output directory of each shard.
        output_directory: A new or empty directory. "auto" is runs/eval/SUITE-N.

    Returns:
        The result of the complete evaluation.

    Raises:
        AcotError: If a shard is missing, duplicated or incomplete, or if the shards' conditions differ.
    """
    log = merge_outcome_logs(directories)
    with reserve_output_directory(output_directory, log.conditions.suite) as directory:
        log.save(directory)
        result = build_result(log)
        return replace(result, report_path=write_report(result.serialize_report(), directory))


def evaluate_dataset(
    policy: Policy, config: DatasetEvaluationConfig, progress: ProgressCallback = ignore_progress
) -> DatasetResult:
    """Evaluate a policy in open loop on the held-out episodes of a dataset, or on all if none is held out.

    Args:
        policy: A checkpoint, whose stored data settings are applied to the dataset, or a custom policy.
        config: The dataset, the episodes to use and the output directory.
        progress: Called while the dataset is read, and after each batch of frames.

    Returns:
        The RMSE of the actions, the reference and the baselines, in the robot's units, and the episodes
        ranked by their action RMSE.

    Raises:
        AcotError: If `policy` is a server, the dataset is invalid or incompatible with the checkpoint, or the
            output directory is not empty.
    """
    if config.output_directory is None:
        return _compute_dataset_result(policy, config, progress)
    with reserve_output_directory(config.output_directory, DATASET_DIRECTORY_PREFIX) as directory:
        result = _compute_dataset_result(policy, config, progress)
        return replace(result, report_path=write_report(result.serialize_report(), directory))


def _compute_dataset_result(
    policy: Policy, config: DatasetEvaluationConfig, progress: ProgressCallback
) -> DatasetResult:
    # Not `hasattr`, which would hide a server's error: its data settings are unavailable.
    manifest = cast(CheckpointPolicy, policy).manifest if "manifest" in dir(policy) else None
    policy = add_plan_validation(policy)
    if isinstance(manifest, Manifest):
        data = open_evaluation_dataset(
            config.path, manifest, config.data_config, config.instruction, progress
        )
    else:
        dataset = open_dataset(
            config.path, load_dataset_config(config.path, config.data_config, config.instruction)
        )
        raise_on_errors(dataset, dataset.problems)
        data = build_evaluation_dataset(dataset, get_signature(policy), progress)
    if not data.held_out_indices:
        logger.warning("The policy was trained on all these episodes, so the errors are training errors.")
    candidates = data.held_out_indices or list(range(len(data.dataset)))
    indices = data.filter_tokenizable_episodes(candidates)
    if untokenizable_names := [data.summaries[index].name for index in sorted({*candidates} - {*indices})]:
        logger.warning(
            "Skipped %s: no word of the instruction is in the policy's vocabulary.",
            format_truncated_list(untokenizable_names),
        )
    if failed_names := data.dataset.failed_names:
        logger.warning(
            "Skipped %s: failed episodes, or trials without a success label.",
            format_truncated_list(failed_names),
        )
    metrics = compute_open_loop_metrics(
        policy, data, indices[: config.episodes], config.seed, progress, config.actions_per_chunk
    )
    return DatasetResult(
        **vars(metrics),
        held_out=data.is_held_out(indices[0]),
        skipped=untokenizable_names + failed_names,
        **describe_policy(policy),
        seed=config.seed,
        dataset_episode_count=len(data.dataset),
        data=format_uri(config.path),
    )


def _schedule_scenes(
    suite_tasks: Sequence[Task], config: SuiteEvaluationConfig
) -> tuple[list[Task], list[Scene]]:
    """The selected tasks, and the scenes of all shards."""
    if config.replay:
        tasks, scenes = schedule_replay(suite_tasks, config.replay, config.seed)
    else:
        tasks = select_tasks(suite_tasks, config.tasks)
        scenes = schedule_episodes(suite_tasks, tasks, config.episodes, config.seed, SceneSplit.EVALUATION)
    if config.tasks and len(scenes) < (task_count := len(filter_available_tasks(tasks))):
        logger.warning("--episodes %d covers only part of the %d selected tasks.", len(scenes), task_count)
    if config.start_index >= len(scenes):
        raise ConfigError(f"start_index must be in [0, {len(scenes) - 1}], got {config.start_index}.")
    scenes = scenes[config.start_index :]
    if config.shard.shard_count > len(scenes):
        raise ConfigError(f"--shard is {config.shard}, but there are only {len(scenes)} episodes.")
    return tasks, scenes


def _resolve_monitor(
    policy: Policy | None, config: SuiteEvaluationConfig, pool: SimulatorPool
) -> MonitorConfig | None:
    """The monitor is enabled if it was requested, or by default if it is calibrated."""
    if policy is None or config.monitor is False:
        return None
    if config.monitor or config.first_plans:
        threshold = create_monitor(policy, pool.replan_every).threshold
    else:
        monitor = policy.monitor(pool.replan_every)
        if monitor is None or (threshold := monitor.threshold) is None:
            return None
    first_plans = config.first_plans or DEFAULT_FIRST_PLANS
    return MonitorConfig(first_plans=first_plans, threshold=threshold, fps=pool.metadata.embodiment.fps)


def _run_pending_episodes(
    pool: SimulatorPool,
    policy: Policy | None,
    scenes: Sequence[Scene],
    log: OutcomeLog,
    callbacks: Sequence[EvaluationCallback],
    progress: ProgressCallback,
    fail_fast: bool,
) -> None:
    """Run the episodes that are not in `log`, then retry its errors."""
    scenes_by_id = {scene.episode_id: scene for scene in scenes}
    rollouts = run_episodes(
        pool,
        policy,
        [scenes_by_id[episode_id] for episode_id in log.pending_ids + log.error_ids],
        progress,
        use_monitor=log.conditions.monitor is not None,
        needs_keyframes=lambda episode_id: any(
            callback.needs_keyframes(episode_id) for callback in callbacks
        ),
        prior_error_count=len(log.error_ids),
    )
    try:
        for rollout in rollouts:
            log.append(rollout.outcome)
            if fail_fast and (error := rollout.outcome.get("error")):
                raise AcotError(f"The simulator failed twice in episode {rollout.scene.episode_id}. {error}")
            for callback in callbacks:
                callback.process_rollout(rollout)
    except BaseException:
        if log.path and log.outcomes:
            logger.info(
                "The finished episodes are saved. To resume, repeat the command with --out %s --resume",
                shlex.quote(str(log.path.parent)),
            )
        elif log.path:
            log.path.unlink()
        raise
