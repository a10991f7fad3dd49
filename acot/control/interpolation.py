"""Slow, interpolated moves to a pose."""

import math
from collections.abc import Callable

import numpy as np

from acot.control.guards import ArmGuard, UnsafeMotionError
from acot.types import Env

APPROACH_SPEED_FRACTION = 0.15  # Average speed, as a fraction of the speed limit
MAX_SPEED_FRACTION = (
    0.24  # The peak of the cosine easing, which also limits joints that the workspace delayed
)
ARRIVAL_TOLERANCE_DEGREES = 2.0
SETTLE_SECONDS = 0.3  # Dwell time at the target


def move_to_pose(
    env: Env,
    target: np.ndarray,
    should_stop: Callable[[], bool] = lambda: False,
    guard: ArmGuard | None = None,
) -> bool:
    """Move slowly to `target` [A], clipped to the limits. Return whether the move was completed.

    If it was not, the arm holds. Grippers move last, so that no object is dropped during the move.
    Pass the `guard` of the preceding motion, which has the last gripper commands.
    Raises UnsafeMotionError if the target is outside the workspace, or a limit blocks the path.
    """
    has_arrived = False
    try:
        guard = guard or ArmGuard(env.embodiment, env.limits, env.state())
        guard.reset(env.state())
        guard.validate_actions(np.asarray(target)[None])
        target = np.clip(target, guard.limits.low, guard.limits.high)
        if guard.limits.workspace and (violation := guard.limits.workspace.describe_violation(target)):
            raise UnsafeMotionError(f"At the target pose, {violation}, so the arm does not move there.")
        goals = guard.keep_gripper_commands(target), target
        has_arrived = all(_move_to_goal(env, guard, goal, should_stop) for goal in goals)
        return has_arrived
    finally:
        if not has_arrived:
            env.hold()


def _move_to_goal(env: Env, guard: ArmGuard, goal: np.ndarray, should_stop: Callable[[], bool]) -> bool:
    """The workspace can delay some joints, so the move is repeated while it makes progress."""
    max_delta = MAX_SPEED_FRACTION * guard.max_delta
    while True:
        start = guard.last_command
        for waypoint in interpolate_path(guard, goal, round(SETTLE_SECONDS * guard.fps)):
            if should_stop():
                return False
            guard.validate_state(env.state())
            env.step(
                guard.limit_action(
                    waypoint.clip(guard.last_command - max_delta, guard.last_command + max_delta)
                )
            )
        if guard.compute_distance_degrees(goal) <= ARRIVAL_TOLERANCE_DEGREES:
            return True
        if guard.compute_distance_degrees(start) <= ARRIVAL_TOLERANCE_DEGREES:
            raise UnsafeMotionError(
                "A limit in [workspace] blocks the path to the target pose, so the arm holds its pose. "
                "Teleoperate the arm around the obstacle, or change the limit."
            )


def interpolate_path(guard: ArmGuard, target: np.ndarray, dwell_steps: int = 0) -> np.ndarray:
    """A straight joint-space path [T, A] with cosine easing, then `dwell_steps` repeats of its end."""
    goal = np.clip(target, guard.limits.low, guard.limits.high)
    displacement = goal - guard.last_command
    step_count = max(1, math.ceil(np.max(np.abs(displacement) / (APPROACH_SPEED_FRACTION * guard.max_delta))))
    progress = np.minimum(np.arange(1, step_count + dwell_steps + 1) / step_count, 1)
    return goal - np.outer((1 + np.cos(np.pi * progress)) / 2, displacement)
