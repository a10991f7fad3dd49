"""On any failure, the arm stays within its limits and then holds its pose."""

from dataclasses import replace
from itertools import chain, repeat

import numpy as np
import pytest

from acot.codec.statistics import Statistics
from acot.compatibility.signature import Signature
from acot.control.guards import UnsafeMotionError
from acot.control.interpolation import APPROACH_SPEED_FRACTION
from acot.data.dataset import open_dataset
from acot.envs.piper import HOME, LIMITS
from acot.errors import AcotError
from acot.types import Limits, Plan, PolicyMetadata
from tests.control.fakes import (
    FPS,
    ROBOT,
    START_POSE,
    CirclePolicy,
    FakeArm,
    ScriptedOperator,
    compute_step_increments,
    run_session,
)

# The largest change per tick, at the peak of the cosine velocity profile
MAX_APPROACH_DELTA = np.pi / 2 * APPROACH_SPEED_FRACTION * LIMITS.speed / FPS + 1e-6


def is_holding(arm):
    return arm.calls[-1] == "hold" and "release" not in arm.calls


def count_saved_steps(result):
    return len(open_dataset(result["episode"]).source.read_episode(0))


def switch_function_after(seconds, arm, original, replacement):
    return lambda *arguments: (replacement if arm.clock.get_time() > seconds and arm.commands else original)(
        *arguments
    )


def create_failing_function(error):
    def raise_error(*_):
        raise error

    return raise_error


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(25))
def test_session_keeps_adversarial_plans_within_limits(tmp_path, seed):
    rng = np.random.default_rng(seed)
    poses = rng.uniform(LIMITS.low, LIMITS.high, (20, 7))
    start_pose = next(pose for pose in poses if not LIMITS.workspace.describe_violation(pose))
    arm, policy = FakeArm(pose=start_pose), CirclePolicy(blends_chunks=bool(seed % 2))
    arm.home = start_pose

    def plan_adversarially(requests):
        shape = [rng.integers(1, 3), rng.integers(1, 70), 7]
        chunks = start_pose + rng.standard_cauchy(shape) * 10.0 ** rng.choice([-3, -1, 1, 30, 305])
        chunks[:, 0] = np.where(len(arm.commands) < 40, start_pose, chunks[:, 0])  # Avoids the slow approach
        if rng.random() < 0.1:
            chunks.flat[rng.integers(chunks.size)] = rng.choice([np.nan, np.inf, -np.inf])
        if rng.random() < 0.05:
            chunks = [chunks[..., :6], chunks[:, :0], chunks[:0], chunks[0], chunks[..., None]][seed % 5]
        return [Plan(chunks, np.arange(shape[1]))]

    policy.plan_batch = switch_function_after(0, arm, policy.plan_batch, plan_adversarially)
    run_session(tmp_path, arm, policy, lambda: rng.exponential(0.15))
    commands = np.array([start_pose, *arm.commands])
    assert ((commands >= LIMITS.low) & (commands <= LIMITS.high)).all()
    assert (np.abs(np.diff(commands, axis=0)) <= LIMITS.speed / FPS + 1e-6).all()
    assert not any(map(LIMITS.workspace.describe_violation, commands))
    assert np.diff(arm.command_times).min() > 1 / FPS - 1e-9
    assert is_holding(arm)


@pytest.mark.parametrize(
    ("component", "method", "replacement", "message"),
    [
        ("policy", "compute_chunk", lambda _: np.full((50, 7), np.nan), "non-finite"),
        ("policy", "plan_batch", lambda _: [Plan(np.zeros((1, 50, 6)), np.arange(50))], "takes 7 values"),
        ("policy", "plan_batch", create_failing_function(AcotError("Connection lost.")), "Connection lost"),
        ("arm", "images", create_failing_function(UnsafeMotionError("The camera is frozen.")), "frozen"),
        ("arm", "state", create_failing_function(UnsafeMotionError("joint2 reports a stall.")), "stall"),
        ("arm", "state", lambda: np.full(7, np.nan), "non-finite"),
    ],
)
def test_session_holds_arm_and_saves_episode_on_fault(tmp_path, component, method, replacement, message):
    components = {"arm": (arm := FakeArm()), "policy": CirclePolicy()}
    setattr(
        components[component],
        method,
        switch_function_after(2, arm, getattr(components[component], method), replacement),
    )
    result = run_session(tmp_path, arm, components["policy"], trial_count=2)
    assert message in result["error"]
    assert (result["ended"], len(result["trials"]), is_holding(arm)) == ("error", 1, True)
    assert np.isfinite(arm.commands).all()
    assert count_saved_steps(result) == result["steps"] > 50


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_session_holds_arm_and_saves_episode_on_exception(tmp_path, error):
    arm = FakeArm()
    with pytest.raises(error):
        run_session(
            tmp_path,
            arm,
            CirclePolicy(),
            operator=ScriptedOperator(arm.clock, [(2, create_failing_function(error))]),
        )
    assert is_holding(arm)
    assert count_saved_steps({"episode": tmp_path / "episode_00000.h5"}) > 50


