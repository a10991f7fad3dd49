"""The run directory: settings, metrics and checkpoint retention."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from acot.checkpoints.manifest import (
    SETTINGS_FILE,
    find_best_step,
    get_checkpoint_directory,
    list_saved_steps,
)
from acot.config import Config, TrainConfig
from acot.errors import CheckpointError
from acot.training.plan import PLAN_FILE
from acot.utils.filesystem import TEMPORARY_PREFIX, remove_temporary_directories, write_text

METRICS_FILE, CHANGES_FILE, LOSS_PLOT_FILE = "metrics.jsonl", "changes.json", "loss.png"
# The log is not named train.log, because users redirect standard error to that name.
LOG_FILE, LAUNCHES_FILE = "acot.log", "launches.jsonl"


def read_settings(run_directory: Path) -> Config | None:
    """The settings that the run last trained with. Raises if another program wrote the file."""
    if not (path := run_directory / SETTINGS_FILE).exists():
        return None
    try:
        config = Config.model_validate_json(path.read_bytes())
    except (ValidationError, IsADirectoryError):
        config = None
    if config is None or config.model_fields_set != set(Config.model_fields):
        raise CheckpointError(
            f"{path}: corrupt, or not written by this release of acot or an earlier one. Training would "
            "overwrite it. Move it elsewhere, or set train.out to another directory."
        )
    return config


def reject_foreign_files(run_directory: Path) -> None:
    """Raise if a run's output files exist without settings or checkpoints: another program wrote them."""
    if read_settings(run_directory) is None and not list_saved_steps(run_directory):
        for name in (METRICS_FILE, CHANGES_FILE, PLAN_FILE, LOSS_PLOT_FILE):
            if (run_directory / name).exists() and (run_directory / name).stat().st_size:
                raise CheckpointError(
                    f"{run_directory / name}: training would overwrite this file, which belongs to no acot "
                    "run. Move it elsewhere, or set train.out to another directory."
                )


def reject_existing_run(run_directory: Path) -> None:
    """A run that failed before its first step, such as by running out of memory, may be overwritten."""
    if list_saved_steps(run_directory) or (
        (run_directory / METRICS_FILE).exists() and (run_directory / METRICS_FILE).stat().st_size
    ):
        raise CheckpointError(
            f"{run_directory} already contains a run. Add --resume to continue it, or set train.out to "
            "another directory."
        )


def remove_temporary_files(run_directory: Path) -> None:
    """Delete the partially written files of a run that was killed."""
    for directory in (run_directory, run_directory / "checkpoints"):
        remove_temporary_directories(directory)


def initialize_run(config: Config, step: int) -> None:
    """Write the settings, and drop the metrics that a crashed run logged after `step`."""
    run_directory = config.train.out
    settings = config.model_dump(mode="json")
    # A [[data.mix]] table inherits the keys that it omits.
    settings["data"]["mix"] = [table.model_dump(mode="json", exclude_unset=True) for table in config.data.mix]
    write_text(run_directory / SETTINGS_FILE, json.dumps(settings, indent=2, ensure_ascii=False))
    write_text(
        run_directory / METRICS_FILE,
        "".join(
            json.dumps(metrics) + "\n" for metrics in read_metrics(run_directory) if metrics["step"] <= step
        ),
    )


def read_precision(run_directory: Path) -> str | None:
    """Return the run's last train.precision, or None if it has no settings file."""
    config = read_settings(run_directory)
    return config.train.precision if config else None


def append_metrics(run_directory: Path, metrics: Mapping[str, float]) -> None:
    with (run_directory / METRICS_FILE).open("a") as file:
        file.write(json.dumps(metrics) + "\n")


def read_metrics(run_directory: Path) -> list[dict[str, float]]:
    """One record per step. Skip an incomplete last line, which a crash may have left."""
    path = run_directory / METRICS_FILE
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    records: dict[float, dict[str, float]] = {}
    for line in lines:
        if line.startswith("{") and line.endswith("}\n"):
            record = json.loads(line)
            records.setdefault(record["step"], {}).update(record)  # Closed-loop scores have their own line.
    return list(records.values())


def prune_checkpoints(config: TrainConfig) -> None:
    """Delete all checkpoints except the newest train.keep, the milestones and the best."""
    run_directory, milestone_interval = config.out, config.keep_every
    for step in set(list_saved_steps(run_directory)[: -config.keep]) - {find_best_step(run_directory)}:
        if not milestone_interval or step % milestone_interval:
            directory = get_checkpoint_directory(run_directory, step)
            # Rename first, so that a crash cannot leave a partial checkpoint under a valid name.
            with tempfile.TemporaryDirectory(
                prefix=TEMPORARY_PREFIX, dir=directory.parent
            ) as temporary_directory:
                directory.rename(Path(temporary_directory) / directory.name)
