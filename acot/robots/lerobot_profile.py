"""The profile of any position-controlled LeRobot robot. Validating one imports LeRobot, and with it torch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, model_validator

from acot.config.fields import Name, Number, PositiveFloat
from acot.control.clock import Clock
from acot.errors import ConfigError, RobotError, format_truncated_list
from acot.robots.base import ARM_PREFIXES, ArmConfig, Driver, Profile
from acot.robots.lerobot_cameras import create_camera_configs, split_camera_tables
from acot.robots.lerobot_connection import DeviceConnection
from acot.robots.lerobot_devices import create_device, import_lerobot
from acot.robots.lerobot_driver import POSITION_SUFFIX, LeRobotDriver, RobotConnection, get_motor_units
from acot.robots.so101 import So101Profile
from acot.types import Embodiment
from acot.utils.filesystem import expand_user

WATCHDOG_TYPES = ("yam_follower", "bi_yam_follower")  # Their motors power off without a stream of commands.


class LeRobotArmConfig(ArmConfig):
    """An `[[arms]]` table of a LeRobot robot. Poses are in LeRobot's units."""

    port: Name
    """The arm's name in messages, which is copied from `[lerobot]`; it is not a key of the file."""
    home: list[Number] | None = None  # type: ignore[assignment]
    """The pose in which a trial starts; without it, `acot robot check` only prints the current pose."""
    low: list[Number] | None = None
    """The lower limit of each joint and the gripper, required unless LeRobot's calibration has the range."""
    high: list[Number] | None = None
    """The upper limit of each joint and the gripper, required unless LeRobot's calibration has the range."""


