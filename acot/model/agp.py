"""Action-guided prediction (AGP): the noisy actions attend to the reference and to the IAR's tokens.

This is the paper's variant. It has no residual connection, no norm and no position encoding.
"""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn

from acot.model.attention import Attention, TokenTransform

HEAD_COUNT = 4


class CrossAttention(nn.Module):
    def __init__(self, query_width: int, source_width: int, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(query_width, width)
        self.key_value = nn.Linear(source_width, 2 * width)
        self.attention = Attention(width, HEAD_COUNT)
        self.out = nn.Linear(width, width)

    def forward(self, queries: Tensor, source: Tensor) -> Tensor:
        return self.bind_source(source)(queries)

    def bind_source(self, source: Tensor) -> TokenTransform:
        attend = self.attention.bind_keys_values(*self.key_value(source).chunk(2, -1))
        return lambda queries: self.out(attend(self.query(queries)))


class PaperAgp(nn.Module):
    def __init__(self, width: int, guide_widths: Mapping[str, int]) -> None:
        """`guide_widths` has the key "explicit" (the EAR), "implicit" (the IAR), or both in that order."""
        super().__init__()
        # One cross-attention per guide. The attribute name is a checkpoint key.
        self.readers = nn.ModuleDict(
            {name: CrossAttention(width, guide_width, width) for name, guide_width in guide_widths.items()}
        )
        self.merges = nn.ModuleDict({name: nn.Linear(2 * width, width) for name in guide_widths})
        self.fusion: nn.Module
        if len(guide_widths) == 2:
            self.fusion = CrossAttention(2 * width, 2 * width, width)
        else:
            self.fusion = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))
        self._init_near_identity()

    @torch.no_grad()
    def _init_near_identity(self) -> None:
        """Without a residual connection, the default initialization would shrink and mix the action tokens.

        Orthogonal weights preserve a token's norm, and equal queries and keys make it attend to itself.
        """
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight)
                nn.init.zeros_(layer.bias)
        if isinstance(self.fusion, CrossAttention):
            query, attention = self.fusion.query.weight, self.fusion.attention
            self.fusion.key_value.weight[: len(query)] = query.mul_(2)
            attention.key.weight.copy_(attention.query.weight.mul_(2))

    def forward(self, actions: Tensor, guides: Mapping[str, Tensor]) -> Tensor:
        """Embedded noisy `actions` [B, H, width] and `guides` [B, *, guide width] to the head's tokens."""
        return self.bind_guides(guides)(actions)

    def bind_guides(self, guides: Mapping[str, Tensor]) -> TokenTransform:
        """`forward` for fixed `guides`, with everything that is constant across flow steps precomputed."""
        attention_by_guide = {
            name: cast(CrossAttention, module).bind_source(guides[name])
            for name, module in self.readers.items()
        }

        def apply_guides(actions: Tensor) -> Tensor:
            merged = [
                self.merges[name](torch.cat([actions, attend(actions)], -1))
                for name, attend in attention_by_guide.items()
            ]
            tokens = torch.cat(merged, -1)
            return self.fusion(tokens, tokens) if len(merged) == 2 else self.fusion(tokens)

        return apply_guides
