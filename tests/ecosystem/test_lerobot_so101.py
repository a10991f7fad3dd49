"""LeRobot's own SO-101 drivers on simulated servos."""

import gc
import json
import re
import struct
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from acot.cameras.camera import open_camera
from acot.control.clock import RealClock
from acot.data.dataset import open_dataset
from acot.errors import AcotError
from acot.robots import connect
from acot.robots.profile import find_profile
from tests.robots.conftest import CALIBRATION, device_clock, simulate_key_presses  # noqa: F401
from tests.robots.fakes import FakeServos
from tests.robots.test_run import SO101_SETTINGS, create_ramp_handler, run_with_server  # noqa: F401

motors = pytest.importorskip("lerobot.motors")

INITIAL_TICKS = [2025, 1812, 2000, 2020, 2047, 2750]
ARM_TABLE = "[[arms]]\nhome = [0, 0, 0, 0, 0, 50]\nrest = [0, -20, 20, 0, 0]\n"
WRITE_OPERATIONS, TORQUE_ADDRESS, GOAL_ADDRESS, P_GAIN_ADDRESS = (0x03, 0x83), 40, 42, 21


@pytest.fixture
def create_servos(request, tmp_path, monkeypatch):
    """Unpowered servos with a stale goal of 0, and their calibration file."""
    clock = request.getfixturevalue("device_clock")
    monkeypatch.setattr(motors.SerialMotorsBus, "default_timeout", 2000)  # CPU load must not cause a timeout.

    def create_calibrated_servos(calibration_id, homing_offset=-1470):
        calibration = CALIBRATION | {
            "shoulder_pan": CALIBRATION["shoulder_pan"] | {"homing_offset": homing_offset}
        }
        clock.devices.append(servos := FakeServos(calibration))
        servos.set_ticks(INITIAL_TICKS)
        (tmp_path / f"{calibration_id}.json").write_text(json.dumps(calibration))
        return servos

    return create_calibrated_servos


@pytest.fixture
def so101(create_servos):
    follower, leader = create_servos("follower"), create_servos("leader", homing_offset=500)

    def write_profile(settings="", robot_options="", leader_options=""):
        write_tables(
            f"{settings}\n{ARM_TABLE}",
            f'type = "so101_follower"\nport = "{follower.port}"\nid = "follower"\n{robot_options}',
            f'type = "so101_leader"\nport = "{leader.port}"\nid = "leader"\n{leader_options}',
        )

    write_profile()
    return SimpleNamespace(follower=follower, leader=leader, write_profile=write_profile)


def write_tables(settings, robot_table, leader_table):
    Path("lerobot.toml").write_text(
        f'robot = "lerobot"\njoint_speed = 150\ngripper_speed = 200\n{settings}\n'
        f'[teleop]\ncalibration_dir = "."\n{leader_table}\n[lerobot]\ncalibration_dir = "."\n{robot_table}'
    )


def edit_profile(old, new):
    text = Path("lerobot.toml").read_text()
    assert old in text
    Path("lerobot.toml").write_text(text.replace(old, new))


def get_writes(servos):
    gc.collect()  # LeRobot's `__del__` disconnects.
    return [packet for packet in servos.received_packets if packet[4] in WRITE_OPERATIONS]


def has_cut_torque(servos):
    return any(packet[5] == TORQUE_ADDRESS and packet[-2] == 0 for packet in get_writes(servos))


def enable_servos(servos, gripper_goal):
    for memory, goal in zip(servos.memory, [*INITIAL_TICKS[:5], gripper_goal], strict=True):
        memory[TORQUE_ADDRESS] = 1
        struct.pack_into("<H", memory, GOAL_ADDRESS, goal)


def test_template_reports_pose_before_home_is_set(so101, cli):
    Path("lerobot.toml").unlink()
    cli("init", "lerobot")
    edit_profile('port = "/dev/ttyACM0"', f'port = "{so101.follower.port}"\ncalibration_dir = "."')
    result = cli("robot", "check", "--robot", "lerobot", "--json").json()
    assert result["arms"][0]["pose"] == [0, 0, 0, 0, 0, 50] and result["arms"][0]["limits"][1][4] == 180
    assert ["set home in" in problem for problem in result["problems"]] == [True]
    text = Path("lerobot.toml").read_text().split("# [kinematics]")[0]
    Path("lerobot.toml").write_text(re.sub(r"^# (?=\[|\w+ = )", "", text, flags=re.M))
    profile = find_profile("lerobot")
    assert (profile.embodiment.robot, profile.embodiment.cameras) == (
        "so_follower",
        ("observation.images.front",),
    )


