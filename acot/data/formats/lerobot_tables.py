"""The parquet files of a LeRobot dataset: locating each episode's rows and reading their columns."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from acot.data.decoding import decode_image, is_depth_image
from acot.data.limits import validate_file, validate_table_size
from acot.errors import DatasetError

MAX_FILE_VALUES = 500_000_000  # Total over the columns that are read from one file
CACHE_SIZE = 4
LOCATION_COLUMNS = ("episode_index", "frame_index", "timestamp")
LANGUAGE_COLUMN = "language_persistent"

_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


@dataclass(frozen=True)
class RowRange:
    """Consecutive rows of a file that may contain other episodes too."""

    file: Path
    start: int
    count: int


@dataclass(frozen=True)
class EpisodeRows:
    """The location of one episode's rows, and a summary of their index columns."""

    episode_id: int
    ranges: tuple[RowRange, ...]  # More than one if the episode continues in another file
    frame_indices: range  # From the first frame_index to the last; empty without that column
    task_indices: frozenset[float]
    drift_seconds: float  # Maximum deviation of a timestamp from frame / fps
    order_error: str = ""  # Non-empty if the index columns make the rows unusable
    has_id_mismatch: bool = False  # Whether episode_index differs from the id in the file name

    @property
    def file(self) -> Path:
        return self.ranges[0].file

    @property
    def count(self) -> int:
        return sum(row_range.count for row_range in self.ranges)

    def create_error(self, cause: str) -> DatasetError:
        return DatasetError(f"{self.file}: episode {self.episode_id}: {cause}")


@contextmanager
def open_table(file: Path) -> Iterator[pq.ParquetFile]:
    validate_file(file)
    try:
        with pq.ParquetFile(file) as table:
            yield table
    except (OSError, ValueError, pa.ArrowException) as error:
        raise DatasetError(
            f"{file}: corrupt, truncated or not parquet ({str(error)[:160].strip()}). Copy it again."
        ) from None


def read_columns(file: Path, table: pq.ParquetFile, names: Sequence[str]) -> pa.Table:
    """Read the columns `names`, and ignore those that the table does not have."""
    columns = [name for name in dict.fromkeys(names) if name in table.schema_arrow.names]
    prefixes = tuple(f"{name}." for name in columns)  # A list column's values are in a nested leaf.
    leaves = [index for index, leaf in enumerate(table.schema) if f"{leaf.path}.".startswith(prefixes)]
    # Accessing corrupt column metadata aborts the process, whereas reading a row first raises an error.
    for group in range(table.num_row_groups):
        next(table.iter_batches(1, [group], columns, use_threads=False), None)
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    value_count = sum(group.column(leaf).num_values for group in groups for leaf in leaves)
    if value_count > MAX_FILE_VALUES:
        raise DatasetError(
            f"{file}: declares {value_count:,} values. The limit for a file is {MAX_FILE_VALUES:,}."
        )
    return table.read(columns=columns, use_threads=False)


def locate_episodes(file: Path, fps: float | None, file_episode_id: int | None) -> dict[int, EpisodeRows]:
    """Return each episode's rows by id. `file_episode_id` is set in v2, where a file has one episode."""
    with open_table(file) as table:
        row_count = table.metadata.num_rows
        if file_episode_id is not None:
            validate_table_size(file, "the table", row_count, 1)
        index_table = read_columns(file, table, [*LOCATION_COLUMNS, "task_index"])
        arrays = {name: flatten_column(index_table[name])[0] for name in index_table.column_names}
        columns = {
            name: array.to_numpy().astype(np.float64) for name, array in arrays.items() if _is_numeric(array)
        }
    task_indices = columns.pop("task_index", np.empty(0))
    for name, values in columns.items():
        if len(values) != row_count:
            raise DatasetError(f"{file}: the column '{name}' must have one number in every row.")
    if file_episode_id is not None:
        spans = [(file_episode_id, 0, row_count)]
    elif "episode_index" in columns:
        spans = _find_episode_spans(columns["episode_index"])
    else:
        raise DatasetError(f"{file}: there is no column 'episode_index' to separate the episodes.")
    rows_by_episode = {}
    for episode_id, start, stop in spans:
        ids, frames, timestamps = (columns.get(name, np.empty(0))[start:stop] for name in LOCATION_COLUMNS)
        order_error, frame_indices = "", range(0)
        if not (np.isfinite(ids).all() and np.isfinite(frames).all()):
            order_error = "episode_index and frame_index must have one number in every row."
        elif episode_id in rows_by_episode or (np.diff(frames) <= 0).any():
            order_error = "the rows are out of order. Sort them by episode_index and frame_index."
        elif len(frames):
            frame_indices = range(int(frames[0]), int(frames[-1]) + 1)
        # The first rows of a shared file may continue an episode from the previous file.
        first_frame = frame_indices.start if file_episode_id is None and start == 0 else 0
        positions = first_frame + np.arange(len(timestamps))
        rows_by_episode[episode_id] = EpisodeRows(
            episode_id,
            ranges=(RowRange(file, start, stop - start),),
            frame_indices=frame_indices,
            task_indices=frozenset(np.unique(task_indices[start:stop]).tolist()),
            drift_seconds=float(np.abs(timestamps - positions / fps).max(initial=0)) if fps else 0.0,
            order_error=order_error,
            has_id_mismatch=bool((ids != episode_id).any()),
        )
    return rows_by_episode


