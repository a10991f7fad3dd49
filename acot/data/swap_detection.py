"""Finding the episodes in which two cameras are swapped, by comparing each with its usual appearance.

Shapes: E episodes, C cameras, F features.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from PIL import Image

from acot.data.validation import EpisodeSummary
from acot.types import DatasetProblem

GRID_SIZE = 8
MIN_EPISODE_COUNT, MAX_REFERENCE_COUNT = 3, 32
MIN_DEVIATION = 4  # In uint8 levels, so that a feature without any variation cannot dominate
MAX_DISTANCE_RATIO = 0.85  # Between the swapped assignment and the stored one


def compute_appearance(blocks: np.ndarray) -> np.ndarray:
    """uint8 [F]: the mean color and the variation of each region of `blocks` [T, rows, columns, 3]."""
    channels = np.dstack([blocks.mean(0), blocks.std(0).mean(-1)]).round().astype(np.uint8)
    # In the mode RGBA, the last channel would weight the others.
    image = Image.frombytes("CMYK", channels.shape[1::-1], channels.tobytes())
    return np.asarray(image.resize((GRID_SIZE, GRID_SIZE), Image.Resampling.BILINEAR)).ravel()


def find_swapped_cameras(
    cameras: Sequence[str], episodes: Sequence[EpisodeSummary], appearances: np.ndarray
) -> Iterator[DatasetProblem]:
    """`appearances` is [E, C, F]. The assignment of the majority of the episodes counts as correct."""
    if len(episodes) < MIN_EPISODE_COUNT:
        return
    references = np.random.default_rng(0).permutation(len(episodes))[:MAX_REFERENCE_COUNT]
    for first, second in combinations(range(len(cameras)), 2):
        pairs = appearances[:, [first, second]].astype(np.float32)
        pairs /= np.median(np.abs(pairs - np.median(pairs, axis=0)), axis=0).mean(0) + MIN_DEVIATION
        stored, swapped = (_compute_distances(pairs, references, order) for order in ([0, 1], [1, 0]))
        is_swapped = swapped < MAX_DISTANCE_RATIO * stored
        message = f"the cameras '{cameras[first]}' and '{cameras[second]}' seem to be swapped."
        for episode in (episodes[index] for index in np.flatnonzero(is_swapped).tolist()):
            yield DatasetProblem("warning", message, episode.name, 0, "swapped_cameras", episode.length - 1)


def _compute_distances(pairs: np.ndarray, references: np.ndarray, order: list[int]) -> np.ndarray:
    """[E]: the mean distance of `pairs` [E, 2, F] to the nearest half of the reordered `references`."""
    distances = np.array([np.abs(pairs - pairs[index, order]).mean(2) for index in references])
    distances[np.arange(len(references)), references] = np.inf  # An episode is not its own reference.
    return np.sort(distances, axis=0)[: (len(references) + 1) // 2].mean(0).sum(1)
