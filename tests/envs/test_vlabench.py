"""Tests of the adapter against a fake VLABench. Expected values are derived here or read from a dataset."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from acot.compatibility import find_mismatches
from acot.compatibility.signature import Signature
from acot.envs.pool import PoolConfig
from acot.envs.protocol import Scene, SceneSplit
from acot.envs.vlabench import VlabenchSuite
from acot.errors import AcotError
from acot.evaluation.config import SuiteEvaluationConfig
from acot.evaluation.runner import evaluate_suite
from acot.types import Dimension, Embodiment, Plan, Policy, make_default_names
from tests.data.layouts import FRAME_COUNT, edit_hdf5, get_vlabench_group, open_with_config, write_vlabench
from tests.envs import fake_vlabench

DOWNWARD_ANGLES = (np.pi, 0, 0)
TARGET_POSITION = np.array([0, 0.5, 0.02])  # Of the first episode, in the robot frame


@pytest.fixture
def install_package(tmp_path, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    yield lambda **options: monkeypatch.syspath_prepend(
        fake_vlabench.write_package(tmp_path / "site", **options)
    )
    for name in [name for name in sys.modules if name.startswith("VLABench")]:
        del sys.modules[name]


@pytest.fixture
def suite(install_package):
    install_package()
    return VlabenchSuite("vlabench", "usual")


def start_episode(suite, task="in_distribution/select_fruit", repeat_index=0, seed=0):
    return suite.start_episode(
        Scene(task, (SceneSplit.EVALUATION, seed, 0), repeat_index)
    ), fake_vlabench.created_simulators[-1]


def move_to(env, position, gripper=1.0, angles=DOWNWARD_ANGLES):
    env.step(np.array([*position, *angles, gripper]))


def test_suite_lists_tasks_episodes_and_step_limits_per_track(suite):
    tracks = [task.groups["track"] for task in suite.tasks[::2]]
    assert tracks == ["in_distribution", "category", "commonsense", "instruction", "texture"]
    assert [task.episode_count for task in suite.tasks] == [3, 3, 1, 3, 3, 3, 3, 3, 3, 3]
    assert all(task.has_fixed_initial_states for task in suite.tasks)
    env, _ = start_episode(suite, "texture/select_fruit", repeat_index=2)
    assert (env.instruction, env.max_steps) == ("6_unseen_texture select_fruit 2", 200)
    assert start_episode(suite, "commonsense/select_nth_largest_poker")[0].max_steps == 100


def test_suite_rejects_calibration_scenes(suite):
    with pytest.raises(AcotError, match="Calibrate with --data"):
        suite.start_episode(Scene("texture/select_fruit", (SceneSplit.CALIBRATION, 0, 0)))


def test_step_converts_command_to_world_frame(suite):
    env, simulator = start_episode(suite)
    move_to(env, (0.1, 0.2, 0.3), angles=(np.pi / 2, 0, np.pi / 2))
    # Rotating 90 degrees about x and then about the fixed z axis maps x to y, y to z and z to x.
    np.testing.assert_allclose(simulator.pose, [0.1, -0.2, 1.08, 0.5, 0.5, 0.5, 0.5])


@pytest.mark.parametrize(("command", "finger", "closed"), [(-0.2, 0, 1), (0.09, 0, 1), (0.1, 0.04, 0)])
def test_gripper_action_and_state_have_opposite_polarity(suite, command, finger, closed):
    env, simulator = start_episode(suite)
    move_to(env, (0, 0.3, 0.3), command)
    assert (simulator.fingers.tolist(), env.state()[6]) == ([finger, finger], closed)


def test_states_and_actions_match_dataset_reader(suite, tmp_path):
    env, simulator = start_episode(suite)
    poses = np.random.default_rng(0).uniform(
        (-1, -1, 0.3, -3, -1.5, -3), (1, 1, 1, 3, 1.5, 3), (FRAME_COUNT, 6)
    )
    commands, ee_states, states = np.column_stack([poses, np.arange(FRAME_COUNT) % 2]), [], []
    trajectory = []
    for command in commands:
        env.step(command)
        ee_states.append(simulator.get_ee_state(simulator.physics))
        trajectory.append([*command[:6], *simulator.fingers])
        states.append(env.state())
    file = write_vlabench(tmp_path / "data", (0,)) / "select_fruit/data_0.hdf5"
    group = get_vlabench_group(0)
    edit_hdf5(
        file,
        {f"{group}/observation/ee_state": np.array(ee_states), f"{group}/trajectory": np.array(trajectory)},
    )
    dataset = open_with_config(file)
    np.testing.assert_allclose(dataset.read_episode(0).state, states, atol=1e-5)
    np.testing.assert_allclose(dataset.read_episode(0).action, commands, atol=1e-5)
    np.testing.assert_allclose(np.array(states)[:, :6], poses, atol=1e-5)
    assert dataset.embodiment.actions == suite.embodiment.actions
    recorded = replace(dataset.embodiment, cameras=("image", "wrist_image"))
    assert find_mismatches(Signature(recorded), Signature(suite.embodiment)) == []


def test_images_renders_only_front_and_wrist_on_demand(suite):
    env, simulator = start_episode(suite)
    move_to(env, (0, 0.3, 0.3))
    assert simulator.rendered_cameras == []
    images = env.images()
    assert len(simulator.rendered_cameras) == 2
    for name, camera in (("image", "front"), ("wrist_image", "wrist")):
        assert images[name].shape == (480, 480, 3)
        assert images[name][[0, -1], 0, 0].tolist() == [0, fake_vlabench.BRIGHTNESS[camera]]


def test_scores_track_approach_grasp_and_lift(suite):
    env, _ = start_episode(suite)
    up = np.array([0, 0, 1.0])
    for height, gripper, intention, progress, description in [
        (0.11, 1, 0, 0, "Did not approach the target; task progress 0%"),
        (0.09, 1, 1, 0, "Approached"),
        (0.30, 1, 1, 0, "Approached"),
        (0.00, 0, 1, 0.5, "task progress 50%"),
        (0.30, 0, 1, 1, "completed"),
        (0.50, 1, 1, 1, "completed"),  # A step after the end must not reset the scores.
    ]:
        move_to(env, TARGET_POSITION + height * up, gripper)
        assert env.compute_scores() == {"intention": intention, "progress": progress}
        assert env.has_succeeded() == (progress == 1)
        assert description in env.describe_outcome()


def test_start_episode_is_deterministic_in_scene(suite):
    first, different, repeated = (start_episode(suite, seed=seed)[1] for seed in (0, 1, 0))
    assert first.random_draws == repeated.random_draws
    assert len({*first.random_draws, *different.random_draws}) == 6
    assert [first.closed, different.closed, repeated.closed] == [True, True, False]


def test_suite_reports_missing_package_or_assets(install_package):
    with pytest.raises(AcotError, match=r"No module named 'VLABench'.*--python"):
        VlabenchSuite("vlabench", "usual")
    install_package(assets=["obj"])
    with pytest.raises(AcotError, match=r"has no scenes directory.*download_assets"):
        VlabenchSuite("vlabench", "usual")


class PartialSuccessPolicy(Policy):
    """Lifts the fruit of a task's first episode, and only grasps it in the second. It idles otherwise."""

    # As VLABench's LeRobot converter labels its data
    embodiment = Embodiment(
        "franka",
        make_default_names("state", 7),
        tuple(map(Dimension, make_default_names("action", 7))),
        ("image", "wrist_image"),
        10,
    )

    def plan_batch(self, requests):
        return [self._create_plan(*request.observation.instruction.split()[1:]) for request in requests]

    def _create_plan(self, task, episode):
        grasp = [0.01 * int(episode), *TARGET_POSITION[1:], *DOWNWARD_ANGLES, 0]
        lift, idle = np.add(grasp, [0, 0, 0.3, 0, 0, 0, 0]), [0, 0.3, 0.4, *DOWNWARD_ANGLES, 1]
        actions = {"0": [grasp, lift], "1": [grasp] * 2}.get(
            episode if task == "select_fruit" else "", [idle] * 2
        )
        return Plan(np.array([actions * 2], float), np.arange(4))


def test_track_scores_are_macro_averaged_over_tasks(install_package, monkeypatch):
    install_package()
    monkeypatch.setattr("acot.envs.vlabench.IMAGE_SIZE", 8)
    config = SuiteEvaluationConfig(
        "vlabench", tasks=["category", "texture"], fail_fast=True, pool=PoolConfig(workers=0)
    )
    result = evaluate_suite(PartialSuccessPolicy(), config)
    tracks = result.groups["track"]
    # select_fruit has one episode in the first track and three in the second. select_poker scores 0.
    assert (result.episodes, result.successes) == (10, 2)
    assert tracks["category"].scores == {"intention": 1 / 2, "progress": 1 / 2}
    assert tracks["texture"].scores == pytest.approx({"intention": 2 / 3 / 2, "progress": 1.5 / 3 / 2})
    assert result.scores == pytest.approx({"intention": 5 / 12, "progress": 3 / 8})
