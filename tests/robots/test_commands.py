"""acot robot and acot data record, on fake hardware."""

import json
import signal
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

import acot
from acot.control import recorder, write_ahead_log
from acot.control.clock import RealClock
from acot.control.loop import create_control_loop, run_loops
from acot.control.planner import SimulatedPlanner
from acot.data.dataset import open_dataset
from acot.data.episode_file import write_episode
from acot.deployment.operator import SessionStatus
from acot.deployment.preflight import run_preflight
from acot.deployment.session import Session
from acot.deployment.trials import DeploymentConfig
from acot.envs.pick import PickEnv
from acot.envs.piper import EMBODIMENT, HOME, SimulatedPiper
from acot.envs.record import lock_recording_directory
from acot.robots import connect
from acot.types import Embodiment, Episode
from tests.robots.conftest import CALIBRATION, simulate_key_presses
from tests.robots.fakes import FakePiper

BUILT_IN_PROFILE = {"settings": "fps = 10", "camera_views": {"front": "front", "wrist": "wrist"}}
RECORD_ARGUMENTS = ("data", "record", "--out", "data", "--task", "pick the cube", "--json", "--robot")
DISABLE_FRAME = (0x471, bytes([7, 1, 0, 0, 0, 0, 0, 0]))


def call_every_tick(clock, callback):
    clock.devices.append(SimpleNamespace(advance_time=lambda seconds: callback(), close=lambda: None))


def write_test_episode(action, state=None, file="episode_0.h5", success=None):
    robot = Embodiment("", EMBODIMENT.state_names, EMBODIMENT.actions, (), 10)
    episode = Episode("", action if state is None else state, action, ["t"] * len(action))
    write_episode(Path(file), robot, episode, {}, success=success)


def test_check_compares_with_training_data_without_commands(create_piper_profile, cli, trained_run):
    fake = FakePiper()
    create_piper_profile(fake, **BUILT_IN_PROFILE)
    result = cli("robot", "check", "--robot", "agilex", "--checkpoint", trained_run, "--json").json()
    assert result["problems"] == [] and result["cameras"] == {"front": [64, 64], "wrist": [64, 64]}
    assert np.allclose(result["arms"][0]["pose"], [0, 63, -57.3, 0, 65.9, 0, 70])
    assert all(
        low - 0.01 <= joint["now"] <= high + 0.01
        for joint in result["values"]
        for low, high in [joint["trained"]]
    )
    assert "next to those of" in cli("robot", "check", "--robot", "agilex", "--checkpoint", trained_run).out
    assert fake.get_received_ids() == set()


def test_check_lists_every_problem(create_piper_profile, cli, trained_run):
    left, right = FakePiper(), FakePiper()
    create_piper_profile(left, right)
    left.status, right.leader_pose = 1, HOME
    result = cli("robot", "check", "--robot", "agilex", "--checkpoint", "absent")
    assert result.code == 1
    assert all(cause in result.out for cause in ("emergency stop", "A leader arm", "no such checkpoint"))
    create_piper_profile(FakePiper(), settings='joint_unit = "deg"')
    result = cli("robot", "check", "--robot", "agilex", "--checkpoint", trained_run)
    assert all(cause in result.out for cause in ("in deg, not rad", "no camera 'front'", "30 Hz, not 10"))


def test_motion_commands_require_confirmation(piper, cli):
    write_test_episode(np.tile(HOME, (5, 1)))
    for command in (["park"], ["replay", "episode_0.h5"]):
        assert "pass --yes" in cli("robot", *command, "--robot", "agilex").err
    assert piper.get_received_ids() == set()


def test_park_lowers_both_arms_before_power_off(create_piper_profile, device_clock, cli):
    fakes, poses = [FakePiper(), FakePiper(SimulatedPiper(initial_pose=HOME / 4))], []
    create_piper_profile(*fakes, settings="fps = 10")
    call_every_tick(device_clock, lambda: all(fakes[1].powered) and poses.append(fakes[0].sim.state()))
    assert cli("robot", "park", "--robot", "agilex", "--yes", "--json").json()["released"]
    assert np.abs(poses[-1][:6]).max() < 0.05
    assert not any(fakes[0].powered + fakes[1].powered)
    fakes[0].received_frames.clear()
    assert "already off" in cli("robot", "park", "--robot", "agilex").out
    assert fakes[0].get_received_ids() == set()


