"""Masks, splits, unlabeled trials, depth cameras and the candidates for the state."""

from pathlib import Path

import h5py
import numpy as np
import pytest

from acot.config import DatasetConfig
from acot.data.columns import select_columns
from acot.data.convert import convert_dataset
from acot.errors import AcotError
from tests.data.builders import encode_png, prepare_test_data, write_acot_episode, write_aloha
from tests.data.layouts import edit_hdf5, open_with_config, write_rlds, write_robomimic


@pytest.fixture
def masked_file(tmp_path):
    masks = {"train": [0, 1, 2], "valid": [3, 4], "good": [1, 2, 5], "good_valid": [5]}
    with h5py.File(file := write_robomimic(tmp_path, range(6)), "r+") as root:
        del root["mask"]
        for name, indices in masks.items():
            root[f"mask/{name}"] = np.array([f"demo_{index}" for index in indices], "S")
    return file


@pytest.mark.parametrize(
    ("split", "training", "validation"),
    [(None, [0, 1, 2], [3, 4]), ("valid", [3, 4], []), ("good", [1, 2], [5]), ("all", [*range(6)], [])],
)
def test_robomimic_split_selects_mask(masked_file, split, training, validation):
    episode_metadata = open_with_config(masked_file, split=split).episode_metadata
    assert [metadata.episode_id for metadata in episode_metadata if not metadata.is_validation] == training
    assert [metadata.episode_id for metadata in episode_metadata if metadata.is_validation] == validation


@pytest.mark.parametrize("copy_format", [None, "hdf5", "lerobot"])
def test_prepare_holds_out_validation_mask(masked_file, tmp_path, copy_format):
    path, dataset = tmp_path / "copy" if copy_format else masked_file, open_with_config(masked_file)
    if copy_format:
        convert_dataset(masked_file, DatasetConfig(), path, copy_format)
    expected = [dataset.read_episode(index).fingerprint for index in range(3)]
    assert prepare_test_data(path, instruction="lift").trained_on == expected


def test_rlds_split_selects_shards(tmp_path):
    write_rlds(tmp_path, splits=("train", "val"))
    files = [open_with_config(tmp_path, split=split).list_files(0)[0] for split in (None, "val")]
    assert ["-val." in file.name for file in files] == [False, True]
    assert [metadata.episode_id for metadata in open_with_config(tmp_path, split="all").episode_metadata] == [
        0,
        1,
        2,
        3,
    ]


def test_open_rejects_unknown_split(masked_file, tmp_path):
    for path, message in [
        (masked_file, r"no mask 'test' among \[good, good_valid, train, valid\]"),
        (write_rlds(tmp_path / "rlds"), r"no split 'test' among \[train\]"),
        (write_acot_episode(tmp_path / "a.h5"), "this format has no splits"),
    ]:
        with pytest.raises(AcotError, match=message):
            open_with_config(path, split="test")


def test_unlabeled_trial_counts_as_failed(tmp_path):
    for index, (is_trial, success) in enumerate([(False, None), (True, None), (True, True), (True, False)]):
        file = write_acot_episode(tmp_path / f"data/episode_{index}.h5", seed=index, success=success)
        if is_trial:
            edit_hdf5(file, {"plans/0/action_steps": np.arange(2)})
    convert_dataset(tmp_path / "data", DatasetConfig(keep_failed=True), tmp_path / "copy", "hdf5")
    for name in ("data", "copy"):
        assert [metadata.episode_id for metadata in open_with_config(tmp_path / name).episode_metadata] == [
            0,
            2,
        ]
        assert len(open_with_config(tmp_path / name, keep_failed=True)) == 4


def test_aloha_omits_depth_cameras(tmp_path):
    encoded = np.tile(np.frombuffer(encode_png(np.full((8, 8), 900, np.uint16)), np.uint8), (4, 1))
    cameras = {"range": np.full((4, 8, 8), 900, np.uint16), "wrist_depth": encoded, "unnamed": encoded}
    edit_hdf5(
        file := write_aloha(tmp_path / "a.hdf5"),
        {f"observations/images/{name}": images for name, images in cameras.items()},
    )
    dataset = open_with_config(file)
    assert dataset.embodiment.cameras == ("cam_high", "unnamed")
    with pytest.raises(AcotError, match=r"depth map.*data\.cameras"):
        next(dataset.iter_frames(0, "unnamed"))


@pytest.mark.parametrize(
    ("columns", "action", "expected"),
    [
        (["actions"], None, "no column that can be the state"),
        (["actions", "qpos", "rewards", "next.qpos", "obs/last_action"], None, 'state = ["qpos"]'),
        (["action.state", "joints", "joint_commands"], None, 'state = ["joints"]'),
        (["target_state", "joints"], ["target_state"], 'state = ["joints"]'),
    ],
)
def test_select_columns_omits_actions_from_state_candidates(columns, action, expected):
    defaults = {"state": [["state"]], "action": [["actions"]]}
    assert (
        expected
        in select_columns(Path("data"), columns, defaults, DatasetConfig(action=action)).problems[0].message
    )
