"""This machine's matmul throughput and memory."""

import math
import sys
from collections.abc import Callable
from functools import partial

import psutil
import torch
from torch.nn import functional

from acot.errors import AcotError
from acot.kernels import cpu, torch_compat
from acot.kernels.linear import Fp8Linear, quantize_fp8
from acot.training.device_throughput import measure_min_seconds
from acot.training.memory import get_available_memory

# (rows, input features, output features). The CPU shape is a quarter of the largest matmul in pi0.5.
CPU_MATMUL_SHAPE = (532, 2048, 8192)
GPU_MATMUL_SHAPE = (8192, 8192, 8192)


def measure_linear_flops(device: torch.device, precision: str) -> float:
    """FLOP/s of a large `functional.linear`, in float32 or bfloat16."""
    inputs, weight = _create_operands(device, getattr(torch, precision))
    return _measure_flops(partial(functional.linear, inputs, weight), device)


def measure_peak_flops(device: torch.device, precision: str) -> float:
    """FLOP/s of the same matmul with the fastest available kernel for `precision`."""
    if precision == "fp8":
        fp8_inputs, fp8_weight = map(quantize_fp8, _create_operands(device, torch.bfloat16))
        return _measure_flops(
            partial(Fp8Linear(*fp8_weight, None, torch.bfloat16).apply_quantized, *fp8_inputs), device
        )
    dtype = getattr(torch, precision)
    if not cpu.can_pack(device, dtype):
        return measure_linear_flops(device, precision)
    inputs, weight = _create_operands(device, dtype)
    packed_weight = cpu.pack_weight(weight)
    if dtype == torch.int8:
        arguments = inputs.to(torch.uint8), 0, packed_weight, torch.ones(len(weight)), torch.float32
        return _measure_flops(partial(torch_compat.apply_int8_linear, *arguments), device)
    return max(
        _measure_flops(partial(torch_compat.apply_packed_linear, inputs, packed_weight), device),
        measure_linear_flops(device, precision),
    )


def _create_operands(device: torch.device, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    row_count, in_features, out_features = _get_matmul_shape(device)
    values = torch.rand(max(row_count, out_features), in_features, device=device).mul_(50).to(dtype)
    return values[:row_count], values[:out_features]


def _get_matmul_shape(device: torch.device) -> tuple[int, int, int]:
    return CPU_MATMUL_SHAPE if device.type == "cpu" else GPU_MATMUL_SHAPE


def _measure_flops(matmul: Callable[[], object], device: torch.device) -> float:
    return 2 * math.prod(_get_matmul_shape(device)) / measure_min_seconds(matmul, device)


def get_peak_memory(device: torch.device) -> int:
    """The peak memory of this process on `device`, in bytes."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource  # Unavailable on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def validate_available_memory(required_bytes: int, device: torch.device, hint: str) -> None:
    """Raise before allocating, since on a CPU the OOM killer would end a process without a message."""
    available_bytes = get_available_memory(device)
    if required_bytes > available_bytes:
        raise AcotError(
            f"The benchmark needs about {required_bytes / 1e9:.1f} GB, and {device} has "
            f"{available_bytes / 1e9:.1f} GB free. {hint}"
        )
