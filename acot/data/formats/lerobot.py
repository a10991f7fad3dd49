"""LeRobot datasets v2.0, v2.1 and v3.0, read without the lerobot package.

If the metadata contradicts the data files, the files take precedence, and a warning reports the difference.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from acot.config import DatasetConfig
from acot.data.columns import MODALITIES, select_cameras, select_columns
from acot.data.episode_selectors import EpisodeLookup, find_excluded
from acot.data.formats.base import DatasetReader
from acot.data.formats.lerobot_episodes import EpisodeIndex
from acot.data.formats.lerobot_meta import INFO_PATH, EpisodeEntry, LeRobotMetadata
from acot.data.formats.lerobot_sidecar import SIDECAR_PATH, build_camera_keys, read_sidecar
from acot.data.formats.lerobot_tables import (
    LANGUAGE_COLUMN,
    EpisodeRows,
    is_depth_column,
    open_table,
    read_images,
    read_numeric_columns,
    read_subtasks,
)
from acot.data.formats.lerobot_validation import find_metadata_warnings
from acot.data.limits import validate_file
from acot.data.video import is_depth_video, read_video, select_frames
from acot.errors import AcotError, DatasetError
from acot.types import DatasetProblem, Embodiment, Episode, EpisodeMetadata

DEFAULT_COLUMNS = {"state": [["observation.state"], ["state"]], "action": [["action"], ["actions"]]}
INDEX_COLUMNS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
NUMERIC_DTYPES = ("float", "int", "uint", "bool")
PROBED_EPISODE_COUNT = 9  # To determine the column widths


class LeRobotSource(DatasetReader):
    """Reads a dataset directory. An unreadable episode keeps its index, and raises when it is read."""

    renumbers_episodes = True

    @classmethod
    def can_read(cls, path: Path) -> bool:
        return (path / INFO_PATH).is_file()

    @classmethod
    def has_applied_settings(cls, path: Path) -> bool:
        return read_sidecar(path) is not None

    def __init__(self, path: Path, config: DatasetConfig) -> None:
        super().__init__(path, config)
        self._meta, self._sidecar = LeRobotMetadata(path), read_sidecar(path)
        self.is_written_by_acot = self._sidecar is not None
        info = self._meta.info
        self.format = f"lerobot {info.codebase_version}"
        numeric_columns = [
            name
            for name, feature in info.features.items()
            if feature.dtype.startswith(NUMERIC_DTYPES) and name not in INDEX_COLUMNS
        ]
        self._columns = select_columns(path, numeric_columns, DEFAULT_COLUMNS, config)
        self.columns = self._columns.selected
        self.problems += self._columns.problems
        self._camera_keys = self._select_camera_keys()
        self._video_keys = [key for key in self._camera_keys.values() if info.features[key].dtype == "video"]
        self._episodes = EpisodeIndex(path, self._meta, self._video_keys)
        if not self._episodes.ids:
            raise DatasetError(
                f"{path}: the dataset has no episodes. Record some, or choose another dataset."
            )
        labels = dict.fromkeys(self._sidecar.succeeded if self._sidecar else (), True)
        labels |= dict.fromkeys(self._sidecar.failed if self._sidecar else (), False)
        validation_ids = set(self._sidecar.validation if self._sidecar else ())
        self.episode_metadata = [
            EpisodeMetadata(
                f"episode {episode_id}",
                episode_id,
                success=labels.get(episode_id),
                is_validation=episode_id in validation_ids,
            )
            for episode_id in self._episodes.ids
        ]
        self._tasks: Mapping[Any, str] = self._meta.read_tasks()  # task_index is looked up as a float.
        for error in dict.fromkeys(self._meta.parse_errors):
            self.add_warning(f"{error} The episodes that it lists are skipped.")
        for message in self._episodes.warnings:
            self.add_warning(message)
        probed_rows, self._widths = self._probe_episodes()
        self.embodiment = self._apply_sidecar(
            self._columns.build_embodiment(
                self._widths,
                self._filter_usable_cameras(probed_rows),
                info.fps,
                info.robot_type or "",
                {column: info.features[column].dimension_names for column in self._widths},
            )
        )
        for message in find_metadata_warnings(info, self._episodes, self._widths, self._tasks):
            self.add_warning(message)

    def list_files(self, index: int) -> list[Path]:
        entry = self._get_entry(index)
        return [
            *(row_range.file for row_range in self._get_rows(index).ranges),
            *self._list_video_files(entry),
            # The metadata file defines the clip boundaries.
            *([entry.metadata_file] if self._meta.has_shared_files else []),
        ]

    def read_episode(self, index: int) -> Episode:
        entry, rows = self._get_entry(index), self._get_rows(index)
        values = self._read_values(rows)
        for column, expected_width in self._widths.items():
            if (width := values[column].shape[1]) != expected_width:
                raise rows.create_error(
                    f"'{column}' has {width} values, not {expected_width} as in the other episodes."
                )
        for file in self._list_video_files(entry):
            validate_file(file)
        state, action = (
            self._columns.join_values(rows.file, modality, values, rows.count) for modality in MODALITIES
        )
        instructions, subtasks = self._read_labels(entry, rows, values)
        return Episode(self.episode_metadata[index].name, state, action, instructions, subtasks)

    def iter_frames(self, index: int, camera: str) -> Iterator[np.ndarray]:
        rows, key = self._get_rows(index), self._camera_keys[camera]
        if key not in self._video_keys:
            return read_images(rows, key)
        clip, apply_rotation = self._get_entry(index).clips[key], not self.config.has_rotation(camera)
        return read_video(clip, rows.count, _read_timestamps(rows), apply_rotation=apply_rotation)

    def count_unused_frames(self, index: int, camera: str) -> int:
        rows, key = self._get_rows(index), self._camera_keys[camera]
        if key not in self._video_keys:
            return 0
        _, frame_count = select_frames(self._get_entry(index).clips[key], rows.count, _read_timestamps(rows))
        return frame_count - rows.count

    def _read_labels(
        self, entry: EpisodeEntry, rows: EpisodeRows, values: dict[str, np.ndarray]
    ) -> tuple[list[str], list[range]]:
        """Return each frame's instruction and each subtask's frames."""
        subtasks = []
        if "task_index" in values:
            instructions = [self._tasks.get(task, "") for task in values["task_index"][:, 0].tolist()]
        else:
            instructions = (entry.tasks[:1] or [""]) * rows.count
        if segments := self.config.segments and self._meta.get_segments(entry.episode_id):
            stored = read_numeric_columns(rows, [], optional=["frame_index"]).get("frame_index")
            frames = np.arange(rows.count) if stored is None else stored[:, 0]
            for segment in reversed(segments):  # If two overlap, the first takes precedence.
                start, stop = np.searchsorted(frames, [segment.start_frame_index, segment.end_frame_index])
                if segment.instruction and segment.instruction.strip():
                    instructions[start:stop] = [segment.instruction] * (stop - start)
                if segment.success_frame_index is not None:
                    stop = np.searchsorted(frames, segment.success_frame_index, "right")
                subtasks.append(range(start, stop))
        elif self.config.segments and LANGUAGE_COLUMN in self._meta.info.features:
            for subtask, text in read_subtasks(rows):
                instructions[subtask.start : subtask.stop] = [text] * len(subtask)
                subtasks.append(subtask)
        return instructions, subtasks

    def _list_video_files(self, entry: EpisodeEntry) -> list[Path]:
        keys = (self._camera_keys[camera] for camera in self.embodiment.cameras)
        return [entry.clips[key].file for key in keys if key in entry.clips]

    def _get_entry(self, index: int) -> EpisodeEntry:
        if (episode_id := self._episodes.ids[index]) in self._episodes.errors:
            raise DatasetError(self._episodes.errors[episode_id])
        return self._episodes.entries[episode_id]

    def _get_rows(self, index: int) -> EpisodeRows:
        return self._episodes.rows[self._get_entry(index).episode_id]

    def _read_values(self, rows: EpisodeRows) -> dict[str, np.ndarray]:
        return read_numeric_columns(rows, self._columns.names, optional=["task_index"])

    def _select_camera_keys(self) -> dict[str, str]:
        """Map each selected camera to its feature key. The sidecar restores the original camera names."""
        original_keys = build_camera_keys(self._sidecar.embodiment.cameras) if self._sidecar else {}
        original_names = {key: camera for camera, key in original_keys.items()}
        keys = {}
        for key, feature in self._meta.info.features.items():
            if feature.is_depth_map:
                if not self.config.cameras:
                    self.add_warning(f"'{key}' is a depth map. It is skipped.")
            elif feature.dtype in ("video", "image"):
                keys[original_names.get(key, key)] = key
        return {camera: keys[camera] for camera in select_cameras(self.path, list(keys), self.config)}

    def _apply_sidecar(self, default: Embodiment) -> Embodiment:
        """Add the units, kinds and state indices, which the LeRobot format cannot store."""
        if not self._sidecar or self.columns != {
            modality: options[0] for modality, options in DEFAULT_COLUMNS.items()
        }:
            return default
        stored = self._sidecar.embodiment
        if (stored.state_dim, stored.action_dim) != (default.state_dim, default.action_dim):
            raise DatasetError(
                f"{self.path / SIDECAR_PATH}: lists {stored.state_dim} state and {stored.action_dim} action "
                f"values, but the rows have {default.state_dim} and {default.action_dim}. "
                "Correct or delete the file."
            )
        return replace(
            default, state_names=stored.state_names, actions=stored.actions, action_space=stored.action_space
        )

    def _probe_episodes(self) -> tuple[list[EpisodeRows], dict[str, int]]:
        """Return the probed episodes that have the majority's column widths, and those widths.

        An excluded episode is probed only if no other episode is readable.
        """
        excluded = find_excluded(
            self.config, EpisodeLookup(self.path, self.episode_metadata, must_exist=False)
        )
        rows_by_widths: dict[tuple[int, ...], list[EpisodeRows]] = defaultdict(list)
        errors = []
        for index in sorted(range(len(self)), key=excluded.__contains__):
            if sum(map(len, rows_by_widths.values())) >= (1 if index in excluded else PROBED_EPISODE_COUNT):
                break
            try:
                values = self._read_values(rows := self._get_rows(index))
            except AcotError as error:
                errors.append(error)
            else:
                rows_by_widths[tuple(values[column].shape[1] for column in self._columns.names)].append(rows)
        if not rows_by_widths:
            raise errors[0]
        widths, probed_rows = max(rows_by_widths.items(), key=lambda item: len(item[1]))
        return probed_rows, dict(zip(self._columns.names, widths, strict=True))

    def _filter_usable_cameras(self, probed_rows: list[EpisodeRows]) -> tuple[str, ...]:
        """Drop depth cameras and cameras without files. It is an error if data.cameras lists one."""
        columns = set()
        for file in {rows.file for rows in probed_rows}:
            with open_table(file) as table:
                columns.update(table.schema_arrow.names)
        unusable = {}  # (cause, hint) by camera
        for camera, key in self._camera_keys.items():
            if key in self._video_keys:
                files = list(
                    dict.fromkeys(entry.clips[key].file for entry in self._episodes.entries.values())
                )
                missing = "" if any(map(Path.is_file, files)) else f"{files[0]} is missing"
            else:
                missing = "" if key in columns else f"{probed_rows[0].file} has no such column"
            if missing:
                unusable[camera] = f"is declared but has no files ({missing})", "Copy or download them again."
            elif self._has_depth_content(key, probed_rows):
                unusable[camera] = "is a depth map", "List only color cameras in data.cameras."
        usable = tuple(camera for camera in self._camera_keys if camera not in unusable)
        for camera, (cause, hint) in unusable.items():
            if self.config.cameras or not usable:
                self.problems.append(
                    DatasetProblem("error", f"the camera '{camera}' {cause}. {hint}", code="missing_camera")
                )
            else:
                self.add_warning(f"the camera '{camera}' {cause}. It is skipped.")
        return usable

    def _has_depth_content(self, key: str, probed_rows: list[EpisodeRows]) -> bool:
        """Many writers do not set is_depth_map, so inspect the pixel format of the first readable file."""
        for rows in probed_rows:
            with suppress(AcotError):
                if key in self._video_keys:
                    return is_depth_video(self._episodes.entries[rows.episode_id].clips[key].file)
                return is_depth_column(rows.file, key)
        return False


def _read_timestamps(rows: EpisodeRows) -> np.ndarray | None:
    """Return seconds [T], or None if the column is absent or not numeric."""
    with suppress(AcotError):
        return read_numeric_columns(rows, ["timestamp"])["timestamp"][:, 0].astype(np.float64)
    return None
