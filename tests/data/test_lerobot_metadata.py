"""LeRobot datasets whose metadata contradicts their files are read with the frames that LeRobot reads."""

import json
import struct

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from acot.config import DatasetConfig
from acot.data.convert import convert_dataset
from acot.data.dataset import open_dataset
from acot.data.video import Clip, read_video, write_video
from acot.errors import AcotError
from tests.data.builders import (
    CAMERA,
    LENGTHS,
    TASKS,
    create_image,
    create_lerobot_values,
    edit_info,
    edit_rows,
    encode_png,
    list_data_files,
    list_video_files,
    write_lerobot,
)
from tests.data.test_lerobot import assert_content_equal, collect_messages

EPISODES_FILE = "meta/episodes/chunk-000/file-000.parquet"
FROM_TIMESTAMP, TO_TIMESTAMP = (f"videos/{CAMERA}/{bound}_timestamp" for bound in ("from", "to"))


@pytest.fixture
def root(tmp_path):
    return write_lerobot(tmp_path / "data", "v3.0")


def split_parquet_file(file, row_index):
    """Move the rows from `row_index` on to a second file, and return it."""
    table, second_file = pq.read_table(file), file.with_name("file-001.parquet")
    pq.write_table(table[:row_index], file)
    pq.write_table(table[row_index:], second_file)
    return second_file


def assert_frames_equal(dataset, episode_index, frame_indices):
    expected = [create_image(episode_index, frame_index) for frame_index in frame_indices]
    np.testing.assert_allclose(
        np.array(list(dataset.iter_frames(episode_index, CAMERA)), int), expected, atol=8
    )


@pytest.mark.parametrize(("storage", "row_index"), [("video", 5), ("video", 8), ("image", 8)])
def test_open_finds_rows_in_any_table(tmp_path, storage, row_index):
    split_parquet_file(list_data_files(write_lerobot(tmp_path, "v3.0", storage=storage))[0], row_index)
    dataset = open_dataset(tmp_path)
    assert_content_equal(dataset, LENGTHS)
    (problem,) = dataset.problems
    assert "data/file_index" in problem.message and "episode 2" in problem.message
    assert set(list_data_files(tmp_path)) & set(dataset.list_files(2)) == {list_data_files(tmp_path)[1]}


def test_open_prefers_listed_table_over_duplicate(root):
    duplicate = list_data_files(root)[0].with_name("file-001.parquet")
    duplicate.write_bytes(list_data_files(root)[0].read_bytes())
    edit_rows(duplicate, lambda rows: [row.update(action=[0.0, 0.0]) for row in rows])
    assert_content_equal(open_dataset(root), LENGTHS)
    assert "several tables have rows of episode 0" in collect_messages(root, "warning")


@pytest.mark.parametrize(("end_error", "has_wall_clock"), [(-1, False), (-1, True), (-3, False), (40, False)])
def test_frames_ignore_wrong_to_timestamp(root, end_error, has_wall_clock):
    edit_rows(
        root / EPISODES_FILE,
        lambda rows: [row.update({TO_TIMESTAMP: row[TO_TIMESTAMP] + end_error / 30}) for row in rows],
    )
    if has_wall_clock:
        edit_rows(
            list_data_files(root)[0],
            lambda rows: [row.update(timestamp=row["timestamp"] * 1.3) for row in rows],
        )
    assert_content_equal(open_dataset(root), LENGTHS)


@pytest.mark.parametrize("seed", range(3))
def test_frames_follow_timestamps_of_remaining_rows(root, seed):
    remaining = sorted(np.random.default_rng(seed).choice(9, 5, replace=False).tolist())

    def delete_rows(rows):
        rows[:] = [row for row in rows if row["episode_index"] != 1 or row["frame_index"] in remaining]

    edit_rows(list_data_files(root)[0], delete_rows)
    assert_frames_equal(open_dataset(root), 1, remaining)
    assert f"episode 1: the video of '{CAMERA}' has more frames" in collect_messages(root, "warning")


def test_frames_follow_timestamps_in_video_with_higher_fps(tmp_path):
    write_video(
        list_video_files(write_lerobot(tmp_path, "v2.1", [5]))[0],
        [create_image(0, index) for index in range(10)],
        60,
    )
    assert_frames_equal(open_dataset(tmp_path), 0, range(0, 10, 2))


def test_frames_reject_missing_row_with_wall_clock_timestamps(root):
    def delete_row(rows):
        del rows[7]
        for row in rows:
            row["timestamp"] *= 1.3

    edit_rows(list_data_files(root)[0], delete_row)
    (error,) = collect_messages(root, "error").splitlines()
    assert "has 9 frames from 0.166667 s to 0.466667 s, but the episode has 8 timesteps" in error


def test_frames_exclude_next_episode(root):
    def move_boundary(rows):
        rows[0][TO_TIMESTAMP] = rows[1][FROM_TIMESTAMP] = 4 / 30

    edit_rows(root / EPISODES_FILE, move_boundary)
    with pytest.raises(AcotError, match=r"has 4 frames .* 5 timesteps"):
        next(open_dataset(root).iter_frames(0, CAMERA))


def test_open_isolates_corrupt_metadata_and_data_files(root):
    corrupt_files = [
        split_parquet_file(root / EPISODES_FILE, 2),
        split_parquet_file(list_data_files(root)[0], 14),
    ]
    for file in corrupt_files:
        file.write_bytes(file.read_bytes()[:-100])
    assert_content_equal(open_dataset(root), LENGTHS[:2])
    warnings = collect_messages(root, "warning")
    assert all(str(file) in warnings for file in corrupt_files)


