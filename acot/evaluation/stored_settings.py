"""Selects the checkpoint's data settings that apply to a dataset. The user's settings take precedence.

| Dataset                                   | Inherited settings                                           |
| training data, in its original layout     | all that a conversion has not already applied                |
| a renumbered copy of it in that layout    | the same except those that refer to episodes                 |
| other data in that layout                 | storage settings, unless its files declare different values  |
| policy trials in that layout              | the same except `rotate`, which the robot profile applied    |
| the source of a converted training copy   | also the copy's corrections, cameras and columns             |
| a copy of training data in another layout | none; it is rejected if it lacks the training corrections    |
"""

from collections.abc import Container, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from acot.checkpoints.manifest import Manifest, TrainingDatasetInfo
from acot.config import DatasetConfig
from acot.data.dataset import Dataset, open_dataset
from acot.data.episode_selectors import EPISODE_SELECTOR_KEYS, EpisodeLookup, validate_selectors
from acot.data.frame_selection import FRAME_SELECTION_KEYS
from acot.data.provenance import (
    IMAGE_CORRECTION_KEYS,
    MERGED_KEY,
    NUMBERING_KEY,
    expand_record,
    get_applied_settings,
    get_file_metadata,
    open_with_pending_settings,
    serialize_settings,
)
from acot.errors import AcotError, DatasetError
from acot.types import EpisodeSource

MAX_PROBED_EPISODES = 20  # Episodes read to determine whether a dataset is training data
# The remaining settings describe the storage format, and so apply to other datasets too.
EPISODE_SPECIFIC_KEYS = {"instruction", "fps", "split", *EPISODE_SELECTOR_KEYS, *FRAME_SELECTION_KEYS}


def open_with_training_config(path: Path, manifest: Manifest, user_config: DatasetConfig) -> Dataset:
    """Another embodiment's training data inherits its own settings, and not the selected embodiment's."""
    dataset = _open_with_dataset_infos(path, manifest.datasets, user_config)
    if manifest.other_datasets and not is_training_data(dataset, manifest.datasets):
        with suppress(AcotError):
            other = _open_with_dataset_infos(path, manifest.other_datasets, user_config)
            if is_training_data(other, manifest.other_datasets):
                return other
    return dataset


def is_training_data(dataset: Dataset, infos: Sequence[TrainingDatasetInfo]) -> bool:
    return contains_any_episode(dataset, {episode for info in infos for episode in info.episodes})


def _open_with_dataset_infos(
    path: Path, infos: Sequence[TrainingDatasetInfo], user_config: DatasetConfig
) -> Dataset:
    is_configured_path = user_config.path in (path, path.resolve())
    is_mix_entry = is_configured_path and len(infos) > 1  # A mix entry inherits nothing.
    inherited_dataset = (
        None if is_mix_entry else _open_with_matching_layout(path, infos, user_config, is_configured_path)
    )
    dataset = open_dataset(path, user_config) if inherited_dataset is None else inherited_dataset
    if user_config.path is None:  # The inherited selectors need not match an episode, but the user's must.
        user_settings = DatasetConfig(**dataset.config.model_dump(include=user_config.model_fields_set))
        lookup = EpisodeLookup(dataset.path, dataset.source.episode_metadata, must_exist=True)
        validate_selectors(user_settings, lookup)
    pending = serialize_settings(dataset.config)
    records = [applied | pending for applied in expand_record(get_applied_settings(dataset.source))]
    omitted_keys = {NUMBERING_KEY, *user_config.model_fields_set & set(FRAME_SELECTION_KEYS)}.union(*records)
    for info in infos:
        stored_settings = serialize_settings(info.settings)
        missing_keys = [
            key
            for key in IMAGE_CORRECTION_KEYS
            if key in stored_settings and all(record.get(key) != stored_settings[key] for record in records)
        ]
        is_converted_copy = dataset.is_written_by_acot and inherited_dataset is None and not is_mix_entry
        if missing_keys and is_converted_copy and contains_any_episode(dataset, set(info.episodes)):
            raise DatasetError(
                f"{path}: this copy of the training data was converted without data.{missing_keys[0]}. "
                "Convert it again with --config."
            )
        for record in expand_record(info.corrected):
            corrections = {key: value for key, value in record.items() if key not in omitted_keys}
            if corrections and (copy_source := _open_as_copy_source(path, dataset, info, corrections)):
                return copy_source
    return dataset


def _open_as_copy_source(
    path: Path, dataset: Dataset, info: TrainingDatasetInfo, corrections: dict[str, Any]
) -> Dataset | None:
    """`dataset` with the training copy's corrections if it is that copy's source, otherwise None."""
    config = DatasetConfig(**dataset.config.model_dump() | corrections)
    fingerprints = set(info.episodes)
    try:
        corrected = Dataset(*open_with_pending_settings(path, config), False)
    except AcotError:
        if contains_any_episode(dataset, fingerprints):
            raise
        return None
    if not contains_any_episode(corrected, fingerprints):
        return None
    if "color_order" in corrections and len(corrected) < len(info.episodes):
        _validate_color_order_scope(corrected)
    return corrected


