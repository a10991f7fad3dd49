"""Measure the dataset audit: the fraction of planted faults that it finds, its false warnings and its time.

Usage: python benchmarks/audit.py accuracy DATASET [--set data.KEY=VALUE] [--rounds 5] [--seed 0]
       python benchmarks/audit.py time DATASET... --baseline CHECKOUT
       python benchmarks/audit.py scaling

`accuracy` splits the dataset into groups of about 12 episodes. Each round plants every kind of fault in each
group, at random episodes, cameras and frames. All images are reduced to at most 128 pixels and pass through
H.264 (CRF 23), the planted ones twice. A fault is found if its code is reported for the right episode, camera
and frames, and a lag within 1 frame. It is fixed if the code is gone after pasting the reported `fixes`.

`time` compares the CPU time of `acot data inspect` on one core with that of another checkout.
`scaling` times the audit of 1,000 and of 10,000 small episodes in memory, a tenth of which are copies.
"""

import argparse
import io
import os
import resource
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import tomli

from acot.codec.codec import resize_image
from acot.config import DatasetConfig, load_dataset_config
from acot.data.dataset import Dataset, open_dataset
from acot.data.inspection import InspectionResult, inspect_dataset
from acot.evaluation.intervals import compute_wilson_interval
from acot.types import DatasetProblem, Dimension, Embodiment, Episode, EpisodeMetadata, EpisodeSource

GROUP_SIZE, IMAGE_SIZE = 12, 128
# By kind of fault, its problem code. The kinds of one table are planted together, in different episodes.
EPISODE_FAULTS = (
    {"short": "short_episode", "idle start": "idle", "copy": "duplicate_episode", "freeze": "frozen_camera"},
    {"idle pause": "idle", "partial copy": "duplicate_episode", "swap": "swapped_cameras"},
    {
        "idle end": "idle",
        "freeze to the end": "frozen_camera",
        "lag in one episode": "camera_lag",
        "state copy in one episode": "action_equals_state",
    },
)
AUDIT_CODES = {code for table in EPISODE_FAULTS for code in table.values()}


class Recording(NamedTuple):
    episode: Episode
    images: dict[str, np.ndarray]

    def select_frames(self, frames: np.ndarray) -> "Recording":
        state, action = self.episode.state[frames], self.episode.action[frames]
        episode = Episode("", state, action, [self.episode.instructions[frame] for frame in frames])
        return Recording(episode, {camera: images[frames] for camera, images in self.images.items()})


class MemorySource(EpisodeSource):
    def __init__(self, embodiment: Embodiment, recordings: Sequence[Recording]) -> None:
        self.path, self.format, self.embodiment, self.problems = Path("memory"), "memory", embodiment, []
        self.columns, self.recordings = {"state": [], "action": []}, recordings
        self.episode_metadata = [EpisodeMetadata(str(index), index) for index in range(len(recordings))]

    def read_episode(self, index: int) -> Episode:
        return self.recordings[index].episode

    def iter_frames(self, index: int, camera: str) -> Iterator[np.ndarray]:
        return iter(self.recordings[index].images[camera])

    def list_files(self, index: int) -> list[Path]:
        return []


def compress_images(images: np.ndarray) -> np.ndarray:
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as container:
        stream = container.add_stream(
            "libx264", 30, {"crf": "23", "g": "10", "preset": "veryfast", "threads": "1"}
        )
        stream.height, stream.width = images.shape[1:3]
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode())
    with av.open(io.BytesIO(buffer.getvalue())) as container:
        converter = av.video.reformatter.VideoReformatter()
        return np.array(
            [converter.reformat(frame, format="rgb24").to_ndarray() for frame in container.decode(video=0)]
        )


