"""Dataset conversion. benchmarks/lerobot_copy.py also loads converted datasets with the lerobot package."""

import json
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

from acot.config import DatasetConfig
from acot.data.convert import WRITERS, convert_dataset
from acot.data.dataset import open_dataset
from acot.data.formats import lerobot_writer
from acot.errors import AcotError
from acot.registry import Registry
from acot.utils.filesystem import TEMPORARY_PREFIX, lock_directory
from acot.utils.signals import handle_signals
from tests.conftest import snapshot_files
from tests.data.builders import (
    ARM,
    TASKS,
    create_image,
    list_data_files,
    list_video_files,
    read_all_images,
    use_workers,
    write_acot_dataset,
    write_acot_episode,
    write_aloha,
    write_lerobot,
)

parametrize_formats = pytest.mark.parametrize("format_name", ["hdf5", "lerobot"])


def make_frames_identifiable(episode_index, episode, images):
    """Encode the episode, frame and camera in each image, and change the instruction mid-episode."""
    episode.instructions[3:] = [TASKS[1]] * (len(episode) - 3)
    for camera_index, video in enumerate(images.values()):
        for frame, image in enumerate(video):
            image[:] = create_image(episode_index + 5 * camera_index, frame)[0, 0]


def assert_datasets_equal(copy, source, tolerance):
    assert (copy.embodiment, copy.is_written_by_acot, len(copy)) == (source.embodiment, True, len(source))
    for index in range(len(source)):
        actual, expected = copy.read_episode(index), source.read_episode(index)
        assert (actual.fingerprint, actual.instructions) == (expected.fingerprint, expected.instructions)
        actual_images, expected_images = (
            read_all_images(dataset, index).astype(int) for dataset in (copy, source)
        )
        np.testing.assert_allclose(actual_images, expected_images, atol=tolerance)


@pytest.fixture
def source(tmp_path):
    return write_acot_dataset(tmp_path / "源 data", frames=7, change=make_frames_identifiable)


@parametrize_formats
@pytest.mark.parametrize("is_parallel", [False, True])
def test_convert_round_trips(source, tmp_path, monkeypatch, format_name, is_parallel):
    if is_parallel:
        use_workers(monkeypatch)
    before, output_directory = snapshot_files(source), tmp_path / "new" / "副本 [1]"
    assert convert_dataset(source, DatasetConfig(), output_directory, format_name).problems == []
    assert open_dataset(output_directory).problems == []
    assert_datasets_equal(
        open_dataset(output_directory), open_dataset(source), 0 if format_name == "hdf5" else 5
    )
    assert snapshot_files(source) == before
    assert not list(output_directory.rglob(".*"))


@pytest.mark.parametrize(
    ("size", "fps"), [((1, 1), 30), ((31, 45), 29.97), ((201, 200), 14.9873), ((200, 202), 0.5)]
)
def test_convert_preserves_image_size_fps_and_camera_names(tmp_path, size, fps):
    embodiment = replace(
        ARM, state_names=("elbow",), actions=ARM.actions[1:], cameras=("左/a", "左_A"), fps=fps
    )
    source = write_acot_dataset(
        tmp_path / "source", 2, embodiment, change=make_frames_identifiable, frames=5, size=size
    )
    convert_dataset(source, DatasetConfig(), tmp_path / "copy", "lerobot")
    assert_datasets_equal(open_dataset(tmp_path / "copy"), open_dataset(source), 5)


