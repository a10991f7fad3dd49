"""Selects the embodiment of a co-trained checkpoint that a dataset belongs to."""

from pathlib import Path

from acot.checkpoints.manifest import find_checkpoint, read_manifest
from acot.checkpoints.selection import (
    SEPARATOR,
    build_selection_error,
    select_camera_set,
    select_embodiment,
    split_embodiment_name,
)
from acot.compatibility import find_mismatches
from acot.compatibility.signature import Signature
from acot.config import DatasetConfig, load_dataset_config
from acot.config.loading import ConfigSource
from acot.data.dataset import open_dataset
from acot.errors import AcotError
from acot.evaluation.stored_settings import is_training_data, open_with_training_config
from acot.serving.address import is_server_address


def append_embodiment_name(
    checkpoint: str, path: Path, data_config: ConfigSource | DatasetConfig | None
) -> str:
    """Return `CKPT#NAME` for the dataset at `path`, or `checkpoint` if there is no embodiment to select.

    An embodiment that was trained on the dataset has priority over those that are only compatible with it.
    """
    if is_server_address(checkpoint) or split_embodiment_name(checkpoint)[1] is not None:
        return checkpoint
    manifest = read_manifest(find_checkpoint(checkpoint))
    if not manifest.embodiments:
        return checkpoint
    # Failed episodes and unlabeled rollouts also identify the robot.
    config = load_dataset_config(path, data_config).model_copy(update={"keep_failed": True})
    compatible, trained, reasons = [], [], []
    for entry in manifest.embodiments:
        selected = select_embodiment(manifest, entry.name, checkpoint)
        try:
            dataset = open_with_training_config(path, selected, config)
        except AcotError as error:
            reasons.append(f"{entry.name} ({error})")
            continue
        if mismatches := find_mismatches(entry.signature, Signature.from_dataset(dataset)):
            reasons.append(f"{entry.name} ({mismatches[0]})")
            continue
        compatible.append(entry)
        if is_training_data(dataset, selected.datasets):
            trained.append(entry)
    if not compatible:
        open_dataset(path, config)  # An unreadable dataset has a more specific error.
        raise build_selection_error(checkpoint, f"has no embodiment that matches {path}", reasons)
    candidates = trained or compatible
    if len(trained) == 1:
        return f"{checkpoint}{SEPARATOR}{trained[0].name}"
    if len(groups := {entry.codec.group_index for entry in candidates}) == 1:
        # Use the cameras without the stored settings, which could deselect a misspelled one.
        group = [entry for entry in manifest.embodiments if entry.codec.group_index in groups]
        if match := select_camera_set(group, open_dataset(path, config).cameras):
            return f"{checkpoint}{SEPARATOR}{match.name}"
    names = [entry.name for entry in candidates]
    raise build_selection_error(checkpoint, f"has several embodiments that match {path}", names)
