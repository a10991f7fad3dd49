"""Many demonstrations per HDF5 file, as robomimic, Isaac Lab and LIBERO write them."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import h5py
import numpy as np

from acot.config.data import ALL_SPLITS, DatasetConfig
from acot.data.columns import DefaultColumns
from acot.data.formats.format_defaults import ColumnDimensions, create_dimensions
from acot.data.formats.hdf5 import Hdf5Source
from acot.data.formats.hdf5_files import (
    MAX_PROBE_COUNT,
    add_success_label,
    decode_text,
    get_column,
    get_dataset,
    is_color_dataset,
    list_members,
    parse_json_value,
    parse_positive_number,
    read_column,
    read_texts,
)
from acot.errors import DatasetError, format_truncated_list
from acot.types import Embodiment, EpisodeMetadata

ACTIONS = "actions"
TRAIN_MASK, VALIDATION_MASK = "train", "valid"
LIBERO_STATE = ["obs/ee_states", "obs/gripper_states"]
LIBERO_JOINTS, SIMULATOR_STATE = "obs/joint_states", "states"
# A real robot cannot observe these, so they are never suggested as columns.
PRIVILEGED_KEYS = (SIMULATOR_STATE, "initial_state", "next_obs")
LIBERO_FPS = 20.0
ARM_STATE = ("eef_pos", "eef_quat", "gripper_qpos")
FINGER_DIMENSIONS = create_dimensions("gripper_finger_0 gripper_finger_1")
# The controller scales these, so they have no unit.
POSE_DELTAS = (
    *create_dimensions("dx dy dz drx dry drz", kind="delta"),
    *create_dimensions("gripper", kind="gripper"),
)


class RobomimicSource(Hdf5Source):
    format = "robomimic hdf5"
    supports_splits = True
    default_columns: ClassVar[DefaultColumns] = {
        "state": [
            [f"obs/robot{arm}_{name}" for arm in (0, 1) for name in ARM_STATE],
            [f"obs/robot0_{name}" for name in ARM_STATE],
            ["obs/eef_pos", "obs/eef_quat", "obs/gripper_pos"],  # Isaac Lab
        ],
        "action": [[ACTIONS]],
    }

    @staticmethod
    def matches_layout(root: h5py.File) -> bool:
        return _has_demo_member(root, ACTIONS, "obs") and not LiberoSource.matches_layout(root)

    def __init__(self, path: Path, config: DatasetConfig) -> None:
        self._declared_totals: dict[Path, int] = {}
        self._row_totals = Counter[Path]()
        self._non_color_datasets: set[str] = set()
        self._validation_groups: dict[Path, set[str]] = {}
        self._unselected_counts: dict[Path, int] = {}  # Demos that are in no selected mask
        self._requested_columns = {
            name.lstrip("/") for name in (*(config.state or ()), *(config.action or ()))
        }
        super().__init__(path, config)
        mismatches = [
            f"{file.name} ({total} for {self._row_totals[file]})"
            for file, total in self._declared_totals.items()
            if total != self._row_totals[file] and not self._unselected_counts[file]
        ]
        if mismatches and not self._episode_errors:
            self.add_warning(
                f"the attribute total differs from the row count in {format_truncated_list(mismatches)}. "
                "The rows are used."
            )
        if not config.split and (unselected_count := sum(self._unselected_counts.values())):
            self.add_warning(
                f"{unselected_count} demos are in neither mask/{TRAIN_MASK} nor mask/{VALIDATION_MASK}, "
                f'and are skipped. data.split = "{ALL_SPLITS}" ignores the masks.'
            )
        if self._non_color_datasets and not config.cameras:
            names = format_truncated_list(sorted(self._non_color_datasets))
            self.add_warning(f"images that are not uint8 RGB are skipped: {names}.")

    def list_episode_groups(self, root: h5py.File) -> list[str]:
        """Return the demos in the mask that data.split names, or by default in the masks train and valid."""
        file, split = Path(root.filename), self.config.split
        demos = [name for name in list_members(root, "data") if not isinstance(root.get(name), h5py.Dataset)]
        selected, validation = demos, set[str]()
        if split != ALL_SPLITS:
            mask = _read_mask(file, root, split or TRAIN_MASK)
            if split and mask is None:
                masks = ", ".join(name.removeprefix("mask/") for name in list_members(root, "mask"))
                raise DatasetError(
                    f"{file}: there is no mask '{split}' among [{masks}]. "
                    f'Set data.split to one of these, or to "{ALL_SPLITS}".'
                )
            # robomimic's split_train_val.py divides the mask NAME into NAME_train and NAME_valid.
            validation = _read_mask(file, root, f"{split}_valid" if split else VALIDATION_MASK) or set()
            selected = [name for name in demos if mask is None or name in mask or name in validation]
        self._validation_groups[file], self._unselected_counts[file] = validation, len(demos) - len(selected)
        return selected

    def read_metadata(self, file: Path, group: h5py.Group, metadata: EpisodeMetadata) -> EpisodeMetadata:
        metadata = replace(metadata, is_validation=group.name.lstrip("/") in self._validation_groups[file])
        if isinstance(total := group.parent.attrs.get("total"), np.integer):
            self._declared_totals[file] = int(total)
            self._row_totals[file] += self.count_rows(file, group)
        self._non_color_datasets |= _find_image_datasets(group).keys() - self.find_cameras(group).keys()
        return add_success_label(file, group, metadata)

    def find_cameras(self, group: h5py.Group) -> dict[str, str]:
        datasets = _find_image_datasets(group)
        return {name: f"obs/{name}" for name, dataset in datasets.items() if is_color_dataset(dataset)}

    def list_columns(self, group: h5py.Group) -> list[str]:
        return [
            name
            for name in super().list_columns(group)
            if name in self._requested_columns or name.split("/")[0] not in PRIVILEGED_KEYS
        ]

    def read_fps(self, file: Path, group: h5py.Group) -> float | None:
        sim_args = _read_json_attribute(file, group.parent, "env_args", "sim_args") or {}  # Isaac Lab
        if sim_args.get("dt") and sim_args.get("decimation"):
            dt = parse_positive_number(file, "dt in env_args", sim_args["dt"])
            decimation = parse_positive_number(file, "decimation in env_args", sim_args["decimation"])
            return round(1 / dt / decimation, 6)
        fps = _read_json_attribute(file, group.parent, "env_args", "env_kwargs", "control_freq")
        return None if fps is None else parse_positive_number(file, "control_freq in env_args", fps)

    def read_embodiment(self, file: Path, group: h5py.Group, default: Embodiment) -> Embodiment:
        is_single_arm = self.columns["action"] == [ACTIONS] and default.action_dim == len(POSE_DELTAS)
        if is_single_arm and self._uses_delta_actions(file, group):
            return replace(default, actions=POSE_DELTAS)
        return default

    def read_instructions(self, file: Path, group: h5py.Group, frame_count: int) -> list[str]:
        return [str(_read_json_attribute(file, group, "ep_meta", "lang") or "")] * frame_count

    def _uses_delta_actions(self, file: Path, group: h5py.Group) -> bool:
        if "-IK-Rel-" in str(_read_json_attribute(file, group.parent, "env_args", "env_name")):  # Isaac Lab
            return True
        controller = _read_controller_config(file, group)
        if not isinstance(controller, dict):
            return False
        arm = controller.get("body_parts", {}).get("right", controller)  # Nested since robosuite 1.5
        is_delta = arm.get("control_delta", True) and arm.get("input_type", "delta") == "delta"
        return arm.get("type") == "OSC_POSE" and bool(is_delta)


class LiberoSource(RobomimicSource):
    """Reads LIBERO's original files, and files regenerated by replaying them, which have no attributes."""

    format = "libero hdf5"
    default_columns: ClassVar[DefaultColumns] = {"state": [LIBERO_STATE], "action": [[ACTIONS]]}

    @staticmethod
    def matches_layout(root: h5py.File) -> bool:
        return _has_demo_member(root, "obs/agentview_rgb", "obs/eye_in_hand_rgb", *LIBERO_STATE)

    def __init__(self, path: Path, config: DatasetConfig) -> None:
        # Whether a file's observations were recorded after the action of the same row
        self._is_post_action: dict[Path, bool] = {}
        super().__init__(path, config)
        if names := [file.name for file, is_post_action in self._is_post_action.items() if is_post_action]:
            self.add_warning(
                f"each observation is stored after its row's action in {format_truncated_list(names)}. "
                "It is paired with the next action, so an episode has one frame fewer than rows."
            )

    def read_metadata(self, file: Path, group: h5py.Group, metadata: EpisodeMetadata) -> EpisodeMetadata:
        attributes = group.parent.attrs
        if file not in self._is_post_action:
            has_attributes = "problem_info" in attributes
            self._is_post_action[file] = has_attributes and not _is_observed_before_action(file, group)
        is_upright = decode_text(attributes.get("macros_image_convention", "opengl")) == "opencv"
        return replace(super().read_metadata(file, group, metadata), rotation=0 if is_upright else 180)

    def get_row_offset(self, file: Path, group: h5py.Group, modality: str, column: str) -> int:
        return int(self._is_post_action[file] and (modality == "action" or column == SIMULATOR_STATE))

    def get_column_dimensions(self, widths: Mapping[str, int]) -> ColumnDimensions:
        return dict(zip(LIBERO_STATE, (create_dimensions("x y z rx ry rz"), FINGER_DIMENSIONS), strict=True))

    def read_fps(self, file: Path, group: h5py.Group) -> float | None:
        return super().read_fps(file, group) or LIBERO_FPS

    def read_instructions(self, file: Path, group: h5py.Group, frame_count: int) -> list[str]:
        stored = _read_json_attribute(file, group.parent, "problem_info", "language_instruction") or ""
        fragments = list(map(str, stored)) if isinstance(stored, list) else [str(stored)]
        # A list contains either words, or fragments that include their spaces.
        has_spaces = any(fragment != fragment.strip() for fragment in fragments)
        instruction = ("" if has_spaces else " ").join(fragments).strip("\"' ")
        if not instruction and (match := re.fullmatch(r"(?:[A-Z_]*SCENE\d+_)?(.+)_demo", file.stem)):
            instruction = match[1].replace("_", " ")
        return [instruction] * frame_count

    def _uses_delta_actions(self, file: Path, group: h5py.Group) -> bool:
        return not _read_controller_config(file, group) or super()._uses_delta_actions(file, group)


