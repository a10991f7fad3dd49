"""Concatenating datasets of one embodiment, for `acot data convert`."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

from acot.compatibility import Mismatch, find_mismatches, match_cameras, raise_mismatches
from acot.compatibility.signature import Signature
from acot.config import DatasetConfig
from acot.data.dataset import Dataset
from acot.data.inheritance import align_dimensions
from acot.types import Episode, EpisodeMetadata, EpisodeSource


def merge_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """The episodes of all `datasets` in order, with the first one's embodiment and with IDs from 0."""
    aligned = [align_dimensions(dataset, datasets[0].embodiment) for dataset in datasets]
    _validate_embodiments(aligned)
    return Dataset(MergedSource(aligned), DatasetConfig(keep_failed=True), must_exist=True)


class MergedSource(EpisodeSource):
    """Reads through each dataset, so that each has its own settings applied."""

    format = "merged"

    def __init__(self, datasets: Sequence[Dataset]) -> None:
        self.path, self.embodiment, self.columns = datasets[0].path, datasets[0].embodiment, {}
        self.problems = []
        self._locations = [(dataset, index) for dataset in datasets for index in range(len(dataset))]
        self.episode_metadata = []
        for episode_id, (dataset, index) in enumerate(self._locations):
            metadata = dataset.episode_metadata[index]
            name = f"{dataset.path.name}/{metadata.name}"
            self.episode_metadata.append(
                EpisodeMetadata(name, episode_id, metadata.success, is_validation=metadata.is_validation)
            )

    def read_episode(self, index: int) -> Episode:
        dataset, local_index = self._locations[index]
        return dataset.read_episode(local_index)

    def iter_frames(self, index: int, camera: str) -> Iterator[np.ndarray]:
        dataset, local_index = self._locations[index]
        return dataset.iter_frames(
            local_index, match_cameras(self.embodiment.cameras, dataset.cameras)[camera]
        )

    def list_files(self, index: int) -> list[Path]:
        dataset, local_index = self._locations[index]
        return dataset.list_files(local_index)


def _validate_embodiments(datasets: Sequence[Dataset]) -> None:
    """Stricter than a mix in training, because the copy declares one embodiment for all episodes."""
    signatures = map(Signature.from_dataset, datasets)
    for (earlier, expected), (dataset, actual) in combinations(zip(datasets, signatures, strict=True), 2):
        mismatches = find_mismatches(expected, actual)
        matched_cameras = match_cameras(earlier.cameras, dataset.cameras).values()
        mismatches += [
            Mismatch("cameras", f"it also has the camera '{name}'")
            for name in dataset.cameras
            if name not in matched_cameras
        ]
        if not mismatches:  # find_mismatches accepts a value that only one of the two declares.
            mismatches = [
                Mismatch("missing_metadata", f"its {key} differs", f"Set the same data.{key} for both.")
                for key in ("fps", "action_space")
                if getattr(earlier.embodiment, key) != getattr(dataset.embodiment, key)
            ]
        raise_mismatches(mismatches, "dataset", f"{dataset.path} cannot be merged with {earlier.path}")
