"""Declared action spaces from the command line: through a profile, a stock server and a replay."""

from pathlib import Path

import numpy as np
import pytest

from acot.codec.action_converter import ActionConverter
from acot.codec.action_layout import build_policy_embodiment
from acot.data.episode_file import write_episode
from acot.envs.piper import HOME, LIMITS, SimulatedPiper
from acot.kinematics.piper import KINEMATICS
from acot.robots import connect
from acot.types import Episode
from tests.control.test_action_spaces import DELTA
from tests.robots.fakes import FakePiper
from tests.robots.test_run import run_with_server  # noqa: F401

PROFILE_SETTINGS = """fps = 10
data_fps = 10
[data_action_space]
type = "end_effector_delta"
origin = "command"
frame = "base"
rotation = "none"
length_unit = "mm"
state = "end_effector_pose"
state_rotation = "6d_rows"
state_gripper = []
gripper = [0, 1]
"""


@pytest.mark.parametrize("options", [(), ("--dry-run",)])
def test_run_converts_deltas_of_stock_server(options, create_piper_profile, run_with_server):  # noqa: F811
    home = np.radians([0, 18, -21, 0, 14, 0, 4])  # The profile's default
    create_piper_profile(fake := FakePiper(SimulatedPiper(initial_pose=home)), settings=PROFILE_SETTINGS)
    states = []

    def handle_request(request):
        states.append(request["observation/state"])
        return {"actions": np.tile([2.0, 0, 0, 1], (10, 1))}

    result = run_with_server("agilex", handle_request, "--json", *options).json()
    assert result["error"] is None and states[-1].shape == (9,) and states[-1][0] - states[0][0] > 20
    displacement = (KINEMATICS.compute_pose(fake.sim.state()) - KINEMATICS.compute_pose(home))[:3, 3]
    np.testing.assert_allclose(displacement, [0 if options else result["steps"] * 0.002, 0, 0], atol=0.012)


def test_replay_follows_end_effector_deltas(create_piper_profile, cli):
    profile = create_piper_profile(fake := FakePiper(), settings="fps = 10")
    arm = profile.embodiment
    converter = ActionConverter(build_policy_embodiment(arm, LIMITS, DELTA), arm, LIMITS)
    positions = HOME + np.outer([4, 5, 6, 7, 8, 9, 9, 9], [0.03, 0.01, -0.02, 0.01, -0.02, 0.03, 0])
    states = np.array(list(map(converter.encode_state, positions[:-1])))
    actions = np.array(list(map(converter.encode_action, positions[1:], positions, positions)))
    write_episode(Path("deltas.h5"), converter.embodiment, Episode("", states, actions, ["move"] * 7), {})
    assert cli("robot", "replay", "deltas.h5", "--robot", "agilex", "--yes").code == 0
    np.testing.assert_allclose(fake.sim.state(), positions[-1], atol=0.02)


def test_converter_moves_each_of_two_arms_in_degrees(create_piper_profile):
    settings = 'joint_unit = "deg"\ngripper_unit = "mm"'
    with connect(create_piper_profile(FakePiper(), FakePiper(), settings=settings)) as arm:
        embodiment = build_policy_embodiment(arm.embodiment, arm.limits, DELTA)
        converter, positions = ActionConverter(embodiment, arm.embodiment, arm.limits), arm.state()
    action = np.array([0.01, 0, 0, 0, 0, 0, 1, 0, 0, -0.02, 0, 0, 0, -1])
    target = converter.decode_action(action, positions, positions)
    change = converter.encode_state(target) - converter.encode_state(positions)
    np.testing.assert_allclose(change.reshape(2, 7)[:, :3], action.reshape(2, 7)[:, :3], atol=1e-4)
    assert target[[6, 13]].tolist() == [0, 70]
