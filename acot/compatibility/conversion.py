"""Checks that a declared action space is complete, fits an arm, and agrees with the data."""

from collections.abc import Iterator
from dataclasses import astuple, replace

import numpy as np

from acot.action_space import ActionSpace, Modality
from acot.codec.action_converter import ActionConverter
from acot.codec.action_layout import find_layout, list_layouts
from acot.codec.statistics import Statistics
from acot.compatibility.mismatch import DECLARATION_TABLES, Mismatch, format_range
from acot.compatibility.signature import DataSummary, Signature
from acot.errors import HOME_HINT
from acot.types import compute_gripper_mask, make_default_names

MODALITIES: tuple[Modality, ...] = ("state", "action")
# A larger magnitude indicates another unit or scale. Poses are in meters and radians.
MAX_POSE, MAX_POSE_DELTA = (5.0, 10.0), (0.25, 1.6)
MAX_JOINT_DELTA_DEGREES = 45.0
# The range of the measured motion per commanded motion. An arm covers only part of an offset from its state.
GAIN_RANGES = {"command": (1 / 3, 3.0), "state": (0.02, 3.0)}


def create_converter(policy: Signature, arm: Signature) -> ActionConverter | None:
    """None if `policy` has no action space. The two must have passed the compatibility check."""
    embodiment = policy.apply_declared_metadata(arm).embodiment
    if embodiment.action_space is None or arm.limits is None:
        return None
    state_mean = policy.state.mean if policy.state else None
    return ActionConverter(embodiment, arm.embodiment, arm.limits, state_mean)


def compare_action_space(policy: Signature, arm: Signature) -> list[Mismatch]:
    """The first reason why the actions of `policy` cannot be converted to the arm's joint positions."""
    for check in (_find_missing_keys, _compare_sizes, _compare_inferred_types, _compare_statistics):
        if mismatch := next(check(policy, arm), None):
            return [mismatch]
    return []


def compare_action_magnitudes(converter: ActionConverter, bounds: np.ndarray) -> Iterator[Mismatch]:
    """`bounds` [2, A] is the range of typical actions."""
    space = converter.space
    magnitudes = np.abs([converter.scale_action(action) for action in bounds]).max(0)
    if space.is_cartesian("action"):
        units = converter.get_pose_units("action")
        limits = np.repeat(MAX_POSE_DELTA if space.is_motion else MAX_POSE, [3, len(units) - 3]) / units
    elif space.is_motion:
        limits = np.radians(MAX_JOINT_DELTA_DEGREES) if space.joint_unit == "rad" else MAX_JOINT_DELTA_DEGREES
    else:
        return
    excess = magnitudes / np.resize(limits, len(magnitudes))
    if excess.max() > 1:
        index = np.flatnonzero(~converter.action_mask)[excess.argmax()]
        yield Mismatch(
            "units",
            f"'{converter.embodiment.action_names[index]}' ranges from {format_range(bounds, index)}, which "
            f'is too large for type = "{space.type}" in the declared unit',
            f"Check type, scale and the units in {DECLARATION_TABLES}.",
        )


def project_to_joints(policy: Signature, arm: Signature) -> Signature:
    """The equivalent policy with joint positions as its state and actions, for the checks of those."""
    if (converter := create_converter(policy, arm)) is None:
        return policy
    assert arm.limits
    policy = policy.apply_declared_metadata(arm)
    space, joint_mask = converter.space, ~compute_gripper_mask(arm.embodiment)
    low, high = arm.limits.low, arm.limits.high

    def project_statistics(statistics: Statistics | None, gripper_mask: np.ndarray) -> Statistics | None:
        if statistics is None:
            return None
        rows = np.array([(low + high) / 2, (high - low) / 4, low, low, high, high])
        rows[:, joint_mask] = np.array(astuple(statistics))[:, ~gripper_mask]
        return Statistics(*map(tuple, rows.tolist()))

    gripper_unit = _get_gripper_unit(policy, arm) if _list_unmapped_grippers(policy, arm) else None
    actions = tuple(
        replace(action, unit=(space.joint_unit if is_joint else gripper_unit) or action.unit)
        for action, is_joint in zip(arm.embodiment.actions, joint_mask, strict=True)
    )
    state_names, has_joint_state = (
        np.array(arm.embodiment.state_names, object),
        not space.is_cartesian("state"),
    )
    names = policy.embodiment.state_names
    if has_joint_state and names != make_default_names("state", len(names)):
        state_names[joint_mask] = np.array(names, object)[~converter.state_mask]
    embodiment = replace(
        policy.embodiment, state_names=tuple(state_names), actions=actions, action_space=None
    )
    projected = Signature(embodiment, policy.source, summary=DataSummary(images=policy.summary.images))
    if not has_joint_state:
        return projected
    projected = replace(projected, state=project_statistics(policy.state, converter.state_mask))
    if space.type != "joint_position":
        return projected
    index_pairs = zip(
        np.flatnonzero(~converter.action_mask), np.flatnonzero(joint_mask).tolist(), strict=True
    )
    relative = {arm_index: arm_index for index, arm_index in index_pairs if index in policy.relative}
    return replace(
        projected, actions=project_statistics(policy.actions, converter.action_mask), relative=relative
    )


