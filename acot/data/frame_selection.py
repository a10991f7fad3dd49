"""Selecting an episode's frames: data.camera_lag, data.action_shift and data.trim_idle.

Shapes: T stored frames, N selected frames.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, compress, repeat

import numpy as np

from acot.config import DatasetConfig
from acot.data.idle_detection import find_idle_frames, find_runs
from acot.errors import DatasetError
from acot.types import Embodiment, Episode

FRAME_SELECTION_KEYS = ("camera_lag", "action_shift", "trim_idle")


@dataclass(frozen=True)
class FrameSelection:
    """The stored frames whose states an episode retains. Its size does not depend on T."""

    runs: list[range]
    source_fingerprint: str  # Of all stored frames

    @property
    def frames(self) -> np.ndarray:
        """[N], ascending."""
        return np.fromiter(chain.from_iterable(self.runs), int)

    def select_images(self, images: Iterable[np.ndarray], lag: int) -> Iterator[np.ndarray]:
        """Yield the image `lag` frames after each selected frame, and stop decoding after the last one."""
        selectors: list[Iterable[bool]] = []
        stop = -lag
        for run in self.runs:
            selectors += [repeat(False, run.start - stop), repeat(True, len(run))]
            stop = run.stop
        return compress(images, chain.from_iterable(selectors))


def has_frame_selection(config: DatasetConfig) -> bool:
    return config.trim_idle or any([config.action_shift, *config.camera_lag.values()])


def compute_frame_selection(
    episode: Episode, embodiment: Embodiment, config: DatasetConfig
) -> FrameSelection:
    """Select the frames that have an action and every image after shifting, then remove the idle ones."""
    offsets = [0, config.action_shift, *config.camera_lag.values()]
    frames = np.arange(-min(offsets), len(episode) - max(offsets))
    if len(episode) and not len(frames):
        raise DatasetError(
            f"{episode.name}: data.camera_lag and data.action_shift remove {max(offsets) - min(offsets)} "
            f"frames, but the episode has only {len(episode)}."
        )
    if config.trim_idle:
        frames = frames[~find_idle_frames(select_frames(episode, frames, config.action_shift), embodiment)]
    return FrameSelection(find_runs(np.bincount(frames) > 0), episode.fingerprint)


def select_frames(episode: Episode, frames: np.ndarray, action_shift: int) -> Episode:
    """The episode of `frames` [N], ascending, each with the action `action_shift` frames after it."""
    subtasks = (range(*np.searchsorted(frames, (span.start, span.stop))) for span in episode.subtasks)
    return Episode(
        episode.name,
        episode.state[frames],
        episode.action[frames + action_shift],
        [episode.instructions[frame] for frame in frames.tolist()],
        tuple(filter(None, subtasks)),
    )
