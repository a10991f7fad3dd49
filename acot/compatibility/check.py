"""Compares two signatures: joints, action types, units and control frequency."""

import re
from collections.abc import Iterator

import numpy as np

from acot.compatibility.cameras import compare_cameras, match_signature_cameras
from acot.compatibility.conversion import compare_action_space, project_to_joints
from acot.compatibility.limits import compare_with_limits
from acot.compatibility.mismatch import ACTION_SPACE_HINT, Mismatch, format_range, raise_mismatches
from acot.compatibility.signature import Signature
from acot.compatibility.units import find_rescaled_dimensions, find_rescaled_values, infer_servo_unit
from acot.errors import AcotError, format_truncated_list
from acot.types import Embodiment, compute_gripper_mask, make_default_names

FPS_TOLERANCE = 0.01
MAX_OUTLIER_FRACTION = 0.25  # Fraction of a dataset's frames that may be far outside the training range
SO101_STATE_DIM = 6


def validate_compatibility(expected: Signature, actual: Signature, message_prefix: str) -> dict[str, str]:
    """Raise on any mismatch, and return the camera of `actual` for each camera of `expected`."""
    raise_mismatches(find_mismatches(expected, actual), actual.source, message_prefix)
    return match_signature_cameras(expected, actual)


def find_mismatches(expected: Signature, actual: Signature) -> list[Mismatch]:
    """List the incompatibilities of `actual` with `expected`. Additional cameras in `actual` are allowed."""
    expected = expected.apply_declared_metadata(actual)
    mismatches = list(_find_unknown_convention(expected, actual))
    if expected.embodiment.action_space and actual.limits is not None:
        if conversion_mismatches := compare_action_space(expected, actual):
            return [*conversion_mismatches, *mismatches, *compare_cameras(expected, actual)]
        expected = project_to_joints(expected, actual)
    mismatches[:0] = _compare_layouts(expected.embodiment, actual.embodiment)
    if any(mismatch.kind == "names" for mismatch in mismatches):
        mismatches += _find_undeclared_motion(expected, actual)
    else:
        # Only the first failing check is reported, because one cause can fail several.
        checks = (_compare_declared_metadata, _compare_magnitudes, _compare_servo_grids, compare_with_limits)
        mismatches += next(filter(None, (list(check(expected, actual)) for check in checks)), [])
        mismatches += _compare_ranges(expected, actual)
    mismatches += _find_missing_metadata(expected, actual)
    return [*mismatches, *compare_cameras(expected, actual), *_compare_frequencies(expected, actual)]


def validate_state(policy: Signature, state: np.ndarray) -> None:
    """Raise if one observation's `state` [S] is in other units than the training data."""
    if policy.state is None:
        return
    embodiment, training_range = policy.embodiment, np.array([policy.state.min, policy.state.max])
    gripper_mask = compute_gripper_mask(embodiment, "state")
    if (is_rescaled := find_rescaled_values(training_range, state, gripper_mask)).any():
        deviations = np.abs(state - np.clip(state, *training_range))
        index = int(np.where(is_rescaled, deviations, -1).argmax())
        raise AcotError(
            f"The state's '{embodiment.state_names[index]}' is {state[index]:.4g}, but in training it ranged "
            f"from {format_range(training_range, index)}. Pass the state in the units of the training data."
        )


def _compare_layouts(expected: Embodiment, actual: Embodiment) -> Iterator[Mismatch]:
    if not is_same_robot(expected.robot, actual.robot):
        yield Mismatch("robot", f"the robot is '{actual.robot}', not '{expected.robot}'")
    for modality, expected_names, names in (
        ("state", expected.state_names, actual.state_names),
        ("action", expected.action_names, actual.action_names),
    ):
        if len(names) != len(expected_names):
            description = f"the {modality} has {len(names)} values, not {len(expected_names)}"
            yield Mismatch("names", description, "Both must have the same joints.")
        elif names != expected_names and make_default_names(modality, len(names)) not in (
            names,
            expected_names,
        ):
            yield Mismatch(
                "names", f"the {modality} is [{', '.join(names)}], not [{', '.join(expected_names)}]"
            )


