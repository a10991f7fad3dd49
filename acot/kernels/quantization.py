"""int8 weight quantization, with per-channel scales and a blockwise Hadamard transform.

In trained transformers a few input channels are outliers, which would use up the quantization range. So the
inputs are rotated in blocks by an orthogonal matrix that is its own inverse. Rotating the weight's columns
in the same way leaves the matmul's result unchanged.

Shapes: K inputs, N outputs.
"""

import math
from functools import cache, reduce

import torch
from torch import Tensor

INT8_MAX = 127
BLOCK_SIZES = (64, 16, 4, 1)
CHUNK_ELEMENTS = 2**19  # A chunk fits in the CPU's cache.


def get_hadamard_matrix(input_count: int) -> Tensor:
    """The matrix of the largest block size that divides `input_count`."""
    return _build_hadamard_matrix(next(size for size in BLOCK_SIZES if input_count % size == 0))


@cache
def _build_hadamard_matrix(size: int) -> Tensor:
    """Unlike Sylvester's, it has no row of ones, which would concentrate the inputs' mean in one channel."""
    base = 0.5 - torch.eye(4)
    return reduce(torch.kron, [base] * round(math.log(size, 4)), torch.ones(1, 1))


def quantize_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[N, K] to int8 [N, K] and float32 scales [N]. A round trip through `dequantize_int8` is exact."""
    quantized, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight))
    row_count = max(1, CHUNK_ELEMENTS // weight.shape[1])
    for chunk, quantized_chunk, chunk_scales in zip(
        weight.split(row_count), quantized.split(row_count), scales.split(row_count), strict=True
    ):
        rotated = _apply_hadamard_transform(chunk.float())
        # Rounded to bfloat16, so that the float32 errors of a round trip cannot change the scales.
        chunk_scales.copy_((rotated.abs().amax(1) / INT8_MAX).clamp_(min=1e-30).bfloat16())
        quantized_chunk.copy_(rotated.div_(chunk_scales[:, None]).round_())
    return quantized, scales


def dequantize_int8(quantized: Tensor, scales: Tensor) -> Tensor:
    return _apply_hadamard_transform(quantized.float()).mul_(scales[:, None])


def _apply_hadamard_transform(matrix: Tensor) -> Tensor:
    block = get_hadamard_matrix(matrix.shape[1])
    return (matrix.reshape(-1, len(block)) @ block).view(matrix.shape)
