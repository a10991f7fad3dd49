"""Recognizing an episode that was trimmed, extended, or stored with other dimensions.

Each window of consecutive values in one dimension is hashed. An episode's sketch is its smallest hashes
(MinHash), which are a uniform sample over time and dimensions.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from acot.types import Episode

WINDOW_LENGTH = 8  # Frames
SKETCH_SIZE, CANDIDATE_COUNT, MIN_MATCH_COUNT = 16, 64, 2  # In hashes
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
STORED_DTYPE = "<u4"  # A hash's low 32 bits. The high bits of the smallest hashes are nearly constant.


def hash_windows(episode: Episode) -> np.ndarray:
    """The unique window hashes, uint32 [N], in sketch order. Windows with a repeated value are skipped."""
    values = np.hstack([episode.state, episode.action]).astype(np.float32)
    bits, window_count = values.view(np.uint32), max(0, len(values) - WINDOW_LENGTH + 1)
    hashes = np.zeros((window_count, values.shape[1]), np.uint64)
    is_moving = np.ones(hashes.shape, bool)
    for offset in range(WINDOW_LENGTH):
        current = bits[offset : offset + window_count]
        hashes = (hashes ^ current) * HASH_MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
        if offset:
            is_moving &= current != bits[offset - 1 : offset - 1 + window_count]
    return np.unique(hashes[is_moving]).astype(STORED_DTYPE)


def build_sketches(candidates: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Hexadecimal sketches by fingerprint, from the first CANDIDATE_COUNT of each episode's `hash_windows`.

    Hashes that occur in several episodes, as in a scripted motion to the home pose, are omitted.
    """
    hashes, counts = np.unique(np.concatenate(list(candidates.values())), return_counts=True)
    return {
        fingerprint: values[counts[np.searchsorted(hashes, values)] == 1][:SKETCH_SIZE].tobytes().hex()
        for fingerprint, values in candidates.items()
    }


class SketchIndex:
    def __init__(self, sketches: Sequence[str]) -> None:
        arrays = [np.frombuffer(bytes.fromhex(sketch), STORED_DTYPE) for sketch in sketches or [""]]
        self._hashes, first_indices = np.unique(np.concatenate(arrays), return_index=True)
        self._sketch_indices = np.repeat(range(len(arrays)), list(map(len, arrays)))[first_indices]

    def has_overlap(self, hashes: np.ndarray) -> bool:
        """Whether the episode with these `hash_windows` shares motion with one of the sketched episodes."""
        if not self._hashes.size:
            return False
        indices = np.searchsorted(self._hashes, hashes).clip(max=self._hashes.size - 1)
        matches = self._sketch_indices[indices[self._hashes[indices] == hashes]]
        return bool((np.unique(matches, return_counts=True)[1] >= MIN_MATCH_COUNT).any())