def _get_space(policy: Signature) -> ActionSpace:
    assert policy.embodiment.action_space
    return policy.embodiment.action_space


def _list_unmapped_grippers(policy: Signature, arm: Signature) -> list[str]:
    """The undeclared keys, of `gripper` and `state_gripper`, whose vector has gripper values."""
    assert arm.limits
    return [
        key
        for modality, key in zip(MODALITIES, ("state_gripper", "gripper"), strict=True)
        if getattr(_get_space(policy), key) is None
        and np.any(find_layout(policy.embodiment, modality, arm.embodiment, arm.limits))
    ]


def _get_gripper_unit(policy: Signature, arm: Signature) -> str | None:
    """The recorded or declared unit of the gripper values that are not mapped to the arm's range."""
    actions = () if _get_space(policy).gripper else policy.embodiment.actions
    recorded_unit = next((action.unit for action in actions if action.kind == "gripper"), None)
    return recorded_unit or (arm.declared_metadata.gripper_unit if arm.declared_metadata else None)


def _find_missing_keys(policy: Signature, arm: Signature) -> Iterator[Mismatch]:
    assert arm.limits
    space = _get_space(policy)
    if any(map(space.is_cartesian, MODALITIES)) and not arm.limits.workspace:
        yield Mismatch(
            "missing_metadata",
            "end-effector values require the arm's kinematics, which are unknown",
            "Set model in the profile's [kinematics] table.",
        )
    keys = space.list_missing_keys()
    if not keys and not _get_gripper_unit(policy, arm):
        keys = _list_unmapped_grippers(policy, arm)
    if keys:
        yield Mismatch(
            "missing_metadata",
            f'the action space with type = "{space.type}" lacks {", ".join(keys)}',
            f"Check the training data, and set {'them' if keys[1:] else 'it'} in {DECLARATION_TABLES}.",
        )


def _compare_sizes(policy: Signature, arm: Signature) -> Iterator[Mismatch]:
    assert arm.limits
    space, embodiment = _get_space(policy), policy.embodiment
    for modality, size in zip(MODALITIES, (embodiment.state_dim, embodiment.action_dim), strict=True):
        layouts = list_layouts(space, modality, arm.embodiment, arm.limits)
        if size not in (sizes := sorted(set(map(len, layouts)))):
            keys = (
                "type, rotation and gripper"
                if modality == "action"
                else "state, state_rotation and state_gripper"
            )
            yield Mismatch(
                "names",
                f"the {policy.source}'s {modality} has {size} values, but its action space implies "
                f"{' or '.join(map(str, sizes))} on this arm",
                f"Check {keys} in {DECLARATION_TABLES}, or select the values with data.{modality}_dims.",
            )
    value_count = np.count_nonzero(~list_layouts(space, "action", arm.embodiment, arm.limits)[0])
    arm_count = len(arm.limits.workspace.arms) if arm.limits.workspace else 1
    if isinstance(space.scale, tuple) and value_count not in (len(space.scale), arm_count * len(space.scale)):
        yield Mismatch(
            "names",
            f"scale has {len(space.scale)} values, but an action has {value_count} besides its grippers",
            f"Correct scale in {DECLARATION_TABLES}.",
        )
    if not space.is_cartesian("action"):
        yield from _compare_joint_order(policy, arm)


