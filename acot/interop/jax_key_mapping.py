"""Maps acot's tensor names to paths in the JAX parameter tree of openpi and ACoT-VLA."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from acot.config import ModelConfig

VISION, LANGUAGE = "PaliGemma/img", "PaliGemma/llm"  # Path prefixes


class TensorMapping(NamedTuple):
    """acot's tensor `name` is `transform` of the source tensors at `paths`, indexed by `layer` if stacked."""

    name: str
    paths: tuple[str, ...]
    transform: Callable[..., Tensor] = lambda tensor: tensor
    layer: int | None = None

    def read(self, tree: Mapping[str, Tensor]) -> Tensor:
        return self.transform(
            *(tree[path] if self.layer is None else tree[path][self.layer] for path in self.paths)
        )


def iter_tensor_mappings(config: ModelConfig, *, head_suffix: str = "_2") -> Iterator[TensorMapping]:
    """Map every tensor of a network with the pi05 backbone. Without an EAR, the head's suffix is "_1"."""
    yield from _map_vision_encoder(config)
    yield TensorMapping("backbone.words.weight", (f"{LANGUAGE}/embedder/input_embedding",))  # Token embedding
    last_layer = config.depth - 1
    for layer in range(last_layer):
        yield from _map_layer(f"backbone.layers.{layer}", "", layer)
    yield from _map_norm("backbone.last_layer.norm", f"{LANGUAGE}/layers/pre_attention_norm", "", last_layer)
    yield TensorMapping(
        "backbone.last_layer.qkv.weight", (f"{LANGUAGE}/layers/attn/kv_einsum/w",), _stack_kernels, last_layer
    )
    yield from _map_expert(config, "head", head_suffix, "")
    if config.ear:
        yield from _map_expert(config, "ear", "_1", "coarse_")
    if config.iar != "none":
        yield from _map_iar(config)
    yield from _map_agp(config)


def _stack_kernels(*kernels: Tensor) -> Tensor:
    """Convert JAX kernels [..., in, out] into one torch weight [total outputs, in]."""
    return torch.cat([kernel.transpose(-1, -2).flatten(0, -2) for kernel in kernels])


def _map_linear(
    name: str, path: str, layer: int | None = None, transform: Callable[[Tensor], Tensor] = _stack_kernels
) -> Iterator[TensorMapping]:
    yield TensorMapping(f"{name}.weight", (f"{path}/kernel",), transform, layer)
    yield TensorMapping(f"{name}.bias", (f"{path}/bias",), torch.flatten, layer)


def _join_heads(kernel: Tensor) -> Tensor:
    return kernel.flatten(0, 1).T


def _map_attention(name: str, path: str, layer: int | None = None) -> Iterator[TensorMapping]:
    for part in ("query", "key", "value"):
        yield from _map_linear(f"{name}.{part}", f"{path}/{part}", layer, lambda kernel: kernel.flatten(1).T)
    yield from _map_linear(f"{name}.out", f"{path}/out", layer, _join_heads)


def _map_layer_norm(name: str, path: str, layer: int | None = None) -> Iterator[TensorMapping]:
    yield TensorMapping(f"{name}.weight", (f"{path}/scale",), layer=layer)
    yield TensorMapping(f"{name}.bias", (f"{path}/bias",), layer=layer)


def _map_vision_encoder(config: ModelConfig) -> Iterator[TensorMapping]:
    encoder, block = "backbone.vision", f"{VISION}/Transformer/encoderblock"
    yield from _map_linear(
        f"{encoder}.patches", f"{VISION}/embedding", None, lambda kernel: kernel.permute(3, 2, 0, 1)
    )
    yield TensorMapping(f"{encoder}.positions", (f"{VISION}/pos_embedding",))
    for layer in range(config.vision_depth):
        name = f"{encoder}.layers.{layer}"
        yield from _map_layer_norm(f"{name}.attention_norm", f"{block}/LayerNorm_0", layer)
        yield from _map_attention(f"{name}.attention", f"{block}/MultiHeadDotProductAttention_0", layer)
        yield from _map_layer_norm(f"{name}.mlp_norm", f"{block}/LayerNorm_1", layer)
        yield from _map_linear(f"{name}.up", f"{block}/MlpBlock_0/Dense_0", layer)
        yield from _map_linear(f"{name}.down", f"{block}/MlpBlock_0/Dense_1", layer)
    yield from _map_layer_norm(f"{encoder}.norm", f"{VISION}/Transformer/encoder_norm")
    yield from _map_linear(f"{encoder}.head", f"{VISION}/head")


