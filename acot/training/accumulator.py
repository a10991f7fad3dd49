"""Gradient accumulation over micro-batches, with a fallback plan if a pass fails."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, distributed

from acot.config import TrainConfig
from acot.errors import AcotError
from acot.kernels import torch_compat
from acot.model.devices import is_out_of_memory
from acot.model.precision import use_autocast
from acot.training.adamw import get_gradients
from acot.training.backend_selection import use_training_backends
from acot.training.batches import Batch
from acot.training.compilation import LayerCompiler, find_compiler_error
from acot.training.cuda_graphs import PassGraphs
from acot.training.layers import get_backward_layers, set_checkpointed_layers
from acot.training.memory import release_cached_memory
from acot.training.parallel import ParallelNetwork
from acot.training.plan import TrainingPlan, round_prompt_length

logger = logging.getLogger(__name__)

LOSS_NAMES = ("loss", "action_loss", "reference_loss")


class PassFailure(NamedTuple):
    """A picklable summary of an exception. Unlike a traceback, it keeps no activations alive."""

    kind: Literal["memory", "compiler", "capture"]
    message: str

    @classmethod
    def from_error(cls, kind: Literal["memory", "compiler", "capture"], error: Exception) -> "PassFailure":
        return cls(kind, f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:300])


class GradientAccumulator:
    def __init__(
        self,
        parallel_network: ParallelNetwork,
        config: TrainConfig,
        dtype: torch.dtype,
        plan: TrainingPlan,
    ) -> None:
        network, context = parallel_network.network, parallel_network.context
        self._parallel_network = parallel_network
        self._network = network
        self._context = context
        self._config = config
        self._dtype = dtype
        self.plan = plan
        self.loss_names = LOSS_NAMES if network.ear else LOSS_NAMES[:2]
        self.on_stage_end: Callable[[str], None] = lambda _: None  # For benchmarks
        self.compiler = LayerCompiler(network, context.device)
        self._losses = torch.zeros(len(self.loss_names), device=context.device)
        self._graphs = PassGraphs(self._run_pass, context.device)
        self._sample_count = math.ceil(config.batch_size / context.world_size)
        self._prompt_length = 0
        set_checkpointed_layers(network, plan.checkpointed_layer_count)
        if plan.is_compiled:
            self.compiler.enable()
            # An FSDP pass cannot be retried, so test the compiler first.
            if parallel_network.is_sharded:
                error = find_compiler_error(context.device)
                self._recover_from_failure(PassFailure.from_error("compiler", error) if error else None)

    def compute_gradients(self, batch: Batch) -> Tensor:
        """Write the global batch's gradients to `.grad`, and return its losses, [len(loss_names)]."""
        while self._recover_from_failure(self._try_run_passes(batch)):
            pass
        self._parallel_network.reduce_gradients()
        if self._context.world_size > 1:
            distributed.all_reduce(self._losses)
        return self._losses

    def release_graphs(self) -> bool:
        """Free the CUDA graphs until the next step recaptures them. Return whether there were any."""
        return self._graphs.release()

    def _try_run_passes(self, batch: Batch) -> PassFailure | None:
        is_capturing = False
        try:
            micro_batches = self._split_batch(batch.move_to(self._context.device))
            with self.compiler.run_compiled():
                if is_capturing := self.plan.uses_cuda_graphs:
                    self._graphs.capture_passes(micro_batches)
                    is_capturing = False
                self._parallel_network.clear_gradients()
                self._losses.zero_()
                for micro_batch in micro_batches:
                    (self._graphs.replay_pass if self.plan.uses_cuda_graphs else self._run_pass)(micro_batch)
        except Exception as error:
            if self._parallel_network.is_sharded:  # The other ranks are blocked in a collective of this pass.
                if self.compiler.is_compiler_error(error) and not is_out_of_memory(error):
                    message = PassFailure.from_error("compiler", error).message
                    raise AcotError(f"Compilation failed: {message}. Set train.compile to false.") from None
                raise
            if is_out_of_memory(error):
                return PassFailure.from_error("memory", error)
            if self.compiler.is_compiler_error(error):
                return PassFailure.from_error("compiler", error)
            if is_capturing:  # If capture was not the cause, the retry raises the error again.
                return PassFailure.from_error("capture", error)
            raise
        return None

    def _split_batch(self, batch: Batch) -> list[Batch]:
        plan, model_config = self.plan, self._network.config
        has_static_shapes = plan.is_compiled or plan.uses_cuda_graphs
        if has_static_shapes:  # The length never shrinks, so one set of graphs is enough.
            length = round_prompt_length(batch.prompt_length, model_config.prompt_length)
            self._prompt_length = max(self._prompt_length, length)
            batch = batch.resize_prompt(self._prompt_length)
        # FSDP requires the same pass count on every rank.
        sample_count = self._sample_count if self._parallel_network.is_sharded else batch.sample_count
        micro_batches = batch.split_micro_batches(math.ceil(sample_count / plan.micro_batch_size))
        if has_static_shapes or model_config.keeps_padding or self._context.device.type != "cpu":
            return micro_batches
        return [
            micro_batch.resize_prompt(int(micro_batch.inputs.token_mask.any(0).sum()))
            for micro_batch in micro_batches
        ]

    def _run_pass(self, batch: Batch) -> None:
        """Add a micro-batch's gradients and losses to the step's, without waiting for the device."""
        network, device = self._network, self._context.device
        self.on_stage_end("transfer")
        batch = batch.apply_augmentation()
        self.on_stage_end("augment")
        with use_training_backends(device, network.config, self._dtype):
            with use_autocast(self._dtype, device):
                losses = network(
                    batch.inputs,
                    batch.targets,
                    batch.noise,
                    batch.time,
                    batch.action_prefix_mask,
                    trim=False,
                    action_mask=batch.action_mask,
                )
            self.on_stage_end("forward")
            # FSDP averages gradients over the ranks, whereas the DDP all-reduce sums them.
            rank_factor = self._context.world_size if self._parallel_network.is_sharded else 1
            loss = losses.total * (batch.global_fraction * rank_factor)
            if self.plan.uses_cuda_graphs:  # `backward` would launch one add kernel per gradient.
                weights: list[Tensor] = [weight for weight in network.parameters() if weight.requires_grad]
                gradients = [gradient.contiguous() for gradient in torch.autograd.grad(loss, weights)]
                torch_compat.add_tensors_(get_gradients(weights), gradients)
            else:
                loss.backward()
        self._losses.add_(torch.stack(losses[: len(self.loss_names)]).detach(), alpha=batch.global_fraction)
        self.on_stage_end("backward")

    def _recover_from_failure(self, failure: PassFailure | None) -> bool:
        """If any rank failed, revise the plan on every rank. Return whether to retry."""
        failure = next(filter(None, self._context.gather_objects(failure)), None)
        if failure is None:
            return False
        self._graphs.release()
        release_cached_memory(self._context.device)
        if failure.kind == "memory":
            can_checkpoint = self._config.activation_checkpointing is not False
            layer_count = len(get_backward_layers(self._network)) if can_checkpoint else 0
            if (plan := self.plan.reduce_memory(self._sample_count, layer_count)) is None:
                raise torch.OutOfMemoryError(failure.message)
            self.plan = plan
            set_checkpointed_layers(self._network, plan.checkpointed_layer_count)
            logger.warning("The device ran out of memory. Retrying the step with %s.", plan.format_summary())
        elif failure.kind == "compiler":
            if self._config.compile is True:
                raise AcotError(
                    f"train.compile failed: {failure.message}. It needs a C++ compiler, and Triton on CUDA. "
                    "Install them, or set it to false."
                )
            self.plan = replace(self.plan, is_compiled=False)
            self.compiler.disable()
            logger.warning("Training will be slower, because compilation failed: %s", failure.message)
        else:
            self.plan = replace(self.plan, uses_cuda_graphs=False)
            logger.warning("Training will be slower, because CUDA graph capture failed: %s", failure.message)
        return True
