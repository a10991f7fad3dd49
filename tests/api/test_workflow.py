"""`acot.train`, `acot.evaluate` and the package's exports."""

import json
import logging
import os
import random
import runpy
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import acot
from acot.envs.piper import EMBODIMENT, HOME
from tests.api.fakes import ConstantPolicy

ROOT = Path(__file__).parents[2]
STORED_DIRECTORY = ROOT / "tests/stored/v3"
HOME_POLICY = ConstantPolicy(EMBODIMENT, acot.Plan(np.tile(HOME, (1, 100, 1)), np.arange(100)))


def capture_global_state():
    return {
        "environment": dict(os.environ),
        "directory": Path.cwd(),
        "signals": [signal.getsignal(signum) for signum in (signal.SIGINT, signal.SIGTERM)],
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.get_float32_matmul_precision()),
        "logging": (list(logging.root.handlers), logging.root.level, logging.getLogger("acot").level),
        "warnings": warnings.showwarning,
        "main": sys.modules["__main__"],
        "threads": {thread for thread in threading.enumerate() if not thread.daemon},
    }


def test_exports_import_no_torch_and_need_only_numpy_until_used():
    program = (
        "import sys, acot; assert 'pydantic' not in sys.modules; from acot import *; "
        "assert 'torch' not in sys.modules and 'train' in dir(acot) and not hasattr(acot, 'missing')"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_loop_runs_in_thread_without_gradients_and_keeps_global_state(demonstrations, tmp_path, monkeypatch):
    def run_loop():
        dataset = acot.open_dataset(demonstrations)
        settings = {"data": {"path": demonstrations, "exclude": list(range(3, 24))}, "train.steps": 1}
        with torch.inference_mode():
            result = acot.train("tiny", settings | {"train.batch_size": 2, "train.validation_frames": 2})
        action = acot.Controller(result.checkpoint).select_action(next(dataset[0].iter_observations()))
        return result, action, acot.evaluate(HOME_POLICY, data=dataset[:1])

    monkeypatch.chdir(tmp_path)
    acot.load(STORED_DIRECTORY / "run")  # Imports may set environment variables.
    expected = capture_global_state()
    with ThreadPoolExecutor(1) as pool:
        result, action, evaluation = pool.submit(run_loop).result()
    assert capture_global_state() == expected
    assert (result.checkpoint, result.finished) == (tmp_path / "runs/tiny/checkpoints/step-0000001", True)
    assert (action.shape, evaluation.episodes) == ((7,), 1)


def test_every_form_of_config_loads_equally(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.toml").write_text('[data]\npath = "data"\n[train]\nsteps = 5')
    expected = acot.load_config("run.toml", ["train.seed=3"])
    assert (expected.data.path, expected.train.seed) == (tmp_path / "data", 3)
    for config in (
        {"data": {"path": "data"}, "train": {"steps": np.int64(5)}},
        {"data.path": Path("data"), "train": acot.Config(train={"steps": 5}).train},
        acot.Config(data={"path": "data"}, train={"steps": 5}),
    ):
        for overrides in ({"train.seed": 3}, {"train": {"seed": 3}}):
            assert acot.load_config(config, overrides) == expected
    assert acot.load_config(expected).overridden_keys == {"train.seed"}
    Path("tiny").write_text("[train]\nsteps = 7")
    assert acot.load_config("tiny").train.steps == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": None}, "config must be a path, a template's name, a mapping or a Config, got None"),
        ({"config": "tinny"}, "no such config file or training template. Did you mean 'tiny'"),
        ({"config": "agilex"}, "no such config file or training template"),
        ({"config": {"steps": 5}}, "config: unknown key 'steps'. Did you mean 'train.steps'"),
        ({"config": {"data": "path"}}, r"config\['data'\] must be a mapping"),
        ({"overrides": {"train.steps": -1}}, "overrides: train.steps = -1"),
        ({"overrides": {"train.learning_rate": np.nan}}, "finite"),
        ({"overrides": "train.steps=1"}, "overrides must be a list"),
        ({"resume": "no"}, "resume must be True or False"),
        ({"progress": True}, "progress must be a function"),
    ],
)
def test_train_rejects_invalid_arguments(arguments, message):
    with pytest.raises(acot.ConfigError, match=message):
        acot.train(**{"config": "tiny"} | arguments)


