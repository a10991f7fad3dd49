"""Finding the contradictions between a LeRobot dataset's metadata and its data files."""

from collections.abc import Iterator, Mapping
from typing import Any

from acot.data.formats.lerobot_episodes import EpisodeIndex
from acot.data.formats.lerobot_meta import INFO_PATH, Info
from acot.errors import format_truncated_list

MAX_DRIFT_FRAMES = 0.5  # A timestamp that deviates more would select another video frame.


def find_metadata_warnings(
    info: Info, episodes: EpisodeIndex, widths: Mapping[str, int], tasks: Mapping[Any, str]
) -> Iterator[str]:
    """`widths` has the actual width of each selected column."""
    yield from _check_totals(info, episodes)
    yield from _check_entries(episodes)
    yield from _check_features(info, widths)
    yield from _check_tasks(episodes, tasks)
    yield from _check_timestamps(info, episodes)


def _check_totals(info: Info, episodes: EpisodeIndex) -> Iterator[str]:
    totals = [("episodes", info.total_episodes, len(episodes.ids))]
    if not episodes.errors:
        totals.append(("frames", info.total_frames, sum(rows.count for rows in episodes.rows.values())))
    for unit, declared, actual in totals:
        if declared not in (None, actual):
            yield f"{INFO_PATH} declares {declared} {unit}, but there are {actual}. The files are used."


def _check_entries(episodes: EpisodeIndex) -> Iterator[str]:
    wrong_ids, wrong_lengths, wrong_files = [], [], []
    for episode_id, rows in episodes.rows.items():
        entry = episodes.entries[episode_id]
        if rows.has_id_mismatch:
            wrong_ids.append(rows.file.name)
        if entry.length not in (None, rows.count):
            wrong_lengths.append(f"episode {episode_id} ({rows.count} rows, listed with {entry.length})")
        if all(row_range.file != entry.data_file for row_range in rows.ranges):
            wrong_files.append(f"episode {episode_id}")
    if wrong_ids:
        yield (
            f"the column episode_index differs from the file name in {format_truncated_list(wrong_ids)}. "
            "Videos are paired by file name, so check that they were renamed consistently."
        )
    if wrong_lengths:
        names = format_truncated_list(wrong_lengths)
        yield f"the length under meta/ is wrong for {names}. The files are used."
    if wrong_files:
        names = format_truncated_list(wrong_files)
        yield f"data/file_index under meta/ is wrong for {names}. Rows are located by episode_index."


def _check_features(info: Info, widths: Mapping[str, int]) -> Iterator[str]:
    for column, width in widths.items():
        feature = info.features[column]
        if isinstance(feature.shape, list) and len(feature.shape) == 1 and feature.shape != [width]:
            yield (
                f"{INFO_PATH} gives '{column}' the shape {feature.shape!s:.40}, "
                f"but its rows have {width} values."
            )
        if (name_count := len(feature.dimension_names)) not in (0, 1, width):
            yield (
                f"{INFO_PATH} has {name_count} names for the {width} values of '{column}'. They are ignored."
            )


def _check_tasks(episodes: EpisodeIndex, tasks: Mapping[Any, str]) -> Iterator[str]:
    """Detect an incorrect merge, which renumbers the tasks but not the rows' task_index."""
    valid_tasks, conflicts = set(tasks.values()), []
    for episode_id, rows in episodes.rows.items():
        listed_tasks = valid_tasks.intersection(episodes.entries[episode_id].tasks)
        row_tasks = {tasks.get(index, "") for index in rows.task_indices}
        if listed_tasks and row_tasks - listed_tasks:
            row_task, listed_task = min(row_tasks - listed_tasks), min(listed_tasks)
            conflicts.append(f"episode {episode_id} ({row_task!r:.60}, listed with {listed_task!r:.60})")
    if conflicts:
        names = format_truncated_list(conflicts)
        yield (
            f"the rows' task_index contradicts the tasks under meta/ for {names}. "
            "The rows are used, as in LeRobot. data.instructions overrides them."
        )


def _check_timestamps(info: Info, episodes: EpisodeIndex) -> Iterator[str]:
    max_drift_rows = max(episodes.rows.values(), key=lambda rows: rows.drift_seconds)
    if info.fps and max_drift_rows.drift_seconds * info.fps > MAX_DRIFT_FRAMES:
        yield (
            f"timestamps deviate by up to {max_drift_rows.drift_seconds:.2f} s from frame / fps "
            f"(episode {max_drift_rows.episode_id}). If they match no video frames, frames are paired "
            "with rows by position."
        )
