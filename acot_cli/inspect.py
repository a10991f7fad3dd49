"""acot data inspect"""

from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from acot_cli.options import DATASET_HELP, DataConfigOption, Instruction, Overrides
from acot_cli.output import JsonFlag, exit_with_result, show_progress
from acot_cli.tables import format_table

if TYPE_CHECKING:
    from acot.data.dataset import Dataset
    from acot.data.inspection import EpisodeRow, InspectionResult
    from acot.types import DatasetProblem

MAX_LISTED_INSTRUCTIONS = 10
MAX_TABLE_ROWS, MAX_INSTRUCTION_WIDTH = 20, 40
MAX_LINES_PER_CODE, MAX_FIX_WIDTH = 5, 100


def inspect(
    path: Annotated[Path, typer.Argument(help=DATASET_HELP, metavar="PATH")],
    sheet: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Also write a contact sheet of the cameras, as .png or .jpg. "
            "Only an image that acot wrote is overwritten.",
        ),
    ] = None,
    config_path: DataConfigOption = None,
    instruction: Instruction = None,
    overrides: Overrides = None,
    as_json: JsonFlag = False,
) -> None:
    """Audit a dataset: its episodes, problems and fixes.

    Reads every episode and decodes every image. Exits with status 1 if there is an error.
    """
    from acot.config import load_dataset_config
    from acot.data.dataset import open_dataset
    from acot.data.inspection import inspect_dataset
    from acot.utils.hub import format_uri
    from acot.viz.contact_sheet import validate_output_path, write_contact_sheet

    if sheet:
        validate_output_path(sheet)
    dataset = open_dataset(path, load_dataset_config(path, config_path, instruction, overrides or ()))
    with show_progress() as progress:
        result, episodes = inspect_dataset(dataset, progress)
    has_sheet = sheet is not None and write_contact_sheet(dataset, episodes, sheet)
    lines = _format_summary(format_uri(path), result, [episode.length for episode in episodes])
    lines += ["", *_format_episode_table(result.episode_table), *_format_problems(dataset, result.problems)]
    if result.fixes:
        lines += ["", "To apply all of these fixes, set this under [data]:", *result.fixes]
    if sheet:
        lines.append(f"Wrote {sheet}." if has_sheet else f"There is no image to draw in {sheet}.")
    document = {"path": format_uri(path), **asdict(result), "sheet": str(sheet) if has_sheet else None}
    error = next((str(problem) for problem in result.problems if problem.severity == "error"), None)
    exit_with_result(document, "\n".join(lines), as_json, error)


def _format_summary(uri: str, result: "InspectionResult", lengths: list[int]) -> list[str]:
    instructions = result.instructions[:MAX_LISTED_INSTRUCTIONS]
    if hidden_count := len(result.instructions) - len(instructions):
        instructions.append(f"and {hidden_count} more")
    skipped_counts = {"failed": result.failed, "excluded": result.excluded}
    skipped = " and ".join(f"{count:,} {reason}" for reason, count in skipped_counts.items() if count)
    fps = f" at {result.fps:g} Hz" if result.fps else " (fps is not stored; set data.fps)"
    length_range = f", {min(lengths):,} to {max(lengths):,} per episode" if len(set(lengths)) > 1 else ""
    rows = {
        "Dataset": [uri],
        "Format": [result.format],
        "Robot": [result.robot or "unknown"],
        "Episodes": [f"{result.episodes:,}" + (f", without {skipped}" if skipped else "")],
        "Frames": [f"{result.frames:,}{fps}{length_range}"],
        "State": _format_dimensions("state", result.state_names, result.state_columns),
        "Action": _format_dimensions("action", result.action_names, result.action_columns),
        "Cameras": list(result.cameras) or ["none"],
        "Instructions": instructions or ["none"],
    }
    return [
        f"{'' if index else label:<14}{line}"
        for label, lines in rows.items()
        for index, line in enumerate(lines)
    ]


def _format_episode_table(table: "list[EpisodeRow]") -> list[str]:
    from textwrap import shorten

    if not table:
        return []
    rows = sorted(table, key=lambda row: not row.problems)[:MAX_TABLE_ROWS]
    cells = [("Episode", "Frames", "Idle", "Instruction", "Problems")] + [
        (
            row.name,
            "" if row.frames is None else str(row.frames),
            str(row.idle_frames or ""),
            shorten(row.instruction, MAX_INSTRUCTION_WIDTH, placeholder=" ..."),
            ", ".join(row.problems),
        )
        for row in sorted(rows, key=lambda row: row.index)
    ]
    lines = [format_table(cells, left_aligned_columns=(0, 3, 4))]
    if hidden_count := len(table) - len(rows):
        problem_count = sum(bool(row.problems) for row in table) - sum(bool(row.problems) for row in rows)
        lines.append(
            f"and {hidden_count:,} more, {problem_count:,} with problems. `acot data view` lists all."
        )
    return [*lines, ""]


def _format_problems(dataset: "Dataset", problems: "list[DatasetProblem]") -> list[str]:
    from acot.data.fixes import merge_fixes
    from acot.data.validation import summarize_problems

    groups, lines = defaultdict(list), []
    # Errors last, so that they do not scroll out of view
    for problem in sorted(problems, key=lambda problem: problem.severity == "error"):
        groups[problem.severity, problem.code].append(problem)
    for (severity, code), group in groups.items():
        names = {problem.episode for problem in group if problem.episode}
        lines.append(f"{code} ({len(names):,} episodes)" if len(names) > 1 else code)
        # Each of the dataset's own problems is distinct, and there are few of them.
        max_line_count = MAX_LINES_PER_CODE + sum(not problem.episode for problem in group)
        summary = summarize_problems(group, max_line_count)
        lines += [f"  {severity}: {line}" for line in summary[:max_line_count]]
        lines += [f"  {line}" for line in summary[max_line_count:]]
        for fix in merge_fixes(dataset, group):
            is_long = len(fix) > MAX_FIX_WIDTH
            lines.append(f"  fix: {fix.partition(' ')[0]}, as below" if is_long else f"  fix: {fix}")
    return lines or ["No problems found."]


def _format_dimensions(modality: str, names: tuple[str, ...], columns: list[str]) -> list[str]:
    from textwrap import wrap

    from acot.types import make_default_names

    if not names:
        return ["unknown"]
    heading = f"{len(names)} from {' + '.join(columns)}"
    return [heading] + (
        [] if names == make_default_names(modality, len(names)) else wrap(", ".join(names), 96)
    )
