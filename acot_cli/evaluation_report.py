"""Formats the results of `acot eval` as text."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from acot_cli.score_tables import SPLIT_LABELS
from acot_cli.tables import format_table

if TYPE_CHECKING:
    from acot.evaluation.auroc import AurocMetrics
    from acot.evaluation.monitor_calibration import CalibrationResult
    from acot.evaluation.monitor_metrics import MonitorMetrics
    from acot.evaluation.report import SuiteResult
    from acot.evaluation.runner import DatasetResult
    from acot.evaluation.summary import EpisodeError, GroupMetrics, SuccessMetrics

MAX_LISTED_TASKS = 50
MAX_LISTED_ERRORS = 3
MAX_LISTED_FAILURES = 10
MAX_LISTED_EPISODES = 10
MAX_LISTED_REASONS = 5
COLUMN_WIDTH = 14


def format_success_rate(metrics: SuccessMetrics) -> str:
    proportion = _format_proportion(metrics.success_rate, metrics.interval)
    return f"Success rate: {metrics.successes} of {metrics.episodes} episodes, {proportion}"


def format_suite_result(result: SuiteResult, video_count: int) -> str:
    paragraphs = [_format_task_table(result)] if len(result.tasks) <= MAX_LISTED_TASKS else []
    paragraphs += [_format_group_table(result, group_type) for group_type in result.groups]
    paragraphs.append(_format_summary(result))
    if result.monitor:
        paragraphs += [_format_auroc_table(result.monitor), _format_alarms(result.monitor)]
    if result.replay_command:
        episode_ids = ", ".join(map(str, result.failed_episodes[:MAX_LISTED_FAILURES]))
        if (unlisted_count := len(result.failed_episodes) - MAX_LISTED_FAILURES) > 0:
            episode_ids += f" and {unlisted_count:,} more"
        paragraphs.append(f"Failed episode ids: {episode_ids}. To replay one:\n  {result.replay_command}")
    videos = f"\nFailure videos: {video_count}, in the same directory" if video_count else ""
    return "\n\n".join([*paragraphs, f"Report: {result.report_path}{videos}"])


def format_simulator_errors(errors: Sequence[EpisodeError]) -> str:
    lines = [f"The simulator failed twice in {len(errors)} of the episodes. Retry them with --resume."]
    lines += [
        f"Episode {error.episode}, task '{error.task}': {error.error}" for error in errors[:MAX_LISTED_ERRORS]
    ]
    return "\n".join(lines)


def format_calibration_result(result: CalibrationResult) -> str:
    calibration = result.calibration
    lines = [
        f"Threshold: {calibration.threshold:.4g}, from {calibration.episodes} successful episodes of "
        f"{calibration.source}. Expected false-alarm rate on similar episodes: at most "
        f"{100 * calibration.false_alarm_rate:.3g}%."
    ]
    if conditions := calibration.conditions:
        lines.append(
            f"It applies to these weights in {conditions.precision}, with {conditions.flow_steps} flow steps "
            f"and a replan interval of {conditions.replan_interval} steps."
        )
    return "\n".join([*lines, f"Saved to {result.path}"])


def format_dataset_result(result: DatasetResult) -> str:
    split = SPLIT_LABELS[result.held_out]
    episodes = f"{result.episodes} of {result.dataset_episode_count} episodes"
    title = f"RMSE over {result.frames} frames, in {episodes} ({split})"
    title += f", for {result.actions_per_chunk} actions per chunk"
    overall_rmse = {
        "action": result.action_rmse,
        f"baseline ({result.baseline})": result.baseline_rmse,
        "action, ground-truth reference": result.oracle_action_rmse,
        f"action, reference from {result.other_reference}": result.other_action_rmse,
        "action, reversed ground-truth reference": result.reversed_action_rmse,
        "reference": result.reference_rmse,
    }
    overall_rows = [[f"  {name}", f"{rmse:.4g}"] for name, rmse in overall_rmse.items() if rmse is not None]
    dimension_rows = [
        [
            f"  {dimension.name}" + (f" ({dimension.unit})" if dimension.unit else ""),
            f"{dimension.action_rmse:.4g}",
            f"{dimension.baseline_rmse:.4g}",
        ]
        for dimension in result.dimensions
    ]
    look_ahead_rows = [
        [
            f"  step {timestep.step}" + (f" ({timestep.seconds:.3g} s)" if timestep.seconds else ""),
            f"{timestep.reference_rmse:.4g}",
            f"{timestep.baseline_rmse:.4g}",
            str(timestep.frames),
        ]
        for timestep in result.look_ahead
    ]
    paragraphs = [
        f"{title}\n{format_table(overall_rows)}",
        format_table([["By dimension", "action", "baseline"], *dimension_rows]),
    ]
    if look_ahead_rows:
        paragraphs.append(
            format_table([["By look-ahead", "reference", "baseline", "frames"], *look_ahead_rows])
        )
    if result.reading:
        paragraphs.append("\n".join(result.reading))
    paragraphs.append(_format_episode_ranking(result))
    if result.report_path:
        paragraphs.append(f"Report: {result.report_path}")
    return "\n\n".join(paragraphs)


def _format_episode_ranking(result: DatasetResult) -> str:
    rows = [
        [
            f"  {episode.name}",
            f"{episode.action_rmse:.4g}",
            f"{episode.baseline_rmse:.4g}",
            episode.worst_dimension,
            f"{episode.worst_frame}",
        ]
        for episode in result.by_episode[:MAX_LISTED_EPISODES]
    ]
    header = ["By episode, highest error first", "action", "baseline", "worst dimension", "worst frame"]
    unlisted_count = len(result.by_episode) - len(rows)
    return format_table([header, *rows]) + (f"\n  and {unlisted_count:,} more" if unlisted_count else "")


def _format_summary(result: SuiteResult) -> str:
    lines = [format_success_rate(result)]
    if result.errors:
        lines.append(
            f"Simulator errors ({len(result.errors)}) count as failures. "
            f"Counting them as successes gives {result.success_rate_if_errors_succeed:.1%}."
        )
    if result.policy_faults:
        lines.append(f"Failures caused by a non-finite or wrongly shaped plan: {len(result.policy_faults)}.")
    if result.scores and not result.groups:
        lines.append(", ".join(f"Mean {name}: {value:.1%}" for name, value in result.scores.items()))
    if result.conditions.protocol["step_limits"] == "authors":
        lines.append(
            "The step limits are the ACoT-VLA authors'. Compare only with results that use them too."
        )
    if result.shortfalls:
        lines.append(f"This is not the full protocol: {'; '.join(result.shortfalls)}.")
    reasons = list(result.conditions.missing.items())[:MAX_LISTED_REASONS]
    lines += [f"  {task_count:,} skipped: {reason}" for reason, task_count in reasons]
    return "\n".join(lines)


def _format_task_table(result: SuiteResult) -> str:
    rows = [
        [
            task,
            f"{metrics.successes} of {metrics.episodes}",
            f"{metrics.success_rate:.0%}",
            "{:.0%} to {:.0%}".format(*metrics.interval),
        ]
        for task, metrics in result.tasks.items()
    ]
    return format_table([["Task", "successes", "success rate", "95% CI"], *rows])


def _format_group_table(result: SuiteResult, group_type: str) -> str:
    """One column per group, in percent and macro-averaged over tasks, as in the benchmarks' papers."""
    groups, unavailable_counts = result.groups[group_type], result.conditions.missing_by_group[group_type]
    labels = ["Success", *(name.capitalize() for name in result.scores), "95% CI", "Episodes"]
    columns = [(group_type.capitalize(), labels)]
    for name, unavailable_count in unavailable_counts.items():
        if name in groups:
            columns.append((f"{name}*" if unavailable_count else name, _format_group_cells(groups[name])))
        else:
            columns.append((name, ["not run", *["-"] * (len(labels) - 2), "0"]))
    columns.append(("Partial average" if result.shortfalls else "Average", _format_group_cells(result)))
    wrapped_columns = [[*_wrap_header(header), *cells] for header, cells in columns]
    height = max(map(len, wrapped_columns))
    padded_columns = [[""] * (height - len(column)) + column for column in wrapped_columns]
    table = format_table(list(zip(*padded_columns, strict=True)))
    return f"{table}\n* Excludes unavailable tasks" if any(map(unavailable_counts.get, groups)) else table


