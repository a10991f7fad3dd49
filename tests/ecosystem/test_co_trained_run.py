"""Training, evaluating, fine-tuning and exporting one policy for several embodiments."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import acot
from acot.checkpoints.manifest import find_checkpoint, read_manifest
from acot.errors import AcotError
from acot.types import Dimension
from tests.data.builders import ARM, write_acot_dataset
from tests.training.co_training import (
    EMBODIMENTS,
    GANTRY,
    SLOW,
    TOP_ONLY,
    build_config,
    create_observation,
    write_dataset,
    write_datasets,
)
from tests.training.runs import read_checkpoint_tensors


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_datasets(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def run(paths, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    acot.train(build_config(paths.values(), directory))
    return directory


def test_evaluation_selects_the_datasets_embodiment(run, paths, tmp_path):
    result = acot.evaluate(run, data=paths[GANTRY])
    assert result.checkpoint.endswith(f"#{GANTRY}")
    assert result.held_out
    new_data = write_dataset(tmp_path / "new", EMBODIMENTS[TOP_ONLY])
    assert acot.evaluate(run, data=new_data, episodes=1).checkpoint.endswith(f"#{TOP_ONLY}")
    with pytest.raises(AcotError, match="no camera 'wrist'"):
        acot.evaluate(run, data=write_dataset(tmp_path / "typo", replace(ARM, cameras=("top", "wirst"))))


def test_viz_ref_selects_the_datasets_embodiment(run, paths, cli):
    result = cli("viz-ref", run, paths[GANTRY], "--json")
    assert result.code == 0, result.err
    assert result.json()["held_out"]


def test_resumed_run_is_identical(run, paths, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    shutil.copytree(find_checkpoint(f"{run}@1"), tmp_path / "checkpoints/step-0000001")
    shutil.copy(run / "settings.json", tmp_path)
    acot.train(build_config(paths.values(), tmp_path), resume=True)
    torch.testing.assert_close(
        read_checkpoint_tensors(tmp_path), read_checkpoint_tensors(run), rtol=0, atol=0
    )
    actual, expected = (read_manifest(find_checkpoint(str(path))) for path in (tmp_path, run))
    assert actual.embodiments == expected.embodiments


def test_fine_tune_starts_from_the_matching_embodiments_plans(run, paths, tmp_path):
    new_robot = replace(ARM, robot="long", state_names=(*ARM.state_names, "x", "y"), cameras=("a", "b"))
    mix = [write_dataset(tmp_path / "data", new_robot), paths[SLOW], paths[GANTRY]]
    acot.train(build_config(mix, tmp_path / "run", start=run, steps=1, learning_rate=1e-12))
    for parent_name, name in ((SLOW, "arm"), (GANTRY, GANTRY)):
        observation = create_observation(EMBODIMENTS[parent_name])
        actual, expected = (
            acot.load(tmp_path / "run", embodiment=name),
            acot.load(run, embodiment=parent_name),
        )
        np.testing.assert_allclose(
            actual.plan(observation).actions, expected.plan(observation).actions, atol=1e-3
        )


def test_export_keeps_all_embodiments_or_the_named_one(run, cli):
    assert cli("export", run, "all").code == cli("export", f"{run}#{GANTRY}", "one").code == 0
    observation = create_observation(EMBODIMENTS[GANTRY])
    expected = acot.load(run, embodiment=GANTRY).plan(observation).actions
    for name in (f"all#{GANTRY}", "one"):
        np.testing.assert_allclose(acot.load(name).plan(observation).actions, expected, atol=1e-4)


def test_policy_distinguishes_robots_with_equal_observations(tmp_path):
    """The robots' actions are opposite functions of the state, and their statistics are nearly equal."""
    signs, mix = {"plus": 1, "minus": -1}, []
    for robot, sign in signs.items():
        dimension_count = 2 if sign > 0 else 1

        def set_actions(episode_index, episode, images, sign=sign):
            episode.state[:] = np.float32(episode_index % 2 * 2 - 1) + 0.01 * episode.state
            episode.action[:] = sign * episode.state[:, :1]

        actions = tuple(map(Dimension, "xy"[:dimension_count]))
        embodiment = replace(ARM, robot=robot, actions=actions)
        mix.append(write_acot_dataset(tmp_path / robot, 6, embodiment, change=set_actions))
    settings = {"steps": 150, "save_every": 150, "batch_size": 16, "learning_rate": 4e-3, "warmup_steps": 10}
    acot.train(build_config(mix, tmp_path / "run", **settings))
    for robot, sign in signs.items():
        policy = acot.load(tmp_path / "run", embodiment=robot)
        for value in (-1, 1):
            observation = replace(create_observation(ARM), state=np.full(3, value, np.float32))
            assert policy.plan(observation).actions.mean() == pytest.approx(sign * value, abs=0.3)
