"""OpenCV reads a real video file instead of a device. The RealSense pipeline is a fake."""

import queue
import sys
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from PIL import Image

from acot.cameras import camera as cameras
from acot.cameras.camera import Camera, open_camera
from acot.cameras.config import CameraConfig
from acot.control.clock import SimulatedClock
from acot.control.guards import UnsafeMotionError
from acot.data.video import write_video
from acot.errors import AcotError
from acot.robots import connect
from acot.robots.profile import find_profile
from tests.robots.conftest import simulate_key_presses
from tests.robots.fakes import FakePiper

BLUE_IMAGE = np.full((32, 48, 3), (0, 0, 255), np.uint8)
BLUE_IMAGE[:8, :8] = 255  # A white marker at the top left


def is_blue(pixel):
    return np.abs(np.subtract(pixel, (0, 0, 255), dtype=float)).max() < 20


@pytest.fixture
def video_path(tmp_path, monkeypatch):
    write_video(tmp_path / "blue.mp4", [BLUE_IMAGE] * 3, 30)
    monkeypatch.setattr(cameras, "MAX_IMAGE_AGE_SECONDS", 1e9)  # The video has only 3 frames.
    return str(tmp_path / "blue.mp4")


def open_test_camera(**settings):
    return closing(open_camera(Path("p.toml"), "top", CameraConfig(**settings), SimulatedClock()))


def test_color_order_is_rgb_in_run_recording_and_check(video_path, device_clock, cli, monkeypatch):
    device_clock.devices.append(fake := FakePiper())
    Path("agilex.toml").write_text(
        f'robot = "agilex"\ninterface = "virtual"\nfps = 10\n[[arms]]\nport = "{fake.port}"\n'
        f'[cameras.top]\ndevice = "{video_path}"\nwidth = 48\nheight = 32'
    )
    with connect(find_profile("agilex")) as arm:
        assert is_blue(arm.images()["top"][20, 30])  # The policy's input in `acot run`
    fake.leader_pose = fake.sim.state()
    simulate_key_presses(monkeypatch, device_clock, {1: " ", 3: " "})
    assert (
        cli("data", "record", "--robot", "agilex", "--out", "data", "--task", "t", "--episodes", 1).code == 0
    )
    with h5py.File("data/episode_00000.h5") as episode:
        assert is_blue(episode["observations/images/top"][0, 20, 30])
    fake.simulate_power_cycle()
    assert cli("robot", "check", "--robot", "agilex", "--data", "data").code == 0
    sheet = np.asarray(Image.open("cameras.png"))
    assert all(is_blue(sheet[170, left]) for left in (150, 440, 730))  # Live, overlay and training data


def test_camera_rotates_counterclockwise(video_path):
    with open_test_camera(device=video_path, width=48, height=32, rotate=90) as camera:
        image = camera.read_latest()
    assert image.shape == (48, 32, 3) and image[-2, 2].min() > 200


def test_camera_returns_latest_image_and_rejects_stale_image():
    frame_queue, clock, is_drained = queue.SimpleQueue(), SimulatedClock(), threading.Event()
    for frame_index in range(5):
        frame_queue.put(np.full((2, 2, 3), 100 + frame_index, np.uint8))

    def read_frame():
        if frame_queue.empty():
            return is_drained.set()
        return frame_queue.get()

    with closing(Camera("top", (read_frame, lambda: None), 0, clock)) as camera:
        assert is_drained.wait(30)
        assert camera.read_latest().max() == 104
        clock.sleep(0.6)
        with pytest.raises(UnsafeMotionError, match="'top' has sent no image"):
            camera.read_latest()


def test_camera_fault_holds_arm(create_piper_profile, device_clock):
    def raise_frozen():
        raise UnsafeMotionError("frozen")

    fake = FakePiper()
    with connect(create_piper_profile(fake, camera_views={"front": "front"})) as arm:
        arm.enable()
        arm.send(arm.state() + np.eye(7)[0] * 0.1)
        arm.cameras["front"].read_latest = raise_frozen
        with pytest.raises(UnsafeMotionError):
            arm.images()
        fake.advance_time(0)
        assert abs(fake.target[0]) < 100 and all(fake.powered)


def test_open_camera_reports_configuration_errors(video_path, tmp_path, monkeypatch):
    with pytest.raises(AcotError, match="delivers 48x32, not 640x480"), open_test_camera(device=video_path):
        pass
    with (
        pytest.raises(AcotError, match="'top' cannot be opened"),
        open_test_camera(device=str(tmp_path / "absent")),
    ):
        pass
    for module, extra, source in (("cv2", "opencv", "device"), ("pyrealsense2", "realsense", "realsense")):
        monkeypatch.setitem(sys.modules, module, None)
        with (
            pytest.raises(AcotError, match=rf'pip install "\.\[{extra}\]"'),
            open_test_camera(**{source: "1"}),
        ):
            pass


def test_realsense_is_selected_by_serial_and_streams_rgb(monkeypatch):
    calls, frames = [], [BLUE_IMAGE]

    def wait_for_frames(milliseconds):
        if not frames:
            raise RuntimeError("Frame didn't arrive")
        return SimpleNamespace(get_color_frame=lambda: SimpleNamespace(get_data=frames.pop))

    config = SimpleNamespace(enable_device=calls.append, enable_stream=lambda *stream: calls.append(stream))
    pipeline = SimpleNamespace(start=id, wait_for_frames=wait_for_frames, stop=lambda: calls.append("stop"))
    names = {"stream": SimpleNamespace(color="color"), "format": SimpleNamespace(rgb8="rgb8")}
    module = SimpleNamespace(config=lambda: config, pipeline=lambda: pipeline, **names)
    monkeypatch.setitem(sys.modules, "pyrealsense2", module)
    monkeypatch.setattr(cameras, "MAX_IMAGE_AGE_SECONDS", 1e9)
    with open_test_camera(realsense=123456, width=48, height=32) as camera:
        assert (camera.read_latest() == BLUE_IMAGE).all()
    camera._thread.join()
    assert calls == ["123456", ("color", 48, 32, "rgb8", 30), "stop"]


def test_list_cameras_returns_profile_lines(tmp_path, monkeypatch):
    for node, index in (("video90", 0), ("video91", 1)):
        (tmp_path / node).mkdir()
        (tmp_path / node / "index").write_text(f"{index}\n")
        (tmp_path / node / "name").write_text("Webcam C270\n")
    monkeypatch.setattr(cameras, "VIDEO_DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setitem(sys.modules, "pyrealsense2", None)
    assert cameras.list_cameras() == ['device = "/dev/video90"  # Webcam C270']
