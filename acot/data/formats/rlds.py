"""RLDS datasets as TFDS stores them, read without TensorFlow."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from acot.config.data import ALL_SPLITS, DatasetConfig
from acot.data.columns import MODALITIES, select_cameras, select_columns
from acot.data.formats.base import DatasetReader
from acot.data.formats.rlds_meta import (
    FEATURES_FILE,
    INFO_FILE,
    FeatureKind,
    Info,
    Split,
    read_features,
    read_info,
)
from acot.data.formats.rlds_records import Example, Record, find_records, import_tfrecord
from acot.data.limits import validate_image_size, validate_table_size
from acot.errors import AcotError, DatasetError, format_truncated_list
from acot.types import Episode, EpisodeMetadata

DEFAULT_COLUMNS = {"state": [["steps/observation/state"]], "action": [["steps/action"]]}
NON_COLUMN_KEYS = ("steps/is_first", "steps/is_last", "steps/is_terminal", "steps/discount", "steps/reward")
# In order of preference. A key outside steps/ has one instruction for the whole episode.
INSTRUCTION_KEYS = [
    f"{prefix}{name}"
    for prefix in ("steps/", "steps/observation/", "", "episode_metadata/")
    for name in ("language_instruction", "natural_language_instruction", "instruction")
]
DEFAULT_SPLIT = "train"


class RldsSource(DatasetReader):
    """Reads the selected splits. A shard's unreadable tail is listed as one episode with the shard's name."""

    format = "rlds tfrecord"
    supports_splits = True

    @classmethod
    def can_read(cls, path: Path) -> bool:
        return bool(_find_version_directories(path))

    def __init__(self, path: Path, config: DatasetConfig) -> None:
        super().__init__(path, config)
        directories = _find_version_directories(path)
        if len(directories) > 1:
            names = ", ".join(directory.relative_to(path).as_posix() for directory in directories)
            raise DatasetError(
                f"{path}: there are several RLDS datasets. Add one of these to the path: {names}"
            )
        self._directory = directories[0]
        import_tfrecord(path)
        info, self._features = read_info(self._directory), read_features(self._directory)
        numeric_keys = [
            key for key in self._list_keys("numeric") if key not in NON_COLUMN_KEYS and "embedding" not in key
        ]
        self._columns = select_columns(path, numeric_keys, DEFAULT_COLUMNS, config)
        self.columns = self._columns.selected
        self.problems += self._columns.problems
        self._camera_keys = {
            key.removeprefix("steps/").removeprefix("observation/"): key
            for key in self._list_keys("rgb_image")
        }
        cameras = select_cameras(path, list(self._camera_keys), config)
        widths = {key: self._features[key].width for key in self._columns.names}
        for key, width in widths.items():
            validate_table_size(self._directory / FEATURES_FILE, key, 1, width)
        for camera in cameras:
            height, width = map(abs, self._features[self._camera_keys[camera]].shape[:2])
            validate_image_size(self._directory / FEATURES_FILE, height, width)
        self.embodiment = self._columns.build_embodiment(widths, cameras)
        if (skipped := self._list_keys("other_image")) and not config.cameras:
            self.add_warning(f"images that are not uint8 RGB are skipped: {format_truncated_list(skipped)}.")
        self._records: list[Record | str] = []  # A string is the error message of an unreadable episode.
        self._list_episodes(info.name, self._select_splits(info, config.split))

    def list_files(self, index: int) -> list[Path]:
        return [self._get_record(index).file, self._directory / FEATURES_FILE]

    def read_episode(self, index: int) -> Episode:
        example, step_count = self._read_example(index)
        values = {key: example.read_values(key, self._features[key]) for key in self._columns.names}
        state, action = (
            self._columns.join_values(example.file, modality, values, step_count) for modality in MODALITIES
        )
        return Episode(example.episode_name, state, action, self._read_instructions(example, step_count))

    def iter_frames(self, index: int, camera: str) -> Iterator[np.ndarray]:
        key = self._camera_keys[camera]
        example, _ = self._read_example(index)
        return example.read_images(key, self._features[key])

    def _get_record(self, index: int) -> Record:
        if isinstance(record := self._records[index], str):
            raise DatasetError(record)
        return record

    def _read_example(self, index: int) -> tuple[Example, int]:
        """Return the example and its step count, which must be the same for all selected keys."""
        example = Example(self._get_record(index), self.episode_metadata[index].name)
        camera_keys = [self._camera_keys[camera] for camera in self.embodiment.cameras]
        keys = [*self.columns["action"], *self.columns["state"], *camera_keys]
        step_count = example.count_steps(keys[0], self._features[keys[0]]) if keys else 0
        for key in keys:
            example.validate_step_count(key, self._features[key], step_count)
        return example, step_count

    def _read_instructions(self, example: Example, step_count: int) -> list[str]:
        step_keys = self._list_keys("text")
        for key in INSTRUCTION_KEYS:
            if key in step_keys and any(texts := example.read_texts(key)):
                example.validate_step_count(key, self._features[key], step_count)
                return texts
            if not key.startswith("steps/") and any(texts := example.read_texts(key)):
                return texts[:1] * step_count
        return [""] * step_count

    def _list_keys(self, kind: FeatureKind) -> list[str]:
        return [key for key, feature in self._features.items() if feature.kind == kind]

    def _select_splits(self, info: Info, requested: str | None) -> list[Split]:
        splits = {split.name: split for split in info.splits}
        if splits and (requested == ALL_SPLITS or (requested is None and len(splits) == 1)):
            return info.splits
        if (name := requested or DEFAULT_SPLIT) not in splits:
            raise DatasetError(
                f"{self._directory / INFO_FILE}: there is no split '{name}' among [{', '.join(splits)}]. "
                f'Set data.split to one of these, or to "{ALL_SPLITS}".'
            )
        selected = splits.pop(name)
        if requested is None:
            self.add_warning(f"only the split '{DEFAULT_SPLIT}' is read. Skipped: {', '.join(splits)}.")
        return [selected]

    def _list_episodes(self, dataset_name: str, splits: list[Split]) -> None:
        files = {file.name.lower(): file for file in self._directory.iterdir()}
        shards = [
            (split.get_shard_name(dataset_name, index), length)
            for split in splits
            for index, length in enumerate(split.shard_lengths)
        ]
        first_id, oversized_shards = 0, []
        for name, declared_count in shards:
            file, count = files.get(name.lower(), self._directory / name), 0
            try:
                for record in find_records(file):
                    self._records.append(record)
                    self.episode_metadata.append(
                        EpisodeMetadata(f"episode {first_id + count}", first_id + count)
                    )
                    count += 1
                if count < declared_count:
                    raise DatasetError(
                        f"{file}: truncated after {count} of {declared_count} episodes. Copy it again."
                    )
            except AcotError as error:
                self._records.append(str(error))
                self.episode_metadata.append(EpisodeMetadata(file.name, None))
            if count > declared_count:
                oversized_shards.append(file.name)
            first_id += max(count, declared_count)  # A corrupt shard does not shift the later episode ids.
        if oversized_shards:
            names = format_truncated_list(oversized_shards)
            self.add_warning(
                f"{INFO_FILE} declares fewer episodes than there are in {names}. The files are used."
            )


def _find_version_directories(path: Path) -> list[Path]:
    """Return the TFDS directories of the shallowest level that has any, up to two levels below `path`."""
    for pattern in (INFO_FILE, f"[!.]*/{INFO_FILE}", f"[!.]*/[!.]*/{INFO_FILE}") if path.is_dir() else ():
        if directories := [
            directory
            for directory in sorted(file.parent for file in path.glob(pattern))
            if (directory / FEATURES_FILE).exists() or any(directory.glob("*.tfrecord*"))
        ]:
            return directories
    return []
