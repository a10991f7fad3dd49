"""The initial weights of a new run: pretrained where train.start has them, and random elsewhere."""

import math
import os
import re
import zlib
from collections import Counter, defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acot.checkpoints.lazy_weights import (
    LazyTensor,
    LazyWeights,
    PretrainedModel,
    find_shape_mismatches,
    format_mismatches,
)
from acot.checkpoints.manifest import Manifest, get_checkpoint_directory, list_saved_steps, read_manifest
from acot.config import ModelConfig, TrainConfig
from acot.errors import AcotError, CheckpointError, ConfigError, format_truncated_list
from acot.interop.sources import open_pretrained
from acot.model.network import COMPONENTS, Network
from acot.training.run_directory import read_settings
from acot.types import ProgressCallback
from acot.utils.hub import format_uri, is_remote

# These must match the pretrained model, since they change the function or the shapes of its weights.
ARCHITECTURE_KEYS = (
    "backbone",
    "depth",
    "heads",
    "kv_heads",
    "head_dim",
    "rope_base",
    "norm_epsilon",
    "vision_heads",
    "tiny_vision",
    "predicts",
)
EMBODIMENT_PARAMETER_PATTERN = re.compile(
    r"(ear|head)\.(embed|out)\.|backbone\.(words|state|vision\.(camera|to_tokens))"
)
MODULE_LABELS = {
    "backbone.vision": "vision encoder",
    "backbone": "language model",
    "ear": "EAR",
    "iar": "IAR",
    "agp": "AGP",
}


def merge_model_config(
    model_config: ModelConfig, source: PretrainedModel, config: TrainConfig
) -> ModelConfig:
    """Fill the unset keys of [model] from the pretrained model."""
    merged = model_config.apply_defaults(source.model_settings)
    for key in ARCHITECTURE_KEYS:
        if (actual := getattr(merged, key)) != (expected := source.model_settings.get(key, actual)):
            raise ConfigError(
                f"model.{key} is {actual!r}, but {format_uri(config.start or '')} has {expected!r}. "
                "Remove the setting."
            )
    return merged


def validate_pretrained_weights(
    config: TrainConfig, resumed: Manifest, progress: ProgressCallback
) -> str | None:
    """Raise if train.start differs from a resumed run's initial weights. Return the ID of those weights."""
    weights_id = resumed.inputs.start_weights_id if resumed.inputs else None
    start, stored = config.start, read_settings(config.out)
    if start is None or (stored is None and weights_id is None):
        return weights_id
    stored_start = stored.train.start if stored else None
    # The second comparison accepts a project that was moved as a whole.
    is_same_path = (
        stored is not None
        and stored_start is not None
        and (
            start == stored_start
            or os.path.relpath(start, config.out) == os.path.relpath(stored_start, stored.train.out)
        )
    )
    if weights_id is None or (is_same_path and is_remote(start)):
        has_same_weights = is_same_path
    else:
        try:
            has_same_weights = weights_id in _find_weights_ids(config, progress)
        except AcotError:  # train.start may have been deleted, since resuming does not need it.
            has_same_weights = is_same_path
    if not has_same_weights:
        raise CheckpointError(
            f"{config.out}: cannot resume: train.start = {format_uri(start)} has different weights than the "
            "run started from. To resume, remove train.start. For a new run, change train.out."
        )
    return weights_id


def _find_weights_ids(config: TrainConfig, progress: ProgressCallback) -> list[str]:
    """If train.start is a run, return every checkpoint's ID, since it may have been trained further."""
    assert config.start
    if steps := list_saved_steps(config.start):
        return [
            read_manifest(get_checkpoint_directory(config.start, step)).compute_weights_id() for step in steps
        ]
    return [open_pretrained(config.start, config.tokenizer, progress).compute_weights_id()]


