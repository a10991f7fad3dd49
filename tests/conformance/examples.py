import numpy as np

from tests.conftest import EXAMPLES


def mutate_example(path, *replacements):
    """The example's source after replacing each (old, new) pair."""
    source = (EXAMPLES / path).read_text()
    for old, new in replacements:
        assert old in source
        source = source.replace(old, new)
    return source


def write_npz_dataset(directory, episode_count=2, frame_count=12):
    """Episodes for examples/npz_format.py, which start at the example arm's home pose."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    for index in range(episode_count):
        poses = np.linspace([0] * 7 + [1], rng.uniform(0.2, 0.5, 8), frame_count + 1)
        images = rng.integers(256, size=(frame_count, 32, 32, 3), dtype=np.uint8)
        np.savez(
            directory / f"{index}.npz",
            positions=poses[:-1],
            targets=poses[1:],
            images=images,
            instruction="wave",
        )
    return directory
