"""Weights that are read one tensor at a time, so that loading never holds two copies of a model."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from acot.checkpoints.manifest import Ancestry, Manifest
from acot.codec.tokenizer import Tokenizer

MAX_LISTED_MISMATCHES = 20
MAX_HASHED_ELEMENTS = 2**16


class LazyTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Tensor]  # Returns any floating dtype, on the CPU unless the source has a device.


LazyWeights = Mapping[str, LazyTensor]


@dataclass(frozen=True)
class PretrainedModel:
    """The pretrained model that train.start refers to."""

    model_settings: dict[str, Any]  # The [model] values that the weights require
    weights: LazyWeights  # By acot's parameter names. Modules that the source lacks are absent.
    tokenizer: Tokenizer
    manifest: Manifest | None = None  # None unless the source is an acot checkpoint
    is_trained_on_robot_data: bool = True  # False for a vision-language model

    def compute_ancestry(self) -> Ancestry:
        if self.manifest:
            return self.manifest.compute_ancestry()
        return Ancestry(is_complete=not self.is_trained_on_robot_data)

    def compute_weights_id(self) -> str:
        """Without a manifest, only the small tensors are hashed: training changes biases and norms too."""
        if self.manifest:
            return self.manifest.compute_weights_id()
        digest = hashlib.blake2b(digest_size=8)
        for _, tensor in sorted(self.weights.items()):
            if math.prod(tensor.shape) <= MAX_HASHED_ELEMENTS:
                digest.update(tensor.read().float().numpy().tobytes())
        return digest.hexdigest()


def find_shape_mismatches(
    actual: Mapping[str, Iterable[int]], expected: Mapping[str, Iterable[int]]
) -> list[str]:
    """Describe each missing, unexpected or wrongly shaped tensor. The arguments map names to shapes."""
    mismatches = [f"{name} is missing" for name in expected if name not in actual]
    mismatches += [f"{name} is extra" for name in actual if name not in expected]
    return mismatches + [
        f"{name} is {list(actual[name])}, not {list(shape)}"
        for name, shape in expected.items()
        if name in actual and list(actual[name]) != list(shape)
    ]


def format_mismatches(mismatches: list[str]) -> str:
    omitted_count = len(mismatches) - MAX_LISTED_MISMATCHES
    remainder = [f"and {omitted_count} more"] if omitted_count > 0 else []
    return "\n  ".join(["", *mismatches[:MAX_LISTED_MISMATCHES], *remainder])
