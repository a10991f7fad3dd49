"""Closed-loop evaluation during training."""

import json
import os
import signal

import pytest
import torch

import acot
from acot.checkpoints.manifest import find_best_step, list_saved_steps
from acot.envs.gym.suite import SEEDS_PER_SPLIT, compute_reset_seed
from acot.envs.pick import PickEnv
from acot.envs.protocol import Scene, SceneSplit
from acot.training import closed_loop
from acot.training.run_directory import read_metrics
from tests.training.runs import read_checkpoint_tensors
from tests.training.small_runs import build_config, write_dataset

pytestmark = pytest.mark.usefixtures("disable_plots")
EVAL_SETTINGS = {"eval_suite": "pick", "eval_every": 1, "eval_episodes": 1}


@pytest.fixture
def build_pick_config(demonstrations, tmp_path):
    def build_named_config(name, **train):
        return build_config(demonstrations, tmp_path / name, {"episodes": ["0-1"]}, **train)

    return build_named_config


def test_interrupted_evaluation_resumes_and_changes_no_weight(build_pick_config, tmp_path, monkeypatch):
    def send_signal(stage, *_):
        if stage == "Evaluating" and list_saved_steps(run) == [1, 2]:
            os.kill(os.getpid(), signal.SIGUSR1)

    def record_scenes(pool, policy, scenes, progress, run_episodes=closed_loop.run_episodes):
        splits.update(scene.split for scene in scenes)
        return run_episodes(pool, policy, scenes, progress)

    run, splits = tmp_path / "run", set()
    monkeypatch.setattr(PickEnv, "max_steps", 2)
    monkeypatch.setattr(closed_loop, "run_episodes", record_scenes)
    stopped = acot.train(build_pick_config("run", steps=2, **EVAL_SETTINGS), progress=send_signal)
    assert (stopped.step, stopped.finished, "success_rate" in stopped.validation) == (2, False, False)
    resumed = acot.train(run, resume=True)
    assert (resumed.finished, resumed.validation["episode_count"]) == (True, 1)
    assert splits == {SceneSplit.VALIDATION}
    assert [{"action_loss", "validation_success_rate"} <= set(row) for row in read_metrics(run)] == [True] * 2
    report = json.loads((run / "eval-validation-2.json").read_text())
    assert (report["checksum"], len(report["outcomes"])) == (acot.load(run).metadata.checksum, 1)
    baseline = acot.train(build_pick_config("baseline", steps=2))
    torch.testing.assert_close(*map(read_checkpoint_tensors, (run, baseline.checkpoint)), atol=0, rtol=0)
    with pytest.raises(acot.ConfigError, match="different scenes"):
        acot.train(run, {"train.steps": 3, "train.eval_episodes": 2}, resume=True)


def test_best_success_rate_survives_pruning_and_failed_evaluation(tmp_path, monkeypatch, caplog):
    def compute_scores(*_):
        if (count := next(success_counts)) is None:
            raise acot.AcotError("The simulator failed.")
        return {"success_rate": count / 4, "success_count": count, "episode_count": 4}

    success_counts, run = iter([3, None, 2]), tmp_path / "run"
    monkeypatch.setattr(closed_loop, "_compute_scores", compute_scores)
    monkeypatch.setattr("acot.training.setup.validate_eval_suite", lambda *_: None)
    data = write_dataset(tmp_path / "data", range(2))
    assert acot.train(build_config(data, run, steps=3, keep=1, **EVAL_SETTINGS)).finished
    assert (find_best_step(run), list_saved_steps(run)) == (1, [1, 3])
    assert "Step 2 has no success rate" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.eval_suite": "pik"}, "Did you mean 'pick'"),
        ({"train.eval_tasks": ["juggle"]}, "no task 'juggle'"),
        ({"data.instruction": "wave"}, "vocabulary"),
        ({"data.robot": "ur5"}, "another robot"),
    ],
)
def test_unsuitable_suite_fails_before_first_step(build_pick_config, tmp_path, overrides, message):
    with pytest.raises(acot.ConfigError, match=f"(?s)train.eval_suite.*{message}"):
        acot.train(build_pick_config("run", **EVAL_SETTINGS), overrides)
    assert not (tmp_path / "run").exists()


def test_gymnasium_seeds_of_splits_are_disjoint_int32():
    ranges = {compute_reset_seed(Scene("", (split, 0, 0))) // SEEDS_PER_SPLIT for split in SceneSplit}
    assert sorted(ranges) == list(range(len(SceneSplit)))
    assert len(SceneSplit) * SEEDS_PER_SPLIT <= 2**31
