"""A dataset's summary and all of its problems, as `acot data inspect` reports them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from acot.data.audit import Features, find_audit_problems
from acot.data.dataset import Dataset
from acot.data.episode_scan import scan_episode
from acot.data.fixes import add_fixes, merge_fixes
from acot.data.validation import DatasetValidator, EpisodeSummary, has_text
from acot.errors import AcotError
from acot.types import DatasetProblem, ProgressCallback, ignore_progress
from acot.utils.process_pool import map_in_parallel


@dataclass(frozen=True)
class EpisodeRow:
    """The field names are keys of an `episode_table` row. None means unknown."""

    index: int  # In the dataset, without the skipped episodes
    name: str
    id: int | None
    frames: int | None
    seconds: float | None
    instruction: str  # Of the first frame
    success: bool | None
    idle_frames: int  # Those that data.trim_idle would remove
    problems: list[str]  # Distinct codes


@dataclass(frozen=True)
class InspectionResult:
    """The field names are keys of `acot data inspect --json`. None means unknown."""

    format: str
    robot: str | None
    episodes: int
    failed: int  # Episodes skipped because they are marked as failed
    excluded: int  # Episodes skipped because of data.exclude
    frames: int
    fps: float | None
    state_dim: int | None
    state_columns: list[str]
    state_names: tuple[str, ...]
    action_dim: int | None
    action_columns: list[str]
    action_names: tuple[str, ...]
    cameras: tuple[str, ...]
    instructions: list[str]
    episode_table: list[EpisodeRow]
    problems: list[DatasetProblem]
    fixes: list[str]  # Lines for [data], one per key


def inspect_dataset(
    dataset: Dataset,
    progress: ProgressCallback = ignore_progress,
    on_thumbnails: Callable[[int, dict[str, np.ndarray]], None] | None = None,
) -> tuple[InspectionResult, list[EpisodeSummary]]:
    """Run every check, decoding each image once. Return the result and the readable episodes.

    `on_thumbnails` receives each readable episode's index, and its small middle frame by camera.
    """
    validator, features, image_problems = DatasetValidator(dataset), {}, []
    scan_function = partial(scan_episode, dataset, on_thumbnails is not None)
    with closing(map_in_parallel(scan_function, range(len(dataset)))) as scans:
        for index, scan in enumerate(scans):
            if isinstance(scan.episode, AcotError):
                validator.add_unreadable_episode(index, scan.episode)
            else:
                if validator.add_episode(index, scan.episode) and scan.features:
                    features[validator.episodes[-1]] = scan.features
                image_problems += scan.image_problems
                if on_thumbnails:
                    on_thumbnails(index, scan.thumbnails)
            progress("Inspecting episodes", index + 1, len(dataset), "")
    report = validator.build_report()
    audit_problems = find_audit_problems(dataset.embodiment, features, image_problems)
    problems = add_fixes(dataset, [*report.problems, *image_problems, *audit_problems])
    instructions = dict.fromkeys(text for episode in report.episodes for text in episode.instructions)
    embodiment = dataset.embodiment
    result = InspectionResult(
        format=dataset.format,
        robot=embodiment.robot or None,
        episodes=len(dataset),
        failed=len(dataset.failed_names),
        excluded=len(dataset.excluded_names),
        frames=sum(episode.length for episode in report.episodes),
        fps=embodiment.fps,
        state_dim=embodiment.state_dim or None,
        state_columns=dataset.columns["state"],
        state_names=embodiment.state_names,
        action_dim=embodiment.action_dim or None,
        action_columns=dataset.columns["action"],
        action_names=embodiment.action_names,
        cameras=embodiment.cameras,
        instructions=list(filter(has_text, instructions)),
        episode_table=list(_build_rows(dataset, report.episodes, features, problems)),
        problems=problems,
        fixes=merge_fixes(dataset, problems),
    )
    return result, report.episodes


def _build_rows(
    dataset: Dataset,
    episodes: Sequence[EpisodeSummary],
    features: Features,
    problems: Sequence[DatasetProblem],
) -> Iterator[EpisodeRow]:
    codes_by_name = defaultdict(set)
    for problem in problems:
        codes_by_name[problem.episode].add(problem.code)
    summaries, fps = {episode.index: episode for episode in episodes}, dataset.embodiment.fps
    idle_counts = {episode.index: sum(map(len, value.idle_intervals)) for episode, value in features.items()}
    for index, metadata in enumerate(dataset.episode_metadata):
        episode = summaries.get(index)
        yield EpisodeRow(
            index=index,
            name=metadata.name,
            id=metadata.episode_id,
            frames=episode.length if episode else None,
            seconds=round(episode.length / fps, 3) if episode and fps else None,
            instruction=episode.instructions[0] if episode and episode.instructions else "",
            success=metadata.success,
            idle_frames=idle_counts.get(index, 0),
            problems=sorted(codes_by_name[metadata.name]),
        )
