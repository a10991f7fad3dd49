"""Planning while the arm moves, on a simulated clock."""

import logging
from itertools import chain, count, repeat

import numpy as np
import pytest

from acot.control.blending import blend_chunks
from acot.control.clock import SimulatedClock
from acot.control.rate_limited_arm import RateLimitedArm
from acot.data.dataset import open_dataset
from acot.data.episode_file import read_plans
from acot.errors import ConfigError
from acot.monitoring.monitor import MONITOR_SAMPLE_COUNT
from tests.control.fakes import (
    FPS,
    ROBOT,
    START_POSE,
    CirclePolicy,
    FakeArm,
    compute_angle,
    compute_step_increments,
    run_session,
)


def get_motion_commands(arm):
    """The commands from the first one that moves the arm."""
    commands = np.array(arm.commands)
    return commands[np.flatnonzero(np.abs(commands - START_POSE).max(1) > 1e-6)[0] :]


def test_executor_never_starves_at_50_hz_with_300_ms_latency(tmp_path):
    arm, policy, rng = FakeArm(), CirclePolicy(), np.random.default_rng(0)
    result = run_session(tmp_path, arm, policy, lambda: rng.uniform(0.1, 0.3), max_seconds=20)
    assert result["steps"] > 980
    np.testing.assert_allclose(compute_step_increments(get_motion_commands(arm)), 1, atol=0.01)
    np.testing.assert_allclose(np.diff(arm.command_times), 1 / FPS)
    assert not any(result["guard_events"].values())
    assert {request.executed for request in policy.requests[1:]} == {25}
    assert policy.requests[-1].delay == 15  # The maximum of the recent latencies


@pytest.mark.parametrize(
    ("count", "overlaps"), [(2, False), (10, True), (40, True), (48, False), (50, False)]
)
def test_session_executes_actions_per_chunk(tmp_path, count, overlaps):
    arm, policy = FakeArm(), CirclePolicy()
    result = run_session(tmp_path, arm, policy, actions_per_chunk=count)  # A plan takes 5 of 50 steps.
    states = [request.observation.state for request in policy.requests]
    np.testing.assert_allclose(compute_step_increments(states), count, atol=0.01)
    assert len(states) > 2
    assert (result["overlapped"], result["guard_events"]["starved"]) == (overlaps, 0)


def test_excessive_actions_per_chunk_fails_before_motion(tmp_path):
    with pytest.raises(ConfigError, match="at most 50"):
        run_session(tmp_path, arm := FakeArm(), CirclePolicy(), actions_per_chunk=51)
    assert not arm.commands


def test_executor_starts_at_first_action_after_slow_plan(tmp_path):
    arm, latencies = FakeArm(), chain([0.7], repeat(0.3))
    run_session(tmp_path, arm, CirclePolicy(), lambda: next(latencies), warm_up_latency=0.3)
    np.testing.assert_allclose(compute_step_increments([START_POSE, *get_motion_commands(arm)]), 1, atol=0.01)


@pytest.mark.parametrize("blends_chunks", [True, False], ids=["policy blends", "policy ignores previous"])
@pytest.mark.parametrize(
    "latency", [0.02, 0.2, 0.4, 0.5, 0.6], ids=["early", "exact", "late", "last", "starved"]
)
def test_executor_joins_chunks_smoothly_at_any_latency(tmp_path, blends_chunks, latency):
    arm, latencies = FakeArm(), (latency if plan_index % 3 == 2 else 0.2 for plan_index in count())
    policy = CirclePolicy(noise_amplitude=0.1, blends_chunks=blends_chunks)
    result = run_session(tmp_path, arm, policy, lambda: next(latencies), warm_up_latency=0.2)
    wrist_commands = get_motion_commands(arm)[:, 5]
    assert np.abs(np.diff(wrist_commands)).max() < 0.2 / 12 < np.ptp(wrist_commands) / 3
    assert result["guard_events"]["speed"] == 0  # The smoothness is not due to the speed limit.
    assert (result["guard_events"]["starved"] > 0) == (latency > 0.5)
    assert set(compute_step_increments(get_motion_commands(arm)).round(1)) == (
        {0, 1} if latency > 0.5 else {1}
    )


