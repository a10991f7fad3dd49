"""Inheriting the parent checkpoint's codec in a fine-tune, so that its initial plans equal the parent's."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import compress
from typing import Any

import numpy as np

from acot.checkpoints.manifest import Manifest, TrainedEmbodiment
from acot.codec.codec import Codec, Quantity, resolve_relative_dimensions
from acot.codec.rotations import Rotations, align_to_centers
from acot.codec.statistics import MAX_NORMALIZED_VALUE, Statistics
from acot.codec.tokenizer import WordTokenizer
from acot.compatibility import find_mismatches, match_cameras, raise_mismatches
from acot.compatibility.signature import Signature
from acot.config import DataConfig, ModelConfig, TrainConfig, find_dimensions
from acot.data.dataset import Dataset
from acot.data.frames import FrameFile
from acot.data.rotation_detection import describe_rotation, fit_rotations
from acot.errors import ConfigError, format_truncated_list
from acot.types import Embodiment
from acot.utils.hub import format_uri

# A mismatch in any of these invalidates the parent's statistics.
EMBODIMENT_MISMATCH_KINDS = ("robot", "names", "action_type", "units")


def align_dimensions(dataset: Dataset, parent: Embodiment) -> Dataset:
    """Read the state and the action in the parent's order, if they have the parent's names."""
    changes: dict[str, Sequence[int | str]] = {}
    for modality in ("state", "action"):
        dims_key, names_key = f"{modality}_dims", f"{modality}_names"
        names, parent_names = getattr(dataset.embodiment, names_key), getattr(parent, names_key)
        if names != parent_names and sorted(names) == sorted(parent_names):
            stored_names = getattr(dataset.source.embodiment, names_key)
            selection = getattr(dataset.config, dims_key) or stored_names
            indices = find_dimensions(f"data.{dims_key}", selection, stored_names)
            changes[dims_key] = [stored_names[indices[names.index(name)]] for name in parent_names]
            if getattr(dataset.config, names_key):
                changes[names_key] = list(parent_names)
    return Dataset(dataset.source, dataset.config.model_copy(update=changes), False) if changes else dataset


def align_cameras(embodiment: Embodiment, parent: Embodiment) -> Embodiment:
    """Use the parent's camera order. New cameras fill the slots of missing ones, then are appended."""
    matches = match_cameras(parent.cameras, embodiment.cameras)
    new_cameras = (name for name in embodiment.cameras if name not in matches.values())
    slots = [matches.get(name) or next(new_cameras, None) for name in parent.cameras]
    return replace(embodiment, cameras=(*filter(None, slots), *new_cameras))


def find_parent_group(
    parent: Manifest, signature: Signature, train_config: TrainConfig
) -> list[TrainedEmbodiment]:
    """The parent's embodiments of this robot, and of this frequency if it has several. Closest first."""
    candidates = [(find_mismatches(entry.signature, signature), entry) for entry in parent.list_embodiments()]
    candidates.sort(key=lambda candidate: len(candidate[0]))
    for kinds in ((*EMBODIMENT_MISMATCH_KINDS, "fps"), EMBODIMENT_MISMATCH_KINDS):
        entries = [
            entry
            for mismatches, entry in candidates
            if not any(mismatch.kind in kinds for mismatch in mismatches)
        ]
        if len({entry.codec.group_index for entry in entries}) > 1:
            names = ", ".join(entry.name for entry in entries)
            raise ConfigError(
                f"The data matches several embodiments of train.start: {names}. "
                f'Select one with start = "{format_uri(train_config.start or "")}#NAME".'
            )
        if entries:
            return entries
    return []


def compare_with_parent(
    parent: TrainedEmbodiment, signature: Signature, train_config: TrainConfig
) -> tuple[Codec | None, list[str]]:
    """Return the parent's codec if the embodiments match, and a warning that lists the mismatches."""
    mismatches = find_mismatches(parent.signature, signature)
    differences = "; ".join(map(str, mismatches))
    warnings = [f"the data differs from that of train.start: {differences}."] if mismatches else []
    if any(mismatch.kind in EMBODIMENT_MISMATCH_KINDS for mismatch in mismatches):
        return None, warnings
    if train_config.recompute_statistics:
        return replace(parent.codec, adapt_to_pi=bool(parent.codec.adapt_to_pi)), warnings
    raise_mismatches(
        [mismatch for mismatch in mismatches if mismatch.kind in ("orientation", "convention")],
        "dataset",
        f"{format_uri(train_config.start or '')} cannot be fine-tuned on this data, unless "
        "train.recompute_statistics = true",
    )
    return parent.codec, warnings