class LeRobotProfile(Profile):
    """The profile for `robot = "lerobot"`."""

    pose_units = "LeRobot's units"

    lerobot: dict[str, Any]
    """LeRobot's `--robot.*` options, including `type` and `cameras`."""
    teleop: dict[str, Any] | None = None
    """LeRobot's `--teleop.*` options for the leader, which must output the robot's joint positions."""
    robot_type: str = ""
    """The robot's name in the training data; by default LeRobot's name, and an empty string accepts any."""
    joint_unit: Literal["rad", "deg", "percent"] | None = None
    """The unit of the driver's joint positions, required for plugins and reBot, which do not report it."""
    joint_range_degrees: list[PositiveFloat] | None = None
    """Each joint's rotation from -100 to 100, required if a plugin's `joint_unit` is `"percent"`."""
    gripper_unit: Literal["m", "mm", "fraction", "percent", "rad", "deg"] | None = None
    """The unit of the driver's gripper position, required in the same cases as `joint_unit`."""
    gripper: Name | None = None
    """The gripper's action feature, without an arm's prefix; by default the one that contains `gripper`."""
    connect_powers_motors: bool | None = None
    """Whether the driver's `connect` powers or moves the arm, required if it uses a vendor's SDK."""
    arms: Annotated[Sequence[LeRobotArmConfig], Field(min_length=1, max_length=2)]
    """One `[[arms]]` table per arm, the left arm first."""

    @cached_property
    def connection(self) -> RobotConnection:
        description = f"{self.file}: [lerobot]"
        if (robot_type := self.lerobot.get("type")) in WATCHDOG_TYPES:
            raise ConfigError(
                f"{description}: type = '{robot_type}' is not supported. Its motors power off when commands "
                "stop, so the arm would fall at the end of every command."
            )
        table, _ = split_camera_tables(self.lerobot)
        return RobotConnection(create_device("robot", self._resolve_paths(table), description), description)

    @cached_property
    def leader_connection(self) -> DeviceConnection:
        description = f"{self.file}: [teleop]"
        if self.teleop is None:
            raise ConfigError(f"{self.file}: the robot has no leader. Add a [teleop] table with its type.")
        leader = create_device("teleoperator", self._resolve_paths(self.teleop), description)
        connection = DeviceConnection(leader, description)
        outputs = list(
            leader.action_features.get("names") or leader.action_features
        )  # A gamepad has "names".
        if missing := [name for name in self.connection.device.action_features if name not in outputs]:
            raise ConfigError(
                f"{description}: type = '{self.teleop['type']}' outputs {format_truncated_list(outputs)}, "
                f"but the robot requires {format_truncated_list(missing)}. Use a leader with the same joints."
            )
        for prefix in self._prefixes:
            leader_units = get_motor_units(leader, prefix)
            for joint in self.joints[: self.joint_count]:
                if leader_units.get(joint, unit := self.get_policy_units()[0]) != unit:
                    raise ConfigError(
                        f"{description}: {joint} is in {leader_units[joint]}, but the robot's is in {unit}. "
                        "Set the same use_degrees for both."
                    )
        return connection

    @cached_property
    def joints(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(sorted(self._arm_features, key=lambda feature: feature == self._gripper_feature))

    @property
    def has_gripper(self) -> bool:  # type: ignore[override]
        return self._gripper_feature is not None

    @property
    def embodiment(self) -> Embodiment:
        if "robot_type" in self.model_fields_set:
            return super().embodiment
        return replace(super().embodiment, robot=self.connection.device.name)

    def get_policy_units(self) -> tuple[str, str]:
        return self._units

    def get_travel(self) -> tuple[np.ndarray, np.ndarray]:
        """LeRobot's interface has no limits, so this spans `low` and `high`, and is infinite without them."""
        lows, highs = (
            [
                pose if (pose := getattr(arm, key)) and len(pose) == len(self.joints) else default
                for arm in self.arms
            ]
            for key, default in (("low", [-np.inf] * len(self.joints)), ("high", [np.inf] * len(self.joints)))
        )
        return np.min(lows, axis=0), np.max(highs, axis=0)

    def resolve_bounds(self, arm: ArmConfig, travel: np.ndarray) -> np.ndarray:
        missing_keys = ["home"] * (arm.home is None) + ["low", "high"] * (not np.isfinite(travel).all())
        if missing_keys:
            raise ConfigError(
                f"{self.file}: set {', '.join(missing_keys)} in each [[arms]] table, with one value for each "
                f"of {', '.join(self.joints)}. `acot robot check` prints the current pose."
            )
        return super().resolve_bounds(arm, travel)

    def validate_dry_run(self) -> None:
        if self.connect_powers_motors:
            raise RobotError(
                f"{self.file}: connect_powers_motors = true, so the arm cannot be read without powering it, "
                "as `acot robot check` and --dry-run require."
            )

    def open_driver(self, arm: LeRobotArmConfig, clock: Clock, with_leader: bool) -> Driver:
        if self.connect_powers_motors is None and not self.connection.intercepts_all_writes:
            driver_class = type(self.connection.device)
            raise ConfigError(
                f"{self.file}: the driver does not use LeRobot's motor buses, so acot cannot intercept "
                f"what it sends when it connects. Read {driver_class.__module__}.{driver_class.__name__}"
                ".connect, ignoring its call of configure(), which acot defers. Above the first table, set "
                "connect_powers_motors = false if it only reads, and otherwise true."
            )
        arm_index = self.arms.index(arm)
        driver = LeRobotDriver(
            self.connection,
            self.leader_connection if with_leader else None,
            clock,
            prefix=self._prefixes[arm_index],
            joints=self.joints,
            joint_count=self.joint_count,
            is_last_arm=arm_index == len(self.arms) - 1,
        )
        if self.joint_range_degrees:
            driver.degrees_per_unit = np.array(self.joint_range_degrees) / 200
        return driver

    @classmethod
    def list_ports(cls) -> list[str]:
        return So101Profile.list_ports()

    @property
    def _prefixes(self) -> tuple[str, ...]:
        return ARM_PREFIXES if len(self.arms) > 1 else ("",)

    @cached_property
    def _arm_features(self) -> list[str]:
        """One arm's action features, without its prefix."""
        robot, description = self.connection.device, self.connection.description
        features = list(robot.action_features)
        if unsupported := [
            feature
            for feature in features
            if not feature.endswith(POSITION_SUFFIX) or feature not in robot.observation_features
        ]:
            raise ConfigError(
                f"{description}: type = '{self.lerobot['type']}' has the actions "
                f"{format_truncated_list(unsupported)}. Each must be a measured joint position, named "
                f"JOINT{POSITION_SUFFIX}, so that a stop can hold the pose."
            )
        left, right = (
            [feature.removeprefix(prefix) for feature in features if feature.startswith(prefix)]
            for prefix in ARM_PREFIXES
        )
        arm_count = 2 if set(left) == set(right) and 2 * len(left) == len(features) else 1
        if len(self.arms) != arm_count:
            raise ValueError(f"the robot requires {arm_count} [[arms]] tables, got {len(self.arms)}")
        return left if arm_count == 2 else features

    @cached_property
    def _gripper_feature(self) -> str | None:
        features = self._arm_features
        matches = [name for name in features if (name == self.gripper if self.gripper else "gripper" in name)]
        if len(matches) > 1 or (not matches and (self.gripper or self.gripper_unit)):
            raise ValueError(f"gripper must be one of {', '.join(features)}, got {self.gripper!r}")
        return matches[0] if matches else None

    @cached_property
    def _units(self) -> tuple[str, str]:
        motor_units = [get_motor_units(self.connection.device, prefix) for prefix in self._prefixes]
        units = []
        for key, features in (
            ("joint_unit", self.joints[: self.joint_count]),
            ("gripper_unit", self.joints[self.joint_count :]),
        ):
            reported = {
                arm_units[name] for arm_units in motor_units for name in features if name in arm_units
            }
            candidates = (reported | {getattr(self, key)}) - {None}
            if len(candidates) > 1:
                raise ValueError(
                    f"{key} is ambiguous: {' or '.join(sorted(candidates))}. Remove it, and select the unit "
                    "with use_degrees in [lerobot], which must be equal for both arms"
                )
            if features and not candidates:
                raise ValueError(
                    f"{key} is missing. Set it to the unit in which the driver reports {features[0]}"
                )
            units.append(candidates.pop() if features else "")
        return units[0], units[1]

    def _resolve_paths(self, table: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(directory := table.get("calibration_dir"), str):
            return table
        return table | {"calibration_dir": str(self.file.parent / expand_user(directory))}

    @model_validator(mode="before")
    @classmethod
    def _copy_ports(cls, settings: dict[str, Any]) -> dict[str, Any]:
        import_lerobot("robots")  # A missing extra is reported before any other error.
        table, arms = settings.get("lerobot"), settings.get("arms", [{}])
        if not (isinstance(table, dict) and isinstance(arms, list)):
            return settings
        named_arms = []
        for index, arm in enumerate(arms):
            if isinstance(arm, dict) and "port" in arm:
                raise ValueError("port belongs under [lerobot], not under [[arms]]")
            port = str(table.get("port") or table.get("type"))
            port += f" ({'right' if index else 'left'})" * (len(arms) > 1)
            named_arms.append(arm | {"port": port} if isinstance(arm, dict) else arm)
        return settings | {"arms": named_arms}

    @model_validator(mode="after")
    def _validate_joint_ranges(self) -> "LeRobotProfile":
        is_required = self.joint_unit == "percent" and not get_motor_units(
            self.connection.device, self._prefixes[0]
        )
        if is_required and len(self.joint_range_degrees or ()) != self.joint_count:
            raise ValueError(
                "joint_speed is in degrees per second, so set joint_range_degrees to the rotation from "
                f"-100 to 100 of each of {', '.join(self.joints[: self.joint_count])}"
            )
        if self.joint_range_degrees and not is_required:
            raise ValueError('joint_range_degrees applies only to a plugin with joint_unit = "percent"')
        return self

    @model_validator(mode="after")
    def _add_cameras(self) -> "LeRobotProfile":
        _, camera_tables = split_camera_tables(self.lerobot)
        for name, config in create_camera_configs(self.connection, camera_tables, self.fps).items():
            if self.cameras.setdefault(name, config) is not config:
                raise ValueError(f"the camera '{name}' is defined both in [cameras] and in [lerobot]")
        return self
