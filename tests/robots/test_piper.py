"""The unmodified SDK against a fake arm on python-can's virtual bus."""

import sys
import threading

import can
import numpy as np
import pytest
from filelock import FileLock, Timeout

from acot.control.guards import UnsafeMotionError
from acot.control.interpolation import move_to_pose
from acot.control.rate_limited_arm import RateLimitedArm
from acot.envs import piper as simulated_piper
from acot.envs.piper import HOME, SimulatedPiper
from acot.errors import AcotError
from acot.robots import connect
from acot.robots.motions import enable_arm
from acot.robots.piper_bus import FEEDBACK_IDS
from acot.robots.profile import find_profile
from acot.utils.filesystem import get_cache_directory
from tests.robots.fakes import WIRE_SCALE, FakePiper

JOINT1_OFFSET = np.array([0.2, 0, 0, 0, 0, 0, 0])
MOTION_IDS = {0x151, 0x155, 0x156, 0x157, 0x159}


def create_folded_piper():
    return FakePiper(SimulatedPiper(initial_pose=np.array([0.5, 0, 0, 0, 0.3, 0, 0.02])), powered=False)


def test_piper_profile_matches_simulated_arm(create_piper_profile):
    profile = create_piper_profile(
        FakePiper(), settings="fps = 10", camera_views={"front": "front", "wrist": "wrist"}
    )
    assert profile.embodiment == simulated_piper.EMBODIMENT
    with connect(profile) as arm:
        assert np.allclose(
            [arm.limits.low, arm.limits.high], [simulated_piper.LIMITS.low, simulated_piper.LIMITS.high]
        )


def test_piper_read_sends_no_frame_and_leaks_no_thread(piper):
    threads = set(threading.enumerate())
    with connect(piper.profile) as arm:
        assert np.allclose(arm.state(), HOME, atol=1e-3)
        arm.hold()
        with pytest.raises(UnsafeMotionError, match="before the motors were enabled"):
            arm.send(HOME)
    assert piper.get_received_ids() == set()
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    ("units", "command"),
    [
        ("", [np.radians(10), np.radians(20), 0, 0, 0, 0, 0.035]),
        ('joint_unit = "deg"\ngripper_unit = "mm"', [10, 20, 0, 0, 0, 0, 35]),
        ('joint_unit = "deg"\ngripper_unit = "fraction"', [10, 20, 0, 0, 0, 0, 0.5]),
    ],
)
def test_piper_frames_match_vendor_encoding(units, command, create_piper_profile, device_clock):
    fake = FakePiper(SimulatedPiper(initial_pose=np.zeros(7)))
    with connect(create_piper_profile(fake, settings=f"joint_speed = 68\n{units}")) as arm:
        arm.enable()
        arm.send(np.array(command))
        device_clock.sleep(1)
        assert np.allclose(arm.state(), command, atol=0.02 * max(command))
        sent = {frame: data.hex() for frame, data in fake.received_frames[-5:]}
    assert sent[0x151] == "0101320000000000"
    assert sent[0x155] == "0000271000004e20"
    assert sent[0x159] == "000088b803e80100"


@pytest.mark.parametrize("ignores_targets", [False, True])
def test_enable_ignores_stale_target(ignores_targets, create_piper_profile, device_clock):
    fake = create_folded_piper()
    fake.target, fake.mode, fake.ignores_unpowered_targets = HOME * WIRE_SCALE, 1, ignores_targets
    with connect(create_piper_profile(fake)) as arm:
        device_clock.sleep(1)
        initial_state = arm.state()
        arm.enable()
        device_clock.sleep(1)
        assert all(fake.powered)
        assert np.allclose(arm.state(), initial_state, atol=0.02)


def test_enable_stops_drifting_arm(piper, monkeypatch):
    piper.target[0] += 90_000
    handle_frame = piper._handle_frame
    monkeypatch.setattr(
        piper, "_handle_frame", lambda frame, data: frame == 0x155 or handle_frame(frame, data)
    )
    monkeypatch.setattr(type(piper), "speed", property(lambda _: 100, lambda *_: None), raising=False)
    with (
        connect(piper.profile) as arm,
        pytest.raises(UnsafeMotionError, match="moved while it was being enabled"),
    ):
        arm.enable()


