"""Launch configurations from the shapes and the target. Autotuning would compile for minutes."""

import triton
from torch.torch_version import TorchVersion

from acot.kernels.triton.attention import AttentionConfig
from acot.kernels.triton.launch import GpuTarget
from acot.kernels.triton.linear import Epilogue, LinearConfig

ELEMENT_BYTES = 2
MAX_SMALL_TILE_ROWS, MAX_TRITON_MATMUL_ROWS = 32, 256
MIN_COLUMNS = 8 if TorchVersion(triton.__version__) >= "3.6" else 16  # The smallest N of `tl.dot`
SHARED_MEMORY_BYTES = 96 * 1024  # The budget per program. It fits on every GPU, and twice on Hopper.


def select_epilogue_config(group_size: int) -> LinearConfig:
    """The config for applying only the epilogue, after a cuBLAS matmul."""
    block_columns = min(triton.next_power_of_2(group_size), 1024)
    return LinearConfig(2048 // block_columns, block_columns)


def select_linear_config(
    epilogue: Epilogue, row_count: int, column_count: int, input_count: int, target: GpuTarget
) -> LinearConfig | None:
    """None if cuBLAS does the matmul. Tiles are narrow, so that every multiprocessor reads some weights."""
    if row_count > MAX_TRITON_MATMUL_ROWS:
        return None
    block_rows = 16 if row_count <= MAX_SMALL_TILE_ROWS else 64
    columns_per_sm = triton.cdiv(column_count * triton.cdiv(row_count, block_rows), target.sm_count)
    block_columns = min(
        max(triton.next_power_of_2(columns_per_sm), MIN_COLUMNS if block_rows == 16 else 16), 32
    )
    if block_rows == 64:
        return LinearConfig(block_rows, block_columns, 128, stages=4)
    block_inputs = max(triton.next_power_of_2(input_count), 64)
    if (block_rows + block_columns) * block_inputs * ELEMENT_BYTES <= SHARED_MEMORY_BYTES:
        return LinearConfig(block_rows, block_columns, block_inputs // 4, splits=4)
    return LinearConfig(block_rows, block_columns, 128, splits=4, stages=4 if block_columns < 32 else 3)


def select_attention_config(
    sample_count: int, row_count: int, kv_heads: int, head_dim: int, target: GpuTarget
) -> AttentionConfig:
    """`row_count` is the number of queries of one sample that share a key head."""
    block_keys = 64 if head_dim <= 128 or target.has_dependent_launch else 32  # Limited by shared memory
    program_count = sample_count * kv_heads * triton.cdiv(row_count, 16)
    if program_count > 2 * target.sm_count:
        return AttentionConfig(64, block_keys, stages=3 if target.has_dependent_launch else 2)
    if head_dim <= 64 or 2 * program_count > target.sm_count:  # Merging splits would cancel the speedup.
        return AttentionConfig(16, block_keys, stages=3 if head_dim <= 64 else 2)
    max_splits = min(triton.next_power_of_2(target.sm_count // program_count), 16)
    return AttentionConfig(16, block_keys, max_splits)
