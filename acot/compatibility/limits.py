"""Compares a policy's or a dataset's statistics with an arm's limits and its home pose."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from acot.codec.action_converter import ActionConverter
from acot.compatibility.conversion import compare_action_magnitudes, project_to_joints
from acot.compatibility.mismatch import HINTS, Mismatch, format_range, raise_mismatches
from acot.compatibility.signature import Signature
from acot.compatibility.units import MAX_RADIANS, NOISE_FLOOR, infer_servo_unit
from acot.errors import HOME_HINT, format_truncated_list
from acot.types import Embodiment, Plan, compute_gripper_mask

# A ratio of magnitudes above one of these indicates different units.
MAX_DATA_TO_LIMIT_RATIO = 3
MAX_RADIAN_TO_LIMIT_RATIO = 1.25  # For joints in radians, whose limit counts as at least pi
MAX_LIMIT_TO_JOINT_RATIO = 20  # Applies to the maximum over all joints
MAX_LIMIT_TO_GRIPPER_RATIO = 8
MAX_HOME_TO_DATA_RATIO = 5

MAX_RANGE_DIFFERENCE = 0.15  # Between an action's and its state's range, as a fraction of the state's
MAX_GRIPPER_OPENING = 1.1  # In meters or as a fraction
LIMIT_TOLERANCE, GRIPPER_TOLERANCE = 0.02, 0.05  # Fractions of the range. A gripper can exceed its stroke.


def compare_with_limits(expected: Signature, arm: Signature) -> Iterator[Mismatch]:
    """Yield the first indication that the statistics of `expected` are not positions in the arm's units."""
    if arm.limits is not None and expected.state is not None:
        for check in (
            _compare_limit_magnitudes,
            _compare_small_ranges,
            _compare_servo_unit,
            _compare_action_statistics,
        ):
            if mismatch := next(check(expected, arm), None):
                yield mismatch
                return


def validate_plan(arm: Signature, plan: Plan, converter: ActionConverter | None = None) -> None:
    """Raise if `plan` is in other units than the arm's limits. This needs no statistics of the policy."""
    median_action = np.median(plan.actions, 0)
    if converter:
        mismatches = list(compare_action_magnitudes(converter, np.array([median_action] * 2)))
    else:
        excess = np.abs(median_action) / _get_max_magnitudes(arm)
        index = int(excess.argmax())
        evidence = f"the policy plans {median_action[index]:.3g}"
        mismatches = [_make_unit_mismatch(arm, index, evidence)] if excess[index] > 1 else []
    raise_mismatches(mismatches, arm.source, "The policy cannot drive this arm")


def find_range_warnings(policy: Signature, arm: Signature) -> Iterator[str]:
    """Yield warnings if the training range exceeds the arm's limits, or is far from its home pose."""
    assert arm.limits and arm.home is not None
    policy = project_to_joints(policy, arm)
    if policy.state is None or (state_range := policy.get_state_range()) is None:
        return
    state_indices, names = get_measured_indices(arm.embodiment), arm.embodiment.action_names
    training_range, limits = state_range[:, state_indices], np.array([arm.limits.low, arm.limits.high])
    excess = np.abs(training_range - np.clip(training_range, *limits)).max(0)
    tolerance = np.where(compute_gripper_mask(arm.embodiment), GRIPPER_TOLERANCE, LIMIT_TOLERANCE)
    if exceeding_indices := np.flatnonzero(excess > tolerance * np.ptp(limits, axis=0)).tolist():
        ranges = (
            f"'{names[index]}' ranges from {format_range(training_range, index)}, and is limited to "
            f"{format_range(limits, index)} {arm.embodiment.actions[index].unit}".strip()
            for index in exceeding_indices
        )
        yield (
            f"The policy's training range exceeds the arm's limits, so its commands will be clipped: "
            f"{'; '.join(ranges)}. Check low and high in the profile, and a Piper's gripper_opening."
        )
    if outlier_indices := np.flatnonzero(policy.state.compute_outlier_mask(arm.home)[state_indices]).tolist():
        outlier_names = format_truncated_list([names[index] for index in outlier_indices])
        yield f"The home pose is far from every pose in the training data ({outlier_names}). {HOME_HINT}"