@pytest.mark.filterwarnings("ignore:.*does not report valid joint limits")
def test_enable_times_out_if_motors_stay_off(create_piper_profile, monkeypatch):
    fake = create_folded_piper()
    monkeypatch.setattr(fake, "_handle_frame", lambda *_: None)
    monkeypatch.setattr("acot.robots.piper.POWER_TIMEOUT_SECONDS", 0.4)
    with (
        connect(create_piper_profile(fake)) as arm,
        pytest.raises(UnsafeMotionError, match="did not power on"),
    ):
        arm.enable()


def test_enable_rejects_arm_outside_range(piper):
    piper.sim.model.jnt_range[5] = [-3, 3]
    piper.sim.data.qpos[5] = piper.sim.data.ctrl[5] = 2.6
    with (
        connect(piper.profile) as arm,
        pytest.raises(UnsafeMotionError, match="joint6 is 29 degrees outside"),
    ):
        arm.enable()
    assert piper.get_received_ids() == set()


FAULTS = {
    "collision occurred": lambda fake: setattr(fake, "status", 7),
    "joint3 reports motor overheating": lambda fake: fake.fault_bits.__setitem__(2, 0b10),
    "joint1 reports a stall": lambda fake: fake.fault_bits.__setitem__(0, 0x80),
    "gripper reports overcurrent": lambda fake: fake.fault_bits.__setitem__(6, 0b100),
    "joint2 does not respond": lambda fake: setattr(fake, "errors", 0x0002),
    "joint2 exceeds its limit": lambda fake: setattr(fake, "errors", 0x0200),
    "no power in joint6": lambda fake: fake.powered.__setitem__(5, False),
    "another mode: teaching": lambda fake: setattr(fake, "mode", 2),
    "has sent no feedback": lambda fake: fake.suppressed_ids.update(FEEDBACK_IDS),
    "no feedback for 0.25 s": lambda fake: fake.suppressed_ids.add(0x2A6),  # Hidden by the SDK
    "A leader arm": lambda fake: setattr(fake, "leader_pose", HOME),
}


@pytest.mark.parametrize("message", FAULTS)
def test_fault_on_one_arm_holds_both_arms(message, create_piper_profile, device_clock):
    left, right = FakePiper(), FakePiper()
    with connect(create_piper_profile(left, right)) as arm:
        arm.enable()
        arm.send(np.tile(HOME + JOINT1_OFFSET, 2))
        device_clock.sleep(0.05)
        FAULTS[message](right)
        right.received_frames.clear()
        left.sim.data.qfrc_applied[0] = -8  # An external torque keeps the joint far from its target.
        device_clock.sleep(0.3)
        with pytest.raises(UnsafeMotionError, match=f"{right.port}: .*{message}"):
            arm.state()
        with pytest.raises(UnsafeMotionError, match="last reading"):
            arm.send(np.tile(HOME + JOINT1_OFFSET, 2))
        assert left.get_received_ids() <= MOTION_IDS
        assert left.target[0] / WIRE_SCALE[0] < 0.15
    assert all(left.powered)
    # No mode or power command is sent, and no stale pose.
    assert right.get_received_ids() == (set() if right.suppressed_ids else {0x155, 0x156, 0x157})


@pytest.mark.parametrize("message", ["collision occurred", "another mode: teaching", "A leader arm"])
def test_enable_rejects_both_arms_if_one_has_fault(message, create_piper_profile):
    left, right = create_folded_piper(), FakePiper()
    FAULTS[message](right)
    with connect(create_piper_profile(left, right)) as arm, pytest.raises(UnsafeMotionError, match=message):
        arm.enable()
    assert left.get_received_ids() == right.get_received_ids() == set()


def test_send_failure_holds_other_arm(create_piper_profile, monkeypatch):
    left, right = FakePiper(), FakePiper()
    with connect(create_piper_profile(left, right)) as arm:
        arm.enable()

        def raise_buffer_full(*_):
            raise can.CanOperationError("Transmit buffer full")

        monkeypatch.setattr(arm.drivers[1].sdk.GetCanBus().send_bus, "send", raise_buffer_full)
        with pytest.raises(UnsafeMotionError, match="could not be sent"):
            arm.send(np.tile(HOME + JOINT1_OFFSET, 2))
        left.advance_time(0)
        assert np.allclose(left.target / WIRE_SCALE, HOME, atol=0.01)


