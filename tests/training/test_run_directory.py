"""Resuming from a run directory, its log, and preemption."""

import json
import logging
import os
import re
import shutil
import signal
import sys
import warnings

import pytest

import acot
from acot.checkpoints.manifest import list_saved_steps
from acot.training import setup, trainer
from acot.training.run_config import load_training_config
from acot.training.run_log import capture_run_log, remove_command_secrets
from tests.conftest import snapshot_files
from tests.training.small_runs import build_config, write_dataset

pytestmark = pytest.mark.usefixtures("disable_plots")


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory, disable_plots):
    """A run at step 1 on a mix, whose second table inherits the instruction. The mix came from --set."""
    directory = tmp_path_factory.mktemp("project")
    mix = [
        {"path": write_dataset(directory / "a", range(2)), "instruction": "wave left"},
        {"path": write_dataset(directory / "b", range(2, 4))},
    ]
    config = build_config(None, directory / "runs/first", {"instruction": "wave right"}, seed=3)
    acot.train(config, {"data.mix": mix})
    return directory.rename(directory.with_name("moved-project"))


@pytest.fixture
def run(trained_project, tmp_path):
    return shutil.copytree(trained_project, tmp_path / "project") / "runs/first"


def edit_settings(run, section, **values):
    settings = json.loads((run / "settings.json").read_text())
    settings[section] |= values
    (run / "settings.json").write_text(json.dumps(settings))


def test_moved_run_resumes_and_logs_each_launch(run, cli):
    arguments = ["train", "project/runs/first", "--resume", "--set", "train.steps=2", "--json"]
    result = cli(*arguments)
    assert result.json()["checkpoint"] == str(run / "checkpoints/step-0000002")
    assert json.loads((run / "settings.json").read_text())["train"]["seed"] == 3
    launches = [json.loads(line) for line in (run / "launches.jsonl").read_text().splitlines()]
    assert [launch["step"] for launch in launches] == [0, 1]
    assert (launches[1]["command"][1:], launches[1]["version"]) == (arguments, acot.__version__)
    log = (run / "acot.log").read_text()
    assert all(re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d[+-]", line) for line in log.splitlines())
    for text in ("Finished at step 1.", "Changing train.steps from 1 to 2.", "Step 2/2  loss"):
        assert log.count(text) == 1


def test_mix_table_of_earlier_release_inherits_its_default_values(run):
    tables = [table.model_dump(mode="json") for table in load_training_config(run, (), True).data.mix]
    edit_settings(run, "data", mix=tables)
    datasets = load_training_config(run, (), True).data.list_dataset_configs()
    assert [dataset.instruction for dataset in datasets] == ["wave left", "wave right"]


def test_run_moved_alone_keeps_its_data_paths(run, tmp_path):
    config = load_training_config(run, (), True)
    (run / "settings.json").write_text(config.model_dump_json())
    moved = load_training_config(run.rename(tmp_path / "renamed"), (), True)
    assert moved.train.out == tmp_path / "renamed"
    assert [table.path for table in moved.data.mix] == [tmp_path / "project" / name for name in "ab"]


@pytest.mark.parametrize(
    ("suffix", "options", "message"),
    [
        ("", [], "Add --resume"),
        ("checkpoints/step-0000001", ["--resume"], "pass its run directory"),
        ("..", ["--resume"], "no run has started there"),
        ("", ["--resume", "--set", "train.out=other"], "resumes in its own directory"),
        ("", ["--resume", "--set", "data.mix=[{path='absent'}]"], "dataset is not at"),
        ("", ["--resume", "--set", "train.eval_every=5"], "requires train.eval_suite"),
    ],
)
def test_invalid_resume_changes_no_file(run, cli, suffix, options, message):
    files = snapshot_files(run)
    result = cli("train", run / suffix, *options, "--json")
    assert result.code == 1
    assert message in result.json()["error"]
    assert snapshot_files(run) == files


@pytest.mark.parametrize(
    "values",
    [
        {"eval_suite": "module:Suite"},
        {"eval_suite": "gym:module:Env-v0"},
        {"eval_options": {"success": "a:b"}},
    ],
)
def test_stored_settings_cause_no_import(run, values):
    edit_settings(run, "train", **values)
    for source in (run, build_config(None, run)):
        with pytest.raises(acot.ConfigError, match="imports code"):
            acot.train(source, resume=True)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--set", "data.path=https://user:SECRET@host/data"],
        ["wss:/SECRET@host:8000"],
        ["https://host/data?signature=SECRET&expires=1"],
        ["--set", "train.eval_options={api_key = 'a SECRET', size = 3}"],
        ['{"password": "SECRET"}'],
        ["--hub-token", "SECRET"],
        ["--password=SECRET"],
        ["hf_" + "SECRET" * 6],
    ],
)
def test_remove_command_secrets_keeps_other_arguments(arguments):
    public = ["train.tokenizer=a.model", "model.keypoints=2", "hf://owner/name@v1", "/runs/a@best"]
    redacted = remove_command_secrets(public + arguments)
    assert redacted[:4] == public
    assert "SECRET" not in " ".join(redacted)


def test_run_log_receives_messages_that_the_caller_hides(tmp_path, caplog, monkeypatch):
    def fail_after_messages():
        with capture_run_log() as run_log:
            logger.info("hidden")
            run_log.start(tmp_path, 0)
            logger.warning("shown")
            warnings.warn("deprecated", stacklevel=1)
            raise acot.AcotError("https://user:SECRET@host failed")

    monkeypatch.setattr(sys, "argv", ["script.py", "--token", "SECRET"])
    logging.getLogger("acot").setLevel(logging.WARNING)
    logger = logging.getLogger("acot.training")
    with pytest.warns(match="deprecated"), pytest.raises(acot.AcotError):
        fail_after_messages()
    assert caplog.messages == ["shown"]
    assert not logger.isEnabledFor(logging.INFO)
    assert [line.partition(" ")[2] for line in (tmp_path / "acot.log").read_text().splitlines()[1:]] == [
        "INFO hidden",
        "WARNING shown",
        "WARNING deprecated",
        "ERROR https://REDACTED@host failed",
    ]
    assert b"SECRET" not in b"".join(snapshot_files(tmp_path).values())


@pytest.mark.parametrize(
    ("module", "function", "saved_steps"),
    [
        (setup, "prepare_training_data", [1]),
        (trainer, "plan_training", [1]),
        (trainer, "iter_batches", [1, 2]),
    ],
)
def test_sigusr1_stops_with_requeue_status(run, cli, monkeypatch, module, function, saved_steps):
    def call_after_signal(*arguments, original=getattr(module, function), **keywords):  # noqa: B008
        os.kill(os.getpid(), signal.SIGUSR1)
        assert module is trainer  # Data preparation is aborted.
        return original(*arguments, **keywords)

    monkeypatch.setattr(module, function, call_after_signal)
    result = cli("train", run, "--resume", "--set", "train.steps=9", "--json")
    assert (result.code, result.json()["finished"]) == (138, False)
    assert result.json()["error"]
    assert list_saved_steps(run) == saved_steps
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
