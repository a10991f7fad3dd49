import json

import mujoco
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
    get_vlabench_group,
    open_with_config,
    write_vlabench,
)


def open_edited_dataset(root, datasets):
    changes = {f"{get_vlabench_group(0)}/{name}": data for name, data in datasets.items()}
    edit_hdf5(write_vlabench(root) / "select_fruit/data_0.hdf5", changes)
    return open_with_config(root)


@pytest.mark.parametrize("position", [None, [0.5, -0.7, 0.2]])
def test_vlabench_converts_state_to_robot_frame_and_euler_angles(tmp_path, position):
    angles = np.random.default_rng(0).uniform((-3, -1.5, -3), (3, 1.5, 3), (FRAME_COUNT, 3))
    stored = create_values(0, 8)
    for row, euler in zip(stored, angles, strict=True):
        mujoco.mju_euler2Quat(row[3:7], euler, "XYZ")
    config = json.dumps({"robot": position and {"position": position}})
    dataset = open_edited_dataset(
        tmp_path, {"observation/ee_state": stored, "meta_info/episode_config": np.bytes_(config)}
    )
    expected = np.column_stack([stored[:, :3] - (position or (0, -0.4, 0.78)), angles, stored[:, 7]])
    np.testing.assert_allclose(dataset.read_episode(0).state, expected, atol=1e-6)


def test_vlabench_has_binary_gripper_and_relative_position(tmp_path):
    dataset = open_with_config(write_vlabench(tmp_path))
    embodiment = dataset.embodiment
    assert dataset.read_episode(0).action[:, 6].tolist() == [1, 0] * 3
    assert (embodiment.state_names[6], embodiment.action_names[6], embodiment.get_state_index(6)) == (
        "gripper_closed",
        "gripper_open",
        None,
    )
    assert resolve_relative_dimensions(embodiment, True) == {0: 0, 1: 1, 2: 2}


def test_vlabench_separates_stacked_cameras(tmp_path):
    dataset = open_with_config(write_vlabench(tmp_path))
    for camera, divisor in zip(dataset.embodiment.cameras, (4, 3, 1, 2), strict=True):
        assert_images_close(dataset.iter_frames(1, camera), create_video(1) // divisor)
    assert dataset.embodiment.cameras[2:] == ("front", "wrist")


def test_vlabench_uses_generic_names_for_other_camera_count(tmp_path):
    file = write_vlabench(tmp_path, (0,)) / "select_fruit/data_0.hdf5"
    edit_hdf5(
        file,
        {
            f"{get_vlabench_group(0)}/observation/rgb": np.stack(
                [create_video(index) for index in range(5)], axis=1
            )
        },
    )
    assert open_with_config(file).embodiment.cameras == tuple(f"camera_{index}" for index in range(5))
    assert_images_close(open_with_config(file).iter_frames(0, "camera_4"), create_video(4))


def test_vlabench_reads_multiple_episodes_per_file(tmp_path):
    dataset = open_with_config(write_vlabench(tmp_path, file="data_0.hdf5"))
    assert [metadata.name for metadata in dataset.episode_metadata] == [
        "2025-01-02 03:04:00",
        "2025-01-02 03:04:01",
    ]
    assert_images_close(dataset.iter_frames(1, "front"), create_video(1))


def test_vlabench_reads_instruction_from_meta_info(tmp_path):
    dataset = open_edited_dataset(
        tmp_path, {"instruction": None, "meta_info/instruction": np.array(TASK.encode())}
    )
    assert (
        dataset.read_episode(0).instructions == dataset.read_episode(1).instructions == [TASK] * FRAME_COUNT
    )


@pytest.mark.parametrize(
    ("corruption", "cause"),
    [
        ({"trajectory": create_values(0, 8, 5)}, "has 6 rows, but the episode has 5"),
        ({"trajectory": create_values(0, 9)}, "has 9 values"),
        ({"trajectory": create_values(0, 8) * ([1] * 7 + [np.nan])}, "'gripper_open' is NaN"),
        ({"observation/rgb": create_video(0)}, "must be [frames, up to 64 cameras"),
        ({"meta_info/episode_config": np.bytes_("{")}, "episode_config is not valid JSON"),
    ],
)
def test_vlabench_reports_invalid_episode_and_cause(tmp_path, corruption, cause):
    ((name, message),) = collect_episode_errors(open_edited_dataset(tmp_path, corruption)).items()
    assert name.startswith("select_fruit/data_0.hdf5")
    assert cause in message
