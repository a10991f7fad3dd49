"""The base classes of a robot: its profile and its driver.

Poses and limits are in the profile's units, which are independent of the policy's units.
Shapes: J is the number of joints of one arm, and J + 1 includes its gripper, if it has one.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, model_validator

from acot.cameras.config import CameraConfig
from acot.compatibility.signature import DeclaredMetadata
from acot.config.data import ActionSpaceTable
from acot.config.fields import ConfigSection, Name, Number
from acot.control.clock import Clock
from acot.control.guards import UNITS_PER_DEGREE
from acot.errors import ConfigError
from acot.robots.geometry import Degrees, KinematicsConfig, Position, WorkspaceConfig
from acot.types import Dimension, Embodiment

ARM_PREFIXES = ("left_", "right_")


class ArmConfig(ConfigSection):
    """An `[[arms]]` table. Each robot's subclass defines the default poses."""

    port: Name
    """The arm's CAN interface or serial port."""
    home: list[Number]
    """The pose in which a trial starts: each joint, then the gripper."""
    rest: list[Number] | None = None
    """The joint positions at which `acot robot park` powers off, without the gripper."""
    low: list[Number] | None = None
    """The lower limit of each joint and the gripper, which can only narrow the hardware's range."""
    high: list[Number] | None = None
    """The upper limit of each joint and the gripper, which can only narrow the hardware's range."""
    base_position: Position | None = None
    """The position of the arm's base in the frame of `[workspace]`, in meters; by default its origin."""
    base_rotation: Annotated[Degrees, Field(min_length=3, max_length=3)] = Field([0, 0, 0])
    """The roll, pitch and yaw of the arm's base in the frame of `[workspace]`, in degrees."""


class Driver(ABC):
    """One connected arm. It must send no motion command before `enable`."""

    scale: np.ndarray | float = 1.0  # [J + 1] policy units per profile unit; negative for an inverted joint
    degrees_per_unit: np.ndarray | None = None  # [J] per profile unit; required for joints in percent
    travel: np.ndarray | None = None  # [2, J + 1] this arm's range, if narrower than `Profile.get_travel`

    @abstractmethod
    def read_pose(self) -> np.ndarray:
        """The measured pose [J + 1]. Raises UnsafeMotionError if it is stale."""

    @abstractmethod
    def enable(self) -> None:
        """Power the motors at their current position. A powered gripper keeps its target."""

    @abstractmethod
    def send_targets(self, joints: np.ndarray, gripper_target: float | None) -> None:
        """Set the targets of the `joints` [J]. If `gripper_target` is None, the gripper keeps its target."""

    @abstractmethod
    def release(self) -> None:
        """Power the motors off."""

    def get_faults(self) -> list[str]:
        """The fault messages, as of the last `read_pose`."""
        return []

    def get_power_states(self) -> list[bool]:
        """Whether each motor is powered, as of the last `read_pose`. Empty if the arm does not report it."""
        return []

    def read_leader(self) -> np.ndarray | None:
        """The leader arm's pose [J + 1] in the policy's units, or None if no leader has been detected."""
        return None

    def close(self) -> None:
        """Disconnect, without changing the motors' state."""
        return None


