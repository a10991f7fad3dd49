"""AgiBot World as it is distributed: one directory tree each for the videos, the motion and the tasks.

There can be a million episodes, so opening only lists directories and probes a few episodes.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from acot.config import DatasetConfig
from acot.data.columns import MODALITIES, select_cameras, select_columns
from acot.data.formats import agibot_motion as motion
from acot.data.formats.agibot_tasks import TaskInfo
from acot.data.formats.base import DatasetReader
from acot.data.formats.format_defaults import build_default_embodiment
from acot.data.formats.hdf5_files import HDF5_SUFFIXES, get_natural_sort_key, open_file
from acot.data.limits import validate_file
from acot.data.video import Clip, read_video
from acot.errors import AcotError, DatasetError, format_truncated_list
from acot.types import Episode, EpisodeMetadata

VIDEO_DIRECTORY, MOTION_DIRECTORY, TASK_DIRECTORY = "observations", "proprio_stats", "task_info"
DEFAULT_CAMERAS = ("head", "hand_left", "hand_right")
FPS = 30.0
PROBED_EPISODE_COUNT = 20


@dataclass(frozen=True)
class _EpisodeProbe:
    """The properties of one episode from which the dataset's schema is inferred."""

    widths: dict[str, int]
    cameras: list[str]
    sparse_actions: list[str]  # Action columns with fewer rows than the episode has frames


