import json
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import acot
from acot.config import DatasetConfig
from acot.data.dataset import open_dataset
from acot.data.episode_file import read_plans, write_episode
from acot.envs.pick import PickEnv
from acot.envs.piper import EMBODIMENT
from acot.envs.record import lock_recording_directory
from acot.evaluation.dataset import open_evaluation_dataset
from acot.evaluation.open_loop import compute_open_loop_metrics
from tests.conftest import snapshot_files
from tests.data.builders import write_acot_episode

SHORT_TRAINING = ("--set", "train.steps=3", "--set", "train.batch_size=4")


def write_modified_episode(demonstrations, target, embodiment=EMBODIMENT, scale=1):
    source = open_dataset(demonstrations / "episode_00000.h5")
    episode = source.read_episode(0)
    images = {name: np.stack(list(source.iter_frames(0, name))) for name in embodiment.cameras}
    write_episode(target, embodiment, replace(episode, state=episode.state * scale), images)


def test_commands_run_from_recording_to_figure(cli, tmp_path):
    assert (
        cli(
            "data",
            "record",
            "--suite",
            "pick",
            "--out",
            "data",
            "--episodes",
            2,
            "--task",
            "pick the blue doll",
        ).code
        == 0
    )
    initial_files = snapshot_files(tmp_path)
    assert cli("data", "record", "--suite", "pick", "--out", "data", "--episodes", 2, "--task", 0).code == 0
    assert initial_files.items() <= snapshot_files(tmp_path).items()
    report = cli("data", "inspect", "data", "--json").json()
    assert (report["episodes"], report["instructions"]) == (4, ["pick the blue doll", "pick the red cube"])

    assert cli("init", "tiny").code == 0
    assert "already exists" in cli("init", "tiny").err
    assert cli("data", "prepare", "config.toml", "--json").json()["held_out_episodes"] == 1
    assert cli("train", "config.toml", *SHORT_TRAINING, "--json").json()["step"] == 3
    errors = cli("eval", "runs/tiny", "--data", "data", "--json").json()
    assert (errors["episodes"], errors["held_out"]) == (1, True)
    assert all(errors[f"{name}_rmse"] > 0 for name in ("action", "reference", "oracle_action", "baseline"))
    assert cli("viz-ref", "runs/tiny", "data", "-o", "plot.png", "--json").json()["held_out"]
    assert Image.open("plot.png").width > 1000


def test_commands_support_model_without_reasoners(cli, demonstrations):
    cli("init", "tiny")
    overrides = (
        "--set",
        "model.ear=false",
        "--set",
        "model.iar=none",
        "--set",
        f"data.path={demonstrations}",
    )
    assert cli("train", "config.toml", *SHORT_TRAINING, *overrides).code == 0
    errors = cli("eval", "runs/tiny", "--data", demonstrations, "--episodes", 1, "--json").json()
    assert errors["reference_rmse"] is errors["oracle_action_rmse"] is None
    options = ("--task", "pick the red can", "--checkpoint", "runs/tiny", "--max-seconds", 1.2)
    assert cli("run", "--robot", "sim", *options).code == 0
    assert cli("viz-ref", "runs/tiny", "runs/sim/episode_00000.h5").code == 0


