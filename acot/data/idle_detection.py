"""Finding the frames in which the robot waits, which `inspect` reports and data.trim_idle removes.

Shapes: T frames, D dimensions.
"""

from collections.abc import Iterator

import numpy as np

from acot.types import Embodiment, Episode, compute_gripper_mask

DEFAULT_FPS = 30  # For a dataset that does not store its frame rate
# A stationary interval is idle if it lasts this fraction of the episode, clipped to the durations below.
MIN_EPISODE_FRACTION = 0.2
BOUNDARY_SECONDS, PAUSE_SECONDS = (1.0, 2.0), (1.5, 2.5)  # At the start or the end, and in between
MIN_FRAME_COUNT = 8
SETTLING_SECONDS = 0.5  # Retained after a motion, so that a policy still learns to stop
# A stationary dimension stays within a multiple of its noise, clipped to these fractions of its range.
NOISE_MULTIPLE, MIN_RANGE_FRACTION, MAX_RANGE_FRACTION = 10, 0.01, 0.03


def find_idle_frames(episode: Episode, embodiment: Embodiment) -> np.ndarray:
    """bool [T]: the frames to remove from idle starts, pauses and ends. The remaining frames have none.

    An episode without any motion, or with a value that is not finite, has no such frame.
    """
    values = np.hstack([episode.state, episode.action], dtype=np.float64)
    is_idle = np.zeros(len(values), bool)
    if not values.size or not np.isfinite(values).all():
        return is_idle
    is_gripper = np.concatenate([compute_gripper_mask(embodiment, name) for name in ("state", "action")])
    while True:  # Removing frames changes the noise estimate, and so the tolerances.
        remaining = np.flatnonzero(~is_idle)
        frames = _find_removable_frames(values[remaining], is_gripper, embodiment.fps or DEFAULT_FPS)
        if not frames:
            return is_idle
        is_idle[remaining[frames]] = True


def find_runs(mask: np.ndarray) -> list[range]:
    """The maximal runs of True in `mask` [T]."""
    boundaries = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(map(range, boundaries[::2], boundaries[1::2]))


def compute_typical_range(ranges: np.ndarray) -> float:
    """A high quantile of `ranges` [D]: the range of a joint that moves, even if most of them do not."""
    return float(np.sort(ranges)[int(0.9 * (len(ranges) - 1))])


def find_stationary_intervals(
    values: np.ndarray, tolerances: np.ndarray | float, min_length: int
) -> Iterator[range]:
    """Disjoint intervals of `min_length` or more frames in which `values` [T, D] stay in `tolerances`."""
    stop = 0
    for start in _find_candidate_starts(values, tolerances, min_length).tolist():
        if start >= stop and (length := _count_stationary_frames(values[start:], tolerances)) >= min_length:
            stop = start + length
            yield range(start, stop)


def _find_candidate_starts(values: np.ndarray, tolerances: np.ndarray | float, length: int) -> np.ndarray:
    displacements = np.abs(values[length - 1 :] - values[: max(len(values) - length + 1, 0)])
    return np.flatnonzero((displacements <= tolerances).all(1))


def _find_removable_frames(values: np.ndarray, is_gripper: np.ndarray, fps: float) -> list[int]:
    boundary_length, pause_length = (
        max(round(min(max(MIN_EPISODE_FRACTION * len(values), low * fps), high * fps)), MIN_FRAME_COUNT)
        for low, high in (BOUNDARY_SECONDS, PAUSE_SECONDS)
    )
    ranges = np.ptp(values, axis=0)
    # The range of an unused joint is only noise, so the joints that move bound its tolerance.
    upper_bounds = MAX_RANGE_FRACTION * np.maximum(ranges, compute_typical_range(ranges) * ~is_gripper)
    if not len(_find_candidate_starts(values, upper_bounds, boundary_length)):
        return []
    tolerances = np.clip(NOISE_MULTIPLE * _estimate_noise(values), MIN_RANGE_FRACTION * ranges, upper_bounds)

    start = _count_stationary_frames(values, tolerances)
    if start == len(values):
        return []
    stop = len(values) - _count_stationary_frames(values[start:][::-1], tolerances)
    settling_length = max(round(SETTLING_SECONDS * fps), 1)
    # The last frame of each interval is retained, since its action starts the motion.
    frames = list(range(start - 1)) if start >= boundary_length else []
    for pause in find_stationary_intervals(values[start:stop], tolerances, pause_length):
        frames += range(start + pause.start + settling_length, start + pause.stop - 1)
    if len(values) - stop >= boundary_length:
        frames += range(stop + settling_length, len(values))
    return frames


def _count_stationary_frames(values: np.ndarray, tolerances: np.ndarray | float) -> int:
    """The length of the longest prefix of `values` [T, D] whose range is within `tolerances` [D]."""
    length = 64  # Doubled as needed, so that the time does not depend on T
    while True:
        prefix = values[:length]
        ranges = np.maximum.accumulate(prefix) - np.minimum.accumulate(prefix)
        if (count := int((ranges <= tolerances).all(1).sum())) < length:
            return count
        length *= 2


def _estimate_noise(values: np.ndarray) -> np.ndarray:
    """[D]: the median size of the steps that reverse direction. Smooth motion reverses with tiny steps."""
    steps = np.diff(values, axis=0)
    # An encoder's value can be constant for several frames between two steps.
    last_nonzero = np.maximum.accumulate(np.where(steps != 0, np.arange(len(steps))[:, None], 0))
    previous, steps = np.take_along_axis(steps, last_nonzero, 0)[:-1], steps[1:]
    is_reversal = previous * steps < 0
    sizes = np.sort(np.where(is_reversal, np.minimum(np.abs(previous), np.abs(steps)), np.inf), axis=0)
    counts = is_reversal.sum(0)
    return np.where(counts, sizes[(counts - 1).clip(0) // 2, np.arange(len(counts))], 0)