def _find_undeclared_motion(expected: Signature, arm: Signature) -> Iterator[Mismatch]:
    """Other sizes or names are expected of a policy whose actions are not joint positions."""
    action_types = map(expected.get_action_type, range(expected.embodiment.action_dim))
    if arm.limits is not None and "motion" in action_types:
        yield Mismatch("action_type", f"the {expected.source} has deltas or velocities", ACTION_SPACE_HINT)


def _find_unknown_convention(expected: Signature, actual: Signature) -> Iterator[Mismatch]:
    if not expected.is_adapt_to_pi_known:
        command = "acot serve CHECKPOINT" if actual.source == "client" else "acot import CHECKPOINT OUT"
        yield Mismatch(
            "convention",
            "the checkpoint does not record whether its joint signs and gripper scale match the robot's",
            f"If its openpi config has adapt_to_pi, as the ALOHA configs do by default, run `{command} "
            "--adapt-to-pi`. Otherwise, use --no-adapt-to-pi.",
        )


def _find_missing_metadata(expected: Signature, arm: Signature) -> Iterator[Mismatch]:
    """Without statistics, as from a stock openpi server, units and action type cannot be inferred."""
    if arm.source != "arm":
        return
    missing = {} if expected.embodiment.fps else {"control frequency": "data_fps = HZ"}
    pairs = zip(expected.embodiment.actions, arm.embodiment.actions, strict=False)
    for action, arm_action in pairs if expected.state is None else ():
        component = "gripper" if arm_action.kind == "gripper" else "joint"
        if not action.unit:
            missing[f"{component} unit"] = f'data_{component}_unit = "{arm_action.unit}"'
        if action.kind == "unknown" and component == "joint":
            missing["action type"] = 'data_action_type = "position"'
    if missing:
        yield Mismatch(
            "missing_metadata",
            f"the {expected.source} does not record its {', '.join(missing)}",
            f"Check the training data, and declare it in the profile: {', '.join(missing.values())}.",
        )


def _compare_declared_metadata(expected: Signature, actual: Signature) -> Iterator[Mismatch]:
    """Compare the declared units and kinds, and the action types inferred from the episodes."""
    conflicts, origin = [], "the training data" if expected.source == "policy" else "the dataset"
    pairs = zip(expected.embodiment.actions, actual.embodiment.actions, strict=True)
    for index, (reference, action) in enumerate(pairs):
        if reference.unit and action.unit and reference.unit != action.unit:
            yield Mismatch("units", f"{action.name} is in {action.unit}, not {reference.unit}")
        types = expected.get_action_type(index), actual.get_action_type(index)
        if reference.kind != action.kind and "unknown" not in (reference.kind, action.kind):
            conflicts.append(f"{action.name} is a {action.kind}, not a {reference.kind} as in {origin}")
        elif set(types) == {"position", "motion"} and "gripper" not in (reference.kind, action.kind):
            expected_type, actual_type = (name.replace("motion", "delta or velocity") for name in types)
            conflicts.append(f"{action.name} is a {actual_type}, not a {expected_type} as in {origin}")
    if conflicts:
        suffix = f" (and {len(conflicts) - 1} more actions differ)" if conflicts[1:] else ""
        yield Mismatch("action_type", conflicts[0] + suffix)
    elif (space := expected.embodiment.action_space) and actual.embodiment.action_space:
        for conflict in space.list_conflicts(actual.embodiment.action_space):
            yield Mismatch("action_type", f"{conflict} as in {origin}", "Check data.action_space.")