@pytest.mark.parametrize("blends_chunks", [True, False])
def test_executor_holds_extreme_pose_without_spike(tmp_path, blends_chunks):
    pose = np.array([2.5, 3.0, -2.9, 1.7, -1.2, 2.0, 0.01])
    arm, policy = FakeArm(pose=pose), CirclePolicy(blends_chunks=blends_chunks)
    arm.home, policy.compute_chunk = pose, lambda request: np.tile(pose, (50, 1))
    assert run_session(tmp_path, arm, policy, lambda: 0.3)["steps"] > 100
    assert np.abs(np.array(arm.commands) - pose).max() < 1e-6


def test_executor_alternates_planning_and_motion_for_slow_policy(tmp_path):
    arm, policy = FakeArm(), CirclePolicy()
    result = run_session(tmp_path, arm, policy, lambda: 2.0, warm_up_latency=2.0, max_seconds=7.5)
    assert (result["overlapped"], result["steps"], result["samples"]) == (False, 75, MONITOR_SAMPLE_COUNT)
    assert not any(request.previous for request in policy.requests)
    increments = compute_step_increments(get_motion_commands(arm)).round()
    assert list(increments)[:150] == [1] * 24 + [0] * 100 + [1] * 25 + [0]


def test_session_reports_latency_increase(tmp_path, caplog):
    caplog.set_level(logging.INFO, "acot")
    result = run_session(tmp_path, FakeArm(), CirclePolicy(), lambda: 0.8, max_seconds=9)
    assert not result["overlapped"]
    assert caplog.messages == [
        "Planning is now too slow to overlap with motion, so the arm pauses for each plan."
    ]


def test_preflight_reduces_samples_to_keep_overlap(tmp_path):
    policy, latencies = CirclePolicy(), chain(repeat(0.7, 5), repeat(0.2))
    policy.threshold = -1
    with pytest.warns(match="only one sample"):
        result = run_session(tmp_path, FakeArm(), policy, warm_up_latency=lambda: next(latencies))
    assert (result["overlapped"], result["samples"], result["alarm_step"]) == (True, 1, None)


def test_session_saves_plans_at_observation_frame(tmp_path):
    result = run_session(tmp_path, arm := FakeArm(), CirclePolicy(), lambda: 0.26)
    episode, plans = open_dataset(result["episode"]).source.read_episode(0), read_plans(result["episode"])
    np.testing.assert_allclose(episode.action, get_motion_commands(arm), atol=1e-6)
    assert list(plans) == [0, 25, 50, 75, 100]
    for frame, plan in plans.items():
        assert plan.action_samples.shape == (MONITOR_SAMPLE_COUNT, 50, 7)
        np.testing.assert_allclose(
            compute_angle(plan.actions[:25]), compute_angle(episode.action[frame:][:25]), atol=1e-3
        )


def test_rate_limited_arm_does_not_catch_up_late_ticks():
    clock = SimulatedClock()
    env = RateLimitedArm(arm := FakeArm(clock), "", clock)
    arm.enable()
    for work_seconds in [0, 0.005, 0.2, 0, 0, 0]:
        clock.sleep(work_seconds)
        env.step(START_POSE)
    np.testing.assert_allclose(np.diff(arm.command_times), [0.025, 0.215, 0.02, 0.02, 0.02])
    assert env.late_tick_count == 1


def test_blend_chunks_does_not_blend_gripper():
    blended = blend_chunks(np.ones((1, 10, 7)), np.zeros((5, 7)), 2, ROBOT)[0]
    assert list(blended[:, 6]) == [0, 0] + [1] * 8
    assert list(blended[:, 0]) == [0, 0, 0.25, 0.5, 0.75] + [1] * 5
