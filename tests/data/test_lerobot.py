import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from acot.config import DataConfig
from acot.data.dataset import open_dataset
from acot.data.image_validation import find_image_problems
from acot.data.validation import validate_dataset
from acot.data.video import Clip, read_video, write_video
from acot.errors import AcotError
from acot.types import Dimension
from tests.data.builders import (
    ARM,
    CAMERA,
    LENGTHS,
    LFS_POINTER,
    TASKS,
    create_image,
    create_lerobot_values,
    edit_info,
    edit_rows,
    encode_png,
    list_data_files,
    list_video_files,
    prepare_test_data,
    read_valid_episodes,
    write_lerobot,
)


@pytest.fixture
def v2(tmp_path):
    return write_lerobot(tmp_path / "数据 [v2]", "v2.1")


@pytest.fixture
def v3(tmp_path):
    return write_lerobot(tmp_path / "数据 [v3]", "v3.0")


def collect_messages(root, severity, **settings):
    source = open_dataset(root, DataConfig(**settings))
    report = validate_dataset(source)
    problems = report.problems + find_image_problems(source, [episode.index for episode in report.episodes])
    return "\n".join(str(problem) for problem in problems if problem.severity == severity)


def assert_content_equal(source, lengths):
    def assert_episode_equal(index):
        episode, (state, action) = source.read_episode(index), create_lerobot_values(index, lengths[index])
        for actual, expected in ((episode.state, state), (episode.action, action)):
            np.testing.assert_array_equal(actual, expected, strict=True)
            assert actual.flags.c_contiguous
        assert (episode.name, episode.instructions) == (f"episode {index}", [TASKS[index % 2]] * len(state))
        images = [create_image(index, frame) for frame in range(lengths[index])]
        np.testing.assert_allclose(np.array(list(source.iter_frames(index, CAMERA)), int), images, atol=8)

    assert len(source) == len(lengths)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(assert_episode_equal, reversed(range(len(lengths)))))


@pytest.mark.parametrize("storage", ["video", "image"])
@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_lerobot_reads_every_version(tmp_path, version, storage):
    source = pickle.loads(pickle.dumps(open_dataset(write_lerobot(tmp_path, version, storage=storage))))
    embodiment = source.embodiment
    assert (source.format, source.problems) == (f"lerobot {version}", [])
    assert (embodiment.robot, embodiment.state_names, embodiment.cameras, embodiment.fps) == (
        "arm",
        ARM.state_names,
        (CAMERA,),
        30,
    )
    assert embodiment.actions == (Dimension("elbow", state_index=1), Dimension("gripper", kind="gripper"))
    assert {file for index in range(3) for file in source.list_files(index)} >= {
        *list_data_files(tmp_path),
        *list_video_files(tmp_path),
    }
    assert_content_equal(source, LENGTHS)


@pytest.mark.parametrize("fps", [7, 29.97, 50])
def test_lerobot_seeks_exactly_in_shared_video(tmp_path, fps):
    lengths = [1, *np.random.default_rng(int(fps)).integers(1, 90, 9).tolist()]
    assert_content_equal(open_dataset(write_lerobot(tmp_path, "v3.0", lengths, fps=fps)), lengths)


def test_lerobot_warns_about_wall_clock_timestamps_and_pairs_by_position(v3):
    edit_rows(
        list_data_files(v3)[0], lambda rows: [row.update(timestamp=row["timestamp"] + 2) for row in rows]
    )
    assert "deviate by up to 2.00 s" in collect_messages(v3, "warning")
    assert_content_equal(open_dataset(v3), LENGTHS)


def test_lerobot_accepts_float_indices_and_missing_frame_index(v3):
    def convert_indices(rows):
        for row in rows:
            row.pop("frame_index", None)
            row.update({key: float(value) for key, value in row.items() if isinstance(value, int)})

    for file in list(v3.rglob("*.parquet")):
        edit_rows(file, convert_indices)
    assert_content_equal(open_dataset(v3), LENGTHS)


def test_lerobot_reads_shared_table_once_without_images(tmp_path, monkeypatch):
    source = open_dataset(write_lerobot(tmp_path, "v3.0", [3] * 20, storage="image"))
    edit_rows(list_data_files(tmp_path)[0], lambda rows: rows[0].update(action=[7.0, 7.0]))
    reads, read = [], pq.ParquetFile.read
    monkeypatch.setattr(
        pq.ParquetFile, "read", lambda table, **options: reads.append(options) or read(table, **options)
    )
    episodes, _ = read_valid_episodes(source)
    assert [options["columns"] for options in reads] == [["observation.state", "action", "task_index"]]
    assert episodes[0].action[0, 0] == 7


