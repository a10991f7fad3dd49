"""Kernels that are faster on x86 CPUs than torch's defaults.

Matmuls use the oneDNN operators that torch's compiler emits, on weights that are packed once.
Shapes: M rows, K inputs, N outputs.
"""

import math
import platform
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from acot.kernels import torch_compat
from acot.kernels.kernel_set import Activation, KernelSet

TYPICAL_ROW_COUNT = 256  # oneDNN's hint for choosing a weight layout. The matmul accepts any row count.
# Below these sizes, one call to torch's kernel is faster than several calls to faster kernels.
MIN_GELU_ELEMENTS = 2**12
MIN_ATTENTION_MULTIPLICATIONS = 2**21
# (1 + tanh(u)) / 2 is sigmoid(2u).
_GELU_SLOPE, _GELU_CUBIC = torch.tensor([(8 / math.pi) ** 0.5]), 0.044715 * (8 / math.pi) ** 0.5


def has_onednn(device: torch.device) -> bool:
    """False on Arm, where torch's default matmul already uses the platform's library."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return device.type == "cpu" and is_x86 and torch_compat.has_onednn_operators()


def has_bfloat16(device: torch.device) -> bool:
    """Whether `device` has native bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return has_onednn(device) and torch_compat.has_cpu_feature("avx512_bf16")


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    return has_onednn(device) and (dtype != torch.bfloat16 or torch_compat.has_onednn_bfloat16())


def pack_weight(weight: Tensor) -> Tensor:
    """Reorder a float32, bfloat16 or int8 `weight` [N, K] into oneDNN's layout."""
    return torch_compat.pack_onednn_weight(weight, TYPICAL_ROW_COUNT)


@cache
def detect_zero_point() -> int:
    """The midpoint of the uint8 range that quantized inputs may use.

    Without VNNI, pairs of products are accumulated in 16 bits, so inputs are limited to 7 bits.
    """
    inputs = torch.full((16, 64), 255, dtype=torch.uint8)
    weight = torch.full((64, 64), 127, dtype=torch.int8)
    outputs = torch_compat.apply_int8_linear(inputs, 0, pack_weight(weight), torch.ones(64), torch.float32)
    return 128 if (outputs == 255 * 127 * 64).all() else 64


def apply_gelu(values: Tensor) -> Tensor:
    """The tanh approximation. Per element, torch's CPU kernel is slower than a 2,048-wide int8 matmul."""
    if values.dtype == torch.bfloat16:  # The exact GELU has a fast kernel, and differs by less than 5e-4.
        return functional.gelu(values.contiguous())
    if values.numel() < MIN_GELU_ELEMENTS:
        return functional.gelu(values, approximate="tanh")
    inner = torch.addcmul(_GELU_SLOPE, values, values, value=_GELU_CUBIC)
    return inner.mul_(values).sigmoid_().mul_(values)


def attend_with_matmuls(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """Replaces `scaled_dot_product_attention`, whose fused kernel uses oneDNN only on CPUs with AMX."""
    _, heads, query_count, head_dim = queries.shape
    is_float32 = queries.dtype == torch.float32
    is_small = heads * query_count * head_dim * keys.shape[2] < MIN_ATTENTION_MULTIPLICATIONS
    # In float32, batched matmuls do not use oneDNN, so only a single head benefits.
    if is_small or (is_float32 and heads > 1):
        return functional.scaled_dot_product_attention(queries, keys, values, mask)

    keys, values = keys.contiguous(), values.contiguous()  # oneDNN is fast only on contiguous matrices.

    def compute_matmul(left: Tensor, right: Tensor) -> Tensor:
        """`left @ right.mT`"""
        return torch_compat.apply_packed_linear(left, right[0]) if is_float32 else left @ right.mT

    attended = []
    for index, scaled_queries in enumerate(queries * head_dim**-0.5):
        scores = compute_matmul(scaled_queries, keys[index])
        scores = scores if mask is None else scores.add_(mask[index])
        attended.append(compute_matmul(scores.softmax(-1), values[index].mT))
    return torch.stack(attended)


class OneDnnKernels(KernelSet):
    def __init__(self, dtype: torch.dtype) -> None:
        self._uses_fused_attention = dtype == torch.bfloat16 and torch_compat.has_cpu_feature("amx_tile")

    def apply_activation(self, values: Tensor, activation: Activation) -> Tensor:
        return apply_gelu(values) if activation == "gelu" else super().apply_activation(values, activation)

    def compute_attention(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        attend = super().compute_attention if self._uses_fused_attention else attend_with_matmuls
        return attend(queries, keys, values, mask)
