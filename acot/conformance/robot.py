"""The conformance test of a robot. Shapes: A is the number of joints and grippers."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median
from types import FrameType

import numpy as np

from acot.conformance.checklist import Checklist, assert_finite_array, assert_true
from acot.control.clock import Clock, RealClock
from acot.control.guards import ArmGuard
from acot.control.interpolation import move_to_pose
from acot.control.rate_limited_arm import RateLimitedArm
from acot.robots.base import Driver, Profile
from acot.robots.composite_arm import RANGE_TOLERANCE_DEGREES, CompositeArm, connect
from acot.robots.driver_validation import (
    compute_degrees_per_unit,
    get_driver_travel,
    open_validated_driver,
    read_validated_pose,
)
from acot.robots.profile import find_profile
from acot.types import compute_gripper_mask

COMMAND_METHODS = ("enable", "send_targets", "release")
IDLE_SECONDS = 0.5
JOINT_STEP_DEGREES, GRIPPER_STEP_FRACTION = 8.0, 0.25
TOLERANCE_FRACTION = 0.4  # Of a step. A loaded joint rests a few degrees from its target.


def check_robot(
    profile: str | Path | Profile, *, move: bool = False, clock: Clock | None = None
) -> list[str]:
    """Test a robot's `Profile` and `Driver`.

    Args:
        profile: A profile that selects the robot, or its name or path.
        move: Also enable the motors, and move each joint by 8 degrees and back. The motors stay on.
        clock: The time source. Defaults to the real clock.
    """
    profile = profile if isinstance(profile, Profile) else find_profile(profile)
    checklist, clock = Checklist(f"The robot '{profile.robot}'"), clock or RealClock()
    if not move:
        profile.validate_dry_run()
    drivers = []
    with checklist.run_check("connecting, reading and closing command nothing"), _reject_commands():
        for arm_config in profile.arms:
            with closing(driver := open_validated_driver(profile, arm_config, clock, False)):
                drivers.append(driver)
                read_validated_pose(profile, arm_config, driver)
                for name, values in (
                    ("get_faults", driver.get_faults()),
                    ("get_power_states", driver.get_power_states()),
                ):
                    assert_true(isinstance(values, list), f"{name}() must return a list, got {values!r}.")
    with checklist.run_check("the travel is finite, and the units are consistent"):
        for driver in drivers:
            low, high = travel = get_driver_travel(profile, driver)
            assert_finite_array("get_travel()", travel, (2, len(profile.joints)))
            assert_true((low < high).all(), f"get_travel() must return (low, high), got {low} and {high}.")
            compute_degrees_per_unit(profile, driver)
    with connect(profile, clock, with_cameras=False) as arm:
        with checklist.run_check("the pose is within the travel"):
            _check_range(arm)
        with checklist.run_check("the arm does not move before enable()"):
            _check_stationary(arm, arm.state(), clock)
        if move:
            _check_motion(checklist, arm, clock)
    return checklist.passed_checks


@contextmanager
def _reject_commands() -> Iterator[None]:
    """Raise on entry to a driver's command method, also during its constructor, so the arm never moves."""
    violations = []

    def check_call(frame: FrameType, event: str, _: object) -> None:
        name = frame.f_code.co_name
        if event == "call" and name in COMMAND_METHODS and isinstance(frame.f_locals.get("self"), Driver):
            assert frame.f_back
            violations.append(f"{frame.f_back.f_code.co_name}() calls {name}(), which only acot may do.")
            assert_true(False, violations[0])

    previous_profiler = sys.getprofile()
    sys.setprofile(check_call)
    try:
        yield
    finally:
        sys.setprofile(previous_profiler)
    assert_true(not violations, "".join(violations))  # The driver may have caught the exception.


def _check_range(arm: CompositeArm) -> None:
    poses = arm.convert_to_poses(arm.state())
    deviation = arm.describe_deviation(np.clip(poses, *arm.travel), RANGE_TOLERANCE_DEGREES)
    assert_true(not deviation, f"{deviation} outside get_travel(). read_pose() must use the same units.")


def _compute_steps(arm: CompositeArm) -> np.ndarray:
    """The size [A] of each dimension's test motion, in the policy's units."""
    range_steps = GRIPPER_STEP_FRACTION * (arm.limits.high - arm.limits.low)
    joint_steps = arm.limits.speed * JOINT_STEP_DEGREES / arm.profile.joint_speed
    return np.where(compute_gripper_mask(arm.embodiment), range_steps, joint_steps)


def _check_pose(arm: CompositeArm, expected: np.ndarray) -> None:
    state = arm.state()
    excess = np.abs(state - expected) - TOLERANCE_FRACTION * _compute_steps(arm)
    joint = arm.embodiment.actions[index := int(excess.argmax())]
    assert_true(
        excess[index] <= 0,
        f"'{joint.name}' is at {state[index]:.3g} {joint.unit}, expected {expected[index]:.3g}.",
    )


def _check_stationary(arm: CompositeArm, pose: np.ndarray, clock: Clock) -> None:
    period_seconds = 1 / arm.profile.fps
    for _ in range(round(IDLE_SECONDS / period_seconds)):
        clock.sleep(period_seconds)
        _check_pose(arm, pose)


def _check_motion(checklist: Checklist, arm: CompositeArm, clock: Clock) -> None:
    with checklist.run_check("enable() powers the motors at the current pose"):
        start = arm.state()
        arm.enable()
        _check_stationary(arm, start, clock)
    env, guard = RateLimitedArm(arm, "", clock), ArmGuard(arm.embodiment, arm.limits, start)
    displacements = np.diag(np.copysign(_compute_steps(arm), (arm.limits.low + arm.limits.high) / 2 - start))
    for displacement in displacements:
        with checklist.run_check("each joint follows its own target"):
            move_to_pose(env, start + displacement, guard=guard)
            _check_pose(arm, guard.last_command)
    with checklist.run_check("a hold keeps the pose, and gripper_target=None keeps the gripper's"):
        pose = arm.state()
        _time_hold_seconds(arm, clock)
        _check_stationary(arm, pose, clock)
    with checklist.run_check("read_pose() and send_targets() take less than a control period"):
        seconds = median(_time_hold_seconds(arm, clock) for _ in range(3))
        assert_true(
            seconds < env.period_seconds,
            f"They take {1000 * seconds:.0f} ms at fps = {arm.profile.fps:g}. Do not wait for the motion.",
        )
    with checklist.run_check("each joint follows its own target"):
        move_to_pose(env, start, guard=guard)
        _check_pose(arm, guard.last_command)


def _time_hold_seconds(arm: CompositeArm, clock: Clock) -> float:
    """Hold every arm. `CompositeArm.hold` would suppress the driver's exceptions."""
    start_time, joint_count = clock.get_time(), arm.profile.joint_count
    for driver, low, high in zip(arm.drivers, *arm.travel, strict=True):
        driver.send_targets(np.clip(driver.read_pose(), low, high)[:joint_count], None)
    return clock.get_time() - start_time
