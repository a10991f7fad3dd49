import json

import h5py
import numpy as np
import pytest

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
    open_with_config,
    write_libero,
    write_robomimic,
)

DELTA_KINDS = ["delta"] * 6 + ["gripper"]
UNKNOWN_KINDS = ["unknown"] * 7


def set_json(file, name, value, group="data"):
    return edit_hdf5(file, {}, {group: {name: json.dumps(value)}})


def test_libero_original_and_replay_yield_equal_episodes(tmp_path):
    original, replayed = (
        open_with_config(write_libero(tmp_path / str(is_original), original=is_original))
        for is_original in (True, False)
    )
    assert original.read_episode(1).fingerprint == replayed.read_episode(1).fingerprint
    assert original.embodiment == replayed.embodiment
    assert (replayed.embodiment.state_dim, replayed.embodiment.fps, get_action_kinds(replayed)) == (
        8,
        20,
        DELTA_KINDS,
    )
    assert "paired with the next action" in format_problems(original)
    assert format_problems(replayed) == ""


def test_libero_does_not_shift_replay_with_attributes(tmp_path):
    file = set_json(write_libero(tmp_path, original=False), "problem_info", {})
    np.testing.assert_allclose(open_with_config(file).read_episode(0).action, create_values(0, 7), rtol=1e-6)


def test_libero_aligns_simulator_state_with_observations(tmp_path):
    state = (
        open_with_config(write_libero(tmp_path), state=["obs/joint_states", "states"]).read_episode(0).state
    )
    np.testing.assert_array_equal(state[:, :7], state[:, 8:15])


@pytest.mark.parametrize("stored", [TASK, f'"{TASK}"', TASK.split(), list(f'"{TASK}"'), [TASK]])
def test_libero_normalizes_instruction(tmp_path, stored):
    file = set_json(write_libero(tmp_path), "problem_info", {"language_instruction": stored})
    assert open_with_config(file).read_episode(0).instructions == [TASK] * FRAME_COUNT


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("LIVING_ROOM_SCENE10_put_it_away_demo", "put it away"),
        ("turn_it_on_demo", "turn it on"),
        ("copy", ""),
    ],
)
def test_libero_derives_instruction_from_file_name(tmp_path, name, instruction):
    file = write_libero(tmp_path, original=False, name=f"{name}.hdf5")
    assert open_with_config(file).read_episode(0).instructions == [instruction] * FRAME_COUNT


def test_libero_rotates_images_once_unless_upright(tmp_path):
    file = write_libero(tmp_path)
    assert_images_close(open_with_config(file).iter_frames(0, "eye_in_hand_rgb"), create_video(0))
    assert_images_close(open_with_config(file, rotate=180).iter_frames(0, "eye_in_hand_rgb"), create_video(0))
    edit_hdf5(file, {}, {"data": {"macros_image_convention": "opencv"}})
    assert open_with_config(file).episode_metadata[0].rotation == 0


def test_libero_sorts_demos_by_file_and_id(tmp_path):
    for name in ("b_demo.hdf5", "a_demo.hdf5"):
        write_libero(tmp_path, (10, 2), name=name)
    dataset = open_with_config(tmp_path, exclude=["b_demo.hdf5/demo_2"])
    names = ["a_demo.hdf5/demo_2", "a_demo.hdf5/demo_10", "b_demo.hdf5/demo_10"]
    assert [metadata.name for metadata in dataset.episode_metadata] == names


def test_robomimic_reports_failed_demos_stale_total_and_depth(tmp_path):
    depth = {"data/demo_1/obs/agentview_depth": np.zeros((FRAME_COUNT, 8, 8, 1))}
    file = edit_hdf5(
        write_robomimic(tmp_path), depth, {"data": {"total": 99}, "data/demo_0": {"success": False}}
    )
    dataset = open_with_config(file)
    assert [metadata.name for metadata in dataset.episode_metadata] == ["demo_1"]
    assert (dataset.embodiment.cameras, dataset.embodiment.state_dim) == (("agentview_image",), 9)
    assert all(
        part in format_problems(dataset)
        for part in ("(99 for 12)", "1 marked as failed", "skipped: agentview_depth")
    )


def create_env_args(**controller):
    return {"env_kwargs": {"control_freq": 10, "controller_configs": controller}}


@pytest.mark.parametrize(
    ("arguments", "expected", "fps"),
    [
        (create_env_args(type="OSC_POSE", control_delta=True), DELTA_KINDS, 10),
        (create_env_args(type="OSC_POSE", control_delta=False), UNKNOWN_KINDS, 10),
        (create_env_args(type="JOINT_VELOCITY"), UNKNOWN_KINDS, 10),
        (create_env_args(body_parts={"right": {"type": "OSC_POSE", "input_type": "delta"}}), DELTA_KINDS, 10),
        (
            create_env_args(body_parts={"right": {"type": "OSC_POSE", "input_type": "absolute"}}),
            UNKNOWN_KINDS,
            10,
        ),
        (
            {"env_name": "Isaac-Lift-Franka-IK-Rel-v0", "sim_args": {"dt": 0.01, "decimation": 5}},
            DELTA_KINDS,
            20,
        ),
        ({"env_name": "Isaac-Lift-Franka-v0"}, UNKNOWN_KINDS, None),
    ],
)
def test_robomimic_reads_action_kinds_and_fps_from_env_args(tmp_path, arguments, expected, fps):
    dataset = open_with_config(set_json(write_robomimic(tmp_path), "env_args", arguments))
    assert (get_action_kinds(dataset), dataset.embodiment.fps) == (expected, fps)


def test_robomimic_reads_per_demo_instruction(tmp_path):
    dataset = open_with_config(set_json(write_robomimic(tmp_path), "ep_meta", {"lang": TASK}, "data/demo_1"))
    assert [dataset.read_episode(index).instructions[0] for index in (0, 1)] == ["", TASK]


def test_robomimic_suggests_candidates_for_unknown_state_columns(tmp_path):
    file = edit_hdf5(write_robomimic(tmp_path, (0,)), {"data/demo_0/obs/robot0_eef_pos": None})
    assert "the columns of the state are ambiguous" in format_problems(open_with_config(file))
    assert '"obs/robot0_joint_pos"' in format_problems(open_with_config(file))
    assert open_with_config(file, state=["obs/robot0_joint_pos"]).read_episode(0).state.shape == (
        FRAME_COUNT,
        7,
    )


@pytest.mark.parametrize(
    ("corruption", "cause"),
    [
        ({"data/demo_0/actions": None}, "no dataset /data/demo_0/actions"),
        ({"data/demo_0/obs/agentview_image": create_video(0, 5)}, "has 5 rows, but the episode has 6"),
        ({"data/demo_0": h5py.SoftLink("/nowhere")}, "corrupt"),
    ],
)
def test_robomimic_isolates_corrupt_demo(tmp_path, corruption, cause):
    file = edit_hdf5(write_robomimic(tmp_path), corruption)
    assert cause in collect_episode_errors(open_with_config(file))["demo_0"]
    assert collect_episode_errors(open_with_config(file, exclude=["demo_0"])) == {}
