"""Opens the pretrained weights of `train.start`, in any supported format."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from acot.checkpoints.lazy_weights import PretrainedModel
from acot.checkpoints.manifest import MANIFEST_FILE, find_checkpoint, list_saved_steps, read_manifest
from acot.checkpoints.selection import select_embodiment, split_embodiment_name
from acot.checkpoints.tensor_io import open_policy_weights
from acot.errors import CheckpointError, ConfigError
from acot.interop import pi05
from acot.interop.download import fetch_model
from acot.interop.smolvlm import is_smolvlm, open_smolvlm
from acot.types import ProgressCallback, ignore_progress
from acot.utils.hub import format_uri

HUB_FILES = [
    "*.json",
    "model*.safetensors",
    "frozen*.safetensors",
    "tokenizer.model",
    *pi05.DOWNLOAD_PATTERNS,
]


class PretrainedFormat(NamedTuple):
    can_read: Callable[[Path], bool]
    open: Callable[[Path, Path | None], PretrainedModel]  # Arguments: the directory and train.tokenizer


def _is_acot_checkpoint(directory: Path) -> bool:
    return (directory / MANIFEST_FILE).exists() or bool(list_saved_steps(directory)) or not directory.exists()


def _open_acot_checkpoint(directory: Path, tokenizer_file: Path | None) -> PretrainedModel:
    directory = find_checkpoint(str(directory))
    if tokenizer_file:
        raise ConfigError(
            f"train.tokenizer is {tokenizer_file}, but {directory} includes a tokenizer. Remove the setting."
        )
    manifest = read_manifest(directory)
    model_config = manifest.codec.model
    # Omit the settings of missing reasoners, so that fine-tuning adds them unless its config disables them.
    excluded_keys = {"reasoners"}
    excluded_keys |= set() if model_config.ear else {"ear", "teacher_forcing"}
    excluded_keys |= {"iar"} if model_config.iar == "none" else set()
    excluded_keys |= {"agp"} if {"ear", "iar"} <= excluded_keys else set()
    settings, weights = (
        model_config.model_dump(exclude=excluded_keys),
        open_policy_weights(directory, manifest),
    )
    return PretrainedModel(settings, weights, manifest.codec.tokenizer, manifest=manifest)


# The first format that can read a directory is used.
PRETRAINED_FORMATS = {
    "an acot checkpoint or run": PretrainedFormat(_is_acot_checkpoint, _open_acot_checkpoint),
    "a pi0.5 or ACoT-VLA checkpoint": PretrainedFormat(pi05.is_pi05, pi05.open_pi05),
    "SmolVLM2": PretrainedFormat(is_smolvlm, open_smolvlm),
}


def open_pretrained(
    name: Path, tokenizer_file: Path | None = None, progress: ProgressCallback = ignore_progress
) -> PretrainedModel:
    location, embodiment_name = split_embodiment_name(str(name))
    model = _open_directory(Path(location), tokenizer_file, progress)
    if embodiment_name is None:
        return model
    if model.manifest is None:
        raise CheckpointError(f"{format_uri(name)}: only an acot checkpoint has embodiments. Omit the name.")
    return replace(model, manifest=select_embodiment(model.manifest, embodiment_name, format_uri(location)))


def _open_directory(name: Path, tokenizer_file: Path | None, progress: ProgressCallback) -> PretrainedModel:
    directory = fetch_model(name, HUB_FILES, progress)
    for pretrained_format in PRETRAINED_FORMATS.values():
        if pretrained_format.can_read(directory):
            return pretrained_format.open(directory, tokenizer_file)
    raise CheckpointError(
        f"{format_uri(name)}: unrecognized format. train.start must be {'; or '.join(PRETRAINED_FORMATS)}."
    )
