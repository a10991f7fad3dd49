"""The base class of the HDF5 readers. It lists the episodes and concatenates their columns."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import h5py
import numpy as np

from acot.compatibility import find_mismatches
from acot.compatibility.signature import Signature
from acot.config import DatasetConfig
from acot.data.columns import MODALITIES, ColumnSelection, DefaultColumns, select_cameras, select_columns
from acot.data.episode_selectors import EpisodeLookup, find_excluded
from acot.data.formats.base import DatasetReader
from acot.data.formats.format_defaults import ColumnDimensions, build_default_embodiment
from acot.data.formats.hdf5_files import (
    MAX_PROBE_COUNT,
    EpisodeGroup,
    find_files,
    find_files_recursively,
    get_column,
    get_dataset,
    get_natural_sort_key,
    get_row_width,
    is_color_dataset,
    is_encoded,
    iter_readable_files,
    open_file,
    read_column,
    read_images,
    translate_errors,
    validate_row_count,
)
from acot.data.limits import validate_image_size
from acot.errors import AcotError, DatasetError, format_truncated_list
from acot.types import Embodiment, Episode, EpisodeMetadata

NON_COLUMN_PREFIXES = ("plans/", "compress_len", "observations/images")


@dataclass(frozen=True)
class EpisodeLocation:
    file: Path
    group: str = "/"


class Hdf5Source(DatasetReader):
    """Reads an HDF5 file or a directory of them. A format overrides the hooks that precede `can_read`."""

    default_columns: ClassVar[DefaultColumns]

    @staticmethod
    def matches_layout(root: h5py.File) -> bool:
        """Return whether a file has this format's characteristic groups or attributes."""
        raise NotImplementedError

    def list_episode_groups(self, root: h5py.File) -> list[str]:
        """Return the path of each episode's group."""
        return ["/"]

    def read_metadata(self, file: Path, group: h5py.Group, metadata: EpisodeMetadata) -> EpisodeMetadata:
        """Add the episode's success label, color order and rotation to `metadata`."""
        return metadata

    def find_cameras(self, group: h5py.Group) -> dict[str, str]:
        """Map each camera to the path of its dataset, relative to the episode's group."""
        raise NotImplementedError

    def get_camera_index(self, camera: str) -> tuple[int, ...]:
        """Return the camera's index within a row, if several cameras are stored in one dataset."""
        return ()

    def get_row_offset(self, file: Path, group: h5py.Group, modality: str, column: str) -> int:
        """Return 1 if the column's row t + 1 belongs to image t. The episode is then one frame shorter."""
        return 0

    def get_column_dimensions(self, widths: Mapping[str, int]) -> ColumnDimensions:
        """Return the dimensions that the format defines for its columns."""
        return {}

    def convert_column(self, file: Path, group: h5py.Group, name: str, stored: np.ndarray) -> np.ndarray:
        """Convert [rows, stored width] to [rows, `get_column_width`], as the format's own tools do."""
        return stored

    def get_column_width(self, file: Path, group: h5py.Group, name: str) -> int:
        return get_row_width(get_column(file, group, name))

    def read_fps(self, file: Path, group: h5py.Group) -> float | None:
        return None

    def read_embodiment(self, file: Path, group: h5py.Group, default: Embodiment) -> Embodiment:
        """Refine `default`, which is derived from the columns, with the file's robot metadata."""
        return default

    def read_instructions(self, file: Path, group: h5py.Group, frame_count: int) -> list[str]:
        return [""] * frame_count

    @classmethod
    def can_read(cls, path: Path) -> bool:
        return cls.count_matching_files(path) > 0

    @classmethod
    def count_matching_files(cls, path: Path) -> int:
        """Count the files of this format among the first MAX_PROBE_COUNT readable ones."""
        count = 0
        for root in iter_readable_files(find_files(path)):
            with suppress(AcotError), translate_errors(path):
                count += cls.matches_layout(root)
        return count

    def __init__(self, path: Path, config: DatasetConfig) -> None:
        super().__init__(path, config)
        self._locations: list[EpisodeLocation] = []
        self._linked_files: dict[int, list[Path]] = {}  # By episode index: external links to images
        self._episode_errors: dict[int, AcotError] = {}
        files = find_files(path)
        self._columns = self._select_columns(files)
        self.columns = self._columns.selected
        self.problems += self._columns.problems
        episodes_by_embodiment: dict[Embodiment, list[int]] = defaultdict(list)
        foreign_files = [
            file for file in files if not self._add_episodes(file, episodes_by_embodiment, len(files) > 1)
        ]
        self._warn_skipped_files(f"without the {self.format} layout", foreign_files)
        self._warn_skipped_files("in subdirectories", sorted(find_files_recursively(path) - set(files)))
        if not episodes_by_embodiment:
            errors = iter(self._episode_errors.values())
            raise next(errors, DatasetError(f"{path}: the dataset has no episodes."))
        self.embodiment = self._select_embodiment(episodes_by_embodiment)

    def list_files(self, index: int) -> list[Path]:
        return [self._locations[index].file, *self._linked_files.get(index, ())]

    def read_episode(self, index: int) -> Episode:
        with self.open_episode(index) as (file, group):
            embodiment = self._build_embodiment(file, group)
            if mismatches := find_mismatches(Signature(self.embodiment), Signature(embodiment)):
                details = "; ".join(map(str, mismatches))
                raise DatasetError(f"{file}: the embodiment differs from the other episodes: {details}.")
            row_count = self.count_rows(file, group)
            values = {}
            for name in self._columns.names:
                stored = read_column(file, validate_row_count(file, get_column(file, group, name), row_count))
                values[name] = self.convert_column(file, group, name, stored)
            for camera in self.embodiment.cameras:
                self.get_image_dataset(file, group, camera)
            frame_count = self._count_frames(file, group)

            def join_columns(modality: str) -> np.ndarray:
                aligned = {
                    name: values[name][self.get_row_offset(file, group, modality, name) :][:frame_count]
                    for name in self.columns[modality]
                }
                return self._columns.join_values(file, modality, aligned, frame_count)

            instructions = self.read_instructions(file, group, frame_count)
            state, action = map(join_columns, MODALITIES)
            return Episode(self.episode_metadata[index].name, state, action, instructions)

    def iter_frames(self, index: int, camera: str) -> Iterator[np.ndarray]:
        with self.open_episode(index) as (file, group):
            dataset = self.get_image_dataset(file, group, camera)
            frame_count = self._count_frames(file, group)
            yield from read_images(file, dataset, frame_count, self.get_camera_index(camera))

    @contextmanager
    def open_episode(self, index: int) -> Iterator[tuple[Path, h5py.Group]]:
        if index in self._episode_errors:
            raise self._episode_errors[index]
        location = self._locations[index]
        with open_file(location.file) as root:
            yield location.file, EpisodeGroup(root, location.group)

    def list_columns(self, group: h5py.Group) -> list[str]:
        """Return the datasets below an episode's group that can be part of the state or the action."""
        columns, image_paths = [], set(self.find_cameras(group).values())

        def visit_member(name: str, member: Any) -> None:
            is_numeric = isinstance(member, h5py.Dataset) and member.dtype.kind in "fiub"
            is_reserved = name in image_paths or name.startswith(NON_COLUMN_PREFIXES)
            if is_numeric and member.ndim in (1, 2) and get_row_width(member) and not is_reserved:
                columns.append(name)

        group.visititems(visit_member)
        return columns

    def count_rows(self, file: Path, group: h5py.Group) -> int:
        columns = [*self.columns["action"], *self.columns["state"]] or self.list_columns(group) or ["action"]
        return len(get_column(file, group, columns[0]))

    def get_image_dataset(self, file: Path, group: h5py.Group, camera: str) -> h5py.Dataset:
        """Validate and return a camera's dataset without reading it. Its rows are raw or encoded images."""
        # HDF5 drops the leading slash of a camera that is named after a ROS topic.
        dataset = get_dataset(file, group, self.find_cameras(group).get(camera.lstrip("/"), camera))
        if dataset.ndim == 4 + len(self.get_camera_index(camera)) and is_color_dataset(dataset):
            validate_image_size(file, *dataset.shape[-3:-1])
        elif not is_encoded(dataset):
            raise DatasetError(
                f"{file}: {dataset.name} is {dataset.dtype} {dataset.shape}. "
                "It must be uint8 [frames, height, width, 3], or one encoded image per row."
            )
        return validate_row_count(file, dataset, self.count_rows(file, group))

    def _count_frames(self, file: Path, group: h5py.Group) -> int:
        """Count the rows that have both an observation and the action that follows it."""
        offsets = [
            self.get_row_offset(file, group, modality, name)
            for modality in MODALITIES
            for name in self.columns[modality]
        ]
        return max(0, self.count_rows(file, group) - max(offsets, default=0))

    def _get_relative_name(self, file: Path) -> str:
        return file.name if file == self.path else file.relative_to(self.path).as_posix()

    def _warn_skipped_files(self, reason: str, files: Sequence[Path]) -> None:
        if names := [self._get_relative_name(file) for file in files]:
            self.add_warning(f"files {reason} are skipped: {format_truncated_list(names)}.")

    def _select_columns(self, files: Sequence[Path]) -> ColumnSelection:
        """Use the first episode whose columns are unambiguous, because the first one may be corrupt."""
        selections, errors = [], []
        for root in iter_readable_files(files):
            file, groups = Path(root.filename), []
            with suppress(AcotError), translate_errors(file):  # _add_episodes reports the error.
                groups = self.list_episode_groups(root) if self.matches_layout(root) else []
            for group in groups[:MAX_PROBE_COUNT]:
                try:
                    with translate_errors(file):
                        columns = self.list_columns(root[group])
                    selections.append(select_columns(self.path, columns, self.default_columns, self.config))
                    if not selections[-1].problems:
                        return selections[-1]
                except AcotError as error:
                    errors.append(error)
        if errors and not selections:
            raise errors[0]
        return next(iter(selections), ColumnSelection({modality: [] for modality in MODALITIES}, []))

    def _select_embodiment(self, episodes_by_embodiment: Mapping[Embodiment, list[int]]) -> Embodiment:
        """Use the majority's embodiment, so that the error names the outlier even if it sorts first."""
        excluded = find_excluded(
            self.config, EpisodeLookup(self.path, self.episode_metadata, must_exist=False)
        )
        counts = Counter(
            {
                embodiment: len(set(indices) - excluded)
                for embodiment, indices in episodes_by_embodiment.items()
            }
        )
        counts = +counts or counts  # Drops the zero counts, unless every episode is excluded
        majority = counts.most_common(1)[0][0]
        cameras = select_cameras(self.path, majority.cameras, self.config)
        skipped = sorted(
            {name for embodiment in counts for name in embodiment.cameras} - set(majority.cameras)
        )
        if skipped and not self.config.cameras:
            self.add_warning(
                f"cameras that only some episodes have are skipped: {format_truncated_list(skipped)}."
            )
        return replace(majority, cameras=cameras)

    def _add_episodes(
        self, file: Path, episodes_by_embodiment: dict[Embodiment, list[int]], has_multiple_files: bool
    ) -> bool:
        """Add a file's episodes, including unreadable ones. Return False if the file has another format."""

        def add_episode(group: str) -> int:
            leaf = group.rpartition("/")[2]
            prefix = self._get_relative_name(file) if has_multiple_files or not leaf else ""
            digits = re.findall(r"\d{1,18}", leaf if re.fullmatch(r"\D*\d+", leaf) else file.stem)
            name = "/".join(filter(None, [prefix, leaf]))
            self._locations.append(EpisodeLocation(file, group))
            self.episode_metadata.append(EpisodeMetadata(name, int(digits[-1]) if digits else None))
            return len(self) - 1

        try:
            with open_file(file) as root:
                if not self.matches_layout(root):
                    return False
                for group_path in sorted(self.list_episode_groups(root), key=get_natural_sort_key):
                    index = add_episode(group_path)
                    try:
                        with translate_errors(file):
                            group, metadata = EpisodeGroup(root, group_path), self.episode_metadata[index]
                            self.episode_metadata[index] = self.read_metadata(file, group, metadata)
                            episodes_by_embodiment[self._build_embodiment(file, group)].append(index)
                            self._record_linked_files(index, file, group)
                    except AcotError as error:
                        self._episode_errors[index] = error
        except AcotError as error:
            self._episode_errors[add_episode("/")] = error
        return True

    def _record_linked_files(self, index: int, file: Path, group: h5py.Group) -> None:
        datasets = (group.get(name) for name in self.find_cameras(group).values())
        image_files = {
            Path(os.fsdecode(h5py.h5f.get_name(dataset.id))) for dataset in datasets if dataset is not None
        }
        if linked_files := sorted(image_files - {file}):
            self._linked_files[index] = linked_files

    def _build_embodiment(self, file: Path, group: h5py.Group) -> Embodiment:
        widths = {name: self.get_column_width(file, group, name) for name in self._columns.names}
        cameras, fps = list(self.find_cameras(group)), self.read_fps(file, group)
        dimensions = self.get_column_dimensions(widths)
        default = build_default_embodiment(self._columns, widths, dimensions, cameras, fps)
        embodiment = self.read_embodiment(file, group, default)
        return replace(embodiment, fps=self.config.fps or embodiment.fps)