@pytest.mark.parametrize(
    ("stuck_angle", "message"), [(0.12, "joint2 is 7 degrees from its rest"), (0.8, "not follow")]
)
def test_park_keeps_power_if_rest_pose_is_not_reached(stuck_angle, message, create_piper_profile, cli):
    fake = FakePiper()
    create_piper_profile(fake, settings="fps = 10")
    fake.sim.model.jnt_range[1, 0] = stuck_angle
    assert message in cli("robot", "park", "--robot", "agilex", "--yes").err
    assert fake.get_received_ids() and all(fake.powered) and DISABLE_FRAME not in fake.received_frames


@pytest.mark.parametrize("command", [["park"], ["replay", "episode_0.h5"]])
@pytest.mark.parametrize("name", ["SIGTERM", "SIGTSTP"])
def test_motion_commands_hold_arm_on_signal(command, name, create_piper_profile, device_clock, cli):
    fake = FakePiper()
    create_piper_profile(fake, settings="fps = 10")
    write_test_episode(np.linspace(HOME, HOME / 2, 30))
    signals = [getattr(signal, name)]
    call_every_tick(
        device_clock, lambda: signals and fake.sim.state()[1] < 0.9 and signal.raise_signal(signals.pop())
    )
    assert cli("robot", *command, "--robot", "agilex", "--yes").code == 130
    fake.advance_time(2)
    assert 0.8 < fake.sim.state()[1] < 0.95 and all(fake.powered)


def test_replay_picks_object_at_reduced_speed(create_piper_profile, device_clock, cli):
    demonstration_env, fake, ticks = (
        PickEnv([3], "pick the red cube"),
        FakePiper(PickEnv([3], "pick the red cube")),
        [],
    )
    run_loops(
        [create_control_loop(demonstration_env, seed=[0], max_steps=99, on_tick=ticks.append)],
        demonstration_env.create_expert().plan_batch,
    )
    write_test_episode(
        np.array([tick.command for tick in ticks]), np.array([tick.observation.state for tick in ticks])
    )
    create_piper_profile(fake, settings="fps = 10\njoint_speed = 120")
    targets = []
    call_every_tick(device_clock, lambda: targets.append(fake.target[:6] / 1000))
    result = cli(
        "robot", "replay", "episode_0.h5", "--robot", "agilex", "--speed", 0.5, "--yes", "--json"
    ).json()
    assert fake.sim.find_lifted_objects() == [fake.sim.target]
    assert result["steps"] >= 2 * len(ticks) - 1 and not any(result["guard_events"].values())
    assert np.abs(np.diff(targets, axis=0)).max() <= 0.5 * 120 / 10 + 0.01


@pytest.mark.parametrize(
    ("action", "state", "settings", "message"),
    [
        (HOME * 57, HOME * 57, "", "other units"),
        (HOME + np.eye(7)[4], HOME + np.eye(7)[4], "", "joint5 ranges from 2.15"),
        (HOME, HOME, 'joint_unit = "deg"', "is in deg, not rad"),
        (HOME * 0, HOME, "", "not look like an absolute position"),
        (HOME * np.nan, HOME, "", "non-finite value"),
    ],
)
def test_replay_rejects_invalid_episode_before_enabling(
    action, state, settings, message, create_piper_profile, cli
):
    create_piper_profile(fake := FakePiper(), settings=settings)
    write_test_episode(np.tile(action, (5, 1)), np.tile(state, (5, 1)))
    assert message in cli("robot", "replay", "episode_0.h5", "--robot", "agilex", "--yes").err
    assert fake.get_received_ids() == set()


