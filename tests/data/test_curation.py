"""The settings that select, label, trim and shift episodes, and the validation split that results."""

from dataclasses import replace

import numpy as np
import pytest

from acot.checkpoints.manifest import Ancestry
from acot.config import DatasetConfig
from acot.data.dataset import open_dataset
from acot.data.episode_file import write_episode
from acot.data.frame_selection import FrameSelection, compute_frame_selection, select_frames
from acot.data.split import split_episodes
from acot.data.validation import validate_dataset
from acot.errors import AcotError
from acot.types import Episode
from tests.data import bags, layouts, replay_buffers
from tests.data.builders import ARM, prepare_test_data, read_all_images, write_lerobot

IDLE_COUNT, FRAME_COUNT, INTENSITY_STEP = 12, 24, 10


def write_idle_dataset(directory, episode_ids=range(6), first_seed=0):
    """Each episode has an idle start, and each image's intensity identifies its frame."""
    for episode_id in episode_ids:
        rng = np.random.default_rng(first_seed + episode_id)
        steps = rng.uniform(0.05, 0.1, (FRAME_COUNT, 5)) * (np.arange(FRAME_COUNT) >= IDLE_COUNT)[:, None]
        values = steps.cumsum(0).astype(np.float32)
        instructions = [("left", "right")[episode_id % 2]] * FRAME_COUNT
        video = [np.full((16, 16, 3), INTENSITY_STEP * frame, np.uint8) for frame in range(FRAME_COUNT)]
        episode = Episode("", values[:, :3], values[:, 3:], instructions)
        file = directory / f"episode_{episode_id:05d}.h5"
        write_episode(file, replace(ARM, fps=10), episode, dict.fromkeys(ARM.cameras, video))
    return directory


def list_ids(dataset, **labels):
    return [
        metadata.episode_id
        for metadata in dataset.episode_metadata
        if all(getattr(metadata, name) is value for name, value in labels.items())
    ]


def read_image_frames(dataset, index):
    """The stored frame of each image, as one list per camera."""
    return (read_all_images(dataset, index).mean((2, 3, 4)) / INTENSITY_STEP).round().tolist()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_idle_dataset(tmp_path_factory.mktemp("source"), [0, 1, 2, 3, 5, 6])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"episodes": [6, "1-2", 2, "episode_00000.h5"]}, [0, 1, 2, 6]),
        ({"episodes": "[0,3-5]"}, [0, 3, 5]),
        ({"episodes": "[episode_00001.h5, 2-3]", "exclude": 2}, [1, 3]),
        ({"episodes": ["0-3"], "exclude": ["1-2"], "validation_episodes": [2, 6]}, [0, 3, 6]),
        ({"success": {3: True, "2-6": False}}, [0, 1, 3]),
    ],
)
def test_settings_select_episodes_by_id(source, settings, expected):
    assert list_ids(open_dataset(source, settings)) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"episodes": [4]}, "data.episodes: .* has no episode 4"),
        ({"episodes": []}, "data.episodes should be a list"),
        ({"episodes": True}, "data.episodes should be a list"),
        ({"episodes": "0:5"}, 'no episode "0:5". Write IDs and inclusive ranges'),
        ({"exclude": ["3-1"]}, 'reversed. Write "1-3"'),
        ({"validation_episodes": ["0-999999999999"]}, "IDs of .* are 0 to 6"),
        ({"success": {"0-1": True, "1-2": False}}, "episode_00001.h5 is both true and false"),
        ({"success": {"0": "no"}}, "data.success should be a table"),
        ({"camera_lag": {"wirst": 1}}, "no camera 'wirst'. Did you mean 'wrist'"),
        ({"camera_lag": {"wrist": 0.1}}, "data.camera_lag should be a table"),
        ({"camera_lag": {"top": 20}, "action_shift": -4}, "remove 24 frames, but the episode has only 24"),
    ],
)
def test_invalid_settings_raise(source, settings, message):
    with pytest.raises(AcotError, match=message):
        open_dataset(source, settings).read_episode(0)


def test_range_rejects_repeated_ids(tmp_path):
    for name in "ab":
        write_idle_dataset(tmp_path / name, [0])
    with pytest.raises(AcotError, match="ambiguous"):
        open_dataset(tmp_path, {"episodes": ["0-0"]})


def test_instruction_map_replaces_stored_instructions_once(source):
    instruction_map = {" left": "right", "right": "left", "rihgt": "up"}
    dataset = open_dataset(source, {"instruction_map": instruction_map, "instructions": {"2-3": "left"}})
    assert [episode.instruction for episode in dataset] == ["right", "left", "left", "left", "left", "right"]
    assert ['"rihgt"' in problem.message for problem in dataset.find_unused_settings()] == [True]


