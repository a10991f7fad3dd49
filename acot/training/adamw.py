"""Fused AdamW. `torch.optim.AdamW` gives the same weights, but imports the compiler, which takes seconds."""

from collections.abc import Mapping

import torch
from torch import Tensor

from acot.kernels import torch_compat
from acot.training.parallel import get_local_shard

MOMENT_NAMES = ("exp_avg", "exp_avg_sq")
EPSILON = 1e-8


class AdamW:
    """`state` maps each parameter name to the moments of this rank's shard."""

    def __init__(
        self, weights: Mapping[str, Tensor], betas: tuple[float, float], weight_decay: float
    ) -> None:
        self.weights, self.betas, self.weight_decay = list(weights.values()), betas, weight_decay
        self.state = {
            name: {moment: torch.zeros_like(get_local_shard(weight)) for moment in MOMENT_NAMES}
            for name, weight in weights.items()
        }

    def step(
        self,
        step: int,
        learning_rate: float,
        gradient_divisor: Tensor | None = None,
        should_skip: Tensor | None = None,
    ) -> None:
        """`step` counts from 1. The weights and moments are unchanged if `should_skip` is 1.

        Both tensors are float32 scalars on the device, which avoids a host synchronization.
        """
        exp_avgs, exp_avg_sqs = ([state[moment] for state in self.state.values()] for moment in MOMENT_NAMES)
        torch_compat.apply_fused_adamw_(
            list(map(get_local_shard, self.weights)),
            list(map(get_local_shard, get_gradients(self.weights))),
            exp_avgs,
            exp_avg_sqs,
            step,
            lr=learning_rate,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=self.weight_decay,
            eps=EPSILON,
            grad_scale=gradient_divisor,
            found_inf=should_skip,
        )


def get_gradients(weights: list[Tensor]) -> list[Tensor]:
    """Every trainable parameter receives a gradient in every pass."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    assert len(gradients) == len(weights)
    return gradients
