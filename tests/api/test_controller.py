import threading
from concurrent.futures import wait
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import acot
from acot.action_space import ActionSpace
from acot.control.clock import SimulatedClock
from acot.control.loop import create_control_loop, run_loops
from acot.envs.pick import PickEnv
from tests.api.fakes import HORIZON, ConstantPolicy, RampPolicy, make_embodiment, make_observation


@pytest.fixture
def clock(monkeypatch):
    """Simulated time, so that a busy machine causes no stall."""
    clock = SimulatedClock()
    monkeypatch.setattr("acot.api.controller.RealClock", lambda: clock)
    monkeypatch.setattr("acot.control.planner.time", SimpleNamespace(monotonic=clock.get_time))
    return clock


def follow_actions(controller, count, joint=0.0, **changes):
    """The joint's commands, on an arm that tracks them perfectly."""
    commands = []
    for _ in range(count):
        commands.append(joint := controller.select_action(make_observation(joint, **changes))[0])
    return commands


def make_arm(fps=50, **members):
    limits = acot.Limits(np.array([-1, 0]), np.array([0.1, 1]), np.array([2.0, 2.0]))
    return SimpleNamespace(embodiment=make_embodiment(fps=fps), limits=limits, **members)


def release_plan(policy, controller):
    policy.is_released.set()
    wait([controller._planner._plan_future])
    policy.is_released.clear()


@pytest.mark.parametrize(("actions_per_chunk", "plan_count"), [(None, 4), (1, 20), (HORIZON, 2)])
def test_controller_replans_after_actions_per_chunk(actions_per_chunk, plan_count):
    controller = acot.Controller(policy := RampPolicy(), actions_per_chunk=actions_per_chunk)
    assert follow_actions(controller, 20) == list(range(1, 21))
    assert len({request.seed for request in policy.requests}) == len(policy.requests) == plan_count


def test_controller_reproduces_control_loop(trained_run):
    policy, seed, ticks = acot.load(trained_run), (3, 1), []
    env = PickEnv(seed, "pick the blue doll")
    run_loops([create_control_loop(env, seed=seed, max_steps=7, on_tick=ticks.append)], policy.plan_batch)
    expected = [tick.command for tick in ticks]
    with acot.Controller(trained_run, arm=env, seed=9) as controller:
        controller.reset(seed)
        np.testing.assert_array_equal(
            [controller.select_action(tick.observation) for tick in ticks], expected
        )


@pytest.mark.parametrize("real_time", [False, True])
def test_arm_receives_guarded_joint_positions_for_velocities(clock, real_time):
    space = ActionSpace("joint_velocity", joint_unit="rad")
    velocities = acot.Plan(np.tile([1, 0.5], (1, HORIZON, 1)), np.arange(HORIZON))
    policy = ConstantPolicy(replace(make_embodiment("velocity"), action_space=space), velocities)
    with acot.Controller(policy, arm=make_arm(), real_time=real_time) as controller:
        assert follow_actions(controller, 8) == pytest.approx([0.02, 0.04, 0.06, 0.08, 0.1, 0.1, 0.1, 0.1])
        assert controller.guard_events["range"] >= 3


def test_arm_limits_speed_in_simulation_and_stops_hardware():
    assert follow_actions(acot.Controller(RampPolicy(), arm=make_arm()), 2) == pytest.approx([0.04, 0.08])
    with pytest.raises(acot.RobotError, match="first plan starts 'joint' at 1 rad"):
        follow_actions(acot.Controller(RampPolicy(), arm=make_arm(enable=None)), 1)
    policy = ConstantPolicy(make_embodiment(), acot.Plan(np.tile([0, 0.5], (1, 4, 1)), np.arange(4)))
    controller = acot.Controller(policy, arm=make_arm(enable=None))
    follow_actions(controller, 1)
    with pytest.raises(acot.RobotError, match="does not follow its commands"):
        follow_actions(controller, 1, joint=-0.5)


