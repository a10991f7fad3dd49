"""The built-in implementations whose conformance tests are too slow for tests/conformance."""

import pytest

from acot.conformance import check_backbone, check_cameras, check_robot, check_suite
from acot.data.video import write_video
from tests.robots.conftest import create_piper_profile, device_clock, piper  # noqa: F401
from tests.robots.test_cameras import BLUE_IMAGE


def test_piper_conforms(piper):  # noqa: F811
    assert "each joint follows its own target" in check_robot(piper.profile, move=True)


def test_opencv_camera_conforms(tmp_path, monkeypatch):
    write_video(video_path := tmp_path / "blue.mp4", [BLUE_IMAGE] * 30, 30)
    monkeypatch.setattr(
        "acot.cameras.camera.MAX_IMAGE_AGE_SECONDS", 1e9
    )  # The video ends during the warm-up.
    camera = f'device = "{video_path}", width = 48, height = 32, allow_identical_images = true'
    (file := tmp_path / "agilex.toml").write_text(
        f'robot = "agilex"\narms = [{{ port = "can0" }}]\ncameras.front = {{ {camera} }}'
    )
    assert "each frame is a new uint8 array" in check_cameras(file)


@pytest.mark.parametrize("name", ["pick", "long", "robust"])
def test_suite_conforms(name):
    assert "the scene determines the episode" in check_suite(name)


def test_gym_suite_conforms(cli):
    result = cli(
        "check-plugin", "env", "gym:tests.envs.fake_gym:fake/Slider-v0", "--instruction", "go", "--json"
    )
    assert "the scene determines the episode" in result.json()["passed"]


@pytest.mark.parametrize("name", ["pi05", "smolvlm"])
def test_backbone_conforms(name):
    assert "every parameter receives a gradient" in check_backbone(name)
