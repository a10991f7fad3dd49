"""Infers the architecture of an openpi or ACoT-VLA parameter tree, and merges its LoRA updates."""

import re
from collections.abc import Iterable, Mapping
from functools import partial
from statistics import mode
from typing import Any

from torch import Tensor

from acot.config import ModelConfig
from acot.interop.jax_key_mapping import LANGUAGE, VISION, iter_tensor_mappings
from acot.interop.weight_mapping import SourceLayout, SourceTensor, disable_absent_reasoners

CAMERA_SLOTS = 3
IAR = "implicit_action_reasoner"
LEARNED_QUERIES = f"{IAR}/query_params/"
FIRST_EXPERT = re.compile(rf"coarse_|{LANGUAGE}/.*_1/")
FINAL_NORM = f"{LANGUAGE}/final_norm/scale"  # Unused: it is applied after the last keys and values.


def has_ear(paths: Iterable[str]) -> bool:
    """ACoT-VLA saves the EAR's expert even if it is unused, so test for the AGP block that reads it."""
    return any(path.startswith("explicit_action_reason") for path in paths)


def build_jax_layout(arrays: Mapping[str, SourceTensor], lora_scale: float = 1) -> SourceLayout:
    tensors, errors = _merge_lora_updates(arrays, lora_scale)
    shapes = {path: tensor.shape for path, tensor in tensors.items()}
    settings = _detect_reasoners(shapes)
    for key, prefix in (
        ("depth", f"{LANGUAGE}/layers/"),
        ("vision_depth", f"{VISION}/Transformer/encoderblock/"),
    ):
        layer_counts = {path: shape[0] for path, shape in shapes.items() if path.startswith(prefix) and shape}
        depth = settings[key] = mode(layer_counts.values() or [1])
        errors += [
            f"{path} has {count} layers, not {depth}"
            for path, count in layer_counts.items()
            if count != depth
        ]
    bias_shapes = [
        shape for path, shape in shapes.items() if re.match(rf"{VISION}.*(query|key|value)/bias", path)
    ]
    settings["vision_heads"] = mode([shape[1] for shape in bias_shapes if len(shape) == 3] or [1])

    has_two_experts = any(path.startswith("coarse_") for path in tensors)
    unused_tensors = {FINAL_NORM}
    if has_two_experts and not has_ear(tensors):
        unused_tensors.update(filter(FIRST_EXPERT.match, tensors))
    partial_config = ModelConfig.model_construct(**disable_absent_reasoners(settings))
    mappings = list(iter_tensor_mappings(partial_config, head_suffix="_2" if has_two_experts else "_1"))
    return SourceLayout(tensors, mappings, settings, unused_tensors, errors)


def _detect_reasoners(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    settings: dict[str, Any] = {"ear": True} if has_ear(shapes) else {}
    if any(path.startswith(IAR) for path in shapes):
        query_counts = [shape[:1] for path, shape in shapes.items() if path.startswith(LEARNED_QUERIES)]
        variant = "pooling" if not query_counts else "downsample" if mode(query_counts) == (1,) else "query"
        # ACoT-VLA's IAR attends to empty camera slots and prompt padding, so its weights depend on both.
        settings |= {"iar": variant, "iar_group": 3, "iar_reads_padding": True, "camera_slots": CAMERA_SLOTS}
    return settings and settings | {"agp": "authors"}  # The config value for ACoT-VLA's original AGP


def is_lora(path: str) -> bool:
    return path.endswith(("lora_a", "lora_b"))


def _merge_lora_updates(
    arrays: Mapping[str, SourceTensor], scale: float
) -> tuple[dict[str, SourceTensor], list[str]]:
    """Return the merged tensors and the errors. An update without a base weight is kept unmerged."""
    tensors, errors = dict(arrays), []
    for path, weight in arrays.items():
        stem = path.removesuffix("w") if path.endswith("/w") else f"{path}_"
        factors = {name: tensors.pop(name, None) for name in (f"{stem}lora_a", f"{stem}lora_b")}
        down, up = factors.values()
        if not (down and up):
            errors += [
                f"{name} is missing" for name, factor in factors.items() if not factor and (down or up)
            ]
            continue
        rank, (*stack, inputs, outputs) = down.shape[-1], weight.shape
        if (down.shape, up.shape) != ((*stack, inputs, rank), (*stack, rank, outputs)):
            errors.append(
                f"{stem}lora_a is {list(down.shape)} and lora_b is {list(up.shape)}, "
                f"whose product is not {list(weight.shape)}"
            )
        tensors[path] = SourceTensor(
            weight.shape,
            partial(_read_merged_tensor, path, weight, down, up, scale),
            partial(_release_tensors, weight, down, up),
        )
    return tensors, errors


def _read_merged_tensor(
    path: str, weight: SourceTensor, down: SourceTensor, up: SourceTensor, scale: float, layer: int | None
) -> Tensor:
    """Merge in float32, because bfloat16 would round a small update to zero."""
    up_weight = up.read(layer).float()
    if "attn_vec_einsum" in path:
        # Both of openpi's einsums sum over the heads, so every head's update passes through all of lora_b.
        up_weight = up_weight.sum(-3, keepdim=True)
    if "/attn/" in path:  # openpi's feed-forward layers ignore the scale.
        up_weight = up_weight * scale
    return (down.read(layer).float() @ up_weight).add_(weight.read(layer))


def _release_tensors(*tensors: SourceTensor) -> None:
    for tensor in tensors:
        tensor.release()
