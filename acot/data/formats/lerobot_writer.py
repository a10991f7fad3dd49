"""Writes LeRobot v3.0 without the lerobot package.

Episodes are encoded independently and in parallel. Each shard of episodes then gets one data file, one
episode metadata file and one video per camera, which is concatenated without re-encoding.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from acot.data.dataset import Dataset
from acot.data.formats import lerobot_stats as stats
from acot.data.formats.lerobot_meta import INFO_PATH
from acot.data.formats.lerobot_sidecar import SIDECAR_PATH, Sidecar, build_camera_keys
from acot.data.video import (
    concatenate_videos,
    convert_fps_to_fraction,
    select_pixel_format,
    write_training_video,
)
from acot.errors import DatasetError
from acot.types import DatasetProblem, Episode

FILE_TEMPLATE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
DATA_TEMPLATE = f"data/{FILE_TEMPLATE}.parquet"
EPISODES_TEMPLATE = f"meta/episodes/{FILE_TEMPLATE}.parquet"
VIDEO_TEMPLATE = f"videos/{{video_key}}/{FILE_TEMPLATE}.mp4"
FILES_PER_CHUNK = 1000
SHARD_MEGABYTES = 200  # Per video file
# lerobot requires each frame within TOLERANCE_SECONDS of its timestamp. float32 fails that above 1024 s.
SHARD_SECONDS, TOLERANCE_SECONDS = 1000, 1e-4
MIN_FPS, MAX_FPS = 0.1, 1000
STATE, ACTION = "observation.state", "action"
INDEX_COLUMNS = ("frame_index", "episode_index", "index", "task_index")
# lerobot reads the tasks with pandas, and takes their text from the DataFrame's index.
TASKS_PANDAS_METADATA = {
    "index_columns": ["task"],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": dtype, "metadata": None}
        for name, pandas_type, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ],
}


@dataclass
class EpisodeVideo:
    """The temporary video of one camera in one episode."""

    file: Path
    shape: tuple[int, ...] = ()
    histogram: np.ndarray = field(default_factory=lambda: np.zeros((3, stats.BIN_COUNT), int))

    def accumulate_stats(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield `images` unchanged, and update `shape` and `histogram`."""
        for image in images:
            self.shape = image.shape
            self.histogram += stats.compute_histogram(image)
            yield image


@dataclass(frozen=True)
class EncodedEpisode:
    episode: Episode
    videos: dict[str, EpisodeVideo]  # By camera


@dataclass
class DatasetTotals:
    """Running totals over the written shards."""

    data_files: list[Path] = field(default_factory=list)
    episode_count: int = 0
    frame_count: int = 0
    max_episode_length: int = 0
    task_indices: dict[str, int] = field(default_factory=dict)
    histograms: dict[str, np.ndarray] = field(default_factory=dict)  # By feature key
    # By camera: the image shape, and the name of the first episode
    shapes: dict[str, tuple[tuple[int, ...], str]] = field(default_factory=dict)


