"""LeRobot's OpenArm driver on a virtual CAN bus. Its motors report neither a range nor their power."""

import gc
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from acot.robots import connect
from acot.robots.profile import find_profile

pytest.importorskip("lerobot")
can = pytest.importorskip("can")

QUERY_ID, REPLY_ID_OFFSET = 0x7FF, 0x10
ENABLE, DISABLE = b"\xff" * 7 + b"\xfc", b"\xff" * 7 + b"\xfd"


@pytest.fixture
def openarm(monkeypatch, tmp_path):
    """Motors that reply as soon as a frame is sent, each at a position near 0."""
    monkeypatch.chdir(tmp_path)
    channel = f"openarm{os.getpid()}"
    motors = SimpleNamespace(commands=[], is_responsive=True)
    bus, send = can.Bus(channel, interface="virtual"), can.interfaces.virtual.VirtualBus.send

    def send_and_reply(sender, frame, timeout=None):
        is_query = frame.arbitration_id == QUERY_ID
        motor_id = frame.data[0] if is_query else frame.arbitration_id
        motors.commands += [] if is_query else [bytes(frame.data)]
        if motors.is_responsive:
            data = bytes([motor_id, 0x80, 0, 0x80, 0x08, 0, 30, 30])
            send(bus, can.Message(arbitration_id=motor_id + REPLY_ID_OFFSET, data=data, is_extended_id=False))

    monkeypatch.setattr(can.interfaces.virtual.VirtualBus, "send", send_and_reply)
    calibration = {"id": 1, "drive_mode": 0, "homing_offset": 0, "range_min": -90, "range_max": 90}
    Path("follower.json").write_text(json.dumps({"joint_1": calibration}))
    Path("lerobot.toml").write_text(
        f'robot = "lerobot"\njoint_speed = 60\ngripper_speed = 60\n'
        f"[[arms]]\nhome = {[0] * 8}\nlow = {[-30] * 8}\nhigh = {[30] * 8}\n"
        f'[lerobot]\ntype = "openarm_follower"\nport = "{channel}"\ncan_interface = "virtual"\n'
        'id = "follower"\ncalibration_dir = "."'
    )
    with bus:
        yield motors


def test_check_sends_only_queries(openarm, cli):
    result = cli("robot", "check", "--robot", "lerobot", "--json").json()
    gc.collect()
    assert not result["problems"] and {value["unit"] for value in result["values"]} == {"deg"}
    assert not openarm.commands


def test_check_rejects_cached_positions(openarm, cli):
    openarm.is_responsive = False
    assert "the positions are stale" in cli("robot", "check", "--robot", "lerobot").out


def test_motors_are_never_disabled_before_release(openarm):
    profile = find_profile("lerobot")
    with connect(profile) as arm:
        arm.enable()
        arm.send(arm.state())
    gc.collect()
    assert ENABLE in openarm.commands and DISABLE not in openarm.commands
    with connect(profile) as arm:
        arm.release()
    assert openarm.commands[-8:] == [DISABLE] * 8
