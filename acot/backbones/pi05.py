"""pi0.5's backbone, PaliGemma: a SigLIP So400m vision encoder and a Gemma 2B language model."""

from acot.backbones.spec import BackboneSpec

SPEC = BackboneSpec(
    defaults={
        "image_size": 224,
        "vision_width": 1152,
        "depth": 18,
        "heads": 8,
        "kv_heads": 1,
        "head_dim": 256,
        "rope_base": 10_000,
        "language_width": 2048,
        "language_mlp": 16_384,
        "ear_width": 1024,
        "ear_mlp": 4096,
        "head_width": 1024,
        "head_mlp": 4096,
        "iar_group": 3,
        "prompt_length": 200,
        "action_width": 32,
        "state_token": False,
        "flow_steps": 10,
        "noise_bias": 1.5,
    },
    is_pretrained=True,
    vocabulary_size=257_152,
    activation="gelu",
    scales_embeddings=True,
    is_causal=False,
    vision_encoder="acot.model.siglip:Siglip",
    prompt_builder="acot.codec.prompts:build_pi05_prompt",
)
