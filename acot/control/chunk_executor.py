"""Selects the next action of the current chunk, and decides when to replan."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from acot.control.action_decoder import ActionDecoder, ConvertingDecoder
from acot.control.guards import Guard
from acot.types import Observation, Plan, Request

if TYPE_CHECKING:  # Not at run time: simulator workers import this module with only NumPy installed.
    from acot.codec.action_converter import ActionConverter


def get_replan_interval(horizon: int) -> int:
    """Steps from one plan's observation to the next. The monitor's threshold is calibrated for this."""
    return max(1, horizon // 2)


class ChunkExecutor:
    """Executes `replan_every` actions per chunk, by default half. The environment pauses during planning.

    A chunk stays in the policy's action space. With a `converter`, each action becomes a joint target only at
    the tick that executes it, so a delta or a velocity applies once, and never while the arm waits.
    """

    always_reads_images = False  # Reading images at every tick detects camera faults.

    def __init__(
        self, guard: Guard, replan_every: int | None = None, converter: ActionConverter | None = None
    ) -> None:
        self.guard, self.replan_every = guard, replan_every
        self.decoder = ConvertingDecoder(guard, converter) if converter else ActionDecoder(guard)
        self.pending_request: Request | None = None
        self.chunk = np.empty((0, len(guard.last_command)))  # Index 0 is the step of its observation.
        self.executed_count = 0

    @property
    def is_plan_due(self) -> bool:
        horizon = len(self.chunk)
        replan_interval = min(horizon, self.replan_every or get_replan_interval(horizon))
        return not self.pending_request and self.executed_count >= replan_interval

    def begin_tick(self, state: np.ndarray) -> np.ndarray:
        """Validate the arm's `state`, and return the state that the policy observes."""
        self.guard.validate_state(state)
        return self.decoder.observe_state(state)

    def create_request(self, observation: Observation, seed: int, samples: int) -> Request:
        self.pending_request = Request(observation, seed, samples)
        return self.pending_request

    def receive_plan(self, plan: Plan) -> bool:
        """Accept the plan for `pending_request`. Return whether it will be executed."""
        self.decoder.validate_plan(plan)
        self.pending_request, self.chunk, self.executed_count = None, plan.actions, 0
        return True

    def pop_action(self) -> np.ndarray | None:
        """The next action as a target for the guard, or None if the chunk has run out."""
        if self.executed_count >= len(self.chunk):
            return None
        self.executed_count += 1
        return self._decode_action(self.chunk[self.executed_count - 1])

    def get_idle_action(self) -> np.ndarray:
        """The action to send when `pop_action` returns None."""
        return self.guard.last_command

    def _decode_action(self, action: np.ndarray) -> np.ndarray:
        return self.decoder.decode_action(action)
