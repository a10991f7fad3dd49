"""Closed-loop evaluation on the built-in suites."""

import json
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest

import acot
from acot.envs import pool
from acot.envs.long_horizon import LongHorizonEnv
from acot.envs.pick import TASKS, PickEnv
from acot.envs.piper import EMBODIMENT, SimulatedPiper
from acot.envs.protocol import Scene, SceneSplit
from acot.errors import ConfigError
from acot.evaluation.callbacks import EvaluationCallback
from acot.evaluation.config import SuiteEvaluationConfig
from acot.evaluation.runner import evaluate_suite
from acot.monitoring.monitor import MONITOR_SAMPLE_COUNT, Monitor
from acot.viz import simulation_video
from acot.viz.failure_videos import FailureVideoRecorder
from tests.serving.peers import run_server


class RandomWalkPolicy(acot.Policy):
    """`rounding_error` makes its plans depend on the batch size, as a network's rounding does."""

    embodiment = EMBODIMENT

    def __init__(self, rounding_error=0.0):
        self.batches, self.rounding_error = [], rounding_error

    def monitor(self, replan_every=None):
        return Monitor(np.ones(7))

    def plan_batch(self, requests):
        self.batches.append(requests)
        bias = self.rounding_error * sum(request.samples for request in requests)
        plans = []
        for request in requests:
            noise = np.random.default_rng(request.seed).normal(bias, 0.05, (request.samples, 4, 7))
            plans.append(acot.Plan(request.observation.state + noise, np.arange(4)))
        return plans


class RolloutCollector(EvaluationCallback):
    def __init__(self):
        self.rollouts = []

    def process_rollout(self, rollout):
        self.rollouts.append(rollout)


@pytest.fixture(autouse=True)
def short_episodes(monkeypatch):
    """An episode succeeds once joint 1 exceeds 0.05 rad, which gives a mix of successes and failures."""
    monkeypatch.setattr(PickEnv, "max_steps", 12)
    monkeypatch.setattr(SimulatedPiper, "image_size", 16)
    monkeypatch.setattr(simulation_video, "RENDER_SIZE", 64)

    def has_succeeded(env):
        return env.data.time > 0.25 and env.state()[0] > 0.05

    monkeypatch.setattr(PickEnv, "has_succeeded", has_succeeded)


def collect_rollouts(policy, episode_count=12, **options):
    collector = RolloutCollector()
    config = SuiteEvaluationConfig("pick", tasks=TASKS[:2], episodes=episode_count, fail_fast=True, **options)
    result = evaluate_suite(policy, config, [collector])
    return result, sorted(collector.rollouts, key=lambda rollout: rollout.scene.episode_id)


def test_evaluate_suite_keeps_batch_full_without_changing_outcomes(monkeypatch):
    expected, _ = collect_rollouts(RandomWalkPolicy())
    monkeypatch.setattr(pool, "MAX_CONCURRENT_EPISODES", 3)
    result, _ = collect_rollouts(policy := RandomWalkPolicy())
    assert result == expected and 0 < expected.successes < 12
    batch_sizes = list(map(len, policy.batches))
    assert batch_sizes == sorted(batch_sizes, reverse=True) and batch_sizes[0] == 3
    assert collect_rollouts(RandomWalkPolicy(), start_index=7)[0].outcomes == expected.outcomes[7:]


def test_evaluate_suite_renders_only_for_plans_and_stops_at_failure(monkeypatch):
    render_times = []
    monkeypatch.setattr(LongHorizonEnv, "images", lambda env: render_times.append(env.data.time) or {})
    monkeypatch.setattr(LongHorizonEnv, "has_failed", lambda env: env.data.time > 0.55)
    config = SuiteEvaluationConfig("robust", tasks=["wording"], episodes=1)
    (outcome,) = evaluate_suite(RandomWalkPolicy(), config).outcomes
    assert (outcome["steps"], outcome["success"], len(render_times)) == (6, False, 3)
    assert (outcome["task"], outcome["happened"]) == ("wording", "Put in the bowl: nothing")
    assert "bowl" in outcome["instruction"]


