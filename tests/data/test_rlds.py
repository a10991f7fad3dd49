import shutil
import struct
import sys
import zlib

import numpy as np
import pytest
import tomli

from acot.errors import AcotError
from tests.data.builders import LFS_POINTER
from tests.data.layouts import (
    FRAME_COUNT,
    TASK,
    append_checksum,
    assert_images_close,
    collect_episode_errors,
    create_tensor_feature,
    create_values,
    create_video,
    encode_jpegs,
    format_problems,
    open_with_config,
    write_json,
    write_rlds,
)

SHARDS = ((0, 1), (2,))
FIRST_SHARD = "cups-train.tfrecord-00000-of-00002"


def test_rlds_reads_train_split_by_default(tmp_path):
    dataset = open_with_config(write_rlds(tmp_path / "a", SHARDS, splits=("test", "train")))
    assert (len(dataset), dataset.list_files(0)[0].name) == (3, FIRST_SHARD)
    assert format_problems(dataset) == "only the split 'train' is read. Skipped: test."
    assert len(open_with_config(write_rlds(tmp_path / "b", splits=("all",)))) == 2
    with pytest.raises(AcotError, match=r"no split 'train' among \[left, right\]"):
        open_with_config(write_rlds(tmp_path / "c", splits=("left", "right")))


def test_rlds_rejects_ambiguous_version(tmp_path):
    shutil.copytree(write_rlds(tmp_path) / "cups/1.0.0", tmp_path / "cups/2.0.0")
    with pytest.raises(AcotError, match=r"several RLDS datasets.*cups/1\.0\.0, cups/2\.0\.0"):
        open_with_config(tmp_path)
    assert len(open_with_config(tmp_path / "cups/2.0.0")) == 2


def test_rlds_reports_install_command_for_missing_extra(tmp_path, monkeypatch):
    write_rlds(tmp_path)
    monkeypatch.setitem(sys.modules, "tfrecord", None)
    with pytest.raises(AcotError, match=r'pip install "\.\[rlds\]"'):
        open_with_config(tmp_path)


def test_rlds_suggested_config_joins_action_columns(tmp_path):
    features = {
        "action": None,
        "action/close": create_tensor_feature(dtype="bool"),
        "action/move": create_tensor_feature(2, 3),
    }
    values = {"action": None, "action/close": np.ones(FRAME_COUNT, int), "action/move": create_values(0, 6)}
    write_rlds(tmp_path, change=lambda _: values, features=features)
    dataset = open_with_config(
        tmp_path, **tomli.loads(format_problems(open_with_config(tmp_path)).partition("[data]")[2])
    )
    expected = np.column_stack([np.ones(FRAME_COUNT), create_values(0, 6)])
    np.testing.assert_allclose(dataset.read_episode(0).action, expected, rtol=1e-6)


@pytest.mark.parametrize("encoding", ["none", "bytes", "zlib"])
def test_rlds_decodes_every_tensor_encoding(tmp_path, encoding):
    def encode_steps(steps):
        encode_bytes = zlib.compress if encoding == "zlib" else bytes
        return steps if encoding == "none" else [encode_bytes(step.tobytes()) for step in steps]

    features = {
        "action": create_tensor_feature(7, dtype="float64", encoding=encoding),
        "observation/image": create_tensor_feature(32, 48, 3, dtype="uint8", encoding=encoding),
    }
    values = {"action": encode_steps(create_values(3, 7)), "observation/image": encode_steps(create_video(3))}
    dataset = open_with_config(write_rlds(tmp_path, ((0,),), lambda _: values, features))
    np.testing.assert_allclose(dataset.read_episode(0).action, create_values(3, 7), rtol=1e-6)
    assert_images_close(dataset.iter_frames(0, "image"), create_video(3))


def test_rlds_rejects_oversized_compressed_tensor(tmp_path):
    values = {"action": [zlib.compress(bytes(10**6))] * FRAME_COUNT}
    write_rlds(
        tmp_path, change=lambda _: values, features={"action": create_tensor_feature(7, encoding="zlib")}
    )
    assert (
        "step 0 of 'steps/action' is not float32 (7,)"
        in collect_episode_errors(open_with_config(tmp_path))["episode 0"]
    )