def test_arm_approaches_first_action_slowly_in_real_time(clock):
    policy = ConstantPolicy(make_embodiment(), acot.Plan(np.tile([-0.2, 0.5], (1, 10, 1)), np.arange(10)))
    with acot.Controller(policy, arm=make_arm(), real_time=True) as controller:
        commands = follow_actions(controller, 40)
    assert commands[-1] == pytest.approx(-0.2) and np.abs(np.diff([0, *commands])).max() < 0.01


@pytest.mark.parametrize("caller_period", [0, 0.02])
def test_arm_limits_call_rate_to_control_frequency(clock, caller_period):
    policy = ConstantPolicy(make_embodiment(), acot.Plan(np.tile([0, 0.5], (1, 10, 1)), np.arange(10)))
    controller = acot.Controller(policy, arm=make_arm(enable=None))
    for _ in range(50):
        clock.sleep(caller_period)
        follow_actions(controller, 1)
    assert clock.get_time() == pytest.approx(1 if caller_period else 0.97)


def test_reset_discards_queue_and_restarts_seeds():
    controller = acot.Controller(policy := RampPolicy(), seed=np.int64(4))
    for seed in (None, None, 5):
        controller.reset(seed)
        assert controller.plan is None
        assert follow_actions(controller, 2, joint=100) == [101, 102]
    first, second, third = (request.seed for request in policy.requests)
    assert first == second != third


def test_new_instruction_discards_queue():
    controller = acot.Controller(RampPolicy())
    follow_actions(controller, 2)
    assert follow_actions(controller, 1, joint=50, instruction="point") == [51]


def test_images_are_optional_only_between_plans():
    controller = acot.Controller(RampPolicy())
    follow_actions(controller, 1)
    with pytest.raises(acot.AcotError, match="missing the camera"):
        follow_actions(controller, 1, images={}, instruction="point")
    assert not controller.needs_images
    assert follow_actions(controller, 4, images={}) == [2, 3, 4, 5]
    assert controller.needs_images
    with pytest.raises(acot.AcotError, match="missing the camera"):
        follow_actions(controller, 1, images={})


def test_returned_action_does_not_alias_plan():
    controller = acot.Controller(RampPolicy())
    controller.select_action(make_observation())[:] = np.nan
    assert np.isfinite(controller.plan.actions).all()


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"state": [0, 0]}, "observation must be an acot.Observation"),
        (make_observation(np.nan), "state contains NaN"),
        (make_observation(state=np.zeros((1, 2))), r"state has shape \(1, 2\)"),
        (make_observation(state="home"), "state must be an array of numbers"),
        (make_observation(images={"top": 0}), "missing the camera 'front'. Provided: top"),
        (make_observation(images={"front": np.zeros((3, 4, 4))}), r"got float64 of shape \(3, 4, 4\)"),
        (make_observation(images={"front": [[1], [2, 3]]}), "cannot be converted to an array"),
        (make_observation(instruction=None), "instruction must be a string, got None"),
    ],
)
def test_select_action_rejects_invalid_observation_between_plans(observation, message):
    controller = acot.Controller(policy := RampPolicy())
    follow_actions(controller, 1)
    with pytest.raises(acot.AcotError, match=message):
        controller.select_action(observation)
    assert (follow_actions(controller, 1), len(policy.requests)) == ([2], 1)


@pytest.mark.parametrize("real_time", [False, True])
@pytest.mark.parametrize(
    ("result", "message"),
    [
        (np.zeros((4, 2)), "must be a list of acot.Plan"),
        (acot.Plan([[[0, 0]]], np.arange(1)), "action_samples must be a NumPy array"),
        (acot.Plan(np.zeros((1, 4, 3)), np.arange(4)), r"shape \(4, 3\)"),
        (acot.Plan(np.full((1, 4, 2), np.nan), np.arange(4)), "non-finite"),
    ],
)
def test_controller_rejects_invalid_plan_and_recovers(result, message, real_time):
    with acot.Controller(
        policy := ConstantPolicy(make_embodiment(), result), real_time=real_time
    ) as controller:
        with pytest.raises(acot.AcotError, match=message):
            controller.select_action(make_observation())
        policy.result = acot.Plan(np.ones((1, 4, 2)), np.arange(4))
        assert follow_actions(controller, 1) == [1]


