"""ROS 2 bags, written by rosbags."""

import io
import sys

import numpy as np
import pytest
from PIL import Image

from acot.config import Config, DatasetConfig
from acot.data.convert import convert_dataset
from acot.data.prepare import prepare_training_data
from acot.errors import AcotError, ConfigError, DatasetError
from acot.evaluation.dataset import open_evaluation_dataset
from tests.data.bags import (
    CAMERA,
    EPOCH,
    JOINTS,
    create_array,
    create_compressed_image,
    create_episode_messages,
    create_image_message,
    create_joint_state,
    create_message,
    create_trajectory,
    write_bag,
    write_bags,
)
from tests.data.layouts import (
    FRAME_COUNT,
    assert_images_close,
    collect_episode_errors,
    compute_marker,
    create_scene_image,
    create_video,
    encode_jpegs,
    format_problems,
    open_with_config,
)
from tests.data.test_evaluation_dataset import train_run

FRAME_TIMES = np.arange(10) / 10


def keep_time(time):
    return time


def record_camera(times=FRAME_TIMES, topic=CAMERA, get_stamp=keep_time, latency=0):
    """Each image's pixels are its message index."""
    return [
        (topic, time + latency, create_image_message(get_stamp(time), np.full((2, 2, 3), index, np.uint8)))
        for index, time in enumerate(times)
    ]


def record_joints(topic="/joint_states", names=JOINTS, times=FRAME_TIMES, get_stamp=keep_time, offset=0):
    """Each position is its time plus `offset`."""
    return [
        (topic, time, create_joint_state(get_stamp(time), dict.fromkeys(names, time + offset)))
        for time in times
    ]


def record_arrays(topic, times=FRAME_TIMES):
    return [(topic, time, create_array([time, 2, 3])) for time in times]


def read_message_indices(dataset, camera="front"):
    return [int(image[0, 0, 0]) for image in dataset.iter_frames(0, camera)]


@pytest.fixture
def open_bag(tmp_path_factory):
    def write_and_open(messages, **settings):
        return open_with_config(write_bag(tmp_path_factory.mktemp("bags") / "bag", messages), **settings)

    return write_and_open


def assert_is_episode(dataset, index, episode):
    result = dataset.read_episode(index)
    expected = compute_marker(episode, np.arange(FRAME_COUNT))[:, None] + np.arange(3)
    np.testing.assert_allclose([result.state, result.action], [expected, expected], rtol=1e-6)
    np.testing.assert_array_equal(list(dataset.iter_frames(index, "front")), create_video(episode))


@pytest.mark.parametrize(
    ("storage", "compression"),
    [("MCAP", "STORAGE"), ("MCAP", "FILE"), ("SQLITE3", "FILE"), ("SQLITE3", "MESSAGE"), ("SQLITE3", "NONE")],
)
def test_bag_is_read_with_or_without_metadata(tmp_path, storage, compression):
    root = write_bags(tmp_path / "bags", storage, compression).rename(tmp_path / "100% #1?")
    (root / "episode_0/metadata.yaml").write_text("")
    (root / "episode_1/metadata.yaml").unlink()
    dataset = open_with_config(root)
    assert [metadata.name for metadata in dataset.episode_metadata] == ["episode_0", "episode_1"]
    assert (dataset.embodiment.fps, dataset.embodiment.action_names, dataset.problems) == (10, JOINTS, [])
    assert [(action.kind, action.state_index) for action in dataset.embodiment.actions] == [
        ("position", 0),
        ("position", 1),
        ("gripper", 2),
    ]
    assert_is_episode(dataset, 1, 1)
    assert_is_episode(open_with_config(*dataset.list_files(1)), 0, 1)


