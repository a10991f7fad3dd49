"""Measure the time and peak memory of `acot data convert`, `inspect` and `prepare` at 1x and 10x the frames.

Usage: python benchmarks/scaling.py [--episodes N --frames N --side PIXELS]

Memory is that of the largest process, either the command or one of its workers. Needs Linux or macOS.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

# A child's peak memory includes its parent's, so a separate process builds the data.
BUILD_PROGRAM = """
import sys
from pathlib import Path
from synthetic import write_dataset

episode_count, frame_count, width = map(int, sys.argv[2:])
write_dataset(Path(sys.argv[1]), [frame_count] * episode_count, (width * 3 // 4, width))
"""


class ResourceUsage(NamedTuple):
    wall_seconds: float
    cpu_seconds: float  # Summed over processes. It depends less on the host's load.
    peak_megabytes: float

    def __str__(self) -> str:
        return f"{self.wall_seconds:.1f} s, {self.peak_megabytes:.0f} MB"


def measure_command(*arguments: object) -> ResourceUsage:
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, "-m", "acot_cli", *map(str, arguments)], stdout=log, stderr=log
        )
        _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            log.seek(0)
            sys.exit(log.read().decode())
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return ResourceUsage(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6)


def measure_commands(
    directory: Path, episode_count: int, frame_count: int, image_width: int
) -> dict[str, ResourceUsage]:
    hdf5, lerobot, config = directory / "hdf5", directory / "lerobot", directory / "config.toml"
    sizes = map(str, (episode_count, frame_count, image_width))
    subprocess.run([sys.executable, "-c", BUILD_PROGRAM, hdf5, *sizes], cwd=Path(__file__).parent, check=True)
    usages = {"convert .h5 to LeRobot": measure_command("data", "convert", hdf5, lerobot, "--to", "lerobot")}
    for name, path in ((".h5", hdf5), ("LeRobot", lerobot)):
        config.write_text(
            f'data = {{ path = "{path.name}", cache = "cache" }}\nmodel.image_size = {max(16, image_width)}'
        )
        usages[f"inspect {name}"] = measure_command("data", "inspect", path)
        usages[f"prepare {name}"] = measure_command("data", "prepare", config)
        shutil.rmtree(directory / "cache")  # Otherwise the second dataset would reuse the statistics.
    return usages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=20, help="Episode count of the smaller dataset")
    parser.add_argument("--frames", type=int, default=300, help="Frames per episode")
    parser.add_argument(
        "--side", dest="image_width", type=int, default=224, help="Stored and cached image width"
    )
    options, results = parser.parse_args(), []
    for episode_count in (options.episodes, 10 * options.episodes):
        with tempfile.TemporaryDirectory() as directory:
            results.append(
                measure_commands(Path(directory), episode_count, options.frames, options.image_width)
            )
    frame_count = options.episodes * options.frames
    print(
        f"| Command | {frame_count:,} frames | {10 * frame_count:,} frames | x time | x CPU time | x memory |"
    )
    print("|---|---|---|---|---|---|")
    for command, small in results[0].items():
        large = results[1][command]
        ratios = " | ".join(f"{value / baseline:.2f}" for value, baseline in zip(large, small, strict=True))
        print(f"| {command} | {small} | {large} | {ratios} |")


if __name__ == "__main__":
    main()
