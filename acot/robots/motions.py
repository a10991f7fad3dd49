"""Motions without a policy: following a stream of targets, and parking."""

from collections.abc import Callable

import numpy as np

from acot.control.chunk_executor import ChunkExecutor
from acot.control.clock import Clock
from acot.control.guards import ArmGuard, UnsafeMotionError
from acot.control.interpolation import move_to_pose
from acot.control.loop import LoopResult, Tick, create_control_loop, run_loops
from acot.control.rate_limited_arm import RateLimitedArm
from acot.errors import ConfigError
from acot.robots.composite_arm import CompositeArm
from acot.types import Plan

REST_TOLERANCE_DEGREES = 5.0
REST_TIMEOUT_SECONDS = 2.0
UNLIMITED_STEPS = 2**62


def enable_arm(arm: CompositeArm, clock: Clock) -> tuple[RateLimitedArm, ArmGuard]:
    """Enable the motors at the current pose."""
    arm.enable()
    return RateLimitedArm(arm, "", clock), ArmGuard(arm.embodiment, arm.limits, arm.state())


def follow_targets(
    env: RateLimitedArm,
    guard: ArmGuard,
    get_target: Callable[[], np.ndarray],
    should_stop: Callable[[], bool],
    on_tick: Callable[[Tick], None] | None = None,
    max_steps: int = UNLIMITED_STEPS,
) -> LoopResult:
    """Call `get_target` for a command [A] at every tick, and pass it through the guards."""
    guard.reset(env.state())
    loop = create_control_loop(
        env,
        seed=[0],
        max_steps=max_steps,
        on_tick=on_tick,
        should_stop=should_stop,
        executor=ChunkExecutor(guard),
    )
    return run_loops([loop], lambda requests: [Plan(get_target()[None, None], np.arange(1))])[0]


def validate_rest_poses(arm: CompositeArm) -> None:
    """Raise if the workspace prevents parking. An arm without `rest` is checked at its home pose."""
    poses = arm.convert_to_poses(arm.home)
    for pose, arm_config in zip(poses, arm.profile.arms, strict=True):
        pose[: len(arm_config.rest or ())] = arm_config.rest or ()
    workspace = arm.limits.workspace
    if workspace and (violation := workspace.describe_violation(arm.convert_to_vector(poses))):
        raise ConfigError(
            f"{arm.profile.file}: at rest, {violation}, so the arm cannot park. Change rest or the limit."
        )


def park_arm(arm: CompositeArm, clock: Clock, should_stop: Callable[[], bool]) -> bool:
    """Move all arms to their rest poses, and power off only once all have arrived. False if stopped."""
    rest_joints = [arm_config.rest for arm_config in arm.profile.arms]
    if None in rest_joints:
        raise ConfigError(f"{arm.profile.file}: set rest in [[arms]] to a pose that is stable without power.")
    validate_rest_poses(arm)
    env, guard = enable_arm(arm, clock)
    rest_poses = arm.convert_to_poses(guard.last_command)
    rest_poses[:, : arm.profile.joint_count] = rest_joints
    if not move_to_pose(env, arm.convert_to_vector(rest_poses), should_stop, guard):
        return False
    for _ in range(round(REST_TIMEOUT_SECONDS * guard.fps)):
        arm.state()
        if should_stop():
            return False
        if not (deviation := arm.describe_deviation(rest_poses, REST_TOLERANCE_DEGREES)):
            arm.release()
            return True
        env.wait()
    raise UnsafeMotionError(
        f"{deviation} from its rest pose, so the motors stay on. "
        f"Remove any obstacle, or set rest in {arm.profile.file} to a reachable pose."
    )