def test_bag_splits_are_joined_but_numbered_episodes_are_not(tmp_path):
    messages = sorted(create_episode_messages(0), key=lambda entry: entry[1])
    (root := tmp_path / "bags").mkdir()
    for index, part in enumerate([messages[:9], messages[9:], create_episode_messages(1, start_time=9)]):
        (write_bag(tmp_path / f"take_{index}", part) / f"take_{index}.mcap").rename(
            root / f"take_{index}.mcap"
        )
    dataset = open_with_config(root)
    assert [metadata.name for metadata in dataset.episode_metadata] == ["take_0.mcap", "take_2.mcap"]
    assert_is_episode(dataset, 0, 0)
    assert_is_episode(dataset, 1, 1)

    metadata = "rosbag2_bagfile_information:\n  relative_file_paths: [take/take_0.mcap, take/take_1.mcap]"
    (root / "metadata.yaml").write_text(metadata)
    dataset = open_with_config(root)
    assert [metadata.name for metadata in dataset.episode_metadata] == ["bags", "take_2.mcap"]
    assert_is_episode(dataset, 0, 0)
    (root / "take_2.mcap").unlink()
    (root / "take_1.mcap").unlink()
    with pytest.raises(DatasetError, match=r"take_1\.mcap: the file is missing"):
        open_with_config(root)


def test_invalid_bag_affects_only_its_episode(tmp_path):
    for index in range(2, 5):
        write_bag(tmp_path / f"episode_{index}", create_episode_messages(index))
    file = write_bag(tmp_path / "episode_0", create_episode_messages(0)) / "episode_0.mcap"
    file.write_bytes(file.read_bytes()[:-100])
    write_bag(tmp_path / "episode_1", [entry for entry in create_episode_messages(1) if entry[0] != CAMERA])
    write_bag(tmp_path / "episode_5", create_episode_messages(5), "SQLITE3")
    (tmp_path / "episode_5/episode_5.db3-wal").write_text("uncommitted")
    write_bag(tmp_path / "episode_6", record_camera() + record_joints())
    errors = collect_episode_errors(open_with_config(tmp_path))
    causes = {0: "mcap recover", 1: f"no message for {CAMERA}", 5: "wal_checkpoint", 6: "for /joint_commands"}
    assert list(errors) == [f"episode_{index}" for index in causes]
    assert all(cause in errors[f"episode_{index}"] for index, cause in causes.items())


@pytest.mark.parametrize("seed", range(4))
def test_observations_are_the_latest_samples_by_joint_name(open_bag, seed):
    rng = np.random.default_rng(seed)
    camera_times = np.arange(1, 30) / 15 + rng.normal(0, 0.004, 29)
    wrist_times = np.arange(60) / 29 + rng.uniform(0, 0.01, 60)
    messages = record_camera(camera_times, latency=0.08) + record_camera(wrist_times, "/wrist/image_raw")
    joint_times = {name: [] for name in JOINTS}
    for index, time in enumerate(np.arange(210) / 100):  # A random subset of the joints, in a random order
        names = rng.permutation(JOINTS)[: rng.integers(1, 4) if index else 3].tolist()
        positions = {name: time + 10 * JOINTS.index(name) for name in names}
        messages.append(("/joint_states", time + rng.uniform(0, 0.03), create_joint_state(time, positions)))
        for name in names:
            joint_times[name].append(time)
    dataset = open_bag(messages, state_dims=list(JOINTS), action_dims=list(JOINTS))
    episode = dataset.read_episode(0)
    expected = np.array(
        [
            [max(time for time in joint_times[name] if time <= frame_time) for name in JOINTS]
            for frame_time in camera_times
        ]
    ) + 10 * np.arange(3)
    assert dataset.embodiment.fps == 15
    np.testing.assert_allclose([episode.state, episode.action], [expected[:-1], expected[1:]], atol=1e-5)
    assert read_message_indices(dataset) == list(range(28))
    assert read_message_indices(dataset, "wrist") == [
        sum(wrist_times <= time) - 1 for time in camera_times[:-1]
    ]
    assert "the action is the position in the next frame" in format_problems(dataset)


