"""Conversion between an arm's joint positions and a policy's declared action space.

Shapes: S and A are the policy's state and action dimensions, J the arm's joints and grippers, T timesteps.
A pose is a [4, 4] transform in meters, of the data's tool frame in the data's base frame.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from acot.action_space import Modality, count_rotation_values
from acot.codec.action_layout import annotate_actions, find_layout, find_rotations
from acot.codec.rotation_forms import decode_rotation, encode_rotation
from acot.kinematics.errors import InverseKinematicsError
from acot.types import Embodiment, Limits, Plan, compute_gripper_mask

if TYPE_CHECKING:  # Not at run time: it imports MuJoCo, which only an arm with kinematics needs.
    from acot.kinematics.arm import ArmKinematics

METERS_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001}
DISTANT_POSE_ITERATION_COUNT = 200


class ActionConverter:
    """A stateless converter for a `policy` and an `arm` that passed the compatibility check.

    `state_mean` [S] is the training data's. It selects among the equivalent encodings of a rotation.
    `embodiment` describes the converted states and actions, and the arm's cameras.
    """

    def __init__(
        self, policy: Embodiment, arm: Embodiment, limits: Limits, state_mean: Sequence[float] | None = None
    ) -> None:
        state_mask, action_mask = (find_layout(policy, name, arm, limits) for name in ("state", "action"))
        assert policy.action_space and state_mask is not None and action_mask is not None
        self.space = space = policy.action_space
        self.state_mask, self.action_mask, self.limits = state_mask, action_mask, limits
        self.embodiment = annotate_actions(
            replace(policy, robot=arm.robot, cameras=arm.cameras, fps=policy.fps or arm.fps),
            space,
            action_mask,
        )
        self._measured_indices = [action.state_index or 0 for action in arm.actions]
        self.joint_mask = ~compute_gripper_mask(arm)
        self._arms: Sequence[ArmKinematics] = limits.workspace.arms if limits.workspace else ()
        self._state_mean = None if state_mean is None else np.array(state_mean)
        self._state_rotations = find_rotations(space, "state", state_mask)
        self.step_scale = np.resize(
            1.0 if space.scale is None else space.scale, np.count_nonzero(~action_mask)
        )
        if space.type == "joint_velocity":
            self.step_scale = self.step_scale / self.embodiment.fps
        self._base_transform, self._tool_transform = np.eye(4), np.eye(4)
        self._base_transform[:3, 3] = space.base_position or 0
        tool_angles = np.radians(space.tool_rotation or (0, 0, 0))
        self._tool_transform[:3, :3] = decode_rotation(tool_angles, "euler_xyz_extrinsic")

    def get_positions(self, arm_state: np.ndarray) -> np.ndarray:
        """The measured positions [J], in the order of a command."""
        return arm_state[self._measured_indices].astype(np.float64)

    def encode_state(self, positions: np.ndarray) -> np.ndarray:
        """The policy's state [S] for the measured `positions` [J]."""
        state = np.empty(len(self.state_mask))
        if self.space.is_cartesian("state"):
            poses = [self._encode_pose(self._compute_pose(arm, positions), "state") for arm in self._arms]
            state[~self.state_mask] = np.concatenate(poses)
        else:
            state[~self.state_mask] = positions[self.joint_mask]
        if self.state_mask.any():
            state[self.state_mask] = self._encode_grippers(positions, "state", self.space.state_gripper)
        if self._state_mean is not None:
            state = self._state_rotations.align_actions(state, self._state_mean)
        return state.astype(np.float32)

    def decode_state(self, state: np.ndarray, command: np.ndarray) -> np.ndarray:
        """A copy of `command` [J] with joints that have the policy's `state` [S], which may be distant."""
        positions, values = command.astype(np.float64), state[~self.state_mask].astype(np.float64)
        if not self.space.is_cartesian("state"):
            positions[self.joint_mask] = values
            return positions
        low, high = self.limits.low, self.limits.high
        for arm, arm_values in zip(self._arms, values.reshape(len(self._arms), -1), strict=True):
            pose = self._decode_pose(arm_values, "state")
            if self.space.state_rotation == "none":
                pose[:3, :3] = self._compute_pose(arm, positions)[:3, :3]
            pose = self._convert_to_model_frames(pose)
            positions = arm.solve_least_squares(pose, positions, low, high, DISTANT_POSE_ITERATION_COUNT)
            positions = arm.solve_ik(pose, positions, low, high)
        return positions

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        """The values of `action` [A] other than grippers, in their unit and per control step."""
        limit = self.space.clip or np.inf
        return action[~self.action_mask].astype(np.float64).clip(-limit, limit) * self.step_scale

    def decode_action(
        self, action: np.ndarray, last_command: np.ndarray, positions: np.ndarray
    ) -> np.ndarray:
        """The target [J] of `action` [A], given the last guarded command and the measured `positions` [J].

        A motion starts from one of these two, never from an earlier target, so clipping causes no wind-up.
        Raises InverseKinematicsError if an end-effector target has no solution.
        """
        origin = positions if self.space.origin == "state" else last_command
        values, target = self.scale_action(action), last_command.astype(np.float64)
        if self.space.is_cartesian("action"):
            for arm, arm_values in zip(self._arms, values.reshape(len(self._arms), -1), strict=True):
                pose = self._decode_pose(arm_values, "action")
                if self.space.is_motion:
                    pose = self._apply_delta(self._compute_pose(arm, origin), pose)
                if self.space.rotation == "none":  # The measured orientation would drift under load.
                    pose[:3, :3] = self._compute_pose(arm, last_command)[:3, :3]
                pose = self._convert_to_model_frames(pose)
                target = arm.solve_ik(pose, target, self.limits.low, self.limits.high)
        else:
            target[self.joint_mask] = values + (origin[self.joint_mask] if self.space.is_motion else 0)
        if self.action_mask.any():
            indices = self._get_gripper_indices("action")
            target[indices] = self._decode_grippers(action[self.action_mask], indices)
        return target

    def encode_action(
        self, command: np.ndarray, last_command: np.ndarray, positions: np.ndarray
    ) -> np.ndarray:
        """The action [A] whose target is `command` [J]: the inverse of `decode_action`."""
        origin = positions if self.space.origin == "state" else last_command
        if self.space.is_cartesian("action"):
            poses = [self._compute_pose(arm, command) for arm in self._arms]
            if self.space.is_motion:
                origins = [self._compute_pose(arm, origin) for arm in self._arms]
                poses = list(map(self._compute_delta, origins, poses))
            values = np.concatenate([self._encode_pose(pose, "action") for pose in poses])
        else:
            values = (command - origin if self.space.is_motion else command)[self.joint_mask]
        action = np.empty(len(self.action_mask))
        action[~self.action_mask] = values / self.step_scale
        if self.action_mask.any():
            endpoints = self.space.gripper and [self.space.gripper]
            action[self.action_mask] = self._encode_grippers(command, "action", endpoints)
        return action

    def compute_joint_plan(self, plan: Plan, positions: np.ndarray, tracking_fraction: float) -> Plan:
        """The first sample of `plan` as joint positions, for drawing. The arm starts at `positions` [J], and
        covers `tracking_fraction` of the distance to its command in each step.
        """

        def integrate_actions(actions: np.ndarray, steps: np.ndarray) -> np.ndarray:
            command, measured, commands = positions, positions, []
            # A reference omits the deltas between its waypoints, so each one is repeated.
            for action, step_count in zip(actions, np.diff(steps, prepend=-1).astype(int), strict=True):
                with suppress(InverseKinematicsError):
                    for _ in range(step_count if self.space.is_motion else 1):
                        command = self.decode_action(action, command, measured)
                        measured = measured + tracking_fraction * (command - measured)
                commands.append(command)
            return np.array([commands])

        plan = replace(plan, action_samples=integrate_actions(plan.actions, plan.action_steps))
        if plan.reference is None or plan.reference_steps is None:
            return plan
        return replace(plan, reference_samples=integrate_actions(plan.reference, plan.reference_steps))

    def _compute_pose(self, arm: ArmKinematics, positions: np.ndarray) -> np.ndarray:
        return self._base_transform @ arm.compute_pose(positions) @ self._tool_transform

    def _convert_to_model_frames(self, pose: np.ndarray) -> np.ndarray:
        model_pose = pose @ self._tool_transform.T
        model_pose[:3, 3] -= self._base_transform[:3, 3]
        return model_pose

    def _apply_delta(self, pose: np.ndarray, delta: np.ndarray) -> np.ndarray:
        if self.space.frame == "tool":
            return pose @ delta
        result = delta @ pose
        result[:3, 3] = pose[:3, 3] + delta[:3, 3]
        return result

    def _compute_delta(self, origin: np.ndarray, pose: np.ndarray) -> np.ndarray:
        if self.space.frame == "tool":
            return np.linalg.solve(origin, pose)
        delta = pose @ np.linalg.inv(origin)
        delta[:3, 3] = pose[:3, 3] - origin[:3, 3]
        return delta

    def get_pose_units(self, modality: Modality) -> np.ndarray:
        """Meters or radians per unit of each value of a pose."""
        assert self.space.length_unit
        value_count = count_rotation_values(self.space.get_rotation_form(modality))
        radians_per_unit = np.pi / 180 if self.space.angle_unit == "deg" and value_count == 3 else 1.0
        return np.array([METERS_PER_UNIT[self.space.length_unit]] * 3 + [radians_per_unit] * value_count)

    def _encode_pose(self, pose: np.ndarray, modality: Modality) -> np.ndarray:
        rotation = encode_rotation(pose[:3, :3], self.space.get_rotation_form(modality))
        return np.concatenate([pose[:3, 3], rotation]) / self.get_pose_units(modality)

    def _decode_pose(self, values: np.ndarray, modality: Modality) -> np.ndarray:
        values, pose = values * self.get_pose_units(modality), np.eye(4)
        pose[:3, 3], pose[:3, :3] = (
            values[:3],
            decode_rotation(values[3:], self.space.get_rotation_form(modality)),
        )
        return pose

    def _get_gripper_indices(self, modality: Modality) -> list[int]:
        """Poses are in the order of the arms, and joints in the order of a command."""
        if self.space.is_cartesian(modality):
            return [arm.gripper_index for arm in self._arms if arm.gripper_index is not None]
        return np.flatnonzero(~self.joint_mask).tolist()

    def _encode_grippers(
        self, positions: np.ndarray, modality: Modality, endpoints: Sequence[tuple[float, float]] | None
    ) -> np.ndarray:
        indices = self._get_gripper_indices(modality)
        if not endpoints:
            return positions[indices]
        low, high = self.limits.low[indices], self.limits.high[indices]
        closed, opened = np.transpose(endpoints)
        fractions = (positions[indices] - low) / np.maximum(high - low, 1e-12)
        return (closed + np.outer(fractions, opened - closed)).ravel()

    def _decode_grippers(self, values: np.ndarray, indices: list[int]) -> np.ndarray:
        if not self.space.gripper:
            return values
        closed, opened = self.space.gripper
        fractions = np.clip((values - closed) / (opened - closed), 0, 1)
        if self.space.binary_gripper:
            fractions = fractions.round()
        return (1 - fractions) * self.limits.low[indices] + fractions * self.limits.high[indices]
