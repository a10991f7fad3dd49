"""The `KernelSet` that runs the result of `optimize_for_inference` on Triton kernels."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor, nn

from acot.inference.optimization import FoldedNorm
from acot.kernels.kernel_set import Activation, Gate, KernelSet, KeysValues, set_kernels
from acot.kernels.linear import DenseLinear, Fp8Linear
from acot.kernels.triton import tuning
from acot.kernels.triton.attention import run_attention
from acot.kernels.triton.launch import GpuTarget
from acot.kernels.triton.linear import Epilogue, LinearConfig, Operands, run_linear
from acot.kernels.triton.norm import NormTable, normalize_rows, quantize_rows
from acot.model.backbone import Backbone
from acot.model.expert import ActionExpert
from acot.model.network import Network
from acot.model.siglip import SiglipLayer
from acot.model.transformer import NORM_EPSILON, RmsNorm


def copy_with_triton_kernels(network: Network, dtype: torch.dtype, target: GpuTarget) -> Network:
    """A second module tree over the same weights, so that `network` stays usable while this one compiles."""
    shared_modules = [
        module
        for module in network.modules()
        if not any(hasattr(child, "kernels") for child in module.modules())
    ]
    fused = copy.deepcopy(network, {id(item): item for item in (*shared_modules, *network.parameters())})
    set_kernels(fused, TritonKernels(network, dtype, target))
    for module in fused.modules():
        if isinstance(module, ActionExpert):
            module.uses_static_cache = False  # The attention kernel reads the prefix cache without a copy.
    return fused


class _GateTable(NamedTuple):
    table: Tensor  # [flow times, W]
    time: Tensor


class _Prenormed(NamedTuple):
    """The next norm's partial results, which a residual update attaches to its output tensor."""

    norm: nn.Module
    scaled: Tensor  # The tokens times the norm's scale
    squares: Tensor


