"""The SO-100 and SO-101. A joint's calibrated range maps to [-100, 100], and the gripper's to [0, 100]."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from shlex import quote
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, model_validator
from serial.tools.list_ports import comports

from acot.config.fields import Name, Number
from acot.control.clock import Clock
from acot.errors import ConfigError, RobotError
from acot.robots import feetech
from acot.robots.base import ArmConfig, Driver, Profile
from acot.robots.so101_calibration import (
    MOTOR_NAMES,
    SERVO_IDS,
    disable_multi_turn,
    find_calibration_file,
    matches_servo_calibration,
    open_servo_bus,
    read_calibration,
)

FAULTS = {
    0: "a voltage error",
    1: "a sensor fault",
    2: "overheating",
    3: "overcurrent",
    5: "an overload",
}
OVERLOAD = 1 << 5  # Ignored for the gripper, where overload protection limits the grip force
# LeRobot's values, so that the arm responds as it did when its datasets were recorded
TUNING = {
    feetech.RETURN_DELAY: 0,
    feetech.P_GAIN: 16,
    feetech.I_GAIN: 0,
    feetech.D_GAIN: 32,
    feetech.MAX_ACCELERATION: 254,
    feetech.ACCELERATION: 254,
}
GRIPPER_TUNING = {feetech.MAX_TORQUE: 500, feetech.MAX_CURRENT: 250, feetech.OVERLOAD_TORQUE: 25}


class So101ArmConfig(ArmConfig):
    """An `[[arms]]` table of an SO-101."""

    calibration: Name = "follower"
    """The arm's calibration ID in LeRobot, or a .json file relative to the profile."""
    leader_port: Name | None = None
    """The serial port of the leader arm, for recording and teleoperation."""
    leader_calibration: Name = "leader"
    """The leader's calibration ID in LeRobot, or a .json file relative to the profile."""
    home: list[Number] = Field([0, -90, 90, 50, 0, 5])
    """The pose in which a trial starts: five joints from -100 to 100, then the gripper from 0 to 100."""
    rest: list[Number] = Field([0, -97, 97, 60, 0])
    """The five joint positions, from -100 to 100, at which `acot robot park` powers off."""


