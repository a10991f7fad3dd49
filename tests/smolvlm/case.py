"""Compares the codec and the backbone on a padded batch with a recording from `transformers`."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from acot.codec.codec import Codec, resize_with_padding
from acot.codec.statistics import Statistics
from acot.config import ModelConfig
from acot.interop.sources import open_pretrained
from acot.model.backbone import Backbone, DataShape, NetworkInputs
from acot.types import Embodiment

# Random weights, written by benchmarks/smolvlm_parity.py --record
TINY_MODEL_DIRECTORY = Path(__file__).parent / "tiny"
TINY_IMAGE_SIZES = (32, 24)
INSTRUCTIONS = ("Put the banana on plate 2, then close the drawer.", " 拿起球 ")
STATES = np.array([[0, 1, -1], [9, -9, -2]], np.float32)
# The equivalent user text for `transformers`, and its image count
USER_TURNS = (
    ("Put the banana on plate 2, then close the drawer.\nState: 500 880 119", 2),
    ("拿起球\nState: 999 000 017", 1),
)


def make_images(size):
    """Blurred 4:3 noise, resized and padded to [B, C, size, size, 3]."""
    coarse = np.random.RandomState(0).randint(0, 256, (4, 9, 12, 3), np.uint8)
    images = [
        np.asarray(Image.fromarray(image).resize((640, 480), Image.Resampling.BICUBIC)) for image in coarse
    ]
    return np.stack([resize_with_padding(image, size) for image in images]).reshape(2, 2, size, size, 3)


def build_codec(source, size):
    embodiment = Embodiment("", ("x", "y", "z"), (), ("front", "wrist"))
    statistics = Statistics(*((value,) * 3 for value in (0, 1, -2, -1, 1, 2)))
    model_config = ModelConfig(**source.model_settings | {"image_size": size})
    return Codec(model_config, embodiment, {}, "mean_std", {"state": statistics}, source.tokenizer)


@torch.no_grad()
def compute_parity_errors(directory, recording):
    """The count of differing token IDs, the maximum pixel error, and each layer's key and value errors.

    A layer's error is relative to its largest absolute value.
    """
    source, images = open_pretrained(directory), recording["pictures"].numpy()  # The stored key
    codec = build_codec(source, images.shape[2])
    inputs = NetworkInputs(*map(torch.from_numpy, codec.encode_inputs(images, STATES, INSTRUCTIONS)))
    inputs.image_mask[1, 1] = False
    with torch.device("meta"):
        backbone = Backbone(codec.model, DataShape(2, 3, 3, codec.model.vocabulary))
    weights = {name.removeprefix("backbone."): lazy.read().float() for name, lazy in source.weights.items()}
    backbone.load_state_dict(weights, assign=True)
    pixels = []
    backbone.vision.register_forward_pre_hook(lambda _, arguments: pixels.append(arguments[0]))
    prefix, attention_mask = backbone(inputs), recording["attention_mask"].bool()

    def compute_layer_errors(name):
        pairs = zip(getattr(prefix, name), recording[name], strict=True)
        errors = (
            (actual[prefix.valid] - expected).abs().max() / expected.abs().max() for actual, expected in pairs
        )
        return [error.item() for error in errors]

    token_ids = arrange_token_ids(backbone, inputs, source.tokenizer)
    valid_pixels = pixels[0][inputs.image_mask.flatten()]
    expected_pixels = recording["pixel_values"].flatten(0, 1)[: len(valid_pixels)]
    return {
        "ids": (token_ids != recording["input_ids"][attention_mask]).sum().item(),
        "pixels": (valid_pixels - expected_pixels).abs().max().item(),
        "keys": compute_layer_errors("keys"),
        "values": compute_layer_errors("values"),
    }


def arrange_token_ids(backbone, inputs, tokenizer):
    """The prefix's valid token IDs, obtained by arranging IDs instead of embeddings."""
    image_ids = torch.full(
        (*inputs.image_mask.shape, backbone.vision.token_count, 1), tokenizer.get_token_id("<image>")
    )
    segments = backbone.arrange_segments(
        image_ids, inputs.image_mask, inputs.tokens[..., None], inputs.token_mask
    )
    ids, valid = (torch.cat(part, 1) for part in zip(*segments, strict=True))
    return ids[valid].flatten()
