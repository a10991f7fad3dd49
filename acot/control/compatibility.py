"""Adapts an arm to a policy's joint order and camera names, and checks the pair before it is enabled."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from acot.compatibility import find_range_warnings, get_measured_indices, validate_compatibility
from acot.compatibility.signature import DeclaredMetadata, Signature
from acot.control.arm import Arm
from acot.types import Limits


class ReorderedArm:
    """Permutes an arm's dimensions. `state_indices` and `action_indices` index into the wrapped arm's."""

    def __init__(self, arm: Arm, state_indices: list[int], action_indices: list[int]) -> None:
        self._arm, self._state_indices = arm, state_indices
        self._inverse_action_indices = np.argsort(action_indices)
        self._camera_names: dict[str, str] = {}
        new_indices: dict[int | None, int] = {old: new for new, old in enumerate(state_indices)}
        dimensions = [arm.embodiment.actions[index] for index in action_indices]
        self.embodiment = replace(
            arm.embodiment,
            state_names=tuple(arm.embodiment.state_names[index] for index in state_indices),
            actions=tuple(
                replace(dimension, state_index=new_indices.get(dimension.state_index))
                for dimension in dimensions
            ),
        )
        limits = arm.limits
        self.limits = Limits(
            limits.low[action_indices],
            limits.high[action_indices],
            limits.speed[action_indices],
            limits.workspace and limits.workspace.reorder_actions(action_indices),
        )
        self.home = arm.home[action_indices]

    def rename_cameras(self, cameras: Mapping[str, str]) -> None:
        """`cameras` maps each new name to the arm's name. Other cameras are not renamed."""
        self._camera_names = {name: new_name for new_name, name in cameras.items()}
        renamed = tuple(self._camera_names.get(name, name) for name in self.embodiment.cameras)
        self.embodiment = replace(self.embodiment, cameras=renamed)

    def state(self) -> np.ndarray:
        return self._arm.state()[self._state_indices]

    def images(self) -> dict[str, np.ndarray]:
        return {self._camera_names.get(name, name): image for name, image in self._arm.images().items()}

    def enable(self) -> None:
        self._arm.enable()

    def send(self, command: np.ndarray) -> None:
        self._arm.send(command[self._inverse_action_indices])

    def hold(self) -> None:
        self._arm.hold()

    def release(self) -> None:
        self._arm.release()


def adapt_arm(
    arm: Arm,
    policy_signature: Signature,
    declared_metadata: DeclaredMetadata | None = None,
    images: Mapping[str, np.ndarray] | None = None,
) -> Arm:
    """The arm with the policy's joint order and camera names. Raises unless the two are compatible.

    `images` replaces `arm.images()`, for an arm whose cameras were opened separately.
    """
    state_indices = _find_permutation(policy_signature.embodiment.state_names, arm.embodiment.state_names)
    action_indices = _find_permutation(policy_signature.embodiment.action_names, arm.embodiment.action_names)
    identity = list(range(arm.embodiment.action_dim))
    if policy_signature.embodiment.action_space or (declared_metadata and declared_metadata.action_space):
        action_indices = state_indices or action_indices  # A converter has one order for both.
    # If only the states or only the actions are named, both use that permutation.
    reordered = ReorderedArm(
        arm, state_indices or action_indices or identity, action_indices or state_indices or identity
    )
    home = reordered.state().astype(np.float64)
    home[get_measured_indices(reordered.embodiment)] = reordered.home
    signature = replace(get_arm_signature(reordered, declared_metadata), home=home)
    signature = signature.attach_images(arm.images() if images is None else images)
    reordered.rename_cameras(
        validate_compatibility(policy_signature, signature, "The policy cannot drive this arm")
    )
    for message in find_range_warnings(policy_signature, signature):
        warnings.warn(message, stacklevel=1)
    return reordered


def get_arm_signature(arm: Arm, declared_metadata: DeclaredMetadata | None = None) -> Signature:
    """Build the signature from the arm's embodiment and limits, without accessing the hardware."""
    return Signature(arm.embodiment, "arm", limits=arm.limits, declared_metadata=declared_metadata)


def _find_permutation(expected: tuple[str, ...], actual: tuple[str, ...]) -> list[int]:
    """The index in `actual` of each expected name. Empty if the sets of names differ."""
    return [actual.index(name) for name in expected] if sorted(expected) == sorted(set(actual)) else []
