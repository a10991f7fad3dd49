"""The benchmark target: a checkpoint, or a config with random weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from acot.checkpoints.lazy_weights import LazyTensor
from acot.checkpoints.manifest import Manifest
from acot.checkpoints.selection import open_checkpoint
from acot.checkpoints.tensor_io import build_meta_network
from acot.codec.codec import Codec, Quantity
from acot.codec.statistics import Statistics
from acot.codec.tokenizer import WordTokenizer
from acot.config import Config, load_config
from acot.data.dataset import open_dataset
from acot.errors import ConfigError
from acot.types import Dimension, Embodiment, make_default_names

LIBERO_EMBODIMENT = Embodiment(
    "",
    make_default_names("state", 8),
    tuple(map(Dimension, make_default_names("action", 7))),
    ("image", "wrist_image"),
    10,
)
PROMPT_TOKEN_COUNT = 20
INSTRUCTION = "pick up the black bowl and place it on the plate"
# Random values repeat with this period in a larger matrix. It is prime, so that the rows differ.
RANDOM_POOL_SIZE = 1_000_003


@dataclass(frozen=True)
class BenchmarkTarget:
    manifest: Manifest
    checkpoint_directory: Path | None  # None for a config
    config: Config | None  # None for a checkpoint

    @property
    def codec(self) -> Codec:
        return self.manifest.codec


class _FixedPromptCodec(Codec):
    """Avoids downloading a pretrained tokenizer, since only the prompt's length affects the timing."""

    def encode_prompt(self, instruction: str, normalized_state: np.ndarray) -> list[int]:
        return list(range(1, 1 + min(PROMPT_TOKEN_COUNT, self.model.prompt_length)))


def open_benchmark_target(
    name: str | Path, overrides: Sequence[str] = (), is_template: bool = False
) -> BenchmarkTarget:
    """A config uses its dataset's embodiment. A template, or a config without data, uses LIBERO's."""
    if not (Path(name).is_file() or Path(name).suffix == ".toml"):
        directory, manifest = open_checkpoint(str(name))
        if overrides:
            raise ConfigError(f"{name} is a checkpoint, and --set changes only a template or a config.")
        return BenchmarkTarget(manifest, directory, None)
    config = load_config(Path(name), overrides)
    data_config, embodiment = config.data, LIBERO_EMBODIMENT
    uses_dataset = not is_template or any(override.startswith("data.path") for override in overrides)
    if uses_dataset and data_config.path and data_config.path.exists():
        embodiment = open_dataset(
            data_config.path, data_config.get_dataset_config(data_config.path)
        ).embodiment
    elif data_config.camera_sources:
        embodiment = Embodiment(
            "", embodiment.state_names, embodiment.actions, tuple(data_config.camera_sources), embodiment.fps
        )
    model_config = config.model.resolve_horizons(data_config.fps or embodiment.fps)
    if embodiment.action_dim > (model_config.action_width or math.inf):
        raise ConfigError(
            f"{name}: model.action_width must be at least {embodiment.action_dim}, "
            f"got {model_config.action_width}."
        )
    if len(embodiment.cameras) > (model_config.camera_slots or math.inf):
        raise ConfigError(
            f"{name}: model.camera_slots must be at least {len(embodiment.cameras)}, "
            f"got {model_config.camera_slots}."
        )
    model_config = model_config.model_copy(
        update={"vocabulary": model_config.vocabulary or model_config.backbone_spec.vocabulary_size}
    )
    widths: dict[Quantity, int] = {"state": embodiment.state_dim, "actions": embodiment.action_dim}
    widths["reference"] = embodiment.action_dim
    statistics = {
        quantity: Statistics(*((value,) * width for value in (0.0, 1.0, -1.0, -1.0, 1.0, 1.0)))
        for quantity, width in widths.items()
    }
    codec = _FixedPromptCodec(
        model_config, embodiment, {}, "mean_std", statistics, WordTokenizer().extend_vocabulary([INSTRUCTION])
    )
    return BenchmarkTarget(Manifest(codec=codec), None, config.model_copy(update={"model": model_config}))


def get_benchmark_instruction(codec: Codec) -> str:
    """A word tokenizer drops out-of-vocabulary words, so its instruction is built from its vocabulary."""
    if not isinstance(codec.tokenizer, WordTokenizer):
        return INSTRUCTION
    return " ".join(codec.tokenizer.words[: min(len(INSTRUCTION.split()), codec.model.prompt_length)])


def create_random_weights(codec: Codec, device: torch.device | None = None) -> dict[str, LazyTensor]:
    """Scaled to keep activations near 1. A pool is reused, since drawing billions of values is slow."""
    random_pool = torch.randn(RANDOM_POOL_SIZE, generator=torch.Generator().manual_seed(0)).to(device)

    def read_tensor(shape: tuple[int, ...], start: int) -> torch.Tensor:
        element_count, std = math.prod(shape), math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
        block = (
            random_pool[start:][:element_count] if start + element_count <= RANDOM_POOL_SIZE else random_pool
        ) * std
        return block.repeat(-(-element_count // len(block)))[:element_count].view(shape)

    return {
        name: LazyTensor(
            tuple(weight.shape), partial(read_tensor, tuple(weight.shape), 7919 * index % RANDOM_POOL_SIZE)
        )
        for index, (name, weight) in enumerate(build_meta_network(codec).named_parameters())
    }
