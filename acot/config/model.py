"""The [model] table."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from acot.backbones import BACKBONES, BackboneSpec
from acot.config.fields import (
    MAX_SMALL_COUNT,
    ConfigSection,
    Fraction,
    Integer,
    NonNegativeFloat,
    PositiveFloat,
    Size,
    SmallCount,
)
from acot.errors import ConfigError
from acot.registry import PLUGINS_VARIABLE, PluginError, add_plugin, is_target

STORED_CONTEXT = "stored"  # The pydantic validation context of settings that were read from a checkpoint
# The method as published, independent of the defaults below
PAPER_SETTINGS: dict[str, Any] = {
    "agp": "authors",
    "teacher_forcing": True,
    "delayed_share": 0,
    "predicts": "velocity",
}


class ModelConfig(ConfigSection):
    """The architecture. The defaults are the `tiny` backbone's, and other backbones override them."""

    backbone: str = "tiny"
    """The vision-language backbone, which also selects the other defaults: `"tiny"`, `"pi05"`, `"smolvlm"`,
    a plugin's name or `"MODULE:ATTRIBUTE"`."""
    reasoners: bool = True
    """`false` disables both the EAR and the IAR, which leaves the pi0.5 architecture."""
    ear: bool = True
    """Enable the explicit action reasoner (EAR), which generates the coarse reference trajectory."""
    iar: Literal["downsample", "query", "pooling", "none"] = "downsample"
    """The variant of the implicit action reasoner (IAR), or `"none"` to disable it."""
    iar_reads_padding: bool = False
    """Let the IAR attend to prompt padding and absent cameras, as in the paper's code; `agp`,
    `teacher_forcing` and `delayed_share` then default to the paper's values."""
    agp: Literal["timed", "authors"] = "timed"
    """The variant of action-guided prediction (AGP): `"timed"` is residual and encodes timesteps, and
    `"authors"` is the paper's."""
    teacher_forcing: bool = False
    """Train the action head on the ground-truth reference, as in the paper, instead of the EAR's estimate."""
    delayed_share: Fraction = 0.25
    """The fraction of training samples with an action prefix, for real-time chunking; with 0, consecutive
    chunks are blended instead."""
    predicts: Literal["velocity", "rows"] = "velocity"
    """The experts' output: the flow `"velocity"`, or the denoised actions (`"rows"`); it must match
    `train.start`."""

    action_horizon: SmallCount = 10
    """The number of actions in a chunk."""
    reference_horizon: SmallCount = 15
    """The number of waypoints in the reference."""
    reference_stride: SmallCount = 2
    """The number of control steps between waypoints of the reference."""
    action_seconds: PositiveFloat | None = None
    """The duration of a chunk, which determines `action_horizon` from the data's fps unless that is set."""
    reference_seconds: PositiveFloat | None = None
    """The duration of the reference, which determines `reference_stride` unless that is set."""
    flow_steps: SmallCount = 2
    """The number of Euler denoising steps for each expert at inference."""
    noise_bias: PositiveFloat = 4
    """Training samples flow times from Beta(`noise_bias`, 1); high values suit few flow steps."""
    reference_loss_weight: NonNegativeFloat = 0.5
    """The weight of the EAR's flow-matching loss."""
    action_loss_weight: NonNegativeFloat = 0.5
    """The weight of the action head's flow-matching loss."""

    image_size: Annotated[Integer, Field(ge=16, le=1024)] = 64
    """The size in pixels of the square that images are resized and padded to; with SigLIP, a multiple of
    `patch_size * pixel_shuffle`."""
    image_padding: Literal[-1, -3] = -1
    """The padding value for non-square images, where black is -1 and white is 1; LeRobot 0.4 used -3."""
    prompt_length: SmallCount = 64
    """The maximum number of tokens in a prompt."""
    action_width: Size | None = None
    """The dimension that actions are zero-padded to; by default the data's."""
    camera_slots: Annotated[Integer, Field(ge=1, le=16)] | None = None
    """The number of cameras after padding with masked black images; it matters only with
    `iar_reads_padding`."""
    state_token: bool = True
    """Pass the state to the backbone as one continuous token."""
    state_in_prompt: bool = False
    """Write the discretized state into the prompt, which requires a pretrained tokenizer."""
    prompt_state_width: SmallCount | None = None
    """The dimension that the state in the prompt is zero-padded to; by default the data's."""
    vocabulary: Annotated[Integer, Field(ge=1, le=10**7)] | None = None
    """The number of token embeddings; by default the tokenizer's vocabulary size."""

    # The three transformers share these sizes, because the experts attend to the language model's KV cache.
    depth: SmallCount = 2
    """The number of layers in the language model and in each expert."""
    heads: Size = 4
    """The number of query heads in the language model and in each expert."""
    kv_heads: Size = 2
    """The number of key-value heads in the language model and in each expert."""
    head_dim: Size = 16
    """The dimension of an attention head in the language model and in each expert."""
    rope_base: PositiveFloat = 100
    """The base of the rotary position embedding."""
    norm_epsilon: PositiveFloat = 1e-6
    """The epsilon of the language model's RMS norms."""
    language_width: Size = 64
    """The hidden size of the language model."""
    language_mlp: Size = 128
    """The MLP size of the language model."""
    ear_width: Size = 64
    """The hidden size of the EAR."""
    ear_mlp: Size = 128
    """The MLP size of the EAR."""
    head_width: Size = 64
    """The hidden size of the action head."""
    head_mlp: Size = 128
    """The MLP size of the action head."""

    iar_heads: Size | None = None
    """The number of attention heads in the IAR; by default `heads`."""
    iar_head_dim: Size | None = None
    """The dimension of an IAR head; by default `kv_heads * head_dim`, which `"downsample"` divides by twice
    the number of IAR heads."""
    iar_group: SmallCount = 1
    """The number of consecutive layers that share the IAR's projections."""

    vision_width: Size = 32
    """The hidden size of the vision encoder."""
    tiny_vision: Literal["pointers", "modulated"] = "modulated"
    """The `tiny` backbone's vision encoder; unlike `"modulated"`, `"pointers"` depends on word order."""
    keypoints: Size = 16
    """The number of keypoints per camera in the `tiny` backbone."""
    camera_tokens: Size = 2
    """The number of tokens per camera in the `tiny` backbone."""
    vision_depth: SmallCount = 27
    """The number of SigLIP layers."""
    vision_heads: Size = 16
    """The number of SigLIP attention heads."""
    vision_mlp: Size = 4304
    """The MLP size of SigLIP."""
    patch_size: Size = 14
    """The size of a SigLIP patch, in pixels."""
    pixel_shuffle: SmallCount = 1
    """The size, in patches, of the squares that are merged into one token each."""
    position_grid: SmallCount | None = None
    """The size, in patches, of SigLIP's position embedding, which lets one set of weights serve any
    `image_size`; by default the image's."""

    @property
    def backbone_spec(self) -> BackboneSpec:
        return BACKBONES.load(self.backbone)

    @property
    def max_delay(self) -> int:
        """The maximum length of an action prefix in training."""
        return self.action_horizon // 2

    @property
    def padding_pixel(self) -> int:
        """`image_padding` on the scale of the network's input, where black is 0 and white is 255."""
        return (self.image_padding + 1) * 255 // 2

    @property
    def image_dtype(self) -> str:
        return "int16" if self.padding_pixel < 0 else "uint8"

    @property
    def keeps_padding(self) -> bool:
        """Whether absent cameras and prompt padding must reach the network, because the IAR reads them."""
        return self.iar_reads_padding and self.iar != "none"

    def apply_defaults(self, defaults: Mapping[str, Any]) -> "ModelConfig":
        """A copy in which `defaults` replace the values that the user did not set."""
        try:
            merged = ModelConfig(**{**defaults, **self.model_dump(exclude_unset=True)})
        except ValidationError as error:
            details = error.errors()[0]
            raise ConfigError(f"[model] {' '.join(map(str, details['loc']))}: {details['msg']}.") from None
        merged.model_fields_set.intersection_update(self.model_fields_set)
        return merged

    def resolve_horizons(self, fps: float | None) -> "ModelConfig":
        """A copy with the durations in seconds converted to steps. Values that the user set are preserved."""
        updates: dict[str, int | None] = {}
        for key, duration_key, divisor in (
            ("action_horizon", "action_seconds", 1),
            ("reference_stride", "reference_seconds", self.reference_horizon),
        ):
            updates[duration_key] = None
            if (seconds := getattr(self, duration_key)) and key not in self.model_fields_set:
                if not fps:
                    raise ConfigError(
                        f"model.{duration_key} is {seconds}, but the dataset has no frame rate. Set data.fps."
                    )
                updates[key] = min(max(1, round(seconds * fps / divisor)), MAX_SMALL_COUNT)
        return self.model_copy(update=updates)

    @field_validator("backbone")
    @classmethod
    def _validate_backbone(cls, name: str) -> str:
        if name not in BACKBONES:
            raise ValueError(f"Input should be one of {', '.join(map(repr, BACKBONES))}")
        return name

    @model_validator(mode="wrap")
    @classmethod
    def _apply_backbone_defaults(
        cls, values: Any, handler: ModelWrapValidatorHandler["ModelConfig"], info: ValidationInfo
    ) -> "ModelConfig":
        if not isinstance(values, dict):
            return handler(values)
        disabled: dict[str, Any] = {"iar": "none"} if values.get("iar") is False else {}
        disabled |= {"ear": False, "iar": "none"} if values.get("reasoners") is False else {}
        name = str(values.get("backbone", cls.model_fields["backbone"].default))
        if info.mode == "json" or info.context == STORED_CONTEXT:  # Users write TOML or Python, never JSON.
            _validate_stored_backbone(name)
        defaults = BACKBONES.load(name).defaults if name in BACKBONES else {}
        if is_target(name):
            add_plugin(name)  # This process and its workers will read the run's checkpoints.
        # iar_reads_padding exists only to reproduce the paper, so it implies the paper's other settings.
        paper_settings = PAPER_SETTINGS if values.get("iar_reads_padding") is True else {}
        config = handler({**defaults, **paper_settings, **values, **disabled})
        config.model_fields_set.intersection_update(values)  # train.start may override the other keys.
        return config

    @model_validator(mode="after")
    def _validate_sizes(self) -> "ModelConfig":
        constraints: list[tuple[str, str | int]] = [
            ("heads", "kv_heads"),
            ("head_dim", 2),
            ("ear_width", 4),
            ("head_width", 4),
        ]
        if self.backbone_spec.has_vision_transformer:
            token_size = self.patch_size * self.pixel_shuffle
            constraints += [
                ("image_size", "patch_size" if self.pixel_shuffle == 1 else token_size),
                ("vision_width", "vision_heads"),
            ]
        for key, factor in constraints:
            size, divisor = getattr(self, key), getattr(self, factor) if isinstance(factor, str) else factor
            if size % divisor:
                description = f"{factor} ({divisor})" if isinstance(factor, str) else factor
                raise ValueError(f"{key} ({size}) must be a multiple of {description}")
        return self


def _validate_stored_backbone(name: str) -> None:
    if name not in BACKBONES:
        raise PluginError(f"The backbone {name!r:.80} is not installed. Install the plugin that provides it.")
    if not BACKBONES.is_trusted(name):
        raise PluginError(
            f"The backbone '{name}' is a Python module, and a checkpoint or run cannot cause an import. "
            f"If you trust the module, run `acot --plugin {name} COMMAND`, or set {PLUGINS_VARIABLE}={name}."
        )