def _map_norm(name: str, path: str, suffix: str, layer: int | None) -> Iterator[TensorMapping]:
    if suffix:
        yield from _map_linear(f"{name}.modulation", f"{path}{suffix}/Dense_0", layer)
    else:
        yield TensorMapping(f"{name}.scale", (f"{path}/scale",), layer=layer)


def _map_layer(name: str, suffix: str, layer: int) -> Iterator[TensorMapping]:
    layers = f"{LANGUAGE}/layers"
    query_path, key_value_path, output_path = (
        f"{layers}/attn/{part}_einsum{suffix}/w" for part in ("q", "kv", "attn_vec")
    )
    yield from _map_norm(f"{name}.projection.norm", f"{layers}/pre_attention_norm", suffix, layer)
    yield TensorMapping(f"{name}.projection.qkv.weight", (query_path, key_value_path), _stack_kernels, layer)
    yield TensorMapping(f"{name}.attention_out.weight", (output_path,), _join_heads, layer)
    yield from _map_norm(f"{name}.mlp_norm", f"{layers}/pre_ffw_norm", suffix, layer)
    yield TensorMapping(
        f"{name}.gate_up.weight", (f"{layers}/mlp{suffix}/gating_einsum",), _stack_kernels, layer
    )
    yield TensorMapping(f"{name}.down.weight", (f"{layers}/mlp{suffix}/linear",), _stack_kernels, layer)


def _map_expert(config: ModelConfig, name: str, suffix: str, prefix: str) -> Iterator[TensorMapping]:
    yield from _map_linear(f"{name}.embed", f"{prefix}action_in_proj")
    yield from _map_linear(f"{name}.time_mlp.0", f"{prefix}time_mlp_in")
    yield from _map_linear(f"{name}.time_mlp.2", f"{prefix}time_mlp_out")
    for layer in range(config.depth):
        yield from _map_layer(f"{name}.layers.{layer}", suffix, layer)
    yield from _map_norm(f"{name}.norm", f"{LANGUAGE}/final_norm", suffix, None)
    yield from _map_linear(f"{name}.out", f"{prefix}action_out_proj")


def _map_iar(config: ModelConfig) -> Iterator[TensorMapping]:
    path = "implicit_action_reasoner"
    if config.iar != "pooling":
        paths = tuple(f"{path}/query_params/{layer}" for layer in range(config.depth))
        yield TensorMapping("iar.queries", paths, lambda *queries: torch.stack(queries))
    for group in range(config.depth // config.iar_group):
        for part, abbreviation in (("query", "q"), ("key", "k"), ("value", "v"), ("out", "out")):
            yield from _map_linear(f"iar.groups.{group}.{part}", f"{path}/{abbreviation}_proj/{group}")


def _map_cross_attention(name: str, path: str) -> Iterator[TensorMapping]:
    yield from _map_linear(f"{name}.query", f"{path}/q_proj")
    yield from _map_linear(f"{name}.key_value", f"{path}/kv_proj")
    yield from _map_attention(f"{name}.attention", f"{path}/attn")
    yield from _map_linear(f"{name}.out", f"{path}/fc_out")


def _map_agp(config: ModelConfig) -> Iterator[TensorMapping]:
    readers = {"explicit": "explicit_action_reasoner"} if config.ear else {}
    readers |= {"implicit": "implicit_action_reasoner_interact"} if config.iar != "none" else {}
    fusion, has_both_reasoners = "action_reasoning_fusion", len(readers) == 2
    for reasoner, path in readers.items():
        yield from _map_cross_attention(f"agp.readers.{reasoner}", path)
        yield from _map_linear(
            f"agp.merges.{reasoner}",
            f"{reasoner}_action_reason_proj" if has_both_reasoners else f"{fusion}/fc1",
        )
    if has_both_reasoners:
        yield from _map_cross_attention("agp.fusion", fusion)
    elif readers:
        yield from _map_linear("agp.fusion.0", f"{fusion}/fc2")
        yield from _map_linear("agp.fusion.1", f"{fusion}/fc3")
