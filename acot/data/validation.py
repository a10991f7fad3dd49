"""Validating a dataset before training. `inspect`, `prepare`, `train` and `convert` run the same checks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from acot.data.dataset import Dataset
from acot.data.fixes import format_exclusion
from acot.data.motion_validation import MotionValidator
from acot.data.state_copy_detection import find_required_shift, find_state_copies
from acot.errors import AcotError, DatasetError, format_truncated_list
from acot.types import DatasetProblem, Embodiment, Episode, ProgressCallback, ignore_progress

MAX_MESSAGE_LINES = 5
MAX_SUGGESTED_EXCLUSIONS = 50  # With more invalid episodes, excluding them is not a useful fix.


@dataclass(frozen=True)
class EpisodeSummary:
    """The properties of a readable episode that are retained after validation."""

    index: int
    name: str
    length: int
    fingerprint: str
    instructions: tuple[str, ...]  # Deduplicated


@dataclass
class ValidationReport:
    episodes: list[EpisodeSummary]
    problems: list[DatasetProblem]


class DatasetValidator:
    """Runs the checks that decode no image, one episode at a time."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.episodes: list[EpisodeSummary] = []  # The readable ones
        self._problems = list(dataset.problems)
        self._motion_validator = MotionValidator(dataset.embodiment)
        self._required_shifts: list[tuple[str, int, int]] = []

    def add_unreadable_episode(self, index: int, error: AcotError) -> None:
        name = self.dataset.episode_metadata[index].name
        self._problems.append(DatasetProblem("error", str(error), name, code="unreadable_episode"))

    def add_episode(self, index: int, episode: Episode) -> bool:
        """Return whether the episode's values are valid."""
        instructions = tuple(dict.fromkeys(episode.instructions))
        self.episodes.append(
            EpisodeSummary(index, episode.name, len(episode), episode.fingerprint, instructions)
        )
        if errors := _find_invalid_values(episode, self.dataset.embodiment):
            self._problems += errors
            return False
        self._motion_validator.add(episode)
        if (shift := find_required_shift(episode, self.dataset.embodiment)) is not None:
            self._required_shifts.append((episode.name, len(episode), shift))
        return True

    def build_report(self) -> ValidationReport:
        problems = [
            *self._problems,
            *self.dataset.find_unused_settings(),
            *_find_missing_instructions(self.episodes),
            *self._motion_validator.find_problems(),
            *find_state_copies(self.dataset, self._required_shifts),
        ]
        return ValidationReport(self.episodes, problems)


def validate_dataset(
    dataset: Dataset,
    progress: ProgressCallback = ignore_progress,
    on_episode: Callable[[Episode], None] = lambda _: None,
) -> ValidationReport:
    """Run a `DatasetValidator` on every episode. Pass valid episodes to `on_episode`."""
    validator = DatasetValidator(dataset)
    for index in range(len(dataset)):
        try:
            episode = dataset.read_episode(index)
        except AcotError as error:
            validator.add_unreadable_episode(index, error)
        else:
            if validator.add_episode(index, episode):
                on_episode(episode)
        progress("Reading episodes", index + 1, len(dataset), "")
    return validator.build_report()


def raise_on_errors(dataset: Dataset, problems: Sequence[DatasetProblem]) -> None:
    if not (errors := [problem for problem in problems if problem.severity == "error"]):
        return
    heading = f"{dataset.path}: the dataset cannot be used."
    raise DatasetError(
        "\n  ".join([heading, *summarize_problems(errors), *suggest_exclusions(dataset, errors)])
    )


def summarize_problems(
    problems: Iterable[DatasetProblem], max_line_count: int = MAX_MESSAGE_LINES
) -> list[str]:
    """`format_problems`, truncated to `max_line_count` lines plus a count of the remaining ones."""
    lines = format_problems(problems)
    if len(lines) > max_line_count:
        lines[max_line_count:] = [
            f"and {len(lines) - max_line_count} more. `acot data inspect --json` lists them all."
        ]
    return lines


def format_problems(problems: Iterable[DatasetProblem]) -> list[str]:
    """One line per distinct message, with the episodes that have it."""
    by_message = defaultdict(list)
    for problem in problems:
        by_message[problem.message].append(problem)
    return [
        f"{format_truncated_list([str(problem.episode) for problem in group])}: {message}"
        if len(group) > 1
        else str(group[0])
        for message, group in by_message.items()
    ]


def suggest_exclusions(dataset: Dataset, problems: Iterable[DatasetProblem]) -> list[str]:
    """Suggest a data.exclude that omits the invalid episodes, unless no episode would remain."""
    invalid_names = list(
        dict.fromkeys(
            problem.episode for problem in problems if problem.severity == "error" and problem.episode
        )
    )
    if not 0 < len(invalid_names) < min(len(dataset), MAX_SUGGESTED_EXCLUSIONS + 1):
        return []
    line = format_exclusion(dataset, invalid_names)
    return [f"To skip the invalid episodes, set this under [data]: {line}"]


def has_text(text: str) -> bool:
    return any(map(str.isalnum, text))


def _find_invalid_values(episode: Episode, embodiment: Embodiment) -> list[DatasetProblem]:
    if not len(episode):
        return [DatasetProblem("error", "the episode has no frames.", episode.name, code="empty_episode")]
    problems = []
    for modality, names, values in (
        ("state", embodiment.state_names, episode.state),
        ("action", embodiment.action_names, episode.action),
    ):
        frames, columns = np.nonzero(~np.isfinite(values))
        if len(frames):
            kind = "NaN" if np.isnan(values[frames[0], columns[0]]) else "infinite"
            count_note = f" ({len(frames)} values are not finite)" if len(frames) > 1 else ""
            cause = f"{modality} '{names[columns[0]]}' is {kind} at frame {frames[0]}{count_note}."
            problems.append(
                DatasetProblem("error", cause, episode.name, int(frames[0]), "not_finite", int(frames[-1]))
            )
    return problems


def _find_missing_instructions(episodes: Sequence[EpisodeSummary]) -> list[DatasetProblem]:
    names = [episode.name for episode in episodes if not all(map(has_text, episode.instructions))]
    if not names:
        return []
    location = "every episode" if len(names) == len(episodes) else format_truncated_list(names)
    hint = "Set data.instruction or data.instructions in the config, or pass --instruction."
    message = f"the instruction is missing or blank in {location}. {hint}"
    return [DatasetProblem("warning", message, code="missing_instruction")]