def test_demo_writes_outputs_and_is_idempotent(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(PickEnv, "max_steps", 45)  # Enough for the expert. An untrained policy uses all.
    arguments = ("demo", "--episodes", 24, "--steps", 2, "--scenes", 2, "--json")
    result, demo = cli(*arguments).json(), tmp_path / "runs/demo"
    assert json.loads((demo / "eval.json").read_text()) == result
    assert len(list(demo.glob("data/*.h5"))) == 24
    assert '"name":"joint1","unit":"rad"' in (demo / "reference.html").read_text()
    weights = snapshot_files(demo / "checkpoints")
    assert cli(*arguments).json() == result
    assert snapshot_files(demo / "checkpoints") == weights
    assert "contains no demo" in cli("demo", "--out", "runs").err
    assert "contains a demo with --episodes 24 --steps 2" in cli("demo", "--episodes", 25, "--steps", 2).err

    completed = cli("run", "--robot", "sim", "--task", "pick up the blue doll", "--json")
    assert completed.err.count("out-of-vocabulary words: up") == 1
    run = completed.json()
    assert "blue doll" in run["objects"]
    assert len(open_dataset(tmp_path / run["episode"]).source.read_episode(0)) == run["steps"]
    assert list(read_plans(tmp_path / run["episode"])) == list(range(0, run["steps"], 5))
    with av.open(run["video"]) as video:
        assert video.streams.video[0].frames == run["steps"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_run_saves_interrupted_trial_without_label(cli, trained_run, monkeypatch, signal_number):
    monkeypatch.setattr(PickEnv, "step", lambda *_: os.kill(os.getpid(), signal_number))
    completed = cli(
        "run", "--robot", "sim", "--task", "pick the red can", "--checkpoint", trained_run, "--json"
    )
    result = completed.json()
    assert (completed.code, result["steps"], result["success"], result["interrupted"]) == (130, 1, None, True)
    assert len(open_dataset(Path(result["episode"]), DatasetConfig(keep_failed=True)).read_episode(0)) == 1


@pytest.mark.parametrize("group", [[], ["data"], ["robot"], ["bench"]])
def test_help_truncates_no_summary(cli, monkeypatch, group):
    monkeypatch.setenv("COLUMNS", "80")
    summaries = cli(*group, "--help").out.partition("Commands:\n")[2].splitlines()
    assert summaries and [line for line in summaries if line.endswith("...")] == []


def test_record_rejects_locked_directory(cli, tmp_path):
    with lock_recording_directory(tmp_path / "data"):
        assert "another process is recording" in cli("data", "record", "--suite", "pick", "--out", "data").err


def test_eval_selects_tasks_by_name_and_index(cli):
    result = cli(
        "eval", "expert", "--suite", "pick", "--tasks", "pick the blue doll", "0,1", "--episodes", 4, "--json"
    ).json()
    assert {task: scores["episodes"] for task, scores in result["tasks"].items()} == {
        "pick the blue doll": 2,
        "pick the red cube": 1,
        "pick the green cube": 1,
    }
    assert (result["successes"], result["success_rate"], result["interval"][1]) == (4, 1, pytest.approx(1))


def test_open_loop_metrics_match_reference_implementation(trained_run, demonstrations):
    class OffsetPolicy(acot.Policy):
        """Predicts the current state as the actions, and the state plus 1 as the reference."""

        embodiment = EMBODIMENT

        def plan_batch(self, requests):
            trajectories = (np.tile(request.observation.state, (1, 3, 1)) for request in requests)
            return [
                acot.Plan(trajectory, np.arange(3), trajectory + 1, np.arange(3) * 4)
                for trajectory in trajectories
            ]

    evaluation_dataset = open_evaluation_dataset(demonstrations, acot.load(trained_run).manifest)

    def compute_rmse(stride, offset):
        errors = [
            action - episode.state[frame] - offset
            for episode in map(evaluation_dataset.read_episode, range(4))
            for frame in range(len(episode))
            for action in episode.action[frame::stride][:3]
        ]
        return pytest.approx(np.sqrt(np.mean(np.square(errors))), rel=1e-5)

    result = compute_open_loop_metrics(OffsetPolicy(), evaluation_dataset, range(4), seed=0)
    assert (result.action_rmse, result.reference_rmse) == (compute_rmse(1, 0), compute_rmse(4, 1))
    assert (result.baseline, result.baseline_rmse) == ("holding still", compute_rmse(1, 0))


def test_viz_ref_escapes_instruction(cli, trained_run, demonstrations, tmp_path):
    text = r"pick </script><b>$\frac$ {x}"
    for name in ("page.html", "page.png"):
        assert cli("viz-ref", trained_run, demonstrations, "--instruction", text, "-o", name).code == 0
    page = (tmp_path / "page.html").read_text()
    assert json.dumps(text).replace("<", r"\u003c") in page
    assert "<b>" not in page


@pytest.fixture(scope="module")
def invalid_inputs(trained_run, demonstrations, tmp_path_factory):
    directory = tmp_path_factory.mktemp("invalid_inputs")
    (directory / "empty").mkdir()
    shutil.copytree(trained_run, directory / "run")
    corrupt_checkpoint = shutil.copytree(trained_run / "checkpoints/step-0000008", directory / "corrupt")
    (corrupt_checkpoint / "model.safetensors").write_bytes(b"truncated")
    write_acot_episode(directory / "other.h5")
    write_modified_episode(demonstrations, directory / "good.h5")
    write_modified_episode(demonstrations, directory / "degrees.h5", scale=57.3)
    write_modified_episode(
        demonstrations, directory / "one_camera.h5", replace(EMBODIMENT, cameras=("front",))
    )
    write_modified_episode(demonstrations, directory / "faster.h5", replace(EMBODIMENT, fps=30))
    return directory


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train absent.toml", "absent.toml: no such config file"),
        ("train config.toml", "data: no such file or directory"),
        ("train config.toml --set data.path=empty", "empty: the directory is empty"),
        ("train config.toml --set train.steps=soon", "train.steps = 'soon'"),
        ("train config.toml --set train.out=run", "already contains a run"),
        ("eval corrupt --suite pick", "model.safetensors: the checkpoint is corrupt"),
        ("eval absent --suite pick", "absent: no such checkpoint"),
        ("eval ~nobody-here --suite pick", "no such checkpoint"),
        ("eval empty --suite pick", "contains no checkpoint.json"),
        ("eval run", "either --suite"),
        ("eval run --suite pik", "Did you mean 'pick'?"),
        ("eval run --suite pick --tasks 99", "Task indices range from 0 to 23"),
        ("eval run --data other.h5", "incompatible with the checkpoint: the robot is 'arm', not 'piper'"),
        ("eval run --data degrees.h5", "as if in other units (joint1"),
        ("eval run --data one_camera.h5", "there is no camera 'wrist'"),
        ("eval run --data faster.h5", "the control frequency is 30 Hz, not 10 Hz"),
        ("viz-ref run other.h5", "the robot is 'arm', not 'piper'"),
        ("viz-ref run good.h5 --episode 1", 'has no episode "1"'),
        ("viz-ref run good.h5 -o good.h5", "must end in .html or .png"),
        ("viz-ref run good.h5 -o good.h5/page.html", "good.h5"),
        ("run --robot sim --task dance --checkpoint run", "No word of the instruction 'dance'"),
        ("run --robot sim --task pick", "runs/demo: no such checkpoint"),
        ("run --robot ur5 --task pick", "no profile ur5.toml"),
        ("init tini", "Did you mean 'tiny'?"),
    ],
)
def test_invalid_input_gives_short_error_and_changes_no_file(cli, invalid_inputs, tmp_path, command, message):
    cli("init", "tiny")
    shutil.copytree(invalid_inputs, tmp_path, dirs_exist_ok=True)
    files_before = snapshot_files(tmp_path)
    result = cli(*command.split())
    assert (result.code, result.out) == (1, "")
    assert message in result.err
    assert len(result.err) < 600
    assert snapshot_files(tmp_path) == files_before


def test_real_dataset_trains_and_beats_baseline(cli, samples):
    data = samples / "lerobot_v21_cr5_real"
    cli("init", "tiny")
    assert cli("train", "config.toml", "--set", f"data.path={data}", "--set", "train.steps=400").code == 0
    errors = cli("eval", "runs/tiny", "--data", data, "--json").json()
    assert errors["episodes"] == 1
    assert errors["action_rmse"] < errors["baseline_rmse"]
    assert cli("viz-ref", "runs/tiny", data, "--json").json()["held_out"]
    assert "another robot" in cli("eval", "runs/tiny", "--suite", "pick").err
