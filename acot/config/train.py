"""The [augment] and [train] tables."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from acot.config.fields import (
    ConfigPath,
    ConfigSection,
    Count,
    Fraction,
    Integer,
    Name,
    NonNegativeFloat,
    Number,
    PositiveFloat,
    Size,
)

MIN_DERIVED_STEPS, MAX_DERIVED_STEPS = 2000, 100_000  # Bounds on the step count derived from `epochs`
# Keys that control where and how a run executes, and do not affect the trained weights
EXECUTION_KEYS = {
    "data.cache",
    *(f"train.{key}" for key in ("out", "device", "workers", "micro_batch_size", "activation_checkpointing")),
    *(f"train.{key}" for key in ("save_every", "keep", "keep_every", "log_to", "log_every")),
    *(f"train.{key}" for key in ("validation_frames", "cuda_graphs", "eval_every")),
}

# Keys that determine the scenes of closed-loop validation
EVAL_SCENE_KEYS = {f"train.eval_{name}" for name in ("suite", "episodes", "tasks", "options")}


def _validate_switch(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    try:
        return handler(value)
    except ValidationError:  # pydantic would report each member of the union separately.
        raise ValueError('Input should be true, false or "auto"') from None


AutoSwitch = Annotated[bool | Literal["auto"], WrapValidator(_validate_switch)]


class AugmentConfig(ConfigSection):
    """Image augmentation, sampled per image in training. 0 disables a transform.

    Cameras with `wrist`, `hand` or `gripper` in their name are not shifted or rotated.
    """

    shift: Fraction = 0.03
    """The maximum translation, as a fraction of the image size."""
    crop: Annotated[Number, Field(ge=0, le=0.5)] = 0
    """The fraction of the image size that a random crop removes, before the image is resized back."""
    rotation: Annotated[Number, Field(ge=0, le=180)] = 0
    """The maximum rotation, in degrees."""
    brightness: Fraction = 0.2
    """The maximum relative change in brightness."""
    contrast: Fraction = 0.2
    """The maximum relative change in contrast."""
    saturation: Fraction = 0.2
    """The maximum relative change in saturation."""
    hue: Annotated[Number, Field(ge=0, le=0.5)] = 0
    """The maximum hue shift, as a fraction of the color circle; disabled because instructions name colors."""
    color_probability: Annotated[Number, Field(ge=0, le=1)] = 1
    """The probability that color jitter is applied to an image."""


class TrainConfig(ConfigSection):
    """The optimizer, the schedule, checkpointing and execution."""

    out: ConfigPath = Path("runs/tiny")
    """The run's output directory."""
    start: ConfigPath | None = None
    """The pretrained weights or checkpoint to fine-tune; by default the weights are randomly initialized."""
    tokenizer: ConfigPath | None = None
    """PaliGemma's tokenizer file, for when pi0.5's tokenizer cannot be downloaded."""
    recompute_statistics: bool = False
    """Compute normalization statistics from the new data, even if `start` has the same embodiment."""
    new_weights_std: PositiveFloat | None = None
    """Initialize the tensors that `start` lacks from a normal distribution with this standard deviation."""
    steps: Count = 5000
    """The number of optimizer steps."""
    epochs: Annotated[PositiveFloat, Field(le=1e6)] | None = None
    """The number of passes over the data, which determines `steps` (2,000 to 100,000) unless that is set."""
    batch_size: Size = 32
    """The global batch size, over all ranks."""
    micro_batch_size: Size | None = None
    """The maximum number of samples per forward pass, with gradient accumulation; automatic by default."""
    noise_draws: Annotated[Integer, Field(ge=1, le=64)] = 1
    """The number of noise and flow time draws per sample, which share one backbone pass."""
    seed: Annotated[Integer, Field(ge=0, lt=2**63)] = 0
    """The seed for initialization, sample order, noise and augmentation, but not for the validation split."""
    save_every: Count = 500
    """The number of steps between checkpoints."""
    keep: Count = 3
    """The number of most recent checkpoints to retain, besides the best one."""
    keep_every: Count | None = None
    """The number of steps between milestone checkpoints, which are never deleted."""
    validation_frames: Size = 256
    """The maximum number of validation frames that are evaluated at each checkpoint."""
    eval_suite: Name | None = None
    """A suite on whose validation scenes checkpoints run in closed loop, so that `@best` is the one with the
    highest success rate."""
    eval_every: Annotated[Integer, Field(ge=0)] | None = None
    """The number of steps between closed-loop evaluations, besides one at the last step; by default
    `save_every`, and 0 disables them."""
    eval_episodes: Size = 50
    """The number of episodes in each closed-loop evaluation."""
    eval_tasks: list[str] = []
    """The tasks of `eval_suite` to evaluate, as for `acot eval --tasks`; by default all."""
    eval_options: dict[str, JsonValue] = {}
    """The options of `eval_suite`, as for `--suite-option`, such as a Gymnasium suite's `instruction`."""
    log_to: list[Literal["tensorboard", "wandb"]] = []
    """Experiment trackers that receive the metrics, besides `metrics.jsonl`."""
    log_every: Count = 50
    """The number of steps between lines of `metrics.jsonl`."""
    device: str = "auto"
    """`"cpu"`, `"cuda"`, `"cuda:N"` or `"mps"`; `"auto"` prefers CUDA, then MPS, then the CPU."""
    workers: Annotated[Integer, Field(ge=0, le=256)] | None = None
    """The number of data loading threads, which does not affect results; by default 0 on a CPU, and otherwise
    up to 8."""
    parallel: Literal["ddp", "fsdp"] = "ddp"
    """The data parallelism under `torchrun`; `"fsdp"` shards the weights and the optimizer state."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute precision; `"auto"` is bfloat16 for a pretrained backbone on a device that supports it."""
    compile: AutoSwitch = "auto"
    """Compile the layers with `torch.compile`; `"auto"` does so on CUDA if the run is long enough to gain."""
    cuda_graphs: bool = True
    """Allow passes to run as CUDA graphs; `false` helps with debugging and profiling."""
    activation_checkpointing: AutoSwitch = "auto"
    """Gradient checkpointing for all layers (`true`), none (`false`) or as many as memory requires."""
    freeze: list[Literal["language", "vision"]] = []
    """The modules to freeze; `"language"` includes the token embedding."""
    train_embedding: bool = False
    """Train the token embedding even if the language model is frozen."""
    lora: list[Literal["language", "vision", "ear", "head"]] = []
    """The modules whose layers are frozen and trained through LoRA adapters."""
    lora_rank: Annotated[Integer, Field(ge=1, le=1024)] = 32
    """The rank of the LoRA adapters."""
    optimizer: Literal["adamw", "soap"] = "adamw"
    """The optimizer; SOAP (arXiv 2409.11321) suits the `tiny` backbone, and does not support FSDP."""
    learning_rate: PositiveFloat = 1.5e-3
    """The peak learning rate."""
    vision_rate_factor: PositiveFloat = 1
    """The vision encoder's learning rate, as a multiple of `learning_rate`."""
    final_rate_fraction: Annotated[Number, Field(ge=0, le=1)] = 0.01
    """The learning rate at the end of the cosine decay, as a fraction of the peak."""
    opening_steps: Annotated[Integer, Field(ge=0)] = 0
    """The number of steps at the start of training that favor the initial frames of each episode."""
    warmup_steps: Annotated[Integer, Field(ge=0)] = 100
    """The number of linear warmup steps, limited to half of the run."""
    steady_fraction: Fraction = 0
    """The fraction of the run before the learning rate starts to decay."""
    warmup_fraction: Annotated[Number, Field(ge=0, le=0.5)] | None = None
    """The warmup as a fraction of `steps`, unless `warmup_steps` is set."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """The decay rates of the optimizer's first and second moments."""
    weight_decay: NonNegativeFloat = 1e-4
    """The optimizer's decoupled weight decay."""
    clip_norm: PositiveFloat = 1.0
    """The maximum gradient norm."""
    ema_decay: Fraction = 0.99
    """The decay of the exponential moving average that is saved as the policy; 0 saves the raw weights."""

    def is_evaluation_step(self, step: int) -> bool:
        """Whether the checkpoint at `step` runs in closed loop."""
        interval = self.save_every if self.eval_every is None else self.eval_every
        return bool(self.eval_suite and interval and step) and (step == self.steps or step % interval == 0)

    def is_save_step(self, step: int) -> bool:
        intervals = filter(None, (self.steps, self.save_every, self.keep_every))
        return self.is_evaluation_step(step) or any(step % interval == 0 for interval in intervals)

    def resolve_schedule(self, frame_count: int) -> "TrainConfig":
        """A copy with `epochs` and `warmup_fraction` converted to steps, unless the user set those."""
        steps, warmup_steps = self.steps, self.warmup_steps
        if self.epochs and "steps" not in self.model_fields_set:
            steps = round(self.epochs * frame_count / self.batch_size)
            steps = min(max(steps, MIN_DERIVED_STEPS), MAX_DERIVED_STEPS)
        if self.warmup_fraction is not None and "warmup_steps" not in self.model_fields_set:
            warmup_steps = round(self.warmup_fraction * steps)
        return self.model_copy(update={"steps": steps, "warmup_steps": warmup_steps})
