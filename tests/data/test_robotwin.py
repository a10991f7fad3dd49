import numpy as np
import pytest

from acot.codec.codec import resolve_relative_dimensions
from tests.data.layouts import (
    FRAME_COUNT,
    TASK,
    assert_images_close,
    collect_episode_errors,
    create_values,
    create_video,
    edit_hdf5,
    encode_jpegs,
    open_with_config,
    write_newer_robotwin,
    write_robotwin,
)


@pytest.mark.parametrize("joints", [6, 7])
def test_robotwin_uses_next_state_as_action(tmp_path, joints):
    dataset, rows = (
        open_with_config(write_robotwin(tmp_path, joints=joints)),
        create_values(1, 2 * joints + 2, FRAME_COUNT + 1),
    )
    np.testing.assert_allclose(dataset.read_episode(1).state, rows[:-1], rtol=1e-6)
    np.testing.assert_allclose(dataset.read_episode(1).action, rows[1:], rtol=1e-6)
    embodiment = dataset.embodiment
    assert embodiment.action_names[joints : joints + 2] == ("left_gripper", "right_joint_0")
    assert resolve_relative_dimensions(embodiment, True) == {
        index: index for index in range(2 * joints + 1) if index != joints
    }


def test_robotwin_shifts_selected_action_columns(tmp_path):
    columns = ["endpose/left_endpose"]
    dataset = open_with_config(write_robotwin(tmp_path), state=columns, action=columns)
    np.testing.assert_array_equal(dataset.read_episode(0).action[:-1], dataset.read_episode(0).state[1:])
    assert resolve_relative_dimensions(dataset.embodiment, True) == {}


def test_robotwin_layouts_yield_equal_episodes(tmp_path):
    original, newer = (
        open_with_config(write_robotwin(tmp_path / "a")),
        open_with_config(write_newer_robotwin(tmp_path / "b")),
    )
    assert original.read_episode(1).fingerprint == newer.read_episode(1).fingerprint
    assert original.embodiment.actions == newer.embodiment.actions
    assert (original.embodiment.fps, newer.embodiment.fps) == (None, 15)


@pytest.mark.parametrize("path", ["..", ".", "data", "data/episode0.hdf5"])
def test_robotwin_finds_instruction_file_from_any_path(tmp_path, path):
    root = write_robotwin(tmp_path / "demo_clean")
    assert open_with_config((root / path).resolve()).read_episode(0).instructions == [TASK] * FRAME_COUNT


def test_robotwin_allows_missing_but_rejects_corrupt_instruction_file(tmp_path):
    write_robotwin(tmp_path)
    (tmp_path / "instructions/episode0.json").unlink()
    (tmp_path / "instructions/episode1.json").write_text("{")
    assert open_with_config(tmp_path).read_episode(0).instructions == [""] * FRAME_COUNT
    assert (
        "episode1.json: Invalid JSON"
        in collect_episode_errors(open_with_config(tmp_path))["data/episode1.hdf5"]
    )


@pytest.mark.parametrize(
    "stored",
    [{}, {"instructions": np.array([TASK.encode(), b"no"])}, {"instructions": None, "instruction": TASK}],
)
def test_robotwin_reads_embedded_instruction_of_newer_layout(tmp_path, stored):
    file = edit_hdf5(write_newer_robotwin(tmp_path) / "data/episode_0000000.hdf5", stored)
    assert open_with_config(file).read_episode(0).instructions == [TASK] * FRAME_COUNT


def test_robotwin_does_not_swap_channels_of_rgb_marked_jpegs(tmp_path):
    write_newer_robotwin(tmp_path, (0,))
    write_newer_robotwin(tmp_path, (1, 2), has_rgb_marker=True)
    edit_hdf5(
        tmp_path / "data/episode_0000002.hdf5",
        {"vision/cam_left/colors": np.array(encode_jpegs(create_video(2)))},
    )
    dataset = open_with_config(tmp_path)
    for episode in (0, 1):
        assert_images_close(dataset.iter_frames(episode, "cam_head"), create_video(episode))
    assert "only some cameras are marked" in collect_episode_errors(dataset)["data/episode_0000002.hdf5"]


def test_robotwin_rejects_camera_row_count_mismatch(tmp_path):
    truncated = {"observation/head_camera/rgb": np.array(encode_jpegs(create_video(0)))}
    edit_hdf5(write_robotwin(tmp_path) / "data/episode0.hdf5", truncated)
    assert (
        "rgb has 6 rows, but the episode has 7"
        in collect_episode_errors(open_with_config(tmp_path))["data/episode0.hdf5"]
    )
    assert collect_episode_errors(open_with_config(tmp_path, exclude=[0])) == {}
