"""Hooks into `evaluate_suite`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from acot.envs.protocol import Scene
from acot.evaluation.summary import Outcome
from acot.types import Embodiment, Plan


@dataclass(frozen=True)
class Rollout:
    """A finished episode."""

    suite: str
    scene: Scene
    outcome: Outcome
    plans: Sequence[Plan] = ()  # For the scripted expert, only after a failure
    keyframes: Sequence[tuple[int, Mapping[str, bytes]]] = ()  # (step, JPEG image by camera)
    policy_embodiment: Embodiment | None = None  # Set if the plans were converted to joint positions
    replan_every: int | None = None  # Steps between the plans. None is half a chunk.


class EvaluationCallback:
    """Base class of the callbacks of `evaluate_suite`. Its methods do nothing."""

    def start_evaluation(self, output_directory: Path | None) -> None:
        """Called before the first episode. `output_directory` is None if the evaluation writes no files."""

    def needs_keyframes(self, episode_id: int) -> bool:
        """Whether to fill `Rollout.keyframes`. Built-in suites never do: their episodes can be replayed."""
        return False

    def process_rollout(self, rollout: Rollout) -> None:
        """Called for each episode, in order of completion, after its outcome is logged."""

    def finish_evaluation(self) -> None:
        """Called after the workers have stopped and the report is written, but not after an exception."""
