"""Measure closed-loop success on `pick` before and after applying the settings that `inspect` suggests.

Usage: python -m benchmarks.curation [--out runs/curation] [--episodes 1800] [--steps 3000] [--scenes 200]

Each of the demo's demonstrations gets an idle start of 1 to 3 s, and a wrist camera that lags by 0.3 s. Both
policies train on those files with the demo's settings, and run on the same unseen scenes without any lag.
Completed recordings and trainings in the output directory are reused.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

import acot
from acot.data.episode_file import write_episode
from acot.data.inspection import inspect_dataset
from acot.demo import CONFIG_TEMPLATE
from acot.envs.piper import FPS
from acot.envs.record import get_episode_path, record_demonstrations
from acot.evaluation.config import SuiteEvaluationConfig
from acot.evaluation.runner import evaluate_suite
from acot.types import ignore_progress

CAMERA_LAGS = {"front": 0, "wrist": 3}  # Frames
MIN_IDLE_SECONDS, MAX_IDLE_SECONDS = 1, 3
STAGES = ("before", "after")


def write_faulty_dataset(source_directory, output_directory):
    output_directory.mkdir(exist_ok=True)
    dataset = acot.open_dataset(source_directory)
    for index in range(len(dataset)):
        if (path := get_episode_path(output_directory, index)).exists():
            continue
        episode = dataset.read_episode(index)
        rng = np.random.default_rng(index)
        idle_count = rng.integers(MIN_IDLE_SECONDS * FPS, MAX_IDLE_SECONDS * FPS, endpoint=True)
        frames = np.arange(-idle_count, len(episode))
        state, action = episode.state[frames.clip(0)], episode.action[frames.clip(0)]
        action[:idle_count] = state[0]
        images = {
            camera: np.stack(list(dataset.iter_frames(index, camera)))[(frames - lag).clip(0)]
            for camera, lag in CAMERA_LAGS.items()
        }
        instructions = [episode.instructions[0]] * len(frames)
        episode = replace(episode, state=state, action=action, instructions=instructions)
        write_episode(path, dataset.embodiment, episode, images, success=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/curation"))
    parser.add_argument("--episodes", type=int, default=1800)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--scenes", type=int, default=200)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    options = parser.parse_args()

    source_directory, data_directory = options.out / "demonstrations", options.out / "data"
    source_directory.mkdir(parents=True, exist_ok=True)
    if indices := [
        index for index in range(options.episodes) if not get_episode_path(source_directory, index).exists()
    ]:
        record_demonstrations("pick", (), source_directory, indices, 0)
    write_faulty_dataset(source_directory, data_directory)
    template = CONFIG_TEMPLATE.format(header="", episodes=options.episodes, steps=options.steps)
    for stage in options.stages:
        fixes = []
        if stage == "after":
            fixes = inspect_dataset(acot.open_dataset(data_directory), ignore_progress)[0].fixes
        config_file = options.out / f"{stage}.toml"
        config_file.write_text(template.replace("[data]", "\n".join(["[data]", *fixes])))
        training = acot.train(acot.load_config(config_file, {"train.out": options.out / stage}), resume=True)
        result = evaluate_suite(
            acot.load(training.checkpoint, real_time=False),
            SuiteEvaluationConfig("pick", episodes=options.scenes, monitor=False, fail_fast=True),
        )
        metrics = result.serialize_metrics()
        summary = {key: metrics[key] for key in ("successes", "episodes", "interval")}
        print(json.dumps({"stage": stage, "fixes": fixes} | summary), flush=True)


if __name__ == "__main__":
    main()
