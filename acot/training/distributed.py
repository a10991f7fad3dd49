"""Process groups for training under torchrun. A single process has a world size of 1."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
from torch import distributed

from acot.errors import AcotError, ConfigError
from acot.model.devices import resolve_device

Value = TypeVar("Value")

GLOO_GROUP_TIMEOUT = timedelta(days=7)  # One rank may be downloading weights or building a cache.


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    gloo_group: Any = None  # The process group for collectives on Python objects

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def gather_objects(self, value: Value) -> list[Value]:
        """All-gather a picklable `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value, self.gloo_group)
        return values

    @contextmanager
    def synchronize_errors(self) -> Iterator[None]:
        """End with a barrier that raises on every rank if one failed, which prevents a deadlock."""
        try:
            yield
        except (AcotError, OSError) as error:
            self.gather_objects(f"Rank {self.rank} failed: {error}")
            raise
        if failures := list(filter(None, self.gather_objects(""))):
            raise AcotError(failures[0])

    def partition_indices(self, count: int, max_size: int | None) -> list[range]:
        """Split this rank's shard of range(count) into micro-batches of at most `max_size` indices.

        FSDP requires the same pass count on every rank, so some ranges may be empty.
        """
        pass_count = math.ceil(count / self.world_size / max_size) if max_size else 1
        pass_indices = np.arange(self.rank * pass_count, (self.rank + 1) * pass_count + 1)
        boundaries = (pass_indices * count // (self.world_size * pass_count)).tolist()
        return list(map(range, boundaries, boundaries[1:]))


@contextmanager
def init_distributed(device_name: str) -> Iterator[DistributedContext]:
    device = resolve_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistributedContext(device)
        return
    if device.type == "mps" or device.index is not None:
        raise ConfigError(f'train.device must be "cuda" or "cpu" with more than one rank, got "{device}".')
    if device.type == "cuda":
        device = resolve_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    with _redirect_stdout_descriptor():  # Gloo prints a line on connecting, which would corrupt --json.
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        gloo_group = distributed.new_group(backend="gloo", timeout=GLOO_GROUP_TIMEOUT)
    yield DistributedContext(device, distributed.get_rank(), distributed.get_world_size(), gloo_group)
    # Skipped after an error, where it could block on stuck ranks. torchrun terminates them.
    distributed.destroy_process_group()


@contextmanager
def _redirect_stdout_descriptor() -> Iterator[None]:
    """Send what native code writes to standard output to standard error."""
    original_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(original_descriptor, 1)
        os.close(original_descriptor)
