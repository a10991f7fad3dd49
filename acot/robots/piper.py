"""The AgileX Piper. Poses are in degrees, and the gripper's opening in millimeters."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, field_validator, model_validator

from acot.config.fields import Name, Number
from acot.control.clock import Clock
from acot.control.guards import UnsafeMotionError
from acot.kinematics.piper import MODEL_PATH
from acot.robots.base import ArmConfig, Driver, Profile
from acot.robots.geometry import KinematicsConfig
from acot.robots.piper_bus import COMMAND_IDS, GRIPPER_TARGET_ID, JOINT_TARGET_IDS, PiperBus
from acot.robots.piper_limits import MAX_ANGLE_DEGREES, STANDARD_OPENING_MM, WIDE_OPENING_MM, read_travel

MAX_JOINT_SPEED = 172.0  # Degrees per second: the firmware's 3 rad/s
MAX_FEEDBACK_AGE_SECONDS = 0.25
FEEDBACK_TIMEOUT_SECONDS = 0.03
CONNECT_TIMEOUT_SECONDS = 1.0
POWER_TIMEOUT_SECONDS = 5.0  # The timeout for enabling or disabling the motors
SETTLE_STEPS, STEP_SECONDS = 10, 0.02
ENABLE_SPEED_PERCENT = 5
MAX_ENABLE_DRIFT_DEGREES = 5.0
# Values of the CAN protocol
STANDBY, CAN_CONTROL, JOINT_MOVE, ALL_MOTORS, ON, OFF = 0, 1, 1, 7, 1, 0
POWERED, TARGET_EXCEEDS_LIMIT = 1 << 6, 4
# Fault descriptions by status bit
DRIVER_FAULTS = {
    0: "undervoltage",
    1: "motor overheating",
    2: "overcurrent",
    3: "driver overheating",
    5: "a driver error",
}
MOTOR_FAULTS = DRIVER_FAULTS | {4: "a collision", 7: "a stall"}
GRIPPER_FAULTS = DRIVER_FAULTS | {4: "a sensor fault"}
POWER_CYCLE_HINT = "Support the arm, which will fall, and switch it off and on."
LEADER_RESET_HINT = (
    "Before acot can command the arm, lower or support it, switch it off, unplug the leader, "
    "and switch it on again."
)
NETWORK_DEVICE_DIRECTORY, CAN_DEVICE_TYPE = Path("/sys/class/net"), "280"


class PiperArmConfig(ArmConfig):
    """An `[[arms]]` table of a Piper."""

    home: list[Number] = Field([0, 18, -21, 0, 14, 0, 70])
    """The pose in which a trial starts: joints 1 to 6 in degrees, then the gripper in millimeters."""
    rest: list[Number] = Field([0, 0, 0, 0, 0, 0])
    """Joints 1 to 6 in degrees, at which `acot robot park` powers off."""
    leader_port: Name | None = None
    """The CAN interface of a leader that does not share the arm's bus, so that the guards apply to it."""

    @field_validator("home")
    @classmethod
    def _reject_radians(cls, pose: list[float]) -> list[float]:
        if pose and 0 < pose[-1] < 0.1 and max(map(abs, pose)) <= math.pi:
            raise ValueError("This looks like radians and meters. Write degrees and millimeters")
        return pose


