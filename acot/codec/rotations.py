"""Rotation formats with several equivalent encodings: wrapping angles, quaternions and rotation vectors.

Shapes: B batch, T timesteps, W values of one rotation (1, 4 or 3).
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from acot.codec.statistics import Statistics

RotationKind = Literal["angle", "quaternion", "rotation vector"]
ROTATION_WIDTHS: dict[RotationKind, int] = {"angle": 1, "quaternion": 4, "rotation vector": 3}


@dataclass(frozen=True)
class Rotation:
    """Consecutive dimensions of a state or an action, from index `start`."""

    kind: RotationKind
    start: int
    period: float = math.tau  # The distance between two equivalent encodings
    center: tuple[float, ...] = ()  # [W]. The network gets the encoding that is nearest to it.
    raw_statistics: Statistics | None = None  # [W], of the values as the robot reports them
    state_start: int | None = None  # For an action: where the state measures the same rotation

    @property
    def indices(self) -> range:
        return range(self.start, self.start + ROTATION_WIDTHS[self.kind])

    @property
    def columns(self) -> slice:
        return slice(self.start, self.indices.stop)

    def align_values(self, values: np.ndarray, anchor: np.ndarray | tuple[float, ...]) -> np.ndarray:
        """The encoding of `values` [..., W] that is nearest to `anchor`, which broadcasts to them."""
        if self.kind == "angle":
            return values - self.period * np.round((values - anchor) / self.period)
        projection = (values * anchor).sum(-1, keepdims=True)
        if self.kind == "quaternion":
            return np.where(projection < 0, -values, values)
        angle = np.linalg.norm(values, axis=-1, keepdims=True).clip(min=1e-9)
        return values * (1 + self.period * np.round((projection / angle - angle) / self.period) / angle)

    def unwrap_trajectory(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """This rotation in `actions` [B, T, A] as a continuous path [B, T, W] from `state` [B, S]."""
        trajectory = actions[..., self.columns]
        if self.state_start is None:
            return self.align_values(trajectory, self.center)
        trajectory = trajectory.copy()
        anchor = state[:, self.state_start : self.state_start + ROTATION_WIDTHS[self.kind]]
        for step in range(trajectory.shape[1]):
            anchor = trajectory[:, step] = self.align_values(trajectory[:, step], anchor)
        return trajectory


@dataclass(frozen=True)
class Rotations:
    """The rotations that are discontinuous in the training data."""

    state: tuple[Rotation, ...] = ()
    actions: tuple[Rotation, ...] = ()

    def unwrap_actions(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """`actions` [B, T, A] without a discontinuity between timesteps, or from `state` [B, S]."""
        unwrapped = actions.copy() if self.actions else actions
        for rotation in self.actions:
            unwrapped[..., rotation.columns] = rotation.unwrap_trajectory(actions, state)
        return unwrapped

    def align_actions(self, actions: np.ndarray, target: np.ndarray) -> np.ndarray:
        """`actions` [..., A] in the encoding nearest to `target` [..., A], so that both can be subtracted."""
        if not self.actions:
            return actions
        aligned = np.broadcast_arrays(actions, target)[0].copy()
        for rotation in self.actions:
            columns = rotation.columns
            aligned[..., columns] = rotation.align_values(aligned[..., columns], target[..., columns])
        return aligned


def align_to_centers(values: np.ndarray, rotations: tuple[Rotation, ...]) -> np.ndarray:
    """`values` [..., D] with each rotation in the encoding nearest to its center."""
    centered = values.copy() if rotations else values
    for rotation in rotations:
        columns = rotation.columns
        centered[..., columns] = rotation.align_values(values[..., columns], rotation.center)
    return centered
