"""The forms in which an evaluation accepts a policy."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from acot.checkpoints.manifest import Manifest
from acot.types import Embodiment, Policy

PolicyT = TypeVar("PolicyT", bound=Policy, covariant=True)


class CheckpointPolicy(Policy, Protocol):
    """A policy from `acot.load`. For a policy server, both properties raise AcotError."""

    @property
    def manifest(self) -> Manifest: ...

    @property
    def directory(self) -> Path: ...


@dataclass(frozen=True)
class LazyPolicy(Generic[PolicyT]):
    """Defers loading until the suite has started, so that an invalid task name fails first.

    `load` receives the suite's embodiment, which a stock openpi server needs, or None for a dataset.
    """

    load: Callable[[Embodiment | None], PolicyT]
