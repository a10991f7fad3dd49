"""Operator commands, trial labels and monitor alarms."""

import logging

import numpy as np
import pytest

from acot.data.dataset import open_dataset
from acot.data.episode_file import read_plans
from acot.envs.piper import HOME
from acot.errors import AcotError
from tests.control.fakes import START_POSE, CirclePolicy, FakeArm, ScriptedOperator, run_session


def get_commands_between(arm, start, end):
    times = np.array(arm.command_times)
    return np.array(arm.commands)[(times > start) & (times < end)]


def test_session_labels_and_saves_each_trial(tmp_path):
    arm = FakeArm()
    commands = [(1, "success"), (2, "run"), (3, "failure"), (3, "success"), (4, "run"), (9, "run")]
    operator = ScriptedOperator(
        arm.clock, [*commands, (10, "success"), (11, "run"), (12, "skip"), (13, "quit")]
    )
    result = run_session(tmp_path, arm, CirclePolicy(), operator=operator, trial_count=9)
    assert [(trial["ended"], trial["success"]) for trial in result["trials"]] == [
        ("success", True),
        ("failure", False),
        ("time", True),
        ("skip", None),
    ]
    assert (result["successes"], result["judged"]) == (2, 3)
    assert result["interval"] == pytest.approx((0.2077, 0.9385), abs=1e-4)
    # The last trial has no label.
    assert open_dataset(tmp_path).failed_names == ["episode_00001.h5", "episode_00003.h5"]
    assert len(get_commands_between(arm, 1.03, 1.99)) == len(get_commands_between(arm, 8, 10.99)) == 0


def test_session_discards_keys_pressed_during_saving(tmp_path):
    arm = FakeArm()
    operator = ScriptedOperator(arm.clock, [(1, "success"), (1, "run"), (1, "home"), (3, "quit")])
    assert len(run_session(tmp_path, arm, CirclePolicy(), operator=operator, trial_count=2)["trials"]) == 1
    assert max(arm.command_times) <= 1


def test_pause_keeps_gripper_target_and_accepts_new_instruction(tmp_path):
    arm, policy = FakeArm(), CirclePolicy()
    policy.compute_chunk = lambda request: np.tile(np.append(HOME[:6], 0), (50, 1))
    arm.apply_command = lambda command: setattr(arm, "pose", np.append(command[:6], max(command[6], 0.03)))
    operator = ScriptedOperator(arm.clock, [(1.3, "pause"), (2, "instruct"), (5, "run"), (6, "quit")], "wave")
    result = run_session(tmp_path, arm, policy, operator=operator)
    assert len(get_commands_between(arm, 1.33, 4.99)) == 0
    assert get_commands_between(arm, 1.2, 9)[:, 6].max() == 0  # The measured 0.03 would release the object.
    instructions = list(open_dataset(result["episode"]).source.read_episode(0).instructions)
    assert (instructions[0], instructions[-1], result["task"]) == ("circle", "wave", "wave")
    assert instructions.index("wave") in read_plans(result["episode"])


def test_session_keeps_instruction_when_new_one_is_invalid(tmp_path, caplog):
    def check_instruction(instruction):
        if instruction != "circle":
            raise AcotError("Unknown instruction.")

    arm, policy = FakeArm(), CirclePolicy()
    policy.check_instruction = check_instruction
    operator = ScriptedOperator(arm.clock, [(1, "instruct"), (2, "quit")], "dance")
    assert run_session(tmp_path, arm, policy, operator=operator)["task"] == "circle"
    assert caplog.messages[0] == "Unknown instruction."


def test_home_command_moves_arm_until_key_press(tmp_path):
    arm, policy = FakeArm(), CirclePolicy()
    policy.compute_chunk = lambda _: arm.pose + np.outer(np.arange(1, 51), np.eye(7)[0]) * 0.005
    operator = ScriptedOperator(arm.clock, [(3, "home"), (3.5, "pause"), (5, "home"), (9, "quit")])
    run_session(tmp_path, arm, policy, operator=operator)
    assert len(get_commands_between(arm, 3.53, 4.99)) == 0
    assert get_commands_between(arm, 0, 4)[-1, 0] > 0.3
    np.testing.assert_allclose(arm.pose, START_POSE, atol=1e-6)


@pytest.mark.parametrize("interrupt_time", [0, 0.1, 0.7, 2])
def test_interrupt_ends_all_trials(tmp_path, interrupt_time):
    arm = FakeArm()
    result = run_session(
        tmp_path,
        arm,
        CirclePolicy(),
        operator=ScriptedOperator(arm.clock, [(interrupt_time, "interrupted")]),
        trial_count=3,
    )
    assert result["interrupted"]
    assert len(result["trials"]) == (interrupt_time > 0)
    assert arm.calls[-1:] == ["hold"] * (interrupt_time > 0)
    assert max(arm.command_times, default=0) <= interrupt_time


@pytest.mark.parametrize("hold_on_alarm", [True, False])
def test_alarm_holds_arm_only_with_hold_on_alarm(tmp_path, hold_on_alarm):
    arm, policy = FakeArm(), CirclePolicy(noise_amplitude=0.5)
    policy.threshold = 1e-3
    result = run_session(tmp_path, arm, policy, hold_on_alarm=hold_on_alarm, trial_count=2)
    assert len(result["trials"]) == (1 if hold_on_alarm else 2)
    assert (result["alarm_step"], result["ended"]) == (25, "alarm" if hold_on_alarm else "time")
    assert (np.array(arm.commands)[:, 5] == 0).all() == hold_on_alarm  # The alarm suppressed the plan.
    assert 25 in read_plans(result["episode"])


def test_session_resumes_after_alarm(tmp_path, caplog):
    caplog.set_level(logging.INFO, "acot")
    arm, policy = FakeArm(), CirclePolicy(noise_amplitude=0.5)
    policy.threshold = 1e-3
    operator = ScriptedOperator(arm.clock, [(5, "run"), (9, "failure")])
    assert run_session(tmp_path, arm, policy, operator=operator, hold_on_alarm=True)["steps"] == 62
    assert len(caplog.messages) == 2


def test_hold_on_alarm_requires_threshold(tmp_path):
    with pytest.raises(AcotError, match="--calibrate"):
        run_session(tmp_path, FakeArm(), CirclePolicy(), hold_on_alarm=True)
