"""Maps the tensors of a pi0.5 or ACoT-VLA checkpoint to acot's network, validating only their shapes."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acot.checkpoints.lazy_weights import LazyTensor, LazyWeights, format_mismatches
from acot.config import ModelConfig
from acot.errors import CheckpointError
from acot.interop.jax_key_mapping import TensorMapping
from acot.interop.paligemma import VOCABULARY_SIZE
from acot.model.backbone import DataShape
from acot.model.network import COMPONENTS, Network

Shapes = dict[str, tuple[int, ...]]

# Model size -> {pattern of acot's tensor names: the axis that has this size}
SHAPE_SOURCES = {
    "vocabulary": {r"backbone\.words\.weight": 0},
    "language_width": {r"backbone\.layers.*\.(down|attention_out)\.weight": 0, r"backbone.*\.scale": 0},
    "language_mlp": {r"backbone\.layers.*\.down\.weight": 1, r"backbone.*\.gate_up\..*": 0},
    "head_width": {r"head\.time_mlp.*": 0},
    "head_mlp": {r"head.*\.down\.weight": 1, r"head.*\.gate_up\..*": 0},
    "ear_width": {r"ear\.time_mlp.*": 0},
    "ear_mlp": {r"ear.*\.down\.weight": 1, r"ear.*\.gate_up\..*": 0},
    "action_width": {r"(ear|head)\.out\..*": 0, r"(ear|head)\.embed\.weight": 1},
    "vision_width": {r"backbone\.vision.*norm\..*": 0},
    "vision_mlp": {r"backbone\.vision.*\.up\..*": 0, r"backbone\.vision.*\.down\.weight": 1},
    "patch_size": {r"backbone\.vision\.patches\.weight": 2},
    "patches": {r"backbone\.vision\.positions": 1},
    "queries": {r".*\.attention_out\.weight": 1},
    "queries_keys_values": {r".*\.projection\.qkv\.weight": 0},
}
# Only one tensor has each of these sizes. If it is invalid, the default lets the other shapes be checked.
DEFAULT_SIZES = {"vocabulary": VOCABULARY_SIZE, "patch_size": 14, "patches": 256}


class SourceTensor(NamedTuple):
    """A lazily read tensor of the source checkpoint."""

    shape: tuple[int, ...]
    read: Callable[[int | None], Tensor]  # Reads one layer of a stacked tensor, or all of it for None
    release: Callable[[], None] = lambda: None  # Frees any cache that `read` created


class SourceLayout(NamedTuple):
    """A source checkpoint's tensors, and their mapping to acot's."""

    tensors: Mapping[str, SourceTensor]
    mappings: list[TensorMapping]
    settings: dict[str, Any]  # The [model] values that are inferred in a format-specific way
    unused_tensors: Collection[str]
    errors: Collection[str] = ()


@dataclass(frozen=True)
class MappedWeights:
    settings: dict[str, Any]
    weights: LazyWeights
    unused_tensors: list[str]  # Source tensors that do not affect plans


def map_weights(directory: Path, layout: SourceLayout) -> MappedWeights:
    """Infer the model's sizes from the shapes. A missing, extra or wrongly shaped tensor is an error."""
    tensors, mappings = layout.tensors, layout.mappings
    required_paths = dict.fromkeys(path for mapping in mappings for path in mapping.paths)
    unmapped_paths = [path for path in tensors if path not in required_paths]
    errors = [f"{path} is missing" for path in required_paths if path not in tensors]
    errors += [f"{path} is extra" for path in unmapped_paths if path not in layout.unused_tensors]
    errors += layout.errors
    complete_mappings = [mapping for mapping in mappings if all(path in tensors for path in mapping.paths)]
    shapes = _compute_mapped_shapes(complete_mappings, tensors)
    try:
        settings = {"backbone": "pi05"} | layout.settings | _infer_sizes(shapes)
        expected_shapes = _compute_network_shapes(settings)
    except (ArithmeticError, KeyError, ValueError):
        # Without the sizes, only the tensors whose transform failed can be reported.
        errors += [
            _describe_shape_mismatch(mapping, tensors)
            for mapping in complete_mappings
            if mapping.name not in shapes
        ]
        errors = errors or ["the shapes are inconsistent"]
    else:
        errors += [
            _describe_shape_mismatch(mapping, tensors, expected_shapes[mapping.name])
            for mapping in complete_mappings
            if shapes.get(mapping.name) != expected_shapes[mapping.name]
        ]
    if errors:
        details = format_mismatches(list(dict.fromkeys(errors)))
        raise CheckpointError(f"{directory}: the tensors do not match pi0.5 or ACoT-VLA:{details}")
    reader = _TensorReader(directory, tensors, mappings)
    weights = {
        mapping.name: LazyTensor(shapes[mapping.name], partial(reader.read, mapping)) for mapping in mappings
    }
    return MappedWeights(settings, weights, sorted(unmapped_paths))


