"""Checks a policy against a suite's robot."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from acot.compatibility import validate_compatibility
from acot.compatibility.signature import Signature
from acot.envs.registry import ROBOT_LABELS, SUITES, is_built_in_suite
from acot.types import Embodiment


def validate_suite_compatibility(
    policy: Signature, suite: str, robot: Embodiment, images: Mapping[str, np.ndarray] | None = None
) -> dict[str, str]:
    """Raise unless the policy is compatible, and map each of its cameras to the suite's.

    `images` is one observation, keyed by the suite's camera names.
    """
    limits = None
    if is_built_in_suite(suite):
        from acot.envs.piper import LIMITS  # Deferred, so that external suites do not import MuJoCo.

        limits = LIMITS
    if labels := ROBOT_LABELS.get(SUITES.get_target(suite)):
        robot_name = policy.embodiment.robot
        if robot_name and not any(label in robot_name.lower() for label in labels):
            robot = replace(robot, robot=labels[0])
        else:
            policy = replace(policy, embodiment=_relabel_embodiment(policy.embodiment, robot))
    signature = Signature(robot, "suite", limits=limits).attach_images(images or {})
    return validate_compatibility(policy, signature, "The policy was trained for another robot")


def _relabel_embodiment(policy: Embodiment, robot: Embodiment) -> Embodiment:
    """Ignore names and fps, on which copies of a dataset disagree. Sizes, kinds, units and order remain."""

    def select_names(policy_names: tuple[str, ...], robot_names: tuple[str, ...]) -> tuple[str, ...]:
        is_renamed = len(policy_names) == len(robot_names) and set(policy_names) != set(robot_names)
        return robot_names if is_renamed else policy_names

    names = select_names(policy.action_names, robot.action_names)
    actions = tuple(replace(action, name=name) for action, name in zip(policy.actions, names, strict=True))
    return Embodiment("", select_names(policy.state_names, robot.state_names), actions, policy.cameras)