class WeightInitializer:
    """Classifies a network's parameters as loaded, resized or new. Tensors are created lazily."""

    def __init__(self, network: Network, source: LazyWeights, config: TrainConfig) -> None:
        self.network, self.config = network, config
        self.shapes = {name: tuple(weight.shape) for name, weight in network.named_parameters()}
        self.source_weights = dict(source)
        self.is_ear_copied_from_head = bool(network.ear) and not any(
            name.startswith("ear.") for name in source
        )
        if self.is_ear_copied_from_head:
            self.source_weights |= {
                f"ear{name[4:]}": source[name] for name in source if name.startswith("head.")
            }
        available_names = [name for name in self.shapes if name in self.source_weights]
        self.loaded_names = {
            name for name in available_names if self.source_weights[name].shape == self.shapes[name]
        }
        self.resized_names = {name for name in available_names if name not in self.loaded_names}
        self.unused_names = [name for name in source if name not in self.shapes]
        if source:
            self._validate_shapes()

    def describe_parameters(self) -> list[str]:
        counts: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        for name, shape in self.shapes.items():
            kind = (
                "Loaded" if name in self.loaded_names else "Resized" if name in self.resized_names else "New"
            )
            label = _get_module_label(name)
            if kind != "New" and self.is_ear_copied_from_head and name.startswith("ear."):
                label += " copied from the head"
            counts[kind][label] += math.prod(shape)
        for name in self.unused_names:
            counts["Unused"][_get_module_label(name)] += math.prod(self.source_weights[name].shape)
        return [
            f"{kind}: {', '.join(f'{label} ({count:,})' for label, count in counts[kind].items())}."
            for kind in ("Loaded", "Resized", "New", "Unused")
            if kind in counts
        ]

    def build_weights(self) -> dict[str, LazyTensor]:
        """Each tensor may be read only once. Every rank draws the same random values."""
        new_tensors = self._initialize_new_tensors()
        return {
            name: LazyTensor(shape, partial(self._read_tensor, name, new_tensors))
            for name, shape in self.shapes.items()
        }

    def _validate_shapes(self) -> None:
        def requires_exact_shape(name: str) -> bool:
            is_exempt = (
                EMBODIMENT_PARAMETER_PATTERN.match(name)
                or (self.is_ear_copied_from_head and name.startswith("ear."))
                or ".lora_" in name
            )
            return not is_exempt and (name.startswith("backbone.") or name in self.resized_names)

        source_shapes = {
            name: tensor.shape for name, tensor in self.source_weights.items() if requires_exact_shape(name)
        }
        expected_shapes = {name: shape for name, shape in self.shapes.items() if requires_exact_shape(name)}
        if mismatches := find_shape_mismatches(source_shapes, expected_shapes):
            raise CheckpointError(
                f"{format_uri(self.config.start or '')} does not match the sizes in [model]:"
                f"{format_mismatches(mismatches)}"
            )
        frozen_names = [name for name, weight in self.network.named_parameters() if not weight.requires_grad]
        if random_names := [name for name in frozen_names if name not in self.source_weights]:
            raise ConfigError(
                f"train.lora would freeze random weights: {format_truncated_list(random_names)}."
            )

    def _initialize_new_tensors(self) -> dict[str, Tensor]:
        names = [name for name in self.shapes if name not in self.loaded_names and ".lora_" not in name]
        new_counts, loaded_counts = (
            Counter(name.partition(".")[0] for name in group) for group in (names, self.loaded_names)
        )
        # A mostly loaded component stays on the meta device, and only its new layers are initialized.
        # The IAR is excluded, because its queries have no `reset_parameters`.
        meta_components = [
            component
            for component in COMPONENTS
            if not new_counts[component]
            or (loaded_counts[component] > new_counts[component] and component != "iar")
        ]
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(self.config.seed)
            random_network = Network(self.network.config, self.network.shape, meta_components=meta_components)
            for name in names:
                if random_network.get_parameter(name).is_meta:
                    layer: Any = random_network.get_submodule(name.rpartition(".")[0])
                    layer.to_empty(device="cpu", recurse=False).reset_parameters()
                if self.config.new_weights_std:
                    random_network.get_parameter(name).normal_(std=self.config.new_weights_std)
            return {name: random_network.get_parameter(name).detach() for name in names}

    def _read_tensor(self, name: str, new_tensors: dict[str, Tensor]) -> Tensor:
        shape = self.shapes[name]
        if name in self.loaded_names:
            return self.source_weights[name].read()
        if name.endswith(".lora_up"):
            return torch.zeros(shape)  # The LoRA update starts at zero.
        if name.endswith(".lora_down"):
            rng = np.random.default_rng([self.config.seed, zlib.crc32(name.encode())])
            return torch.from_numpy(rng.standard_normal(shape, np.float32)) / shape[1] ** 0.5
        tensor = new_tensors.pop(name)
        if name in self.resized_names:
            # A fused matrix stacks several projections. Copy the overlapping part of each.
            block_count = 2 if ".gate_up." in name else 3 if ".modulation." in name else 1
            target_blocks, source_blocks = (
                matrix.unflatten(0, (block_count, -1))
                for matrix in (tensor, self.source_weights[name].read())
            )
            overlap = tuple(map(slice, map(min, target_blocks.shape, source_blocks.shape)))
            target_blocks[overlap] = source_blocks[overlap]
        return tensor


def _get_module_label(name: str) -> str:
    if ".lora_" in name:
        return "LoRA"
    if name.startswith("backbone.state."):
        return "state token"
    return next((label for prefix, label in MODULE_LABELS.items() if name.startswith(f"{prefix}.")), "head")
