"""The functions of lerobot_copy.py and loader.py that run in LeRobot's environment, without acot."""

import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from typing import Any


def call_in_lerobot(python: str, function: str, **arguments: Any) -> Any:
    """Call a function of this module with the interpreter `python`, offline and with a temporary cache."""
    with tempfile.TemporaryDirectory() as cache_directory:
        completed = subprocess.run(
            [python, __file__, function, json.dumps(arguments, default=str)],
            env=os.environ | {"HF_HOME": cache_directory, "HF_HUB_OFFLINE": "1"},
            stdout=subprocess.PIPE,
            check=False,
        )
    if completed.returncode:
        sys.exit(f"lerobot failed in {function}.")
    return json.loads(completed.stdout.splitlines()[-1])


def dump_dataset(root: str, rows: list[int], tolerance: float, output_file: str) -> dict[str, Any]:
    """Save every row's values, and the images of `rows` from both video backends. Return the metadata."""
    import numpy as np
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from lerobot.utils.feature_utils import dataset_to_policy_features

    arrays = {}
    for backend in ("torchcodec", "pyav"):
        dataset = LeRobotDataset(
            "local/copy", root, video_backend=backend, return_uint8=True, tolerance_s=tolerance
        )
        items = [dataset[row] for row in rows]
        for camera_index, key in enumerate(dataset.meta.camera_keys):
            arrays[f"{backend}{camera_index}"] = np.stack([item[key].permute(1, 2, 0) for item in items])
    table = dataset.hf_dataset.with_format("numpy")[:]
    np.savez(output_file, state=table["observation.state"], action=table["action"], **arrays)
    features = dataset_to_policy_features(dataset.meta.features)
    return {
        "episodes": dataset.num_episodes,
        "tasks": dataset.meta.tasks.index[table["task_index"]].tolist(),
        "item_tasks": [item["task"] for item in items],
        "shapes": [features[key].shape for key in dataset.meta.camera_keys],
        "stats": {
            key: {name: values.tolist() for name, values in dataset.meta.stats[key].items()}
            for key in features
        },
    }


def edit_dataset(root: str, output_directory: str) -> list[int]:
    """Delete an episode and append another with lerobot's tools. Return the episode count after each."""
    import numpy as np
    from lerobot.datasets.dataset_tools import delete_episodes
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    reduced = delete_episodes(LeRobotDataset("local/copy", root), [0], output_directory, "local/reduced")
    extended = LeRobotDataset.resume("local/copy", root=root)
    frame = {
        key: np.zeros(feature["shape"], np.uint8 if feature["dtype"] == "video" else np.float32)
        for key, feature in extended.meta.features.items()
        if key.startswith(("observation", "action"))
    }
    for _ in range(3):
        extended.add_frame(frame | {"task": "rest"})
    extended.save_episode()
    extended.finalize()
    extended = LeRobotDataset("local/copy", root)
    return [int(dataset[len(dataset) - 1]["episode_index"]) + 1 for dataset in (reduced, extended)]


def measure_loader_throughput(
    root: str, horizon: int, batch_size: int, worker_counts: list[int], warmup_batches: int, seconds: float
) -> list[float]:
    """Return a DataLoader's samples per second for each of `worker_counts`."""
    import torch
    from lerobot.datasets.lerobot_dataset import LeRobotDataset, LeRobotDatasetMetadata
    from torch.utils.data import DataLoader, RandomSampler

    fps, default_thread_count = LeRobotDatasetMetadata("local/copy", root).fps, torch.get_num_threads()
    throughputs = dict.fromkeys(worker_counts, 0.0)
    # Zero workers runs last, because a decoder opened in this process is invalid after a fork.
    for worker_count in sorted(worker_counts, reverse=True):
        dataset = LeRobotDataset(
            "local/copy",
            root,
            delta_timestamps={"action": [step / fps for step in range(horizon)]},
            video_backend="torchcodec",
            return_uint8=True,
        )
        sampler = RandomSampler(dataset, num_samples=10**9)  # One epoch, so that the workers never restart
        loader = DataLoader(dataset, batch_size, sampler=sampler, num_workers=worker_count)
        # Workers are single-threaded. Without workers, one thread may be faster than the default.
        for thread_count in {default_thread_count} if worker_count else {default_thread_count, 1}:
            torch.set_num_threads(thread_count)
            throughput = batch_size * measure_batches_per_second(iter(loader), warmup_batches, seconds)
            throughputs[worker_count] = max(throughputs[worker_count], throughput)
    return list(throughputs.values())


def measure_batches_per_second(batches: Any, warmup_batches: int, seconds: float) -> float:
    """The timer for both acot and LeRobot."""
    for _ in islice(batches, warmup_batches):
        pass
    start, batch_count = time.perf_counter(), 0
    while True:
        next(batches)
        batch_count += 1
        if (elapsed := time.perf_counter() - start) >= seconds:
            return batch_count / elapsed


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