def test_replay_selects_episode_by_id_and_reports_clipping(create_piper_profile, cli):
    create_piper_profile(fake := FakePiper(), settings="fps = 10")
    Path("data").mkdir()
    for episode_index in (1, 2, 3, 4):
        pose = np.append(HOME[:6] + np.eye(6)[0] * episode_index / 100, 0.076 if episode_index == 3 else 0.07)
        write_test_episode(
            np.tile(pose, (2, 1)), file=f"data/episode_{episode_index}.h5", success=episode_index != 1
        )
    command = ("robot", "replay", "data", "--robot", "agilex", "--yes", "--speed", 1)
    assert "has no episode" in cli(*command, "--episode", 0).err
    assert "episode_1.h5 is skipped" in cli(*command, "--episode", 1).err
    assert "Replaying episode_2.h5" in cli(*command[:5]).err  # Before the confirmation
    assert fake.get_received_ids() == set()
    result = cli(*command, "--episode", 3, "--json")
    assert result.json()["episode"] == "episode_3.h5" and "2 for 'gripper' (0 to 0.07 m)" in result.err
    assert fake.sim.state()[0] == pytest.approx(0.03, abs=0.003)


def test_record_sends_no_frame_to_piper(create_piper_profile, device_clock, cli, monkeypatch):
    fake = FakePiper()
    create_piper_profile(fake, settings="fps = 10", camera_views={"front": "front"})

    def create_leader_move(angle):
        return lambda: setattr(fake, "leader_pose", HOME + np.eye(7)[0] * angle)

    script = {
        1: " ",
        2: create_leader_move(0.1),
        3: " ",
        4: "r",
        5: " ",
        5.2: " ",
        6: create_leader_move(0.8),
        7: " ",
        8: " ",
        9: "q",
    }
    simulate_key_presses(monkeypatch, device_clock, script)
    result = cli(*RECORD_ARGUMENTS, "agilex")
    assert fake.get_received_ids() == set() and not fake.queries
    assert "No leader is detected" in result.err
    assert result.json() == {"out": "data", "episodes": 1, "failed_attempts": 1}
    dataset = open_dataset(Path("data"))
    assert dataset.failed_names == ["episode_00001.h5"]  # Interrupted, so saved but excluded
    episode = dataset.read_episode(0)
    assert 19 <= len(episode) <= 21 and episode.instructions[0] == "pick the cube"
    assert np.allclose(np.unique(episode.action[:, 0]), [0.1, 0.8], atol=1e-4)  # The guards do not apply.
    assert abs(episode.state[-1, 0] - 0.8) < 0.02
    create_piper_profile(fake, settings="fps = 20")
    assert "Record into another directory" in cli(*RECORD_ARGUMENTS, "agilex").err


def test_record_follows_so101_leader_after_slow_approach(so101, device_clock, cli, monkeypatch):
    so101.create_profile("fps = 10")
    so101.leader.angles[0] += 400
    simulate_key_presses(
        monkeypatch, device_clock, {0.2: " ", 3: " ", 4: lambda: so101.leader.set_ticks([2500] * 6), 5: " "}
    )
    assert "pass --yes" in cli(*RECORD_ARGUMENTS, "so101").err and not any(so101.follower.get_power_states())
    result = cli(*RECORD_ARGUMENTS, "so101", "--yes", "--episodes", 1)
    assert "has not reached the leader's pose" in result.err and result.json()["episodes"] == 1
    episode = open_dataset(Path("data")).read_episode(0)
    assert np.allclose(episode.action[[0, -1], 0], np.array([400, 475]) * 360 / 4095)
    assert np.abs(np.diff(episode.action[:, :5], axis=0)).max() == pytest.approx(15)
    goals = [
        int.from_bytes(packet[8:10], "little")
        for packet in so101.follower.received_packets
        if packet[4] == 0x83
    ]
    assert np.diff([2025, *goals[: goals.index(2425) + 1]]).max() <= 0.15 * 15 * 4095 / 360 + 1
    assert so101.follower.get_ticks() == [2500] * 6 and not any(so101.leader.get_power_states())
    assert cli("robot", "park", "--robot", "so101", "--yes").code == 0
    assert not any(so101.follower.get_power_states()) and abs(so101.follower.get_ticks()[1] - 648) < 3


