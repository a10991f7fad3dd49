"""The vision-language backbone, which encodes the images and the prompt once into a KV cache.

Shapes: B batch, C cameras, P prompt tokens, T prefix tokens, D width, K key-value heads, d head size.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from acot.config import ModelConfig
from acot.model.query_keypoints import pool_prompt_embeddings
from acot.model.transformer import (
    QkvProjection,
    RmsNorm,
    RotaryEmbedding,
    TransformerLayer,
    build_attention_mask,
)
from acot.registry import import_target


class DataShape(NamedTuple):
    """The network sizes that depend on the dataset."""

    camera_count: int
    state_dim: int
    action_dim: int
    vocabulary_size: int


class NetworkInputs(NamedTuple):
    images: Tensor  # [B, C, size, size, 3], RGB from 0 to 255
    image_mask: Tensor  # [B, C], False for an absent camera
    tokens: Tensor  # [B, P]
    token_mask: Tensor  # [B, P], False for padding
    state: Tensor  # [B, state_dim], normalized


class PrefixCache(NamedTuple):
    keys: tuple[Tensor, ...]  # One [B, T, K, d] per layer, after RoPE
    values: tuple[Tensor, ...]
    valid: Tensor  # [B, T], or [B * n, T] where n consecutive samples share each entry of the keys and values


class TokenEmbedding(nn.Embedding):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.embedding_dim**-0.5)


class Backbone(nn.Module):
    def __init__(self, config: ModelConfig, shape: DataShape) -> None:
        super().__init__()
        self.config, self.spec = config, config.backbone_spec
        self.keeps_padding = config.keeps_padding
        width, create_norm = config.language_width, partial(RmsNorm, epsilon=config.norm_epsilon)
        self.vision = import_target(self.spec.vision_encoder)(config, shape.camera_count)
        self.words = TokenEmbedding(shape.vocabulary_size, width)  # The attribute name is a checkpoint key.
        self.state = nn.Linear(shape.state_dim, width) if config.state_token else None
        self.layers = nn.ModuleList(
            TransformerLayer(config, width, config.language_mlp, create_norm) for _ in range(config.depth - 1)
        )
        # The backbone outputs only keys and values, so its last layer needs no attention or MLP.
        self.last_layer = QkvProjection(config, width, create_norm(width), query_heads=0)

    def forward(self, inputs: NetworkInputs, trim: bool = True) -> PrefixCache:
        return self.compute_prefix_cache(*self.embed_inputs(inputs, trim))

    def compute_prefix_cache(self, tokens: Tensor, valid: Tensor) -> PrefixCache:
        """Run the language model on `tokens` [B, T, D]. `valid` [B, T] is False for padding."""
        rope = RotaryEmbedding.from_positions(valid.cumsum(1) - 1, self.config)
        padding_mask = ~valid if self.keeps_padding else None
        can_attend = valid[:, None]
        if self.spec.is_causal:
            can_attend = can_attend.expand(-1, valid.shape[1], -1).tril()
        mask, cache = build_attention_mask(can_attend, self.config), []
        for layer in self.layers:
            tokens, keys, values = layer(tokens, rope, mask, padding_mask=padding_mask)
            cache.append((keys, values))
        cache.append(self.last_layer(tokens, rope)[1:3])
        all_keys, all_values = zip(*cache, strict=True)
        return PrefixCache(all_keys, all_values, valid)

    def embed_inputs(self, inputs: NetworkInputs, trim: bool = True) -> tuple[Tensor, Tensor]:
        """The image, state and prompt embeddings [B, T, D], and their validity mask [B, T].

        `trim` drops the cameras and prompt positions that are padding in every sample, unless the IAR reads
        padding.
        """
        images, image_mask, tokens, token_mask, state = inputs
        camera_indices = torch.arange(images.shape[1], device=images.device)
        if trim and not self.keeps_padding:
            is_used = token_mask.any(0)
            tokens, token_mask = tokens[:, is_used], token_mask[:, is_used]
            if not (is_present := image_mask.any(0)).all():
                images, image_mask = images[:, is_present], image_mask[:, is_present]
                camera_indices = camera_indices[is_present]
        trimmed = NetworkInputs(images, image_mask, tokens, token_mask, state)
        return self.embed_trimmed_inputs(trimmed, camera_indices)

    def embed_trimmed_inputs(self, inputs: NetworkInputs, camera_indices: Tensor) -> tuple[Tensor, Tensor]:
        """No shape here is data-dependent, so this compiles without a graph break."""
        images, image_mask, tokens, token_mask, state = inputs
        prompt_embeddings = self.words(tokens).float()
        if self.spec.scales_embeddings:
            prompt_embeddings = prompt_embeddings * self.config.language_width**0.5
        pooled_prompt = pool_prompt_embeddings(prompt_embeddings, token_mask)
        pixels = (images.flatten(0, 1).permute(0, 3, 1, 2) / 127.5).sub_(1)
        image_embeddings = self.vision(
            pixels,
            camera_indices.repeat(images.shape[0]),
            pooled_prompt.repeat_interleave(len(camera_indices), 0),
        ).unflatten(0, image_mask.shape)
        segments = self.arrange_segments(image_embeddings, image_mask, prompt_embeddings, token_mask)
        if self.state is not None:
            # At the end of a causal prefix, the state token leaves the pretrained activations unchanged.
            index = len(segments) if self.spec.is_causal else -1
            segments.insert(index, (self.state(state)[:, None], token_mask.new_ones(state.shape[0], 1)))
        embeddings, masks = zip(*segments, strict=True)
        return torch.cat(embeddings, 1), torch.cat(masks, 1)

    def arrange_segments(
        self, image_embeddings: Tensor, image_mask: Tensor, prompt_embeddings: Tensor, token_mask: Tensor
    ) -> list[tuple[Tensor, Tensor]]:
        """(embeddings, mask) for the start of the prompt, the images in their template, and the text.

        `image_embeddings` is [B, C, tokens, D], and `prompt_embeddings` is [B, P, D].
        """
        lengths = [len(group) for group in self.spec.image_template]
        lengths.append(prompt_embeddings.shape[1] - sum(lengths))
        prompt_start, image_start, image_end, text = prompt_embeddings.split(lengths, 1)
        prompt_start_mask, _, _, text_mask = token_mask.split(lengths, 1)
        camera_count = image_embeddings.shape[1]
        image_start, image_end = (
            group[:, None].expand(-1, camera_count, -1, -1) for group in (image_start, image_end)
        )
        wrapped = torch.cat([image_start, image_embeddings, image_end], 2)
        image_segment = wrapped.flatten(1, 2), image_mask.repeat_interleave(wrapped.shape[2], 1)
        return [(prompt_start, prompt_start_mask), image_segment, (text, text_mask)]
