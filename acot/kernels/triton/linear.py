"""A matmul fused with the surrounding elementwise operations.

With few rows, launch overhead and weight loads dominate a layer's time, and this kernel also does the matmul.
With many rows, cuBLAS is faster, so the kernel receives the matmul's result and applies only the epilogue.

An RMS norm needs no kernel. The preceding residual update also writes the tokens times the norm's scale, and
their sums of squares. The following matmul divides its result by the RMS, and adds `shift @ weight.T`.

Shapes: M rows, K inputs, N outputs, P flow times, d head size.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from acot.kernels.triton.launch import GpuTarget, launch_kernel, prefetch_slice, wait_for_predecessor
from acot.kernels.triton.norm import load_table_rows

# "store": an optional activation. "residual": residual + gate * matmul. "gated": activation(first half) *
# second half. "heads": RoPE on the queries and keys, and a tensor each for queries, keys and values.
Epilogue = Literal["store", "residual", "gated", "heads"]


class LinearConfig(NamedTuple):
    block_rows: int
    block_columns: int
    block_inputs: int = 0  # The tile size along K, per split. With 0, cuBLAS does the matmul.
    splits: int = 1  # Split-K across a program's warps, which a small tile would otherwise leave idle
    warps: int = 4
    stages: int = 1


class Operands(NamedTuple):
    """Tables [P, *] have a row for each flow time i / (P - 1), or without `time` one row."""

    inputs: Tensor  # [M, K], or the matmul's result [M, N] if there is no weight
    weight: Tensor | None = None  # [N, K]
    bias: Tensor | None = None  # [N], or with `input_squares` a table [P, N]
    input_squares: Tensor | None = None  # [M, partials], which sum to the mean square that normalizes a row.
    time: Tensor | None = None  # Each value serves the same number of consecutive rows.
    residual: Tensor | None = None  # [M, N]
    gate: Tensor | None = None  # [P, N]
    next_scale: Tensor | None = None  # [P, N], of the norm that follows a residual update
    cos: Tensor | None = None  # [M, d]
    sin: Tensor | None = None
    prefetched: Tensor | None = None  # The next weights, to prefetch into L2


@triton.jit
def _apply_activation(values: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu":  # (1 + tanh(u)) / 2 is sigmoid(2u).
        values *= tl.sigmoid(values * (1.5957691216 + 0.0713548163 * values * values))
    elif ACTIVATION == "silu":
        values *= tl.sigmoid(values)
    return values


@triton.jit
def _load_chunk(
    pointers: tl.tensor, offsets: tl.tensor, mask: tl.tensor, K: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    if K % CHUNK:
        mask &= offsets < K
    pointers, mask = tl.broadcast(pointers + offsets, mask)
    return tl.load(pointers, mask, 0)


@triton.jit
def _store_halves(
    pointers: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(pointers, first, mask)
    tl.store(pointers + HALF, second, mask)


@triton.jit(
    do_not_specialize=["row_count", "rows_per_time", "steps", "prefetch_bytes"],
    do_not_specialize_on_alignment=["time"],
)
def compute_linear_kernel(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    input_squares: tl.tensor,
    time: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    next_scale: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    prefetched: tl.tensor,
    output: tl.tensor,
    second_output: tl.tensor,
    third_output: tl.tensor,
    row_count: tl.tensor,
    rows_per_time: tl.tensor,
    steps: tl.tensor,
    prefetch_bytes: tl.tensor,
    epsilon: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    PARTIAL_COUNT: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    BP: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The paired epilogues combine column j of each GROUP with column j + GROUP / 2."""
    IS_PAIRED: tl.constexpr = EPILOGUE == "gated" or EPILOGUE == "heads"
    HALF: tl.constexpr = GROUP // 2
    CHUNK: tl.constexpr = SPLITS * BK
    if prefetched is not None:
        prefetch_slice(prefetched, prefetch_bytes, PDL)

    row_indices = tl.program_id(0) * BM + tl.arange(0, BM)
    row_mask, rows = row_indices[:, None] < row_count, row_indices[:, None].to(tl.int64)
    if IS_PAIRED:  # The tile's adjacent columns are a pair.
        TILES_PER_GROUP: tl.constexpr = (GROUP + BN - 1) // BN
        group = tl.program_id(1) // TILES_PER_GROUP
        first_pair = tl.program_id(1) % TILES_PER_GROUP * (BN // 2)
        pairs = first_pair + tl.arange(0, BN // 2)[None, :]
        column_pairs = first_pair + tl.arange(0, BN)[None, :] // 2
        columns = group * GROUP + column_pairs + tl.arange(0, BN)[None, :] % 2 * HALF
        column_mask, mask = column_pairs < HALF, row_mask & (pairs < HALF)
    else:
        columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
        column_mask = columns < N
        mask = row_mask & column_mask

    # Constants load first, so that their latency overlaps the predecessor.
    if weight is not None:
        input_offsets, weight_offsets = tl.arange(0, BK)[None, :], tl.arange(0, BK)[:, None]
        if SPLITS > 1:
            split_offsets = tl.arange(0, SPLITS)[:, None, None] * BK
            input_offsets, weight_offsets = split_offsets + input_offsets, split_offsets + weight_offsets
        if K <= CHUNK:
            tile = _load_chunk(weight + columns * K, weight_offsets, column_mask, K, CHUNK)
    table_offsets = group * GROUP + pairs if IS_PAIRED else columns
    table_mask = pairs < HALF if IS_PAIRED else column_mask
    if time is not None:
        table_rows = load_table_rows(time, tl.minimum(row_indices, row_count - 1), rows_per_time, steps)
        table_offsets = table_rows[:, None] * N + table_offsets
    if bias is not None:
        biases = tl.load(bias + table_offsets, table_mask)
        if IS_PAIRED:
            biases = tl.interleave(biases, tl.load(bias + table_offsets + HALF, table_mask))
    if gate is not None:
        gates = tl.load(gate + table_offsets, table_mask)
    if next_scale is not None:
        next_scales = tl.load(next_scale + table_offsets, table_mask)
    if EPILOGUE == "heads":  # The second half of the sines has the positive sign.
        cosines = tl.load(cos + rows * GROUP + HALF + pairs, mask)
        sines = tl.load(sin + rows * GROUP + HALF + pairs, mask)

    wait_for_predecessor(PDL)
    if input_squares is not None:
        partial_indices = tl.arange(0, BP)[None, :]
        squares = tl.load(
            input_squares + rows * PARTIAL_COUNT + partial_indices,
            row_mask & (partial_indices < PARTIAL_COUNT),
            0,
        )
    if residual is not None:
        residuals = tl.load(residual + rows * N + columns, mask, 0)
    if weight is None:
        if IS_PAIRED:
            halves = inputs + rows * N + group * GROUP + pairs
            accumulator = tl.interleave(tl.load(halves, mask, 0), tl.load(halves + HALF, mask, 0)).to(
                tl.float32
            )
        else:
            accumulator = tl.load(inputs + rows * N + columns, mask, 0).to(tl.float32)
    else:
        if K <= CHUNK:
            accumulator = tl.dot(_load_chunk(inputs + rows * K, input_offsets, row_mask, K, CHUNK), tile)
        else:
            accumulator = tl.zeros((BM, BN), tl.float32)
            if SPLITS > 1:
                accumulator = tl.zeros((SPLITS, BM, BN), tl.float32)
            for start in range(0, K, CHUNK):
                chunk = _load_chunk(inputs + rows * K, start + input_offsets, row_mask, K, CHUNK)
                tile = _load_chunk(weight + columns * K, start + weight_offsets, column_mask, K, CHUNK)
                accumulator = tl.dot(chunk, tile, accumulator)
        if SPLITS > 1:
            accumulator = tl.sum(accumulator, 0)
    if input_squares is not None:
        accumulator *= tl.rsqrt(tl.sum(squares, 1) + epsilon)[:, None]
    if bias is not None:
        accumulator += biases

    if EPILOGUE == "store":
        tl.store(output + rows * N + columns, _apply_activation(accumulator, ACTIVATION), mask)
    elif EPILOGUE == "residual":
        if gate is not None:
            accumulator *= gates
        accumulator = tl.where(mask, residuals + accumulator, 0)
        tl.store(output + rows * N + columns, accumulator, mask)
        if next_scale is not None:
            tl.store(second_output + rows * N + columns, accumulator * next_scales, mask)
            partial_pointers = third_output + row_indices * tl.num_programs(1) + tl.program_id(1)
            tl.store(partial_pointers, tl.sum(accumulator * accumulator, 1) / N, row_indices < row_count)
    else:
        first, second = tl.split(tl.reshape(accumulator, (BM, BN // 2, 2)))
        if EPILOGUE == "gated":
            tl.store(output + rows * HALF + pairs, _apply_activation(first, ACTIVATION) * second, mask)
        else:
            KV_HEADS: tl.constexpr = (N // GROUP - QUERY_HEADS) // 2
            if group < QUERY_HEADS + KV_HEADS:
                first, second = first * cosines - second * sines, second * cosines + first * sines
            if group < QUERY_HEADS:
                _store_halves(
                    output + (rows * QUERY_HEADS + group) * GROUP + pairs, first, second, mask, HALF
                )
            else:
                heads = tl.where(group < QUERY_HEADS + KV_HEADS, second_output, third_output)
                heads += (group - QUERY_HEADS) % KV_HEADS * GROUP
                _store_halves(heads + rows * (KV_HEADS * GROUP) + pairs, first, second, mask, HALF)


def run_linear(
    epilogue: Epilogue,
    operands: Operands,
    outputs: Sequence[Tensor],
    config: LinearConfig,
    target: GpuTarget,
    activation: str | None = None,
    epsilon: float = 0.0,
) -> None:
    """Fill `outputs`. Every tensor is contiguous.

    "heads" has three outputs [..., heads, d]. "residual" with `next_scale` also has three: the tokens, the
    scaled tokens, and `input_squares` for the next call, with a partial sum for each block of columns.
    """
    inputs, weight, squares = operands.inputs, operands.weight, operands.input_squares
    row_count = inputs.numel() // inputs.shape[-1]
    column_count = inputs.shape[-1] if weight is None else len(weight)
    group_size = outputs[0].shape[-1] if epilogue == "heads" else column_count
    table = operands.gate if squares is None else operands.bias
    time = None if table is None else operands.time
    partial_count = 1 if squares is None else squares.shape[1]
    launch_kernel(
        compute_linear_kernel,
        (
            triton.cdiv(row_count, config.block_rows),
            column_count // group_size * triton.cdiv(group_size, config.block_columns),
        ),
        target,
        *operands._replace(time=time),
        *(*outputs, None, None)[:3],
        row_count,
        1 if time is None else row_count // time.numel(),
        0 if table is None else len(table) - 1,
        0 if operands.prefetched is None else operands.prefetched.nbytes,
        epsilon,
        N=column_count,
        K=inputs.shape[-1],
        GROUP=group_size,
        QUERY_HEADS=outputs[0].shape[-2] if epilogue == "heads" else 0,
        PARTIAL_COUNT=partial_count,
        EPILOGUE=epilogue,
        ACTIVATION=activation,
        BM=config.block_rows,
        BN=config.block_columns,
        BK=config.block_inputs,
        BP=triton.next_power_of_2(partial_count),
        SPLITS=config.splits,
        num_warps=config.warps,
        num_stages=config.stages,
    )
