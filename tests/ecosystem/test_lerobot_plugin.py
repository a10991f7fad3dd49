"""A third-party plugin, whose hardware access acot cannot intercept."""

import gc
import logging
import shutil
import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from acot.control.guards import UnsafeMotionError
from acot.robots import connect
from acot.robots.profile import find_profile
from tests.robots.conftest import device_clock, simulate_key_presses  # noqa: F401
from tests.robots.test_run import DECLARED_METADATA, create_ramp_handler, run_with_server  # noqa: F401

pytest.importorskip("lerobot")

JOINTS = [f"j{index}.pos" for index in range(7)]
SETTINGS = 'joint_unit = "rad"\nconnect_powers_motors = false'
ARM_TABLE = f"[[arms]]\nhome = {[0] * 7}\nrest = {[0] * 7}\nlow = {[-1] * 7}\nhigh = {[1] * 7}\n"
CAMERA_TABLE = 'cameras.front = {type = "acme_camera", width = 32, height = 24, fps = 10}'
TELEOPERATE = ("robot", "teleoperate", "--robot", "lerobot", "--yes", "--max-seconds", 2)


@pytest.fixture(scope="module")
def plugin_directory(tmp_path_factory):
    """An installed plugin, and one whose import fails."""
    directory = tmp_path_factory.mktemp("site-packages")
    shutil.copy(Path(__file__).with_name("lerobot_robot_acme.py"), directory)
    (directory / "lerobot_robot_acme_arm.py").write_text("import missing_vendor_sdk")
    for name in ("lerobot_robot_acme", "lerobot_robot_acme_arm"):
        (directory / f"{name}-1.dist-info").mkdir()
        (directory / f"{name}-1.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    return directory


@pytest.fixture
def hardware(plugin_directory, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(plugin_directory)
    monkeypatch.chdir(tmp_path)
    if "lerobot_robot_acme" not in sys.modules:  # acot must discover it.
        write_profile(robot_type="unknown")
        with pytest.raises(Exception, match=r"acme_arm, .*lerobot_robot_acme_arm cannot be loaded"):
            find_profile("lerobot")
    hardware = import_module("lerobot_robot_acme").HARDWARE
    vars(hardware).update(calls=[], actions=[], is_powered=False, error=None, is_camera_unplugged=False)
    hardware.positions, hardware.leader_positions = dict.fromkeys(JOINTS, 0.125), dict.fromkeys(JOINTS, 0.2)
    write_profile()
    return hardware


def write_profile(settings=SETTINGS, arm_table=ARM_TABLE, robot_options="", robot_type="acme_arm"):
    Path("lerobot.toml").write_text(
        f'robot = "lerobot"\njoint_speed = 60\n{settings}\n{arm_table}[teleop]\ntype = "acme_leader"\n'
        f'[lerobot]\ntype = "{robot_type}"\n{robot_options}'
    )


def test_check_reads_arm_and_both_kinds_of_camera_without_power(hardware, cli):
    write_profile(f"fps = 10\n{SETTINGS}", robot_options=f"has_wrist_camera = true\n{CAMERA_TABLE}")
    root_handlers = list(logging.root.handlers)
    result = cli("robot", "check", "--robot", "lerobot", "--json").json()
    gc.collect()
    assert not result["problems"] and (result["arms"][0]["pose"], result["arms"][0]["powered"]) == (
        [0.125] * 7,
        None,
    )
    assert result["cameras"] == {"observation.images.wrist": [32, 24], "observation.images.front": [32, 24]}
    assert hardware.calls == ["connect"] and not hardware.actions and logging.root.handlers == root_handlers


def test_camera_fault_holds_arm(hardware):
    write_profile(f"fps = 10\n{SETTINGS}", robot_options=CAMERA_TABLE)
    with connect(find_profile("lerobot")) as arm:
        arm.enable()
        arm.send(arm.state() + 0.01)
        hardware.positions, hardware.is_camera_unplugged = dict.fromkeys(JOINTS, 0.13), True
        time.sleep(0.6)
        with pytest.raises(UnsafeMotionError, match="has sent no image"):
            arm.images()
        assert hardware.actions[-1] == dict.fromkeys(JOINTS, 0.13)


@pytest.mark.usefixtures("device_clock")
def test_run_guards_arm_without_gripper_and_only_park_disconnects(hardware, cli, run_with_server):  # noqa: F811
    write_profile(f'{SETTINGS}\n{DECLARED_METADATA}data_joint_unit = "rad"')
    handler = create_ramp_handler([0.1, 0, 0, 0, 0, 0, 0])
    assert run_with_server("lerobot", handler, "--dry-run").code == 0
    assert hardware.calls == ["connect"] and not hardware.actions
    assert run_with_server("lerobot", handler).code == 0
    gc.collect()
    commands = [action["j0.pos"] for action in hardware.actions]
    assert max(commands) == pytest.approx(1) and np.abs(np.diff(commands)).max() <= np.radians(6) + 1e-6
    assert hardware.is_powered and "disconnect" not in hardware.calls
    assert cli("robot", "park", "--robot", "lerobot", "--yes").code == 0
    assert not hardware.is_powered and hardware.positions == pytest.approx(dict.fromkeys(JOINTS, 0))


@pytest.mark.usefixtures("device_clock")
def test_teleoperate_matches_features_by_name_for_two_arms(hardware, cli):
    features = [f"{side}_{joint}.pos" for side in ("right", "left") for joint in ("jaw", "lift", "turn")]
    hardware.positions = dict.fromkeys(features, 0.0)
    hardware.leader_positions = {name: index / 50 for index, name in enumerate(sorted(features))}
    write_profile(
        f'{SETTINGS}\ngripper = "jaw.pos"\ngripper_unit = "fraction"\ngripper_speed = 2',
        "[[arms]]\nhome = [0, 0, 0]\nlow = [-1, -1, 0]\nhigh = [1, 1, 1]\n" * 2,
    )
    embodiment = find_profile("lerobot").embodiment
    assert embodiment.state_names[:3] == ("left_lift.pos", "left_turn.pos", "left_jaw.pos")
    assert [action.kind for action in embodiment.actions] == ["position", "position", "gripper"] * 2
    step_count = cli(*TELEOPERATE, "--json").json()["steps"]
    assert hardware.positions == pytest.approx(hardware.leader_positions)
    assert len(hardware.actions) == step_count + 2  # One per tick, besides enabling and holding


@pytest.mark.usefixtures("device_clock")
def test_driver_that_powers_on_connect_allows_no_dry_run(hardware, cli, run_with_server):  # noqa: F811
    write_profile(SETTINGS.replace("false", "true"))
    assert "cannot be read without powering it" in cli("robot", "check", "--robot", "lerobot").out
    assert "cannot be read without powering it" in run_with_server("lerobot", None, "--dry-run").err
    assert not hardware.calls and cli(*TELEOPERATE).code == 0


@pytest.mark.parametrize(
    ("settings", "arm_table", "expected"),
    [
        ('joint_unit = "rad"', ARM_TABLE, "set connect_powers_motors = false if it only reads"),
        ("connect_powers_motors = false", ARM_TABLE, "joint_unit is missing"),
        (SETTINGS, f"[[arms]]\nhome = {[0] * 7}\n", "set low, high in each [[arms]] table"),
        (SETTINGS, "", "set home, low, high"),
        (f'{SETTINGS}\ngripper_unit = "m"', ARM_TABLE, "gripper must be one of j0.pos"),
    ],
)
def test_missing_setting_is_not_guessed(settings, arm_table, expected, hardware, cli):
    write_profile(settings, arm_table)
    assert expected in cli(*TELEOPERATE).err and not hardware.is_powered and not hardware.actions


def test_leader_without_joint_positions_is_rejected(hardware, cli):
    hardware.leader_positions = {"delta_x": 0.0}
    assert "outputs delta_x, but the robot requires j0.pos" in cli(*TELEOPERATE).err and not hardware.calls


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({"error": OSError("link lost")}, "[lerobot]: link lost."),
        ({"leader_positions": dict.fromkeys(JOINTS, np.nan)}, "[teleop]: j0.pos must be a number, got nan."),
    ],
)
def test_fault_stops_teleoperation_with_power_on(fault, expected, hardware, cli, monkeypatch, device_clock):  # noqa: F811
    simulate_key_presses(monkeypatch, device_clock, {0.2: lambda: vars(hardware).update(fault)})
    assert expected in cli(*TELEOPERATE).err
    gc.collect()
    assert hardware.is_powered and np.isfinite([list(action.values()) for action in hardware.actions]).all()


def test_joints_in_percent_require_their_ranges(hardware):
    settings = SETTINGS.replace("rad", "percent")
    write_profile(settings)
    with pytest.raises(Exception, match=r"set joint_range_degrees .* j6\.pos"):
        find_profile("lerobot")
    write_profile(f"{settings}\njoint_range_degrees = {[300] * 7}")
    with connect(find_profile("lerobot")) as arm:
        assert arm.limits.speed == pytest.approx([40] * 7)
