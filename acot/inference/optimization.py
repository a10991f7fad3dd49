"""Conversion of a trained network for inference: constant folding and kernel selection."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from acot.checkpoints.lazy_weights import LazyWeights
from acot.kernels import cpu
from acot.kernels.kernel_set import set_kernels
from acot.kernels.linear import FP8, create_linear
from acot.model.expert import ActionExpert
from acot.model.network import Network
from acot.model.transformer import NORM_EPSILON, AdaptiveRmsNorm
from acot.model.weight_dtypes import resolve_weight_dtypes


@torch.no_grad()
def optimize_for_inference(
    network: Network, weights: LazyWeights, device: torch.device, precision: str, steps: int
) -> Network:
    """Load `weights` into a meta-device `network`, one tensor at a time.

    The result supports only sampling, with exactly `steps` flow steps.
    """
    dtypes = resolve_weight_dtypes(network, precision)
    uses_bfloat16 = precision != "float32" and (device.type != "cpu" or cpu.has_bfloat16(device))
    dtype = torch.bfloat16 if uses_bfloat16 else torch.float32

    def read_weight(name: str) -> Tensor:
        weight = weights[name].read()
        if dtypes[name] == torch.int8:
            return weight
        weight = weight.to(device)  # A GPU converts it faster.
        return weight if dtypes[name] == FP8 else weight.to(dtypes[name])

    def load_parameters(module: nn.Module, prefix: str, recurse: bool) -> None:
        names = [name for name, _ in module.named_parameters(recurse=recurse)]
        module.load_state_dict(
            {name: read_weight(f"{prefix}.{name}") for name in names}, strict=False, assign=True
        )

    network.requires_grad_(False).eval()
    for name, expert in network.named_children():
        if isinstance(expert, ActionExpert):
            _fold_time_conditioning(expert, name, load_parameters, device, steps)
    # Largest first, while there is still free memory for a temporary copy
    for name, module in sorted(network.named_modules(), key=lambda item: -_count_direct_parameters(item[1])):
        if isinstance(module, nn.Linear):
            bias = None if module.bias is None else read_weight(f"{name}.bias")
            linear = create_linear(read_weight(f"{name}.weight"), bias, dtypes[f"{name}.weight"], dtype)
            network.set_submodule(name, linear)
        elif _count_direct_parameters(module):
            load_parameters(module, name, False)
    if cpu.has_onednn(device):
        set_kernels(network, cpu.OneDnnKernels(dtype))
    return network


def _count_direct_parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters(recurse=False))


def _fold_time_conditioning(
    expert: ActionExpert,
    prefix: str,
    load_parameters: Callable[[nn.Module, str, bool], None],
    device: torch.device,
    steps: int,
) -> None:
    """Sampling uses only the flow times 0, 1 / steps, ..., 1, so each norm's modulation becomes a table."""
    load_parameters(expert.time_mlp, f"{prefix}.time_mlp", True)
    expert.time_mlp.float()
    conditions = expert.time_mlp(torch.tensor([1 - step / steps for step in range(steps, -1, -1)]).to(device))
    for name, norm in list(expert.named_modules()):
        if isinstance(norm, AdaptiveRmsNorm):
            load_parameters(norm, f"{prefix}.{name}", True)
            expert.set_submodule(name, FoldedNorm(*norm.float().modulation(conditions).chunk(3, -1)))
            del norm.modulation  # Frees the weights before the loop ends
    expert.time_mlp = FoldedTime(steps)
    expert.uses_static_cache = True


class FoldedTime(nn.Module):
    """The condition of a `FoldedNorm`: the flow time itself, or the table index that all tokens share."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps

    def forward(self, time: Tensor) -> Tensor | int:
        # On a GPU, reading the value would synchronize with the device.
        return round(time.item() * self.steps) if time.is_cpu and time.numel() == 1 else time


class FoldedNorm(nn.Module):
    """An `AdaptiveRmsNorm` as a table, whose row i is the modulation at the flow time i / steps."""

    def __init__(self, scale: Tensor, shift: Tensor, gate: Tensor) -> None:
        super().__init__()
        self.steps, width = len(scale) - 1, scale.shape[-1]
        self.table = torch.cat([(1 + scale) * width**0.5, shift, gate], -1)
        self.modulation_by_step = [row.chunk(3) for row in self.table]
        self.norm_epsilon = scale.new_full((), (width * NORM_EPSILON) ** 0.5)

    def forward(self, tokens: Tensor, condition: Tensor | int) -> tuple[Tensor, Tensor]:
        if isinstance(condition, int):
            scale, shift, gate = self.modulation_by_step[condition]
        else:
            indices = (condition * self.steps + 0.5).long()
            scale, shift, gate = torch.embedding(self.table, indices).chunk(3, -1)
        # Three operators, whereas `rms_norm` dispatches ten on a CPU
        l2_norm = torch.linalg.vector_norm(tokens, dim=-1, keepdim=True).hypot_(self.norm_epsilon)
        return torch.addcmul(shift, tokens / l2_norm, scale), gate