def test_session_times_out_on_unresponsive_planner(tmp_path):
    arm, latencies = FakeArm(), chain([0.1], repeat(1e9))
    result = run_session(tmp_path, arm, CirclePolicy(), lambda: next(latencies), max_seconds=60)
    assert (result["steps"], is_holding(arm)) == (50, True)
    assert "No plan arrived within 5 s" in result["error"]


def test_session_discards_stale_plan(tmp_path):
    arm, policy, latencies = FakeArm(), CirclePolicy(noise_amplitude=1), chain([0.1, 2.0], repeat(1e9))
    result = run_session(tmp_path, arm, policy, lambda: next(latencies), max_seconds=4)
    assert (result["guard_events"]["stale"], result["steps"]) == (1, 50)


def test_session_discards_chunk_after_stall(tmp_path):
    arm, policy = FakeArm(), CirclePolicy()
    result = run_session(
        tmp_path,
        arm,
        policy,
        operator=ScriptedOperator(arm.clock, [(1, lambda: arm.clock.sleep(1)), (3, "quit")]),
    )
    stall_index = np.diff(arm.command_times).argmax()
    assert result["guard_events"]["stall"] == 1
    assert list(compute_step_increments(arm.commands)[stall_index:][:6].round()) == [0, 0, 0, 0, 0, 1]


def test_session_approaches_distant_first_target_then_replans(tmp_path):
    arm, policy = FakeArm(), create_policy_with_statistics()
    target = HOME + np.array([0.5, 0, 0, 0.25, 0, 0, 0])
    policy.compute_chunk = lambda request: np.tile(target, (50, 1))
    result = run_session(tmp_path, arm, policy, max_seconds=4)
    assert (np.abs(np.diff([START_POSE, *arm.commands], axis=0)) <= MAX_APPROACH_DELTA).all()
    np.testing.assert_allclose(policy.requests[1].observation.state, target, atol=1e-6)
    assert (result["guard_events"]["approach"], policy.requests[1].previous) == (1, None)


def test_session_approaches_distant_plan_after_waiting(tmp_path):
    arm, policy = FakeArm(), CirclePolicy(horizon=10)
    policy.compute_chunk = switch_function_after(
        1.5, arm, policy.compute_chunk, lambda _: np.tile(START_POSE + np.eye(7)[1] * 0.2, (10, 1))
    )
    result = run_session(tmp_path, arm, policy, lambda: 0.2, warm_up_latency=0.2)
    assert not result["overlapped"] and arm.pose[1] == pytest.approx(START_POSE[1] + 0.2)
    assert (np.abs(np.diff(arm.commands, axis=0)) <= MAX_APPROACH_DELTA).all()


def test_guard_tolerates_sag_of_narrow_range_joint(tmp_path):
    arm, locked_mask = FakeArm(), np.eye(7, dtype=bool)[1]
    arm.limits = Limits(
        np.where(locked_mask, START_POSE, LIMITS.low),
        np.where(locked_mask, START_POSE, LIMITS.high),
        LIMITS.speed,
    )
    arm.apply_command = lambda command: setattr(
        arm, "pose", np.where(locked_mask, START_POSE - 0.03, command)
    )
    assert run_session(tmp_path, arm, CirclePolicy(), max_seconds=0.5)["error"] is None


def test_homing_is_slow_outside_limits_and_opens_gripper_last(tmp_path):
    pose = np.array([1.5, *HOME[1:6], 0.02])
    arm = FakeArm(pose=pose)
    arm.limits = replace(LIMITS, high=np.array([0.2, *LIMITS.high[1:]]))
    run_session(tmp_path, arm, CirclePolicy(), max_seconds=0.1)
    commands = np.array([pose, *arm.commands])
    assert (np.abs(np.diff(commands, axis=0)) <= MAX_APPROACH_DELTA).all()
    np.testing.assert_allclose(commands[commands[:, 0] > 0.01, 6], 0.02, atol=1e-6)
    np.testing.assert_allclose(commands[-1], START_POSE, atol=1e-3)


@pytest.mark.parametrize(("blocked_index", "expects_stop"), [(1, True), (6, False)], ids=["joint", "gripper"])
def test_guard_stops_on_joint_tracking_error(tmp_path, blocked_index, expects_stop):
    arm, policy, blocked_mask = FakeArm(), CirclePolicy(), np.eye(7)[blocked_index]
    arm.apply_command = lambda command: setattr(arm, "pose", np.where(blocked_mask, START_POSE, command))
    policy.compute_chunk = lambda _: (
        np.array(arm.commands or [START_POSE])[-1] - np.outer(np.arange(1, 51), blocked_mask) * 0.005
    )
    result = run_session(tmp_path, arm, policy)
    assert ("'joint2' does not follow" in (result["error"] or ""), is_holding(arm)) == (expects_stop, True)
    assert np.abs(arm.commands[-1] - arm.pose)[:6].max() < 0.35


