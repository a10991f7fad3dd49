"""Blends a new chunk with the one that is being executed."""

import numpy as np

from acot.codec.action_layout import find_rotations
from acot.codec.rotations import Rotations
from acot.types import Embodiment, Request, compute_gripper_mask


def blend_with_previous(chunks: np.ndarray, request: Request, embodiment: Embodiment) -> np.ndarray:
    """Blend `chunks` [N, H, A] with the previous plan's remaining actions, and copy its first `delay`."""
    if request.previous is None:
        return chunks
    return blend_chunks(chunks, request.previous.actions[request.executed :], request.delay, embodiment)


def blend_chunks(
    chunks: np.ndarray, remaining_actions: np.ndarray, prefix_length: int, embodiment: Embodiment
) -> np.ndarray:
    """Copy `prefix_length` of `remaining_actions`, then cross-fade from the rest into `chunks` [N, H, A].

    Deltas and velocities are cross-faded as displacements, so the arm ends where the new chunk would take it.
    """
    space, gripper_mask = embodiment.action_space, compute_gripper_mask(embodiment)
    # Between two encodings of one rotation, a cross-fade would pass through other rotations.
    rotations = find_rotations(space, "action", gripper_mask) if space else Rotations()
    overlap_length = min(len(remaining_actions), chunks.shape[1])
    prefix_length = min(prefix_length, overlap_length)
    overlap = chunks[:, :overlap_length]
    offsets = rotations.align_actions(remaining_actions[:overlap_length], overlap) - overlap
    if is_motion := bool(space and space.is_motion):
        offsets = offsets.cumsum(1)
    if prefix_length:
        # If too few actions remain for a cross-fade, extend them parallel to the new chunk.
        min_length = min(prefix_length + max(2, chunks.shape[1] // 4), chunks.shape[1])
        offsets = np.pad(offsets, [(0, 0), (0, max(0, min_length - overlap_length)), (0, 0)], "edge")
    fade_length = offsets.shape[1] - prefix_length
    weights = np.append(np.ones(prefix_length), np.linspace(1, 0, fade_length + 2)[1:-1])
    corrections = np.zeros(chunks.shape)
    # Grippers switch immediately, because a half-closed gripper holds nothing.
    corrections[:, : len(weights)] = np.outer(weights, ~gripper_mask) * offsets
    blended = chunks + (np.diff(corrections, axis=1, prepend=0) if is_motion else corrections)
    blended[:, :prefix_length] = remaining_actions[:prefix_length]
    return blended.astype(np.result_type(chunks, np.float32))
