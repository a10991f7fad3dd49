"""The serial protocol of Feetech's STS3215 servos."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import serial

from acot.control.guards import UnsafeMotionError
from acot.errors import RobotError

BAUD_RATE, TIMEOUT_SECONDS, MAX_ATTEMPTS = 1_000_000, 0.05, 3
BROADCAST_ID = 0xFE
PING, WRITE, SYNC_READ, SYNC_WRITE = 0x01, 0x03, 0x82, 0x83
STS3215, TICKS_PER_TURN = 777, 4096


class Register(NamedTuple):
    address: int
    size: int = 1
    sign_bit: int | None = None  # For sign-magnitude encoding

    def encode(self, value: int) -> bytes:
        if value < 0 and self.sign_bit is not None:
            value = -value | 1 << self.sign_bit
        return value.to_bytes(self.size, "little")

    def decode(self, data: bytes) -> int:
        value = int.from_bytes(data[: self.size], "little")
        if self.sign_bit is not None and value >> self.sign_bit & 1:
            return -(value & (1 << self.sign_bit) - 1)
        return value


MODEL, RETURN_DELAY, MIN_POSITION, MAX_POSITION = Register(3, 2), Register(7), Register(9, 2), Register(11, 2)
MAX_TORQUE, PHASE, MAX_CURRENT = Register(16, 2), Register(18), Register(28, 2)
P_GAIN, D_GAIN, I_GAIN = Register(21), Register(22), Register(23)
OFFSET, MODE, OVERLOAD_TORQUE = Register(31, 2, 11), Register(33), Register(36)
TORQUE, ACCELERATION, GOAL, LOCK = Register(40), Register(41), Register(42, 2, 15), Register(55)
POSITION, STATUS, MAX_ACCELERATION = Register(56, 2, 15), Register(65), Register(85)


def build_packet(servo_id: int, operation: int, parameters: bytes = b"") -> bytes:
    body = bytes([servo_id, len(parameters) + 2, operation]) + parameters
    return b"\xff\xff" + body + bytes([~sum(body) & 0xFF])


class ServoBus:
    """Every read queries the servos, so no value is stale."""

    def __init__(self, port: str, servo_ids: Sequence[int]) -> None:
        self.port, self.servo_ids = port, servo_ids
        try:
            self._serial = serial.Serial(
                port, BAUD_RATE, timeout=TIMEOUT_SECONDS, write_timeout=TIMEOUT_SECONDS, exclusive=True
            )
        except (OSError, ValueError) as error:
            raise RobotError(
                f"{port}: the port cannot be opened ({getattr(error, 'strerror', None) or error}). "
                "Plug the arm in, close other programs that use it, and on Linux join the group dialout. "
                "`acot robot check` lists the ports."
            ) from None

    def read(self, *registers: Register) -> list[list[int]]:
        """Values [registers][servos], from one request."""
        start_address = min(register.address for register in registers)
        byte_count = max(register.address + register.size for register in registers) - start_address
        request = build_packet(BROADCAST_ID, SYNC_READ, bytes([start_address, byte_count, *self.servo_ids]))
        payloads = self._query_servos(request, self.servo_ids, byte_count)
        return [
            [register.decode(payload[register.address - start_address :]) for payload in payloads]
            for register in registers
        ]

    def write(self, servo_id: int, register: Register, value: int) -> None:
        request = build_packet(servo_id, WRITE, bytes([register.address]) + register.encode(value))
        self._query_servos(request, [servo_id], 0)

    def sync_write(self, register: Register, values: Mapping[int, int]) -> None:
        """Write `values`, keyed by servo ID, in one packet that is not acknowledged."""
        entries = b"".join(bytes([servo_id]) + register.encode(value) for servo_id, value in values.items())
        request = build_packet(BROADCAST_ID, SYNC_WRITE, bytes([register.address, register.size]) + entries)
        self._send_and_receive(request, 0)

    def write_eeprom(self, register: Register, values: Mapping[int, int]) -> None:
        """Persist `values`, keyed by servo ID. Unchanged values are skipped, because EEPROM wears out."""
        current_values = dict(zip(self.servo_ids, self.read(register)[0], strict=True))
        for servo_id, value in values.items():
            if current_values[servo_id] != value:
                for target, content in ((LOCK, 0), (register, value), (LOCK, 1)):
                    self.write(servo_id, target, content)

    def close(self) -> None:
        self._serial.close()

    def _query_servos(self, request: bytes, servo_ids: Sequence[int], byte_count: int) -> list[bytes]:
        """Each servo's payload of `byte_count` bytes. Retries, because motor noise can corrupt a packet."""
        reply_size = byte_count + 6
        for _ in range(MAX_ATTEMPTS):
            received = self._send_and_receive(request, reply_size * len(servo_ids))
            replies = [
                received[reply_size * index : reply_size * (index + 1)] for index in range(len(servo_ids))
            ]
            unresponsive_ids = [
                servo_id
                for servo_id, reply in zip(servo_ids, replies, strict=True)
                if len(reply) < reply_size or reply != build_packet(servo_id, reply[4], reply[5:-1])
            ]
            if not unresponsive_ids:
                return [reply[5:-1] for reply in replies]
        cause = (
            f"servo {unresponsive_ids[0]} does not respond"
            if received or len(servo_ids) == 1
            else "no servo responds"
        )
        raise UnsafeMotionError(f"{self.port}: {cause}. Check the arm's power supply and its cables.")

    def _send_and_receive(self, request: bytes, byte_count: int) -> bytes:
        try:
            self._serial.read(self._serial.in_waiting)  # Discard late replies to earlier requests.
            self._serial.write(request)
            return bytes(self._serial.read(byte_count))
        except OSError:
            raise UnsafeMotionError(f"{self.port}: the port is disconnected. Check the USB cable.") from None
