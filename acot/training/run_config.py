"""The config that a run directory stores, with paths that follow the run when it is moved."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from acot.checkpoints.manifest import MANIFEST_FILE, SETTINGS_FILE, list_saved_steps
from acot.config.loading import PATH_KEYS, Config, ConfigSource, Overrides, load_config
from acot.config.templates import list_templates
from acot.envs.registry import SUITES
from acot.errors import CheckpointError, ConfigError
from acot.registry import is_target
from acot.training.run_directory import read_settings
from acot.utils.arguments import parse_path
from acot.utils.hub import is_remote


def load_training_config(source: ConfigSource, overrides: Overrides, resume: bool) -> Config:
    """`load_config`, for a `source` that may also be a run directory."""
    if isinstance(source, str | os.PathLike):
        path = parse_path("config", source)
        if (path / MANIFEST_FILE).is_file():
            raise ConfigError(
                f"{path} is a checkpoint. To resume, pass its run directory. To fine-tune, set train.start."
            )
        if (path / SETTINGS_FILE).is_file() or list_saved_steps(path):
            if not resume:
                raise ConfigError(f"{path} is a run directory. Add --resume to continue it.")
            return _load_run_config(path.resolve(), overrides)
        if path.is_dir() and str(path) not in list_templates():
            raise ConfigError(
                f"{path} is a directory without {SETTINGS_FILE}, so no run has started there. Pass a config "
                "file or a run directory."
            )
    return load_config(source, overrides)


def read_relocated_settings(run_directory: Path) -> Config | None:
    """`read_settings`, as a config that trains in the absolute path `run_directory`."""
    if (stored := read_settings(run_directory)) is None:
        return None
    tables = stored.model_dump(exclude_unset=True)
    # Up to 0.3.0, a [[data.mix]] table stored the defaults of the keys that it inherits.
    tables["data"]["mix"] = [
        table.model_dump(exclude_unset=True, exclude_defaults=None in values.values())
        for table, values in zip(stored.data.mix, tables["data"].get("mix", ()), strict=True)
    ]
    for table, name in _iter_local_paths(tables):
        table[name] = _resolve_moved_path(table[name], stored.train.out, run_directory)
    return Config.model_validate(tables)


def reject_stored_import(run_directory: Path, key: str, value: Any) -> None:
    """Raise if the stored `value` of `key` names a module to import. Only the user may provide one."""
    if key == "train.eval_suite" and value:
        is_import = ":" in value.removeprefix("gym:") and (
            value.startswith("gym:") or not SUITES.is_trusted(value)
        )
    else:
        is_import = key == "train.eval_options" and any(is_target(str(option)) for option in value.values())
    if is_import:
        raise ConfigError(
            f"{run_directory / SETTINGS_FILE}: {key} = {json.dumps(value)} imports code, so it is not "
            "restored. If you trust it, provide it again in the config or with --set."
        )


def _load_run_config(run_directory: Path, overrides: Overrides) -> Config:
    if (stored := read_relocated_settings(run_directory)) is None:
        raise CheckpointError(
            f"{run_directory / SETTINGS_FILE} is missing. Resume with the run's config instead: "
            f"acot train CONFIG --set train.out={run_directory} --resume"
        )
    tables = stored.model_dump(exclude_unset=True)
    if list_saved_steps(run_directory):  # The checkpoint has the model, whose defaults vary by release.
        del tables["model"]
        tables["train"] |= {"start": None, "tokenizer": None}
    config = load_config(tables, overrides)
    for name in ("eval_suite", "eval_options"):
        if f"train.{name}" not in config.overridden_keys:
            reject_stored_import(run_directory, f"train.{name}", getattr(config.train, name))
    if config.train.out != run_directory:
        raise ConfigError(
            f"train.out is {config.train.out}, but a run resumes in its own directory, {run_directory}. "
            "Remove the override, or copy the run and resume the copy."
        )
    for dataset in config.data.list_dataset_configs():
        if dataset.path and not is_remote(dataset.path) and not dataset.path.exists():
            fix = "Resume with the run's config instead" if config.data.mix else "Add --set data.path=PATH"
            raise ConfigError(f"{run_directory}: the run's dataset is not at {dataset.path}. {fix}.")
    return config


def _iter_local_paths(tables: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the table and the name of each setting that is a local path."""
    for key in PATH_KEYS:
        section, name = key.split(".")
        for table in (tables[section], *tables[section].get("mix", ())):
            if isinstance(path := table.get(name), Path) and not is_remote(path):
                yield table, name


def _resolve_moved_path(path: Path, previous_directory: Path, run_directory: Path) -> Path:
    """A path inside the run moves with it. Another one does if it exists only at the same relative path."""
    moved_path = (run_directory / os.path.relpath(path, previous_directory)).resolve()
    is_moved = path.is_relative_to(previous_directory) or (moved_path.exists() and not path.exists())
    return moved_path if is_moved else path
