import importlib
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from acot.config import Config
from acot.envs.record import record_demonstrations
from acot.training.trainer import train
from acot_cli.main import main

EXAMPLES = Path(__file__).parents[1] / "examples"
SHARED = Path(__file__).parents[2] / "shared"

if not torch.cuda.is_available():  # Triton reads the variable on import.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def samples():
    """Third-party datasets, which are not committed."""
    if not (SHARED / "samples").is_dir():
        pytest.skip("the sample datasets are missing from ../shared/samples")
    return SHARED / "samples"


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACOT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("STORAGE_EMULATOR_HOST", "none://")  # A gs:// URI then fails without opening a socket.
        yield


@pytest.fixture(autouse=True)
def isolate_added_plugins(monkeypatch):
    monkeypatch.setenv("ACOT_PLUGINS", "")  # `add_plugin` appends to it.
    monkeypatch.setattr("acot.registry._plugin_packages", set())


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Write a module into the working directory, which is not on `sys.path`, as with the `acot` script."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    names = []

    def write_source(name, source):
        (tmp_path / f"{name}.py").write_text(source, encoding="utf-8")
        importlib.invalidate_caches()
        names.append(name)

    yield write_source
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture(scope="session")
def demonstrations(tmp_path_factory):
    from acot.envs.pick import TASKS  # MuJoCo fixes its renderer on import, before other suites select one.

    directory = tmp_path_factory.mktemp("demonstrations")
    record_demonstrations("pick", TASKS, directory, range(24), seed=0)
    return directory


@pytest.fixture(scope="session")
def trained_run(demonstrations, tmp_path_factory):
    """A run with checkpoints at steps 4 and 8. Copy it before changing it."""
    config = build_small_config(demonstrations, tmp_path_factory.mktemp("run"))
    train(config)
    return config.train.out


@pytest.fixture
def cli(monkeypatch, capfd, tmp_path):
    """Run the command in an empty directory. An unhandled exception fails the test."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["acot", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capfd.readouterr()
        return SimpleNamespace(code=exit_info.value.code or 0, out=out, err=err, json=lambda: json.loads(out))

    return run_command


def build_small_config(data, output_directory, model=None, **train):
    return Config(
        data={"path": data},
        model={"flow_steps": 2} | (model or {}),
        train={
            "out": output_directory,
            "steps": 8,
            "batch_size": 8,
            "save_every": 4,
            "log_every": 2,
            "device": "cpu",
        }
        | train,
    )


def snapshot_files(directory):
    return {
        path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"
    }
