"""The meta/ directory of a LeRobot dataset: its features, tasks, episodes and file paths."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field, TypeAdapter, ValidationError

from acot.data.decoding import format_validation_error, read_text, translate_json_errors
from acot.data.formats.lerobot_tables import open_table, read_columns
from acot.data.video import Clip
from acot.errors import AcotError, DatasetError

INFO_PATH = "meta/info.json"
SUPPORTED_VERSIONS = ("v2.0", "v2.1", "v3.0")

_PLACEHOLDER = re.compile(r"\{(\w+)(?::(0?\d?)d)?\}")

Index = Annotated[int, Field(ge=0)]  # Also accepts 3.0, because some writers store indices as doubles
Seconds = Annotated[float, Field(ge=0, lt=1e9)]


class Feature(BaseModel):
    """A column or a camera. `shape` is not validated, because it is often wrong."""

    dtype: str
    shape: Any = None
    names: Any = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None

    @property
    def is_depth_map(self) -> bool:
        flags = (self.video_info or {}) | (self.info or {})
        return any(value for key, value in flags.items() if key.endswith("is_depth_map"))

    @property
    def dimension_names(self) -> list[str]:
        return _flatten_names(self.names)


class Info(BaseModel):
    codebase_version: str
    features: dict[str, Feature]
    data_path: str = ""
    storage_format: str | None = None
    video_path: str | None = None
    robot_type: str | None = None
    fps: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    chunks_size: Annotated[int, Field(ge=1)] = 1000
    total_episodes: int | None = None
    total_frames: int | None = None
    instruction_segments: Any = None  # Validated per episode by `get_segments`


class _Task(BaseModel):
    task_index: Index
    task: str | None = Field(validation_alias=AliasChoices("task", "__index_level_0__"))


class _FileLocation(BaseModel):
    """The location of a v3.0 episode. A dataset with a single file may omit it."""

    chunk_index: Index = 0
    file_index: Index = 0
    from_timestamp: Seconds | None = None
    to_timestamp: Seconds | None = None


class _IndexedRecord(BaseModel):
    episode_index: Index


class _EpisodeRecord(_IndexedRecord):
    length: Index | None = None
    tasks: list[str] | str | None = None


class Segment(BaseModel):
    """A frame range with its own instruction, which is AgiBot's extension. The end is exclusive."""

    instruction: str | None
    start_frame_index: int
    end_frame_index: int
    success_frame_index: int | None = None  # The frame at which the subtask is complete


_SEGMENTS_ADAPTER = TypeAdapter(list[Segment])


@dataclass(frozen=True)
class EpisodeEntry:
    """One episode's metadata, with its file paths resolved."""

    episode_id: int
    metadata_file: Path
    length: int | None
    tasks: list[str]  # The first is the instruction of rows without a task_index.
    data_file: Path
    clips: dict[str, Clip]  # By feature key


