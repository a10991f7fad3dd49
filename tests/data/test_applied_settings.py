"""A setting is applied once, and only to the files that it describes."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from acot.checkpoints.manifest import TrainingDatasetInfo
from acot.config import DatasetConfig
from acot.data.convert import convert_dataset
from acot.data.dataset import UNKNOWN_COLOR_ORDER_ERROR, open_dataset
from acot.data.provenance import filter_corrections, get_applied_settings, get_file_metadata
from acot.errors import AcotError
from acot.evaluation.stored_settings import open_with_training_config
from tests.data.builders import ARM, read_all_images, write_acot_dataset, write_acot_episode, write_aloha
from tests.data.layouts import edit_hdf5, write_libero
from tests.data.test_evaluation_dataset import make_images_asymmetric
from tests.data.test_silent_errors import write_compressed_episode

SETTINGS = {
    "cameras": {"top": "wrist", "wrist": "top"},
    "rotate": 270,
    "state_dims": [2, 0, 1],
    "action_dims": [1, 0],
    "exclude": [1],
    "instruction": "wave",
    "instructions": {"0": "wave left", "2": "wave right"},
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A source, and a copy in each format."""
    directory = tmp_path_factory.mktemp("copies")
    write_acot_dataset(directory / "source", change=make_images_asymmetric, frames=3)
    for copy_format in ("hdf5", "lerobot"):
        convert_dataset(directory / "source", DatasetConfig(**SETTINGS), directory / copy_format, copy_format)
    return directory


def build_manifest(dataset, **changes):
    episodes = [dataset.read_episode(index).fingerprint for index in range(len(dataset))]
    settings = dataset.get_portable_config().model_copy(update=changes)
    return SimpleNamespace(
        other_datasets=[],
        datasets=[
            TrainingDatasetInfo(
                layout=dataset.layout,
                settings=settings,
                episodes=episodes,
                corrected=filter_corrections(get_applied_settings(dataset.source)),
                declared=get_file_metadata(dataset.source),
            )
        ],
    )


@pytest.mark.parametrize("rotate", [270, {"top": -90, "wrist": 270}])
@pytest.mark.parametrize("copy_format", ["hdf5", "lerobot"])
def test_open_copy_with_same_settings_equals_source(directory, tmp_path, copy_format, rotate):
    (csv_file := tmp_path / "a.csv").write_text("episode,instruction\nepisode_00000,wave left\n2,wave right")
    path, source = directory / copy_format, open_dataset(directory / "source", DatasetConfig(**SETTINGS))
    copy = open_dataset(
        path, DatasetConfig(**SETTINGS | {"path": path, "rotate": rotate, "instructions": csv_file})
    )
    assert (len(copy), copy.embodiment) == (3, source.embodiment)
    for index in range(3):
        actual, expected = copy.read_episode(index), source.read_episode(index)
        assert (actual.fingerprint, actual.instructions) == (expected.fingerprint, expected.instructions)
        np.testing.assert_allclose(
            read_all_images(copy, index).astype(int), read_all_images(source, index), atol=8
        )


@pytest.mark.parametrize("copy_format", ["hdf5", "lerobot"])
def test_source_inherits_settings_of_trained_copy(directory, copy_format):
    copy = open_dataset(directory / copy_format, DatasetConfig(**SETTINGS))
    source = open_with_training_config(directory / "source", build_manifest(copy), DatasetConfig())
    assert (source.embodiment, source.read_episode(0).fingerprint) == (
        copy.embodiment,
        copy.read_episode(0).fingerprint,
    )
    np.testing.assert_allclose(read_all_images(source, 0).astype(int), read_all_images(copy, 0), atol=8)


def test_open_copy_applies_new_settings(directory):
    copy = open_dataset(
        directory / "lerobot", DatasetConfig(action_dims=[0], exclude=[0], instruction="wave")
    )
    assert (len(copy), copy.embodiment.action_names, copy.read_episode(0).instructions[0]) == (
        2,
        ("gripper",),
        "wave",
    )
    extended = open_dataset(directory / "hdf5", DatasetConfig(exclude=[1, 3]))
    assert [metadata.episode_id for metadata in extended.episode_metadata] == [0, 2]


@pytest.mark.parametrize("settings", [{"exclude": [1, 2]}, {"instructions": {"2": "wave right", "1": "nod"}}])
def test_open_renumbered_copy_rejects_partly_applied_list(directory, settings):
    with pytest.raises(AcotError, match=f"made with data.{next(iter(settings))} = .* different episode IDs"):
        open_dataset(directory / "lerobot", DatasetConfig(**settings))


