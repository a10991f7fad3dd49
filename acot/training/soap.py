"""SOAP (arXiv 2409.11321): Adam in the eigenbasis of each matrix's gradient covariance.

It trains a small model in far fewer steps than AdamW. The N weights of one shape are updated as one batch.
"""

from collections import defaultdict
from collections.abc import Container, Mapping

import torch
from torch import Tensor

from acot.kernels import torch_compat
from acot.training.adamw import EPSILON, MOMENT_NAMES, get_gradients

# A longer axis is not preconditioned. For an MLP's outputs, that would be costly and converge no faster.
MAX_PRECONDITIONED_SIZES = {"rows": 256, "columns": 512}
COVARIANCE_DECAY, BASIS_UPDATE_INTERVAL = 0.98, 20
MAX_UPDATE_MAGNITUDE = 10  # Per coordinate, in multiples of the learning rate. Adam stays well below it.


def create_soap_state(weight: Tensor, count: int = 1, forced_axes: Container[str] = ()) -> dict[str, Tensor]:
    """Create the state of `count` weights: the moments, and each preconditioned axis's covariance and basis.

    The axes in `forced_axes` are preconditioned regardless of their size.
    """
    shape = len(weight), weight.numel() // len(weight)
    state = {moment: weight.new_zeros(count, *shape) for moment in MOMENT_NAMES}
    for axis, size in zip(MAX_PRECONDITIONED_SIZES, shape, strict=True):
        if axis in forced_axes or (weight.ndim > 1 and 1 < size <= MAX_PRECONDITIONED_SIZES[axis]):
            state[f"{axis}_covariance"] = weight.new_zeros(count, size, size)
            state[f"{axis}_basis"] = basis = weight.new_zeros(count, size, size)
            basis.diagonal(dim1=1, dim2=2).fill_(1)  # On the meta device, `torch.eye` imports the compiler.
    return state


class Soap:
    """`state` maps each parameter name to views into the stacked state of its shape."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        betas: tuple[float, float],
        weight_decay: float,
        checkpoint_keys: Container[str] = (),
    ) -> None:
        """A resumed run keeps preconditioning the axes that have a basis in `checkpoint_keys`."""
        self.betas, self.weight_decay = betas, weight_decay
        self.state: dict[str, dict[str, Tensor]] = {}
        self._stacks: list[tuple[list[Tensor], dict[str, Tensor]]] = []
        names_by_shape = defaultdict(list)
        for name, weight in weights.items():
            names_by_shape[weight.shape].append(name)
        for names in names_by_shape.values():
            stored_axes = [
                axis for axis in MAX_PRECONDITIONED_SIZES if f"{axis}_basis/{names[0]}" in checkpoint_keys
            ]
            stack = create_soap_state(weights[names[0]], len(names), stored_axes)
            self._stacks.append(([weights[name] for name in names], stack))
            for index, name in enumerate(names):
                self.state[name] = {key: tensor[index] for key, tensor in stack.items()}

    @torch.no_grad()
    def step(self, step: int, learning_rate: float) -> None:
        """`step` counts from 1."""
        beta1, beta2 = self.betas
        step_size = learning_rate * (1 - beta2**step) ** 0.5 / (1 - beta1**step)
        for weights, stack in self._stacks:
            exp_avg, exp_avg_sq = (stack[moment] for moment in MOMENT_NAMES)
            row_basis, column_basis = stack.get("rows_basis"), stack.get("columns_basis")
            gradient = torch.stack(get_gradients(weights)).view_as(exp_avg)
            _update_preconditioners(stack, gradient, step)
            rotated = gradient if row_basis is None else row_basis.mT.bmm(gradient)
            rotated = rotated if column_basis is None else rotated.bmm(column_basis)
            exp_avg.lerp_(rotated, 1 - beta1)
            exp_avg_sq.lerp_(rotated.square_(), 1 - beta2)
            update = torch.div(exp_avg, torch.sqrt(exp_avg_sq, out=rotated).add_(EPSILON), out=rotated)
            update = update if row_basis is None else row_basis.bmm(update)
            update = update if column_basis is None else update.bmm(column_basis.mT)
            torch_compat.scale_tensors_(weights, 1 - learning_rate * self.weight_decay)
            torch_compat.add_tensors_(weights, update.view(-1, *weights[0].shape).unbind(), alpha=-step_size)


def _update_preconditioners(stack: dict[str, Tensor], gradient: Tensor, step: int) -> None:
    """Update the covariances, and periodically refine each eigenbasis by one power iteration."""
    is_warmup = step < BASIS_UPDATE_INTERVAL
    if step % 2 and not is_warmup:
        return
    for axis in MAX_PRECONDITIONED_SIZES:
        if (basis := stack.get(f"{axis}_basis")) is None:
            continue
        axis_gradient, exp_avg, exp_avg_sq = (
            tensor if axis == "rows" else tensor.mT
            for tensor in (gradient, *(stack[name] for name in MOMENT_NAMES))
        )
        covariance = stack[f"{axis}_covariance"].baddbmm_(
            axis_gradient, axis_gradient.mT, beta=COVARIANCE_DECAY
        )
        if is_warmup or step % BASIS_UPDATE_INTERVAL == 0:
            _update_basis(basis, covariance, exp_avg, exp_avg_sq)


def _update_basis(basis: Tensor, covariance: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor) -> None:
    """In place. `basis` and `covariance` are [N, size, size], and the moments [N, size, other axis]."""
    # Damping preserves the directions in which the covariance is still zero.
    damping = 1e-6 * covariance.diagonal(0, 1, 2).mean(1) + 1e-20
    iterated = basis.mT.bmm(covariance).addcmul_(damping[:, None, None], basis.mT)  # One row per eigenvector
    order = (basis.mT * iterated).sum(2).argsort(descending=True)
    sorted_indices = torch.arange(len(basis), device=basis.device)[:, None], order
    new_basis = torch.linalg.qr(iterated[sorted_indices].mT.cpu()).Q.to(basis.device)  # MPS has no QR.
    exp_avg.copy_(new_basis.mT.bmm(basis.bmm(exp_avg)))
    # The second moment is permuted, not rotated. Without the clamp, a first moment that rotates into a
    # direction with a near-zero second moment could give a step of thousands of learning rates.
    exp_avg_sq.copy_(exp_avg_sq[sorted_indices].clamp_(min=(exp_avg / MAX_UPDATE_MAGNITUDE).square_()))
    basis.copy_(new_basis)
