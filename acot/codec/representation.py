"""The transforms before normalization: ALOHA conversion, rotation unwrapping and relative actions.

Shapes: B batch, T timesteps, S state dimensions, A action dimensions.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field

import numpy as np

from acot.codec import aloha
from acot.codec.rotations import Rotation, Rotations, align_to_centers
from acot.codec.statistics import Statistics


def compute_action_origins(state: np.ndarray, relative: dict[int, int], action_dim: int) -> np.ndarray:
    """[B, 1, A]: `state` [B, S] for relative action dimensions, and zero for absolute ones."""
    origins = np.zeros((len(state), 1, action_dim), np.float32)
    origins[:, 0, list(relative)] = state[:, list(relative.values())]
    return origins


@dataclass(frozen=True)
class Representation:
    """Statistics are computed on encoded values. Every `state` argument is in the robot's coordinates."""

    relative: dict[int, int]
    rotations: Rotations = field(default_factory=Rotations)
    adapt_to_pi: bool = False

    def encode_state(self, state: np.ndarray) -> np.ndarray:
        """[..., S]"""
        return align_to_centers(self._convert_state(state), self.rotations.state)

    def encode_actions(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """[B, T, A], from `actions` [B, T, A] and `state` [B, S]."""
        state = self.encode_state(state)
        actions = aloha.convert_actions_to_pi(actions) if self.adapt_to_pi else actions
        return self.rotations.unwrap_actions(actions, state) - compute_action_origins(
            state, self.relative, actions.shape[2]
        )

    def decode_actions(self, encoded: np.ndarray, state: np.ndarray) -> np.ndarray:
        """The inverse of `encode_actions`. A rotation continues from `state`, without wrapping."""
        actions = encoded + compute_action_origins(self.encode_state(state), self.relative, encoded.shape[2])
        actions = self.rotations.unwrap_actions(actions, self._convert_state(state))
        return aloha.convert_actions_from_pi(actions) if self.adapt_to_pi else actions

    def decode_state_statistics(self, statistics: Statistics) -> Statistics:
        """An estimate of the statistics of the state as the robot reports it."""
        statistics = _restore_raw_statistics(statistics, self.rotations.state)
        return _map_statistics(statistics, aloha.convert_state_from_pi) if self.adapt_to_pi else statistics

    def decode_action_statistics(self, statistics: Statistics) -> Statistics:
        """An estimate of the statistics of the robot's actions. Relative dimensions remain offsets."""
        absolute_rotations = tuple(
            rotation for rotation in self.rotations.actions if rotation.start not in self.relative
        )
        statistics = _restore_raw_statistics(statistics, absolute_rotations)
        if not self.adapt_to_pi:
            return statistics
        bias = aloha.convert_actions_from_pi(np.zeros(aloha.ACTION_DIM))
        bias *= np.isin(np.arange(aloha.ACTION_DIM), list(self.relative))
        return _map_statistics(statistics, lambda values: aloha.convert_actions_from_pi(values) - bias)

    def _convert_state(self, state: np.ndarray) -> np.ndarray:
        return aloha.convert_state_to_pi(state) if self.adapt_to_pi else state


def _restore_raw_statistics(statistics: Statistics, rotations: tuple[Rotation, ...]) -> Statistics:
    columns = {name: np.array(values) for name, values in asdict(statistics).items()}
    for rotation in rotations:
        assert rotation.raw_statistics
        for name, values in asdict(rotation.raw_statistics).items():
            columns[name][rotation.columns] = values
    return Statistics(**{name: tuple(values.tolist()) for name, values in columns.items()})


def _map_statistics(statistics: Statistics, convert: Callable[[np.ndarray], np.ndarray]) -> Statistics:
    """`convert` must be monotonic in each dimension of its argument [..., D]."""
    mean, std = np.array([statistics.mean, statistics.std])
    order_statistics = np.sort(
        convert(np.array([statistics.min, statistics.q01, statistics.q99, statistics.max])), 0
    )
    rows = np.array([convert(mean), np.abs(convert(mean + std) - convert(mean - std)) / 2, *order_statistics])
    return Statistics(*map(tuple, rows.tolist()))
