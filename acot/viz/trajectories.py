"""End-effector paths in 3D, from an arm's forward kinematics or from Cartesian actions."""

import copy
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from acot.errors import ConfigError
from acot.kinematics import piper
from acot.kinematics.arm import ArmKinematics, make_pose
from acot.robots.base import Profile
from acot.robots.workspace import build_workspace
from acot.types import Embodiment, Episode

ARM_ACTION_DIM = 7  # Six joints and a gripper
ARM_SPACING_METERS = 0.6  # Assumed, since no dataset format stores the positions of the bases
TO_RADIANS = {"": 1.0, "rad": 1.0, "deg": np.pi / 180}
JOINT_LIMIT_TOLERANCE = 1.1  # Radians. Some variants of the arm have 60 degrees more range.
# Matches "x" or "dx" as a separate word.
X_AXIS_PATTERN = re.compile(r"(?<![a-z])(d?)x(?![a-z])")
NON_POSITION_PATTERN = re.compile(
    r"rot|quat|ang|euler|ori|axis|rpy|vel|speed|twist|force|torque|acc|base|head"
)


class EndEffector(Protocol):
    executed_path: np.ndarray  # [T, 3] The target position of each command

    def compute_paths(self, frame: int, steps: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The positions [N, H, 3] for `actions` [N, H, A], which are planned `steps` [H] after `frame`."""
        ...


@dataclass(frozen=True)
class Workspace:
    end_effectors: list[EndEffector]
    unit: str
    note: str = ""
    link_positions: np.ndarray | None = None  # [T, arms, points, 3], from the base to the tool


class JointEndEffector:
    """`columns` [J] are the arm's joints in the actions, and `measured` [T, J] their positions.

    `step_scale` [J] converts deltas or velocities to displacements. It is None for absolute positions.
    """

    def __init__(
        self,
        arm: ArmKinematics,
        episode: Episode,
        columns: np.ndarray,
        measured: np.ndarray,
        step_scale: np.ndarray | None,
    ) -> None:
        self.arm, self.columns, self.measured, self.step_scale = arm, columns, measured, step_scale
        actions = episode.action[:, columns]
        targets = actions if step_scale is None else measured + step_scale * actions
        self.executed_path = arm.compute_link_positions(targets)[:, -1]

    def compute_paths(self, frame: int, steps: np.ndarray, actions: np.ndarray) -> np.ndarray:
        joints = actions[..., self.columns]
        if self.step_scale is not None:
            joints = self.measured[frame] + self.step_scale * integrate_deltas(steps, joints)
        positions = self.arm.compute_link_positions(joints.reshape(-1, len(self.columns)))[:, -1]
        return positions.reshape(*joints.shape[:-1], 3)


class PoseEndEffector:
    def __init__(self, episode: Episode, axes: np.ndarray) -> None:
        self.axes, self.executed_path = axes, episode.action[:, axes]

    def compute_paths(self, frame: int, steps: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return actions[..., self.axes]


class DeltaEndEffector:
    """Integrates delta actions. A plan starts at the sum of the commands before its frame."""

    def __init__(self, episode: Episode, axes: np.ndarray) -> None:
        self.axes, self.executed_path = axes, episode.action[:, axes].cumsum(0, dtype=np.float64)

    def compute_paths(self, frame: int, steps: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return integrate_deltas(steps, actions[..., self.axes]) + (
            self.executed_path[frame - 1] if frame else 0
        )


def integrate_deltas(steps: np.ndarray, deltas: np.ndarray) -> np.ndarray:
    """The cumulative displacement [..., H, D] of `deltas` [..., H, D], which apply at `steps` [H].

    A strided delta covers one step, not the full stride, so the skipped steps are linearly interpolated.
    """
    all_steps = np.arange(steps[-1] + 1)
    weights = np.array([np.interp(all_steps, steps, basis) for basis in np.eye(len(steps))]).T
    return weights.cumsum(0)[steps] @ deltas


def infer_workspace(
    embodiment: Embodiment, episode: Episode, arms: Sequence[ArmKinematics] = ()
) -> Workspace | None:
    """None if the actions cannot be mapped to end-effector positions. `arms` index into the actions."""
    workspace = None
    if not (embodiment.action_space and embodiment.action_space.is_cartesian("action")):
        workspace = _infer_joint_workspace(
            embodiment, episode, arms or _infer_piper_arms(embodiment, episode)
        )
    return workspace or _infer_cartesian_workspace(embodiment, episode)


def load_profile_arms(profile: Profile, embodiment: Embodiment) -> Sequence[ArmKinematics]:
    """The profile's arms, with the joints matched to the actions by name, or else by order."""
    if (workspace := build_workspace(profile)) is None:
        raise ConfigError(f"{profile.file}: the 3D view needs a model. Set model in [kinematics].")
    if (space := embodiment.action_space) and space.is_cartesian("action"):
        return ()
    names, unit = profile.embodiment.action_names, profile.get_policy_units()[0]
    if len(names) != embodiment.action_dim:
        raise ConfigError(
            f"{profile.file} has {len(names)} action values, but the policy has {embodiment.action_dim}."
        )
    if set(names) == set(embodiment.action_names):
        workspace = workspace.reorder_actions([names.index(name) for name in embodiment.action_names])
    data_unit = (space and space.joint_unit) or embodiment.actions[workspace.arms[0].joint_indices[0]].unit
    if data_unit not in ("", unit):
        raise ConfigError(f"{profile.file} has joints in '{unit}', but the policy has '{data_unit}'.")
    return workspace.arms


def _infer_piper_arms(embodiment: Embodiment, episode: Episode) -> list[ArmKinematics]:
    arm_count, extra_count = divmod(embodiment.action_dim, ARM_ACTION_DIM)
    base_actions = embodiment.actions[embodiment.action_dim - extra_count :]
    space = embodiment.action_space
    to_radians = TO_RADIANS.get((space and space.joint_unit) or embodiment.actions[0].unit)
    if (
        embodiment.robot != "piper"
        or arm_count not in (1, 2)
        or any(action.kind != "velocity" for action in base_actions)
        or to_radians is None
    ):
        return []
    arms = [
        ArmKinematics(piper.MODEL, piper.JOINT_NAMES, piper.END_EFFECTOR, scale=to_radians, first_index=index)
        for index in range(0, arm_count * ARM_ACTION_DIM, ARM_ACTION_DIM)
    ]
    angles = episode.action[:, [arm.joint_indices for arm in arms]] * to_radians
    excess = np.abs(angles - angles.clip(piper.JOINT_LOW, piper.JOINT_HIGH)).max()
    # Without a declared action space, a large excess shows that the unit is not radians.
    return arms if space or excess <= JOINT_LIMIT_TOLERANCE else []


def _infer_joint_workspace(
    embodiment: Embodiment, episode: Episode, arms: Sequence[ArmKinematics]
) -> Workspace | None:
    space, end_effectors, note = (
        embodiment.action_space,
        [],
        "The arm is gray." if len(arms) == 1 else "The arms are gray.",
    )
    if len(arms) == 2 and np.allclose(arms[0].base_pose[:3, 3], arms[1].base_pose[:3, 3]):
        arms, note = (
            list(map(copy.copy, arms)),
            f"The arms are gray, and their bases are assumed to be {ARM_SPACING_METERS} m apart.",
        )
        for arm, y in zip(arms, (ARM_SPACING_METERS / 2, -ARM_SPACING_METERS / 2), strict=True):
            arm.base_pose = make_pose(np.array([0, y, 0]), arm.base_pose[:3, :3])
    for arm in arms:
        columns, step_scale = arm.joint_indices, None
        measured = _get_measured_state(embodiment, episode, columns)
        if space and space.is_motion:
            if space.is_cartesian("state") or embodiment.state_dim != embodiment.action_dim:
                return None
            measured = episode.state[:, columns] if measured is None else measured
            seconds = 1 / (embodiment.fps or math.inf) if space.type == "joint_velocity" else 1
            step_scale = seconds * np.resize(space.scale or 1, len(columns))
        elif not _are_positions(embodiment, episode, columns):
            return None
        measured = episode.action[:, columns] if measured is None else measured
        end_effectors.append(JointEndEffector(arm, episode, columns, measured, step_scale))
    if not end_effectors:
        return None
    link_positions = [effector.arm.compute_link_positions(effector.measured) for effector in end_effectors]
    return Workspace(list(end_effectors), "m", note, np.stack(link_positions, 1))


def _infer_cartesian_workspace(embodiment: Embodiment, episode: Episode) -> Workspace | None:
    end_effectors: list[EndEffector] = []
    unit, note = "", ""
    for axes, has_delta_name in _find_xyz_dimensions(embodiment):
        x_dimension = embodiment.actions[axes[0]]
        if x_dimension.kind == "delta" or (
            x_dimension.kind == "unknown" and (has_delta_name or _are_state_deltas(embodiment, episode, axes))
        ):
            end_effectors.append(DeltaEndEffector(episode, axes))
            unit, note = x_dimension.unit, "Paths are cumulative sums of the delta actions."
        elif _are_positions(embodiment, episode, axes):
            end_effectors.append(PoseEndEffector(episode, axes))
            unit = x_dimension.unit
    return Workspace(end_effectors, unit, note) if end_effectors else None


def _find_xyz_dimensions(embodiment: Embodiment) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield each three consecutive dimensions named x, y and z, and whether the names denote deltas."""
    names = [name.lower() for name in embodiment.action_names]
    for index, name in enumerate(names):
        if (match := X_AXIS_PATTERN.search(name)) and not NON_POSITION_PATTERN.search(name):
            expected_names = [name[: match.end() - 1] + letter + name[match.end() :] for letter in "xyz"]
            if names[index : index + 3] == expected_names:
                yield np.arange(index, index + 3), bool(match[1]) or "delta" in name


def _get_measured_state(
    embodiment: Embodiment, episode: Episode, dimensions: np.ndarray
) -> np.ndarray | None:
    state_indices = [embodiment.get_state_index(index) for index in dimensions]
    return None if None in state_indices else episode.state[:, np.array(state_indices)]


def _are_positions(embodiment: Embodiment, episode: Episode, dimensions: np.ndarray) -> bool:
    """Whether the actions are declared as positions, or else stay close to the state."""
    kinds = {embodiment.actions[index].kind for index in dimensions}
    if kinds != {"unknown"} or (state := _get_measured_state(embodiment, episode, dimensions)) is None:
        return kinds == {"position"}
    lag = np.linalg.norm(episode.action[:, dimensions] - state)
    return bool(lag <= 0.5 * np.linalg.norm(state - state.mean(0)) + 0.01 * np.linalg.norm(state))


def _are_state_deltas(embodiment: Embodiment, episode: Episode, dimensions: np.ndarray) -> bool:
    """Whether the actions are aligned with the state's differences, by cosine similarity."""
    state = _get_measured_state(embodiment, episode, dimensions)
    if state is None or _are_positions(embodiment, episode, dimensions):
        return False
    state_deltas, commands = np.diff(state, axis=0), episode.action[:-1, dimensions]
    return bool(
        np.vdot(state_deltas, commands) > 0.7 * np.linalg.norm(state_deltas) * np.linalg.norm(commands)
    )
