"""Training batches.

A sample's frame, noise, flow time and augmentation depend only on the seed, the step and its index in the
global batch. Resuming, the world size and the micro-batch size therefore do not affect them.
"""

from collections.abc import Callable, Generator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from acot.codec.codec import Codec
from acot.config import Config, ModelConfig, TrainConfig
from acot.data.prefetch import prefetch_batches
from acot.data.training_data import SampleBatch, TrainingData
from acot.inference.sampler import InputArrays
from acot.model.backbone import NetworkInputs
from acot.model.network import ActionTensors
from acot.training.augment import DRAWS_PER_IMAGE, Augmentation
from acot.training.distributed import DistributedContext
from acot.utils.process_pool import count_available_cpus

NOISE_STREAM_ID = 1  # Makes the noise RNG independent of the frame sampler's RNG.
MAX_DEFAULT_WORKERS = 8
# The fraction of each batch drawn from initial frames after train.opening_steps, to prevent forgetting
FINAL_INITIAL_FRAME_FRACTION = 0.1


class Batch(NamedTuple):
    inputs: NetworkInputs
    targets: ActionTensors
    # `noise`, `time` and `action_prefix_mask` have train.noise_draws consecutive entries per sample.
    noise: ActionTensors
    time: Tensor
    global_fraction: float  # The sample count divided by the global batch size
    action_prefix_mask: Tensor | None  # [B, H], the actions that execute during a simulated inference delay
    augmentation: Augmentation | None = None  # Not yet applied to `inputs.images`
    action_mask: Tensor | None = None  # [B, A], False for the dimensions that only another robot has

    @property
    def sample_count(self) -> int:
        return len(self.inputs.state)

    @property
    def prompt_length(self) -> int:
        return self.inputs.tokens.shape[1]

    @property
    def tensors(self) -> list[Tensor]:
        coefficients = self.augmentation and self.augmentation.coefficients
        optional = self.action_prefix_mask, coefficients, self.action_mask
        required = *self.inputs, *self.targets, *self.noise, self.time
        return [*required, *(tensor for tensor in optional if isinstance(tensor, Tensor))]

    def map_tensors(self, transform: Callable[[Tensor], Tensor]) -> "Batch":
        augmentation = self.augmentation
        return Batch(
            NetworkInputs(*map(transform, self.inputs)),
            ActionTensors(*map(transform, self.targets)),
            ActionTensors(*map(transform, self.noise)),
            transform(self.time),
            self.global_fraction,
            None if self.action_prefix_mask is None else transform(self.action_prefix_mask),
            augmentation and augmentation._replace(coefficients=transform(augmentation.coefficients)),
            None if self.action_mask is None else transform(self.action_mask),
        )

    def split_micro_batches(self, count: int) -> list["Batch"]:
        """Return `count` views. An empty one holds the first sample, with a `global_fraction` of 0."""
        if count == 1:
            return [self]
        boundaries = [index * self.sample_count // count for index in range(count + 1)]
        return [self._select_samples(start, stop) for start, stop in pairwise(boundaries)]

    def _select_samples(self, start: int, stop: int) -> "Batch":
        samples = slice(start, stop) if stop > start else slice(1)
        selected = self.map_tensors(
            lambda tensor: tensor.unflatten(0, (self.sample_count, -1))[samples].flatten(0, 1)
        )
        return selected._replace(global_fraction=self.global_fraction * (stop - start) / self.sample_count)

    def resize_prompt(self, length: int) -> "Batch":
        """Add or remove padding tokens at the end of the prompt."""
        if length == self.prompt_length:
            return self
        padding, inputs = (0, length - self.prompt_length), self.inputs
        tokens, token_mask = (functional.pad(part, padding) for part in (inputs.tokens, inputs.token_mask))
        return self._replace(inputs=inputs._replace(tokens=tokens, token_mask=token_mask))

    def apply_augmentation(self) -> "Batch":
        if self.augmentation is None:
            return self
        images = self.augmentation.transform_images(self.inputs.images)
        return self._replace(inputs=self.inputs._replace(images=images), augmentation=None)

    def pin_memory(self, device: torch.device) -> "Batch":
        """Copy to page-locked memory, for asynchronous transfer to a CUDA device."""
        if device.type != "cuda":
            return self
        with torch.cuda.device(device):  # Otherwise a loader thread creates a context on GPU 0.
            return self.map_tensors(Tensor.pin_memory)

    def move_to(self, device: torch.device) -> "Batch":
        """Asynchronous on CUDA. On MPS that would be unsafe."""
        return self.map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))


