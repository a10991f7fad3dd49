"""Keeps each gripper inside Cartesian limits, along the whole path between two commands."""

import copy
from collections.abc import Sequence

import numpy as np

from acot.kinematics.arm import ArmKinematics

# A path is sampled at this total joint motion. Between two samples, a point 1 m from the joints deviates
# from a straight line by at most 0.09² / 8 m, half of the margin.
SAMPLE_STEP_RADIANS = 0.09
PATH_MARGIN = 0.002  # Meters
MAX_TRUNCATION_COUNT = 3
# Servos overshoot, so a command may close only a fraction of the measured gap, plus a step against friction.
APPROACH_FRACTION, APPROACH_STEP = 0.4, 0.002
APPROACH_MARGIN = 0.0025  # Meters. The approach is linearized, so it ends before the path's margin.
# A fast joint deflects the others, even if it moves parallel to a limit, so all are slowed near one.
SPEED_AT_LIMIT, SPEED_PER_METER = 0.5, 20.0  # Radians per second, and its increase with the clearance
BRAKING_SECONDS = 0.15  # That clearance also covers where the arm's velocity takes it in this time.
OUTSIDE_DEPTH = 0.005  # Meters
EPSILON = 1e-9  # Meters, for rounding errors


class Workspace:
    """Limits in meters, in the frame of the arms' `base_pose`.

    A box [2, 3] is its minimum and maximum corner. `min_height` defaults to the height of each arm's base.
    """

    def __init__(
        self,
        arms: Sequence[ArmKinematics],
        min_height: float | None = None,
        bounds: np.ndarray | None = None,
        keep_out: Sequence[np.ndarray] = (),
    ) -> None:
        self.arms = tuple(arms)
        # Each constraint has six thresholds for a link's extents, of which one must be exceeded. So a box to
        # avoid uses all six, and a half-space uses one.
        constraints = [
            (f"keep_out number {index + 1}", np.concatenate([high, -low]))
            for index, (low, high) in enumerate(keep_out)
        ]
        if bounds is not None:
            limits = np.concatenate([bounds[0], -bounds[1]])
            constraints += [("bounds", _make_half_space(face, limit)) for face, limit in enumerate(limits)]
        heights = [arm.base_pose[2, 3] if min_height is None else min_height for arm in arms]
        self._names = [name for name, _ in constraints] + ["min_height"]
        self._thresholds = [
            np.array([thresholds for _, thresholds in constraints] + [_make_half_space(2, height)]).T
            for height in heights
        ]

    def reorder_actions(self, action_indices: Sequence[int]) -> "Workspace":
        """The same workspace, for commands that are permuted as `command[action_indices]`."""
        workspace = copy.copy(self)
        workspace.arms = tuple(arm.reorder_actions(action_indices) for arm in self.arms)
        return workspace

    def describe_violation(self, command: np.ndarray) -> str:
        """Describe the limit that `command` [A] violates most, or return "" if it violates none."""
        for arm_index, arm in enumerate(self.arms):
            clearances = self._compute_clearances(arm_index, command[None, arm.joint_indices])
            if clearances.min() < 0:
                gripper = f"the gripper of arm {arm_index + 1}" if len(self.arms) > 1 else "the gripper"
                name = self._names[clearances.argmin()]
                return f"{gripper} violates {name} in [workspace] by {-1000 * clearances.min():.1f} mm"
        return ""

    def describe_gripper(self, command: np.ndarray) -> str:
        """Describe where the model puts each gripper at `command` [A], for comparison with the real arm."""
        sentences = []
        for arm in self.arms:
            joints = command[None, arm.joint_indices]
            position = (arm.compute_link_positions(joints)[0, -1].round(3) + 0.0).tolist()
            height = arm.compute_gripper_extents(joints)[2].min()
            sentences.append(
                f"The end effector is at {position} m, and the gripper's lowest point at {height:.3f} m."
            )
        return " ".join(sentences)

    def limit_command(
        self,
        start: np.ndarray,
        command: np.ndarray,
        measured: np.ndarray,
        velocity: np.ndarray,
        period_seconds: float,
    ) -> tuple[np.ndarray, bool]:
        """Shorten the motion from the previous command, `start` [A], until it stays inside the workspace.

        `measured` and `velocity` [A] are the arm's positions, and their change per second.
        Each joint of the result lies between `start` and `command`, so the range and speed limits still hold.
        A gripper that starts outside cannot move further out, and is not forced back.
        Also returns whether the path to `command` was blocked. A clear path may be slowed near a limit.
        """
        command, is_blocked = command.astype(float), False
        poses = np.array([start, measured, measured + BRAKING_SECONDS * velocity])
        for arm_index, arm in enumerate(self.arms):
            start_joints, requested = start[arm.joint_indices], command[arm.joint_indices]
            if (start_joints == requested).all():
                continue
            joints = self._limit_approach(arm_index, measured[arm.joint_indices], requested)
            joints = joints.clip(np.minimum(start_joints, requested), np.maximum(start_joints, requested))
            clear_fraction = self._find_clear_fraction(arm_index, start_joints, requested)
            is_blocked |= clear_fraction < 1
            if clear_fraction < 1 or (joints != requested).any():
                joints = self._truncate_path(arm_index, start_joints, joints)
            command[arm.joint_indices] = self._limit_speed(
                arm_index, start_joints, joints, poses[:, arm.joint_indices], period_seconds
            )
        return command, is_blocked

    def _compute_gaps(self, arm_index: int, extents: np.ndarray) -> np.ndarray:
        """The signed distance [6, T, links, constraints] of `extents` [6, T, links] beyond each face."""
        return np.subtract(extents[..., None], self._thresholds[arm_index][:, None, None], order="C")

    def _compute_clearances(self, arm_index: int, joints: np.ndarray) -> np.ndarray:
        """The gripper's smallest signed distance [constraints] from each limit, over `joints` [T, J]."""
        gaps = self._compute_gaps(arm_index, self.arms[arm_index].compute_gripper_extents(joints))
        return gaps.max(0).min((0, 1))

    def _limit_speed(
        self, arm_index: int, start: np.ndarray, end: np.ndarray, poses: np.ndarray, period_seconds: float
    ) -> np.ndarray:
        """Shorten the straight path from `start` to `end` [J] to the speed that `poses` [T, J] allow."""
        speed = np.abs((end - start) * self.arms[arm_index].scale).max() / period_seconds
        if speed <= SPEED_AT_LIMIT:
            return end
        clearance = self._compute_clearances(arm_index, poses).min()
        max_speed = SPEED_AT_LIMIT + SPEED_PER_METER * max(clearance, 0)
        return end if speed <= max_speed else start + (end - start) * max_speed / speed

    def _limit_approach(self, arm_index: int, measured: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Scale down the joints that move the gripper toward a limit. The others keep it moving along it.

        Joints lag their commands by different times, so an arm leaves the straight path between them.
        In the worst case, the joints that reduce a gap arrive before the others have moved.
        """
        step = target - measured
        poses = measured + step * np.eye(len(step) + 1, len(step), -1)  # No joint moved, then each one alone
        extents = self.arms[arm_index].compute_gripper_extents(poses)
        gains = extents[:, 1:] - extents[:, :1]  # [6, J, links]
        losses = np.maximum(-gains.clip(max=0).sum(1), EPSILON)[..., None]  # [6, links, 1]
        gaps = self._compute_gaps(arm_index, extents[:, :1])[:, 0]
        # A link is kept beyond a face that it has cleared, or else beyond the nearest one.
        is_candidate = gaps >= np.minimum(gaps.max(0), 0)
        # Far outside, the path check suffices. Two violated limits could otherwise block every joint.
        is_returning = (gaps < -OUTSIDE_DEPTH) & (gains.sum(1) > 0)[..., None]
        gaps = np.maximum(gaps - APPROACH_MARGIN, 0) + EPSILON
        fractions = np.minimum(gaps, APPROACH_FRACTION * gaps + APPROACH_STEP) / losses
        fractions = is_candidate * (fractions + is_returning)
        if (best_fractions := fractions.max(0)).min() >= 1:
            return target
        links = np.arange(len(best_fractions))[:, None]
        is_approaching = gains[fractions.argmax(0), :, links] < -EPSILON  # [links, constraints, J]
        joint_fractions = np.where(is_approaching, best_fractions[..., None], 1).min((0, 1))
        return np.where(joint_fractions < 1, measured + joint_fractions * step, target)

    def _find_clear_fraction(self, arm_index: int, start: np.ndarray, end: np.ndarray) -> float:
        """The fraction of the straight path from `start` to `end` [J] before its first blocked segment."""
        arm, step = self.arms[arm_index], end - start
        segment_count = 1 + int(np.abs(step * arm.scale).sum() / SAMPLE_STEP_RADIANS)
        fractions = np.arange(segment_count + 1) / segment_count
        gaps = self._compute_gaps(arm_index, arm.compute_gripper_extents(start + fractions[:, None] * step))
        min_gaps = np.minimum(gaps[:, 0].max(0).min(0), PATH_MARGIN) - EPSILON
        # Both ends of a segment must be beyond the same face, so that no segment crosses a thin box.
        is_blocked = (np.minimum(gaps[:, :-1], gaps[:, 1:]).max(0) < min_gaps).any((1, 2))
        return float(fractions[is_blocked.argmax()]) if is_blocked.any() else 1.0

    def _truncate_path(self, arm_index: int, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Joint positions [J] between `start` and `end`, to which the path is clear."""
        for _ in range(MAX_TRUNCATION_COUNT):
            if fraction := self._find_clear_fraction(arm_index, start, end):
                return end if fraction == 1 else start + fraction * (end - start)
            end = start + (end - start) / 4
        return start


def _make_half_space(face: int, limit: float) -> np.ndarray:
    return np.where(np.arange(6) == face, limit, np.inf)
