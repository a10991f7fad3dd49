"""Finding ROS 2 bags, and reading the messages of their MCAP and SQLite files with rosbags."""

import re
import shutil
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import pyarrow as pa

from acot.data.decoding import read_text
from acot.data.formats.hdf5_files import MAX_SEARCH_DEPTH, get_natural_sort_key
from acot.data.limits import validate_file
from acot.errors import AcotError, DatasetError, import_extra

STORAGE_SUFFIX = re.compile(r"\.(mcap|db3)(\.zstd)?$", re.IGNORECASE)
METADATA_FILE = "metadata.yaml"
MAX_SPLIT_GAP_NANOSECONDS = 250_000_000  # Between consecutive files of one recording
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"  # No CDR message starts with it.
RECOVERY_HINTS = {
    "mcap": "If the recorder was killed, repair the file with `mcap recover`. Otherwise, copy it again.",
    "db3": "Copy the file again.",
}


def find_storage_files(path: Path) -> list[Path]:
    """Return the storage files up to two directories down, in natural sort order."""
    if not path.is_dir():
        return [path] if STORAGE_SUFFIX.search(path.name) else []
    files: list[Path] = []
    for depth in range(1, MAX_SEARCH_DEPTH + 1):
        files += [
            file
            for file in path.glob("/".join(["[!.]*"] * depth))
            if STORAGE_SUFFIX.search(file.name) and file.is_file()
        ]
    # `ros2 bag play` leaves the decompressed file beside the compressed one.
    duplicates = {file.with_name(f"{file.name}.zstd") for file in files}
    return sorted(set(files) - duplicates, key=lambda file: get_natural_sort_key(file.as_posix()))


def find_bags(path: Path) -> dict[Path, list[Path]]:
    """Map each bag's directory, or else its first file, to its storage files in recording order."""
    import_extra("rosbags.rosbag2", "ros", f"{path}: a ROS 2 bag")
    files_by_directory: dict[Path, list[Path]] = {}
    for file in find_storage_files(path):
        files_by_directory.setdefault(file.parent, []).append(file)
    bags = {}
    for directory, files in files_by_directory.items():
        if listed_files := _read_listed_files(directory, files) if path.is_dir() else []:
            bags[directory] = listed_files
        recordings: list[list[Path]] = []
        for file in (file for file in files if file not in listed_files):
            if recordings and _is_continuation(recordings[-1][-1], file):
                recordings[-1].append(file)
            else:
                recordings.append([file])
        is_bag_directory = path.is_dir() and directory != path and not listed_files and len(recordings) == 1
        bags |= {directory if is_bag_directory else recording[0]: recording for recording in recordings}
    return bags


def _read_listed_files(directory: Path, files: Sequence[Path]) -> list[Path]:
    """The files that metadata.yaml lists, even if missing. Empty if it is unusable, as after a crash."""
    from ruamel.yaml import YAML, YAMLError

    with suppress(AcotError, YAMLError, LookupError, TypeError, RecursionError):
        metadata = YAML(typ="safe").load(read_text(directory / METADATA_FILE))["rosbag2_bagfile_information"]
        names = [PurePosixPath(name).name for name in metadata["relative_file_paths"]]
        existing = {_get_storage_name(file.name): file for file in files}
        listed_files = [existing.get(_get_storage_name(name), directory / name) for name in names]
        if set(listed_files) & set(files):  # Otherwise, the files were renamed.
            return listed_files
    return []


def _get_storage_name(name: str) -> str:
    return name.lower().removesuffix(".zstd")


def _is_continuation(previous_file: Path, file: Path) -> bool:
    """Splits are named NAME_0, NAME_1 and so on, but so are episodes. Only splits are contiguous in time."""
    if len({name.rpartition("_")[0] for name in (previous_file.name, file.name)}) > 1:
        return False
    with suppress(AcotError), _open_storage(previous_file) as previous, _open_storage(file) as storage:
        return abs(storage.metadata.start_time - previous.metadata.end_time) < MAX_SPLIT_GAP_NANOSECONDS
    # The last split of an interrupted recording is unreadable.
    return file.name.rpartition("_")[0] == file.parent.name


@contextmanager
def _open_storage(file: Path) -> Iterator[Any]:
    from rosbags.rosbag2.storage_mcap import McapReader
    from rosbags.rosbag2.storage_sqlite3 import Sqlite3Reader

    validate_file(file)
    if (log_file := file.with_name(f"{file.name}-wal")).exists() and log_file.stat().st_size:
        raise DatasetError(
            f"{file}: the recording was not closed, and its last messages are in {log_file.name}. "
            "Merge them with: sqlite3 FILE 'PRAGMA wal_checkpoint(TRUNCATE)'"
        )
    storage_type = _get_storage_name(file.name).rpartition(".")[2]
    with ExitStack() as stack:
        try:
            source = file
            if file.suffix.lower() == ".zstd":
                source = Path(stack.enter_context(TemporaryDirectory(prefix="acot-")), "storage")
                with pa.input_stream(str(file), compression="zstd") as stream, source.open("wb") as target:
                    shutil.copyfileobj(stream, target, 2**20)
            # Sqlite3Reader puts the path into a URI without quoting it.
            storage = (
                McapReader(source) if storage_type == "mcap" else Sqlite3Reader(Path(quote(str(source))))
            )
            storage.open()
            stack.callback(storage.close)
            yield storage
        except AcotError:
            raise
        except Exception as error:  # rosbags passes on the errors of its parsers and decompressors.
            cause = str(error).rstrip(".") or type(error).__name__
            raise DatasetError(
                f"{file}: the bag cannot be read ({cause}). {RECOVERY_HINTS.get(storage_type, '')}"
            ) from None


def iter_messages(
    files: Sequence[Path], is_selected: Callable[[str, str], bool]
) -> Generator[tuple[str, int, Any], None, None]:
    """Yield (topic, receive time in ns, message) in that time's order, if `is_selected(topic, type)`."""
    typestore = _load_typestore()
    for file in files:
        with _open_storage(file) as storage:
            connections = [
                connection
                for connection in storage.connections
                if is_selected(connection.topic, connection.msgtype)
            ]
            for connection, receive_time, data in storage.messages(connections) if connections else ():
                if data[:4] == ZSTD_MAGIC:
                    data = pa.input_stream(pa.py_buffer(data), compression="zstd").read()
                yield connection.topic, receive_time, typestore.deserialize_cdr(data, connection.msgtype)


@cache
def _load_typestore() -> Any:
    """rosbags generates code from message definitions, so use its own and never those in a bag."""
    from rosbags.typesys import Stores, get_typestore

    return get_typestore(Stores.ROS2_HUMBLE)
