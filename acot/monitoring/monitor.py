"""Predicts failures at run time from the disagreement between samples and between consecutive plans."""

import warnings
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from acot.codec.rotations import Rotations
from acot.types import Plan

MONITOR_SAMPLE_COUNT = 4  # The `Request.samples` that the monitor needs
# Drift is the distance from the previous plan, departure is the distance between the chunk and its
# reference, and spread is the standard deviation over samples. The names are keys of outcomes.jsonl.
REFERENCE_SIGNALS = ("reference_drift", "departure", "reference_spread")
CHUNK_SIGNALS = ("chunk_drift", "chunk_spread")
WINDOW_SIZE = 5  # Number of recent plans that a score averages


class ThresholdWarning(UserWarning):
    """The threshold was calibrated under other conditions, and is not applied."""


@dataclass(frozen=True)
class ScoreConditions:
    """The inference settings that affect scores. A threshold applies only under equal conditions."""

    checksum: str  # Of the weights and the codec
    precision: str
    flow_steps: int
    replan_interval: int  # Control steps between plans
    sample_count: int  # Per plan


@dataclass(frozen=True)
class Assessment:
    """The monitor's result for one plan.

    Attributes:
        step: Control step of the plan's observation.
        score: Mean of the reference signals over recent plans. Without an EAR, equal to `chunk_score`.
        chunk_score: Mean of the chunk signals over recent plans.
        signals: The signals that are defined for this plan, in standard deviations of the actions.
        alarm: Whether `score` exceeds the threshold.
    """

    step: int
    score: float
    chunk_score: float
    signals: dict[str, float]
    alarm: bool


class Monitor:
    """Scores the plans of one episode. Create one with `policy.monitor()`.

    Args:
        scale: Standard deviation of each action dimension, [A].
        threshold: The score above which an alarm is raised. None disables alarms.
        conditions: The inference settings of the plans, if available.
        rotations: The rotation dimensions of the actions. Equivalent rotations have distance 0.
    """

    def __init__(
        self,
        scale: np.ndarray,
        threshold: float | None = None,
        conditions: ScoreConditions | None = None,
        rotations: Rotations | None = None,
    ) -> None:
        self.scale, self.threshold, self.conditions = np.asarray(scale), threshold, conditions
        self.rotations = rotations or Rotations()
        self._previous: tuple[int, Plan] | None = None
        self._recent_signals: deque[dict[str, float]] = deque(maxlen=WINDOW_SIZE)

    def assess(self, step: int, plan: Plan) -> Assessment:
        """Score the next plan of the episode.

        Args:
            step: Control step of the plan's observation.
            plan: The plan. A calibrated threshold applies only if it has `samples=4`.

        Returns:
            The plan's scores, and whether they raise an alarm.
        """
        self._recent_signals.append(signals := self._compute_signals(step, plan))
        self._previous = step, plan
        chunk_score = self._compute_score(CHUNK_SIGNALS)
        score = chunk_score if plan.reference is None else self._compute_score(REFERENCE_SIGNALS)
        return Assessment(step, score, chunk_score, signals, self._is_alarm(score, len(plan.action_samples)))

    def _is_alarm(self, score: float, sample_count: int) -> bool:
        if self.threshold is None:
            return False
        # With fewer samples, the spread signals are biased or missing.
        if self.conditions and sample_count < self.conditions.sample_count:
            warnings.warn(
                f"The threshold was calibrated for samples={self.conditions.sample_count}, but a plan has "
                f"{sample_count}, so it raises no alarm.",
                ThresholdWarning,
                stacklevel=1,
            )
            return False
        return score > self.threshold

    def _compute_score(self, names: tuple[str, ...]) -> float:
        values = [signals[name] for signals in self._recent_signals for name in names if name in signals]
        return fmean(values) if values else 0.0

    def _compute_signals(self, step: int, plan: Plan) -> dict[str, float]:
        signals: dict[str, float | None] = {}
        for name, (steps, samples) in _get_trajectories(plan).items():
            if len(samples) > 1:
                spread = samples[:MONITOR_SAMPLE_COUNT].std(0, ddof=1)
                signals[f"{name}_spread"] = self._compute_normalized_rms(spread)
            if self._previous and (previous := _get_trajectories(self._previous[1]).get(name)):
                previous_steps, previous_samples = previous
                signals[f"{name}_drift"] = self._compute_distance(
                    previous_steps + self._previous[0], previous_samples[0], steps + step, samples[0]
                )
        if plan.reference is not None and plan.reference_steps is not None:
            signals["departure"] = self._compute_distance(
                plan.action_steps, plan.actions, plan.reference_steps, plan.reference
            )
        return {name: value for name, value in signals.items() if value is not None}

    def _compute_distance(
        self, steps: np.ndarray, trajectory: np.ndarray, query_steps: np.ndarray, query: np.ndarray
    ) -> float | None:
        """Return the distance of `query` from the interpolated `trajectory`, or None without an overlap."""
        overlap = (query_steps >= steps[0]) & (query_steps <= steps[-1])
        if not overlap.any():
            return None
        expected = np.array([np.interp(query_steps[overlap], steps, values) for values in trajectory.T]).T
        return self._compute_normalized_rms(expected - self.rotations.align_actions(query[overlap], expected))

    def _compute_normalized_rms(self, differences: np.ndarray) -> float:
        return float(np.sqrt(np.mean(np.square(differences / self.scale))))


def _get_trajectories(plan: Plan) -> Mapping[str, tuple[np.ndarray, np.ndarray]]:
    """Return the steps [horizon] and the samples [N, horizon, A] of the chunk and of any reference."""
    trajectories = {"chunk": (plan.action_steps, plan.action_samples)}
    if plan.reference_steps is not None and plan.reference_samples is not None:
        trajectories["reference"] = plan.reference_steps, plan.reference_samples
    return trajectories
