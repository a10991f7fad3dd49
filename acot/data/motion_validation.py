"""Checks that compare episodes with each other: constant dimensions, jumps and unit mismatches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from acot.codec.rotations import Rotation
from acot.data.rotation_detection import describe_rotation, detect_rotations, has_overlap
from acot.errors import format_truncated_list
from acot.types import DatasetProblem, Embodiment, Episode, compute_gripper_mask

MAX_DETECTION_COUNT = 20  # Per dimension. Rotation detection is far slower than reading an episode.
# A dimension is nearly constant if its range is within either tolerance.
CONSTANT_RELATIVE_TOLERANCE, CONSTANT_ABSOLUTE_TOLERANCE = 0.005, 1e-5
# A jump exceeds both this multiple of the dimension's 90th-percentile step and this fraction of its range.
MIN_JUMP_STEP_RATIO, MIN_JUMP_RANGE_FRACTION = 10, 0.1
DIFFERENTIAL_KINDS = ("delta", "velocity")
DISCONTINUOUS_KINDS = ("gripper", *DIFFERENTIAL_KINDS)
UNIT_MISMATCH_RATIO = 15  # Minimum ratio of two magnitudes in different units. Degrees to radians is 57.
MIN_SEPARATION_RATIO = 3  # Between a rescaled episode's magnitude and that of every other episode
NOISE_FLOOR = 0.01  # Two magnitudes are compared only if the larger exceeds this.


class MotionStatistics(NamedTuple):
    """Per dimension: [D] for an episode, or [episodes, D]."""

    low: np.ndarray
    high: np.ndarray
    p90_step: np.ndarray  # The 90th percentile of the nonzero steps
    max_step: np.ndarray
    max_step_frame: np.ndarray  # The frame after that step
    magnitude: np.ndarray  # The 98th percentile of the absolute values, since some frames may be corrupt


def _compute_motion_statistics(values: np.ndarray, rotations: Sequence[Rotation] = ()) -> np.ndarray:
    """MotionStatistics as an array [6, D], from `values` [T, D]. Wraps of `rotations` are not steps."""
    previous = np.concatenate([values[:1], values[:-1]])
    for rotation in rotations:
        columns = rotation.columns
        previous[:, columns] = rotation.align_values(previous[:, columns], values[:, columns])
    with np.errstate(over="ignore"):
        steps = np.abs(values - previous)
    sorted_steps, nonzero_counts = np.sort(steps, axis=0), np.count_nonzero(steps, axis=0)
    p90_step = sorted_steps[
        len(steps) - 1 - np.ceil(0.1 * (nonzero_counts - 1).clip(0)).astype(int),
        np.arange(len(nonzero_counts)),
    ]
    magnitude = np.sort(np.abs(values), axis=0)[int(0.98 * (len(values) - 1))]
    return np.array(
        [values.min(0), values.max(0), p90_step, sorted_steps[-1], steps.argmax(0), magnitude], np.float32
    )


def _compare_magnitudes(
    first: np.ndarray, second: np.ndarray, ratio: float = UNIT_MISMATCH_RATIO
) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks: where the magnitudes are comparable, and where they differ by more than `ratio`."""
    larger, smaller = np.maximum(first, second), np.minimum(first, second)
    is_comparable = (larger > NOISE_FLOOR) & (smaller > 0)
    return is_comparable, is_comparable & (larger > ratio * smaller)


