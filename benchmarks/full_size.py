"""Measure the peak memory of LoRA training and of inference with the 3.8B model, and --dry-run's estimate.

Usage: python benchmarks/full_size.py PI05 WORK_DIRECTORY [--set KEY=VALUE]...

PI05 is a full-size pi0.5, such as the directory `imported` that lerobot_pi05.py writes. The `pi05` template
trains on random episodes with two arms and three cameras, in a new WORK_DIRECTORY.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from acot.data.episode_file import write_episode
from acot.types import Dimension, Embodiment, Episode, make_default_names

ACTIONS = tuple(map(Dimension, make_default_names("action", 14)))
EMBODIMENT = Embodiment("", make_default_names("state", 14), ACTIONS, ("top", "left", "right"), 30)
FRAME_COUNT, TASK = 40, "fold the towel"
PLAN_PROGRAM = """
import acot, numpy as np, sys
policy = acot.load(sys.argv[1], precision=sys.argv[2])
images = {name: np.zeros((224, 224, 3), np.uint8) for name in policy.embodiment.cameras}
plan = policy.plan(acot.Observation(images, np.zeros(14), sys.argv[3]))
assert np.isfinite(plan.actions).all() and np.isfinite(plan.reference).all()
"""


def measure_program(label: str, *arguments: object) -> str:
    """Run Python with `arguments`, print its peak memory and duration, and return its stdout."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True
    ) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed.")
    peak_gb = usage.ru_maxrss * 1024 / 1e9
    print(f"{label}: peak {peak_gb:.1f} GB, {time.perf_counter() - start:.0f} s", flush=True)
    return output


def main(pretrained: str, directory: Path, *options: str) -> None:
    rng, config = np.random.default_rng(0), directory / "config.toml"
    for index in range(2):
        state, action = rng.normal(size=(2, FRAME_COUNT, 14)).astype(np.float32)
        shape = (FRAME_COUNT, 224, 224, 3)
        images = {name: rng.integers(256, size=shape, dtype=np.uint8) for name in EMBODIMENT.cameras}
        episode = Episode("", state, action, [TASK] * FRAME_COUNT)
        write_episode(directory / f"data/{index}.h5", EMBODIMENT, episode, images)
    subprocess.run([sys.executable, "-m", "acot_cli", "init", "pi05", "-o", config], check=True)
    settings = {
        "start": pretrained,
        "steps": 2,
        "batch_size": 4,
        "validation_frames": 1,
        "precision": "bfloat16",
    }
    train_command = ["-m", "acot_cli", "train", config, "--json"]
    train_command += [*(f"--set=train.{key}={value}" for key, value in settings.items()), *options]
    print(json.loads(measure_program("Dry run", *train_command, "--dry-run")))
    print(json.loads(measure_program("Two steps, validation and a checkpoint", *train_command)))
    for precision in ("float32", "bfloat16"):
        label = f"Loading and one plan in {precision}"
        measure_program(label, "-c", PLAN_PROGRAM, directory / "runs/pi05", precision, TASK)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
