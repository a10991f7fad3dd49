"""The position of one embodiment's values in a network that several embodiments share."""

import re
from dataclasses import dataclass

import numpy as np

WRIST_CAMERA_PATTERN = re.compile("wrist|hand|gripper", re.IGNORECASE)


def is_wrist_camera(camera: str) -> bool:
    return bool(WRIST_CAMERA_PATTERN.search(camera))


@dataclass(frozen=True)
class NetworkLayout:
    """A group is one robot at one control frequency. Its embodiments differ only in their cameras."""

    name: str  # The embodiment's name
    camera_indices: tuple[int, ...]  # The slot of each of its cameras
    group_index: int
    # The remaining fields are equal for all embodiments of a checkpoint.
    slot_cameras: tuple[str, ...]  # The first camera that was assigned to each slot
    group_count: int
    state_dim: int  # The maximum over the robots
    action_dim: int

    @property
    def state_names(self) -> tuple[str, ...]:
        """The columns of `pad_state`."""
        indicator_names = (f"group_{index}" for index in range(1, self.group_count))
        return (*(f"state_{index}" for index in range(self.state_dim)), *indicator_names)

    def pad_state(self, state: np.ndarray) -> np.ndarray:
        """Zero-pad a normalized state [B, S], and append the group's one-hot indicator.

        Group 0 has no indicator column, so adding a group in a fine-tune does not change its inputs.
        """
        padded = np.zeros((len(state), self.state_dim + self.group_count - 1), state.dtype)
        padded[:, : state.shape[1]] = state
        if self.group_index:
            padded[:, self.state_dim + self.group_index - 1] = 1
        return padded