def test_hold_is_idempotent_with_unresponsive_arm(create_piper_profile, device_clock):
    left, right = FakePiper(), FakePiper()
    with connect(create_piper_profile(left, right)) as arm:
        arm.enable()
        arm.send(np.tile(HOME, 2))
        right.suppressed_ids.update(FEEDBACK_IDS)
        left.sim.data.qfrc_applied[1] = 4  # An external torque
        device_clock.sleep(0.3)
        arm.hold()
        device_clock.sleep(0.3)
        held_target = left.target.copy()
    left.advance_time(0)
    assert (left.target == held_target).all()


def test_pause_keeps_gripper_target_on_compliant_object(piper, device_clock):
    piper.sim.model.jnt_range[6:8, 0], piper.target[6] = 0.015, 0  # Gripped before this connection
    device_clock.sleep(0.5)
    with connect(piper.profile) as arm:
        env, guard = enable_arm(arm, device_clock)
        target, ticks = guard.last_command + JOINT1_OFFSET, iter(range(5))
        piper.sim.model.jnt_range[6:8, 0] = 0.012
        assert not move_to_pose(env, target, lambda: next(ticks, None) is None, guard)
        assert move_to_pose(env, target, guard=guard)
    assert piper.target[6] == 0


def test_gripper_target_persists_across_hold_and_reconnect(piper, device_clock):
    piper.sim.model.jnt_range[6:8, 0] = 0.015  # Simulates an object 30 mm wide.
    with connect(piper.profile) as arm:
        arm.enable()
        arm.send(np.append(HOME[:6], 0))
        device_clock.sleep(0.5)
        assert arm.state()[6] > 0.025
    with connect(piper.profile) as arm:
        arm.enable()
        assert move_to_pose(RateLimitedArm(arm, "", device_clock), arm.state() + JOINT1_OFFSET)
        assert piper.target[6] == 0
        arm.send(HOME + JOINT1_OFFSET)
    assert piper.get_received_ids() <= MOTION_IDS
    assert piper.target[6] == 70_000


@pytest.mark.filterwarnings("ignore:A command exceeds")
def test_send_rejects_or_clips_unsafe_commands(piper, device_clock):
    rng, rejected_count = np.random.default_rng(0), 0
    low, high = simulated_piper.LIMITS.low * WIRE_SCALE, simulated_piper.LIMITS.high * WIRE_SCALE
    with connect(piper.profile) as arm:
        arm.enable()
        for _ in range(100):
            command = arm.state() + rng.normal(size=7) * rng.choice([0.2, 5, 1e30, np.nan, np.inf])
            try:
                arm.send(command)
            except UnsafeMotionError:
                rejected_count += 1
            piper.advance_time(0)
            assert (low - 1 <= piper.target).all() and (piper.target <= high + 1).all()
            assert np.abs(piper.target / WIRE_SCALE - piper.sim.state())[:6].max() < np.radians(66)
            device_clock.sleep(0.03)
    assert 50 < rejected_count < 95


@pytest.mark.parametrize("method_name", ["ResetPiper", "DisableArm"])
def test_fake_piper_falls_without_power(method_name, piper, device_clock):
    with connect(piper.profile) as arm:
        getattr(arm.drivers[0].sdk, method_name)()
        device_clock.sleep(1)
    assert np.abs(piper.sim.state() - HOME).max() > 0.3


@pytest.mark.parametrize(
    ("suppressed_ids", "leader_pose", "message"),
    [
        (FEEDBACK_IDS, None, "no arm responds"),
        (FEEDBACK_IDS, HOME, "only a leader"),
        ([0x2A8], None, "its gripper"),
    ],
)
def test_connect_describes_missing_feedback(suppressed_ids, leader_pose, message, piper):
    piper.suppressed_ids, piper.leader_pose = set(suppressed_ids), leader_pose
    with pytest.raises(AcotError, match=message), connect(piper.profile):
        pass


def test_connect_suggests_link_up_command(piper, monkeypatch):
    def raise_no_device(**_):
        raise OSError(19, "No such device")

    with connect(piper.profile):  # The SDK caches a bus under this name.
        pass
    monkeypatch.setattr(can.interface, "Bus", raise_no_device)
    with pytest.raises(AcotError, match=f"ip link set {piper.port} up type can"), connect(piper.profile):
        pass


def test_port_lock_allows_one_process(piper):
    lock = FileLock(get_cache_directory() / f"ports/{piper.port}.lock")  # Simulates another process.
    with lock, connect(piper.profile) as arm, pytest.raises(AcotError, match="another acot process controls"):
        arm.enable()
    assert piper.get_received_ids() == set()
    with connect(piper.profile) as arm:
        arm.enable()
        with pytest.raises(Timeout):
            lock.acquire(blocking=False)


