"""Reorders a parent checkpoint's per-camera and per-dimension weights to match the current names."""

import re
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from acot.checkpoints.lazy_weights import LazyTensor, LazyWeights
from acot.codec.codec import Codec
from acot.compatibility import match_cameras
from acot.types import make_default_names

# The tensors that have one block per camera, state dimension or action dimension, and on which axis.
INDEXED_TENSORS = [
    (r"backbone\.vision\.(cameras\.weight|camera_queries|to_tokens\..*)", "camera", 0),
    (r"backbone\.state\.weight", "state", 1),
    (r"(ear|head)\.embed\.weight", "action", 1),
    (r"(ear|head)\.out\..*", "action", 0),
]


def remap_weights(weights: LazyWeights, parent: Codec, codec: Codec) -> LazyWeights:
    source, target = parent.embodiment, codec.embodiment
    parent_names = {new: old for old, new in match_cameras(source.cameras, target.cameras).items()}
    cameras = [parent_names.get(name, name) for name in target.cameras]
    axes = {
        "camera": (source.cameras, parent.camera_slots, cameras, codec.camera_slots),
        "state": (source.state_names, source.state_dim, target.state_names, target.state_dim),
        "action": (source.action_names, parent.action_width, target.action_names, codec.action_width),
    }
    if layout := codec.layout:  # It extends the parent's layout, so only the group indicators move.
        names = parent.layout.state_names if parent.layout else make_default_names("state", source.state_dim)
        axes = {"state": (names, len(names), layout.state_names, codec.state_width)}
    result = dict(weights)
    for pattern, kind, axis in INDEXED_TENSORS:
        if kind not in axes:
            continue
        indices, block_count = _match_indices(*axes[kind]), axes[kind][1]
        for name in weights:
            if re.fullmatch(pattern, name) and indices != list(range(len(indices))):
                shape = list(weights[name].shape)
                shape[axis] = shape[axis] // block_count * len(indices)
                result[name] = LazyTensor(
                    tuple(shape), partial(_select_blocks, weights[name], axis, block_count, indices)
                )
    return result


def _match_indices(
    source_names: Sequence[str], source_size: int, target_names: Sequence[str], target_size: int
) -> list[int]:
    """The source index of each target index. The sizes include padding.

    Unmatched targets take the unused source indices in order, and then `source_size`, which means none.
    """
    matches = {
        index: source_names.index(name) for index, name in enumerate(target_names) if name in source_names
    }
    unused_indices = (index for index in range(source_size) if index not in matches.values())
    indices = [
        matches[index] if index in matches else next(unused_indices, source_size)
        for index in range(target_size)
    ]
    while indices[-1] == source_size:  # `WeightInitializer` initializes trailing blocks.
        indices.pop()
    return indices


def _select_blocks(tensor: LazyTensor, axis: int, block_count: int, indices: list[int]) -> Tensor:
    """Index `block_count` selects zeros."""
    blocks = tensor.read().chunk(block_count, axis)
    return torch.cat([(*blocks, torch.zeros_like(blocks[0]))[index] for index in indices], axis)
