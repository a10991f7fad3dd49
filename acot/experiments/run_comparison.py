"""What `acot compare` reports: the settings that differ, paired differences and overlaid curves."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from acot.errors import AcotError, ConfigError
from acot.evaluation.report import REPORT_FILENAME
from acot.experiments.pairing import (
    EvaluatedRun,
    PairedDifference,
    UnpairedEvaluation,
    compute_paired_differences,
    drop_superseded_evaluations,
)
from acot.experiments.stored_evaluations import (
    StoredEvaluation,
    find_evaluations,
    match_checkpoint,
    read_evaluation,
)
from acot.experiments.stored_run import StoredRun, open_stored_run
from acot.training.run_directory import read_metrics
from acot.utils.filesystem import expand_user, validate_replaceable
from acot.utils.hub import format_uri, is_remote
from acot.viz.losses import MAX_PLOTTED_RUNS, plot_run_curves

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")


@dataclass(frozen=True)
class RunSummary:
    name: str  # As the user wrote it
    step: int | None  # Of the newest or the selected checkpoint
    validation: dict[str, float]
    evaluations: list[dict[str, Any]]


@dataclass(frozen=True)
class RunComparison:
    """The field names are --json keys."""

    runs: list[RunSummary]
    settings: dict[str, list[Any]]  # For each key that differs, one value per run
    notes: list[str]  # Limits of the comparison, in sentences
    differences: list[PairedDifference]
    unpaired: list[UnpairedEvaluation]
    image: Path | None  # None if no run has metrics


def compare_runs(names: Sequence[str], image_path: Path) -> RunComparison:
    """Each name is a run, a checkpoint, or an evaluation's directory or report."""
    _validate_arguments(names, image_path)
    runs, reports = zip(*map(_open_argument, names), strict=True)
    searched_runs = {
        name: run for name, run, report in zip(names, runs, reports, strict=True) if run and not report
    }
    evaluations = dict(zip(searched_runs, find_evaluations(list(searched_runs.values())), strict=True))
    evaluated_runs = [
        EvaluatedRun(
            name, [report] if report else drop_superseded_evaluations(evaluations[name]), bool(report)
        )
        for name, report in zip(names, reports, strict=True)
    ]
    summaries = [
        RunSummary(
            name=evaluated.name,
            step=run.manifest.step if run and run.manifest else None,
            validation=run.manifest.validation if run and run.manifest else {},
            evaluations=[evaluation.serialize_summary() for evaluation in evaluated.evaluations],
        )
        for run, evaluated in zip(runs, evaluated_runs, strict=True)
    ]
    settings, notes = _compare_settings(names, runs)
    metrics = {
        name: records
        for name, run in zip(names, runs, strict=True)
        if run and run.run_directory and (records := read_metrics(run.run_directory))
    }
    if metrics:
        plot_run_curves(metrics, image_path)
    return RunComparison(
        summaries,
        settings,
        notes,
        *compute_paired_differences(evaluated_runs),
        image_path if metrics else None,
    )


def _validate_arguments(names: Sequence[str], image_path: Path) -> None:
    if len(names) > MAX_PLOTTED_RUNS:
        raise ConfigError(f"At most {MAX_PLOTTED_RUNS} runs can be compared, got {len(names)}.")
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise ConfigError(f"{duplicates[0]} is listed twice. Pass each run once.")
    if image_path.suffix.lower() not in IMAGE_SUFFIXES:
        raise ConfigError(f"--output must end in .png or .jpg, got {image_path}.")
    validate_replaceable(image_path)


def _open_argument(name: str) -> tuple[StoredRun | None, StoredEvaluation | None]:
    """An evaluation comes with its checkpoint, unless that was moved, deleted or replaced."""
    path = expand_user(name)
    report_path = path if path.is_file() and path.match("eval*.json") else path / REPORT_FILENAME
    if not report_path.is_file():
        return open_stored_run(name), None
    report = read_evaluation(report_path)
    if report.checkpoint and not is_remote(report.checkpoint):
        with suppress(AcotError, OSError):
            if match := match_checkpoint(report, run := open_stored_run(report.checkpoint)):
                return run, match
    return None, report


def _compare_settings(
    names: Sequence[str], runs: Sequence[StoredRun | None]
) -> tuple[dict[str, list[Any]], list[str]]:
    """Compare only the settings that are stored for every run."""
    readable_runs = [run for run in runs if run and (run.manifest or run.config)]
    if len(readable_runs) < len(runs):
        name = next(name for name, run in zip(names, runs, strict=True) if run not in readable_runs)
        return {}, [f"No settings are compared, because no checkpoint of {name} was found."]
    notes = []
    if missing_names := [name for name, run in zip(names, readable_runs, strict=True) if not run.config]:
        notes.append(f"Training settings are not compared, because {missing_names[0]} has no settings.json.")
    tables = [dict(_flatten_settings("", _collect_settings(run, not missing_names))) for run in readable_runs]
    values = {
        key: [table.get(key) for table in tables] for key in sorted(set().union(*tables) - {"train.out"})
    }
    manifests = [run.manifest for run in readable_runs if run.manifest]
    if len(manifests) == len(runs):
        values["training episodes"] = [_describe_episodes(manifest.trained_on) for manifest in manifests]
    held_out_sets = {
        frozenset().union(*(dataset.episodes for dataset in manifest.datasets)) - set(manifest.trained_on)
        for manifest in manifests
        if manifest.validation
    }
    scales = {(manifest.codec.model.action_horizon, len(manifest.embodiments)) for manifest in manifests}
    if len(held_out_sets) > 1 or len(scales) > 1:
        notes.append(
            "The RMSEs from training are not comparable, because the held-out episodes, the chunk lengths or "
            "the embodiments differ."
        )
    return {key: row for key, row in values.items() if any(value != row[0] for value in row)}, notes


def _collect_settings(run: StoredRun, use_config: bool) -> dict[str, Any]:
    tables = run.config.model_dump() if run.config and use_config else {}
    if manifest := run.manifest:
        tables["model"] = manifest.codec.model.model_dump()
        tables["export"] = manifest.export.model_dump() if manifest.export else {}
        datasets = [dataset.settings.model_dump() for dataset in manifest.datasets]
        tables.setdefault("data", datasets[0] if len(datasets) == 1 else {"mix": datasets})
    return tables


def _flatten_settings(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield dotted keys, such as data.mix[0].path. A table within a setting remains one value."""
    if key == "data.mix":
        for index, table in enumerate(value):
            yield from ((f"{key}[{index}].{name}", _format_path(item)) for name, item in table.items())
    elif isinstance(value, Mapping) and "." not in key:
        for name, item in value.items():
            yield from _flatten_settings(f"{key}.{name}" if key else name, item)
    else:
        yield key, _format_path(value)


def _format_path(value: Any) -> Any:
    return format_uri(value) if isinstance(value, Path) else value


def _describe_episodes(fingerprints: Sequence[str]) -> str:
    digest = hashlib.blake2b(" ".join(sorted(fingerprints)).encode(), digest_size=4).hexdigest()
    return f"{len(fingerprints)}, digest {digest}" if fingerprints else "unknown"
