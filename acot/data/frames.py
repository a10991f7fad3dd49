"""The frames of concatenated episodes, and the future actions that are each frame's training target."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from acot.codec.rotations import Rotations
from acot.types import Embodiment, Episode

SAMPLE_FRAME_COUNT = 2**14


class FrameTable:
    def __init__(self, episode_lengths: Sequence[int], state: np.ndarray, action: np.ndarray) -> None:
        self.state, self.action = state, action  # [frames, S] and [frames, A]
        self.episode_offsets = np.cumsum([0, *episode_lengths])

    @classmethod
    def from_episodes(cls, episodes: Sequence[Episode]) -> "FrameTable":
        state = np.concatenate([episode.state for episode in episodes])
        return cls(list(map(len, episodes)), state, np.concatenate([episode.action for episode in episodes]))

    def get_episode_indices(self, frames: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.episode_offsets, frames, "right") - 1

    def get_future_frames(self, frames: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """[B, H]: the frames that are `steps` [H] after `frames` [B], clamped to the episode's last frame."""
        return np.minimum(
            frames[:, None] + steps, self.episode_offsets[self.get_episode_indices(frames) + 1, None] - 1
        )

    def compute_squared_errors(
        self, predicted: np.ndarray, frames: np.ndarray, steps: np.ndarray, rotations: Rotations | None = None
    ) -> np.ndarray:
        """[N, A], for the N timesteps of `predicted` [B, H, A] that are within their episode."""
        future = self.get_future_frames(frames, steps)
        if rotations is not None:
            predicted = rotations.align_actions(predicted, self.action[future])
        return np.square(predicted - self.action[future], dtype=np.float64)[future == frames[:, None] + steps]


class FrameFile:
    """Each frame's state, action and instruction ID, on disk so that memory does not grow with the dataset.

    The file is anonymous, so it is private to this process and deleted when the process exits.
    """

    def __init__(self, embodiment: Embodiment, directory: Path) -> None:
        self.episode_lengths: list[int] = []
        self.instruction_ids: dict[str, int] = {}
        self._row_dtype = np.dtype(
            [
                ("state", "f4", (embodiment.state_dim,)),
                ("action", "f4", (embodiment.action_dim,)),
                ("instruction_id", "i4"),
            ]
        )
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115

    def close(self) -> None:
        """The arrays that `map_frames` returned stay valid."""
        self._file.close()

    def add(self, episode: Episode) -> None:
        rows = np.empty(len(episode), self._row_dtype)
        rows["state"], rows["action"] = episode.state, episode.action
        rows["instruction_id"] = [
            self.instruction_ids.setdefault(instruction, len(self.instruction_ids))
            for instruction in episode.instructions
        ]
        self._file.write(rows.tobytes())
        self.episode_lengths.append(len(episode))

    def read(self, segments: Sequence[range]) -> FrameTable:
        """Read ranges of frames into memory. Each range becomes one episode of the result."""
        buffers = []
        for frames in segments:
            self._file.seek(frames.start * self._row_dtype.itemsize)
            buffers.append(self._file.read(len(frames) * self._row_dtype.itemsize))
        rows = np.frombuffer(b"".join(buffers), self._row_dtype)
        return FrameTable(list(map(len, segments)), rows["state"], rows["action"])

    def read_modality(self, modality: str) -> Iterator[np.ndarray]:
        """The "state" [T, S] or the "action" [T, A] of each episode."""
        for bounds in pairwise(np.cumsum([0, *self.episode_lengths]).tolist()):
            yield getattr(self.read([range(*bounds)]), modality)

    def read_sample(self) -> FrameTable:
        """Up to SAMPLE_FRAME_COUNT frames of all episodes, drawn at random because a stride could alias."""
        frame_count = sum(self.episode_lengths)
        if frame_count <= SAMPLE_FRAME_COUNT:
            return self.read([range(frame_count)])
        indices = np.random.default_rng(0).choice(frame_count, SAMPLE_FRAME_COUNT, replace=False)
        return self.read([range(index, index + 1) for index in np.sort(indices).tolist()])

    def copy_value(
        self, modality: str, episode_index: int, dimension: int, source_frame: int, target_frames: range
    ) -> None:
        """Within one episode, copy a value of the "state" or the "action" from one frame to others."""
        self._file.flush()
        rows = np.memmap(self._file, self._row_dtype, "r+")[sum(self.episode_lengths[:episode_index]) :]
        rows[modality][target_frames, dimension] = rows[modality][source_frame, dimension]
        self._file.seek(0, os.SEEK_END)  # Discards the read buffer

    def map_frames(self) -> tuple[FrameTable, np.ndarray]:
        """Memory-map all frames, and the instruction ID [frames] of each."""
        self._file.flush()
        rows = np.asarray(np.memmap(self._file, self._row_dtype, "r"))
        return FrameTable(self.episode_lengths, rows["state"], rows["action"]), rows["instruction_id"]