def _format_group_cells(metrics: GroupMetrics) -> list[str]:
    percentages = [f"{100 * value:.1f}" for value in (metrics.task_mean, *metrics.scores.values())]
    low, high = metrics.interval
    return [*percentages, f"{100 * low:.1f}-{100 * high:.1f}", str(metrics.episodes)]


def _wrap_header(header: str) -> list[str]:
    text = header.replace("_", " ") if len(header) > COLUMN_WIDTH + 1 else header
    return textwrap.wrap(text, COLUMN_WIDTH - 2, break_long_words=False)


def _format_auroc_table(metrics: MonitorMetrics) -> str:
    title = (
        f"Monitor: failure-prediction AUROC at plan {metrics.first_plans}, over {metrics.episodes} episodes "
        f"with {metrics.failures} failures. Episodes that ended earlier: {metrics.ended_earlier}."
    )
    rows = [
        [name, str(task.failures), str(task.successes), *_format_auroc_cells(task)]
        for name, task in metrics.tasks.items()
        if task.auroc is not None
    ]
    if not rows:
        return f"{title}\nThe AUROC is undefined, because no task has both a failure and a success."
    header = ["Task", "failures", "successes", "score", "chunk-only score"]
    table = format_table([header, *rows, [f"Mean of {len(rows)}", "", "", *_format_auroc_cells(metrics)]])
    gain = _format_estimate(metrics.auroc_gain, metrics.auroc_gain_interval)
    return f"{title}\n{table}\nAUROC gain over the chunk-only score: {gain}. Brackets are 95% CIs."


