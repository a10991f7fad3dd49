"""Deltas, velocities and end-effector actions in the control loop."""

from dataclasses import replace
from itertools import product
from typing import get_args

import mujoco
import numpy as np
import pytest

from acot.action_space import ActionSpace, RotationForm
from acot.codec.action_converter import ActionConverter
from acot.codec.action_layout import build_policy_embodiment
from acot.codec.rotation_forms import decode_rotation, encode_rotation
from acot.control.blending import blend_chunks, blend_with_previous
from acot.control.chunk_executor import ChunkExecutor
from acot.control.guards import Guard, UnsafePlanError
from acot.data.dataset import open_dataset
from acot.envs.pick import PickEnv
from acot.envs.piper import HOME, LIMITS
from acot.kinematics.piper import KINEMATICS
from acot.monitoring.monitor import Monitor
from acot.types import Plan, Policy
from acot.viz import simulation_video
from tests.control.fakes import FPS, ROBOT, START_POSE, FakeArm, run_session
from tests.evaluation.test_built_in_suites import collect_rollouts

FORMS = [form for form in get_args(RotationForm) if form != "none"]
GRIPPER = {"gripper": (1, -1), "state_gripper": ((0, 1),)}
VELOCITY = ActionSpace("joint_velocity", joint_unit="rad", **GRIPPER)
POSE = ActionSpace(
    "end_effector_pose",
    rotation="euler_xyz_extrinsic",
    length_unit="m",
    angle_unit="rad",
    state="end_effector_pose",
    state_rotation="euler_xyz_extrinsic",
    **GRIPPER,
)
DELTA = replace(POSE, type="end_effector_delta", frame="base", origin="command", rotation="axis_angle")


def create_converter(space, state_mean=None):
    return ActionConverter(build_policy_embodiment(ROBOT, LIMITS, space), ROBOT, LIMITS, state_mean)


def execute_actions(space, actions, pose=HOME, tracking_fraction=1.0):
    """Return the commands and the guard events. The arm covers `tracking_fraction` of its error per tick."""
    executor = ChunkExecutor(Guard(ROBOT, LIMITS, pose), converter=create_converter(space))
    executor.receive_plan(Plan(np.array([actions], float), np.arange(len(actions))))
    commands = []
    for _ in actions:
        executor.begin_tick(pose)
        commands.append(executor.guard.limit_action(executor.pop_action()))
        pose = pose + tracking_fraction * (commands[-1] - pose)
    return np.array(commands), +executor.guard.events


class ConstantPolicy(Policy):
    threshold = None

    def __init__(self, space, action, horizon=20):
        self.embodiment, self.chunk = create_converter(space).embodiment, np.tile(action, (horizon, 1))
        self.requests = []

    def monitor(self, replan_every=None):
        return Monitor(np.ones(self.embodiment.action_dim), self.threshold)

    def plan_batch(self, requests):
        (request,) = requests
        self.requests.append(request)
        chunks = np.tile(self.chunk.astype(float), (request.samples, 1, 1))
        return [Plan(blend_with_previous(chunks, request, self.embodiment), np.arange(len(self.chunk)))]


def test_rotation_forms_match_mujoco():
    for angles in [*np.random.default_rng(0).uniform(-3, 3, (20, 3)), np.array([0.3, np.pi / 2, -1])]:
        quaternion, matrix, vector = np.empty(4), np.empty((3, 3)), np.empty(3)
        for form, sequence in zip(FORMS[:3], ("XYZ", "xyz", "zyx"), strict=True):  # Upper case is extrinsic.
            mujoco.mju_euler2Quat(quaternion, angles, sequence)
            mujoco.mju_quat2Mat(matrix.ravel(), quaternion)
            np.testing.assert_allclose(decode_rotation(angles, form), matrix, atol=1e-9)
        mujoco.mju_quat2Vel(vector, quaternion, 1)
        for form, values in {
            "axis_angle": vector,
            "quaternion_wxyz": 2 * quaternion,
            "quaternion_xyzw": -quaternion[[1, 2, 3, 0]],
            "6d_columns": np.append(matrix[:, 0], matrix[:, 1] + matrix[:, 0]),
            "6d_rows": 3 * matrix[:2].ravel(),
        }.items():
            np.testing.assert_allclose(decode_rotation(values, form), matrix, atol=1e-9)
        for form in FORMS:
            np.testing.assert_allclose(
                decode_rotation(encode_rotation(matrix, form), form), matrix, atol=1e-7
            )