def _find_episode_spans(ids: np.ndarray) -> list[tuple[int, int, int]]:
    """Return (episode id, start, stop) for each run of equal `ids`."""
    # A row with a null id is assigned to the preceding episode, so that only that episode is invalid.
    valid_rows = np.flatnonzero(np.isfinite(ids))
    starts = valid_rows[np.diff(ids[valid_rows], prepend=np.nan) != 0]
    bounds = pairwise([0, *starts[1:].tolist(), len(ids)])
    return [(int(episode_id), *span) for episode_id, span in zip(ids[starts], bounds, strict=False)]


def join_rows(parts: Sequence[EpisodeRows]) -> EpisodeRows | None:
    """Merge an episode's rows from several files. Return None unless their frame indices are consecutive."""
    parts = sorted(parts, key=lambda part: part.frame_indices.start)
    for previous, following in pairwise(parts):
        if not previous.frame_indices or previous.frame_indices.stop != following.frame_indices.start:
            return None
    return replace(
        parts[0],
        ranges=tuple(row_range for part in parts for row_range in part.ranges),
        frame_indices=range(parts[0].frame_indices.start, parts[-1].frame_indices.stop),
        task_indices=frozenset().union(*(part.task_indices for part in parts)),
        drift_seconds=max(part.drift_seconds for part in parts),
    )


def read_numeric_columns(
    rows: EpisodeRows, columns: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Return float32 [T, width] by column name. Only the `optional` columns may be absent."""
    table = _read_rows(rows, (*columns, *optional))
    for name in columns:
        if name not in table.column_names:
            raise rows.create_error(f"there is no column '{name}'.")
    return {name: _convert_to_matrix(rows, name, table[name]) for name in table.column_names}


def read_subtasks(rows: EpisodeRows) -> list[tuple[range, str]]:
    """Return each annotated subtask's frames and text. A subtask ends at the next one's timestamp."""
    table = _read_rows(rows, (LANGUAGE_COLUMN, "timestamp"))
    if LANGUAGE_COLUMN not in table.column_names:
        return []
    try:
        annotations = sorted(
            (np.float32(annotation["timestamp"]), str(annotation["content"] or ""))
            for annotation in table[LANGUAGE_COLUMN][0].as_py() or ()  # Every row has the same list.
            if annotation["style"] == "subtask"
        )
        timestamps = _convert_to_matrix(rows, "timestamp", table["timestamp"])[:, 0]
    except (LookupError, TypeError, ValueError):
        raise rows.create_error(
            f"subtasks need the columns timestamp and {LANGUAGE_COLUMN}, a list whose items have style, "
            "timestamp and content. Correct them, or set data.segments = false."
        ) from None
    spans = pairwise([*np.searchsorted(timestamps, [time for time, _ in annotations]).tolist(), rows.count])
    return [(range(*span), text) for span, (_, text) in zip(spans, annotations, strict=True) if text.strip()]


def read_images(rows: EpisodeRows, column: str) -> Iterator[np.ndarray]:
    """Decode the images that are embedded in `column` to uint8 RGB [height, width, 3]."""
    for frame, (file, cell) in enumerate(_read_cells(rows, column)):
        label = f"frame {frame} of '{column}'"
        if (encoded := _get_image_bytes(cell)) is None:
            raise rows.create_error(f"{label} has no image bytes. Save the dataset with its images embedded.")
        yield decode_image(file, label, encoded)


def is_depth_column(file: Path, column: str) -> bool:
    """Inspect the header of the column's first image."""
    with open_table(file) as table:
        first_row = next(table.iter_batches(1, [0], [column], use_threads=False), None)
    if first_row is None or not first_row.num_columns:
        return False
    return is_depth_image(_get_image_bytes(first_row[0][0]) or b"")


def flatten_column(column: pa.ChunkedArray) -> tuple[pa.ChunkedArray, bool]:
    """Return the scalars in a column of nested lists, and whether all rows have the same shape."""
    is_rectangular = True
    while isinstance(column.type, _LIST_TYPES):
        is_rectangular &= not column.null_count and len(pc.unique(pc.list_value_length(column))) <= 1
        column = pc.list_flatten(column)
    return column, is_rectangular


def _is_numeric(values: pa.ChunkedArray) -> bool:
    predicates = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)
    return any(predicate(values.type) for predicate in predicates)


