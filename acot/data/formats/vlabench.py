"""VLABench's HDF5 files. The state and the action are derived as in VLABench's own converter."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import h5py
import numpy as np

from acot.data.columns import DefaultColumns
from acot.data.formats.format_defaults import ColumnDimensions, create_dimensions
from acot.data.formats.hdf5 import Hdf5Source
from acot.data.formats.hdf5_files import (
    MAX_PROBE_COUNT,
    get_dataset,
    list_members,
    parse_json_value,
    read_texts,
)
from acot.errors import DatasetError
from acot.types import Embodiment

STATE, ACTION, IMAGES = "observation/ee_state", "trajectory", "observation/rgb"
EPISODE_CONFIG = "meta_info/episode_config"
STORED_WIDTH = 8  # Width of the state and of the action. Conversion removes one dimension from each.
DEFAULT_ROBOT_POSITION = (0.0, -0.4, 0.78)  # World frame, in meters
GRIPPER_OPEN_THRESHOLD = 0.03  # Finger position, in meters
DEFAULT_CAMERAS = ("camera_0", "camera_1", "front", "wrist")
MAX_CAMERAS = 64
POSE_DIMENSIONS = (*create_dimensions("x y z", "m"), *create_dimensions("roll pitch yaw", "rad"))


class VlaBenchSource(Hdf5Source):
    format = "vlabench hdf5"
    default_columns: ClassVar[DefaultColumns] = {"state": [[STATE]], "action": [[ACTION]]}

    @staticmethod
    def matches_layout(root: h5py.File) -> bool:
        groups = list_members(root, "data")[:MAX_PROBE_COUNT]
        return any(f"{group}/{name}" in root for group in groups for name in (ACTION, STATE))

    def list_episode_groups(self, root: h5py.File) -> list[str]:
        return list_members(root, "data")

    def find_cameras(self, group: h5py.Group) -> dict[str, str]:
        if IMAGES not in group:
            return {}
        shape = group[IMAGES].shape
        if len(shape) != 5 or shape[1] > MAX_CAMERAS:
            raise DatasetError(
                f"{group.file.filename}: {group.name}/{IMAGES} is {shape}. "
                f"It must be [frames, up to {MAX_CAMERAS} cameras, height, width, 3]."
            )
        if shape[1] == len(DEFAULT_CAMERAS):
            return dict.fromkeys(DEFAULT_CAMERAS, IMAGES)
        # With another camera count, the index of the wrist camera is unknown.
        return {f"camera_{index}": IMAGES for index in range(shape[1])}

    def get_camera_index(self, camera: str) -> tuple[int, ...]:
        if camera in DEFAULT_CAMERAS:
            return (DEFAULT_CAMERAS.index(camera),)
        return (int(camera.rpartition("_")[2]),)

    def get_column_dimensions(self, widths: Mapping[str, int]) -> ColumnDimensions:
        return {
            STATE: (*POSE_DIMENSIONS, *create_dimensions("gripper_closed")),
            ACTION: (*POSE_DIMENSIONS, *create_dimensions("gripper_open", kind="gripper")),
        }

    def get_column_width(self, file: Path, group: h5py.Group, name: str) -> int:
        width = super().get_column_width(file, group, name)
        if name not in (STATE, ACTION):
            return width
        if width != STORED_WIDTH:
            raise DatasetError(f"{file}: {group.name}/{name} has {width} values, expected {STORED_WIDTH}.")
        return width - 1

    def convert_column(self, file: Path, group: h5py.Group, name: str, stored: np.ndarray) -> np.ndarray:
        if name == STATE:
            position = stored[:, :3] - _read_robot_position(file, group)
            return np.column_stack([position, _compute_euler_angles(stored[:, 3:7]), stored[:, 7]])
        if name == ACTION:
            finger = stored[:, 7]
            # A NaN is preserved, so that validation reports it.
            is_open = np.where(np.isfinite(finger), finger > GRIPPER_OPEN_THRESHOLD, finger)
            return np.column_stack([stored[:, :6], is_open])
        return stored

    def read_embodiment(self, file: Path, group: h5py.Group, default: Embodiment) -> Embodiment:
        """Keep the angles absolute: they wrap at pi, the angle of a downward-pointing gripper."""
        actions = (
            replace(action, state_index=None) if action.unit == "rad" else action
            for action in default.actions
        )
        return replace(default, actions=tuple(actions))

    def read_instructions(self, file: Path, group: h5py.Group, frame_count: int) -> list[str]:
        # The writer stores a list of instructions under the first key, and a single one under the second.
        instruction = _read_first_text(file, group, "instruction")
        return [instruction or _read_first_text(file, group, "meta_info/instruction")] * frame_count


def _read_first_text(file: Path, group: h5py.Group, name: str) -> str:
    return next(iter(read_texts(file, get_dataset(file, group, name))), "") if name in group else ""


def _read_robot_position(file: Path, group: h5py.Group) -> np.ndarray:
    name, config = f"{group.name}/{EPISODE_CONFIG}", _read_first_text(file, group, EPISODE_CONFIG) or "{}"
    position = parse_json_value(file, name, config, "robot", "position") or DEFAULT_ROBOT_POSITION
    if np.shape(position) != (3,):
        raise DatasetError(f"{file}: robot.position in {name} must be three numbers, got {position!r:.60}.")
    return np.array(position, np.float64)


def _compute_euler_angles(quaternions: np.ndarray) -> np.ndarray:
    """Convert wxyz quaternions [T, 4] to extrinsic xyz Euler angles [T, 3], in radians."""
    quaternions = quaternions.astype(np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):  # Validation reports the NaN and its frame.
        w, x, y, z = (quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)).T
    roll = np.arctan2(2 * (w * x + y * z), 1 - 2 * (x * x + y * y))
    pitch = np.arcsin(np.clip(2 * (w * y - z * x), -1, 1))
    yaw = np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
    return np.column_stack([roll, pitch, yaw])