class RandomDraws(NamedTuple):
    """The random values of a global batch. All except `augmentation` are [samples, draws, ...]."""

    action_noise: np.ndarray
    reference_noise: np.ndarray
    time: np.ndarray
    augmentation: np.ndarray  # [samples, cameras, DRAWS_PER_IMAGE]
    action_prefix_mask: np.ndarray | None

    @classmethod
    def sample(
        cls, codec: Codec, sample_count: int, rng: np.random.Generator, draws_per_sample: int = 1
    ) -> "RandomDraws":
        model_config, shape = codec.model, (sample_count, draws_per_sample)
        values = (
            rng.standard_normal((*shape, model_config.action_horizon, codec.action_width), np.float32),
            rng.standard_normal((*shape, model_config.reference_horizon, codec.action_width), np.float32),
            (0.001 + 0.999 * rng.beta(model_config.noise_bias, 1, shape)).astype(np.float32),
            rng.uniform(-1, 1, (sample_count, len(codec.slot_cameras), DRAWS_PER_IMAGE)),
        )
        delays = np.ceil(rng.random((*shape, 1)) * model_config.max_delay)
        delays *= rng.random((*shape, 1)) < model_config.delayed_share
        return cls(
            *values, np.arange(model_config.action_horizon) < delays if model_config.delayed_share else None
        )


def get_sample_indices(indices: range) -> np.ndarray:
    """An empty micro-batch still runs a pass, on sample 0 with zero weight."""
    return np.array(indices or [0])


def build_batch(samples: SampleBatch, draws: RandomDraws, indices: range, model_config: ModelConfig) -> Batch:
    """Build a CPU batch without augmentation. `indices` locates `samples` in the global batch."""

    def select_draws(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values[get_sample_indices(indices)]).flatten(0, 1)

    action_noise, reference_noise, time = map(select_draws, draws[:3])
    # The camera count must not depend on which embodiments were sampled.
    inputs = InputArrays(*samples.inputs).trim_padding(model_config, draws.augmentation.shape[1])
    return Batch(
        NetworkInputs(*map(torch.from_numpy, inputs)),
        ActionTensors(torch.from_numpy(samples.actions), torch.from_numpy(samples.reference)),
        ActionTensors(action_noise, reference_noise),
        time,
        len(indices) / len(draws.time),
        None if draws.action_prefix_mask is None else select_draws(draws.action_prefix_mask),
        action_mask=None if samples.action_mask is None else torch.from_numpy(samples.action_mask),
    )


def load_batch(data: TrainingData, config: Config, context: DistributedContext, step: int) -> Batch:
    """Load this rank's samples of `step` into host memory. Thread-safe."""
    train_config, batch_size = config.train, config.train.batch_size
    frames = data.mixture.sample_frames(train_config.seed, range(step * batch_size, (step + 1) * batch_size))
    if train_config.opening_steps:
        initial_frame_count = round(
            batch_size
            * np.interp(step / train_config.opening_steps, [1 / 3, 1], [1, FINAL_INITIAL_FRAME_FRACTION])
        )
        frames[:initial_frame_count] = data.mixture.map_to_initial_frames(
            frames[:initial_frame_count], max(1, data.codec.model.action_horizon // 3)
        )
    draws = RandomDraws.sample(
        data.codec,
        batch_size,
        np.random.default_rng([train_config.seed, NOISE_STREAM_ID, step]),
        train_config.noise_draws,
    )
    (shard,) = context.partition_indices(batch_size, None)
    batch = build_batch(data.load_batch(frames[get_sample_indices(shard)]), draws, shard, data.codec.model)
    cameras = data.codec.slot_cameras
    augmentation = Augmentation.from_draws(
        cameras, config.augment, draws.augmentation[get_sample_indices(shard)]
    )
    return batch._replace(augmentation=augmentation).pin_memory(context.device)


def get_loader_thread_count(train_config: TrainConfig, context: DistributedContext) -> int:
    """The default is 0 on a CPU, where loader threads would compete with the network for cores."""
    if train_config.workers is not None:
        return train_config.workers
    if context.device.type == "cpu":
        return 0
    return min(MAX_DEFAULT_WORKERS, max(1, count_available_cpus() // context.world_size - 1))


def iter_batches(
    data: TrainingData, config: Config, first_step: int, context: DistributedContext
) -> Generator[Batch, None, None]:
    """Prefetch the batches of the steps from `first_step` to train.steps."""
    steps = range(first_step, config.train.steps)
    return prefetch_batches(
        partial(load_batch, data, config, context), steps, get_loader_thread_count(config.train, context)
    )