def reject_pi0(directory: Path, paths: Collection[str]) -> None:
    """pi0 projects the state into its expert, whose norms do not depend on the flow time."""
    has_adaptive_norm = any(re.search(r"norm(_\d)?[./]dense", path, re.IGNORECASE) for path in paths)
    if not has_adaptive_norm and any(path.startswith("state_proj") for path in paths):
        raise CheckpointError(f"{directory}: this is a pi0 checkpoint. acot supports pi0.5 and ACoT-VLA.")


def _compute_mapped_shapes(mappings: Iterable[TensorMapping], tensors: Mapping[str, SourceTensor]) -> Shapes:
    """Run each transform on meta tensors. A mapping whose transform fails is omitted."""
    meta_tensors = {path: torch.empty(tensor.shape, device="meta") for path, tensor in tensors.items()}
    shapes = {}
    for mapping in mappings:
        with suppress(IndexError, RuntimeError):
            shapes[mapping.name] = tuple(mapping.read(meta_tensors).shape)
    return shapes


def _infer_sizes(shapes: Shapes) -> dict[str, int]:
    """Take the mode over all tensors, so that an error names the wrongly shaped tensor and not the rest."""
    sizes = dict(DEFAULT_SIZES)
    for key, axes_by_pattern in SHAPE_SOURCES.items():
        if candidates := [
            shape[axis] // (2 if ".gate_up." in name else 1)
            for pattern, axis in axes_by_pattern.items()
            for name, shape in shapes.items()
            if re.fullmatch(pattern, name) and axis < len(shape)
        ]:
            sizes[key] = mode(candidates)
    query_width = sizes.pop("queries")
    head_dim = (sizes.pop("queries_keys_values") - query_width) // 2  # Gemma has one key-value head.
    image_size = math.isqrt(sizes.pop("patches")) * sizes["patch_size"]
    # An EAR that training adds starts as a copy of the head.
    ear_sizes = {"ear_width": sizes["head_width"], "ear_mlp": sizes["head_mlp"]}
    return (
        ear_sizes | sizes | {"head_dim": head_dim, "heads": query_width // head_dim, "image_size": image_size}
    )


def disable_absent_reasoners(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with the EAR and the IAR disabled unless they are set."""
    return {"ear": False, "iar": "none", **settings}


def _compute_network_shapes(settings: Mapping[str, Any]) -> Shapes:
    # No shape depends on vision_heads, which a PyTorch checkpoint does not record.
    config = ModelConfig(**{"vision_heads": 1} | disable_absent_reasoners(settings))
    network = Network(
        config, DataShape(1, 1, settings["action_width"], settings["vocabulary"]), meta_components=COMPONENTS
    )
    return {name: tuple(weight.shape) for name, weight in network.named_parameters()}


def _describe_shape_mismatch(
    mapping: TensorMapping, tensors: Mapping[str, SourceTensor], expected_shape: tuple[int, ...] | None = None
) -> str:
    actual = " and ".join(f"{path} is {list(tensors[path].shape)}" for path in mapping.paths)
    suffix = "" if mapping.layer is None else " per layer"
    return f"{actual}, which does not map to {list(expected_shape) if expected_shape else 'a weight'}{suffix}"


class _TensorReader:
    """Releases each source tensor once all acot tensors that depend on it have been read."""

    def __init__(
        self, directory: Path, tensors: Mapping[str, SourceTensor], mappings: Iterable[TensorMapping]
    ) -> None:
        self.directory, self.tensors = directory, tensors
        self.consumers: dict[str, set[str]] = defaultdict(set)
        self.finished_consumers: dict[str, set[str]] = defaultdict(set)
        for mapping in mappings:
            for path in mapping.paths:
                self.consumers[path].add(mapping.name)

    def read(self, mapping: TensorMapping) -> Tensor:
        inputs = [self.tensors[path].read(mapping.layer) for path in mapping.paths]
        for path, tensor in zip(mapping.paths, inputs, strict=True):
            if not tensor.is_floating_point():
                raise CheckpointError(
                    f"{self.directory}: {path} is {tensor.dtype}. Quantized weights are not supported."
                )
            self.finished_consumers[path].add(mapping.name)
            if self.finished_consumers[path] == self.consumers[path]:
                self.tensors[path].release()
                self.finished_consumers[path].clear()
        return mapping.transform(*inputs).contiguous()
