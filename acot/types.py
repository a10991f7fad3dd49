"""The data types and protocols that all packages share. Arrays are NumPy, in the robot's units.

Shapes: T frames, S state dimensions, A action dimensions, H action horizon, R reference horizon, N samples.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from acot.action_space import ActionSpace

if TYPE_CHECKING:  # Not at run time: simulator workers import this module with only NumPy installed.
    from acot.compatibility.signature import Signature
    from acot.kinematics.workspace import Workspace
    from acot.monitoring.monitor import Monitor

ActionKind = Literal["position", "delta", "velocity", "gripper", "unknown"]


@dataclass(frozen=True)
class Dimension:
    """One action dimension. `state_index` is the state dimension that measures the same quantity."""

    name: str
    unit: str = ""
    kind: ActionKind = "unknown"
    state_index: int | None = None


@dataclass(frozen=True)
class Embodiment:
    """A robot's observation and action spaces.

    Attributes:
        robot: Robot type, or "" if unknown.
        state_names: Name of each state dimension.
        actions: Name, unit and kind of each action dimension.
        cameras: Camera names, in the order of the model's inputs.
        fps: Control frequency in Hz, or None if unknown.
        action_space: The declared meaning of the values, by which actions are converted to joint positions.
    """

    robot: str
    state_names: tuple[str, ...]
    actions: tuple[Dimension, ...]
    cameras: tuple[str, ...]
    fps: float | None = None
    action_space: ActionSpace | None = None

    @property
    def state_dim(self) -> int:
        """Number of state dimensions."""
        return len(self.state_names)

    @property
    def action_dim(self) -> int:
        """Number of action dimensions."""
        return len(self.actions)

    @property
    def action_names(self) -> tuple[str, ...]:
        """Name of each action dimension."""
        return tuple(dimension.name for dimension in self.actions)

    def keep_only_names(self) -> Embodiment:
        """Return a copy without the control frequency, and without the meaning of the actions."""
        return replace(self, actions=tuple(map(Dimension, self.action_names)), fps=None, action_space=None)

    def get_state_index(self, action_index: int) -> int | None:
        """Find the state dimension that measures an action dimension.

        Args:
            action_index: Index of the action dimension.

        Returns:
            The declared index. Without one, `action_index` if all dimensions have default names, else None.
        """
        state_index = self.actions[action_index].state_index
        default_names = tuple(make_default_names(prefix, self.action_dim) for prefix in ("state", "action"))
        if state_index is None and (self.state_names, self.action_names) == default_names:
            return action_index
        return state_index


def make_default_names(prefix: str, count: int) -> tuple[str, ...]:
    """Return names for unnamed dimensions: state_0, state_1 and so on."""
    return tuple(f"{prefix}_{index}" for index in range(count))


def compute_gripper_mask(embodiment: Embodiment, modality: str = "action") -> np.ndarray:
    """Return a boolean mask of the gripper dimensions of the "action" [A] or the "state" [S]."""
    if modality == "action":
        return np.array([action.kind == "gripper" for action in embodiment.actions], bool)
    measured = {action.state_index for action in embodiment.actions if action.kind == "gripper"}
    names = enumerate(embodiment.state_names)
    return np.array([index in measured or "gripper" in name.lower() for index, name in names], bool)


@dataclass(frozen=True)
class Observation:
    """The policy's input at one timestep.

    Attributes:
        images: A uint8 RGB image [height, width, 3] of any size for each camera.
        state: Measured robot state [S].
        instruction: The task, in natural language.
    """

    images: Mapping[str, np.ndarray]
    state: np.ndarray
    instruction: str


@dataclass(frozen=True)
class Plan:
    """The policy's output: sampled action chunks, and the references that guided them.

    Attributes:
        action_samples: Action chunks [N, H, A].
        action_steps: Time of each action [H], in control steps after the observation.
        reference_samples: References [N, R, A], or None without an EAR.
        reference_steps: Time of each reference waypoint [R] in control steps, or None without an EAR.
    """

    action_samples: np.ndarray
    action_steps: np.ndarray
    reference_samples: np.ndarray | None = None
    reference_steps: np.ndarray | None = None

    @property
    def actions(self) -> np.ndarray:
        """The chunk to execute, [H, A]."""
        return self.action_samples[0]

    @property
    def reference(self) -> np.ndarray | None:
        """The coarse trajectory that guided `actions`, [R, A]."""
        return None if self.reference_samples is None else self.reference_samples[0]


@dataclass(frozen=True)
class Request:
    """All inputs that determine a plan. Policies are stateless, so the caller passes any history here.

    Attributes:
        observation: The current observation.
        seed: Seed of the sampling noise.
        samples: Number of chunks to sample from one backbone pass.
        reference: A reference [R, A] to use instead of a sampled one.
        previous: The previous plan. The new chunk continues from its remaining actions.
        executed: Number of actions of `previous` that were executed before the observation.
        delay: Number of further actions of `previous` that will be executed before the new plan arrives.
            The new chunk starts with them (real-time chunking).
    """

    observation: Observation
    seed: int = 0
    samples: int = 1
    reference: np.ndarray | None = None
    previous: Plan | None = None
    executed: int = 0
    delay: int = 0


@dataclass(frozen=True)
class PolicyMetadata:
    """A policy's identity and inference settings. A field is None or empty if it is unknown.

    Attributes:
        location: Checkpoint directory or server URL.
        checksum: Digest of the weights and the codec. For openpi's own server, of its URL and layout.
        precision: Inference precision.
        flow_steps: Integration steps of each expert.
        image_size: Size in pixels to which the longer image edge is resized.
        signature: Statistics of the training data, for the compatibility check.
    """

    location: str = ""
    checksum: str | None = None
    precision: str | None = None
    flow_steps: int | None = None
    image_size: int | None = None
    signature: Signature | None = None


class Policy(Protocol):
    """Maps observations to plans. A subclass must define only `embodiment` and `plan_batch`.

    Attributes:
        embodiment: The robot that the policy controls.
        metadata: The policy's identity and inference settings.
    """

    embodiment: Embodiment
    metadata: PolicyMetadata = PolicyMetadata()

    def plan_batch(self, requests: Sequence[Request]) -> list[Plan]:
        """Plan for several requests at once.

        Args:
            requests: The requests, possibly none.

        Returns:
            One plan per request. A plan does not depend on the other requests, up to rounding.

        Raises:
            AcotError: If a request is invalid.
        """
        ...

    def plan(
        self,
        observation: Observation,
        *,
        seed: int = 0,
        samples: int = 1,
        reference: np.ndarray | None = None,
        previous: Plan | None = None,
        executed: int = 0,
        delay: int = 0,
    ) -> Plan:
        """Plan for one observation.

        Args:
            observation: The current observation.
            seed: Seed of the sampling noise.
            samples: Number of chunks to sample.
            reference: A reference [R, A] to use instead of a sampled one.
            previous: The previous plan, from whose remaining actions the new chunk continues.
            executed: Number of actions of `previous` that were executed before the observation.
            delay: Number of further actions that will be executed before the new plan arrives.

        Returns:
            The plan, in the robot's units. It is not clipped to the arm's limits.

        Raises:
            AcotError: If an argument is invalid.
        """
        return self.plan_batch([Request(observation, seed, samples, reference, previous, executed, delay)])[0]

    def check_instruction(self, instruction: str) -> None:
        """Validate an instruction without planning. The default accepts any.

        Args:
            instruction: The task, in natural language.

        Raises:
            AcotError: If the policy cannot use `instruction`.
        """
        return None

    def monitor(self, replan_every: int | None = None) -> Monitor | None:
        """Create a failure monitor for one episode.

        Args:
            replan_every: Control steps between plans. None is half a chunk.

        Returns:
            A new monitor, or None (the default) if the policy has no action statistics.
        """
        return None

    def warm_up(self, requests: int = 1, samples: int = 1) -> None:
        """Prepare for inference, so that the first plan is not slow. The default does nothing.

        Args:
            requests: Maximum number of requests per `plan_batch` call.
            samples: Maximum value of `Request.samples`.
        """
        return None

    def close(self) -> None:
        """Release connections and other resources. It may be called repeatedly. The default does nothing."""
        return None


class _PolicyAdapter(Policy):
    """Delegates to a duck-typed policy, and supplies the defaults for the members that it lacks."""

    def __init__(self, policy: Any) -> None:
        self._policy = policy
        self.embodiment = policy.embodiment
        # Other libraries' policies, such as openpi's, have a `metadata` dict.
        if isinstance(metadata := getattr(policy, "metadata", None), PolicyMetadata):
            self.metadata = metadata

    def plan_batch(self, requests: Sequence[Request]) -> list[Plan]:
        return self._policy.plan_batch(requests)

    def check_instruction(self, instruction: str) -> None:
        self._call_if_defined("check_instruction", instruction)

    def monitor(self, replan_every: int | None = None) -> Monitor | None:
        # In acot 0.3.0, `monitor` had no parameter.
        return self._call_if_defined("monitor", *([] if replan_every is None else [replan_every]))

    def warm_up(self, requests: int = 1, samples: int = 1) -> None:
        self._call_if_defined("warm_up", requests, samples)

    def close(self) -> None:
        self._call_if_defined("close")

    def _call_if_defined(self, name: str, *arguments: object) -> Any:
        method = getattr(self._policy, name, None)
        return method(*arguments) if callable(method) else None


def ensure_policy(policy: Any) -> Policy:
    """Return `policy` with every member of `Policy`. It needs only `embodiment` and `plan_batch`."""
    is_complete = Policy in type(policy).__mro__ and isinstance(policy.metadata, PolicyMetadata)
    return policy if is_complete else _PolicyAdapter(policy)


@dataclass(frozen=True)
class Limits:
    """An arm's position and speed limits, each [A]. `speed` is in action units per second.

    `workspace` has the kinematics and the Cartesian limits, if they are known.
    """

    low: np.ndarray
    high: np.ndarray
    speed: np.ndarray
    workspace: Workspace | None = None


class Env(Protocol):
    """A real or simulated arm that has been reset for one task."""

    embodiment: Embodiment
    limits: Limits
    instruction: str

    def state(self) -> np.ndarray:
        """Return the measured state [S]."""
        ...

    def images(self) -> dict[str, np.ndarray]:
        """Return the latest uint8 RGB image of each camera."""
        ...

    def step(self, command: np.ndarray) -> None:
        """Send a command [A], and return when the next one is due."""
        ...

    def hold(self) -> None:
        """Stop at the current pose, without releasing the gripper."""
        ...

    def has_succeeded(self) -> bool:
        """Return whether the task is complete. Always False without a success detector."""
        ...


@dataclass(frozen=True)
class Episode:
    """One demonstration or rollout, without its images. Action t follows observation t."""

    name: str
    state: np.ndarray  # [T, S] float32
    action: np.ndarray  # [T, A] float32
    instructions: Sequence[str]  # [T]; empty strings where the data has none
    subtasks: Sequence[range] = ()  # Each segment's frames, from its start to its success

    def __len__(self) -> int:
        return len(self.action)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the states and actions, independent of the file's path and format."""
        return hashlib.blake2b(self.state.tobytes() + self.action.tobytes(), digest_size=8).hexdigest()


