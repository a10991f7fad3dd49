import json
import pickle
import re
from dataclasses import asdict, replace
from pathlib import Path

import h5py
import numpy as np
import pytest

from acot.config import DataConfig
from acot.data.dataset import open_dataset
from acot.data.episode_file import read_plans, write_episode
from acot.errors import AcotError
from acot.types import Dimension, Embodiment, Plan, make_default_names
from tests.data.builders import (
    ARM,
    LFS_POINTER,
    create_random_episode,
    read_episodes,
    read_valid_episodes,
    replace_dataset,
    set_attributes,
    write_acot_episode,
    write_aloha,
    write_lerobot,
)

TOP_CAMERA = "observations/images/top"


@pytest.mark.parametrize("seed", range(12))
def test_write_episode_round_trips(tmp_path, seed):
    rng = np.random.default_rng(seed)
    frame_count, state_dim, action_dim, height, width = rng.integers(1, (40, 20, 20, 200, 200)).tolist()
    cameras = tuple(rng.permutation(["top", "left wrist", "相机", "a/b"])[: 1 + seed % 3].tolist())
    embodiment = Embodiment(
        "臂",
        make_default_names("q", state_dim),
        tuple(map(Dimension, make_default_names("u", action_dim))),
        cameras,
        seed * 2.5 or None,
    )
    episode, images = create_random_episode(embodiment, frame_count, seed, (height, width))
    episode = replace(
        episode, instructions=rng.choice(["拿起", "", "go"][: 1 + seed % 3], frame_count).tolist()
    )
    write_episode(tmp_path / "演示 1.h5", embodiment, episode, images)

    source = pickle.loads(pickle.dumps(open_dataset(tmp_path)))
    loaded = source.read_episode(0)
    assert source.embodiment == embodiment
    assert (loaded.name, loaded.fingerprint) == ("演示 1.h5", episode.fingerprint)
    assert loaded.instructions == episode.instructions
    for camera in cameras:
        np.testing.assert_array_equal(list(source.iter_frames(0, camera)), images[camera])


def test_read_plans_preserves_order(tmp_path):
    chunk = Plan(np.ones((1, 4, 2), np.float32), np.arange(4))
    plan_with_reference = replace(
        chunk, reference_samples=np.zeros((2, 3, 2)), reference_steps=np.arange(3) * 2
    )
    plans = read_plans(
        write_acot_episode(tmp_path / "run.h5", frames=12, plans={2: chunk, 10: plan_with_reference})
    )
    assert list(plans) == [2, 10]
    np.testing.assert_equal([vars(plan) for plan in plans.values()], [vars(chunk), vars(plan_with_reference)])
    assert read_plans(write_acot_episode(tmp_path / "demo.h5")) == {}


def test_write_episode_preserves_old_file_on_failure(tmp_path):
    file = write_acot_episode(tmp_path / "a.h5")
    original_bytes = file.read_bytes()
    with pytest.raises(KeyError):
        write_episode(file, ARM, create_random_episode()[0], {})
    assert list(tmp_path.iterdir()) == [file]
    assert file.read_bytes() == original_bytes


