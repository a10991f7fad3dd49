"""Builders of ROS 2 bags. A message list has (topic, receive time in seconds, message) tuples."""

from functools import cache

import numpy as np
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from tests.data.layouts import FRAME_COUNT, TASK, compute_marker, create_scene_image

EPOCH = 1_700_000_000
JOINTS = ("shoulder", "elbow", "gripper")
CAMERA = "/front/color/image_raw"
load_typestore = cache(lambda: get_typestore(Stores.ROS2_JAZZY))


def create_message(message_type, *fields):
    return load_typestore().types[message_type.replace("/", "/msg/")](*fields)


def create_header(stamp):
    """`stamp` is in seconds after EPOCH, and None leaves it zero."""
    nanoseconds = 0 if stamp is None else EPOCH * 10**9 + round(stamp * 1e9)
    return create_message(
        "std_msgs/Header", create_message("builtin_interfaces/Time", *divmod(nanoseconds, 10**9)), ""
    )


def create_joint_state(stamp, positions):
    values = np.array(list(positions.values()), float)
    return create_message(
        "sensor_msgs/JointState", create_header(stamp), list(positions), values, np.zeros(0), np.zeros(0)
    )


def create_trajectory(stamp, names, points):
    """`points` maps the seconds from the start to positions."""
    empty = np.zeros(0)
    points = [
        create_message(
            "trajectory_msgs/JointTrajectoryPoint",
            np.array(positions, float),
            *[empty] * 3,
            create_message("builtin_interfaces/Duration", *divmod(round(time * 1e9), 10**9)),
        )
        for time, positions in points.items()
    ]
    return create_message("trajectory_msgs/JointTrajectory", create_header(stamp), list(names), points)


def create_array(values):
    layout = create_message("std_msgs/MultiArrayLayout", [], 0)
    return create_message("std_msgs/Float64MultiArray", layout, np.array(values, float))


def create_image_message(stamp, image, encoding="rgb8", padding=0):
    rows = np.pad(np.ascontiguousarray(image).view(np.uint8).reshape(len(image), -1), ((0, 0), (0, padding)))
    return create_message(
        "sensor_msgs/Image", create_header(stamp), *image.shape[:2], encoding, 0, rows.shape[1], rows.ravel()
    )


def create_compressed_image(stamp, encoded, image_format="jpeg"):
    return create_message(
        "sensor_msgs/CompressedImage", create_header(stamp), image_format, np.frombuffer(encoded, np.uint8)
    )


def write_bag(directory, messages, storage="MCAP", compression="NONE"):
    typestore, connections = load_typestore(), {}
    writer = Writer(directory, version=9, storage_plugin=StoragePlugin[storage])
    writer.set_compression(CompressionMode[compression], CompressionFormat.ZSTD)
    with writer:
        for topic, time, message in sorted(messages, key=lambda entry: entry[1]):
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=typestore)
            data = typestore.serialize_cdr(message, message.__msgtype__)
            writer.write(connections[topic], EPOCH * 10**9 + round(time * 1e9), data)
    return directory


def create_episode_messages(episode, start_time=0):
    """A 10 Hz recording that follows the convention of tests/data/layouts.py."""
    messages = [("/task", start_time, create_message("std_msgs/String", TASK))]
    for frame in range(FRAME_COUNT):
        time = start_time + frame / 10
        positions = {name: compute_marker(episode, frame) + index for index, name in enumerate(JOINTS)}
        messages += [
            (CAMERA, time, create_image_message(time, create_scene_image(episode, frame))),
            ("/joint_states", time, create_joint_state(time, positions)),
            ("/joint_commands", time + 0.01, create_joint_state(None, dict(reversed(positions.items())))),
        ]
    return messages


def write_bags(root, storage="MCAP", compression="NONE"):
    for episode in range(2):
        write_bag(root / f"episode_{episode}", create_episode_messages(episode), storage, compression)
    return root
