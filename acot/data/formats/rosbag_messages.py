"""Reading a bag's topics into time series on one clock. Times are in seconds."""

import re
from array import array
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from acot.data.formats.rosbag_files import iter_messages
from acot.data.formats.rosbag_images import COMPRESSED_IMAGE, IMAGE, get_encoding, is_color_image
from acot.data.limits import MAX_DIMENSIONS, MAX_VALUES
from acot.data.resampling import TimeSeries
from acot.errors import DatasetError

JOINT_STATE, JOINT_TRAJECTORY = "sensor_msgs/msg/JointState", "trajectory_msgs/msg/JointTrajectory"
UNNAMED_TYPES = tuple(f"std_msgs/msg/Float{bits}{kind}" for bits in (32, 64) for kind in ("", "MultiArray"))
NUMERIC_TYPES = (JOINT_STATE, JOINT_TRAJECTORY, *UNNAMED_TYPES)
IMAGE_TYPES = (IMAGE, COMPRESSED_IMAGE)
STRING = "std_msgs/msg/String"
INSTRUCTION_TOPIC = re.compile(r"(instruction|task|prompt)$")
UNNAMED_JOINT = "["  # Values without a name are "[0]", "[1]" and so on.
MAX_LATENCY_SECONDS = 0.5  # Header stamps that are further from the receive times are on another clock.
MAX_START_DELAY_SECONDS = 5  # Likewise, for a trajectory's start time
TRAJECTORY_PERIOD_SECONDS = 0.005  # Of the setpoints that are interpolated between a trajectory's points
MAX_SETPOINT_SECONDS = 0.5  # A first point that is due later, and is not replaced by then, is a goal.


@dataclass
class Topic:
    """One topic's messages in the order of reception, without image data."""

    message_type: str
    encoding: str = ""  # Of the first image
    is_camera: bool = False
    receive_times: array = field(default_factory=lambda: array("q"))  # Nanoseconds
    stamps: array = field(default_factory=lambda: array("q"))  # Nanoseconds; 0 if unset
    # By the joint names of a message: the indices of such messages, and their concatenated positions
    positions: dict[tuple[str, ...], tuple[array, bytearray]] = field(default_factory=dict)
    messages: list[Any] = field(default_factory=list)  # Only trajectories and strings
    times: np.ndarray = field(default_factory=lambda: np.zeros(0))  # [messages], set by `read_topics`
    joints: dict[str, TimeSeries] = field(default_factory=dict)


def read_topics(bag: Path, files: Sequence[Path], names: Collection[str] | None = None) -> dict[str, Topic]:
    """Read the instructions, and the topics in `names`. None selects all topics of a supported type."""
    topics: dict[str, Topic] = {}
    value_count = 0

    def is_selected(name: str, message_type: str) -> bool:
        if message_type == STRING:
            return bool(INSTRUCTION_TOPIC.search(name))
        return message_type in (*NUMERIC_TYPES, *IMAGE_TYPES) and (names is None or name in names)

    for name, receive_time, message in iter_messages(files, is_selected):
        message_type = message.__msgtype__
        if message_type == STRING and not message.data.strip():  # Published between tasks
            continue
        if (topic := topics.get(name)) is None:
            topic = topics[name] = Topic(message_type)
            if message_type in IMAGE_TYPES:
                topic.encoding, topic.is_camera = get_encoding(message), is_color_image(message)
        if message_type != topic.message_type:
            raise DatasetError(f"{bag}: {name} has both {topic.message_type} and {message_type} messages.")
        if message_type in (JOINT_TRAJECTORY, STRING):
            topic.messages.append(message)
        elif message_type not in IMAGE_TYPES:
            value_count += _add_positions(topic, message)
            if value_count > MAX_VALUES:
                raise DatasetError(f"{bag}: the bag exceeds the limit of {MAX_VALUES:,} joint values.")
        topic.receive_times.append(receive_time)
        topic.stamps.append(
            _convert_to_nanoseconds(message.header.stamp) if hasattr(message, "header") else 0
        )
    if topics:
        _resolve_times(topics)
    end_time = max((topic.times.max() for topic in topics.values()), default=0)
    for name, topic in topics.items():
        is_trajectory = topic.message_type == JOINT_TRAJECTORY
        topic.joints = _group_by_joint(
            _sample_trajectories(bag, name, topic, end_time) if is_trajectory else _list_positions(topic)
        )
        topic.positions.clear()
    return topics


def _convert_to_nanoseconds(time: Any) -> int:
    return time.sec * 10**9 + time.nanosec


