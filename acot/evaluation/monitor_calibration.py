"""Calibrates the monitor's threshold on successful episodes, by split conformal prediction."""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from pathlib import Path

import numpy as np

from acot.control.chunk_executor import get_replan_interval
from acot.envs.pool import SimulatorPool
from acot.envs.protocol import SceneSplit
from acot.envs.schedule import DEFAULT_EPISODE_COUNT, schedule_episodes, select_tasks
from acot.errors import AcotError
from acot.evaluation.closed_loop import create_monitor, run_episodes
from acot.evaluation.config import (
    CalibrationConfig,
    DatasetEvaluationConfig,
    SuiteEvaluationConfig,
    validate_actions_per_chunk,
)
from acot.evaluation.dataset import EvaluationDataset, open_evaluation_dataset
from acot.evaluation.policy_source import CheckpointPolicy, LazyPolicy
from acot.monitoring.calibration import (
    CALIBRATION_FILE,
    Calibration,
    validate_writable_checkpoint,
    write_calibration,
)
from acot.monitoring.monitor import MONITOR_SAMPLE_COUNT, Monitor, ThresholdWarning
from acot.types import Embodiment, ProgressCallback, Request, ignore_progress

logger = logging.getLogger(__name__)

BATCH_SIZE = 16  # Requests, each with MONITOR_SAMPLE_COUNT samples

PolicySource = CheckpointPolicy | LazyPolicy[CheckpointPolicy]


@dataclass(frozen=True)
class CalibrationResult:
    calibration: Calibration
    path: Path  # monitor.json in the checkpoint's directory


