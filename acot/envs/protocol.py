"""The interface between a simulator and `acot eval` or `acot data record`.

Suites run in worker processes, possibly in a different Python environment. A suite's module may therefore
depend only on NumPy, its simulator, and the acot modules that need nothing else.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, Protocol

from acot.errors import ConfigError
from acot.types import Embodiment, Env, Policy

StepLimits = Literal["usual", "authors"]  # The benchmark's defaults, or ACoT-VLA's longer limits


def validate_default_step_limits(suite: str, step_limits: StepLimits) -> None:
    if step_limits != "usual":
        raise ConfigError(f"--step-limits must be 'usual' for the suite '{suite}', got '{step_limits}'.")


class SceneSplit(IntEnum):
    """Part of every scene's seed, so the scenes of two splits are disjoint."""

    DEMONSTRATION = 1
    EVALUATION = 2
    CALIBRATION = 3
    VALIDATION = 4  # For choosing among a run's checkpoints


@dataclass(frozen=True)
class Task:
    name: str
    episode_count: int | None = None  # None if the benchmark specifies no count
    has_fixed_initial_states: bool = False  # If True, only `episode_count` initial states exist.
    groups: Mapping[str, str] = field(default_factory=dict)  # Such as {"category": "Light Conditions"}
    unavailable_reason: str = ""  # Empty if the task can run on this machine


@dataclass(frozen=True)
class Scene:
    """Determines an episode's initial state."""

    task: str
    seed: tuple[int, ...]  # (split, --seed, episode id), and the attempt index when recording
    repeat_index: int = 0  # The episode's index within its task. It selects among fixed initial states.

    @property
    def split(self) -> SceneSplit:
        return SceneSplit(self.seed[0])

    @property
    def episode_id(self) -> int:
        """Depends only on `task` and `repeat_index`."""
        return self.seed[2]


class TaskEnv(Env, Protocol):
    """One episode. It renders only when `images` is called, and that call has no side effects."""

    max_steps: int

    def has_failed(self) -> bool:
        """Whether success is no longer possible. By default, only the step limit ends a failure."""
        return False

    def describe_outcome(self) -> str:
        """What the arm has achieved, as a sentence without a final period."""
        ...

    def compute_scores(self) -> dict[str, float]:
        """The benchmark's metrics other than success, each in [0, 1]."""
        return {}

    def create_expert(self) -> Policy:
        """The scripted policy, which receives no images. Raises AcotError if the task has none."""
        ...


class Suite(Protocol):
    """A set of tasks, constructed as `Class(name, step_limits, **suite_options)`.

    An AcotError or ImportError, also within an episode, is a setup error and ends the command. Any other
    exception is a simulator error, which affects only its episode.
    """

    embodiment: Embodiment
    tasks: Sequence[Task]
    max_concurrent_episodes: int  # With 1, `start_episode` ends the previous episode.
    replan_every: int | None  # In steps, if the benchmark specifies it. None executes half of each chunk.
    # `protocol` and `versions` are stored in the report and must be equal across shards, so no local paths.
    protocol: dict[str, Any]  # Step limits, image sizes and other settings that affect the results
    versions: dict[str, str]  # Of the simulator's packages

    def start_episode(self, scene: Scene) -> TaskEnv:
        """Must be deterministic in `scene`, regardless of earlier episodes."""
        ...
