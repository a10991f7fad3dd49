"""The lines under [data] that remove a dataset's problems."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from acot.data.columns import format_toml
from acot.data.dataset import Dataset
from acot.types import DatasetProblem

EXCLUSION_PREFIX = "exclude = "
MAX_FROZEN_FRACTION = 0.9  # A camera that freezes in more of the episodes is omitted instead of them.


def add_fixes(dataset: Dataset, problems: Sequence[DatasetProblem]) -> list[DatasetProblem]:
    """Set each problem's `fix`. A line repeats the key's current entries, so that it can replace them."""
    lags = dict(dataset.config.camera_lag)
    for problem in problems:
        if problem.camera and problem.lag and not problem.episode:
            lags[problem.camera] = lags.get(problem.camera, 0) + problem.lag
    cameras = _select_working_cameras(dataset, problems, lags)
    harmless_codes = ["unused_video_frames"]
    if 2 * len({problem.episode for problem in problems if problem.code == "jump"}) > len(dataset):
        harmless_codes.append("jump")  # This robot's values are discontinuous.

    def find_fix(problem: DatasetProblem) -> str | None:
        if problem.code == "camera_lag" and not problem.episode:
            return f"camera_lag = {_format_table(lags)}"
        if problem.code == "frozen_camera" and cameras and problem.camera not in cameras:
            is_renamed = isinstance(dataset.config.cameras, dict)
            return f"cameras = {_format_table(cameras) if is_renamed else format_toml(list(cameras))}"
        if problem.episode and problem.code not in harmless_codes and len(dataset) > 1:
            return format_exclusion(dataset, [problem.episode])
        return None

    return [replace(problem, fix=problem.fix or find_fix(problem)) for problem in problems]


def merge_fixes(dataset: Dataset, problems: Iterable[DatasetProblem]) -> list[str]:
    """One line per key that together fix `problems`, except those that would need every episode excluded."""
    lines, names_by_code = dict[str, None](), defaultdict[str, set[str | None]](set)
    for problem in problems:
        if problem.fix and problem.fix.startswith(EXCLUSION_PREFIX):
            names_by_code[problem.code].add(problem.episode)
        elif problem.fix:
            lines[problem.fix] = None
    excluded: set[str | None] = set()
    for names in sorted(names_by_code.values(), key=len):
        if len(excluded | names) < len(dataset):
            excluded |= names
    excluded_names = [metadata.name for metadata in dataset.episode_metadata if metadata.name in excluded]
    return [*lines, format_exclusion(dataset, excluded_names)] if excluded_names else list(lines)


def format_exclusion(dataset: Dataset, names: Iterable[str]) -> str:
    """The line that adds the episodes `names` to data.exclude. Unlike an ID, a name is never ambiguous."""
    return EXCLUSION_PREFIX + format_toml([*dataset.config.exclude, *names])


def _select_working_cameras(
    dataset: Dataset, problems: Iterable[DatasetProblem], lags: dict[str, int]
) -> dict[str, str]:
    """A camera that a setting names is retained, since the config would be invalid without it."""
    frozen = {(problem.camera, problem.episode) for problem in problems if problem.code == "frozen_camera"}
    counts = Counter(camera for camera, _ in frozen)
    settings = (lags, dataset.config.rotate, dataset.config.color_order)
    return {
        name: source
        for name, source in dataset.cameras.items()
        if counts[name] <= MAX_FROZEN_FRACTION * len(dataset)
        or any(isinstance(setting, dict) and name in setting for setting in settings)
    }


def _format_table(table: dict[str, int] | dict[str, str]) -> str:
    return (
        "{ " + ", ".join(f"{format_toml(key)} = {format_toml(value)}" for key, value in table.items()) + " }"
    )
