"""Inference-only replacements for `nn.Linear`.

Shapes: M rows, K inputs, N outputs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from acot.kernels import cpu, quantization, torch_compat

SMALL_MATRIX_ELEMENTS = 2**19  # Up to this size, quantizing the inputs costs more than an int8 matmul saves.
FP8 = torch.float8_e4m3fn
MIN_ONEDNN_MULTIPLICATIONS = 2**20  # Below this, oneDNN's call overhead exceeds its speedup.
MAX_UNPACKED_COPY_ELEMENTS = 2**17  # A larger weight gets no second, unpacked copy for such small calls.


def create_linear(
    weight: Tensor, bias: Tensor | None, storage_dtype: torch.dtype, compute_dtype: torch.dtype
) -> nn.Module:
    """The fastest implementation on the device of `weight` [N, K]."""
    if storage_dtype == torch.int8:
        return Int8Linear(weight, bias, compute_dtype)
    if storage_dtype == torch.float32:
        compute_dtype = torch.float32
    bias = None if bias is None else bias.to(compute_dtype)
    if storage_dtype == FP8:
        return Fp8Linear(*quantize_fp8(weight), bias, compute_dtype)
    weight = weight.to(storage_dtype)
    if storage_dtype != compute_dtype and weight.numel() > SMALL_MATRIX_ELEMENTS:
        return UpcastLinear(weight, bias)
    linear_class = PackedLinear if cpu.has_onednn(weight.device) else DenseLinear
    return linear_class(weight.to(compute_dtype), bias)


class DenseLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs.to(self.weight.dtype), self.weight, self.bias)

    def stack_with(self, *linears: "DenseLinear") -> "DenseLinear":
        """One layer that concatenates the outputs of all. Their weights become views of its weight."""
        return DenseLinear(*(_stack_tensors([self, *linears], name) for name in ("weight", "bias")))


class Fp8Linear(nn.Module):
    """FP8 weights with per-channel scales. Inputs are quantized to FP8 with per-token scales."""

    def __init__(self, weight: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.scales, self.bias, self.dtype = weight, scales, bias, dtype

    def forward(self, inputs: Tensor) -> Tensor:
        return self.apply_quantized(*quantize_fp8(inputs.flatten(0, -2))).unflatten(0, inputs.shape[:-1])

    def apply_quantized(self, inputs: Tensor, scales: Tensor) -> Tensor:
        """From the results of `quantize_fp8` to [M, N]."""
        return torch_compat.apply_fp8_linear(inputs, scales, self.weight, self.scales, self.bias, self.dtype)

    def stack_with(self, *linears: "Fp8Linear") -> "Fp8Linear":
        weight, scales, bias = (
            _stack_tensors([self, *linears], name) for name in ("weight", "scales", "bias")
        )
        return Fp8Linear(weight, scales, bias, self.dtype)


def quantize_fp8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """[M, K] to FP8 [M, K] and float32 scales [M, 1]."""
    scales = (matrix.abs().amax(1, keepdim=True).float() / torch.finfo(FP8).max).clamp_(min=1e-30)
    return (matrix / scales).to(FP8), scales


def _stack_tensors(modules: Sequence[nn.Module], name: str) -> Tensor:
    tensors = [getattr(module, name) for module in modules]
    stacked = torch.cat(tensors)
    for module, view in zip(modules, stacked.split([len(tensor) for tensor in tensors]), strict=True):
        setattr(module, name, view)
    return stacked


class UpcastLinear(DenseLinear):
    """For bfloat16 weights on a CPU without bfloat16 instructions. It saves memory, but no time."""

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight.float(), self.bias)


class PackedLinear(nn.Module):
    """oneDNN's matmul on a packed weight."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed_weight, self.bias, self.dtype = cpu.pack_weight(weight), bias, weight.dtype
        has_copy = weight.dtype == torch.float32 and weight.numel() <= MAX_UNPACKED_COPY_ELEMENTS
        self.unpacked_weight = weight if has_copy else None
        self.min_packed_elements = MIN_ONEDNN_MULTIPLICATIONS // len(weight)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.dtype != self.dtype:
            inputs = inputs.to(self.dtype)
        if self.unpacked_weight is not None and inputs.numel() < self.min_packed_elements:
            return functional.linear(inputs, self.unpacked_weight, self.bias)
        return torch_compat.apply_packed_linear(inputs, self.packed_weight, self.bias)


class Int8Linear(nn.Module):
    """Inputs get the same Hadamard transform as the weight, and are quantized with per-token scales."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        quantized, self.scales = quantization.quantize_int8(weight)
        self.packed_weight, self.dtype = cpu.pack_weight(quantized), dtype
        self.zero_point = cpu.detect_zero_point()
        self.packed_hadamard = cpu.pack_weight(quantization.get_hadamard_matrix(weight.shape[1]).to(dtype))
        self.bias = None if bias is None else bias.to(dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        blocks = inputs.to(self.dtype).reshape(-1, self.packed_hadamard.shape[0])
        rotated = torch_compat.apply_packed_linear(blocks, self.packed_hadamard).view(-1, inputs.shape[-1])
        # One level of headroom, since bfloat16 may round the largest value up.
        scales = rotated.abs().amax(1, keepdim=True).div_(self.zero_point - 2).clamp_(min=1e-30)
        quantized = rotated.div_(scales).round_().to(torch.int8).view(torch.uint8).add_(self.zero_point)
        outputs = torch_compat.apply_int8_linear(
            quantized, self.zero_point, self.packed_weight, self.scales, self.dtype
        )
        if self.bias is None:
            outputs.mul_(scales)
        else:
            torch.addcmul(self.bias, outputs, scales, out=outputs)
        return outputs.view(*inputs.shape[:-1], -1)
