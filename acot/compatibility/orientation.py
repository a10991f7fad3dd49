"""Detects a camera image that is rotated relative to the training images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from PIL import Image
from pydantic import Field

THUMBNAIL_SIZE = 12
MIN_ASPECT_RATIO = 1.15  # An image is landscape above this ratio, and portrait below its inverse.
MIN_ROTATED_CORRELATION, MIN_CORRELATION_GAIN = 0.75, 0.4
MIN_CONTRAST = 2.0  # Standard deviation in gray levels. Below it, a thumbnail is treated as noise.


@dataclass(frozen=True)
class ImageSummary:
    """One camera's aspect ratio (width / height), and its mean image as a flattened grayscale thumbnail."""

    aspect_ratio: Annotated[float, Field(gt=0)]
    thumbnail: Annotated[tuple[int, ...], Field(min_length=THUMBNAIL_SIZE**2, max_length=THUMBNAIL_SIZE**2)]

    @classmethod
    def from_images(cls, images: Sequence[np.ndarray]) -> "ImageSummary":
        """Summarize uint8 RGB images [height, width, 3], with or without black padding."""
        cropped = [Image.fromarray(_crop_padding(image)).convert("L") for image in images]
        thumbnails = [
            np.asarray(image.resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BOX)) for image in cropped
        ]
        return cls(
            float(np.median([image.width / image.height for image in cropped])),
            tuple(np.rint(np.mean(thumbnails, 0)).astype(int).ravel().tolist()),
        )


def find_rotations(expected: ImageSummary, actual: ImageSummary) -> tuple[int, ...]:
    """Return the candidate counterclockwise angles, in degrees, that rotate `actual` into `expected`.

    Empty if nothing indicates a rotation, as for two unrelated scenes.
    """
    reference, pattern = _extract_pattern(expected), _extract_pattern(actual)
    correlations = [float((reference * np.rot90(pattern, turns)).mean()) for turns in range(4)]
    best_turns = int(np.argmax(correlations))
    if correlations[best_turns] > max(MIN_ROTATED_CORRELATION, correlations[0] + MIN_CORRELATION_GAIN):
        return (90 * best_turns,)
    portrait, landscape = sorted((expected.aspect_ratio, actual.aspect_ratio))
    return (90, 270) if portrait < 1 / MIN_ASPECT_RATIO and landscape > MIN_ASPECT_RATIO else ()


def _crop_padding(image: np.ndarray) -> np.ndarray:
    """Remove the black bars that center an image on a square."""
    if image.shape[0] != image.shape[1]:
        return image
    top, left = (
        min(content.argmax(), content[::-1].argmax())
        for content in (image.max((1, 2)) > 0, image.max((0, 2)) > 0)
    )
    return image[top : len(image) - top, left : len(image) - left]


def _extract_pattern(summary: ImageSummary) -> np.ndarray:
    """Standardize the thumbnail after removing its linear gradient, which lighting alone can reverse."""
    shape = (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    basis = np.column_stack([np.ones(THUMBNAIL_SIZE**2), *np.indices(shape).reshape(2, -1)])
    levels = np.array(summary.thumbnail, float)
    residual = (levels - basis @ np.linalg.lstsq(basis, levels, rcond=None)[0]).reshape(shape)
    return residual / residual.std() if residual.std() > MIN_CONTRAST else np.zeros(shape)