@pytest.mark.parametrize(
    ("get_joint_stamp", "get_image_stamp", "fps"),
    [
        (lambda time: None, lambda time: None, 10),
        (keep_time, lambda time: None if round(time * 10) % 2 else time, 10),
        (keep_time, lambda time: 0.3, 10),
        (keep_time, lambda time: time + 0.3, 10),
        (lambda time: time + 50 - EPOCH, keep_time, 10),
        (lambda time: time / 2 - EPOCH, lambda time: time / 2 - EPOCH, 20),
    ],
    ids=["zero", "partly zero", "constant", "ahead", "device clock", "slow simulation"],
)
def test_implausible_stamps_do_not_misalign_topics(open_bag, get_joint_stamp, get_image_stamp, fps):
    joints = record_joints(times=np.arange(50) / 50, get_stamp=get_joint_stamp)
    dataset = open_bag(joints + record_camera(get_stamp=get_image_stamp) + record_arrays("/commands"))
    episode = dataset.read_episode(0)
    np.testing.assert_allclose([episode.state[:, 0], episode.action[:, 0]], [FRAME_TIMES] * 2, atol=1e-6)
    assert (dataset.embodiment.fps, read_message_indices(dataset)) == (fps, list(range(10)))


def test_fps_resamples_and_dropped_images_are_repeated(open_bag):
    messages = record_camera(np.delete(FRAME_TIMES, 4)) + record_joints() + record_joints("/leader")
    assert read_message_indices(open_bag(messages)) == [0, 1, 2, 3, 3, 4, 5, 6, 7, 8]
    dataset = open_bag(messages, fps=5)
    assert read_message_indices(dataset) == [0, 2, 3, 5, 7]
    np.testing.assert_allclose(dataset.read_episode(0).action[:, 0], FRAME_TIMES[::2], atol=1e-6)


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([*range(10), *range(20, 40)], "has no message for 1.10 s, from 0.90 s"),
        (range(30), "has no message for 1.00 s, from 2.90 s"),
        (range(25, 40), "starts 2.5 s into the recording, after the arm moved"),
    ],
)
def test_camera_gap_is_an_error(open_bag, frames, cause):
    dataset = open_bag(record_camera(np.array(frames) / 10) + record_joints(times=np.arange(40) / 10))
    assert f"{CAMERA} {cause}" in collect_episode_errors(dataset)["bag"]


def test_trajectories_are_interpolated_until_replaced(open_bag):
    names, topic = ("elbow", "shoulder"), "/arm_controller/joint_trajectory"
    commands = [
        (topic, 0.1, create_trajectory(0.2, names, {0: [0, 5], 1: [10, 5]})),
        (topic, 0.6, create_trajectory(None, names, {2: [-1, -2]})),
    ]
    dataset = open_bag(record_camera() + record_joints() + commands)
    expected = [[0, 0.1, 5, 5, 5, 5, -2, -2, -2], [0, 0.1, 0, 1, 2, 3, -1, -1, -1], FRAME_TIMES[1:]]
    np.testing.assert_allclose(dataset.read_episode(0).action.T, expected, atol=1e-5)
    assert "no topic commands gripper" in format_problems(dataset)


@pytest.mark.parametrize("points", [{0.55: [7]}, {0.55: [7], 2: [7]}])
def test_action_follows_arm_until_distant_first_point(open_bag, points):
    command = ("/arm_controller/joint_trajectory", 0, create_trajectory(None, ["elbow"], points))
    dataset = open_bag(record_camera() + record_joints(names=["elbow"]) + [command])
    np.testing.assert_allclose(dataset.read_episode(0).action[:, 0], [*FRAME_TIMES[1:7], *[7] * 4], atol=1e-5)


def test_commands_may_pause_only_while_joint_approaches_target(open_bag):
    def read_actions(target):
        commands = record_joints("/leader/joint_states", times=[0], offset=target)
        return open_bag(record_camera() + record_joints() + commands).read_episode(0).action

    assert (read_actions(1) == 1).all()
    with pytest.raises(DatasetError, match="'shoulder' of /leader/joint_states has no command from frame 0"):
        read_actions(0)


def test_gripper_command_alone_is_completed_with_arm_joints(open_bag):
    commands = record_joints("/gripper/command", ["gripper"], offset=5)
    action = open_bag(record_camera() + record_joints() + commands).read_episode(0).action
    np.testing.assert_allclose(action[0], [0.1, 0.1, 5], atol=1e-5)


