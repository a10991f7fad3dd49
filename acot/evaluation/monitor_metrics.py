"""How well the monitor predicts failures. The field names are keys of eval.json."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from acot.evaluation.auroc import AurocMetrics, compute_auroc
from acot.evaluation.intervals import compute_wilson_interval
from acot.evaluation.summary import Outcome, group_by_task


@dataclass(frozen=True)
class AlarmRate:
    alarms: int
    episodes: int
    rate: float | None  # None without episodes
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Quartiles:
    median: float
    quartiles: list[float]  # The first and the third


@dataclass(frozen=True)
class AlarmMetrics:
    false_alarms: AlarmRate  # Among successful episodes
    failures_caught: AlarmRate  # Among failed episodes
    step: Quartiles | None  # Of the first alarm in a failed episode
    seconds_before_end: Quartiles | None  # Lead time of that alarm


@dataclass(frozen=True, kw_only=True)
class TaskAuroc(AurocMetrics):
    failures: int
    successes: int


@dataclass(frozen=True, kw_only=True)
class MonitorMetrics(AurocMetrics):
    """The AUROC is computed within each task, so that differences in task difficulty do not inflate it."""

    first_plans: int
    episodes: int  # With at least `first_plans` plans
    failures: int
    ended_earlier: int  # Episodes with fewer than `first_plans` plans
    tasks_ranked: int  # Tasks with both a failure and a success
    tasks: dict[str, TaskAuroc]
    threshold: float | None
    alarms: AlarmMetrics | None  # None without a threshold


def compute_monitor_metrics(
    outcomes: Sequence[Outcome], first_plans: int, threshold: float | None, fps: float | None
) -> MonitorMetrics:
    """`outcomes` must have the key `plans`. The AUROC uses the score of plan number `first_plans`."""
    eligible = [outcome for outcome in outcomes if len(outcome["plans"]) >= first_plans]
    tasks, ranked_tasks = {}, []
    for task, task_outcomes in group_by_task(eligible).items():
        failures: list[list[float]] = []
        successes: list[list[float]] = []
        for outcome in task_outcomes:
            plan = outcome["plans"][first_plans - 1]
            (successes if outcome["success"] else failures).append([plan["score"], plan["chunk_score"]])
        scores = [(np.array(failures), np.array(successes))] if failures and successes else []
        tasks[task] = TaskAuroc(
            **vars(compute_auroc(scores)), failures=len(failures), successes=len(successes)
        )
        ranked_tasks += scores
    return MonitorMetrics(
        **vars(compute_auroc(ranked_tasks)),
        first_plans=first_plans,
        episodes=len(eligible),
        failures=sum(not outcome["success"] for outcome in eligible),
        ended_earlier=len(outcomes) - len(eligible),
        tasks_ranked=len(ranked_tasks),
        tasks=tasks,
        threshold=threshold,
        alarms=None if threshold is None else _compute_alarm_metrics(outcomes, fps),
    )


def _compute_alarm_metrics(outcomes: Sequence[Outcome], fps: float | None) -> AlarmMetrics:
    """An alarm at any plan counts, because the threshold was calibrated on complete episodes."""
    false_alarm_count = 0
    alarm_steps, lead_steps = [], []
    for outcome in outcomes:
        step = next((plan["step"] for plan in outcome["plans"] if plan["alarm"]), None)
        if step is None:
            continue
        if outcome["success"]:
            false_alarm_count += 1
        else:
            alarm_steps.append(step)
            lead_steps.append(outcome["steps"] - step)
    success_count = sum(bool(outcome["success"]) for outcome in outcomes)
    return AlarmMetrics(
        false_alarms=_compute_alarm_rate(false_alarm_count, success_count),
        failures_caught=_compute_alarm_rate(len(alarm_steps), len(outcomes) - success_count),
        step=_compute_quartiles(alarm_steps),
        seconds_before_end=_compute_quartiles([steps / fps for steps in lead_steps if fps]),
    )


def _compute_alarm_rate(alarm_count: int, episode_count: int) -> AlarmRate:
    if not episode_count:
        return AlarmRate(0, 0, None, None)
    interval = compute_wilson_interval(alarm_count, episode_count)
    return AlarmRate(alarm_count, episode_count, alarm_count / episode_count, interval)


def _compute_quartiles(values: Sequence[float]) -> Quartiles | None:
    if not values:
        return None
    lower, median, upper = np.quantile(values, [0.25, 0.5, 0.75]).tolist()
    return Quartiles(median, [lower, upper])
