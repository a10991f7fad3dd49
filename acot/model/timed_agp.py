"""acot's variant of action-guided prediction (AGP). It is residual, and encodes each token's control step."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from acot.config import ModelConfig
from acot.model.attention import Attention, TokenTransform

HEAD_COUNT = 4


class TimedAgp(nn.Module):
    def __init__(self, config: ModelConfig, guide_widths: Mapping[str, int]) -> None:
        super().__init__()
        self.config, width = config, config.head_width
        self.sources = nn.ModuleDict({name: nn.Linear(size, width) for name, size in guide_widths.items()})
        # The attribute names `clock` and `alongside` are checkpoint keys, and cannot change.
        self.clock = nn.Linear(2 * HEAD_COUNT, width)  # Projects the sinusoidal timestep features
        self.attention = Attention(width, HEAD_COUNT)
        self.alongside = nn.Linear(width, width) if config.ear else None  # Projects the aligned reference
        # Zero initialization leaves the output of a pretrained head unchanged.
        for layer in filter(None, (self.attention.out, self.alongside)):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, actions: Tensor, guides: Mapping[str, Tensor]) -> Tensor:
        """Embedded noisy `actions` [B, H, width] and `guides` [B, *, guide width] to the head's tokens."""
        return self.bind_guides(guides)(actions)

    def bind_guides(self, guides: Mapping[str, Tensor]) -> TokenTransform:
        """`forward` for fixed `guides`, with everything that is constant across flow steps precomputed."""
        projected = {name: projection(guides[name]) for name, projection in self.sources.items()}
        device = next(iter(projected.values())).device
        timesteps = torch.arange(self.config.action_horizon, device=device)
        aligned_reference: Tensor | int = 0
        if self.alongside is not None:
            reference, stride = projected["explicit"], self.config.reference_stride
            waypoint_indices = torch.arange(reference.shape[1], device=device)
            # Interpolate the reference linearly at each action's timestep.
            positions = (timesteps / stride).clamp(max=reference.shape[1] - 1)
            weights = (1 - (positions[:, None] - waypoint_indices).abs()).clamp(min=0)
            aligned_reference = self.alongside(weights.to(reference.dtype) @ reference)
            projected["explicit"] = reference + self._embed_timesteps(waypoint_indices * stride)
        source, timestep_embeddings = torch.cat(list(projected.values()), 1), self._embed_timesteps(timesteps)
        attend = self.attention.bind_keys_values(source, source)
        return lambda actions: actions + aligned_reference + attend(actions + timestep_embeddings)

    def _embed_timesteps(self, timesteps: Tensor) -> Tensor:
        span = max(self.config.reference_horizon * self.config.reference_stride, self.config.action_horizon)
        frequencies = torch.pi / span * 2 ** torch.arange(HEAD_COUNT, device=timesteps.device)
        phases = timesteps[:, None] * frequencies
        return self.clock(torch.cat([phases.sin(), phases.cos()], -1))
