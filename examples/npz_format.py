"""Your own dataset format: a directory with one .npz file per episode. In this directory, run:

acot check-plugin format npz_format:NpzReader --data DIRECTORY
acot --plugin npz_format:NpzReader data inspect DIRECTORY

Each file has `positions` and `targets` [T, 8] of the arm in robot_plugin/, `images` [T, height, width, 3] at
30 fps, and an `instruction`.
"""

from zipfile import BadZipFile

import numpy as np

from acot import DatasetError
from acot.data.formats.base import DatasetReader
from acot.types import Dimension, Embodiment, Episode, EpisodeMetadata

NAMES = (*(f"joint_{index}" for index in range(1, 8)), "gripper")
JOINTS = [Dimension(name, "rad", "position", state_index=index) for index, name in enumerate(NAMES[:-1])]
GRIPPER = Dimension("gripper", "fraction", "gripper", state_index=7)


class NpzReader(DatasetReader):
    format = "npz"
    embodiment = Embodiment("arm7", NAMES, (*JOINTS, GRIPPER), cameras=("front",), fps=30)

    @classmethod
    def can_read(cls, path):
        return any(path.glob("*.npz"))

    def __init__(self, path, config):
        super().__init__(path, config)
        self.files = sorted(path.glob("*.npz"))  # Paths only, because worker processes receive a copy.
        self.columns = {"state": ["positions"], "action": ["targets"]}
        self.episode_metadata = [EpisodeMetadata(file.name, index) for index, file in enumerate(self.files)]

    def read_episode(self, index):
        state, action = (self.read_array(index, key).astype(np.float32) for key in ("positions", "targets"))
        instructions = [str(self.read_array(index, "instruction"))] * len(action)
        return Episode(self.files[index].name, state, action, instructions)

    def iter_frames(self, index, camera):
        yield from self.read_array(index, "images")

    def list_files(self, index):
        return [self.files[index]]

    def read_array(self, index, key):
        try:
            with np.load(self.files[index]) as arrays:
                return arrays[key]
        except (BadZipFile, EOFError, KeyError, ValueError) as error:  # `inspect` then lists the episode.
            raise DatasetError(f"{self.files[index]}: cannot read '{key}' ({error}).") from None
