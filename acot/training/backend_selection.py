"""Selection of torch's matmul and attention backends for training on a CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from acot.config import ModelConfig
from acot.kernels import cpu

MAX_MATH_ATTENTION_PATCHES = 256  # Per image. With more, the attention weights exceed all other activations.


@contextmanager
def use_training_backends(device: torch.device, config: ModelConfig, dtype: torch.dtype) -> Iterator[None]:
    """On AMD CPUs with AVX-512, oneDNN's matmul is over twice as fast as MKL's, which is torch's default.

    With the tiny backbone's few tokens, fused attention takes up to ten times as long as the math backend.
    In bfloat16 it takes twice as long, because it uses bfloat16 instructions only on CPUs with AMX.
    """
    with ExitStack() as stack:
        if device.type == "cpu":
            if uses_onednn := _is_onednn_matmul_float32():
                stack.enter_context(_use_onednn_matmul())
            has_fast_matmul = dtype == torch.bfloat16 and uses_onednn and cpu.has_bfloat16(device)
            patch_count = (config.image_size // config.patch_size) ** 2
            if not config.backbone_spec.has_vision_transformer:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            elif has_fast_matmul and patch_count <= MAX_MATH_ATTENTION_PATCHES:
                stack.enter_context(_use_bfloat16_math_attention())
        yield


@contextmanager
def _use_bfloat16_math_attention() -> Iterator[None]:
    """By default the math backend upcasts to float32. The CUDA flag applies to the CPU too."""
    previous = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(previous)


@contextmanager
def _use_onednn_matmul() -> Iterator[None]:
    """torch dispatches float32 matmuls to oneDNN only if reduced precision is allowed."""
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous)


@cache
def _is_onednn_matmul_float32() -> bool:
    """oneDNN reduces the precision only on CPUs with matrix units, such as AMX."""
    values = torch.linspace(1, 2, 512 * 512, device="cpu").view(512, 512)
    with _use_onednn_matmul():
        return values.equal(values @ torch.eye(512, device="cpu"))