def get_measured_indices(arm: Embodiment) -> list[int]:
    """Return the index of the state dimension that measures each action dimension."""
    return [action.state_index or 0 for action in arm.actions]


def _compare_limit_magnitudes(expected: Signature, arm: Signature) -> Iterator[Mismatch]:
    """Detect data that is too large for the limits in any dimension."""
    gripper_mask = compute_gripper_mask(arm.embodiment)
    states, actions = _get_ranges(expected, arm)
    # A joint's action is left to `_compare_action_statistics`, since it may be a velocity.
    for bounds in (states, np.where(gripper_mask, actions, states)):
        excess = np.abs(bounds).max(0) / _get_max_magnitudes(arm)
        if excess[index := int(excess.argmax())] > 1:
            yield _make_unit_mismatch(arm, index, f"the data ranges from {format_range(bounds, index)}")


def _compare_small_ranges(expected: Signature, arm: Signature) -> Iterator[Mismatch]:
    """A dimension with small values is either idle or in a larger unit. Only a declared unit resolves it."""
    assert expected.state
    gripper_mask, state_indices = compute_gripper_mask(arm.embodiment), get_measured_indices(arm.embodiment)
    states, actions = _get_ranges(expected, arm)
    home = np.zeros(len(state_indices))  # The home pose where it is an outlier, otherwise 0
    if arm.home is not None:
        home = np.where(expected.state.compute_outlier_mask(arm.home), arm.home, 0)[state_indices]
    joint_magnitudes = np.where(gripper_mask, -1, np.abs(states).max(0))
    max_joint_limit = _get_limit_magnitudes(arm)[~gripper_mask].max(initial=0)
    are_all_joints_small = max_joint_limit > MAX_LIMIT_TO_JOINT_RATIO * joint_magnitudes.max()
    is_undeclared = np.array([not action.unit for action in expected.embodiment.actions])
    for bounds in (states, np.where(gripper_mask, actions, states)):
        magnitudes, widths = np.abs(bounds).max(0), np.ptp(bounds, axis=0)
        is_opening = (widths > np.maximum(NOISE_FLOOR, magnitudes / 3)) & (magnitudes < MAX_GRIPPER_OPENING)
        is_home_larger = np.abs(home) > MAX_HOME_TO_DATA_RATIO * magnitudes
        is_home_in_degrees = (np.abs(home) > MAX_RADIANS) & (magnitudes < MAX_RADIANS)
        is_home_in_degrees &= np.abs(np.radians(home) - bounds.mean(0)) < widths
        is_small = np.where(
            gripper_mask,
            is_home_larger
            | (is_opening & (_get_limit_magnitudes(arm) > MAX_LIMIT_TO_GRIPPER_RATIO * magnitudes)),
            is_home_in_degrees | (are_all_joints_small & (joint_magnitudes == joint_magnitudes.max())),
        )
        for index in np.flatnonzero(is_small & is_undeclared).tolist():
            mismatch = _make_unit_mismatch(arm, index, f"the data ranges from {format_range(bounds, index)}")
            key = "data_gripper_unit" if gripper_mask[index] else "data_joint_unit"
            unit = arm.embodiment.actions[index].unit
            hint = f'If the data is in {unit} and this dimension was idle, declare {key} = "{unit}" instead.'
            yield replace(mismatch, hint=f"{HINTS['arm']['units']} {hint}" if arm.source == "arm" else "")


def _compare_servo_unit(expected: Signature, arm: Signature) -> Iterator[Mismatch]:
    """Degrees and -100 to 100 have equal magnitudes. Only an arm with a "percent" unit supports both."""
    assert expected.state
    actions = arm.embodiment.actions
    joint_indices = [index for index, action in enumerate(actions) if action.kind != "gripper"]
    if not any(action.unit == "percent" for action in actions):
        return
    extremes = np.array([expected.state.min, expected.state.max])[:, get_measured_indices(arm.embodiment)]
    unit: str = infer_servo_unit(extremes[:, joint_indices])
    arm_unit = actions[joint_indices[0]].unit
    if unit not in ("deg", "percent"):  # An inferred unit overrides a declared one, which may be stale.
        unit = expected.embodiment.actions[joint_indices[0]].unit or unit
    # Round numbers were written by hand or by a simulator, neither of which has a calibration.
    if unit == "unknown" or (unit, arm_unit) == ("round", "percent"):
        yield Mismatch(
            "units",
            "the data does not show whether its joints are in degrees or from -100 to 100",
            'Declare it in the profile: data_joint_unit = "deg" or "percent".',
        )
    elif unit not in (arm_unit, "round"):
        description = f"its joints are in {arm_unit}, but the data's are in {unit}"
        yield Mismatch("units", description, f'Set joint_unit = "{unit}" in the profile.')


