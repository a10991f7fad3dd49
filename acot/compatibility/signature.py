"""The input of the compatibility check: a description of a policy, dataset, arm, suite or client.

Shapes: T frames, S state dimensions, A action dimensions.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal

import numpy as np

from acot.action_space import ActionSpace
from acot.codec.codec import Codec
from acot.codec.statistics import Statistics
from acot.compatibility.orientation import ImageSummary
from acot.errors import AcotError, ConfigError
from acot.types import Embodiment, Episode, EpisodeSource, Limits, Policy

Source = Literal["policy", "dataset", "arm", "suite", "client"]
ActionType = Literal["position", "motion", "unknown"]  # A motion is a delta or a velocity.

SAMPLED_EPISODE_COUNT, SAMPLED_IMAGE_COUNT = 20, 4
MIN_POSITION_CORRELATION, MIN_MOTION_CORRELATION = 0.9, 0.5
MAX_IDLE_ERROR_FRACTION = 0.25  # Of the magnitude of the state
MIN_STANDARD_ERRORS = 5  # A correlation is significant at this many standard errors from zero.


@dataclass(frozen=True)
class DataSummary:
    """Properties that are inferred from episodes. A checkpoint stores those of its training data."""

    action_types: tuple[ActionType, ...] = ()  # [A], or empty
    images: dict[str, ImageSummary] = field(default_factory=dict)  # By camera
    motion_gains: tuple[float, ...] = ()  # [A], or empty: a motion's change of the state per unit, or else 0


@dataclass(frozen=True)
class DeclaredMetadata:
    """A profile's `data_*` keys, which supply metadata that the training data lacks."""

    fps: float | None = None
    joint_unit: Literal["rad", "deg", "percent"] | None = None
    gripper_unit: str | None = None
    action_type: Literal["position"] | None = None
    action_space: ActionSpace | None = None


@dataclass(frozen=True)
class Signature:
    """One operand of the compatibility check, which skips every property that either operand lacks."""

    embodiment: Embodiment
    source: Source = "policy"
    state: Statistics | None = None
    actions: Statistics | None = None
    relative: Mapping[int, int] = field(default_factory=dict)  # Action -> subtracted state index
    summary: DataSummary = field(default_factory=DataSummary)
    observed_states: np.ndarray | None = None  # [T, S]
    limits: Limits | None = None
    home: np.ndarray | None = None  # [S], an arm's state in its home pose
    declared_metadata: DeclaredMetadata | None = None  # The `data_*` keys of an arm's profile
    is_adapt_to_pi_known: bool = True  # False for an import that does not record adapt_to_pi

    @classmethod
    def from_codec(cls, codec: Codec, summary: DataSummary | None = None) -> "Signature":
        state, actions = codec.robot_statistics["state"], codec.robot_statistics["actions"]
        summary = summary or DataSummary()
        # Without a summary: a position's mean offset from the state is within two standard deviations.
        mean_offset = np.take(actions.mean, list(codec.relative))
        state_std = np.take(state.std, list(codec.relative.values()))
        if not summary.action_types and np.linalg.norm(mean_offset) > 2 * np.linalg.norm(state_std):
            types: list[ActionType] = [
                "motion" if index in codec.relative else "unknown" for index in range(len(actions.mean))
            ]
            summary = replace(summary, action_types=tuple(types))
        signature = cls(codec.embodiment, "policy", state, actions, codec.relative, summary)
        return replace(signature, is_adapt_to_pi_known=codec.adapt_to_pi is not None)

    @classmethod
    def from_episodes(cls, embodiment: Embodiment, episodes: Sequence[Episode]) -> "Signature":
        """Empty and non-finite episodes are skipped, because dataset validation reports them."""
        valid_episodes = [
            episode
            for episode in episodes
            if len(episode) and np.isfinite(episode.state).all() and np.isfinite(episode.action).all()
        ]
        if not valid_episodes or not embodiment.state_dim or not embodiment.action_dim:
            return cls(embodiment, "dataset")
        states = np.concatenate([episode.state for episode in valid_episodes])
        actions = np.concatenate([episode.action for episode in valid_episodes])
        return cls(
            embodiment,
            "dataset",
            Statistics.from_stream(lambda: enumerate(states.T), embodiment.state_dim),
            Statistics.from_stream(lambda: enumerate(actions.T), embodiment.action_dim),
            summary=_summarize_actions(embodiment, valid_episodes),
            observed_states=states,
        )

    @classmethod
    def from_dataset(cls, dataset: EpisodeSource) -> "Signature":
        """Sample evenly spaced episodes, and the first image of some of them."""
        episodes: list[Episode] = []
        images: dict[str, list[np.ndarray]] = {camera: [] for camera in dataset.embodiment.cameras}
        for index in _sample_indices(len(dataset), SAMPLED_EPISODE_COUNT):
            with suppress(AcotError):  # Dataset validation reports a corrupt episode.
                episodes.append(dataset.read_episode(index))
        # `data.rotate = 0` declares the images upright, which disables the orientation check.
        is_upright = getattr(getattr(dataset, "config", None), "rotate", None) == 0
        for index in _sample_indices(len(dataset), 0 if is_upright else SAMPLED_IMAGE_COUNT):
            for camera, first_images in images.items():
                with suppress(AcotError):
                    first_images += islice(dataset.iter_frames(index, camera), 1)
        return cls.from_episodes(dataset.embodiment, episodes).attach_images(images)

    def attach_images(self, images: Mapping[str, Sequence[np.ndarray] | np.ndarray]) -> "Signature":
        """Return a copy that summarizes `images`: per camera, one uint8 RGB image or a list of them."""
        summaries = {
            camera: ImageSummary.from_images([frames] if isinstance(frames, np.ndarray) else frames)
            for camera, frames in images.items()
            if len(frames)
        }
        return replace(self, summary=replace(self.summary, images=summaries))

    def apply_declared_metadata(self, arm: "Signature") -> "Signature":
        """Return a copy whose missing units, kinds and frequency are filled from the arm's profile."""
        if (declared := arm.declared_metadata) is None:
            return self
        embodiment = self.merge_action_space(declared.action_space).embodiment
        embodiment = replace(embodiment, fps=embodiment.fps or declared.fps)
        if space := embodiment.action_space:
            space = replace(space, joint_unit=space.joint_unit or declared.joint_unit)
            return replace(self, embodiment=replace(embodiment, action_space=space))
        actions = list(embodiment.actions)
        for index, (action, arm_action) in enumerate(zip(actions, arm.embodiment.actions, strict=False)):
            is_gripper = arm_action.kind == "gripper"
            unit = action.unit or (declared.gripper_unit if is_gripper else declared.joint_unit) or ""
            kind = arm_action.kind if action.kind == "unknown" and declared.action_type else action.kind
            actions[index] = replace(action, unit=unit, kind=kind)
        return replace(self, embodiment=replace(embodiment, actions=tuple(actions)))

    def merge_action_space(self, declared: ActionSpace | None) -> "Signature":
        """Return a copy whose action space is completed by `declared`, which must not contradict it."""
        if declared is None:
            return self
        recorded = self.embodiment.action_space or declared
        if conflicts := recorded.list_conflicts(declared):
            raise ConfigError(
                f"The declared action space contradicts the one that the {self.source} records: "
                f"{'; '.join(conflicts)}. Correct or remove the declaration."
            )
        space = replace(recorded, **declared.get_declared_values())
        return replace(self, embodiment=replace(self.embodiment, action_space=space))

    def get_action_type(self, index: int) -> ActionType:
        """An inferred motion overrides the declared kind, because some formats assume positions."""
        kind = self.embodiment.actions[index].kind
        inferred_type = self.summary.action_types[index] if self.summary.action_types else "unknown"
        if kind in ("delta", "velocity") or inferred_type == "motion":
            return "motion"
        return "position" if kind == "position" else inferred_type

    def get_state_range(self) -> np.ndarray | None:
        """The 1st and 99th percentiles [2, S]."""
        return None if self.state is None else np.array([self.state.q01, self.state.q99])

    def get_action_range(self) -> np.ndarray | None:
        """The 1st and 99th percentiles [2, A]. A relative action has those of its state."""
        if self.actions is None or (state_range := self.get_state_range()) is None:
            return None
        bounds = np.array([self.actions.q01, self.actions.q99])
        bounds[:, list(self.relative)] = state_range[:, list(self.relative.values())]
        return bounds


