"""The checks that only `acot data inspect` runs: data that can be trained on, but that harms the policy."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from acot.data.duplicate_detection import find_duplicates
from acot.data.episode_scan import EpisodeFeatures
from acot.data.freeze_detection import find_frozen_intervals
from acot.data.idle_detection import DEFAULT_FPS
from acot.data.lag_detection import find_camera_lags
from acot.data.split import find_recurring
from acot.data.swap_detection import find_swapped_cameras
from acot.data.validation import EpisodeSummary
from acot.types import DatasetProblem, Embodiment

# Fractions of the median length: for any episode, and for one of at most SHORT_SECONDS
MIN_LENGTH_FRACTION, MIN_SHORT_LENGTH_FRACTION, SHORT_SECONDS = 0.25, 0.5, 1.0
MIN_TASK_EPISODE_COUNT = 3  # An instruction with this many episodes has its own median length.
MAX_MOTIONLESS_FRACTION = 0.03  # Of a dimension's median range
MIN_USED_FRACTION = 0.1  # Of the largest median range

Features = Mapping[EpisodeSummary, EpisodeFeatures]


def find_audit_problems(
    embodiment: Embodiment, features: Features, image_problems: Sequence[DatasetProblem]
) -> list[DatasetProblem]:
    """Return the problems that `image_problems` does not already have."""
    if not features:
        return []
    problems = [
        *_find_short_episodes(features, embodiment.fps or DEFAULT_FPS),
        *_find_motionless_episodes(features),
    ]
    # These episodes would distort the comparisons, and have to be excluded in any case.
    skipped = {problem.episode for problem in problems}
    features = {episode: value for episode, value in features.items() if episode.name not in skipped}
    return [
        *problems,
        *_find_duplicate_episodes(features),
        *_find_idle_intervals(features, embodiment.fps),
        *_find_camera_problems(embodiment, features, image_problems),
    ]


def _find_duplicate_episodes(features: Features) -> Iterator[DatasetProblem]:
    """If values recur or the state is constant, a copy must also have equal images and instructions."""
    recurring = find_recurring(episode.fingerprint for episode in features)
    episodes, sketches = [], []
    for episode, value in features.items():
        if episode.fingerprint in recurring or not value.state_ranges.any():
            appearances = [camera.appearance.tobytes().hex() for camera in value.cameras.values()]
            key = repr((episode.fingerprint, episode.instructions, appearances))
            episodes.append(replace(episode, fingerprint=key))
            sketches.append(value.frame_sketch[:0])
        else:
            episodes.append(episode)
            sketches.append(value.frame_sketch)
    return find_duplicates(episodes, sketches)


def _find_short_episodes(features: Features, fps: float) -> Iterator[DatasetProblem]:
    lengths_by_task = defaultdict(list)
    lengths = [episode.length - sum(map(len, value.idle_intervals)) for episode, value in features.items()]
    for episode, length in zip(features, lengths, strict=True):
        lengths_by_task[episode.instructions[0]].append(length)
    dataset_median = np.median(lengths)
    medians = {
        task: np.median(task_lengths) if len(task_lengths) >= MIN_TASK_EPISODE_COUNT else dataset_median
        for task, task_lengths in lengths_by_task.items()
    }
    for episode, length in zip(features, lengths, strict=True):
        median = min(medians[episode.instructions[0]], dataset_median)
        fraction = MIN_SHORT_LENGTH_FRACTION if length <= SHORT_SECONDS * fps else MIN_LENGTH_FRACTION
        if length < fraction * median:
            note = "" if length == episode.length else " that are not idle"
            message = f"the episode has only {length} frames{note}, and the median is {median:.0f}."
            yield DatasetProblem("warning", message, episode.name, 0, "short_episode", episode.length - 1)


def _find_motionless_episodes(features: Features) -> Iterator[DatasetProblem]:
    ranges = np.array([value.state_ranges for value in features.values()])
    medians = np.median(ranges, axis=0)
    is_used = medians > MIN_USED_FRACTION * medians.max()  # An unused joint has its noise in every episode.
    limits = MAX_MOTIONLESS_FRACTION * np.where(is_used, medians, medians.max())
    for episode, value in features.items():
        if (value.state_ranges < limits).all():
            message = "the robot does not move in any frame."
            yield DatasetProblem("warning", message, episode.name, 0, "idle", episode.length - 1)


def _find_idle_intervals(features: Features, fps: float | None) -> Iterator[DatasetProblem]:
    for episode, value in features.items():
        for frames in value.idle_intervals:
            kind = "start" if frames.start == 0 else "end" if frames.stop == episode.length else "pause"
            duration = f" ({len(frames) / fps:.1f} s)" if fps else ""
            message = f"idle {kind}: the robot does not move in frames {frames[0]}-{frames[-1]}{duration}."
            yield DatasetProblem(
                "warning", message, episode.name, frames[0], "idle", frames[-1], fix="trim_idle = true"
            )


def _find_camera_problems(
    embodiment: Embodiment, features: Features, image_problems: Sequence[DatasetProblem]
) -> Iterator[DatasetProblem]:
    cameras = embodiment.cameras
    decoded = {
        episode: value.cameras for episode, value in features.items() if len(value.cameras) == len(cameras)
    }
    appearances = np.array([[value[camera].appearance for camera in cameras] for value in decoded.values()])
    swaps = list(find_swapped_cameras(cameras, list(decoded), appearances))
    yield from swaps
    swapped = {problem.episode for problem in swaps}
    static = {
        (problem.episode, problem.camera) for problem in image_problems if problem.code == "frozen_camera"
    }
    for camera in cameras:
        by_name = {
            episode.name: value[camera] for episode, value in decoded.items() if episode.name not in swapped
        }
        intervals = {
            name: value.static_intervals for name, value in by_name.items() if (name, camera) not in static
        }
        correlations = {
            name: value.lag_correlations for name, value in by_name.items() if value.lag_correlations
        }
        lag_problems = list(find_camera_lags(camera, correlations, embodiment.fps))
        lags = {problem.episode: problem.lag for problem in lag_problems}
        lag_by_name = {name: lags.get(name, lags.get(None)) or 0 for name in by_name}
        freezes = list(find_frozen_intervals(camera, intervals, lag_by_name))
        frozen = {problem.episode for problem in freezes}  # A freeze distorts the episode's own lag.
        yield from (problem for problem in lag_problems if problem.episode not in frozen)
        yield from freezes
