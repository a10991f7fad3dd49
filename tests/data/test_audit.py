"""The audit finds planted faults, and the config lines that it prints remove them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tomli

from acot.config import DatasetConfig
from acot.data.dataset import Dataset
from acot.data.duplicate_detection import compute_frame_sketch, find_duplicates
from acot.data.episode_file import write_episode
from acot.data.idle_detection import find_idle_frames, find_runs
from acot.data.inspection import inspect_dataset
from acot.data.lag_detection import compute_lag_correlations, find_camera_lags
from acot.data.validation import EpisodeSummary, validate_dataset
from acot.types import Dimension, Embodiment, Episode, EpisodeMetadata, EpisodeSource

ARM = Embodiment("arm", ("x", "y"), (Dimension("x"), Dimension("y")), ("front", "wrist"), fps=10.0)
LENGTH, IMAGE_SIZE = 60, 16


def create_path(seed, length=LENGTH + 1):
    """[length, 2] in about [-1, 1], with a speed that varies irregularly."""
    rng = np.random.default_rng(seed)
    times = np.cumsum(rng.uniform(0.2, 1.8, length))[:, None]
    return np.sin(times * rng.uniform(0.12, 0.2, 2) + rng.uniform(0, 6, 2)).astype(np.float32)


def build_episode(path):
    return Episode("", path[:-1].copy(), path[1:].copy(), ["wave"] * (len(path) - 1))


def render_images(state, camera):
    """A spot at the state's position, on the camera's background color, with sensor noise."""
    x, y = np.meshgrid(*[np.linspace(-1.5, 1.5, IMAGE_SIZE)] * 2)
    spots = 150 * np.exp(-3 * ((x - state[:, :1, None]) ** 2 + (y - state[:, 1:, None]) ** 2))
    return add_noise(spots[..., None] + {"front": (80, 20, 20), "wrist": (20, 20, 80)}[camera])


def add_noise(images):
    return (images + np.random.default_rng(0).integers(-3, 4, images.shape)).astype(np.uint8)


class MemorySource(EpisodeSource):
    """`paths` replaces some episodes' paths. `change(index, episode, images)` modifies each in place."""

    def __init__(self, paths=None, change=None, count=6):
        self.path, self.format, self.embodiment, self.problems = Path("memory"), "memory", ARM, []
        self.columns, self.episodes, self.images = {"state": [], "action": []}, [], []
        self.episode_metadata = [EpisodeMetadata(f"{index}.h5", index) for index in range(count)]
        for index in range(count):
            self.episodes.append(episode := build_episode((paths or {}).get(index, create_path(index))))
            self.images.append({camera: render_images(episode.state, camera) for camera in ARM.cameras})
            if change:
                change(index, episode, self.images[-1])

    def read_episode(self, index):
        return self.episodes[index]

    def iter_frames(self, index, camera):
        return iter(self.images[index][camera])


def open_with_lines(source, lines=()):
    return Dataset(source, DatasetConfig(**tomli.loads("\n".join(lines))), must_exist=True)


def inspect_with_lines(source, lines=()):
    return inspect_dataset(open_with_lines(source, lines))[0]


def get_single_problem(source, lines=()):
    """Assert that there is one problem, and that replacing `lines` with its fix leaves none."""
    result = inspect_with_lines(source, lines)
    (problem,) = result.problems
    assert result.fixes == [problem.fix]
    assert inspect_with_lines(source, result.fixes).problems == []
    return problem


def insert_idle_frames(path, index, count):
    return np.insert(path, index, np.repeat(path[index : index + 1], count, axis=0), axis=0)


def shift_frames(images, lag):
    return images[(np.arange(len(images)) - lag).clip(0, len(images) - 1)]


@pytest.mark.parametrize(
    ("path", "code", "frames"),
    [
        (create_path(9)[:8], "short_episode", (0, 6)),
        (create_path(1), "duplicate_episode", (0, 59)),
        (create_path(1)[7:50], "duplicate_episode", (0, 41)),
        (insert_idle_frames(create_path(9), 0, 30), "idle", (0, 28)),
        (insert_idle_frames(create_path(9), 20, 30), "idle", (25, 48)),
        (insert_idle_frames(create_path(9), LENGTH, 30), "idle", (65, 89)),
    ],
)
def test_audit_locates_and_fixes_episode_problem(path, code, frames):
    problem = get_single_problem(MemorySource({4: path}))
    assert (problem.code, problem.episode, problem.frame, problem.last_frame) == (code, "4.h5", *frames)


def test_audit_excludes_motionless_episode():
    path = create_path(0)[:1] + np.random.default_rng(0).normal(0, 1e-4, (LENGTH, 2)).astype(np.float32)
    problem = get_single_problem(MemorySource({2: path}))
    assert (problem.code, problem.fix) == ("idle", 'exclude = ["2.h5"]')


