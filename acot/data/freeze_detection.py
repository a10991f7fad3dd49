"""Finding the intervals in which a camera repeats one image while the robot moves.

Shapes: T frames, S state dimensions.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from acot.data.idle_detection import find_stationary_intervals
from acot.types import DatasetProblem

# Compression noise grows with the contrast, so a block's tolerance is a fraction of the large changes.
TOLERANCE_FRACTION, TOLERANCE_BOUNDS = 0.12, (5, 12)  # The bounds are in uint8 levels.
MIN_SECONDS, MIN_FRAME_COUNT = 0.5, 5  # A slow camera repeats each image for a few frames.
MIN_DISPLACEMENT, POSE_TOLERANCE = 0.1, 0.02  # Fractions of a joint's range: it moves, and it waits
LAG_MARGIN = 2  # Frames
# An arm enters the view gradually, so a small jump is no recovery. A large one is sufficient evidence.
MIN_JUMP_RATIO, SUFFICIENT_JUMP_RATIO = 0.6, 2.5


class StaticInterval(NamedTuple):
    frames: range
    is_moving: np.ndarray  # bool [S]: the joints that move in it
    moving_frame_count: int  # Without a wait at either end
    jump_ratio: float | None  # The image change that ends it, relative to the next ones. None: it never ends.


class StaticIntervals(NamedTuple):
    """One camera's intervals in one episode."""

    intervals: list[StaticInterval]
    is_moving: np.ndarray  # bool [S]: the joints that move in the episode
    frame_count: int


def find_static_intervals(
    brightness: np.ndarray, motion: np.ndarray, joints: np.ndarray, fps: float
) -> StaticIntervals:
    """The intervals in which `brightness` [T, blocks] is constant, but normalized `joints` [T, S] move."""
    intervals = []
    min_length = max(round(MIN_SECONDS * fps), MIN_FRAME_COUNT)
    max_changes = np.sort(np.abs(np.diff(brightness, axis=0, prepend=brightness[:1])).max(1))
    tolerance = float(
        np.clip(TOLERANCE_FRACTION * max_changes[int(0.9 * len(max_changes))], *TOLERANCE_BOUNDS)
    )
    for frames in find_stationary_intervals(brightness, tolerance, min_length):
        poses = joints[frames.start : frames.stop]
        if (is_moving := np.ptp(poses, axis=0) > MIN_DISPLACEMENT).any():
            count = min((np.abs(poses - poses[end]) > POSE_TOLERANCE).any(1).sum() for end in (0, -1))
            changes = motion[frames.stop - 1 : frames.stop + 4]
            # The maximum of a few steps, since a slow camera's image changes only in some of them
            ratio = float(changes[0] / max(changes[1:].max(), 0.1)) if len(changes) > 1 else None
            intervals.append(StaticInterval(frames, is_moving, int(count), ratio))
    return StaticIntervals(intervals, np.ptp(joints, axis=0) > MIN_DISPLACEMENT, len(joints))


def find_frozen_intervals(
    camera: str, episodes: Mapping[str, StaticIntervals], lags: Mapping[str, int]
) -> Iterator[DatasetProblem]:
    """Separate a stalled camera from one that does not see the joints that move, such as another arm's.

    A stalled camera's image jumps when it recovers, and in most episodes the same joints do change its image.
    After a wait, a lagging camera stays static for its lag, which `lags` has by episode name.
    """
    moving_counts = sum(episode.is_moving.astype(int) for episode in episodes.values())
    static_counts = sum(
        np.any([interval.is_moving for interval in episode.intervals], axis=0).astype(int)
        for episode in episodes.values()
    )
    is_visible = static_counts <= np.maximum(moving_counts / 2, 1)
    is_always_static = all(
        [len(interval.frames) for interval in episode.intervals] == [episode.frame_count]
        for episode in episodes.values()
    )
    for name, episode in episodes.items():
        for frames, is_moving, moving_frame_count, jump_ratio in episode.intervals:
            if (is_visible & is_moving).any():
                is_frozen = jump_ratio is None or jump_ratio > MIN_JUMP_RATIO
            else:
                is_frozen = is_always_static or (jump_ratio or 0) > SUFFICIENT_JUMP_RATIO
            if is_frozen and moving_frame_count > abs(lags[name]) + LAG_MARGIN:
                message = (
                    f"the camera '{camera}' is frozen in frames {frames[0]}-{frames[-1]}, "
                    "while the robot moves."
                )
                yield DatasetProblem(
                    "warning", message, name, frames[0], "frozen_camera", frames[-1], camera=camera
                )
