"""TFRecord files. A record is a length and one episode as a tf.Example, each followed by its checksum."""

import struct
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numpy as np

from acot.data.decoding import decode_image
from acot.data.formats.rlds_meta import Feature
from acot.data.limits import validate_file, validate_image_size, validate_table_size
from acot.errors import DatasetError, import_extra

HEADER, CHECKSUM_BYTES = struct.Struct("<Q4s"), 4
MAX_RECORD_BYTES = 2**31 - 1  # protobuf's limit
TORCH_SUBMODULE = "tfrecord.torch"


@dataclass(frozen=True, slots=True)
class Record:
    """The location of a serialized tf.Example, in bytes."""

    file: Path
    offset: int
    size: int


def import_tfrecord(path: Path) -> ModuleType:
    """Import tfrecord without its optional submodule, which would import torch."""
    sys.modules.setdefault(TORCH_SUBMODULE, cast(ModuleType, None))
    try:
        return import_extra("tfrecord", "rlds", f"{path}: reading RLDS")
    finally:
        if sys.modules[TORCH_SUBMODULE] is None:
            del sys.modules[TORCH_SUBMODULE]


def find_records(file: Path) -> Iterator[Record]:
    """Read only the record headers. Raise DatasetError at the first corrupt or truncated record."""
    masked_crc = import_tfrecord(file).TFRecordWriter.masked_crc
    validate_file(file)
    file_size, offset = file.stat().st_size, 0
    with file.open("rb", buffering=0) as handle:
        while offset < file_size:
            handle.seek(offset)
            header = handle.read(HEADER.size)
            if len(header) < HEADER.size or masked_crc(header[:-CHECKSUM_BYTES]) != header[-CHECKSUM_BYTES:]:
                raise DatasetError(f"{file}: corrupt or not TFRecord at byte {offset:,}. Copy it again.")
            record = Record(file, offset + HEADER.size, HEADER.unpack(header)[0])
            offset = record.offset + record.size + CHECKSUM_BYTES
            if offset > file_size:
                raise DatasetError(f"{file}: truncated in the middle of an episode. Copy it again.")
            yield record


class Example:
    """One episode's parsed tf.Example. The constructor verifies its checksum."""

    def __init__(self, record: Record, episode_name: str) -> None:
        tfrecord = import_tfrecord(record.file)
        from google.protobuf.message import DecodeError

        self.file, self.episode_name = record.file, episode_name
        if record.size > MAX_RECORD_BYTES:
            raise self._create_error(f"the record has {record.size:,} bytes. The limit is 2 GiB.")
        validate_file(self.file)
        with self.file.open("rb") as handle:
            handle.seek(record.offset)
            content, checksum = handle.read(record.size), handle.read(CHECKSUM_BYTES)
        if tfrecord.TFRecordWriter.masked_crc(content) != checksum:
            raise self._create_error("checksum mismatch, so the record is corrupt. Copy the file again.")
        try:
            self._features = tfrecord.example_pb2.Example.FromString(content).features.feature
        except DecodeError:
            raise self._create_error("the record is not a tf.Example.") from None

    def count_steps(self, key: str, feature: Feature) -> int:
        value_count = len(self._get_stored_values(key, feature))
        per_step = feature.width if feature.encoding == "none" else 1
        if value_count % per_step:
            raise self._create_error(
                f"'{key}' has {value_count} values, which is not a multiple of {per_step}."
            )
        return value_count // per_step

    def validate_step_count(self, key: str, feature: Feature, expected_count: int) -> None:
        if (step_count := self.count_steps(key, feature)) != expected_count:
            raise self._create_error(f"'{key}' has {step_count} steps, but the episode has {expected_count}.")

    def read_values(self, key: str, feature: Feature) -> np.ndarray:
        """Return float64 [steps, values]."""
        validate_table_size(self.file, key, self.count_steps(key, feature), feature.width)
        if feature.encoding == "none":
            values = self._get_stored_values(key, feature)
        else:
            values = list(self._iter_arrays(key, feature))
        return np.array(values, np.float64).reshape(-1, feature.width)

    def read_texts(self, key: str) -> list[str]:
        stored = self._features[key].bytes_list.value if key in self._features else ()
        return [text.decode("utf-8", errors="replace") for text in stored]

    def read_images(self, key: str, feature: Feature) -> Iterator[np.ndarray]:
        if feature.encoding == "image":
            for step, encoded in enumerate(self._get_stored_values(key, feature)):
                yield decode_image(self.file, f"{self.episode_name}: frame {step} of '{key}'", encoded)
        else:
            validate_image_size(self.file, *feature.shape[:2])
            yield from self._iter_arrays(key, feature)

    def _get_stored_values(self, key: str, feature: Feature) -> Any:
        if key not in self._features:
            raise self._create_error(f"there is no '{key}'.")
        stored = self._features[key]
        if feature.encoding != "none":
            return stored.bytes_list.value
        return (stored.float_list if feature.dtype.startswith("float") else stored.int64_list).value

    def _iter_arrays(self, key: str, feature: Feature) -> Iterator[np.ndarray]:
        """Yield each step's tensor in its declared shape."""
        values, width = self._get_stored_values(key, feature), feature.width
        for step in range(self.count_steps(key, feature)):
            try:
                if feature.encoding == "none":
                    flat = np.array(values[step * width : (step + 1) * width], feature.dtype)
                elif feature.encoding == "zlib":
                    max_bytes = width * np.dtype(feature.dtype).itemsize + 1  # The + 1 detects excess data.
                    flat = np.frombuffer(
                        zlib.decompressobj().decompress(values[step], max_bytes), feature.dtype
                    )
                else:
                    flat = np.frombuffer(values[step], feature.dtype)
                array = flat.reshape(feature.shape)
            except (OverflowError, TypeError, ValueError, zlib.error):
                cause = f"step {step} of '{key}' is not {feature.dtype} {feature.shape}."
                raise self._create_error(cause) from None
            yield array

    def _create_error(self, cause: str) -> DatasetError:
        return DatasetError(f"{self.file}: {self.episode_name}: {cause}")
