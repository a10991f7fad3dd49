"""Safety checks for out-of-distribution states. Other projects' clients send actions to the arm unchecked."""

import numpy as np

from acot.errors import AcotError, format_truncated_list
from acot.serving.messages import PolicyDescription
from acot.types import Plan


def format_outlier_warning(description: PolicyDescription, state: np.ndarray) -> str:
    """Return "" unless `state` [S] is far outside the training range."""
    state_names = description.embodiment.state_names
    names = format_truncated_list([state_names[index] for index in _find_outlier_indices(description, state)])
    return (
        names and f"The state is far outside the training data in {names}. Check that the robot is the same."
    )


def validate_first_action(description: PolicyDescription, state: np.ndarray, plan: Plan) -> None:
    """Reject a first action that moves an outlier joint over half its distance to the training range."""
    embodiment, statistics = description.embodiment, description.state_statistics
    outlier_indices = _find_outlier_indices(description, state)
    for action_index, action in enumerate(embodiment.actions):
        state_index = embodiment.get_state_index(action_index)
        is_position = (
            action.kind != "gripper" and description.signature.get_action_type(action_index) != "motion"
        )
        if statistics and state_index is not None and state_index in outlier_indices and is_position:
            position, target = state[state_index], plan.actions[0, action_index]
            low, high = statistics.min[state_index], statistics.max[state_index]
            if abs(target - position) > max(low - position, position - high) / 2:
                raise AcotError(
                    f"The arm would jump: {embodiment.state_names[state_index]} is {position:.3g}, its "
                    f"training range is {low:.3g} to {high:.3g}, and the first action is {target:.3g}. "
                    "Check that this is the policy's robot, and move it to the demonstrations' start pose."
                )


def _find_outlier_indices(description: PolicyDescription, state: np.ndarray) -> list[int]:
    statistics = description.state_statistics
    if statistics is None:
        return []
    return np.flatnonzero(statistics.compute_outlier_mask(state)).tolist()
