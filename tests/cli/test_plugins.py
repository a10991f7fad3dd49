"""Broken plugins, plugins that are not installed, and stored names that must not be imported."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from acot.checkpoints.manifest import find_checkpoint, read_manifest, write_manifest
from acot.config import ModelConfig
from acot.errors import AcotError
from acot.registry import add_plugin
from acot.training.run_directory import read_settings
from tests.conformance.examples import mutate_example, write_npz_dataset
from tests.data.builders import prepare_test_data, use_workers
from tests.test_registry import install_plugin  # noqa: F401

FAILING_READER = """
from acot.data.formats.base import DatasetReader
print("imported")
class Reader(DatasetReader):
    can_read = classmethod(lambda cls, path: 1 / 0)
"""
BACKBONE_SOURCE = "from acot.backbones.tiny import SPEC"


@pytest.fixture
def broken_plugins(install_plugin, write_module):  # noqa: F811
    write_module("failing_reader", FAILING_READER)
    write_module("npz_format", mutate_example("npz_format.py"))
    formats = "a = absent:Reader\nb = failing_reader:Reader\nRLDS = math:pi\nnpz = npz_format:NpzReader"
    groups = ("robots", "cameras", "envs", "backbones")
    install_plugin(
        {f"acot.{group}": "bad = acot_plugin:value" for group in groups} | {"acot.dataset_formats": formats}
    )


def test_plugins_lists_errors_of_broken_plugins(cli, broken_plugins):
    result = cli("plugins", "--json").json()
    for group in ("robots", "cameras", "envs", "backbones"):
        assert (
            "'bad' (acot_plugin:value, from the package acot-plugin) must be" in result[group]["bad"]["error"]
        )
    assert [name for name, status in result["dataset_formats"].items() if status["error"]] == ["RLDS", "a"]
    assert result["backbones"]["tiny"] == {
        "target": "acot.backbones.tiny:SPEC",
        "package": "acot",
        "error": None,
    }
    assert "  npz: npz_format:NpzReader (acot-plugin)\n" in cli("plugins").out


def test_broken_formats_do_not_affect_other_datasets(cli, broken_plugins, demonstrations):
    assert cli("data", "inspect", write_npz_dataset(Path("data")), "--json").json()["episodes"] == 2
    assert cli("data", "inspect", next(demonstrations.glob("*.h5")), "--json").json()["episodes"] == 1
    Path("notes.txt").touch()
    errors = cli("data", "inspect", "notes.txt").err
    assert "format 'a' (absent:Reader, from the package acot-plugin) cannot be loaded" in errors
    assert "failed to probe notes.txt: ZeroDivisionError" in errors


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "NpzReader(DatasetReader)",
            "NpzReader",
            "must be a subclass of acot.data.formats.base.DatasetReader",
        ),
        ("any(path.glob", "any(path.globe", "'npz_format:NpzReader' failed to probe data: AttributeError"),
        ("sorted(path.glob", "sorted(path.globe", "'globe', in the plugin npz_format ("),
    ],
)
def test_plugin_option_reports_broken_format(cli, write_module, old, new, message):
    write_module("npz_format", mutate_example("npz_format.py", (old, new)))
    result = cli(
        "--plugin", "npz_format:NpzReader", "data", "inspect", write_npz_dataset(Path("data")), "--json"
    )
    assert result.code == 1
    assert message in result.err
    assert message in result.json()["error"]


def test_edited_format_invalidates_cache_and_runs_in_workers(write_module, monkeypatch):
    write_npz_dataset(Path("data"), episode_count=3)
    write_module("npz_format", mutate_example("npz_format.py"))
    add_plugin("npz_format:NpzReader")
    assert prepare_test_data(Path("data")).load_batch(np.arange(1)).inputs[0].any()
    del sys.modules["npz_format"]
    write_module("npz_format", mutate_example("npz_format.py", ("yield from", "yield from 0 *")))
    use_workers(monkeypatch)
    assert not prepare_test_data(Path("data")).load_batch(np.arange(24)).inputs[0].any()


@pytest.fixture
def foreign_run(trained_run, write_module):
    """A valid run whose settings and last checkpoint name a module in the working directory."""
    write_module("lab_backbone", BACKBONE_SOURCE)
    run_directory = shutil.copytree(trained_run, Path("run"))
    rename_backbone(run_directory, "lab_backbone:SPEC")
    return run_directory


def rename_backbone(run_directory, name):
    manifest = read_manifest(checkpoint := find_checkpoint(str(run_directory)))
    codec = replace(manifest.codec, model=manifest.codec.model.model_copy(update={"backbone": name}))
    write_manifest(checkpoint, manifest.model_copy(update={"codec": codec}), manifest.checksums)
    settings = json.loads((run_directory / "settings.json").read_text())
    settings["model"]["backbone"] = name
    (run_directory / "settings.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(
    "command",
    [
        "eval run --suite pick",
        "eval run@best --data DATA",
        "export run exported",
        "viz-ref run DATA",
        "run --robot sim --checkpoint run --task pick",
        "bench train run",
        "bench train run@4",
        "train config.toml --set data.path=DATA --set train.start=run",
        "train config.toml --set data.path=DATA --set train.out=run --resume",
    ],
)
def test_stored_backbone_is_not_imported(cli, foreign_run, demonstrations, command):
    Path("config.toml").touch()
    result = cli(*(argument.replace("DATA", str(demonstrations)) for argument in command.split()))
    assert result.code == 1
    assert "acot --plugin lab_backbone:SPEC COMMAND" in result.err
    assert "lab_backbone" not in sys.modules


@pytest.mark.parametrize("source", ["option", "variable", "config", "entry point"])
def test_stored_backbone_loads_once_user_names_it(cli, foreign_run, monkeypatch, install_plugin, source):  # noqa: F811
    if source == "option":
        assert cli("--plugin", "lab_backbone:SPEC", "export", "run", "exported").code == 0
    elif source == "variable":
        monkeypatch.setenv("ACOT_PLUGINS", "math:pi, lab_backbone:SPEC")
    elif source == "config":
        ModelConfig(backbone="lab_backbone:SPEC")
    else:
        install_plugin({"acot.backbones": "lab = lab_backbone:SPEC"})
    assert read_manifest(find_checkpoint("run")).codec.model.backbone == "lab_backbone:SPEC"
    assert read_settings(foreign_run).model.backbone == "lab_backbone:SPEC"


def test_random_stored_backbone_name_is_not_imported(write_module):
    write_module("lab_backbone", BACKBONE_SOURCE)
    rng, parts = np.random.default_rng(0), ["", ":", ".", " ", ",", "\n", "[extra]", ":SPEC", "tiny"]
    for prefix, separator, suffix in rng.choice(parts, (200, 3)):
        with pytest.raises(AcotError, match=r"is not installed|cannot cause an import"):
            ModelConfig.model_validate_json(
                json.dumps({"backbone": f"{prefix}lab_backbone{separator}SPEC{suffix}"})
            )
    assert "lab_backbone" not in sys.modules


def test_checkpoint_names_missing_backbone_plugin(trained_run, tmp_path):
    rename_backbone(run_directory := shutil.copytree(trained_run, tmp_path / "run"), "qwen")
    with pytest.raises(AcotError, match=r"checkpoint\.json: The backbone 'qwen' is not installed"):
        read_manifest(find_checkpoint(str(run_directory)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("format RLDS", "requires --data"),
        ("env pick --move", "--move applies only to KIND 'robot'"),
        ("robot arm --move", "To confirm, pass --yes"),
    ],
)
def test_check_plugin_rejects_mismatched_options(cli, arguments, message):
    assert message in cli("check-plugin", *arguments.split()).err
