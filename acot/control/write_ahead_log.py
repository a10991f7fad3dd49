"""The write-ahead log of an episode: append-only files that remain readable after a crash, unlike HDF5.

Each file is a sequence of records: a length, a checksum and the payload. After a power failure, a file may
end in zeros.
"""

import io
import json
import os
import shutil
import struct
import time
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
from pydantic import TypeAdapter

from acot.control.loop import Tick
from acot.data.episode_file import write_episode
from acot.types import Embodiment, Episode, Plan
from acot.utils.filesystem import TEMPORARY_PREFIX, lock_directory, write_atomically

LOG_SUFFIX = ".journal"  # This name and the next are part of the stored format.
LABELS_FILE = "verdicts"  # Its last record is the episode's success label.
PROVENANCE_FILE = "provenance.json"
# Larger images are stored as JPEG. Three lossless 640 x 480 cameras would take 300 GB per hour.
MAX_LOSSLESS_PIXELS = 256 * 256
JPEG_QUALITY = 90
SYNC_INTERVAL_SECONDS = 1.0
RECORD_HEADER = struct.Struct("<II")

_EMBODIMENT_ADAPTER = TypeAdapter(Embodiment)


class WriteAheadLog(ExitStack):
    """The log of the episode at `path`, open for appending. `label_episode` can override `success`."""

    def __init__(
        self,
        path: Path,
        embodiment: Embodiment,
        success: bool | None = None,
        provenance: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        directory, self.cameras, self.frame_count = _get_log_directory(path), embodiment.cameras, 0
        with write_atomically(directory, durable=True) as temporary_path:
            temporary_path.mkdir()
            (temporary_path / "embodiment.json").write_bytes(_EMBODIMENT_ADAPTER.dump_json(embodiment))
            (temporary_path / LABELS_FILE).write_bytes(_pack_record(json.dumps(success).encode()))
            if provenance:
                (temporary_path / PROVENANCE_FILE).write_text(json.dumps(provenance))
            for name in (names := ("plans", *_list_stream_names(embodiment))):
                (temporary_path / name).touch()
        self._files = {name: self.enter_context((directory / name).open("ab")) for name in names}
        self._last_sync_time = time.monotonic()

    def append(self, tick: Tick) -> None:
        observation = tick.observation
        records = {
            f"camera_{index}": _encode_image(observation.images[name])
            for index, name in enumerate(self.cameras)
        }
        records["state"] = np.asarray(observation.state, "<f4").tobytes()
        records["action"] = np.asarray(tick.command, "<f4").tobytes()
        records["instruction"] = observation.instruction.encode(errors="replace")
        if tick.plan:
            fields = {name: values for name, values in vars(tick.plan).items() if values is not None}
            np.savez(buffer := io.BytesIO(), frame=self.frame_count - tick.plan_age, **fields)
            records["plans"] = buffer.getvalue()
        for name, record in records.items():
            self._files[name].write(_pack_record(record))
            self._files[name].flush()
        self.frame_count += 1
        if time.monotonic() > self._last_sync_time + SYNC_INTERVAL_SECONDS:
            self._last_sync_time = time.monotonic()
            for file in self._files.values():
                os.fsync(file.fileno())


def label_episode(path: Path, success: bool | None) -> None:
    """Persist the success label first, so that a crash during the slow conversion does not lose it."""
    with (_get_log_directory(path) / LABELS_FILE).open("ab", buffering=0) as file:
        file.write(_pack_record(json.dumps(success).encode()))
        os.fsync(file.fileno())


def convert_log_to_episode(path: Path) -> int:
    """Write the episode from all complete frames, delete the log, and return the frame count."""
    directory = _get_log_directory(path)
    embodiment = _EMBODIMENT_ADAPTER.validate_json((directory / "embodiment.json").read_bytes())
    frame_count = min(
        sum(1 for _ in _read_records(directory / name)) for name in _list_stream_names(embodiment)
    )

    def read_stream(name: str) -> Iterator[bytes]:
        return islice(_read_records(directory / name), frame_count)

    def read_array(name: str) -> np.ndarray:
        return np.frombuffer(b"".join(read_stream(name)), "<f4").reshape(frame_count, -1)

    if frame_count:
        episode = Episode(
            path.name,
            read_array("state"),
            read_array("action"),
            [text.decode() for text in read_stream("instruction")],
        )
        images = {
            name: (np.load(io.BytesIO(record)) for record in read_stream(f"camera_{index}"))
            for index, name in enumerate(embodiment.cameras)
        }
        plans = {
            frame: plan
            for frame, plan in map(_decode_plan, _read_records(directory / "plans"))
            if frame < frame_count
        }
        success = json.loads(list(_read_records(directory / LABELS_FILE))[-1])
        is_trial = bool(plans) or success is None  # A power failure may have lost its plans.
        provenance_file = directory / PROVENANCE_FILE
        provenance = json.loads(provenance_file.read_bytes()) if provenance_file.exists() else None
        write_episode(
            path,
            embodiment,
            episode,
            images,
            success=success,
            plans=plans if is_trial else None,
            provenance=provenance,
        )
        with path.open("r+b") as file:  # The episode must be durable before the log is deleted.
            os.fsync(file.fileno())
    delete_log(path)
    return frame_count


def delete_log(path: Path) -> None:
    """Rename the log to a temporary path first, so that a crash never leaves a partial log."""
    shutil.rmtree(_get_log_directory(path).rename(path.with_name(TEMPORARY_PREFIX + path.name)))


def recover_episodes(directory: Path) -> None:
    """Convert the logs that a crash left in `directory`. The caller holds the directory lock."""
    for log_directory in sorted(directory.glob(f".*{LOG_SUFFIX}")):
        path = directory / log_directory.name[1 : -len(LOG_SUFFIX)]
        if path.exists():  # The crash occurred after the conversion.
            delete_log(path)
        elif frame_count := convert_log_to_episode(path):
            warnings.warn(
                f"{path}: recovered {frame_count} frames of an interrupted recording.", stacklevel=1
            )


def recover_after_crash(directory: str) -> None:
    """The entry point of the recovery process. It fails if another recording holds the lock."""
    time.sleep(0.2)  # The dead parent's lock may be released slightly after its pipes close.
    with lock_directory(Path(directory), "recording"):
        recover_episodes(Path(directory))


def _get_log_directory(path: Path) -> Path:
    return path.with_name(f".{path.name}{LOG_SUFFIX}")


def _list_stream_names(embodiment: Embodiment) -> list[str]:
    """The files with one record per frame."""
    return ["state", "action", "instruction", *(f"camera_{i}" for i in range(len(embodiment.cameras)))]


def _encode_image(image: np.ndarray) -> bytes:
    if image.shape[0] * image.shape[1] > MAX_LOSSLESS_PIXELS:
        encoded = simplejpeg.encode_jpeg(np.ascontiguousarray(image), JPEG_QUALITY, "RGB", "420")
        image = np.frombuffer(encoded, np.uint8)
    np.save(buffer := io.BytesIO(), image)
    return buffer.getvalue()


def _decode_plan(record: bytes) -> tuple[int, Plan]:
    fields = dict(np.load(io.BytesIO(record)))
    return int(fields.pop("frame")), Plan(**fields)


def _pack_record(record: bytes) -> bytes:
    return RECORD_HEADER.pack(len(record), zlib.adler32(record)) + record


def _read_records(file: Path) -> Iterator[bytes]:
    """Yield the payloads up to the first truncated or corrupt record."""
    size = file.stat().st_size
    with file.open("rb") as handle:
        while len(header := handle.read(RECORD_HEADER.size)) == RECORD_HEADER.size:
            length, checksum = RECORD_HEADER.unpack(header)
            if handle.tell() + length > size or zlib.adler32(record := handle.read(length)) != checksum:
                return
            yield record
