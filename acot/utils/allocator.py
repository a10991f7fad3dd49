"""Configures glibc's allocator to reuse freed memory.

By default, glibc returns large blocks to the OS. Their page faults take a quarter of a CPU training step.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4  # mallopt's parameter ids
# The values that glibc's dynamic thresholds reach after a program has freed a large block
DEFAULT_PARAMETERS = {MMAP_MAX: 2**16, MMAP_THRESHOLD: 2**25, TRIM_THRESHOLD: 2**26}
UNLIMITED = -1


def set_trim_threshold(max_bytes: int = 2**30) -> None:
    """Retain up to `max_bytes` of freed heap, and disable mmap allocations. Affects the whole process."""
    if library := _load_glibc():
        library.mallopt(MMAP_MAX, 0)
        library.mallopt(TRIM_THRESHOLD, max_bytes)


@contextmanager
def reuse_freed_memory() -> Iterator[None]:
    """Retain all freed memory within the block, and return it to the OS afterwards."""
    set_trim_threshold(UNLIMITED)
    try:
        yield
    finally:
        if library := _load_glibc():
            for parameter, value in DEFAULT_PARAMETERS.items():
                library.mallopt(parameter, value)
            library.malloc_trim(0)


def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
