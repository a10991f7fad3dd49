"""Tracking the settings that a conversion applied, so that none is applied twice."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from acot.config import DatasetConfig
from acot.data.columns import format_toml
from acot.data.episode_file import read_applied_settings
from acot.data.episode_selectors import EPISODE_LIST_KEYS, EpisodeLookup, read_instructions
from acot.data.formats.hdf5_files import find_files
from acot.data.formats.lerobot_sidecar import read_sidecar
from acot.data.formats.registry import DatasetFormat, open_source, resolve_dataset
from acot.data.frame_selection import FRAME_SELECTION_KEYS
from acot.errors import AcotError, ConfigError
from acot.types import DatasetProblem, EpisodeMetadata, EpisodeSource, make_default_names

IMAGE_CORRECTION_KEYS = ("color_order", "rotate", "camera_lag")
# Applying one of these twice would select or permute again, or refer to names that the copy lacks.
SELECTION_KEYS = ("cameras", "state", "action", "state_dims", "action_dims")
# The keys of a conversion's record that are not settings
MERGED_KEY = "merged"  # The record of each merged dataset
NUMBERING_KEY = "numbering"  # A digest of the episodes in order, if the copy has new episode IDs
REPLACED_KEY = "replaced"  # [key, value] of each episode list that a later conversion replaced in the record
RENUMBERED_HINT = "The copy has different episode IDs"


def serialize_settings(config: DatasetConfig) -> dict[str, Any]:
    """The settings that differ from their defaults, as JSON values."""
    return config.model_dump(mode="json", exclude_defaults=True, exclude={"path", "keep_failed"})


def get_applied_settings(source: EpisodeSource) -> dict[str, Any]:
    """The record of the settings that `acot data convert` applied when it wrote this dataset."""
    return next(_iter_records(source.path), {}) if source.is_written_by_acot else {}


def expand_record(record: dict[str, Any]) -> list[dict[str, Any]]:
    """One record per dataset that was merged into the copy."""
    return record.get(MERGED_KEY) or [record]


def build_record(
    conversions: Sequence[tuple[EpisodeSource, DatasetConfig]], numbering: str | None
) -> dict[str, Any]:
    """The record to store in a copy: the settings of these conversions, and of the earlier ones."""
    records = []
    for source, config in conversions:
        for earlier in expand_record(get_applied_settings(source)):
            record = earlier | serialize_settings(config) | ({NUMBERING_KEY: numbering} if numbering else {})
            for key in earlier.keys() & {"camera_lag", "instruction_map"}:
                record[key] = earlier[key] | record[key]
            replaced = [
                [key, earlier[key]]
                for key in EPISODE_LIST_KEYS
                if earlier.get(key) not in (None, record.get(key))
            ]
            if replaced:
                record[REPLACED_KEY] = earlier.get(REPLACED_KEY, []) + replaced
            records.append(record)
    return (
        records[0] if len(records) == 1 else {MERGED_KEY: records, NUMBERING_KEY: records[0][NUMBERING_KEY]}
    )


def get_file_metadata(source: EpisodeSource) -> dict[str, Any]:
    """The metadata that the files declare, keyed by the setting that overrides it. None if undeclared."""
    embodiment = source.embodiment
    file_metadata: dict[str, Any] = {
        "robot": embodiment.robot or None,
        "rotate": sorted({metadata.rotation for metadata in source.episode_metadata}),
    }
    for modality, names in (("state", embodiment.state_names), ("action", embodiment.action_names)):
        file_metadata[f"{modality}_names"] = (
            None if names == make_default_names(modality, len(names)) else list(names)
        )
    return file_metadata


def filter_corrections(applied: dict[str, Any]) -> dict[str, Any]:
    """The subset of `applied` that transforms the source's episodes into the copy's."""
    if MERGED_KEY in applied:
        return applied | {MERGED_KEY: list(map(filter_corrections, applied[MERGED_KEY]))}
    keys = (*IMAGE_CORRECTION_KEYS, "color_order_scope", *SELECTION_KEYS, *FRAME_SELECTION_KEYS)
    return {key: applied[key] for key in (*keys, "instruction_map", NUMBERING_KEY) if key in applied}


def open_with_pending_settings(path: Path, config: DatasetConfig) -> tuple[EpisodeSource, DatasetConfig]:
    """Return the source, and `config` without the settings that `acot data convert` already applied."""
    path, reader = resolve_dataset(requested_path := path)
    pending = _remove_applied_settings(path, reader, config)
    source = open_source(path, reader, pending)
    if keys := [f"data.{key}" for key, value in config if value != getattr(pending, key)]:
        message = f"settings that the conversion applied are not applied again: {', '.join(keys)}."
        source.problems.append(DatasetProblem("warning", message, code="settings"))
    is_other_dataset = config.path not in (None, requested_path, path.resolve(), *path.resolve().parents)
    keys = [f"data.{key}" for key in ("episodes", "validation_episodes", "success") if getattr(pending, key)]
    if keys and is_other_dataset:
        message = f"{', '.join(keys)} of {config.path} is applied to this dataset's episode IDs and names."
        source.problems.append(DatasetProblem("warning", message, code="settings"))
    return source, pending


def _remove_applied_settings(path: Path, reader: DatasetFormat, config: DatasetConfig) -> DatasetConfig:
    """Return `config` without the settings that a conversion applied to the dataset at the local `path`."""
    if not serialize_settings(config) or not reader.has_applied_settings(path):
        return config
    records = {format_toml(record): record for record in _iter_records(path)}
    pending, *alternatives = [
        _get_pending_settings(path, config, applied, reader.renumbers_episodes or NUMBERING_KEY in applied)
        for record in records.values()
        for applied in expand_record(record)
    ] or [config]
    for alternative in alternatives:
        if keys := [key for key, value in pending if value != getattr(alternative, key)]:
            raise ConfigError(
                f"{path}: `acot data convert` already applied data.{keys[0]} to only some of the episodes. "
                "Remove the setting, or give each part its own directory and [[data.mix]] table."
            )
    return pending


def _iter_records(path: Path) -> Iterator[dict[str, Any]]:
    """One record for a LeRobot copy, or one per HDF5 file."""
    if sidecar := read_sidecar(path):
        yield sidecar.applied
        return
    for file in find_files(path):
        with suppress(AcotError):  # A corrupt episode is reported when it is read.
            yield read_applied_settings(file)


def _get_pending_settings(
    path: Path, config: DatasetConfig, applied: dict[str, Any], is_renumbered: bool
) -> DatasetConfig:
    def build_conflict_error(key: str, hint: str) -> ConfigError:
        return ConfigError(
            f"{path}: this copy was made with data.{key} = {format_toml(applied[key]):.200}, "
            f"which the config matches only partially. {hint}, or convert the source again."
        )

    requested = serialize_settings(config)
    applied = applied | _find_replaced_lists(applied, requested)
    changes: dict[str, Any] = {
        key: None for key in (*SELECTION_KEYS, "split") if requested.get(key) == applied.get(key)
    }

    for key in ("color_order", "rotate"):
        value, previous = requested.get(key), applied.get(key)
        if not (value and previous):
            continue
        if isinstance(value, dict):
            previous_by_camera = previous if isinstance(previous, dict) else dict.fromkeys(value, previous)
            changes[key] = {
                camera: correction
                for camera, correction in value.items()
                if not _is_same_correction(correction, previous_by_camera.get(camera))
            } or None
        elif _is_same_correction(value, previous):
            changes[key] = None
        elif isinstance(previous, dict) and any(
            _is_same_correction(value, correction) for correction in previous.values()
        ):
            raise build_conflict_error(key, "Use a table with one value per camera")

    changes["trim_idle"] = config.trim_idle and not applied.get("trim_idle")
    changes["instruction_map"] = {
        old: new
        for old, new in config.instruction_map.items()
        if applied.get("instruction_map", {}).get(old) != new
    }
    # A different offset could be the total, or an addition to the applied one.
    if applied.get("action_shift"):
        changes["action_shift"] = 0
        if config.action_shift not in (0, applied["action_shift"]):
            raise build_conflict_error("action_shift", "Remove the setting")
    stored_cameras = config.model_copy(update=changes).camera_sources
    changes["camera_lag"] = dict(config.camera_lag)
    for camera, lag in config.camera_lag.items():
        if applied_lag := applied.get("camera_lag", {}).get(stored_cameras.get(camera, camera)):
            del changes["camera_lag"][camera]
            if lag not in (0, applied_lag):
                raise build_conflict_error("camera_lag", f"Remove the entry of '{camera}'")

    for key in EPISODE_LIST_KEYS:
        entries, applied_entries = _list_entries(requested.get(key)), _list_entries(applied.get(key))
        # The validation episodes are also selected, so they depend on data.episodes.
        extends_selection = key == "validation_episodes" and changes.get("episodes", config.episodes)
        if entries == applied_entries and not extends_selection:
            changes[key] = DatasetConfig.model_fields[key].get_default()
        elif is_renumbered and entries & applied_entries:
            raise build_conflict_error(key, f"{RENUMBERED_HINT}. List only episodes of the copy, by name")
        elif key == "exclude":  # The copy lacks the applied entries' episodes.
            changes[key] = [entry for entry in config.exclude if str(entry) not in applied_entries]
        elif key == "success":
            changes[key] = {
                entry: label
                for entry, label in config.success.items()
                if (entry, label) not in applied_entries
            }

    if config.instructions and applied.get("instructions"):
        repeated_count, is_complete = _count_repeated_instructions(path, config, applied["instructions"])
        if is_complete and config.instruction in (None, applied.get("instruction")):
            changes |= {"instruction": None, "instructions": None}
        elif is_renumbered and repeated_count:
            raise build_conflict_error("instructions", f"{RENUMBERED_HINT}. Remove the applied entries")
    return config.model_copy(update=changes)


def _find_replaced_lists(applied: dict[str, Any], requested: dict[str, Any]) -> dict[str, Any]:
    """The episode lists of earlier conversions that are more similar to `requested` than the last one's."""
    lists: dict[str, Any] = {}
    for key, value in applied.get(REPLACED_KEY, ()):
        entries, earlier = _list_entries(requested.get(key)), _list_entries(value)
        current = _list_entries(lists.get(key, applied[key]))
        if entries == earlier or (entries & earlier and entries != current):
            lists[key] = value
    return lists


def _list_entries(selectors: list[int | str] | dict[str, bool] | None) -> set[object]:
    return set(selectors.items() if isinstance(selectors, dict) else map(str, selectors or ()))


def _is_same_correction(first: object, second: object) -> bool:
    return first == second or (
        isinstance(first, int) and isinstance(second, int) and (first - second) % 360 == 0
    )


def _count_repeated_instructions(
    path: Path, config: DatasetConfig, applied: dict[str, str]
) -> tuple[int, bool]:
    """Return how many entries of data.instructions are in `applied`, and whether all of them are.

    `applied` is keyed by the source's full episode names, whereas the settings may use episode IDs.
    """
    digit_groups = {name: re.findall(r"\d{1,18}", Path(name).stem) for name in applied}
    episode_metadata = [
        EpisodeMetadata(name, int(digits[-1]) if digits else None) for name, digits in digit_groups.items()
    ]
    for must_exist in (True, False):
        with suppress(AcotError):  # The dataset reports an invalid table.
            lookup = EpisodeLookup(path, episode_metadata, must_exist)
            entries = read_instructions(config.instructions, lookup).items()
            return len(entries & applied.items()), must_exist and entries <= applied.items()
    return 0, False