def test_lerobot_prefers_files_over_metadata(v3):
    edit_info(
        v3, total_frames=10**15, total_episodes=9, features={"action": {"dtype": "float32", "shape": [99]}}
    )
    episodes_file = v3 / "meta/episodes/chunk-000/file-000.parquet"
    edit_rows(episodes_file, lambda rows: rows[1].update(length=10**12))
    assert_content_equal(open_dataset(v3), LENGTHS)
    assert open_dataset(v3).embodiment.action_names == ("action_0", "action_1")
    warnings = collect_messages(v3, "warning")
    assert "declares 9 episodes" in warnings and "frames, but there are 18" in warnings
    assert "episode 1 (9 rows, listed with" in warnings
    edit_rows(episodes_file, list.pop)
    assert "skipped: episode 2" in collect_messages(v3, "warning")


def test_lerobot_requires_selection_of_split_columns(v3):
    def split_action(rows):
        for row in rows:
            row["action.arm"], row["action.gripper"] = row.pop("action")

    edit_rows(list_data_files(v3)[0], split_action)
    scalar_feature = {"dtype": "float32"}
    edit_info(
        v3,
        features={
            "action": {"dtype": "string"},
            "action.arm": scalar_feature,
            "action.gripper": scalar_feature,
        },
    )
    with pytest.raises(AcotError, match=r'\[data\]\n  action = \["action.arm", "action.gripper"\]'):
        read_valid_episodes(open_dataset(v3))
    with pytest.raises(AcotError, match=r"Did you mean 'action\.arm'"):
        open_dataset(v3, DataConfig(action=["action.arms"]))
    source = open_dataset(v3, DataConfig(action=["action.gripper", "action.arm"]))
    assert source.embodiment.action_names == ("action.gripper", "action.arm")
    np.testing.assert_array_equal(source.read_episode(1).action, create_lerobot_values(1, 9)[1][:, ::-1])


def test_lerobot_skips_camera_without_files(v2):
    depth = {"dtype": "video", "info": {"video.is_depth_map": True}}
    edit_info(v2, features={"side": {"dtype": "video"}, "still": {"dtype": "image"}, "depth": depth})
    assert open_dataset(v2).embodiment.cameras == (CAMERA,)
    assert all(f"'{name}'" in collect_messages(v2, "warning") for name in ("side", "still", "depth"))
    assert not collect_messages(v2, "error")
    assert not collect_messages(v2, "warning", cameras=[CAMERA])
    assert "'side' is declared but has no files" in collect_messages(v2, "error", cameras=[CAMERA, "side"])
    shutil.rmtree(v2 / "videos")
    assert f"'{CAMERA}' is declared but has no files" in collect_messages(v2, "error")


@pytest.mark.parametrize("list_files", [list_data_files, list_video_files])
@pytest.mark.parametrize("cause", ["is missing", "Git LFS pointer"])
def test_lerobot_reports_missing_file_before_decoding(v2, list_files, cause):
    file = list_files(v2)[0]
    file.unlink() if cause == "is missing" else file.write_text(LFS_POINTER)
    with pytest.raises(AcotError, match=f"{file.name}: .*{cause}"):
        read_valid_episodes(open_dataset(v2))


@pytest.mark.parametrize(
    ("list_files", "cause"), [(list_data_files, "corrupt"), (list_video_files, "the video cannot be decoded")]
)
def test_lerobot_reports_truncated_file(v2, list_files, cause):
    file = list_files(v2)[1]
    file.write_bytes(file.read_bytes()[:-40])
    assert f"{file.name}: {cause}" in collect_messages(v2, "error")


def test_lerobot_rejects_playlist_as_video(v2):
    first, second, _ = list_video_files(v2)
    first.write_text(f"ffconcat version 1.0\nfile {second.name}\n")
    assert f"{first.name}: the video cannot be decoded" in collect_messages(v2, "error")


def test_read_video_rejects_missing_frames_before_the_first_frame(v2):
    write_video(list_video_files(v2)[0], [create_image(0, frame) for frame in range(4)], 30)
    with pytest.raises(AcotError, match="has 4 frames, but the episode has 5 timesteps"):
        next(open_dataset(v2).iter_frames(0, CAMERA))


