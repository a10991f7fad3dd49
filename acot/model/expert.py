"""The flow-matching transformer, of which the EAR and the action head are instances.

Shapes: B batch, S action tokens, T prefix tokens, A action dimensions, K key-value heads, d head size.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from acot.config import ModelConfig
from acot.kernels.kernel_set import TORCH_KERNELS
from acot.model import flow
from acot.model.backbone import PrefixCache
from acot.model.precision import Float32Linear
from acot.model.transformer import AdaptiveRmsNorm, RotaryEmbedding, TransformerLayer, build_attention_mask


class TimeMlp(nn.Sequential):
    """From flow times [...] to the adaptive norms' condition [..., width]."""

    def __init__(self, width: int) -> None:
        super().__init__(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.width = width

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(flow.compute_time_features(input, self.width))


class ActionExpert(nn.Module):
    def __init__(self, config: ModelConfig, width: int, mlp_width: int, action_dim: int) -> None:
        super().__init__()
        self.config, self.kernels = config, TORCH_KERNELS
        self.uses_static_cache = False  # Flow steps overwrite one KV cache in place, which autograd forbids.
        self.embed = Float32Linear(action_dim, width)
        self.time_mlp: nn.Module = TimeMlp(width)
        self.layers = nn.ModuleList(
            TransformerLayer(config, width, mlp_width, AdaptiveRmsNorm) for _ in range(config.depth)
        )
        self.norm = AdaptiveRmsNorm(width)
        self.out = Float32Linear(width, action_dim)

    def forward(self, tokens: Tensor, time: Tensor, prefix: PrefixCache) -> Tensor:
        """The prediction [B, S, A] for `tokens` [B, S, width], which derive from `embed`.

        `time` broadcasts to [B, S], so each token may have a different flow time.
        """
        return self.bind_prefix(prefix, tokens.shape[1])(tokens, time)

    def bind_prefix(self, prefix: PrefixCache, token_count: int) -> Callable[[Tensor, Tensor], Tensor]:
        """`forward` for a fixed `prefix`, with everything that is constant across flow steps precomputed."""
        positions = prefix.valid.sum(1, keepdim=True) + torch.arange(token_count, device=prefix.valid.device)
        rope = RotaryEmbedding.from_positions(positions, self.config)
        visible = functional.pad(prefix.valid, (0, token_count), value=True)[:, None]
        mask = build_attention_mask(visible, self.config).to(prefix.keys[0].dtype)
        caches = list(zip(prefix.keys, prefix.values, strict=True))
        is_static = self.uses_static_cache and prefix.keys[0].shape[0] == prefix.valid.shape[0]
        if is_static:
            caches = [(_pad_cache(key, token_count), _pad_cache(value, token_count)) for key, value in caches]

        def run_layers(tokens: Tensor, time: Tensor) -> Tensor:
            tokens, condition = tokens.float(), self.time_mlp(time)  # The residual stream stays in float32.
            for layer, cache in zip(self.layers, caches, strict=True):
                tokens = layer(
                    tokens, rope, mask, condition=condition, prefix_cache=cache, is_static_cache=is_static
                )[0]
            return self.out(self.kernels.apply_norm(tokens, self.norm, condition))

        return run_layers


def _pad_cache(cache: Tensor, token_count: int) -> Tensor:
    """[B, T, K, d] to [B, T + S, K, d], stored head-major because attention reads it in that order."""
    return functional.pad(cache.transpose(1, 2), (0, 0, 0, token_count)).contiguous().transpose(1, 2)
