"""What `acot info` reports: a run's checkpoints, model, data, lineage and evaluations."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from acot.checkpoints.manifest import TRAINING_KIND, Manifest, TrainedEmbodiment, find_best_step
from acot.checkpoints.selection import split_embodiment_name
from acot.errors import AcotError
from acot.experiments.stored_evaluations import find_evaluations
from acot.experiments.stored_run import StoredCheckpoint, StoredRun, open_stored_run
from acot.monitoring.calibration import CALIBRATION_FILE
from acot.training.run_directory import CHANGES_FILE, LAUNCHES_FILE, read_metrics
from acot.utils.hub import format_uri, is_remote

RunType = Literal["run", "checkpoint", "export", "import"]


@dataclass(frozen=True)
class CheckpointInfo:
    step: int
    path: Path
    checksum: str
    bytes: int
    validation: dict[str, float]
    best: bool  # Whether RUN@best selects it
    resumable: bool  # Whether it has the optimizer state
    calibrated: bool


@dataclass(frozen=True)
class DatasetInfo:
    path: str | None  # None without the run's settings, since a checkpoint stores no paths
    layout: str
    episodes: int
    trained_on: int
    held_out: int
    settings: dict[str, Any]  # Those that differ from the defaults


@dataclass(frozen=True)
class AncestorInfo:
    """The weights that a run, or its previous ancestor, was fine-tuned from."""

    path: str | None  # train.start. None without the run's settings.
    checksum: str | None  # None before checkpoint format 4
    step: int | None  # None unless a checkpoint with that checksum is still at `path`


@dataclass(frozen=True)
class RunInfo:
    """The field names are --json keys."""

    path: Path
    type: RunType
    step: int  # Of a run's last line of metrics, or of the checkpoint
    steps: int | None  # train.steps
    export: dict[str, str] | None
    model: dict[str, Any] | None  # None before the first checkpoint
    embodiments: list[dict[str, Any]]
    checkpoints: list[CheckpointInfo]
    corrupt_checkpoints: list[str]  # Error messages
    data: list[DatasetInfo]
    lineage: list[AncestorInfo]  # The parent first
    inherited_episodes: int  # The number of episodes that the ancestors were trained on
    training_data_known: bool  # False if the weights were partly trained outside acot
    launches: list[dict[str, Any]]  # The time, version and command line of each start and resume
    changes: list[dict[str, Any]]  # Of settings, on resuming
    evaluations: list[dict[str, Any]]


def describe_run(name: str) -> RunInfo:
    run = open_stored_run(name)
    directory, manifest = run.run_directory, run.manifest
    best_step = find_best_step(directory) if directory else None
    step = manifest.step if manifest else 0
    changes = _read_changes(directory) if directory else []
    if run.is_single_checkpoint:
        changes = [change for change in changes if change["step"] < step]
    elif directory:
        step = max([step, *(int(record["step"]) for record in read_metrics(directory))])
    return RunInfo(
        path=run.directory,
        type=_get_run_type(run),
        step=step,
        steps=run.config.train.steps if run.config else None,
        export=manifest.export.model_dump() if manifest and manifest.export else None,
        model=_describe_model(manifest) if manifest else None,
        embodiments=list(map(_describe_embodiment, manifest.list_embodiments())) if manifest else [],
        checkpoints=[_describe_checkpoint(checkpoint, best_step) for checkpoint in run.checkpoints],
        corrupt_checkpoints=run.errors,
        data=_describe_datasets(run),
        lineage=_trace_lineage(run),
        inherited_episodes=len(manifest.ancestry.trained_on) if manifest else 0,
        training_data_known=manifest is not None and manifest.is_training_data_known,
        launches=_read_launches(directory) if directory else [],
        changes=changes,
        evaluations=[evaluation.serialize_summary() for evaluation in find_evaluations([run])[0]],
    )


def _read_changes(run_directory: Path) -> list[dict[str, Any]]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return list(json.loads((run_directory / CHANGES_FILE).read_bytes())["changes"])
    return []


def _read_launches(run_directory: Path) -> list[dict[str, Any]]:
    launches = []
    with suppress(OSError, ValueError):  # Older runs lack the file, and a crash may truncate its last line.
        for line in (run_directory / LAUNCHES_FILE).read_bytes().splitlines():
            launches.append(json.loads(line))
    return launches


def _get_run_type(run: StoredRun) -> RunType:
    if not (run.is_single_checkpoint and run.manifest):
        return "run"
    return "export" if run.manifest.export else "checkpoint" if run.manifest.datasets else "import"


def _describe_checkpoint(checkpoint: StoredCheckpoint, best_step: int | None) -> CheckpointInfo:
    directory, manifest = checkpoint.directory, checkpoint.manifest
    size = 0
    with suppress(FileNotFoundError):  # A running training may prune it.
        size = sum(path.stat().st_size for path in directory.iterdir() if path.is_file())
    return CheckpointInfo(
        step=manifest.step,
        path=directory,
        checksum=manifest.compute_weights_id(),
        bytes=size,
        validation=manifest.validation,
        best=manifest.step == best_step,
        resumable=any(directory.glob(f"{TRAINING_KIND}*.safetensors")),
        calibrated=(directory / CALIBRATION_FILE).exists(),
    )


def _describe_model(manifest: Manifest) -> dict[str, Any]:
    keys = {"backbone", "ear", "iar", "action_horizon", "flow_steps"}
    return manifest.codec.model.model_dump(mode="json", include=keys)


def _describe_embodiment(entry: TrainedEmbodiment) -> dict[str, Any]:
    embodiment = entry.codec.embodiment
    return {
        "name": entry.name,
        "robot": embodiment.robot,
        "fps": embodiment.fps,
        "cameras": list(embodiment.cameras),
        "state_dim": embodiment.state_dim,
        "action_dim": embodiment.action_dim,
    }


def _describe_datasets(run: StoredRun) -> list[DatasetInfo]:
    if run.manifest is None:
        return []
    datasets, trained_on = run.manifest.datasets, set(run.manifest.trained_on)
    paths = [config.path for config in run.config.data.list_dataset_configs()] if run.config else []
    if len(paths) != len(datasets):
        paths = [None] * len(datasets)
    return [
        DatasetInfo(
            path=format_uri(path) if path else None,
            layout=dataset.layout,
            episodes=len(dataset.episodes),
            trained_on=sum(fingerprint in trained_on for fingerprint in dataset.episodes),
            held_out=sum(fingerprint not in trained_on for fingerprint in dataset.episodes),
            settings=dataset.settings.model_dump(mode="json", exclude_defaults=True),
        )
        for path, dataset in zip(paths, datasets, strict=True)
    ]


def _trace_lineage(run: StoredRun) -> list[AncestorInfo]:
    """Follow train.start while the checkpoint there has the stored checksum. Downloads nothing."""
    start = run.config.train.start if run.config else None
    checksum = run.manifest.inputs.start_weights_id if run.manifest and run.manifest.inputs else None
    if not (start or checksum):
        return []
    if start and checksum and not is_remote(start):
        # Search the whole run: its newest and its best checkpoint may have changed since.
        path, _ = split_embodiment_name(str(start))
        path = path if Path(path).exists() else re.sub(r"@\w+$", "", path)
        with suppress(AcotError, OSError):
            parent = open_stored_run(path)
            for checkpoint in parent.checkpoints:
                if checksum in checkpoint.embodiment_by_checksum:
                    ancestor = AncestorInfo(str(start), checksum, checkpoint.manifest.step)
                    return [ancestor, *_trace_lineage(replace(parent, checkpoints=[checkpoint]))]
    return [AncestorInfo(format_uri(start) if start else None, checksum, None)]
