"""An episode as the player shows it, with or without plans. Shapes: T frames, A action dimensions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from acot.kinematics.arm import ArmKinematics
from acot.types import DatasetProblem, Embodiment, Episode


@dataclass(frozen=True, kw_only=True)
class Recording:
    embodiment: Embodiment
    episode: Episode
    caption: str
    notes: Sequence[str]
    problems: Sequence[DatasetProblem] = ()
    arms: Sequence[ArmKinematics] = ()  # From a profile, for the 3D view

    @cached_property
    def measured_states(self) -> dict[int, np.ndarray]:
        """By action dimension, the measured state [T], if both are known to have the same unit."""
        return {
            index: self.episode.state[:, action.state_index]
            for index, action in enumerate(self.embodiment.actions)
            if action.state_index is not None
            and (action.kind == "position" or (action.kind == "gripper" and action.unit))
        }

    @property
    def instruction_changes(self) -> list[tuple[int, str]]:
        """The (first frame, instruction) of each run of equal instructions."""
        pairs = enumerate(pairwise([None, *self.episode.instructions]))
        return [(frame, text or "") for frame, (previous, text) in pairs if text != previous]

    @cached_property
    def axis_ranges(self) -> np.ndarray:
        """[A, 2] The y limits of each dimension."""
        is_constant = np.ptp(self.episode.action, axis=0) == 0
        return self._compute_axis_ranges(self.episode.action, np.where(is_constant, 0.1, 0))

    def _compute_axis_ranges(self, values: np.ndarray, min_span: np.ndarray) -> np.ndarray:
        """[A, 2] Limits that contain `values` [N, A] and the state, and are at least `min_span` [A] apart."""
        low, high = values.min(0), values.max(0)
        for index, state in self.measured_states.items():
            low[index], high[index] = min(low[index], state.min()), max(high[index], state.max())
        # Limit the zoom relative to the dimensions with the same unit, so that noise is not magnified.
        units = np.array([action.unit for action in self.embodiment.actions])
        unit_spans = [0.15 * (high - low)[units == unit].max() if unit else 0 for unit in units]
        half_spans = 0.56 * np.maximum.reduce([high - low, np.array(unit_spans), min_span])
        return (low + high)[:, None] / 2 + half_spans[:, None] * [-1, 1]