class So101Profile(Profile):
    """The profile for `robot = "so101"`."""

    joints = tuple(f"{motor}.pos" for motor in MOTOR_NAMES)
    pose_units = "-100 to 100 over each joint's range, and the gripper in 0 to 100"
    has_direct_leader = False

    robot_type: str = "so_follower"
    """The robot's name in the training data; the default also matches so100, so101_follower and similar."""
    joint_unit: Literal["deg", "percent"] = "deg"
    """The policy's unit for the joints: `deg` for LeRobot's use_degrees=true, `percent` for -100 to 100."""
    joint_speed: Annotated[Number, Field(ge=1, le=270)] = 150
    """The joints' speed limit, in degrees per second."""
    gripper_speed: Annotated[Number, Field(ge=1, le=300)] = 200
    """The gripper's speed limit, in percent of its range per second."""
    arms: Annotated[Sequence[So101ArmConfig], Field(min_length=1, max_length=2)]
    """One `[[arms]]` table per arm, the left arm first."""

    def get_policy_units(self) -> tuple[str, str]:
        return self.joint_unit, "percent"

    def get_travel(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array([-100.0] * 5 + [0]), np.full(6, 100.0)

    def open_driver(self, arm: So101ArmConfig, clock: Clock, with_leader: bool) -> Driver:
        with ExitStack() as stack:
            leader = (
                stack.enter_context(closing(So101Driver(self, arm, is_leader=True))) if with_leader else None
            )
            follower = So101Driver(self, arm, leader_driver=leader)
            stack.pop_all()
        return follower

    @classmethod
    def list_ports(cls) -> list[str]:
        return [f"{port.device} ({port.description})" for port in sorted(comports()) if port.vid]

    def locate_arm(self, arm: So101ArmConfig, *, is_leader: bool) -> tuple[str, Path, str]:
        """The port of an arm or of its leader, its calibration file, and the command that writes it."""
        port, name = (arm.leader_port, arm.leader_calibration) if is_leader else (arm.port, arm.calibration)
        if port is None:
            raise ConfigError(f"{self.file}: the arm on {arm.port} has no leader. Set leader_port.")
        options = " --arm 2" * self.arms.index(arm) + " --leader" * is_leader
        command = f"acot robot calibrate --robot {quote(str(self.file))}{options}"
        return port, find_calibration_file(self.file, name, is_leader=is_leader), command

    @model_validator(mode="after")
    def _validate_unique_devices(self) -> "So101Profile":
        locations = [self.locate_arm(arm, is_leader=False) for arm in self.arms]
        locations += [self.locate_arm(arm, is_leader=True) for arm in self.arms if arm.leader_port]
        if min(len({port for port, *_ in locations}), len({file for _, file, _ in locations})) < len(
            locations
        ):
            raise ValueError(
                "each arm and each leader must have a different port and a different calibration"
            )
        return self


class So101Driver(Driver):
    def __init__(
        self,
        profile: So101Profile,
        arm: So101ArmConfig,
        *,
        is_leader: bool = False,
        leader_driver: "So101Driver | None" = None,
    ) -> None:
        self.leader_driver, self.is_enabled = leader_driver, False
        port, file, calibrate_command = profile.locate_arm(arm, is_leader=is_leader)
        with ExitStack() as stack:
            self.bus = stack.enter_context(closing(open_servo_bus(port)))
            calibration = read_calibration(file, calibrate_command)
            if not matches_servo_calibration(self.bus, calibration):
                raise RobotError(
                    f"{self.bus.port}: the servos do not match the calibration in {file}. If this is the "
                    f"correct arm, write the file to its servos: {calibrate_command} --restore"
                )
            if is_leader and any(self.bus.read(feetech.TORQUE)[0]):
                raise RobotError(f"{self.bus.port}: the leader's motors are on. Switch it off and on.")
            if is_leader:  # `enable` does this for a follower, but is never called for a leader.
                disable_multi_turn(self.bus)
            stack.pop_all()
        low, high = np.array([(motor.range_min, motor.range_max) for motor in calibration.values()], float).T
        signs = np.array([-1 if motor.drive_mode else 1 for motor in calibration.values()])
        self.zero_ticks = np.append((low + high)[:-1] / 2, low[-1] if signs[-1] > 0 else high[-1])
        self.ticks_per_unit = signs * (high - low) / np.array([200] * 5 + [100])  # Per profile unit
        # LeRobot's degrees ignore drive_mode.
        signed_degrees = self.ticks_per_unit[:-1] * 360 / (feetech.TICKS_PER_TURN - 1)
        self.degrees_per_unit = np.abs(signed_degrees)
        self.scale = np.append(signed_degrees if profile.joint_unit == "deg" else np.ones(5), 1)
        self.powered, self.statuses, self.turn_counts = ([0] * len(SERVO_IDS) for _ in range(3))

    def read_pose(self) -> np.ndarray:
        self.powered, counts, self.statuses = self.bus.read(feetech.TORQUE, feetech.POSITION, feetech.STATUS)
        self.statuses[-1] &= ~OVERLOAD
        self.turn_counts = [count // feetech.TICKS_PER_TURN for count in counts]  # 0 unless multi-turn
        return (np.mod(counts, feetech.TICKS_PER_TURN) - self.zero_ticks) / self.ticks_per_unit

    def get_faults(self) -> list[str]:
        faults = []
        for motor, powered, status, turn_count in zip(
            MOTOR_NAMES, self.powered, self.statuses, self.turn_counts, strict=True
        ):
            faults += [f"{motor} reports {fault}." for bit, fault in FAULTS.items() if status >> bit & 1]
            if self.is_enabled and not powered:
                faults.append(f"There is no power in {motor}.")
            if powered and turn_count:  # Any goal would be a full turn away.
                faults.append(f"{motor} reports a position outside 0 to {feetech.TICKS_PER_TURN - 1}.")
        return [*faults, "Support the arm, check its supply, and switch it off and on."] if faults else []

    def get_power_states(self) -> list[bool]:
        return list(map(bool, self.powered))

    def enable(self) -> None:
        self.read_pose()
        disable_multi_turn(self.bus)
        unpowered_ids = [
            servo_id for servo_id, powered in zip(SERVO_IDS, self.powered, strict=True) if not powered
        ]
        for tuning, servo_ids in (
            (TUNING, unpowered_ids),
            (GRIPPER_TUNING, set(unpowered_ids) & {SERVO_IDS[-1]}),
        ):
            for register, value in tuning.items():
                self.bus.write_eeprom(register, dict.fromkeys(servo_ids, value))
        ticks = dict(zip(SERVO_IDS, self.bus.read(feetech.POSITION)[0], strict=True))
        for servo_id in unpowered_ids:
            # Overwrite the stale goal, with an acknowledgment, before enabling the torque.
            self.bus.write(servo_id, feetech.GOAL, ticks[servo_id])
            self.bus.write(servo_id, feetech.TORQUE, 1)
        self.is_enabled = True

    def send_targets(self, joints: np.ndarray, gripper_target: float | None) -> None:
        pose = joints if gripper_target is None else np.append(joints, gripper_target)
        ticks = np.rint(pose * self.ticks_per_unit[: len(pose)] + self.zero_ticks[: len(pose)])
        # Writing a goal can enable a servo's torque, so unpowered servos are skipped.
        goals = zip(SERVO_IDS, ticks.astype(int).tolist(), self.powered, strict=False)
        self.bus.sync_write(feetech.GOAL, {servo_id: goal for servo_id, goal, powered in goals if powered})

    def read_leader(self) -> np.ndarray | None:
        if self.leader_driver is None:
            return None
        return self.leader_driver.read_pose() * self.leader_driver.scale

    def release(self) -> None:
        self.is_enabled = False
        for servo_id in SERVO_IDS:
            self.bus.write(servo_id, feetech.TORQUE, 0)

    def close(self) -> None:
        self.bus.close()
        if self.leader_driver:
            self.leader_driver.close()
