import json
import shutil

import h5py
import numpy as np
import pytest

from acot.codec.codec import resolve_relative_dimensions
from acot.data.video import write_video
from acot.errors import AcotError
from tests.data.builders import LFS_POINTER, replace_dataset
from tests.data.layouts import (
    FRAME_COUNT,
    TASK,
    assert_images_close,
    collect_episode_errors,
    create_values,
    create_video,
    edit_hdf5,
    format_problems,
    get_action_kinds,
    get_agibot_motion_path,
    open_with_config,
    write_agibot,
    write_json,
)

TASK_FILE, VIDEO = "task_info/task_327.json", "observations/327/0/videos/head_color.mp4"


@pytest.fixture
def root(tmp_path):
    return write_agibot(tmp_path)


def edit_motion(root, datasets):
    edit_hdf5(get_agibot_motion_path(root, 0), datasets)


def edit_tasks(root, change):
    """The entries are those of episode 1 and then episode 0."""
    entries = json.loads((root / TASK_FILE).read_text(encoding="utf-8"))
    change(entries)
    write_json(root / TASK_FILE, entries)


def test_agibot_names_default_columns_and_leaves_grippers_unpaired(root):
    dataset = open_with_config(root)
    embodiment = dataset.embodiment
    assert (embodiment.state_dim, embodiment.fps, embodiment.cameras, format_problems(dataset)) == (
        20,
        30,
        ("head", "hand_left"),
        "",
    )
    assert (
        get_action_kinds(dataset) == ["position"] * 14 + ["gripper"] * 2 + ["position"] * 4 + ["velocity"] * 2
    )
    assert resolve_relative_dimensions(embodiment, True) == {
        index: index for index in range(20) if index not in (14, 15)
    }
    assert (embodiment.get_state_index(14), embodiment.actions[19].unit) == (None, "m")


def test_agibot_reads_pose_columns(root):
    dataset = open_with_config(root, state=["state/end/position"], action=["action/joint/position"])
    np.testing.assert_allclose(dataset.read_episode(1).state, create_values(1, 6), rtol=1e-6)
    assert resolve_relative_dimensions(dataset.embodiment, True) == {}


def test_agibot_treats_dexterous_hands_as_different_embodiment(root):
    write_agibot(root, (5,), task=1, effector_width=12)
    assert "effector/position has 12 values, not 2" in collect_episode_errors(open_with_config(root))["1/5"]
    hands = open_with_config(root / "observations/1")
    assert (len(hands), hands.embodiment.action_names[20], get_action_kinds(hands)[20]) == (
        1,
        "right_hand_0",
        "position",
    )


def test_agibot_requires_explicit_columns_for_unknown_embodiment(tmp_path):
    write_agibot(tmp_path, (0,))
    edit_motion(tmp_path, {"state/head": None, "state/joint/position": create_values(0, 34)})
    assert 'state = ["state/effector/position", "state/end/position"' in format_problems(
        open_with_config(tmp_path)
    )
    assert open_with_config(tmp_path, state=["state/joint/position"]).embodiment.state_names[33] == "state_33"


def test_agibot_uses_segment_instructions_with_task_fallback(root):
    assert open_with_config(root).read_episode(0).instructions == [
        TASK,
        "Pick 0",
        "Pick 0",
        "Place 0",
        "Place 0",
        TASK,
    ]
    assert open_with_config(root, segments=False).read_episode(0).instructions == [TASK] * FRAME_COUNT
    labels = {"action_config": [{"start_frame": 4, "end_frame": 10**15, "action_text": "Wait"}]}
    edit_tasks(root, lambda entries: entries[1].update(lable_info=labels) or entries[1].pop("label_info"))
    assert open_with_config(root).read_episode(0).instructions == [TASK] * 4 + ["Wait"] * 2


def test_agibot_reports_episodes_without_entry_or_videos(root):
    write_agibot(root, (7,), task=400, cameras=())
    edit_tasks(root, lambda entries: entries[0].update(episode_id=9))
    dataset = open_with_config(root)
    assert (len(dataset), dataset.read_episode(1).instructions) == (2, [TASK] * FRAME_COUNT)
    assert "skipped: 327/9, 400/7." in format_problems(dataset)
    assert "have no segments: 327/1." in format_problems(dataset)


def test_agibot_isolates_corrupt_task_file(root):
    write_agibot(root, (2,), task=400)
    (root / "task_info/task_400.json").write_text("[{")
    ((name, message),) = collect_episode_errors(open_with_config(root)).items()
    assert (name, "task_400.json: not valid JSON" in message) == ("400/2", True)