@pytest.mark.parametrize("is_powered", [False, True])
def test_check_and_dry_run_write_nothing(is_powered, so101, cli, run_with_server):  # noqa: F811
    so101.write_profile(SO101_SETTINGS, "disable_torque_on_disconnect = true")
    if is_powered:
        enable_servos(so101.follower, 2750)
    result = cli("robot", "check", "--robot", "lerobot", "--json").json()
    assert not result["problems"] and result["arms"][0]["powered"] == is_powered
    result = run_with_server("lerobot", create_ramp_handler([1, 0, 0, 0, 0, 0]), "--dry-run")
    assert result.code == 0 and "Nothing was sent" in result.out
    assert not get_writes(so101.follower) and not so101.leader.received_packets


@pytest.mark.parametrize("unit", ["deg", "percent"])
def test_limits_and_state_match_built_in_driver(unit, so101):
    so101.follower.set_ticks([1000, 2500, 1500, 3000, 100, 2200])
    so101.write_profile(robot_options=f"use_degrees = {str(unit == 'deg').lower()}")
    Path("so101.toml").write_text(
        f'robot = "so101"\njoint_unit = "{unit}"\n'
        f'[[arms]]\nport = "{so101.follower.port}"\ncalibration = "follower.json"'
    )
    readings = []
    for robot in ("lerobot", "so101"):
        with connect(find_profile(robot)) as arm:
            readings.append(
                (arm.embodiment, [arm.state(), arm.limits.low, arm.limits.high, arm.limits.speed])
            )
    assert readings[0][0] == readings[1][0] and np.allclose(readings[0][1], readings[1][1], atol=1e-4)


def test_enable_configures_servos_without_moving_to_stale_goal(so101):
    profile = find_profile("lerobot")
    with connect(profile):
        pass
    with connect(profile) as arm:
        arm.enable()
    assert so101.follower.get_ticks() == INITIAL_TICKS and all(so101.follower.get_power_states())
    assert [memory[P_GAIN_ADDRESS] for memory in so101.follower.memory] == [16] * 6


def test_driver_cannot_move_servos_while_connecting(so101, monkeypatch):
    from lerobot.robots.so_follower import SOFollower

    def connect_and_home(robot, calibrate):
        robot.bus.connect()
        robot.bus.sync_write("Torque_Enable", 1)
        robot.bus.sync_write("Goal_Position", 40)

    monkeypatch.setattr(SOFollower, "connect", connect_and_home)
    with connect(find_profile("lerobot")) as arm:
        assert not get_writes(so101.follower)
        arm.enable()
    assert so101.follower.get_ticks() == INITIAL_TICKS and all(so101.follower.get_power_states())


def test_enable_keeps_torque_and_grip_of_powered_arm(so101):
    enable_servos(so101.follower, gripper_goal=2150)
    with connect(find_profile("lerobot")) as arm:
        arm.enable()
        arm.send(arm.state() + np.array([2, 0, 0, 0, 0, 0]))
    assert not has_cut_torque(so101.follower)
    assert so101.follower.read_word(5, GOAL_ADDRESS) == pytest.approx(2150, abs=1)


def test_run_moves_and_holds_until_parked(so101, cli, run_with_server):  # noqa: F811
    so101.write_profile(SO101_SETTINGS)
    result = run_with_server("lerobot", create_ramp_handler([1, 0, 0, 0, 0, 0]))
    gc.collect()
    assert result.code == 0 and so101.follower.get_ticks()[0] > INITIAL_TICKS[0] + 100
    assert all(so101.follower.get_power_states())
    assert cli("robot", "park", "--robot", "lerobot", "--yes").code == 0
    assert not any(so101.follower.get_power_states())
    assert so101.follower.get_ticks()[:3] == pytest.approx([2025, 1812 - 228, 2000 + 228], abs=3)


def test_unpowered_servo_stops_arm_and_is_not_restarted(so101):
    with pytest.raises(AcotError, match="no power in elbow_flex"), connect(find_profile("lerobot")) as arm:
        arm.enable()
        arm.send(arm.state())
        arm.state()
        so101.follower.memory[2][TORQUE_ADDRESS] = 0
        arm.state()
    assert so101.follower.get_power_states() == [True, True, False, True, True, True]


def test_record_follows_leader_and_keeps_torque(so101, cli, monkeypatch, request):
    target = [2300, 1700, 2100, 2020, 2047, 3000]
    script = {0.2: " ", 0.4: lambda: so101.leader.set_ticks(target), 1.5: " "}
    simulate_key_presses(monkeypatch, request.getfixturevalue("device_clock"), script)
    result = cli(
        "data", "record", "--robot", "lerobot", "--out", "data", "--task", "t", "--episodes", 1, "--yes"
    )
    gc.collect()
    assert result.code == 0 and so101.follower.get_ticks() == pytest.approx(target, abs=2)
    assert all(so101.follower.get_power_states()) and not any(so101.leader.get_power_states())
    assert open_dataset(Path("data")).embodiment.actions == find_profile("lerobot").embodiment.actions


