"""Success metrics of a suite: overall, per task and per group. The field names are the keys of eval.json."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from statistics import fmean
from typing import Any, TypedDict

from acot.evaluation.intervals import compute_wilson_interval


class Outcome(TypedDict, total=False):
    """One line of outcomes.jsonl. `episode`, `task` and `success` are always present."""

    episode: int
    task: str
    groups: dict[str, str]
    success: bool | None  # None after a simulator error
    error: str
    instruction: str
    steps: int
    happened: str  # The stored key of TaskEnv.describe_outcome's text
    guard_events: dict[str, int]
    scores: dict[str, float]
    policy_fault: str  # The error message of a rejected plan
    plans: list[dict[str, Any]]  # The monitor's Assessment of each plan


@dataclass(frozen=True)
class EpisodeError:
    episode: int
    task: str
    error: str


@dataclass(frozen=True)
class SuccessMetrics:
    """Simulator errors count as failures."""

    episodes: int
    successes: int
    success_rate: float
    interval: tuple[float, float]  # 95% Wilson interval


@dataclass(frozen=True)
class GroupMetrics(SuccessMetrics):
    """Adds macro averages, which weight all tasks equally, as the benchmarks' papers do."""

    task_mean: float  # Of the success rate
    scores: dict[str, float]  # Of the benchmark's other metrics


@dataclass(frozen=True)
class SuiteMetrics(GroupMetrics):
    success_rate_if_errors_succeed: float
    errors: list[EpisodeError]
    groups: dict[str, dict[str, GroupMetrics]]  # By group type, such as "category", then by group name
    tasks: dict[str, SuccessMetrics]
    failed_episodes: list[int]  # Episode ids, without simulator errors
    policy_faults: list[int]  # The failed episodes that ended with an invalid plan
    outcomes: list[Outcome] = field(repr=False)  # Sorted by episode id


def summarize_outcomes(outcomes: Iterable[Outcome]) -> SuiteMetrics:
    outcomes = sorted(outcomes, key=itemgetter("episode"))
    score_names = list(dict.fromkeys(name for outcome in outcomes for name in outcome.get("scores", {})))
    grouped: dict[str, dict[str, list[Outcome]]] = defaultdict(lambda: defaultdict(list))
    for outcome in outcomes:
        for group_type, group_name in outcome.get("groups", {}).items():
            grouped[group_type][group_name].append(outcome)
    return SuiteMetrics(
        **vars(_compute_group_metrics(outcomes, score_names)),
        success_rate_if_errors_succeed=fmean(outcome["success"] is not False for outcome in outcomes),
        errors=[
            EpisodeError(outcome["episode"], outcome["task"], outcome["error"])
            for outcome in outcomes
            if outcome["success"] is None
        ],
        groups={
            group_type: {name: _compute_group_metrics(group, score_names) for name, group in groups.items()}
            for group_type, groups in grouped.items()
        },
        tasks={task: _compute_success_metrics(group) for task, group in group_by_task(outcomes).items()},
        failed_episodes=[outcome["episode"] for outcome in outcomes if outcome["success"] is False],
        policy_faults=[outcome["episode"] for outcome in outcomes if "policy_fault" in outcome],
        outcomes=outcomes,
    )


def group_by_task(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    outcomes_by_task = defaultdict(list)
    for outcome in outcomes:
        outcomes_by_task[outcome["task"]].append(outcome)
    return outcomes_by_task


def _compute_success_metrics(outcomes: Sequence[Outcome]) -> SuccessMetrics:
    success_count = sum(bool(outcome["success"]) for outcome in outcomes)
    interval = compute_wilson_interval(success_count, len(outcomes))
    return SuccessMetrics(len(outcomes), success_count, success_count / len(outcomes), interval)


def _compute_group_metrics(outcomes: Sequence[Outcome], score_names: Sequence[str]) -> GroupMetrics:
    tasks = group_by_task(outcomes).values()
    return GroupMetrics(
        **vars(_compute_success_metrics(outcomes)),
        task_mean=fmean(fmean(bool(outcome["success"]) for outcome in task) for task in tasks),
        scores={
            name: fmean(fmean(outcome.get("scores", {}).get(name, 0) for outcome in task) for task in tasks)
            for name in score_names
        },
    )