@pytest.mark.parametrize(
    ("limit", "value", "file_count"), [("SHARD_SECONDS", 0.5, 2), ("SHARD_MEGABYTES", 0, 4)]
)
def test_lerobot_writer_shards_long_dataset(source, tmp_path, monkeypatch, limit, value, file_count):
    monkeypatch.setattr(lerobot_writer, limit, value)
    monkeypatch.setattr(lerobot_writer, "FILES_PER_CHUNK", 3)
    convert_dataset(source, DatasetConfig(), output_directory := tmp_path / "copy", "lerobot")
    assert (len(list_data_files(output_directory)), len(list_video_files(output_directory))) == (
        file_count,
        2 * file_count,
    )
    assert [
        row for file in list_data_files(output_directory) for row in pq.read_table(file)["index"].to_pylist()
    ] == [*range(28)]
    assert_datasets_equal(open_dataset(output_directory), open_dataset(source), 5)


def test_lerobot_writer_warns_about_float32_timestamps(tmp_path):
    file = write_acot_episode(tmp_path / "a.h5", replace(ARM, cameras=()), frames=70_000)
    (warning,) = convert_dataset(file, DatasetConfig(), tmp_path / "copy", "lerobot").problems
    assert "tolerance_s=0.0083" in warning.message


def test_lerobot_writer_stores_exact_statistics(tmp_path, monkeypatch):
    monkeypatch.setattr(lerobot_writer, "SHARD_SECONDS", 3)
    source = open_dataset(write_acot_dataset(tmp_path / "source"))
    convert_dataset(source.path, DatasetConfig(), tmp_path / "copy", "lerobot")
    stats = json.loads((tmp_path / "copy/meta/stats.json").read_text())
    actions = np.concatenate([source.read_episode(index).action for index in range(4)], dtype=float)
    pixels = np.array([read_all_images(source, index)[0] for index in range(4)]).reshape(-1, 3, 1, 1) / 255
    for key, values in (("action", actions), ("observation.images.wrist", pixels)):
        expected = {name: getattr(values, name)(0) for name in ("min", "max", "mean", "std")}
        expected |= {"q01": np.quantile(values, 0.01, 0), "q99": np.quantile(values, 0.99, 0)}
        for name, value in expected.items():
            np.testing.assert_allclose(stats[key][name], value, atol=1e-9, strict=True)
        assert stats[key]["count"] == [160]


@parametrize_formats
def test_convert_applies_settings_and_counts_skipped_episodes(cli, tmp_path, format_name):
    source = write_acot_dataset(tmp_path / "source", 5, failed=[1], frames=7, change=make_frames_identifiable)
    Path("c.toml").write_text(
        '[data]\nexclude = [3]\nrotate = 90\nfps = 12.5\naction_dims = [0]\ncameras = { eye = "top" }'
    )
    options = ("--to", format_name, "--config", "c.toml", "--instruction", "挥手")
    result = cli("data", "convert", source, "copy", *options, "--json").json()
    assert [result[key] for key in ("episodes", "frames", "failed", "excluded")] == [3, 21, 1, 1]
    assert result["bytes"] == sum(map(len, snapshot_files(Path("copy")).values()))
    settings = DatasetConfig(
        exclude=[3], rotate=90, fps=12.5, action_dims=[0], cameras={"eye": "top"}, instruction="挥手"
    )
    assert_datasets_equal(open_dataset(Path("copy")), open_dataset(source, settings), 5)
    assert "Skipped: 1 failed and 1 excluded" in cli("data", "convert", source, "again", *options).out


@parametrize_formats
def test_convert_preserves_failure_labels(tmp_path, format_name):
    source = write_acot_dataset(tmp_path / "source", failed=[2], frames=3)
    convert_dataset(source, DatasetConfig(keep_failed=True), tmp_path / "copy", format_name)
    assert open_dataset(tmp_path / "copy").source_indices == [0, 1, 3]


@parametrize_formats
def test_convert_needs_no_camera_or_instruction(tmp_path, format_name):
    source = write_acot_dataset(tmp_path / "source", embodiment=replace(ARM, cameras=()))
    (warning,) = convert_dataset(
        source, DatasetConfig(instruction=""), tmp_path / "copy", format_name
    ).problems
    assert "instruction is missing" in warning.message
    assert_datasets_equal(
        open_dataset(tmp_path / "copy"), open_dataset(source, DatasetConfig(instruction="")), 0
    )


