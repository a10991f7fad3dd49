"""Opens a SmolVLM2 checkpoint in `transformers` format as the weights of the smolvlm backbone."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from pydantic import AliasChoices, AliasPath, BaseModel, Field, ValidationError
from torch import Tensor

from acot.checkpoints.lazy_weights import (
    LazyTensor,
    PretrainedModel,
    find_shape_mismatches,
    format_mismatches,
)
from acot.codec.prompts import encode_image_template
from acot.codec.tokenizer import TOKENIZER_FILES, SubwordTokenizer
from acot.config import ModelConfig
from acot.config.fields import Count
from acot.errors import CheckpointError
from acot.interop.file_readers import open_tensor_file

CONFIG_FILE = "config.json"
VISION, LANGUAGE = "model.vision_model", "model.text_model"
LM_HEAD = "lm_head.weight"  # Unused, and absent if it is tied to the embedding
DOWNLOAD_HINT = "Copy or download the model again."

Shapes = dict[str, tuple[int, ...]]


# config.json omits values that equal the defaults of `transformers`, so these classes repeat the defaults.
class _VisionConfig(BaseModel):
    hidden_size: Count = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 16
    image_size: Count = 224
    patch_size: Count = 32
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: float = Field(1e-6, ge=1e-6, le=1e-6)


class _TextConfig(BaseModel):
    model_type: Literal["llama"] = "llama"
    vocab_size: Count = 32_000
    hidden_size: Count = 4096
    intermediate_size: Count = 11_008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: float = 1e-6
    # Release 5 of `transformers` moved both of these into rope_parameters.
    rope_theta: float = Field(
        10_000, validation_alias=AliasChoices(AliasPath("rope_parameters", "rope_theta"), "rope_theta")
    )
    rope_scaling: Literal["default", None] = Field(
        None, validation_alias=AliasChoices(AliasPath("rope_parameters", "rope_type"), "rope_scaling")
    )


class _Config(BaseModel):
    vision_config: _VisionConfig
    text_config: _TextConfig
    scale_factor: Count = 2


class _TensorMapping(NamedTuple):
    """The backbone's tensor `name` concatenates the source tensors on axis 0. If None, they are unused."""

    name: str | None
    source_shapes: Shapes


def is_smolvlm(directory: Path) -> bool:
    try:
        return json.loads((directory / CONFIG_FILE).read_bytes())["model_type"] == "smolvlm"
    except (OSError, ValueError, KeyError, TypeError):
        return False


def open_smolvlm(directory: Path, tokenizer_file: Path | None = None) -> PretrainedModel:
    """Open the backbone's weights. Training initializes the experts, the IAR and the AGP."""
    model_config = _read_config(directory / CONFIG_FILE)
    tokenizer = _read_tokenizer(tokenizer_file or directory / TOKENIZER_FILES["tokenizers"], model_config)
    tensors, mappings = (
        _open_tensors(directory),
        [*_map_vision_encoder(model_config), *_map_language_model(model_config)],
    )
    actual_shapes = {key: tensor.shape for key, tensor in tensors.items() if key != LM_HEAD}
    expected_shapes = {key: shape for mapping in mappings for key, shape in mapping.source_shapes.items()}
    if errors := find_shape_mismatches(actual_shapes, expected_shapes):
        raise CheckpointError(
            f"{directory}: the tensors do not match {CONFIG_FILE}. {DOWNLOAD_HINT}{format_mismatches(errors)}"
        )
    weights = {
        f"backbone.{name}": _convert_tensor(name, [tensors[key] for key in source_shapes])
        for name, source_shapes in mappings
        if name
    }
    return PretrainedModel(
        model_config.model_dump(exclude_unset=True), weights, tokenizer, is_trained_on_robot_data=False
    )


def _read_config(file: Path) -> ModelConfig:
    try:
        return ModelConfig(**_convert_config(_Config.model_validate_json(file.read_bytes())))
    except ValidationError as error:
        detail = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, detail["loc"])), detail["msg"]]))
        raise CheckpointError(
            f"{file}: {cause}. Start from SmolVLM2, or a model fine-tuned from it."
        ) from None


def _convert_config(config: _Config) -> dict[str, Any]:
    vision, text = config.vision_config, config.text_config
    grid = vision.image_size // vision.patch_size
    return {
        "backbone": "smolvlm",
        "vocabulary": text.vocab_size,
        "depth": text.num_hidden_layers,
        "heads": text.num_attention_heads,
        "kv_heads": text.num_key_value_heads or text.num_attention_heads,
        "head_dim": text.head_dim or text.hidden_size // text.num_attention_heads,
        "rope_base": text.rope_theta,
        "norm_epsilon": text.rms_norm_eps,
        "language_width": text.hidden_size,
        "language_mlp": text.intermediate_size,
        "image_size": grid * vision.patch_size,
        "position_grid": grid,
        "patch_size": vision.patch_size,
        "pixel_shuffle": config.scale_factor,
        "vision_depth": vision.num_hidden_layers,
        "vision_heads": vision.num_attention_heads,
        "vision_width": vision.hidden_size,
        "vision_mlp": vision.intermediate_size,
    }