def test_converter_round_trips_commands_and_states():
    rng = np.random.default_rng(0)
    frames = {
        "length_unit": "mm",
        "angle_unit": "deg",
        "base_position": (-1, 0, 1),
        "tool_rotation": (0, -90, 30),
    }
    spaces = [VELOCITY, replace(VELOCITY, type="joint_delta", origin="state", scale=(1, 2, 3, 4, 5, -6))]
    for form, space in product(FORMS, (POSE, DELTA, replace(DELTA, frame="tool", origin="state", scale=0.5))):
        spaces.append(replace(space, rotation=form, state_rotation=form, **frames))
    for space in spaces:
        converter = create_converter(space)
        command, last_command, positions = HOME + rng.uniform(-1, 0, (3, 7)) * ([0.1] * 6 + [0.07])
        action = converter.encode_action(command, last_command, positions)
        np.testing.assert_allclose(
            converter.decode_action(action, last_command, positions), command, atol=1e-3
        )
        decoded_state = converter.decode_state(converter.encode_state(positions), HOME)
        np.testing.assert_allclose(decoded_state[:6], positions[:6], atol=1e-3)


@pytest.mark.parametrize("frame", ["base", "tool"])
def test_normalized_delta_moves_along_axes_of_its_frame(frame):
    space = replace(DELTA, frame=frame, scale=(0.005,) * 3 + (0.02,) * 3, clip=1, binary_gripper=True)
    commands, _ = execute_actions(space, [[0, 0, -7, 0, 0, 0.5, 0.1]])
    start, end = KINEMATICS.compute_pose(HOME), KINEMATICS.compute_pose(commands[0])
    axis = start[:3, 2] if frame == "tool" else np.eye(3)[2]
    np.testing.assert_allclose(end[:3, 3] - start[:3, 3], -0.005 * axis, atol=1e-4)
    rotation_vector = encode_rotation(end[:3, :3] @ start[:3, :3].T, "axis_angle")
    np.testing.assert_allclose(rotation_vector, 0.01 * axis, atol=1e-3)
    assert create_converter(space).decode_action(np.eye(7)[6] * 0.1, HOME, HOME)[6] == 0


def test_state_rotation_uses_encoding_nearest_to_training_mean():
    space = replace(POSE, state_rotation="quaternion_wxyz")
    state = create_converter(space).encode_state(HOME)
    np.testing.assert_allclose(create_converter(space, -state).encode_state(HOME)[3:7], -state[3:7])


@pytest.mark.parametrize(("origin", "expected"), [("command", 0.1), ("state", 0.055)])
def test_delta_applies_to_its_origin(origin, expected):
    space = replace(VELOCITY, type="joint_delta", origin=origin)
    commands, _ = execute_actions(space, [np.eye(7)[0] * 0.01] * 10, tracking_fraction=0.5)
    assert commands[-1, 0] == pytest.approx(expected)


def test_velocity_reverses_at_joint_limit_without_wind_up():
    commands, events = execute_actions(VELOCITY, [np.eye(7)[0] * 3] * 60 + [-np.eye(7)[0]])
    assert events["range"] > 10 and commands[-1, 0] == pytest.approx(LIMITS.high[0] - 1 / FPS)