def test_open_rejects_setting_applied_to_some_files(directory, tmp_path):
    write_acot_episode(shutil.copytree(directory / "hdf5", tmp_path / "data") / "episode_00009.h5")
    with pytest.raises(AcotError, match=r"applied data\.rotate to only some"):
        open_dataset(tmp_path / "data", DatasetConfig(rotate=270))


def test_inherited_color_order_keeps_its_scope(tmp_path):
    raw_file = write_aloha(tmp_path / "0.hdf5", 5)
    compressed_file = write_compressed_episode(tmp_path / "1.hdf5")

    def open_with_inherited_settings(training_path, path, **changes):
        manifest = build_manifest(open_dataset(training_path, DatasetConfig(color_order="bgr")), **changes)
        return open_with_training_config(path, manifest, DatasetConfig())

    for training_path, path, expected in [
        (tmp_path, raw_file, "rgb"),
        (compressed_file, raw_file, "rgb"),
        (tmp_path, compressed_file, "bgr"),
        (raw_file, raw_file, "bgr"),
    ]:
        assert (
            open_with_inherited_settings(training_path, path).get_image_corrections(0, "cam_high")[0]
            == expected
        )
    assert UNKNOWN_COLOR_ORDER_ERROR in open_with_inherited_settings(raw_file, compressed_file).problems
    # Checkpoint formats 1 to 3 store no scope.
    assert (
        open_with_inherited_settings(raw_file, raw_file, color_order_scope=None).get_image_corrections(
            0, "cam_high"
        )[0]
        == "bgr"
    )
    with pytest.raises(AcotError, match=r"Pass --config with data\.color_order"):
        open_with_inherited_settings(tmp_path, raw_file, color_order_scope=None)


def test_inherited_rotation_skips_policy_trials(directory, tmp_path):
    manifest = build_manifest(open_dataset(directory / "source", DatasetConfig(rotate=180)))
    file = write_acot_episode(tmp_path / "a.h5", success=True)
    assert (
        open_with_training_config(file, manifest, DatasetConfig()).get_image_corrections(0, "top")[1] == 180
    )
    edit_hdf5(file, {"plans/0/action_steps": np.arange(2)})
    assert open_with_training_config(file, manifest, DatasetConfig()).get_image_corrections(0, "top")[1] == 0


def test_inherited_names_do_not_replace_other_declared_names(tmp_path):
    settings = DatasetConfig(robot="renamed", state_names=["x", "y", "z"])
    manifest = build_manifest(open_dataset(write_acot_episode(tmp_path / "a.h5"), settings))
    other_arm = replace(ARM, robot="other", state_names=ARM.state_names[::-1])
    for embodiment, expected in [
        (ARM, ("renamed", ("x", "y", "z"))),
        (other_arm, ("other", other_arm.state_names)),
    ]:
        actual = open_with_training_config(
            write_acot_episode(tmp_path / "b.h5", embodiment, seed=1), manifest, DatasetConfig()
        ).embodiment
        assert (actual.robot, actual.state_names) == expected


def test_inherited_rotation_does_not_replace_another_image_convention(tmp_path):
    write_libero(tmp_path / "a", [0])
    write_libero(tmp_path / "b", [1])
    manifest = build_manifest(open_dataset(tmp_path / "a", DatasetConfig(rotate=180)))
    with h5py.File(next((tmp_path / "b").rglob("*.hdf5")), "r+") as root:
        root["data"].attrs["macros_image_convention"] = "opencv"
    assert (
        open_with_training_config(tmp_path / "b", manifest, DatasetConfig()).get_image_corrections(
            0, "agentview_rgb"
        )[1]
        == 0
    )


def test_convert_applies_one_mix_table_or_rejects_mix(cli):
    for name in "abc":
        write_acot_episode(Path(name, "0.h5"))
    Path("mix.toml").write_text('data.mix = [{ path = "a", instruction = "nod" }, { path = "b" }]')
    converted, rejected = (
        cli("data", "convert", name, f"{name}-copy", "--to", "hdf5", "--config", "mix.toml") for name in "ac"
    )
    assert "Only a is converted" in converted.err
    assert open_dataset(Path("a-copy")).read_episode(0).instructions[0] == "nod"
    assert rejected.code == 1 and "data.mix has 0 tables with the path c" in rejected.err
