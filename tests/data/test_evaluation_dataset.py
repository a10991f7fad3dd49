"""`eval --data` and `viz-ref` read episodes with the checkpoint's data settings."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from acot.checkpoints.manifest import find_checkpoint, read_manifest
from acot.config import Config, DatasetConfig, load_config
from acot.data.convert import convert_dataset
from acot.data.dataset import open_dataset
from acot.errors import AcotError
from acot.evaluation.dataset import open_evaluation_dataset
from acot.training.trainer import train
from tests.data.builders import (
    CAMERA,
    TASKS,
    create_image,
    read_all_images,
    write_acot_dataset,
    write_lerobot,
)


def make_images_asymmetric(episode_index, episode, images):
    """Make the images smooth enough for lossy video, and not invariant to a 180-degree rotation."""
    for video in images.values():
        video[:] = create_image(episode_index, 0)[0, 0]
        video[:, :4] //= 2


def train_run(directory, path, **settings):
    """Train for one step. Return the run with its dataset path and settings."""
    data = {"path": path, "held_out": 0.4} | settings
    train_settings = {"out": directory / "run", "steps": 1, "batch_size": 2, "device": "cpu"}
    train(config := Config(data=data, model={"image_size": 16}, train=train_settings))
    manifest = read_manifest(find_checkpoint(str(directory / "run")))
    return SimpleNamespace(
        directory=directory / "run",
        path=path,
        settings=config.data.list_dataset_configs()[0],
        manifest=manifest,
    )


@pytest.fixture(scope="module")
def hdf5_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hdf5")
    (directory / "i.csv").write_text("episode,instruction\n1,wave left\n3,wave right\n5,wave up")
    run = train_run(
        directory,
        write_acot_dataset(directory / "data", 7, change=make_images_asymmetric, failed=[2]),
        cameras={"eye": "top"},
        rotate=180,
        state_dims=[2, 1, 0],
        exclude=[0],
        instruction="wave",
        instructions=directory / "i.csv",
    )
    (directory / "i.csv").unlink()  # The checkpoint must not depend on this file.
    run.settings = run.manifest.datasets[0].settings
    return run


@pytest.fixture(scope="module")
def lerobot_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lerobot")
    return train_run(directory, write_lerobot(directory / "data", "v2.1", [9] * 5), rotate=90, exclude=[1])


def assert_read_as_in_training(evaluation_dataset, run, tolerance=0):
    expected = open_dataset(run.path, run.settings)
    assert len(evaluation_dataset.dataset) == len(expected)
    for index in range(len(expected)):
        actual_episode = evaluation_dataset.read_episode(index)
        expected_episode = expected.read_episode(index)
        assert actual_episode.fingerprint == expected_episode.fingerprint
        assert actual_episode.instructions == expected_episode.instructions
        images = read_all_images(evaluation_dataset.dataset, index).astype(int)
        np.testing.assert_allclose(images, read_all_images(expected, index), atol=tolerance)
    assert [
        evaluation_dataset.summaries[index].fingerprint for index in evaluation_dataset.held_out_indices
    ] == [
        fingerprint
        for fingerprint in run.manifest.datasets[0].episodes
        if fingerprint not in run.manifest.trained_on
    ]


def test_training_dataset_inherits_all_settings(hdf5_run, cli):
    assert_read_as_in_training(open_evaluation_dataset(hdf5_run.path, hdf5_run.manifest), hdf5_run)
    result = cli("eval", hdf5_run.directory, "--data", hdf5_run.path, "--json").json()
    assert (result["episodes"], result["held_out"], result["skipped"]) == (2, True, ["episode_00002.h5"])
    viz_result = cli("viz-ref", hdf5_run.directory, hdf5_run.path, "-o", "a.png", "--json")
    assert viz_result.code == 0, viz_result.err
    assert viz_result.json()["held_out"]
    assert "is in data.exclude" in cli("viz-ref", hdf5_run.directory, hdf5_run.path, "--episode", 0).err


def test_single_training_file_keeps_its_instruction(hdf5_run):
    evaluation_dataset = open_evaluation_dataset(hdf5_run.path / "episode_00003.h5", hdf5_run.manifest)
    assert evaluation_dataset.read_episode(0).instructions[0] == "wave right"


@pytest.mark.parametrize("format_name", ["hdf5", "lerobot"])
@pytest.mark.parametrize("fixture_name", ["hdf5_run", "lerobot_run"])
def test_converted_copy_does_not_reapply_settings(request, cli, fixture_name, format_name):
    run = request.getfixturevalue(fixture_name)
    convert_dataset(run.path, run.settings, Path("copy"), format_name)
    convert_dataset(Path("copy"), DatasetConfig(), Path("copy of the copy"), "hdf5")
    for copy in ("copy", "copy of the copy"):
        assert_read_as_in_training(open_evaluation_dataset(Path(copy), run.manifest), run, 8)
    original, copied = (
        cli("eval", run.directory, "--data", path, "--json").json() for path in (run.path, "copy")
    )
    assert copied["action_rmse"] == pytest.approx(original["action_rmse"], rel=0.01)


def test_copy_without_settings_inherits_them_or_is_rejected(hdf5_run, lerobot_run, tmp_path):
    convert_dataset(hdf5_run.path, DatasetConfig(), tmp_path / "same layout", "hdf5")
    assert_read_as_in_training(open_evaluation_dataset(tmp_path / "same layout", hdf5_run.manifest), hdf5_run)
    convert_dataset(lerobot_run.path, DatasetConfig(), tmp_path / "unrotated", "hdf5")
    with pytest.raises(AcotError, match=r"converted without data\.rotate"):
        open_evaluation_dataset(tmp_path / "unrotated", lerobot_run.manifest)


def test_checkpoint_trained_on_copy_evaluates_on_source(lerobot_run, cli, tmp_path):
    convert_dataset(lerobot_run.path, lerobot_run.settings, tmp_path / "copy", "lerobot")
    run = train_run(tmp_path, tmp_path / "copy")
    Path("c.toml").write_text("[data]\nrotate = 90\nexclude = [1]")
    assert_read_as_in_training(
        open_evaluation_dataset(lerobot_run.path, run.manifest, Path("c.toml")), run, 8
    )


def test_new_dataset_inherits_corrections_but_not_exclusions_or_instructions(hdf5_run, tmp_path):
    def set_instructions(episode_index, episode, images):
        episode.instructions[:] = ["" if episode_index == 3 else "wave down"] * len(episode)

    other_path = write_acot_dataset(tmp_path, first_seed=50, change=set_instructions, frames=9)
    evaluation_dataset = open_evaluation_dataset(other_path, hdf5_run.manifest)
    assert evaluation_dataset.held_out_indices == [0, 1, 2, 3]
    instructions = [evaluation_dataset.read_episode(index).instructions[0] for index in range(4)]
    assert instructions == ["wave down"] * 3 + ["wave"]
    (_, observation), stored = next(evaluation_dataset.iter_observations(1, {4})), open_dataset(other_path)
    np.testing.assert_array_equal(observation.images["eye"], read_all_images(stored, 1)[1, 4, ::-1, ::-1])
    np.testing.assert_array_equal(observation.state, stored.read_episode(1).state[4, ::-1])


def test_cli_options_override_checkpoint_settings(hdf5_run, tmp_path):
    (tmp_path / "c.toml").write_text("data.rotate = 0")
    evaluation_dataset = open_evaluation_dataset(
        hdf5_run.path, hdf5_run.manifest, tmp_path / "c.toml", "wave high"
    )
    assert {evaluation_dataset.read_episode(index).instructions[0] for index in range(5)} == {"wave high"}
    np.testing.assert_array_equal(
        read_all_images(evaluation_dataset.dataset, 0)[0], read_all_images(open_dataset(hdf5_run.path), 1)[1]
    )


def test_out_of_vocabulary_instructions_are_skipped_or_rejected(hdf5_run, cli):
    def set_instructions(episode_index, episode, images):
        episode.instructions[:] = ["wave" if episode_index == 2 else TASKS[1]] * len(episode)

    write_acot_dataset(Path("other"), 3, first_seed=50, change=set_instructions, frames=9)
    result = cli("eval", hdf5_run.directory, "--data", "other", "--json")
    assert (result.json()["episodes"], result.json()["skipped"]) == (
        1,
        ["episode_00000.h5", "episode_00001.h5"],
    )
    assert "no word of the instruction" in result.err
    assert cli("viz-ref", hdf5_run.directory, "other", "-o", "a.png", "--json").json()["episode"] == 2
    for command in (("eval", hdf5_run.directory, "--data"), ("viz-ref", hdf5_run.directory)):
        rejected = cli(*command, "other/episode_00000.h5")
        assert rejected.code == 1 and TASKS[1] in rejected.err and "--instruction" in rejected.err
    assert "no word of the instruction" in cli("viz-ref", hdf5_run.directory, "other", "--episode", 0).err
    assert (
        cli("eval", hdf5_run.directory, "--data", "other", "--instruction", "wave", "--json").json()[
            "episodes"
        ]
        == 3
    )


def test_unit_mismatch_reports_fraction_out_of_range(hdf5_run, tmp_path):
    def convert_state_to_degrees(episode_index, episode, images):
        episode.state[:, 1] = 57.3 if episode_index else 0.5

    with pytest.raises(AcotError, match=r"as if in other units \(elbow 75%\)"):
        open_evaluation_dataset(
            write_acot_dataset(tmp_path, first_seed=50, change=convert_state_to_degrees), hdf5_run.manifest
        )


def test_mix_settings_are_matched_per_dataset(tmp_path):
    unrotated, rotated = (
        write_lerobot(tmp_path / name, "v2.1", [length] * 3)
        for name, length in (("unrotated", 5), ("rotated", 6))
    )
    (config := tmp_path / "c.toml").write_text(
        'data.mix = [{ path = "rotated", rotate = 90 }, { path = "unrotated" }]'
    )
    run = train_run(tmp_path, None, mix=load_config(config).data.mix)
    for path, degrees in ((unrotated, 0), (rotated, 90)):
        for config_file in (config, None):
            dataset = open_evaluation_dataset(path, run.manifest, config_file).dataset
            assert dataset.get_image_corrections(0, CAMERA) == ("rgb", degrees)
    with pytest.raises(AcotError, match=r"had different settings\. Pass --config"):
        open_evaluation_dataset(write_lerobot(tmp_path / "other", "v2.1", [4]), run.manifest)
