import re
from pathlib import Path

import numpy as np
import pytest

from acot.compatibility import find_mismatches
from acot.compatibility.signature import Signature
from acot.data.dataset import open_dataset
from acot.errors import AcotError
from acot.robots.profile import ROBOTS, find_profile
from tests.data import builders

ARM_TABLE = '[[arms]]\nport = "can0"\n'


def write_profile(text, file="agilex.toml"):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(text, encoding="utf-8")


@pytest.mark.parametrize("robot", ["agilex", "so101"])
def test_template_matches_defaults_and_has_valid_comments(robot, device_clock, cli):
    assert cli("init", robot, "--json").json() == {"config": f"{robot}.toml"}
    profile = find_profile(robot)
    (arm,), (camera,) = profile.arms, profile.cameras
    minimal_profile = ROBOTS.load(robot)(
        file=profile.file, robot=robot, arms=[{"port": arm.port}], cameras={camera: {"device": 0}}
    )
    assert (
        profile.model_copy(update={"arms": [arm.model_copy(update={"low": None, "high": None})]})
        == minimal_profile
    )
    assert np.array_equal(profile.get_bounds(arm), profile.get_travel())
    write_profile(
        re.sub(r"^# (?=\[|(?!names)\w+ = )", "", profile.file.read_text(), flags=re.M), profile.file
    )
    full_profile = find_profile(robot)
    assert (full_profile.embodiment.cameras, full_profile.checkpoint) == (
        (camera, camera.replace("front", "wrist")),
        "runs/pick",
    )


def test_find_profile_prefers_working_directory(device_clock, tmp_path):
    with pytest.raises(AcotError, match=r"no profile agilex\.toml .*config.*acot init agilex"):
        find_profile("agilex")
    write_profile(f'robot = "agilex"\ncheckpoint = "run@best"\n{ARM_TABLE}', "config/acot/agilex.toml")
    assert find_profile("agilex").checkpoint == str(tmp_path / "config/acot/run@best")
    write_profile(f'\ufeffrobot = "agilex"\r\ncheckpoint = "ws://robot:8000"\r\n{ARM_TABLE}')
    assert find_profile("agilex").checkpoint == "ws://robot:8000"
    assert find_profile("config/acot/agilex.toml").file == Path("config/acot/agilex.toml")
    with pytest.raises(AcotError, match="Did you mean 'so101'"):
        find_profile("so100")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"joint_sped = 9\n{ARM_TABLE}", "unknown key 'joint_sped'. Did you mean 'joint_speed'"),
        (f"{ARM_TABLE}hom = []", r"'hom' in \[\[arms\]\] number 1. Did you mean 'home'"),
        (f"{ARM_TABLE}checkpoint = 'run'", "It belongs above the first table"),
        (f"{ARM_TABLE}[cameras.top]\ndevise = 0", r"'devise' in \[cameras.top\]. Did you mean 'device'"),
        (f"{ARM_TABLE}[cameras.top]\nwidth = 64", r"\[cameras.top\]: Set either device"),
        (f"{ARM_TABLE}[cameras.a]\ndevice = 0\n[cameras.b]\ndevice = 0", "a different device"),
        (f"{ARM_TABLE}[cameras.a]\ndevice = 0\ndriver = 'realsense'", '"realsense" requires realsense'),
        (f"{ARM_TABLE}[cameras]\ntop = 0", r"Write \[cameras.NAME\]"),
        (f"{ARM_TABLE}[cameras.observation.images.top]\ndevice = 0", "a name with dots in quotes"),
        ('[arms]\nport = "can0"', "in double brackets"),
        ("", "in double brackets"),
        (ARM_TABLE * 2, "a different port"),
        ("[[arms]]", "port in .* is missing"),
        (f"joint_speed = 173\n{ARM_TABLE}", "less than or equal to 172"),
        (f"joint_speed = nan\n{ARM_TABLE}", "joint_speed = nan"),
        (f"fps = true\n{ARM_TABLE}", "should be a number"),
        (f'joint_unit = "degrees"\n{ARM_TABLE}', "'rad' or 'deg'"),
        (f'names = ["a"]\n{ARM_TABLE}', "7 unique names"),
        (f'checkpoint = "runs\\task"\n{ARM_TABLE}', "Write paths with /"),
        (
            f"{ARM_TABLE}high = [150, 180, 0, 100, 700, 120, 70]",
            "joint5 at 700, outside the hardware's range",
        ),
        (f"{ARM_TABLE}high = [150, 180, 0, 100, 70, 120, 101]", "gripper at 101, outside the hardware's"),
        (f"{ARM_TABLE}low = []", "low of the arm on can0 has 0 values"),
        (
            f"{ARM_TABLE}low = [-150, 10, -170, -100, -70, -120, 0]",
            "rest .* joint2 at 0, outside low and high",
        ),
        (f"{ARM_TABLE}home = [0, 0, 0, 0, 0, 0]", "has 6 values. Expected: joint1, .* gripper"),
        (f"{ARM_TABLE}home = [0, nan, 0, 0, 0, 0, 0]", "finite"),
        (f"{ARM_TABLE}home = [0, 0.32, -0.36, 0, 0.24, 0, 0.07]", "looks like radians"),
    ],
)
def test_find_profile_describes_invalid_key(text, message, device_clock):
    write_profile(f'robot = "agilex"\n{text}')
    with pytest.raises(AcotError, match=rf"^agilex\.toml: .*{message}"):
        find_profile("agilex")


def test_find_profile_rejects_training_config(device_clock, cli):
    cli("init", "tiny")
    with pytest.raises(AcotError, match='starts with robot = "agilex" or'):
        find_profile("config.toml")


def test_so101_profile_rejects_duplicate_calibration(device_clock):
    write_profile('robot = "so101"\n[[arms]]\nport = "a"\n[[arms]]\nport = "b"', "so101.toml")
    with pytest.raises(AcotError, match="a different calibration"):
        find_profile("so101")


@pytest.mark.parametrize(("robot_type", "unit"), [("so_follower", "deg"), ("so101_follower", "percent")])
def test_so101_embodiment_matches_lerobot_dataset(robot_type, unit, so101, tmp_path, monkeypatch):
    motors = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
    values = {"dtype": "float32", "shape": [6], "names": [f"{motor}.pos" for motor in motors]}
    monkeypatch.setattr(builders, "create_lerobot_values", lambda episode, frames: np.ones((2, frames, 6)))
    root = builders.write_lerobot(tmp_path / "data", "v3.0", storage="image")
    builders.edit_info(root, {"action": values, "observation.state": values}, robot_type=robot_type)
    trained = open_dataset(root).embodiment
    arm = so101.create_profile(f'joint_unit = "{unit}"', "observation.images.top").embodiment
    assert trained.action_names == arm.action_names
    assert find_mismatches(Signature(trained), Signature(arm)) == []
