"""Records demonstrations with a suite's scripted expert."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from acot.compatibility import find_mismatches
from acot.compatibility.signature import Signature
from acot.control.write_ahead_log import recover_episodes
from acot.data.dataset import open_dataset
from acot.data.episode_file import read_provenance
from acot.envs.episode_runner import EPISODE_ID_KEY, save_demonstration
from acot.envs.messages import EpisodeJob, RecordingResult, WorkerFailure
from acot.envs.pool import DEFAULT_POOL_CONFIG, PoolConfig, SimulatorPool, format_failure
from acot.envs.protocol import Scene, SceneSplit, Task
from acot.envs.schedule import SceneFactory, filter_available_tasks, select_tasks
from acot.errors import AcotError, ConfigError, DatasetError
from acot.types import Embodiment, ProgressCallback, ignore_progress
from acot.utils.filesystem import lock_directory, remove_temporary_directories


def get_episode_path(directory: Path, file_index: int) -> Path:
    return directory / f"episode_{file_index:05d}.h5"


@contextmanager
def lock_recording_directory(directory: Path) -> Iterator[int]:
    """Lock `directory`, and yield the index after that of its last episode file."""
    with lock_directory(directory, "recording"):
        remove_temporary_directories(directory)
        recover_episodes(directory)
        yield max(_list_episode_files(directory, "h5|hdf5|mp4"), default=-1) + 1


def validate_same_embodiment(directory: Path, current: Embodiment, source: str) -> None:
    """Episodes with different cameras, units or fps cannot be trained on as one dataset."""
    for _, path in sorted(_list_episode_files(directory, "h5").items(), reverse=True):
        try:
            recorded = open_dataset(path).embodiment
        except DatasetError:  # A corrupt file must not prevent recording.
            continue
        new_cameras = [
            f"the camera '{name}' is new" for name in current.cameras if name not in recorded.cameras
        ]
        if mismatches := [*map(str, find_mismatches(Signature(recorded), Signature(current))), *new_cameras]:
            raise ConfigError(
                f"{path} was recorded with different settings. In {source}, {'; '.join(mismatches)}. "
                "Record into another directory."
            )
        return


def _list_episode_files(directory: Path, extension_pattern: str) -> dict[int, Path]:
    """Maps the index in each file's name to its path."""
    pattern = re.compile(rf"episode_(\d+)\.({extension_pattern})", re.IGNORECASE)
    return {int(match[1]): path for path in directory.glob("*") if (match := pattern.fullmatch(path.name))}


def record_demonstrations(
    suite: str,
    tasks: Sequence[str],
    directory: Path,
    file_indices: Sequence[int],
    seed: int,
    progress: ProgressCallback = ignore_progress,
    pool_config: PoolConfig = DEFAULT_POOL_CONFIG,
) -> int:
    """`record_with_pool` in a new pool. `tasks` has the syntax of `--task`."""
    with SimulatorPool(suite, pool_config) as pool:
        selected_tasks = select_tasks(pool.metadata.tasks, tasks)
        return record_with_pool(pool, selected_tasks, directory, file_indices, seed, progress)


def record_with_pool(
    pool: SimulatorPool,
    tasks: Sequence[Task],
    directory: Path,
    file_indices: Sequence[int],
    seed: int,
    progress: ProgressCallback,
) -> int:
    """Write a successful episode for each of `file_indices`, and return the number of discarded attempts."""
    validate_same_embodiment(directory, pool.metadata.embodiment, "this suite")
    factory = SceneFactory(pool.metadata.tasks, seed, SceneSplit.DEMONSTRATION)
    index_by_scene = _assign_scenes(factory, filter_available_tasks(tasks), directory, file_indices)

    def create_job(scene: Scene) -> EpisodeJob:
        # Workers encode and write their own episodes, except in a --python environment, which may lack h5py.
        output_path = (
            "" if pool.config.python else str(get_episode_path(directory.absolute(), index_by_scene[scene]))
        )
        return EpisodeJob(scene, "record", output_path)

    failed_attempt_count = 0
    for completed_count, (attempt, result) in enumerate(
        pool.run_jobs(list(map(create_job, index_by_scene))), 1
    ):
        scene = attempt.job.scene
        if isinstance(result, WorkerFailure):
            raise AcotError(
                f"The simulator failed twice in the task '{scene.task}', so recording stopped after "
                f"{completed_count - 1} episodes. {format_failure(result)}"
            )
        assert isinstance(result, RecordingResult)
        if not attempt.job.output_path:
            path = get_episode_path(directory, index_by_scene[scene])
            save_demonstration(path, result.embodiment, result.ticks, scene)
        failed_attempt_count += result.failed_attempt_count
        progress("Recording", completed_count, len(file_indices), "")
    return failed_attempt_count


def _assign_scenes(
    factory: SceneFactory, tasks: Sequence[Task], directory: Path, file_indices: Sequence[int]
) -> dict[Scene, int]:
    """Map each new scene to its file index, cycling through `tasks`.

    Each task continues after its episodes in the preceding files of `directory`, so no scene is repeated.
    """
    existing_files, new_indices = _list_episode_files(directory, "h5|hdf5"), set(file_indices)
    next_repeat_indices: Counter[str] = Counter()
    scenes = {}
    for file_index in sorted(existing_files.keys() | new_indices):
        if file_index in new_indices:
            task = tasks[file_index % len(tasks)]
            repeat_index = next_repeat_indices[task.name]
            scenes[factory.create_scene(task.name, repeat_index)] = file_index
        else:
            task, repeat_index = factory.decode_episode_id(
                _read_episode_id(existing_files[file_index], file_index)
            )
        next_repeat_indices[task.name] = max(next_repeat_indices[task.name], repeat_index + 1)
    return scenes


def _read_episode_id(path: Path, file_index: int) -> int:
    """Return the stored episode id. A file without one was seeded with its `file_index`."""
    with suppress(AcotError, ValueError, TypeError):  # A corrupt file must not prevent recording.
        return int(read_provenance(path).get(EPISODE_ID_KEY, file_index))
    return file_index
