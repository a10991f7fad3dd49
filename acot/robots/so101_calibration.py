"""SO-101 calibration: LeRobot's file format, the servo registers, and the measurement procedure."""

import itertools
import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from acot.errors import ConfigError, RobotError
from acot.robots import feetech
from acot.robots.feetech import TICKS_PER_TURN, ServoBus
from acot.utils.filesystem import expand_user, write_text

MOTOR_NAMES = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
SERVO_IDS = tuple(range(1, len(MOTOR_NAMES) + 1))
CENTER_TICK = (TICKS_PER_TURN - 1) // 2
MIN_RANGE_TICKS = 512  # 45 degrees. Every joint's range is much larger.
MAX_RANGE_TICKS = 0.9 * TICKS_PER_TURN  # Only a joint whose encoder wrapped around covers more.
CONTINUOUS_JOINT = "wrist_roll"
MULTI_TURN = 1 << 4  # The bit of the PHASE register that makes positions count beyond one turn
MAX_FILE_BYTES = 100_000
CALIBRATION_REGISTERS = {
    "homing_offset": feetech.OFFSET,
    "range_min": feetech.MIN_POSITION,
    "range_max": feetech.MAX_POSITION,
}
EncoderTick = Annotated[int, Field(ge=0, lt=TICKS_PER_TURN)]


class MotorCalibration(BaseModel):
    id: int
    drive_mode: Literal[0, 1] = 0  # 1 inverts the joint in software. The servo does not store it.
    homing_offset: Annotated[int, Field(ge=-CENTER_TICK, le=CENTER_TICK)]  # The servo applies it itself.
    range_min: EncoderTick
    range_max: EncoderTick


Calibration = dict[str, MotorCalibration]


def find_calibration_file(profile_file: Path, name: str, *, is_leader: bool) -> Path:
    """`name` is a .json file, relative to the profile, or a LeRobot calibration ID."""
    if name.lower().endswith(".json"):
        return profile_file.parent / expand_user(name)
    from huggingface_hub.constants import HF_HOME

    home = os.environ.get("HF_LEROBOT_HOME") or Path(HF_HOME, "lerobot")
    root = expand_user(os.environ.get("HF_LEROBOT_CALIBRATION") or Path(home, "calibration"))
    group, role = ("teleoperators", "leader") if is_leader else ("robots", "follower")
    files = [root / group / f"{model}_{role}" / f"{name}.json" for model in ("so", "so101", "so100")]
    return next(filter(Path.is_file, files), files[0])  # Older LeRobot has one directory per model.


def read_calibration(file: Path, calibrate_command: str) -> Calibration:
    if not file.is_file() or file.stat().st_size > MAX_FILE_BYTES:
        raise ConfigError(
            f"{file}: no such calibration. Set its name in the profile, or run: {calibrate_command}"
        )
    try:
        calibration = TypeAdapter(Calibration).validate_json(file.read_text("utf-8-sig", errors="replace"))
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = f"{'.'.join(map(str, first_error['loc']))} {first_error['msg']}".strip()
        raise ConfigError(
            f"{file}: not a calibration in LeRobot's format ({cause}). Run: {calibrate_command}"
        ) from None
    if {name: motor.id for name, motor in calibration.items()} != dict(
        zip(MOTOR_NAMES, SERVO_IDS, strict=True)
    ):
        raise ConfigError(
            f"{file}: it must list {', '.join(MOTOR_NAMES)}, with the ids 1 to 6. Run: {calibrate_command}"
        )
    if range_errors := _describe_range_errors(calibration):
        raise ConfigError(f"{file}: {range_errors} Run: {calibrate_command}")
    return {name: calibration[name] for name in MOTOR_NAMES}


def copy_drive_modes(file: Path, calibration: Calibration) -> None:
    """Copy each `drive_mode` of an existing `file` into `calibration`, because it cannot be measured."""
    with suppress(OSError, ValueError, LookupError, TypeError):  # No earlier file, or a corrupt one
        previous = json.loads(file.read_bytes())
        for name, motor in calibration.items():
            motor.drive_mode = 1 if previous[name]["drive_mode"] == 1 else 0


def write_calibration(file: Path, calibration: Calibration) -> None:
    """An existing file is backed up as `file`.N, because datasets and policies depend on it."""
    if file.exists():
        names = (file.with_name(f"{file.name}.{backup_index}") for backup_index in itertools.count(1))
        shutil.copy(file, next(name for name in names if not name.exists()))
    write_text(file, json.dumps({name: motor.model_dump() for name, motor in calibration.items()}, indent=4))


