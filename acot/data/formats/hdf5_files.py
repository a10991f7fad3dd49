"""HDF5 file discovery and dataset access, with size limits and with errors that name the file."""

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from acot.data.decoding import decode_image
from acot.data.limits import MAX_FRAMES, MAX_VALUES, validate_file, validate_table_size
from acot.errors import AcotError, DatasetError
from acot.types import EpisodeMetadata

HDF5_SUFFIXES = (".h5", ".hdf5")
MAX_SEARCH_DEPTH = 3  # Directory levels, including the dataset's root
MAX_PROBE_COUNT = 20  # Files or groups that are read to detect the format and to select the columns
READ_BYTES = 2**20  # Image bytes per read, unless the file's chunks are larger
MAX_READ_BYTES = 2**28


class EpisodeGroup(h5py.Group):
    """Caches its members, because in a short episode, opening a dataset is slower than reading it."""

    def __init__(self, root: h5py.File, name: str) -> None:
        super().__init__(root[name].id)
        self._member_cache: dict[str, Any] = {}

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self._member_cache:
            self._member_cache[name] = super().get(name)
        return default if self._member_cache[name] is None else self._member_cache[name]


def find_files(path: Path) -> list[Path]:
    """Return the HDF5 files of the shallowest directory level that has any, in natural sort order."""
    if not path.is_dir():
        return [path] if path.suffix.lower() in HDF5_SUFFIXES or h5py.is_hdf5(path) else []
    directories = [path]
    for _ in range(MAX_SEARCH_DEPTH):
        entries = [
            entry
            for directory in directories
            for entry in directory.glob("[!.]*")
            if entry.name != "__MACOSX"
        ]
        directories = [entry for entry in entries if entry.is_dir()]
        if files := {entry for entry in entries if entry.suffix.lower() in HDF5_SUFFIXES} - set(directories):
            return sorted(
                files, key=lambda file: (get_natural_sort_key(file.with_suffix("").as_posix()), file)
            )
    return []


def find_files_recursively(path: Path) -> set[Path]:
    """Return the HDF5 files below `path`, skipping hidden files and directories."""
    files = set()
    for directory, subdirectories, names in os.walk(path):
        subdirectories[:] = [name for name in subdirectories if not name.startswith((".", "__MACOSX"))]
        files |= {
            Path(directory, name) for name in names if name.lower().endswith(HDF5_SUFFIXES) and name[0] != "."
        }
    return files


def iter_readable_files(files: Sequence[Path]) -> Iterator[h5py.File]:
    """Yield up to MAX_PROBE_COUNT open files. Each is closed when the iterator advances."""
    opened_count = 0
    for file in files:
        with suppress(AcotError), open_file(file) as root:
            opened_count += 1
            yield root
        if opened_count == MAX_PROBE_COUNT:
            return


def get_natural_sort_key(name: str) -> list[Any]:
    """Return a key that sorts episode_2 before episode_10."""
    tokens = re.split(r"(\d{1,18})", name.lower())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def decode_text(value: Any) -> str:
    """Writers store text as bytes or str, as a scalar or in a one-element array."""
    value = np.asarray(value).item()
    return value.decode("utf-8", errors="replace") if isinstance(value, bytes) else str(value)


def add_success_label(file: Path, group: h5py.Group, metadata: EpisodeMetadata) -> EpisodeMetadata:
    if "success" not in group.attrs:
        return metadata
    label = decode_text(group.attrs["success"]).strip().lower()
    if label not in ("true", "1", "1.0", "false", "0", "0.0"):
        raise DatasetError(f"{file}: the attribute success is {label!r:.40}. It must be true or false.")
    return replace(metadata, success=label[0] in "t1")


def read_texts(file: Path, dataset: h5py.Dataset) -> list[str]:
    """Read a dataset that contains one string or an array of strings."""
    if dataset.nbytes > MAX_VALUES:
        raise DatasetError(
            f"{file}: {dataset.name} declares {dataset.nbytes:,} bytes. The limit is {MAX_VALUES:,}."
        )
    return list(map(decode_text, np.ravel(dataset[()])))


def parse_json_value(file: Path, name: str, json_text: Any, *keys: str) -> Any:
    """Return the value at the nested `keys`, or None if one is absent. `name` is for the error message."""
    try:
        value = json.loads(decode_text(json_text))
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"{file}: {name} is not valid JSON ({error}). Correct or delete it.") from None
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def parse_positive_number(file: Path, name: str, value: Any) -> float:
    scalar = np.asarray(value).item()
    if not isinstance(scalar, int | float) or not 0 < scalar < math.inf:
        raise DatasetError(f"{file}: {name} is {scalar!r:.40}. It must be a positive number.")
    return float(scalar)


@contextmanager
def open_file(file: Path) -> Iterator[h5py.File]:
    validate_file(file)
    with translate_errors(file), h5py.File(file, "r") as root:
        yield root


