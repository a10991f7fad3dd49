"""An ablation's summary as Markdown, with columns padded for reading in a terminal."""

import json
import re

from acot.ablation.comparison import Interval
from acot.ablation.summary import AblationSummary, Scores, VariantSummary
from acot.envs.built_in import get_built_in_env_class

MAX_LISTED_TASKS = 10  # For a larger suite, per-task success rates are only in the JSON.
SUITE_INTRODUCTION = (
    "Success rates are in percent. Differences and failure ratios are relative to `{baseline}`, on the same "
    "seeds and scenes.\nBrackets are 95% confidence intervals over both seeds and scenes."
)
HELD_OUT_INTRODUCTION = (
    "The score is the mean of each held-out episode's open-loop action RMSE, in the robot's units. Lower is "
    "better, but does not guarantee more successes.\nDifferences are relative to `{baseline}`, on the same "
    "seeds and episodes. Brackets are 95% confidence intervals over both."
)
ONE_SEED_NOTE = "With only one seed, an interval excludes the variance between training runs."


def format_markdown(summary: AblationSummary) -> str:
    variants, baseline, seeds = summary["variants"], summary["baseline"], summary["seeds"]
    parts = [
        "# Ablation",
        (SUITE_INTRODUCTION if summary["episodes"] else HELD_OUT_INTRODUCTION).format(baseline=baseline),
    ]
    for suite, episode_count in summary["episodes"].items():
        suite_scores = {
            name: variant["suites"][suite] for name, variant in variants.items() if suite in variant["suites"]
        }
        parts.append(f"## {suite}: {episode_count} scenes of seed {summary['scene_seed']}")
        if not suite_scores:
            parts.append("No run has finished this suite.")
            continue
        header = ["Variant", "Solved", "Success", "By seed", "Difference", "Failure ratio"]
        rows = [_format_score_row(name, scores, seeds) for name, scores in suite_scores.items()]
        parts.append(_format_table(header, rows))
        if any(len(scores["by_seed"]) == 1 for scores in suite_scores.values()):
            parts.append(ONE_SEED_NOTE)
        if len(get_built_in_env_class(suite).tasks) <= MAX_LISTED_TASKS:
            tasks = next(iter(suite_scores.values()))["tasks"]
            rows = [
                [name, *map(_format_success_rate, scores["tasks"].values())]
                for name, scores in suite_scores.items()
            ]
            parts.append(_format_table(["Variant", *tasks], rows))
    for path in summary["held_out_episodes"]:
        parts += _format_held_out_section(summary, path)
    header = ["Variant", "Parameters", "Steps", "CPU minutes by seed", "Changes"]
    rows = [_format_cost_row(name, variant, seeds) for name, variant in variants.items()]
    parts += ["## Cost", _format_table(header, rows)]
    if summary["failures"]:
        lines = (f"- `{name}`: {_format_code(cause)}" for name, cause in summary["failures"].items())
        parts += ["## Failed", "\n".join(lines)]
    return "\n\n".join(parts) + "\n"


def _format_held_out_section(summary: AblationSummary, path: str) -> list[str]:
    variants, title = summary["variants"].items(), f"## {_format_code(path)}"
    if not (scores := {name: item["datasets"][path] for name, item in variants if path in item["datasets"]}):
        return [title, "No run has been scored on this dataset."]
    rows = [
        [
            name,
            _format_with_interval(item["action_rmse"], item["interval"], "{:.4g}"),
            _format_by_seed(item["by_seed"], summary["seeds"], 1, ".4g"),
            _format_with_interval(item["difference"], item["difference_interval"], "{:+.3g}"),
        ]
        for name, item in scores.items()
    ]
    first_scores = next(iter(scores.values()))
    return [
        title
        + ": {episodes} held-out episodes, {actions_per_chunk} actions per chunk".format_map(first_scores),
        _format_table(["Variant", "Action RMSE", "By seed", "Difference"], rows),
        *([ONE_SEED_NOTE] if any(len(item["by_seed"]) == 1 for item in scores.values()) else []),
    ]


def _format_code(text: str) -> str:
    """A code span, so that Markdown and HTML in a path, a value or a message are shown as text."""
    text = " ".join(text.splitlines())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _format_success_rate(scores: Scores) -> str:
    return _format_with_interval(scores["success_rate"], scores["interval"], "{:.1f}", 100)


def _format_with_interval(
    value: float | None, interval: Interval | None, template: str, factor: int = 1
) -> str:
    if value is None:
        return ""
    bounds = " [{}, {}]".format(*(template.format(factor * bound) for bound in interval)) if interval else ""
    return template.format(factor * value) + bounds


def _format_by_seed(
    values: dict[str, float], seeds: list[int], factor: float, format_spec: str = ".1f"
) -> str:
    return ", ".join(
        format(factor * values[seed], format_spec) if seed in values else "-" for seed in map(str, seeds)
    )


def _format_score_row(name: str, scores: Scores, seeds: list[int]) -> list[str]:
    return [
        name,
        "{successes} of {episodes}".format_map(scores),
        _format_success_rate(scores),
        _format_by_seed(scores["by_seed"], seeds, 100),
        _format_with_interval(scores["difference"], scores["difference_interval"], "{:+.1f}", 100),
        _format_with_interval(scores["failure_ratio"], scores["failure_ratio_interval"], "{:.2f}"),
    ]


def _format_cost_row(name: str, variant: VariantSummary, seeds: list[int]) -> list[str]:
    changes = (
        _format_code(f"{key} = {json.dumps(value, default=str)}") for key, value in variant["changes"].items()
    )
    return [
        name,
        f"{variant['parameters']:,}",
        f"{variant['steps']:,}" if variant["steps"] else "-",
        _format_by_seed(variant["cpu_seconds"], seeds, 1 / 60),
        ", ".join(changes).replace("|", r"\|"),
    ]


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
