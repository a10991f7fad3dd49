"""One arm of a LeRobot robot, as a `Driver`. Poses are in LeRobot's units, which are also the policy's."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from acot.control.clock import Clock
from acot.control.guards import UnsafeMotionError
from acot.errors import AcotError
from acot.robots.base import Driver
from acot.robots.lerobot_connection import (
    GOAL_REGISTER,
    DeviceConnection,
    find_buses,
    is_serial_bus,
    read_power_states,
)

POSITION_SUFFIX = ".pos"
NORMALIZED_RANGES = {"RANGE_M100_100": (-100.0, 100.0), "RANGE_0_100": (0.0, 100.0)}  # By MotorNormMode
MAX_SHARED_READING_AGE_SECONDS = 0.005


class RobotConnection(DeviceConnection):
    """Both arms of a bimanual robot share it, because LeRobot reads and commands them together."""

    def __init__(self, device: Any, description: str) -> None:
        super().__init__(device, description)
        self.targets: dict[str, float] = {}  # By action feature
        self.observation: Mapping[str, Any] = {}
        self.observation_time = -math.inf


def get_motor_bus(device: Any, prefix: str) -> Any | None:
    """The bus of the arm with `prefix`, if the driver is LeRobot's own. A plugin may convert its values."""
    arm_device = getattr(device, f"{prefix}arm", device)
    read_values = getattr(arm_device, "get_observation", None) or arm_device.get_action
    buses = find_buses(arm_device)
    return buses[0] if len(buses) == 1 and read_values.__module__.startswith("lerobot.") else None


def get_motor_units(device: Any, prefix: str) -> dict[str, str]:
    """The unit of each feature of the arm with `prefix`, without that prefix. Empty if unknown."""
    bus = get_motor_bus(device, prefix)
    return {
        name + POSITION_SUFFIX: "percent" if motor.norm_mode.name in NORMALIZED_RANGES else "deg"
        for name, motor in ({} if bus is None else bus.motors).items()
    }


class LeRobotDriver(Driver):
    """`prefix` + each of `joints` is an action feature. The driver with `is_last_arm` sends for both arms."""

    def __init__(
        self,
        robot: RobotConnection,
        leader: DeviceConnection | None,
        clock: Clock,
        *,
        prefix: str,
        joints: Sequence[str],
        joint_count: int,
        is_last_arm: bool,
    ) -> None:
        self.robot, self.leader, self.clock, self.is_last_arm = robot, leader, clock, is_last_arm
        self.features = [prefix + joint for joint in joints]
        self.motor_names = [joint.removesuffix(POSITION_SUFFIX) for joint in joints]
        self.joint_count, self.is_enabled = joint_count, False
        self.power_states: list[tuple[str, bool]] = []
        self._reuses_readings = is_last_arm and bool(prefix)
        try:
            robot.open()
            if leader:
                leader.open()  # Checks the calibration first, in case the two ports are swapped.
                leader.configure_leader()
        except BaseException:
            robot.close()
            raise
        arm_device = getattr(robot.device, f"{prefix}arm", robot.device)
        self.serial_buses = list(filter(is_serial_bus, find_buses(arm_device)))
        self.calibrated_bus = get_motor_bus(robot.device, prefix) if self.serial_buses else None
        if self.calibrated_bus is not None:
            self._read_calibration(self.calibrated_bus)

    def read_pose(self) -> np.ndarray:
        robot = self.robot
        with robot.lock_device():
            age_seconds = self.clock.get_time() - robot.observation_time
            if not self._reuses_readings or age_seconds > MAX_SHARED_READING_AGE_SECONDS:
                robot.observation_time = -math.inf
                robot.observation = robot.read(robot.device.get_observation)
                robot.observation_time = self.clock.get_time()
            self.power_states = [item for bus in self.serial_buses for item in read_power_states(bus).items()]
            return self._extract_pose(robot.observation, robot.description)

    def get_faults(self) -> list[str]:
        motors = [motor for motor, is_powered in self.power_states if self.is_enabled and not is_powered]
        hint = "Support the arm, check its supply, and switch it off and on."
        return [f"There is no power in {', '.join(motors)}. {hint}"] if motors else []

    def get_power_states(self) -> list[bool]:
        return [is_powered for _, is_powered in self.power_states]

    def enable(self) -> None:
        self.robot.enable()
        self.is_enabled = True
        pose = self.read_pose()
        if self.calibrated_bus is not None and len(pose) > self.joint_count:
            with self.robot.lock_device():  # A gripper that holds an object is not at its goal.
                pose[-1] = self.calibrated_bus.read(GOAL_REGISTER, self.motor_names[-1])
        self.robot.targets |= dict(zip(self.features, pose.tolist(), strict=True))
        if not self.serial_buses:  # `DeviceConnection.enable` could not overwrite their goals.
            self._send_all_targets()

    def send_targets(self, joints: np.ndarray, gripper_target: float | None) -> None:
        targets = joints if gripper_target is None else np.append(joints, gripper_target)
        self.robot.targets |= dict(zip(self.features, targets.tolist(), strict=False))
        for feature, motor in zip(self.features, self.motor_names, strict=True):
            if (motor, False) in self.power_states:  # Writing a goal can enable a servo's torque.
                self.robot.targets.pop(feature, None)
        self._send_all_targets()

    def read_leader(self) -> np.ndarray | None:
        if self.leader is None:
            return None
        with self.leader.lock_device():
            action = self.leader.read(self.leader.device.get_action)
            return self._extract_pose(action, self.leader.description)

    def release(self) -> None:
        self.is_enabled = False
        if self.is_last_arm:
            self.robot.release()

    def close(self) -> None:
        self.robot.close()
        if self.leader and self.leader.is_open:
            with (
                suppress(AcotError),
                self.leader.lock_device(),
            ):  # An unplugged leader must not mask an error.
                self.leader.disconnect()

    def _send_all_targets(self) -> None:
        if self.is_last_arm:
            with self.robot.lock_device():
                self.robot.device.send_action(dict(self.robot.targets))

    def _extract_pose(self, values: Mapping[str, Any], description: str) -> np.ndarray:
        pose = np.array([values.get(feature) for feature in self.features], float)  # None becomes NaN.
        if not np.isfinite(pose).all():
            feature = self.features[int(np.isfinite(pose).argmin())]
            raise UnsafeMotionError(f"{description}: {feature} must be a number, got {values.get(feature)}.")
        return pose

    def _read_calibration(self, bus: Any) -> None:
        ranges, degrees_per_unit = [], []
        for name in self.motor_names:
            motor, calibration = bus.motors[name], bus.calibration[name]
            degrees = (
                (calibration.range_max - calibration.range_min) * 360 / (bus.resolution(motor.model) - 1)
            )
            low, high = NORMALIZED_RANGES.get(motor.norm_mode.name, (-degrees / 2, degrees / 2))
            ranges.append((low, high))
            degrees_per_unit.append(degrees / (high - low))
        self.travel = np.array(ranges).T
        self.degrees_per_unit = np.array(degrees_per_unit[: self.joint_count])