class MotionValidator:
    """Accumulates MotionStatistics one episode at a time, so that no episode stays in memory."""

    def __init__(self, embodiment: Embodiment) -> None:
        self.embodiment = embodiment
        self.episode_names: list[str] = []
        self._statistics: dict[str, list[np.ndarray]] = {"state": [], "action": []}
        self._gripper_masks = {
            modality: compute_gripper_mask(embodiment, modality) for modality in self._statistics
        }
        self._rotations: dict[str, list[Rotation]] = {modality: [] for modality in self._statistics}
        # By dimension, the number of episodes in which a jump was tested for being a wrap
        self._detection_counts = {
            modality: MAX_DETECTION_COUNT * mask for modality, mask in self._gripper_masks.items()
        }

    def add(self, episode: Episode) -> None:
        self.episode_names.append(episode.name)
        for modality, episode_statistics in self._statistics.items():
            values, rotations = getattr(episode, modality), self._rotations[modality]
            episode_statistics.append(_compute_motion_statistics(values, rotations))
            statistics = MotionStatistics(*episode_statistics[-1].astype(np.float64))
            # A wrap spans most of the episode's range.
            may_wrap = statistics.max_step > np.maximum(statistics.high - statistics.low, 1) / 2
            self._detection_counts[modality] += may_wrap
            if (may_wrap & (self._detection_counts[modality] <= MAX_DETECTION_COUNT)).any():
                detected = detect_rotations([values], values, self.embodiment, modality)
                rotations += [rotation for rotation in detected if not has_overlap(rotation, rotations)]
                episode_statistics[-1] = _compute_motion_statistics(values, rotations)

    def find_problems(self) -> Iterator[DatasetProblem]:
        if not self.episode_names:
            return
        embodiment = self.embodiment
        state, action = (
            MotionStatistics(*np.stack(arrays, axis=1, dtype=np.float64))
            for arrays in self._statistics.values()
        )
        for modality, rotations in sorted(self._rotations.items()):
            for rotation in rotations:
                cause = describe_rotation(rotation, modality, getattr(embodiment, f"{modality}_names"))
                yield DatasetProblem(
                    "warning",
                    f"{cause}. data.unwrap_rotations makes it continuous by default.",
                    code="wrapped_rotation",
                )
        is_smooth = {
            "state": (~self._gripper_masks["state"]).tolist(),
            "action": [dimension.kind not in DISCONTINUOUS_KINDS for dimension in embodiment.actions],
        }
        for modality, names, statistics in (
            ("state", embodiment.state_names, state),
            ("action", embodiment.action_names, action),
        ):
            low, high = statistics.low.min(0), statistics.high.max(0)
            tolerance = np.maximum(CONSTANT_RELATIVE_TOLERANCE * np.abs(high), CONSTANT_ABSOLUTE_TOLERANCE)
            is_static = high - low < tolerance
            for label, mask in (("constant", high == low), ("nearly constant", is_static & (high > low))):
                if mask.any():
                    yield DatasetProblem(
                        "warning",
                        f"{label} in the {modality}: {', '.join(np.array(names)[mask])}.",
                        code="constant_dimension",
                    )
            yield from self._find_jumps(
                modality, names, statistics, np.array(is_smooth[modality], bool) & ~is_static
            )
            is_differential = [
                modality == "action" and dimension.kind in DIFFERENTIAL_KINDS
                for dimension in embodiment.actions
            ]
            yield from self._find_episode_unit_mismatches(
                modality, names, statistics, np.flatnonzero(is_differential)
            )
        yield from self._find_action_unit_mismatches(state, action)

    def _find_jumps(
        self, modality: str, names: Sequence[str], statistics: MotionStatistics, is_smooth: np.ndarray
    ) -> Iterator[DatasetProblem]:
        if not is_smooth.any():
            return
        typical_steps = np.ma.median(np.ma.masked_equal(statistics.p90_step, 0), axis=0).filled(0)
        # A mostly idle joint has tiny steps, so the steps of the more active joints are a lower bound.
        typical_steps = np.maximum(typical_steps, np.quantile(typical_steps[is_smooth], 0.75, method="lower"))
        thresholds = np.maximum(
            MIN_JUMP_STEP_RATIO * typical_steps,
            MIN_JUMP_RANGE_FRACTION * (statistics.high.max(0) - statistics.low.min(0)),
        )
        jumps_by_location = defaultdict(list)
        for episode_index, index in np.argwhere(is_smooth & (statistics.max_step > thresholds)).tolist():
            jump = names[index], statistics.max_step[episode_index, index], typical_steps[index]
            frame = int(statistics.max_step_frame[episode_index, index])
            jumps_by_location[episode_index, frame].append(jump)
        for (episode_index, frame), jumps in sorted(jumps_by_location.items()):
            name, jump_size, p90_step = jumps[0]
            message = (
                f"{modality} '{name}' jumps by {jump_size:.3g} at frame {frame} "
                f"(90th-percentile step: {p90_step:.2g})."
            )
            if len(jumps) > 1:
                message += (
                    f" Other dimensions that jump: {format_truncated_list([jump[0] for jump in jumps[1:]])}."
                )
            yield DatasetProblem("warning", message, self.episode_names[episode_index], frame, "jump")

    def _find_episode_unit_mismatches(
        self,
        modality: str,
        names: Sequence[str],
        statistics: MotionStatistics,
        differential_indices: np.ndarray,
    ) -> Iterator[DatasetProblem]:
        """Find the episodes whose magnitudes differ from the median episode's by a large factor.

        One mismatched dimension in `differential_indices` is not reported, since a task may barely use it.
        """
        magnitudes = statistics.magnitude
        medians = np.quantile(magnitudes, 0.5, axis=0, method="lower")
        is_comparable, is_mismatched = _compare_magnitudes(magnitudes, medians)
        # An idle joint is small too, but a rescaled one preserves the ratio of its range to its magnitude.
        with np.errstate(all="ignore"):
            relative_ranges = (statistics.high - statistics.low) / magnitudes
            range_ratios = relative_ranges / np.median(np.nan_to_num(relative_ranges), axis=0)
        is_rescaled = _compare_magnitudes(magnitudes, medians, 2 * UNIT_MISMATCH_RATIO)[1]
        is_rescaled &= np.minimum(magnitudes, medians) > 2 * NOISE_FLOOR  # A joint may stay near 0.
        is_rescaled &= (range_ratios > 0.2) & (range_ratios < 5)
        is_normal = ~is_rescaled & (magnitudes > NOISE_FLOOR)
        smallest = magnitudes.min(0, where=is_normal, initial=np.inf)
        largest = magnitudes.max(0, where=is_normal, initial=0)
        is_rescaled &= (MIN_SEPARATION_RATIO * magnitudes < smallest) | (
            magnitudes > MIN_SEPARATION_RATIO * largest
        )
        is_rescaled[:, differential_indices] = False
        for episode_index in np.flatnonzero(is_mismatched.any(1)):
            is_majority = 2 * is_mismatched[episode_index].sum() > is_comparable[episode_index].sum() > 1
            is_reported = is_mismatched[episode_index] if is_majority else is_rescaled[episode_index]
            if indices := np.flatnonzero(is_reported).tolist():
                first_index = indices[0]
                name_list = format_truncated_list([names[index] for index in indices])
                yield DatasetProblem(
                    "error" if is_majority and modality == "state" else "warning",
                    f"the {modality} seems to be in other units ({name_list}): "
                    f"'{names[first_index]}' reaches {magnitudes[episode_index, first_index]:.3g}, "
                    f"but the median episode reaches {medians[first_index]:.3g}.",
                    self.episode_names[episode_index],
                    code="unit_mismatch",
                )

    def _find_action_unit_mismatches(
        self, state: MotionStatistics, action: MotionStatistics
    ) -> Iterator[DatasetProblem]:
        """Find the action dimensions whose magnitude is far from that of their state dimension."""
        measured, commanded, mismatches = np.median(state.magnitude, 0), np.median(action.magnitude, 0), []
        for index, dimension in enumerate(self.embodiment.actions):
            state_index = (
                self.embodiment.get_state_index(index)
                if dimension.kind == "unknown"
                else dimension.state_index
            )
            if state_index is not None and dimension.kind not in DISCONTINUOUS_KINDS:
                smaller, larger = sorted((measured[state_index], commanded[index]))
                if smaller > NOISE_FLOOR and larger > 2 * UNIT_MISMATCH_RATIO * smaller:
                    mismatches.append(
                        f"{dimension.name} ({commanded[index]:.3g} vs. {measured[state_index]:.3g})"
                    )
        if mismatches:
            cause = (
                f"the action and the state seem to have different units: {format_truncated_list(mismatches)}."
            )
            yield DatasetProblem(
                "warning", f"{cause} Do not list these in data.relative.", code="unit_mismatch"
            )