class PiperProfile(Profile):
    """The profile for `robot = "agilex"`."""

    joints = (*(f"joint{joint_id}" for joint_id in range(1, 7)), "gripper")
    pose_units = "degrees, and the gripper in mm"
    default_kinematics = KinematicsConfig(model=MODEL_PATH, end_effector="tool")

    robot_type: str = "piper"
    """The robot's name in the training data; an empty string accepts any."""
    interface: Literal["socketcan", "virtual"] = "socketcan"
    """The python-can interface; `virtual` is for a simulated arm."""
    joint_unit: Literal["rad", "deg"] = "rad"
    """The policy's unit for the joints."""
    gripper_unit: Literal["m", "mm", "fraction"] = "m"
    """The policy's unit for the gripper; `fraction` is 0 to 1."""
    joint_speed: Annotated[Number, Field(ge=1, le=MAX_JOINT_SPEED)] = 90
    """The joints' speed limit, in degrees per second."""
    gripper_speed: Annotated[Number, Field(ge=1, le=350)] = 200
    """The gripper's speed limit, in millimeters per second."""
    gripper_opening: Literal[70, 100] | None = None
    """The gripper's maximum opening in millimeters; by default the arm's setting, but 70 for `fraction`."""
    gripper_effort: Annotated[Number, Field(ge=0.1, le=5)] = 1.0
    """The gripper's torque, in newton meters."""
    arms: Annotated[Sequence[PiperArmConfig], Field(min_length=1, max_length=2)]
    """One `[[arms]]` table per arm, the left arm first."""

    @property
    def has_direct_leader(self) -> bool:  # type: ignore[override]
        return self.arms[0].leader_port is None

    def get_policy_units(self) -> tuple[str, str]:
        return self.joint_unit, self.gripper_unit

    def get_travel(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array([-MAX_ANGLE_DEGREES] * 6 + [0]), np.array([MAX_ANGLE_DEGREES] * 6 + [WIDE_OPENING_MM])

    def open_driver(self, arm: PiperArmConfig, clock: Clock, with_leader: bool) -> Driver:
        if not with_leader or arm.leader_port is None:
            return PiperDriver(self, arm.port, clock, with_leader)
        with ExitStack() as stack:
            leader_bus = PiperBus(arm.leader_port, self.interface, clock, listen_only=True)
            stack.callback(leader_bus.close)
            driver = PiperDriver(self, arm.port, clock, False, leader_bus)
            stack.pop_all()
        return driver

    @classmethod
    def list_ports(cls) -> list[str]:
        links = [
            type_file.parent
            for type_file in NETWORK_DEVICE_DIRECTORY.glob("*/type")
            if type_file.read_text().strip() == CAN_DEVICE_TYPE
        ]
        return [f"{link.name} ({(link / 'operstate').read_text().strip()})" for link in sorted(links)]

    @model_validator(mode="after")
    def _validate_leader_ports(self) -> "PiperProfile":
        ports = {port for arm in self.arms for port in (arm.port, arm.leader_port) if port}
        if any(arm.leader_port for arm in self.arms) and len(ports) < 2 * len(self.arms):
            raise ValueError(
                "leader_port must be set for all arms or for none, and differ from every other port"
            )
        return self


class PiperDriver(Driver):
    """Never sends a reset or an emergency stop, because both make the arm fall.

    A leader puts its follower into high-follow mode, and AgileX requires a reset between that and the
    position-speed mode used here. So an arm that had a leader has a fault until it has been power-cycled.
    """

    travel: np.ndarray

    def __init__(
        self,
        profile: PiperProfile,
        port: str,
        clock: Clock,
        with_leader: bool,
        leader_bus: PiperBus | None = None,
    ) -> None:
        """`with_leader` means a leader on the arm's own bus, and `leader_bus` one on a separate bus."""
        self.profile, self.port, self.clock, self.with_leader = profile, port, clock, with_leader
        units_per_degree = {"rad": math.pi / 180, "deg": 1}[profile.joint_unit]
        opening: int | None = profile.gripper_opening
        if profile.gripper_unit == "fraction":  # A unit must not depend on the connected arm.
            opening = opening or STANDARD_OPENING_MM
            units_per_mm = 1 / opening
        else:
            units_per_mm = {"m": 0.001, "mm": 1}[profile.gripper_unit]
        self.scale = np.array([units_per_degree] * 6 + [units_per_mm], float)
        self.degrees_per_unit = np.ones(6)
        # The firmware's speed limit is 25% above the profile's, so that a lagging arm can catch up.
        self.speed_percent = min(100, math.ceil(125 * profile.joint_speed / MAX_JOINT_SPEED))
        self.is_enabled = False
        self.bus = PiperBus(port, profile.interface, clock, listen_only=with_leader)
        self.sdk, self.leader_bus = self.bus.sdk, leader_bus or self.bus
        try:
            self.bus.refresh_feedback(MAX_FEEDBACK_AGE_SECONDS, CONNECT_TIMEOUT_SECONDS)
            clock.sleep(MAX_FEEDBACK_AGE_SECONDS)  # Long enough to receive a leader's frames
            self.bus.refresh_feedback(MAX_FEEDBACK_AGE_SECONDS, CONNECT_TIMEOUT_SECONDS)
            self._needs_reset = self.bus.leader_marker.exists()
            self._update_leader_marker()
            # A leader would reply to the queries too, and no command is sent to an arm that has one.
            self.travel = (
                np.array(profile.get_travel()) if self._has_leader() else read_travel(self.bus, port, opening)
            )
        except BaseException:
            self.bus.close()
            raise

    def read_pose(self) -> np.ndarray:
        self.bus.refresh_feedback(MAX_FEEDBACK_AGE_SECONDS, FEEDBACK_TIMEOUT_SECONDS)
        self._update_leader_marker()
        joints, gripper = self.sdk.GetArmJointMsgs().joint_state, self.sdk.GetArmGripperMsgs().gripper_state
        pose = _decode_pose(joints, gripper)
        if np.abs(pose).max() > MAX_ANGLE_DEGREES:
            raise UnsafeMotionError(f"{self.port}: the arm reports an impossible pose. Check its CAN cable.")
        return pose

    def get_faults(self) -> list[str]:
        status, codes = self.sdk.GetArmStatus().arm_status, self._get_status_codes()
        faults = []
        if status.arm_status:
            faults.append(f"The arm reports: {status.arm_status.name.lower().replace('_', ' ')}.")
        if status.arm_status == TARGET_EXCEEDS_LIMIT:
            faults.append(f"To prevent it, narrow low and high in {self.profile.file}.")
        for index, (name, code) in enumerate(zip(self.profile.joints, codes, strict=True)):
            fault_names = GRIPPER_FAULTS if name == "gripper" else MOTOR_FAULTS
            faults += [f"{name} reports {fault}." for bit, fault in fault_names.items() if code >> bit & 1]
            if index < 6 and status.err_code >> index & 1:
                faults.append(f"{name} does not respond to the arm's controller.")
            if index < 6 and status.err_code >> index + 8 & 1 and self.is_enabled:
                faults.append(f"{name} exceeds its limit.")
        unpowered = [
            name
            for name, is_powered in zip(self.profile.joints, self.get_power_states(), strict=True)
            if not is_powered
        ]
        # An unpowered follower would record commands that are not executed.
        is_following = self.with_leader and all(self.bus.get_received_mask(JOINT_TARGET_IDS))
        if (self.is_enabled and unpowered) or (is_following and set(unpowered) - {"gripper"}):
            faults.append(f"There is no power in {', '.join(unpowered)}.")
        valid_modes = (CAN_CONTROL,) if self.is_enabled else (CAN_CONTROL, STANDBY)
        if not self.with_leader and status.ctrl_mode not in valid_modes:
            faults.append(f"The arm is in another mode: {status.ctrl_mode.name.lower().replace('_', ' ')}.")
        if faults:
            faults.append(POWER_CYCLE_HINT)
        if not self.with_leader and any(self.bus.get_received_mask(COMMAND_IDS)):
            faults.append("A leader arm or another program commands this arm too. Unplug or stop it.")
        if not self.with_leader and self._needs_reset:
            faults.append(f"The arm may still be in a leader's high-follow mode. {LEADER_RESET_HINT}")
        return faults

    def get_power_states(self) -> list[bool]:
        return [bool(code & POWERED) for code in self._get_status_codes()]

    def enable(self) -> None:
        """The firmware may still hold an old target, and may ignore a new one while it has no power.

        So the current pose is sent before and after each enable command, at low speed, with a drift check.
        """
        self.bus.lock_port()
        initial_pose = self.read_pose()
        pose = np.clip(initial_pose, *self.travel)
        gripper_target = None if self.get_power_states()[-1] else pose[-1]
        settled_count = 0

        def try_enable() -> bool:
            nonlocal settled_count
            self._send_joints(pose[:-1])
            self._send_command(pose[:-1], gripper_target, ENABLE_SPEED_PERCENT)
            if not all(self.get_power_states()):
                self.sdk.EnableArm(ALL_MOTORS)
                self._send_joints(pose[:-1])
            self.clock.sleep(STEP_SECONDS)
            current_pose = self.read_pose()
            if (
                np.abs(current_pose - pose)[:-1].max()
                > np.abs(initial_pose - pose)[:-1].max() + MAX_ENABLE_DRIFT_DEGREES
            ):
                self._send_joints(np.clip(current_pose, *self.travel)[:-1])
                raise UnsafeMotionError(
                    f"{self.port}: the arm moved while it was being enabled, so it holds its pose."
                )
            is_ready = (
                all(self.get_power_states()) and self.sdk.GetArmStatus().arm_status.ctrl_mode == CAN_CONTROL
            )
            settled_count = settled_count + 1 if is_ready else 0
            return settled_count >= SETTLE_STEPS

        self._repeat_until_done(try_enable, f"the motors did not power on. {POWER_CYCLE_HINT}")
        self.is_enabled = True

    def send_targets(self, joints: np.ndarray, gripper_target: float | None) -> None:
        # After a fault or a switch to teaching mode, the arm is not forced back into CAN control.
        self._send_command(joints, gripper_target, None if self.get_faults() else self.speed_percent)

    def read_leader(self) -> np.ndarray | None:
        """The leader's last command."""
        measured, bus = self.read_pose(), self.leader_bus
        if not all(bus.get_received_mask(JOINT_TARGET_IDS)):
            return None
        has_gripper_target = any(bus.get_received_mask([GRIPPER_TARGET_ID]))
        bus.decode_frames()
        pose = _decode_pose(bus.sdk.GetArmJointCtrl().joint_ctrl, bus.sdk.GetArmGripperCtrl().gripper_ctrl)
        if not has_gripper_target:
            pose[-1] = measured[-1]
        return pose * self.scale

    def release(self) -> None:
        self.bus.lock_port()
        self.is_enabled = False

        def try_disable() -> bool:
            self.sdk.DisableArm(ALL_MOTORS)
            self.sdk.GripperCtrl(max(0, round(self.read_pose()[-1] * 1000)), 0, OFF, 0)
            self.clock.sleep(STEP_SECONDS)
            self.read_pose()
            return not any(self.get_power_states())

        self._repeat_until_done(
            try_disable, "the motors did not power off. Switch the arm off at its supply."
        )

    def close(self) -> None:
        for bus in {self.bus, self.leader_bus}:
            bus.close()

    def _has_leader(self) -> bool:
        return self.with_leader or any(self.bus.get_received_mask(COMMAND_IDS))

    def _update_leader_marker(self) -> None:
        """The arm does not report high-follow mode, so a file records it for later connections."""
        marker, control_mode = self.bus.leader_marker, self.sdk.GetArmStatus().arm_status.ctrl_mode
        if self._has_leader():
            if not self._needs_reset:
                self._needs_reset = True
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
        elif self._needs_reset and control_mode == STANDBY and not any(self.get_power_states()[:-1]):
            marker.unlink(missing_ok=True)
            self._needs_reset = False

    def _send_command(
        self, joints: np.ndarray, gripper_target: float | None, speed_percent: int | None
    ) -> None:
        if speed_percent is not None:
            self.sdk.MotionCtrl_2(CAN_CONTROL, JOINT_MOVE, speed_percent, 0)
        self._send_joints(joints)
        if gripper_target is not None:
            self.sdk.GripperCtrl(
                round(gripper_target * 1000), round(self.profile.gripper_effort * 1000), ON, 0
            )

    def _send_joints(self, joints: np.ndarray) -> None:
        self.sdk.JointCtrl(*(round(float(angle) * 1000) for angle in joints))

    def _get_status_codes(self) -> list[int]:
        """The status byte of each motor, and of the gripper."""
        motors = self.sdk.GetArmLowSpdInfoMsgs()
        codes = [getattr(motors, f"motor_{joint_id}").foc_status_code for joint_id in range(1, 7)]
        return [*codes, self.sdk.GetArmGripperMsgs().gripper_state.status_code]

    def _repeat_until_done(self, attempt: Callable[[], bool], timeout_message: str) -> None:
        if not any(attempt() for _ in range(round(POWER_TIMEOUT_SECONDS / STEP_SECONDS))):
            raise UnsafeMotionError(f"{self.port}: {timeout_message}")


def _decode_pose(joints: Any, gripper: Any) -> np.ndarray:
    """The SDK counts in thousandths of a degree and of a millimeter."""
    angles = [getattr(joints, f"joint_{joint_id}") for joint_id in range(1, 7)]
    return np.array([*angles, gripper.grippers_angle]) / 1000
