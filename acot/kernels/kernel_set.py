"""The kernel interface. `KernelSet` is the torch reference, and subclasses override operations.

Shapes: N samples, B prefixes, S tokens, T keys, W width, H query heads, K key-value heads, d head size.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from acot.backbones.spec import Activation

KeysValues = tuple[Tensor, Tensor]
Gate = Any  # A norm's factor on the residual update, or None. Opaque to other kernel sets.


class KernelSet:
    """An RMS `norm` is called with (tokens, condition), and returns the normalized tokens and the gate."""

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
        """Norm, QKV and RoPE: queries [N, S, H, d], keys and values [N, S, K, d], and the gate.

        `rope` holds the cosines and sines, each [N, S, 1, d]. Feature j rotates with feature j + d/2.
        """
        (normed, gate), (cos, sin) = norm(tokens, condition), rope
        heads = torch.unflatten(linear(normed), -1, (query_heads + 2 * kv_heads, -1))
        positional, values = heads.split_with_sizes([query_heads + kv_heads, kv_heads], 2)
        upcast = positional.float()
        rotated = torch.addcmul(upcast * cos, upcast.roll(heads.shape[-1] // 2, -1), sin).to(heads.dtype)
        queries, keys = rotated.split_with_sizes([query_heads, kv_heads], 2)
        return queries, keys, values, gate

    def project_gated(
        self, tokens: Tensor, norm: nn.Module, condition: Any, linear: nn.Module, activation: Activation
    ) -> tuple[Tensor, Gate]:
        """Norm and a gated linear unit, whose `linear` gives the activated half first."""
        normed, gate = norm(tokens, condition)
        gating, up = linear(normed).chunk(2, -1)
        return self.apply_activation(gating, activation) * up, gate

    def project_layer_normed(
        self,
        tokens: Tensor,
        norm: nn.LayerNorm,
        linears: Sequence[nn.Module],
        activation: Activation | None = None,
    ) -> Sequence[Tensor]:
        """Layer norm, then each of `linears` and the activation."""
        normed = norm(tokens)
        outputs = [linear(normed) for linear in linears]
        return [self.apply_activation(output, activation) for output in outputs] if activation else outputs

    def add_linear(self, tokens: Tensor, inputs: Tensor, linear: nn.Module, gate: Gate = None) -> Tensor:
        """The residual update, `tokens + gate * linear(inputs)`."""
        update = linear(inputs)
        return tokens + update if gate is None else torch.addcmul(tokens, update, gate)

    def apply_norm(self, tokens: Tensor, norm: nn.Module, condition: Any) -> Tensor:
        return norm(tokens, condition)[0]

    def apply_activation(self, values: Tensor, activation: Activation) -> Tensor:
        if activation == "gelu":
            return functional.gelu(values, approximate="tanh")
        return functional.silu(values)

    def compute_attention(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """From queries [N, heads, S, d], and keys and values [N, heads, T, d], to [N, heads, S, d]."""
        return functional.scaled_dot_product_attention(queries, keys, values, mask)

    def attend_grouped(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor,
        prefix_cache: KeysValues | None = None,
    ) -> Tensor:
        """From queries [N, S, H, d], and keys and values [N, *, K, d], to [N, S, H, d].

        `prefix_cache` [B, *, K, d] precedes the keys and values. Each of its entries serves N / B consecutive
        samples. `mask` [N, 1, 1 or S * H / K, T] is added to the scores, and covers both.

        The query heads that share a key head are stacked as rows. With `enable_gqa` and a mask, CUDA would
        select the kernel that holds every attention weight in memory.
        """
        stacked = torch.unflatten(queries, 2, (keys.shape[2], -1)).permute(0, 2, 3, 1, 4)
        group_size, stacked = stacked.shape[2], stacked.flatten(2, 3)  # [N, K, group_size * S, d]
        if mask.dtype != queries.dtype:  # CUDA's kernel rejects mixed types.
            mask = mask.to(queries.dtype)
        if prefix_cache is not None and prefix_cache[0].shape[0] != queries.shape[0]:
            attended = _attend_shared_prefix(stacked, keys, values, mask, prefix_cache)
        else:
            if prefix_cache is not None:
                keys, values = torch.cat([prefix_cache[0], keys], 1), torch.cat([prefix_cache[1], values], 1)
            attended = self.attend_stacked(stacked, keys.transpose(1, 2), values.transpose(1, 2), mask)
        return torch.unflatten(attended, 2, (group_size, -1)).permute(0, 3, 1, 2, 4).flatten(2, 3)

    def attend_stacked(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """The attention inside `attend_grouped`: many queries per key head, and an additive mask."""
        return self.compute_attention(queries, keys, values, mask)


class MatmulAttentionKernels(KernelSet):
    """For compiled training. With a mask and heads of 256 features, CUDA's fused attention is slow."""

    def attend_stacked(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        scores = (queries @ keys.mT).float() * queries.shape[-1] ** -0.5 + mask
        return scores.softmax(-1).to(values.dtype) @ values


def _attend_shared_prefix(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, prefix_cache: KeysValues
) -> Tensor:
    """One softmax over two key segments, so that `prefix_cache` is not copied for each sample."""
    prefix_count, prefix_length = prefix_cache[0].shape[:2]
    row_count, scale = queries.shape[2], queries.shape[-1] ** -0.5

    def compute_prefix_matmul(rows: Tensor, matrix: Tensor) -> Tensor:
        """[N, K, rows, a] by [B, K, a, b]"""
        folded = torch.unflatten(rows, 0, (prefix_count, -1)).transpose(1, 2).flatten(2, 3)
        return torch.unflatten(folded @ matrix, 2, (-1, row_count)).transpose(1, 2).flatten(0, 1)

    prefix_scores = compute_prefix_matmul(queries, prefix_cache[0].permute(0, 2, 3, 1)).float() * scale
    prefix_scores = prefix_scores + mask[..., :prefix_length]
    suffix_scores = (queries @ keys.permute(0, 2, 3, 1)).float() * scale + mask[..., prefix_length:]
    # Concatenated scores would have an odd row stride, for which cuBLAS has only slow kernels.
    max_score = torch.maximum(
        prefix_scores.amax(-1, keepdim=True), suffix_scores.amax(-1, keepdim=True)
    ).detach()
    prefix_weights, suffix_weights = (prefix_scores - max_score).exp(), (suffix_scores - max_score).exp()
    total = prefix_weights.sum(-1, keepdim=True) + suffix_weights.sum(-1, keepdim=True)
    attended = compute_prefix_matmul(
        (prefix_weights / total).to(values.dtype), prefix_cache[1].transpose(1, 2)
    )
    return attended + (suffix_weights / total).to(values.dtype) @ values.transpose(1, 2)


TORCH_KERNELS = KernelSet()


def set_kernels(network: nn.Module, kernels: KernelSet) -> None:
    for module in network.modules():
        if hasattr(module, "kernels"):
            module.kernels = kernels  # type: ignore[assignment]
