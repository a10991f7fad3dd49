"""The memory and disk space that a run's weights and optimizer state need, from their shapes."""

import logging
import os
import shutil
from dataclasses import dataclass

import torch

from acot.config import TrainConfig
from acot.errors import AcotError, ConfigError
from acot.model.network import Network
from acot.training.distributed import DistributedContext
from acot.training.memory import get_total_memory
from acot.training.soap import create_soap_state

logger = logging.getLogger(__name__)

# The weight, its gradient and two moments. On disk, the EMA weight replaces the gradient.
BYTES_PER_TRAINABLE_PARAMETER = 16
EMA_BYTES_PER_PARAMETER = 4


@dataclass(frozen=True)
class WeightFootprint:
    parameter_count: int
    trainable_count: int
    frozen_bytes: int
    trainable_bytes: int

    @classmethod
    def from_network(cls, network: Network, config: TrainConfig) -> "WeightFootprint":
        weights = list(network.parameters())
        trainable_weights = [weight for weight in weights if weight.requires_grad]
        states = map(create_soap_state, trainable_weights if config.optimizer == "soap" else [])
        preconditioner_bytes = sum(
            tensor.nbytes for state in states for name, tensor in state.items() if "exp_avg" not in name
        )
        return cls(
            sum(weight.numel() for weight in weights),
            trainable_count := sum(weight.numel() for weight in trainable_weights),
            sum(weight.nbytes for weight in weights if not weight.requires_grad),
            trainable_count * BYTES_PER_TRAINABLE_PARAMETER + preconditioner_bytes,
        )

    def compute_memory_bytes(self, config: TrainConfig, context: DistributedContext) -> int:
        """Bytes on each device, without activations."""
        ema_bytes = self.trainable_count * EMA_BYTES_PER_PARAMETER if config.ema_decay else 0
        return (self.frozen_bytes + self.trainable_bytes + ema_bytes) // (
            context.world_size if config.parallel == "fsdp" else 1
        )

    def compute_disk_bytes(self, config: TrainConfig) -> int:
        """Peak disk usage: the newest checkpoints, the best, the milestones and one being written."""
        milestone_count = config.steps // config.keep_every if config.keep_every else 0
        save_count = -(-config.steps // min(config.save_every, config.eval_every or config.save_every))
        return self.frozen_bytes + (min(save_count, config.keep + 2) + milestone_count) * self.trainable_bytes

    def validate_memory(self, config: TrainConfig, context: DistributedContext, dtype: torch.dtype) -> None:
        """Raise before allocating, since on a CPU the OOM killer would end the process without a message."""
        required_bytes = self.compute_memory_bytes(config, context)
        if required_bytes > (total_bytes := get_total_memory(context.device)):
            raise AcotError(
                f"The weights and optimizer state alone need {required_bytes / 1e9:.1f} GB, and the "
                f"device has {total_bytes / 1e9:.1f} GB. "
                + format_memory_hint(config, context, dtype, includes_activations=False)
            )

    def validate_disk_space(self, config: TrainConfig, step: int) -> None:
        existing_path = next(path for path in (config.out, *config.out.parents) if path.exists())
        if not existing_path.is_dir() or not os.access(existing_path, os.W_OK):
            raise ConfigError(f"{config.out}: {existing_path} is not a writable directory. Change train.out.")
        free_bytes = shutil.disk_usage(existing_path).free
        checkpoint_bytes = self.trainable_bytes + (0 if step else self.frozen_bytes)
        if free_bytes < checkpoint_bytes:
            raise AcotError(
                f"{config.out}: a checkpoint takes {checkpoint_bytes / 1e9:.3g} GB, but "
                f"{free_bytes / 1e9:.3g} GB are free. Free disk space, or set train.out to another disk."
            )
        if not step and free_bytes < (peak_bytes := self.compute_disk_bytes(config)):
            logger.warning(
                "The checkpoints will take up to %.3g GB, but %.3g GB are free. "
                "train.keep and train.keep_every set how many are retained.",
                peak_bytes / 1e9,
                free_bytes / 1e9,
            )


def format_memory_hint(
    config: TrainConfig, context: DistributedContext, dtype: torch.dtype, includes_activations: bool = True
) -> str:
    """List the unused settings that save memory, starting with those that do not change the result."""
    # Without FSDP, training has already lowered the micro-batch size and enabled checkpointing.
    is_sharded = includes_activations and context.world_size > 1 and config.parallel == "fsdp"
    frozen_towers = {*config.freeze, *config.lora}
    options = {
        "a smaller train.micro_batch_size, which gives the same update": is_sharded,
        "train.activation_checkpointing = true": (
            includes_activations and not config.activation_checkpointing
        )
        or (is_sharded and config.activation_checkpointing == "auto"),
        'train.parallel = "fsdp"': context.world_size > 1 and config.parallel != "fsdp",
        'train.precision = "bfloat16"': dtype != torch.bfloat16,
        'train.freeze = ["language", "vision"]': not frozen_towers >= {"language", "vision"},
        'train.lora = ["language", "ear", "head"]': "head" not in frozen_towers,
        "train.ema_decay = 0": config.ema_decay > 0,
        "fewer train.noise_draws": includes_activations and config.noise_draws > 1,
        "fewer data.cameras": includes_activations,
    }
    suggestions = [option for option, is_applicable in options.items() if is_applicable]
    header = "These settings reduce memory, and `acot train --dry-run` estimates by how much:"
    return "\n  ".join([header, *(suggestions or ["a smaller model"])])
