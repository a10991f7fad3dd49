import json
import subprocess
import sys

import h5py
import numpy as np
import pytest

from acot.envs import metaworld
from acot.envs.protocol import Scene, SceneSplit


@pytest.fixture(scope="module")
def suite():
    return metaworld.MetaWorldSuite("metaworld_mt10", "usual")


def run_cli(*arguments, cwd):
    command = [sys.executable, "-m", "acot_cli", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE).stdout)


def test_suite_conforms(tmp_path):
    assert (
        "the scene determines the episode"
        in run_cli("check-plugin", "env", "metaworld_mt10", cwd=tmp_path)["passed"]
    )


def run_expert(suite, task, episode_id, step_count=20):
    env = suite.start_episode(Scene(task, (SceneSplit.EVALUATION, 0, episode_id)))
    initial_images = env.images()
    for _ in range(step_count):
        env.step(env.create_expert().plan(None).actions[0])
    return [*initial_images.values(), *env.images().values(), env.state()]


def test_suite_lists_mt10_tasks(suite):
    from metaworld.env_dict import MT10_V3

    assert [f"{task.name}-v3" for task in suite.tasks] == list(MT10_V3)


@pytest.mark.parametrize("task", metaworld.INSTRUCTIONS)
def test_episode_is_deterministic_in_scene(suite, task):
    first, different = run_expert(suite, task, 0), run_expert(suite, task, 1)
    assert all(map(np.array_equal, first, run_expert(suite, task, 0)))
    assert not np.array_equal(first[0], different[0])


def test_reset_gives_proprioceptive_state_and_current_goal(suite):
    env = suite.start_episode(Scene("reach", (SceneSplit.EVALUATION, 0, 3)))
    simulator = env.simulation.env
    np.testing.assert_allclose(env.state()[:3], simulator.get_endeff_pos(), atol=1e-6)
    assert env.state().shape == (4,)
    np.testing.assert_allclose(simulator.data.site("goal").xpos, simulator._target_pos)


def test_experts_solve_every_task(tmp_path):
    result = run_cli(
        "eval", "expert", "--suite", "metaworld_mt10", "--episodes", 20, "--videos", 0, cwd=tmp_path
    )
    assert (result["successes"], len(result["tasks"])) == (20, 10)


def test_recorded_demonstrations_train_compatible_policy(tmp_path):
    command = "data record --suite metaworld_mt10 --task reach --episodes 3 --out data"
    run_cli(*command.split(), cwd=tmp_path)
    with h5py.File(tmp_path / "data/episode_00000.h5") as episode:
        assert np.abs(episode["action"][()]).max() <= 1
        assert episode["observations/images/wrist"].shape[1:] == (96, 96, 3)
    run_cli("init", "tiny-metaworld", cwd=tmp_path)
    run_cli("train", "config.toml", "--set", "train.steps=2", cwd=tmp_path)
    options = "--suite", "metaworld_mt10", "--tasks", "reach", "--episodes", 1, "--videos", 0
    assert run_cli("eval", "runs/tiny-metaworld", *options, cwd=tmp_path)["episodes"] == 1