def calibrate_monitor(
    policy: PolicySource, config: CalibrationConfig, progress: ProgressCallback = ignore_progress
) -> CalibrationResult:
    """Calibrate the monitor's threshold, and store it in the checkpoint's directory.

    Args:
        policy: A local checkpoint from `acot.load`.
        config: The suite or dataset, and the false-alarm rate.
        progress: Called after each episode.

    Returns:
        The calibration and the path of its file.

    Raises:
        AcotError: If the directory is read-only, or there are too few successful episodes.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ThresholdWarning)  # The stored threshold is about to be replaced.
        if isinstance(config.source, SuiteEvaluationConfig):
            return _calibrate_on_suite(policy, config.source, config.false_alarm_rate, progress)
        return _calibrate_on_dataset(policy, config.source, config.false_alarm_rate, progress)


def compute_min_episode_count(false_alarm_rate: float) -> int:
    return math.ceil(1 / _convert_to_fraction(false_alarm_rate)) - 1


def compute_conformal_threshold(peak_scores: Sequence[float], false_alarm_rate: float) -> float:
    """The peak score that a new, exchangeable episode exceeds with probability at most `false_alarm_rate`."""
    rank = math.ceil((len(peak_scores) + 1) * (1 - _convert_to_fraction(false_alarm_rate)))
    return sorted(peak_scores)[rank - 1]


def select_calibration_episodes(data: EvaluationDataset) -> list[int]:
    """The held-out episodes that are not labeled as failed, without duplicates."""
    index_by_fingerprint: dict[str, int] = {}
    for index in data.held_out_indices:
        if data.dataset.episode_metadata[index].success is not False:
            index_by_fingerprint.setdefault(data.summaries[index].fingerprint, index)
    indices = list(index_by_fingerprint.values())
    return data.filter_tokenizable_episodes(indices) if indices else []


def _calibrate_on_suite(
    policy: PolicySource, config: SuiteEvaluationConfig, false_alarm_rate: float, progress: ProgressCallback
) -> CalibrationResult:
    """Calibration scenes are disjoint from evaluation scenes for every seed."""
    with SimulatorPool(config.suite, config.pool) as pool:
        tasks = select_tasks(pool.metadata.tasks, config.tasks)
        policy = _load_writable_policy(policy, pool.metadata.embodiment)
        episode_count = config.episodes or DEFAULT_EPISODE_COUNT
        scenes = schedule_episodes(
            pool.metadata.tasks, tasks, episode_count, config.seed, SceneSplit.CALIBRATION
        )
        _validate_episode_count(
            episode_count, false_alarm_rate, f"--episodes is {episode_count}", "Increase it"
        )
        outcomes = [
            rollout.outcome for rollout in run_episodes(pool, policy, scenes, progress, use_monitor=True)
        ]
    if errors := [outcome["error"] for outcome in outcomes if "error" in outcome]:
        warnings.warn(f"The simulator failed in {len(errors)} episodes. {errors[0]}", stacklevel=1)
    peak_scores = [
        max(plan["score"] for plan in outcome["plans"])
        for outcome in outcomes
        if outcome["success"] and outcome["plans"]
    ]
    cause = f"{len(peak_scores)} of {episode_count} succeeded"
    _validate_episode_count(len(peak_scores), false_alarm_rate, cause, "Increase --episodes")
    monitor = create_monitor(policy, pool.replan_every)
    return _save_calibration(policy.directory, peak_scores, false_alarm_rate, config.suite, monitor)


def _calibrate_on_dataset(
    policy: PolicySource, config: DatasetEvaluationConfig, false_alarm_rate: float, progress: ProgressCallback
) -> CalibrationResult:
    """Plans at the control loop's replan interval."""
    policy = _load_writable_policy(policy, None)
    horizon = policy.manifest.codec.model.action_horizon
    validate_actions_per_chunk(config.actions_per_chunk, horizon)
    data = open_evaluation_dataset(
        config.path, policy.manifest, config.data_config, config.instruction, progress
    )
    indices = select_calibration_episodes(data)[: config.episodes]
    if unlabeled_count := sum(data.dataset.episode_metadata[index].success is None for index in indices):
        logger.info(
            "%d episodes have no success label and count as successful. Exclude any that failed.",
            unlabeled_count,
        )
    if not policy.manifest.is_training_data_known:
        logger.warning(
            "The training data of this checkpoint is unknown. Calibrate only on held-out episodes."
        )
    path = data.dataset.path
    cause = f"{path} has {len(indices)} (held out, not failed, within --episodes)"
    _validate_episode_count(len(indices), false_alarm_rate, cause, "Record more")
    replan_interval = config.actions_per_chunk or get_replan_interval(horizon)
    peak_scores = []
    for completed_count, index in enumerate(indices, 1):
        monitor, scores = create_monitor(policy, replan_interval), []
        rng = np.random.default_rng([config.seed, index])
        observations = data.iter_observations(index, range(0, data.summaries[index].length, replan_interval))
        while batch := dict(islice(observations, BATCH_SIZE)):
            requests = [
                Request(observation, int(rng.integers(2**63)), MONITOR_SAMPLE_COUNT)
                for observation in batch.values()
            ]
            for frame_index, plan in zip(batch, policy.plan_batch(requests), strict=True):
                scores.append(monitor.assess(frame_index, plan).score)
        peak_scores.append(max(scores))
        progress("Calibrating", completed_count, len(indices), "")
    source = path.resolve().name  # Checkpoints store no paths.
    return _save_calibration(policy.directory, peak_scores, false_alarm_rate, source, monitor)


def _load_writable_policy(policy: PolicySource, embodiment: Embodiment | None) -> CheckpointPolicy:
    if isinstance(policy, LazyPolicy):
        policy = policy.load(embodiment)
    validate_writable_checkpoint(policy.directory)
    return policy


def _convert_to_fraction(value: float) -> Fraction:
    """The exact decimal value. In floating point, 10 * (1 - 0.7) is greater than 3."""
    return Fraction(str(value))


def _validate_episode_count(episode_count: int, false_alarm_rate: float, cause: str, hint: str) -> None:
    if episode_count < (min_count := compute_min_episode_count(false_alarm_rate)):
        raise AcotError(
            f"--false-alarm-rate {false_alarm_rate:g} requires at least {min_count} successful episodes, but "
            f"{cause}. {hint}, or increase --false-alarm-rate."
        )


def _save_calibration(
    directory: Path, peak_scores: Sequence[float], false_alarm_rate: float, source: str, monitor: Monitor
) -> CalibrationResult:
    if not np.isfinite(peak_scores).all():
        raise AcotError("A monitor score is NaN or infinite. Calibrate an earlier checkpoint (RUN@STEP).")
    calibration = Calibration(
        threshold=compute_conformal_threshold(peak_scores, false_alarm_rate),
        false_alarm_rate=false_alarm_rate,
        episodes=len(peak_scores),
        source=source,
        conditions=monitor.conditions,
    )
    write_calibration(directory, calibration)
    return CalibrationResult(calibration, directory / CALIBRATION_FILE)
