"""The tiny backbone's default vision encoder, which trains from scratch in minutes.

The instruction modulates the convolutions (FiLM), so a feature can detect the color that it names. A spatial
softmax converts each feature map to a position, which a small model would otherwise learn slowly.

Shapes: N images, D language width.
"""

import torch
from torch import Tensor, nn

from acot.config import ModelConfig

INVERSE_TEMPERATURE = 2.0


class KeypointEncoder(nn.Module):
    def __init__(self, config: ModelConfig, camera_count: int) -> None:
        super().__init__()
        width, self.token_count = config.vision_width, config.camera_tokens
        self.convolutions = nn.ModuleList(
            [nn.Conv2d(3, width, 4, stride=4, bias=False), nn.Conv2d(width, width, 3, padding=1, bias=False)]
        )
        self.cameras = nn.Embedding(camera_count, config.language_width)
        self.modulation = nn.Linear(config.language_width, 2 * width * len(self.convolutions))
        self.heatmaps = nn.Linear(width, config.keypoints, bias=False)
        # Image coordinates are camera-specific, so each camera has a separate output projection.
        self.to_tokens = nn.Linear(
            3 * config.keypoints, camera_count * self.token_count * config.language_width
        )
        self._init_color_filters()

    @torch.no_grad()
    def _init_color_filters(self) -> None:
        """Initialize filters that respond to a patch's mean color rather than to edges.

        With the default initialization the keypoints stay at the image center, where they get almost no
        gradient, and a run may end before they locate any object.
        """
        patch_weight, mixing_weight = (
            nn.init.kaiming_normal_(weight).mul_(0.25) for weight in self.convolutions.parameters()
        )
        patch_weight += 1.5 * torch.randn_like(patch_weight[:, :, :1, :1]) / patch_weight[0, 0].numel()
        mixing_weight[:, :, 1, 1] += nn.init.kaiming_normal_(torch.empty_like(mixing_weight[:, :, 1, 1]))

    def forward(self, pixels: Tensor, camera_indices: Tensor, pooled_prompt: Tensor) -> Tensor:
        """From pixels [N, 3, H, W] in [-1, 1], indices [N] and prompts [N, *, D] to [N, token_count, D]."""
        modulation = self.modulation(pooled_prompt.sum(1) + self.cameras(camera_indices))[:, :, None, None]
        terms = modulation.chunk(2 * len(self.convolutions), 1)
        features = pixels - pixels.mean((2, 3), keepdim=True)  # Suppresses the background
        for convolution, scale, shift in zip(self.convolutions, terms[::2], terms[1::2], strict=True):
            features = (convolution(features) * (1 + scale) + shift).relu_()

        logits = self.heatmaps(features.flatten(2).transpose(1, 2)).transpose(1, 2)  # [N, keypoints, cells]
        weights = (INVERSE_TEMPERATURE * logits).softmax(-1)
        axis = torch.linspace(-2, 2, features.shape[-1], device=pixels.device)
        positions = weights @ torch.cartesian_prod(axis, axis)
        sharpness = weights.square().sum(-1, keepdim=True).sqrt()  # Near 0 when the object is out of view
        tokens = self.to_tokens(torch.cat([positions, sharpness], -1).flatten(1))
        tokens = tokens.unflatten(1, (self.cameras.num_embeddings, self.token_count, -1))
        return tokens[torch.arange(camera_indices.shape[0], device=camera_indices.device), camera_indices]
