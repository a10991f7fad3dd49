"""Zarr replay buffers, written by zarr."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import numcodecs
import numpy as np
import pytest

from acot.data.formats import zarr_store
from acot.data.formats.zarr_store import ZarrStore
from acot.data.video import write_video
from acot.errors import AcotError, DatasetError
from tests.data.layouts import (
    FRAME_COUNT,
    assert_images_close,
    collect_episode_errors,
    create_values,
    create_video,
    format_problems,
    open_with_config,
)
from tests.data.replay_buffers import IS_ZARR_3, concatenate_episodes, write_array, write_push_t, write_umi


@pytest.fixture(scope="module")
def push_t_source(tmp_path_factory):
    return write_push_t(tmp_path_factory.mktemp("push_t"))


@pytest.fixture
def push_t(push_t_source, tmp_path):
    return shutil.copytree(push_t_source, tmp_path / "replay_buffer.zarr")


def edit_metadata(root, name, **changes):
    """Formats the file as zarr 2 does."""
    file = root / name / ".zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes, indent=4, sort_keys=True))


@pytest.mark.parametrize("seed", range(12))
def test_array_rows_equal_the_written_values(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    shape = (9, *rng.integers(1, 5, seed % 4).tolist())
    values = rng.integers(1, 100, shape).astype(rng.choice(["u1", "<f4", ">f8", "<i8"]))
    values[:4] = 0  # zarr 3 omits such chunks.
    options = {"chunks": tuple(rng.integers(1, 6, len(shape)).tolist()), "fill_value": 0}
    if seed % 3 == 0 and IS_ZARR_3:
        options["zarr_format"] = 3
    else:
        compressors = [None, numcodecs.Blosc(), numcodecs.Zstd(), numcodecs.GZip(), numcodecs.LZ4()]
        options |= {
            "compressor": compressors[seed % 5],
            "order": "CF"[seed % 2],
            "dimension_separator": "./"[seed // 6],
        }
    write_array(tmp_path, "values", values, **options)
    monkeypatch.setattr(zarr_store, "MAX_BLOCK_BYTES", 64)
    array = ZarrStore(tmp_path, "values").open_array("values")
    array.validate_encoding()
    for start, stop in np.sort(rng.integers(10, size=(8, 2))).tolist():
        np.testing.assert_array_equal(array.read_rows(range(start, stop)), values[start:stop])
    np.testing.assert_array_equal(list(array.iter_rows(range(1, 8))), values[1:8])


def test_umi_zip_has_the_next_pose_as_its_action(tmp_path):
    root = write_umi(tmp_path / "dataset.zarr")
    for name, directories in {"cup.zarr": (root, "."), "nested": (tmp_path, root.name)}.items():
        dataset = open_with_config(Path(shutil.make_archive(tmp_path / name, "zip", *directories)))
        dataset = pickle.loads(pickle.dumps(dataset))
        poses = np.hstack([create_values(1, width, FRAME_COUNT + 1) for width in (3, 3, 1)])
        episode = dataset.read_episode(1)
        np.testing.assert_allclose([episode.state, episode.action], [poses[:-1], poses[1:]], rtol=1e-6)
        assert_images_close(dataset.iter_frames(1, "camera0_rgb"), create_video(1))
        assert [action.state_index for action in dataset.embodiment.actions] == list(range(7))
    (file := tmp_path / "cup.zarr.zip").write_bytes(file.read_bytes()[:-50])
    with pytest.raises(DatasetError, match=r"cup\.zarr\.zip: the zip file cannot be read"):
        open_with_config(file)


def test_unit_range_and_channel_first_images_are_converted(push_t):
    images = concatenate_episodes(create_video)
    write_array(push_t, "data/img", np.moveaxis(images, 3, 1) / np.float32(255))
    write_array(push_t, "data/depth", np.ones(images.shape[:3], np.float32))
    dataset = open_with_config(push_t)
    np.testing.assert_array_equal(list(dataset.iter_frames(1, "img")), create_video(1))
    assert "are skipped: depth" in format_problems(dataset)


def test_signed_images_are_converted_and_standardized_images_are_rejected(push_t):
    images = concatenate_episodes(create_video) / np.float32(255)
    write_array(push_t, "data/img", 2 * images - 1)
    np.testing.assert_array_equal(list(open_with_config(push_t).iter_frames(1, "img")), create_video(1))
    write_array(push_t, "data/img", (images - 0.45) / 0.22)
    with pytest.raises(DatasetError, match="data/img has values from -"):
        open_with_config(push_t)


def test_recording_takes_its_images_from_faster_videos(push_t):
    shutil.rmtree(push_t / "data/img")
    write_array(push_t, "data/timestamp", 1.7e9 + np.arange(2 * FRAME_COUNT) / 10)
    video = np.repeat(create_video(1), 3, axis=0)
    video[1::3] = video[2::3] = 0
    (directory := push_t.parent / "videos/1").mkdir(parents=True)
    write_video(directory / "0.mp4", video, 30)
    dataset = open_with_config(push_t.parent)
    assert (dataset.embodiment.fps, dataset.list_files(1)) == (10, [directory / "0.mp4"])
    assert_images_close(dataset.iter_frames(1, "camera_0"), create_video(1))


class MarkerWriter:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return self.file.touch, ()


@pytest.mark.parametrize("changes", [{"filters": [{"id": "pickle"}]}, {"compressor": {"id": "pickle"}}])
def test_store_is_never_unpickled(push_t, changes):
    marker = push_t.parent / "unpickled"
    shutil.copytree(push_t / "data/state", push_t / "data/notes")
    edit_metadata(push_t, "data/notes", dtype="|O", **changes)
    for name in ("notes", "action"):
        (push_t / f"data/{name}/0.0").write_bytes(pickle.dumps(MarkerWriter(marker)))
    assert (
        "the chunk data/action/0.0 cannot be read"
        in collect_episode_errors(open_with_config(push_t))["episode 0"]
    )
    edit_metadata(push_t, "data/action", **{"compressor": None} | changes)
    with pytest.raises(DatasetError, match="data/action uses the codec 'pickle', which acot does not load"):
        open_with_config(push_t)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("data/state", {"shape": [11, 5]}, "data/state has 11 rows, but meta/episode_ends ends at row 12"),
        ("data/state", {"chunks": [0, 5]}, r"data/state/\.zarray cannot be read"),
        ("data/state", {"chunks": [10**9, 5]}, "data/state has chunks of 40,000,000,000 bytes"),
        ("data/state", {"shape": [12, 5000]}, "state has 1 rows of 5,000 values"),
        ("data/img", {"shape": [12, 9000, 8, 3]}, "the images are 8 x 9000"),
        ("meta/episode_ends", {"dtype": ">i8"}, "meta/episode_ends gives episode 0 "),
    ],
)
def test_invalid_metadata_is_rejected(push_t, name, changes, message):
    edit_metadata(push_t, name, **changes)
    with pytest.raises(DatasetError, match=message):
        open_with_config(push_t)


def test_missing_chunk_is_reported(push_t):
    (push_t / "data/state/2.0").unlink()
    if IS_ZARR_3:
        assert "data/state lacks chunks, such as data/state/2.0" in format_problems(open_with_config(push_t))
    edit_metadata(push_t, "data/state")
    errors = collect_episode_errors(open_with_config(push_t))
    assert list(errors) == ["episode 1"] and "the chunk data/state/2.0 is missing" in errors["episode 1"]


def test_missing_numcodecs_names_its_extra(push_t, monkeypatch):
    monkeypatch.setitem(sys.modules, "numcodecs", None)
    with pytest.raises(AcotError, match=r'pip install "\.\[zarr\]"'):
        open_with_config(push_t)