def test_offsets_and_trimming_keep_modalities_aligned(source):
    stored, rng = open_dataset(source).read_episode(0), np.random.default_rng(0)
    for wrist_lag, top_lag, shift in rng.integers(-2, 3, (8, 3)).tolist():
        for trim_idle in (False, True):
            settings = {"camera_lag": {"hand": wrist_lag, "top": top_lag}, "action_shift": shift}
            settings |= {"cameras": {"hand": "wrist", "top": "top"}, "trim_idle": trim_idle, "episodes": [0]}
            dataset, offsets = open_dataset(source, settings), (0, wrist_lag, top_lag, shift)
            frames = dataset.get_source_frames(0)
            first = frames[0] if trim_idle else -min(offsets)
            assert frames.tolist() == list(range(first, FRAME_COUNT - max(offsets)))
            assert (IDLE_COUNT - 4 < first <= IDLE_COUNT) == trim_idle
            np.testing.assert_array_equal(dataset.read_episode(0).state, stored.state[frames])
            np.testing.assert_array_equal(dataset.read_episode(0).action, stored.action[frames + shift])
            assert read_image_frames(dataset, 0) == [list(frames + wrist_lag), list(frames + top_lag)]


def test_frame_selection_skips_pauses_and_reindexes_subtasks():
    selection, values = FrameSelection([range(1, 3), range(6, 8)], ""), np.zeros((9, 1))
    episode = Episode("", values, values, "abcdefghi", [range(2), range(3, 5), range(2, 9)])
    selected = select_frames(episode, selection.frames, 0)
    assert (selected.instructions, selected.subtasks) == (list("bcgh"), (range(1), range(1, 4)))
    assert list(selection.select_images(range(9), -1)) == [0, 1, 5, 6]
    empty = Episode("", np.zeros((0, 3)), np.zeros((0, 2)), [])
    assert compute_frame_selection(empty, ARM, DatasetConfig(trim_idle=True)).runs == []


@pytest.mark.parametrize(
    "write_dataset",
    [
        lambda root: write_lerobot(root, "v3.0"),
        layouts.write_agibot,
        layouts.write_robomimic,
        layouts.write_rlds,
        replay_buffers.write_push_t,
        bags.write_bags,
    ],
)
def test_settings_apply_in_every_reader(tmp_path, write_dataset):
    write_dataset(path := tmp_path / "data")
    stored = open_dataset(path)
    lags = dict.fromkeys(stored.cameras, 2)
    dataset = open_dataset(path, {"episodes": ["1-1"], "camera_lag": lags, "action_shift": 1})
    assert list_ids(dataset) == [1]
    np.testing.assert_array_equal(dataset.read_episode(0).action, stored.read_episode(1).action[1:-1])
    for camera in lags:
        np.testing.assert_array_equal(dataset[0].images[camera], stored[1].images[camera][2:])


def test_cache_detects_other_lags_with_same_frames(source, tmp_path):
    for lags in ({"wrist": 2, "top": 1}, {"wrist": 1, "top": 2}):
        data = prepare_test_data(source, cache=tmp_path, episodes=[0], camera_lag=lags)
        intensities = data.load_images(np.array([0]))[0, :, 0, 0, 0]
        assert intensities.tolist() == [INTENSITY_STEP * lag for lag in lags.values()]


def split_ids(path, *settings, ancestry=None):
    """The held-out episode IDs of a mix that has `path` once per entry of `settings`, and the warnings."""
    datasets = [open_dataset(path, entry) for entry in settings]
    summaries = [validate_dataset(dataset).episodes for dataset in datasets]
    held_out, warnings = split_episodes(datasets, summaries, 0.3, ancestry or Ancestry())
    return [
        [list_ids(dataset)[episode.index] for episode in episodes if episode.fingerprint in held_out]
        for dataset, episodes in zip(datasets, summaries, strict=True)
    ], warnings


def test_validation_episodes_are_held_out_in_whole_mix(source):
    other = {"episodes": [0, 1, 2], "trim_idle": True}
    assert split_ids(source, {"validation_episodes": ["1-2"]}, other)[0] == [[1, 2], [1, 2]]


def test_trimming_does_not_change_split(source):
    assert split_ids(source, {"trim_idle": True}) == split_ids(source, {})


def test_validation_episode_of_ancestor_is_held_out_with_warning(source):
    ancestry = Ancestry(trained_on=[open_dataset(source).read_episode(1).fingerprint])
    ids, (warning,) = split_ids(source, {"validation_episodes": [1, 2]}, ancestry=ancestry)
    assert ids == [[1, 2]] and "trained on the validation episodes episode_00001.h5" in warning


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"validation_episodes": ["0-6"]}, "none is left to train on"),
        ({"validation_episodes": [1], "exclude": [1]}, "is excluded or failed"),
    ],
)
def test_empty_split_raises(source, settings, message):
    with pytest.raises(AcotError, match=message):
        split_ids(source, settings)