def _convert_to_matrix(rows: EpisodeRows, name: str, column: pa.ChunkedArray) -> np.ndarray:
    values, is_rectangular = flatten_column(column)
    if not _is_numeric(values):
        raise rows.create_error(f"the column '{name}' has the type {values.type}, which is not numeric.")
    if not is_rectangular:
        raise rows.create_error(f"the rows of '{name}' differ in length.")
    width = len(values) // rows.count
    validate_table_size(rows.file, f"'{name}'", rows.count, width)
    # A null becomes NaN and an overflow infinity. Validation reports both with their frame.
    return values.cast(pa.float32(), safe=False).to_numpy().reshape(rows.count, width)


def _get_image_bytes(cell: pa.Scalar) -> bytes | None:
    value = cell.as_py()
    encoded = value.get("bytes") if isinstance(value, dict) else value
    return encoded if isinstance(encoded, bytes) else None


def _read_rows(rows: EpisodeRows, columns: tuple[str, ...]) -> pa.Table:
    tables = [
        _read_cached_columns(part.file, _get_file_version(part.file), columns).slice(part.start, part.count)
        for part in rows.ranges
    ]
    try:
        return pa.concat_tables(tables)
    except pa.ArrowInvalid:
        raise rows.create_error(f"its rows in {rows.ranges[-1].file} have different column types.") from None


def _read_cells(rows: EpisodeRows, column: str) -> Iterator[tuple[Path, pa.Scalar]]:
    for part in rows.ranges:
        version = _get_file_version(part.file)
        starts = _read_row_group_starts(part.file, version, column)
        for row in range(part.start, part.start + part.count):
            group = bisect_right(starts, row) - 1
            yield part.file, _read_row_group(part.file, version, column, group)[row - starts[group]]


def _get_file_version(file: Path) -> tuple[int, ...]:
    """The version is part of each cache key, so that a rewritten file is read again."""
    validate_file(file)
    status = file.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size


# A v3.0 file contains many episodes. Without these caches, each episode would read the whole file.
@lru_cache(maxsize=CACHE_SIZE)
def _read_cached_columns(file: Path, version: tuple[int, ...], columns: tuple[str, ...]) -> pa.Table:
    with open_table(file) as table:
        return read_columns(file, table, columns).combine_chunks()


@lru_cache(maxsize=CACHE_SIZE)
def _read_row_group_starts(file: Path, version: tuple[int, ...], column: str) -> list[int]:
    with open_table(file) as table:
        if column not in table.schema_arrow.names:
            raise DatasetError(f"{file}: there is no column '{column}'.")
        row_counts = (table.metadata.row_group(group).num_rows for group in range(table.num_row_groups))
        return [0, *accumulate(row_counts)]


@lru_cache(maxsize=CACHE_SIZE)
def _read_row_group(file: Path, version: tuple[int, ...], column: str, group: int) -> pa.ChunkedArray:
    with open_table(file) as table:
        return table.read_row_group(group, columns=[column], use_threads=False)[column]