def test_open_isolates_truncated_metadata_line(tmp_path):
    episodes_file = write_lerobot(tmp_path, "v2.1", storage="image") / "meta/episodes.jsonl"
    episodes_file.write_bytes(episodes_file.read_bytes()[:-9])
    assert_content_equal(open_dataset(tmp_path), LENGTHS[:2])
    assert "episodes.jsonl: not valid JSON" in collect_messages(tmp_path, "warning")


def test_open_reports_contradictory_tasks_and_names(root):
    edit_rows(root / EPISODES_FILE, lambda rows: [row.update(tasks=[TASKS[0], "valid"]) for row in rows])
    edit_info(root, features={"action": {"dtype": "float32", "shape": [3], "names": ["x", "y", "z"]}})
    shape, names, tasks = (problem.message for problem in open_dataset(root).problems)
    assert "'action' the shape [3], but its rows have 2 values" in shape
    assert "3 names for the 2 values of 'action'" in names
    assert f"for episode 1 ('{TASKS[1]}', listed with '{TASKS[0]}'). The rows are used" in tasks


def test_open_rejects_unsupported_storage_format(root):
    edit_info(root, storage_format="lance")
    with pytest.raises(AcotError, match="storage_format is 'lance'"):
        open_dataset(root)


def test_read_video_accepts_metadata_that_is_not_utf8(tmp_path):
    write_video(file := tmp_path / "a.mp4", [create_image(0, 0)], 30)
    content = file.read_bytes()
    assert b"VideoHandler" in content
    file.write_bytes(content.replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert len(list(read_video(Clip(file), 1))) == 1


@pytest.mark.parametrize(
    ("matrix", "rotate", "transform"),
    [
        ((0, 1, 0, -1, 0), None, lambda image: np.rot90(image, -1)),
        ((0, 1, 0, -1, 0), -90, lambda image: np.rot90(image, -1)),
        ((0, 1, 0, -1, 0), {"front": 0}, np.copy),
        ((0, -1, 0, 1, 0), None, np.rot90),
        ((-1, 0, 0, 0, -1), None, lambda image: np.rot90(image, 2)),
        ((-1, 0, 0, 0, 1), None, np.fliplr),
        ((0, 1, 0, 1, 0), None, lambda image: image.swapaxes(0, 1)),
    ],
)
def test_frames_apply_display_matrix_unless_rotate_replaces_it(tmp_path, matrix, rotate, transform):
    stored = np.zeros((32, 48, 3), np.uint8)
    stored[:16, :16] = 200
    write_video(file := list_video_files(write_lerobot(tmp_path, "v2.1", [1]))[0], [stored], 30)
    content = bytearray(file.read_bytes())
    # The track header's matrix, in 16.16 fixed point
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, *(value * 2**16 for value in matrix))
    file.write_bytes(content)
    dataset = open_dataset(tmp_path, DatasetConfig(cameras={"front": CAMERA}, rotate=rotate))
    np.testing.assert_array_equal(next(dataset.iter_frames(0, "front")) > 100, transform(stored) > 100)


def test_open_omits_undeclared_depth_but_not_grayscale(tmp_path):
    write_lerobot(tmp_path, "v2.1", [1])
    images = {
        "range": encode_png(np.full((8, 8), 900, np.uint16)),
        "mono": encode_png(np.full((8, 8), 90, np.uint8)),
    }
    edit_rows(list_data_files(tmp_path)[0], lambda rows: rows[0].update(images))
    (directory := tmp_path / "videos/chunk-000/distance").mkdir()
    with av.open(str(directory / "episode_000000.mp4"), "w", format="matroska") as container:
        stream = container.add_stream("ffv1", 30)
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = 8, 8, "gray16le"
        container.mux([*stream.encode(av.VideoFrame(8, 8, "gray16le")), *stream.encode()])
    edit_info(
        tmp_path, features={name: {"dtype": "image"} for name in images} | {"distance": {"dtype": "video"}}
    )
    assert open_dataset(tmp_path).embodiment.cameras == (CAMERA, "mono")
    assert "'range' is a depth map" in collect_messages(tmp_path, "error", cameras=["mono", "range"])
    with pytest.raises(AcotError, match="depth map"):
        next(read_video(Clip(directory / "episode_000000.mp4"), 1))


def test_episode_reads_subtask_annotations(root, tmp_path):
    annotations = [
        {"style": style, "content": text, "timestamp": float(np.float32(frame_index / 30))}
        for style, text, frame_index in [("subtask", "lift", 3), ("plan", "x", 0), ("subtask", "reach", 1)]
    ]
    edit_rows(
        list_data_files(root)[0], lambda rows: [row.update(language_persistent=annotations) for row in rows]
    )
    edit_info(root, features={"language_persistent": {"dtype": "language"}})
    episode = open_dataset(root).read_episode(0)
    assert episode.instructions == [TASKS[0], "reach", "reach", "lift", "lift"]
    assert episode.subtasks == [range(1, 3), range(3, 5)]
    assert_content_equal(open_dataset(root, DatasetConfig(segments=False)), LENGTHS)
    assert (
        "subtask boundaries"
        in convert_dataset(root, DatasetConfig(), tmp_path / "copy", "hdf5").problems[-1].message
    )


def test_convert_writes_all_quantiles(root, tmp_path):
    convert_dataset(root, DatasetConfig(), tmp_path / "copy", "lerobot")
    statistics = json.loads((tmp_path / "copy/meta/stats.json").read_text())["action"]
    actions = np.concatenate(
        [create_lerobot_values(index, length)[1] for index, length in enumerate(LENGTHS)]
    )
    for percent in (1, 10, 50, 90, 99):
        np.testing.assert_allclose(
            statistics[f"q{percent:02d}"], np.percentile(actions, percent, 0), rtol=1e-5
        )
