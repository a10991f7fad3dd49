"""Frozen, black and slow cameras, from a fake source on simulated time."""

import itertools
import queue
import sys
import warnings
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from acot.cameras import camera as cameras
from acot.cameras.camera import open_camera
from acot.cameras.config import CameraConfig
from acot.control.clock import SimulatedClock
from acot.control.guards import UnsafeMotionError
from acot.data.dataset import open_dataset
from acot.errors import AcotError
from tests.control.fakes import START_POSE, CirclePolicy, FakeArm, run_session
from tests.robots.conftest import simulate_key_presses

IMAGE_SIZE = {"width": 64, "height": 48}


def render_noisy_scene(frame_index, level=120, noise=1):
    """A static scene with sensor noise."""
    offsets = np.random.default_rng(frame_index).integers(-noise, noise + 1, (48, 64, 3))
    return np.clip(level + offsets, 0, 255).astype(np.uint8)


def render_lit_object(frame_index):
    image = render_noisy_scene(frame_index, level=1)
    image[20:26, 30:36] = 150
    return image


def render_dim_scene(frame_index):
    return render_noisy_scene(frame_index, level=np.linspace(3, 15, 64)[:, None])


FAULTS = {
    "frozen": (lambda index: render_noisy_scene(0), "is frozen"),
    "cycling_buffers": (lambda index: render_noisy_scene(index % 4), "is frozen"),
    "zeros": (lambda index: render_noisy_scene(0, level=0, noise=0), "only black images"),
    "lens_cover": (lambda index: render_noisy_scene(index, level=6, noise=12), "only black images"),
    "limited_range_black": (lambda index: render_noisy_scene(index, level=16), "only black images"),
}


class FakeSource:
    """Emits `render(frame_index)` at `fps`. `advance_time` waits until the camera has read them."""

    def __init__(self, clock):
        self.clock, self.render, self.fps = clock, render_noisy_scene, 30
        self._frames, self._frame_index, self._due_seconds = queue.Queue(), 0, float("inf")

    def open(self, *_):
        self._frames, self._due_seconds = queue.Queue(), self.clock.get_time() + 1 / self.fps
        self._frames.put(self.render(0))
        return self._iter_frames().__next__, lambda: None

    def advance_time(self, seconds):
        end_seconds = self.clock.get_time()
        while self._due_seconds <= end_seconds:
            self._frame_index += 1
            self.clock.seconds, self._due_seconds = self._due_seconds, self._due_seconds + 1 / self.fps
            self._frames.put(self.render(self._frame_index))
            self._frames.join()
        self.clock.seconds = end_seconds

    def close(self):
        """Unblock the camera's thread."""
        self._due_seconds = float("inf")
        self._frames.put(None)

    def _iter_frames(self):
        while (image := self._frames.get()) is not None:
            yield image
            self._frames.task_done()
        yield from itertools.repeat(None)


@pytest.fixture
def source(device_clock, monkeypatch):
    device_clock.devices.append(source := FakeSource(device_clock))
    close_camera = cameras.Camera.close
    monkeypatch.setattr(cameras, "open_opencv", source.open)
    monkeypatch.setattr(cameras.Camera, "close", lambda camera: source.close() or close_camera(camera))
    return source


def open_fake_camera(clock, control_fps=30, **config):
    config = CameraConfig(device=0, **IMAGE_SIZE, **config)
    return closing(open_camera(Path("robot.toml"), "top", config, clock, control_fps))


@pytest.mark.parametrize("fault", FAULTS)
def test_camera_raises_within_second_of_fault_and_recovers(fault, source, device_clock):
    with open_fake_camera(device_clock) as camera:
        source.render, message = FAULTS[fault]
        device_clock.sleep(0.3)
        assert camera.read_latest().min() > 100  # Never a black image
        device_clock.sleep(0.4)
        with pytest.raises(UnsafeMotionError, match=f"'top' .*{message}"):
            camera.read_latest()
        source.render = render_noisy_scene
        device_clock.sleep(0.1)
        camera.read_latest()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "render", [render_noisy_scene, partial(render_noisy_scene, level=25), render_lit_object, render_dim_scene]
)
def test_camera_accepts_static_and_dark_scenes(render, source, device_clock):
    source.render = render
    with open_fake_camera(device_clock) as camera:
        device_clock.sleep(1)
        camera.read_latest()


