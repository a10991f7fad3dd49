"""The definition of a backbone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Activation = Literal["gelu", "silu"]


class ImageTemplate(NamedTuple):
    """The chat template's tokens around the images.

    A prompt starts with one copy of each group, and the backbone repeats the last two for each camera.
    """

    before_first_image: tuple[str, ...] = ()
    before_image: tuple[str, ...] = ()
    after_image: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class BackboneSpec:
    """Everything that differs between backbones. Register one in the entry-point group `acot.backbones`."""

    defaults: Mapping[str, Any]
    """The values that replace the defaults of `ModelConfig`."""
    is_pretrained: bool
    """False for a small backbone that trains from scratch, for which `auto` precision is always float32."""
    vocabulary_size: int
    """The size of the token embedding when no tokenizer is loaded, as in benchmarks."""
    activation: Activation
    """The activation of the gated MLPs, in the language model and in both action experts."""
    scales_embeddings: bool
    """Whether token embeddings are multiplied by `sqrt(language_width)`, as in Gemma."""
    is_causal: bool
    """Whether attention within the prefix is causal instead of bidirectional."""
    vision_encoder: str
    """The "module:attribute" of a callable from `(config, camera_count)` to a module like `Siglip`."""
    has_vision_transformer: bool = True
    """Whether the encoder uses `patch_size`, `pixel_shuffle` and `vision_heads`, which are then validated."""
    has_connector_bias: bool = True
    """Whether SigLIP's projection to the language model has a bias."""
    prompt_builder: str | None = None
    """The "module:attribute" of a `PromptBuilder`. None learns a word vocabulary from the instructions."""
    image_template: ImageTemplate = field(default_factory=ImageTemplate)
    """The tokens around the images."""