def test_evaluate_suite_writes_files_only_to_output_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = acot.evaluate(HOME_POLICY, "pick", episodes=np.int64(1), seed=np.int64(2))
    assert (result.episodes, result.successes, list(tmp_path.iterdir())) == (1, 0, [])
    result = acot.evaluate("expert", suite="pick", episodes=np.int64(1), output_directory="report")
    assert json.loads(result.report_path.read_text())["successes"] == result.successes == 1


def test_evaluate_dataset_measures_custom_policy_on_slice(demonstrations):
    subset = acot.open_dataset(demonstrations)[5:7]
    policy = ConstantPolicy(EMBODIMENT, acot.Plan(HOME[None, None], np.arange(1)))
    result = acot.evaluate(policy, data=subset)
    errors = np.concatenate([episode.action for episode in subset]) - HOME
    assert (result.episodes, result.frames, result.held_out) == (2, len(errors), None)
    assert result.action_rmse == pytest.approx(np.sqrt(np.mean(errors**2)))


def test_evaluate_dataset_equals_command(cli):
    run, data = STORED_DIRECTORY / "run", STORED_DIRECTORY / "data"
    expected = cli("eval", run, "--data", data, "--json").json()["action_rmse"]
    assert acot.evaluate(run, data=str(data)).action_rmse == expected
    assert acot.evaluate(acot.load(run), data=acot.open_dataset(data)).action_rmse == expected


@pytest.mark.parametrize(
    ("samples", "message"),
    [(np.zeros((1, 1, 1)), r"shape \(N, 1, 7\), got \(1, 1, 1\)"), (np.full((1, 1, 7), np.nan), "NaN")],
)
def test_evaluate_dataset_rejects_invalid_plan(demonstrations, samples, message):
    policy = ConstantPolicy(EMBODIMENT, acot.Plan(samples, np.arange(1)))
    with pytest.raises(acot.AcotError, match=message):
        acot.evaluate(policy, data=acot.open_dataset(demonstrations)[:1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"suite": None}, "either suite"),
        ({"data": "data"}, "either suite"),
        ({"suite": 3}, "suite must be a suite's name, got 3"),
        ({"policy": None}, "policy must be a checkpoint's path"),
        ({"policy": ConstantPolicy(EMBODIMENT, None)}, "must be a list of acot.Plan"),
        ({"episodes": "5"}, "episodes must be an integer, got '5'"),
        ({"seed": None}, "seed must be an integer, got None"),
        ({"tasks": "pick the blue doll"}, "tasks must be a list of strings"),
        ({"workers": 1.5}, "workers must be an integer"),
        ({"timeout": "1"}, "timeout must be a number"),
        ({"shard": 1}, "shard must be a string"),
        ({"videos": 1}, "requires output_directory"),
        ({"out": "report"}, "Did you mean 'output_directory'"),
        ({"device": "cpu"}, "Pass it to acot.load"),
        ({"data_config": {}}, "data_config requires data"),
        ({"output_directory": f"{__file__}/report"}, "test_workflow.py"),
        ({"suite": None, "data": "data", "workers": 1}, "workers requires suite"),
        ({"suite": None, "data": "data", "policy": "expert"}, "expert requires suite"),
    ],
)
def test_evaluate_rejects_invalid_arguments(arguments, message):
    with pytest.raises(acot.AcotError, match=message):
        acot.evaluate(**{"policy": HOME_POLICY, "suite": "pick", "episodes": 1} | arguments)


def test_control_loop_example_runs(trained_run, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["control_loop.py", str(trained_run), "1"])
    monkeypatch.setattr("acot.envs.pick.PickEnv.max_steps", 6)
    runpy.run_path(str(ROOT / "examples/control_loop.py"))
    assert capsys.readouterr().out.endswith("0 of 1 episodes succeeded\n")
