"""Selects one embodiment of a co-trained checkpoint. Does not import torch."""

from collections.abc import Collection, Sequence
from pathlib import Path

from acot.checkpoints.manifest import Manifest, TrainedEmbodiment, find_checkpoint, read_manifest
from acot.compatibility import find_mismatches, match_cameras
from acot.compatibility.signature import Signature
from acot.errors import CheckpointError, ConfigError, suggest_choice
from acot.types import Embodiment
from acot.utils.filesystem import expand_user

SEPARATOR = "#"


def open_checkpoint(checkpoint: str, embodiment: str | Embodiment | None = None) -> tuple[Path, Manifest]:
    """Return the directory of `CKPT` or `CKPT#NAME`, and the result of `select_embodiment`."""
    location, name = split_embodiment_name(checkpoint)
    if isinstance(embodiment, str) and name not in (None, embodiment):
        raise ConfigError(f"embodiment is '{embodiment}', but {checkpoint} selects '{name}'. Remove one.")
    directory = find_checkpoint(location)
    return directory, select_embodiment(
        read_manifest(directory), embodiment if name is None else name, location
    )


def split_embodiment_name(checkpoint: str) -> tuple[str, str | None]:
    """Split `CKPT#NAME`. The name is None without a separator, or if the separator is part of a path."""
    location, separator, name = checkpoint.rpartition(SEPARATOR)
    if not separator or "/" in name or "@" in name or expand_user(checkpoint).exists():
        return checkpoint, None
    return location, name


def select_embodiment(manifest: Manifest, selector: str | Embodiment | None, location: str) -> Manifest:
    """Return `manifest` with the codec and the datasets of the embodiment that `selector` names or matches.

    With one robot at one control frequency, the default is the embodiment with all cameras. The result's
    `embodiments` are the selected one and its camera subsets.
    `location` is the checkpoint's name, for error messages.
    """
    entries = {entry.name: entry for entry in manifest.embodiments}
    candidates, reasons = manifest.embodiments, []
    if isinstance(selector, str):
        if selector in entries:
            return _filter_manifest(manifest, entries[selector])
        # A prefix, such as the robot's name, selects among its embodiments.
        if not (candidates := [entries[name] for name in entries if name.startswith(f"{selector}:")]):
            hint = suggest_choice(selector, entries) if entries else "It was not co-trained. Omit the name."
            raise CheckpointError(f"{location} has no embodiment '{selector}'. {hint}")
        selector = None
    if not entries:
        return manifest
    if selector and _has_several_groups(candidates):
        mismatches = {
            name: [
                mismatch
                for mismatch in find_mismatches(entry.signature, Signature(selector, "client"))
                if mismatch.kind != "cameras"
            ]
            for name, entry in entries.items()
        }
        candidates = [entry for entry in candidates if not mismatches[entry.name]]
        reasons = [f"{name} ({mismatches[name][0]})" for name in entries if mismatches[name]]
    if not candidates:
        raise build_selection_error(location, "has no embodiment that matches this robot", reasons)
    if _has_several_groups(candidates) or not (
        entry := select_camera_set(candidates, selector.cameras if selector else ())
    ):
        problem = "has several embodiments" + (" that match this robot" if selector else "")
        raise build_selection_error(location, problem, [entry.name for entry in candidates])
    return _filter_manifest(manifest, entry)


def select_camera_set(
    entries: Sequence[TrainedEmbodiment], cameras: Collection[str]
) -> TrainedEmbodiment | None:
    """Of one group's `entries`, the one with exactly `cameras`, or else the one with all the group's cameras.

    An entry with fewer cameras than provided is never selected, because it would hide a misspelled name.
    """
    for entry in entries:
        required = entry.codec.embodiment.cameras
        if len(match_cameras(required, cameras)) == len(required) == len(cameras):
            return entry
    slots = {slot for entry in entries for slot in entry.codec.camera_indices}
    return next((entry for entry in entries if set(entry.codec.camera_indices) == slots), None)


def build_selection_error(location: str, problem: str, descriptions: Sequence[str]) -> CheckpointError:
    lines = [f"{location} {problem}. Select one with '{location}{SEPARATOR}NAME':", *descriptions]
    return CheckpointError("\n  ".join(lines))


def _has_several_groups(entries: Sequence[TrainedEmbodiment]) -> bool:
    return len({entry.codec.group_index for entry in entries}) > 1


def _filter_manifest(manifest: Manifest, selected: TrainedEmbodiment) -> Manifest:
    """The other datasets are moved to `other_datasets`, since their settings must not apply to new data."""
    datasets = [manifest.datasets[index] for index in selected.dataset_indices]
    other_datasets = [
        dataset for dataset in (*manifest.datasets, *manifest.other_datasets) if dataset not in datasets
    ]
    other_episodes = {episode for dataset in other_datasets for episode in dataset.episodes}
    held_out = sorted(other_episodes.difference(manifest.trained_on).union(manifest.ancestry.held_out))
    entries = [
        entry.model_copy(update={"dataset_indices": list(range(len(datasets))) if entry is selected else []})
        for entry in manifest.embodiments
        if entry.codec.group_index == selected.codec.group_index
        and set(entry.codec.camera_indices) <= set(selected.codec.camera_indices)
    ]
    return manifest.model_copy(
        update={
            "codec": selected.codec,
            "data_summary": selected.data_summary,
            "embodiments": entries,
            "datasets": datasets,
            "other_datasets": other_datasets,
            "ancestry": manifest.ancestry.model_copy(update={"held_out": held_out}),
        }
    )
