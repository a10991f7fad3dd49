"""Validation and setup that precede weight allocation, shared by training and `--dry-run`."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from acot.checkpoints.lazy_weights import LazyWeights, PretrainedModel
from acot.checkpoints.manifest import MANIFEST_FILE, RunInputs, get_checkpoint_directory, list_saved_steps
from acot.checkpoints.tensor_io import build_meta_network
from acot.codec.codec import Codec, resolve_relative_dimensions
from acot.config import Config, DataConfig
from acot.data.prepare import prepare_training_data
from acot.data.training_data import TrainingData
from acot.errors import ConfigError
from acot.interop.sources import open_pretrained
from acot.model.network import Network
from acot.model.precision import resolve_precision
from acot.training import run_directory
from acot.training.checkpointing import ResumeCheckpoint, build_manifest, compute_run_inputs
from acot.training.closed_loop import validate_eval_settings, validate_eval_suite
from acot.training.distributed import DistributedContext
from acot.training.finetuning import configure_finetuning
from acot.training.initialization import WeightInitializer, merge_model_config, validate_pretrained_weights
from acot.training.metrics import validate_logger_dependencies
from acot.training.resume_settings import SettingChange, find_changes, restore_pretrained_paths
from acot.training.weight_remapping import remap_weights
from acot.types import ProgressCallback
from acot.utils.hub import format_uri

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingSetup:
    config: Config  # With every value that depends on the data or on train.start resolved
    data: TrainingData
    network: Network  # On the meta device
    dtype: torch.dtype
    weight_source: WeightInitializer | ResumeCheckpoint
    inputs: RunInputs
    changes: list[SettingChange]  # From the stored settings of a resumed run

    @property
    def first_step(self) -> int:
        return self.weight_source.manifest.step if isinstance(self.weight_source, ResumeCheckpoint) else 0

    @property
    def remaining_step_count(self) -> int:
        return max(0, self.config.train.steps - self.first_step)


def prepare_data_and_weights(
    config: Config, progress: ProgressCallback
) -> tuple[TrainingData, PretrainedModel | None]:
    """Open train.start first, so that a failed download is reported before the data is prepared."""
    if config.train.start is None:
        if config.train.tokenizer:
            raise ConfigError(
                "train.tokenizer requires train.start. Set train.start, or remove train.tokenizer."
            )
        return prepare_training_data(config, progress), None
    pretrained = open_pretrained(config.train.start, config.train.tokenizer, progress)
    config = config.model_copy(update={"model": merge_model_config(config.model, pretrained, config.train)})
    data = prepare_training_data(
        config, progress, pretrained.tokenizer, pretrained.manifest, pretrained.compute_ancestry()
    )
    return data, pretrained


def build_training_setup(
    config: Config, resume: bool, context: DistributedContext, progress: ProgressCallback
) -> TrainingSetup:
    output_directory, checkpoint = config.train.out, None
    pretrained = None
    validate_logger_dependencies(config.train)
    validate_eval_settings(config.train)
    if config.train.parallel == "fsdp" and config.train.optimizer == "soap":
        raise ConfigError(
            'train.optimizer = "soap" does not support sharded tensors. Set train.parallel = "ddp".'
        )
    if (output_directory / MANIFEST_FILE).exists():  # That checkpoint would shadow the run's when loading.
        raise ConfigError(
            f"{output_directory} is a checkpoint. Set train.start to it, and train.out to another directory."
        )
    run_directory.reject_foreign_files(output_directory)
    if not resume:
        run_directory.reject_existing_run(output_directory)
    if saved_steps := list_saved_steps(output_directory):
        checkpoint = ResumeCheckpoint(get_checkpoint_directory(output_directory, saved_steps[-1]))
        manifest = checkpoint.manifest
        start_weights_id = validate_pretrained_weights(config.train, manifest, progress)
        model_config = config.model.apply_defaults(manifest.codec.model.model_dump())
        config = config.model_copy(
            update={"model": model_config, "train": restore_pretrained_paths(config.train)}
        )
        data = prepare_training_data(
            config, progress, parent=manifest, ancestry=manifest.ancestry, is_resumed=True
        )
        inputs = compute_run_inputs(data, start_weights_id)
        checkpoint.validate_inputs(data, inputs)
    else:
        data, pretrained = prepare_data_and_weights(config, progress)
        inputs = compute_run_inputs(data, pretrained.compute_weights_id() if pretrained else None)
    for warning in data.warnings:
        logger.warning("%s", warning)
    train_config = config.train.resolve_schedule(len(data.mixture))
    # With `auto`, a run on a CPU resumes in its previous precision.
    is_float32_resume = checkpoint and run_directory.read_precision(output_directory) != "bfloat16"
    precision = resolve_precision(
        train_config.precision,
        data.codec.model,
        context.device,
        "resume_float32" if is_float32_resume else "training",
    )
    dtype = getattr(torch, precision)
    train_config = train_config.model_copy(update={"precision": precision})
    network = configure_finetuning(build_meta_network(data.codec), train_config, dtype)
    if checkpoint:
        checkpoint.validate_optimizer_state(network, train_config.optimizer)
    elif not train_config.start and (train_config.freeze or train_config.lora):
        logger.warning("Without train.start, the weights that train.freeze or train.lora freeze are random.")
    weights: LazyWeights = pretrained.weights if pretrained else {}
    if pretrained and pretrained.manifest:
        weights = remap_weights(weights, pretrained.manifest.codec, data.codec)
    weight_source = checkpoint or WeightInitializer(network, weights, train_config)

    logger.info("Episodes: %d to train on, %d held out.", len(data.trained_on), len(data.held_out.segments))
    if not data.ancestry.is_complete and data.held_out.segments:
        logger.info("It is unknown whether the weights in train.start were trained on the held-out episodes.")
    if isinstance(weight_source, WeightInitializer) and train_config.start:
        lines = "\n  ".join(weight_source.describe_parameters())
        logger.info("Parameters from %s:\n  %s", format_uri(train_config.start), lines)
    if pretrained and pretrained.manifest:
        _log_inherited_settings(pretrained.manifest.codec, data)
    config = config.model_copy(
        update={
            "data": _resolve_data_settings(config.data, data.codec),
            "model": data.codec.model,
            "train": train_config,
        }
    )
    changes = find_changes(config, saved_steps[-1] if saved_steps else 0) if resume else []
    if context.is_main_process and train_config.is_evaluation_step(train_config.steps):
        validate_eval_suite(train_config, build_manifest(0, data, inputs, {}))
    if saved_steps and saved_steps[-1] >= train_config.steps:
        logger.info(
            "Nothing to train: the run is at step %d, and train.steps is %d.",
            saved_steps[-1],
            train_config.steps,
        )
    else:
        for change in changes:
            logger.info("Changing %s.", change)
    return TrainingSetup(config, data, network, dtype, weight_source, inputs, changes)


def _resolve_data_settings(data_config: DataConfig, codec: Codec) -> DataConfig:
    """Fill in the values that a fine-tuning run inherited from train.start."""
    values: dict[str, Any] = {"normalization": codec.normalization, "bounded": codec.bounded}
    if resolve_relative_dimensions(codec.embodiment, data_config.relative) != codec.relative:
        values["relative"] = [codec.embodiment.action_names[index] for index in codec.relative] or False
    return data_config.model_copy(update=values)


def _log_inherited_settings(parent: Codec, data: TrainingData) -> None:
    codec = data.codec
    logger.info("Statistics: from %s.", "train.start" if data.has_parent_statistics else "the data")
    values = [(f"model.{key}", value, getattr(parent.model, key)) for key, value in codec.model]
    values += [
        (f"data.{key}", getattr(codec, key), getattr(parent, key)) for key in ("normalization", "bounded")
    ]
    if differences := [f"{key} is {new}, not {old}" for key, new, old in values if new != old]:
        logger.warning("These settings differ from those of train.start: %s.", "; ".join(differences))
