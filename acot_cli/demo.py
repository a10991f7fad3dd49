"""acot demo"""

from pathlib import Path
from shlex import quote
from typing import Annotated

import typer

from acot_cli.evaluation_report import format_success_rate
from acot_cli.output import JsonFlag, print_result, show_progress

DEFAULT_OUTPUT_DIRECTORY = Path("runs/demo")


def demo(
    output_directory: Annotated[
        Path, typer.Option("--out", help="Run directory to write.")
    ] = DEFAULT_OUTPUT_DIRECTORY,
    episodes: Annotated[
        int, typer.Option(min=24, max=100_000, help="Number of demonstrations to record.")
    ] = 1800,
    steps: Annotated[int, typer.Option(min=1, help="Number of training steps.")] = 3000,
    scenes: Annotated[
        int, typer.Option(min=1, max=100_000, help="Number of held-out evaluation scenes.")
    ] = 200,
    as_json: JsonFlag = False,
) -> None:
    """Record, train and evaluate on the built-in simulated arm."""
    from acot.demo import run_demo, serialize_demo_result

    with show_progress() as progress:
        result = run_demo(output_directory, episodes, steps, scenes, progress)
    command = 'acot run --robot sim --task "pick the red cube"'
    if output_directory != DEFAULT_OUTPUT_DIRECTORY:
        command += f" --checkpoint {quote(str(output_directory))}"
    lines = [
        format_success_rate(result),
        f"Rollout video: {output_directory / 'run.mp4'}",
        f"Reference visualization: {output_directory / 'reference.html'}",
        f"Next: {command}",
    ]
    print_result(serialize_demo_result(result), "\n".join(lines), as_json)
