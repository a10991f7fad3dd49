"""Per-task AUROC, macro-averaged over tasks, with 95% confidence intervals.

A task often has only one or two failures, too few for a bootstrap. The variance is therefore analytic:
Newcombe's score interval, with the variances of the tasks summed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from acot.evaluation.intervals import Z_95

AUROC_GRID = np.linspace(0, 1, 10_001)

TaskScores = tuple[np.ndarray, np.ndarray]  # (score, chunk_score) of the failures [F, 2] and successes [S, 2]


@dataclass(frozen=True)
class AurocMetrics:
    """All None unless a task has both a failure and a success. The field names are keys of eval.json."""

    auroc: float | None = None
    auroc_interval: list[float] | None = None
    chunk_auroc: float | None = None
    chunk_auroc_interval: list[float] | None = None
    auroc_gain: float | None = None  # auroc - chunk_auroc
    auroc_gain_interval: list[float] | None = None


def compute_auroc(tasks: Sequence[TaskScores]) -> AurocMetrics:
    if not tasks:
        return AurocMetrics()
    # For each episode, the fraction of its pairs that are concordant. A group's mean is its task's AUROC.
    groups = [
        group
        for failures, successes in tasks
        for group in (
            _compute_rank_fractions(failures, successes),
            1 - _compute_rank_fractions(successes, failures),
        )
    ]
    means = np.mean([group.mean(0) for group in groups[::2]], 0)
    intervals = np.array([_compute_score_interval(mean, tasks) for mean in means])

    # Both AUROCs come from the same episodes, so the interval of their difference needs their correlation.
    residuals, chunk_residuals = np.concatenate([(group - means) / len(group) for group in groups]).T
    norm_product = np.linalg.norm(residuals) * np.linalg.norm(chunk_residuals)
    correlation = residuals @ chunk_residuals / (norm_product or 1)
    margins = np.abs(intervals[0] - means[0])
    chunk_margins = np.abs(intervals[1] - means[1])[::-1]
    squared_margins = margins**2 + chunk_margins**2 - 2 * correlation * margins * chunk_margins
    gain = means[0] - means[1]
    return AurocMetrics(
        auroc=float(means[0]),
        auroc_interval=intervals[0].tolist(),
        chunk_auroc=float(means[1]),
        chunk_auroc_interval=intervals[1].tolist(),
        auroc_gain=float(gain),
        auroc_gain_interval=(gain + np.sqrt(np.maximum(0, squared_margins)) * [-1, 1]).tolist(),
    )


def _compute_rank_fractions(scores: np.ndarray, population: np.ndarray) -> np.ndarray:
    """For each of `scores` [N, 2], the fraction of `population` [M, 2] that is lower. Ties count 0.5."""
    ranks = [
        (np.searchsorted(sorted_column, column, "left") + np.searchsorted(sorted_column, column, "right")) / 2
        for column, sorted_column in zip(scores.T, np.sort(population, 0).T, strict=True)
    ]
    return np.transpose(ranks) / len(population)


def _compute_score_interval(estimate: float, tasks: Sequence[TaskScores]) -> tuple[float, float]:
    """The range of true AUROCs that a score test at the 5% level does not reject."""
    auroc = np.append(AUROC_GRID, estimate)
    class_sizes = np.array([[len(scores) for scores in task] for task in tasks], float)
    covariance = (1 - auroc) / (2 - auroc) + auroc / (1 + auroc)  # Of pairs with an episode in common
    pair_counts = class_sizes.prod(1)
    scale = (1 / pair_counts).sum() + covariance * ((class_sizes.mean(1) - 1) / pair_counts).sum()
    variance = auroc * (1 - auroc) * scale
    accepted = auroc[np.abs(estimate - auroc) <= Z_95 * np.sqrt(variance) / len(tasks)]
    return accepted.min(), accepted.max()
