"""Inputs that could silently yield wrong images, drop episodes or crash the process."""

import io
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
from PIL import Image

import acot
from acot.config import Config, DataConfig, DatasetConfig
from acot.data.dataset import open_dataset
from acot.data.prepare import prepare_training_data
from acot.evaluation.dataset import open_evaluation_dataset
from acot.training.trainer import train
from tests.data.builders import (
    ARM,
    CAMERA,
    create_random_episode,
    edit_rows,
    list_data_files,
    read_episodes,
    read_valid_episodes,
    replace_dataset,
    set_attributes,
    write_acot_episode,
    write_aloha,
    write_lerobot,
)

HIGH_CAMERA_KEY, TOP_CAMERA_KEY = "observations/images/cam_high", "observations/images/top"


def get_problem_text(path, **settings):
    return "\n".join(
        f"{problem.severity}: {problem}"
        for problem in read_episodes(open_dataset(path, DatasetConfig(**settings)))[1]
    )


def write_compressed_episode(file, retained_fraction=1.0):
    """An ALOHA file with zero-padded JPEG rows, truncated to `retained_fraction` of their bytes."""
    buffer = io.BytesIO()
    Image.fromarray(create_random_episode(size=(64, 64))[1]["top"][0]).save(buffer, "JPEG")
    row = np.frombuffer(
        buffer.getvalue()[: int(retained_fraction * buffer.tell())].ljust(9000, b"\0"), np.uint8
    )
    replace_dataset(write_aloha(file), HIGH_CAMERA_KEY, data=np.tile(row, (4, 1)))
    return file


def train_and_get_manifest(tmp_path, **data):
    settings = {"out": tmp_path / "run", "steps": 1, "batch_size": 2}
    return acot.load(train(Config(data=data, train=settings)).checkpoint).manifest


def test_lerobot_reports_overlapping_clips(tmp_path):
    def move_clip_to_start(rows):
        rows[2].update({f"videos/{CAMERA}/from_timestamp": 0.0, f"videos/{CAMERA}/to_timestamp": 4 / 30})

    edit_rows(
        write_lerobot(tmp_path, "v3.0") / "meta/episodes/chunk-000/file-000.parquet", move_clip_to_start
    )
    assert "episodes 0 and 2 overlap" in get_problem_text(tmp_path)
    assert "error" not in get_problem_text(tmp_path, exclude=[0, 2])


def test_lerobot_detects_renamed_table_and_excludes_it_by_name(tmp_path):
    first, second, _ = list_data_files(write_lerobot(tmp_path, "v2.1", (5, 5, 5)))
    shutil.copy(first, second)
    assert "episode_index differs from the file name in episode_000001" in get_problem_text(tmp_path)
    assert open_dataset(tmp_path, DatasetConfig(exclude=[second.name])).excluded_names == ["episode 1"]


@pytest.mark.parametrize("value", ["noon", {"seconds": 1}], ids=["text", "struct"])
def test_lerobot_ignores_non_numeric_timestamps(tmp_path, value):
    edit_rows(
        list_data_files(write_lerobot(tmp_path, "v3.0"))[0],
        lambda rows: [row.update(timestamp=value) for row in rows],
    )
    assert "error" not in get_problem_text(tmp_path)


def test_corrupt_parquet_footer_does_not_crash_process(tmp_path):
    program = """
import contextlib, pathlib, sys
from acot import AcotError
from acot.data.formats.lerobot_tables import open_table, read_columns
file = pathlib.Path(sys.argv[1])
content = file.read_bytes()
footer_offset = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
for offset in range(footer_offset, footer_offset + 900):
    file.write_bytes(content[:offset] + bytes([content[offset] ^ 2]) + content[offset + 1 :])
    with contextlib.suppress(AcotError), open_table(file) as table:
        read_columns(file, table, table.schema_arrow.names)
"""
    result = subprocess.run(
        [sys.executable, "-c", program, list_data_files(write_lerobot(tmp_path, "v2.1"))[0]], check=False
    )
    assert result.returncode == 0


def test_hdf5_reports_files_beyond_search_depth(tmp_path):
    for name in ("a.h5", "day/two/towel/b.h5"):
        write_acot_episode(tmp_path / name)
    assert "skipped: day/two/towel/b.h5" in get_problem_text(tmp_path)


@pytest.mark.parametrize(
    ("value", "episode_count"), [("False", 0), (b"false", 0), ("0", 0), (0.0, 0), ("True", 1), (1, 1)]
)
def test_hdf5_parses_success_attribute_variants(tmp_path, value, episode_count):
    set_attributes(file := write_acot_episode(tmp_path / "a.h5"), success=value)
    assert len(open_dataset(file)) == episode_count


def test_color_order_setting_skips_raw_files(tmp_path):
    write_aloha(tmp_path / "0.hdf5")
    write_compressed_episode(tmp_path / "1.hdf5")
    dataset = open_dataset(tmp_path, DatasetConfig(color_order="bgr"))
    assert [dataset.get_image_corrections(index, "cam_high")[0] for index in (0, 1)] == ["rgb", "bgr"]