@parametrize_formats
def test_convert_warns_about_black_camera(tmp_path, format_name):
    source = write_acot_dataset(tmp_path / "source", 1, change=lambda _, __, images: images["top"].fill(0))
    (warning,) = convert_dataset(source, DatasetConfig(), tmp_path / "copy", format_name).problems
    assert "'top' is black" in warning.message


def test_hdf5_writer_strips_nul_from_instruction(source, tmp_path):
    convert_dataset(source, DatasetConfig(instruction="wave\0"), tmp_path / "copy", "hdf5")
    assert open_dataset(tmp_path / "copy").read_episode(0).instructions[0] == "wave"


def test_lerobot_writer_requires_fps(tmp_path):
    with pytest.raises(AcotError, match=r"needs an fps in .*, but none is stored.*\n  \[data\]\n  fps = "):
        convert_dataset(write_aloha(tmp_path / "a.hdf5"), DatasetConfig(), tmp_path / "copy", "lerobot")
    assert not (tmp_path / "copy").exists()


def test_lerobot_writer_rejects_varying_image_size(source, tmp_path):
    write_acot_dataset(source, 1, frames=7, size=(6, 6))
    with pytest.raises(AcotError, match=r"'wrist' is 6 x 6 in episode_00000.h5, but 12 x 8 in episode_00001"):
        convert_dataset(source, DatasetConfig(), tmp_path / "copy", "lerobot")
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize(
    ("output_directory", "cause"),
    [
        ("full", "not empty"),
        ("full/notes.txt", "this is a file"),
        ("源 data/copy", "inside the dataset"),
        ("link/copy", "inside the dataset"),
        ("hf://me/copy", "hf://me/copy: the output must be a local directory"),
    ],
)
def test_convert_rejects_invalid_output_directory(cli, source, tmp_path, output_directory, cause):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/notes.txt").write_text("existing")
    (tmp_path / "link").symlink_to(source)
    before = set(tmp_path.rglob("*"))
    result = cli("data", "convert", source, output_directory, "--to", "hdf5")
    assert (result.code, result.out, set(tmp_path.rglob("*"))) == (1, "", before)
    assert cause in result.err


def test_convert_rejects_locked_output_directory(source, tmp_path):
    with (
        lock_directory(tmp_path / "copy", "writing"),
        pytest.raises(AcotError, match="another process is writing"),
    ):
        convert_dataset(source, DatasetConfig(), tmp_path / "copy", "hdf5")


def test_convert_to_current_directory_removes_stale_temporary_files(source, tmp_path, monkeypatch):
    (tmp_path / "current" / f"{TEMPORARY_PREFIX}old").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "current")
    convert_dataset(source, DatasetConfig(exclude=[0, 2]), Path(), "hdf5")
    assert sorted(map(str, Path().iterdir())) == ["episode_00001.h5", "episode_00003.h5"]


@parametrize_formats
def test_convert_reports_all_corrupt_episodes_and_cleans_up(tmp_path, format_name):
    source = write_lerobot(tmp_path / "source", "v2.1", [5, 9, 4, 6])
    for file in list_video_files(source)[1::2]:
        shutil.copy(list_video_files(source)[0], file)
    with pytest.raises(AcotError, match=r'exclude = \["episode 1", "episode 3"\]'):
        convert_dataset(source, DatasetConfig(), tmp_path / "new/copy", format_name)
    assert list(tmp_path.iterdir()) == [source]
    assert convert_dataset(source, DatasetConfig(exclude=[1, 3]), tmp_path / "copy", format_name).frames == 9


def test_convert_rejects_non_finite_values(source, tmp_path):
    write_acot_dataset(source, 1, change=lambda _, episode, __: episode.action.put(7, np.nan))
    with pytest.raises(AcotError, match="'gripper' is NaN at frame 3"):
        convert_dataset(source, DatasetConfig(), tmp_path / "copy", "hdf5")


