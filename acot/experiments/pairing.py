"""Paired differences between evaluations on the same scenes, or on the same held-out episodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from acot.ablation.comparison import Interval, compute_paired_difference, compute_paired_error_difference
from acot.experiments.stored_evaluations import SUCCESS_RATE, StoredEvaluation

MIN_PAIR_COUNT = 2  # An interval needs a variance.


@dataclass(frozen=True)
class EvaluatedRun:
    name: str
    evaluations: list[StoredEvaluation]
    is_report: bool  # The user named an evaluation, so its policy settings are part of what is compared.


@dataclass(frozen=True)
class PairedDifference:
    """The field names are --json keys. Values are means over the paired scenes or episodes."""

    run: str
    baseline: str
    source: str  # The suite or the dataset
    split: str | None  # Of a suite's scenes: "evaluation", or "validation" during training
    metric: str
    episodes: int  # The number of pairs
    value: float
    baseline_value: float
    difference: float
    difference_interval: Interval
    step: int | None
    baseline_step: int | None
    policy_differences: dict[str, list[Any]]  # The run's and the baseline's value, by setting
    reports: list[str]  # The run's and the baseline's


@dataclass(frozen=True)
class UnpairedEvaluation:
    run: str
    baseline: str
    source: str
    reason: str


def compute_paired_differences(
    runs: Sequence[EvaluatedRun],
) -> tuple[list[PairedDifference], list[UnpairedEvaluation]]:
    """Pair each evaluation with one of the first earlier run that has a comparable evaluation."""
    differences, unpaired = [], []
    for run_index, run in enumerate(runs):
        for evaluation in run.evaluations:
            candidates = [
                (
                    baseline,
                    candidate,
                    _find_mismatch(evaluation, candidate, run.is_report and baseline.is_report),
                )
                for baseline in runs[:run_index]
                for candidate in _sort_by_similarity(baseline.evaluations, evaluation)
            ]
            if matches := [(baseline, candidate) for baseline, candidate, reason in candidates if not reason]:
                differences.append(_compute_difference(run, evaluation, *matches[0]))
            elif candidates:
                baseline, _, reason = candidates[0]
                unpaired.append(UnpairedEvaluation(run.name, baseline.name, evaluation.source, reason))
    return differences, list(dict.fromkeys(unpaired))


def drop_superseded_evaluations(evaluations: Sequence[StoredEvaluation]) -> list[StoredEvaluation]:
    """Drop an evaluation if one of a newer checkpoint, or a larger one, covers it with equal settings."""
    retained: list[StoredEvaluation] = []
    for evaluation in sorted(evaluations, key=lambda item: (-(item.step or 0), -len(item.scores))):
        if not any(
            (other.conditions, other.policy_settings) == (evaluation.conditions, evaluation.policy_settings)
            and other.scores.keys() >= evaluation.scores.keys()
            for other in retained
        ):
            retained.append(evaluation)
    return retained


def _sort_by_similarity(
    candidates: Sequence[StoredEvaluation], evaluation: StoredEvaluation
) -> list[StoredEvaluation]:
    """The candidates of the same type, the most similar first."""
    split = evaluation.conditions.get("split")  # None for a dataset
    return sorted(
        (candidate for candidate in candidates if candidate.conditions.get("split") == split),
        key=lambda candidate: (
            len(_find_differences(evaluation.conditions, candidate.conditions)),
            len(_find_differences(evaluation.policy_settings, candidate.policy_settings)),
            -len(evaluation.scores.keys() & candidate.scores.keys()),
        ),
    )


def _find_differences(values: dict[str, Any], baseline_values: dict[str, Any]) -> dict[str, list[Any]]:
    pairs = {key: [values.get(key), baseline_values.get(key)] for key in values | baseline_values}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _find_mismatch(evaluation: StoredEvaluation, baseline: StoredEvaluation, are_reports: bool) -> str:
    """The reason why the two cannot be paired, or ""."""
    if False in (evaluation.held_out, baseline.held_out):
        return "a policy was trained on the episodes that it was scored on"
    for key, (value, baseline_value) in _find_differences(evaluation.conditions, baseline.conditions).items():
        hint = ". Evaluate both with the same --actions-per-chunk" if key == "actions_per_chunk" else ""
        return f"{key} is {value}, not {baseline_value}{hint}"
    policy_differences = _find_differences(evaluation.policy_settings, baseline.policy_settings)
    if not are_reports and (counts := policy_differences.get("actions_per_chunk")):
        return (
            f"actions_per_chunk is {counts[0] or 'the default'}, not {counts[1] or 'the default'}. "
            "To measure that setting's effect, compare the two evaluation directories"
        )
    if (pair_count := len(evaluation.scores.keys() & baseline.scores.keys())) < MIN_PAIR_COUNT:
        unit = "scenes" if evaluation.metric == SUCCESS_RATE else "held-out episodes"
        return f"the number of common {unit} is {pair_count}, and an interval requires {MIN_PAIR_COUNT}"
    return ""


def _compute_difference(
    run: EvaluatedRun, evaluation: StoredEvaluation, baseline_run: EvaluatedRun, baseline: StoredEvaluation
) -> PairedDifference:
    keys = [key for key in evaluation.scores if key in baseline.scores]
    values, baseline_values = (
        np.array([[item.scores[key] for key in keys]]) for item in (evaluation, baseline)
    )
    is_success_rate = evaluation.metric == SUCCESS_RATE
    compute_difference = compute_paired_difference if is_success_rate else compute_paired_error_difference
    difference, interval = compute_difference(values, baseline_values)
    return PairedDifference(
        run=run.name,
        baseline=baseline_run.name,
        source=evaluation.source,
        split=evaluation.conditions.get("split"),
        metric=evaluation.metric,
        episodes=len(keys),
        value=float(values.mean()),
        baseline_value=float(baseline_values.mean()),
        difference=difference,
        difference_interval=interval,
        step=evaluation.step,
        baseline_step=baseline.step,
        policy_differences=_find_differences(evaluation.policy_settings, baseline.policy_settings),
        reports=[str(evaluation.report), str(baseline.report)],
    )
