"""The transformer layer of the language model, the EAR and the action head.

Shapes: B batch, S tokens, T keys, W width, K key-value heads, d head size.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from acot.config import ModelConfig
from acot.kernels.kernel_set import TORCH_KERNELS, Gate, KeysValues

NORM_EPSILON = 1e-6


class RotaryEmbedding(NamedTuple):
    """RoPE factors, each [B, S, 1, d]. The first half of `sin` is negated."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def from_positions(cls, positions: Tensor, config: ModelConfig) -> "RotaryEmbedding":
        exponents = torch.arange(0, config.head_dim, 2, device=positions.device) / config.head_dim
        angles = positions[:, :, None, None] / config.rope_base**exponents
        cos, sin = angles.cos(), angles.sin()
        return cls(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))


def build_attention_mask(visible: Tensor, config: ModelConfig) -> Tensor:
    """The additive mask for the boolean mask `visible` [B, S or 1, T]. All layers share it."""
    if visible.shape[1] > 1:  # For the query heads that `KernelSet.attend_grouped` stacks
        visible = visible.repeat(1, config.heads // config.kv_heads, 1)
    return torch.zeros_like(visible, dtype=torch.float32).masked_fill(~visible, -torch.inf)[:, None]


class RmsNorm(nn.Module):
    """RMS norm with a learned scale. It has the interface of `AdaptiveRmsNorm`, without condition or gate."""

    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.scale = nn.Parameter(torch.zeros(width))

    def forward(self, tokens: Tensor, condition: None = None) -> tuple[Tensor, None]:
        return functional.rms_norm(tokens, self.scale.shape, 1 + self.scale, self.epsilon), None


class AdaptiveRmsNorm(nn.Module):
    """RMS norm whose scale, shift and residual gate are conditioned on the flow time."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 3 * width)
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)
        # The gates start at 1. At 0, no gradient would reach a backbone that trains from scratch.
        nn.init.ones_(self.modulation.bias[2 * width :])

    def forward(self, tokens: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        scale, shift, gate = self.modulation(condition).chunk(3, -1)
        normed = functional.rms_norm(tokens, tokens.shape[-1:], eps=NORM_EPSILON)
        return torch.addcmul(shift, normed, 1 + scale), gate


class QkvProjection(nn.Module):
    """A norm, then the projection to queries, keys and values, each [B, S, heads, d]."""

    def __init__(self, config: ModelConfig, width: int, norm: nn.Module, query_heads: int) -> None:
        super().__init__()
        self.query_heads, self.kv_heads, self.kernels = query_heads, config.kv_heads, TORCH_KERNELS
        self.norm = norm
        self.qkv = nn.Linear(width, (query_heads + 2 * config.kv_heads) * config.head_dim, bias=False)

    def forward(
        self, tokens: Tensor, rope: RotaryEmbedding, condition: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Gate]:
        return self.kernels.project_heads(
            tokens, self.norm, condition, self.qkv, rope, self.query_heads, self.kv_heads
        )


class TransformerLayer(nn.Module):
    def __init__(
        self, config: ModelConfig, width: int, mlp_width: int, create_norm: Callable[[int], nn.Module]
    ) -> None:
        super().__init__()
        self.activation, self.kernels = config.backbone_spec.activation, TORCH_KERNELS
        self.projection = QkvProjection(config, width, create_norm(width), config.heads)
        self.attention_out = nn.Linear(config.heads * config.head_dim, width, bias=False)
        self.mlp_norm = create_norm(width)
        self.gate_up = nn.Linear(width, 2 * mlp_width, bias=False)
        self.down = nn.Linear(mlp_width, width, bias=False)

    def forward(
        self,
        tokens: Tensor,
        rope: RotaryEmbedding,
        mask: Tensor,
        *,
        condition: Tensor | None = None,
        prefix_cache: KeysValues | None = None,
        is_static_cache: bool = False,
        padding_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the updated tokens [B, S, W], and their keys and values [B, S, K, d].

        `prefix_cache` precedes the tokens' keys and values, and `mask` covers both.
        With `is_static_cache`, its last S positions are overwritten with the tokens' keys and values.
        Tokens in `padding_mask` [B, S] attend uniformly to all values, as in the paper's code.
        """
        kernels = self.kernels
        queries, keys, values, gate = self.projection(tokens, rope, condition)
        if prefix_cache is None:  # Views would keep the queries' memory alive as long as the cache.
            keys, values = keys.contiguous(), values.contiguous()
        if prefix_cache is not None and is_static_cache:
            prefix_cache[0][:, -tokens.shape[1] :] = keys
            prefix_cache[1][:, -tokens.shape[1] :] = values
            attended = kernels.attend_grouped(queries, *prefix_cache, mask)
        else:
            attended = kernels.attend_grouped(queries, keys, values, mask, prefix_cache)
        if padding_mask is not None:
            mean = values.mean(1, keepdim=True).repeat_interleave(queries.shape[2] // keys.shape[2], 2)
            attended = torch.where(padding_mask[:, :, None, None], mean, attended)
        tokens = kernels.add_linear(tokens, attended.flatten(2), self.attention_out, gate)
        hidden, gate = kernels.project_gated(tokens, self.mlp_norm, condition, self.gate_up, self.activation)
        return kernels.add_linear(tokens, hidden, self.down, gate), keys, values
