"""An append-only file of keyed records. A crash loses at most the last record."""

import os
import shutil
import struct
from collections.abc import Collection
from pathlib import Path

from acot.utils.filesystem import write_atomically

HEADER = struct.Struct("<16sQ")  # The key and the payload's length
BLOCK_BYTES = 2**20


class RecordStore:
    """Supports one writer at a time. Existing memory maps of the file stay valid."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.records: dict[bytes, range] = {}  # The byte range of each payload
        self.size = 0
        with file.open("a+b") as handle:
            file_size = handle.seek(0, os.SEEK_END)
            while self.size + HEADER.size <= file_size:
                handle.seek(self.size)
                key, byte_count = HEADER.unpack(handle.read(HEADER.size))
                if not byte_count or self.size + HEADER.size + byte_count > file_size:
                    break
                self._index_record(key, byte_count)
            if file_size > self.size:
                handle.truncate(self.size)

    def append(self, key: bytes, payload_file: Path) -> None:
        byte_count = payload_file.stat().st_size
        with self.file.open("ab") as handle, payload_file.open("rb") as source:
            handle.write(HEADER.pack(key, byte_count))
            shutil.copyfileobj(source, handle, BLOCK_BYTES)
        self._index_record(key, byte_count)

    def sync_to_disk(self) -> None:
        with self.file.open("ab") as handle:
            os.fsync(handle.fileno())

    def prune_records(self, keys: Collection[bytes]) -> None:
        """Atomically replace the file with one that has only the records of `keys`."""
        retained = {key: span for key, span in self.records.items() if key in keys}
        self.records, self.size = {}, 0
        with (
            write_atomically(self.file, durable=True) as temporary_path,
            self.file.open("rb") as source,
            temporary_path.open("wb") as destination,
        ):
            for key, span in retained.items():
                destination.write(HEADER.pack(key, len(span)))
                source.seek(span.start)
                for start in span[::BLOCK_BYTES]:
                    destination.write(source.read(min(BLOCK_BYTES, span.stop - start)))
                self._index_record(key, len(span))

    def _index_record(self, key: bytes, byte_count: int) -> None:
        start = self.size + HEADER.size
        self.records[key], self.size = range(start, start + byte_count), start + byte_count
