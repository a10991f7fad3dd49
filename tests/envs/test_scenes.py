"""A scene depends only on the seed, its task and its index in that task."""

from dataclasses import replace

import h5py
import numpy as np
import pytest

from acot.data.episode_file import ACTION_KEY, PROVENANCE_KEY, read_provenance
from acot.envs.pick import TASKS
from acot.envs.protocol import SceneSplit, Task
from acot.envs.record import get_episode_path, lock_recording_directory, record_demonstrations
from acot.envs.schedule import schedule_episodes, schedule_replay


def read_actions(directory, file_index):
    with h5py.File(get_episode_path(directory, file_index)) as file:
        return file[ACTION_KEY][()]


@pytest.mark.parametrize("seed", range(10))
def test_schedule_is_independent_of_task_selection(seed):
    rng = np.random.default_rng(seed)
    suite_tasks = [Task(f"t{index}", int(rng.integers(1, 6)), True, {"g": "g"}) for index in range(7)]
    all_scenes = schedule_episodes(suite_tasks, suite_tasks, None, seed, SceneSplit.EVALUATION)
    suite_tasks[0] = replace(suite_tasks[0], unavailable_reason="no assets")
    selected = [suite_tasks[index] for index in rng.permutation(7)[:4]]
    scenes = schedule_episodes(suite_tasks, selected, int(rng.integers(1, 4)), seed, SceneSplit.EVALUATION)
    assert set(scenes) <= set(all_scenes) and len({scene.seed for scene in all_scenes}) == len(all_scenes)
    assert schedule_replay(suite_tasks, [scene.episode_id for scene in scenes], seed)[1] == scenes


def test_schedule_seeds_full_task_list_by_position():
    """The published results were measured on these seeds."""
    tasks = [Task(name) for name in TASKS]
    scenes = schedule_episodes(tasks, tasks, 60, 7, SceneSplit.EVALUATION)
    assert [(scene.task, scene.seed) for scene in scenes] == [
        (TASKS[index % 24], (2, 7, index)) for index in range(60)
    ]


def test_record_continues_each_task_without_repeating_scenes(demonstrations, tmp_path):
    record_demonstrations("pick", [TASKS[5]], tmp_path, range(2), seed=0)
    record_demonstrations("pick", [TASKS[3], TASKS[5]], tmp_path, range(2, 4), seed=0)
    episode_ids = [read_provenance(get_episode_path(tmp_path, index))["episode_id"] for index in range(4)]
    assert episode_ids == [5, 29, 3, 53]
    np.testing.assert_array_equal(read_actions(tmp_path, 0), read_actions(demonstrations, 5))
    np.testing.assert_array_equal(read_actions(tmp_path, 2), read_actions(demonstrations, 3))


def test_record_skips_scenes_of_files_without_episode_id(tmp_path):
    record_demonstrations("pick", [TASKS[0]], tmp_path, [0], seed=0)
    with h5py.File(get_episode_path(tmp_path, 0), "r+") as file:
        del file.attrs[PROVENANCE_KEY]
    get_episode_path(tmp_path, 24).write_bytes(b"corrupt")
    (tmp_path / "episode_00030.mp4").touch()
    with lock_recording_directory(tmp_path) as file_index:
        record_demonstrations("pick", [TASKS[0]], tmp_path, [file_index], seed=0)
    assert read_provenance(get_episode_path(tmp_path, 31)) == {"episode_id": 48}
