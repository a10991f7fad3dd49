"""The settings and inputs of a resumed run, and the files that a run must not overwrite."""

import json
import shutil

import h5py
import pytest

import acot
from acot.checkpoints.manifest import get_checkpoint_directory
from acot.config import load_config
from acot.training.resume_settings import restore_settings
from acot.training.trainer import train
from tests.conftest import snapshot_files
from tests.training.runs import write_config
from tests.training.small_runs import build_config, build_setup, write_dataset

pytestmark = pytest.mark.usefixtures("disable_plots")


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    """A fine-tune at step 1, whose learning rate came from --set."""
    directory = tmp_path_factory.mktemp("project")
    data = write_dataset(directory / "data", range(3))
    for seed, name in enumerate(("parent", "other")):
        train(build_config(data, directory / name, seed=seed))
    train(load_project(directory, "train.learning_rate=1e-5"))
    return directory


@pytest.fixture
def project(trained_project, tmp_path):
    return shutil.copytree(trained_project, tmp_path / "project")


def load_project(directory, *overrides, **train):
    config = build_config("data", "run", **{"start": "parent", "learning_rate": 1e-3, "seed": 4} | train)
    return load_config(write_config(config, directory / "config.toml"), overrides)


def read_stored_settings(project):
    return json.loads((project / "run/settings.json").read_text())["train"]


def test_resume_keeps_overrides_and_records_explicit_changes(project, caplog):
    train(load_project(project, steps=2), resume=True)
    assert read_stored_settings(project)["learning_rate"] == 1e-5
    assert "Keeping the run's train.learning_rate = 1e-05" in caplog.messages[0]
    assert "Changing train.steps from 1 to 2." in caplog.messages

    train(load_project(project, "train.learning_rate=2e-5", steps=3), resume=True)
    assert read_stored_settings(project)["learning_rate"] == 2e-5
    changes = json.loads((project / "run/changes.json").read_text())["changes"]
    assert {"step": 1, "key": "train.steps", "previous_value": 1, "value": 2} in changes
    assert {"step": 2, "key": "train.learning_rate", "previous_value": 1e-5, "value": 2e-5} in changes


def test_omitted_hyperparameters_come_from_run(project):
    config, _ = restore_settings(build_config(project / "data", project / "run"), True)
    assert (config.train.seed, config.train.learning_rate) == (4, 1e-5)


def test_overridden_epochs_replace_stored_steps(project):
    config, _ = restore_settings(load_project(project, "train.epochs=200"), True)
    assert config.train.resolve_schedule(38).steps == 3800


def test_format_3_run_changes_only_by_override(project):
    file = get_checkpoint_directory(project / "run", 1) / "checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 3, "inputs": None}))
    (project / "run/changes.json").unlink()
    config, _ = restore_settings(load_project(project, "train.steps=9", batch_size=7), True)
    assert (config.train.steps, config.train.batch_size, config.train.learning_rate) == (9, 2, 1e-5)
    build_setup(config, resume=True)  # The project was moved, with its train.start.


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.seed=5"], "cannot change train.seed from 4 to 5, because the run is finished"),
        (["train.steps=2", "train.recompute_statistics=true"], "applies only to a new run"),
        (["train.steps=2", "train.tokenizer=tokenizer.model"], "applies only to a new run"),
        (["train.steps=2", "train.start={}/other"], "has different weights"),
        (["train.steps=2", "data.instruction=wave wave"], "the instructions have changed"),
        (["train.steps=2", 'data.cameras={{front="wrist", wrist="front"}}'], "the images have changed"),
        (["train.steps=2", "data.held_out=0"], "applies only to a new run"),
        (["train.steps=2", "data.exclude=[0]"], "episodes"),
    ],
)
def test_resume_rejects_incompatible_change(project, overrides, message):
    files = snapshot_files(project / "run")
    with pytest.raises(acot.AcotError, match=message):
        train(load_project(project, *(override.format(project) for override in overrides)), resume=True)
    assert snapshot_files(project / "run") == files


def test_run_keeps_its_episodes_and_split_when_selection_changes(project):
    def build_data(resume):
        output_directory = "run" if resume else "new"
        return build_setup(load_project(project, steps=2, out=output_directory), resume).data

    expected = build_data(resume=True)
    _, *training_indices = sorted(range(3), key=lambda index: expected.fingerprints[0][index])
    with h5py.File(project / f"data/episode_{training_indices[0]}.h5", "a") as file:
        file.create_group("plans")  # A trial without a success label
    with h5py.File(project / f"data/episode_{training_indices[1]}.h5", "a") as file:
        file.attrs["validation"] = True
    assert len(build_data(resume=False).fingerprints[0]) == 2
    actual = build_data(resume=True)
    assert (actual.trained_on, actual.fingerprints) == (expected.trained_on, expected.fingerprints)
    assert not actual.datasets[0].get_portable_config().keep_failed

    (write_dataset(project / "more", [9]) / "episode_0.h5").rename(project / "data/episode_9.h5")
    with pytest.raises(acot.AcotError, match="episodes"):
        build_data(resume=True)


def test_resume_rejects_changed_pretrained_weights_unless_start_is_omitted(project):
    shutil.rmtree(project / "parent")
    (project / "other").rename(project / "parent")
    with pytest.raises(acot.AcotError, match="has different weights"):
        build_setup(load_project(project), resume=True)
    setup = build_setup(build_config(project / "data", project / "run", steps=2), resume=True)
    assert setup.config.train.start.name == "parent"


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", ["settings.json", "metrics.jsonl", "plan.json", "changes.json", "loss.png"])
def test_foreign_file_is_not_overwritten(tmp_path, name, resume):
    (tmp_path / name).write_text('{"train": {"steps": 3}}')
    with pytest.raises(acot.AcotError, match=f"{name}: .*overwrite"):
        train(build_config(tmp_path / "data", tmp_path), resume=resume)
    assert snapshot_files(tmp_path) == {tmp_path / name: b'{"train": {"steps": 3}}'}