def test_single_unnamed_value_is_not_selected_as_action(open_bag):
    distance = ("/goal_distance", 0, create_message("std_msgs/Float64", 0.3))
    with pytest.raises(DatasetError, match=r'action = \["/joint_states", "/goal_distance"\]'):
        open_bag([*record_camera(), *record_joints(), distance])


def test_blank_instruction_messages_are_ignored(open_bag):
    texts = {0: "", 0.3: "wave", 0.8: " "}
    tasks = [("/task", time, create_message("std_msgs/String", text)) for time, text in texts.items()]
    assert set(open_bag(record_camera() + record_joints() + tasks).read_episode(0).instructions) == {"wave"}


def test_unnamed_commands_are_matched_only_by_action_names(open_bag):
    messages = record_camera() + record_joints() + record_arrays("/controller/commands", FRAME_TIMES[2:])
    dataset = open_bag(messages)
    assert {(action.kind, action.state_index) for action in dataset.embodiment.actions} == {("unknown", None)}
    assert "Set data.action_names" in format_problems(dataset)
    np.testing.assert_allclose(dataset.read_episode(0).state[:, 0], FRAME_TIMES[2:], atol=1e-6)
    dataset = open_bag(messages, action_names=["elbow", "shoulder", "gripper"])
    assert ([action.state_index for action in dataset.embodiment.actions], dataset.problems) == (
        [1, 0, 2],
        [],
    )


def test_disjoint_topics_are_concatenated_unless_aggregated(open_bag):
    messages = (
        record_camera() + record_joints("/arm/state", JOINTS[:2]) + record_joints("/hand/state", JOINTS[2:])
    )
    dataset = open_bag(messages)
    assert (dataset.columns["state"], dataset.embodiment.state_names) == (
        ["/arm/state", "/hand/state"],
        JOINTS,
    )
    assert open_bag(messages + record_joints()).columns["state"] == ["/joint_states"]


def test_ambiguous_topics_are_listed_and_can_be_selected(open_bag):
    messages = record_camera()
    for offset, topic in enumerate(["/left/state", "/right/state", "/left/cmd", "/right/cmd"]):
        messages += record_joints(topic, ["elbow"], offset=offset)
    with pytest.raises(DatasetError) as error:
        open_bag(messages)
    assert "/left/cmd (JointState): elbow" in str(error.value)
    assert 'state = ["/left/state", "/right/state"]' in str(error.value)
    state = ["left/state", "/right/state"]
    dataset = open_bag(messages, state=state, action=["/right/cmd", "/left/cmd"])
    assert dataset.embodiment.action_names == ("left/state.elbow", "right/state.elbow")
    assert dataset.read_episode(0).action[0].tolist() == [2, 3]
    with pytest.raises(ConfigError, match=r"data\.action: '/left/cnd' .* Did you mean '/left/cmd'"):
        open_bag(messages, state=state, action=["/left/cnd"])
    with pytest.raises(ConfigError, match="several topics command the joint 'elbow'"):
        open_bag(messages, state=state[:1], action=["/left/cmd", "/right/cmd"])
    with pytest.raises(DatasetError, match="no topic has joint positions"):
        open_bag(record_camera())


def test_joints_are_matched_by_name_across_datasets(tmp_path):
    paths = [write_bag(tmp_path / "first", create_episode_messages(0)), tmp_path / "second"]
    messages = create_episode_messages(0)
    for topic, _, message in messages:
        if topic == "/joint_states":
            message.name, message.position = message.name[::-1], message.position[::-1].copy()
    write_bag(paths[1], messages)
    data = prepare_training_data(Config(data={"mix": [{"path": path} for path in paths]}))
    assert_is_episode(data.datasets[1], 0, 0)
    run = train_run(tmp_path, paths[0])
    assert_is_episode(open_evaluation_dataset(paths[1], run.manifest).dataset, 0, 0)


def test_cache_is_rebuilt_if_topics_select_other_images(tmp_path):
    commands = record_arrays("/late_commands", FRAME_TIMES[1:])
    bag = write_bag(tmp_path / "bag", record_camera() + record_joints() + commands)
    for action, expected in (("/joint_states", range(9)), ("/late_commands", range(1, 10))):
        data = prepare_training_data(Config(data={"path": bag, "instruction": "go", "action": [action]}))
        assert data.load_images(np.arange(9))[:, 0, 0, 0, 0].tolist() == list(expected)


