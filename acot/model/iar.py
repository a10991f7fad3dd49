"""The implicit action reasoner (IAR), which pools each backbone layer's keys and values into one token."""

import torch
from torch import Tensor, nn

from acot.config import ModelConfig
from acot.model.attention import compute_multihead_attention
from acot.model.backbone import PrefixCache

QUERY_COUNTS = {"downsample": 1, "query": 8, "pooling": 0}  # Learned queries per layer, by `model.iar`


class SharedProjections(nn.Module):
    """The attention weights that a group of consecutive layers shares."""

    def __init__(self, cache_width: int, inner_width: int, output_width: int) -> None:
        super().__init__()
        self.query = nn.Linear(cache_width, inner_width)
        self.key = nn.Linear(cache_width, inner_width)
        self.value = nn.Linear(cache_width, inner_width)
        self.out = nn.Linear(inner_width, output_width)


class ImplicitReasoner(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.heads = config.iar_heads or config.heads
        cache_width = config.kv_heads * config.head_dim  # All key-value heads, concatenated
        paper_head_dim = cache_width
        if config.iar == "downsample":
            paper_head_dim = max(1, cache_width // (2 * self.heads))
        inner_width = self.heads * (config.iar_head_dim or paper_head_dim)
        query_count = QUERY_COUNTS[config.iar]
        self.queries = (
            nn.Parameter(torch.randn(config.depth, query_count, cache_width)) if query_count else None
        )
        self.groups = nn.ModuleList(
            SharedProjections(cache_width, inner_width, config.head_width)
            for _ in range(0, config.depth, config.iar_group)
        )

    def forward(self, prefix: PrefixCache) -> Tensor:
        """One token per layer, [B, depth, head_width]."""
        mask = torch.ones_like(prefix.valid) if self.config.iar_reads_padding else prefix.valid
        depth, group_size = self.config.depth, self.config.iar_group
        # Layer-major, [depth, B, T, cache_width], so that each group's layers are one contiguous matrix
        keys, values = (torch.stack(layers).flatten(3) for layers in (prefix.keys, prefix.values))
        if self.queries is None:
            queries = (mask / mask.sum(1, keepdim=True))[:, None].to(keys.dtype) @ keys
        else:
            queries = self.queries[:, None].expand(-1, keys.shape[1], -1, -1)

        def project_layers(name: str, layers: Tensor) -> Tensor:
            parts = zip(self.groups, layers.split(group_size), strict=True)
            return torch.cat([getattr(group, name)(part) for group, part in parts])

        projected = (
            project_layers("query", queries),
            project_layers("key", keys),
            project_layers("value", values),
        )
        queries, keys, values = (part.flatten(0, 1) for part in projected)
        heads = compute_multihead_attention(queries, keys, values, self.heads, mask.repeat(depth, 1)).mean(1)
        # With learned queries, the paper's weights expect the heads' features interleaved.
        features = (heads if self.queries is None else heads.transpose(1, 2)).flatten(1)
        return project_layers("out", features.unflatten(0, (depth, -1))).transpose(0, 1)
