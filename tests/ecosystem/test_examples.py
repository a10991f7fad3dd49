"""The examples, through the `acot` script as in their docstrings. The robot's is installed with pip."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from acot import open_dataset
from tests.conformance.examples import write_npz_dataset
from tests.conftest import EXAMPLES
from tests.serving.peers import run_stock_server

SERVER_METADATA = """
data_fps = 30
data_action_type = "position"
data_joint_unit = "rad"
data_gripper_unit = "fraction"
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLES, tmp_path / "examples"))
    monkeypatch.delenv("ACOT_API_KEY", raising=False)
    Path("config.toml").write_text('[data]\npath = "data"\n[train]\nout = "run"\nsteps = 4\nbatch_size = 4\n')


@pytest.fixture
def installed_robot(tmp_path, monkeypatch):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", "./robot_plugin"], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    shutil.copy("robot_plugin/arm7.toml", ".")


def run_acot(command, expected_code=0):
    script = Path(sys.executable).with_name("acot")
    process = subprocess.run(
        [script, *command.split(), "--json"], capture_output=True, text=True, check=False
    )
    assert process.returncode == expected_code, process.stderr
    return json.loads(process.stdout)


def test_robot_plugin_has_at_most_80_lines():
    files = [file for file in (EXAMPLES / "robot_plugin").iterdir() if file.is_file()]
    assert sum(len(file.read_text().splitlines()) for file in files) <= 80


def test_robot_plugin_runs_policy_trained_on_custom_format(installed_robot):
    assert run_acot("plugins")["robots"]["arm7"]["package"] == "acot-arm7"
    assert run_acot("check-plugin robot arm7")["passed"]
    write_npz_dataset(Path("data"), episode_count=4, frame_count=60)
    run_acot("--plugin npz_format:NpzReader train config.toml")
    run_acot("run --robot arm7 --checkpoint run --task wave --max-seconds 1 --yes --out rollouts")
    rollouts = open_dataset("rollouts", {"keep_failed": True})
    assert rollouts.embodiment.action_dim == 8
    assert np.ptp(rollouts[0].state[:, :7], axis=0).min() > 0


def test_robot_plugin_is_guarded(installed_robot):
    def plan_jump(request):
        actions = np.tile(request["state"], (30, 1))
        actions[1:, 0] = 2.2
        return {"actions": actions}

    Path("arm7.toml").write_text(SERVER_METADATA + Path("arm7.toml").read_text())
    options = "--task wave --max-seconds 5 --yes --out rollouts"
    with run_stock_server(plan_jump) as url:
        run_acot(f"run --robot arm7 --checkpoint {url}?layout=own {options}")
    commands = open_dataset("rollouts", {"keep_failed": True})[0].action[:, 0]
    assert commands.max() == pytest.approx(2)  # The joint's limit, in radians
    assert np.abs(np.diff(commands)).max() == pytest.approx(np.radians(60) / 30, rel=1e-4)


def test_environment_and_backbone_work_in_workers():
    suite = "--suite reach_environment:ReachSuite --workers 2"
    Path("lab_backbone.py").write_text("from acot.backbones.tiny import SPEC")
    run_acot(f"data record {suite} --episodes 4 --out data")
    assert run_acot(f"eval expert {suite} --episodes 4")["success_rate"] == 1
    run_acot("train config.toml --set model.backbone=lab_backbone:SPEC")
    assert "--plugin lab_backbone:SPEC" in run_acot(f"eval run {suite}", expected_code=1)["error"]
    assert run_acot(f"--plugin lab_backbone:SPEC eval run {suite} --episodes 2")["episodes"] == 2


def test_control_loop_runs(trained_run):
    output = subprocess.check_output([sys.executable, "control_loop.py", trained_run, "1"], text=True)
    assert "of 1 episodes succeeded" in output