def test_delta_reverses_at_table_without_wind_up():
    commands, events = execute_actions(DELTA, [np.eye(7)[2] * -0.005] * 60 + [np.eye(7)[2] * 0.005])
    heights = [KINEMATICS.compute_pose(command)[2, 3] for command in commands]
    assert events["workspace"] and min(heights) > 0
    assert 0.001 < heights[-1] - heights[-2] < 0.006  # The workspace limits the speed near the table.


def test_speed_limit_keeps_direction_of_end_effector():
    commands, events = execute_actions(DELTA, [[-0.02, 0.04, -0.03, 0, 0, 0, -1]])
    displacement = (KINEMATICS.compute_pose(commands[0]) - KINEMATICS.compute_pose(HOME))[:3, 3]
    assert events == {"speed": 1} and np.abs(commands[0] - HOME).max() == pytest.approx(3 / FPS)
    np.testing.assert_allclose(displacement / displacement[1], [-0.5, 1, -0.75], atol=0.12)


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (POSE, [2, 0, 0.2, 0, 0, 0, 1]),
        (DELTA, [1e300, 0, 0, 1e300, 0, 0, 1]),
        (replace(DELTA, rotation="quaternion_xyzw"), [0.01, 0, 0, 0, 0, 0, 0, 1]),
    ],
)
def test_unreachable_target_holds_arm_and_gripper(space, action):
    commands, events = execute_actions(space, [action] * 3)
    assert (commands == HOME).all() and events == {"unreachable": 3}


def test_singularity_holds_arm():
    pose = HOME * [1, 1, 1, 1, 0, 1, 1]  # The axes of joints 4 and 6 coincide.
    commands, events = execute_actions(replace(DELTA, frame="tool"), [[0, 0, 0, 0.3, 0, 0, -1]], pose)
    assert (commands == pose).all() and events == {"singularity": 1}


@pytest.mark.parametrize("action", [np.zeros(6), np.full(7, np.nan)])
def test_invalid_plan_is_rejected_before_conversion(action):
    with pytest.raises(UnsafePlanError):
        execute_actions(replace(VELOCITY, clip=1), [action])


@pytest.mark.parametrize("form", ["euler_xyz_extrinsic", "axis_angle", "quaternion_wxyz"])
def test_blend_of_equivalent_rotations_keeps_rotation(form):
    converter = create_converter(replace(POSE, rotation=form))
    action = converter.encode_action(HOME, HOME, HOME)
    equivalent, rotation = action.copy(), action[3:-1]
    equivalent[3:-1] = {
        "euler_xyz_extrinsic": rotation - 2 * np.pi,
        "axis_angle": rotation * (1 - 2 * np.pi / np.linalg.norm(rotation)),
        "quaternion_wxyz": -rotation,
    }[form]
    (chunk,) = blend_chunks(np.tile(action, (1, 8, 1)), np.tile(equivalent, (3, 1)), 2, converter.embodiment)
    assert (chunk[:2] == equivalent).all()
    for blended in chunk:
        np.testing.assert_allclose(converter.decode_action(blended, HOME, HOME), HOME, atol=1e-4)


def test_blend_of_velocities_ends_at_displacement_of_new_chunk():
    rng, embodiment = np.random.default_rng(0), create_converter(VELOCITY).embodiment
    for remaining_count, prefix_length in product((2, 5), (0, 1, 2)):
        chunks, remaining = rng.normal(size=(2, 10, 7)), rng.normal(size=(remaining_count, 7))
        blended = blend_chunks(chunks, remaining, prefix_length, embodiment)
        assert (blended[:, :prefix_length] == remaining[:prefix_length]).all()
        np.testing.assert_allclose(blended[..., :6].sum(1), chunks[..., :6].sum(1))
        assert (blended[:, prefix_length:, 6] == chunks[:, prefix_length:, 6]).all()


