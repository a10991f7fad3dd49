"""Selects a suite's tasks, and assigns a scene to each episode."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from acot.envs.protocol import Scene, SceneSplit, Task
from acot.errors import ConfigError, suggest_choice

DEFAULT_EPISODE_COUNT = 200  # For suites that specify none
MAX_LISTED_TASKS = 40  # In an error message


def select_tasks(tasks: Sequence[Task], selectors: Sequence[str]) -> list[Task]:
    """Resolve task names, indices and group names, which may be comma-separated. Empty selects all tasks.

    Groups of one type are combined by union, and different types by intersection. The result may contain
    unavailable tasks, but at least one is available.
    """
    tasks_by_key = {_normalize_name(task.name): task for task in tasks}
    tasks_by_key |= {str(index): task for index, task in enumerate(tasks)}
    groups = {group: _normalize_name(group[1]) for task in tasks for group in task.groups.items()}
    selected: list[Task] = []
    group_filters: dict[str, set[str]] = defaultdict(set)
    for selector in selectors:
        if not selector.replace(",", "").strip():
            raise ConfigError(
                f"The task '{selector}' is empty. Pass a name, an index or a group, or omit the option."
            )
        terms = [selector] if _normalize_name(selector) in tasks_by_key else selector.split(",")
        for term in filter(None, map(str.strip, terms)):
            key = _normalize_name(term)
            exact_matches = [group for group, name in groups.items() if key == name]
            matches = exact_matches or [group for group, name in groups.items() if f" {key} " in f" {name} "]
            if not exact_matches and (task := tasks_by_key.get(key)):
                _validate_available([task])
                selected.append(task)
            elif len(matches) == 1 and not term.isdecimal():
                group_type, group_name = matches[0]
                group_filters[group_type].add(group_name)
            else:
                hint = _suggest_task(term, tasks, [group_name for _, group_name in groups])
                raise ConfigError(f"The suite has no task '{term}'. {hint}")
    if group_filters or not selected:
        group_tasks = [
            task
            for task in tasks
            if all(task.groups.get(group_type) in names for group_type, names in group_filters.items())
        ]
        if not group_tasks:
            raise ConfigError("No task is in all selected groups. Groups of different types are intersected.")
        _validate_available(group_tasks)
        selected += group_tasks
    # A repeated task gets proportionally more episodes, unless the benchmark specifies its episode count.
    return list({task.name: task for task in selected}.values()) if selected[0].episode_count else selected


def filter_available_tasks(tasks: Sequence[Task]) -> list[Task]:
    return [task for task in tasks if not task.unavailable_reason]


class SceneFactory:
    """Maps a task and a repeat index to a scene, independently of which tasks are selected.

    The episode id, which seeds the scene and the policy's noise, is `repeat_index * task_count + task_index`
    over all of `suite_tasks`, including the unavailable ones.
    """

    def __init__(self, suite_tasks: Sequence[Task], seed: int, split: SceneSplit) -> None:
        self.suite_tasks, self.seed, self.split = suite_tasks, seed, split
        self._task_indices = {task.name: index for index, task in enumerate(suite_tasks)}

    def create_scene(self, task_name: str, repeat_index: int) -> Scene:
        episode_id = repeat_index * len(self.suite_tasks) + self._task_indices[task_name]
        return Scene(task_name, (self.split, self.seed, episode_id), repeat_index)

    def decode_episode_id(self, episode_id: int) -> tuple[Task, int]:
        """Return the task and the repeat index."""
        repeat_index, task_index = divmod(episode_id, len(self.suite_tasks))
        return self.suite_tasks[task_index], repeat_index


def schedule_replay(
    suite_tasks: Sequence[Task], episode_ids: Sequence[int], seed: int
) -> tuple[list[Task], list[Scene]]:
    """Return the distinct tasks and scenes of the evaluation episodes with these ids."""
    factory = SceneFactory(suite_tasks, seed, SceneSplit.EVALUATION)
    tasks, scenes = {}, []
    for episode_id in dict.fromkeys(episode_ids):
        task, repeat_index = factory.decode_episode_id(episode_id)
        _validate_available([task])
        if task.has_fixed_initial_states and repeat_index >= (task.episode_count or 0):
            raise ConfigError(
                f"--replay {episode_id} is initial state {repeat_index} of '{task.name}', but that task "
                f"has only {task.episode_count}. Use an episode id from an evaluation of this suite."
            )
        tasks[task.name] = task
        scenes.append(factory.create_scene(task.name, repeat_index))
    return list(tasks.values()), scenes


def schedule_episodes(
    suite_tasks: Sequence[Task],
    tasks: Sequence[Task],
    episode_count: int | None,
    seed: int,
    split: SceneSplit,
) -> list[Scene]:
    """Assign episodes to `tasks` round-robin. A task is skipped once it has its benchmark's episode count."""
    factory = SceneFactory(suite_tasks, seed, split)
    tasks = filter_available_tasks(tasks)
    benchmark_count = sum(task.episode_count or 0 for task in tasks)
    episode_count = episode_count or benchmark_count or DEFAULT_EPISODE_COUNT
    is_limited = split == SceneSplit.EVALUATION and any(task.has_fixed_initial_states for task in tasks)
    if is_limited and episode_count > benchmark_count:
        raise ConfigError(
            f"--episodes is {episode_count}, but these tasks have only {benchmark_count} fixed initial "
            "states. Lower or omit --episodes."
        )
    scenes: list[Scene] = []
    scheduled_counts: Counter[str] = Counter()
    while remaining_count := episode_count - len(scenes):
        unfinished = [task for task in tasks if scheduled_counts[task.name] < (task.episode_count or 0)]
        round_tasks = unfinished or list(tasks)
        if remaining_count < len(round_tasks):
            round_tasks = _sample_stratified(round_tasks, remaining_count, seed)
        for task in round_tasks:
            scenes.append(factory.create_scene(task.name, scheduled_counts[task.name]))
            scheduled_counts[task.name] += 1
    return scenes


def _sample_stratified(tasks: list[Task], count: int, seed: int) -> list[Task]:
    """Systematic sampling from the tasks sorted by group, so each group is represented proportionally."""
    if not any(task.groups for task in tasks):
        return tasks[:count]
    rng = np.random.default_rng(seed)
    sorted_indices = sorted(
        rng.permutation(len(tasks)), key=lambda index: tuple(tasks[index].groups.values())
    )
    offset = int(rng.integers(len(tasks)))
    sampled_indices = (sorted_indices[(offset + draw * len(tasks)) // count] for draw in range(count))
    return [tasks[index] for index in sorted(sampled_indices)]


def _normalize_name(name: str) -> str:
    return " ".join(re.sub(r"(?<=\w)[_-]", " ", name).lower().split())


def _suggest_task(term: str, tasks: Sequence[Task], group_names: list[str]) -> str:
    index_hint = f"Task indices range from 0 to {len(tasks) - 1}."
    task_names = [task.name for task in tasks] if len(tasks) <= MAX_LISTED_TASKS else []
    if term.lstrip("-").isdecimal() or not (group_names or task_names):
        return index_hint
    return suggest_choice(term, group_names + task_names) + ("" if task_names else f" {index_hint}")


def _validate_available(tasks: Sequence[Task]) -> None:
    if not filter_available_tasks(tasks):
        message_prefix = f"The task '{tasks[0].name}' is" if len(tasks) == 1 else "All selected tasks are"
        raise ConfigError(f"{message_prefix} unavailable: {tasks[0].unavailable_reason.rstrip('.')}.")
