"""The image cache: every image of a dataset, decoded once and stored at the model's image size.

A dataset has one RecordStore with one record per episode: the images in camera-major order, their offsets,
the warnings as JSON, and the length of that JSON. A record's key covers everything that its pixels depend
on, so only new or modified episodes are rebuilt.
"""

import hashlib
import mmap
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import simplejpeg
from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from acot.codec.codec import copy_to_center, resize_image, resize_with_padding
from acot.data.dataset import Dataset
from acot.data.formats.rosbag import RosbagSource
from acot.data.image_validation import scan_episode_images
from acot.data.record_store import RecordStore
from acot.data.validation import EpisodeSummary
from acot.errors import ConfigError, DatasetError
from acot.types import DatasetProblem, ProgressCallback
from acot.utils.filesystem import TEMPORARY_PREFIX, get_cache_directory, remove_temporary_directories
from acot.utils.process_pool import map_in_parallel

CACHE_VERSION = 3  # Increment it when the same files would produce different records.
MAX_LOSSLESS_SIZE = 96  # Images up to this size are stored raw, since an object may span only 8 pixels.
JPEG_QUALITY = 85
JPEG_BYTES_PER_PIXEL = 0.3  # Upper estimate, for the disk space check
MAX_STALE_FRACTION = 0.25  # The file is compacted when stale records exceed this fraction of it.

_OFFSET_PAIR = struct.Struct("<QQ")
_LENGTH = struct.Struct("<Q")
_PROBLEMS_ADAPTER = TypeAdapter(list[DatasetProblem])


def resolve_cache_root(cache_directory: Path | None, datasets: Sequence[Dataset]) -> Path:
    root = (cache_directory or get_cache_directory()).resolve()
    for dataset in datasets:
        if root.is_relative_to(dataset.path.resolve()):
            raise ConfigError(
                f"{root}: the cache directory is inside the dataset {dataset.path}. "
                "Set data.cache to another directory."
            )
    root.mkdir(parents=True, exist_ok=True)
    return root


def compute_cache_key(*content: object) -> bytes:
    return hashlib.blake2b(repr((CACHE_VERSION, content)).encode(), digest_size=16).digest()


@contextmanager
def lock_cache_directory(directory: Path, progress: ProgressCallback) -> Iterator[None]:
    """Serialize cache construction across processes: the first rank builds, and the others reuse."""
    directory.mkdir(exist_ok=True)
    lock = FileLock(directory / "lock")
    try:
        acquired_lock = lock.acquire(timeout=1)
    except Timeout:
        progress("Waiting for the cache", 1, 1, "another process is building it")
        acquired_lock = lock.acquire()
    with acquired_lock:
        remove_temporary_directories(directory)
        yield


@dataclass(frozen=True, slots=True)
class CachedEpisode:
    buffer: memoryview  # The memory-mapped cache file
    record_offset: int
    table_offset: int  # Start of the image offset table, whose entries are relative to `record_offset`
    frame_count: int
    camera_indices: tuple[int, ...]  # The index of each requested camera in the record

    def read_images(self, frame: int, images: np.ndarray) -> None:
        """Decode one frame into `images`, a zero-initialized uint8 [C, size, size, 3]."""
        for camera_index, image in zip(self.camera_indices, images, strict=True):
            start, stop = _OFFSET_PAIR.unpack_from(
                self.buffer, self.table_offset + 8 * (camera_index * self.frame_count + frame)
            )
            encoded = self.buffer[self.record_offset + start : self.record_offset + stop]
            if len(image) <= MAX_LOSSLESS_SIZE:
                image[...] = np.frombuffer(encoded, np.uint8).reshape(image.shape)
            else:
                copy_to_center(simplejpeg.decode_jpeg(encoded), image)


@dataclass(frozen=True)
class ImageCache:
    file: Path
    episodes: list[CachedEpisode]  # Empty if any image has an error
    problems: list[DatasetProblem]


def build_image_cache(
    dataset: Dataset,
    episodes: Sequence[EpisodeSummary],
    cameras: Sequence[str],
    image_size: int,
    root: Path,
    progress: ProgressCallback,
    occurrence_index: int = 0,
) -> ImageCache:
    """Build the missing records. A corrupt episode does not stop the others, so all errors are reported.

    `occurrence_index` gives each repetition of a dataset in a mix its own cache, so none evicts another.
    """
    identity = compute_cache_key(
        dataset.path.resolve(), occurrence_index, list(dataset.cameras.values()), image_size
    )
    directory = root / f"pictures-{identity.hex()[:16]}"  # Existing caches use the name "pictures".
    keys = _compute_record_keys(dataset, episodes)
    with lock_cache_directory(directory, progress):
        store = RecordStore(directory / "pictures.pack")
        footers = _read_record_footers(store, keys)
        missing = {key: episode for key, episode in zip(keys, episodes, strict=True) if key not in footers}
        image_count = sum(episode.length for episode in missing.values()) * len(cameras)
        _ensure_disk_space(store, set(footers), image_count, image_size)
        errors = []
        with tempfile.TemporaryDirectory(
            prefix=TEMPORARY_PREFIX, dir=directory, ignore_cleanup_errors=True
        ) as temporary_directory:
            job = partial(_write_record, dataset, image_size, Path(temporary_directory))
            with closing(map_in_parallel(job, [episode.index for episode in missing.values()])) as records:
                for completed_count, ((record_file, record_errors), key) in enumerate(
                    zip(records, missing, strict=True), 1
                ):
                    errors += record_errors
                    if not record_errors:
                        store.append(key, record_file)
                    record_file.unlink()
                    progress("Caching images", completed_count, len(missing), "")
        store.sync_to_disk()
        if errors:
            return ImageCache(store.file, [], errors)
        camera_indices = tuple(dataset.embodiment.cameras.index(camera) for camera in cameras)
        return _map_cache(store, keys, episodes, camera_indices)