def test_image_encodings_decode_to_rgb_and_depth_is_skipped(open_bag):
    image = create_scene_image(1, 2)[:, :-2]
    red = np.broadcast_to(np.uint8([255, 0, 0]), image.shape)
    mosaic, depth, png = np.zeros(image.shape[:2], np.uint8), np.ones((4, 4), np.uint16), io.BytesIO()
    mosaic[::2, ::2] = 255
    Image.fromarray(depth).save(png, "PNG")
    yuyv = np.tile(np.uint8([[81, 90], [81, 240]]), (len(image), image.shape[1] // 2, 1))
    bgra = np.dstack([image[..., ::-1], mosaic])
    jpeg, swapped_jpeg = encode_jpegs([image, image[..., ::-1]])
    cases = {
        "rgb": (create_image_message(None, image, "rgb8", padding=2), image),
        "bgr": (create_image_message(None, image[..., ::-1], "bgr8", padding=6), image),
        "bgra": (create_image_message(None, bgra, "bgra8"), image),
        "mono": (create_image_message(None, image[..., 0], "mono8"), image[..., [0, 0, 0]]),
        "yuyv": (create_image_message(None, yuyv, "yuv422_yuy2"), red),
        "uyvy": (create_image_message(None, yuyv[..., ::-1], "yuv422"), red),
        "bayer": (create_image_message(None, mosaic, "bayer_rggb8"), red),
        "jpeg": (create_compressed_image(None, jpeg, "rgb8; jpeg compressed bgr8"), image),
        "swapped": (create_compressed_image(None, swapped_jpeg, "rgb8; jpeg compressed rgb8"), image),
    }
    images = {f"/{name}/image_raw": message for name, (message, _) in cases.items()} | {
        "/depth": create_image_message(None, depth, "16UC1"),
        "/range/compressed": create_compressed_image(None, png.getvalue(), "png"),
        "/rgb/image_raw/compressed": create_compressed_image(None, jpeg),
    }
    messages = [(topic, time, message) for topic, message in images.items() for time in FRAME_TIMES[:2]]
    messages += record_joints(times=FRAME_TIMES[:2])
    dataset = open_bag(messages)
    cases["rgb_image_raw"] = cases.pop("rgb")
    assert set(dataset.cameras) == set(cases)
    for camera, (_, expected) in cases.items():
        assert_images_close(dataset.iter_frames(0, camera), [expected])
    assert "skipped: /depth (16UC1), /range/compressed (png), /rgb/" in format_problems(dataset)
    dataset = open_bag(messages, cameras={"top": "/rgb/image_raw/compressed"})
    assert_images_close(dataset.iter_frames(0, "top"), [image])


@pytest.mark.parametrize("format_name", ["hdf5", "lerobot"])
def test_convert_preserves_camera_named_after_topic(tmp_path, format_name):
    bag = write_bag(tmp_path / "bag", create_episode_messages(0))
    convert_dataset(bag, DatasetConfig(cameras=[CAMERA]), tmp_path / "copy", format_name)
    source, copy = (open_with_config(path, cameras=[CAMERA]) for path in (bag, tmp_path / "copy"))
    assert (copy.embodiment, copy.read_episode(0).fingerprint) == (
        source.embodiment,
        source.read_episode(0).fingerprint,
    )
    assert_images_close(copy.iter_frames(0, CAMERA), create_video(0))


def test_short_image_is_an_error(open_bag):
    images = record_camera()
    images[3][2].data = images[3][2].data[:-1]
    with pytest.raises(DatasetError, match=f"message 3 of {CAMERA} has 11 bytes"):
        read_message_indices(open_bag(images + record_joints()))


def test_missing_rosbags_names_its_extra(tmp_path, monkeypatch):
    (tmp_path / "episode.mcap").touch()
    monkeypatch.setitem(sys.modules, "rosbags.rosbag2", None)
    with pytest.raises(AcotError, match=r'pip install "\.\[ros\]"'):
        open_with_config(tmp_path)
