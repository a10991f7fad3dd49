"""Saving a checkpoint from all ranks, and validating the checkpoint that a run resumes from."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from PIL import Image

from acot.checkpoints.lazy_weights import LazyWeights
from acot.checkpoints.manifest import (
    FROZEN_KIND,
    MANIFEST_FILE,
    MODEL_KIND,
    TRAINING_KIND,
    CorruptCheckpointError,
    Manifest,
    RunInputs,
    TrainedEmbodiment,
    TrainingDatasetInfo,
    get_checkpoint_directory,
    list_saved_steps,
    read_manifest,
    write_manifest,
)
from acot.checkpoints.tensor_io import create_hard_links, open_tensors, write_tensors
from acot.codec.tokenizer import split_words
from acot.data.provenance import (
    IMAGE_CORRECTION_KEYS,
    filter_corrections,
    get_applied_settings,
    get_file_metadata,
)
from acot.data.training_data import TrainingData
from acot.errors import CheckpointError
from acot.model.network import Network
from acot.training.train_state import TrainState
from acot.utils.filesystem import write_atomically

THUMBNAIL_FRAME_COUNT, THUMBNAIL_SIZE = 64, (2, 2)


def compute_run_inputs(data: TrainingData, start_weights_id: str | None) -> RunInputs:
    digest = hashlib.blake2b(repr(data.instructions).encode() + data.instruction_ids.tobytes(), digest_size=8)
    thumbnails = b"".join(
        Image.fromarray(image).resize(THUMBNAIL_SIZE, Image.Resampling.BOX).tobytes()
        for frame in data.training.sample_evenly(THUMBNAIL_FRAME_COUNT)
        for image in data.load_images(frame[None])[0]
    )
    return RunInputs(
        instructions_digest=digest.hexdigest(), thumbnails=thumbnails.hex(), start_weights_id=start_weights_id
    )


def build_manifest(
    step: int, data: TrainingData, inputs: RunInputs, validation: dict[str, float]
) -> Manifest:
    return Manifest(
        step=step,
        codec=data.codec,
        embodiments=[
            TrainedEmbodiment(
                codec=entry.codec, data_summary=entry.summary, dataset_indices=entry.dataset_indices
            )
            for entry in data.embodiments
            if entry.codec.layout
        ],
        datasets=[
            TrainingDatasetInfo(
                layout=dataset.layout,
                settings=dataset.get_portable_config(),
                episodes=episodes,
                corrected=filter_corrections(get_applied_settings(dataset.source)),
                declared=get_file_metadata(dataset.source),
            )
            for dataset, episodes in zip(data.datasets, data.fingerprints, strict=True)
        ],
        validation=validation,
        trained_on=data.trained_on,
        sketches=data.sketches,
        ancestry=data.ancestry,
        data_summary=data.embodiments[0].summary,
        inputs=inputs,
    )


def save_checkpoint(state: TrainState, manifest: Manifest) -> None:
    """Call on every rank. The checkpoint appears atomically, once all ranks have written their shards."""
    context, run_directory = state.context, state.config.out
    with ExitStack() as stack:
        temporary_directory, frozen_checksums = Path(), {}
        with context.synchronize_errors():
            if context.is_main_process:
                temporary_directory = stack.enter_context(
                    write_atomically(get_checkpoint_directory(run_directory, state.step), durable=True)
                )
                temporary_directory.mkdir()
                frozen_checksums = _reuse_frozen_files(run_directory, temporary_directory)
        temporary_directory, frozen_checksums = context.gather_objects(
            (temporary_directory, frozen_checksums)
        )[0]
        checksums = dict(frozen_checksums)
        kinds = (MODEL_KIND, TRAINING_KIND) if frozen_checksums else (MODEL_KIND, TRAINING_KIND, FROZEN_KIND)
        with context.synchronize_errors():
            for kind in kinds:
                checksums |= write_tensors(
                    temporary_directory, kind, state.iter_checkpoint_tensors(kind), context.rank
                )
        all_checksums = {
            name: value
            for rank_checksums in context.gather_objects(checksums)
            for name, value in rank_checksums.items()
        }
        with context.synchronize_errors():
            if context.is_main_process:
                write_manifest(temporary_directory, manifest, all_checksums)
                stack.close()


def add_validation_metrics(checkpoint: Path, metrics: dict[str, float]) -> None:
    """No checksum covers the metrics, so the checkpoint's weights ID does not change."""
    stored = json.loads((checkpoint / MANIFEST_FILE).read_bytes())
    stored["validation"] = stored.get("validation", {}) | metrics
    with write_atomically(checkpoint / MANIFEST_FILE, durable=True) as temporary_path:
        temporary_path.write_text(json.dumps(stored, indent=1), encoding="utf-8")