class TritonKernels(KernelSet):
    def __init__(self, network: Network, dtype: torch.dtype, target: GpuTarget) -> None:
        """`dtype` is the matmul dtype. The tables that the kernels read are built here, once."""
        self.dtype, self.target = dtype, target
        self._norms: dict[nn.Module, NormTable] = {
            module: _build_norm_table(module)
            for module in network.modules()
            if isinstance(module, RmsNorm | FoldedNorm | nn.LayerNorm)
        }
        # The following dicts are keyed by linear layer.
        self._stacked_qkv: dict[nn.Module, Any] = {}  # Keyed by the query projection
        self._next_norms: dict[nn.Module, nn.Module] = {}
        self._shift_biases: dict[nn.Module, Tensor] = {}
        self._prefetched_weights: dict[nn.Module, Tensor] = {}
        for module in network.modules():
            if isinstance(module, SiglipLayer):
                attention: Any = module.attention
                self._stacked_qkv[attention.query] = attention.query.stack_with(
                    attention.key, attention.value
                )
            elif isinstance(module, Backbone | ActionExpert):
                self._register_layers(list(module.layers))

    def _register_layers(self, layers: list[Any]) -> None:
        for layer, next_layer in pairwise(layers):
            self._next_norms[layer.down] = next_layer.projection.norm
        linears = []
        for layer in layers:
            self._next_norms[layer.attention_out] = layer.mlp_norm
            for norm, linear in (
                (layer.projection.norm, layer.projection.qkv),
                (layer.mlp_norm, layer.gate_up),
            ):
                if (shift := self._norms[norm].shift) is not None:
                    self._shift_biases[linear] = shift @ linear.weight.float().T
                    linears += [linear, layer.down if linear is layer.gate_up else layer.attention_out]
        self._prefetched_weights |= {
            linear: next_linear.weight for linear, next_linear in pairwise(linears + linears[:1])
        }

    def project_heads(
        self,
        tokens: Tensor,
        norm: nn.Module,
        condition: Any,
        linear: nn.Module,
        rope: tuple[Tensor, Tensor],
        query_heads: int,
        kv_heads: int,
    ) -> tuple[Tensor, Tensor, Tensor, Gate]:
        queries, keys, values = (
            tokens.new_empty(*tokens.shape[:2], heads, rope[0].shape[-1], dtype=self.dtype)
            for heads in (query_heads, kv_heads, kv_heads)
        )
        operands = Operands(tokens, time=condition, cos=rope[0], sin=rope[1])
        self._run_projection("heads", operands, norm, linear, (queries, keys, values))
        return queries, keys, values, self._get_gate(norm, condition)

    def project_gated(
        self, tokens: Tensor, norm: nn.Module, condition: Any, linear: Any, activation: Activation
    ) -> tuple[Tensor, Gate]:
        hidden = tokens.new_empty(*tokens.shape[:2], len(linear.weight) // 2, dtype=self.dtype)
        self._run_projection("gated", Operands(tokens, time=condition), norm, linear, [hidden], activation)
        return hidden, self._get_gate(norm, condition)

    def project_layer_normed(
        self, tokens: Tensor, norm: nn.LayerNorm, linears: Sequence[Any], activation: Activation | None = None
    ) -> Sequence[Tensor]:
        linear = self._stacked_qkv[linears[0]] if len(linears) > 1 else linears[0]
        output = tokens.new_empty(*tokens.shape[:2], len(linear.weight), dtype=self.dtype)
        output = self._run_projection("store", Operands(tokens), norm, linear, [output], activation)
        return output.split([len(part.weight) for part in linears], -1)

    def add_linear(self, tokens: Tensor, inputs: Tensor, linear: nn.Module, gate: Gate = None) -> Tensor:
        tokens, (table, time) = tokens.contiguous(), gate or (None, None)
        operands = Operands(inputs.contiguous(), time=time, residual=tokens, gate=table)
        operands, config = self._add_matmul("residual", operands, linear, tokens.shape[-1])
        outputs = [torch.empty_like(tokens)]
        if (norm := self._next_norms.get(linear)) is not None:
            partial_count = triton.cdiv(tokens.shape[-1], config.block_columns)
            outputs += [
                torch.empty_like(tokens, dtype=self.dtype),
                tokens.new_empty(tokens[..., 0].numel(), partial_count),
            ]
            outputs[0].prenormed = _Prenormed(norm, *outputs[1:])  # type: ignore[attr-defined]
            operands = operands._replace(next_scale=self._norms[norm].scale)
        run_linear("residual", operands, outputs, config, self.target)
        return outputs[0]

    def apply_norm(self, tokens: Tensor, norm: nn.Module, condition: Any) -> Tensor:
        return normalize_rows(tokens.contiguous(), self._norms[norm], condition, tokens.dtype, self.target)

    def attend_grouped(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor,
        prefix_cache: KeysValues | None = None,
    ) -> Tensor:
        (sample_count, token_count, heads, head_dim), kv_heads = queries.shape, keys.shape[2]
        config = tuning.select_attention_config(
            sample_count, token_count * heads // kv_heads, kv_heads, head_dim, self.target
        )
        return run_attention(queries, keys, values, mask.contiguous(), prefix_cache, config, self.target)

    def _get_gate(self, norm: nn.Module, time: Tensor) -> _GateTable | None:
        table = self._norms[norm].gate
        return None if table is None else _GateTable(table, time)

    def _run_projection(
        self,
        epilogue: Epilogue,
        operands: Operands,
        norm: nn.Module,
        linear: nn.Module,
        outputs: Sequence[Tensor],
        activation: Activation | None = None,
    ) -> Tensor:
        """Norm, matmul and epilogue, on the tokens in `operands.inputs`. Return the first output."""
        tokens, table = operands.inputs, self._norms[norm]
        prenormed: _Prenormed | None = getattr(tokens, "prenormed", None)
        if prenormed and prenormed.norm is norm:
            bias = self._shift_biases.get(linear)
            operands = operands._replace(inputs=prenormed.scaled, input_squares=prenormed.squares, bias=bias)
        else:
            normed = normalize_rows(tokens.contiguous(), table, operands.time, self.dtype, self.target)
            operands = operands._replace(inputs=normed)
        group_size = outputs[0].shape[-1] * (2 if epilogue == "gated" else 1)
        operands, config = self._add_matmul(epilogue, operands, linear, group_size)
        if epilogue == "store" and operands.weight is None and not activation:
            return operands.inputs
        run_linear(epilogue, operands, outputs, config, self.target, activation, table.epsilon)
        return outputs[0]

    def _add_matmul(
        self, epilogue: Epilogue, operands: Operands, linear: nn.Module, group_size: int
    ) -> tuple[Operands, LinearConfig]:
        """Pass the kernel the weights of `linear`, or the matmul's result where cuBLAS is faster."""
        inputs = operands.inputs.flatten(0, -2)
        if isinstance(linear, Fp8Linear):
            matmul_output = linear.apply_quantized(*quantize_rows(inputs, self.target))
        else:
            assert isinstance(linear, DenseLinear)
            column_count, input_count = linear.weight.shape
            config = tuning.select_linear_config(
                epilogue, len(inputs), column_count, input_count, self.target
            )
            if config:
                bias = operands.bias if linear.bias is None else linear.bias
                prefetched = self._prefetched_weights.get(linear)
                return operands._replace(weight=linear.weight, bias=bias, prefetched=prefetched), config
            matmul_output = linear(inputs)
        matmul_output = matmul_output.unflatten(0, operands.inputs.shape[:-1])
        return operands._replace(inputs=matmul_output), tuning.select_epilogue_config(group_size)


def _build_norm_table(norm: nn.Module) -> NormTable:
    if isinstance(norm, nn.LayerNorm):
        return NormTable(norm.weight[None], norm.bias[None], None, norm.eps, is_centered=True)
    if isinstance(norm, RmsNorm):
        return NormTable(1 + norm.scale[None], None, None, norm.epsilon)
    assert isinstance(norm, FoldedNorm)
    scale, shift, gate = (part.contiguous() for part in norm.table.chunk(3, -1))
    return NormTable(scale / scale.shape[-1] ** 0.5, shift, gate, NORM_EPSILON)