def _read_tokenizer(file: Path, model_config: ModelConfig) -> SubwordTokenizer:
    if not file.is_file():
        raise CheckpointError(f"{file}: the tokenizer is missing. {DOWNLOAD_HINT}")
    tokenizer = SubwordTokenizer("tokenizers", file.read_bytes())
    try:
        encode_image_template(model_config, tokenizer)
        tokenizer.encode("a test")
    except Exception as error:  # Before release 1, `tokenizers` raises nothing more specific.
        raise CheckpointError(f"{file}: this is not SmolVLM2's tokenizer: {error} {DOWNLOAD_HINT}") from None
    if tokenizer.vocabulary_size > (model_config.vocabulary or 0):
        raise CheckpointError(
            f"{file}: it has {tokenizer.vocabulary_size} tokens, but the model has "
            f"{model_config.vocabulary}. {DOWNLOAD_HINT}"
        )
    return tokenizer


def _open_tensors(directory: Path) -> dict[str, LazyTensor]:
    if not (files := sorted(directory.glob("model*.safetensors"))):
        raise CheckpointError(f"{directory}: it contains no model.safetensors. {DOWNLOAD_HINT}")
    return {name: tensor for file in files for name, tensor in open_tensor_file(file).items()}


def _convert_tensor(name: str, parts: list[LazyTensor]) -> LazyTensor:
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    shape = (1, *shape) if name == "vision.positions" else shape
    return LazyTensor(shape, partial(_read_tensor, name, parts, shape))


def _read_tensor(name: str, parts: list[LazyTensor], shape: tuple[int, ...]) -> Tensor:
    tensor = parts[0].read() if len(parts) == 1 else torch.cat([part.read() for part in parts])
    # acot's RMS norm multiplies by 1 + scale, like Gemma's. Llama's multiplies by its weight.
    return tensor.float() - 1 if name.endswith(".scale") else tensor.view(shape)


def _map_weight_and_bias(name: str, source_name: str, *shape: int) -> Iterator[_TensorMapping]:
    yield _TensorMapping(f"vision.{name}.weight", {f"{VISION}.{source_name}.weight": shape})
    yield _TensorMapping(f"vision.{name}.bias", {f"{VISION}.{source_name}.bias": shape[:1]})


def _map_vision_encoder(model_config: ModelConfig) -> Iterator[_TensorMapping]:
    width, mlp, patch = model_config.vision_width, model_config.vision_mlp, model_config.patch_size
    yield from _map_weight_and_bias("patches", "embeddings.patch_embedding", width, 3, patch, patch)
    positions = ((model_config.image_size // patch) ** 2, width)
    yield _TensorMapping("vision.positions", {f"{VISION}.embeddings.position_embedding.weight": positions})
    for layer in range(model_config.vision_depth):
        for name, source_name, shape in (
            ("attention_norm", "layer_norm1", [width]),
            ("attention.query", "self_attn.q_proj", [width, width]),
            ("attention.key", "self_attn.k_proj", [width, width]),
            ("attention.value", "self_attn.v_proj", [width, width]),
            ("attention.out", "self_attn.out_proj", [width, width]),
            ("mlp_norm", "layer_norm2", [width]),
            ("up", "mlp.fc1", [mlp, width]),
            ("down", "mlp.fc2", [width, mlp]),
        ):
            yield from _map_weight_and_bias(
                f"layers.{layer}.{name}", f"encoder.layers.{layer}.{source_name}", *shape
            )
    yield from _map_weight_and_bias("norm", "post_layernorm", width)
    connector = (model_config.language_width, width * model_config.pixel_shuffle**2)
    yield _TensorMapping("vision.head.weight", {"model.connector.modality_projection.proj.weight": connector})


def _map_language_model(model_config: ModelConfig) -> Iterator[_TensorMapping]:
    width, mlp = model_config.language_width, model_config.language_mlp
    query_width, key_value_width = (
        model_config.heads * model_config.head_dim,
        model_config.kv_heads * model_config.head_dim,
    )
    yield _TensorMapping(
        "words.weight", {f"{LANGUAGE}.embed_tokens.weight": (model_config.vocabulary or 0, width)}
    )
    yield _TensorMapping(None, {f"{LANGUAGE}.norm.weight": (width,)})
    norm: Shapes = {"input_layernorm": (width,)}
    query: Shapes = {"self_attn.q_proj": (query_width, width)}
    key_value: Shapes = {
        "self_attn.k_proj": (key_value_width, width),
        "self_attn.v_proj": (key_value_width, width),
    }
    output_and_mlp: dict[str, Shapes] = {
        "attention_out.weight": {"self_attn.o_proj": (width, query_width)},
        "mlp_norm.scale": {"post_attention_layernorm": (width,)},
        "gate_up.weight": {"mlp.gate_proj": (mlp, width), "mlp.up_proj": (mlp, width)},
        "down.weight": {"mlp.down_proj": (width, mlp)},
    }

    def map_layer_tensor(name: str | None, layer: int, shapes: Shapes) -> _TensorMapping:
        prefix = f"{LANGUAGE}.layers.{layer}"
        return _TensorMapping(name, {f"{prefix}.{module}.weight": shape for module, shape in shapes.items()})

    projection = {"projection.norm.scale": norm, "projection.qkv.weight": query | key_value}
    last_layer = model_config.depth - 1
    for layer in range(last_layer):
        for name, shapes in (projection | output_and_mlp).items():
            yield map_layer_tensor(f"layers.{layer}.{name}", layer, shapes)
    # The last layer computes only its keys and values.
    yield map_layer_tensor("last_layer.norm.scale", last_layer, norm)
    yield map_layer_tensor("last_layer.qkv.weight", last_layer, key_value)
    for shapes in (query, *output_and_mlp.values()):
        yield map_layer_tensor(None, last_layer, shapes)
