"""AgiBot World's proprio_stats.h5. Its actions are sparse: only frames with a command have a row."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from acot.data.columns import MODALITIES, DefaultColumns
from acot.data.formats.format_defaults import ColumnDimensions, create_dimensions, create_joint_dimensions
from acot.data.formats.hdf5_files import (
    get_column,
    get_dataset,
    get_row_width,
    read_column,
    validate_row_count,
)
from acot.data.limits import validate_table_size
from acot.errors import DatasetError
from acot.types import Dimension

BODY_COLUMNS = {
    modality: [f"{modality}/{component}/position" for component in ("joint", "effector", "head", "waist")]
    for modality in MODALITIES
}
STATE_JOINTS, STATE_EFFECTOR = BODY_COLUMNS["state"][:2]
ACTION_EFFECTOR = BODY_COLUMNS["action"][1]
BASE_VELOCITY = "action/robot/velocity"
DEFAULT_COLUMNS: DefaultColumns = {
    "state": [BODY_COLUMNS["state"]],
    "action": [[*BODY_COLUMNS["action"], BASE_VELOCITY], BODY_COLUMNS["action"]],
}
OPTIONAL_ACTIONS = (*BODY_COLUMNS["action"][2:], BASE_VELOCITY)  # Empty in episodes that never command them
OPTIONAL_ACTION_WIDTH = 2
GRIPPERS_WIDTH, HAND_JOINT_COUNT = 2, 6
MAX_NDIM = 3  # Poses are [frames, arms, values].


def get_column_dimensions(widths: Mapping[str, int]) -> ColumnDimensions:
    dimensions: dict[str, list[Dimension]] = {
        BASE_VELOCITY: [
            Dimension("base_speed", "m/s", "velocity"),
            Dimension("base_turn", "rad/s", "velocity"),
        ]
    }
    for arms, effector, head, waist in BODY_COLUMNS.values():
        dimensions[arms] = create_joint_dimensions("left_joint", 7) + create_joint_dimensions(
            "right_joint", 7
        )
        dimensions[effector] = [
            *create_joint_dimensions("left_hand", HAND_JOINT_COUNT),
            *create_joint_dimensions("right_hand", HAND_JOINT_COUNT),
        ]
        dimensions[head] = create_dimensions("head_yaw head_pitch", "rad")
        dimensions[waist] = create_dimensions("waist_pitch", "rad") + create_dimensions("waist_lift", "m")
    # The state is an opening in mm, and the action is 0 for open and 1 for closed, so their names differ.
    if widths.get(STATE_EFFECTOR) == GRIPPERS_WIDTH:
        dimensions[STATE_EFFECTOR] = create_dimensions("left_gripper_mm right_gripper_mm")
    if widths.get(ACTION_EFFECTOR) == GRIPPERS_WIDTH:
        dimensions[ACTION_EFFECTOR] = create_dimensions("left_gripper right_gripper", kind="gripper")
    return dimensions


def read_column_widths(root: h5py.File) -> dict[str, int]:
    """Return the width of each column that can be part of the state or the action."""
    widths = {}

    def visit_member(name: str, member: Any) -> None:
        is_numeric = isinstance(member, h5py.Dataset) and member.dtype.kind in "fiub"
        is_motion = name.startswith(("state/", "action/")) and not name.endswith("/index")
        if is_numeric and is_motion and 1 <= member.ndim <= MAX_NDIM:
            empty_width = OPTIONAL_ACTION_WIDTH if name in OPTIONAL_ACTIONS else 0
            widths[name] = get_row_width(member) if member.size else empty_width

    root.visititems(visit_member)
    return {name: width for name, width in widths.items() if width}


def count_frames(file: Path, root: h5py.File) -> int:
    return len(get_column(file, root, STATE_JOINTS))


def read_dense_column(file: Path, root: h5py.File, name: str, frame_count: int) -> np.ndarray:
    """Return [frame_count, values]. A frame without a command gets an action that causes no motion."""
    dataset = get_dataset(file, root, name)
    if not name.startswith("action/") or (dataset.size and len(dataset) >= frame_count):
        return read_column(
            file, validate_row_count(file, get_column(file, root, name, MAX_NDIM), frame_count)
        )
    if dataset.size:
        commands = read_column(file, get_column(file, root, name, MAX_NDIM))
        indices = _read_command_indices(file, root, name, len(commands), frame_count)
    elif name in OPTIONAL_ACTIONS:
        commands, indices = np.zeros((0, OPTIONAL_ACTION_WIDTH)), np.zeros(0, int)
    else:
        raise DatasetError(f"{file}: /{name} is empty, so the episode has no such commands.")
    width = commands.shape[1]
    validate_table_size(file, f"/{name}", frame_count, width)
    if name == ACTION_EFFECTOR:  # Repeat the last command, because the state has other units.
        return commands[(np.searchsorted(indices, np.arange(frame_count), "right") - 1).clip(0)]
    if name.endswith(("/position", "/orientation")):
        state_name = name.replace("action/", "state/", 1)
        dense = read_dense_column(file, root, state_name, frame_count).astype(np.float64)
        if dense.shape[1] != width:
            raise DatasetError(f"{file}: /{name} has {width} values, but /{state_name} has {dense.shape[1]}.")
    else:
        dense = np.zeros((frame_count, width))
    dense[indices] = commands
    return dense


def _read_command_indices(
    file: Path, root: h5py.File, name: str, command_count: int, frame_count: int
) -> np.ndarray:
    """Return the frame index of each row of the sparse column `name`."""
    index_name = f"{name.rpartition('/')[0]}/index"
    if index_name == "action/end/index" and not (index_name in root and root[index_name].size):
        index_name = "action/joint/index"  # End-effector poses and joints are commanded together.
    indices = np.zeros(0)
    if index_name in root and root[index_name].size:
        indices = read_column(file, get_column(file, root, index_name)).ravel()
    is_valid = (
        len(indices) == command_count and (indices[1:] > indices[:-1]).all() and not (indices % 1).any()
    )
    if not (is_valid and indices[0] >= 0 and indices[-1] < frame_count):
        raise DatasetError(
            f"{file}: /{name} has {command_count} rows for {frame_count} frames, so /{index_name} must "
            f"contain {command_count} increasing frame indices in [0, {frame_count})."
        )
    return indices.astype(int)
