import itertools
from dataclasses import replace

import mujoco
import numpy as np
import pytest
from pydantic import ValidationError

from acot.control.clock import SimulatedClock
from acot.control.guards import Guard, UnsafeMotionError
from acot.control.loop import create_control_loop, run_loops
from acot.envs.piper import EMBODIMENT, HOME, LIMITS, SimulatedPiper
from acot.errors import ConfigError
from acot.kinematics import piper
from acot.kinematics.workspace import Workspace
from acot.robots.composite_arm import connect
from acot.robots.motions import park_arm
from acot.robots.workspace import build_workspace
from acot.types import Plan
from tests.kinematics.models import KINEMATICS, URDF, compute_tcp_position, create_profile, write_urdf

CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))
WALL = [[0.1, 0.2, -1], [1, 0.2, 1]]  # It has no thickness.


class ArmWithoutTable(SimulatedPiper):
    """Only the guard keeps it up. It records the gripper's height at every physics step."""

    instruction, images = "", dict

    def __init__(self):
        super().__init__()
        self.model.geom("table").contype = self.model.geom("table").conaffinity = 0
        self.geom_ids = np.flatnonzero(self.model.geom_bodyid >= self.model.body("link6").id)[1:]
        self.heights = []

    def get_corners(self):
        """The corners [24, 3] of the gripper's housing and fingers."""
        rotations = self.data.geom_xmat[self.geom_ids].reshape(-1, 3, 3).swapaxes(1, 2)
        corners = (CORNERS * self.model.geom_size[self.geom_ids, None]) @ rotations
        return (corners + self.data.geom_xpos[self.geom_ids, None]).reshape(-1, 3)

    def trace_path(self, start, end):
        for joints in np.linspace(start[:6], end[:6], 12):
            self.data.qpos[:6] = joints
            mujoco.mj_kinematics(self.model, self.data)
            yield self.get_corners()

    def step(self, command):
        self.data.ctrl[:6] = command[:6]
        for _ in range(20):
            mujoco.mj_step(self.model, self.data)
            self.heights.append(self.get_corners()[:, 2].min())

    def has_succeeded(self):
        return False


def create_guard(pose=HOME, **settings):
    return Guard(EMBODIMENT, replace(LIMITS, workspace=Workspace([piper.KINEMATICS], **settings)), pose)


def solve_pose(x, y, z, tilt=0.3):
    return np.append(piper.solve_ik(np.array([x, y, z]), tilt), 0.07)


@pytest.mark.parametrize("seed", range(10))
def test_policy_aiming_below_table_never_takes_gripper_under_it(seed):
    rng, arm = np.random.default_rng(seed), ArmWithoutTable()

    def plan_below_table(requests):
        target = solve_pose(*rng.uniform([0.15, -0.25, -0.15, 0], [0.45, 0.25, 0, 0.6]))
        return [Plan(np.tile(target, (1, 24, 1)), np.arange(24))]

    (result,) = run_loops([create_control_loop(arm, seed=[seed], max_steps=48)], plan_below_table)
    assert 0 < min(arm.heights) < 0.02 and result.guard_events["workspace"] > 0


