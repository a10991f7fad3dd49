"""Maps acot's tensor names to the state dict keys of openpi's and LeRobot's PyTorch pi0.5."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from acot.checkpoints.lazy_weights import LazyTensor
from acot.errors import CheckpointError
from acot.interop.file_readers import open_tensor_file
from acot.interop.jax_key_mapping import TensorMapping
from acot.interop.weight_mapping import SourceLayout, SourceTensor

WEIGHT_FILES = ("model.safetensors", "model-*-of-*.safetensors")
ROOT_MODULE = "paligemma_with_expert"
PALIGEMMA = f"{ROOT_MODULE}.paligemma"
VISION, LANGUAGE = f"{PALIGEMMA}.model.vision_tower", f"{PALIGEMMA}.model.language_model"
EXPERT = f"{ROOT_MODULE}.gemma_expert.model"
EMBEDDING, TIED_HEAD = f"{LANGUAGE}.embed_tokens.weight", f"{PALIGEMMA}.lm_head.weight"
# Regex substitutions that normalize the keys of other releases of transformers and LeRobot
KEY_REWRITES = {
    r"^(_orig_mod\.)?model\.(_orig_mod\.)?|^_orig_mod\.": "",
    r"^action_time_mlp_": "time_mlp_",
    r"\.paligemma\.language_model\.lm_head\.": ".paligemma.lm_head.",
    r"\.paligemma\.language_model\.model\.": ".paligemma.model.language_model.",
    r"\.paligemma\.(vision_tower|multi_modal_projector)\.": r".paligemma.model.\1.",
    r"\.vision_tower\.vision_model\.": ".vision_tower.",
}
UNUSED_KEY_PATTERN = re.compile(
    rf"{TIED_HEAD}|{LANGUAGE}\.norm\.weight|{ROOT_MODULE}\.gemma_expert\.(lm_head|model\.embed_tokens)\.weight"
    rf"|{EXPERT}\.(layers\.\d+\.\w+_layer)?norm\.weight|state_proj\.(weight|bias)"  # Left over from pi0
)
# The language model's last layer computes only its keys and values.
UNUSED_LAST_LAYER_MODULES = (
    "self_attn.q_proj",
    "self_attn.o_proj",
    "post_attention_layernorm",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
)


def list_weight_files(directory: Path) -> list[Path]:
    return [file for pattern in WEIGHT_FILES for file in sorted(directory.glob(pattern))]


def is_pytorch(directory: Path) -> bool:
    return any(ROOT_MODULE in key for file in list_weight_files(directory) for key in open_tensor_file(file))


def open_tensors(directory: Path) -> dict[str, SourceTensor]:
    """Open the tensors of all shards, under normalized keys."""
    tensors = {}
    for file in list_weight_files(directory):
        for key, tensor in open_tensor_file(file).items():
            for pattern, replacement in KEY_REWRITES.items():
                key = re.sub(pattern, replacement, key)
            if key in tensors:
                raise CheckpointError(f"{file}: {key} is stored twice. The directory must contain one model.")
            tensors[key] = SourceTensor(tensor.shape, partial(_read_tensor, tensor))
    return tensors


def _read_tensor(tensor: LazyTensor, layer: int | None) -> Tensor:
    return tensor.read()


def build_pytorch_layout(tensors: Mapping[str, SourceTensor]) -> SourceLayout:
    depth = _count_layers(tensors, rf"(?:{LANGUAGE}|{EXPERT})\.layers")
    vision_depth = _count_layers(tensors, rf"{VISION}\.encoder\.layers")
    embedding = TIED_HEAD if TIED_HEAD in tensors and EMBEDDING not in tensors else EMBEDDING
    last_layer = f"{LANGUAGE}.layers.{depth - 1}"
    mappings = [
        *_map_vision_encoder(vision_depth),
        TensorMapping("backbone.words.weight", (embedding,)),
        *(mapping for layer in range(depth - 1) for mapping in _map_layer("backbone", LANGUAGE, layer)),
        *_map_norm("backbone.last_layer.norm", f"{last_layer}.input_layernorm"),
        _map_fused_projection("backbone.last_layer.qkv", f"{last_layer}.self_attn", "k", "v"),
        *_map_weight_and_bias("head.embed", "action_in_proj"),
        *_map_weight_and_bias("head.time_mlp.0", "time_mlp_in"),
        *_map_weight_and_bias("head.time_mlp.2", "time_mlp_out"),
        *(mapping for layer in range(depth) for mapping in _map_layer("head", EXPERT, layer)),
        *_map_norm("head.norm", f"{EXPERT}.norm"),
        *_map_weight_and_bias("head.out", "action_out_proj"),
    ]
    unused_keys = {
        *filter(UNUSED_KEY_PATTERN.fullmatch, tensors),
        *(f"{last_layer}.{module}.weight" for module in UNUSED_LAST_LAYER_MODULES),
    }
    return SourceLayout(tensors, mappings, {"depth": depth, "vision_depth": vision_depth}, unused_keys)


def _count_layers(keys: Iterable[str], prefix: str) -> int:
    return 1 + max(
        (int(match[1]) for key in keys if (match := re.match(rf"{prefix}\.(\d{{1,3}})\.", key))), default=0
    )


def _map_weight_and_bias(name: str, key: str) -> Iterator[TensorMapping]:
    return (TensorMapping(f"{name}.{part}", (f"{key}.{part}",)) for part in ("weight", "bias"))


def _map_fused_projection(name: str, module: str, *parts: str) -> TensorMapping:
    keys = tuple(f"{module}.{part}_proj.weight" for part in parts)
    return TensorMapping(f"{name}.weight", keys, lambda *weights: torch.cat(weights))


def _map_vision_encoder(depth: int) -> Iterator[TensorMapping]:
    encoder = "backbone.vision"
    yield from _map_weight_and_bias(f"{encoder}.patches", f"{VISION}.embeddings.patch_embedding")
    yield TensorMapping(
        f"{encoder}.positions",
        (f"{VISION}.embeddings.position_embedding.weight",),
        lambda weight: weight[None],
    )
    modules = {
        "attention_norm": "layer_norm1",
        "attention.query": "self_attn.q_proj",
        "attention.key": "self_attn.k_proj",
        "attention.value": "self_attn.v_proj",
        "attention.out": "self_attn.out_proj",
        "mlp_norm": "layer_norm2",
        "up": "mlp.fc1",
        "down": "mlp.fc2",
    }
    for layer in range(depth):
        for name, key in modules.items():
            yield from _map_weight_and_bias(
                f"{encoder}.layers.{layer}.{name}", f"{VISION}.encoder.layers.{layer}.{key}"
            )
    yield from _map_weight_and_bias(f"{encoder}.norm", f"{VISION}.post_layernorm")
    yield from _map_weight_and_bias(f"{encoder}.head", f"{PALIGEMMA}.model.multi_modal_projector.linear")


def _map_norm(name: str, key: str) -> Iterator[TensorMapping]:
    if key.startswith(EXPERT):
        yield from _map_weight_and_bias(f"{name}.modulation", f"{key}.dense")
    else:
        yield TensorMapping(f"{name}.scale", (f"{key}.weight",))


def _map_layer(component: str, model: str, layer: int) -> Iterator[TensorMapping]:
    name, key = f"{component}.layers.{layer}", f"{model}.layers.{layer}"
    yield from _map_norm(f"{name}.projection.norm", f"{key}.input_layernorm")
    yield _map_fused_projection(f"{name}.projection.qkv", f"{key}.self_attn", "q", "k", "v")
    yield TensorMapping(f"{name}.attention_out.weight", (f"{key}.self_attn.o_proj.weight",))
    yield from _map_norm(f"{name}.mlp_norm", f"{key}.post_attention_layernorm")
    yield _map_fused_projection(f"{name}.gate_up", f"{key}.mlp", "gate", "up")
    yield TensorMapping(f"{name}.down.weight", (f"{key}.mlp.down_proj.weight",))
