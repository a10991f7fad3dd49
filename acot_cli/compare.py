"""acot compare"""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from acot_cli.output import JsonFlag, print_result
from acot_cli.score_tables import format_evaluation_table, format_path, format_validation_columns
from acot_cli.tables import format_table

if TYPE_CHECKING:
    from acot.experiments.pairing import PairedDifference
    from acot.experiments.run_comparison import RunComparison

NO_PAIRS_HINT = (
    "No evaluations are paired. Run the same `acot eval RUN --suite NAME` or `acot eval RUN --data PATH` for "
    "each run.\nIf the reports are not near the runs or the working directory, pass their directories."
)


def compare(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN...",
            help="Up to 20 runs, checkpoints (also RUN@best or RUN@STEP) or output directories of "
            "`acot eval`. The first is the baseline.",
        ),
    ],
    image_path: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            help="A .png or .jpg file for the curves. Only one that acot wrote is overwritten.",
        ),
    ] = Path("compare.png"),
    as_json: JsonFlag = False,
) -> None:
    """Compare runs: settings, curves and paired scores.

    Differences come from earlier runs of `acot eval` on the same scenes or the same held-out episodes.
    """
    from acot.experiments.run_comparison import compare_runs

    comparison = compare_runs(names, image_path)
    paragraphs = [
        _format_runs(comparison),
        _format_settings(comparison),
        "\n".join(comparison.notes),
        format_evaluation_table([(run.name, item) for run in comparison.runs for item in run.evaluations]),
        _format_differences(comparison),
        "\n".join(
            f"Not paired: {item.run} with {item.baseline} on {format_path(item.source)}, "
            f"because {item.reason}."
            for item in comparison.unpaired
        ),
        f"Curves: {comparison.image}" if comparison.image else "",
    ]
    print_result(asdict(comparison), "\n\n".join(filter(None, paragraphs)), as_json)


def _format_runs(comparison: RunComparison) -> str:
    # The loss is omitted, because it is a sum over however many experts a run has.
    validations = [
        {key: value for key, value in run.validation.items() if key != "loss"} for run in comparison.runs
    ]
    header, *scores = format_validation_columns(validations)
    rows = [
        [f"  {run.name}", "-" if run.step is None else f"{run.step:,}", *cells]
        for run, cells in zip(comparison.runs, scores, strict=True)
    ]
    return format_table([["Run", "step", *header], *rows])


def _format_settings(comparison: RunComparison) -> str:
    if not comparison.settings:
        return "" if comparison.notes else "No setting differs."
    rows = [[f"  {key}", *map(_format_value, values)] for key, values in comparison.settings.items()]
    return format_table([["Setting", *(run.name for run in comparison.runs)], *rows], range(len(rows[0])))


def _format_value(value: Any) -> str:
    if value is None:
        return "-"
    return (
        format_path(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    )


def _format_differences(comparison: RunComparison) -> str:
    if not comparison.differences:
        return "" if comparison.unpaired else NO_PAIRS_HINT
    header = ["Paired difference", "on", "pairs", "run", "baseline", "difference [95% CI]", ""]
    table = format_table([header, *map(_format_difference_row, comparison.differences)], (0, 1, 5, 6))
    return (
        f"{table}\nThe intervals exclude the variance between training seeds, which `acot ablate` measures."
    )


def _format_difference_row(pair: PairedDifference) -> list[str]:
    is_success_rate = pair.metric == "success_rate"
    label = {"evaluation": "success", "validation": "validation success"}.get(
        pair.split or "", "mean episode RMSE"
    )
    value_format, difference_format = (".1%", "+.1%") if is_success_rate else (".4g", "+.3g")
    difference, low, high = (
        format(value, difference_format) for value in (pair.difference, *pair.difference_interval)
    )
    return [
        f"  {pair.run} - {pair.baseline}",
        f"{format_path(pair.source)}, {label}",
        f"{pair.episodes:,}",
        format(pair.value, value_format),
        format(pair.baseline_value, value_format),
        f"{difference} [{low}, {high}]",
        ", ".join(
            f"{key} {value or 'default'} vs. {baseline_value or 'default'}"
            for key, (value, baseline_value) in pair.policy_differences.items()
        ),
    ]