@pytest.mark.parametrize("latencies", [(0.02, 0.18), (0.3, 0.5)])
def test_velocity_applies_once_per_step_and_never_while_waiting(tmp_path, latencies):
    arm, policy = FakeArm(), ConstantPolicy(VELOCITY, [0.2, 0, 0, 0, 0, 0, -1])
    rng = np.random.default_rng(0)
    result = run_session(tmp_path, arm, policy, lambda: rng.uniform(*latencies), max_seconds=2)
    increments = np.diff(np.array(arm.commands)[:, 0]) * FPS
    assert set(increments.round(6)) == {0, 0.2} and np.count_nonzero(increments.round(6)) == result["steps"]
    assert not any(request.previous for request in policy.requests)
    assert (result["guard_events"]["starved"] > 0) == (latencies[0] > 0.2)


def test_trial_records_guarded_commands_in_action_space_of_policy(tmp_path):
    arm = FakeArm()
    result = run_session(tmp_path, arm, ConstantPolicy(VELOCITY, [9, 0, 0, 0, 0, 0, -1]), max_seconds=0.5)
    source = open_dataset(result["episode"]).source
    assert source.embodiment.action_space == VELOCITY and source.embodiment.actions[0].kind == "velocity"
    episode = source.read_episode(0)
    np.testing.assert_allclose(
        episode.action, [[LIMITS.speed[0], 0, 0, 0, 0, 0, -1]] * len(episode), atol=1e-5
    )
    np.testing.assert_allclose(episode.state[0], [*START_POSE[:6], 1], atol=1e-6)


def test_alarm_suppresses_velocities(tmp_path):
    arm, policy = FakeArm(), ConstantPolicy(VELOCITY, [1, 0, 0, 0, 0, 0, 1])
    policy.threshold = -1
    assert run_session(tmp_path, arm, policy, hold_on_alarm=True)["ended"] == "alarm"
    np.testing.assert_allclose(arm.commands, [START_POSE] * len(arm.commands), atol=1e-6)


@pytest.mark.parametrize(("yaw", "unreachable_count"), list(product([0.15, 0.6], [0, 1])))
def test_first_pose_is_approached_slowly_or_rejected(tmp_path, yaw, unreachable_count):
    target = HOME + np.eye(7)[0] * yaw
    arm, policy = FakeArm(), ConstantPolicy(POSE, create_converter(POSE).encode_action(target, HOME, HOME))
    policy.chunk[:unreachable_count, 0] = 2
    result = run_session(tmp_path, arm, policy, max_seconds=1)
    assert ("first plan starts" in (result["error"] or "")) == (yaw > 0.5)
    np.testing.assert_allclose(arm.pose, START_POSE if yaw > 0.5 else target, atol=1e-3)
    assert np.abs(np.diff(arm.commands, axis=0)).max() < 0.3 * 3 / FPS


def test_session_reports_trial_without_reachable_target(tmp_path, caplog):
    result = run_session(tmp_path, FakeArm(), ConstantPolicy(POSE, [2, 0, 0.2, 0, 0, 0, 1]), max_seconds=0.3)
    assert result["guard_events"]["unreachable"] == result["steps"] > 0
    assert "targets were unreachable" in caplog.text


def test_evaluation_and_its_video_convert_velocities(monkeypatch):
    monkeypatch.setattr(PickEnv, "max_steps", 4)
    monkeypatch.setattr(simulation_video, "draw_frame", lambda env, tick, plan: (env.state(), plan.actions))
    policy = ConstantPolicy(VELOCITY, [1, 0, 0, 0, 0, 0, -1], horizon=2)
    policy.embodiment = replace(policy.embodiment, fps=10)
    _, (rollout,) = collect_rollouts(policy, 1, monitor=False)
    states, joint_chunks = map(np.array, zip(*simulation_video.render_rollout(rollout), strict=True))
    np.testing.assert_array_equal(states[:, 0], [request.observation.state[0] for request in policy.requests])
    assert states[-1, 0] - states[0, 0] == pytest.approx(0.3, abs=0.05)
    np.testing.assert_allclose(joint_chunks[:, :, 0] - states[:, :1], [[0.1, 0.2]] * 4, atol=1e-6)
