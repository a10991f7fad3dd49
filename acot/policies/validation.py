"""Validation of a policy's inputs, and of a custom policy and its outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from acot.errors import AcotError
from acot.types import Embodiment, Observation, Plan, Policy, Request, ensure_policy
from acot.utils.arguments import validate_list, validate_type


def validate_observation_types(observation: Observation) -> None:
    validate_type("observation", observation, Observation, "an acot.Observation(images, state, instruction)")
    validate_type("Observation.images", observation.images, Mapping, "a mapping of camera names to images")
    validate_type("Observation.instruction", observation.instruction, str, "a string")


def parse_array(name: str, value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return `value` as a finite float32 array of `shape`."""
    try:
        array = np.asarray(value, np.float32)
    except (TypeError, ValueError, RuntimeError):  # torch raises the last for a tensor that needs gradients.
        raise AcotError(f"The {name} must be an array of numbers, got {type(value).__name__}.") from None
    if array.shape != shape:
        raise AcotError(f"The {name} has shape {array.shape}, but the policy was trained with {shape}.")
    if not np.isfinite(array).all():
        raise AcotError(f"The {name} contains NaN or infinity.")
    return array


def validate_policy(policy: Any) -> None:
    """Raise unless `policy` has the two members that the protocol requires."""
    if isinstance(policy, type) or not callable(getattr(policy, "plan_batch", None)):
        description = "a checkpoint's path, or an instance with `embodiment` and `plan_batch`"
        validate_type("policy", policy, (), description)
    validate_type("policy.embodiment", getattr(policy, "embodiment", None), Embodiment, "an acot.Embodiment")


def add_plan_validation(policy: Any) -> Policy:
    """Return `policy` with every member of `Policy`. It raises if `plan_batch` returns other types."""
    validate_policy(policy)
    return ensure_policy(_PlanValidator(policy))


class _PlanValidator:
    """Validates only types. Shapes and values are the guards' concern."""

    def __init__(self, policy: Any) -> None:
        self._policy = ensure_policy(policy)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)

    def plan_batch(self, requests: Sequence[Request]) -> list[Plan]:
        plans = self._policy.plan_batch(requests)
        validate_list("The result of plan_batch", plans, Plan, "acot.Plan")
        if len(plans) != len(requests):
            raise AcotError(f"plan_batch returned {len(plans)} plans for {len(requests)} requests.")
        for plan in plans:
            validate_type("Plan.action_samples", plan.action_samples, np.ndarray, "a NumPy array [N, H, A]")
            validate_type("Plan.action_steps", plan.action_steps, np.ndarray, "a NumPy array [H]")
        return plans
