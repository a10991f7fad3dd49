"""Converts a pi0.5 or ACoT-VLA checkpoint of another project into an acot checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from acot.checkpoints.lazy_weights import LazyWeights
from acot.checkpoints.manifest import (
    FROZEN_KIND,
    MANIFEST_FILE,
    MODEL_KIND,
    Manifest,
    find_checkpoint,
    read_manifest,
    write_manifest,
)
from acot.checkpoints.tensor_io import create_hard_links, open_policy_weights, write_tensors
from acot.codec.aloha import ACTION_DIM, annotate_aloha_actions, has_aloha_shape
from acot.codec.codec import LEROBOT_04_PADDING, LEROBOT_04_STATE_WIDTH, Codec, Quantity
from acot.codec.statistics import Statistics
from acot.config import PAPER_SETTINGS, ModelConfig, find_dimensions
from acot.data.columns import infer_action_dimensions
from acot.errors import CheckpointError, ConfigError
from acot.interop import lerobot, openpi, orbax, paligemma, pi05
from acot.interop.download import fetch_model
from acot.interop.import_options import ImportOptions, validate_required_options
from acot.interop.jax_layout import has_ear, is_lora
from acot.interop.normalization import OPENPI_RULES, convert_statistics
from acot.interop.source_metadata import SourceMetadata
from acot.interop.weight_mapping import disable_absent_reasoners
from acot.types import Embodiment, ProgressCallback, ignore_progress, make_default_names
from acot.utils.hub import format_uri, is_remote
from acot.utils.output_directory import validate_output_directory, write_directory_atomically

METADATA_FILES = [
    MANIFEST_FILE,
    orbax.METADATA_FILE,
    *openpi.METADATA_FILES,
    *lerobot.METADATA_FILES,
    *paligemma.TOKENIZER_PATHS,
]
MODEL_OPTIONS = {
    "state_in_prompt",
    "prompt_state_width",
    "action_horizon",
    "reference_horizon",
    "reference_stride",
    "prompt_length",
    "flow_steps",
    "image_padding",
}
UPDATABLE_OPTIONS = ("adapt_to_pi", "action_type", "grippers", "fps", "image_padding")


@dataclass(frozen=True)
class ImportResult:
    format: str
    codec: Codec
    weights: LazyWeights
    merged_lora_count: int  # Number of source LoRA tensors
    unused_tensors: list[str]


def import_checkpoint(
    source: Path,
    output_directory: Path,
    user_options: ImportOptions,
    tokenizer_file: Path | None = None,
    progress: ProgressCallback = ignore_progress,
) -> ImportResult:
    """Import `source`. Its metadata and the options are validated before any weights are downloaded."""
    if is_remote(output_directory):
        raise ConfigError(f"{format_uri(output_directory)}: OUT must be a local directory.")
    validate_output_directory(output_directory)
    directory = fetch_model(source, METADATA_FILES, progress)
    if (directory / MANIFEST_FILE).exists():
        return _update_import(format_uri(source), output_directory, user_options, tokenizer_file)
    _validate_source(source, directory)
    paths = orbax.list_array_paths(directory) if orbax.is_orbax(directory) else []
    metadata = _read_source_metadata(directory, user_options, has_ear(paths))
    options = user_options.apply_defaults(metadata.options)
    validate_required_options(format_uri(source), options, has_ear(paths), metadata.hints)
    # Only a checkpoint that LeRobot trained has scaling rules. Its copies of openpi checkpoints have none.
    if (
        metadata.scaling_rules
        and options.prompt_state_width == LEROBOT_04_STATE_WIDTH != metadata.options.prompt_state_width
    ):
        options = options.apply_defaults(ImportOptions(image_padding=LEROBOT_04_PADDING))
    statistics = _build_statistics(metadata, options)
    embodiment, relative = _build_embodiment(options)
    tokenizer = paligemma.find_tokenizer(directory, tokenizer_file, "--tokenizer", progress)

    mapped = pi05.open_weights(fetch_model(source, pi05.DOWNLOAD_PATTERNS, progress), options.lora_scale or 1)
    paligemma.validate_vocabulary_size(tokenizer, mapped.settings["vocabulary"], "--tokenizer")
    assert options.normalization
    model_config = _build_model_config(mapped.settings, options, embodiment)
    codec = Codec(
        model_config, embodiment, relative, options.normalization, statistics, tokenizer, bounded=False
    )
    codec = replace(codec, adapt_to_pi=bool(options.adapt_to_pi))
    with write_directory_atomically(output_directory) as temporary_directory:
        checksums = write_tensors(temporary_directory, MODEL_KIND, _stream_tensors(mapped.weights, progress))
        write_manifest(temporary_directory, Manifest(codec=codec), checksums)
    source_format = "Orbax" if paths else "LeRobot" if lerobot.is_lerobot(directory) else "PyTorch"
    return ImportResult(source_format, codec, mapped.weights, sum(map(is_lora, paths)), mapped.unused_tensors)


def _update_import(
    name: str, output_directory: Path, options: ImportOptions, tokenizer_file: Path | None
) -> ImportResult:
    """Copy an existing import, with the options that change neither its weights nor its statistics."""
    directory, provided_keys = find_checkpoint(name), set(options.model_dump(exclude_none=True))
    is_update = provided_keys and provided_keys <= set(UPDATABLE_OPTIONS) and not tokenizer_file
    if not is_update or (manifest := read_manifest(directory)).datasets:
        flags = ", ".join(f"--{key.replace('_', '-')}" for key in UPDATABLE_OPTIONS)
        raise CheckpointError(
            f"{name}: this is already an acot checkpoint, so it needs no import. "
            f"Only the output of `acot import` can be imported again, and only to set {flags}."
        )
    weights = open_policy_weights(directory, manifest)
    codec = manifest.codec.resolve_adapt_to_pi(name, options.adapt_to_pi)
    codec = replace(
        codec,
        embodiment=_annotate_actions(codec.embodiment, options),
        model=codec.model.model_copy(update=options.model_dump(include=MODEL_OPTIONS, exclude_none=True)),
    )
    checksums = {file: manifest.checksums[file] for file in manifest.list_files(MODEL_KIND, FROZEN_KIND)}
    with write_directory_atomically(output_directory) as temporary_directory:
        create_hard_links(directory, temporary_directory, checksums)
        write_manifest(temporary_directory, manifest.model_copy(update={"codec": codec}), checksums)
    return ImportResult("acot", codec, weights, 0, [])


def _validate_source(source: Path, directory: Path) -> None:
    if not directory.is_dir():
        cause = "this is a file" if directory.exists() else "no such directory"
        raise CheckpointError(
            f"{format_uri(source)}: {cause}. SRC must be a directory, hf://owner/name or gs://bucket/path."
        )
    lerobot.validate_architecture(directory)
    if orbax.is_orbax(directory):
        orbax.import_tensorstore(directory)
    elif not is_remote(source):
        pi05.validate_pi05_directory(directory)


def _read_source_metadata(directory: Path, options: ImportOptions, with_ear: bool) -> SourceMetadata:
    """--assets supplies openpi's statistics, also for LeRobot's copy of an openpi checkpoint."""
    lerobot_metadata = SourceMetadata(ImportOptions())
    if lerobot.is_lerobot(directory):
        lerobot_metadata = lerobot.read_source_metadata(directory, options.normalization)
    if lerobot_metadata.statistics and not options.assets:
        return lerobot_metadata
    metadata = openpi.read_source_metadata(directory, options.assets, with_ear)
    keys = {*MODEL_OPTIONS, "cameras", "relative"} - {"prompt_state_width"}
    defaults = ImportOptions(**lerobot_metadata.options.model_dump(include=keys))
    return replace(metadata, options=metadata.options.apply_defaults(defaults))


def _build_statistics(metadata: SourceMetadata, options: ImportOptions) -> dict[Quantity, Statistics]:
    assert options.normalization and options.state_dim and options.action_dim
    statistics = {}
    for quantity, source in metadata.statistics.items():
        option = "--state-dim" if quantity == "state" else "--action-dim"
        width = options.state_dim if quantity == "state" else options.action_dim
        if source.width < width:
            raise ConfigError(
                f"{option} is {width}, but {source.file} has {source.width} values of {source.quantity}."
            )
        rule = metadata.scaling_rules.get(quantity, OPENPI_RULES[options.normalization])
        statistics[quantity] = convert_statistics(source, rule, options.normalization, width)
        if quantity == "state" and options.state_in_prompt and options.prompt_state_width:
            _validate_state_padding(rule(source)[0], width, options.prompt_state_width)
    return {"reference": statistics["actions"], **statistics}


def _validate_state_padding(center: np.ndarray, state_dim: int, padded_dim: int) -> None:
    """acot pads the prompt's state after normalizing it. A source with longer statistics padded it before."""
    if padded_dim < state_dim:
        raise ConfigError(f"--prompt-state-width is {padded_dim}, but the state has {state_dim} values.")
    if center[state_dim:padded_dim].any():
        raise ConfigError(
            "--prompt-state-width: these statistics do not normalize the state's padding to 0, as acot does. "
            f"Pass --state-dim {padded_dim}, and pad the robot's state with zeros."
        )


