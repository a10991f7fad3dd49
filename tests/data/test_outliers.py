"""Corrupt values affect neither the statistics nor the targets, and rare commands are preserved."""

from contextlib import closing

import numpy as np
import pytest

from acot.codec.representation import Representation
from acot.config import Config
from acot.data.frames import FrameFile
from acot.data.motion_validation import MotionValidator
from acot.data.outliers import repair_outliers
from acot.data.prepare import prepare_training_data
from acot.types import Dimension, Embodiment, Episode, make_default_names
from tests.codec.test_rotations import write_episodes

EMBODIMENT = Embodiment(
    "", make_default_names("state", 4), tuple(map(Dimension, make_default_names("action", 4))), ("top",), 10
)
JOINT, DELTA, IDLE = 0, 2, 3


def make_episodes(episode_count=12, frame_count=200):
    """Two smooth joints, a noisy delta, and an idle dimension."""
    episodes, rng = [], np.random.default_rng(0)
    for index in range(episode_count):
        joints = [1, -1] + 0.3 * np.sin(np.arange(frame_count)[:, None] / 10 + rng.uniform(0, 6, 2))
        values = np.float32(np.c_[joints, rng.normal(0, 0.02, frame_count), np.zeros(frame_count)])
        episodes.append(Episode(str(index), values, values.copy(), [""] * frame_count))
    return episodes


def repair_episodes(directory, episodes, modality):
    with closing(FrameFile(EMBODIMENT, directory)) as file:
        for episode in episodes:
            file.add(episode)
        problems = repair_outliers(
            file, EMBODIMENT, Representation({JOINT: JOINT}), [episode.name for episode in episodes]
        )
        return np.stack(list(file.read_modality(modality))), problems


@pytest.mark.parametrize("modality", ["state", "action"])
@pytest.mark.parametrize(
    ("dimension", "frames", "value"),
    [
        (JOINT, slice(100, 101), 65.535),
        (JOINT, slice(100, 101), -3),
        (JOINT, slice(100, 102), 0),
        (JOINT, slice(0, 2), -1e30),
        (JOINT, slice(0, 2), 0),
        (JOINT, slice(199, 200), 0),
        (DELTA, slice(50, 56), 65.535),
        (JOINT, slice(192, 200), 65.535),
        (DELTA, slice(50, 52), 5),
        (IDLE, slice(100, 101), 65.535),
    ],
)
def test_repair_outliers_replaces_corrupt_values(tmp_path, modality, dimension, frames, value):
    episodes = make_episodes()
    expected = np.stack([getattr(episode, modality) for episode in episodes])
    for index in (1, 7):
        getattr(episodes[index], modality)[frames, dimension] = value
        source_frame = frames.start - 1 if frames.start else 2
        expected[index, frames, dimension] = expected[index, source_frame, dimension]
    repaired, problems = repair_episodes(tmp_path, episodes, modality)
    np.testing.assert_array_equal(repaired, expected)
    assert [(problem.episode, problem.frame) for problem in problems] == [
        ("1", frames.start),
        ("7", frames.start),
    ]


@pytest.mark.parametrize(
    ("dimension", "episode_count", "values"),
    [
        (IDLE, 1, [1]),
        (IDLE, 1, [100] * 6),
        (IDLE, 12, [255]),
        (IDLE, 3, [255] * 2),
        (DELTA, 2, [0.6]),
        (DELTA, 2, [2] * 3),
        (JOINT, 12, [2] * 3),
        (JOINT, 1, 1 + 8 * np.sin(np.linspace(0, np.pi, 20))),
    ],
)
def test_repair_outliers_preserves_rare_commands(tmp_path, dimension, episode_count, values):
    episodes = make_episodes()
    for episode in episodes[:episode_count]:
        episode.action[100 : 100 + len(values), dimension] = values
    repaired, problems = repair_episodes(tmp_path, episodes, "action")
    np.testing.assert_array_equal(repaired, [episode.action for episode in episodes])
    assert problems == []


def test_repair_outliers_preserves_initial_transient(tmp_path):
    episodes = make_episodes()
    episodes[0].state[:3, JOINT] += [0.5, 0.1, 0.02]
    assert repair_episodes(tmp_path, episodes, "state")[1] == []


def test_repair_outliers_preserves_large_delta_with_state_response(tmp_path):
    episodes = make_episodes()
    episodes[0].action[100, DELTA] = 2
    for episode in episodes:
        episode.state[1:, DELTA] = episode.action[:-1, DELTA].cumsum()
    assert repair_episodes(tmp_path, episodes, "action")[1] == []


def test_motion_validator_does_not_report_corrupt_frame_as_unit_mismatch():
    validator, episodes = MotionValidator(EMBODIMENT), make_episodes()
    episodes[0].state[100] = 65.535
    for episode in episodes:
        validator.add(episode)
    assert not [problem for problem in validator.find_problems() if "units" in problem.message]


def test_prepare_excludes_outliers_from_statistics_unless_disabled(tmp_path):
    episodes = make_episodes(4, 60)
    episodes[0].action[30, JOINT] = episodes[1].state[30, JOINT] = 65.535
    data = {
        "path": write_episodes(tmp_path / "data", EMBODIMENT, episodes),
        "held_out": 0,
        "relative": [JOINT],
    }
    repaired, raw = (
        prepare_training_data(Config(data=data | {"repair_outliers": is_repaired}, model={"image_size": 16}))
        for is_repaired in (True, False)
    )
    for method in ("mean_std", "quantile"):
        assert (
            max(
                statistics.compute_scaling(method)[1][JOINT]
                for statistics in repaired.codec.statistics.values()
            )
            < 0.7
        )
    assert raw.codec.statistics["actions"].max[JOINT] > 60
    assert np.abs(repaired.load_batch(np.arange(240)).actions[..., JOINT]).max() < 4
    assert sum("has the outlier 65.535 at frame 30" in warning for warning in repaired.warnings) == 2