def _compute_record_keys(dataset: Dataset, episodes: Sequence[EpisodeSummary]) -> list[bytes]:
    @cache
    def get_file_identity(file: Path) -> tuple[object, ...]:
        status = file.stat()  # A copy can preserve mtime, but not ctime.
        return file.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    reader, reader_inputs = type(dataset.source), list[object]()
    if issubclass(reader, RosbagSource):  # These settings select a bag's images.
        reader_inputs.append((dataset.embodiment.fps, dataset.columns))
    if not reader.__module__.startswith("acot."):  # CACHE_VERSION does not cover a plugin's code.
        file = getattr(sys.modules.get(reader.__module__), "__file__", None)
        reader_inputs.append((reader.__qualname__, file and get_file_identity(Path(file))))

    def get_frame_inputs(index: int) -> list[object]:
        selection = dataset.get_frame_selection(index)
        lags = [dataset.config.camera_lag.get(camera, 0) for camera in dataset.cameras]
        return [selection.runs, lags] if selection else []

    return [
        compute_cache_key(
            episode.name,
            episode.length,
            dataset.config.rotate,  # 0 disables a video's display rotation, unlike None.
            [get_file_identity(file) for file in dataset.list_files(episode.index)],
            [(camera, dataset.get_image_corrections(episode.index, camera)) for camera in dataset.cameras],
            *reader_inputs,
            *get_frame_inputs(episode.index),
        )
        for episode in episodes
    ]


def _ensure_disk_space(store: RecordStore, keys: set[bytes], image_count: int, image_size: int) -> None:
    live_bytes = sum(len(span) for key, span in store.records.items() if key in keys)
    is_stale = store.size - live_bytes > MAX_STALE_FRACTION * store.size
    if is_stale and shutil.disk_usage(store.file).free > live_bytes:
        store.prune_records(keys)
    required_bytes = (
        image_count * image_size**2 * (3 if image_size <= MAX_LOSSLESS_SIZE else JPEG_BYTES_PER_PIXEL)
    )
    if (free_bytes := shutil.disk_usage(store.file).free) < required_bytes:
        raise DatasetError(
            f"{store.file.parents[1]}: the cache needs up to {required_bytes / 1e9:.3g} GB, but "
            f"{free_bytes / 1e9:.3g} GB are free. Set data.cache to a directory on a larger disk."
        )


def _write_record(
    dataset: Dataset, image_size: int, directory: Path, index: int
) -> tuple[Path, list[DatasetProblem]]:
    """Return the file with an episode's record, and its errors. Warnings are stored in the record."""
    file, offsets = directory / str(index), [0]
    with file.open("wb") as handle:
        problems = scan_episode_images(
            dataset,
            index,
            lambda image: offsets.append(offsets[-1] + handle.write(_encode_image(image, image_size))),
        )
        handle.write(np.array(offsets, "<u8").tobytes())
        handle.write(_LENGTH.pack(handle.write(_PROBLEMS_ADAPTER.dump_json(problems))))
    return file, [problem for problem in problems if problem.severity == "error"]


def _encode_image(image: np.ndarray, image_size: int) -> bytes:
    if image_size <= MAX_LOSSLESS_SIZE:
        return resize_with_padding(image, image_size).tobytes()
    # Encode without the padding, which would cause ringing and slow down decoding.
    resized = np.ascontiguousarray(resize_image(image, image_size))
    return simplejpeg.encode_jpeg(resized, JPEG_QUALITY, colorsubsampling="420", fastdct=False)


def _read_record_footers(
    store: RecordStore, keys: list[bytes]
) -> dict[bytes, tuple[int, list[DatasetProblem]]]:
    """Map each key to (end of its offset table, warnings). Incomplete records are omitted."""
    footers = {}
    with store.file.open("rb") as handle:
        for key in keys:
            with suppress(KeyError, OSError, OverflowError, ValueError):
                end = handle.seek(store.records[key].stop - _LENGTH.size)
                warnings_offset = handle.seek(end - _LENGTH.unpack(handle.read(_LENGTH.size))[0])
                footers[key] = (
                    warnings_offset,
                    _PROBLEMS_ADAPTER.validate_json(handle.read(end - warnings_offset)),
                )
    return footers


def _map_cache(
    store: RecordStore, keys: list[bytes], episodes: Sequence[EpisodeSummary], camera_indices: tuple[int, ...]
) -> ImageCache:
    with store.file.open("rb") as handle:
        buffer = memoryview(mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ))
    cached_episodes, problems, footers = [], [], _read_record_footers(store, keys)
    for key, episode in zip(keys, episodes, strict=True):
        table_end, warnings = footers[key]
        table_offset = table_end - 8 * (len(camera_indices) * episode.length + 1)
        cached_episodes.append(
            CachedEpisode(buffer, store.records[key].start, table_offset, episode.length, camera_indices)
        )
        problems += warnings
    return ImageCache(store.file, cached_episodes, problems)


def build_corrupt_cache_error(files: Sequence[Path]) -> DatasetError:
    return DatasetError(f"{', '.join(map(str, files))}: the cache is corrupt. Delete it to rebuild it.")
