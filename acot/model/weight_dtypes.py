"""The storage dtype of each weight at each inference precision."""

import torch
from torch import nn

from acot.kernels.linear import FP8, SMALL_MATRIX_ELEMENTS
from acot.model.network import Network
from acot.model.precision import Float32Linear
from acot.model.siglip import SiglipLayer
from acot.model.transformer import AdaptiveRmsNorm, TransformerLayer

FP8_ALIGNMENT = 16  # The FP8 matmul requires both dimensions of a matrix to be multiples of this.


def resolve_weight_dtypes(network: Network, precision: str) -> dict[str, torch.dtype]:
    """The dtype by parameter name. Only matrices get a reduced precision.

    Projections of states, actions or keypoints stay in float32: coordinates need more than 8 bits.
    """
    backbone = network.backbone
    float32_modules = [backbone.state]
    if not backbone.spec.has_vision_transformer:
        float32_modules += backbone.vision.modules()
    module_dtypes = {
        module: torch.bfloat16
        for module in network.modules()
        if isinstance(module, nn.Linear | nn.Embedding)
        and not (precision == "float32" or isinstance(module, Float32Linear) or module in float32_modules)
    }
    if precision == "int8":
        # A backbone that trains from scratch has only small matrices, for which int8 just saves memory.
        threshold = SMALL_MATRIX_ELEMENTS if backbone.spec.is_pretrained else 0
        folded_linears = {norm.modulation for norm in network.modules() if isinstance(norm, AdaptiveRmsNorm)}
        for linear in _list_layer_linears(network):
            if linear not in folded_linears and linear.weight.numel() > threshold:
                module_dtypes[linear] = torch.int8
    if precision == "fp8":  # The experts have too few tokens to benefit from a faster matmul.
        for linear in _list_layer_linears(backbone):
            if not any(size % FP8_ALIGNMENT for size in linear.weight.shape):
                module_dtypes[linear] = FP8
    weight_dtypes = {module.weight: dtype for module, dtype in module_dtypes.items()}
    return {name: weight_dtypes.get(weight, torch.float32) for name, weight in network.named_parameters()}


def _list_layer_linears(root: nn.Module) -> list[nn.Linear]:
    layers = [module for module in root.modules() if isinstance(module, TransformerLayer | SiglipLayer)]
    return [module for module in nn.ModuleList(layers).modules() if isinstance(module, nn.Linear)]