@pytest.mark.parametrize(
    ("policy", "arguments", "message"),
    [
        (None, {}, "policy must be a checkpoint's path"),
        (RampPolicy, {}, "or an instance"),
        ("missing", {}, "missing: no such checkpoint"),
        (ConstantPolicy("arm", None), {}, "policy.embodiment must be an acot.Embodiment, got 'arm'"),
        (RampPolicy(), {"arm": "agilex"}, "arm.embodiment must be"),
        (RampPolicy(), {"arm": make_arm(fps=10)}, "cannot drive this arm: the control frequency is 10 Hz"),
        (RampPolicy(), {"seed": -1}, "seed must be at least 0"),
        (RampPolicy(), {"seed": 0.5}, "seed must be an integer"),
        (RampPolicy(), {"actions_per_chunk": 11}, "at most the chunk's length, 10, got 11"),
        (RampPolicy(), {"actions_per_chunk": 11, "real_time": True}, "at most the chunk's length"),
        (RampPolicy(make_embodiment(fps=None)), {"real_time": True}, "control frequency"),
    ],
)
def test_controller_rejects_invalid_arguments(policy, arguments, message):
    with pytest.raises(acot.AcotError, match=message):
        acot.Controller(policy, **arguments).select_action(make_observation())


@pytest.mark.parametrize("seed", range(5))
def test_real_time_never_skips_or_repeats_action_under_random_latency(clock, seed):
    rng, joint, remaining_ticks = np.random.default_rng(seed), 0.0, 0
    with acot.Controller(policy := RampPolicy(), real_time=True) as controller:
        for tick in range(1, 60):
            assert (joint := follow_actions(controller, 1, joint)[0]) == pytest.approx(tick)
            policy.is_released.clear()
            clock.sleep(0.02)
            if controller._executor.pending_request:
                remaining_ticks = (remaining_ticks or rng.integers(1, 6)) - 1
                if not remaining_ticks:
                    release_plan(policy, controller)
        policy.is_released.set()
    assert all(request.previous and request.delay for request in policy.requests[1:])
    assert len(policy.requests) >= 10


@pytest.mark.parametrize(("kind", "expected"), [("position", HORIZON), ("velocity", 0), ("delta", 0)])
def test_real_time_holds_pose_while_plan_is_late_then_times_out(clock, kind, expected):
    with acot.Controller(policy := RampPolicy(make_embodiment(kind)), real_time=True) as controller:
        follow_actions(controller, 1)
        policy.is_released.clear()
        follow_actions(controller, HORIZON - 1)
        with pytest.raises(acot.AcotError, match="No plan arrived within 5 s"):
            for _ in range(20):
                assert controller.select_action(make_observation()).tolist() == [expected, 0.5]
                clock.sleep(0.4)
        policy.is_released.set()


def test_real_time_waits_for_plan_if_action_type_is_unknown(clock):
    with acot.Controller(policy := RampPolicy(make_embodiment("unknown")), real_time=True) as controller:
        follow_actions(controller, 1)
        policy.is_released.clear()
        follow_actions(controller, HORIZON - 1)
        threading.Timer(0.05, policy.is_released.set).start()
        assert follow_actions(controller, 1, joint=70) == [71]


def test_real_time_replans_after_pause_and_ignores_earlier_plan(clock):
    with acot.Controller(RampPolicy(), real_time=True) as controller:
        follow_actions(controller, 6)
        clock.sleep(1)
        assert follow_actions(controller, 2, joint=70) == [71, 72]


def test_real_time_copies_images_and_stops_thread_on_close(clock):
    observation, threads = make_observation(), set(threading.enumerate())
    with acot.Controller(policy := RampPolicy(), real_time=True) as controller:
        for _ in range(6):
            controller.select_action(observation)
        observation.images["front"][:] = 255
        release_plan(policy, controller)
    assert not policy.requests[1].observation.images["front"].any()
    assert set(threading.enumerate()) <= threads
    with pytest.raises(acot.AcotError, match="closed"):
        controller.select_action(observation)