def test_decode_image_detects_truncated_jpeg_with_padding(tmp_path):
    with pytest.raises(acot.AcotError, match=r"frame 0 of .* is truncated"):
        next(
            open_dataset(write_compressed_episode(tmp_path / "a.hdf5", retained_fraction=0.5)).iter_frames(
                0, "cam_high"
            )
        )


def test_cache_tracks_externally_linked_images(tmp_path):
    file = write_acot_episode(tmp_path / "data/a.h5")
    with h5py.File(file, "r+") as root:
        root["elsewhere"] = h5py.ExternalLink(str(tmp_path / "part.h5"), TOP_CAMERA_KEY)
        del root[TOP_CAMERA_KEY]
        root[TOP_CAMERA_KEY] = h5py.SoftLink("/elsewhere")
    for seed in (1, 2):
        write_acot_episode(tmp_path / "part.h5", seed=seed)
        load_images = prepare_training_data(
            Config(data={"path": file, "cameras": ["top"]}, model={"image_size": 16})
        ).load_images
        expected = acot.codec.codec.resize_with_padding(create_random_episode(seed=seed)[1]["top"][0], 16)
        np.testing.assert_array_equal(load_images(np.arange(1))[0, 0], expected)


def test_hdf5_rejects_unallocated_and_virtual_datasets(tmp_path):
    with h5py.File(write_aloha(tmp_path / "base.hdf5"), "r+") as root:
        root.create_dataset("base_action", (10**6, 100), "f8")
    with h5py.File(write_aloha(tmp_path / "virtual.hdf5"), "r+") as root:
        del root["action"]
        layout = h5py.VirtualLayout((4, 2), "f4")
        layout[:] = h5py.VirtualSource("absent.h5", "action", (4, 2))
        root.create_virtual_dataset("action", layout)
    assert all(
        cause in get_problem_text(tmp_path)
        for cause in ("base_action was declared", "stored in another file")
    )


def test_hdf5_reads_unsigned_integers(tmp_path):
    replace_dataset(file := write_aloha(tmp_path / "a.hdf5"), "action", data=np.full((4, 2), 4000, np.uint16))
    assert (open_dataset(file).read_episode(0).action == 4000).all()


def test_embodiment_comparison_applies_settings(tmp_path):
    for episode_index, fps in enumerate((30, 25)):
        set_attributes(write_acot_episode(tmp_path / f"{episode_index}.h5", seed=episode_index), fps=fps)
    for episode_index in (2, 3, 4):
        write_aloha(tmp_path / f"{episode_index}.h5")
    dataset = open_dataset(tmp_path, DatasetConfig(fps=30, exclude=[2, 3, 4]))
    assert (dataset.embodiment, len(read_valid_episodes(dataset)[0])) == (ARM, 2)


def test_mix_entries_of_one_dataset_keep_separate_caches(tmp_path):
    for episode_index in range(2):
        write_acot_episode(tmp_path / f"{episode_index}.h5", seed=episode_index)
    config = Config(data=DataConfig(mix=[{"path": tmp_path, "exclude": [index]} for index in range(2)]))
    stages = set()
    prepare_training_data(config)
    prepare_training_data(config, lambda stage, *_: stages.add(stage))
    assert "Caching images" not in stages


def test_training_subdirectory_inherits_instructions_and_exclusions(tmp_path):
    for seed, name in enumerate(("a/0.h5", "a/1.h5", "b/0.h5")):
        write_acot_episode(tmp_path / "tasks" / name, seed=seed)
    manifest = train_and_get_manifest(
        tmp_path, path=tmp_path / "tasks", instructions={"a/0.h5": "wave"}, exclude=["a/1.h5"]
    )
    for relative_path in ("a", "a/0.h5"):
        evaluation_dataset = open_evaluation_dataset(tmp_path / "tasks" / relative_path, manifest)
        assert [summary.instructions for summary in evaluation_dataset.summaries] == [("wave",)]


def test_rotation_is_applied_once_to_copy_and_source(cli, tmp_path):
    (tmp_path / "source").mkdir()
    write_aloha(tmp_path / "source/0.hdf5")
    (tmp_path / "c.toml").write_text('data = { rotate = 180, color_order = "bgr", instruction = "wave" }')
    assert cli("data", "convert", "source", "copy", "--to", "hdf5", "--config", "c.toml").code == 0
    manifest = train_and_get_manifest(tmp_path, path=tmp_path / "copy")
    upright = create_random_episode(frames=4)[1]["top"][0, ::-1, ::-1, ::-1]
    for name, config in (("source", None), ("copy", None), ("copy", tmp_path / "c.toml")):
        dataset = open_evaluation_dataset(tmp_path / name, manifest, config).dataset
        np.testing.assert_array_equal(next(dataset.iter_frames(0, "cam_high")), upright)