def build_codec(
    model_config: ModelConfig, embodiment: Embodiment, data_config: DataConfig, parent: Codec | None
) -> Codec:
    """Build an unfitted codec. A `parent` of the same embodiment provides defaults for unset settings."""
    values: dict[str, Any] = {
        "relative": resolve_relative_dimensions(embodiment, data_config.relative),
        "normalization": data_config.normalization,
        "bounded": data_config.bounded,
    }
    if parent is None:
        return Codec(model_config, embodiment, statistics={}, tokenizer=WordTokenizer(), **values)
    values = {key: value for key, value in values.items() if key in data_config.model_fields_set}
    return replace(parent, model=model_config, embodiment=embodiment, **values)


def resolve_rotations(
    file: FrameFile, codec: Codec, data_config: DataConfig, parent: Codec | None
) -> tuple[Rotations, list[str]]:
    """Return the rotations to unwrap, and warnings. `parent` is the codec whose statistics are inherited.

    The statistics depend on its rotations, so a rotation is added only if it changes no value in their range.
    """
    if not data_config.unwrap_rotations:
        if parent and parent.rotations != Rotations():
            raise ConfigError(
                "data.unwrap_rotations is false, but the statistics of train.start are those of unwrapped "
                "rotations. Remove the setting, or set train.recompute_statistics = true."
            )
        return Rotations(), []
    rotations = fit_rotations(file, codec.embodiment, codec.relative, parent)
    if parent is None:
        return rotations, []
    sample = file.read_sample()
    quantities: dict[str, Quantity] = {"state": "state", "action": "actions"}
    for modality, quantity in quantities.items():
        statistics = parent.statistics[quantity]
        values = getattr(sample, modality).clip(statistics.min, statistics.max)
        for rotation in getattr(rotations, quantity):
            is_offset = modality == "action" and rotation.start in parent.relative  # State-relative
            is_new = rotation not in getattr(parent.rotations, quantity) and not is_offset
            if is_new and not np.array_equal(align_to_centers(values, (rotation,)), values):
                description = describe_rotation(
                    rotation, modality, getattr(codec.embodiment, f"{modality}_names")
                )
                return parent.rotations, [
                    f"the {description}. It stays discontinuous, because train.start was trained on it that "
                    "way. train.recompute_statistics = true unwraps it, but changes the initial plans."
                ]
    return rotations, []


def merge_parent_statistics(codec: Codec, parent: Codec | None) -> tuple[Codec, list[str]]:
    """Return `codec` with the parent's statistics, and a warning for the dimensions that are recomputed.

    A dimension is recomputed if it is relative in only one codec, or saturates the parent's normalization.
    """
    if parent is None:
        return codec, []
    statistics = {}
    recomputed_names: list[str] = []
    for quantity, fitted in codec.statistics.items():
        inherited = parent.statistics[quantity]
        center, scale = inherited.compute_scaling(codec.normalization, codec.bounded)
        low = np.minimum(center - MAX_NORMALIZED_VALUE * scale, inherited.min)
        high = np.maximum(center + MAX_NORMALIZED_VALUE * scale, inherited.max)
        is_recomputed = (fitted.q01 < low) | (fitted.q99 > high)
        if quantity != "state":
            is_recomputed |= [
                codec.relative.get(index) != parent.relative.get(index) for index in range(len(center))
            ]
        # The range checks must accept the new data. Within `low` and `high`, the scaling is unchanged.
        is_widened = inherited.compute_outlier_mask(np.array([fitted.q01, fitted.q99])).any(0)
        columns = asdict(inherited) | {
            "min": np.where(is_widened, np.clip(fitted.min, low, inherited.min), inherited.min),
            "max": np.where(is_widened, np.clip(fitted.max, inherited.max, high), inherited.max),
        }
        statistics[quantity] = Statistics(
            **{
                name: tuple(np.where(is_recomputed, getattr(fitted, name), column).tolist())
                for name, column in columns.items()
            }
        )
        names = codec.embodiment.state_names if quantity == "state" else codec.embodiment.action_names
        recomputed_names += compress(names, is_recomputed)
    recomputed_list = format_truncated_list(list(dict.fromkeys(recomputed_names)))
    warning = (
        f"the statistics of {recomputed_list} are recomputed: those of train.start are for another "
        "data.relative, or for a far smaller range."
    )
    return replace(codec, statistics=statistics), [warning] if recomputed_names else []