def test_rlds_reads_observation_instruction_of_single_step_episode(tmp_path):
    key = "observation/natural_language_instruction"
    values = {
        "action": create_values(0, 7, 1),
        "observation/state": create_values(0, 8, 1),
        key: [TASK.encode()],
    }
    values |= {"observation/image": encode_jpegs(create_video(0, 1)), "language_instruction": [b""]}
    dataset = open_with_config(
        write_rlds(tmp_path, change=lambda _: values, features={key: create_tensor_feature(dtype="string")})
    )
    assert dataset.read_episode(0).instructions == [TASK]
    assert_images_close(dataset.iter_frames(0, "image"), create_video(0, 1))


def test_rlds_skips_depth_with_warning(tmp_path):
    depth = {"observation/depth": create_tensor_feature(32, 48, 1, dtype="uint16", kind="image")}
    dataset = open_with_config(write_rlds(tmp_path, features=depth))
    assert (dataset.embodiment.cameras, "skipped: steps/observation/depth" in format_problems(dataset)) == (
        ("image",),
        True,
    )


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (
            {"observation/image": encode_jpegs(create_video(1, 5))},
            "'steps/observation/image' has 5 steps, but the episode has 6",
        ),
        ({"language_instruction": [b"go"]}, "'steps/language_instruction' has 1 steps"),
        ({"action": np.ones(43)}, "43 values, which is not a multiple of 7"),
        ({"observation/state": None}, "there is no 'steps/observation/state'"),
    ],
)
def test_rlds_isolates_invalid_record(tmp_path, values, cause):
    write_rlds(tmp_path, SHARDS, lambda episode: values if episode == 1 else {})
    ((name, message),) = collect_episode_errors(open_with_config(tmp_path)).items()
    assert (name, FIRST_SHARD in message, cause in message) == ("episode 1", True, True)


def truncate_after_first_record(content):
    return content[: 16 + struct.unpack_from("<Q", content)[0]]


@pytest.mark.parametrize(
    ("corrupt", "name", "cause"),
    [
        (lambda content: content[:500] + b"bad!" + content[504:], "episode 0", "checksum mismatch"),
        (lambda content: content[:-9], FIRST_SHARD, "truncated in the middle"),
        (truncate_after_first_record, FIRST_SHARD, "truncated after 1 of 2 episodes"),
        (lambda content: bytes(len(content)), FIRST_SHARD, "corrupt or not TFRecord"),
        (lambda content: append_checksum(struct.pack("<Q", 2**60)), FIRST_SHARD, "truncated"),
        (lambda content: LFS_POINTER.encode(), FIRST_SHARD, "Git LFS pointer"),
        (lambda content: None, FIRST_SHARD, "the file is missing"),
    ],
)
def test_rlds_preserves_episode_ids_after_corrupt_shard(tmp_path, corrupt, name, cause):
    file = write_rlds(tmp_path, SHARDS) / "cups/1.0.0" / FIRST_SHARD
    content = corrupt(file.read_bytes())
    file.unlink() if content is None else file.write_bytes(content)
    assert cause in collect_episode_errors(open_with_config(tmp_path))[name]
    dataset = open_with_config(tmp_path, exclude=[name])
    assert (collect_episode_errors(dataset), dataset.episode_metadata[-1].name) == ({}, "episode 2")
    assert_images_close(dataset.iter_frames(len(dataset) - 1, "image"), create_video(2))


def test_rlds_checks_declared_counts_without_allocating(tmp_path):
    info = {"name": "cups", "splits": [{"name": "train", "shardLengths": ["1", str(10**15)]}]}
    write_json(write_rlds(tmp_path, SHARDS) / "cups/1.0.0/dataset_info.json", info)
    dataset = open_with_config(tmp_path)
    assert (len(dataset), f"fewer episodes than there are in {FIRST_SHARD}" in format_problems(dataset)) == (
        4,
        True,
    )


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        ({"action": create_tensor_feature(10**12)}, "1,024 values"),
        (
            {"observation/image": create_tensor_feature(10**6, 10**6, 3, dtype="uint8", kind="image")},
            r"must be in \[1, 8192\]",
        ),
        ({"action": create_tensor_feature("seven")}, "valid integer"),
    ],
)
def test_rlds_rejects_invalid_features(tmp_path, features, cause):
    with pytest.raises(AcotError, match=rf"features\.json: .*{cause}"):
        open_with_config(write_rlds(tmp_path, features=features))
