"""Mapping sample indices to frames, as a pure function of the seed and the sample index."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache

import numpy as np

from acot.types import Episode

SHUFFLE_STREAM_ID = 0  # Separates the shuffle from other random streams with the same seed
FEISTEL_ROUND_COUNT = 8
RESET_PATTERN = re.compile("reset|return|default", re.IGNORECASE)
MAX_RESET_LENGTH, TRUNCATED_RESET_LENGTH = 91, 46  # In frames, including both ends


def select_subtask_frames(episode: Episode) -> list[range]:
    """The frame ranges that the ACoT-VLA reference code samples. Without subtasks, the full episode."""
    is_sampled = np.zeros(len(episode), bool)
    for frames in filter(None, episode.subtasks):
        is_long_reset = (
            RESET_PATTERN.search(episode.instructions[frames.start]) and len(frames) > MAX_RESET_LENGTH
        )
        is_sampled[frames.start : frames.start + TRUNCATED_RESET_LENGTH if is_long_reset else frames.stop] = (
            True
        )
    boundaries = np.flatnonzero(np.diff(is_sampled, prepend=False, append=False)).tolist()
    return list(map(range, boundaries[::2], boundaries[1::2])) or [range(len(episode))]


class FrameSubset:
    """Ranges of frames that are indexed as one concatenated array."""

    def __init__(self, segments: Sequence[range]) -> None:
        self.segments = list(segments)
        self._offsets = np.cumsum([0, *map(len, segments)])
        self._shifts = np.array([frames.start for frames in segments], int) - self._offsets[:-1]

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return indices + self._shifts[np.searchsorted(self._offsets, indices, "right") - 1]

    def sample_evenly(self, max_count: int) -> np.ndarray:
        """Up to `max_count` evenly spaced frames."""
        return self[np.linspace(0, len(self) - 1, min(len(self), max_count), dtype=int)]


@dataclass(frozen=True)
class MixtureSampler:
    """Interleaves the subsets in proportion to their weights, and reshuffles each subset in every epoch."""

    subsets: Sequence[FrameSubset]
    weights: Sequence[float]

    def __len__(self) -> int:
        return sum(map(len, self.subsets))

    @cached_property
    def _segment_starts(self) -> np.ndarray:
        return np.sort([segment.start for subset in self.subsets for segment in subset.segments])

    def map_to_initial_frames(self, frames: np.ndarray, length: int) -> np.ndarray:
        """Map each frame to one of the first `length` frames of its segment."""
        starts = self._segment_starts[np.searchsorted(self._segment_starts, frames, "right") - 1]
        return starts + (frames - starts) % length

    def sample_frames(self, seed: int, samples: range) -> np.ndarray:
        frames = np.empty(len(samples), int)
        slots, sample_indices = np.arange(len(samples)), list(samples)
        for subset_index, subset in enumerate(self.subsets):
            # Of the first n samples that no earlier subset took, this one takes floor(n * fraction).
            fraction = Fraction(self.weights[subset_index]) / sum(map(Fraction, self.weights[subset_index:]))
            numerator, denominator = fraction.as_integer_ratio()
            taken_counts = np.array([index * numerator // denominator for index in sample_indices], int)
            next_counts = np.array([(index + 1) * numerator // denominator for index in sample_indices], int)
            is_taken = next_counts > taken_counts
            epochs, indices = np.divmod(taken_counts[is_taken], len(subset))
            for epoch in np.unique(epochs).tolist():
                is_in_epoch = epochs == epoch
                epoch_seed = (seed, SHUFFLE_STREAM_ID, subset_index, epoch)
                permuted = permute_indices(indices[is_in_epoch], len(subset), epoch_seed)
                frames[slots[is_taken][is_in_epoch]] = subset[permuted]
            slots, sample_indices = slots[~is_taken], (sample_indices - taken_counts)[~is_taken].tolist()
        return frames


def permute_indices(indices: np.ndarray, count: int, seed: tuple[int, ...]) -> np.ndarray:
    """Apply a random permutation of range(count) to `indices`, without materializing the permutation.

    A Feistel network permutes the cells of a square grid. Cycle walking maps them back into range(count).
    """
    grid_size = math.isqrt(count - 1) + 1
    result, is_pending = indices.copy(), np.ones(len(indices), bool)
    while is_pending.any():
        row, column = np.divmod(result[is_pending], grid_size)
        for round_key in _generate_round_keys(seed, grid_size):
            row, column = column, (row + round_key[column]) % grid_size
        result[is_pending] = row * grid_size + column
        is_pending = result >= count
    return result


@lru_cache(maxsize=64)
def _generate_round_keys(seed: tuple[int, ...], grid_size: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(grid_size, size=(FEISTEL_ROUND_COUNT, grid_size))
