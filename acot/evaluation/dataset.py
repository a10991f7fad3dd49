"""A dataset opened with a checkpoint's data settings, camera names and training history."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from acot.checkpoints.manifest import Manifest
from acot.codec.representation import Representation
from acot.codec.rotations import Rotations
from acot.compatibility import validate_compatibility
from acot.compatibility.signature import Signature
from acot.config import DatasetConfig, load_dataset_config
from acot.config.loading import ConfigSource
from acot.data.dataset import Dataset
from acot.data.formats.rosbag import RosbagSource
from acot.data.inheritance import align_dimensions
from acot.data.rotation_detection import detect_rotations, find_evaluation_rotations
from acot.data.selection import find_episode_index
from acot.data.split import find_untrained
from acot.data.validation import EpisodeSummary, has_text, raise_on_errors, validate_dataset
from acot.errors import DatasetError, format_truncated_list
from acot.evaluation.stored_settings import open_with_training_config
from acot.types import Episode, Observation, ProgressCallback, ignore_progress


@dataclass(frozen=True)
class EvaluationDataset:
    dataset: Dataset
    manifest: Manifest | None  # None for a custom policy, whose training data is unknown
    summaries: list[EpisodeSummary]
    held_out_indices: list[int]  # Not known to be training data of the checkpoint or of an ancestor
    cameras: dict[str, str]  # Maps the checkpoint's camera names to the dataset's

    @property
    def representation(self) -> Representation:
        """Without a checkpoint, measured positions are relative to the state, as by default in training."""
        if self.manifest:
            return self.manifest.codec.representation
        relative = {
            index: action.state_index
            for index, action in enumerate(self.dataset.embodiment.actions)
            if action.kind == "position" and action.state_index is not None
        }
        return Representation(relative)

    def find_rotations(self, episode_actions: list[np.ndarray]) -> Rotations:
        """The action dimensions that wrap, in training or in `episode_actions`, each [T, A]."""
        if self.manifest:
            return find_evaluation_rotations(self.manifest.codec, episode_actions)
        actions, embodiment = np.concatenate(episode_actions), self.dataset.embodiment
        return Rotations(actions=tuple(detect_rotations(episode_actions, actions, embodiment, "action")))

    def is_held_out(self, index: int) -> bool | None:
        """None if unknown, because the weights were partly trained outside acot."""
        is_known = self.manifest is not None and self.manifest.is_training_data_known
        return index in self.held_out_indices and (is_known or None)

    def read_episode(self, index: int) -> Episode:
        episode = self.dataset.read_episode(index)
        return replace(episode, instructions=list(map(self._resolve_instruction, episode.instructions)))

    def iter_observations(
        self, index: int, frame_indices: Container[int]
    ) -> Iterator[tuple[int, Observation]]:
        episode, cameras = self.read_episode(index), self.cameras
        streams = (self.dataset.iter_frames(index, camera) for camera in cameras.values())
        for frame_index, frames in enumerate(zip(*streams, strict=True)):
            if frame_index in frame_indices:
                images = dict(zip(cameras, frames, strict=True))
                yield (
                    frame_index,
                    Observation(images, episode.state[frame_index], episode.instructions[frame_index]),
                )

    def filter_tokenizable_episodes(self, indices: list[int]) -> list[int]:
        """The episodes in which every instruction has an in-vocabulary word. Raises if there is none."""
        if self.manifest is None:
            return indices
        tokenizer = self.manifest.codec.tokenizer
        instructions = {
            index: list(map(self._resolve_instruction, self.summaries[index].instructions))
            for index in indices
        }
        if tokenizable := [index for index in indices if all(map(tokenizer.encode, instructions[index]))]:
            return tokenizable
        example = next(text for text in instructions[indices[0]] if not tokenizer.encode(text))
        names = format_truncated_list([self.summaries[index].name for index in indices])
        raise DatasetError(
            f"{self.dataset.path}: no word of the instruction '{example:.80}' ({names}) is in the policy's "
            f"vocabulary. Set one with --instruction. Vocabulary: {tokenizer.describe_vocabulary()}."
        )

    def select_episode(self, key: str | None) -> int:
        """The index of the episode `key`, written as in data.exclude. None selects the first held-out one."""
        if key is not None:
            return find_episode_index(self.dataset, key)
        held_out = [
            index
            for index in self.held_out_indices
            if self.dataset.episode_metadata[index].success is not False
        ]
        return self.filter_tokenizable_episodes(held_out or list(range(len(self.dataset))))[0]

    def _resolve_instruction(self, text: str) -> str:
        """Replace an empty instruction with the training datasets' data.instruction, if they agree."""
        if self.manifest is None:
            return text
        stored_instructions = {dataset.settings.instruction for dataset in self.manifest.datasets}
        return text if len(stored_instructions) > 1 or has_text(text) else stored_instructions.pop() or text


def open_evaluation_dataset(
    path: Path,
    manifest: Manifest,
    data_config: ConfigSource | DatasetConfig | None = None,
    instruction: str | None = None,
    progress: ProgressCallback = ignore_progress,
    *,
    keep_failed: bool = False,
) -> EvaluationDataset:
    """Apply the checkpoint's data settings, overridden by the config's. Raises if the robot differs."""
    user_config = load_dataset_config(path, data_config, instruction)
    if keep_failed:
        user_config = user_config.model_copy(update={"keep_failed": True})
    dataset = open_with_training_config(path, manifest, user_config)
    raise_on_errors(dataset, dataset.problems)
    is_fine_tuned = data_config and manifest.inputs and manifest.inputs.start_weights_id
    if is_fine_tuned or isinstance(dataset.source, RosbagSource):  # As in training
        dataset = align_dimensions(dataset, manifest.codec.embodiment)
    data = build_evaluation_dataset(dataset, manifest.signature, progress)
    untrained = find_untrained(dataset, data.summaries, manifest.compute_ancestry())
    return replace(data, manifest=manifest, held_out_indices=[summary.index for summary in untrained])


def build_evaluation_dataset(
    dataset: Dataset, policy_signature: Signature, progress: ProgressCallback = ignore_progress
) -> EvaluationDataset:
    """Validate the dataset, and its compatibility with the policy. Every episode counts as held out."""
    cameras = validate_compatibility(
        policy_signature,
        Signature.from_dataset(dataset),
        f"{dataset.path}: the dataset is incompatible with the checkpoint",
    )
    report = validate_dataset(dataset, progress)
    raise_on_errors(dataset, report.problems)
    return EvaluationDataset(dataset, None, report.episodes, list(range(len(dataset))), cameras)
