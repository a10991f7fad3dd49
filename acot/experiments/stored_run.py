"""Reads the manifests and the settings of a run or a checkpoint, without its weights."""

import logging
from dataclasses import dataclass
from pathlib import Path

from acot.checkpoints.manifest import (
    MANIFEST_FILE,
    SETTINGS_FILE,
    CorruptCheckpointError,
    Manifest,
    find_checkpoint,
    get_checkpoint_directory,
    list_saved_steps,
    read_manifest,
)
from acot.checkpoints.selection import select_embodiment, split_embodiment_name
from acot.config import Config
from acot.errors import CheckpointError
from acot.training.run_directory import read_settings
from acot.utils.filesystem import expand_user

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredCheckpoint:
    directory: Path
    manifest: Manifest
    # The name by Manifest.compute_weights_id, which evaluations and fine-tuned runs store. It is None unless
    # the checkpoint is co-trained.
    embodiment_by_checksum: dict[str, str | None]


@dataclass(frozen=True)
class StoredRun:
    directory: Path  # The run's, or the single checkpoint's
    run_directory: Path | None  # None for a checkpoint outside a run, such as an export
    checkpoints: list[StoredCheckpoint]  # In order of step
    errors: list[str]  # One message per corrupt checkpoint
    config: Config | None  # None without a readable settings.json

    @property
    def is_single_checkpoint(self) -> bool:
        return self.directory != self.run_directory

    @property
    def manifest(self) -> Manifest | None:
        """The newest checkpoint's. None before the first one is saved."""
        return self.checkpoints[-1].manifest if self.checkpoints else None


def open_stored_run(name: str) -> StoredRun:
    """`name` is a run directory, which may have no checkpoint yet, or anything that names a checkpoint."""
    location, embodiment_name = split_embodiment_name(name)
    path = expand_user(location)
    steps = list_saved_steps(path)
    if (path / MANIFEST_FILE).exists() or not (steps or _read_config(path)):
        directory = find_checkpoint(location)
        parent = directory.resolve().parent
        run_directory = parent.parent if parent.name == "checkpoints" else None
        config = _read_config(run_directory) if run_directory else None
        return StoredRun(directory, run_directory, [_read_checkpoint(directory, embodiment_name)], [], config)
    checkpoints, errors = [], []
    for directory in (get_checkpoint_directory(path, step) for step in steps):
        try:
            checkpoints.append(_read_checkpoint(directory, embodiment_name))
        except CorruptCheckpointError as error:
            if directory.exists():  # Otherwise a running training has just pruned it.
                errors.append(error.description)
    return StoredRun(path, path, checkpoints, errors, _read_config(path))


def _read_checkpoint(directory: Path, embodiment_name: str | None) -> StoredCheckpoint:
    """`embodiment_name` restricts the checksums, and so the evaluations, to that embodiment's."""
    manifest = read_manifest(directory)
    names = [entry.name for entry in manifest.embodiments] if embodiment_name is None else [embodiment_name]
    selections = [select_embodiment(manifest, name, str(directory)) for name in names] or [manifest]
    return StoredCheckpoint(
        directory, manifest, {item.compute_weights_id(): item.embodiment_name for item in selections}
    )


def _read_config(run_directory: Path) -> Config | None:
    try:
        return read_settings(run_directory)
    except CheckpointError:
        logger.warning(
            "%s is ignored: it is corrupt, or from a newer release.", run_directory / SETTINGS_FILE
        )
        return None
