"""Compare the throughput of shuffled uint8 batches: acot's cache, and LeRobot's DataLoader with torchcodec.

Usage: python benchmarks/loader.py DATASET --python LEROBOT_ENV/bin/python

DATASET is LeRobot v3.0 with video. LeRobot reads a copy with the same videos and with timestamps of exactly
frame / fps, because it rejects others. It returns images at their stored size and one action chunk. acot
returns images at 224 px, the normalized chunk and reference, and the tokenized instruction.
"""

import argparse
import json
import shutil
import tempfile
import time
from contextlib import closing
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from lerobot_subprocess import call_in_lerobot, measure_batches_per_second

from acot.config import Config
from acot.data.prefetch import prefetch_batches
from acot.data.prepare import prepare_training_data
from acot.data.training_data import SampleBatch, TrainingData

WORKER_COUNTS, BATCH_SIZE, IMAGE_SIZE = (0, 2), 32, 224
WARMUP_BATCHES = 10  # More than either loader prefetches


def copy_with_uniform_timestamps(source: Path, target: Path) -> Path:
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    fps = json.loads((target / "meta/info.json").read_text(encoding="utf-8"))["fps"]
    for file in target.glob("data/*/*.parquet"):
        table = pq.read_table(file)
        timestamps = pa.array(table["frame_index"].to_numpy() / fps, pa.float32())
        pq.write_table(table.set_column(table.column_names.index("timestamp"), "timestamp", timestamps), file)
    return target


def measure_acot_throughput(data: TrainingData, worker_count: int, seconds: float) -> float:
    def load_batch(step: int) -> SampleBatch:
        frames = data.mixture.sample_frames(0, range(step * BATCH_SIZE, (step + 1) * BATCH_SIZE))
        return data.load_batch(frames)

    with closing(prefetch_batches(load_batch, count(), worker_count)) as batches:
        return BATCH_SIZE * measure_batches_per_second(batches, WARMUP_BATCHES, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--python", required=True, help="The interpreter of an environment with lerobot")
    parser.add_argument("--seconds", type=float, default=5, help="Duration of each measurement")
    parser.add_argument("--rounds", type=int, default=3, help="Alternating rounds. The median is reported.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        settings = {"path": options.dataset, "held_out": 0, "cache": Path(directory, "cache")}
        config, start = Config(data=settings, model={"image_size": IMAGE_SIZE}), time.perf_counter()
        data = prepare_training_data(config)
        prepare_seconds, frame_count = time.perf_counter() - start, len(data.training)
        image_bytes = data.caches[0].file.stat().st_size / frame_count / len(data.codec.embodiment.cameras)
        lerobot_arguments = {
            "root": copy_with_uniform_timestamps(options.dataset, Path(directory, "copy")),
            "horizon": config.model.action_horizon,
            "batch_size": BATCH_SIZE,
            "worker_counts": WORKER_COUNTS,
            "warmup_batches": WARMUP_BATCHES,
            "seconds": options.seconds,
        }
        acot_rounds, lerobot_rounds = np.zeros((2, options.rounds, len(WORKER_COUNTS)))
        for index in range(options.rounds):
            lerobot_rounds[index] = call_in_lerobot(
                options.python, "measure_loader_throughput", **lerobot_arguments
            )
            acot_rounds[index] = [
                measure_acot_throughput(data, worker_count, options.seconds) for worker_count in WORKER_COUNTS
            ]

    print(
        f"{frame_count:,} frames. Validation, statistics and cache: {prepare_seconds:.1f} s, "
        f"{image_bytes / 1000:.1f} kB per image.\n"
    )
    print("| Workers | acot, samples/s | LeRobot, samples/s | Ratio | Ratio per round | Break-even epochs |")
    print("|---|---|---|---|---|---|")
    for index, worker_count in enumerate(WORKER_COUNTS):
        acot, lerobot = np.median(acot_rounds[:, index]), np.median(lerobot_rounds[:, index])
        ratios = ", ".join(f"{ratio:.1f}" for ratio in acot_rounds[:, index] / lerobot_rounds[:, index])
        saved_seconds = frame_count / lerobot - frame_count / acot  # Per epoch
        epochs = f"{prepare_seconds / saved_seconds:.1f}" if saved_seconds > 0 else "never"
        print(
            f"| {worker_count} | {acot:,.0f} | {lerobot:,.0f} | {acot / lerobot:.1f} | {ratios} | {epochs} |"
        )


if __name__ == "__main__":
    main()