ROW_CORRUPTIONS = {
    "differ in length": lambda rows: rows[2].update(action=[1.0]),
    "rows of 'action' differ": lambda rows: rows[2].update(action=None),
    "'gripper' is NaN at frame 2": lambda rows: rows[2].update(action=[1.0, None]),
    "has 3 values, not 2": lambda rows: [row["action"].append(0.0) for row in rows],
    "not numeric": lambda rows: [row.update(action=b"\x80\x04N.") for row in rows],
    "no column 'action'": lambda rows: [row.pop("action") for row in rows],
    "1 to 1,024 values": lambda rows: [row.update(action=[0.0] * 2000) for row in rows],
    "out of order": list.reverse,
    "one number in every row": lambda rows: rows[2].update(frame_index=None),
    f"no column '{CAMERA}'": lambda rows: [row.pop(CAMERA) for row in rows],
    "has no image bytes": lambda rows: rows[2][CAMERA].update(bytes=None),
    f"frame 2 of '{CAMERA}' cannot be decoded": lambda rows: rows[2][CAMERA].update(bytes=b"\x80\x04N."),
    "changes its size at frame 2": lambda rows: rows[2][CAMERA].update(
        bytes=encode_png(create_image(0, 0)[:9])
    ),
    "must be in [1, 8192]": lambda rows: rows[2][CAMERA].update(
        bytes=encode_png(np.zeros((1, 9000, 3), np.uint8))
    ),
}


@pytest.mark.parametrize("cause", ROW_CORRUPTIONS)
def test_lerobot_reports_invalid_rows(tmp_path, cause):
    edit_rows(list_data_files(write_lerobot(tmp_path, "v2.1", storage="image"))[1], ROW_CORRUPTIONS[cause])
    errors = collect_messages(tmp_path, "error")
    assert cause in errors
    assert "episode 1" in errors or "episode_000001" in errors


def test_lerobot_reports_listed_episode_without_rows(v3):
    edit_rows(list_data_files(v3)[0], lambda rows: [rows.pop() for _ in range(LENGTHS[-1])])
    assert "episode 2 has no frames" in collect_messages(v3, "error")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data_path": "../data/{episode_index}.parquet"}, "resolves outside"),
        ({"data_path": "/data/{episode_index}.parquet"}, "resolves outside"),
        ({"features": {"../../side": {"dtype": "video"}}}, "resolves outside"),
        ({"data_path": "{episode_index.__class__}"}, "placeholders"),
        ({"data_path": "{episode_index:0999999999d}"}, "placeholders"),
        ({"video_path": None}, "video_path"),
        ({"codebase_version": "v1.6"}, "v1.6 is not supported"),
        ({"fps": 0}, "fps: Input should be greater than 0"),
    ],
)
def test_lerobot_reports_invalid_info_file(v2, change, cause):
    edit_info(v2, **change)
    with pytest.raises(AcotError, match=rf"info\.json: .*{cause}"):
        open_dataset(v2)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("info.json", "{", r"info\.json: Invalid JSON"),
        ("tasks.jsonl", "{", r"tasks\.jsonl: not valid JSON"),
        ("episodes.jsonl", "[1]", r"episodes\.jsonl: Input should be"),
        ("episodes.jsonl", '{"episode_index": 0}\n' * 2, "listed twice"),
        ("episodes.jsonl", "", "has no episodes"),
    ],
)
def test_lerobot_reports_invalid_metadata(v2, name, text, message):
    (v2 / "meta" / name).write_text(text)
    with pytest.raises(AcotError, match=message):
        open_dataset(v2)


def test_write_video_is_browser_compatible_at_odd_size(tmp_path):
    file = tmp_path / "run.mp4"
    write_video(file, (create_image(0, frame)[:31, :45] for frame in range(3)), 12.5)
    with av.open(file) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.pix_fmt) == ("h264", "yuv420p")
        assert stream.average_rate == 12.5
    assert [frame.shape for frame in read_video(Clip(file), 3)] == [(32, 46, 3)] * 3
    with pytest.raises(AcotError, match="no images"):
        write_video(file, [], 10)


