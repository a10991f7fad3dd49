"""The suites `long` and `robust`."""

import itertools

import numpy as np
import pytest

from acot.control.loop import create_control_loop, run_loops
from acot.envs import long_horizon, robust
from acot.envs.built_in import create_env_for_instruction
from acot.envs.long_horizon import LongHorizonEnv
from acot.envs.robust import RobustEnv
from acot.envs.tabletop import MIN_OBJECT_DISTANCE
from acot.errors import AcotError
from acot.evaluation.config import SuiteEvaluationConfig
from acot.evaluation.runner import evaluate_suite
from acot.kinematics import piper as kinematics


@pytest.mark.parametrize(("name", "tasks"), [("long", long_horizon.TASKS), ("robust", robust.TASKS)])
def test_expert_solves_suite(name, tasks):
    config = SuiteEvaluationConfig(name, tasks=tasks, episodes=24, fail_fast=True)
    assert evaluate_suite(None, config).successes >= 23


def test_long_tasks_differ_only_in_word_order():
    assert len(set(long_horizon.TASKS)) == 24
    for start in range(0, 24, 4):
        group = long_horizon.TASKS[start : start + 4]
        assert len({tuple(sorted(task.split())) for task in group}) == 1
        envs = [LongHorizonEnv([0], task) for task in group]
        assert len({frozenset(scene_object.name for scene_object in env.objects) for env in envs}) == 1


def test_layout_separates_objects_and_bowl():
    for seed in range(20):
        env = RobustEnv([seed], "layout") if seed % 2 else LongHorizonEnv([seed], long_horizon.TASKS[seed])
        assert len({scene_object.name for scene_object in env.objects}) == len(env.objects) >= 4 + seed % 2
        for first, second in itertools.combinations(env.objects, 2):
            assert np.hypot(first.x - second.x, first.y - second.y) >= MIN_OBJECT_DISTANCE
        assert (
            min(
                np.hypot(scene_object.x - env.bowl.x, scene_object.y - env.bowl.y)
                for scene_object in env.objects
            )
            > 0.1
        )


@pytest.mark.parametrize("object_indices", [(1, 0), (0, 2), (3, 1)])
def test_long_env_fails_on_wrong_order_or_object(object_indices):
    env, replay_env = LongHorizonEnv([1], long_horizon.TASKS[0]), LongHorizonEnv([1], long_horizon.TASKS[0])
    env.objects = [env.objects[index] for index in object_indices]
    commands = []
    env.images = dict
    loop = create_control_loop(
        env, seed=[0], max_steps=150, on_tick=lambda tick: commands.append(tick.command)
    )
    assert run_loops([loop], env.create_expert().plan_batch)[0].success
    for command in commands:
        replay_env.step(command)
    assert replay_env.has_failed()
    assert not replay_env.has_succeeded()


def test_only_demonstrations_start_mid_task():
    def count_mid_task_starts(inject_noise):
        return sum(
            bool(
                LongHorizonEnv(
                    [seed], long_horizon.TASKS[0], inject_noise=inject_noise
                ).find_objects_in_bowl()
            )
            for seed in range(30)
        )

    assert count_mid_task_starts(False) == 0
    assert 4 < count_mid_task_starts(True) < 18


@pytest.mark.parametrize("perturbation", robust.TASKS)
def test_robust_perturbation_changes_only_its_factor(perturbation):
    for seed in range(3):
        env = RobustEnv([seed], perturbation)
        baseline_env = LongHorizonEnv(
            [seed],
            long_horizon.INSTRUCTION_TEMPLATE.format(*(scene_object.name for scene_object in env.objects)),
        )
        images, baseline_images = env.images(), baseline_env.images()
        assert (env.instruction != baseline_env.instruction) == (perturbation == "wording")
        assert (env.objects != baseline_env.objects) == (perturbation == "layout")
        assert np.array_equal(env.state(), baseline_env.state()) == (perturbation not in ("start", "layout"))
        assert np.array_equal(images["front"], baseline_images["front"]) == (perturbation == "wording")
        assert np.array_equal(images["wrist"], baseline_images["wrist"]) == (
            perturbation in ("wording", "camera")
        )
        assert np.array_equal(images["front"], env.images()["front"])
        assert kinematics.compute_tool_position(env.state()[:6])[2] > 0.08


def test_create_env_for_instruction_parses_bowl_task():
    env = create_env_for_instruction("Put the Blue Doll, then the red can, in the bowl.", [0])
    assert [scene_object.name for scene_object in env.objects[:2]] == ["blue doll", "red can"]
    with pytest.raises(AcotError, match="must name two objects"):
        create_env_for_instruction("put the doll in the bowl", [0])
