"""The positions of joints, poses and grippers in the vectors of a policy with a declared action space."""

from dataclasses import replace

import numpy as np

from acot.action_space import ActionSpace, Modality
from acot.codec.rotation_forms import build_rotations
from acot.codec.rotations import Rotations
from acot.types import ActionKind, Dimension, Embodiment, Limits, compute_gripper_mask, make_default_names


def list_layouts(space: ActionSpace, modality: Modality, arm: Embodiment, limits: Limits) -> list[np.ndarray]:
    """The gripper mask of each vector that `space` allows for this arm, the default first."""
    gripper_mask = compute_gripper_mask(arm)
    value_counts = [1] if space.gripper else [1, 0]  # Per gripper
    if modality == "state":
        value_counts = [1, 0] if space.state_gripper is None else [len(space.state_gripper)]
    if space.is_cartesian(modality):
        assert limits.workspace
        pose_mask = [False] * space.count_pose_values(modality)
        gripper_mask = np.concatenate(
            [
                pose_mask + [True] * (kinematics.gripper_index is not None)
                for kinematics in limits.workspace.arms
            ]
        )
    return [np.repeat(gripper_mask, np.where(gripper_mask, count, 1)) for count in value_counts]


def find_layout(policy: Embodiment, modality: Modality, arm: Embodiment, limits: Limits) -> np.ndarray | None:
    """The gripper mask of the policy's state or action, or None if its size does not fit the arm."""
    assert policy.action_space
    size = policy.state_dim if modality == "state" else policy.action_dim
    layouts = list_layouts(policy.action_space, modality, arm, limits)
    return next((mask for mask in layouts if len(mask) == size), None)


def build_policy_embodiment(arm: Embodiment, limits: Limits, space: ActionSpace | None) -> Embodiment:
    """The embodiment of a policy that describes nothing itself, such as a stock openpi server."""
    if space is None or (
        not limits.workspace and (space.is_cartesian("state") or space.is_cartesian("action"))
    ):
        return arm  # The compatibility check reports missing kinematics.
    state_mask, action_mask = (list_layouts(space, name, arm, limits)[0] for name in ("state", "action"))
    actions = tuple(map(Dimension, make_default_names("action", len(action_mask))))
    embodiment = replace(arm, state_names=make_default_names("state", len(state_mask)), actions=actions)
    return annotate_actions(embodiment, space, action_mask)


def annotate_actions(
    embodiment: Embodiment, space: ActionSpace | None, gripper_mask: np.ndarray | None = None
) -> Embodiment:
    """Return a copy that has `space`, and the kind that it implies for each action dimension."""
    if space is None:
        return embodiment
    if gripper_mask is None:
        gripper_mask = _infer_gripper_mask(embodiment, space)
    kind: ActionKind = "position"
    if space.is_motion:
        kind = "velocity" if space.type == "joint_velocity" else "delta"
    actions = []
    for action, is_gripper in zip(embodiment.actions, gripper_mask, strict=True):
        # A recorded unit is that of the recorded kind, and of unscaled values.
        has_unit = not space.gripper if is_gripper else action.kind == kind and space.scale is None
        unit = action.unit if has_unit else ""
        actions.append(replace(action, kind="gripper" if is_gripper else kind, unit=unit))
    return replace(embodiment, actions=tuple(actions), action_space=space)


def find_rotations(space: ActionSpace, modality: Modality, gripper_mask: np.ndarray) -> Rotations:
    """The rotations with several equivalent encodings. A delta in angles never wraps."""
    form = space.get_rotation_form(modality)
    if form == "none" or (modality == "action" and space.is_motion and not form.startswith("quaternion")):
        return Rotations()
    indices, pose_size = np.flatnonzero(~gripper_mask), space.count_pose_values(modality)
    starts = indices[3 : len(indices) // pose_size * pose_size : pose_size]
    return build_rotations(form, starts, space.angle_unit)


def _infer_gripper_mask(embodiment: Embodiment, space: ActionSpace) -> np.ndarray:
    """Without an arm, unnamed grippers are located by the size of a pose, or as the last dimension."""
    mask, indices = compute_gripper_mask(embodiment), np.arange(embodiment.action_dim)
    if mask.any():
        return mask
    if space.rotation:
        arm_size = space.count_pose_values("action") + 1
        return (indices % arm_size == arm_size - 1) & (len(indices) % arm_size == 0)
    return (indices == len(indices) - 1) & bool(space.gripper)
