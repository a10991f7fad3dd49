"""`acot data view`: a page with the table of a dataset's episodes, or the player for one episode."""

import base64
import io
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from PIL import Image

from acot.data.columns import format_toml
from acot.data.dataset import Dataset
from acot.data.episode_selectors import EpisodeLookup
from acot.data.fixes import EXCLUSION_PREFIX
from acot.data.image_validation import iter_validated_images
from acot.data.inspection import InspectionResult, inspect_dataset
from acot.errors import ConfigError, DatasetError
from acot.types import DatasetProblem, ProgressCallback, ignore_progress
from acot.viz.frame_buffers import VideoBuffer
from acot.viz.html_file import write_html
from acot.viz.page import MAX_PAGE_FRAMES, write_page
from acot.viz.recording import Recording

MAX_TABLE_EPISODES = 50_000
MAX_THUMBNAIL_BYTES = 12_000_000  # For all episodes together
THUMBNAIL_HEIGHTS = (64, 48, 32, 24, 16, 8)  # In pixels. The first one within the byte limit is used.


def write_episode_table(
    dataset: Dataset, file: Path, command: Sequence[str], progress: ProgressCallback = ignore_progress
) -> InspectionResult:
    """`command` is the command line that plays an episode of this dataset, without --episode."""
    if len(dataset) > MAX_TABLE_EPISODES:
        raise DatasetError(
            f"{dataset.path}: it has {len(dataset):,} episodes, and the limit for a page is "
            f"{MAX_TABLE_EPISODES:,}. Select a range, as in --set data.episodes=0-9999."
        )
    thumbnails: dict[int, str] = {}

    def add_thumbnail(index: int, images: Mapping[str, np.ndarray]) -> None:
        if images:
            thumbnails[index] = encode_thumbnail(list(images.values()), MAX_THUMBNAIL_BYTES // len(dataset))

    result, _ = inspect_dataset(dataset, progress, add_thumbnail)
    write_table_page(dataset, result, thumbnails, file, command)
    return result


def write_table_page(
    dataset: Dataset,
    result: InspectionResult,
    thumbnails: Mapping[int, str],
    file: Path,
    command: Sequence[str],
) -> None:
    """`thumbnails` are the results of encode_thumbnail, by episode index."""
    problems = defaultdict(list)
    for problem in result.problems:
        problems[problem.episode].append(
            {key: getattr(problem, key) for key in ("severity", "code", "message")}
        )
    episodes = [
        asdict(row)
        | {
            "problems": problems.pop(row.name, []),
            "thumbnail": thumbnails.get(row.index),
            "selector": None if selector is None else _format_selector(selector),
            "argument": shlex.quote(row.name),
        }
        for row, selector in zip(result.episode_table, _iter_selectors(dataset), strict=True)
    ]
    title = dataset.path.resolve().name
    document = {
        "title": title,
        "summary": {
            key: getattr(result, key) for key in ("format", "frames", "cameras", "failed", "excluded")
        },
        "episodes": episodes,
        "problems": [problem for group in problems.values() for problem in group],
        "fixes": [line for line in result.fixes if not line.startswith(EXCLUSION_PREFIX)],
        "existingSelectors": list(map(_format_selector, dataset.config.exclude)),
        "command": shlex.join(command),
    }
    write_html(file, "episode_table", ["episode_table"], title, document)


def encode_thumbnail(images: Sequence[np.ndarray], max_bytes: int) -> str:
    """The RGB `images`, tiled horizontally, as a base64 WebP file."""
    for height in THUMBNAIL_HEIGHTS:
        tiles = [
            Image.fromarray(image).resize((max(1, round(height * image.shape[1] / len(image))), height))
            for image in images
        ]
        buffer = io.BytesIO()
        Image.fromarray(np.hstack(list(map(np.asarray, tiles)))).save(buffer, "webp", quality=60, method=2)
        if buffer.tell() <= max_bytes:
            break
    return base64.b64encode(buffer.getvalue()).decode()


def write_episode_player(
    dataset: Dataset, index: int, file: Path, progress: ProgressCallback = ignore_progress
) -> list[DatasetProblem]:
    """Return the episode's problems. The whole dataset is audited, because most checks compare episodes."""
    episode = dataset.read_episode(index)
    if not episode.action.size or len(episode) > MAX_PAGE_FRAMES:
        raise DatasetError(
            f"{episode.name}: it has {len(episode):,} frames, and a page needs 1 to {MAX_PAGE_FRAMES:,}. "
            "Pass another --episode, or omit the option for the table."
        )
    result, _ = inspect_dataset(dataset, progress)
    problems = [problem for problem in result.problems if problem.episode == episode.name]
    notes = [] if problems else ["No problems were found in this episode."]
    if dataset_codes := sorted({problem.code for problem in result.problems if not problem.episode}):
        notes.append(f"Problems of the whole dataset: {', '.join(dataset_codes)}.")
    if not (np.isfinite(episode.state).all() and np.isfinite(episode.action).all()):
        episode = replace(episode, state=_fill_gaps(episode.state), action=_fill_gaps(episode.action))
        notes.append("Values that are not finite are drawn by interpolation.")
    video = VideoBuffer(len(episode))
    streams = {camera: iter_validated_images(dataset, index, camera, []) for camera in dataset.cameras}
    images: dict[str, np.ndarray] = {}
    for frame in range(len(episode)):
        for camera, stream in streams.items():
            if (image := next(stream, None)) is not None:
                images[camera] = image
            elif camera in images:  # Black from the first corrupt image on, which `problems` reports
                images[camera] = np.zeros_like(images[camera])
        if frame in video.frames:
            video.add(frame, images)
        progress("Reading", frame + 1, len(episode), "")
    caption = f"{episode.name}: {len(episode):,} frames."
    recording = Recording(
        embodiment=dataset.embodiment, episode=episode, caption=caption, notes=notes, problems=problems
    )
    write_page(recording, video, file)
    return problems


def _iter_selectors(dataset: Dataset) -> Iterator[int | str | None]:
    """For each episode, an entry of data.exclude that matches only it: its name, else its ID, else None."""
    lookup = EpisodeLookup(dataset.path, dataset.source.episode_metadata, must_exist=False)

    def is_exact(key: int | str, source_index: int) -> bool:
        try:
            str(key).encode()  # TOML cannot represent the lone surrogates of an undecodable file name.
            return lookup.find_indices(key, "data.exclude") == [source_index]
        except (ConfigError, UnicodeEncodeError):
            return False

    for source_index, metadata in zip(dataset.source_indices, dataset.episode_metadata, strict=True):
        keys = (metadata.name, metadata.episode_id)
        yield next((key for key in keys if key is not None and is_exact(key, source_index)), None)


def _format_selector(selector: int | str) -> str:
    return format_toml(selector).replace("\x7f", "\\u007f")  # Unlike JSON, TOML forbids a literal DEL.


def _fill_gaps(values: np.ndarray) -> np.ndarray:
    """Replace the non-finite entries of `values` [T, D] by linear interpolation, or by 0."""
    filled, frames = np.zeros_like(values), np.arange(len(values))
    for column, is_finite in enumerate(np.isfinite(values).T):
        if is_finite.any():
            filled[:, column] = np.interp(frames, frames[is_finite], values[is_finite, column])
    return filled
