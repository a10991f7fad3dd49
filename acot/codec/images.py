"""Validation of an observation's images."""

import numpy as np

from acot.errors import AcotError
from acot.types import Observation


def parse_image(observation: Observation, camera: str) -> np.ndarray:
    """Return the camera's image as a uint8 array [height, width, 3]."""
    if camera not in observation.images:
        provided = ", ".join(map(str, observation.images)) or "none"
        raise AcotError(f"Observation.images is missing the camera '{camera}'. Provided: {provided}.")
    requirement = f"Observation.images['{camera}'] must be uint8 RGB of shape (height, width, 3)"
    try:
        image = np.asarray(observation.images[camera])
    except (TypeError, ValueError, RuntimeError) as error:  # A ragged list, or a tensor on a GPU
        raise AcotError(f"{requirement}, but it cannot be converted to an array: {error}") from None
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise AcotError(f"{requirement}, got {image.dtype} of shape {image.shape}.")
    return image