class AgiBotSource(DatasetReader):
    """Reads the directory that contains the three trees, or one task's directory under observations/."""

    format = "agibot world"

    @classmethod
    def can_read(cls, path: Path) -> bool:
        return _find_root(path) is not None

    def __init__(self, path: Path, config: DatasetConfig) -> None:
        super().__init__(path, config)
        self._root = _find_root(path) or path
        self._task_files = {
            file.stem.lower(): file for file in _list_files(self._root / TASK_DIRECTORY, ".json")
        }
        self._cached_task: tuple[str, TaskInfo] | None = None
        self._list_episodes()
        probes = self._probe_episodes()
        width_counts = Counter(pair for probe in probes for pair in probe.widths.items())
        widths = dict(pair for pair, _ in reversed(width_counts.most_common()))  # The most common widths
        self._columns = select_columns(path, sorted(widths), motion.DEFAULT_COLUMNS, config)
        self.columns = self._columns.selected
        self.problems += self._columns.problems
        self._widths = {name: widths[name] for name in self._columns.names}
        cameras, dimensions = self._select_cameras(probes), motion.get_column_dimensions(self._widths)
        self.embodiment = build_default_embodiment(self._columns, self._widths, dimensions, cameras, FPS)
        self._report_sparse_actions(probes)

    def list_files(self, index: int) -> list[Path]:
        video_files = (self._find_video_file(index, camera) for camera in self.embodiment.cameras)
        return [self._find_motion_file(index), *video_files]

    def read_episode(self, index: int) -> Episode:
        file, *video_files = self.list_files(index)
        with open_file(file) as root:
            frame_count = motion.count_frames(file, root)
            values = {name: motion.read_dense_column(file, root, name, frame_count) for name in self._widths}
        for column, expected_width in self._widths.items():
            if (width := values[column].shape[1]) != expected_width:
                raise DatasetError(
                    f"{file}: the embodiment differs from the other episodes: "
                    f"/{column} has {width} values, not {expected_width}."
                )
        for video_file in video_files:
            validate_file(video_file)
        state, action = (
            self._columns.join_values(file, modality, values, frame_count) for modality in MODALITIES
        )
        name = self.episode_metadata[index].name
        task, episode_id = name.split("/")
        instructions, subtasks = self._load_task(task).get_labels(
            episode_id, frame_count, self.config.segments
        )
        return Episode(name, state, action, instructions, subtasks)

    def iter_frames(self, index: int, camera: str) -> Iterator[np.ndarray]:
        file = self._find_motion_file(index)
        with open_file(file) as root:
            frame_count = motion.count_frames(file, root)
        clip = Clip(self._find_video_file(index, camera))
        return read_video(clip, frame_count, apply_rotation=not self.config.has_rotation(camera))

    def _find_motion_file(self, index: int) -> Path:
        """Return the default path if the file does not exist, so that the error can name it."""
        directory = self._root / MOTION_DIRECTORY / self.episode_metadata[index].name
        files = _list_files(directory, *HDF5_SUFFIXES)
        matches = (file for file in files if file.stem.lower() == MOTION_DIRECTORY)
        return next(matches, directory / f"{MOTION_DIRECTORY}.h5")

    def _get_video_directory(self, index: int) -> Path:
        return self._root / VIDEO_DIRECTORY / self.episode_metadata[index].name / "videos"

    def _find_video_files(self, index: int) -> dict[str, Path]:
        files = _list_files(self._get_video_directory(index), ".mp4")
        return {file.stem.removesuffix("_color"): file for file in files}

    def _find_video_file(self, index: int, camera: str) -> Path:
        default_file = self._get_video_directory(index) / f"{camera}_color.mp4"
        return self._find_video_files(index).get(camera, default_file)

    def _load_task(self, task: str) -> TaskInfo:
        """Episodes are read task by task, so a cache of one file is enough."""
        if self._cached_task is None or self._cached_task[0] != task:
            self._cached_task = task, TaskInfo(self._task_files.get(f"task_{task.lower()}"))
        return self._cached_task[1]

    def _list_episodes(self) -> None:
        """List the episodes that have videos. Motion archives are larger, so they often cover more."""
        video_root, motion_root = self._root / VIDEO_DIRECTORY, self._root / MOTION_DIRECTORY
        tasks = [self.path.resolve().name]
        if self._root == self.path:
            task_names = {*_list_subdirectories(video_root), *_list_subdirectories(motion_root)}
            tasks = sorted(task_names, key=get_natural_sort_key)
        without_videos, without_entry = [], []
        for task in tasks:
            video_ids = _list_subdirectories(video_root / task)
            other_ids = set(_list_subdirectories(motion_root / task))
            try:
                entries = self._load_task(task).entries if video_ids else {}
                other_ids.update(entries)
                without_entry += [f"{task}/{name}" for name in video_ids if name not in entries]
            except AcotError:
                pass  # Reading any of the task's episodes raises it again.
            skipped_ids = sorted(other_ids - set(video_ids), key=get_natural_sort_key)
            without_videos += [f"{task}/{name}" for name in skipped_ids]
            self.episode_metadata += [
                EpisodeMetadata(f"{task}/{name}", int(name) if name.isdecimal() else None)
                for name in video_ids
            ]
        self._cached_task = None
        if not self.episode_metadata:
            raise DatasetError(
                f"{self.path}: there is no directory {VIDEO_DIRECTORY}/<task>/<episode>. "
                "Unpack the videos there."
            )
        if without_videos:
            self.add_warning(
                f"{len(without_videos)} episodes without a directory under {VIDEO_DIRECTORY}/ are skipped: "
                f"{format_truncated_list(without_videos)}."
            )
        if without_entry:
            names = format_truncated_list(without_entry)
            self.add_warning(f"episodes without an entry under {TASK_DIRECTORY}/ have no segments: {names}.")

    def _probe_episodes(self) -> list[_EpisodeProbe]:
        """Sample with a stride, so that one atypical task does not determine the schema."""
        probes, errors = [], []
        stride = -(-len(self) // PROBED_EPISODE_COUNT)
        for index in chain.from_iterable(range(start, len(self), stride) for start in range(stride)):
            try:
                probes.append(self._probe_episode(index))
            except AcotError as error:
                errors.append(str(error))
            if len(probes) == PROBED_EPISODE_COUNT:
                break
        if not probes:
            raise DatasetError(errors[0])
        return probes

    def _probe_episode(self, index: int) -> _EpisodeProbe:
        file = self._find_motion_file(index)
        with open_file(file) as root:
            frame_count, widths = motion.count_frames(file, root), motion.read_column_widths(root)
            sparse = [name for name in widths if name.startswith("action/") and len(root[name]) < frame_count]
        cameras = list(self._find_video_files(index))
        return _EpisodeProbe(widths, cameras, sparse)

    def _select_cameras(self, probes: list[_EpisodeProbe]) -> tuple[str, ...]:
        available = sorted({camera for probe in probes for camera in probe.cameras})
        defaults = tuple(camera for camera in DEFAULT_CAMERAS if camera in available)
        if self.config.cameras or not defaults:
            return select_cameras(self.path, available, self.config)
        if skipped := [camera for camera in available if camera not in defaults]:
            self.add_warning(
                f"cameras that are skipped unless data.cameras lists them: {', '.join(skipped)}."
            )
        return defaults

    def _report_sparse_actions(self, probes: list[_EpisodeProbe]) -> None:
        columns = self.columns["action"]
        if sparse := [name for name in columns if any(name in probe.sparse_actions for probe in probes)]:
            self.add_warning(
                f"some frames have no command for {format_truncated_list(sparse)}. "
                "Their action holds the current position."
            )


def _find_root(path: Path) -> Path | None:
    """Return the directory with at least two of the three trees. Reading reports a missing third."""
    parent = path.resolve().parent
    for directory in (path, parent.parent) if parent.name == VIDEO_DIRECTORY and path.is_dir() else (path,):
        if (
            sum((directory / tree).is_dir() for tree in (VIDEO_DIRECTORY, MOTION_DIRECTORY, TASK_DIRECTORY))
            > 1
        ):
            return directory
    return None


def _list_subdirectories(parent: Path) -> list[str]:
    names = (entry.name for entry in parent.glob("[!.]*") if entry.is_dir() and entry.name != "__MACOSX")
    return sorted(names, key=get_natural_sort_key)


def _list_files(directory: Path, *suffixes: str) -> list[Path]:
    return sorted(entry for entry in directory.glob("[!.]*") if entry.suffix.lower() in suffixes)
