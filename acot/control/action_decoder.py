"""The boundary between a policy's action space and the joint positions that a guard limits."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from acot.control.guards import Guard, UnsafePlanError
from acot.kinematics.errors import InverseKinematicsError
from acot.types import Plan

if TYPE_CHECKING:  # Not at run time: simulator workers import this module with only NumPy installed.
    from acot.codec.action_converter import ActionConverter


class ActionDecoder:
    """For a policy whose states and actions are the environment's own."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard

    def observe_state(self, state: np.ndarray) -> np.ndarray:
        """Return the policy's state for the arm's. Called at the start of each tick."""
        return state

    def validate_plan(self, plan: Plan) -> None:
        self.guard.validate_plan(plan)

    def get_start_pose(self, chunk: np.ndarray) -> np.ndarray:
        """The pose to which a resting arm must move before it executes `chunk` [H, A]."""
        return chunk[0]

    def decode_action(self, action: np.ndarray) -> np.ndarray:
        """The target for the guard."""
        return action

    def encode_command(self, command: np.ndarray) -> np.ndarray:
        """This tick's guarded `command` in the policy's action space, for the recording."""
        return command


class ConvertingDecoder(ActionDecoder):
    """For a policy with a declared action space. A target without a solution holds the arm."""

    def __init__(self, guard: Guard, converter: ActionConverter) -> None:
        super().__init__(guard)
        self.converter = converter
        self._positions = self._last_command = guard.last_command  # Both as of the start of the tick

    def observe_state(self, state: np.ndarray) -> np.ndarray:
        self._positions, self._last_command = self.converter.get_positions(state), self.guard.last_command
        return self.converter.encode_state(self._positions)

    def validate_plan(self, plan: Plan) -> None:
        action_dim = self.converter.embodiment.action_dim
        for samples in (plan.action_samples, plan.reference_samples):
            if samples is not None and (samples.shape[2:] != (action_dim,) or not samples.size):
                raise UnsafePlanError(
                    f"The plan has shape {samples.shape[1:]}, but its action space has {action_dim} values."
                )
            if samples is not None and (samples.dtype.kind not in "fiu" or not np.isfinite(samples).all()):
                raise UnsafePlanError("The plan contains a non-finite value, so the arm holds its pose.")
        if (start_pose := self._find_start_pose(plan.actions)) is not None:  # Checks its distance
            self.guard.validate_plan(Plan(start_pose[None, None], np.arange(1)))

    def get_start_pose(self, chunk: np.ndarray) -> np.ndarray:
        start_pose = self._find_start_pose(chunk)
        return self._last_command if start_pose is None else start_pose

    def decode_action(self, action: np.ndarray) -> np.ndarray:
        try:
            target = self._compute_target(action)
        except InverseKinematicsError as error:
            self.guard.events[error.reason] += 1
            return self._last_command
        self.guard.validate_actions(target[None])  # Scaling a huge action can overflow.
        return self._limit_joint_step(target) if self.converter.space.is_cartesian("action") else target

    def encode_command(self, command: np.ndarray) -> np.ndarray:
        return self.converter.encode_action(command, self._last_command, self._positions)

    def _compute_target(self, action: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):  # Inverse kinematics and the guard reject non-finite values.
            return self.converter.decode_action(action, self._last_command, self._positions)

    def _find_start_pose(self, chunk: np.ndarray) -> np.ndarray | None:
        """The first target with a solution, since the arm holds until then. A motion starts anywhere."""
        for action in () if self.converter.space.is_motion else chunk:
            with suppress(InverseKinematicsError):
                return self._compute_target(action)
        return None

    def _limit_joint_step(self, target: np.ndarray) -> np.ndarray:
        """Slow all joints equally. The guard clips each separately, which would deflect the end effector."""
        joint_mask, step = self.converter.joint_mask, target - self._last_command
        # The margin prevents a second `speed` event from rounding.
        speed_ratio = (np.abs(step) / self.guard.max_delta)[joint_mask].max() * (1 + 1e-9)
        if speed_ratio <= 1:
            return target
        target = np.where(joint_mask, self._last_command + step / speed_ratio, target)
        is_counted_by_guard = (np.abs(step) > self.guard.max_delta)[~joint_mask].any()
        self.guard.events["speed"] += not is_counted_by_guard
        return target