@pytest.mark.parametrize(
    ("format_name", "signal_number"), [("hdf5", signal.SIGTERM), ("lerobot", signal.SIGINT)]
)
def test_convert_cleans_up_after_signal(source, tmp_path, monkeypatch, format_name, signal_number):
    def send_signal(stage, done_count, total, note):
        if (stage, done_count) == ("Converting episodes", 2):
            os.kill(os.getpid(), signal_number)

    use_workers(monkeypatch)
    (output_directory := tmp_path / "copy").mkdir()
    # A background job of a shell inherits SIGINT as ignored.
    with handle_signals(signal.default_int_handler, signal.SIGINT), pytest.raises(KeyboardInterrupt):
        convert_dataset(source, DatasetConfig(), output_directory, format_name, send_signal)
    assert list(output_directory.iterdir()) == []


@parametrize_formats
def test_convert_rejects_insufficient_disk_space(source, tmp_path, monkeypatch, format_name):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5000))
    with pytest.raises(AcotError, match=r"needs about .* GB, but .* GB are free"):
        convert_dataset(source, DatasetConfig(), tmp_path / "copy", format_name)
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda sidecar: sidecar.update(format_version=2), "needs a newer acot"),
        (lambda sidecar: sidecar["embodiment"]["actions"].pop(), "but the rows have 3 and 2"),
        (lambda sidecar: sidecar["embodiment"]["actions"][0].update(state_index=3), "out of range"),
    ],
)
def test_open_dataset_rejects_invalid_sidecar(source, tmp_path, change, cause):
    convert_dataset(source, DatasetConfig(), tmp_path / "copy", "lerobot")
    sidecar = json.loads((file := tmp_path / "copy/meta/acot.json").read_text())
    change(sidecar)
    file.write_text(json.dumps(sidecar))
    with pytest.raises(AcotError, match=rf"acot\.json: .*{cause}"):
        open_dataset(tmp_path / "copy")


class JsonWriter:
    def __init__(self, dataset, sidecar):
        pass

    def write(self, directory, index, episode, images):
        return 0, len(episode)

    def assemble_dataset(self, directory, outputs):
        (directory / "lengths.json").write_text(json.dumps(list(outputs)))
        return []


def test_convert_loads_writer_from_entry_point(cli, source, tmp_path, monkeypatch):
    (distribution := tmp_path / "plugin-1.dist-info").mkdir()
    (distribution / "METADATA").write_text("Name: plugin\nVersion: 1")
    (distribution / "entry_points.txt").write_text(f"[acot.dataset_writers]\njson = {__name__}:JsonWriter")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("acot.data.convert.WRITERS", Registry(WRITERS.kind, WRITERS.group, WRITERS.built_in))
    assert cli("data", "convert", source, "copy", "--to", "JSON").code == 0
    assert json.loads(Path("copy/lengths.json").read_text()) == [7] * 4
    rejected = cli("data", "convert", source, "other", "--to", "csv")
    assert rejected.code == 2 and "hdf5, lerobot, json" in rejected.err


def test_convert_real_recording_preserves_values_and_images(samples, tmp_path):
    source = open_dataset(samples / "lerobot_v30_cr5_converted", DatasetConfig(exclude=[0, 1, 2, 3]))
    convert_dataset(source.path, source.config, tmp_path / "copy", "lerobot")
    copy, (camera,) = open_dataset(tmp_path / "copy"), source.cameras
    assert (copy.embodiment, copy.read_episode(0).fingerprint) == (
        source.embodiment,
        source.read_episode(0).fingerprint,
    )
    for actual, expected in zip(copy.iter_frames(0, camera), source.iter_frames(0, camera), strict=True):
        assert np.abs(actual[::3, ::3].astype(int) - expected[::3, ::3]).mean() < 2.5
