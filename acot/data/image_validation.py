"""Dataset validation that needs the decoded images."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from acot.data.dataset import Dataset
from acot.errors import AcotError
from acot.types import DatasetProblem, ProgressCallback, ignore_progress
from acot.utils.process_pool import map_in_parallel

STATIC_PIXEL_TOLERANCE = 3  # In uint8 levels: the compression noise of a static video
MIN_STATIC_FRAME_COUNT = 10  # Shorter episodes may legitimately be static.


def iter_validated_images(
    dataset: Dataset, index: int, camera: str, problems: list[DatasetProblem]
) -> Iterator[np.ndarray]:
    """Yield a camera's images up to the first corrupt one. Append errors and warnings to `problems`."""
    name = dataset.episode_metadata[index].name
    frame, first_sample, has_changed = 0, np.zeros(0, np.int16), False
    try:
        for image in dataset.iter_frames(index, camera):
            if not has_changed:
                sample = image[::4, ::4].astype(np.int16)
                first_sample = first_sample if frame else sample
                has_changed = np.abs(sample - first_sample).max() > STATIC_PIXEL_TOLERANCE
            yield image
            frame += 1
        unused_count = dataset.count_unused_frames(index, camera)
    except AcotError as error:
        problems.append(DatasetProblem("error", str(error), name, frame, code="corrupt_image", camera=camera))
        return
    if unused_count:
        cause = f"the video of '{camera}' has more frames than the episode has timesteps"
        message = f"{cause}. The timestamps select the frames."
        problems.append(DatasetProblem("warning", message, name, code="unused_video_frames", camera=camera))
    if not has_changed and frame >= MIN_STATIC_FRAME_COUNT:
        cause = "is black" if first_sample.max() <= STATIC_PIXEL_TOLERANCE else "never changes"
        message = f"the camera '{camera}' {cause}. Omit it from data.cameras to ignore it."
        problems.append(
            DatasetProblem("warning", message, name, 0, "frozen_camera", last_frame=frame - 1, camera=camera)
        )


def scan_episode_images(
    dataset: Dataset, index: int, on_image: Callable[[np.ndarray], None] = lambda _: None
) -> list[DatasetProblem]:
    """Validate an episode's images, and pass each to `on_image` in camera-major order."""
    problems: list[DatasetProblem] = []
    for camera in dataset.embodiment.cameras:
        for image in iter_validated_images(dataset, index, camera, problems):
            on_image(image)
    return problems


def find_image_problems(
    dataset: Dataset, indices: Sequence[int], progress: ProgressCallback = ignore_progress
) -> list[DatasetProblem]:
    problems = []
    with closing(map_in_parallel(partial(scan_episode_images, dataset), indices)) as scans:
        for completed_count, episode_problems in enumerate(scans, 1):
            problems += episode_problems
            progress("Decoding images", completed_count, len(indices), "")
    return problems
