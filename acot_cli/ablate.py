"""acot ablate"""

from pathlib import Path
from typing import Annotated

import typer

from acot_cli.options import Overrides
from acot_cli.output import JsonFlag, exit_with_result, show_progress

UNFINISHED_MESSAGE = "Not every run has finished. Run the same command again to continue."


def ablate(
    config_path: Annotated[
        Path, typer.Argument(metavar="CONFIG", help="A TOML file, as from `acot init ablate-modules`.")
    ],
    overrides: Overrides = None,
    as_json: JsonFlag = False,
) -> None:
    """Train and compare config variants over several seeds.

    It scores them on simulator suites, or with `suites = []` on held-out episodes. Running the command
    again resumes an unfinished ablation.
    """
    from acot.ablation.config import load_ablation

    ablation = load_ablation(config_path, overrides or [])  # Before importing torch, to fail fast on a typo

    from acot.ablation.markdown_report import format_markdown
    from acot.ablation.runner import run_ablation

    with show_progress() as progress:
        summary = run_ablation(ablation, progress)
    lines = [format_markdown(summary), "Wrote " + ", ".join(summary["files"].values())]
    if summary["interrupted"] or summary["failures"]:
        lines.append(UNFINISHED_MESSAGE)
    error = UNFINISHED_MESSAGE if summary["failures"] and not summary["interrupted"] else None
    exit_with_result(summary, "\n".join(lines), as_json, error, summary["interrupted"])
