"""Curation settings in converted, split and merged copies, and those that a checkpoint passes on."""

from pathlib import Path

import pytest

from acot.config import DatasetConfig
from acot.data.convert import convert_dataset
from acot.data.dataset import open_dataset
from acot.errors import AcotError
from acot.evaluation.stored_settings import open_with_training_config
from tests.conftest import snapshot_files
from tests.data.test_applied_settings import build_manifest
from tests.data.test_curation import FRAME_COUNT, list_ids, read_image_frames, write_idle_dataset

SETTINGS = {
    "episodes": ["1-3"],
    "validation_episodes": [5],
    "success": {"1": True, "2": False},
    "instruction_map": {"left": "right", "right": "left"},
    "camera_lag": {"wrist": 2},
    "action_shift": 1,
    "trim_idle": True,
}
FORMATS = ("hdf5", "lerobot")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A source, a copy in each format, and another dataset with the same episode IDs."""
    directory = tmp_path_factory.mktemp("curated")
    write_idle_dataset(directory / "other", first_seed=10)
    files = snapshot_files(source := write_idle_dataset(directory / "source"))
    for copy_format in FORMATS:
        convert_dataset(source, DatasetConfig(**SETTINGS), directory / copy_format, copy_format)
    assert snapshot_files(source) == files
    return directory


@pytest.fixture(scope="module")
def curated(directory):
    return open_dataset(directory / "source", SETTINGS)


def describe_episodes(dataset):
    labels = [metadata.is_validation for metadata in dataset.episode_metadata]
    return [
        (episode.fingerprint, episode.instruction, episode.success, label, read_image_frames(dataset, index))
        for index, (episode, label) in enumerate(zip(dataset, labels, strict=True))
    ]


@pytest.mark.parametrize("settings", [{}, SETTINGS])
@pytest.mark.parametrize("copy_format", FORMATS)
def test_copy_equals_curated_source(directory, curated, copy_format, settings):
    copy = open_dataset(directory / copy_format, settings)
    assert len(copy) == 3 and copy.has_explicit_validation
    assert describe_episodes(copy) == describe_episodes(curated)


@pytest.mark.parametrize(
    "change",
    [
        {"camera_lag": {"wrist": 3}},
        {"action_shift": 2},
        {"episodes": ["1-3", 0]},
        {"validation_episodes": [5, 1]},
        {"success": {"1": True}},
    ],
)
def test_renumbered_copy_rejects_ambiguous_change(directory, change):
    with pytest.raises(AcotError, match=f"made with data.{next(iter(change))} = "):
        open_dataset(directory / "lerobot", SETTINGS | change)


def test_second_conversion_retains_applied_settings(directory, tmp_path):
    config = DatasetConfig(camera_lag={"top": 1}, episodes=[1])
    convert_dataset(directory / "hdf5", config, tmp_path / "copy", "hdf5")
    copy = open_dataset(tmp_path / "copy", {"camera_lag": {"wrist": 2, "top": 1}})
    assert describe_episodes(copy) == describe_episodes(open_dataset(directory / "hdf5", config))


@pytest.mark.parametrize("copy_format", FORMATS)
def test_convert_merges_mix_with_each_table_applied(cli, directory, copy_format):
    paths = [directory / "source", directory / "other"]
    Path("mix.toml").write_text(
        f"[[data.mix]]\npath = '{paths[0]}'\nepisodes = [4]\ncamera_lag = {{ wrist = 2 }}\n"
        f"[[data.mix]]\npath = '{paths[1]}'\nepisodes = [4]\nvalidation_episodes = [5]\n"
        "cameras = ['top', 'wrist']\nstate_dims = [2, 0, 1]"
    )
    options = ["--to", copy_format, "--config", "mix.toml", "--set", "data.trim_idle=true", "--json"]
    assert cli("data", "convert", "merged", *options).json()["excluded"] == 9
    parts = [
        open_dataset(paths[0], {"episodes": [4], "camera_lag": {"wrist": 2}, "trim_idle": True}),
        open_dataset(paths[1], {"episodes": [4], "validation_episodes": [5], "trim_idle": True}),
    ]
    merged = open_dataset("merged", {"trim_idle": True})
    assert list_ids(merged) == [0, 1, 2]
    assert describe_episodes(merged) == describe_episodes(parts[0]) + describe_episodes(parts[1])
    with pytest.raises(AcotError, match=r"applied data\.camera_lag to only some"):
        open_dataset("merged", {"camera_lag": {"wrist": 2}})
    evaluated = open_with_training_config(paths[0], build_manifest(merged), DatasetConfig())
    assert evaluated.read_episode(4).fingerprint == merged.read_episode(0).fingerprint


@pytest.mark.parametrize(("change", "message"), [({"fps": 20}, "Hz"), ({"cameras": ["top"]}, "wrist")])
def test_merge_rejects_other_embodiment(directory, tmp_path, change, message):
    other_sources = [(directory / "other", DatasetConfig(episodes=[0], **change))]
    with pytest.raises(AcotError, match=f"cannot be merged .*{message}"):
        convert_dataset(directory / "hdf5", DatasetConfig(), tmp_path, "hdf5", other_sources=other_sources)


def test_convert_splits_by_override(cli, directory):
    options = ["--to", "hdf5", "--set", "data.episodes=4-5"]
    assert cli("data", "convert", directory / "source", "part", *options).code == 0
    assert list_ids(open_dataset("part")) == [4, 5]
    assert "more than once" in cli("data", "convert", "part", "./part", "copy", *options).err


def test_override_refers_to_ids_of_renumbered_copy(cli, directory):
    options = ["--to", "hdf5", "--set", "data.episodes=1-3"]
    assert "IDs of" in cli("data", "convert", directory / "lerobot", "part", *options).err  # It has 0 to 2.
    assert cli("data", "convert", directory / "hdf5", "part", *options).code == 0
    assert list_ids(open_dataset("part")) == [1, 3]
    assert (
        "data.camera_lag={top=VALUE}" in cli("data", "inspect", "part", "--set", "data.camera_lag.top=1").err
    )


def test_second_selection_does_not_reapply_the_first(directory, tmp_path):
    convert_dataset(directory / "lerobot", DatasetConfig(episodes=["0-1"]), tmp_path, "hdf5")
    assert list_ids(open_dataset(tmp_path, SETTINGS)) == [0, 1]


def test_merge_applies_episode_lists_only_to_configured_path(cli, directory):
    Path("clean.toml").write_text(f"[data]\npath = '{directory / 'source'}'\nexclude = ['1-5']")
    paths = [directory / "other", directory / "source", "merged"]
    result = cli("data", "convert", *paths, "--to", "hdf5", "--config", "clean.toml", "--json").json()
    assert (result["episodes"], result["excluded"]) == (7, 5)


def test_checkpoint_passes_curation_only_to_training_data(directory, curated):
    def open_for_evaluation(name, **settings):
        return open_with_training_config(directory / name, build_manifest(curated), DatasetConfig(**settings))

    for name in ("source", *FORMATS):
        assert describe_episodes(open_for_evaluation(name)) == describe_episodes(curated)
    other = open_for_evaluation("other")
    assert list_ids(other, is_validation=False, success=None) == list(range(6))
    assert (len(other[0]), other[0].instruction) == (FRAME_COUNT, "right")
    unseen = open_for_evaluation("source", episodes=[0], trim_idle=False)
    assert (list_ids(unseen), len(unseen[0])) == ([0], FRAME_COUNT - 2)
    with pytest.raises(AcotError, match="has no episode 9"):
        open_for_evaluation("source", exclude=[9])


def test_checkpoint_does_not_pass_episode_ids_to_merged_copy(directory, tmp_path):
    other_sources = [(directory / "source", DatasetConfig(episodes=[1]))]
    convert_dataset(
        directory / "other", DatasetConfig(episodes=[0]), tmp_path, "hdf5", other_sources=other_sources
    )
    manifest = build_manifest(open_dataset(directory / "source", {"exclude": [0]}))
    assert list_ids(open_with_training_config(tmp_path, manifest, DatasetConfig())) == [0, 1]


def test_source_inherits_frame_settings_of_trained_copy(directory, curated):
    manifest = build_manifest(open_dataset(directory / "lerobot"))
    episode = open_with_training_config(directory / "source", manifest, DatasetConfig())[1]
    assert (episode.fingerprint, episode.instruction) == (curated[0].fingerprint, curated[0].instruction)