def _add_positions(topic: Topic, message: Any) -> int:
    if topic.message_type == JOINT_STATE:
        names, values = tuple(message.name), message.position
    else:
        names, values = (), np.atleast_1d(message.data)
    if len(values) > MAX_DIMENSIONS:  # For example, a tactile array
        return 0
    names = names or tuple(f"{UNNAMED_JOINT}{index}]" for index in range(len(values)))
    if len(names) != len(values):  # For example, a message with only velocities
        return 0
    if names not in topic.positions:
        topic.positions[names] = array("q"), bytearray()
    indices, buffer = topic.positions[names]
    indices.append(len(topic.stamps))
    buffer += values.astype(np.float64, copy=False).tobytes()
    return len(values)


def _resolve_times(topics: dict[str, Topic]) -> None:
    """Set each message's time to its header stamp if that is plausible, or else to its receive time."""
    origin = min(topic.receive_times[0] for topic in topics.values())
    clocks = {
        name: tuple((np.array(times) - origin) / 1e9 for times in (topic.receive_times, topic.stamps))
        for name, topic in topics.items()
    }
    # In simulation, all sensors are stamped with a clock that may run slower than the recorder's.
    sensors = [
        clocks[name]
        for name, topic in topics.items()
        if topic.is_camera or (topic.message_type == JOINT_STATE and any(topic.stamps))
    ]
    reference_times, reference_stamps = max(
        sensors, key=lambda clock: len(clock[0]), default=(np.zeros(1),) * 2
    )
    offsets = reference_stamps - reference_times
    is_simulated = (
        np.abs(offsets).min() > MAX_LATENCY_SECONDS
        and np.ptp(reference_stamps) > 0
        and np.diff(reference_stamps).min() > -MAX_LATENCY_SECONDS
    )
    for name, topic in topics.items():
        times, stamps = clocks[name]
        if is_simulated:
            times = times + np.interp(times, reference_times, offsets)
        has_stamp = np.array(topic.stamps) != 0
        if topic.message_type == JOINT_TRAJECTORY:  # Its stamp is the requested start time.
            is_delayed = (stamps > times) & (stamps < times + MAX_START_DELAY_SECONDS)
            times = np.where(has_stamp & is_delayed, stamps, times)
        elif has_stamp.any():
            is_same_clock = np.median(np.abs(times - stamps)[has_stamp]) < MAX_LATENCY_SECONDS
            if is_same_clock and np.ptp(stamps[has_stamp]) > np.ptp(times[has_stamp]) / 2:
                # A stamp after the receive time is a clock error.
                times = np.where(has_stamp, np.minimum(stamps, times), times)
        topic.times = times


# Joint names [J], times [N] and positions [N, J]
Samples = tuple[Sequence[str], np.ndarray, np.ndarray]


def _list_positions(topic: Topic) -> list[Samples]:
    return [
        (names, topic.times[indices], np.frombuffer(buffer).reshape(len(indices), len(names)))
        for names, (indices, buffer) in topic.positions.items()
    ]


def _sample_trajectories(bag: Path, name: str, topic: Topic, end_time: float) -> list[Samples]:
    """A trajectory runs until the next message. A single point that is due soon is a setpoint on arrival.

    The controller chooses the path to a later first point, so the positions are NaN until then.
    """
    samples: list[Samples] = []
    stop_times = [*topic.times[1:], end_time]
    for message, start_time, stop_time in zip(topic.messages, topic.times, stop_times, strict=True):
        points = [point for point in message.points if len(point.positions) == len(message.joint_names)]
        if not points:
            continue
        positions = np.array([point.positions for point in points])
        point_times = (
            start_time + np.array([_convert_to_nanoseconds(point.time_from_start) for point in points]) / 1e9
        )
        times = np.array([start_time])
        is_goal = min(point_times[0], stop_time) - start_time > MAX_SETPOINT_SECONDS
        if len(points) > 1 or is_goal:
            duration = min(point_times[-1] + TRAJECTORY_PERIOD_SECONDS, stop_time) - start_time
            if duration / TRAJECTORY_PERIOD_SECONDS * positions.shape[1] > MAX_VALUES:
                raise DatasetError(
                    f"{bag}: a trajectory in {name} lasts {duration:,.0f} s, which is too long."
                )
            times = start_time + np.arange(0, duration, TRAJECTORY_PERIOD_SECONDS)
            initial = np.nan if is_goal else None
            positions = np.array([np.interp(times, point_times, column, initial) for column in positions.T]).T
        samples.append((message.joint_names, times, positions))
    return samples


def _group_by_joint(samples: Sequence[Samples]) -> dict[str, TimeSeries]:
    parts = defaultdict(list)
    for names, times, positions in samples:
        for index, name in enumerate(names if len(times) else ()):
            parts[name].append((times, positions[:, index]))
    joints = {}
    for name, pairs in parts.items():
        times, values = map(np.concatenate, zip(*pairs, strict=True))
        order = np.argsort(times, kind="stable")
        joints[name] = TimeSeries(times[order], values[order])
    return joints