def _build_embodiment(options: ImportOptions) -> tuple[Embodiment, dict[int, int]]:
    """Also return the relative actions. openpi and LeRobot subtract the state value of the same index."""
    state_dim, action_dim = options.state_dim, options.action_dim
    assert state_dim and action_dim and options.cameras and options.relative is not None
    state_names = make_default_names("state", state_dim)
    action_names = (options.action_names or make_default_names("action", action_dim))[:action_dim]
    relative_indices = find_dimensions("--relative", options.relative, action_names)
    for index in relative_indices:
        if index >= state_dim:
            raise ConfigError(f"--relative: index {index} is out of range for a state of {state_dim} values.")
    actions = tuple(
        replace(action, state_index=index) if index in relative_indices else action
        for index, action in enumerate(infer_action_dimensions(action_names, state_names))
    )
    embodiment = _annotate_actions(Embodiment("", state_names, actions, tuple(options.cameras)), options)
    return embodiment, {index: index for index in relative_indices}


def _annotate_actions(embodiment: Embodiment, options: ImportOptions) -> Embodiment:
    """Return `embodiment` with the control frequency and the action types of `options`."""
    if options.adapt_to_pi:
        if not has_aloha_shape(embodiment.state_dim, embodiment.action_dim):
            raise ConfigError(
                f"--adapt-to-pi needs an ALOHA's {ACTION_DIM} state and action values, but --state-dim is "
                f"{embodiment.state_dim} and --action-dim is {embodiment.action_dim}. Remove the option."
            )
        embodiment = annotate_aloha_actions(embodiment)
    gripper_indices = find_dimensions("--grippers", options.grippers or [], embodiment.action_names)
    actions = tuple(
        replace(action, kind="gripper")
        if index in gripper_indices or action.kind == "gripper"
        else replace(action, kind=options.action_type or action.kind)
        for index, action in enumerate(embodiment.actions)
    )
    return replace(
        embodiment, actions=actions, fps=embodiment.fps if options.fps is None else options.fps or None
    )