def _reuse_frozen_files(run_directory: Path, temporary_directory: Path) -> dict[str, int]:
    """Frozen weights are written once per run. Return the checksums of the files that were linked."""
    for step in list_saved_steps(run_directory)[-1:]:
        try:
            directory = get_checkpoint_directory(run_directory, step)
            manifest = read_manifest(directory)
        except CorruptCheckpointError:
            break
        if all((directory / name).is_file() for name in manifest.list_files(FROZEN_KIND)):
            create_hard_links(directory, temporary_directory, manifest.list_files(FROZEN_KIND))
            return {name: manifest.checksums[name] for name in manifest.list_files(FROZEN_KIND)}
    return {}


def _has_new_words(data: TrainingData) -> bool:
    """Before format 4, the vocabulary is the only record of a run's instructions."""
    instruction_ids = {
        index for frames in data.training.segments for index in data.instruction_ids[frames].tolist()
    }
    words = {word for index in instruction_ids for word in split_words(data.instructions[index])}
    return not all(map(data.codec.tokenizer.encode, words))


class ResumeCheckpoint:
    """The checkpoint that a run resumes from."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        with self._add_resume_hint():
            self.manifest = read_manifest(directory)

    def validate_inputs(self, data: TrainingData, inputs: RunInputs) -> None:
        stored_codec, codec = self.manifest.codec, data.codec
        changes = [
            f"model.{key} was {value}"
            for key, value in stored_codec.model
            if getattr(codec.model, key) != value
        ]
        if self.manifest.trained_on != data.trained_on:
            changes.append("the training episodes have changed")
        elif [dataset.episodes for dataset in self.manifest.datasets] != data.fingerprints:
            changes.append("the held-out episodes have changed")
        changes += [
            f"data.{key} has changed"
            for key in ("relative", "normalization", "bounded")
            if getattr(stored_codec, key) != getattr(codec, key)
        ]
        for stored_dataset, dataset in zip(self.manifest.datasets, data.datasets, strict=False):
            for key in IMAGE_CORRECTION_KEYS:
                stored, current = getattr(stored_dataset.settings, key), getattr(dataset.config, key)
                # Formats 1 to 3 store a converted dataset's corrections as settings. Only LeRobot's
                # color_order was applied a second time.
                was_skipped = stored == stored_dataset.corrected.get(key) and (
                    key == "rotate" or "aloha" in stored_dataset.layout
                )
                # A rotate of 0 restores the images of a video whose display rotation was not applied.
                if (stored or None) != (current or None) and not (was_skipped and current is None):
                    changes.append(f"data.{key} has changed")
        stored_embodiments = [entry.codec.embodiment for entry in self.manifest.list_embodiments()]
        if stored_embodiments != [entry.codec.embodiment for entry in data.embodiments]:
            changes.append("the data's robot, fps or cameras have changed")
        if not self.manifest.inputs and _has_new_words(data):
            changes.append("the instructions contain new words")
        if self.manifest.inputs and not changes:
            changes = self.manifest.inputs.find_changes(inputs)
        self._reject_changes(changes)

    def validate_optimizer_state(self, network: Network, optimizer: str) -> None:
        stored_optimizer = "soap" if any("_basis/" in name for name in self.tensors) else "adamw"
        if stored_optimizer != optimizer:
            self._reject_changes([f'train.optimizer was "{stored_optimizer}"'])
        stored_shapes = {
            name.removeprefix("weight/"): tensor.shape
            for name, tensor in self.tensors.items()
            if name.startswith("weight/")
        }
        shapes = {
            name: tuple(weight.shape) for name, weight in network.named_parameters() if weight.requires_grad
        }
        if stored_shapes != shapes:
            self._reject_changes(
                ["the trainable parameters have changed (train.freeze, lora, lora_rank or train_embedding)"]
            )

    @cached_property
    def tensors(self) -> LazyWeights:
        with self._add_resume_hint():
            return open_tensors(self.directory, self.manifest, MODEL_KIND, FROZEN_KIND, TRAINING_KIND)

    def _reject_changes(self, changes: list[str]) -> None:
        if changes:
            raise CheckpointError(
                f"{self.directory}: cannot resume, because {'; '.join(changes)}. "
                "To fine-tune from these weights, set train.start to this directory and change train.out."
            )

    @contextmanager
    def _add_resume_hint(self) -> Iterator[None]:
        try:
            yield
        except CorruptCheckpointError as error:
            raise CheckpointError(
                f"{error.description} To resume from the previous checkpoint, move {self.directory} out of "
                "the run directory."
            ) from None