class LeRobotWriter:
    def __init__(self, dataset: Dataset, sidecar: Sidecar) -> None:
        self.source_path, self.sidecar, self.embodiment = dataset.path, sidecar, sidecar.embodiment
        if not (fps := self.embodiment.fps) or not MIN_FPS <= fps <= MAX_FPS:
            actual = f"it is {fps:g}" if fps else "none is stored"
            raise DatasetError(
                f"{dataset.path}: LeRobot needs an fps in [{MIN_FPS}, {MAX_FPS}], but {actual}. "
                "Pass --config with a file that sets the recording's frame rate:\n  [data]\n  fps = 30"
            )
        self.fps = int(fps) if fps == int(fps) else fps
        self.rational_fps = convert_fps_to_fraction(fps)
        self.camera_keys = build_camera_keys(self.embodiment.cameras)

    def write(
        self, directory: Path, index: int, episode: Episode, images: Mapping[str, Iterable[np.ndarray]]
    ) -> tuple[int, EncodedEpisode]:
        videos = {
            camera: EpisodeVideo(directory / f"{index}-{camera_index}.mp4")
            for camera_index, camera in enumerate(self.camera_keys)
        }
        byte_count = episode.state.nbytes + episode.action.nbytes
        for camera, video in videos.items():
            write_training_video(video.file, video.accumulate_stats(images[camera]), self.rational_fps)
            byte_count += video.file.stat().st_size
        return byte_count, EncodedEpisode(episode, videos)

    def assemble_dataset(self, directory: Path, outputs: Iterable[EncodedEpisode]) -> list[DatasetProblem]:
        totals = DatasetTotals()
        for shard in self._iter_shards(outputs, totals):
            self._write_shard(directory, shard, totals)
        self._write_metadata(directory, totals)
        timestamps = self._compute_timestamps(totals.max_episode_length)
        if np.abs(timestamps - timestamps.astype(np.float32)).max() < TOLERANCE_SECONDS:
            return []
        message = (
            f"an episode lasts {timestamps[-1]:,.0f} s, for which LeRobot's float32 timestamps are too "
            f"coarse. Pass tolerance_s={0.25 / self.fps:.2g} to lerobot."
        )
        return [DatasetProblem("warning", message)]

    def _compute_timestamps(self, frame_count: int) -> np.ndarray:
        return np.arange(frame_count) / float(self.rational_fps)

    def _iter_shards(
        self, outputs: Iterable[EncodedEpisode], totals: DatasetTotals
    ) -> Iterator[list[EncodedEpisode]]:
        shard: list[EncodedEpisode] = []
        shard_frames, shard_bytes = 0, 0
        for encoded in outputs:
            self._validate_image_shapes(encoded, totals)
            video_bytes = max((video.file.stat().st_size for video in encoded.videos.values()), default=0)
            shard_frames += len(encoded.episode)
            shard_bytes += video_bytes
            is_full = (
                shard_frames / self.rational_fps > SHARD_SECONDS or shard_bytes > SHARD_MEGABYTES * 2**20
            )
            if shard and is_full:
                yield shard
                shard, shard_frames, shard_bytes = [], len(encoded.episode), video_bytes
            shard.append(encoded)
        yield shard

    def _validate_image_shapes(self, encoded: EncodedEpisode, totals: DatasetTotals) -> None:
        for camera, video in encoded.videos.items():
            expected, first_name = totals.shapes.setdefault(camera, (video.shape, encoded.episode.name))
            if video.shape != expected:
                raise DatasetError(
                    f"{self.source_path}: '{camera}' is {expected[1]} x {expected[0]} in {first_name}, but "
                    f"{video.shape[1]} x {video.shape[0]} in {encoded.episode.name}. LeRobot has one size "
                    "per camera. Remove the episodes of one size with data.exclude, or use --to hdf5."
                )

    def _write_shard(self, directory: Path, shard: Sequence[EncodedEpisode], totals: DatasetTotals) -> None:
        chunk_index, file_index = divmod(len(totals.data_files), FILES_PER_CHUNK)
        location = {"chunk_index": chunk_index, "file_index": file_index}

        def create_path(template: str, **placeholders: str) -> Path:
            file = directory / template.format(**location, **placeholders)
            file.parent.mkdir(parents=True, exist_ok=True)
            return file

        tables, records, shard_start = [], [], totals.frame_count
        for encoded in shard:
            columns = self._build_columns(encoded.episode, totals)
            tables.append(pa.table({name: _convert_to_arrow(values) for name, values in columns.items()}))
            records.append(
                self._build_episode_record(encoded, columns, location, totals.frame_count - shard_start)
            )
            totals.episode_count += 1
            totals.frame_count += len(encoded.episode)
            totals.max_episode_length = max(totals.max_episode_length, len(encoded.episode))
        totals.data_files.append(create_path(DATA_TEMPLATE))
        with pq.ParquetWriter(totals.data_files[-1], tables[0].schema) as writer:
            for table in tables:  # lerobot expects one row group per episode.
                writer.write_table(table, len(table))
        pq.write_table(pa.Table.from_pylist(records), create_path(EPISODES_TEMPLATE))
        for camera, key in self.camera_keys.items():
            videos = [encoded.videos[camera] for encoded in shard]
            shard_video = create_path(VIDEO_TEMPLATE, video_key=key)
            concatenate_videos(shard_video, [video.file for video in videos], self.rational_fps)
            for video in videos:
                totals.histograms[key] = video.histogram + totals.histograms.get(key, 0)
                video.file.unlink()

    def _build_columns(self, episode: Episode, totals: DatasetTotals) -> dict[str, np.ndarray]:
        """Return [T, width] by column name."""
        frames = np.arange(len(episode), dtype=np.int64)
        tasks = [
            totals.task_indices.setdefault(text, len(totals.task_indices)) for text in episode.instructions
        ]
        return {
            STATE: episode.state,
            ACTION: episode.action,
            "timestamp": self._compute_timestamps(len(episode)).astype(np.float32)[:, None],
            "frame_index": frames[:, None],
            "episode_index": np.full_like(frames, totals.episode_count)[:, None],
            "index": (frames + totals.frame_count)[:, None],
            "task_index": np.array(tasks, np.int64)[:, None],
        }

    def _build_episode_record(
        self,
        encoded: EncodedEpisode,
        columns: Mapping[str, np.ndarray],
        location: Mapping[str, int],
        shard_offset: int,
    ) -> dict[str, Any]:
        """Return the episode's row under meta/episodes. `shard_offset` is its first frame in the shard."""
        length, first_index = len(encoded.episode), int(columns["index"][0, 0])
        time_range = {
            "from_timestamp": float(shard_offset / self.rational_fps),
            "to_timestamp": float((shard_offset + length) / self.rational_fps),
        }
        groups: dict[str, Mapping[str, Any]] = {"data": location, "meta/episodes": location}
        groups |= {f"stats/{name}": stats.compute_array_stats(values) for name, values in columns.items()}
        for camera, key in self.camera_keys.items():
            groups[f"videos/{key}"] = {**location, **time_range}
            groups[f"stats/{key}"] = stats.compute_image_stats(encoded.videos[camera].histogram, length)
        return {
            "episode_index": int(columns["episode_index"][0, 0]),
            "tasks": list(dict.fromkeys(encoded.episode.instructions)),
            "length": length,
            "dataset_from_index": first_index,
            "dataset_to_index": first_index + length,
            **{
                f"{group}/{name}": value for group, fields in groups.items() for name, value in fields.items()
            },
        }

    def _write_metadata(self, directory: Path, totals: DatasetTotals) -> None:
        columns: dict[str, dict[str, Any]] = {
            name: {
                "dtype": "int64" if name in INDEX_COLUMNS else "float32",
                "shape": [len(names or [name])],
                "names": names,
            }
            for name, names in {
                STATE: self.embodiment.state_names,
                ACTION: self.embodiment.action_names,
                **dict.fromkeys(["timestamp", *INDEX_COLUMNS]),
            }.items()
        }
        videos = {
            key: self._build_video_feature(totals.shapes[camera][0])
            for camera, key in self.camera_keys.items()
        }
        info = {
            "codebase_version": "v3.0",
            "robot_type": self.embodiment.robot or None,
            "total_episodes": totals.episode_count,
            "total_frames": totals.frame_count,
            "total_tasks": len(totals.task_indices),
            "chunks_size": FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": SHARD_MEGABYTES,
            "fps": self.fps,
            "splits": {"train": f"0:{totals.episode_count}"},
            "data_path": DATA_TEMPLATE,
            "video_path": VIDEO_TEMPLATE if videos else None,
            "features": columns | videos,
        }
        dataset_stats = {
            name: stats.compute_column_stats(totals.data_files, name, feature["shape"][0], totals.frame_count)
            for name, feature in columns.items()
        }
        for key, histogram in totals.histograms.items():
            dataset_stats[key] = stats.compute_image_stats(histogram, totals.frame_count)
        documents = {
            INFO_PATH: info,
            "meta/stats.json": dataset_stats,
            SIDECAR_PATH: self.sidecar.model_dump(),
        }
        for name, content in documents.items():  # ASCII, because lerobot uses the system's encoding
            (directory / name).write_text(json.dumps(content, indent=2), encoding="ascii")
        tasks = {"task_index": list(totals.task_indices.values()), "task": list(totals.task_indices)}
        table = pa.table(tasks, metadata={"pandas": json.dumps(TASKS_PANDAS_METADATA)})
        pq.write_table(table, directory / "meta/tasks.parquet")

    def _build_video_feature(self, shape: tuple[int, ...]) -> dict[str, Any]:
        height, width, channels = shape
        video = {"height": height, "width": width, "channels": channels, "fps": self.fps, "codec": "h264"}
        video |= {"pix_fmt": select_pixel_format(height, width), "is_depth_map": False}
        return {
            "dtype": "video",
            "shape": shape,
            "names": ["height", "width", "channels"],
            "info": {f"video.{name}": value for name, value in video.items()} | {"has_audio": False},
        }


def _convert_to_arrow(values: np.ndarray) -> pa.Array:
    """Convert [T, width] to fixed-size lists, or to scalars if width is 1, as lerobot does."""
    flat = pa.array(values.ravel())
    return flat if values.shape[1] == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