def create_segment(text, start, end):
    return {"instruction": text, "start_frame_index": start, "end_frame_index": end, "success_frame_index": 0}


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot_segments_override_instructions(tmp_path, version):
    segments = [
        create_segment("reach", 1, 3),
        create_segment("抓", 2, 5),
        create_segment(" ", 5, 6),
        create_segment("lift", 7, 10**30),
    ]
    edit_info(write_lerobot(tmp_path, version), instruction_segments={"1": segments, "9": segments})
    task = TASKS[1]
    expected = [task, "reach", "reach", "抓", "抓", task, task, "lift", "lift"]
    assert open_dataset(tmp_path).read_episode(1).instructions == expected
    assert open_dataset(tmp_path).read_episode(0).instructions == [TASKS[0]] * 5
    assert_content_equal(open_dataset(tmp_path, DataConfig(segments=False)), LENGTHS)
    assert open_dataset(tmp_path, DataConfig(instruction="wave")).read_episode(1).instructions == ["wave"] * 9


def test_lerobot_segments_use_stored_frame_index(v2):
    edit_rows(
        list_data_files(v2)[0], lambda rows: [row.update(frame_index=row["frame_index"] + 10) for row in rows]
    )
    edit_info(v2, instruction_segments={"0": [create_segment("reach", 0, 12)]})
    assert open_dataset(v2).read_episode(0).instructions == ["reach"] * 2 + [TASKS[0]] * 3


@pytest.mark.parametrize("segments", [{"0": [{"instruction": "reach"}]}, {"0": "reach"}, ["reach"]])
def test_lerobot_ignores_invalid_segments_if_disabled(v2, segments):
    edit_info(v2, instruction_segments=segments)
    assert "data.segments = false" in collect_messages(v2, "error")
    assert not collect_messages(v2, "error", segments=False)


def assert_only_first_episode_invalid(root):
    with pytest.raises(AcotError, match=r'exclude = \["episode 0"\]'):
        prepare_test_data(root)
    data = prepare_test_data(root, exclude=[0], held_out=0)
    assert data.codec.embodiment.cameras == (CAMERA,)
    np.testing.assert_array_equal(
        data.frames.action, np.concatenate([create_lerobot_values(1, 9)[1], create_lerobot_values(2, 4)[1]])
    )


@pytest.mark.parametrize("cause", ROW_CORRUPTIONS)
def test_lerobot_excludes_invalid_first_table(tmp_path, cause):
    edit_rows(list_data_files(write_lerobot(tmp_path, "v2.1", storage="image"))[0], ROW_CORRUPTIONS[cause])
    assert_only_first_episode_invalid(tmp_path)


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("data", lambda rows: rows.insert(0, rows.pop(3))),
        ("data", lambda rows: rows.append(rows.pop(3))),
        ("data", lambda rows: rows[0].update(episode_index=None)),
        ("data", lambda rows: rows[2].update(frame_index=None)),
        ("data", lambda rows: rows[2].update(action=None)),
        ("data", lambda rows: [row["action"].append(0.0) for row in rows[:5]]),
        ("meta/episodes", lambda rows: rows[0].update({f"videos/{CAMERA}/from_timestamp": -1.0})),
        ("meta/episodes", lambda rows: rows[0].update({"data/file_index": None})),
        ("meta/episodes", lambda rows: rows.append(rows[0])),
    ],
)
def test_lerobot_excludes_invalid_first_episode_in_shared_files(v3, file, change):
    edit_rows(v3 / file / "chunk-000/file-000.parquet", change)
    assert_only_first_episode_invalid(v3)


def test_lerobot_infers_widths_without_excluded_episodes(tmp_path):
    edit_rows(
        list_data_files(write_lerobot(tmp_path, "v2.1", [5, 4]))[0], ROW_CORRUPTIONS["has 3 values, not 2"]
    )
    assert not collect_messages(tmp_path, "error", exclude=[0])


@pytest.mark.parametrize("dtype", ["binary", "float32", "image"])
def test_lerobot_never_unpickles_columns(v3, tmp_path, dtype):
    class UnpickleDetector:
        def __reduce__(self):
            return (tmp_path / "loaded").touch, ()

    for file in list(v3.rglob("*.parquet")):
        edit_rows(file, lambda rows: [row.update(extra=pickle.dumps(UnpickleDetector())) for row in rows])
    edit_info(v3, features={"extra": {"dtype": dtype}})
    assert bool(collect_messages(v3, "error")) == (dtype == "image")
    with pytest.raises(AcotError, match=r"not (a )?numeric"):
        read_valid_episodes(open_dataset(v3, DataConfig(state=["extra"])))
    assert not (tmp_path / "loaded").exists()
