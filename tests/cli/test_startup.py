"""Commands do not import slow modules that they do not need."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import acot
from tests.data.builders import write_acot_episode
from tests.data.layouts import write_rlds
from tests.training.runs import build_toy_config, write_config

INSPECTION_PROGRAM = """
import sys
from acot_cli.main import app
inspections = [["data", "inspect", "data", "--sheet", "sheet.png"], ["data", "inspect", "rlds"]]
for arguments in (["--help"], ["init", "pi05"], *inspections):
    assert not app(arguments, standalone_mode=False), arguments
    assert "torch" not in sys.modules, arguments
"""
TRAINING_PROGRAM = """
import sys
from acot_cli.main import app
for arguments in (["train", sys.argv[1]], ["export", "run", "exported"]):
    assert not app(arguments, standalone_mode=False), arguments
    assert not {"torch._dynamo", "sympy"} & set(sys.modules), arguments
"""


def test_help_init_and_inspect_do_not_import_torch(tmp_path):
    write_acot_episode(tmp_path / "data/only.h5", frames=10)
    write_rlds(tmp_path / "rlds")
    completed = subprocess.run(
        [sys.executable, "-c", INSPECTION_PROGRAM], cwd=tmp_path, capture_output=True, text=True
    )
    assert completed.returncode == 0, completed.stderr
    assert {"config.toml", "sheet.png"} <= {file.name for file in tmp_path.iterdir()}


def test_train_and_export_do_not_import_compiler(demonstrations, tmp_path):
    config = write_config(
        build_toy_config(demonstrations, tmp_path / "run", steps=1), tmp_path / "config.toml"
    )
    completed = subprocess.run(
        [sys.executable, "-c", TRAINING_PROGRAM, config], cwd=tmp_path, capture_output=True
    )
    assert completed.returncode == 0, completed.stderr


def test_uninstalled_checkout_runs_and_sets_openmp_wait_policy(tmp_path):
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "acot" not in entry.name:
            (tmp_path / entry.name).symlink_to(entry)
    for name in ("acot", "acot_cli", "templates"):
        (tmp_path / name).symlink_to(Path(__file__).parents[2] / name)
    program = (
        "import os; from acot_cli.main import app; app(['--version'], standalone_mode=False); "
        "print(os.environ['OMP_WAIT_POLICY'])"
    )
    environment = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    output = subprocess.check_output([sys.executable, "-S", "-c", program], cwd=tmp_path, env=environment)
    assert output.decode().split() == ["acot", acot.__version__, "PASSIVE"]