@pytest.mark.parametrize(("seed", "tick_count"), [(38, 12), (2056, 5), (2076, 5)])
def test_full_speed_reversals_never_take_gripper_under_table(seed, tick_count):
    """Without the speed limit near the table, these overshoot it by up to 42 mm."""
    rng, arm, guard = np.random.default_rng(seed), ArmWithoutTable(), create_guard()
    targets = (rng.uniform(LIMITS.low, LIMITS.high) for _ in itertools.count())
    for target in itertools.islice(filter(LIMITS.workspace.describe_violation, targets), 60 // tick_count):
        for _ in range(tick_count):
            guard.validate_state(arm.state())
            arm.step(guard.limit_action(target))
    assert 0 < min(arm.heights) < 0.03


@pytest.mark.parametrize("seed", range(10))
def test_random_commands_keep_whole_path_inside_workspace(seed):
    rng, arm, bounds = (
        np.random.default_rng(seed),
        ArmWithoutTable(),
        np.array([[0, -0.4, -1], [0.55, 1, 0.6]]),
    )
    guard = create_guard(min_height=0.03, bounds=bounds, keep_out=[np.array([[-1, 0.2, -1], [1, 0.2, 1]])])
    for action in rng.uniform(LIMITS.low, LIMITS.high, (6, 7)).repeat(5, 0):
        start, command = guard.last_command, guard.limit_action(action)
        assert ((command - start) * (action - command) >= -1e-12).all()
        corners = np.vstack(list(arm.trace_path(start, command)))
        assert (corners >= [0, -0.4, 0.03]).all() and (corners <= [0.55, 0.2, 0.6]).all()
    assert guard.events["workspace"]


def test_one_step_does_not_cross_thin_box():
    start, end = solve_pose(0.3, -0.25, 0.1), solve_pose(0.3, 0.25, 0.1)
    workspace = Workspace([piper.KINEMATICS], keep_out=[np.array([[0.3, 0, 0], [0.3, 0, 0.2]])])
    assert not workspace.describe_violation(start) + workspace.describe_violation(end)
    command, is_blocked = workspace.limit_command(start, end, start, np.zeros(7), 1)
    assert is_blocked and piper.compute_tool_position(command)[1] < 0


def test_gripper_slides_along_table_and_closes():
    guard, target = create_guard(), solve_pose(0.33, 0.15, 0.01) * [1, 1, 1, 1, 1, 1, 0]
    for action in [solve_pose(0.22, -0.1, 0.01)] * 15 + [target] * 15:
        command = guard.limit_action(action)
    assert piper.compute_tool_position(command) == pytest.approx([0.33, 0.15, 0.02], abs=0.005)
    assert command[6] == 0


def test_arm_outside_workspace_stays_or_returns():
    guard = create_guard(start := solve_pose(0.3, 0, 0.05), min_height=0.1)
    assert (guard.limit_action(start) == start).all()
    assert piper.compute_tool_position(guard.limit_action(solve_pose(0.3, 0, 0.03)))[2] > 0.05 - 1e-6
    for _ in range(10):
        command = guard.limit_action(HOME)
    assert command == pytest.approx(HOME)


def test_profile_applies_units_signs_offsets_and_base_poses(tmp_path):
    write_urdf(tmp_path)
    arms = {"base_position": [0, 1, 0.1]}, {"base_position": [1, 0, 0], "base_rotation": [90, 0, 90]}
    kinematics = KINEMATICS | {"signs": [-1, 1, 1], "offsets": [0, -20, 0]}
    left, right = build_workspace(create_profile(tmp_path, arms, kinematics=kinematics)).arms
    command = np.array([30, 0, 40, 30, 0, 40.0])
    x, y, z = compute_tcp_position(*np.radians([-30, -20, 40]))
    for arm, expected in ((left, [x, y + 1, z + 0.1]), (right, [z + 1, x, y])):
        assert arm.compute_pose(command)[:3, 3] == pytest.approx([x, y, z])
        assert arm.compute_link_positions(command[None, arm.joint_indices])[0, -1] == pytest.approx(expected)
    assert right.joint_indices.tolist() == [3, 4, 5]


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ([-60, -10, 20], ""),
        ([0, 50, 0], "at rest, the gripper violates min_height"),
        ([80, 0, 0], "blocks the path"),
        (None, "set rest"),
    ],
)
def test_park_stays_inside_workspace(tmp_path, rest, message):
    write_urdf(tmp_path)
    profile = create_profile(tmp_path, [{"rest": rest}], workspace={"keep_out": [WALL]})
    with connect(profile, clock := SimulatedClock()) as arm:
        try:
            assert park_arm(arm, clock, lambda: False) and not message
        except (UnsafeMotionError, ConfigError) as error:
            assert message and message in str(error)
    (driver,) = arm.drivers
    positions = np.array([compute_tcp_position(*pose) for pose in np.radians(driver.poses)])
    assert driver.is_released == (not message) and positions[:, 1].max() < 0.2 and positions[:, 2].min() > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kinematics": {}, "workspace": {"min_height": 0}}, "Set model in"),
        ({"kinematics": {"model": "absent.urdf", "end_effector": "tcp"}}, "absent.urdf cannot be read"),
        ({"kinematics": {"model": KINEMATICS["model"]}}, "end_effector in .* is missing"),
        ({"kinematics": KINEMATICS | {"end_effector": "tpc"}}, "'tpc' is not a link"),
        ({"kinematics": KINEMATICS | {"end_effector": "upper"}}, "'elbow' does not move"),
        ({"kinematics": KINEMATICS | {"end_effector": "left"}}, "'finger' is not a joint of the arm"),
        ({"kinematics": KINEMATICS | {"joints": ["pan", "lift", "j3"]}}, "joint 'j3'.*It has: pan, lift"),
        ({"kinematics": KINEMATICS | {"joints": ["pan", "lift", "pan"]}}, "repeats"),
        ({"kinematics": KINEMATICS | {"signs": [1]}}, "signs in .* has 1 values"),
        ({"arms": [{}, {}], "workspace": {"keep_out": [WALL]}}, "need base_position"),
        ({"workspace": {"min_height": 0.2}}, "at home, the gripper violates min_height .* by 20.0 mm"),
        ({"workspace": {"bounds": [[1, 0, 0], [0, 1, 1]]}}, "exceeds its maximum"),
        ({"workspace": {"min_height": 20}}, "in meters"),
        ({"workspace": {"min_height": -2}}, "min_height = -2 .* beyond the arm's reach"),
        ({"workspace": {"keep_out": [[[3, 1, 0], [8, 5, 9]]]}}, "keep_out .* beyond the arm's reach"),
        ({"kinematics": KINEMATICS | {"offsets": [0, -1.57, 0]}}, "radians. Write -90 degrees"),
        ({"arms": [{"base_rotation": [0, 0, 3.1416]}]}, "radians. Write 180 degrees"),
        ({"workspace": {"bounds": [[0, 1], [0, 1], [0, 1]]}}, "x_min"),
    ],
)
def test_invalid_geometry_is_rejected_before_motion(tmp_path, settings, message):
    write_urdf(tmp_path)
    with (
        pytest.raises((ConfigError, ValidationError), match=message),
        connect(create_profile(tmp_path, **settings)),
    ):
        pass


def test_model_in_millimeters_is_rejected(tmp_path):
    write_urdf(tmp_path, text=URDF.replace("0.3", "300"))
    with pytest.raises(ConfigError, match="600 m long"):
        build_workspace(create_profile(tmp_path))
