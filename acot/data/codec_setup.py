"""Builds an unfitted codec for each embodiment of the training data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from acot.checkpoints.manifest import Manifest, TrainedEmbodiment
from acot.codec.codec import Codec
from acot.codec.layout import NetworkLayout
from acot.compatibility.signature import Signature
from acot.config import Config
from acot.data.dataset import Dataset
from acot.data.embodiments import DatasetGroup, build_layouts, group_datasets
from acot.data.inheritance import align_cameras, build_codec, compare_with_parent, find_parent_group
from acot.errors import ConfigError


@dataclass(frozen=True)
class GroupCodecs(DatasetGroup):
    codecs: list[Codec]  # One per camera set
    statistics_source: Codec | None  # The parent's codec, if its statistics are inherited


def build_group_codecs(
    config: Config,
    datasets: Sequence[Dataset],
    signatures: Sequence[Signature],
    parent: Manifest | None,
    is_resumed: bool,
) -> tuple[list[GroupCodecs], list[str]]:
    """Return the groups and warnings. With `is_resumed`, the codecs have the statistics of `parent`."""
    groups, warnings = group_datasets(datasets, signatures), []
    embodiments = [dataset.embodiment for dataset in datasets]
    parent_groups: list[list[TrainedEmbodiment]] = []
    parent_codecs: list[Codec | None] = []  # None unless the parent has the same embodiment
    for group in groups:
        first_index, entries, parent_codec = group.dataset_indices[0], [], None
        if parent and is_resumed:
            stored = parent.list_embodiments()
            entries = [entry for entry in stored if entry.dataset_indices in group.camera_sets] or stored[:1]
            parent_codec = entries[0].codec
        elif parent:
            entries = find_parent_group(parent, signatures[first_index], config.train)
            closest = (entries or parent.list_embodiments())[0]
            parent_codec, differences = compare_with_parent(closest, signatures[first_index], config.train)
            warnings += [f"{group.name}: {line}" for line in differences] if groups[1:] else differences
        parent_groups.append(entries)
        parent_codecs.append(parent_codec)

    model_config = config.model.resolve_horizons(embodiments[0].fps)
    layouts: Sequence[Sequence[NetworkLayout | None]] = [[None]]
    if groups[1:] or groups[0].camera_sets[1:] or (parent and parent.codec.layout):
        inherited = [[entry.codec for entry in entries] for entries in parent_groups]
        layouts = build_layouts(groups, embodiments, parent.codec if parent else None, inherited)
    elif parent:
        embodiments[0] = align_cameras(embodiments[0], parent.codec.embodiment)
    results = []
    for group, group_layouts, parent_codec in zip(groups, layouts, parent_codecs, strict=True):
        embodiment = embodiments[group.dataset_indices[0]]
        codec = build_codec(model_config, embodiment, config.data, parent_codec)
        codecs = [
            replace(
                codec, embodiment=replace(embodiment, cameras=embodiments[indices[0]].cameras), layout=layout
            )
            for indices, layout in zip(group.camera_sets, group_layouts, strict=True)
        ]
        statistics_source = None if config.train.recompute_statistics else parent_codec
        results.append(GroupCodecs(group.name, group.camera_sets, codecs, statistics_source))
    _validate_network_shape(results[0].codecs[0])
    if len(names := [codec.layout.name for group in results for codec in group.codecs if codec.layout]) > 1:
        warnings.append(f"the mix has several embodiments, which are co-trained: {', '.join(names)}.")
    return results, warnings


def _validate_network_shape(codec: Codec) -> None:
    model_config, action_dim = codec.model, (codec.layout or codec.embodiment).action_dim
    if codec.camera_slots < len(codec.slot_cameras):
        raise ConfigError(
            f"model.camera_slots is {model_config.camera_slots}, but the data has {len(codec.slot_cameras)} "
            "cameras. Select fewer with data.cameras."
        )
    if codec.action_width < action_dim:
        raise ConfigError(
            f"model.action_width is {model_config.action_width}, but the data has {action_dim} action "
            "dimensions."
        )
    has_state = model_config.state_token or model_config.state_in_prompt
    if codec.layout and codec.layout.group_count > 1 and not has_state:
        raise ConfigError(
            "The mix has several robots or control frequencies, which the policy distinguishes through its "
            "state input, but model.state_token and model.state_in_prompt are false. Set one to true."
        )
