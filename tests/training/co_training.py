"""A mix of several camera sets, control frequencies and robots."""

from dataclasses import replace

import acot
from acot.config import Config
from acot.types import Dimension, Embodiment
from tests.data.builders import ARM, TASKS, create_smooth_episode, write_acot_dataset

JOINTS = ("a", "b", "c", "d")
GANTRY_ACTIONS = tuple(Dimension(name, "deg", "position", index) for index, name in enumerate(JOINTS))
EMBODIMENTS = {
    "arm:30hz:wrist+top": ARM,
    "gantry": Embodiment("gantry", JOINTS, GANTRY_ACTIONS, ("overhead",), 10.0),
    "arm:30hz:top": replace(ARM, cameras=("top",)),
    "arm:15hz": replace(ARM, fps=15.0),
}
FULL, GANTRY, TOP_ONLY, SLOW = EMBODIMENTS


def convert_to_degrees(episode_index, episode, images):
    episode.state[:] *= 57.3
    episode.action[:] = episode.state[:, : episode.action.shape[1]] + 1


def write_dataset(directory, embodiment, first_seed=100):
    change = convert_to_degrees if embodiment.robot == "gantry" else None
    return write_acot_dataset(directory, 2, embodiment, first_seed, change)


def create_observation(embodiment):
    episode, images = create_smooth_episode(embodiment)
    return acot.Observation({name: frames[0] for name, frames in images.items()}, episode.state[0], TASKS[0])


def build_config(paths, output_directory, **train):
    settings = {"out": output_directory, "steps": 2, "batch_size": 8, "save_every": 1, "device": "cpu"}
    return Config(
        data={"mix": [{"path": path} for path in paths]},
        model={"image_size": 16},
        train=settings | {"validation_frames": 8} | train,
    )


def write_datasets(directory):
    return {
        name: write_dataset(directory / str(index), embodiment, 10 * index)
        for index, (name, embodiment) in enumerate(EMBODIMENTS.items())
    }