def _open_with_matching_layout(
    path: Path, infos: Sequence[TrainingDatasetInfo], user_config: DatasetConfig, is_configured_path: bool
) -> Dataset | None:
    overrides = user_config.model_dump(exclude_unset=True)
    if "episodes" in overrides:  # The stored validation episodes would extend the user's selection.
        overrides.setdefault("validation_episodes", None)
    content_matches, layout_matches = [], []
    # Stored settings that fail to open `path` are another dataset's. If all fail, the caller reports why.
    for info in infos:
        with suppress(AcotError):
            source, config = _open_with_stored_settings(path, info, overrides, set(EPISODE_SELECTOR_KEYS))
            record = get_applied_settings(source)
            is_renumbered = record.get(NUMBERING_KEY) != info.corrected.get(NUMBERING_KEY)
            if source.layout != info.layout or (is_renumbered and MERGED_KEY in record):
                continue
            omitted_keys = set(EPISODE_SELECTOR_KEYS if is_renumbered else ())
            if is_renumbered and info.settings.instructions:  # It applied only to the other episodes.
                omitted_keys.add("instruction")
            # The user's selection of episodes and frames must not hide the training data.
            probe_overrides = {
                key: value
                for key, value in overrides.items()
                if key not in (*EPISODE_SELECTOR_KEYS, *FRAME_SELECTION_KEYS)
            }
            probe = Dataset(*_open_with_stored_settings(path, info, probe_overrides, omitted_keys), False)
            if contains_any_episode(probe, set(info.episodes)):
                content_matches.append(
                    (*_open_with_stored_settings(path, info, overrides, omitted_keys), info)
                )
    for info in [] if content_matches else infos:
        with suppress(AcotError):
            source, config = _open_with_stored_settings(path, info, overrides, EPISODE_SPECIFIC_KEYS)
            if keys := _find_inapplicable_keys(source, info):
                source, config = _open_with_stored_settings(
                    path, info, overrides, EPISODE_SPECIFIC_KEYS | keys
                )
            if source.layout == info.layout:
                layout_matches.append((source, config, info))
    if not (matches := content_matches or layout_matches):
        return None
    if len({config.model_dump_json() for _, config, _ in matches}) > 1:
        raise DatasetError(
            f"{path}: the training datasets of this format had different settings. "
            "Pass --config with a file that has this path and its settings."
        )
    source, config, info = matches[0]
    dataset = Dataset(source, config, is_configured_path)
    if "color_order" not in overrides and not (content_matches and len(dataset) >= len(info.episodes)):
        _validate_color_order_scope(dataset)
    return dataset


def _find_inapplicable_keys(source: EpisodeSource, info: TrainingDatasetInfo) -> set[str]:
    """A stored setting overrode the training files' metadata, and must not override different metadata."""
    file_metadata = get_file_metadata(source)
    keys = {key for key, value in info.declared.items() if file_metadata.get(key) not in (None, value)}
    if source.trial_count == len(source):
        keys.add("rotate")
    return keys & serialize_settings(info.settings).keys()


def _open_with_stored_settings(
    path: Path, info: TrainingDatasetInfo, overrides: dict[str, Any], omitted_keys: set[str]
) -> tuple[EpisodeSource, DatasetConfig]:
    stored = info.settings.model_dump(exclude=omitted_keys)
    # The stored scope is valid only for the stored order, and "default" would override the user's order.
    if "color_order" in overrides and (
        overrides["color_order"] != stored["color_order"] or stored["color_order_scope"] == "default"
    ):
        stored["color_order_scope"] = None
    return open_with_pending_settings(path, DatasetConfig(**stored | overrides))


def _validate_color_order_scope(dataset: Dataset) -> None:
    """Checkpoints before format 4 do not store whether color_order applied to compressed or raw images."""
    is_swapped = any(
        dataset.get_image_corrections(index, camera)[0] != metadata.color_order
        for index, metadata in enumerate(dataset.episode_metadata)
        if metadata.color_order
        for camera in dataset.cameras
    )
    if is_swapped and dataset.layout.startswith("aloha") and not dataset.config.color_order_scope:
        raise DatasetError(
            f"{dataset.path}: the images are not compressed, and the checkpoint does not record whether its "
            'data.color_order applies to such files. Pass --config with data.color_order = "rgb" or "bgr".'
        )


def contains_any_episode(dataset: Dataset, fingerprints: Container[str]) -> bool:
    """Probe the first episodes and evenly spaced ones, since `fingerprints` may cover only a range."""
    indices = range(len(dataset))
    for index in sorted(
        {*indices[:MAX_PROBED_EPISODES], *indices[:: len(indices) // MAX_PROBED_EPISODES + 1]}
    ):
        with suppress(AcotError):
            if dataset.read_episode(index).fingerprint in fingerprints:
                return True
    return False
