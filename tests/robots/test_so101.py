"""The SO-101 driver against fake servos on a pty."""

import json

import numpy as np
import pytest

from acot.control.guards import UnsafeMotionError
from acot.errors import AcotError
from acot.robots import connect, feetech
from tests.robots.conftest import CALIBRATION

TICKS = [758, 3012, 2550, 2020, 3071, 2375]
WRITE_OPERATIONS = (feetech.WRITE, feetech.SYNC_WRITE)


def test_packets_match_feetech_encoding():
    assert feetech.build_packet(1, feetech.PING).hex(" ") == "ff ff 01 02 01 fb"
    assert feetech.OFFSET.encode(-1470) == (2048 + 1470).to_bytes(2, "little")
    assert feetech.POSITION.decode(b"\x05\x80") == -5


def test_bus_reads_six_positions_in_one_request(so101):
    bus = feetech.ServoBus(so101.follower.port, range(1, 7))
    so101.follower.set_ticks(TICKS)
    assert bus.read(feetech.POSITION) == [TICKS]
    assert so101.follower.received_packets[0].hex(" ") == "ff ff fe 0a 82 38 02 01 02 03 04 05 06 26"
    bus.close()


@pytest.mark.parametrize(
    ("unit", "values"),
    [("deg", [-111.385, 105.495, 48.352, 0, 89.978, 25]), ("percent", [-100, 100, 50, 0, 49.988, 25])],
)
def test_units_match_lerobot(unit, values, so101):
    so101.follower.set_ticks(TICKS)
    with connect(so101.create_profile(f'joint_unit = "{unit}"')) as arm:
        assert np.allclose(arm.state(), values, atol=1e-3)
        assert not [request for request in so101.follower.received_packets if request[4] in WRITE_OPERATIONS]
        so101.follower.set_ticks(np.add(TICKS, [90, -90, 90, 90, 90, 90]).tolist())
        arm.enable()
        arm.send(np.array(values))
        arm.state()
        assert so101.follower.get_ticks() == TICKS
    assert all(so101.follower.get_power_states())


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("deg", [-111.385, 105.495, 48.352, 0, 89.978, 75]), ("percent", [100, -100, -50, 0, -49.988, 75])],
)
def test_drive_mode_inverts_percent_but_not_degrees_as_in_lerobot(unit, expected, so101, tmp_path):
    inverted = {name: motor | {"drive_mode": 1} for name, motor in CALIBRATION.items()}
    (tmp_path / "lerobot/robots/so_follower/follower.json").write_text(json.dumps(inverted))
    so101.follower.set_ticks(TICKS)
    with connect(so101.create_profile(f'joint_unit = "{unit}"')) as arm:
        assert np.allclose(arm.state(), expected, atol=1e-3)
        assert (arm.limits.low < arm.limits.high).all() and (arm.limits.speed > 0).all()
        so101.follower.set_ticks(np.add(TICKS, [90, -90, 90, 90, 90, 90]).tolist())
        arm.enable()
        arm.send(np.array(expected))
        arm.state()
        assert so101.follower.get_ticks() == TICKS


def test_multi_turn_mode_is_cleared_before_motion(so101):
    initial_ticks = so101.follower.get_ticks()
    with connect(so101.create_profile()) as arm:
        expected = arm.state()
    for fake in (so101.follower, so101.leader):
        fake.turn_counts[:2] = 1, -1
        fake.memory[0][18] = fake.memory[1][18] = 0x1C
    with connect(so101.create_profile(), with_leader=True) as arm:
        assert np.allclose([arm.state(), arm.read_leader()], expected)
        arm.enable()
        assert so101.follower.get_ticks() == initial_ticks
        assert [fake.memory[1][18] for fake in (so101.follower, so101.leader)] == [0x0C, 0x0C]
        so101.follower.memory[0][18] = 0x1C
        with pytest.raises(UnsafeMotionError, match="shoulder_pan reports a position outside 0 to 4095"):
            arm.state()


def test_enable_tunes_servos_and_ignores_stale_goal(so101):
    fake, initial_ticks = so101.follower, so101.follower.get_ticks()
    with connect(so101.create_profile()) as arm:
        arm.enable()
    assert fake.get_ticks() == initial_ticks and all(fake.get_power_states())
    assert [tuple(memory[21:24]) for memory in fake.memory] == [(16, 32, 0)] * 6
    assert [fake.read_word(index, 16) for index in (4, 5)] == [0, 500]


def test_hold_keeps_gripper_target(so101):
    with connect(so101.create_profile()) as arm:
        arm.enable()
        arm.send(np.append(arm.state()[:5], 0))
        arm.state()
        so101.follower.angles[5] += 400  # An object blocks the gripper.
        so101.follower.memory[5][65] = 0x20  # The servo reports an overload.
        arm.hold()
        arm.state()
    assert so101.follower.read_word(5, 42) == 2000


@pytest.mark.parametrize(
    ("address", "value", "message"), [(65, 4, "elbow_flex reports overheating"), (40, 0, "no power in elbow")]
)
def test_fault_stops_arm_without_changing_power(address, value, message, so101):
    with connect(so101.create_profile()) as arm:
        arm.enable()
        arm.send(arm.state())
        arm.state()
        so101.follower.memory[2][address] = value
        powered = so101.follower.get_power_states()
        with pytest.raises(UnsafeMotionError, match=message):
            arm.state()
        arm.drivers[0].read_pose()
    assert so101.follower.get_power_states() == powered


def test_bus_retries_corrupt_reply_and_reports_timeout(so101):
    with connect(so101.create_profile()) as arm:
        initial_state, so101.follower.corrupt_reply_count = arm.state(), 2
        assert (arm.state() == initial_state).all()
        so101.follower.unresponsive_ids = {4}
        arm.drivers[0].bus._serial.timeout = 0.02
        with pytest.raises(UnsafeMotionError, match=r"servo (\d does not )?respond"):
            arm.state()
        so101.follower.close()
        with pytest.raises(UnsafeMotionError, match="the port is disconnected"):
            arm.state()


def test_serial_port_is_exclusive(so101):
    with (
        connect(so101.create_profile()),
        pytest.raises(AcotError, match="other programs"),
        connect(so101.create_profile()),
    ):
        pass


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"homing_offset": 5}, "do not match the calibration.*--restore"),
        ({"range_max": 901}, "range of elbow_flex is under 45"),
        ({"range_min": 0, "range_max": 4095}, "encoder of elbow_flex wrapped around"),
        ({"range_min": 3100, "range_max": 900}, "range of elbow_flex"),
        ({"drive_mode": 2}, "elbow_flex.drive_mode"),
        ({"id": 9}, "ids 1 to 6"),
        (None, "no such calibration.*acot robot calibrate"),
    ],
)
def test_connect_rejects_invalid_calibration(change, message, so101, tmp_path):
    file = tmp_path / "lerobot/robots/so_follower/follower.json"
    file.unlink()
    if change:
        file.write_text(json.dumps(CALIBRATION | {"elbow_flex": CALIBRATION["elbow_flex"] | change}))
    with pytest.raises(AcotError, match=message), connect(so101.create_profile()):
        pass
