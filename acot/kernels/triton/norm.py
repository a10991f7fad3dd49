"""Row-wise kernels: RMS and layer norms, and FP8 quantization.

Shapes: M rows, K features, P flow times.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from acot.kernels.triton.launch import GpuTarget, launch_kernel, wait_for_predecessor


class NormTable(NamedTuple):
    """A norm's constants. Row i is for the flow time i / (P - 1), and a norm without a condition has one."""

    scale: Tensor  # [P, K]
    shift: Tensor | None  # [P, K]
    gate: Tensor | None  # [P, K]
    epsilon: float
    is_centered: bool = False


@triton.jit
def load_table_rows(
    time: tl.tensor, rows: tl.tensor, rows_per_time: tl.tensor, steps: tl.tensor
) -> tl.tensor:
    """Each row's index in a `NormTable`."""
    indices = (tl.load(time + rows // rows_per_time) * steps + 0.5).to(tl.int32)
    return tl.minimum(tl.maximum(indices, 0), steps)


@triton.jit(do_not_specialize=["rows_per_time", "steps"], do_not_specialize_on_alignment=["time"])
def normalize_kernel(
    tokens: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    time: tl.tensor,
    output: tl.tensor,
    rows_per_time: tl.tensor,
    steps: tl.tensor,
    epsilon: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_CENTERED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, features = tl.program_id(0), tl.arange(0, BLOCK)
    mask, table_offsets = features < K, features
    if time is not None:
        table_offsets += load_table_rows(time, row, rows_per_time, steps) * K
    factors = tl.load(scale + table_offsets, mask)
    if shift is not None:
        shifts = tl.load(shift + table_offsets, mask)
    wait_for_predecessor(PDL)
    offsets = row.to(tl.int64) * K + features
    values = tl.load(tokens + offsets, mask, 0).to(tl.float32)
    if IS_CENTERED:
        values = tl.where(mask, values - tl.sum(values) / K, 0)
    values *= tl.rsqrt(tl.sum(values * values) / K + epsilon) * factors
    if shift is not None:
        values += shifts
    tl.store(output + offsets, values, mask)


def normalize_rows(
    tokens: Tensor, table: NormTable, time: Tensor | None, dtype: torch.dtype, target: GpuTarget
) -> Tensor:
    """Contiguous `tokens` [..., K] to `dtype`. `time` has one value per equal block of rows."""
    width, output = tokens.shape[-1], torch.empty_like(tokens, dtype=dtype)
    row_count, block = tokens.numel() // width, triton.next_power_of_2(width)
    launch_kernel(
        normalize_kernel,
        (row_count,),
        target,
        *(tokens, table.scale, table.shift, time, output),
        *(1 if time is None else row_count // time.numel(), len(table.scale) - 1, table.epsilon),
        K=width,
        BLOCK=block,
        IS_CENTERED=table.is_centered,
        num_warps=_count_warps(block),
    )
    return output


@triton.jit
def quantize_kernel(
    inputs: tl.tensor,
    quantized: tl.tensor,
    scales: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    MAX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, features = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    wait_for_predecessor(PDL)
    values = tl.load(inputs + row * K + features, features < K, 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)) / MAX, 1e-30)
    tl.store(scales + row, scale)
    tl.store(quantized + row * K + features, values * (1 / scale), features < K)


def quantize_rows(inputs: Tensor, target: GpuTarget) -> tuple[Tensor, Tensor]:
    """Contiguous [M, K] to FP8 [M, K] and float32 scales [M, 1]."""
    (row_count, width), block = inputs.shape, triton.next_power_of_2(inputs.shape[1])
    quantized = torch.empty_like(inputs, dtype=torch.float8_e4m3fn)
    scales = inputs.new_empty(row_count, 1, dtype=torch.float32)
    launch_kernel(
        quantize_kernel,
        (row_count,),
        target,
        *(inputs, quantized, scales),
        K=width,
        BLOCK=block,
        MAX=torch.finfo(quantized.dtype).max,
        num_warps=_count_warps(block),
    )
    return quantized, scales


def _count_warps(block: int) -> int:
    return min(max(block // 512, 1), 16)