def test_record_approaches_leader_again_after_stall(so101, device_clock, cli, monkeypatch):
    def simulate_stall():
        so101.leader.angles[0] += 400
        device_clock.sleep(2)

    so101.create_profile("fps = 10")
    simulate_key_presses(monkeypatch, device_clock, {0.5: simulate_stall, 3: "q"})
    assert cli(*RECORD_ARGUMENTS, "so101", "--yes").json()["episodes"] == 0
    assert 2025 < so101.follower.get_ticks()[0] < 2250


def test_record_saves_failure_after_stall(so101, device_clock, cli, monkeypatch):
    so101.create_profile("fps = 10")
    simulate_key_presses(
        monkeypatch, device_clock, {0.5: " ", 1: lambda: device_clock.sleep(1), 3: " ", 4: "q"}
    )
    assert "stalled" in cli(*RECORD_ARGUMENTS, "so101", "--yes").err
    assert open_dataset(Path("data")).failed_names == ["episode_00000.h5"]


def test_record_approaches_slowly_when_leader_wrist_wraps(so101, device_clock, cli, monkeypatch):
    def create_wrist_move(tick):
        return lambda: so101.leader.angles.__setitem__(4, tick + so101.leader.get_offset(4))

    so101.create_profile("fps = 10")
    so101.follower.angles[4] = so101.leader.angles[4] = 4090 + so101.leader.get_offset(4)
    simulate_key_presses(monkeypatch, device_clock, {0.5: create_wrist_move(4100), 1.5: "q"})
    assert cli(*RECORD_ARGUMENTS, "so101", "--yes").code == 0
    assert 3800 < so101.follower.get_ticks()[4] < 4090


def test_record_labels_crashed_episode_as_failure(so101, device_clock, cli, monkeypatch):
    so101.create_profile("fps = 10")
    simulate_key_presses(monkeypatch, device_clock, {0.5: " ", 2: " ", 3: " ", 4: "q"})
    with monkeypatch.context() as crash:  # No log is converted, and only the first is labeled.
        crash.setattr(recorder, "convert_log_to_episode", lambda path: 1)
        crash.setattr(
            recorder,
            "label_episode",
            lambda path, success: success and write_ahead_log.label_episode(path, success),
        )
        cli(*RECORD_ARGUMENTS, "so101", "--yes")
    with pytest.warns(match="recovered"), lock_recording_directory(Path("data")):
        dataset = open_dataset(Path("data"))
    assert ([metadata.success for metadata in dataset.episode_metadata], dataset.failed_names) == (
        [True],
        ["episode_00001.h5"],
    )


def test_replay_keeps_gripper_closed_during_approach(create_piper_profile, device_clock, cli):
    create_piper_profile(
        fake := FakePiper(SimulatedPiper(initial_pose=np.append(HOME[:6] / 2, 0))), settings="fps = 10"
    )
    write_test_episode(np.tile(HOME, (2, 1)))
    poses_while_open = []
    call_every_tick(device_clock, lambda: fake.target[6] and poses_while_open.append(fake.sim.state()[:6]))
    assert cli("robot", "replay", "episode_0.h5", "--robot", "agilex", "--yes").code == 0
    assert np.allclose(poses_while_open, HOME[:6], atol=0.05) and poses_while_open