def _compare_magnitudes(expected: Signature, actual: Signature) -> Iterator[Mismatch]:
    """Detect undeclared unit differences from the statistics of both signatures."""
    embodiment = actual.embodiment
    pairs = list(zip(expected.embodiment.actions, embodiment.actions, strict=True))
    is_declared = np.array([bool(reference.unit and action.unit) for reference, action in pairs], bool)
    is_absolute = [
        "motion" not in (expected.get_action_type(index), actual.get_action_type(index))
        for index in range(len(pairs))
    ]
    for modality, names, expected_range, actual_range in (
        ("state", embodiment.state_names, expected.get_state_range(), actual.get_state_range()),
        ("action", embodiment.action_names, expected.get_action_range(), actual.get_action_range()),
    ):
        if expected_range is None or actual_range is None:
            continue
        absolute_mask = np.array(is_absolute if modality == "action" else [True] * len(names))
        is_rescaled = find_rescaled_dimensions(expected_range, actual_range, absolute_mask)
        if indices := np.flatnonzero(
            is_rescaled & ~is_declared if modality == "action" else is_rescaled
        ).tolist():
            rescaled_names = format_truncated_list([names[index] for index in indices])
            yield Mismatch(
                "units",
                f"its {modality} seems to be in other units ({rescaled_names}): "
                f"'{names[indices[0]]}' ranges from {format_range(actual_range, indices[0])}, "
                f"not from {format_range(expected_range, indices[0])}",
            )


def _compare_servo_grids(expected: Signature, actual: Signature) -> Iterator[Mismatch]:
    """Compare SO-101 units by their quantization, since degrees and -100 to 100 have equal magnitudes."""
    if expected.state is None or actual.state is None or actual.embodiment.state_dim % SO101_STATE_DIM:
        return
    # Each arm's last dimension is its gripper.
    joint_mask = np.arange(1, actual.embodiment.state_dim + 1) % SO101_STATE_DIM > 0
    units = [
        infer_servo_unit(np.array([statistics.min, statistics.max])[:, joint_mask])
        for statistics in (expected.state, actual.state)
    ]
    if set(units) == {"deg", "percent"}:
        yield Mismatch("units", f"the joints are in {units[1]}, not {units[0]}")


def _compare_ranges(expected: Signature, actual: Signature) -> Iterator[Mismatch]:
    """A policy cannot be scored on states far from those it was trained on."""
    if (expected.source, actual.source) != ("policy", "dataset"):
        return
    if expected.state is None or actual.observed_states is None:
        return
    fractions = expected.state.compute_outlier_mask(actual.observed_states).mean(0)
    if outliers := [
        f"{name} {fraction:.0%}"
        for name, fraction in zip(actual.embodiment.state_names, fractions, strict=True)
        if fraction > MAX_OUTLIER_FRACTION
    ]:
        yield Mismatch(
            "range",
            f"states lie far outside the training range, as if in other units ({', '.join(outliers)})",
            "Use a checkpoint that was trained on this robot.",
        )


def _compare_frequencies(expected: Signature, actual: Signature) -> Iterator[Mismatch]:
    expected_fps, fps = expected.embodiment.fps, actual.embodiment.fps
    is_replay = (expected.source, actual.source) == ("dataset", "arm")  # A replay resamples the episode.
    if not is_replay and not is_same_frequency(expected_fps, fps):
        yield Mismatch("fps", f"the control frequency is {fps:g} Hz, not {expected_fps:g} Hz")


def is_same_frequency(expected: float | None, actual: float | None) -> bool:
    """True if either is unknown."""
    return not (expected and actual) or abs(actual / expected - 1) <= FPS_TOLERANCE


def is_same_robot(expected: str, actual: str) -> bool:
    """True if either name is unknown."""
    return not (expected and actual) or normalize_robot(expected) == normalize_robot(actual)


def normalize_robot(robot: str) -> str:
    """Map LeRobot's names for this arm (so100, so101_follower, so_follower, bi_so100, ...) to so101."""
    return "so101" if re.search(r"(?<![a-z])so[-_ ]?(arm[-_ ]?)?(10[01]|follower)", robot.lower()) else robot
