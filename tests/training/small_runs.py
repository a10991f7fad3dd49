"""Runs on a few synthetic episodes, which take a fraction of a second."""

import numpy as np

from acot.config import Config
from acot.data.episode_file import write_episode
from acot.training.setup import build_training_setup
from acot.types import Dimension, Embodiment, Episode, ignore_progress
from tests.training.runs import CPU_CONTEXT

JOINT_NAMES = ("base", "elbow", "wrist")
EMBODIMENT = Embodiment(
    "arm",
    JOINT_NAMES,
    tuple(Dimension(name, "rad", "position", index) for index, name in enumerate(JOINT_NAMES)),
    ("front", "wrist"),
    10.0,
)
SMALL_MODEL = {"depth": 1, "image_size": 16, "vision_width": 4, "keypoints": 2, "heads": 2, "head_dim": 4}
SMALL_MODEL |= {f"{tower}_{size}": 8 for tower in ("language", "ear", "head") for size in ("width", "mlp")}


def write_dataset(directory, seeds, embodiment=EMBODIMENT, scale=1, instruction="wave", image_seed=0):
    """One episode per seed, numbered from 0. The motion depends on the seed alone."""
    for index, seed in enumerate(seeds):
        phases = np.arange(20)[:, None] / 4 + np.random.default_rng(seed).uniform(0, 6, 3)
        values = (scale * ([0, 1, -0.5] + [0.3, 0.2, 0.4] * np.sin(phases))).astype(np.float32)
        colors = np.random.default_rng(image_seed).integers(200, size=(2, 3))
        noise = np.random.default_rng(seed).integers(50, size=(2, 19, 8, 8, 3))
        images = dict(
            zip(embodiment.cameras, (colors[:, None, None, None] + noise).astype("u1"), strict=True)
        )
        episode = Episode("episode", values[:-1], values[1:], [instruction] * 19)
        write_episode(directory / f"episode_{index}.h5", embodiment, episode, images)
    return directory


def build_config(path, output_directory, data=None, model=None, **train):
    defaults = {"out": output_directory, "steps": 1, "batch_size": 2, "validation_frames": 2, "device": "cpu"}
    model = ({} if "start" in train else SMALL_MODEL) | (model or {})
    return Config(data={"path": path} | (data or {}), model=model, train=defaults | train)


def build_setup(config, resume=False):
    return build_training_setup(config, resume, CPU_CONTEXT, ignore_progress)
