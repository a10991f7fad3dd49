"""The single pass over an episode's values and images. It runs in worker processes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from acot.codec.codec import resize_image
from acot.data.dataset import Dataset
from acot.data.duplicate_detection import compute_frame_sketch
from acot.data.freeze_detection import StaticIntervals, find_static_intervals
from acot.data.idle_detection import DEFAULT_FPS, find_idle_frames, find_runs
from acot.data.image_features import (
    compute_block_means,
    compute_brightness,
    compute_image_motion,
    normalize_state,
)
from acot.data.image_validation import iter_validated_images
from acot.data.lag_detection import LagCorrelations, compute_lag_correlations
from acot.data.swap_detection import compute_appearance
from acot.errors import AcotError
from acot.types import DatasetProblem, Episode, compute_gripper_mask

THUMBNAIL_SIZE = 96  # The maximum of the longer edge, in pixels


class CameraFeatures(NamedTuple):
    appearance: np.ndarray
    static_intervals: StaticIntervals
    lag_correlations: LagCorrelations | None


class EpisodeFeatures(NamedTuple):
    """What the audit retains of a valid episode. Its size is bounded, whatever the frame count."""

    state_ranges: np.ndarray  # [S]
    idle_intervals: list[range]
    frame_sketch: np.ndarray
    cameras: dict[str, CameraFeatures]  # Without the cameras that cannot be decoded


@dataclass
class EpisodeScan:
    episode: Episode | AcotError
    features: EpisodeFeatures | None = None  # None if the episode is empty, or a value is not finite
    image_problems: list[DatasetProblem] = field(default_factory=list)
    thumbnails: dict[str, np.ndarray] = field(default_factory=dict)  # The middle frame, by camera


def scan_episode(dataset: Dataset, has_thumbnails: bool, index: int) -> EpisodeScan:
    try:
        episode = dataset.read_episode(index)
    except AcotError as error:
        return EpisodeScan(error)
    scan, embodiment = EpisodeScan(episode), dataset.embodiment

    def iter_images(camera: str) -> Iterator[np.ndarray]:
        for frame, image in enumerate(iter_validated_images(dataset, index, camera, scan.image_problems)):
            if has_thumbnails and frame == len(episode) // 2:
                scan.thumbnails[camera] = resize_image(image, min(THUMBNAIL_SIZE, max(image.shape[:2])))
            yield image

    if episode.state.size and np.isfinite(episode.state).all() and np.isfinite(episode.action).all():
        idle_intervals = find_runs(find_idle_frames(episode, embodiment))
        state_ranges = np.ptp(episode.state.astype(np.float64), axis=0)
        scan.features = EpisodeFeatures(state_ranges, idle_intervals, compute_frame_sketch(episode), {})
        state, fps = normalize_state(episode.state), embodiment.fps or DEFAULT_FPS
        joints = state[:, ~compute_gripper_mask(embodiment, "state")]  # A gripper is too small to see.
    for camera in embodiment.cameras:
        blocks = compute_block_means(iter_images(camera))
        if scan.features and len(blocks) == len(episode):
            brightness = compute_brightness(blocks)
            motion = compute_image_motion(brightness)
            scan.features.cameras[camera] = CameraFeatures(
                compute_appearance(blocks),
                find_static_intervals(brightness, motion, joints, fps),
                compute_lag_correlations(motion, episode.state, fps),
            )
    return scan
