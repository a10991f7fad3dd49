"""Device selection and out-of-memory errors."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from acot.errors import AcotError, ConfigError

OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")


def resolve_device(name: str) -> torch.device:
    """`auto` prefers CUDA, then Apple's MPS, then the CPU."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    available = ["cuda", *(f"cuda:{index}" for index in range(gpu_count))] if gpu_count else []
    available += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if name != "auto" and name not in available:
        raise ConfigError(f"This machine has no device '{name}'. Choose from: auto, {', '.join(available)}.")
    return torch.device(available[0] if name == "auto" else name)


def is_out_of_memory(error: BaseException) -> bool:
    """Also matches messages: only CUDA raises `OutOfMemoryError`, and `torch.compile` wraps it."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        message in str(error) for message in OUT_OF_MEMORY_MESSAGES
    )


@contextmanager
def translate_memory_errors(hint: str) -> Iterator[None]:
    """Raise an out-of-memory error as an `AcotError` that ends with `hint`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise AcotError(f"The device ran out of memory. {hint}") from None
