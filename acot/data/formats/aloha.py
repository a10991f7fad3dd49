"""One episode per HDF5 file, as ALOHA, AgileX Cobot Magic and acot write it."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import h5py
import numpy as np
from pydantic import TypeAdapter, ValidationError

from acot.config import DatasetConfig
from acot.data.columns import DefaultColumns, format_toml
from acot.data.decoding import is_depth_image
from acot.data.episode_file import (
    ACTION_KEY,
    FORMAT_VERSION,
    IMAGES_KEY,
    INSTRUCTIONS_KEY,
    PLANS_KEY,
    STATE_KEY,
    VALIDATION_KEY,
    VERSION_KEY,
)
from acot.data.formats.hdf5 import Hdf5Source
from acot.data.formats.hdf5_files import (
    MAX_READ_BYTES,
    add_success_label,
    decode_text,
    find_files,
    get_column,
    get_row_width,
    is_encoded,
    iter_readable_files,
    list_datasets,
    parse_positive_number,
    read_column,
    read_texts,
    validate_row_count,
)
from acot.errors import DatasetError, format_truncated_list
from acot.types import Dimension, Embodiment, EpisodeMetadata

BASE_ACTION = "base_action"
BASE_SPEED_THRESHOLD = 0.02  # m/s or rad/s. Odometry noise stays below it.
BASE_DIMENSIONS = (Dimension("base_speed", "m/s", "velocity"), Dimension("base_turn", "rad/s", "velocity"))
ARM_DIM = 7  # Six joints and a gripper

_EMBODIMENT_ADAPTER = TypeAdapter(Embodiment)


class AlohaSource(Hdf5Source):
    format = "aloha hdf5"
    default_columns: ClassVar[DefaultColumns] = {"state": [[STATE_KEY]], "action": [[ACTION_KEY]]}

    @classmethod
    def can_read(cls, path: Path) -> bool:
        """Also true if no HDF5 file opens, so that the error reports corruption and not an unknown format."""
        files = find_files(path)
        return super().can_read(path) or (bool(files) and next(iter_readable_files(files), None) is None)

    @classmethod
    def has_applied_settings(cls, path: Path) -> bool:
        return True

    @staticmethod
    def matches_layout(root: h5py.File) -> bool:
        return "observations" in root or VERSION_KEY in root.attrs

    def __init__(self, path: Path, config: DatasetConfig) -> None:
        self._moving_base_episodes: list[str] = []
        self._version_flags: set[bool] = set()  # Whether each file has acot's format version
        self._depth_cameras: set[str] = set()
        self._unlabeled_trials: list[str] = []
        self.trial_count = 0
        super().__init__(path, config)
        self.is_written_by_acot = self._version_flags == {True}
        if self._depth_cameras and not config.cameras:
            self.add_warning(f"depth maps are skipped: {format_truncated_list(sorted(self._depth_cameras))}.")
        if self._unlabeled_trials and not (config.keep_failed or config.success):
            names = format_truncated_list(self._unlabeled_trials)
            self.add_warning(f"policy trials without a success label count as failed: {names}.")
        if self._moving_base_episodes and not config.action:
            self.add_warning(
                f"the base moves in {format_truncated_list(self._moving_base_episodes)}, but its velocity is "
                f"not part of the action. To learn it, set: action = {format_toml([ACTION_KEY, BASE_ACTION])}"
            )

    def read_metadata(self, file: Path, group: h5py.Group, metadata: EpisodeMetadata) -> EpisodeMetadata:
        self._version_flags.add(VERSION_KEY in group.attrs)
        if (version := int(group.attrs.get(VERSION_KEY, FORMAT_VERSION))) > FORMAT_VERSION:
            raise DatasetError(
                f"{file}: the format version is {version}, and this acot reads up to {FORMAT_VERSION}. "
                "Please upgrade acot."
            )
        if (
            len(group.get(BASE_ACTION, ()))
            and np.abs(read_column(file, get_column(file, group, BASE_ACTION))).max() > BASE_SPEED_THRESHOLD
        ):
            self._moving_base_episodes.append(metadata.name)
        metadata = add_success_label(file, group, metadata)
        metadata = replace(metadata, is_validation=bool(group.attrs.get(VALIDATION_KEY)))
        if VERSION_KEY in group.attrs and PLANS_KEY in group:
            self.trial_count += 1
            if metadata.success is None:  # A guard or an error stopped it, or the operator gave no label.
                self._unlabeled_trials.append(metadata.name)
                metadata = replace(metadata, success=False)
        if "color_order" in group.attrs:
            order = decode_text(group.attrs["color_order"]).lower()
            if order not in ("rgb", "bgr"):
                raise DatasetError(
                    f"{file}: the attribute color_order is {order!r:.40}. It must be 'rgb' or 'bgr'."
                )
            return replace(
                metadata, color_order="rgb" if order == "rgb" else "bgr", has_explicit_color_order=True
            )
        # Some recorders pass RGB to OpenCV's encoder, which expects BGR, and others convert it first.
        has_encoded_images = any(is_encoded(group[name]) for name in self.find_cameras(group).values())
        return replace(metadata, color_order=None) if has_encoded_images else metadata

    def find_cameras(self, group: h5py.Group) -> dict[str, str]:
        # A slash in a camera's name creates a subgroup.
        paths = {
            path.removeprefix(f"{IMAGES_KEY}/"): path for path in sorted(list_datasets(group, IMAGES_KEY))
        }
        depth_cameras = {
            camera for camera, path in paths.items() if _is_depth_dataset(camera, group.get(path))
        }
        self._depth_cameras |= depth_cameras
        return {camera: path for camera, path in paths.items() if camera not in depth_cameras}

    def read_fps(self, file: Path, group: h5py.Group) -> float | None:
        if "fps" not in group.attrs:
            return None
        return parse_positive_number(file, "the attribute fps", group.attrs["fps"])

    def read_embodiment(self, file: Path, group: h5py.Group, default: Embodiment) -> Embodiment:
        base = BASE_DIMENSIONS if self.columns["action"] == [ACTION_KEY, BASE_ACTION] else ()
        if self.columns["state"] != [STATE_KEY] or not (base or self.columns["action"] == [ACTION_KEY]):
            return default
        if "embodiment" in group.attrs:
            return default if base else _read_stored_embodiment(file, group, default)
        action_width = self.get_column_width(file, group, ACTION_KEY)
        is_bimanual = default.state_dim == action_width == default.action_dim - len(base) == 2 * ARM_DIM
        if not is_bimanual:
            return default
        arms = (
            replace(action, kind="position" if (index + 1) % ARM_DIM else "gripper", state_index=index)
            for index, action in enumerate(default.actions[: default.state_dim])
        )
        return replace(default, actions=(*arms, *base))

    def read_instructions(self, file: Path, group: h5py.Group, frame_count: int) -> list[str]:
        if INSTRUCTIONS_KEY not in group:
            return [decode_text(group.attrs.get("instruction", ""))] * frame_count
        dataset = validate_row_count(file, group[INSTRUCTIONS_KEY], frame_count)
        if dataset.ndim > 1 and dataset.size != frame_count:
            raise DatasetError(
                f"{file}: {dataset.name} is {dataset.shape}. It must have one string per frame."
            )
        return read_texts(file, dataset)


def _is_depth_dataset(camera: str, dataset: h5py.Dataset | None) -> bool:
    """Detect one channel of more than 8 bits. Encoded images are probed only if `camera` contains "depth"."""
    if not isinstance(dataset, h5py.Dataset):
        return False
    if is_encoded(dataset):
        is_readable = len(dataset) > 0 and get_row_width(dataset) * dataset.dtype.itemsize <= MAX_READ_BYTES
        return "depth" in camera.lower() and is_readable and is_depth_image(bytes(dataset[0]))
    return dataset.ndim >= 3 and dataset.shape[3:] in ((), (1,)) and dataset.dtype.itemsize > 1


def _read_stored_embodiment(file: Path, root: h5py.Group, default: Embodiment) -> Embodiment:
    hint = "Correct or delete the attribute."
    try:
        stored = _EMBODIMENT_ADAPTER.validate_json(decode_text(root.attrs["embodiment"]))
    except ValidationError as error:
        details = error.errors()[0]
        cause = f"{'.'.join(map(str, details['loc']))} {details['msg']}".strip()
        raise DatasetError(f"{file}: the embodiment is not valid ({cause}). {hint}") from None
    if (stored.state_dim, stored.action_dim) != (default.state_dim, default.action_dim):
        raise DatasetError(
            f"{file}: the embodiment lists {stored.state_dim} state and {stored.action_dim} action values, "
            f"but the rows have {default.state_dim} and {default.action_dim}. {hint}"
        )
    for action in stored.actions:
        if action.state_index is not None and not 0 <= action.state_index < stored.state_dim:
            raise DatasetError(
                f"{file}: the embodiment's state_index {action.state_index} for '{action.name}' is out of "
                f"range [0, {stored.state_dim}). {hint}"
            )
    for camera in stored.cameras:
        if camera.lstrip("/") not in default.cameras:
            raise DatasetError(f"{file}: there is no dataset /{IMAGES_KEY}/{camera}.")
    return replace(stored, fps=default.fps or stored.fps)
