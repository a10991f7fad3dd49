"""Precision selection and mixed precision.

Matmuls run in bfloat16. Norms, positions, the residual stream and the actions stay in float32.
"""

from typing import Literal

import torch
from torch import Tensor, nn

from acot.config import ModelConfig
from acot.errors import ConfigError
from acot.kernels import cpu
from acot.kernels.linear import SMALL_MATRIX_ELEMENTS

# "resume_float32" is training that resumes a run whose stored precision is not bfloat16.
PrecisionMode = Literal["training", "resume_float32", "inference"]

TRAINING_PRECISIONS = ("float32", "bfloat16")
INFERENCE_PRECISIONS = (*TRAINING_PRECISIONS, "fp8", "int8")
MIN_FP8_CAPABILITY = (8, 9)
MIN_CPU_BFLOAT16_TRAINING_WIDTH = 512  # Matmuls do not dominate the step time of a narrower language model.


def resolve_precision(requested: str, config: ModelConfig, device: torch.device, mode: PrecisionMode) -> str:
    """Validate `requested`, or resolve "auto" to "bfloat16" where that is faster than "float32"."""
    if requested == "auto":
        return "bfloat16" if _should_use_bfloat16(config, device, mode) else "float32"
    choices = INFERENCE_PRECISIONS if mode == "inference" else TRAINING_PRECISIONS
    if requested not in choices:
        raise ConfigError(f"Unknown precision '{requested}'. Choose from: auto, {', '.join(choices)}.")
    if requested == "int8" and not cpu.has_onednn(device):
        raise ConfigError(f"Precision int8 requires an x86 CPU, got device '{device}'. Choose bfloat16.")
    if requested == "fp8" and not (
        device.type == "cuda" and torch.cuda.get_device_capability(device) >= MIN_FP8_CAPABILITY
    ):
        raise ConfigError(
            "Precision fp8 requires a CUDA device of compute capability 8.9 or higher, such as an RTX 4090 "
            f"or an H100, got device '{device}'. Choose bfloat16."
        )
    return requested


def has_large_matrices(config: ModelConfig) -> bool:
    """Whether matmuls dominate the inference time."""
    mlp_elements = config.language_width * config.language_mlp
    return config.backbone_spec.is_pretrained and mlp_elements > SMALL_MATRIX_ELEMENTS


def _should_use_bfloat16(config: ModelConfig, device: torch.device, mode: PrecisionMode) -> bool:
    if not (config.backbone_spec.is_pretrained and cpu.has_bfloat16(device)):
        return False
    if mode == "inference":
        return has_large_matrices(config)
    if device.type == "cuda":
        return True
    # A run that is resumed on a CPU stays in float32 if it was trained in float32.
    return mode == "training" and config.language_width >= MIN_CPU_BFLOAT16_TRAINING_WIDTH


class Float32Linear(nn.Linear):
    """Ignores autocast, since bfloat16 would round an action to 1 part in 256."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast("cpu" if input.is_meta else input.device.type, enabled=False):
            return super().forward(input.float())


def use_autocast(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    # The autocast cache would hold a second copy of every trainable matrix.
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=False)


def cast_frozen_weights(dtype: torch.dtype, network: nn.Module) -> None:
    """Store frozen matrices in the compute `dtype`, since they need no float32 master copy."""
    for module in network.modules():
        is_castable = isinstance(module, nn.Linear | nn.Embedding) and not isinstance(module, Float32Linear)
        if is_castable and isinstance(weight := module.weight, Tensor) and not weight.requires_grad:
            module.weight = nn.Parameter(weight.to(dtype), requires_grad=False)
