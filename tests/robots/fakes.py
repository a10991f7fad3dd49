"""Fake hardware that implements the wire protocols. It verifies encodings, not the firmware's behavior.

Each fake has `advance_time(seconds)`, which a `DeviceClock` calls as its simulated time passes.
"""

import itertools
import os
import pty
import select
import struct
import threading
import tty
from types import SimpleNamespace

import can
import mujoco
import numpy as np

from acot.control.clock import SimulatedClock
from acot.envs.piper import ACTUATOR_SCALE, SimulatedPiper

CHANNEL_COUNTER = itertools.count()  # Channel names must be unique: the SDK caches one bus per name.
WIRE_SCALE = np.array([180_000 / np.pi] * 6 + [1e6])  # CAN protocol units per radian and per meter


class DeviceClock(SimulatedClock):
    """A simulated clock that advances its devices during `sleep`."""

    def __init__(self, *devices):
        super().__init__()
        self.devices = list(devices)

    def sleep(self, seconds):
        if seconds > 0:
            super().sleep(seconds)
            for device in self.devices:
                device.advance_time(seconds)

    def close(self):
        for device in self.devices:
            device.close()


class FakePiper:
    """A Piper on python-can's virtual bus, with the joints and cameras of a simulated one.

    It retains its last target, and moves to it as soon as it is powered. Unpowered, it falls.
    """

    def __init__(self, sim=None, *, powered=True):
        self.sim = sim or SimulatedPiper()
        self.port = f"fake{os.getpid()}-{next(CHANNEL_COUNTER)}"
        self.bus = can.Bus(self.port, interface="virtual")
        self.received_frames = []  # Each frame's id and payload
        self.queries = []  # Parameter query frames, which `received_frames` excludes
        self.joint_limits = [(-150, 150), (0, 180), (-170, 0), (-100, 100), (-70, 70), (-120, 120)]
        self.gripper_opening = 70
        self.target = self.sim.state() * WIRE_SCALE
        self.mode = self.status = self.errors = 0
        self.speed = 100  # Percent
        self.powered, self.fault_bits = [powered] * 7, [0] * 7
        self.suppressed_ids = set()  # CAN IDs that it does not send
        self.ignores_unpowered_targets = False  # If set, it keeps its previous target.
        self.leader_pose = None  # A pose that a leader arm on this bus commands
        model = self.sim.model
        self._powered_parameters = (
            model.actuator_gainprm.copy(),
            model.actuator_biasprm.copy(),
            model.body_gravcomp.copy(),
        )
        self._pending_seconds = 0.0

    def advance_time(self, seconds):
        while frame := self.bus.recv(0):
            message = frame.arbitration_id, bytes(frame.data)
            (self.queries if frame.arbitration_id in (0x472, 0x477) else self.received_frames).append(message)
            self._handle_frame(*message)
        if self.leader_pose is not None:
            raw_pose = np.rint(self.leader_pose * WIRE_SCALE).astype(int)
            frames = {
                0x155 + pair: struct.pack(">ii", *raw_pose[2 * pair : 2 * pair + 2]) for pair in range(3)
            }
            frames |= {0x151: bytes([1, 1, 100, 0xAD, 0, 0, 0, 0])}
            for frame in (frames | {0x159: struct.pack(">iHBB", raw_pose[6], 1000, 1, 0)}).items():
                self._send_frame(*frame)
                self._handle_frame(*frame)
        self._step_physics(seconds)
        self._send_feedback()

    def get_received_ids(self):
        self.advance_time(0)
        return {frame_id for frame_id, _ in self.received_frames}

    def create_camera(self, name):
        return SimpleNamespace(
            read_latest=lambda: self.sim.render(name, self.sim.image_size), close=lambda: None
        )

    def simulate_power_cycle(self):
        self.powered, self.mode, self.leader_pose = [False] * 7, 0, None

    def close(self):
        self.bus.shutdown()

    def _handle_frame(self, frame_id, data):
        if frame_id == 0x471:
            self.powered[:6] = [data[1] == 2] * 6
        elif frame_id == 0x150 and data[0]:  # An emergency stop or a reset
            self.powered, self.mode, self.status = [False] * 7, 0, int(data[0] == 1)
        elif frame_id == 0x472 and data[1] == 1:
            low, high = self.joint_limits[data[0] - 1]
            self._send_frame(0x473, struct.pack(">BhhHx", data[0], round(high * 10), round(low * 10), 300))
        elif frame_id == 0x477 and data[0] == 4:
            self._send_frame(0x47E, struct.pack("3B5x", 100, self.gripper_opening, 1))
        elif frame_id == 0x151:
            self.mode, self.speed = data[0], data[2]
        elif 0x155 <= frame_id <= 0x157 and (all(self.powered[:6]) or not self.ignores_unpowered_targets):
            joint_index = 2 * (frame_id - 0x155)
            self.target[joint_index : joint_index + 2] = struct.unpack(">ii", data)
        elif frame_id == 0x159:
            self.target[6], self.powered[6] = struct.unpack(">i", data[:4])[0], bool(data[6] & 1)

    def _step_physics(self, seconds):
        model, data, (gain, bias, gravity_compensation) = (
            self.sim.model,
            self.sim.data,
            self._powered_parameters,
        )
        power = np.array(self.powered)[:, None]
        model.actuator_gainprm[:], model.actuator_biasprm[:] = gain * power, bias * power
        model.body_gravcomp[:] = gravity_compensation * all(self.powered[:6])
        max_delta = np.append(np.full(6, 3.0 * self.speed / 100 * seconds * (self.mode == 1)), 1)
        data.ctrl[:] += np.clip(self.target / WIRE_SCALE * ACTUATOR_SCALE - data.ctrl, -max_delta, max_delta)
        data.ctrl[:] = np.where(self.powered, data.ctrl, data.qpos[:7])
        self._pending_seconds += seconds
        if step_count := round(self._pending_seconds / model.opt.timestep):
            self._pending_seconds -= step_count * model.opt.timestep
            mujoco.mj_step(model, data, step_count)
            mujoco.mj_forward(model, data)

    def _send_feedback(self):
        raw_pose = np.rint(self.sim.state() * WIRE_SCALE).astype(int)
        codes = [
            bits | is_powered << 6 for bits, is_powered in zip(self.fault_bits, self.powered, strict=True)
        ]
        self._send_frame(0x2A1, struct.pack(">6BH", self.mode, self.status, 1, 0, 0, 0, self.errors))
        for pair in range(3):
            self._send_frame(0x2A5 + pair, struct.pack(">ii", *raw_pose[2 * pair : 2 * pair + 2]))
        self._send_frame(0x2A8, struct.pack(">ihBx", raw_pose[6], 0, codes[6]))
        for motor in range(6):
            self._send_frame(0x261 + motor, struct.pack(">HhbBH", 240, 35, 30, codes[motor], 0))

    def _send_frame(self, frame_id, data):
        if frame_id not in self.suppressed_ids:
            self.bus.send(can.Message(arbitration_id=frame_id, data=data, is_extended_id=False))


