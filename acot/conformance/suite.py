"""The conformance test of a suite."""

import json
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from acot.conformance.checklist import Checklist, assert_finite_array, assert_rgb_image, assert_true
from acot.control.guards import Guard
from acot.envs.pool import PoolConfig, SimulatorPool
from acot.envs.protocol import Scene, SceneSplit, Suite, Task, TaskEnv
from acot.envs.registry import SUITES
from acot.registry import load_plugin

MAX_TASK_COUNT = 2
STEP_COUNT = 3
MAX_RENDERING_NOISE = 0.5  # The mean difference in uint8 levels between two renderings on a GPU


class Snapshot(NamedTuple):
    state: np.ndarray
    images: dict[str, np.ndarray]

    def is_match(self, other: "Snapshot") -> bool:
        return np.allclose(self.state, other.state) and all(
            np.abs(image.astype(int) - other.images[camera]).mean() <= MAX_RENDERING_NOISE
            for camera, image in self.images.items()
        )


def check_suite(name: str, **suite_options: Any) -> list[str]:
    """Test a few steps of a suite's first two tasks. `name` may be MODULE:ATTRIBUTE."""
    target, checklist = SUITES.get_target(name), Checklist(f"The suite '{name}'")
    with checklist.run_check("it starts in a worker process"):
        SimulatorPool(name, PoolConfig(workers=1, suite_options=suite_options)).close()
    with checklist.run_check("the tasks are unique, and protocol and versions are JSON"):
        suite: Suite = load_plugin(target, checklist.subject)(name, "usual", **suite_options)
        task_names = [task.name for task in suite.tasks]
        assert_true(
            len(set(task_names)) == len(task_names), f"tasks must be unique, got {task_names!r:.200}."
        )
        json.dumps([suite.protocol, suite.versions])
        tasks = [task for task in suite.tasks if not task.unavailable_reason]
        assert_true(tasks, "tasks must contain an available task.")
    for task in tasks[:MAX_TASK_COUNT]:
        _check_task(checklist, suite, task)
    return checklist.passed_checks


def _check_task(checklist: Checklist, suite: Suite, task: Task) -> None:
    scene, other_scene = (Scene(task.name, (SceneSplit.EVALUATION, 0, index), index) for index in range(2))
    with checklist.run_check("observations and limits match the embodiment"):
        env = suite.start_episode(scene)
        _check_attributes(env, suite)
        initial = _take_snapshot(env)
        expected_initial = deepcopy(initial)
    with checklist.run_check("an episode starts neither succeeded nor failed"):
        assert_true(not env.has_succeeded(), f"has_succeeded() is true at the start of '{task.name}'.")
        assert_true(not env.has_failed(), f"has_failed() is true at the start of '{task.name}'.")
    with checklist.run_check("step() does not modify earlier observations"):
        _step_env(env)
        final = deepcopy(_take_snapshot(env))
        assert_true(initial.is_match(expected_initial), "state() and images() must return copies.")
    with checklist.run_check("the outcome is a sentence, and the scores are in [0, 1]"):
        outcome, scores = env.describe_outcome(), env.compute_scores()
        assert_true(isinstance(outcome, str), f"describe_outcome() must return a string, got {outcome!r}.")
        assert_true(all(0 <= score <= 1 for score in scores.values()), f"compute_scores() returned {scores}.")
    with checklist.run_check("the scene determines the episode"):
        other_env = suite.start_episode(other_scene)
        other_initial = _take_snapshot(other_env)
        assert_true(
            not np.array_equal(initial.state, other_initial.state)
            or not all(map(np.array_equal, initial.images.values(), other_initial.images.values())),
            "Two seeds give the same first observation. Randomize the scene with scene.seed.",
        )
        env = suite.start_episode(scene)
        if suite.max_concurrent_episodes > 1:
            _step_env(other_env)
        assert_true(
            _take_snapshot(env).is_match(initial),
            "One scene gave two first observations. Use only scene.seed, and no state of other episodes.",
        )
        _step_env(env, render=True)
        assert_true(
            _take_snapshot(env).is_match(final),
            "Equal commands gave two observations. step() must be seeded, and images() free of side effects.",
        )


def _check_attributes(env: TaskEnv, suite: Suite) -> None:
    assert_true(env.embodiment == suite.embodiment, "The episode's embodiment must equal the suite's.")
    assert_true(env.max_steps >= 1, f"max_steps must be positive, got {env.max_steps}.")
    assert_true(
        isinstance(env.instruction, str) and env.instruction,
        f"instruction must be text, got {env.instruction!r}.",
    )
    low, high, speed = env.limits.low, env.limits.high, env.limits.speed
    assert_true(
        np.shape(low) == np.shape(high) == np.shape(speed) == (env.embodiment.action_dim,)
        and np.all((low <= high) & (speed > 0)),
        f"limits must have low <= high and speed > 0 for {env.embodiment.action_dim} actions, "
        f"got {low}, {high} and {speed}.",
    )


def _take_snapshot(env: TaskEnv) -> Snapshot:
    state, images, cameras = env.state(), env.images(), env.embodiment.cameras
    assert_finite_array("state()", state, (env.embodiment.state_dim,))
    assert_true(set(images) == set(cameras), f"images() must have the keys {cameras}, got {tuple(images)}.")
    for camera in cameras:
        assert_rgb_image(f"images()['{camera}']", images[camera])
    return Snapshot(state, {camera: images[camera] for camera in cameras})


def _step_env(env: TaskEnv, render: bool = False) -> None:
    """Send the same random commands at every call."""
    guard, rng = Guard(env.embodiment, env.limits, env.state()), np.random.default_rng(0)
    for _ in range(min(STEP_COUNT, env.max_steps)):
        env.step(guard.limit_action(guard.last_command + rng.normal(0, 0.1, guard.last_command.shape)))
        if render:
            env.images()
