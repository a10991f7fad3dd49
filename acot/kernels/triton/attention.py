"""Grouped-query attention over a shared prefix and each sample's suffix, without concatenating the two.

An expert has too few queries to fill a GPU, so the keys may be split over programs, which a second kernel
merges. Shapes are those of `KernelSet.attend_grouped`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from acot.kernels.triton.launch import GpuTarget, launch_kernel, prefetch_slice, wait_for_predecessor


class AttentionConfig(NamedTuple):
    block_rows: int
    block_keys: int
    max_splits: int = 1  # Splits of the key axis. A power of two.
    warps: int = 4
    stages: int = 2


MAX_PREFETCH_BYTES = 2**21  # A larger batch's keys would displace the weights from L2.
_COUNT_ARGUMENTS = ["token_count", "prefix_length", "suffix_length", "samples_per_prefix", "blocks_per_split"]


@triton.jit(do_not_specialize=[*_COUNT_ARGUMENTS, "prefetch_bytes"])
def compute_attention_kernel(
    queries: tl.tensor,
    prefix_keys: tl.tensor,
    prefix_values: tl.tensor,
    suffix_keys: tl.tensor,
    suffix_values: tl.tensor,
    mask: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    token_count: tl.tensor,
    prefix_length: tl.tensor,
    suffix_length: tl.tensor,
    samples_per_prefix: tl.tensor,
    blocks_per_split: tl.tensor,
    prefetch_bytes: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    HAS_ROW_MASKS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (samples * row blocks, key heads, splits). With `log_sums`, `output` has a splits axis."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    prefetch_slice(prefix_keys, prefetch_bytes, PDL)
    prefetch_slice(prefix_values, prefetch_bytes, PDL)
    row_blocks = tl.cdiv(token_count * GROUP, BM)
    sample, kv_head, split = (tl.program_id(0) // row_blocks).to(tl.int64), tl.program_id(1), tl.program_id(2)
    rows, features = tl.program_id(0) % row_blocks * BM + tl.arange(0, BM), tl.arange(0, BD)[None, :]
    tokens = tl.minimum(rows // GROUP, token_count - 1)
    query_rows = (sample * token_count + tokens) * HEADS + kv_head * GROUP + rows % GROUP
    if HAS_ROW_MASKS:
        mask += (sample * GROUP * token_count + tokens[:, None]) * (prefix_length + suffix_length)
    else:
        mask += sample * (prefix_length + suffix_length)
    prefix_blocks = tl.cdiv(prefix_length, BN)
    end = tl.minimum((split + 1) * blocks_per_split, prefix_blocks + tl.cdiv(suffix_length, BN))

    wait_for_predecessor(PDL)
    query = tl.load(queries + query_rows[:, None] * D + features, features < D, 0)
    max_score, weight_sum = tl.full((BM,), -1e30, tl.float32), tl.zeros((BM,), tl.float32)
    accumulator = tl.zeros((BM, BD), tl.float32)
    for block in range(split * blocks_per_split, end):
        is_suffix = block >= prefix_blocks
        length = tl.where(is_suffix, suffix_length, prefix_length)
        key_indices = tl.where(is_suffix, block - prefix_blocks, block) * BN + tl.arange(0, BN)
        start = (tl.where(is_suffix, sample, sample // samples_per_prefix) * length * KV_HEADS + kv_head) * D
        offsets = key_indices[:, None] * (KV_HEADS * D) + features
        is_present = (key_indices[:, None] < length) & (features < D)
        key = tl.load(tl.where(is_suffix, suffix_keys, prefix_keys) + start + offsets, is_present, 0)
        value = tl.load(tl.where(is_suffix, suffix_values, prefix_values) + start + offsets, is_present, 0)
        bias = tl.load(
            mask + tl.where(is_suffix, prefix_length, 0) + key_indices[None, :],
            key_indices[None, :] < length,
            0,
        )
        scores = tl.dot(query, tl.trans(key)) * D**-0.5 + bias.to(tl.float32)
        scores = tl.where(key_indices[None, :] < length, scores, float("-inf"))
        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_max_score[:, None]), tl.exp(max_score - new_max_score)
        accumulator = tl.dot(weights.to(value.dtype), value, accumulator * decay[:, None])
        max_score, weight_sum = new_max_score, weight_sum * decay + tl.sum(weights, 1)

    weight_sum = tl.maximum(weight_sum, 1e-30)  # All keys may be masked.
    is_stored = rows < token_count * GROUP
    if log_sums is not None:
        query_rows = query_rows * tl.num_programs(2) + split
        tl.store(log_sums + query_rows, max_score + tl.log(weight_sum), is_stored)
    accumulator *= (1 / weight_sum)[:, None]
    tl.store(output + query_rows[:, None] * D + features, accumulator, is_stored[:, None] & (features < D))


@triton.jit(do_not_specialize=["split_count"])
def merge_splits_kernel(
    partials: tl.tensor,
    log_sums: tl.tensor,
    output: tl.tensor,
    split_count: tl.tensor,
    D: tl.constexpr,
    BS: tl.constexpr,
    BD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, splits, features = tl.program_id(0).to(tl.int64), tl.arange(0, BS), tl.arange(0, BD)
    wait_for_predecessor(PDL)
    offsets, is_present = row * split_count + splits, splits < split_count
    sums = tl.load(log_sums + offsets, is_present, float("-inf"))
    parts = tl.load(partials + offsets[:, None] * D + features, is_present[:, None] & (features < D), 0)
    weights = tl.exp(sums - tl.max(sums))
    tl.store(output + row * D + features, tl.sum(parts * weights[:, None], 0) / tl.sum(weights), features < D)


def run_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    prefix_cache: tuple[Tensor, Tensor] | None,
    config: AttentionConfig,
    target: GpuTarget,
) -> Tensor:
    """Every tensor is contiguous."""
    (sample_count, token_count, heads, head_dim), kv_heads = queries.shape, keys.shape[2]
    prefix = prefix_cache or (keys, values)
    prefix_length = prefix_cache[0].shape[1] if prefix_cache else 0
    block_count = sum(triton.cdiv(length, config.block_keys) for length in (prefix_length, keys.shape[1]))
    blocks_per_split = triton.cdiv(block_count, config.max_splits)
    split_count = triton.cdiv(block_count, blocks_per_split)
    output = partials = torch.empty_like(queries)
    log_sums, block_features = None, max(16, triton.next_power_of_2(head_dim))
    if split_count > 1:
        log_sums = queries.new_empty(*queries.shape[:3], split_count, dtype=torch.float32)
        partials = log_sums.new_empty(*log_sums.shape, head_dim)
    row_blocks = triton.cdiv(token_count * heads // kv_heads, config.block_rows)
    launch_kernel(
        compute_attention_kernel,
        (sample_count * row_blocks, kv_heads, split_count),
        target,
        *(queries, *prefix, keys, values, mask, partials, log_sums),
        *(token_count, prefix_length, keys.shape[1], sample_count // len(prefix[0]), blocks_per_split),
        prefix[0].nbytes if prefix_cache and prefix[0].nbytes <= MAX_PREFETCH_BYTES else 0,
        HEADS=heads,
        KV_HEADS=kv_heads,
        D=head_dim,
        HAS_ROW_MASKS=mask.shape[2] > 1,
        BM=config.block_rows,
        BN=config.block_keys,
        BD=block_features,
        num_warps=config.warps,
        num_stages=config.stages,
    )
    if split_count > 1:
        launch_kernel(
            merge_splits_kernel,
            (queries.numel() // head_dim,),
            target,
            *(partials, log_sums, output, split_count),
            D=head_dim,
            BS=config.max_splits,
            BD=block_features,
            num_warps=2 if head_dim > 64 else 1,
        )
    return output