@pytest.mark.parametrize(("start", "stop"), [(0, 15), (20, 32), (30, LENGTH), (0, LENGTH)])
def test_audit_locates_frozen_camera_under_noise(start, stop):
    def freeze_camera(index, episode, images):
        if index == 3:
            state = episode.state.copy()
            state[start:stop] = state[start]
            images["wrist"] = render_images(state, "wrist")

    problem = get_single_problem(MemorySource(change=freeze_camera))
    assert (problem.code, problem.episode, problem.camera) == ("frozen_camera", "3.h5", "wrist")
    assert (problem.frame, problem.last_frame) == pytest.approx((start, stop - 1), abs=1)


def test_audit_omits_camera_that_is_always_frozen():
    def freeze_camera(index, episode, images):
        images["wrist"] = render_images(episode.state * 0, "wrist")

    result = inspect_with_lines(source := MemorySource(change=freeze_camera, count=3))
    assert (len(result.problems), result.fixes) == (3, ['cameras = ["front"]'])
    assert inspect_with_lines(source, result.fixes).problems == []


def test_audit_accepts_camera_that_sees_only_one_arm():
    """x and y move in turn, and the wrist camera shows only x."""
    paths = {index: create_path(index) for index in range(6)}
    for path in paths.values():
        path[:30, 1], path[30:, 0] = path[30, 1], path[30, 0]

    def remove_second_arm(index, episode, images):
        images["wrist"] = render_images(episode.state * (1, 0), "wrist")

    assert inspect_with_lines(MemorySource(paths, remove_second_arm)).problems == []


def test_audit_finds_swapped_cameras_and_extends_exclusions():
    def swap_cameras(index, episode, images):
        if index == 1:
            images["front"], images["wrist"] = images["wrist"], images["front"]

    problem = get_single_problem(MemorySource(change=swap_cameras), ["exclude = [5]"])
    assert (problem.code, problem.fix) == ("swapped_cameras", 'exclude = [5, "1.h5"]')


@pytest.mark.parametrize(("lag", "configured_lag"), [(1, 0), (6, 0), (-2, 0), (4, 1)])
def test_audit_measures_camera_lag(lag, configured_lag):
    def add_camera_lag(index, episode, images):
        images["wrist"] = shift_frames(images["wrist"], lag)

    source = MemorySource(change=add_camera_lag, count=3)
    problem = get_single_problem(source, [f"camera_lag = {{ wrist = {configured_lag} }}"])
    assert (problem.code, problem.episode, problem.lag) == ("camera_lag", None, lag - configured_lag)
    assert problem.fix == f'camera_lag = {{ "wrist" = {lag} }}'


def test_audit_separates_camera_lag_from_freeze_after_idle_start():
    def add_camera_lag(index, episode, images):
        images["wrist"] = shift_frames(images["wrist"], 4)

    paths = {index: insert_idle_frames(create_path(index), 0, 30 * (index < 2)) for index in range(4)}
    result = inspect_with_lines(source := MemorySource(paths, add_camera_lag, count=4))
    assert result.fixes == ["trim_idle = true", 'camera_lag = { "wrist" = 4 }']
    assert inspect_with_lines(source, result.fixes).problems == []


def test_audit_finds_camera_lag_in_one_episode():
    def add_camera_lag(index, episode, images):
        images["front"] = shift_frames(images["front"], 3 * (index == 2))

    problem = get_single_problem(MemorySource(change=add_camera_lag))
    assert (problem.code, problem.episode, problem.camera, problem.lag) == ("camera_lag", "2.h5", "front", 3)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("dataset_lag", [0, 2])
def test_short_episode_lag_is_found_if_camera_shows_few_joints(seed, dataset_lag):
    rng, episodes = np.random.default_rng(seed), {}
    for index in range(12):
        steps = rng.standard_normal((30, 6))
        motion = shift_frames(np.abs(steps[1:, :2]).sum(1), dataset_lag + 3 * (index == 5))
        episodes[str(index)] = compute_lag_correlations(motion, steps.cumsum(0), 10)
    lags = {problem.episode: problem.lag for problem in find_camera_lags("front", episodes, 10)}
    assert lags == {"5": dataset_lag + 3} | ({None: dataset_lag} if dataset_lag else {})