def test_agibot_reads_fisheye_cameras_only_if_selected(tmp_path):
    write_agibot(tmp_path, (0,), cameras=("head", "back_left_fisheye"))
    assert open_with_config(tmp_path).embodiment.cameras == ("head",)
    assert "back_left_fisheye" in format_problems(open_with_config(tmp_path))
    assert_images_close(
        open_with_config(tmp_path, cameras=["back_left_fisheye"]).iter_frames(0, "back_left_fisheye"),
        create_video(0),
    )


def test_agibot_holds_position_in_frames_without_command(root):
    commands = {
        "action/joint/position": np.full((2, 14), 2.0),
        "action/joint/index": [1, 4],
        "action/effector/position": [[0.0, 1], [1, 0]],
        "action/effector/index": [2, 4],
        "action/head/position": np.zeros(0),
        "action/robot/velocity": [[0.5, 0.25]],
        "action/robot/index": [3],
    }
    edit_motion(root, commands)
    dataset = open_with_config(root)
    state, action = dataset.read_episode(0).state, dataset.read_episode(0).action
    assert (action[[1, 4], :14] == 2).all()
    np.testing.assert_array_equal(action[[0, 2, 3, 5], :14], state[[0, 2, 3, 5], :14])
    assert action[:, 14].tolist() == [0, 0, 0, 0, 1, 1]
    np.testing.assert_array_equal(action[:, 16:18], state[:, 16:18])
    assert action[:, 20].tolist() == [0, 0, 0, 0.5, 0, 0]
    assert "some frames have no command" in format_problems(dataset)


def create_sparse_action_edit(index):
    return lambda root: edit_motion(
        root, {"action/joint/position": create_values(0, 14, 2), "action/joint/index": index}
    )


CORRUPTIONS = [
    (
        "has 7 rows, but the episode has 6",
        lambda root: edit_motion(root, {"action/joint/position": create_values(0, 14, 7)}),
    ),
    ("effector/position is empty", lambda root: edit_motion(root, {"action/effector/position": np.zeros(0)})),
    *(
        ("must contain 2 increasing frame indices in [0, 6)", create_sparse_action_edit(index))
        for index in (None, [1], [1, 6], [-1, 2], [3, 3])
    ),
    (
        "proprio_stats.h5: the file is missing",
        lambda root: shutil.rmtree(get_agibot_motion_path(root, 0).parent),
    ),
    ("proprio_stats.h5: corrupt", lambda root: get_agibot_motion_path(root, 0).write_bytes(b"")),
    ("head_color.mp4: the file is missing", lambda root: (root / VIDEO).unlink()),
    ("head_color.mp4: the file is a Git LFS pointer", lambda root: (root / VIDEO).write_text(LFS_POINTER)),
    (
        "task_327.json: label_info",
        lambda root: edit_tasks(root, lambda entries: entries[1].update(label_info=3)),
    ),
    (
        "1,000,000 rows",
        lambda root: replace_dataset(
            get_agibot_motion_path(root, 0),
            "state/joint/position",
            shape=(10**12, 14),
            dtype="f8",
            chunks=True,
        ),
    ),
]


@pytest.mark.parametrize(("cause", "corrupt"), CORRUPTIONS)
def test_agibot_reports_corrupt_episode_unless_excluded(root, cause, corrupt):
    corrupt(root)
    assert cause in collect_episode_errors(open_with_config(root))["327/0"]
    assert collect_episode_errors(open_with_config(root, exclude=[0])) == {}


def test_agibot_rejects_video_length_mismatch(root):
    write_video(root / VIDEO, create_video(0, 7), 30)
    with pytest.raises(AcotError, match="has 7 frames, but the episode has 6 timesteps"):
        list(open_with_config(root).iter_frames(0, "head"))


def test_agibot_probes_limited_episode_count(root, monkeypatch):
    for episode in range(2, 200):
        (root / f"observations/327/{episode}").mkdir()
        shutil.copytree(get_agibot_motion_path(root, 0).parent, get_agibot_motion_path(root, episode).parent)
    open_calls, open_file = [], h5py.File
    monkeypatch.setattr(
        h5py, "File", lambda *arguments: open_calls.append(arguments) or open_file(*arguments)
    )
    assert (len(open_with_config(root)), len(open_calls)) == (200, 20)


def test_agibot_suggests_unpacking_missing_videos(root):
    shutil.rmtree(root / "observations")
    with pytest.raises(AcotError, match="Unpack the videos"):
        open_with_config(root)