@dataclass(frozen=True)
class DatasetProblem:
    """A dataset validation result. An error stops training; a warning does not."""

    severity: Literal["error", "warning"]
    message: str
    episode: str | None = None
    frame: int | None = None  # Also part of `message`
    code: str = "format"  # The kind of problem. The default is for a reader's notes on its files.
    last_frame: int | None = None  # With `frame`, an inclusive range
    camera: str | None = None
    lag: int | None = None  # Frames by which `camera` lags the state
    fix: str | None = None  # One TOML line for [data] that removes the problem

    def __str__(self) -> str:
        needs_prefix = self.episode and f"{self.episode}:" not in self.message
        return f"{self.episode}: {self.message}" if needs_prefix else self.message


@dataclass(frozen=True)
class EpisodeMetadata:
    """The properties of an episode that are available without reading it."""

    name: str  # Unique within the dataset
    episode_id: int | None  # The integer in `name`
    success: bool | None = None
    color_order: Literal["rgb", "bgr"] | None = "rgb"  # The format's default; None if it is ambiguous
    has_explicit_color_order: bool = False  # The file declares `color_order`.
    rotation: int = 0  # Counterclockwise degrees that make the images upright
    is_validation: bool = False  # The dataset assigns it to the validation split.


class EpisodeSource(Protocol):
    """A dataset in any format. An unreadable episode keeps its index, and raises AcotError when read.

    A source is pickled for worker processes, so it must not hold open files.
    """

    path: Path
    format: str
    is_written_by_acot: bool = False  # True for `acot run`, `acot data record` or `acot data convert`
    trial_count: int = 0  # Episodes that `acot run` recorded with a policy in control
    embodiment: Embodiment
    columns: dict[str, list[str]]  # The columns that are concatenated into "state" and "action"
    episode_metadata: list[EpisodeMetadata]
    problems: list[DatasetProblem]  # Dataset-level problems, detected when it was opened

    def __len__(self) -> int:
        return len(self.episode_metadata)

    @property
    def layout(self) -> str:
        """The format, and whether acot wrote it. Datasets with equal layouts need the same data settings."""
        return self.format.split()[0] + (" by acot" if self.is_written_by_acot else "")

    def read_episode(self, index: int) -> Episode:
        """Read the states, actions and instructions, without decoding images."""
        ...

    def iter_frames(self, index: int, camera: str) -> Iterator[np.ndarray]:
        """Yield exactly one uint8 image [height, width, 3] per timestep of the episode."""
        ...

    def list_files(self, index: int) -> list[Path]:
        """List every file that the episode's images depend on."""
        ...

    def count_unused_frames(self, index: int, camera: str) -> int:
        """Count the episode's video frames that no timestamp selects. Only LeRobot has timestamps."""
        return 0


# Arguments: the stage name, the completed count, the total count and a short status text
ProgressCallback = Callable[[str, int, int, str], None]


def ignore_progress(stage: str, completed_count: int, total_count: int, status: str) -> None:
    """The `ProgressCallback` that does nothing."""