def test_open_camera_rejects_frozen_source_unless_allowed(source, device_clock):
    source.render = FAULTS["frozen"][0]
    with pytest.raises(AcotError, match="allow_identical_images = true"), open_fake_camera(device_clock):
        pass
    with open_fake_camera(device_clock, allow_identical_images=True) as camera:
        camera.read_latest()


@pytest.mark.parametrize(("fps", "repeat_count"), [(5, 1), (30, 6), (1, 1)])
def test_open_camera_rejects_slow_camera(fps, repeat_count, source, device_clock):
    source.fps, source.render = fps, lambda index: render_noisy_scene(index // repeat_count)
    message = f"delivers {fps // repeat_count} fps, below .* 30 Hz.*set fps = {fps // repeat_count}"
    with pytest.raises(AcotError, match=message), open_fake_camera(device_clock):
        pass


def test_open_camera_warns_if_profile_requests_low_frame_rate(source, device_clock):
    source.fps = 15
    with pytest.warns(match="delivers 15 fps"), open_fake_camera(device_clock, fps=15):
        pass
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with open_fake_camera(device_clock, control_fps=15):
            pass


def test_camera_warns_once_when_it_slows_during_use(source, device_clock):
    with open_fake_camera(device_clock) as camera, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for source.fps, warning_count in ((30, 0), (5, 1), (5, 1)):
            device_clock.sleep(3.1)
            camera.read_latest()
            assert len(caught) == warning_count
    assert "'top' has slowed to 5 fps" in str(caught[0].message)


def test_opencv_before_4_13_opens_device_path_with_v4l2(monkeypatch):
    calls = []
    capture = SimpleNamespace(isOpened=lambda: False)
    cv2 = SimpleNamespace(utils=SimpleNamespace(), setLogLevel=calls.append, CAP_V4L2=200)
    cv2.VideoCapture = lambda *arguments: calls.append(arguments) or capture
    monkeypatch.setitem(sys.modules, "cv2", cv2)
    with pytest.raises(AcotError, match="cannot be opened"):
        open_camera(Path("robot.toml"), "top", CameraConfig(device="/dev/video9"), SimulatedClock())
    assert calls == [0, ("/dev/video9", 200)]


def test_record_saves_failure_when_camera_freezes(so101, source, device_clock, cli, monkeypatch):
    monkeypatch.setattr(cameras, "open_camera", open_camera)
    with so101.create_profile("fps = 10").file.open("a") as file:
        file.write("\nwidth = 64\nheight = 48")
    simulate_key_presses(
        monkeypatch,
        device_clock,
        {0.5: " ", 2: lambda: setattr(source, "render", FAULTS["frozen"][0]), 3: " "},
    )
    result = cli("data", "record", "--robot", "so101", "--out", "data", "--task", "wave", "--yes")
    assert result.code == 1 and "'front' is frozen" in result.err
    dataset = open_dataset(Path("data"))
    assert (len(dataset), dataset.failed_names) == (0, ["episode_00000.h5"])


def test_session_stops_move_home_on_camera_fault(tmp_path):
    class FreezingArm(FakeArm):
        def images(self):
            if len(self.commands) >= 3:
                raise UnsafeMotionError("frozen")
            return super().images()

    arm = FreezingArm(pose=START_POSE + np.eye(7)[0] / 2)
    assert run_session(tmp_path, arm, CirclePolicy())["error"] == "frozen"
    assert len(arm.commands) == 3 and arm.calls[-1] == "hold"
