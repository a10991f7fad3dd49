"""Synthetic datasets of any size for the benchmarks. Each image encodes its frame index in the dataset."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from acot.data.episode_file import write_episode
from acot.types import Dimension, Embodiment, Episode, make_default_names

GRID_SIZE = 5  # An image has GRID_SIZE x GRID_SIZE cells, one per bit of the frame index.
TASKS = ("pick the red cube", "把方块放进碗里", "wipe the table")


def write_dataset(
    directory: Path,
    lengths: Sequence[int],
    image_size: tuple[int, int],
    fps: float = 30,
    cameras: tuple[str, ...] = ("front",),
    joint_count: int = 14,
) -> Path:
    """Write .h5 episodes of smooth motion whose instruction changes halfway. Images are (height, width)."""
    names = make_default_names("joint", joint_count)
    actions = tuple(Dimension(name, "rad", "position", index) for index, name in enumerate(names))
    embodiment, first_frame = Embodiment("arm", names, actions, cameras, fps), 0
    for index, length in enumerate(lengths):
        speeds, phases = np.random.default_rng(index).uniform((0.02, 0), (0.05, 6), (joint_count, 2)).T
        motion = np.sin(np.arange(length + 1)[:, None] * speeds + phases).astype(np.float32)
        instructions = [TASKS[(index + 2 * frame // length) % len(TASKS)] for frame in range(length)]
        frames = range(first_frame, first_frame + length)
        images = {camera: (encode_frame_index(frame, image_size) for frame in frames) for camera in cameras}
        episode = Episode("", motion[:-1], motion[1:], instructions)
        write_episode(directory / f"{index}.h5", embodiment, episode, images)
        first_frame += length
    return directory


def encode_frame_index(index: int, image_size: tuple[int, int]) -> np.ndarray:
    colors = np.array([(30, 60, 160), (230, 190, 70)], np.uint8)
    cells = colors[(index >> np.arange(GRID_SIZE**2)) & 1].reshape(GRID_SIZE, GRID_SIZE, 3)
    rows, columns = (np.arange(size) * GRID_SIZE // size for size in image_size)
    return cells.take(rows, 0).take(columns, 1)


def decode_frame_index(image: np.ndarray) -> int:
    rows, columns = ((2 * np.arange(GRID_SIZE) + 1) * size // (2 * GRID_SIZE) for size in image.shape[:2])
    return int((image[rows][:, columns, 0].ravel() > 128) @ 2 ** np.arange(GRID_SIZE**2))