def _build_model_config(
    inferred_settings: dict[str, Any], options: ImportOptions, embodiment: Embodiment
) -> ModelConfig:
    if embodiment.action_dim > (action_width := inferred_settings["action_width"]):
        raise ConfigError(
            f"--action-dim is {embodiment.action_dim}, but the model outputs {action_width} values."
        )
    settings = PAPER_SETTINGS | disable_absent_reasoners(inferred_settings)
    settings |= options.model_dump(include=MODEL_OPTIONS, exclude_none=True)
    if "camera_slots" in settings:
        settings["camera_slots"] = max(settings["camera_slots"], len(embodiment.cameras))
    if not options.state_in_prompt or options.prompt_state_width == embodiment.state_dim:
        settings["prompt_state_width"] = None  # Fine-tuning on another robot must not inherit it.
    return ModelConfig().apply_defaults(settings)


def _stream_tensors(weights: LazyWeights, progress: ProgressCallback) -> Iterator[tuple[str, Tensor]]:
    """Yield the token embedding first: it is by far the largest tensor, so this minimizes peak memory."""
    names = sorted(weights, key=lambda name: name != "backbone.words.weight")
    for completed_count, name in enumerate(names, 1):
        yield name, weights[name].read()
        progress("Converting", completed_count, len(names), "tensors")
