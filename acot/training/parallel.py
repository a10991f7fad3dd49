"""Data parallelism: a replica on each rank (DDP), or each tensor sharded along dimension 0 (FSDP2)."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, distributed

from acot.checkpoints.lazy_weights import LazyTensor
from acot.model.network import Network
from acot.training.distributed import DistributedContext
from acot.training.layers import convert_layers, get_layers

GRADIENT_ALIGNMENT = 64  # Elements. Fused kernels vectorize only over aligned tensors.


def get_local_shard(tensor: Tensor) -> Tensor:
    """Return a view of this rank's shard of a DTensor, or of the entire tensor otherwise."""
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


class ParallelNetwork:
    """Materializes a meta-device network with uninitialized storage, and manages its gradients."""

    def __init__(self, network: Network, context: DistributedContext, parallel: str) -> None:
        self.network, self.context = network, context
        self.is_sharded = parallel == "fsdp" and context.world_size > 1
        convert_layers(network)  # Before FSDP subclasses the layers
        if self.is_sharded:
            self._apply_fsdp()
            network.to_empty(device=context.device)
        else:  # `to_empty` would import sympy, which is slow.
            empty_tensors = {
                name: torch.empty(tensor.shape, dtype=tensor.dtype, device=context.device)
                for name, tensor in network.state_dict().items()
            }
            network.load_state_dict(empty_tensors, assign=True)
        self._trainable_parameters = [weight for weight in network.parameters() if weight.requires_grad]
        self._flat_gradient: Tensor | None = None  # Every gradient is a view of it, except under FSDP.

    def allocate_gradients(self) -> None:
        """Use one flat buffer: CUDA graphs need fixed addresses, and it takes a single all-reduce."""
        if self.is_sharded:
            return
        sizes = [
            -(-weight.numel() // GRADIENT_ALIGNMENT) * GRADIENT_ALIGNMENT
            for weight in self._trainable_parameters
        ]
        self._flat_gradient = torch.zeros(sum(sizes), device=self.context.device)
        for weight, block in zip(self._trainable_parameters, self._flat_gradient.split(sizes), strict=True):
            weight.grad = block[: weight.numel()].view_as(weight)

    def clear_gradients(self) -> None:
        if self._flat_gradient is not None:
            self._flat_gradient.zero_()
        else:
            for weight in self._trainable_parameters:
                weight.grad = None

    def reduce_gradients(self) -> None:
        """Sum over the ranks. FSDP has already reduced them, in each backward pass.

        No collective runs inside a replica's passes, so a pass can be captured, or repeated after an error.
        """
        if self._flat_gradient is not None and self.context.world_size > 1:
            distributed.all_reduce(self._flat_gradient)

    def compute_gradient_norm(self) -> Tensor:
        """A scalar on the device, equal on every rank."""
        if self._flat_gradient is not None and self._flat_gradient.is_cuda:
            return torch.linalg.vector_norm(self._flat_gradient)  # A CPU would lose precision in one sum.
        gradients = [weight.grad for weight in self._trainable_parameters if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        return norm.full_tensor() if hasattr(norm, "full_tensor") else norm

    def get_shard_offset(self, row_count: int) -> int:
        if not self.is_sharded:
            return 0
        return min(row_count, self.context.rank * math.ceil(row_count / self.context.world_size))

    def load_tensor(self, tensor: Tensor, source: LazyTensor) -> None:
        shard, offset = get_local_shard(tensor), self.get_shard_offset(source.shape[0])
        shard.copy_(source.read()[offset : offset + len(shard)])

    def iter_saved_shards(self, name: str, tensor: Tensor, row_count: int) -> Iterator[tuple[str, Tensor]]:
        """Yield (checkpoint key, shard) if this rank saves part of a tensor with `row_count` rows."""
        if len(shard := get_local_shard(tensor)) and (self.is_sharded or self.context.is_main_process):
            yield f"{name}@{self.get_shard_offset(row_count)}" if self.is_sharded else name, shard

    def _apply_fsdp(self) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

        mesh = init_device_mesh(self.context.device.type, (self.context.world_size,))
        for module in (*get_layers(self.network), self.network.backbone.words, self.network):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        register_fsdp_forward_method(self.network, "compute_losses_and_samples")
