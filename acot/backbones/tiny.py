"""A small Gemma-style backbone with a keypoint vision encoder, which trains from scratch on a CPU."""

from acot.backbones.spec import BackboneSpec

SPEC = BackboneSpec(
    defaults={},  # ModelConfig already defaults to this backbone's values.
    is_pretrained=False,
    vocabulary_size=64,
    activation="gelu",
    scales_embeddings=True,
    is_causal=False,
    vision_encoder="acot.model.tiny_vision:create_vision_encoder",
    has_vision_transformer=False,
)
