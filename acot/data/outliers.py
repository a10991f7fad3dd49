"""Replacing corrupt values, such as a bus error's 0xFFFF, before they affect the statistics or the targets.

An excursion is a run of frames in which one dimension is far outside the range of 98% of its values. It is
corrupt if it starts and ends abruptly. The more it resembles a valid command, the larger the required margin.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from acot.codec.representation import Representation
from acot.codec.rotations import align_to_centers
from acot.data.frames import FrameFile
from acot.data.idle_detection import find_runs
from acot.types import DatasetProblem, Embodiment, compute_gripper_mask

# Distances beyond the 1st and the 99th percentile, in multiples of the range between the two
SMOOTH_MARGIN, NOISY_MARGIN, COMMAND_MARGIN = 3, 10, 30
MAX_SPIKE_FRAMES = 2
MIN_SPIKE_STEPS = 20  # The minimum height of a spike within the margin, in mean steps
MIN_MOVING_RANGE, MIN_RANGE = 0.02, 0.002  # A dimension with a range below MIN_MOVING_RANGE is idle.
MIN_SMOOTH_STEPS = 8  # The minimum range of a smooth dimension, in mean steps. White noise has 4.
MIN_RESPONSE_CORRELATION, MIN_RESPONSE_FRAMES = 0.7, 10  # Between an action and a state value's change


class Excursion(NamedTuple):
    dimension: int
    episode_index: int
    frames: range
    peak: float  # The value that is farthest from the range
    distance: float  # From the range to the peak, in multiples of the range
    is_abrupt: bool


def repair_outliers(
    file: FrameFile, embodiment: Embodiment, representation: Representation, episode_names: Sequence[str]
) -> list[DatasetProblem]:
    """Overwrite each corrupt value in `file` with the last valid one. Return one warning per excursion."""
    problems = []
    for modality, names in (("state", embodiment.state_names), ("action", embodiment.action_names)):
        for outlier in _find_outliers(file, modality, embodiment, representation):
            frames, episode_name = outlier.frames, episode_names[outlier.episode_index]
            source_frame = frames.start - 1 if frames.start else frames.stop
            file.copy_value(modality, outlier.episode_index, outlier.dimension, source_frame, frames)
            location = f"frame {frames.start}" if len(frames) == 1 else f"frames {frames.start}-{frames[-1]}"
            # The statistics cache key includes this message, so rewording it invalidates those entries.
            message = (
                f"{modality} '{names[outlier.dimension]}' has the outlier {outlier.peak:.5g} at {location}. "
                f"Training uses the value of frame {source_frame}, unless data.repair_outliers = false."
            )
            problems.append(
                DatasetProblem("warning", message, episode_name, frames.start, "outlier", frames[-1])
            )
    return problems


def _find_outliers(
    file: FrameFile, modality: str, embodiment: Embodiment, representation: Representation
) -> Iterator[Excursion]:
    is_state, relative = modality == "state", representation.relative
    rotations = representation.rotations.state if is_state else representation.rotations.actions
    sample = np.sort(align_to_centers(getattr(file.read_sample(), modality), rotations), 0).astype(np.float64)
    tail_count = min(max(len(sample) // 100, 2), (len(sample) - 1) // 10)
    low, high = sample[tail_count], sample[-1 - tail_count]
    width, is_moving = high - low, high - low > MIN_MOVING_RANGE
    unit = np.where(width > 0, width.clip(min=MIN_RANGE), width.max(initial=1))

    def read_episodes() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return (
            (raw, align_to_centers(raw, rotations).astype(np.float64)) for raw in file.read_modality(modality)
        )

    mean_step, mean_jump = np.zeros((2, len(width)))
    for _, values in read_episodes():
        steps = np.abs(np.diff(values.clip(low, high), axis=0))
        mean_step += steps.sum(0)
        mean_jump += steps.sum(0, where=steps > width / 4)
    mean_step, mean_jump = np.array([mean_step, mean_jump]) / sum(file.episode_lengths)
    is_smooth = is_moving & (width > MIN_SMOOTH_STEPS * mean_step) & (2 * mean_jump < mean_step)
    is_smooth &= ~compute_gripper_mask(embodiment, modality)
    if not is_state:
        is_smooth &= np.array([action.kind not in ("delta", "velocity") for action in embodiment.actions])
    # Relative actions have a small scale, which even a spike within the margin would dominate.
    is_relative = np.isin(np.arange(len(width)), list(relative.values() if is_state else relative))
    min_spike = np.where(is_smooth & is_relative, np.maximum(MIN_SPIKE_STEPS * mean_step, width / 10), np.inf)

    excursions = defaultdict(list)
    for episode_index, (raw_values, values) in enumerate(read_episodes()):
        distances = np.maximum(low - values, values - high) / unit
        is_suspect = distances > SMOOTH_MARGIN
        for dimension in np.flatnonzero((np.abs(np.diff(values, axis=0)) > min_spike).any(0)).tolist():
            is_suspect[:, dimension] |= _find_spikes(
                values[:, dimension], min_spike[dimension], width[dimension]
            )
        for dimension in np.flatnonzero(is_suspect.any(0)).tolist():
            column = distances[:, dimension]
            for frames in find_runs(is_suspect[:, dimension]):
                adjacent = [frame for frame in (frames.start - 1, frames.stop) if 0 <= frame < len(column)]
                is_abrupt = bool(adjacent) and column[adjacent].max() < 1
                frame = frames[column[frames].argmax()]
                peak = float(raw_values[frame, dimension])
                excursions[dimension].append(
                    Excursion(dimension, episode_index, frames, peak, column[frame], is_abrupt)
                )

    for dimension, candidates in sorted(excursions.items()):
        spike_margin = -np.inf if is_smooth[dimension] or is_relative[dimension] else NOISY_MARGIN
        run_margin: float = NOISY_MARGIN if is_relative[dimension] else COMMAND_MARGIN
        if not is_moving[dimension]:  # An idle dimension's range does not bound the level of a command.
            run_margin = np.inf
        outliers = [
            excursion
            for excursion in candidates
            if excursion.is_abrupt
            and excursion.distance
            > (spike_margin if len(excursion.frames) <= MAX_SPIKE_FRAMES else run_margin)
        ]
        if not is_smooth[dimension]:
            max_episode_count = max(2, len(file.episode_lengths) / 2) if width[dimension] else 2
            outliers = _exclude_valid_commands(outliers, candidates, max_episode_count)
        elif not is_relative[dimension]:  # Such as a contact force
            outliers = _exclude_valid_commands(outliers, candidates, np.inf)
        may_be_motion = not is_state and not is_relative[dimension]
        for outlier in outliers:
            if not (
                may_be_motion and outlier.distance < COMMAND_MARGIN and _has_state_response(file, outlier)
            ):
                yield outlier


def _find_spikes(values: np.ndarray, min_step: float, width: float) -> np.ndarray:
    """bool [T]: the frames of `values` [T] between a step above `min_step` and a step back.

    At an end of the episode there is only one step, which must also exceed `width`, the dimension's range.
    """
    is_spike = np.zeros(len(values), bool)
    for start, stop in pairwise(np.flatnonzero(np.abs(np.diff(values)) > min_step) + 1):
        has_returned = abs(values[stop] - values[start - 1]) < abs(values[start] - values[start - 1]) / 2
        is_spike[start:stop] = has_returned and stop - start <= MAX_SPIKE_FRAMES and not is_spike[start - 1]
    for direction in (1, -1):
        steps = np.abs(np.diff(values[::direction][: MAX_SPIKE_FRAMES + 2]))
        max_step_index = int(steps.argmax())
        if (
            max_step_index < MAX_SPIKE_FRAMES
            and steps[max_step_index] > width
            and (steps > min_step).sum() == 1
        ):
            is_spike[::direction][: max_step_index + 1] = True
    return is_spike


def _exclude_valid_commands(
    outliers: list[Excursion], excursions: list[Excursion], max_episode_count: float
) -> list[Excursion]:
    """Drop outliers whose magnitude occurs in valid `excursions`, or in over `max_episode_count` episodes."""
    valid_peaks = [abs(excursion.peak) for excursion in set(excursions) - set(outliers)]
    episode_peaks = {
        excursion.episode_index: abs(excursion.peak)
        for excursion in sorted(outliers, key=lambda excursion: abs(excursion.peak))
    }
    if len(episode_peaks) > max_episode_count:
        valid_peaks.append(float(np.median(list(episode_peaks.values()))))
    return [
        excursion
        for excursion in outliers
        if abs(excursion.peak) >= SMOOTH_MARGIN * max(valid_peaks, default=0)
    ]


def _has_state_response(file: FrameFile, excursion: Excursion) -> bool:
    """Whether a state dimension responds to the action. A corrupt action destroys the correlation."""
    start = sum(file.episode_lengths[: excursion.episode_index])
    episode = file.read([range(start, start + file.episode_lengths[excursion.episode_index])])
    columns = np.c_[episode.action[:-1, excursion.dimension], np.diff(episode.state, axis=0)]
    if len(columns) < MIN_RESPONSE_FRAMES:
        return False
    with np.errstate(invalid="ignore", divide="ignore"):  # A constant column gives NaN.
        return bool((np.abs(np.corrcoef(columns.T)[0, 1:]) > MIN_RESPONSE_CORRELATION).any())