@contextmanager
def translate_errors(file: Path) -> Iterator[None]:
    try:
        yield
    # The type of h5py's exception depends on which part of the file is corrupt.
    except (OSError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise DatasetError(
            f"{file}: corrupt, truncated or not HDF5 ({str(error)[:160]}). Copy it again."
        ) from None


def get_dataset(file: Path, group: h5py.Group, name: str) -> h5py.Dataset:
    member = group.get(name)
    if not isinstance(member, h5py.Dataset):
        raise DatasetError(f"{file}: there is no dataset {group.name.rstrip('/')}/{name}.")
    return member


def list_members(group: h5py.Group, name: str) -> list[str]:
    """Return the paths of the members of the subgroup `name`, or [] if it does not exist."""
    subgroup = group.get(name)
    return [f"{name}/{member}" for member in subgroup] if isinstance(subgroup, h5py.Group) else []


def list_datasets(group: h5py.Group, name: str, max_depth: int = 6) -> list[str]:
    """Return the paths of the datasets below the subgroup `name`. Unlike h5py's `visit`, follow links."""
    paths = []
    for path in list_members(group, name) if max_depth else []:
        is_group = isinstance(group.get(path), h5py.Group)
        paths += list_datasets(group, path, max_depth - 1) if is_group else [path]
    return paths


def get_column(file: Path, group: h5py.Group, name: str, max_ndim: int = 2) -> h5py.Dataset:
    """Return a numeric dataset [frames] or [frames, values] without reading it."""
    column = get_dataset(file, group, name)
    if not 1 <= column.ndim <= max_ndim or column.dtype.kind not in "fiub":
        raise DatasetError(
            f"{file}: {column.name} is {column.dtype} {column.shape}. It must be numeric [frames, values]."
        )
    validate_table_size(file, column.name, len(column), get_row_width(column))
    return column


def read_column(file: Path, column: h5py.Dataset) -> np.ndarray:
    """Return [frames, values]."""
    validate_storage(file, column)
    return column[()].reshape(len(column), get_row_width(column))


def get_row_width(dataset: h5py.Dataset) -> int:
    return math.prod(dataset.shape[1:])


def validate_row_count(file: Path, dataset: h5py.Dataset, row_count: int) -> h5py.Dataset:
    if len(dataset) != row_count:
        raise DatasetError(
            f"{file}: {dataset.name} has {len(dataset)} rows, but the episode has {row_count}."
        )
    return dataset


def validate_storage(file: Path, dataset: h5py.Dataset) -> None:
    """Reject unallocated storage, which HDF5 reads as zeros whatever its declared size."""
    if dataset.external or dataset.is_virtual:
        raise DatasetError(f"{file}: {dataset.name} is stored in another file. Copy it into this one.")
    if dataset.chunks:
        if math.prod(dataset.chunks) * dataset.dtype.itemsize > 4 * MAX_READ_BYTES:
            raise DatasetError(f"{file}: {dataset.name} has chunks of {dataset.chunks}. The limit is 1 GiB.")
        sizes = zip(dataset.shape, dataset.chunks, strict=True)
        is_allocated = dataset.id.get_num_chunks() >= math.prod(-(-size // chunk) for size, chunk in sizes)
    else:
        is_allocated = not dataset.size or dataset.id.get_storage_size() > 0
    if not is_allocated:
        raise DatasetError(f"{file}: {dataset.name} was declared but not fully written, as after a crash.")


def is_color_dataset(dataset: h5py.Dataset) -> bool:
    return dataset.shape[-1] == 3 and dataset.dtype == np.uint8


def is_encoded(dataset: h5py.Dataset) -> bool:
    """Return whether each row is the bytes of an image file."""
    is_byte_matrix = dataset.ndim == 2 and dataset.dtype == np.uint8
    return is_byte_matrix or (dataset.ndim == 1 and dataset.dtype.kind in "SOV")


def read_images(
    file: Path, dataset: h5py.Dataset, frame_count: int, camera_index: tuple[int, ...]
) -> Iterator[np.ndarray]:
    """Yield the images of the first `frame_count` rows. `camera_index` indexes within a row."""
    row_bytes = max(1, math.prod(dataset.shape[1 + len(camera_index) :]) * dataset.dtype.itemsize)
    if row_bytes > MAX_READ_BYTES or len(dataset) > MAX_FRAMES:
        raise DatasetError(
            f"{file}: {dataset.name} declares the shape {dataset.shape}. "
            f"The limit is {MAX_FRAMES:,} rows of {MAX_READ_BYTES // 2**20} MiB."
        )
    # Align reads to chunks, because HDF5 decompresses an entire chunk to read any part of it.
    chunk_rows = dataset.chunks[0] if dataset.chunks else 1
    aligned_rows = chunk_rows * max(1, min(READ_BYTES // row_bytes, 64) // chunk_rows)
    block_rows, needs_decoding = min(aligned_rows, MAX_READ_BYTES // row_bytes), is_encoded(dataset)
    validate_storage(file, dataset)
    for start in range(0, frame_count, block_rows):
        block = dataset[(slice(start, min(start + block_rows, frame_count)), *camera_index)]
        for frame, row in enumerate(block, start):
            yield (
                decode_image(file, f"frame {frame} of {dataset.name}", bytes(row)) if needs_decoding else row
            )