def _compare_action_statistics(expected: Signature, arm: Signature) -> Iterator[Mismatch]:
    """Absolute positions have about the mean and standard deviation of the state that measures them."""
    assert arm.limits
    state, actions, spans = expected.state, expected.actions, arm.limits.high - arm.limits.low
    if state is None or actions is None:
        return
    state_range, action_range = np.array([state.q01, state.q99]), np.array([actions.q01, actions.q99])
    joint_indices = np.flatnonzero(~compute_gripper_mask(arm.embodiment)).tolist()
    has_positions = any(expected.get_action_type(index) == "position" for index in joint_indices)
    for index in joint_indices:
        state_index = get_measured_indices(arm.embodiment)[index]
        action, std = arm.embodiment.actions[index], state.std[state_index]
        is_relative = index in expected.relative
        bias = abs(actions.mean[index] - (0 if is_relative else state.mean[state_index]))
        is_too_narrow = not is_relative and std > 0.02 * spans[index] and actions.std[index] < std / 3
        is_too_wide = actions.std[index] > 2 * std + 0.05 * spans[index]
        evidence = (
            f"'{action.name}' does not look like an absolute position: the data's "
            f"{'offsets' if is_relative else 'actions'} range from {format_range(action_range, index)}, "
            f"and its states from {format_range(state_range, state_index)}"
        )
        if bias > (2 * std if is_relative else std) + 0.1 * spans[index] or is_too_narrow or is_too_wide:
            yield Mismatch("action_type", evidence)
        elif not is_relative and not has_positions and arm.source == "arm":
            # Around a zero pose, a velocity has the state's mean, and only its range differs.
            difference = np.abs(action_range[:, index] - state_range[:, state_index]).max()
            if difference > MAX_RANGE_DIFFERENCE * np.ptp(state_range[:, state_index]) + 0.02 * spans[index]:
                hint = 'If it is an absolute position, set data_action_type = "position" in the profile.'
                yield Mismatch("action_type", evidence, hint)


def _get_ranges(expected: Signature, arm: Signature) -> tuple[np.ndarray, np.ndarray]:
    """The 1st and 99th percentiles [2, A] of the state that measures each action, and of the action."""
    states, actions = expected.get_state_range(), expected.get_action_range()
    assert states is not None
    states = states[:, get_measured_indices(arm.embodiment)]
    return states, states if actions is None else actions


def _get_limit_magnitudes(arm: Signature) -> np.ndarray:
    assert arm.limits
    return np.maximum(np.abs(arm.limits.low), np.abs(arm.limits.high))


def _get_max_magnitudes(arm: Signature) -> np.ndarray:
    """Return the largest plausible magnitudes [A]. Joints have a common one, since a profile may lock any."""
    gripper_mask, limits = compute_gripper_mask(arm.embodiment), _get_limit_magnitudes(arm)
    joint_limit = limits[~gripper_mask].max(initial=0)
    is_radians = np.array([action.unit == "rad" for action in arm.embodiment.actions])
    joint_magnitudes = np.where(
        is_radians, MAX_RADIAN_TO_LIMIT_RATIO * max(joint_limit, np.pi), MAX_DATA_TO_LIMIT_RATIO * joint_limit
    )
    return np.where(gripper_mask, MAX_DATA_TO_LIMIT_RATIO * limits, joint_magnitudes).clip(min=NOISE_FLOOR)


def _make_unit_mismatch(arm: Signature, index: int, evidence: str) -> Mismatch:
    assert arm.limits
    action = arm.embodiment.actions[index]
    span = f"{format_range(np.array([arm.limits.low, arm.limits.high]), index)} {action.unit}".strip()
    return Mismatch("units", f"it has other units: '{action.name}' ranges from {span}, but {evidence}")
