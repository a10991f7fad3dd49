"""Time each call of the Python API against the equivalent command, each in a new process.

Usage: python -m benchmarks.python_api CHECKPOINT DATA [--episodes N] [--only WORD]

CHECKPOINT was trained on the suite `pick`, and DATA is its dataset: runs/demo and runs/demo/data.
"""

import argparse
import shlex
import tempfile
from pathlib import Path

from benchmarks.commands import time_program

EXAMPLE = Path(__file__).parents[1] / "examples/control_loop.py"
# A name, a statement and a command. The two do the same work.
CASES = (
    (
        "`open_dataset`, reading every episode",
        "[list(episode.iter_observations()) and None for episode in acot.open_dataset(data)]",
        "data inspect {data}",
    ),
    (
        "`train`, 20 steps",
        "acot.train('tiny', {'data.path': data, 'train.steps': 20})",
        "train tiny --set data.path={data} --set train.steps=20",
    ),
    (
        "`evaluate` on a dataset",
        "acot.evaluate(checkpoint, data=data, episodes=3)",
        "eval {checkpoint} --data {data} --episodes 3",
    ),
    (
        "`evaluate` on a suite",
        "acot.evaluate(checkpoint, 'pick', episodes=episodes)",
        "eval {checkpoint} --suite pick --episodes {episodes} --videos 0",
    ),
    (
        "`Controller`, in examples/control_loop.py",
        f"sys.argv[1:] = checkpoint, episodes; runpy.run_path({str(EXAMPLE)!r})",
        "eval {checkpoint} --suite pick --episodes {episodes} --videos 0 --tasks 'pick the blue doll'",
    ),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--episodes", type=int, default=20, help="Episode count of the rollouts")
    parser.add_argument("--only", default="", metavar="WORD", help="Run only the cases that contain WORD")
    options = parser.parse_args()
    values = {
        "checkpoint": str(options.checkpoint.resolve()),
        "data": str(options.data.resolve()),
        "episodes": options.episodes,
    }
    preamble = "import acot, runpy, sys; " + "".join(
        f"{name} = {value!r}; " for name, value in values.items()
    )
    print("| Seconds (CPU seconds) | Python | Command |\n|---|---|---|")
    for name, statement, command in CASES:
        if options.only in name:
            command_arguments = [argument.format(**values) for argument in shlex.split(command)]
            cells = []
            for arguments in (["-c", preamble + statement], ["-m", "acot_cli", *command_arguments]):
                with tempfile.TemporaryDirectory() as directory:
                    cells.append(time_program(arguments, Path(directory)))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
