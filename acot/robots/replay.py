"""Replays a recorded demonstration on an arm."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from acot.codec.action_converter import ActionConverter
from acot.compatibility import create_converter, validate_compatibility
from acot.compatibility.signature import Signature
from acot.control.clock import Clock
from acot.control.compatibility import get_arm_signature
from acot.control.guards import compute_clip_mask, describe_clipping
from acot.control.interpolation import move_to_pose
from acot.control.loop import Tick
from acot.data.dataset import Dataset
from acot.data.selection import KEEP_FAILED_HINT, find_episode_index
from acot.errors import DatasetError
from acot.kinematics.errors import InverseKinematicsError
from acot.robots.composite_arm import CompositeArm
from acot.robots.motions import enable_arm, follow_targets
from acot.types import Episode, ProgressCallback, ignore_progress

MAX_REPLAY_SECONDS = 3600
MAX_OVERSHOOT_FRACTION, MAX_STATE_OFFSET_FRACTION = 0.1, 0.1  # Fractions of a joint's range


@dataclass(frozen=True)
class ReplayResult:
    """The field names are --json keys."""

    steps: int
    interrupted: bool
    guard_events: dict[str, int]
    largest_errors: dict[str, float]  # The maximum tracking error per joint, in the policy's units


def select_episode(dataset: Dataset, key: str | None) -> int:
    """The index in `dataset` of the episode that `key` names, as in data.exclude. By default the first."""
    if key is not None:
        return find_episode_index(dataset, key)
    if not dataset.source_indices:
        raise DatasetError(f"{dataset.path}: there is no episode to replay. {KEEP_FAILED_HINT}")
    return 0


def resample_actions(arm: CompositeArm, dataset: Dataset, episode_index: int, speed: float) -> np.ndarray:
    """An episode's commands [T, A] at the arm's control frequency, and at `speed` times the recorded speed.

    They never exceed the fraction `speed` of the arm's speed limit, so the guards do not alter the path.
    """
    actions = _read_validated_actions(arm, dataset, episode_index)
    fps = dataset.embodiment.fps or arm.profile.data_fps
    assert fps  # The compatibility check rejects an unknown frequency.
    durations = np.maximum(1 / fps, (np.abs(np.diff(actions, axis=0)) / arm.limits.speed).max(1)) / speed
    times = np.append(0, np.cumsum(durations))
    if times[-1] > MAX_REPLAY_SECONDS:
        raise DatasetError(
            f"{dataset.path}: the episode would take over an hour. Choose another, or increase --speed."
        )
    tick_times = np.arange(np.ceil(times[-1] * arm.profile.fps) + 1) / arm.profile.fps
    return np.column_stack([np.interp(tick_times, times, column) for column in actions.T])


def replay_actions(
    arm: CompositeArm,
    actions: np.ndarray,
    clock: Clock,
    should_stop: Callable[[], bool],
    progress: ProgressCallback = ignore_progress,
) -> ReplayResult:
    """Move slowly to the first of `actions` [T, A], execute all of them, and hold."""
    env, guard = enable_arm(arm, clock)
    max_errors, step_count = np.zeros(actions.shape[1]), 0

    def track_errors(tick: Tick) -> None:
        nonlocal step_count
        np.maximum(
            max_errors, np.abs(tick.observation.state - actions[max(0, step_count - 1)]), out=max_errors
        )
        step_count += 1
        progress("Replaying", step_count, len(actions), "")

    if move_to_pose(env, actions[0], should_stop, guard):
        follow_targets(env, guard, iter(actions).__next__, should_stop, track_errors, len(actions))
    errors_by_joint = dict(zip(arm.embodiment.action_names, max_errors.tolist(), strict=True))
    return ReplayResult(step_count, step_count < len(actions), dict(guard.events), errors_by_joint)


def _convert_to_joints(episode: Episode, converter: ActionConverter, home: np.ndarray) -> Episode:
    """Each delta or velocity applies to its recorded state, since their sum drifts from that path."""
    states, commands = [], [home]
    for state, action in zip(episode.state, episode.action, strict=True):
        states.append(positions := converter.decode_state(state, commands[-1]))
        commands.append(converter.decode_action(action, positions, positions))
    return replace(episode, state=np.array(states), action=np.array(commands[1:]))


def _read_validated_actions(arm: CompositeArm, dataset: Dataset, episode_index: int) -> np.ndarray:
    episode = dataset.read_episode(episode_index)
    low, high = arm.limits.low, arm.limits.high

    def create_error(cause: str) -> DatasetError:
        return DatasetError(f"{dataset.path}: {episode.name} cannot be replayed. {cause}")

    if not len(episode) or not (np.isfinite(episode.action).all() and np.isfinite(episode.state).all()):
        raise create_error("It is empty, or contains a non-finite value.")
    signature = Signature.from_episodes(replace(dataset.embodiment, cameras=()), [episode])
    arm_signature = get_arm_signature(arm, arm.profile.declared_metadata)
    validate_compatibility(
        signature, arm_signature, f"{dataset.path}: {episode.name} cannot be replayed on {arm.profile.file}"
    )
    if converter := create_converter(signature, arm_signature):
        try:
            episode = _convert_to_joints(episode, converter, arm.home)
        except InverseKinematicsError as error:
            raise create_error(f"{error} Check the action space and [kinematics].") from None
    actions, joints = episode.action.astype(np.float64), arm.embodiment.actions
    hint = f"Check the units and the limits in {arm.profile.file}."
    for joint_index, (joint, values) in enumerate(zip(joints, actions.T, strict=True)):
        span = high[joint_index] - low[joint_index]
        margin = MAX_OVERSHOOT_FRACTION * span
        if values.min() < low[joint_index] - margin or values.max() > high[joint_index] + margin:
            raise create_error(
                f"Its {joint.name} ranges from {values.min():.3g} to {values.max():.3g}, but the "
                f"arm's limits are {low[joint_index]:.3g} to {high[joint_index]:.3g} {joint.unit}. {hint}"
            )
        max_offset = MAX_STATE_OFFSET_FRACTION * span
        if (
            joint.kind == "position"
            and np.median(np.abs(values - episode.state[:, joint_index])) > max_offset
        ):
            raise create_error(
                f"Its actions for {joint.name} are far from its state, so they "
                + ("do not match the action space." if converter else "are not positions.")
            )
    clip_counts = compute_clip_mask(joints, low, high, actions).sum(0)
    if clipping := describe_clipping(joints, arm.limits, clip_counts):
        warnings.warn(f"{episode.name}: {clipping}", stacklevel=1)
    return np.clip(actions, low, high)