def test_docs_example_writes_valid_episode(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/reference/dataset-formats.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert read_episodes(open_dataset(tmp_path))[1] == []


def test_hdf5_sorts_files_naturally_and_skips_unrelated_files(tmp_path):
    for name in ("ep_10.h5", "ep_2.HDF5", "Ep_1.H5", ".hidden/ep_3.h5", "old.h5/ep_4.h5"):
        write_acot_episode(tmp_path / name)
    for name in ("._ep_1.h5", "notes.txt"):
        (tmp_path / name).write_text("unrelated")
    source = open_dataset(tmp_path)
    assert [episode.name for episode in read_valid_episodes(source)[0]] == [
        "Ep_1.H5",
        "ep_2.HDF5",
        "ep_10.h5",
    ]
    assert source.problems[0].message == "files in subdirectories are skipped: old.h5/ep_4.h5."


def test_hdf5_reads_aloha_file_without_attributes(tmp_path):
    source = open_dataset(write_aloha(tmp_path / "episode_0.hdf5"))
    actions = (Dimension("action_0"), Dimension("action_1"))
    assert source.embodiment == Embodiment("", make_default_names("state", 3), actions, ("cam_high",), None)
    episode = source.read_episode(0)
    assert episode.instructions == [""] * 4
    assert episode.action.dtype == np.float32


def test_hdf5_converts_bgr_to_rgb(tmp_path):
    file = write_acot_episode(tmp_path / "a.h5")
    set_attributes(file, color_order=np.bytes_("BGR"))
    np.testing.assert_array_equal(
        list(open_dataset(file).iter_frames(0, "top")), create_random_episode()[1]["top"][..., ::-1]
    )
    set_attributes(file, color_order="yuv")
    with pytest.raises(AcotError, match="color_order is 'yuv'"):
        open_dataset(file)


def test_hdf5_config_overrides_file_metadata(tmp_path):
    write_acot_episode(tmp_path / "a.h5")
    source = open_dataset(tmp_path, DataConfig(instruction="wave", fps=5, cameras=["top", "wrist"]))
    assert source.embodiment == replace(ARM, fps=5, cameras=("top", "wrist"))
    assert source.read_episode(0).instructions == ["wave"] * 6
    with pytest.raises(AcotError, match=r"no camera 'tops'\. Did you mean 'top'"):
        open_dataset(tmp_path, DataConfig(cameras=["tops"]))


def test_hdf5_allows_missing_unselected_camera(tmp_path):
    write_acot_episode(tmp_path / "a.h5")
    write_acot_episode(tmp_path / "b.h5", replace(ARM, cameras=("top",)))
    read_valid_episodes(open_dataset(tmp_path, DataConfig(cameras=["top"])))
    with pytest.raises(AcotError, match=r"b\.h5: .*no camera 'wrist'"):
        read_valid_episodes(open_dataset(tmp_path))


def test_hdf5_reports_minority_embodiment_in_first_file(tmp_path):
    write_acot_episode(tmp_path / "0.h5", replace(ARM, robot="other", state_names=("a", "b")))
    write_acot_episode(tmp_path / "1.h5")
    write_acot_episode(tmp_path / "2.h5")
    (problem,) = read_episodes(open_dataset(tmp_path))[1]
    assert re.search(r"0\.h5: the embodiment differs.*'other', not 'arm'.*2 values, not 3", problem.message)


def serialize_embodiment(**changes):
    return json.dumps(asdict(replace(ARM, **changes)))


CORRUPTIONS = {
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:3000]),
    "not HDF5": lambda file: file.write_bytes(b""),
    "Git LFS pointer": lambda file: file.write_text(LFS_POINTER),
    "upgrade acot": lambda file: set_attributes(file, acot_format_version=2),
    "fps is 'fast'": lambda file: set_attributes(file, fps="fast"),
    "fps is 0": lambda file: set_attributes(file, fps=0),
    "embodiment is not valid": lambda file: set_attributes(file, embodiment="{}"),
    "lists 1 state": lambda file: set_attributes(file, embodiment=serialize_embodiment(state_names=("a",))),
    "out of range": lambda file: set_attributes(
        file, embodiment=serialize_embodiment(actions=(Dimension("a", state_index=3), Dimension("b")))
    ),
    f"no dataset /{TOP_CAMERA}": lambda file: replace_dataset(file, TOP_CAMERA),
    "qpos has 5 rows, but the episode has 6": lambda file: replace_dataset(
        file, "observations/qpos", data=np.zeros((5, 3))
    ),
    "top has 7 rows": lambda file: replace_dataset(file, TOP_CAMERA, shape=(7, 8, 8, 3), dtype="u1"),
    "not fully written": lambda file: replace_dataset(file, "action", shape=(6, 2), dtype="f4", chunks=True),
    "must be uint8": lambda file: replace_dataset(file, TOP_CAMERA, shape=(6, 3, 8, 8), dtype="u1"),
    "must be in [1, 8192]": lambda file: replace_dataset(
        file, TOP_CAMERA, shape=(6, 10**5, 10**5, 3), dtype="u1", chunks=True
    ),
    "1,000,000 rows": lambda file: replace_dataset(
        file, "action", shape=(10**12, 2), dtype="f4", chunks=True
    ),
}


@pytest.mark.parametrize("cause", CORRUPTIONS)
def test_hdf5_reports_corrupt_file_and_cause(tmp_path, cause):
    file = write_acot_episode(tmp_path / "bad.h5")
    CORRUPTIONS[cause](file)
    with pytest.raises(AcotError, match=rf"bad\.h5: .*{re.escape(cause)}"):
        open_dataset(file).read_episode(0)

    write_acot_episode(tmp_path / "a.h5")
    episodes, (problem,) = read_episodes(open_dataset(tmp_path))
    assert [episode.name for episode in episodes] == ["a.h5"]
    assert cause in problem.message


@pytest.mark.parametrize(
    ("options", "cause"), [({}, "no dataset /action"), ({"data": np.zeros((6, 2, 2))}, "must be numeric")]
)
def test_hdf5_column_selection_skips_corrupt_first_file(tmp_path, options, cause):
    replace_dataset(write_acot_episode(tmp_path / "a.h5"), "action", **options)
    write_acot_episode(tmp_path / "b.h5")
    (problem,) = read_episodes(open_dataset(tmp_path))[1]
    assert (problem.episode, cause in problem.message) == ("a.h5", True)


def test_hdf5_reports_corrupt_images(tmp_path):
    file = write_acot_episode(tmp_path / "a.h5")
    with h5py.File(file) as root:
        offset = root[TOP_CAMERA].id.get_chunk_info(0).byte_offset
    with file.open("r+b") as handle:
        handle.seek(offset + 20)
        handle.write(bytes(50))
    with pytest.raises(AcotError, match=r"a\.h5: corrupt"):
        list(open_dataset(file).iter_frames(0, "top"))


def test_open_dataset_reports_invalid_path(tmp_path):
    with pytest.raises(AcotError, match="nowhere: no such file"):
        open_dataset(tmp_path / "nowhere")
    with pytest.raises(AcotError, match="directory is empty"):
        open_dataset(tmp_path)
    (tmp_path / "notes.txt").write_text("unrelated")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(AcotError, match=r"unknown dataset format.*LeRobot.*\.h5"):
            open_dataset(path)
    write_lerobot(tmp_path / "demo/data", "v3.0")
    with pytest.raises(AcotError, match=r"Did you mean .*demo.data\?"):
        open_dataset(tmp_path)
