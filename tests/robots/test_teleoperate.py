"""acot robot teleoperate, on the built-in drivers."""

import os
import signal
import struct

import numpy as np
import pytest

from acot.envs.piper import HOME
from tests.robots.conftest import simulate_key_presses
from tests.robots.fakes import WIRE_SCALE

TICKS_PER_DEGREE = 4095 / 360


def test_teleoperate_limits_so101_and_holds_without_recording(
    so101, device_clock, cli, monkeypatch, tmp_path
):
    so101.create_profile("joint_speed = 60")
    text = (tmp_path / "so101.toml").read_text()
    limits = "[[arms]]\nhigh = [20, 100, 100, 100, 100, 100]\n"
    (tmp_path / "so101.toml").write_text(text.replace("[[arms]]\n", limits))
    files, positions = set(tmp_path.rglob("*")), []
    monkeypatch.setattr(
        so101.follower, "advance_time", lambda seconds: positions.append(so101.follower.get_ticks()[0])
    )
    target = [2900, 1812, 2000, 2020, 2047, 3000]
    simulate_key_presses(monkeypatch, device_clock, {0.2: lambda: so101.leader.set_ticks(target), 1: "q"})
    result = cli("robot", "teleoperate", "--robot", "so101", "--yes", "--json")
    assert result.code == 0 and "clipped" in result.err
    assert result.json()["guard_events"]["range"] > 0 and result.json()["guard_events"]["speed"] > 0
    assert (
        np.diff(positions[::2]).max() <= 3 * 60 / 30 * TICKS_PER_DEGREE + 1
    )  # A write may arrive a tick late.
    assert so101.follower.get_ticks() == [round(2025 + 0.2 * 1267), *target[1:]]
    assert all(so101.follower.get_power_states()) and set(tmp_path.rglob("*")) == files


def test_teleoperate_holds_arm_on_signal(so101, device_clock, cli, monkeypatch):
    so101.create_profile()
    simulate_key_presses(monkeypatch, device_clock, {0.1: lambda: os.kill(os.getpid(), signal.SIGINT)})
    result = cli("robot", "teleoperate", "--robot", "so101", "--yes")
    assert result.code == 130 and "robot park" in result.out and all(so101.follower.get_power_states())


@pytest.mark.parametrize(
    ("options", "expected"), [((), "pass --yes"), (("--yes", "--max-seconds", "nan"), "must be positive")]
)
def test_teleoperate_rejects_invalid_options_before_enabling(options, expected, so101, cli):
    so101.create_profile()
    assert expected in cli("robot", "teleoperate", "--robot", "so101", *options).err
    assert not any(so101.follower.get_power_states())


def test_teleoperate_requires_separate_bus_for_piper_leader(piper, device_clock, cli, monkeypatch, tmp_path):
    import can

    command = ("robot", "teleoperate", "--robot", "agilex", "--yes", "--max-seconds", 1.5)
    assert "set leader_port" in cli(*command).err and not piper.get_received_ids()
    file, leader_port = tmp_path / "agilex.toml", f"{piper.port}-leader"
    text = file.read_text()
    file.write_text(f'{text}leader_port = "{piper.port}"')
    assert "differ from every other port" in cli(*command).err
    file.write_text(f'{text}leader_port = "{leader_port}"')
    assert "No leader was detected" in cli(*command[:-1], 0.1).err
    target = HOME + np.array([0.1, 0, 0, 0, 0, 0, 0])
    with can.Bus(leader_port, interface="virtual") as leader_bus:

        def move_leader():
            for index, pair in enumerate(np.rint(target * WIRE_SCALE)[:6].astype(int).reshape(3, 2)):
                data = struct.pack(">ii", *pair)
                leader_bus.send(can.Message(arbitration_id=0x155 + index, data=data, is_extended_id=False))

        simulate_key_presses(monkeypatch, device_clock, {0.2: move_leader})
        assert cli(*command).code == 0 and leader_bus.recv(0) is None
    assert np.allclose(piper.sim.state(), target, atol=0.01) and all(piper.powered)
