"""Selection of the tiny backbone's vision encoder by `model.tiny_vision`."""

from torch import nn

from acot.config import ModelConfig
from acot.model.keypoints import KeypointEncoder
from acot.model.query_keypoints import QueryKeypointEncoder


def create_vision_encoder(config: ModelConfig, camera_count: int) -> nn.Module:
    encoder_class = QueryKeypointEncoder if config.tiny_vision == "pointers" else KeypointEncoder
    return encoder_class(config, camera_count)
