"""Finding the episodes that are a copy of another, or of a part of it, in linear time."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from acot.data.validation import EpisodeSummary
from acot.types import DatasetProblem, Episode

SKETCH_SIZE = 32
MIN_HASH_COUNT, MIN_SAMPLE_SIZE = 4, 8  # Of a whole episode, and of a sample of one
MIN_CONTAINED_FRACTION = 0.95  # Scripted episodes can share a long approach.


def compute_frame_sketch(episode: Episode) -> np.ndarray:
    """uint64 [<= SKETCH_SIZE]: the smallest hashes of pairs of consecutive frames (a bottom-k MinHash)."""
    rows = np.hstack([episode.state, episode.action], dtype=np.float32).view(np.uint32).astype(np.uint64)
    pairs = np.hstack([rows[:-1], rows[1:]])
    multipliers = np.random.default_rng(0).integers(2**64, size=pairs.shape[1], dtype=np.uint64)
    return np.unique(pairs @ multipliers)[:SKETCH_SIZE].copy()


def find_duplicates(
    episodes: Sequence[EpisodeSummary], sketches: Sequence[np.ndarray]
) -> Iterator[DatasetProblem]:
    """Report each copy. The original is the longest episode, and the first of equally long ones."""
    index_by_fingerprint: dict[str, int] = {}
    index_by_hash: dict[int, int] = {}
    for index in sorted(range(len(episodes)), key=lambda index: -episodes[index].length):
        episode, hashes = episodes[index], sketches[index].tolist()
        original_index = index_by_fingerprint.setdefault(episode.fingerprint, index)
        if original_index == index:
            counts = Counter(index_by_hash[value] for value in hashes if value in index_by_hash)
            candidates = (candidate for candidate, _ in counts.most_common())
            original_index = next(
                (other for other in candidates if _is_contained(sketches[index], sketches[other])), index
            )
        if original_index == index:
            for value in hashes:
                index_by_hash.setdefault(value, index)
            continue
        original = episodes[original_index]
        part = "" if original.length == episode.length else "a part of "
        message = f"the states and actions are a copy of {part}{original.name}."
        yield DatasetProblem("warning", message, episode.name, 0, "duplicate_episode", episode.length - 1)


def _is_contained(sketch: np.ndarray, other_sketch: np.ndarray) -> bool:
    # A full sketch has no information on the hashes above its last one.
    sample = sketch[sketch <= other_sketch[-1]] if len(other_sketch) == SKETCH_SIZE else sketch
    min_size = MIN_HASH_COUNT if len(sample) == len(sketch) else MIN_SAMPLE_SIZE
    return len(sample) >= min_size and np.isin(sample, other_sketch).mean() >= MIN_CONTAINED_FRACTION