def test_guard_tolerates_lag_at_full_speed(tmp_path):
    arm, policy = FakeArm(), CirclePolicy(blends_chunks=False)
    arm.apply_command = lambda command: setattr(arm, "pose", arm.commands[-15:][0])
    sine_offsets = np.outer(np.sin(np.arange(1000) / 20), np.eye(7)[0]) * 1.1
    policy.compute_chunk = lambda _: START_POSE + sine_offsets[max(0, len(arm.commands) - 37) :][:50]
    assert run_session(tmp_path, arm, policy)["error"] is None
    assert np.ptp(np.array(arm.commands)[:, 0]) > 2


def test_dry_run_plans_without_commanding_arm(tmp_path):
    result = run_session(tmp_path, arm := FakeArm(pose=HOME + 0.01), CirclePolicy(), dry_run=True)
    assert (arm.calls, list(tmp_path.iterdir()), result["episode"]) == ([], [], None)
    assert (result["steps"] > 100, result["median_latency_ms"]) == (True, 100)


def test_session_maps_permuted_joints_by_name(tmp_path):
    permutation = np.array([3, 6, 0, 5, 1, 2, 4])
    arm, baseline_arm = FakeArm(pose=START_POSE[permutation]), FakeArm()
    actions = tuple(replace(ROBOT.actions[old], state_index=new) for new, old in enumerate(permutation))
    arm.embodiment = replace(ROBOT, state_names=tuple(action.name for action in actions), actions=actions)
    bounds = (bound[permutation] for bound in (LIMITS.low, LIMITS.high, LIMITS.speed))
    arm.limits, arm.home = (
        Limits(*bounds, LIMITS.workspace.reorder_actions(permutation)),
        START_POSE[permutation],
    )
    result = run_session(tmp_path / "permuted", arm, CirclePolicy(noise_amplitude=0.1), max_seconds=1)
    run_session(tmp_path / "baseline", baseline_arm, CirclePolicy(noise_amplitude=0.1), max_seconds=1)
    np.testing.assert_array_equal(arm.commands, np.array(baseline_arm.commands)[:, permutation])
    assert open_dataset(result["episode"]).source.embodiment == ROBOT


def create_policy_with_statistics(**changes):
    """A policy whose action statistics imply position control. `changes` apply to its embodiment."""
    rng = np.random.default_rng(0)
    states = np.column_stack([rng.normal(HOME[:6], 0.3, (99, 6)), rng.uniform(0, 0.07, 99)])
    states = np.clip(states, LIMITS.low, LIMITS.high)
    statistics, policy = Statistics.from_stream(lambda: enumerate(states.T), 7), CirclePolicy()
    policy.embodiment = replace(ROBOT, **changes)
    policy.metadata = PolicyMetadata(signature=Signature(policy.embodiment, "policy", statistics, statistics))
    return policy


def create_policy_in_degrees():
    policy = CirclePolicy()
    policy.compute_chunk = lambda request: np.degrees(np.tile(HOME, (50, 1)))
    return policy


@pytest.mark.parametrize(
    ("create_policy", "message"),
    [
        (lambda: create_policy_with_statistics(fps=30), "50 Hz, not 30 Hz"),
        (create_policy_in_degrees, "but the policy plans"),
    ],
)
def test_preflight_rejects_incompatible_policy_before_enabling(tmp_path, create_policy, message):
    with pytest.raises(AcotError, match=message):
        run_session(tmp_path, arm := FakeArm(), create_policy())
    assert arm.calls == []


def test_session_rejects_far_first_plan_despite_valid_statistics(tmp_path):
    arm, policy = FakeArm(), create_policy_with_statistics()
    policy.compute_chunk = lambda request: np.tile(START_POSE + np.eye(7)[0], (50, 1))
    assert "The first plan starts 'joint1'" in run_session(tmp_path, arm, policy)["error"]
    assert np.allclose(arm.commands, START_POSE, atol=1e-6) and is_holding(arm)


@pytest.mark.parametrize(("opening", "is_reported"), [(0.072, False), (0.1, True)])
def test_session_reports_clipped_gripper(tmp_path, opening, is_reported, caplog):
    arm, policy = FakeArm(), CirclePolicy()
    policy.compute_chunk = lambda request: np.tile([*START_POSE[:6], opening], (50, 1))
    result = run_session(tmp_path, arm, policy, max_seconds=1)
    clip_count = result["steps"] * is_reported
    assert result["guard_events"]["range"] == clip_count and arm.commands[-1][6] == pytest.approx(0.07)
    assert any(f"{clip_count} for 'gripper' (0 to 0.07 m)" in text for text in caplog.messages) == is_reported
