"""train.compile: one compilation per kind of layer, shared by all layers of that kind."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from acot.kernels import torch_compat
from acot.kernels.kernel_set import KernelSet, MatmulAttentionKernels, set_kernels
from acot.model.network import Network
from acot.training.layers import TrainingLayer, get_layers

# All towers share `TransformerLayer.forward`, and each micro-batch size and prompt length recompiles it.
RECOMPILE_LIMIT = 256


class LayerCompiler:
    """Imports torch's compiler only once `enable` is called, since that takes seconds."""

    def __init__(self, network: Network, device: torch.device) -> None:
        self._network, self._device = network, device
        self._has_compiled_modules = self.is_enabled = False

    def enable(self) -> None:
        network = self._network
        modules: list[nn.Module | None] = [*get_layers(network)]
        if not get_layers(network.backbone.vision):  # A tiny model spends most of its time outside layers.
            modules += [network.backbone.vision, network.iar, network.agp]
        for module in filter(None, modules):
            module.compile(dynamic=False)
        self._has_compiled_modules = True
        self._set_enabled(True)

    def disable(self) -> None:
        self._set_enabled(False)

    def _set_enabled(self, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        for layer in get_layers(self._network):
            assert isinstance(layer, TrainingLayer)
            layer.is_compiled = is_enabled
        if self._device.type == "cuda":  # Only the compiler fuses the mask and the softmax.
            set_kernels(self._network, MatmulAttentionKernels() if is_enabled else KernelSet())

    def run_compiled(self) -> AbstractContextManager[object]:
        """The context for training passes. They run eagerly unless compilation is enabled."""
        if self.is_enabled:
            return torch_compat.override_recompile_limit(RECOMPILE_LIMIT)
        return self.run_eagerly()

    def run_eagerly(self) -> AbstractContextManager[object]:
        return torch.compiler.set_stance("force_eager") if self._has_compiled_modules else nullcontext()

    def is_compiler_error(self, error: Exception) -> bool:
        return self.is_enabled and torch_compat.is_compiler_error(error)


def find_compiler_error(device: torch.device) -> Exception | None:
    """Compile and run a small kernel. Return the compiler's error, if any."""
    try:
        torch.compile(lambda values: values.sin() + 1, dynamic=False)(torch.zeros(8, device=device))
    except Exception as error:
        if not torch_compat.is_compiler_error(error):
            raise
        return error
    return None
