"""Selecting the trainable parameters of a network on the meta device."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from acot.config import TrainConfig
from acot.errors import ConfigError
from acot.model.network import Network
from acot.model.precision import cast_frozen_weights
from acot.training.layers import get_layers

# The submodule paths for each value of train.freeze and train.lora
TOWER_MODULES = {
    "language": ("backbone.words", "backbone.layers", "backbone.last_layer"),
    "vision": ("backbone.vision",),
    "ear": ("ear.layers",),
    "head": ("head.layers",),
}


class LoraLinear(nn.Linear):
    """A frozen layer plus the trainable update lora_up @ lora_down. LoRA's alpha equals the rank."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__(frozen.in_features, frozen.out_features, device="meta")
        self.weight, self.bias = frozen.weight, frozen.bias
        self.lora_down = nn.Parameter(torch.empty(rank, self.in_features, device="meta"))
        self.lora_up = nn.Parameter(torch.empty(self.out_features, rank, device="meta"))

    def forward(self, input: Tensor) -> Tensor:
        update = functional.linear(functional.linear(input, self.lora_down), self.lora_up)
        return super().forward(input) + update


def configure_finetuning(network: Network, config: TrainConfig, dtype: torch.dtype) -> Network:
    modules = dict(network.named_modules())
    for tower in dict.fromkeys([*config.freeze, *config.lora]):
        for name in filter(modules.__contains__, TOWER_MODULES[tower]):  # The EAR may be absent.
            modules[name].requires_grad_(False)
            if tower in config.lora:
                _add_lora(modules[name], config.lora_rank)
    if "vision" in config.lora and not get_layers(network.backbone.vision):
        raise ConfigError(
            f'train.lora includes "vision", but the vision encoder of the {network.config.backbone} backbone '
            "does not support LoRA."
        )
    if config.train_embedding:
        network.backbone.words.requires_grad_(True)
    cast_frozen_weights(dtype, network)
    return network


def _add_lora(tower: nn.Module, rank: int) -> None:
    for parent in list(tower.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear) and name != "modulation":
                setattr(parent, name, LoraLinear(child, rank))