def _read_mask(file: Path, root: h5py.File, name: str) -> set[str] | None:
    """Return the paths of the mask's demos, or None if the file has no such mask."""
    if f"mask/{name}" not in list_members(root, "mask"):
        return None
    return {f"data/{demo}" for demo in read_texts(file, get_dataset(file, root, f"mask/{name}"))}


def _has_demo_member(root: h5py.File, *names: str) -> bool:
    demos = list_members(root, "data")[:MAX_PROBE_COUNT]
    return any(f"{demo}/{name}" in root for demo in demos for name in names)


def _find_image_datasets(demo: h5py.Group) -> dict[str, h5py.Dataset]:
    members = {name.removeprefix("obs/"): demo.get(name) for name in list_members(demo, "obs")}
    return {name: item for name, item in members.items() if isinstance(item, h5py.Dataset) and item.ndim == 4}


def _read_json_attribute(file: Path, group: h5py.Group, name: str, *keys: str) -> Any:
    """Return the value at the nested `keys` of the attribute `name`, or None if it is absent."""
    stored = group.attrs.get(name)
    return None if stored is None else parse_json_value(file, f"the attribute {name}", stored, *keys)


def _read_controller_config(file: Path, demo: h5py.Group) -> Any:
    return _read_json_attribute(file, demo.parent, "env_args", "env_kwargs", "controller_configs")


def _is_observed_before_action(file: Path, demo: h5py.Group) -> bool:
    """Detect a replayed file that has the attributes of its original.

    Every writer stores the simulator state from before the action, as [time, joint positions, ...].
    """
    if LIBERO_JOINTS not in demo or SIMULATOR_STATE not in demo:
        return False
    # A replay copies its first simulator state from the original, so row 0 is skipped.
    observed, simulated = (
        read_column(file, get_column(file, demo, name))[1:] for name in (LIBERO_JOINTS, SIMULATOR_STATE)
    )
    simulated = simulated[:, 1 : 1 + observed.shape[1]]
    return (
        observed.shape == simulated.shape
        and observed.size > 0
        and np.allclose(observed, simulated, atol=1e-4)
    )