def add_video_noise(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    noisy = images + rng.integers(-3, 4, images.shape, np.int16)
    return compress_images(noisy.clip(0, 255).astype(np.uint8))


def read_recording(dataset: Dataset, index: int) -> Recording:
    images = {}
    for camera in dataset.cameras:
        frames = dataset.iter_frames(index, camera)
        resized = np.array([resize_image(image, min(IMAGE_SIZE, max(image.shape))) for image in frames])
        images[camera] = compress_images(resized)
    return Recording(dataset.read_episode(index), images)


def add_camera_lag(recording: Recording, camera: str, lag: int) -> Recording:
    delayed = recording.select_frames(np.arange(lag, len(recording.episode)))
    return Recording(delayed.episode, delayed.images | {camera: recording.images[camera][:-lag]})


def copy_state_to_action(recording: Recording) -> Recording:
    state, action = recording.episode.state, recording.episode.action.copy()
    width = min(state.shape[1], action.shape[1])
    action[:, :width] = state[:, :width]
    return Recording(replace(recording.episode, action=action), recording.images)


def inject_fault(
    kind: str, recording: Recording, original: Recording, embodiment: Embodiment, rng: np.random.Generator
) -> tuple[Recording, DatasetProblem]:
    """Return the faulty recording, and the expected problem's fields. `original` is the episode to copy."""
    length, fps = len(recording.episode), embodiment.fps or 30
    expected = DatasetProblem("warning", kind)
    if kind == "short":
        return recording.select_frames(np.arange(max(2, int(length * rng.uniform(0.03, 0.2))))), expected
    if kind == "copy":
        return original, expected
    if kind == "partial copy":
        count = int(len(original.episode) * rng.uniform(0.6, 0.95))
        return original.select_frames(
            np.arange(count) + rng.integers(len(original.episode) - count)
        ), expected
    if kind.startswith("state copy"):
        return copy_state_to_action(recording), expected
    if kind.startswith("idle"):
        count = round(rng.uniform(3 if kind == "idle pause" else 2, 5) * fps)
        start = {"idle start": 0, "idle end": length - 1}.get(
            kind, int(rng.integers(length // 4, length * 3 // 4))
        )
        episode, images = recording.select_frames(np.insert(np.arange(length), start, [start] * count))
        episode.state[:] += rng.normal(0, 5e-4, episode.state.shape) * np.ptp(episode.state, axis=0)
        images = {camera: add_video_noise(frames, rng) for camera, frames in images.items()}
        return Recording(episode, images), replace(expected, frame=start, last_frame=start + count)
    camera, *other_cameras = rng.permutation(embodiment.cameras).tolist()
    if kind == "swap":
        swapped = {camera: recording.images[other_cameras[0]], other_cameras[0]: recording.images[camera]}
        return Recording(recording.episode, recording.images | swapped), expected
    if kind.startswith("lag"):
        lag = int(rng.integers(2, 7))
        return add_camera_lag(recording, camera, lag), replace(expected, camera=camera, lag=lag)
    count = min(round(rng.uniform(1, 5) * fps), length * 2 // 3)
    start = int(rng.integers(length - count))
    stop = length if kind == "freeze to the end" else start + count
    frames = recording.images[camera].copy()
    frames[start:stop] = frames[start]
    faulty = Recording(recording.episode, recording.images | {camera: add_video_noise(frames, rng)})
    return faulty, replace(expected, frame=start, last_frame=stop - 1, camera=camera)


def is_match(problem: DatasetProblem, expected: DatasetProblem) -> bool:
    if (problem.code, problem.episode, problem.camera) != (expected.code, expected.episode, expected.camera):
        return False
    if expected.frame is not None and expected.last_frame is not None:
        overlap = min(problem.last_frame or 0, expected.last_frame) - max(problem.frame or 0, expected.frame)
        return 2 * overlap >= expected.last_frame - expected.frame
    return abs((problem.lag or 0) - (expected.lag or 0)) <= 1


def inspect_recordings(
    embodiment: Embodiment, recordings: Sequence[Recording], fixes: Sequence[str] = ()
) -> InspectionResult:
    config = DatasetConfig(**tomli.loads("\n".join(fixes)))
    return inspect_dataset(Dataset(MemorySource(embodiment, recordings), config, True))[0]


def iter_trials(
    embodiment: Embodiment, group: list[Recording], rng: np.random.Generator
) -> Iterator[tuple[list[Recording], list[DatasetProblem]]]:
    """Yield datasets with planted faults, and the expected problems, whose messages are the kinds."""
    is_possible = defaultdict(lambda: True, swap=len(embodiment.cameras) > 1)
    for kind in ("freeze", "freeze to the end", "lag in one episode"):
        is_possible[kind] = bool(embodiment.cameras)
    for table in EPISODE_FAULTS:
        recordings, problems = list(group), []
        indices = rng.permutation(len(group)).tolist()
        original = group[indices.pop()]
        for kind, code in table.items():
            if code == "duplicate_episode":
                recordings.append(original)
                index = len(group)
            elif is_possible[kind] and indices:
                index = indices.pop()
            else:
                continue
            recordings[index], expected = inject_fault(kind, recordings[index], original, embodiment, rng)
            problems.append(replace(expected, code=code, episode=str(index)))
        yield recordings, problems
    recordings = list(map(copy_state_to_action, group))
    problems = [DatasetProblem("warning", "state copy", code="action_equals_state")]
    if embodiment.cameras:
        camera, lag = str(rng.choice(embodiment.cameras)), int(rng.integers(1, 7))
        recordings = [add_camera_lag(recording, camera, lag) for recording in recordings]
        problems.append(DatasetProblem("warning", "lag", code="camera_lag", camera=camera, lag=lag))
    yield recordings, problems


def format_fraction(count: int, total_count: int) -> str:
    low, high = compute_wilson_interval(count, total_count)
    return f"{count}/{total_count} = {count / total_count:.1%} [{low:.1%}, {high:.1%}]"


def measure_accuracy(dataset: Dataset, round_count: int, seed: int) -> None:
    rng, embodiment = np.random.default_rng(seed), dataset.embodiment
    planted, found, fixed, false_warnings = (Counter[str]() for _ in range(4))
    for indices in np.array_split(np.arange(len(dataset)), max(1, len(dataset) // GROUP_SIZE)):
        group = [read_recording(dataset, index) for index in indices.tolist()]
        problems = [
            problem
            for problem in inspect_recordings(embodiment, group).problems
            if problem.code in AUDIT_CODES
        ]
        for problem in problems:
            print(f"Unmodified, from index {indices[0]}: {problem}")
        for code in AUDIT_CODES:
            names = {problem.episode for problem in problems if problem.code == code}
            false_warnings[code] += len(group) if None in names else len(names)
        for _ in range(round_count):
            for recordings, expected_problems in iter_trials(embodiment, group, rng):
                result = inspect_recordings(embodiment, recordings)
                remaining = inspect_recordings(embodiment, recordings, result.fixes).problems
                for expected in expected_problems:
                    is_found = any(is_match(problem, expected) for problem in result.problems)
                    planted[expected.message] += 1
                    found[expected.message] += is_found
                    fixed[expected.message] += is_found and not any(
                        (problem.code, problem.episode) == (expected.code, expected.episode)
                        for problem in remaining
                    )
    for kind, count in planted.items():
        print(f"{kind:<28}found {format_fraction(found[kind], count)}, fixed {fixed[kind]}/{found[kind]}")
    for code in sorted(AUDIT_CODES):
        print(f"{code:<28}unmodified episodes with it: {format_fraction(false_warnings[code], len(dataset))}")


def measure_cpu_seconds(checkout: Path, dataset_path: Path) -> float:
    command = [sys.executable, "-c", "from acot_cli.main import main; main()", "data", "inspect", "--json"]
    start = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([*command, dataset_path.resolve()], cwd=checkout, capture_output=True, check=True)
    stop = resource.getrusage(resource.RUSAGE_CHILDREN)
    return stop.ru_utime + stop.ru_stime - start.ru_utime - start.ru_stime


def measure_scaling() -> None:
    rng, names = np.random.default_rng(0), tuple("abcdef")
    embodiment = Embodiment("arm", names, tuple(map(Dimension, names)), ("front", "wrist"), 10)
    for count in (1000, 10000):
        recordings = []
        for path in rng.normal(size=(count * 9 // 10, 31, 6)).astype(np.float32).cumsum(1):
            images = {
                name: rng.integers(256, size=(30, 8, 8, 3), dtype=np.uint8) for name in embodiment.cameras
            }
            recordings.append(Recording(Episode("", path[:-1], path[1:], ["wave"] * 30), images))
        start_seconds = time.process_time()
        problems = inspect_recordings(embodiment, recordings + recordings[: count // 10]).problems
        seconds = time.process_time() - start_seconds
        print(
            f"{count} episodes: {seconds:.1f} s of CPU time, {Counter(problem.code for problem in problems)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=["accuracy", "time", "scaling"])
    parser.add_argument("datasets", type=Path, nargs="*")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--baseline", type=Path)
    arguments = parser.parse_args()
    # One CPU means no worker processes, to which an in-memory dataset would be copied.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    if arguments.measurement == "scaling":
        measure_scaling()
    for path in arguments.datasets:
        print(path)
        if arguments.measurement == "accuracy":
            dataset = open_dataset(path, load_dataset_config(path, None, None, arguments.overrides))
            measure_accuracy(dataset, arguments.rounds, arguments.seed)
        else:
            checkouts = (arguments.baseline, Path(__file__).parents[1])
            seconds = [
                [measure_cpu_seconds(checkout, path) for checkout in checkouts]
                for _ in range(arguments.rounds)
            ]
            before, after = np.min(seconds, axis=0)
            print(f"{before:.2f} s to {after:.2f} s of CPU time: {after / before:.2f} times")


if __name__ == "__main__":
    main()