def open_servo_bus(port: str) -> ServoBus:
    bus = ServoBus(port, SERVO_IDS)
    try:
        if set(bus.read(feetech.MODEL)[0]) != {feetech.STS3215}:
            raise RobotError(f"{port}: the servos are not all STS3215, so this is not an SO-100 or SO-101.")
    except BaseException:
        bus.close()
        raise
    return bus


def read_servo_calibration(bus: ServoBus) -> Calibration:
    columns = zip(MOTOR_NAMES, SERVO_IDS, *bus.read(*CALIBRATION_REGISTERS.values()), strict=True)
    return {
        name: MotorCalibration.model_construct(
            id=servo_id, **dict(zip(CALIBRATION_REGISTERS, values, strict=True))
        )
        for name, servo_id, *values in columns
    }


def matches_servo_calibration(bus: ServoBus, calibration: Calibration) -> bool:
    expected = {name: motor.model_copy(update={"drive_mode": 0}) for name, motor in calibration.items()}
    return read_servo_calibration(bus) == expected and not any(bus.read(feetech.MODE)[0])


def disable_multi_turn(bus: ServoBus) -> None:
    phases = zip(SERVO_IDS, bus.read(feetech.PHASE)[0], strict=True)
    bus.write_eeprom(feetech.PHASE, {servo_id: phase & ~MULTI_TURN for servo_id, phase in phases})


def write_servo_calibration(bus: ServoBus, calibration: Calibration) -> None:
    """Disables the torque first, because a powered servo would jump when its offset changes."""
    for servo_id in SERVO_IDS:
        bus.write(servo_id, feetech.TORQUE, 0)
    bus.write_eeprom(feetech.MODE, dict.fromkeys(SERVO_IDS, 0))
    disable_multi_turn(bus)
    for key, register in CALIBRATION_REGISTERS.items():
        bus.write_eeprom(register, {motor.id: getattr(motor, key) for motor in calibration.values()})


def measure_calibration(
    bus: ServoBus, wait_until_centered: Callable[[], object], should_continue: Callable[[np.ndarray], bool]
) -> Calibration:
    """Calibrate as LeRobot does. On failure, the servos' previous calibration is restored.

    `wait_until_centered` returns once every joint is in the middle of its range. `should_continue` receives
    the degrees that each joint has covered so far.
    """
    previous_calibration = read_servo_calibration(bus)
    try:
        write_servo_calibration(bus, _create_full_range_calibration([0] * len(MOTOR_NAMES)))
        wait_until_centered()
        center_ticks = np.array(bus.read(feetech.POSITION)[0])
        offsets = np.clip(center_ticks - CENTER_TICK, -CENTER_TICK, CENTER_TICK).tolist()
        write_servo_calibration(bus, calibration := _create_full_range_calibration(offsets))
        low = high = np.array(bus.read(feetech.POSITION)[0])
        while should_continue((high - low) * 360 / (TICKS_PER_TURN - 1)):
            ticks = bus.read(feetech.POSITION)[0]
            low, high = np.minimum(low, ticks), np.maximum(high, ticks)
        for name, range_min, range_max in zip(MOTOR_NAMES, low.tolist(), high.tolist(), strict=True):
            if name != CONTINUOUS_JOINT:
                calibration[name].range_min, calibration[name].range_max = range_min, range_max
        if range_errors := _describe_range_errors(calibration):
            raise RobotError(f"The calibration is invalid: {range_errors} Calibrate again.")
        write_servo_calibration(bus, calibration)
    except BaseException:
        write_servo_calibration(bus, previous_calibration)
        raise
    return calibration


def _create_full_range_calibration(offsets: list[int]) -> Calibration:
    return {
        name: MotorCalibration(id=servo_id, homing_offset=offset, range_min=0, range_max=TICKS_PER_TURN - 1)
        for name, servo_id, offset in zip(MOTOR_NAMES, SERVO_IDS, offsets, strict=True)
    }


def _describe_range_errors(calibration: Calibration) -> str:
    """Validates both measured and stored calibrations. Empty if every range is valid."""
    errors = []
    for name, motor in calibration.items():
        range_ticks, ticks = (
            motor.range_max - motor.range_min,
            f"ticks {motor.range_min} to {motor.range_max}",
        )
        if range_ticks < MIN_RANGE_TICKS:
            errors.append(f"the range of {name} is under 45 degrees ({ticks}), so it must reach both ends")
        elif name != CONTINUOUS_JOINT and range_ticks > MAX_RANGE_TICKS:
            errors.append(
                f"the encoder of {name} wrapped around ({ticks}), so it must start in the middle of its range"
            )
    return f"{'; '.join(errors)}." if errors else ""
