"""Checks what a driver returns, because a plugin's may violate the interface. Shapes are as in `base`."""

import numpy as np

from acot.compatibility.units import MAX_RADIANS
from acot.control.clock import Clock
from acot.control.guards import UNITS_PER_DEGREE, UnsafeMotionError
from acot.registry import PluginError
from acot.robots.base import ArmConfig, Driver, Profile
from acot.utils.arrays import describe_array


def open_validated_driver(profile: Profile, arm: ArmConfig, clock: Clock, with_leader: bool) -> Driver:
    if not isinstance(driver := profile.open_driver(arm, clock, with_leader), Driver):
        raise PluginError(f"{profile.robot}: open_driver() must return a Driver, got {driver!r:.80}.")
    return driver


def read_validated_pose(profile: Profile, arm: ArmConfig, driver: Driver) -> np.ndarray:
    """A hold commands this pose [J + 1], so it must be finite."""
    pose, shape = driver.read_pose(), (len(profile.joints),)
    if not isinstance(pose, np.ndarray) or pose.shape != shape:
        raise UnsafeMotionError(
            f"{arm.port}: read_pose() must be an array {list(shape)}, got {describe_array(pose)}."
        )
    if not (is_finite := np.isfinite(pose)).all():
        index = int(is_finite.argmin())
        raise UnsafeMotionError(
            f"{arm.port}: {profile.joints[index]} reports the non-finite position {pose[index]}."
        )
    return pose


def get_driver_travel(profile: Profile, driver: Driver) -> np.ndarray:
    """The minimum and maximum pose [2, J + 1] of this arm."""
    return np.array(profile.get_travel() if driver.travel is None else driver.travel)


def compute_degrees_per_unit(profile: Profile, driver: Driver) -> np.ndarray:
    """[J] per profile unit. The speed limit depends on it, so an unknown or implausible value is an error."""
    unit, joint_count = profile.get_policy_units()[0], profile.joint_count
    if unit == "percent":
        if driver.degrees_per_unit is None:
            raise PluginError(
                f"{profile.robot}: the joints are in percent, but joint_speed is in degrees per second. "
                "Set the Driver's degrees_per_unit to each joint's angle per unit of read_pose()."
            )
        return np.broadcast_to(driver.degrees_per_unit, joint_count)
    scale = np.abs(np.broadcast_to(driver.scale, len(profile.joints))[:joint_count])
    magnitudes = np.abs(get_driver_travel(profile, driver)).max(0)[:joint_count] * scale
    if magnitudes.max() < MAX_RADIANS if unit == "deg" else np.median(magnitudes) > 2 * MAX_RADIANS:
        raise PluginError(
            f"{profile.file}: the joint unit is '{unit}', but the largest limit, {magnitudes.max():.3g}, "
            f"seems to be in {'radians' if unit == 'deg' else 'degrees'}. Correct the unit or the limits."
        )
    degrees_per_unit = scale / UNITS_PER_DEGREE[unit]
    if driver.degrees_per_unit is not None and not np.allclose(
        driver.degrees_per_unit, degrees_per_unit, 0.01
    ):
        raise PluginError(
            f"{profile.robot}: in '{unit}', scale implies degrees_per_unit = {degrees_per_unit}, "
            f"got {driver.degrees_per_unit}."
        )
    return degrees_per_unit
