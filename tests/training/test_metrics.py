import sys

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import acot
from acot.training import run_directory
from acot.training.trainer import train
from tests.conftest import build_small_config


def test_run_writes_plot_and_no_optional_logs_by_default(trained_run):
    assert Image.open(trained_run / "loss.png").width > 1000
    files = {path.name for path in trained_run.glob("[!.]*")}
    logs = {"acot.log", "launches.jsonl", "metrics.jsonl"}
    assert files == {"checkpoints", "loss.png", "plan.json", "settings.json", *logs}


def test_tensorboard_and_wandb_receive_metrics_across_resume(demonstrations, tmp_path, monkeypatch):
    directories = {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in (directories | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}).items():
        monkeypatch.setenv(name, value)
    for steps in (2, 4):
        train(
            build_small_config(demonstrations, tmp_path, steps=steps, log_to=["tensorboard", "wandb"]),
            resume=True,
        )
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    records = run_directory.read_metrics(tmp_path)
    assert [(event.step, event.value) for event in events] == [
        (record["step"], pytest.approx(record["loss"])) for record in records
    ]
    wandb_files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in wandb_files} == {f"run-{(tmp_path / 'wandb-id').read_text()}.wandb"}
    assert any(repr(records[-1]["loss"]).encode() in file.read_bytes() for file in wandb_files)


def test_missing_logger_error_names_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(acot.AcotError, match=r'pip install "\.\[wandb\]"'):
        train(build_small_config(tmp_path / "absent", tmp_path, log_to=["wandb"]))
