"""SigLIP, the vision encoder of the pretrained backbones, and its connector to the language model.

Shapes: N images, W vision width, D language width.
"""

import torch
from torch import Tensor, nn

from acot.config import ModelConfig
from acot.kernels.kernel_set import TORCH_KERNELS
from acot.model.attention import Attention, compute_multihead_attention
from acot.model.transformer import NORM_EPSILON


class SiglipLayer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.vision_width, NORM_EPSILON)
        self.attention = Attention(config.vision_width, config.vision_heads)
        self.mlp_norm = nn.LayerNorm(config.vision_width, NORM_EPSILON)
        self.kernels = TORCH_KERNELS
        self.up = nn.Linear(config.vision_width, config.vision_mlp)
        self.down = nn.Linear(config.vision_mlp, config.vision_width)

    def forward(self, tokens: Tensor) -> Tensor:
        kernels, attention = self.kernels, self.attention
        queries, keys, values = kernels.project_layer_normed(
            tokens, self.attention_norm, (attention.query, attention.key, attention.value)
        )
        attended = compute_multihead_attention(queries, keys, values, attention.heads, None, kernels)
        tokens = kernels.add_linear(tokens, attended.flatten(2), attention.out)
        (hidden,) = kernels.project_layer_normed(tokens, self.mlp_norm, (self.up,), "gelu")
        return kernels.add_linear(tokens, hidden, self.down)


class Siglip(nn.Module):
    def __init__(self, config: ModelConfig, camera_count: int) -> None:
        super().__init__()
        self.patches_per_side = config.image_size // config.patch_size
        self.shuffle_factor = config.pixel_shuffle
        self.position_grid = config.position_grid or self.patches_per_side
        self.token_count = (self.patches_per_side // self.shuffle_factor) ** 2
        self.patches = nn.Conv2d(3, config.vision_width, config.patch_size, stride=config.patch_size)
        self.positions = nn.Parameter(torch.randn(1, self.position_grid**2, config.vision_width) * 0.02)
        self.layers = nn.Sequential(*(SiglipLayer(config) for _ in range(config.vision_depth)))
        self.norm = nn.LayerNorm(config.vision_width, NORM_EPSILON)
        self.head = nn.Linear(
            config.vision_width * self.shuffle_factor**2,
            config.language_width,
            bias=config.backbone_spec.has_connector_bias,
        )

    def forward(self, pixels: Tensor, camera_indices: Tensor, pooled_prompt: Tensor) -> Tensor:
        """From pixels [N, 3, height, width] in [-1, 1] to [N, token_count, D]. Only `pixels` is used."""
        tokens = self.patches(pixels).flatten(2).transpose(1, 2) + self._select_position_embeddings()
        return self.head(self._apply_pixel_shuffle(self.norm(self.layers(tokens.contiguous()))))

    def _select_position_embeddings(self) -> Tensor:
        """[1, patches, W]. Each patch gets the embedding of the grid cell that holds its top left corner."""
        patch_indices = torch.arange(self.patches_per_side, device=self.positions.device)
        cells = patch_indices * self.position_grid // self.patches_per_side
        return self.positions.index_select(1, (cells[:, None] * self.position_grid + cells).flatten())

    def _apply_pixel_shuffle(self, patches: Tensor) -> Tensor:
        """[N, patches, W] to [N, token_count, shuffle_factor**2 * W]."""
        factor, tokens_per_side = self.shuffle_factor, self.patches_per_side // self.shuffle_factor
        blocks = patches.unflatten(1, (tokens_per_side, factor, tokens_per_side, factor)).transpose(2, 3)
        return blocks.reshape(patches.shape[0], self.token_count, -1)
