"""acot data view"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from acot_cli.options import DATASET_HELP, DataConfigOption, Overrides
from acot_cli.output import JsonFlag, print_result, show_progress


def view_dataset(
    path: Annotated[Path, typer.Argument(help=DATASET_HELP, metavar="PATH")],
    episode: Annotated[
        str | None, typer.Option(metavar="N", help="Play this episode: an ID or name, as in data.exclude.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="An .html file. Only one that acot wrote is overwritten. "
            "Default: dataset.html, or episode.html with --episode.",
        ),
    ] = None,
    config_path: DataConfigOption = None,
    overrides: Overrides = None,
    as_json: JsonFlag = False,
) -> None:
    """Browse a dataset's episodes, or play one.

    Writes an offline HTML page with the problems that `acot data inspect` finds. Needs no checkpoint.
    """
    from acot.config import load_dataset_config
    from acot.data.dataset import open_dataset
    from acot.data.selection import find_episode_index
    from acot.utils.filesystem import validate_output_file
    from acot.utils.hub import format_uri
    from acot.viz import dataset_viewer

    output = output or Path("dataset.html" if episode is None else "episode.html")
    validate_output_file(output, ".html")
    config = load_dataset_config(path, config_path, overrides=overrides or ())
    if episode is not None:
        config = config.model_copy(update={"keep_failed": True})
    dataset = open_dataset(path, config)
    with show_progress() as progress:
        if episode is None:
            command = ["acot", "data", "view", format_uri(path)]
            command += [f"--config={config_path}"] if config_path else []
            command += [f"--set={override}" for override in overrides or ()]
            problems = dataset_viewer.write_episode_table(dataset, output, command, progress).problems
            name = None
        else:
            index = find_episode_index(dataset, episode)
            problems = dataset_viewer.write_episode_player(dataset, index, output, progress)
            name = dataset.episode_metadata[index].name
    result = {
        "output": output,
        "episodes": len(dataset),
        "episode_name": name,
        "problems": list(map(asdict, problems)),
    }
    subject = f"Episode: {name}" if name else f"Episodes: {len(dataset):,}"
    print_result(result, f"Wrote {output}. {subject}. Problems: {len(problems):,}.", as_json)