def test_monitor_does_not_change_executed_actions():
    _, baseline = collect_rollouts(RandomWalkPolicy(1e-4), 4)
    result, monitored = collect_rollouts(RandomWalkPolicy(1e-4), 4, monitor=True)
    for baseline_rollout, monitored_rollout, outcome in zip(
        baseline, monitored, result.outcomes, strict=True
    ):
        np.testing.assert_array_equal(
            *([plan.actions for plan in rollout.plans] for rollout in (baseline_rollout, monitored_rollout))
        )
        assert len(monitored_rollout.plans[0].action_samples) == MONITOR_SAMPLE_COUNT
        assert [plan["step"] for plan in outcome["plans"]] == list(range(0, outcome["steps"], 2))


def test_failure_videos_replay_scored_rollouts_with_lowest_ids(monkeypatch, tmp_path):
    result, (rollout,) = collect_rollouts(
        policy := RandomWalkPolicy(), 1, pool=pool.PoolConfig(actions_per_chunk=3)
    )
    monkeypatch.setattr(simulation_video, "draw_frame", lambda env, tick, plan: env.state())
    states = simulation_video.render_rollout(rollout)
    assert len(states) == result.outcomes[0]["steps"]
    np.testing.assert_array_equal(states[::3], [batch[0].observation.state for batch in policy.batches])

    recorder = FailureVideoRecorder(2)
    recorder.start_evaluation(tmp_path)
    for episode_id in (5, 3, 0, 9, 4):
        scene = Scene("", (SceneSplit.EVALUATION, 0, episode_id))
        recorder.process_rollout(replace(rollout, scene=scene, outcome={"success": episode_id == 0}))
    assert sorted(recorder.deferred_rollouts) == [3, 4]


def test_evaluate_suite_accepts_duck_typed_policy_and_writes_no_files(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    policy = SimpleNamespace(embodiment=EMBODIMENT, plan_batch=RandomWalkPolicy().plan_batch)
    result, _ = collect_rollouts(policy, 4)
    assert result.outcomes == collect_rollouts(RandomWalkPolicy(), 4)[0].outcomes
    assert (result.report_path, result.replay_command, list(tmp_path.iterdir())) == (None, None, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 0}, "episodes must be at least 1, got 0"),
        ({"replay": [3, -1]}, "replay must be at least 0, got -1"),
        ({"tasks": "camera"}, "tasks must be a list of strings"),
        ({"episodes": 2, "start_index": 2}, r"start_index must be in \[0, 1\], got 2"),
        ({}, "FailureVideoRecorder requires .*output_directory"),
    ],
)
def test_evaluate_suite_rejects_invalid_config(options, message):
    with pytest.raises(ConfigError, match=message):
        evaluate_suite(None, SuiteEvaluationConfig("pick", **options), [FailureVideoRecorder(1)])