class FakeServos:
    """Six STS3215 on a pty. A powered servo reaches its goal immediately, and a goal enables its torque."""

    def __init__(self, calibration=None, angles=(2047,) * 6):
        self._controller_fd, self._device_fd = pty.openpty()
        tty.setraw(self._device_fd)
        self.port = os.ttyname(self._device_fd)
        self.angles = list(angles)  # Encoder ticks, before the homing offset
        self.memory = [bytearray(96) for _ in range(6)]
        self.turn_counts = [0] * 6  # Counted only with bit 4 of the phase set
        self.received_packets, self.unresponsive_ids, self.corrupt_reply_count = [], set(), 0
        for index, motor in enumerate(calibration.values() if calibration else [{}] * 6):
            offset = motor.get("homing_offset", 0)
            stored = {3: 777, 9: motor.get("range_min", 0), 11: motor.get("range_max", 4095), 55: 1}
            for address, value in (stored | {31: abs(offset) | (offset < 0) << 11}).items():
                struct.pack_into("<H", self.memory[index], address, value)
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._serve_requests, daemon=True)
        self._thread.start()

    def read_word(self, index, address):
        return struct.unpack_from("<H", self.memory[index], address)[0]

    def get_offset(self, index):
        stored = self.read_word(index, 31)
        return -(stored & 0x7FF) if stored & 0x800 else stored

    def get_ticks(self):
        return [(angle - self.get_offset(index)) % 4096 for index, angle in enumerate(self.angles)]

    def set_ticks(self, ticks):
        """Move the joints by hand."""
        self.angles = [(tick + self.get_offset(index)) % 4096 for index, tick in enumerate(ticks)]

    def get_power_states(self):
        return [bool(memory[40]) for memory in self.memory]

    def advance_time(self, seconds):
        pass

    def close(self):
        if not self._stop_event.is_set():
            self._stop_event.set()
            self._thread.join()
            os.close(self._controller_fd)
            os.close(self._device_fd)

    def _serve_requests(self):
        pending = b""
        while not self._stop_event.is_set():
            if select.select([self._controller_fd], [], [], 0.01)[0]:
                pending += os.read(self._controller_fd, 4096)
            while len(pending) > 3 and len(pending) >= pending[3] + 4:
                request, pending = pending[: pending[3] + 4], pending[pending[3] + 4 :]
                self.received_packets.append(request)
                if request[:2] == b"\xff\xff" and sum(request[2:]) % 256 == 255:
                    os.write(self._controller_fd, self._handle_request(request[2], request[4], request[5:-1]))

    def _handle_request(self, servo_id, operation, body):
        if operation == 0x82:
            return b"".join(self._build_reply(requested_id, body[0], body[1]) for requested_id in body[2:])
        if operation == 0x83:
            for start in range(2, len(body), body[1] + 1):
                self._write_memory(body[start] - 1, body[0], body[start + 1 : start + 1 + body[1]])
            return b""
        if operation == 2:
            return self._build_reply(servo_id, *body)
        if operation == 3:
            self._write_memory(servo_id - 1, body[0], body[1:])
        return self._build_reply(servo_id, 0, 0)

    def _write_memory(self, index, address, data):
        memory = self.memory[index]
        if address >= 40 or not memory[55]:  # A write to locked EEPROM would not persist.
            memory[address : address + len(data)] = data
        memory[40] |= address == 42
        if memory[40]:
            self.angles[index] = (self.read_word(index, 42) + self.get_offset(index)) % 4096

    def _build_reply(self, servo_id, address, byte_count):
        if servo_id in self.unresponsive_ids:
            return b""
        memory = self.memory[servo_id - 1]
        position = self.get_ticks()[servo_id - 1] + 4096 * self.turn_counts[servo_id - 1] * bool(
            memory[18] & 0x10
        )
        struct.pack_into("<H", memory, 56, abs(position) | (position < 0) << 15)
        body = bytes([servo_id, byte_count + 2, memory[65]]) + memory[address : address + byte_count]
        self.corrupt_reply_count, is_corrupt = (
            max(0, self.corrupt_reply_count - 1),
            self.corrupt_reply_count > 0,
        )
        return b"\xff\xff" + body + bytes([(~sum(body) + is_corrupt) & 0xFF])