def test_connect_reads_limits_from_arm(create_piper_profile, cli):
    wide, standard = FakePiper(), FakePiper()
    wide.joint_limits[3:], wide.gripper_opening = [(-89, 89), (-89.5, 89), (-170, 170)], 100
    with connect(
        create_piper_profile(wide, standard, settings='joint_unit = "deg"\ngripper_unit = "mm"')
    ) as arm:
        assert arm.limits.low.reshape(2, 7).tolist() == [
            [-150, 0, -170, -89, -89.5, -170, 0],
            [-150, 0, -170, -100, -70, -120, 0],
        ]
        assert arm.limits.high.tolist() == [150, 180, 0, 89, 89, 170, 100, 150, 180, 0, 100, 70, 120, 70]
        arm.enable()
        command = arm.state()
        command[[4, 6, 13]] = 85, 100, 100
        with pytest.warns(match="is clipped"):
            arm.send(command)
        assert wide.get_received_ids() and standard.get_received_ids()
        assert np.allclose([wide.target[4], wide.target[6], standard.target[6]], [85_000, 100_000, 70_000])
    assert (
        "high [150.0, 180.0, 0.0, 89.0, 89.0, 170.0, 100.0]" in cli("robot", "check", "--robot", "agilex").out
    )


def test_profile_limits_are_intersected_with_arm_limits(piper):
    piper.joint_limits[3:5] = [(-89, 89), (-89, 89)]
    with piper.profile.file.open("a") as file:
        file.write("high = [90, 180, 0, 100, 89, 120, 70]")
    with pytest.warns(match="joint4 at 100, .* is 89"), connect(find_profile("agilex")) as arm:
        assert np.allclose(np.degrees(arm.limits.high[:6]), [90, 180, 0, 89, 89, 120])
    piper.joint_limits[4] = (-10, 10)
    with (
        pytest.raises(AcotError, match=r"home .* joint5 at 14, outside the arm's reported"),
        connect(piper.profile),
    ):
        pass


@pytest.mark.parametrize("has_reply", [False, True])
def test_standard_limits_apply_without_valid_reply(has_reply, create_piper_profile):
    fake = FakePiper()
    fake.joint_limits[5], fake.gripper_opening = (0, 0), 0
    fake.suppressed_ids = set() if has_reply else {0x473, 0x47E}
    profile = create_piper_profile(fake, settings="gripper_opening = 100")
    with pytest.warns(match="standard Piper's limits apply"), connect(profile) as arm:
        assert np.allclose(arm.limits.high, [*simulated_piper.LIMITS.high[:6], 0.1])


def test_gripper_fraction_does_not_depend_on_reported_opening(create_piper_profile):
    fake = FakePiper()
    fake.gripper_opening = 100
    profile = create_piper_profile(fake, settings='gripper_unit = "fraction"')
    with pytest.warns(match="100 mm gripper, but gripper_opening is 70"), connect(profile) as arm:
        assert np.allclose([arm.state()[6], arm.limits.high[6]], 1, atol=0.01)


@pytest.mark.parametrize("is_recording", [True, False])
def test_arm_is_not_enabled_after_leader_until_power_cycle(is_recording, piper):
    piper.leader_pose = HOME
    with connect(piper.profile, with_leader=is_recording):
        pass
    assert piper.get_received_ids() == set() and not piper.queries
    piper.leader_pose = None
    for powered, mode in ((True, 1), (True, 0), (False, 1)):  # None of these follows a power cycle.
        piper.powered, piper.mode = [powered] * 7, mode
        with (
            connect(piper.profile) as arm,
            pytest.raises(UnsafeMotionError, match=r"high-follow.*switch it off"),
        ):
            arm.enable()
    assert piper.get_received_ids() == set()
    piper.simulate_power_cycle()
    for _ in range(2):  # The second connection starts with the motors on.
        with connect(piper.profile) as arm:
            arm.enable()
    assert all(piper.powered) and 0x150 not in piper.get_received_ids()


def test_connect_suggests_installing_missing_sdk(piper, monkeypatch):
    monkeypatch.setitem(sys.modules, "piper_sdk", None)
    with pytest.raises(AcotError, match=r'pip install "\.\[piper\]"'), connect(piper.profile):
        pass
