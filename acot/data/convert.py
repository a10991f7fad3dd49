"""Converting datasets to one copy, with their settings applied."""

import hashlib
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from acot.config import DatasetConfig
from acot.data.dataset import NO_CAMERA_ERROR, Dataset, open_dataset
from acot.data.episode_file import write_episode
from acot.data.episode_selectors import EPISODE_LIST_KEYS, EpisodeLookup, validate_selectors
from acot.data.formats.lerobot_sidecar import Sidecar
from acot.data.image_validation import find_image_problems, iter_validated_images
from acot.data.merging import merge_datasets
from acot.data.provenance import build_record
from acot.data.validation import EpisodeSummary, raise_on_errors, validate_dataset
from acot.errors import ConfigError, DatasetError
from acot.registry import Registry
from acot.types import DatasetProblem, Episode, ProgressCallback, ignore_progress
from acot.utils.output_directory import validate_output_directory, write_directory_atomically
from acot.utils.process_pool import map_in_parallel


class DatasetWriter(Protocol):
    """Writes episodes in any order and in any process, then assembles them in order. Must be picklable."""

    def write(
        self, directory: Path, index: int, episode: Episode, images: Mapping[str, Iterable[np.ndarray]]
    ) -> tuple[int, Any]:
        """Write one episode. Return the number of bytes written, and an output for `assemble_dataset`."""
        ...

    def assemble_dataset(self, directory: Path, outputs: Iterable[Any]) -> list[DatasetProblem]:
        """Consume the outputs of all episodes, finalize the dataset, and return warnings."""
        ...


class Hdf5Writer:
    def __init__(self, dataset: Dataset, sidecar: Sidecar) -> None:
        self.sidecar = sidecar
        # Preserve the episode IDs if they are unique, so that lists such as data.exclude apply to the copy.
        self.episode_ids = _list_unique_ids(dataset) or list(range(len(dataset)))
        self.success_labels = [metadata.success for metadata in dataset.episode_metadata]

    def write(
        self, directory: Path, index: int, episode: Episode, images: Mapping[str, Iterable[np.ndarray]]
    ) -> tuple[int, None]:
        file, sidecar = directory / f"episode_{self.episode_ids[index]:05d}.h5", self.sidecar
        write_episode(
            file,
            sidecar.embodiment,
            episode,
            images,
            success=self.success_labels[index],
            applied=sidecar.applied,
            is_validation=index in sidecar.validation,
        )
        return file.stat().st_size, None

    def assemble_dataset(self, directory: Path, outputs: Iterable[None]) -> list[DatasetProblem]:
        list(outputs)  # Consuming the iterator writes the episodes.
        return []


WRITERS = Registry[Callable[[Dataset, Sidecar], DatasetWriter]](
    "output format",
    "acot.dataset_writers",
    {"hdf5": "acot.data.convert:Hdf5Writer", "lerobot": "acot.data.formats.lerobot_writer:LeRobotWriter"},
)


@dataclass(frozen=True)
class ConversionResult:
    """The field names are the keys of `acot data convert --json`."""

    episodes: int
    frames: int
    failed: int  # Episodes skipped because they are marked as failed
    excluded: int  # Episodes skipped because of data.episodes or data.exclude
    bytes: int
    problems: list[DatasetProblem]  # Warnings


def convert_dataset(
    source: Path,
    config: DatasetConfig,
    output_directory: Path,
    format_name: str,
    progress: ProgressCallback = ignore_progress,
    other_sources: Sequence[tuple[Path, DatasetConfig]] = (),
    overridden_keys: Collection[str] = (),
) -> ConversionResult:
    """Convert atomically: `output_directory` receives the complete dataset, or is left unchanged.

    The episodes of `other_sources` are appended to those of `source`. An episode list in `overridden_keys`,
    such as "episodes", refers to the sources' own IDs, even if an earlier conversion applied an equal list.
    """
    create_writer = WRITERS.load(format_name)
    validate_output_directory(output_directory)
    inputs = [
        _open_input(*entry, output_directory, overridden_keys) for entry in ((source, config), *other_sources)
    ]
    problems: list[DatasetProblem] = []
    episodes: list[EpisodeSummary] = []
    has_subtasks: set[bool] = set()
    for dataset in inputs:
        report = validate_dataset(dataset, progress, lambda episode: has_subtasks.add(bool(episode.subtasks)))
        raise_on_errors(dataset, input_problems := _filter_conversion_problems(report.problems))
        prefix = f"{dataset.path}: " if other_sources else ""
        problems += [replace(problem, message=prefix + problem.message) for problem in input_problems]
        episodes += report.episodes
    dataset = merge_datasets(inputs) if other_sources else inputs[0]
    # HDF5 is the only format that can preserve episode IDs.
    is_renumbered = bool(other_sources) or format_name != "hdf5" or not _list_unique_ids(dataset)
    numbering = _compute_numbering_digest(episodes) if is_renumbered else None
    applied = build_record([(entry.source, entry.get_portable_config()) for entry in inputs], numbering)
    writer = create_writer(dataset, _build_sidecar(dataset, applied))
    if any(has_subtasks):
        cause = "the copy has each frame's instruction, but not the subtask boundaries."
        problems.append(
            DatasetProblem("warning", f'{cause} For data.sample = "subtasks", train on the source.')
        )
    with write_directory_atomically(output_directory) as directory:
        job = partial(_convert_episode, dataset, writer, directory)
        with closing(map_in_parallel(job, range(len(dataset)))) as results:
            outputs = _collect_outputs(dataset, episodes, results, output_directory, problems, progress)
            problems.extend(writer.assemble_dataset(directory, outputs))
        byte_count = sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())
    frame_count = sum(episode.length for episode in episodes)
    return ConversionResult(
        len(dataset),
        frame_count,
        sum(len(entry.failed_names) for entry in inputs),
        sum(len(entry.excluded_names) for entry in inputs),
        byte_count,
        problems,
    )


