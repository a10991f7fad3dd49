"""A view of an episode source with the dataset settings applied."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import SupportsIndex, TypeVar, overload

import numpy as np

from acot.codec.action_layout import annotate_actions
from acot.config.data import ALL_SPLITS, DatasetConfig
from acot.config.loading import ConfigSource, load_dataset_config
from acot.data.dataset_episode import DatasetEpisode, EpisodeImages
from acot.data.dimensions import select_dimensions
from acot.data.episode_selectors import EpisodeLookup, apply_labels, find_excluded, read_instructions
from acot.data.frame_selection import (
    FrameSelection,
    compute_frame_selection,
    has_frame_selection,
    select_frames,
)
from acot.data.instruction_map import InstructionMap
from acot.data.provenance import expand_record, get_applied_settings, open_with_pending_settings
from acot.errors import ConfigError, DatasetError, format_truncated_list, suggest_choice
from acot.types import DatasetProblem, Episode, EpisodeMetadata, EpisodeSource
from acot.utils.arguments import PathArgument, describe_value, parse_path, translate_os_errors

Value = TypeVar("Value")

NO_CAMERA_ERROR = DatasetProblem(
    "error", "there is no camera, and a policy needs at least one.", code="no_camera"
)
UNKNOWN_COLOR_ORDER_ERROR = DatasetProblem(
    "error",
    "the files do not specify the color order of their compressed images. Look at "
    "`acot data inspect PATH --sheet sheet.png`, and add one of these under [data]:\n"
    '  color_order = "rgb"   # if the colors are correct\n'
    '  color_order = "bgr"   # if red and blue are swapped',
    code="unknown_color_order",
)


class EpisodeIndexError(DatasetError, IndexError):
    """Also an IndexError, as the sequence protocol requires."""


def open_dataset(path: PathArgument, config: ConfigSource | DatasetConfig | None = None) -> "Dataset":
    """Open a dataset in any registered format. Episodes and images are read on demand.

    Args:
        path: A dataset directory, an episode file, or hf://owner/name.
        config: The episodes, dimensions and cameras to select, and the corrections to apply: a
            mapping of `[data]` settings, a training config or its file, or a `DatasetConfig`. If its `path`
            is another dataset, the episodes that it names need not exist in this one.

    Returns:
        The dataset. Its `problems` lists the errors and warnings that were detected while opening it.

    Raises:
        DatasetError: If `path` does not exist, has no known format, or has corrupt metadata.
        ConfigError: If `config` names a camera, column, dimension or episode that does not exist.
    """
    path = parse_path("path", path)
    with translate_os_errors():
        config = load_dataset_config(path, config)
        must_exist = config.path is None or config.path in (path, path.resolve())
        return Dataset(*open_with_pending_settings(path, config), must_exist)


class Dataset(EpisodeSource):
    """The selected episodes, dimensions and cameras of a source. Images are upright and RGB.

    Its length is the episode count. An index reads a `DatasetEpisode`, and a slice is a `Dataset`.

    Attributes:
        embodiment: The dimensions, cameras and control frequency.
        problems: The errors and warnings that were detected while opening it.
    """

    def __init__(self, source: EpisodeSource, config: DatasetConfig, must_exist: bool) -> None:
        self.source, self.config = source, config
        self.path, self.format, self.columns = source.path, source.format, source.columns
        self.is_written_by_acot, self.problems = source.is_written_by_acot, list(source.problems)
        self.cameras = config.camera_sources or {name: name for name in source.embodiment.cameras}
        embodiment, self._state_indices, self._action_indices = select_dimensions(
            self.path, source.embodiment, config
        )
        embodiment = annotate_actions(embodiment, config.action_space or embodiment.action_space)
        self.embodiment = replace(
            embodiment,
            robot=config.robot or embodiment.robot,
            cameras=tuple(self.cameras),
            fps=config.fps or embodiment.fps,
        )

        lookup = EpisodeLookup(self.path, source.episode_metadata, must_exist=must_exist)
        excluded, labeled_metadata = find_excluded(config, lookup), apply_labels(config, lookup)
        failed = {index for index, metadata in enumerate(labeled_metadata) if metadata.success is False}
        failed = set() if config.keep_failed else failed - excluded
        self.excluded_names, self.failed_names = (
            [source.episode_metadata[index].name for index in sorted(indices)]
            for indices in (excluded, failed)
        )
        self.source_indices = sorted(set(range(len(source))) - excluded - failed)
        self.episode_metadata = [labeled_metadata[index] for index in self.source_indices]
        # Whether data.validation_episodes chose the validation split, here or in a conversion
        self.has_explicit_validation = bool(config.validation_episodes) or (
            any(metadata.is_validation for metadata in self.episode_metadata)
            and any(
                "validation_episodes" in applied for applied in expand_record(get_applied_settings(source))
            )
        )
        self._instruction_map = InstructionMap(config.instruction_map)
        self._frame_selections: dict[int, FrameSelection] = {}  # By source index
        self._camera_lags: dict[str, int] = self._expand_per_camera("camera_lag", config.camera_lag)
        self.instruction_overrides = read_instructions(config.instructions, lookup)  # By episode name
        self._color_orders = self._expand_per_camera("color_order", config.color_order)
        self._rotations = self._expand_per_camera("rotate", config.rotate)
        self._has_ambiguous_color_order = not all(metadata.color_order for metadata in self.episode_metadata)
        # Use all episodes of the source, so that excluding the last ambiguous one does not widen the scope.
        has_ambiguous_order = not all(metadata.color_order for metadata in source.episode_metadata)
        self.color_order_scope = config.color_order_scope or (
            "ambiguous" if has_ambiguous_order else "default"
        )
        self.problems += self._find_problems()

    def __repr__(self) -> str:
        return (
            f"<Dataset {str(self.path)!r}: {len(self)} episodes, {self.format}, cameras {list(self.cameras)}>"
        )

    def __iter__(self) -> Iterator[DatasetEpisode]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, key: SupportsIndex) -> DatasetEpisode: ...

    @overload
    def __getitem__(self, key: slice) -> "Dataset": ...

    def __getitem__(self, key: SupportsIndex | slice) -> "DatasetEpisode | Dataset":
        try:
            selection = range(len(self))[key]
        except IndexError:
            raise EpisodeIndexError(
                f"{self.path}: the index {key} is out of range for {len(self)} episodes."
            ) from None
        except (TypeError, ValueError):
            raise DatasetError(
                f"A dataset's index must be an integer or a slice of integers, got {describe_value(key)}."
            ) from None
        if isinstance(selection, range):
            subset = copy(self)
            subset.source_indices = [self.source_indices[index] for index in selection]
            subset.episode_metadata = [self.episode_metadata[index] for index in selection]
            return subset
        episode, success = self.read_episode(selection), self.episode_metadata[selection].success
        images = EpisodeImages(
            self.embodiment.cameras, len(episode), partial(self._iter_rgb_frames, selection)
        )
        return DatasetEpisode(**vars(episode), success=success, images=images)

    def get_portable_config(self) -> DatasetConfig:
        """The settings to store in a checkpoint: without local paths, and with the CSV file inlined."""
        return self.config.model_copy(
            update={
                "path": None,
                "instructions": self.instruction_overrides or None,
                "color_order_scope": self.color_order_scope if self.config.color_order else None,
            }
        )

    def get_selection_config(self) -> DatasetConfig:
        """The config that opens only these episodes, which for a slice are fewer than `config` selects."""
        omitted_indices = sorted(set(range(len(self.source))) - set(self.source_indices))
        names = [self.source.episode_metadata[index].name for index in omitted_indices]
        return self.config.model_copy(update={"episodes": None, "exclude": names}) if names else self.config

    def list_files(self, index: int) -> list[Path]:
        """The files that the episode's images are read from."""
        return self.source.list_files(self.source_indices[index])

    def read_episode(self, index: int) -> Episode:
        """The episode's states, actions and instructions, with the config applied."""
        source_index, name = self.source_indices[index], self.episode_metadata[index].name
        stored = self.source.read_episode(source_index)
        instruction = self.instruction_overrides.get(name, self.config.instruction)
        episode = Episode(
            name,
            stored.state.take(self._state_indices, axis=1),
            stored.action.take(self._action_indices, axis=1),
            self._instruction_map.replace_instructions(stored.instructions)
            if instruction is None
            else [instruction] * len(stored),
            stored.subtasks,
        )
        if not has_frame_selection(self.config):
            return episode
        selection = self._frame_selections.get(source_index)
        if selection is None or selection.source_fingerprint != episode.fingerprint:
            selection = compute_frame_selection(episode, self.embodiment, self.config)
            self._frame_selections[source_index] = selection
        return select_frames(episode, selection.frames, self.config.action_shift)

    def get_frame_selection(self, index: int) -> FrameSelection | None:
        """The stored frames that the episode retains, or None if the config drops and shifts no frames."""
        if has_frame_selection(self.config) and self.source_indices[index] not in self._frame_selections:
            self.read_episode(index)
        return self._frame_selections.get(self.source_indices[index])

    def get_source_frames(self, index: int) -> np.ndarray | None:
        """The stored frame [T] of each of the episode's states, or None if they are the same."""
        return selection.frames if (selection := self.get_frame_selection(index)) else None

    def find_unused_settings(self) -> list[DatasetProblem]:
        """Warn about the keys of data.instruction_map that no episode matched. Read all episodes first."""
        return self._instruction_map.find_unused_keys()

    def get_image_corrections(self, index: int, camera: str) -> tuple[str | None, int]:
        """The camera's stored color order, and the counterclockwise rotation to apply, in degrees."""
        metadata = self.episode_metadata[index]
        color_orders = self._color_orders if self._is_in_color_order_scope(metadata) else {}
        return color_orders.get(camera, metadata.color_order), self._rotations.get(camera, metadata.rotation)

    def iter_frames(self, index: int, camera: str) -> Iterator[np.ndarray]:
        """One uint8 RGB image [height, width, 3] per frame, with color order and rotation corrected."""
        color_order, degrees = self.get_image_corrections(index, camera)
        images = self.source.iter_frames(self.source_indices[index], self.cameras[camera])
        if selection := self.get_frame_selection(index):
            images = selection.select_images(images, self._camera_lags.get(camera, 0))
        shape = None
        for frame, image in enumerate(images):
            shape = shape or image.shape
            if image.shape != shape:
                raise DatasetError(
                    f"{self.episode_metadata[index].name}: '{camera}' changes its size at frame {frame}, "
                    f"from {shape[1]} x {shape[0]} to {image.shape[1]} x {image.shape[0]}."
                )
            rotated = np.rot90(image, degrees // 90) if degrees else image
            # Stacking the channels is several times faster than copying a reversed view.
            if color_order == "bgr":
                rotated = np.dstack([rotated[..., channel] for channel in (2, 1, 0)])
            yield rotated

    def count_unused_frames(self, index: int, camera: str) -> int:
        """The number of stored video frames that no timestep of the episode uses."""
        return self.source.count_unused_frames(self.source_indices[index], self.cameras[camera])

    def _iter_rgb_frames(self, index: int, camera: str) -> Iterator[np.ndarray]:
        """`iter_frames` accepts an unknown color order, so that a contact sheet can show the images."""
        if self.get_image_corrections(index, camera)[0] is None:
            raise DatasetError(f"{self.path}: {UNKNOWN_COLOR_ORDER_ERROR}")
        return self.iter_frames(index, camera)

    def _is_in_color_order_scope(self, metadata: EpisodeMetadata) -> bool:
        category = "default" if metadata.color_order else "ambiguous"
        return not metadata.has_explicit_color_order and self.color_order_scope in (category, "all")

    def _expand_per_camera(self, key: str, setting: Value | Mapping[str, Value] | None) -> dict[str, Value]:
        if not isinstance(setting, Mapping):
            return {} if setting is None else dict.fromkeys(self.cameras, setting)
        for name in setting:
            if name not in self.cameras:
                hint = suggest_choice(name, self.cameras)
                raise ConfigError(f"{self.path}: data.{key}: there is no camera '{name}'. {hint}")
        return dict(setting)

    def _find_problems(self) -> Iterator[DatasetProblem]:
        if self.failed_names:
            failed_list = format_truncated_list(self.failed_names)
            cause = f"skipped {len(self.failed_names)} marked as failed: {failed_list}."
            yield DatasetProblem(
                "warning", f"{cause} Set data.keep_failed = true to include them.", code="failed_episodes"
            )
        if not self.episode_metadata:
            cause = "every episode is skipped" if len(self.source) else "the dataset has no episodes"
            yield DatasetProblem(
                "error",
                f"{cause}: {len(self.failed_names)} failed and {len(self.excluded_names)} excluded.",
                code="no_episodes",
            )
        if not self.cameras and not any(problem.severity == "error" for problem in self.source.problems):
            yield NO_CAMERA_ERROR
        has_color_orders = (
            set(self.cameras) <= set(self._color_orders) and self.color_order_scope != "default"
        )
        if self._has_ambiguous_color_order and not has_color_orders:
            yield UNKNOWN_COLOR_ORDER_ERROR
        skipped = [
            metadata
            for metadata in self.episode_metadata
            if self._color_orders and not self._is_in_color_order_scope(metadata)
        ]
        if any(metadata.color_order and not metadata.has_explicit_color_order for metadata in skipped):
            yield DatasetProblem(
                "warning", "data.color_order is applied only to the compressed episodes.", code="settings"
            )
        if any(metadata.has_explicit_color_order for metadata in skipped):
            yield DatasetProblem(
                "warning",
                "data.color_order is not applied to files that specify a color order.",
                code="settings",
            )
        validation_names = [metadata.name for metadata in self.episode_metadata if metadata.is_validation]
        if validation_names and not self.has_explicit_validation:
            yield DatasetProblem(
                "warning",
                "the dataset's validation mask is held out instead of data.held_out: "
                f'{format_truncated_list(validation_names)}. data.split = "{ALL_SPLITS}" ignores it.',
                code="validation_mask",
            )
        if self.is_written_by_acot and any(self._rotations.values()):
            yield DatasetProblem(
                "warning",
                "data.rotate is applied to images that acot wrote, which are normally upright already.",
                code="settings",
            )
