"""acot data convert"""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from acot_cli.options import DATASET_HELP, DataConfigOption, Instruction, Overrides
from acot_cli.output import JsonFlag, print_result, show_progress

if TYPE_CHECKING:
    from acot.config import DatasetConfig

logger = logging.getLogger(__name__)


def convert(
    *,
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="SRC", help=f"{DATASET_HELP} Several are merged. Default: the config's."),
    ] = None,
    output_directory: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty directory.")],
    format_name: Annotated[
        str,
        typer.Option(
            "--to",
            metavar="FORMAT",
            help="The output format: hdf5 (acot's .h5 episodes), lerobot (v3.0), or one from a plugin.",
        ),
    ],
    config_path: DataConfigOption = None,
    overrides: Overrides = None,
    instruction: Instruction = None,
    as_json: JsonFlag = False,
) -> None:
    """Convert, clean, split or merge datasets into a copy.

    The data settings of --config and --set are applied to the copy. To split, set data.episodes.
    """
    from acot.config.loading import parse_override
    from acot.data.convert import WRITERS, convert_dataset
    from acot.data.validation import summarize_problems

    if format_name not in WRITERS and (format_name := format_name.lower()) not in WRITERS:
        raise typer.BadParameter(f"'{format_name}' is not one of {', '.join(WRITERS)}.", param_hint="'--to'")
    overridden_keys = {parse_override(override)[0].removeprefix("data.") for override in overrides or []}
    source, *other_sources = _load_source_configs(
        paths or [], config_path, instruction, overrides or [], overridden_keys
    )
    with show_progress() as progress:
        result = convert_dataset(
            *source, output_directory, format_name, progress, other_sources, overridden_keys
        )
    for line in summarize_problems(result.problems):
        logger.warning(line)
    text = (
        f"Wrote {result.episodes:,} episodes ({result.frames:,} frames, {result.bytes / 1e6:,.1f} MB) "
        f"to {output_directory}. Skipped: {result.failed:,} failed and {result.excluded:,} excluded."
    )
    print_result({"out": output_directory, **asdict(result)}, text, as_json)


def _load_source_configs(
    paths: list[Path],
    config_path: Path | None,
    instruction: str | None,
    overrides: list[str],
    overridden_keys: set[str],
) -> "list[tuple[Path, DatasetConfig]]":
    """Each path with its settings. Without paths, those of the config's data.path or data.mix."""
    from acot.config import load_config, load_dataset_config
    from acot.data.episode_selectors import EPISODE_SELECTOR_KEYS
    from acot.errors import ConfigError, format_truncated_list

    data = load_config(config_path or {}, overrides).data
    mix_paths = [entry.path for entry in data.mix]
    paths = paths or mix_paths or ([data.path] if data.path else [])
    if not paths:
        raise typer.BadParameter("Pass SRC and OUT, or OUT and a config that has data.path or data.mix.")
    resolved_paths = [path if path in mix_paths else path.resolve() for path in paths]
    for path, resolved_path in zip(paths, resolved_paths, strict=True):
        if mix_paths and (table_count := mix_paths.count(resolved_path)) != 1:
            raise ConfigError(
                f"data.mix has {table_count} tables with the path {path}, and convert applies exactly one. "
                "Pass a config that has this path once, or one without data.mix."
            )
        if resolved_paths.count(resolved_path) > 1:
            raise ConfigError(f"{path} is passed as SRC more than once. Pass it once.")
    if other_paths := [str(path) for path in mix_paths if path not in resolved_paths]:
        logger.warning(
            "Only %s is converted, and not %s. Omit SRC to merge all datasets of data.mix.",
            ", ".join(map(str, paths)),
            format_truncated_list(other_paths),
        )
    configs = [load_dataset_config(path, config_path, instruction, overrides) for path in paths]
    if data.path in (*paths, *resolved_paths):  # The file's episode IDs and names are those of data.path.
        keys = set(EPISODE_SELECTOR_KEYS) - overridden_keys
        configs = [
            config if data.path in (path, path.resolve()) else config.reset_keys(keys)
            for path, config in zip(paths, configs, strict=True)
        ]
    return list(zip(paths, configs, strict=True))
