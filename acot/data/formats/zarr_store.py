"""Reading the arrays of a Zarr store, format 2 or 3, from a directory or a zip file.

The zarr package loads any codec that a store names, including pickle. Here, chunks are decoded only by the
codecs in the tables below.
"""

import json
import math
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from acot.data.decoding import CORRUPT_FILE_HINT
from acot.data.limits import MAX_TEXT_BYTES
from acot.errors import DatasetError, import_extra

METADATA_FILES = (".zarray", "zarr.json")  # Formats 2 and 3
BYTE_CODECS = ("blosc", "bz2", "delta", "gzip", "lz4", "shuffle", "zlib", "zstd")
IMAGE_CODECS = {
    f"imagecodecs_{name}": f"{name}_decode" for name in ("jpeg", "jpeg2k", "jpegxl", "png", "webp")
}
MAX_CHUNK_BYTES = 2**30
MAX_BLOCK_BYTES = 2**28  # Decoded rows of one array that are in memory at once
# zarr-python 2's formatting. It writes every chunk, while later writers omit those equal to the fill value.
_ZARR_2_METADATA_PREFIX = b'{\n    "chunks"'


@contextmanager
def _translate_errors(path: Path, description: str) -> Iterator[None]:
    try:
        yield
    # The codecs raise RuntimeError, and invalid metadata any of the others.
    except (
        ArithmeticError,
        AttributeError,
        EOFError,
        LookupError,
        MemoryError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise DatasetError(f"{path}: {description} cannot be read ({error}). {CORRUPT_FILE_HINT}") from None


class ZarrStore:
    """The files of the group that contains the array `marker`. A key is a path relative to that group."""

    def __init__(self, path: Path, marker: str) -> None:
        self.path, self.is_zip, self._prefix = path, path.is_file(), ""
        self._archives: dict[int, zipfile.ZipFile] = {}  # By process, since forks share a file offset
        if self.is_zip:  # `zip -r` adds the directory's name to every key.
            suffixes = tuple(f"{marker}/{name}" for name in METADATA_FILES)
            prefixes = {
                name.rpartition(marker)[0] for name in self._archive.namelist() if name.endswith(suffixes)
            }
            if len(prefixes) != 1:
                raise DatasetError(
                    f"{path}: expected one array {marker}, got {len(prefixes)}. "
                    "Unpack the archive, and pass the directory of one dataset."
                )
            self._prefix = prefixes.pop()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_archives": {}}

    @property
    def _archive(self) -> zipfile.ZipFile:
        """Stays open, because its index has an entry per image and takes seconds to read."""
        if (process_id := os.getpid()) not in self._archives:
            with _translate_errors(self.path, "the zip file"):
                self._archives[process_id] = zipfile.ZipFile(self.path)
        return self._archives[process_id]

    def get_file(self, key: str) -> Path:
        return self.path if self.is_zip else self.path / key

    def get_size(self, key: str) -> int | None:
        """Return the stored size in bytes, or None if the key does not exist."""
        try:
            if self.is_zip:
                return self._archive.getinfo(self._prefix + key).file_size
            return (self.path / key).stat().st_size
        except (KeyError, FileNotFoundError, NotADirectoryError):
            return None

    def read_bytes(self, key: str, max_size: int) -> bytes | None:
        if (size := self.get_size(key)) is None:
            return None
        if size > max_size:
            raise DatasetError(f"{self.path}: {key} has {size:,} bytes. The limit is {max_size:,}.")
        return self._archive.read(self._prefix + key) if self.is_zip else (self.path / key).read_bytes()

    def list_nodes(self, group: str) -> list[str]:
        """Return the keys of the directories below `group` that have a metadata file."""
        if self.is_zip:
            files = [
                name.removeprefix(self._prefix)
                for name in self._archive.namelist()
                if name.endswith(METADATA_FILES) and name.startswith(f"{self._prefix}{group}/")
            ]
        else:
            files = [
                file.relative_to(self.path).as_posix()
                for pattern, name in product(("*", "*/*"), METADATA_FILES)
                for file in (self.path / group).glob(f"{pattern}/{name}")
            ]
        return sorted({file.rpartition("/")[0] for file in files} - {group})

    def open_array(self, name: str) -> "ZarrArray | None":
        """Return None for a group, and for an array that is not numeric."""
        for file in METADATA_FILES:
            with _translate_errors(self.path, f"{name}/{file}"):
                if text := self.read_bytes(f"{name}/{file}", MAX_TEXT_BYTES):
                    metadata = json.loads(text)
                    data_type = metadata.get("dtype", metadata.get("data_type"))
                    is_numeric = isinstance(data_type, str) and data_type.lstrip("<>|")[0] in "fiub"
                    if not is_numeric or data_type == "bytes":
                        return None
                    return ZarrArray(self, name, metadata, text.startswith(_ZARR_2_METADATA_PREFIX))
        raise DatasetError(f"{self.path}: {name}/{METADATA_FILES[0]} is missing or empty. Copy it again.")


class ZarrArray:
    """A numeric array, read in ranges of rows along its first axis."""

    def __init__(self, store: ZarrStore, name: str, metadata: dict[str, Any], has_all_chunks: bool) -> None:
        self.store, self.name, self.has_all_chunks = store, name, has_all_chunks
        self.shape = tuple(map(int, metadata["shape"]))
        self.fill_value = float(metadata["fill_value"] or 0)
        if metadata["zarr_format"] == 2:
            self.dtype, self._order = np.dtype(metadata["dtype"]), metadata["order"]
            self._key_prefix, self._separator = "", metadata.get("dimension_separator") or "."
            chunk_shape = metadata["chunks"]
            self._codecs = [*(metadata.get("filters") or ()), *filter(None, [metadata["compressor"]])]
        else:
            self.dtype, self._order = np.dtype(metadata["data_type"]), "C"
            encoding = metadata["chunk_key_encoding"]
            is_default = encoding["name"] == "default"
            self._separator = encoding.get("configuration", {}).get("separator", "/" if is_default else ".")
            self._key_prefix = f"c{self._separator}" if is_default else ""
            chunk_shape = metadata["chunk_grid"]["configuration"]["chunk_shape"]
            self._codecs = [{"id": codec["name"]} for codec in metadata["codecs"] if codec["name"] != "bytes"]
            if any(codec.get("configuration", {}).get("endian") == "big" for codec in metadata["codecs"]):
                self.dtype = self.dtype.newbyteorder(">")
        self.chunk_shape = tuple(map(int, chunk_shape))
        if len(self.chunk_shape) != len(self.shape) or min(self.chunk_shape, default=1) < 1:
            raise ValueError(f"the shape {self.shape} has the chunk shape {self.chunk_shape}")
        if self._separator not in (".", "/"):
            raise ValueError(f"the dimension separator is {self._separator!r}")
        self._codec_ids = [str(codec["id"]) for codec in self._codecs]
        self._cached_chunks: dict[tuple[int, ...], np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cached_chunks": {}}

    @property
    def row_width(self) -> int:
        return math.prod(self.shape[1:])

    def validate_encoding(self) -> None:
        """Check the codecs and the chunk size. Call it before reading rows."""
        location = f"{self.store.path}: {self.name}"
        for codec_id in self._codec_ids:
            if codec_id not in (*BYTE_CODECS, *IMAGE_CODECS):
                raise DatasetError(
                    f"{location} uses the codec {codec_id!r:.60}, which acot does not load. "
                    "Write the array with Blosc or Zstd, without shards."
                )
            import_extra("imagecodecs" if codec_id in IMAGE_CODECS else "numcodecs", "zarr", location)
        if (size := math.prod(self.chunk_shape) * self.dtype.itemsize) > MAX_CHUNK_BYTES:
            raise DatasetError(f"{location} has chunks of {size:,} bytes. The limit is {MAX_CHUNK_BYTES:,}.")

    def list_chunk_keys(self, rows: range) -> list[str]:
        return list(map(self._get_key, self._iter_chunk_indices(rows)))

    def find_missing_chunk(self) -> str | None:
        keys = map(self._get_key, self._iter_chunk_indices(range(self.shape[0])))
        return next((key for key in keys if self.store.get_size(key) is None), None)

    def read_rows(self, rows: range) -> np.ndarray:
        values = np.empty((len(rows), *self.shape[1:]), self.dtype)
        origin = (rows.start, *[0] * (len(self.shape) - 1))
        for index in self._iter_chunk_indices(rows):
            offsets = [
                i * size - start for i, size, start in zip(index, self.chunk_shape, origin, strict=True)
            ]
            target = values[
                tuple(slice(max(i, 0), i + size) for i, size in zip(offsets, self.chunk_shape, strict=True))
            ]
            target[...] = self._read_chunk(index)[
                tuple(
                    slice(max(-i, 0), max(-i, 0) + size)
                    for i, size in zip(offsets, target.shape, strict=True)
                )
            ]
        return values

    def iter_rows(self, rows: range) -> Iterator[np.ndarray]:
        """Decode one row of the chunk grid at a time, or a part of it if it exceeds MAX_BLOCK_BYTES."""
        max_row_count = max(1, MAX_BLOCK_BYTES // (self.row_width * self.dtype.itemsize))
        start, chunk_length = rows.start, self.chunk_shape[0]
        while start < rows.stop:
            stop = min(rows.stop, start + max_row_count, (start // chunk_length + 1) * chunk_length)
            yield from self.read_rows(range(start, stop))
            start = stop

    def _iter_chunk_indices(self, rows: range) -> Iterator[tuple[int, ...]]:
        stops = (rows.stop if rows else 0, *self.shape[1:])
        counts = [math.ceil(stop / size) for stop, size in zip(stops, self.chunk_shape, strict=True)]
        return product(range(rows.start // self.chunk_shape[0], counts[0]), *map(range, counts[1:]))

    def _get_key(self, index: tuple[int, ...]) -> str:
        return f"{self.name}/{self._key_prefix}{self._separator.join(map(str, index))}"

    def _read_chunk(self, index: tuple[int, ...]) -> np.ndarray:
        """Cache the latest row of the chunk grid, which many consecutive episodes may share."""
        cache = self._cached_chunks
        if index in cache:
            return cache[index]
        if cache and next(iter(cache))[0] != index[0]:
            cache.clear()
        key = self._get_key(index)
        with _translate_errors(self.store.path, f"the chunk {key}"):
            chunk = self._decode_chunk(key)
        if len(cache) * chunk.nbytes < MAX_BLOCK_BYTES:
            cache[index] = chunk
        return chunk

    def _decode_chunk(self, key: str) -> np.ndarray:
        data: Any = self.store.read_bytes(key, 2 * MAX_CHUNK_BYTES)
        if data is None:
            if self.has_all_chunks:
                raise DatasetError(f"{self.store.path}: the chunk {key} is missing. Copy the store again.")
            return np.full(self.chunk_shape, self.fill_value, self.dtype)
        for codec in reversed(self._codecs):
            if codec["id"] in IMAGE_CODECS:
                decode = getattr(import_extra("imagecodecs", "zarr", key), IMAGE_CODECS[codec["id"]])
                data = np.ascontiguousarray(decode(data))
            else:
                data = import_extra("numcodecs", "zarr", key).get_codec(dict(codec)).decode(data)
        return np.frombuffer(data, self.dtype).reshape(self.chunk_shape, order=self._order)