def _compare_joint_order(policy: Signature, arm: Signature) -> Iterator[Mismatch]:
    """An action that is named like a joint, or measured by one, must command that joint."""
    embodiment, arm_names = policy.embodiment, arm.embodiment.action_names
    has_grippers = embodiment.action_dim == len(arm_names)
    joints = (joint for joint in arm.embodiment.actions if has_grippers or joint.kind != "gripper")
    for action, joint in zip(embodiment.actions, joints, strict=True):
        name = action.name if action.state_index is None else embodiment.state_names[action.state_index]
        if name in arm_names and name != joint.name:
            description = f"the action '{action.name}' would command the arm's '{joint.name}'"
            yield Mismatch("names", description, "Order the actions like the state with data.action_dims.")


def _compare_inferred_types(policy: Signature, arm: Signature) -> Iterator[Mismatch]:
    """A position that is executed as a velocity, or the reverse, moves the arm far from the data."""
    space, kinds = _get_space(policy), [action.kind for action in policy.embodiment.actions]
    types: list[str] = list(policy.summary.action_types) if space.is_state_comparable else []
    if set(types) <= {"unknown"}:
        types = ["motion" if kind in ("delta", "velocity") else kind for kind in kinds]
    motion_margin = types.count("motion") - types.count("position")
    actual_type = "deltas or velocities" if motion_margin > 0 else "absolute positions"
    is_conflict = motion_margin < 0 if space.is_motion else motion_margin > 0
    if space.is_motion and (other_kind := "delta" if space.type == "joint_velocity" else "velocity") in kinds:
        is_conflict, actual_type = True, f"recorded as a {other_kind}"
    if is_conflict:
        yield Mismatch(
            "action_type",
            f'type is "{space.type}", but the data\'s actions are {actual_type}',
            f"Correct type in {DECLARATION_TABLES}.",
        )


def _compare_statistics(policy: Signature, arm: Signature) -> Iterator[Mismatch]:
    converter = create_converter(policy, arm)
    assert converter
    if policy.actions and policy.state:
        bounds = np.array([policy.actions.q01, policy.actions.q99])
        for index, state_index in policy.relative.items():  # Their statistics are of offsets.
            bounds[:, index] = policy.actions.mean[index] + policy.state.mean[state_index]
        yield from compare_action_magnitudes(converter, bounds)
    yield from _compare_gains(policy, converter)
    if converter.space.is_cartesian("state") and policy.state and arm.home is not None:
        home = converter.encode_state(converter.get_positions(arm.home))
        state_range = np.array([policy.state.min, policy.state.max])
        for index in np.flatnonzero(policy.state.compute_outlier_mask(home) & ~converter.state_mask).tolist():
            yield Mismatch(
                "range",
                f"at the home pose, the state's '{policy.embodiment.state_names[index]}' is "
                f"{home[index]:.3g}, but the data ranges from {format_range(state_range, index)}",
                f"Check state_rotation, tool_rotation, base_position and the units in {DECLARATION_TABLES}. "
                f"{HOME_HINT}",
            )


def _compare_gains(policy: Signature, converter: ActionConverter) -> Iterator[Mismatch]:
    """Detect a wrong scale, such as velocities that are declared as deltas, from how far the state moved."""
    space, gains = converter.space, np.array(policy.summary.motion_gains)
    if not (space.is_motion and space.is_state_comparable and space.frame != "tool" and gains.size):
        return
    # The state's rotation is not the sum of the rotation deltas.
    ratios = (gains[~converter.action_mask] / converter.step_scale)[: 3 if space.rotation else None]
    low, high = GAIN_RANGES[space.origin or "command"]
    if ratios.any() and not low < (ratio := np.median(ratios[ratios != 0])) < high:
        yield Mismatch(
            "units",
            f'in the data, the arm moved {ratio:.2g} times as far as type = "{space.type}" would move it',
            f"Check type, scale and origin in {DECLARATION_TABLES}, and data.fps.",
        )
