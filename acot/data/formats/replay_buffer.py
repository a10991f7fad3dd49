"""Zarr replay buffers, as Diffusion Policy and UMI write them.

Each array under data/ has the rows of all episodes, and meta/episode_ends has each episode's end row.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from acot.config import DatasetConfig
from acot.data.columns import MODALITIES, select_cameras, select_columns
from acot.data.formats.base import DatasetReader
from acot.data.formats.format_defaults import build_default_embodiment, create_dimensions
from acot.data.formats.hdf5_files import get_natural_sort_key
from acot.data.formats.zarr_store import ZarrArray, ZarrStore
from acot.data.limits import MAX_FRAMES, validate_file, validate_image_size, validate_table_size
from acot.data.video import Clip, read_video
from acot.errors import DatasetError, format_truncated_list
from acot.types import Dimension, Episode, EpisodeMetadata

EPISODE_ENDS = "meta/episode_ends"
RECORDING_STORE = "replay_buffer.zarr"  # Diffusion Policy's recorder writes it beside videos/EPISODE/N.mp4.
TIMESTAMP = "timestamp"
STATE_COLUMNS = ("state", "agent_pos", "robot_eef_pose", "obs")  # In order of preference
UMI_COLUMN = re.compile(r"(robot\d+)_(eef_pos|eef_rot_axis_angle|gripper_width)")
NON_COLOR_NAME = re.compile("depth|point|xyz", re.IGNORECASE)
IMAGE_RANGES = ((0, 1), (-1, 1), (0, 255))  # Of float images. Push-T uses the last.
MAX_OVERSHOOT = 0.2  # As a fraction of the range, for example from bicubic resizing


class ReplayBufferSource(DatasetReader):
    """An action column that holds measurements is read one row ahead, so T rows give T - 1 frames."""

    format = "zarr replay buffer"

    @classmethod
    def can_read(cls, path: Path) -> bool:
        if path.is_file():
            return path.suffix.lower() == ".zip" and (".zarr" in path.name.lower() or _has_episode_ends(path))
        return any((directory / EPISODE_ENDS).is_dir() for directory in (path, path / RECORDING_STORE))

    def __init__(self, path: Path, config: DatasetConfig) -> None:
        super().__init__(path, config)
        if path.is_file():
            validate_file(path)
        store_path = path / RECORDING_STORE if (path / RECORDING_STORE).is_dir() else path
        self._store = ZarrStore(store_path, EPISODE_ENDS)
        self._video_directory = store_path.absolute().parent / "videos"
        self._offsets = self._read_episode_offsets()
        self.episode_metadata = [
            EpisodeMetadata(f"episode {index}", index) for index in range(len(self._offsets) - 1)
        ]
        keys = sorted(self._store.list_nodes("data"), key=get_natural_sort_key)
        self._arrays = {
            key.removeprefix("data/"): array
            for key in keys
            if (array := self._store.open_array(key)) and array.shape and array.row_width
        }
        numeric_columns = [name for name, array in self._arrays.items() if len(array.shape) <= 2]
        # UMI's sampler concatenates them in this order, which is also their sort order.
        umi_columns = list(filter(UMI_COLUMN.fullmatch, numeric_columns))
        defaults = {
            "state": [*filter(None, [umi_columns]), *([name] for name in STATE_COLUMNS)],
            "action": [["action"], ["actions"], *filter(None, [umi_columns])],
        }
        numeric_columns += [
            name for name in (*(config.state or ()), *(config.action or ())) if name in self._arrays
        ]
        self._columns = select_columns(path, numeric_columns, defaults, config)
        self.columns = self._columns.selected
        self.problems += self._columns.problems
        self._measured_columns = {*self.columns["state"], *umi_columns} & set(self.columns["action"])
        widths = {name: self._arrays[name].row_width for name in self._columns.names}
        for name, width in widths.items():
            validate_table_size(path, name, 1, width)
        cameras = self._select_cameras()
        for name in (*widths, *cameras):
            if name in self._arrays:
                self._validate_array(self._arrays[name])
        self._stored_fps = self._compute_fps()
        dimensions = {name: _create_umi_dimensions(name) for name in umi_columns}
        self.embodiment = build_default_embodiment(
            self._columns, widths, dimensions, cameras, self._stored_fps
        )
        self._image_ranges = {
            camera: self._detect_image_range(self._arrays[camera])
            for camera in cameras
            if camera in self._arrays
        }

    def list_files(self, index: int) -> list[Path]:
        files: list[Path] = []
        for camera in self.embodiment.cameras:
            if array := self._arrays.get(camera):
                files += map(self._store.get_file, array.list_chunk_keys(self._get_rows(index)))
            else:
                files.append(self._get_video_file(index, camera))
        return [file for file in dict.fromkeys(files) if file.exists()]

    def read_episode(self, index: int) -> Episode:
        rows = self._get_rows(index)

        def join_columns(modality: str) -> np.ndarray:
            values = {}
            for name in self.columns[modality]:
                array, offset = self._arrays[name], modality == "action" and name in self._measured_columns
                validate_table_size(self.path, name, len(rows), array.row_width)
                stored = array.read_rows(range(rows.start + offset, rows.stop + offset))
                values[name] = stored.reshape(len(rows), array.row_width)
            return self._columns.join_values(self.path, modality, values, len(rows))

        state, action = map(join_columns, MODALITIES)
        return Episode(self.episode_metadata[index].name, state, action, [""] * len(rows))

    def iter_frames(self, index: int, camera: str) -> Iterator[np.ndarray]:
        rows = self._get_rows(index)
        if camera not in self._arrays:
            timestamps = np.arange(len(rows)) / self._stored_fps if self._stored_fps else None
            yield from read_video(Clip(self._get_video_file(index, camera)), len(rows), timestamps)
            return
        for image in self._arrays[camera].iter_rows(rows):
            if image.dtype != np.uint8:
                low, high = self._image_ranges[camera]
                image = np.nan_to_num((image - low) * (255 / (high - low)))
                image = image.round().clip(0, 255).astype(np.uint8)
            yield image if image.shape[-1] == 3 else np.dstack(list(image))

    def _get_rows(self, index: int) -> range:
        """The rows that have both an observation and the action that follows it."""
        return range(self._offsets[index], self._offsets[index + 1] - bool(self._measured_columns))

    def _get_video_file(self, index: int, camera: str) -> Path:
        return self._video_directory / str(index) / f"{camera.removeprefix('camera_')}.mp4"

    def _read_episode_offsets(self) -> list[int]:
        array = self._store.open_array(EPISODE_ENDS)
        if array is None or len(array.shape) != 1 or array.shape[0] > MAX_FRAMES:
            raise DatasetError(
                f"{self.path}: {EPISODE_ENDS} must be a list of up to {MAX_FRAMES:,} integers."
            )
        array.validate_encoding()
        offsets = np.append(0, array.read_rows(range(array.shape[0])))
        lengths = np.diff(offsets)
        if invalid := np.flatnonzero(~((lengths >= 0) & (lengths <= MAX_FRAMES))).tolist():
            raise DatasetError(
                f"{self.path}: {EPISODE_ENDS} gives episode {invalid[0]} {lengths[invalid[0]]:,} rows, "
                f"expected 0 to {MAX_FRAMES:,}. It must have each episode's end row, in ascending order."
            )
        return list(map(int, offsets))

    def _select_cameras(self) -> tuple[str, ...]:
        available = [name for name, array in self._arrays.items() if _is_color_array(array)]
        skipped = [name for name, array in self._arrays.items() if len(array.shape) > 2]
        skipped = [name for name in skipped if name not in (*available, *self._columns.names)]
        if skipped and not self.config.cameras:
            names = format_truncated_list(skipped)
            self.add_warning(f"arrays that are neither vectors nor RGB images are skipped: {names}.")
        if not available and self._store.path.name == RECORDING_STORE:
            files = self._video_directory.glob("*/[0-9]*.mp4")
            available = sorted({f"camera_{file.stem}" for file in files}, key=get_natural_sort_key)
        cameras = select_cameras(self.path, available, self.config)
        for camera in self._arrays.keys() & cameras:
            shape = self._arrays[camera].shape
            validate_image_size(self.path, *(shape[1:3] if shape[3] == 3 else shape[2:]))
        return cameras

    def _validate_array(self, array: ZarrArray) -> None:
        array.validate_encoding()
        row_count = self._offsets[-1]
        if array.shape[0] < row_count:
            raise DatasetError(
                f"{self.path}: {array.name} has {array.shape[0]:,} rows, but {EPISODE_ENDS} ends at row "
                f"{row_count:,}. Copy the store again."
            )
        if array.shape[0] > row_count:  # The writer updates episode_ends last.
            self.add_warning(f"the rows of {array.name} after the last episode's end are skipped.")
        if not array.has_all_chunks and (key := array.find_missing_chunk()):
            self.add_warning(
                f"{array.name} lacks chunks, such as {key}, which are read as {array.fill_value:g}. "
                "Unless that is the recorded value, copy the store again."
            )

    def _compute_fps(self) -> float | None:
        """From the first episode's timestamps, in seconds."""
        array = self._arrays.get(TIMESTAMP)
        if array is None or array.row_width != 1 or len(self) == 0:
            return None
        self._validate_array(array)
        intervals = np.diff(array.read_rows(range(self._offsets[1])).ravel())
        period = float(np.median(intervals)) if len(intervals) else 0
        return round(1 / period, 2) if 0.001 <= period < 1 else None  # Otherwise, the unit is not seconds.

    def _detect_image_range(self, array: ZarrArray) -> tuple[int, int]:
        """The narrowest of IMAGE_RANGES that contains a sample of the images."""
        if array.dtype == np.uint8 or not self._offsets[-1]:
            return 0, 255
        rows = np.linspace(0, self._offsets[-1] - 1, 3, dtype=int).tolist()
        sample = np.nan_to_num([array.read_rows(range(row, row + 1)) for row in rows])
        minimum, maximum = float(sample.min()), float(sample.max())
        for low, high in IMAGE_RANGES:
            margin = MAX_OVERSHOOT * (min(high, maximum) - low)
            if low - margin <= minimum and maximum <= high + margin:
                return low, high
        raise DatasetError(
            f"{self.path}: {array.name} has values from {minimum:.3g} to {maximum:.3g}, expected images in "
            "[0, 1], [-1, 1] or [0, 255]. Store them without normalization, or omit them from data.cameras."
        )


def _has_episode_ends(file: Path) -> bool:
    try:
        return bool(ZarrStore(file, EPISODE_ENDS))
    except DatasetError:
        return False


def _is_color_array(array: ZarrArray) -> bool:
    """Match [rows, height, width, 3] and [rows, 3, height, width]."""
    has_color_type = array.dtype == np.uint8 or (
        array.dtype.kind == "f" and not NON_COLOR_NAME.search(array.name)
    )
    return has_color_type and len(array.shape) == 4 and 3 in (array.shape[1], array.shape[3])


def _create_umi_dimensions(column: str) -> list[Dimension]:
    robot, _, quantity = column.partition("_")
    if quantity == "gripper_width":
        return create_dimensions(column, "m", "gripper")
    axes, unit = (("x", "y", "z"), "m") if quantity == "eef_pos" else (("rx", "ry", "rz"), "rad")
    return create_dimensions(" ".join(f"{robot}_{axis}" for axis in axes), unit)
