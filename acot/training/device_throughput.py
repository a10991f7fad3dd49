"""Measurement of a device's matmul throughput and memory bandwidth."""

import math
import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch.nn import functional

MAX_REPETITIONS = 6
QUICK_MEASUREMENT_SECONDS = 0.05  # The time limit of each measurement at training startup


class DeviceThroughput(NamedTuple):
    flops_per_second: float
    bytes_per_second: float


@cache
def measure_device_throughput(device: torch.device, dtype: torch.dtype) -> DeviceThroughput:
    """Call it inside `use_training_backends`, which selects the CPU's matmul library."""
    size, length = {"cuda": (8192, 2**26), "mps": (2048, 2**25)}.get(device.type, (768, 2**23))
    matrix = torch.arange(size * size, dtype=torch.float32, device=device).sin_().to(dtype).view(size, size)
    vector = torch.ones(length, device=device)
    matmul_seconds = measure_min_seconds(
        lambda: functional.linear(matrix, matrix), device, QUICK_MEASUREMENT_SECONDS
    )
    add_seconds = measure_min_seconds(lambda: vector.add_(1), device, QUICK_MEASUREMENT_SECONDS)
    return DeviceThroughput(2 * size**3 / matmul_seconds, 2 * vector.nbytes / add_seconds)


def measure_min_seconds(
    operation: Callable[[], object], device: torch.device, time_limit: float = math.inf
) -> float:
    """Return the fastest of MAX_REPETITIONS runs. Stop early `time_limit` seconds after the first run."""
    min_seconds = deadline = math.inf
    for _ in range(MAX_REPETITIONS):
        start = get_synchronized_time(device)
        operation()
        end = get_synchronized_time(device)
        min_seconds = min(min_seconds, end - start)
        if end > deadline:
            break
        deadline = min(deadline, end + time_limit)
    return min_seconds


def get_synchronized_time(device: torch.device) -> float:
    """Return `time.perf_counter()` after `device` has finished its queued work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