class Profile(ConfigSection):
    """One or two arms of one model, their cameras, and the default policy."""

    # A subclass whose settings decide these overrides them with properties.
    joints: ClassVar[tuple[str, ...]]  # One arm's joint names in datasets, with the gripper last
    has_gripper: ClassVar[bool] = True
    pose_units: ClassVar[str] = "the policy's units"  # The profile's units, for error messages
    has_direct_leader: ClassVar[bool] = False  # The leader commands the follower, so recording is passive.
    default_kinematics: ClassVar[KinematicsConfig] = KinematicsConfig()  # Unless `[kinematics]` has a model

    file: Path
    """The profile's path, which `find_profile` sets; it is not a key of the file."""
    robot: str
    """The driver: `agilex`, `so101`, `lerobot`, a plugin's name, or `MODULE:ATTRIBUTE`."""
    checkpoint: Name | None = None
    """The policy that `acot run` uses: a path relative to the profile, an hf:// URI or a ws:// URL."""
    fps: Annotated[Number, Field(ge=5, le=200)] = 30
    """The control frequency in Hz, which must match the training data's."""
    data_fps: Annotated[Number, Field(gt=0)] | None = None
    """The training data's frequency in Hz, if the checkpoint, dataset or server does not record it."""
    data_joint_unit: Literal["rad", "deg", "percent"] | None = None
    """The training data's joint unit, if it is neither recorded nor inferable."""
    data_gripper_unit: Literal["m", "mm", "fraction", "percent"] | None = None
    """The training data's gripper unit, if it is neither recorded nor inferable."""
    data_action_type: Literal["position"] | None = None
    """Declares that the policy's actions are absolute positions, which a stock openpi server requires."""
    data_action_space: ActionSpaceTable | None = None
    """The table that declares the policy's actions and state, with the keys of `[data.action_space]`."""
    robot_type: str = ""
    """The robot's name in the training data; an empty string accepts any."""
    names: list[Name] | None = None
    """The name of each joint and gripper in the training data, if they differ from the robot's defaults."""
    joint_speed: Annotated[Number, Field(ge=1)]
    """The joints' speed limit, in degrees per second."""
    gripper_speed: Annotated[Number, Field(gt=0)] | None = None
    """The gripper's speed limit, in profile units per second."""
    arms: Annotated[Sequence[ArmConfig], Field(min_length=1, max_length=2)]
    """One `[[arms]]` table per arm, the left arm first."""
    cameras: Annotated[dict[Name, CameraConfig], Field(max_length=8)] = Field({})
    """One `[cameras.NAME]` table per camera, named as in the training data."""
    kinematics: KinematicsConfig = KinematicsConfig()
    """The arm's model, for the workspace, end-effector actions and the 3D view."""
    workspace: WorkspaceConfig = WorkspaceConfig()
    """The Cartesian limits of each gripper."""

    @abstractmethod
    def get_policy_units(self) -> tuple[str, str]:
        """The policy's units for the joints and for the gripper."""

    @abstractmethod
    def get_travel(self) -> tuple[np.ndarray, np.ndarray]:
        """The minimum and maximum pose of any arm of this model, each [J + 1]."""

    @abstractmethod
    def open_driver(self, arm: Any, clock: Clock, with_leader: bool) -> Driver:
        """Connect to one of `arms` and, if `with_leader`, to its leader."""

    @classmethod
    def list_ports(cls) -> list[str]:
        """The candidate ports for such an arm on this computer."""
        return []

    def validate_dry_run(self) -> None:
        """Raise a RobotError if connecting can power or move the arm."""

    @property
    def joint_count(self) -> int:
        """J, which excludes the gripper."""
        return len(self.joints) - self.has_gripper

    def get_bounds(self, arm: ArmConfig) -> tuple[np.ndarray, np.ndarray]:
        low, high = self.get_travel()
        return np.array(arm.low or low, float), np.array(arm.high or high, float)

    def resolve_bounds(self, arm: ArmConfig, travel: np.ndarray) -> np.ndarray:
        """The intersection [2, J + 1] of `low` and `high` with the connected arm's `travel` [2, J + 1]."""
        try:
            for key, value_count in (("home", len(self.joints)), ("rest", self.joint_count)):
                self._validate_pose(
                    arm, key, value_count, (travel[0], travel[1]), "the arm's reported limits"
                )
        except ValueError as error:
            raise ConfigError(f"{self.file}: {error}.") from None
        bounds = np.clip(self.get_bounds(arm), *travel)
        for key, configured, resolved in zip(("low", "high"), (arm.low, arm.high), bounds, strict=True):
            for joint, value, limit in zip(self.joints, configured or (), resolved, strict=False):
                if value != limit:
                    warnings.warn(
                        f"{self.file}: {key} has {joint} at {value:g}, but the limit of the arm on "
                        f"{arm.port} is {limit:g}, which applies instead.",
                        stacklevel=1,
                    )
        return bounds

    @property
    def declared_metadata(self) -> DeclaredMetadata:
        return DeclaredMetadata(
            self.data_fps,
            self.data_joint_unit,
            self.data_gripper_unit,
            self.data_action_type,
            self.data_action_space,
        )

    @property
    def embodiment(self) -> Embodiment:
        prefixes = ARM_PREFIXES if len(self.arms) > 1 else ("",)
        names = self.names or [prefix + joint for prefix in prefixes for joint in self.joints]
        joint_unit, gripper_unit = self.get_policy_units()
        actions = [
            Dimension(name, joint_unit, "position", index)
            if index % len(self.joints) < self.joint_count
            else Dimension(name, gripper_unit, "gripper", index)
            for index, name in enumerate(names)
        ]
        return Embodiment(self.robot_type, tuple(names), tuple(actions), tuple(self.cameras), self.fps)

    @model_validator(mode="after")
    def _validate_subclass(self) -> "Profile":
        if not hasattr(type(self), "joints"):
            raise ValueError(f"{self.robot} must define joints, the names of one arm's joints and gripper")
        if len(units := self.get_policy_units()) != 2 or units[0] not in UNITS_PER_DEGREE:
            raise ValueError(
                f"get_policy_units() of {self.robot} must return the joints' unit "
                f"({', '.join(UNITS_PER_DEGREE)}) and the gripper's, got {units!r}"
            )
        low, high = self.get_travel()
        if not np.shape(low) == np.shape(high) == (len(self.joints),):
            raise ValueError(
                f"get_travel() of {self.robot} must return the minimum and the maximum of "
                f"{', '.join(self.joints)}, got {low} and {high}"
            )
        return self

    @model_validator(mode="after")
    def _validate_consistency(self) -> "Profile":
        value_count = len(self.arms) * len(self.joints)
        if self.names is not None and not len(self.names) == len(set(self.names)) == value_count:
            raise ValueError(
                f"names must list {value_count} unique names: each arm's joints, then its gripper"
            )
        if self.has_gripper and self.gripper_speed is None:
            raise ValueError("gripper_speed is missing")
        if len({arm.port for arm in self.arms}) < len(self.arms):
            raise ValueError("each arm must have a different port")
        devices = {(camera.driver_name, camera.device, camera.realsense) for camera in self.cameras.values()}
        if len(devices) < len(self.cameras):
            raise ValueError("each camera must have a different device")
        for arm in self.arms:
            for key in ("low", "high"):
                self._validate_pose(arm, key, len(self.joints), self.get_travel(), "the hardware's range")
            self._validate_pose(arm, "home", len(self.joints), self.get_bounds(arm), "low and high")
            self._validate_pose(arm, "rest", self.joint_count, self.get_bounds(arm), "low and high")
        return self

    def _validate_pose(
        self,
        arm: ArmConfig,
        key: str,
        value_count: int,
        bounds: tuple[np.ndarray, np.ndarray],
        bounds_description: str,
    ) -> None:
        if (pose := getattr(arm, key)) is None:
            return
        description = f"{key} of the arm on {arm.port}"
        if len(pose) != value_count:
            raise ValueError(
                f"{description} has {len(pose)} values. Expected: {', '.join(self.joints[:value_count])}"
            )
        for joint, value, low, high in zip(self.joints, pose, *bounds, strict=False):
            if not low <= value <= high:
                raise ValueError(
                    f"{description} has {joint} at {value:g}, outside {bounds_description}: "
                    f"{low:g} to {high:g}. Poses are in {self.pose_units}"
                )
