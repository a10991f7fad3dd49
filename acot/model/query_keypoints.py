"""A vision encoder for the tiny backbone, whose keypoints are selected by the instruction.

Each keypoint has a query, computed from the instruction's tokens and their order. It attends over the feature
map, and outputs the position and the appearance of the matching cells.

Shapes: B batch, N images, P prompt tokens, D language width.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from acot.config import ModelConfig

PATCH_SIZE = 4  # Pixels
CHANNEL_COUNT = 5  # Red, green, blue, their maximum, and saturation
PROMPT_WINDOW_COUNT = 4  # Overlapping token windows that cover the instruction
QUERY_RANK, APPEARANCE_DIM = 32, 2
INVERSE_TEMPERATURE, SALIENCE_GAIN = 2.0, 10.0


class QueryKeypointEncoder(nn.Module):
    def __init__(self, config: ModelConfig, camera_count: int) -> None:
        super().__init__()
        width, keypoint_count = config.vision_width, config.keypoints
        self.token_count = config.camera_tokens
        # The attribute names `neighbours`, `reading` and `seen` are checkpoint keys, and cannot change.
        self.patches = nn.Conv2d(CHANNEL_COUNT, width, PATCH_SIZE, stride=PATCH_SIZE, bias=False)
        self.neighbours = nn.Conv2d(width, width, 3, padding=1, bias=False)  # Mixes adjacent patches
        self.reading = nn.Linear(PROMPT_WINDOW_COUNT * config.language_width, QUERY_RANK)  # Prompt projection
        self.queries = nn.Linear(QUERY_RANK, keypoint_count * width, bias=False)
        self.camera_queries = nn.Parameter(torch.empty(camera_count, keypoint_count, width))
        self.reset_parameters()
        # Biases the keypoints toward saturated pixels. At the image center they would get no gradient.
        self.salience = nn.Parameter(torch.linspace(0.4, 0.2, keypoint_count)[:, None])
        self.seen = nn.Linear(width, APPEARANCE_DIM)  # Projects the features at a keypoint
        # Image coordinates are camera-specific, so each camera has a separate output projection.
        self.to_tokens = nn.Linear(
            (3 + APPEARANCE_DIM) * keypoint_count, camera_count * self.token_count * config.language_width
        )
        self._init_color_filters()

    def reset_parameters(self) -> None:
        """Initialize the camera-specific queries. Fine-tuning on other cameras calls this again."""
        nn.init.normal_(self.camera_queries, std=0.1 / self.camera_queries.shape[-1] ** 0.5)

    @torch.no_grad()
    def _init_color_filters(self) -> None:
        for layer in (self.patches, self.neighbours):
            nn.init.kaiming_normal_(layer.weight).mul_(0.4)
        patch_weight, center_weight = self.patches.weight, self.neighbours.weight[:, :, 1, 1]
        patch_weight += 0.5 * torch.randn_like(patch_weight[:, :, :1, :1]) / PATCH_SIZE**2
        center_weight += nn.init.kaiming_normal_(torch.empty_like(center_weight))
        self.reading.weight *= 3.5  # Makes the initial queries differ between instructions

    def forward(self, pixels: Tensor, camera_indices: Tensor, pooled_prompt: Tensor) -> Tensor:
        """From pixels [N, 3, H, W] in [-1, 1], indices [N] and prompts [N, *, D] to [N, token_count, D]."""
        image_count = camera_indices.shape[0]
        red, green, blue = pixels.unbind(1)
        # These two channels represent an object's outline and shading independently of its hue.
        brightness = red.maximum(green).maximum(blue)
        saturation = brightness - red.minimum(green).minimum(blue)
        features = self.patches(torch.stack([red, green, blue, brightness, saturation], 1))
        features = features - features.mean((2, 3), keepdim=True)  # Suppresses the background
        features = self.neighbours(features.relu_()).relu_()
        axis = torch.linspace(-2, 2, features.shape[-1], device=pixels.device)
        features = features.flatten(2)  # [N, width, cells]

        queries = self.queries(self.reading(pooled_prompt.flatten(1))).view(
            image_count, -1, features.shape[1]
        )
        logits = INVERSE_TEMPERATURE * (queries + self.camera_queries[camera_indices]) @ features
        cell_saturation = functional.avg_pool2d(saturation[:, None], PATCH_SIZE).flatten(2)
        salience = SALIENCE_GAIN * self.salience * cell_saturation
        weights = (logits + salience).softmax(-1)  # [N, keypoints, cells]
        with torch.autocast(pixels.device.type, enabled=False):
            positions = weights @ torch.cartesian_prod(axis, axis)
        sharpness = weights.square().sum(-1, keepdim=True).sqrt()  # Near 0 when the object is out of view
        keypoints = torch.cat([positions, sharpness, self.seen(weights @ features.mT).tanh()], -1)
        tokens = self.to_tokens(keypoints.flatten(1))
        tokens = tokens.unflatten(1, (len(self.camera_queries), self.token_count, -1))
        return tokens[torch.arange(image_count, device=camera_indices.device), camera_indices]


def pool_prompt_embeddings(embeddings: Tensor, mask: Tensor) -> Tensor:
    """Sum `embeddings` [B, P, D] in triangular windows: [B, windows, D]. A token's weights sum to 1."""
    length = mask.sum(1, keepdim=True).clamp(min=1).float()  # torch 2.8 cannot export an integer division.
    positions = (mask.cumsum(1) - 1) * (PROMPT_WINDOW_COUNT - 1) / (length - 1).clamp(min=1)
    distances = positions[:, None] - torch.arange(PROMPT_WINDOW_COUNT, device=mask.device)[:, None]
    weights = (1 - distances.abs()).clamp(min=0) * mask[:, None]
    # The square root makes the magnitude independent of the instruction's length.
    return (weights[..., None] * embeddings[:, None]).sum(2) / length[:, None].sqrt()
