"""The base class of the dataset readers."""

from pathlib import Path
from typing import ClassVar

from acot.config import DatasetConfig
from acot.types import DatasetProblem, EpisodeSource


class DatasetReader(EpisodeSource):
    """Reads one format, and applies the settings that select its content: columns, cameras and segments.

    A subclass implements `can_read` and the methods of `EpisodeSource`. Its constructor sets `format`,
    `embodiment` and `columns`, and fills `episode_metadata`.
    """

    supports_splits: ClassVar[bool] = False  # Whether the reader applies data.split
    renumbers_episodes: ClassVar[bool] = False  # Whether `acot data convert` assigns new episode ids

    def __init__(self, path: Path, config: DatasetConfig) -> None:
        self.path, self.config = path, config
        self.episode_metadata = []
        self.problems = []

    @classmethod
    def can_read(cls, path: Path) -> bool:
        """Return whether the local file or directory `path` has this format."""
        raise NotImplementedError

    @classmethod
    def has_applied_settings(cls, path: Path) -> bool:
        """Return whether the dataset can contain the settings that `acot data convert` applied to it."""
        return False

    def add_warning(self, message: str) -> None:
        self.problems.append(DatasetProblem("warning", message))
