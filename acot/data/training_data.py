"""The prepared training data, and loading its samples.

A global frame index counts the frames of all datasets in order, and a local one those of one `FrameTable`.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from acot.checkpoints.manifest import Ancestry
from acot.codec.codec import Codec, Target, compute_target_offsets
from acot.codec.rotations import Rotations
from acot.compatibility.signature import DataSummary
from acot.data.cache import CachedEpisode, ImageCache, build_corrupt_cache_error
from acot.data.dataset import Dataset
from acot.data.frames import FrameTable
from acot.data.rotation_detection import find_evaluation_rotations
from acot.data.sampling import FrameSubset, MixtureSampler


class SampleBatch(NamedTuple):
    inputs: tuple[np.ndarray, ...]  # The fields of the network's inputs. The images are uint8.
    actions: np.ndarray  # [B, H, A] The normalized targets
    reference: np.ndarray  # [B, R, A]
    action_mask: np.ndarray | None = None  # [B, A], False for the dimensions that only another robot has


@dataclass(frozen=True)
class EmbodimentData:
    codec: Codec
    frames: FrameTable  # Shared by the embodiments that differ only in their cameras
    held_out: list[range]  # Local frames
    dataset_indices: list[int]
    summary: DataSummary

    @cached_property
    def evaluation_rotations(self) -> Rotations:
        episodes = [self.frames.action[span.start : span.stop] for span in self.held_out]
        return find_evaluation_rotations(self.codec, episodes) if episodes else self.codec.rotations


@dataclass(frozen=True)
class TrainingData:
    datasets: list[Dataset]
    embodiments: list[EmbodimentData]
    episode_offsets: np.ndarray  # [episodes + 1], in global frames
    local_offsets: np.ndarray  # [episodes], each episode's first local frame
    embodiment_indices: np.ndarray  # [episodes]
    instructions: list[str]
    instruction_ids: np.ndarray  # [frames]
    caches: list[ImageCache]  # One per dataset
    cached_episodes: list[CachedEpisode]  # One per episode
    training: FrameSubset
    held_out: FrameSubset
    mixture: MixtureSampler
    trained_on: list[str]  # Fingerprints of the training episodes
    fingerprints: list[list[str]]  # Fingerprints of all episodes, by dataset
    sketches: list[str]  # MinHash sketches of the training episodes
    ancestry: Ancestry
    has_parent_statistics: bool
    warnings: list[str]

    @property
    def codec(self) -> Codec:
        """The first embodiment's codec. All have the same model, tokenizer and network shape."""
        return self.embodiments[0].codec

    @property
    def frames(self) -> FrameTable:
        """The first embodiment's frames."""
        return self.embodiments[0].frames

    def partition_frames(self, frames: np.ndarray) -> Iterator[tuple[EmbodimentData, np.ndarray, np.ndarray]]:
        """For each embodiment of the global `frames` [B]: its indices into `frames`, and its local frames."""
        episode_indices, episode_frames = self._locate_frames(frames)
        local_frames = self.local_offsets[episode_indices] + episode_frames
        for index, embodiment in enumerate(self.embodiments):
            if len(indices := np.flatnonzero(self.embodiment_indices[episode_indices] == index)):
                yield embodiment, indices, local_frames[indices]

    def load_batch(self, frames: np.ndarray) -> SampleBatch:
        """Load the samples at the global indices `frames` [B]. Thread-safe."""
        parts = list(self.partition_frames(frames))
        arrays, *other_arrays = (
            self._load_arrays(embodiment, frames[indices], local_frames)
            for embodiment, indices, local_frames in parts
        )
        if other_arrays:
            order = np.concatenate([indices for _, indices, _ in parts]).argsort()
            arrays = [np.concatenate(field)[order] for field in zip(arrays, *other_arrays, strict=True)]
        *inputs, actions, reference, action_mask = arrays
        # The same for every batch, because a CUDA graph has fixed inputs.
        has_mask = not all(embodiment.codec.action_mask.all() for embodiment in self.embodiments)
        return SampleBatch(tuple(inputs), actions, reference, action_mask if has_mask else None)

    def load_images(self, frames: np.ndarray) -> np.ndarray:
        """uint8 [B, C, size, size, 3], for global `frames` [B] of one embodiment."""
        episode_indices, episode_frames = self._locate_frames(frames)
        codec = self.embodiments[self.embodiment_indices[episode_indices[0]]].codec
        image_size = codec.model.image_size
        images = np.zeros((len(frames), len(codec.embodiment.cameras), image_size, image_size, 3), np.uint8)
        try:
            for episode_index, frame, sample in zip(
                episode_indices.tolist(), episode_frames.tolist(), images, strict=True
            ):
                self.cached_episodes[episode_index].read_images(frame, sample)
        except (ValueError, struct.error):
            raise build_corrupt_cache_error([cache.file for cache in self.caches]) from None
        return images

    def _locate_frames(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each global frame's episode, and its index in that episode."""
        episode_indices = np.searchsorted(self.episode_offsets, frames, "right") - 1
        return episode_indices, frames - self.episode_offsets[episode_indices]

    def _load_arrays(
        self, embodiment: EmbodimentData, frames: np.ndarray, local_frames: np.ndarray
    ) -> list[np.ndarray]:
        """The fields of a `SampleBatch`, with `inputs` flattened."""
        codec, table = embodiment.codec, embodiment.frames
        state = table.state[local_frames]
        instructions = [self.instructions[instruction_id] for instruction_id in self.instruction_ids[frames]]

        def encode_target(target: Target) -> np.ndarray:
            future = table.get_future_frames(local_frames, compute_target_offsets(codec.model, target))
            return codec.encode_actions(target, table.action[future], state)

        inputs = codec.encode_inputs(self.load_images(frames), state, instructions)
        action_mask = np.tile(codec.action_mask, (len(frames), 1))
        return [*inputs, encode_target("actions"), encode_target("reference"), action_mask]
