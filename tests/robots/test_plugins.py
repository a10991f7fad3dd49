"""A robot and a camera driver from an external package."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from acot.cameras.camera import CAMERAS
from acot.control.guards import UnsafeMotionError
from acot.errors import ConfigError, RobotError
from acot.robots import connect
from acot.robots.profile import ROBOTS, find_profile

PLUGIN_SOURCE = """
import time

import numpy as np

from acot.robots.base import Driver, Profile


class SliderDriver(Driver):
    scale, degrees_per_unit, pose = np.ones(2), np.ones(1), np.zeros(2)
    enable = release = close = read_leader = lambda self: None
    get_faults = get_power_states = lambda self: []

    def read_pose(self):
        return self.pose

    def send_targets(self, joints, gripper_target):
        self.pose = np.append(joints, gripper_target)


class SliderProfile(Profile):
    joints, pose_units, has_direct_leader = ("slider", "gripper"), "degrees", False
    get_policy_units = lambda self: ("deg", "percent")
    get_travel = lambda self: (np.zeros(2), np.full(2, 100))
    open_driver = lambda self, arm, clock, with_leader: SliderDriver()
    list_ports = classmethod(lambda cls: [])


def open_gray(description, config):
    image = np.full((config.height, config.width, 3), config.device, np.uint8)
    return lambda: time.sleep(0.01) or image, lambda: None
"""
ENTRY_POINTS = """
[acot.robots]
slider = acot_slider:SliderProfile
[acot.cameras]
gray = acot_slider:open_gray
"""
PROFILE = """
robot = "slider"
joint_speed = 90
gripper_speed = 90
arms = [{ port = "a", home = [0, 0], rest = [0] }]
cameras.top = { driver = "gray", device = 99, width = 16, height = 16, allow_identical_images = true }
"""


@pytest.fixture(autouse=True)
def installed_plugin(device_clock, tmp_path, monkeypatch):
    (tmp_path / "acot_slider.py").write_text(PLUGIN_SOURCE)
    (metadata_directory := tmp_path / "acot_slider-1.0.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: acot-slider\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("acot.cameras.camera._validate_fps", lambda *_: None)
    monkeypatch.setattr("acot.cameras.camera.MAX_IMAGE_AGE_SECONDS", 1e9)
    clear_registry_caches()
    yield
    clear_registry_caches()
    sys.modules.pop("acot_slider", None)


def clear_registry_caches():
    for registry in (ROBOTS, CAMERAS):
        vars(registry).pop("_targets", None)


def test_connect_uses_plugin_robot_and_camera():
    Path("slider.toml").write_text(PROFILE)
    with connect(find_profile("slider")) as arm:
        arm.enable()
        arm.send(np.array([5.0, 50.0]))
        assert arm.state().tolist() == [5, 50]
        assert (arm.images()["top"] == 99).all()


def test_non_finite_pose_is_never_commanded():
    Path("slider.toml").write_text(PROFILE)
    with connect(find_profile("slider"), with_cameras=False) as arm:
        arm.enable()
        arm.send(np.array([5.0, 50.0]))
        (driver,), commands = arm.drivers, []
        driver.pose, driver.send_targets = np.array([np.nan, 50]), lambda *targets: commands.append(targets)
        with pytest.raises(UnsafeMotionError, match="slider reports the non-finite position nan"):
            arm.state()
    assert not commands


def test_joint_speed_in_percent_follows_joint_range():
    source = PLUGIN_SOURCE.replace('"deg"', '"percent"').replace("np.ones(1)", "np.array([3.6])")
    Path("acot_slider.py").write_text(source)
    Path("slider.toml").write_text(PROFILE)
    with connect(find_profile("slider"), with_cameras=False) as arm:
        assert arm.limits.speed[0] == pytest.approx(25)


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({'"deg"': '"percent"', "np.ones(1)": "None"}, "Set the Driver's degrees_per_unit"),
        ({"np.full(2, 100)": "np.full(2, 3.14)"}, "unit is 'deg', .* seems to be in radians"),
        ({'"deg"': '"rad"'}, "unit is 'rad', .* seems to be in degrees"),
        ({'"deg"': '"degrees"'}, r"get_policy_units.. of slider must .*.rad, deg"),
        ({"np.full(2, 100)": "np.full(1, 100)"}, "get_travel.. of slider must .* slider, gripper"),
        ({"return self.pose": "return [0, 0]"}, "read_pose.. must be an array .2., got list"),
        ({": SliderDriver()": ": None"}, "must return a Driver, got None"),
    ],
)
def test_robot_check_names_driver_mistake(cli, replacements, message):
    source = PLUGIN_SOURCE
    for old, new in replacements.items():
        source = source.replace(old, new)
    Path("acot_slider.py").write_text(source)
    Path("slider.toml").write_text(PROFILE.partition("cameras")[0])
    result = cli("robot", "check", "--robot", "slider")
    assert result.code == 1 and re.search(message, result.out + result.err)


def test_connect_rejects_unknown_camera_driver():
    Path("slider.toml").write_text(PROFILE.replace("gray", "grey"))
    with pytest.raises(ConfigError, match="Did you mean 'gray'"), connect(find_profile("slider")):
        pass


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("image / 2", r"failed: an image must be uint8 \[height, width, 3\], got float64"),
        ("image.bgr", r"failed: AttributeError: .* in the plugin acot_slider \(.*line \d+\)"),
    ],
)
def test_connect_reports_camera_plugin_error(expression, message):
    Path("acot_slider.py").write_text(PLUGIN_SOURCE.replace("or image", f"or {expression}"))
    Path("slider.toml").write_text(PROFILE)
    with pytest.raises(RobotError, match=f"The camera 'top' {message}"), connect(find_profile("slider")):
        pass