def test_calibrate_writes_lerobot_file_and_backup(so101, device_clock, cli, monkeypatch, tmp_path):
    fake, file = so101.follower, tmp_path / "lerobot/robots/so_follower/follower.json"
    profile, middle = so101.create_profile(), np.array([100, 4000, 2047, 1500, 3000, 900])

    def create_joint_move(ticks):
        return lambda: setattr(fake, "angles", ((middle + ticks) % 4096).tolist())

    simulate_key_presses(
        monkeypatch,
        device_clock,
        {0: create_joint_move(0), 0.1: "\n", 0.2: create_joint_move(100), 0.3: "\n"},
    )
    assert "is under 45 degrees" in cli("robot", "calibrate", "--robot", "so101", "--yes").err
    with connect(profile):  # The previous calibration was restored.
        pass
    previous = CALIBRATION | {"gripper": CALIBRATION["gripper"] | {"drive_mode": 1}}
    file.write_text(json.dumps(previous))
    simulate_key_presses(
        monkeypatch,
        device_clock,
        {
            0: create_joint_move(0),
            0.1: "\n",
            0.2: create_joint_move(-900),
            0.3: create_joint_move(1100),
            0.4: "\n",
        },
    )
    assert cli("robot", "calibrate", "--robot", "so101", "--yes").code == 0
    saved = json.loads(file.read_text())
    measured = {"id": 1, "drive_mode": 0, "homing_offset": -1947, "range_min": 1147, "range_max": 3147}
    assert saved["shoulder_pan"] == measured
    assert (saved["wrist_roll"]["range_min"], saved["wrist_roll"]["range_max"]) == (0, 4095)
    with connect(profile) as arm:
        assert np.allclose(arm.state()[[0, 5]], [1000 * 360 / 4095, 0])  # The gripper stays inverted.
    file.with_name("follower.json.1").replace(file)
    assert json.loads(file.read_text()) == previous
    assert cli("robot", "calibrate", "--robot", "so101", "--restore", "--yes").code == 0
    assert fake.get_offset(0) == -1470


@pytest.mark.filterwarnings("ignore:The home pose is far", "ignore:The policy's training range")
def test_bimanual_policy_trains_from_hdf5_and_controls_two_buses(create_piper_profile, cli):
    left, right, rng = FakePiper(), FakePiper(), np.random.default_rng(0)
    stored = {"top_head": "cam_high", "hand_left": "cam_left_wrist", "hand_right": "cam_right_wrist"}
    target_pose = np.tile(HOME, 2) + np.eye(14)[0] * 0.4 - np.eye(14)[7] * 0.4
    Path("data").mkdir()
    for episode_index in range(3):
        with h5py.File(f"data/episode_{episode_index}.hdf5", "w") as file:
            poses = target_pose + rng.normal(size=(16, 14)) * np.tile([0.02] * 6 + [0.001], 2)
            file["observations/qpos"], file["action"] = poses[:-1], poses[1:]
            for name in stored.values():
                file[f"observations/images/{name}"] = rng.integers(255, size=(15, 16, 16, 3), dtype="u1")
    names = ", ".join(f'{new} = "{old}"' for new, old in stored.items())
    Path("config.toml").write_text(
        f'[data]\npath = "data"\ncameras = {{ {names} }}\ninstruction = "turn"\nfps = 10\nrelative = false\n'
        '[model]\nflow_steps = 1\n[train]\nout = "run"\nsteps = 2\nbatch_size = 4\ndevice = "cpu"'
    )
    assert cli("train", "config.toml").code == 0
    profile = create_piper_profile(
        left, right, settings="fps = 10", camera_views=dict.fromkeys(stored, "wrist")
    )
    home = [*np.degrees(HOME[:6]), 70]  # 23 degrees from the data, so that the policy has to move
    arms = [arm.model_copy(update={"home": home}) for arm in profile.arms]
    profile = profile.model_copy(update={"arms": arms})

    clock, config = RealClock(), DeploymentConfig("turn", Path("runs"), max_seconds=8)
    operator = SimpleNamespace(is_attended=False, status=SessionStatus(), poll_command=lambda: None)
    with connect(profile) as arm:
        preflight = run_preflight(arm, SimulatedPlanner(acot.load("run"), clock, lambda: 0.1), config, clock)
        result = Session(preflight, config, operator, prompt_for_label=False).run(0)
    assert result.error is None and result.trials[-1].steps > 5
    assert np.allclose(np.append(left.sim.state(), right.sim.state()), target_pose, atol=0.15)
    assert all(left.powered + right.powered)
