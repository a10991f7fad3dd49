"""An episode with its plans, and the errors and monitor scores that are derived from them.

Shapes: T frames, P plans, N samples, H timesteps of a plan, A action dimensions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from acot.control.chunk_executor import get_replan_interval
from acot.data.frames import FrameTable
from acot.monitoring.monitor import MONITOR_SAMPLE_COUNT, Monitor
from acot.types import Embodiment, Episode, Plan
from acot.viz.recording import Recording

MAX_SAMPLE_COUNT = max(8, MONITOR_SAMPLE_COUNT)
WORST_PLAN_COUNT = 5
MATCH_TOLERANCE = 1e-3  # In standard deviations, between an executed command and a planned action
MODIFICATION_TOLERANCE = 0.05  # In standard deviations. Less is negligible, like clipping by 0.1 mm.


@dataclass(frozen=True)
class Predictions:
    """The chunks or the references of all plans. Sample 0 is the one that is executed and scored."""

    samples: np.ndarray  # [P, N, H, A]
    steps: np.ndarray  # [H] Offsets from the plan's frame
    errors: np.ndarray  # [P] RMS distance from the executed actions, in standard deviations
    peak_errors: np.ndarray  # [P, A] The largest distance from the executed actions, in action units
    peak_steps: np.ndarray  # [P, A] The offsets of peak_errors from the plan's frame


@dataclass(frozen=True, kw_only=True)
class EpisodeTrace(Recording):
    is_recorded: bool  # A rollout: the plans were recorded, and the actions are the guarded commands.
    plan_frames: np.ndarray  # [P] The frame of each plan's observation
    chunks: Predictions
    references: Predictions | None
    action_std: np.ndarray  # [A] The standard deviation of the training actions
    scores: np.ndarray  # [P] Monitor scores
    threshold: float | None
    alarms: np.ndarray  # [P] bool

    @property
    def long_horizon_predictions(self) -> Predictions:
        """The predictions that determine the sample range and the worst plans."""
        return self.references or self.chunks

    @cached_property
    def worst_plan_indices(self) -> list[int]:
        """The plans with the largest errors, in descending order, after non-maximum suppression in time."""
        min_gap = max(self.long_horizon_predictions.steps[-1] / 2, len(self.episode) / 50)
        selected: list[int] = []
        for plan_index in np.argsort(-self.long_horizon_predictions.errors, kind="stable").tolist():
            if all(
                abs(self.plan_frames[plan_index] - self.plan_frames[selected_index]) > min_gap
                for selected_index in selected
            ):
                selected.append(plan_index)
            if len(selected) == WORST_PLAN_COUNT:
                break
        return selected

    @cached_property
    def prefix_lengths(self) -> np.ndarray:
        """[P] For how many timesteps after each plan's frame the previous plan was still executing.

        A rollout does not store when a plan arrived. Until then, the commands follow the previous plan,
        and the new plan starts with a copy of it that covers the expected delay.
        """
        lengths = np.zeros(len(self.plan_frames), int)
        for plan_index in range(1, len(self.plan_frames) if self.is_recorded else 0):
            start, actions = self.plan_frames[plan_index], self.chunks.samples[plan_index, 0]
            previous_actions = self.chunks.samples[
                plan_index - 1, 0, start - self.plan_frames[plan_index - 1] :
            ]
            for timestep, (planned, previous, executed) in enumerate(
                zip(actions, previous_actions, self.episode.action[start:], strict=False)
            ):
                # Count the matching dimensions, since a guard may have modified some.
                match_difference = (
                    self._is_close(previous, executed).sum() - self._is_close(planned, executed).sum()
                )
                if match_difference > 0 or self._is_close(previous, planned).all():
                    lengths[plan_index] = timestep + 1
                elif match_difference < 0:
                    break
        return lengths

    @cached_property
    def modified_mask(self) -> np.ndarray:
        """[T, A] Where a rollout's command matches no plan, for example because a guard limited it."""
        is_planned = np.full(self.episode.action.shape, not self.is_recorded)
        activation_frames = self.plan_frames + self.prefix_lengths
        for plan_index, start in enumerate(self.plan_frames):
            actions = self.chunks.samples[plan_index, 0, : len(self.episode) - start]
            frames = start + np.arange(len(actions))
            # A superseded plan must match exactly, or it could hide a modification by coincidence.
            is_active = np.searchsorted(activation_frames, frames, "right") - 1 == plan_index
            tolerances = np.where(is_active, MODIFICATION_TOLERANCE, MATCH_TOLERANCE)[:, None]
            is_planned[frames] |= (
                np.abs(actions - self.episode.action[frames]) <= tolerances * self.action_std
            )
        return ~is_planned

    @cached_property
    def axis_ranges(self) -> np.ndarray:
        """[A, 2] The y limits of each dimension, ignoring outliers in the plans."""
        samples = (self.chunks.samples, self.long_horizon_predictions.samples)
        planned = np.concatenate([array[:, 0].reshape(-1, len(self.action_std)) for array in samples])
        values = np.vstack([self.episode.action, np.quantile(planned, [0.005, 0.995], axis=0)])
        return self._compute_axis_ranges(values, self.action_std)

    def get_peak_error(self, plan_index: int) -> dict[str, str | float]:
        """The dimension in which a plan is the most standard deviations from the executed actions."""
        predictions = self.long_horizon_predictions
        errors = predictions.peak_errors[plan_index]
        index = int(np.argmax(errors / self.action_std))
        return {
            "dimension": self.embodiment.actions[index].name,
            "frame": int(self.plan_frames[plan_index] + predictions.peak_steps[plan_index, index]),
            "error": float(errors[index]),
            "unit": self.embodiment.actions[index].unit,
            "standard_deviations": float(errors[index] / self.action_std[index]),
        }

    def _is_close(self, actions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.abs(actions - targets) <= MATCH_TOLERANCE * self.action_std


def build_trace(
    embodiment: Embodiment,
    episode: Episode,
    plans: Mapping[int, Plan],
    monitor: Monitor,
    *,
    is_recorded: bool,
    caption: str,
    notes: Sequence[str] = (),
) -> EpisodeTrace:
    """`plans` have equal shapes and are keyed by frame, in ascending order. `monitor` has no history."""
    frames = np.array(list(plans))
    sample_count = min(MAX_SAMPLE_COUNT, min(len(plan.action_samples) for plan in plans.values()))
    truncated_plans = [_truncate_samples(plan, sample_count) for plan in plans.values()]
    frame_table = FrameTable.from_episodes([episode])

    def build_predictions(samples: np.ndarray, steps: np.ndarray) -> Predictions:
        executed = episode.action[np.minimum(frames[:, None] + steps, len(episode) - 1)]
        samples = monitor.rotations.align_actions(samples, executed[:, None])  # Unwrap the angles.
        squared_errors = (
            frame_table.compute_squared_errors(actions[None], frame[None], steps) / monitor.scale**2
            for frame, actions in zip(frames, samples[:, 0], strict=True)
        )
        is_within_episode = (frames[:, None] + steps < len(episode))[..., None]
        distances = np.abs(samples[:, 0] - executed) * is_within_episode
        rms_errors = np.sqrt([errors.mean() for errors in squared_errors])
        return Predictions(samples, steps, rms_errors, distances.max(1), steps[distances.argmax(1)])

    chunks = build_predictions(
        np.array([plan.action_samples for plan in truncated_plans]), truncated_plans[0].action_steps
    )
    steps = truncated_plans[0].reference_steps
    references = (
        None
        if steps is None
        else build_predictions(np.array([plan.reference_samples for plan in truncated_plans]), steps)
    )

    assessments = [
        monitor.assess(frame, _truncate_samples(plan, MONITOR_SAMPLE_COUNT)) for frame, plan in plans.items()
    ]
    scores = np.array([assessment.score for assessment in assessments])
    alarms = np.array([assessment.alarm for assessment in assessments])
    threshold, replan_interval = monitor.threshold, get_replan_interval(len(chunks.steps))
    median_interval = np.median(np.diff(frames)) if len(frames) > 1 else replan_interval
    if threshold is not None and (sample_count < MONITOR_SAMPLE_COUNT or median_interval != replan_interval):
        threshold, alarms = None, np.zeros_like(alarms)
        note = (
            f"The monitor's threshold is not shown. It is calibrated for {MONITOR_SAMPLE_COUNT} samples "
            f"every {replan_interval} steps, but these plans have {sample_count} every {median_interval:g}."
        )
        notes = [*notes, note]
    return EpisodeTrace(
        embodiment=embodiment,
        episode=episode,
        is_recorded=is_recorded,
        caption=caption,
        notes=notes,
        plan_frames=frames,
        chunks=chunks,
        references=references,
        action_std=monitor.scale,
        scores=scores,
        threshold=threshold,
        alarms=alarms,
    )


def _truncate_samples(plan: Plan, sample_count: int) -> Plan:
    references = None if plan.reference_samples is None else plan.reference_samples[:sample_count]
    return replace(plan, action_samples=plan.action_samples[:sample_count], reference_samples=references)