def _open_input(
    path: Path, config: DatasetConfig, output_directory: Path, overridden_keys: Collection[str]
) -> Dataset:
    episode_lists = {key: getattr(config, key) for key in EPISODE_LIST_KEYS if key in overridden_keys}
    dataset = open_dataset(path, config.reset_keys(episode_lists))
    if episode_lists:  # Unlike the config file's lists, these must match episodes of every source.
        lookup = EpisodeLookup(dataset.path, dataset.source.episode_metadata, must_exist=True)
        validate_selectors(DatasetConfig(**episode_lists), lookup)
        dataset = Dataset(dataset.source, dataset.config.model_copy(update=episode_lists), must_exist=False)
    if output_directory.resolve().is_relative_to(dataset.path.resolve()):
        raise ConfigError(
            f"{output_directory}: the output directory is inside the dataset. Choose one outside it."
        )
    raise_on_errors(dataset, _filter_conversion_problems(dataset.problems))
    return dataset


def _list_unique_ids(dataset: Dataset) -> list[int]:
    """The episode IDs, or an empty list if one is missing or repeated."""
    ids = [metadata.episode_id for metadata in dataset.episode_metadata if metadata.episode_id is not None]
    return ids if len(set(ids)) == len(dataset) else []


def _compute_numbering_digest(episodes: Iterable[EpisodeSummary]) -> str:
    fingerprints = "".join(episode.fingerprint for episode in episodes)
    return hashlib.blake2b(fingerprints.encode(), digest_size=8).hexdigest()


def _filter_conversion_problems(problems: Iterable[DatasetProblem]) -> list[DatasetProblem]:
    """Training needs a camera, but conversion does not."""
    return [problem for problem in problems if problem != NO_CAMERA_ERROR]


class _CorruptImageError(Exception):
    """Aborts a writer after the problem has been recorded."""


def _convert_episode(
    dataset: Dataset, writer: DatasetWriter, directory: Path, index: int
) -> tuple[int, Any, list[DatasetProblem]]:
    problems: list[DatasetProblem] = []

    def iter_images(camera: str) -> Iterator[np.ndarray]:
        yield from iter_validated_images(dataset, index, camera, problems)
        if any(problem.severity == "error" for problem in problems):
            raise _CorruptImageError

    images = {camera: iter_images(camera) for camera in dataset.cameras}
    try:
        byte_count, output = writer.write(directory, index, dataset.read_episode(index), images)
        for remaining_images in images.values():
            next(remaining_images, None)  # Exhaust the iterator, which runs its final validation.
    except _CorruptImageError:
        return 0, None, problems
    return byte_count, output, problems


def _collect_outputs(
    dataset: Dataset,
    episodes: Sequence[EpisodeSummary],
    results: Iterable[tuple[int, Any, list[DatasetProblem]]],
    output_directory: Path,
    problems: list[DatasetProblem],
    progress: ProgressCallback,
) -> Iterator[Any]:
    """Yield the writer's outputs. Raise at the first corrupt image, or if the disk will run out of space."""
    written_bytes, completed_frame_count, frame_count = 0, 0, sum(episode.length for episode in episodes)
    for completed_count, (episode, (byte_count, output, episode_problems)) in enumerate(
        zip(episodes, results, strict=True), 1
    ):
        problems += episode_problems
        if any(problem.severity == "error" for problem in episode_problems):
            # Scan the remaining episodes, to report all corrupt ones at once.
            raise_on_errors(
                dataset,
                episode_problems
                + find_image_problems(dataset, range(completed_count, len(dataset)), progress),
            )
        written_bytes, completed_frame_count = (
            written_bytes + byte_count,
            completed_frame_count + episode.length,
        )
        # Extrapolate from the episodes written so far, since the compression ratio is unknown in advance.
        remaining_bytes = written_bytes / completed_frame_count * (frame_count - completed_frame_count)
        free_bytes = shutil.disk_usage(output_directory).free
        if remaining_bytes > free_bytes:
            raise DatasetError(
                f"{output_directory}: the copy needs about {(written_bytes + remaining_bytes) / 1e9:.3g} GB, "
                f"but {(written_bytes + free_bytes) / 1e9:.3g} GB are free. "
                "Choose a directory on a larger disk."
            )
        yield output
        progress("Converting episodes", completed_count, len(episodes), "")


def _build_sidecar(dataset: Dataset, applied: dict[str, Any]) -> Sidecar:
    return Sidecar(
        embodiment=dataset.embodiment,
        applied=applied,
        succeeded=[index for index, metadata in enumerate(dataset.episode_metadata) if metadata.success],
        failed=[
            index for index, metadata in enumerate(dataset.episode_metadata) if metadata.success is False
        ],
        validation=[
            index for index, metadata in enumerate(dataset.episode_metadata) if metadata.is_validation
        ],
    )
