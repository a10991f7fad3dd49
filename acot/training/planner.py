"""Choosing the fastest plan that fits in the available memory."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from acot.config import TrainConfig
from acot.model.network import Network
from acot.training.backend_selection import use_training_backends
from acot.training.batches import Batch, load_batch
from acot.training.cost_model import CostModel
from acot.training.device_throughput import measure_device_throughput
from acot.training.distributed import DistributedContext
from acot.training.layers import get_layers
from acot.training.memory import get_available_memory
from acot.training.memory_estimate import WeightFootprint
from acot.training.plan import TrainingPlan, read_plan, round_prompt_length
from acot.training.setup import TrainingSetup

CUDA_FRAGMENTATION, HOST_FRAGMENTATION = 1.15, 1.3  # Multipliers of the activation memory
HOST_MEMORY_FRACTION = 0.85  # Leaves a margin, to avoid the OOM killer.
CUDA_WORKSPACE_BYTES = 500_000_000  # Library workspaces, loaded kernels and the allocator's rounding
COMPILE_SECONDS = 90  # With a cold cache. `auto` compiles only if that saves more time than this.
UNEVEN_SPLIT_PENALTY = 1.1  # A second micro-batch size doubles the compilations.
OPTIMIZER_BYTES_PER_PARAMETER = 56  # The memory traffic of clipping, AdamW and the EMA


class TrainingPlanner:
    def __init__(
        self,
        network: Network,
        config: TrainConfig,
        context: DistributedContext,
        dtype: torch.dtype,
        batch: Batch,
    ) -> None:
        """Call before the weights are allocated. `batch` supplies the shapes, and may have any size."""
        self._config, self._context = config, context
        self._footprint = WeightFootprint.from_network(network, config)
        self._is_cuda = context.device.type == "cuda"
        self._is_sharded = config.parallel == "fsdp" and context.world_size > 1
        self._sample_count = math.ceil(config.batch_size / context.world_size)
        self._batch_bytes = self._sample_count * batch.inputs.images[0].nbytes
        self._unsharded_bytes = _count_unsharded_bytes(network) if self._is_sharded else 0
        self._max_trainable_bytes = max(
            weight.nbytes for weight in network.parameters() if weight.requires_grad
        )
        padded_batch = batch.resize_prompt(
            round_prompt_length(batch.prompt_length, network.config.prompt_length)
        )
        self._costs = {
            False: CostModel(network, padded_batch if self._is_cuda else batch, dtype, is_compiled=False),
            True: CostModel(network, padded_batch, dtype, is_compiled=True),
        }
        self.flops_per_sample = CostModel(network, batch, dtype, is_compiled=False).flops_per_sample
        with use_training_backends(context.device, network.config, dtype):
            self.device_throughput = measure_device_throughput(context.device, dtype)
        fraction = 1 if self._is_cuda else HOST_MEMORY_FRACTION
        self.available_bytes = int(
            fraction * min(context.gather_objects(get_available_memory(context.device)))
        )

    def select_plan(self, step_count: int, previous: TrainingPlan | None = None) -> TrainingPlan:
        """Return the same plan on every rank. If none fits, return the one that needs the least memory.

        A resumed run keeps the sizes of its `previous` plan, if they fit and the config allows them.
        """
        requested = self._config.compile
        compile_options = (False, True) if requested == "auto" and self._is_cuda else (requested is True,)
        plan = min(
            (self._select_sizes(is_compiled, previous) for is_compiled in compile_options),
            key=lambda plan: (
                not self.has_enough_memory(plan),
                step_count * self.estimate_step_seconds(plan) + plan.is_compiled * COMPILE_SECONDS,
            ),
        )
        return self._context.gather_objects(plan)[0]

    def has_enough_memory(self, plan: TrainingPlan) -> bool:
        return self.estimate_memory_bytes(plan) <= self.available_bytes

    def estimate_memory_bytes(self, plan: TrainingPlan) -> int:
        """Peak memory per device, excluding the CUDA context and the process's baseline."""
        cost, size = self._costs[plan.is_compiled], plan.micro_batch_size
        activation_bytes = cost.estimate_activation_bytes(size, plan.checkpointed_layer_count)
        if plan.uses_cuda_graphs:
            # A captured pass holds its gradients until it adds them all at once.
            activation_bytes = max(
                activation_bytes, 4 * self._footprint.trainable_count + cost.estimate_working_bytes(size)
            )
            # The graphs' private pool is unavailable to a second size's warm-up and to validation.
            validation_bytes = self._costs[False].estimate_working_bytes(size)
            activation_bytes += validation_bytes if self._is_even_split(size) else activation_bytes
        fixed_bytes = self._footprint.compute_memory_bytes(self._config, self._context) + self._batch_bytes
        fixed_bytes += (
            self._unsharded_bytes + self._max_trainable_bytes + self._is_cuda * CUDA_WORKSPACE_BYTES
        )
        return fixed_bytes + round(
            activation_bytes * (CUDA_FRAGMENTATION if self._is_cuda else HOST_FRAGMENTATION)
        )

    def estimate_step_seconds(self, plan: TrainingPlan) -> float:
        """Excludes communication between ranks."""
        pass_count = math.ceil(self._sample_count / plan.micro_batch_size)
        size, larger_count = divmod(self._sample_count, pass_count)
        is_gpu = self._context.device.type != "cpu"
        seconds = (
            self._footprint.trainable_count
            * OPTIMIZER_BYTES_PER_PARAMETER
            / self.device_throughput.bytes_per_second
        )
        for sample_count, count in ((size, pass_count - larger_count), (size + 1, larger_count)):
            seconds += count * self._costs[plan.is_compiled].estimate_seconds(
                sample_count,
                plan.checkpointed_layer_count,
                self.device_throughput,
                is_gpu,
                plan.uses_cuda_graphs,
            )
        return seconds

    def _is_even_split(self, micro_batch_size: int) -> bool:
        return self._sample_count % micro_batch_size == 0

    def _select_sizes(self, is_compiled: bool, previous: TrainingPlan | None) -> TrainingPlan:
        config, layer_count = self._config, self._costs[is_compiled].checkpointable_layer_count
        checkpointed_counts = range(layer_count + 1)
        if config.activation_checkpointing != "auto":
            checkpointed_counts = (
                checkpointed_counts[-1:] if config.activation_checkpointing else checkpointed_counts[:1]
            )
        # For each pass count, the micro-batch size of the most even split
        sizes = sorted({math.ceil(self._sample_count / count) for count in range(1, self._sample_count + 1)})
        sizes = [size for size in sizes if size <= (config.micro_batch_size or size)]
        candidates: list[TrainingPlan] = []
        if (
            previous
            and previous.micro_batch_size in sizes
            and previous.checkpointed_layer_count in checkpointed_counts
        ):
            size_index = sizes.index(previous.micro_batch_size)
            count_index = checkpointed_counts.index(previous.checkpointed_layer_count)
            candidates += self._find_plans(
                sizes[size_index:][:1], checkpointed_counts[count_index:][:1], is_compiled
            )
        sizes = sizes[-1:] if config.micro_batch_size else sizes
        candidates = candidates or list(self._find_plans(sizes, checkpointed_counts, is_compiled))

        def score_plan(plan: TrainingPlan) -> float:
            is_penalized = is_compiled and not self._is_even_split(plan.micro_batch_size)
            return self.estimate_step_seconds(plan) * (UNEVEN_SPLIT_PENALTY if is_penalized else 1)

        return min(
            candidates, key=score_plan, default=TrainingPlan(sizes[0], checkpointed_counts[-1], is_compiled)
        )

    def _find_plans(
        self, sizes: list[int], checkpointed_counts: range, is_compiled: bool
    ) -> Iterator[TrainingPlan]:
        """For each size, with and without CUDA graphs, yield the least checkpointed plan that fits."""
        can_capture = self._is_cuda and self._config.cuda_graphs and not self._is_sharded
        for size in sizes:
            for uses_graphs in (True, False) if can_capture else (False,):
                plan = TrainingPlan(size, 0, is_compiled, uses_graphs)
                plans = (replace(plan, checkpointed_layer_count=count) for count in checkpointed_counts)
                if feasible_plan := next(filter(self.has_enough_memory, plans), None):
                    yield feasible_plan


def plan_training(setup: TrainingSetup, context: DistributedContext) -> tuple[TrainingPlanner, TrainingPlan]:
    """Choose the plan for the remaining steps of a run. Call on every rank."""
    config = setup.config.train
    with context.synchronize_errors():
        batch = load_batch(setup.data, setup.config, context, setup.first_step)
    planner = TrainingPlanner(setup.network, config, context, setup.dtype, batch)
    previous_plan = read_plan(config) if setup.first_step else None
    return planner, planner.select_plan(setup.remaining_step_count, previous_plan)


def _count_unsharded_bytes(network: Network) -> int:
    """The bytes that FSDP gathers at once: the root unit and two other units, each with a buffer."""

    def count_bytes(module: torch.nn.Module) -> int:
        return sum(weight.nbytes * (2 + weight.requires_grad) for weight in module.parameters())

    unit_bytes = sorted(map(count_bytes, [*get_layers(network), network.backbone.words]))
    return count_bytes(network) - sum(unit_bytes[:-2])