def test_swapped_ports_release_no_arm(so101, cli):
    enable_servos(so101.follower, 2750)
    edit_profile(f'"{so101.leader.port}"', '"swapped"')
    edit_profile(f'"{so101.follower.port}"', f'"{so101.leader.port}"')
    edit_profile('"swapped"', f'"{so101.follower.port}"')
    assert "do not match a calibration" in cli("robot", "teleoperate", "--robot", "lerobot", "--yes").err
    assert not get_writes(so101.follower) and not get_writes(so101.leader)


def test_bimanual_robot_follows_each_leader(create_servos, cli):
    tables, servos = [], {}
    for role in ("follower", "leader"):
        tables.append(f'type = "bi_so_{role}"\nid = "{role}"\n')
        for side in ("left", "right"):
            servos[role, side] = create_servos(f"{role}_{side}")
            tables[-1] += f'{side}_arm_config.port = "{servos[role, side].port}"\n'
    write_tables(ARM_TABLE, *tables)
    assert "requires 2 [[arms]] tables, got 1" in cli("robot", "check", "--robot", "lerobot").err
    write_tables(ARM_TABLE * 2, *tables)
    result = cli("robot", "check", "--robot", "lerobot", "--json").json()
    assert not result["problems"] and result["values"][11]["name"] == "right_gripper.pos"
    assert not any(map(get_writes, servos.values()))
    targets = {"left": [2100, *INITIAL_TICKS[1:]], "right": [*INITIAL_TICKS[:5], 2900]}
    for side, target in targets.items():
        servos["leader", side].set_ticks(target)
    assert cli("robot", "teleoperate", "--robot", "lerobot", "--yes", "--max-seconds", 1).code == 0
    gc.collect()
    for side, target in targets.items():
        assert servos["follower", side].get_ticks() == pytest.approx(target, abs=2)
        assert all(servos["follower", side].get_power_states())


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('"so101_follower"', '"so101_folower"', "Did you mean 'so101_follower'"),
        ('"so101_follower"', '"lekiwi"', "x.vel, y.vel, theta.vel"),
        ('"so101_follower"', '"yam_follower"', "would fall"),
        ('type = "so101_follower"', "", "type must be the name of a LeRobot robot"),
        ('id = "follower"', 'id = "other"', "lerobot-calibrate"),
        ('id = "follower"', "prot = 1", "prot"),
        ('id = "follower"', 'num_read_retries = "many"', "num_read_retries"),
        ('id = "follower"', 'cameras.front = {type = "opencv", index_or_path = "clip.mp4"}', "set width and"),
        ('id = "leader"', 'id = "leader"\nuse_degrees = false', "Set the same use_degrees"),
        ('id = "leader"', 'id = "follower"', "[teleop]: the motors do not match"),
        ("gripper_speed", 'joint_unit = "rad"\ngripper_speed', "joint_unit is ambiguous: deg or rad"),
        ("home = [0, 0,", "home = [120, 0,", "shoulder_pan.pos at 120, outside the arm's reported limits"),
        ("home = [0, 0,", "home = [0,", "has 5 values"),
        ("home =", 'port = "a"\nhome =', "port belongs under [lerobot]"),
    ],
)
def test_invalid_profile_names_cause_and_writes_nothing(old, new, expected, so101, cli):
    edit_profile(old, new)
    result = cli("robot", "teleoperate", "--robot", "lerobot", "--yes", "--max-seconds", 0.1)
    assert result.code == 1 and expected in result.err and "lerobot.toml" in result.err
    assert len(result.err) < 500 and not get_writes(so101.follower)


def test_opencv_camera_delivers_rgb(monkeypatch, tmp_path):
    import cv2

    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)

    class BlueCapture:
        def __init__(self, *_):
            self.release = lambda: None
            self.isOpened, self.set, self.get = lambda: True, lambda *_: True, properties.get

        def read(self):
            RealClock().sleep(0.02)
            return True, rng.integers(0, 20, (48, 64, 3), np.uint8) + np.array([200, 0, 0], np.uint8)

    properties = {cv2.CAP_PROP_FRAME_WIDTH: 64, cv2.CAP_PROP_FRAME_HEIGHT: 48, cv2.CAP_PROP_FPS: 30}
    monkeypatch.setattr(cv2, "VideoCapture", BlueCapture)
    table = '{type = "opencv", index_or_path = "fake", width = 48, height = 64, fps = 30, rotation = 90}'
    write_tables(ARM_TABLE, f'type = "so101_follower"\nport = "unused"\ncameras.front = {table}', "")
    profile = find_profile("lerobot")
    config = profile.cameras["observation.images.front"]
    with closing(open_camera(profile.file, "front", config, RealClock())) as camera:
        image = camera.read_latest()
    assert image.shape == (64, 48, 3) and image[..., 2].min() >= 200 > image[..., 0].max()
