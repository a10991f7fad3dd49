"""Tests against the real LIBERO, with the assets in ACOT_LIBERO_ASSETS or in shared/libero_assets."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from acot.envs import pool
from acot.envs.libero import LiberoSuite
from acot.envs.libero.suite import DEFAULT_MAX_STEPS
from acot.envs.protocol import Scene, SceneSplit
from acot.envs.worker import InProcessWorker
from acot.errors import AcotError
from acot.types import Observation
from benchmarks.libero_speed import REPLAN_INTERVAL, RandomReachPolicy, is_same_observation, run_baseline_loop
from tests.conftest import SHARED

ASSETS_DIRECTORY = Path(os.environ.get("ACOT_LIBERO_ASSETS") or SHARED / "libero_assets")
pytestmark = pytest.mark.skipif(not ASSETS_DIRECTORY.is_dir(), reason="LIBERO's assets are missing")
DRAWER_TASK = "pick up the black bowl in the top drawer of the wooden cabinet and place it on the plate"
MILK_TASK, STOVE_TASK = "pick up the milk and place it in the basket", "put both moka pots on the stove"


@pytest.fixture(scope="module", autouse=True)
def suite():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACOT_LIBERO_ASSETS", str(ASSETS_DIRECTORY))
        yield LiberoSuite("libero")


def run_policy(env, policy, step_count):
    for step in range(step_count):
        if step % REPLAN_INTERVAL == 0:
            chunk = policy.plan(Observation(env.images(), env.state(), env.instruction)).actions
        env.step(chunk[step % REPLAN_INTERVAL])
    return env.simulation.get_sim_state()


@pytest.mark.parametrize("task", [DRAWER_TASK, MILK_TASK, STOVE_TASK])
def test_states_and_pixels_match_baseline_loop_after_other_episodes(suite, task):
    baseline_policy, policy = RandomReachPolicy(), RandomReachPolicy()
    final_states = run_baseline_loop(suite.specs[task], baseline_policy, 2, 16)
    run_policy(suite.start_episode(Scene(task, (SceneSplit.DEMONSTRATION, 0, 0))), RandomReachPolicy(), 4)
    run_policy(
        suite.start_episode(Scene(task, (SceneSplit.EVALUATION, 0, 0), repeat_index=3)),
        RandomReachPolicy(),
        4,
    )
    for repeat_index, final_state in enumerate(final_states):
        env = suite.start_episode(Scene(task, (SceneSplit.EVALUATION, 5, repeat_index), repeat_index))
        np.testing.assert_array_equal(run_policy(env, policy, 16), final_state)
    assert [
        is_same_observation(*pair)
        for pair in zip(policy.observations, baseline_policy.observations, strict=True)
    ] == [True] * 8


def test_demonstrations_are_seeded_and_do_not_use_benchmark_states(suite, monkeypatch):
    monkeypatch.setitem(vars(suite.specs[MILK_TASK]), "load_initial_states", None)
    first, different, repeated = (
        suite.start_episode(
            Scene(MILK_TASK, (SceneSplit.DEMONSTRATION, 0, episode_id))
        ).simulation.get_sim_state()
        for episode_id in (0, 1, 0)
    )
    assert np.array_equal(first, repeated)
    assert np.abs(first - different)[1:8].max() > 0.01  # The arm's joints


def test_start_episode_raises_for_missing_state_or_failed_placement(suite, monkeypatch):
    from robosuite.utils.errors import RandomizationError

    def raise_randomization_error():
        raise RandomizationError

    with pytest.raises(AcotError, match="only 50 initial states"):
        suite.start_episode(Scene(MILK_TASK, (SceneSplit.EVALUATION, 0, 50), 50))
    scene = Scene(MILK_TASK, (SceneSplit.EVALUATION, 0, 0))
    monkeypatch.setattr(
        suite.start_episode(scene).simulation.env.placement_initializer, "sample", raise_randomization_error
    )
    with pytest.raises(RandomizationError):
        suite.start_episode(scene)


def test_expert_solves_two_tasks_without_writing_to_home_directory(tmp_path):
    (home := tmp_path / "home").mkdir()
    command = "-m acot_cli eval expert --suite libero_object --tasks 1,7 --episodes 6 --workers 1 --json"
    environment = os.environ | {"HOME": str(home), "MESA_SHADER_CACHE_DIR": str(tmp_path / "shaders")}
    environment["MPLCONFIGDIR"] = str(tmp_path / "plots")
    result = subprocess.run(
        [sys.executable, *command.split()], cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE
    )
    report = json.loads(result.stdout)
    assert (report["episodes"], report["successes"]) == (6, 6)
    assert [file for file in home.rglob("*") if "libero" in file.name] == []


def test_trained_policy_runs_all_40_tasks(cli, monkeypatch):
    # Run in this process, so that the step limits can be patched.
    monkeypatch.setattr(
        pool, "SubprocessWorker", lambda spec, replies, python: InProcessWorker(spec, replies)
    )
    recording = "data record --suite libero_object --task 1 --episodes 1 --out data"
    training = "train config.toml --set train.steps=2 --set train.warmup_steps=1 --set data.held_out=0"
    for command in (recording, "init tiny-libero", training):
        assert (result := cli(*command.split())).code == 0, result.err
    for name in DEFAULT_MAX_STEPS:
        monkeypatch.setitem(DEFAULT_MAX_STEPS, name, 2)
    result = cli("eval", "runs/tiny-libero", "--suite", "libero", "--episodes", 40, "--workers", 1)
    assert result.code == 0, result.err
    outcomes = json.loads(next(Path("runs/eval").glob("*/eval.json")).read_text())["outcomes"]
    assert len({outcome["task"] for outcome in outcomes}) == 40
    assert {(outcome["steps"], outcome["success"]) for outcome in outcomes} == {(2, False)}
    assert [outcome["groups"]["suite"] for outcome in outcomes[::10]] == list(DEFAULT_MAX_STEPS)
