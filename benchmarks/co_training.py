"""Closed-loop success on `pick` of one policy that is co-trained on two-camera and one-camera data.

    python benchmarks/co_training.py DIRECTORY

The two datasets have different scenes. Training uses the recipe of `acot demo`, and resumes if interrupted.
"""

import argparse
from pathlib import Path

import acot
from acot.checkpoints.manifest import read_manifest
from acot.envs.record import get_episode_path, record_demonstrations
from acot.types import ignore_progress

SUITE = "pick"
CAMERA_SETS = (["front", "wrist"], ["front"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--episodes", type=int, default=900, help="Demonstrations per dataset.")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--scenes", type=int, default=200, help="Evaluation scenes per camera set.")
    options = parser.parse_args()

    mix = []
    for seed, cameras in enumerate(CAMERA_SETS):
        path = options.directory / f"data-{seed}"
        path.mkdir(parents=True, exist_ok=True)
        missing_indices = [
            index for index in range(options.episodes) if not get_episode_path(path, index).exists()
        ]
        record_demonstrations(SUITE, (), path, missing_indices, seed, ignore_progress)
        mix.append({"path": path, "cameras": cameras})
    config = {
        "data": {"mix": mix, "cache": options.directory / "cache"},
        "model": {"predicts": "rows"},
        "train": {
            "out": options.directory / "run",
            "steps": options.steps,
            "optimizer": "soap",
            "learning_rate": 2e-3,
            "betas": [0.9, 0.99],
            "steady_fraction": 0.5,
            "save_every": 1000,
        },
    }
    checkpoint = acot.train(config, resume=True).checkpoint
    for embodiment in read_manifest(checkpoint).embodiments:
        result = acot.evaluate(f"{checkpoint}#{embodiment.name}", SUITE, episodes=options.scenes)
        interval = "{:.1%} to {:.1%}".format(*result.interval)
        print(f"{embodiment.name}: {result.successes} of {result.episodes} (95% interval: {interval})")


if __name__ == "__main__":
    main()