@pytest.mark.parametrize(
    ("indices", "delay", "fix"),
    [(range(3), 0, "action_shift = 1"), (range(3), 1, "action_shift = 2"), ([1], 0, 'exclude = ["1.h5"]')],
)
def test_validation_finds_actions_that_copy_state(indices, delay, fix):
    def copy_state(index, episode, images):
        if index in indices:
            episode.action[:] = shift_frames(episode.state, delay)[:, ::-1]

    problem = get_single_problem(source := MemorySource(change=copy_state, count=3))
    assert (problem.code, problem.fix) == ("action_equals_state", fix)
    assert [other.message for other in validate_dataset(open_with_lines(source)).problems] == [
        problem.message
    ]


@pytest.mark.parametrize("seed", range(20))
def test_idle_detection_is_idempotent_and_independent_of_units(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(30, 60, 3)
    path = create_path(seed)
    for index, count in zip((LENGTH, 30, 0), counts, strict=True):
        path = insert_idle_frames(path, index, count)
    path = (path + rng.normal(0, 1e-3, path.shape)).round(3) * 10.0 ** rng.integers(-2, 3, 2)
    episode = build_episode(path)
    is_idle = find_idle_frames(episode, ARM)
    assert len(find_runs(is_idle)) == 3
    assert counts.sum() - 15 <= is_idle.sum() <= counts.sum()
    trimmed = replace(episode, state=episode.state[~is_idle], action=episode.action[~is_idle])
    assert not find_idle_frames(trimmed, ARM).any()


def test_idle_detection_retains_slow_gripper_motion():
    embodiment = replace(ARM, state_names=("x", "gripper"))
    path = insert_idle_frames(create_path(0), 30, 40) * (100, 0)
    path[30:, 1] = np.linspace(0, 0.07, len(path) - 30)
    assert not find_idle_frames(build_episode(path), embodiment).any()


@pytest.mark.parametrize("path", [np.zeros((1, 2)), np.ones((50, 2)), np.full((50, 2), np.nan)])
def test_idle_detection_never_removes_whole_episode(path):
    assert not find_idle_frames(build_episode(path), ARM).any()


@pytest.mark.parametrize(("count", "state_scale"), [(6, 1), (3, 0)])
def test_equal_actions_in_different_scenes_are_not_duplicates(count, state_scale):
    def change_scene(index, episode, images):
        episode.state[:] *= state_scale
        images["front"][:, :4, :4] = 40 * max(index, 1)

    source = MemorySource(dict.fromkeys(range(count), create_path(0)), change_scene, count)
    problems = inspect_with_lines(source).problems
    assert [problem.episode for problem in problems if problem.code == "duplicate_episode"] == ["1.h5"]


def test_duplicate_detection_accepts_shared_approach():
    episodes = [build_episode(np.vstack([create_path(0)[:30], create_path(seed)[30:]])) for seed in range(50)]
    summaries = [EpisodeSummary(0, "", LENGTH, episode.fingerprint, ()) for episode in episodes]
    assert not list(find_duplicates(summaries, list(map(compute_frame_sketch, episodes))))


def test_inspect_prints_bounded_report_with_merged_fixes(cli, tmp_path):
    paths = {index: create_path(index % 2, 21) for index in range(24)}
    paths[24] = insert_idle_frames(create_path(9, 21), 0, 20)
    source, directory = MemorySource(paths, count=25), tmp_path / "data"
    for metadata, episode, images in zip(
        source.episode_metadata, source.episodes, source.images, strict=True
    ):
        write_episode(directory / metadata.name, ARM, episode, images)
    (directory / "25.h5").write_text("corrupt")
    lines = cli("data", "inspect", directory).out.splitlines()
    assert len(lines) < 55 and "duplicate_episode (22 episodes)" in lines
    document = cli("data", "inspect", directory, "--json").json()
    assert document["fixes"] == lines[-2:]
    rows = document["episode_table"]
    assert [(row["frames"], row["idle_frames"], row["problems"]) for row in rows[-3:]] == [
        (20, 0, ["duplicate_episode"]),
        (40, 19, ["idle"]),
        (None, 0, ["unreadable_episode"]),
    ]
    (tmp_path / "fixed.toml").write_text("\n".join(["[data]", *lines[-2:]]))
    fixed = cli("data", "inspect", directory, "--json", "--config", tmp_path / "fixed.toml").json()
    assert (fixed["episodes"], fixed["problems"]) == (3, [])


def test_inspect_decodes_each_camera_once(monkeypatch):
    dataset, calls, thumbnails = open_with_lines(MemorySource(count=2)), [], {}
    iter_frames = dataset.source.iter_frames
    monkeypatch.setattr(dataset.source, "iter_frames", lambda *key: calls.append(key) or iter_frames(*key))
    inspect_dataset(dataset, on_thumbnails=thumbnails.__setitem__)
    assert calls == [(index, camera) for index in range(2) for camera in ARM.cameras]
    np.testing.assert_array_equal(thumbnails[1]["wrist"], dataset[1].images["wrist"][LENGTH // 2])
