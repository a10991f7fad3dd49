"""Builds the kinematics and the workspace that a profile describes."""

import mujoco
import numpy as np

from acot.control.guards import UNITS_PER_DEGREE
from acot.errors import ConfigError
from acot.kinematics.arm import ArmKinematics, make_pose
from acot.kinematics.model import load_model
from acot.kinematics.workspace import Workspace
from acot.robots.base import ArmConfig, Profile
from acot.robots.geometry import MAX_COORDINATE_METERS, WorkspaceConfig
from acot.utils.filesystem import expand_user

MAX_DISTANCE_TO_REACH_RATIO = 2  # A more distant limit has no effect, and is probably in centimeters.


def build_workspace(profile: Profile, degrees_per_policy_unit: np.ndarray | None = None) -> Workspace | None:
    """None if the profile has no model. Joints in percent need `degrees_per_policy_unit` [arms, J]."""
    try:
        if not (arms := _build_arms(profile, degrees_per_policy_unit)):
            return None
        _validate_lengths(arms, profile.workspace)
    except ConfigError as error:
        raise ConfigError(f"{profile.file}: {error}") from None
    config = profile.workspace
    bounds = None if config.bounds is None else np.array(config.bounds)
    return Workspace(arms, config.min_height, bounds, list(map(np.array, config.keep_out)))


def _validate_lengths(arms: list[ArmKinematics], config: WorkspaceConfig) -> None:
    reach, bases = arms[0].reach, np.array([arm.base_pose[:3, 3] for arm in arms])
    if reach > MAX_COORDINATE_METERS:
        raise ConfigError(
            f"with [kinematics], the arm is {reach:.0f} m long. The model, its meshes and gripper_box must "
            "be in meters."
        )
    max_distance = MAX_DISTANCE_TO_REACH_RATIO * reach
    cause = f"is far beyond the arm's reach of {reach:.2f} m. Write it in meters"
    if config.min_height is not None and config.min_height < bases[:, 2].min() - max_distance:
        raise ConfigError(
            f"min_height = {config.min_height:g} in [workspace] {cause}. To disable the limit, set it to "
            f"{bases[:, 2].min() - reach - 0.1:.1f}."
        )
    for box in config.keep_out:
        if np.linalg.norm(np.clip(bases, box[0], box[1]) - bases, axis=1).min() > max_distance:
            raise ConfigError(f"the box {box} of keep_out in [workspace] {cause}, or remove it.")


def _build_arms(profile: Profile, degrees_per_policy_unit: np.ndarray | None) -> list[ArmKinematics]:
    config, joint_count = profile.kinematics, profile.joint_count
    if config.model is None:
        config = profile.default_kinematics.model_copy(update=config.model_dump(exclude_unset=True))
    if config.model is None:
        if config.model_fields_set or profile.workspace.model_fields_set:
            raise ConfigError(
                "the arm's kinematics are unknown. Set model in [kinematics] to an MJCF or URDF file."
            )
        return []
    if config.end_effector is None:
        raise ConfigError("end_effector in [kinematics] is missing. Set it to the gripper's link or site.")
    for key in ("joints", "signs", "offsets"):
        if (values := getattr(config, key)) is not None and len(values) != joint_count:
            names = ", ".join(profile.joints[:joint_count])
            raise ConfigError(
                f"{key} in [kinematics] has {len(values)} values. Expected one for each of: {names}."
            )
    joint_names = config.joints or [name.removesuffix(".pos") for name in profile.joints[:joint_count]]
    if len(set(joint_names)) < joint_count:
        raise ConfigError(f"joints = {joint_names} in [kinematics] repeats a name.")
    has_boxes = profile.workspace.bounds or profile.workspace.keep_out
    if has_boxes and len(profile.arms) > 1 and any(arm.base_position is None for arm in profile.arms):
        raise ConfigError(
            "with two arms, the boxes in [workspace] need base_position in each [[arms]] table."
        )
    if degrees_per_policy_unit is None:
        if (unit := profile.get_policy_units()[0]) == "percent":
            raise ConfigError(
                f"[kinematics] needs joint angles, but the joint unit is '{unit}'. Use deg or rad."
            )
        degrees_per_policy_unit = np.full((len(profile.arms), joint_count), 1 / UNITS_PER_DEGREE[unit])
    model = load_model(profile.file.parent / expand_user(config.model))
    return [
        ArmKinematics(
            model,
            joint_names,
            config.end_effector,
            scale=np.radians(degrees_per_policy_unit[index]) * (config.signs or 1),
            offsets=np.radians(config.offsets or 0),
            gripper_box=None if config.gripper_box is None else np.array(config.gripper_box),
            base_pose=_compute_base_pose(arm),
            first_index=index * len(profile.joints),
            has_gripper=profile.has_gripper,
        )
        for index, arm in enumerate(profile.arms)
    ]


def _compute_base_pose(arm: ArmConfig) -> np.ndarray:
    quaternion, rotation = np.empty(4), np.empty(9)
    mujoco.mju_euler2Quat(quaternion, np.radians(arm.base_rotation), "XYZ")  # Fixed axes, as in URDF
    mujoco.mju_quat2Mat(rotation, quaternion)
    return make_pose(np.array(arm.base_position or [0, 0, 0]), rotation)
