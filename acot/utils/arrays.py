"""Validation of the arrays that plugins return."""

import numpy as np


def is_rgb_image(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] == (3,)


def describe_array(value: object) -> str:
    """The dtype and shape for an error message, such as "float32 [4, 3]", or the type of another object."""
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, np.ndarray) else type(value).__name__
