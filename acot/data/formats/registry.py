"""The registry of dataset readers, and the detection of a dataset's format from its content."""

from itertools import chain, islice
from pathlib import Path

from acot.config.data import ALL_SPLITS, DatasetConfig
from acot.data.formats.base import DatasetReader
from acot.data.formats.hdf5 import Hdf5Source
from acot.errors import ConfigError, DatasetError
from acot.registry import (
    Interface,
    PluginError,
    Registry,
    describe_exception,
    list_added_plugins,
    load_plugin,
)
from acot.utils.hub import download_snapshot, is_hub_uri

MAX_SEARCHED_DIRECTORIES = 200  # Subdirectories searched for a dataset to suggest in an error

DatasetFormat = type[DatasetReader]

# In the order of detection. Plugins come last.
DATASET_FORMATS = Registry[DatasetFormat](
    "dataset format",
    "acot.dataset_formats",
    {
        "LeRobot": "acot.data.formats.lerobot:LeRobotSource",
        "AgiBot World": "acot.data.formats.agibot:AgiBotSource",
        "ALOHA": "acot.data.formats.aloha:AlohaSource",
        "RoboTwin": "acot.data.formats.robotwin:RoboTwinSource",
        "RoboTwin's newer layout": "acot.data.formats.robotwin:NewerRoboTwinSource",
        "LIBERO": "acot.data.formats.robomimic:LiberoSource",
        "robomimic": "acot.data.formats.robomimic:RobomimicSource",
        "VLABench": "acot.data.formats.vlabench:VlaBenchSource",
        "RLDS": "acot.data.formats.rlds:RldsSource",
        "Zarr replay buffer": "acot.data.formats.replay_buffer:ReplayBufferSource",
        "ROS 2 bag": "acot.data.formats.rosbag:RosbagSource",
    },
    Interface.from_base_class(DatasetReader),
)


def resolve_dataset(path: Path) -> tuple[Path, DatasetFormat]:
    """Return the dataset's local path, after downloading an hf:// URI, and its reader class."""
    path = download_snapshot(path, "dataset") if is_hub_uri(path) else path
    if not path.exists():
        raise DatasetError(f"{path}: no such file or directory. Check the path to the dataset.")
    plugin_errors: list[str] = []
    if (reader := _detect_format(path, plugin_errors)) is None:
        raise DatasetError("\n".join([_describe_unknown_format(path), *plugin_errors]))
    return path, reader


def open_source(path: Path, reader: DatasetFormat, config: DatasetConfig) -> DatasetReader:
    if config.split not in (None, ALL_SPLITS) and not reader.supports_splits:
        raise ConfigError(
            f"{path}: data.split is '{config.split}', but this format has no splits, unlike robomimic "
            "and RLDS. Remove the setting."
        )
    return reader(path, config)


def _detect_format(path: Path, plugin_errors: list[str]) -> DatasetFormat | None:
    """Return the first reader that can read `path`. Among HDF5 readers, prefer the most matching files.

    A broken plugin is skipped, and its error is appended to `plugin_errors`.
    """

    def probe_reader(name: str, count_files: bool = False) -> int:
        try:
            reader = DATASET_FORMATS.load(name)
            if count_files:
                return issubclass(reader, Hdf5Source) and reader.count_matching_files(path)
            return reader.can_read(path)
        except PluginError as error:
            message = str(error)
        except Exception as error:
            if name in DATASET_FORMATS.built_in:
                raise
            message = (
                f"{DATASET_FORMATS.describe_entry(name)} failed to probe {path}: {describe_exception(error)}"
            )
        if name in list_added_plugins():  # Another reader must not silently replace the requested one.
            raise PluginError(message)
        plugin_errors.append(message)
        return 0

    for target in list_added_plugins():
        is_class = isinstance(load_plugin(target, f"The plugin '{target}'"), type)  # A backbone is not.
        if is_class and probe_reader(target):
            return DATASET_FORMATS.load(target)
    names = iter(DATASET_FORMATS)
    if (match := next(filter(probe_reader, names), None)) is None:
        return None
    if issubclass(DATASET_FORMATS.load(match), Hdf5Source):
        match = max([match, *names], key=lambda name: probe_reader(name, count_files=True))
    return DATASET_FORMATS.load(match)


def _describe_unknown_format(path: Path) -> str:
    is_empty = path.is_dir() and all(entry.name.startswith(".") for entry in path.iterdir())
    cause = "the directory is empty, so there are no episodes" if is_empty else "unknown dataset format"
    for directory in islice(chain(path.glob("[!.]*/"), path.glob("[!.]*/[!.]*/")), MAX_SEARCHED_DIRECTORIES):
        if _detect_format(directory, []):
            return f"{path}: {cause}. Did you mean {directory}?"
    return f"{path}: {cause}. acot reads {', '.join(DATASET_FORMATS)} and its own .h5 episodes."