def _format_auroc_cells(metrics: AurocMetrics) -> list[str]:
    return [
        _format_estimate(metrics.auroc, metrics.auroc_interval),
        _format_estimate(metrics.chunk_auroc, metrics.chunk_auroc_interval),
    ]


def _format_estimate(value: float | None, interval: Sequence[float] | None) -> str:
    assert value is not None and interval is not None
    return "{:.2f} [{:.2f}, {:.2f}]".format(value, *interval)


def _format_alarms(metrics: MonitorMetrics) -> str:
    if not (alarms := metrics.alarms):
        return "Alarms are off: no threshold is calibrated for these settings. Run `acot eval --calibrate`."
    lines = [f"Alarms at threshold {metrics.threshold:.4g}"]
    for label, counts in (
        ("False alarms", alarms.false_alarms),
        ("Failures detected", alarms.failures_caught),
    ):
        line = f"  {label}: {counts.alarms} of {counts.episodes}"
        if counts.rate is not None and counts.interval:
            line += f", {_format_proportion(counts.rate, counts.interval)}"
        lines.append(line)
    if (step := alarms.step) and (lead_time := alarms.seconds_before_end):
        lines.append(
            "  First alarm in failed episodes, median (quartiles): step {:g} ({:g} to {:g}), "
            "{:.1f} s ({:.1f} to {:.1f}) before the end".format(
                step.median, *step.quartiles, lead_time.median, *lead_time.quartiles
            )
        )
    return "\n".join(lines)


def _format_proportion(value: float, interval: Sequence[float]) -> str:
    return "{:.1%} (95% CI {:.1%} to {:.1%})".format(value, *interval)
