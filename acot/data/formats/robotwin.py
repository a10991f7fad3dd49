"""RoboTwin's two layouts. Both have one episode per HDF5 file and one JPEG per row."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import h5py
from pydantic import BaseModel

from acot.data.columns import MODALITIES, DefaultColumns
from acot.data.decoding import read_text, translate_json_errors
from acot.data.formats.format_defaults import ColumnDimensions, create_dimensions, create_joint_dimensions
from acot.data.formats.hdf5 import Hdf5Source
from acot.data.formats.hdf5_files import (
    MAX_READ_BYTES,
    get_dataset,
    get_row_width,
    is_encoded,
    list_members,
    parse_json_value,
    parse_positive_number,
    read_texts,
)
from acot.errors import DatasetError
from acot.types import EpisodeMetadata

ARMS = ("left", "right")
JOINT_COLUMNS = [f"joint_action/{arm}_{component}" for arm in ARMS for component in ("arm", "gripper")]
NEWER_JOINT_COLUMNS = {
    modality: [f"{modality}/{arm}_{component}_joint_states" for arm in ARMS for component in ("arm", "ee")]
    for modality in MODALITIES
}
FPS_DATASET = "additional_info/frequency"
RGB_MARKER = b"\xff\xfe\x00\x0aXPL-RGB1"  # The JPEG comment with which newer writers mark RGB images


class _Instructions(BaseModel):
    seen: list[str]  # RoboTwin's key for the training instructions


class RoboTwinSource(Hdf5Source):
    """The original layout stores no action, so the next row's joint positions are used."""

    format = "robotwin hdf5"
    default_columns: ClassVar[DefaultColumns] = {
        modality: [JOINT_COLUMNS, ["joint_action/vector"]] for modality in MODALITIES
    }
    camera_group, camera_dataset = "observation", "rgb"

    @staticmethod
    def matches_layout(root: h5py.File) -> bool:
        return "joint_action" in root or ("endpose" in root and "observation" in root)

    def read_metadata(self, file: Path, group: h5py.Group, metadata: EpisodeMetadata) -> EpisodeMetadata:
        datasets = [get_dataset(file, group, name) for name in self.find_cameras(group).values()]
        rgb_flags = {_has_rgb_marker(dataset) for dataset in datasets if is_encoded(dataset) and len(dataset)}
        if len(rgb_flags) > 1:
            raise DatasetError(f"{file}: only some cameras are marked as RGB. Encode all in one color order.")
        if rgb_flags == {False}:  # The writer passes RGB to OpenCV's encoder, which expects BGR.
            return replace(metadata, color_order="bgr")
        return replace(metadata, has_explicit_color_order=bool(rgb_flags))

    def find_cameras(self, group: h5py.Group) -> dict[str, str]:
        paths = (f"{camera}/{self.camera_dataset}" for camera in list_members(group, self.camera_group))
        return {path.split("/")[1]: path for path in paths if path in group}

    def get_row_offset(self, file: Path, group: h5py.Group, modality: str, column: str) -> int:
        return int(modality == "action")

    def get_column_dimensions(self, widths: Mapping[str, int]) -> ColumnDimensions:
        return _create_bimanual_dimensions(JOINT_COLUMNS, widths)

    def read_instructions(self, file: Path, group: h5py.Group, frame_count: int) -> list[str]:
        directory = file.absolute().parent.parent / "instructions"
        candidates = (directory / f"{file.stem}{suffix}" for suffix in (".json", ".JSON", ".Json"))
        if (json_file := next(filter(Path.exists, candidates), None)) is None:
            return [""] * frame_count
        with translate_json_errors(json_file):
            instructions = _Instructions.model_validate_json(read_text(json_file)).seen
        return [next(iter(instructions), "")] * frame_count


class NewerRoboTwinSource(RoboTwinSource):
    """The newer layout stores the next state as each row's action."""

    default_columns: ClassVar[DefaultColumns] = {
        modality: [columns] for modality, columns in NEWER_JOINT_COLUMNS.items()
    }
    camera_group, camera_dataset = "vision", "colors"

    @staticmethod
    def matches_layout(root: h5py.File) -> bool:
        return "state" in root and ("vision" in root or "data_format_version" in root)

    def get_row_offset(self, file: Path, group: h5py.Group, modality: str, column: str) -> int:
        return 0

    def get_column_dimensions(self, widths: Mapping[str, int]) -> ColumnDimensions:
        state, action = (
            _create_bimanual_dimensions(NEWER_JOINT_COLUMNS[modality], widths) for modality in MODALITIES
        )
        return {**state, **action}

    def read_fps(self, file: Path, group: h5py.Group) -> float | None:
        if FPS_DATASET not in group:
            return None
        fps = get_dataset(file, group, FPS_DATASET)
        return parse_positive_number(file, fps.name, fps[()] if fps.nbytes <= 8 else str(fps.shape))

    def read_instructions(self, file: Path, group: h5py.Group, frame_count: int) -> list[str]:
        name = next((name for name in ("instructions", "instruction") if name in group), None)
        if name is None:
            return super().read_instructions(file, group, frame_count)
        texts = read_texts(file, get_dataset(file, group, name))
        if texts and texts[0].startswith("["):
            texts = parse_json_value(file, f"/{name}", texts[0])
        return [str(texts[0]) if texts else ""] * frame_count


def _create_bimanual_dimensions(columns: Sequence[str], widths: Mapping[str, int]) -> ColumnDimensions:
    """`columns` is the left joints, the left gripper, the right joints and the right gripper."""
    dimensions = {}
    for arm, joint_column, gripper_column in zip(ARMS, columns[::2], columns[1::2], strict=True):
        dimensions[joint_column] = create_joint_dimensions(f"{arm}_joint", widths.get(joint_column, 0))
        dimensions[gripper_column] = create_dimensions(f"{arm}_gripper", kind="gripper")
    return dimensions


def _has_rgb_marker(dataset: h5py.Dataset) -> bool:
    is_oversized = get_row_width(dataset) * dataset.dtype.itemsize > MAX_READ_BYTES  # read_images reports it.
    return not is_oversized and RGB_MARKER in bytes(dataset[0])[:1024]
