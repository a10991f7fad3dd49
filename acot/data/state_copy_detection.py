"""Finding actions that repeat the measured state, and so command no motion."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from acot.data.dataset import Dataset
from acot.types import DatasetProblem, Embodiment, Episode, compute_gripper_mask

# By the data.action_shift that corrects it. An action that equals the next state is a valid target.
COPIED_STATES = {1: "the same frame's state", 2: "the previous frame's state"}
MIN_FRAME_COUNT = 4
RELATIVE_TOLERANCE = 1e-3  # Of a dimension's largest step


def find_required_shift(episode: Episode, embodiment: Embodiment) -> int | None:
    """The key of COPIED_STATES that most moving joints' actions equal, 0 for none, or None without motion.

    The dimensions are matched by their values, so their names and their order do not matter.
    """
    action = episode.action[:, ~compute_gripper_mask(embodiment)].astype(np.float64)
    steps = np.abs(np.diff(action, axis=0))
    if len(episode) < MIN_FRAME_COUNT or not steps.any():
        return None
    columns = np.flatnonzero(steps.any(0))
    tolerances = RELATIVE_TOLERANCE * steps.max(0)[columns]
    frames = steps.argmax(0)[columns] + 1
    for shift in COPIED_STATES:
        delay, copied_columns = shift - 1, set()
        # One frame per dimension rules out most pairs.
        errors = np.abs(episode.state[frames - delay] - action[frames, columns][:, None])
        for index, state_index in np.argwhere(errors <= tolerances[:, None]).tolist():
            differences = action[delay:, columns[index]] - episode.state[: len(action) - delay, state_index]
            if np.abs(differences).max() <= tolerances[index]:
                copied_columns.add(index)
        if 2 * len(copied_columns) > len(columns):
            return shift
    return 0


def find_state_copies(dataset: Dataset, shifts: Sequence[tuple[str, int, int]]) -> Iterator[DatasetProblem]:
    """`shifts` has the name, the frame count and the required shift of each episode with motion."""
    counts = Counter(shift for _, _, shift in shifts)
    common_shift = next((shift for shift in COPIED_STATES if 2 * counts[shift] > len(shifts)), 0)
    if common_shift:
        scope = (
            ""
            if counts[common_shift] == len(shifts)
            else f" in {counts[common_shift]} of {len(shifts)} episodes"
        )
        yield DatasetProblem(
            "warning",
            f"the action equals {COPIED_STATES[common_shift]}{scope}, so a chunk's first action commands no "
            "motion. data.action_shift uses the next frame's state instead.",
            code="action_equals_state",
            fix=f"action_shift = {dataset.config.action_shift + common_shift}",
        )
    for name, frame_count, shift in shifts:
        if shift > common_shift:
            message = f"the action equals {COPIED_STATES[shift]}, unlike in most episodes."
            yield DatasetProblem("warning", message, name, 0, "action_equals_state", frame_count - 1)
