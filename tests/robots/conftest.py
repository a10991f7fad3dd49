import json
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from acot.cameras import camera as cameras
from acot.control.clock import RealClock
from acot.robots import feetech
from acot.robots.profile import find_profile
from tests.robots.fakes import DeviceClock, FakePiper, FakeServos

CALIBRATION = {
    name: {"id": servo, "drive_mode": 0, "homing_offset": offset, "range_min": low, "range_max": high}
    for servo, (name, offset, low, high) in enumerate(
        [
            ("shoulder_pan", -1470, 758, 3292),
            ("shoulder_lift", 157, 612, 3012),
            ("elbow_flex", 912, 900, 3100),
            ("wrist_flex", -33, 850, 3190),
            ("wrist_roll", 1200, 0, 4095),
            ("gripper", -700, 2000, 3500),
        ],
        1,
    )
}


@pytest.fixture
def device_clock(monkeypatch, tmp_path):
    """Simulated time, also for commands that use `RealClock`. The user's config files are not read."""
    clock = DeviceClock()
    monkeypatch.setattr(RealClock, "get_time", lambda self: clock.get_time())
    monkeypatch.setattr(RealClock, "sleep", lambda self, seconds: clock.sleep(seconds))
    monkeypatch.setattr(feetech, "TIMEOUT_SECONDS", 10)  # CPU load must not cause a servo timeout.
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("HF_LEROBOT_CALIBRATION", str(tmp_path / "lerobot"))
    monkeypatch.setitem(sys.modules, "pyrealsense2", None)  # It would scan the USB ports.
    monkeypatch.chdir(tmp_path)
    yield clock
    clock.close()


@pytest.fixture
def create_piper_profile(device_clock, tmp_path, monkeypatch):
    """Attach fake Pipers to the clock, and return their profile. All cameras view the first one."""

    def create_profile(*fakes, settings="", camera_views=None):
        device_clock.devices += fakes
        camera_views = camera_views or {}
        text = f'robot = "agilex"\ninterface = "virtual"\n{settings}\n'
        text += "".join(f'[[arms]]\nport = "{fake.port}"\n' for fake in fakes)
        text += "".join(f"[cameras.{name}]\ndevice = {index}\n" for index, name in enumerate(camera_views))
        (tmp_path / "agilex.toml").write_text(text)
        monkeypatch.setattr(
            cameras, "open_camera", lambda file, name, *_: fakes[0].create_camera(camera_views[name])
        )
        return find_profile("agilex")

    return create_profile


@pytest.fixture
def piper(create_piper_profile):
    fake = FakePiper()
    fake.profile = create_piper_profile(fake)
    return fake


@pytest.fixture
def so101(device_clock, tmp_path, monkeypatch):
    """A calibrated follower and leader, without power, and a function that writes their profile."""
    follower, leader = FakeServos(CALIBRATION), FakeServos(CALIBRATION)
    device_clock.devices += [follower, leader]
    for fake, name in (
        (follower, "robots/so_follower/follower"),
        (leader, "teleoperators/so101_leader/leader"),
    ):
        fake.set_ticks([2025, 1812, 2000, 2020, 2047, 2750])
        file = tmp_path / "lerobot" / f"{name}.json"
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(CALIBRATION))
    blue_camera = SimpleNamespace(
        read_latest=lambda: np.full((16, 16, 3), (0, 0, 255), np.uint8), close=lambda: None
    )
    monkeypatch.setattr(cameras, "open_camera", lambda *_: blue_camera)

    def create_profile(settings="", camera="front"):
        arm_table = f'[[arms]]\nport = "{follower.port}"\nleader_port = "{leader.port}"\n'
        camera_table = f'[cameras."{camera}"]\ndevice = 0'
        (tmp_path / "so101.toml").write_text(f'robot = "so101"\n{settings}\n{arm_table}{camera_table}')
        return find_profile("so101")

    return SimpleNamespace(follower=follower, leader=leader, create_profile=create_profile)


def simulate_key_presses(monkeypatch, clock, script):
    """Fake the terminal. `script` maps seconds since the first read to a key, or to a function to call."""
    pending_events, read_times = sorted(script.items()), []

    def read_key():
        read_times.append(clock.get_time())
        assert clock.get_time() - read_times[0] < 60, "timed out waiting for a key"
        if not pending_events or pending_events[0][0] > clock.get_time() - read_times[0]:
            return ""
        action = pending_events.pop(0)[1]
        return (action() or "") if callable(action) else action

    for module in ("acot_cli.record", "acot_cli.robot"):
        monkeypatch.setattr(f"{module}.has_terminal", lambda: True)
        monkeypatch.setattr(f"{module}.open_key_reader", lambda: nullcontext(read_key))
