"""Time the Python API and every command that needs no arm, server or download, at two input sizes.

Usage: python -m benchmarks.commands [--samples DIRECTORY] [--only WORD]... [--episodes N]

The large dataset has ten times the episodes, so the difference between the columns excludes the startup time.
Each dataset in DIRECTORY is also inspected.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.synthetic import write_dataset

FRAME_COUNT, IMAGE_SIZE, CAMERAS = 50, (120, 160), ("front", "wrist")
# {n} is the episode count. A command may use the output of the preceding ones.
COMMANDS = (
    "init tiny",
    "data inspect data",
    "data convert data copy --to hdf5",
    "data convert data lerobot --to lerobot",
    "data inspect lerobot",
    "data prepare config.toml",
    "train config.toml --dry-run",
    "train config.toml --set train.steps={n}",
    "eval runs/tiny --data data",
    "viz-ref runs/tiny data -o page.html",
    "export runs/tiny exported",
    "data record --suite pick --out recorded --episodes {n}",
    "eval expert --suite pick --episodes {n}",
)
PLAN_PROGRAM = """
import acot, numpy as np
policy = acot.load("runs/tiny")
images = dict.fromkeys(policy.embodiment.cameras, np.zeros((480, 640, 3), np.uint8))
for seed in range(10 * {n}):
    policy.plan(acot.Observation(images, np.zeros(14), "wipe the table"), seed=seed)
"""
PROGRAMS = {f"`acot {command}`": ["-m", "acot_cli", *command.split()] for command in COMMANDS}
PROGRAMS["`import acot`"] = ["-c", "import acot"]
PROGRAMS["`acot.load`, then 10 plans for each of {n} episodes"] = ["-c", PLAN_PROGRAM]


def time_program(arguments: list[str], directory: Path) -> str:
    """Return a table cell: the wall-clock seconds, and the CPU seconds in parentheses."""
    start, initial_usage = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    environment = os.environ | {"ACOT_CACHE": str(directory / "cache")}
    command = [sys.executable, *arguments]
    exit_code = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, check=False
    ).returncode
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(initial_usage[:2])
    failure = f", exit code {exit_code}" if exit_code else ""
    return f"{time.perf_counter() - start:.1f} ({cpu_seconds:.1f}){failure}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=Path, metavar="DIRECTORY")
    parser.add_argument(
        "--only", action="append", metavar="WORD", help="Run only the commands that contain WORD"
    )
    parser.add_argument("--episodes", type=int, default=4, help="Episode count of the small dataset")
    options = parser.parse_args()
    counts = options.episodes, 10 * options.episodes
    print("| Seconds (CPU seconds) | n = {} | n = {} |\n|---|---|---|".format(*counts))
    with tempfile.TemporaryDirectory() as root:
        directories = {count: Path(root, str(count)) for count in counts}
        for count, directory in directories.items():
            write_dataset(directory / "data", [FRAME_COUNT] * count, IMAGE_SIZE, cameras=CAMERAS)
        for name, arguments in PROGRAMS.items():
            if any(word in name for word in options.only or [""]):
                cells = (
                    time_program([argument.format(n=count) for argument in arguments], directory)
                    for count, directory in directories.items()
                )
                print(f"| {name.format(n='n')} | {' | '.join(cells)} |", flush=True)
        for sample in sorted(options.samples.resolve().glob("[a-z]*/")) if options.samples else ():
            cell = time_program(["-m", "acot_cli", "data", "inspect", str(sample)], Path(root))
            print(f"| `acot data inspect {sample.name}` | {cell} | |", flush=True)


if __name__ == "__main__":
    main()
