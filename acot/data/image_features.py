"""Small summaries of a camera's images, on which the dataset audit runs instead of on the pixels.

Shapes: T frames, S state dimensions.
"""

from collections.abc import Iterable
from itertools import islice

import numpy as np

from acot.data.idle_detection import compute_typical_range

SAMPLE_SIZE = 64  # The maximum number of sampled pixels along an image edge
BLOCK_SIZE = 4  # Samples per block edge. Averaging a block suppresses sensor and compression noise.
BATCH_SIZE = 256  # Frames


def compute_block_means(images: Iterable[np.ndarray]) -> np.ndarray:
    """float32 [T, rows, columns, 3]: the mean colors of a grid of at most 16 x 16 blocks."""
    samples, batches = map(_sample_pixels, images), []
    while batch := list(islice(samples, BATCH_SIZE)):
        pixels = np.stack(batch)
        size = min(BLOCK_SIZE, *pixels.shape[1:3])
        height, width = (length // size * size for length in pixels.shape[1:3])
        # Adding strided slices is several times faster than a reduction over a short axis.
        rows = sum((pixels[:, offset:height:size] for offset in range(size)), np.zeros(1, np.uint16))
        blocks = sum((rows[:, :, offset:width:size] for offset in range(size)), np.zeros(1, np.float32))
        batches.append(blocks / size**2)
    return np.concatenate(batches) if batches else np.zeros((0, 1, 1, 3), np.float32)


def compute_brightness(blocks: np.ndarray) -> np.ndarray:
    """[T, rows * columns] in uint8 levels, from `blocks` [T, rows, columns, 3]."""
    return (blocks[..., 0] + blocks[..., 1] + blocks[..., 2]).reshape(len(blocks), -1) / 3


def compute_image_motion(brightness: np.ndarray) -> np.ndarray:
    """[T - 1]: the RMS change from each frame of `brightness` [T, blocks] to the next."""
    return np.sqrt(np.square(np.diff(brightness, axis=0)).mean(1))


def normalize_state(state: np.ndarray) -> np.ndarray:
    """Divide each dimension of `state` [T, S] by its range, without amplifying an unused joint's noise."""
    ranges = np.ptp(state.astype(np.float64), axis=0)
    scales = np.maximum(ranges, compute_typical_range(ranges) / 2)
    return state / np.where(scales > 0, scales, 1)


def _sample_pixels(image: np.ndarray) -> np.ndarray:
    stride = -(-max(image.shape[:2]) // SAMPLE_SIZE)
    return image[::stride, ::stride].copy()  # A view would retain the whole image.
