"""The result of training. It is separate from the trainer, so that naming its type imports no torch."""

from dataclasses import dataclass
from pathlib import Path

from acot.evaluation.intervals import compute_wilson_interval


@dataclass(frozen=True)
class TrainResult:
    """The outcome of `train`.

    Attributes:
        checkpoint: The directory of the last checkpoint.
        step: The step of that checkpoint.
        finished: False if Ctrl-C, SIGTERM or SIGUSR1 stopped the run before train.steps, or before its
            last closed-loop evaluation.
        validation: The checkpoint's metrics on held-out episodes and on train.eval_suite. Empty if it was
            not validated.
    """

    checkpoint: Path
    step: int
    finished: bool
    validation: dict[str, float]


def format_success(validation: dict[str, float]) -> str:
    """The closed-loop success in a checkpoint's `validation`, with its interval."""
    success_count, episode_count = int(validation["success_count"]), int(validation["episode_count"])
    low, high = compute_wilson_interval(success_count, episode_count)
    return (
        f"{success_count} of {episode_count} validation scenes succeeded, {validation['success_rate']:.0%} "
        f"(95% interval {low:.0%} to {high:.0%})"
    )
