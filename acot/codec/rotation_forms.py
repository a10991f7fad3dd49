"""Conversion between a rotation matrix [3, 3] and its usual forms [W]. Angles are in radians."""

import numpy as np

from acot.action_space import RotationForm, count_rotation_values
from acot.codec.rotations import Rotation, Rotations

MIN_NORM = 1e-3  # A shorter quaternion or 6D vector has no meaningful direction.


def decode_rotation(values: np.ndarray, form: RotationForm) -> np.ndarray:
    """The matrix of `values`, which need not be normalized. NaN if they are degenerate."""
    if form == "none":
        return np.eye(3)
    if form == "axis_angle":
        angle = np.linalg.norm(values)
        return _convert_quaternion(np.append(np.cos(angle / 2), values * np.sinc(angle / (2 * np.pi)) / 2))
    if form.startswith("quaternion"):
        return _convert_quaternion(_normalize_vector(np.roll(values, 1 if form.endswith("xyzw") else 0)))
    if form.startswith("6d"):
        first = _normalize_vector(values[:3])
        second = _normalize_vector(values[3:] - (values[3:] @ first) * first)
        rows = np.array([first, second, np.cross(first, second)])
        return rows if form == "6d_rows" else rows.T
    if form == "euler_xyz_intrinsic":
        return _convert_roll_pitch_yaw(-values).T
    return _convert_roll_pitch_yaw(values if form == "euler_xyz_extrinsic" else values[::-1])


def encode_rotation(matrix: np.ndarray, form: RotationForm) -> np.ndarray:
    """The inverse of `decode_rotation`.

    The largest component of a quaternion is positive, so an axis-angle vector may be longer than pi. Unlike a
    positive w, this is continuous around the half turn of a gripper that points down.
    """
    if form == "none":
        return np.empty(0)
    if form.startswith("6d"):
        return (matrix if form == "6d_rows" else matrix.T)[:2].ravel()
    if form == "euler_xyz_intrinsic":
        return -_compute_roll_pitch_yaw(matrix.T)
    if form.startswith("euler"):
        return _compute_roll_pitch_yaw(matrix)[:: 1 if form == "euler_xyz_extrinsic" else -1]
    quaternion = _compute_quaternion(matrix)
    if form == "axis_angle":
        half_angle = np.arctan2(np.linalg.norm(quaternion[1:]), quaternion[0])
        return 2 * quaternion[1:] / np.sinc(half_angle / np.pi)
    return np.roll(quaternion, -1 if form.endswith("xyzw") else 0)


def build_rotations(form: RotationForm, starts: np.ndarray, angle_unit: str | None) -> Rotations:
    """Describe the equivalent encodings of the rotations that start at the indices `starts` of a vector."""
    period = 360.0 if angle_unit == "deg" else 2 * np.pi
    if form.startswith("euler"):
        indices = (starts[:, None] + np.arange(3)).ravel().tolist()
        return Rotations(actions=tuple(Rotation("angle", index, period) for index in indices))
    if count_rotation_values(form) in (0, 6):
        return Rotations()
    return Rotations(
        actions=tuple(
            Rotation("rotation vector" if form == "axis_angle" else "quaternion", start, period)
            for start in starts.tolist()
        )
    )


def _normalize_vector(vector: np.ndarray) -> np.ndarray:
    norm = np.linalg.norm(vector)
    return vector / (norm if norm > MIN_NORM else np.nan)


def _convert_quaternion(quaternion: np.ndarray) -> np.ndarray:
    w, x, y, z = quaternion
    skew = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + 2 * w * skew + 2 * skew @ skew


def _compute_quaternion(matrix: np.ndarray) -> np.ndarray:
    """Shepperd's method: each row of `products` is a multiple of the quaternion (w, x, y, z)."""
    trace, products = np.trace(matrix), np.empty((4, 4))
    products[0, 0] = 1 + trace
    products[0, 1:] = products[1:, 0] = (matrix - matrix.T)[[2, 0, 1], [1, 2, 0]]
    products[1:, 1:] = matrix + matrix.T + (1 - trace) * np.eye(3)
    return _normalize_vector(products[products.diagonal().argmax()])


def _convert_roll_pitch_yaw(angles: np.ndarray) -> np.ndarray:
    """Rz(yaw) Ry(pitch) Rx(roll)"""
    (cos_x, cos_y, cos_z), (sin_x, sin_y, sin_z) = np.cos(angles), np.sin(angles)
    roll = np.array([[1, 0, 0], [0, cos_x, -sin_x], [0, sin_x, cos_x]])
    pitch = np.array([[cos_y, 0, sin_y], [0, 1, 0], [-sin_y, 0, cos_y]])
    return np.array([[cos_z, -sin_z, 0], [sin_z, cos_z, 0], [0, 0, 1]]) @ pitch @ roll


def _compute_roll_pitch_yaw(matrix: np.ndarray) -> np.ndarray:
    """The roll is computed from the yaw, so the result is also exact at gimbal lock."""
    yaw = np.arctan2(matrix[1, 0], matrix[0, 0])
    second_row = np.cos(yaw) * matrix[1] - np.sin(yaw) * matrix[0]
    pitch = np.arctan2(-matrix[2, 0], np.hypot(matrix[0, 0], matrix[1, 0]))
    return np.array([np.arctan2(-second_row[2], second_row[1]), pitch, yaw])
