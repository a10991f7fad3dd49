"""Bounding boxes and rotations."""

import itertools
import math

import numpy as np

CORNER_SIGNS = np.array(list(itertools.product((-1, 1), repeat=3)))


def compute_box_corners(position: np.ndarray, rotation: np.ndarray, box: np.ndarray) -> np.ndarray:
    """World coordinates [8, 3]. `box` [6] is the center and the half sizes, in the geom's frame."""
    return position + (box[:3] + CORNER_SIGNS * box[3:]) @ rotation.reshape(3, 3).T


def convert_to_axis_angle(quaternion: np.ndarray) -> np.ndarray:
    """From (x, y, z, w). The angle is in [0, 2 pi], as in the training data, so it is continuous at pi."""
    cosine = min(max(quaternion[3], -1.0), 1.0)
    sine = math.sqrt(1.0 - cosine * cosine)
    return quaternion[:3] * 2.0 * math.acos(cosine) / sine if sine else np.zeros(3)
