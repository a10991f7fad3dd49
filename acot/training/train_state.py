"""The weights, the optimizer state and the exponential moving average (EMA) of the weights."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from acot.checkpoints.lazy_weights import LazyWeights
from acot.checkpoints.manifest import FROZEN_KIND, MODEL_KIND
from acot.config import TrainConfig
from acot.kernels import torch_compat
from acot.model.network import Network
from acot.model.precision import use_autocast
from acot.training.accumulator import GradientAccumulator
from acot.training.adamw import AdamW, get_gradients
from acot.training.backend_selection import use_training_backends
from acot.training.batches import Batch
from acot.training.distributed import DistributedContext
from acot.training.parallel import ParallelNetwork, get_local_shard
from acot.training.plan import TrainingPlan
from acot.training.soap import Soap


def compute_learning_rate(config: TrainConfig, step: int) -> float:
    """Linear warm-up (at most half the run), a constant phase, then cosine decay. `step` counts from 0."""
    warmup_steps = min(config.warmup_steps, config.steps // 2)
    if step < warmup_steps:
        return config.learning_rate * (step + 1) / warmup_steps
    decay_start = max(warmup_steps, int(config.steady_fraction * config.steps))
    cosine = (1 + math.cos(math.pi * max(0, step - decay_start) / (config.steps - decay_start))) / 2
    return config.learning_rate * (config.final_rate_fraction + (1 - config.final_rate_fraction) * cosine)


class TrainState:
    """Only trainable parameters have optimizer state and EMA weights. All three are float32."""

    def __init__(
        self,
        network: Network,
        config: TrainConfig,
        context: DistributedContext,
        dtype: torch.dtype,
        plan: TrainingPlan,
    ) -> None:
        """`network` is on the meta device. Call `load_weights` or `restore_checkpoint` before training."""
        self.network = network
        self.config = config
        self.context = context
        self.dtype = dtype
        self.step = 0
        self.parallel_network = ParallelNetwork(network, context, config.parallel)
        self.parameters: dict[str, Tensor] = dict(network.named_parameters())
        self.trainable_parameters = {
            name: weight for name, weight in self.parameters.items() if weight.requires_grad
        }
        self.ema_weights: dict[str, Tensor] = {}  # This rank's shards. Empty if train.ema_decay is 0.
        self.optimizers: dict[float, AdamW | Soap] = {}  # By learning rate multiplier
        self.optimizer_state: dict[str, dict[str, Tensor]] = {}  # By parameter name and state key
        self.accumulator = GradientAccumulator(self.parallel_network, config, dtype, plan)
        # Clipping on the device queues the update without a host synchronization for the gradient norm.
        self.clips_on_device = context.device.type == "cuda" and config.optimizer == "adamw"

    def load_weights(self, weights: LazyWeights) -> None:
        # Load the largest first, while there is memory for a temporary copy.
        for name in sorted(self.parameters, key=lambda name: -self.parameters[name].numel()):
            self.parallel_network.load_tensor(self.parameters[name], weights[name])
        self.parallel_network.allocate_gradients()
        if self.config.ema_decay:
            self.ema_weights = {
                name: get_local_shard(weight).clone() for name, weight in self.trainable_parameters.items()
            }
        config, groups = self.config, defaultdict[float, dict[str, Tensor]](dict)
        for name, weight in self.trainable_parameters.items():
            groups[config.vision_rate_factor if name.startswith("backbone.vision.") else 1][name] = weight
        optimizer_class = partial(Soap, checkpoint_keys=weights) if config.optimizer == "soap" else AdamW
        for factor, group in groups.items():
            self.optimizers[factor] = optimizer_class(group, config.betas, config.weight_decay)
            self.optimizer_state |= self.optimizers[factor].state

    def restore_checkpoint(self, step: int, checkpoint_tensors: LazyWeights) -> None:
        """Restore the weights, EMA and optimizer state, which may have been saved at any world size."""
        self.step = step
        self.load_weights(checkpoint_tensors)  # Keys without a prefix hold the EMA weights.
        for name, weight in self.trainable_parameters.items():
            self.parallel_network.load_tensor(weight, checkpoint_tensors[f"weight/{name}"])
            for state_key, tensor in self.optimizer_state[name].items():
                self.parallel_network.load_tensor(tensor, checkpoint_tensors[f"{state_key}/{name}"])

    def iter_checkpoint_tensors(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        """Yield the (key, shard) pairs that this rank writes to the checkpoint files of `kind`."""
        for name, weight in self.parameters.items():
            if (kind == FROZEN_KIND) == weight.requires_grad:
                continue
            if kind in (FROZEN_KIND, MODEL_KIND):
                tensors = {name: self.ema_weights.get(name, weight)}
            else:
                tensors = {
                    f"{state_key}/{name}": tensor
                    for state_key, tensor in ({"weight": weight} | self.optimizer_state[name]).items()
                }
            for key, tensor in tensors.items():
                yield from self.parallel_network.iter_saved_shards(key, tensor, len(weight))

    def train_step(self, batch: Batch) -> dict[str, float]:
        """Take one step on this rank's samples. The host synchronizes with a GPU once.

        A non-finite loss or gradient raises FloatingPointError on every rank, and changes no weight.
        """
        losses = self.accumulator.compute_gradients(batch)
        with use_training_backends(self.context.device, self.network.config, self.dtype):
            return self._update_weights(losses)

    def _update_weights(self, losses: Tensor) -> dict[str, float]:
        weights, config = list(self.trainable_parameters.values()), self.config
        learning_rate = compute_learning_rate(config, self.step)
        norm = self.parallel_network.compute_gradient_norm()
        statistics = torch.cat([losses, norm[None]])
        if self.clips_on_device:
            divisor = (norm / config.clip_norm).clamp(min=1)
            should_skip = (~statistics.isfinite().all()).float()
            for factor, optimizer in self.optimizers.items():
                assert isinstance(optimizer, AdamW)
                optimizer.step(self.step + 1, factor * learning_rate, divisor, should_skip)
        names = (*self.accumulator.loss_names, "gradient_norm")
        validate_finite(metrics := dict(zip(names, statistics.tolist(), strict=True)))
        self.step += 1
        if not self.clips_on_device:
            if metrics["gradient_norm"] > config.clip_norm:
                scale = config.clip_norm / metrics["gradient_norm"]
                torch_compat.scale_tensors_(list(map(get_local_shard, get_gradients(weights))), scale)
            for factor, optimizer in self.optimizers.items():
                optimizer.step(self.step, factor * learning_rate)
        if self.ema_weights:
            # The decay warms up, so that the EMA forgets the initial weights quickly.
            decay = min(config.ema_decay, self.step / (self.step + 9))
            torch_compat.interpolate_tensors_(
                list(self.ema_weights.values()), list(map(get_local_shard, weights)), 1 - decay
            )
        return metrics | {"learning_rate": learning_rate}

    @contextmanager
    def use_ema_weights(self) -> Iterator[Network]:
        """Yield the network with the EMA weights swapped in, which avoids a second copy of the network."""
        self._swap_ema_weights()
        try:
            # Compiling again for validation's shapes would take longer than validating.
            with (
                use_training_backends(self.context.device, self.network.config, self.dtype),
                use_autocast(self.dtype, self.context.device),
                self.accumulator.compiler.run_eagerly(),
            ):
                yield self.network
        finally:
            self._swap_ema_weights()

    def _swap_ema_weights(self) -> None:
        if not self.ema_weights:
            return
        # Allocated first, so that running out of memory cannot leave the weights partly swapped.
        buffer = torch.empty(max(map(torch.numel, self.ema_weights.values())), device=self.context.device)
        for name, ema_weight in self.ema_weights.items():
            weight = get_local_shard(self.trainable_parameters[name])
            temporary = buffer[: ema_weight.numel()].view_as(ema_weight)
            temporary.copy_(ema_weight)
            ema_weight.copy_(weight)
            weight.copy_(temporary)


def validate_finite(metrics: dict[str, float]) -> None:
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise FloatingPointError(f"the {name.replace('_', ' ')} became {value}")