class LeRobotMetadata:
    """Reads the files under meta/, except the statistics, which acot computes from the data."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.parse_errors: list[str] = []  # For unreadable files and lines of the episode metadata
        info_file = root / INFO_PATH
        with translate_json_errors(info_file):
            self.info = Info.model_validate_json(read_text(info_file))
        if self.info.codebase_version not in SUPPORTED_VERSIONS:
            raise DatasetError(
                f"{info_file}: LeRobot {self.info.codebase_version:.40} is not supported. "
                f"Convert the dataset to one of {', '.join(SUPPORTED_VERSIONS)}."
            )
        if self.info.storage_format not in (None, "lerobot"):
            raise DatasetError(
                f"{info_file}: storage_format is {self.info.storage_format!r:.40}. "
                "acot reads only LeRobot's default storage. Use a version with parquet and mp4 files."
            )
        self.has_shared_files = self.info.codebase_version == "v3.0"  # Several episodes per file
        if self.has_shared_files:
            self._episode_files = sorted(root.glob("meta/episodes/*/[!.]*.parquet"))
            self._tasks_file = root / "meta/tasks.parquet"
            if not self._episode_files:
                raise DatasetError(
                    f"{root / 'meta/episodes'}: the episode metadata is missing. "
                    "Copy it again, or finish the recording."
                )
        else:
            self._episode_files = [root / "meta/episodes.jsonl"]
            self._tasks_file = root / "meta/tasks.jsonl"

    def get_segments(self, episode_id: int) -> list[Segment]:
        segments_by_episode = self.info.instruction_segments or {}
        try:
            return _SEGMENTS_ADAPTER.validate_python(segments_by_episode.get(str(episode_id)) or [])
        except (AttributeError, ValidationError):
            raise DatasetError(
                f"{self.root / INFO_PATH}: the instruction_segments of episode {episode_id} must be a list "
                "whose items have instruction, start_frame_index and end_frame_index. "
                "Correct them, or set data.segments = false."
            ) from None

    def read_tasks(self) -> dict[int, str]:
        with translate_json_errors(self._tasks_file):
            tasks = map(_Task.model_validate, _read_records(self._tasks_file))
            return {task.task_index: task.task or "" for task in tasks}

    def read_entries(self, video_keys: list[str]) -> tuple[dict[int, EpisodeEntry], dict[int, str]]:
        """Return the valid entries and the error messages of the invalid ones, both by episode id."""
        entries: dict[int, EpisodeEntry] = {}
        errors: dict[int, str] = {}
        for file, episode_id, record in self._read_episode_records():
            if episode_id in entries:
                errors[episode_id] = f"{file}: episode {episode_id} is listed twice. Remove one entry."
            try:
                entries[episode_id] = self._parse_entry(file, record, video_keys)
            except ValidationError as error:
                errors[episode_id] = format_validation_error(file, error)
        if self.parse_errors and not entries:
            raise DatasetError(self.parse_errors[0])
        return {
            episode_id: entry for episode_id, entry in entries.items() if episode_id not in errors
        }, errors

    def _read_episode_records(self) -> Iterator[tuple[Path, int, dict[str, Any]]]:
        """Yield (file, episode id, record). An interrupted recording leaves the last records corrupt."""
        for file in self._episode_files:
            try:
                records = _read_lines(file) if file.suffix == ".jsonl" else _read_records(file)
            except AcotError as error:
                self.parse_errors.append(str(error))
                continue
            for record in records:
                try:
                    with translate_json_errors(file):
                        fields = json.loads(record) if isinstance(record, str) else record
                        yield file, _IndexedRecord.model_validate(fields).episode_index, fields
                except AcotError as error:
                    self.parse_errors.append(str(error))

    def _parse_entry(self, file: Path, record: dict[str, Any], video_keys: list[str]) -> EpisodeEntry:
        episode = _EpisodeRecord.model_validate(record)
        episode_id = episode.episode_index
        placeholders = self._get_placeholder_values(episode_id, _parse_location(record, "data"))
        data_file = self._format_path("data_path", placeholders)
        clips = {}
        for key in video_keys:
            location = _parse_location(record, f"videos/{key}")
            placeholders = self._get_placeholder_values(episode_id, location) | {"video_key": key}
            video_file = self._format_path("video_path", placeholders)
            start, end = location.from_timestamp or 0.0, location.to_timestamp
            clips[key] = Clip(video_file, start) if end is None else Clip(video_file, start, end)
        tasks = [episode.tasks] if isinstance(episode.tasks, str) else episode.tasks or []
        return EpisodeEntry(episode_id, file, episode.length, tasks, data_file, clips)

    def _get_placeholder_values(self, episode_id: int, location: _FileLocation) -> dict[str, int | str]:
        if not self.has_shared_files:
            return {"episode_index": episode_id, "episode_chunk": episode_id // self.info.chunks_size}
        return {
            **dict.fromkeys(("chunk_index", "episode_chunk"), location.chunk_index),
            **dict.fromkeys(("file_index", "episode_file"), location.file_index),
            "episode_index": episode_id,
        }

    def _format_path(self, key: str, values: Mapping[str, int | str]) -> Path:
        """Fill a path template without str.format, which allows attribute access and unbounded padding."""
        template = getattr(self.info, key) or ""

        def format_placeholder(match: re.Match[str]) -> str:
            value = values.get(match[1], match[0])
            return value if isinstance(value, str) else format(value, f"{match[2] or ''}d")

        path = _PLACEHOLDER.sub(format_placeholder, template)
        context = f"{self.root / INFO_PATH}: {key} is {template!r:.120}"
        if not path or set(path) & set("{}\0"):
            raise DatasetError(
                f"{context}. It must be a path whose placeholders are among: {', '.join(values)}."
            )
        # Symlinks are not resolved, because those of the Hub's cache point outside the dataset.
        relative_path = PureWindowsPath(path)  # Accepts both separators
        if relative_path.anchor or ".." in relative_path.parts:
            raise DatasetError(f"{context}, which resolves outside the dataset directory. It must be inside.")
        return self.root.joinpath(*relative_path.parts)


def _flatten_names(names: object) -> list[str]:
    """Writers store ["a", "b"], [["a", "b"]], {"motors": ["a", "b"]} or {"a": 0, "b": 1}."""
    if isinstance(names, dict):
        has_index_values = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if has_index_values else list(names.values())
    if isinstance(names, list):
        return [name for item in names for name in _flatten_names(item)]
    return [names] if isinstance(names, str) else []


def _parse_location(record: dict[str, Any], prefix: str) -> _FileLocation:
    """Writers use both data/chunk_index and data_chunk_index."""
    keys = (
        (field, f"{prefix}{separator}{field}") for field in _FileLocation.model_fields for separator in "/_"
    )
    return _FileLocation.model_validate({field: record[key] for field, key in keys if key in record})


def _read_lines(file: Path) -> list[str]:
    return [line for line in read_text(file).split("\n") if line.strip()]


def _read_records(file: Path) -> list[dict[str, Any]]:
    if file.suffix == ".jsonl":
        return list(map(json.loads, _read_lines(file)))
    with open_table(file) as table:
        names = [name for name in table.schema_arrow.names if not name.startswith("stats/")]
        return read_columns(file, table, names).to_pylist()