def test_eval_writes_report_to_new_numbered_directory(cli, trained_run, monkeypatch, tmp_path):
    command = ("eval", trained_run, "--suite", "pick", "--episodes", 4, "--json")
    monkeypatch.setattr(PickEnv, "has_succeeded", lambda env: False)
    result = cli(*command, "--videos", 1).json()
    assert (result["report"], result["monitor"]) == ("runs/eval/pick-001/eval.json", None)
    outcomes = json.loads(Path(result["report"]).read_text())["outcomes"]
    assert [(outcome["episode"], outcome["task"]) for outcome in outcomes] == list(enumerate(TASKS[:4]))
    with av.open(*result["videos"]) as video:
        assert video.streams.video[0].frames == outcomes[0]["steps"]
    assert cli(*command, "--videos", 0).json()["report"] == "runs/eval/pick-002/eval.json"
    assert "is not empty" in cli(*command, "--out", "runs").err

    monkeypatch.setattr(os, "access", lambda *_: False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert Path(cli(*command, "--videos", 0).json()["report"]).parents[1] == tmp_path


def test_eval_calibrate_uses_disjoint_scenes_and_enables_monitor(cli, trained_run, monkeypatch):
    shutil.copytree(trained_run, "run")
    scenes, original_init = [], PickEnv.__init__
    monkeypatch.setattr(
        PickEnv,
        "__init__",
        lambda env, *args, **kwargs: scenes.append(args[0]) or original_init(env, *args, **kwargs),
    )
    command = ("eval", "run", "--suite", "pick", "--tasks", 1, "--episodes", 12)
    assert "requires at least 12 successful" in cli(*command, "--calibrate", "--false-alarm-rate", 0.08).err
    calibration = cli(*command, "--calibrate", "--false-alarm-rate", 0.5, "--json").json()
    assert acot.load("run").monitor().threshold == calibration["threshold"] > 0
    calibration_scenes = set(scenes)
    scenes.clear()

    text = cli(*command, "--videos", 0, "--first-plans", 1, "--out", "on").out
    assert "Mean of 1" in text and "Failures detected" in text
    assert len(scenes) == 12 and calibration_scenes.isdisjoint(scenes)
    monitored_report = json.loads(Path("on/eval.json").read_text())
    assert monitored_report["monitor"]["alarms"]["false_alarms"]["episodes"] == monitored_report["successes"]
    unmonitored_report = cli(*command, "--videos", 0, "--no-monitor", "--json").json()
    assert (unmonitored_report["monitor"], unmonitored_report["failed_episodes"]) == (
        None,
        monitored_report["failed_episodes"],
    )
    assert (
        cli(*command[:-1], 1, "--videos", 0, "--json").json()["monitor"]["threshold"]
        == calibration["threshold"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("hf://someone/policy --suite pick --calibrate", "this checkpoint is on the Hub"),
        ("RUN --suite pick --calibrate --episodes 8", "requires at least 9 successful episodes"),
        ("RUN --suite pick --calibrate --false-alarm-rate 10", "must be in (0, 1)"),
        ("RUN --suite pick --false-alarm-rate 0.1", "--false-alarm-rate requires --calibrate"),
        ("RUN --data data --videos 0", "--videos requires --suite"),
        ("expert --suite pick --monitor", "has no monitor"),
    ],
)
def test_eval_rejects_invalid_options(cli, trained_run, tmp_path, arguments, message):
    result = cli("eval", *(trained_run if argument == "RUN" else argument for argument in arguments.split()))
    assert (result.code, message in result.err, list(tmp_path.iterdir())) == (1, True, [])


def test_eval_calibrate_rejects_read_only_checkpoint_before_first_episode(cli, trained_run, monkeypatch):
    def raise_permission_error(**_):
        raise PermissionError(13, "Permission denied")  # Mocked, because root ignores file modes

    monkeypatch.setattr(tempfile, "TemporaryFile", raise_permission_error)
    monkeypatch.delattr(PickEnv, "__init__")
    assert "Calibrate a copy" in cli("eval", trained_run, "--suite", "pick", "--calibrate").err


def test_eval_accepts_server_only_for_suite(cli, trained_run, monkeypatch):
    monkeypatch.delenv("ACOT_API_KEY", raising=False)
    policy, suite_options = acot.load(trained_run), ("--suite", "pick", "--episodes", 3)
    options = (*suite_options, "--videos", 0, "--first-plans", 1, "--json")
    with run_server(policy) as server:
        served, local = (
            cli("eval", name, *options).json() for name in (f"{server.url}?timeout=99", trained_run)
        )
        assert (served["failed_episodes"], served["monitor"]["episodes"]) == (local["failed_episodes"], 3)
        assert json.loads(Path(served["report"]).read_text())["checkpoint"] == server.url
        assert local["checkpoint"] == str(trained_run / "checkpoints/step-0000008")
        for mode in (("--data", "data"), (*suite_options, "--calibrate")):
            assert "needs the checkpoint directory" in cli("eval", server.url, *mode).err
