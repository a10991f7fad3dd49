"""Queries of a device's total and available memory."""

import gc
import os

import torch

from acot.utils.cgroups import get_available_host_memory, get_total_host_memory


def get_total_memory(device: torch.device) -> int:
    """Total bytes, capped by the container's limit or torch's per-process memory fraction."""
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        return int(torch.cuda.mem_get_info(index)[1] * torch.cuda.get_per_process_memory_fraction(index))
    return get_total_host_memory()


def get_available_memory(device: torch.device) -> int:
    """Bytes that this process can still allocate."""
    if device.type == "cuda":
        capacity = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        return min(capacity, get_total_memory(device)) - torch.cuda.memory_allocated(device)
    available = get_available_host_memory(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return min(available, torch.mps.recommended_max_memory()) if device.type == "mps" else available


def release_cached_memory(device: torch.device) -> None:
    """Call it outside the `except` block, whose traceback keeps the failed pass's activations alive."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
