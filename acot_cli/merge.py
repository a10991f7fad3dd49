"""acot eval-merge"""

from pathlib import Path
from typing import Annotated

import typer

from acot_cli.evaluate import ReportDirectory, print_suite_result
from acot_cli.output import JsonFlag


def merge(
    shard_directories: Annotated[
        list[Path], typer.Argument(metavar="DIRECTORY...", help="The --out directory of each shard.")
    ],
    output_directory: ReportDirectory = None,
    as_json: JsonFlag = False,
) -> None:
    """Merge the shards of an evaluation into one report."""
    from acot.evaluation.runner import merge_shards

    print_suite_result(merge_shards(shard_directories, output_directory or "auto"), [], as_json)