def get_signature(policy: Policy) -> Signature:
    """Return the policy's signature. Without one in its metadata, only the embodiment is compared."""
    return policy.metadata.signature or Signature(policy.embodiment)


def _sample_indices(count: int, max_count: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, max_count), dtype=int).tolist()


def _summarize_actions(embodiment: Embodiment, episodes: Sequence[Episode]) -> DataSummary:
    """A position correlates with the next state, and a motion with the change of the state."""
    actions = np.concatenate([episode.action[:-1] for episode in episodes])
    next_states = np.concatenate([episode.state[1:] for episode in episodes])
    state_deltas = np.concatenate([np.diff(episode.state.astype(np.float64), axis=0) for episode in episodes])
    types: list[ActionType] = ["unknown"] * embodiment.action_dim
    gains = [0.0] * embodiment.action_dim
    # A declaration is checked against the data, so it must not disable the inference.
    is_declared = bool(embodiment.action_space and embodiment.action_space.is_state_comparable)
    for index, action in enumerate(embodiment.actions):
        state_index = embodiment.get_state_index(index)
        if state_index is None and (action.kind == "unknown" or is_declared) and index < embodiment.state_dim:
            state_index = index  # States and actions usually start with the same joints.
        if state_index is None or action.kind == "gripper":
            continue
        position_correlation = _compute_correlation(actions[:, index], next_states[:, state_index])
        motion_threshold = max(MIN_MOTION_CORRELATION, 2 * position_correlation)
        if position_correlation > MIN_POSITION_CORRELATION:
            types[index] = "position"
            continue
        tracking_error = np.linalg.norm(actions[:, index] - next_states[:, state_index])
        if tracking_error < MAX_IDLE_ERROR_FRACTION * np.linalg.norm(next_states[:, state_index]):
            continue  # It stays near the state, like the position of an idle joint.
        if _compute_correlation(actions[:, index], state_deltas[:, state_index]) > motion_threshold:
            types[index] = "motion"
            covariance = np.cov(actions[:, index], state_deltas[:, state_index])
            gains[index] = float(covariance[0, 1] / covariance[0, 0])
    return DataSummary(tuple(types), motion_gains=tuple(gains) if any(gains) else ())


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's coefficient, or 0 if it is undefined or not significant."""
    if len(first) < 2 or first.min() == first.max() or second.min() == second.max():
        return 0.0
    coefficient = float(np.corrcoef(first, second)[0, 1])
    return coefficient if abs(coefficient) * len(first) ** 0.5 > MIN_STANDARD_ERRORS else 0.0
