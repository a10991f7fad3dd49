"""Training subclasses of the transformer layers, for activation checkpointing and `torch.compile`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from acot.model.network import Network
from acot.model.siglip import SiglipLayer
from acot.model.transformer import TransformerLayer


class TrainingLayer(nn.Module):
    """Checkpointing wraps the compiled call, so that switching it on or off compiles nothing."""

    is_checkpointed = False
    is_compiled = False
    needs_backward = False

    def __call__(self, tokens: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return super().__call__(tokens, *args, **kwargs)
        if self.is_compiled:
            # A tower's first or last layer would otherwise fail the guards on strides and requires_grad.
            tokens = tokens.contiguous()
            if self.needs_backward and not tokens.requires_grad:
                tokens = tokens.detach().requires_grad_()
            if prefix_cache := kwargs.get("prefix_cache"):
                kwargs["prefix_cache"] = tuple(part.contiguous() for part in prefix_cache)
        if self.is_checkpointed:
            return checkpoint(
                super().__call__,
                tokens,
                *args,
                use_reentrant=False,
                preserve_rng_state=False,
                **kwargs,
            )
        return super().__call__(tokens, *args, **kwargs)


class TrainingTransformerLayer(TrainingLayer, TransformerLayer):
    pass


class TrainingSiglipLayer(TrainingLayer, SiglipLayer):
    pass


def get_layers(module: nn.Module) -> list[nn.Module]:
    return [child for child in module.modules() if isinstance(child, TransformerLayer | SiglipLayer)]


def is_trainable(*modules: nn.Module | None) -> bool:
    return any(weight.requires_grad for module in modules if module for weight in module.parameters())


def get_backward_layers(network: Network) -> list[nn.Module]:
    """The layers that the backward pass visits, in the order in which they are checkpointed.

    The vision encoder frees the most memory per recomputed FLOP, and the experts the least per kernel.
    """
    backbone = network.backbone
    towers: list[nn.Module | None] = [backbone.vision] if is_trainable(backbone.vision) else []
    if is_trainable(backbone.vision, backbone.words, backbone.state, backbone.layers):
        towers.append(backbone.layers)
    return [layer for tower in (*towers, network.ear, network.head) if tower for layer in get_layers(tower)]


def convert_layers(network: Network) -> None:
    """Switch each layer to a `TrainingLayer` subclass, as FSDP2 does. A wrapper would rename parameters."""
    backward_layers = set(get_backward_layers(network))
    for layer in get_layers(network):
        layer.__class__ = (
            TrainingTransformerLayer if isinstance(layer, TransformerLayer) else TrainingSiglipLayer
        )
        assert isinstance(layer, TrainingLayer)
        layer.needs_backward = layer in backward_layers


def set_checkpointed_layers(network: Network, layer_count: int) -> None:
    for index, layer in enumerate(get_backward_layers(network)):
        assert isinstance(layer, TrainingLayer)
        layer.is_checkpointed = index < layer_count
