"""Combines a profile's arms and cameras into one `Arm`, with the safety checks common to all drivers."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

import numpy as np

from acot.cameras import camera as cameras
from acot.control.arm import Arm
from acot.control.clock import Clock, RealClock
from acot.control.guards import MAX_LAG_SECONDS, UnsafeMotionError
from acot.errors import AcotError, ConfigError
from acot.robots.base import Driver, Profile
from acot.robots.driver_validation import (
    compute_degrees_per_unit,
    get_driver_travel,
    open_validated_driver,
    read_validated_pose,
)
from acot.robots.workspace import build_workspace
from acot.types import Limits

RANGE_TOLERANCE_DEGREES = 6.0  # An unpowered arm sags slightly beyond its range.
JUMP_TOLERANCE_DEGREES = 20.0  # Maximum joint-to-command distance, in addition to a moving arm's lag
GRIPPER_DEADBAND_FRACTION = 0.02  # Fraction of the gripper's range


@contextmanager
def connect(
    profile: Profile, clock: Clock | None = None, *, with_leader: bool = False, with_cameras: bool = True
) -> Iterator["CompositeArm"]:
    """Open the arms and the cameras without moving anything. On exit, the arms hold their pose.

    Args:
        profile: The robot, as returned by `find_profile`.
        clock: The time source. Defaults to the real clock.
        with_leader: Whether a leader arm is used for teleoperation. Otherwise a leader is a fault.
        with_cameras: Whether to open the cameras.

    Yields:
        The connected `Arm`. Call `enable` before sending commands.

    Raises:
        RobotError: An arm or a camera is unavailable.
        ConfigError: A calibration file or the model is invalid, or a pose is outside the arm's limits.
    """
    clock = clock or RealClock()
    with ExitStack() as stack:
        drivers = [
            stack.enter_context(closing(open_validated_driver(profile, arm, clock, with_leader)))
            for arm in profile.arms
        ]
        cameras_by_name = {
            name: stack.enter_context(
                closing(cameras.open_camera(profile.file, name, camera_config, clock, profile.fps))
            )
            for name, camera_config in profile.cameras.items()
            if with_cameras
        }
        composite_arm = CompositeArm(profile, drivers, cameras_by_name)
        stack.callback(composite_arm.hold)
        yield composite_arm


class CompositeArm(Arm):
    """Vectors [A] are in the policy's units. Poses [arms, J + 1] are in the profile's."""

    def __init__(
        self, profile: Profile, drivers: Sequence[Driver], cameras_by_name: Mapping[str, cameras.Camera]
    ) -> None:
        self.profile, self.drivers, self.cameras = profile, drivers, cameras_by_name
        self.embodiment = profile.embodiment
        self.scale = np.array(
            [np.broadcast_to(driver.scale, len(profile.joints)) for driver in drivers], float
        )
        travels = np.array([get_driver_travel(profile, driver) for driver in drivers])
        self.travel = travels.swapaxes(0, 1)  # [2, arms, J + 1] the hardware's minimum and maximum poses
        bounds = np.stack(list(map(profile.resolve_bounds, profile.arms, travels)), axis=1)
        # Sorted, because a scale may be negative.
        low, high = np.sort([self.convert_to_vector(poses) for poses in bounds], axis=0)
        self._degrees_per_unit = np.array([compute_degrees_per_unit(profile, driver) for driver in drivers])
        speed = np.full_like(self.scale, profile.gripper_speed or 0)
        speed[:, : profile.joint_count] = profile.joint_speed / self._degrees_per_unit
        joint_scale = np.abs(self.scale[:, : profile.joint_count])
        workspace = build_workspace(profile, self._degrees_per_unit / joint_scale)
        self.limits = Limits(low, high, np.abs(self.convert_to_vector(speed)), workspace)
        self.home = self.convert_to_vector(np.array([arm.home for arm in profile.arms]))
        if workspace and (violation := workspace.describe_violation(self.home)):
            raise ConfigError(f"{profile.file}: at home, {violation}. Change home or the limit.")
        self._max_lag_degrees = JUMP_TOLERANCE_DEGREES + profile.joint_speed * MAX_LAG_SECONDS
        self._is_enabled = self._is_state_valid = False
        self._moving_arm_indices: set[int] = set()  # Arms that were commanded since their last hold
        self._measured_poses = np.zeros_like(self.scale)
        self._idle_openings: list[float | None] = [None] * len(drivers)  # Gripper openings at the last hold

    def convert_to_vector(self, poses: np.ndarray) -> np.ndarray:
        """From poses [arms, J + 1] in the profile's units to a vector [A] in the policy's."""
        return (poses * self.scale).ravel()

    def convert_to_poses(self, vector: np.ndarray) -> np.ndarray:
        """The inverse of `convert_to_vector`."""
        return np.reshape(vector, self.scale.shape) / self.scale

    def state(self) -> np.ndarray:
        """The measured state [S] of all arms."""
        self._is_state_valid = False
        with self._hold_on_error():
            for index, (arm, driver) in enumerate(zip(self.profile.arms, self.drivers, strict=True)):
                self._measured_poses[index] = read_validated_pose(self.profile, arm, driver)
                if faults := driver.get_faults():
                    raise UnsafeMotionError(f"{arm.port}: {' '.join(faults)}")
        self._is_state_valid = True
        return self.convert_to_vector(self._measured_poses).astype(np.float32)

    def images(self) -> dict[str, np.ndarray]:
        """The latest image of each camera. A camera fault holds the arms."""
        with self._hold_on_error():
            return {name: camera.read_latest() for name, camera in self.cameras.items()}

    def read_leader(self) -> np.ndarray | None:
        """The leader arms' command [A], or None until every leader has been detected."""
        with self._hold_on_error():
            poses = [pose for driver in self.drivers if (pose := driver.read_leader()) is not None]
        return np.concatenate(poses) if len(poses) == len(self.drivers) else None

    def enable(self) -> None:
        """Power the motors at the current pose."""
        if self._is_enabled:
            return
        self.state()  # No arm is enabled while another has a fault.
        poses_in_range = np.clip(self._measured_poses, *self.travel)
        if deviation := self.describe_deviation(poses_in_range, RANGE_TOLERANCE_DEGREES):
            raise UnsafeMotionError(f"{deviation} outside its range, and would jump. Move it back by hand.")
        for driver in self.drivers:
            driver.enable()
        self.state()
        self._is_enabled, self._idle_openings = True, list(self._measured_poses[:, -1])

    def send(self, command: np.ndarray) -> None:
        """Send a command [A] to all arms. A failure holds them."""
        with self._hold_on_error():
            if not self._is_enabled:
                raise UnsafeMotionError(
                    "A command was rejected before the motors were enabled. Call enable() first."
                )
            if not self._is_state_valid:
                raise UnsafeMotionError("The last reading of the arm failed, so the command was not sent.")
            if np.shape(command) != self.home.shape or not np.isfinite(command).all():
                raise UnsafeMotionError(
                    f"A command must be {len(self.home)} finite numbers. It was not sent."
                )
            poses = np.clip(self.convert_to_poses(command), *self.travel)
            # The guards are stricter. These two checks protect a caller that does not use them.
            if np.abs(poses - self.convert_to_poses(command)).max() > RANGE_TOLERANCE_DEGREES:
                warnings.warn("A command exceeds the arm's limits, and is clipped to them.", stacklevel=2)
            if deviation := self.describe_deviation(poses, self._max_lag_degrees):
                raise UnsafeMotionError(f"{deviation} from its command, so the arm holds its pose.")
            self._moving_arm_indices = set(range(len(self.drivers)))
            for index, (driver, pose) in enumerate(zip(self.drivers, poses, strict=True)):
                gripper_target = self._resolve_gripper_target(index, pose[-1])
                driver.send_targets(pose[: self.profile.joint_count], gripper_target)

    def hold(self) -> None:
        """Idempotent: a loaded joint rests below its target, so repeated holds would lower it."""
        for index in sorted(self._moving_arm_indices):
            with suppress(Exception):  # This arm stops at its last command. The other must still be held.
                # A stale pose raises and is never sent, because the arm would jump back to it.
                pose = read_validated_pose(self.profile, self.profile.arms[index], self.drivers[index])
                pose = np.clip(pose, *self.travel[:, index])
                if self._idle_openings[index] is None:  # Otherwise commands still use the earlier opening.
                    self._idle_openings[index] = pose[-1]
                self.drivers[index].send_targets(pose[: self.profile.joint_count], None)
                self._moving_arm_indices.remove(index)

    def release(self) -> None:
        """Cut the motors' power."""
        self._is_enabled, self._moving_arm_indices = False, set()
        for driver in self.drivers:
            driver.release()

    def describe_deviation(self, poses: np.ndarray, max_degrees: float) -> str:
        """Describe the joint farthest from `poses`, or return "" if all are within `max_degrees`."""
        deviations = (
            np.abs(poses - self._measured_poses)[:, : self.profile.joint_count] * self._degrees_per_unit
        )
        arm_index, joint_index = np.unravel_index(deviations.argmax(), deviations.shape)
        port, name = self.profile.arms[int(arm_index)].port, self.profile.joints[joint_index]
        return f"{port}: {name} is {deviations.max():.0f} degrees" if deviations.max() > max_degrees else ""

    def _resolve_gripper_target(self, index: int, requested_opening: float) -> float | None:
        """None keeps the target. Motion resumes from the measured opening, which would release the object."""
        if not self.profile.has_gripper:
            return None
        low, high = self.travel[:, index]
        idle_opening = self._idle_openings[index]
        if idle_opening is not None and abs(requested_opening - idle_opening) <= GRIPPER_DEADBAND_FRACTION * (
            high[-1] - low[-1]
        ):
            return None
        self._idle_openings[index] = None
        return requested_opening

    @contextmanager
    def _hold_on_error(self) -> Iterator[None]:
        try:
            yield
        except AcotError:
            self.hold()
            raise
