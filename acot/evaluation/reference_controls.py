"""Control conditions that test whether the action head uses its reference."""

from collections.abc import Sequence

import numpy as np

from acot.data.frames import FrameTable
from acot.evaluation.dataset import EvaluationDataset

MAX_SOURCE_EPISODES = 20
MIN_ERROR_RATIO = 1.1  # Two RMSEs count as different above this ratio.


class MismatchedReferences:
    """For each evaluated frame, the ground-truth reference of a random frame in a different episode.

    Dimensions that the policy predicts relative to the state are shifted to the evaluated frame's state.
    Otherwise the reference would start with an out-of-distribution jump, which would dominate the error.
    """

    def __init__(
        self, data: EvaluationDataset, indices: Sequence[int], frames: FrameTable, seed: int
    ) -> None:
        self.frames, self.representation = frames, data.representation
        index_by_fingerprint: dict[str, int] = {}
        for index in (*indices, *range(len(data.summaries))):
            index_by_fingerprint.setdefault(data.summaries[index].fingerprint, index)
        fingerprints = list(index_by_fingerprint)[:MAX_SOURCE_EPISODES]
        self.source_frames = FrameTable.from_episodes(
            [data.read_episode(index_by_fingerprint[fingerprint]) for fingerprint in fingerprints]
        )
        self.source = "another episode" if len(fingerprints) > 1 else "half an episode away"
        offsets, rng = self.source_frames.episode_offsets, np.random.default_rng([seed, 1])
        source_indices = []
        for index, length in zip(indices, np.diff(frames.episode_offsets), strict=True):
            excluded_fingerprint = data.summaries[index].fingerprint
            candidates = [
                position
                for position, fingerprint in enumerate(fingerprints)
                if fingerprint != excluded_fingerprint
            ]
            if candidates:
                source_episodes = rng.choice(candidates, length)
                source_indices.append(rng.integers(offsets[source_episodes], offsets[source_episodes + 1]))
            else:
                source_indices.append((np.arange(length) + length // 2) % length)
        self.source_indices = np.concatenate(source_indices)

    def get_references(self, frame_indices: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """[B, R, A], for `frame_indices` [B] and the reference's step offsets `steps` [R]."""
        source_indices = self.source_indices[frame_indices]
        actions = self.source_frames.action[self.source_frames.get_future_frames(source_indices, steps)]
        encoded = self.representation.encode_actions(actions, self.source_frames.state[source_indices])
        return self.representation.decode_actions(encoded, self.frames.state[frame_indices])


def describe_reference_usage(
    sampled_rmse: float, oracle_rmse: float, mismatched_rmse: float, reversed_rmse: float
) -> list[str]:
    """Interpret the action head's RMSE under each reference, as sentences."""
    threshold = MIN_ERROR_RATIO * oracle_rmse
    if mismatched_rmse <= threshold:
        sentences = [
            "The action head mostly ignores the reference: its RMSE is about the same with a mismatched "
            "reference as with the ground truth."
        ]
    else:
        sentences = [
            "The action head uses the reference: a mismatched reference raises its RMSE from "
            f"{oracle_rmse:.3g} to {mismatched_rmse:.3g}.",
            f"It is sensitive to temporal order: a reversed reference raises its RMSE to {reversed_rmse:.3g}."
            if reversed_rmse > threshold
            else "It is insensitive to temporal order: a reversed reference gives about the same RMSE.",
        ]
    if sampled_rmse > threshold:
        sentences.append(
            "Exposure gap: the ground-truth reference lowers the action RMSE by "
            f"{1 - oracle_rmse / sampled_rmse:.0%}. This is an upper bound, because that reference contains "
            "some of the target actions."
        )
    else:
        sentences.append(
            "The exposure gap is small: the sampled reference gives about the same RMSE as the ground truth."
        )
    return sentences
