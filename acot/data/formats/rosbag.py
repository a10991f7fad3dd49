"""ROS 2 bags, one per episode, whose topics are resampled to one frame rate. Times are in seconds."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from statistics import median_low

import numpy as np

from acot.config import DatasetConfig
from acot.data.episode_selectors import EpisodeLookup, find_excluded
from acot.data.formats.base import DatasetReader
from acot.data.formats.rosbag_files import find_bags, find_storage_files, iter_messages
from acot.data.formats.rosbag_images import decode_image_message
from acot.data.formats.rosbag_messages import JOINT_TRAJECTORY, STRING, Topic, read_topics
from acot.data.formats.rosbag_topics import Joint, TopicSelection
from acot.data.limits import validate_table_size
from acot.data.resampling import TimeSeries, compute_frame_times, compute_period, estimate_rate, round_rate
from acot.errors import DatasetError
from acot.types import Embodiment, Episode, EpisodeMetadata

PROBE_COUNT = 3  # Bags from which the topics, joints and frame rate are inferred
MAX_GAP_SECONDS, MAX_GAP_PERIODS = 0.5, 3  # A sensor's gap is an error if it exceeds both.
MAX_STARTUP_SECONDS = 2  # The recorder subscribes to each topic only after discovering it.
MAX_IDLE_FRACTION = 0.05  # Of the largest joint range: the motion that trimming the start may remove
MAX_DRIFT_FRACTION, MAX_DRIFT_RADIANS = 0.25, 0.1  # Motion away from a command is an error past both.


class RosbagSource(DatasetReader):
    """A frame has each sensor's latest sample, and the command that follows it."""

    format = "ros2 bag"

    @classmethod
    def can_read(cls, path: Path) -> bool:
        return bool(find_storage_files(path))

    def __init__(self, path: Path, config: DatasetConfig) -> None:
        super().__init__(path, config)
        self._bags = list(find_bags(path).items())
        for bag, _ in self._bags:
            name = bag.absolute().name if bag == path else bag.relative_to(path).as_posix()
            numbers = re.findall(r"\d{1,18}", name.partition(".")[0])  # A date is not an ID.
            self.episode_metadata.append(
                EpisodeMetadata(name, int(numbers[0]) if len(numbers) == 1 else None)
            )
        probes = self._read_probes()
        self._selection = selection = TopicSelection(path, probes, config)
        self.columns = selection.columns
        for message in selection.warnings:
            self.add_warning(message)
        for modality, joints in (("state", selection.state), ("action", selection.action)):
            validate_table_size(path, f"the {modality}", 1, len(joints))
        self._frame_topic, self._fps = self._select_frame_rate(probes)
        self.embodiment = Embodiment(
            "",
            selection.state_names,
            selection.create_action_dimensions(),
            tuple(selection.cameras),
            self._fps,
        )
        # By episode and camera, the message index [T] of each frame. It saves workers a pass over the bag.
        self._message_indices: dict[int, dict[str, np.ndarray]] = {}

    def list_files(self, index: int) -> list[Path]:
        return self._bags[index][1]

    def read_episode(self, index: int) -> Episode:
        (bag, files), selection = self._bags[index], self._selection
        topics = read_topics(
            bag, files, {*self.columns["state"], *self.columns["action"], *selection.cameras.values()}
        )
        joints = {
            Joint(name, joint): series
            for name, topic in topics.items()
            for joint, series in topic.joints.items()
        }
        cameras = {
            name: TimeSeries(np.maximum.accumulate(topic.times), np.arange(len(topic.times), dtype=np.int32))
            for name, topic in topics.items()
            if name in selection.cameras.values()
        }
        times = self._compute_frame_times(bag, joints, cameras)
        state = np.column_stack([joints[joint].sample_observations(times) for joint in selection.state])
        if any(joint in selection.state for joint in selection.action):
            times = times[:-1]  # The last frame has no next position.
        actions = []
        for joint, state_index in selection.action.items():
            # Before its first command, a joint holds its position.
            measured = (
                np.full(len(times), np.nan) if state_index is None else state[: len(times), state_index]
            )
            if joint in selection.state:
                actions.append(state[1:, state_index])
                continue
            values = (
                joints[joint].sample_commands(times, self._fps, measured) if joint in joints else measured
            )
            if joint in joints and topics[joint.topic].message_type == JOINT_TRAJECTORY:
                # On the way to a goal, the action is the next frame's position.
                values = np.where(np.isnan(values), np.append(measured[1:], measured[-1:]), values)
            if joint in joints and state_index is not None and not joint.is_gripper and len(times):
                max_drift = max(MAX_DRIFT_RADIANS, MAX_DRIFT_FRACTION * np.ptp(state, axis=0).max())
                _validate_command_gaps(bag, joint, joints[joint], TimeSeries(times, measured), max_drift)
            actions.append(values)
        self._message_indices[index] = {
            name: cameras[topic].sample_observations(times) for name, topic in selection.cameras.items()
        }
        with np.errstate(over="ignore"):  # Validation reports the infinity and its frame.
            state, action = (
                state[: len(times)].astype(np.float32),
                np.column_stack(actions).astype(np.float32),
            )
        return Episode(self.episode_metadata[index].name, state, action, _sample_instructions(topics, times))

    def iter_frames(self, index: int, camera: str) -> Iterator[np.ndarray]:
        if index not in self._message_indices:
            self.read_episode(index)
        (bag, files), topic = self._bags[index], self._selection.cameras[camera]
        repeat_counts = np.bincount(self._message_indices[index][camera]).tolist()
        with closing(iter_messages(files, lambda name, _: name == topic)) as messages:
            for message_index, repeat_count in enumerate(repeat_counts):
                if (entry := next(messages, None)) is None:
                    raise DatasetError(f"{bag}: the bag changed while it was read. Run the command again.")
                if repeat_count:
                    yield from [
                        decode_image_message(bag, f"message {message_index} of {topic}", entry[2])
                    ] * repeat_count

    def _read_probes(self) -> list[dict[str, Topic]]:
        """Read the first readable bags, preferring those that are not excluded."""
        excluded = find_excluded(
            self.config, EpisodeLookup(self.path, self.episode_metadata, must_exist=False)
        )
        probes: list[dict[str, Topic]] = []
        errors = []
        for index in sorted(range(len(self)), key=excluded.__contains__):
            if len(probes) == PROBE_COUNT or (probes and index in excluded):
                break
            try:
                probes += filter(None, [read_topics(*self._bags[index])])
            except DatasetError as error:
                errors.append(error)
        if errors and not probes:
            raise errors[0]
        return probes

    def _select_frame_rate(self, probes: Sequence[Mapping[str, Topic]]) -> tuple[str, float]:
        """Return the slowest camera's topic, whose images set the frame times, and the frame rate."""
        rates = {}
        for name in self._selection.cameras.values() or self.columns["state"]:
            topics = [topics[name] for topics in probes if name in topics]
            if estimates := [rate for topic in topics if (rate := estimate_rate(_get_sample_times(topic)))]:
                rates[name] = round_rate(median_low(estimates))
        if not rates:
            raise DatasetError(
                f"{self.path}: the sensor topics have one message per bag, so there is no frame rate."
            )
        slowest = min(rates, key=rates.__getitem__)
        return slowest, self.config.fps or rates[slowest]

    def _compute_frame_times(
        self, bag: Path, joints: Mapping[Joint, TimeSeries], cameras: Mapping[str, TimeSeries]
    ) -> np.ndarray:
        """Return the frame times within the interval in which every required topic has a value."""
        selection = self._selection
        commands = [joint for joint in selection.action if joint not in selection.state]
        # Without a state dimension, a command has no default before its first message.
        required_commands = [joint for joint in commands if selection.action[joint] is None]
        missing = [topic for topic in selection.cameras.values() if topic not in cameras]
        missing += [str(joint) for joint in (*selection.state, *required_commands) if joint not in joints]
        if commands and not joints.keys() & commands:
            missing.append(commands[0].topic)
        if missing:
            raise DatasetError(f"{bag}: there is no message for {missing[0]}, unlike in other bags.")
        sensors = {**cameras, **{str(joint): joints[joint] for joint in selection.state}}
        _validate_gaps(bag, sensors)
        required = sensors | {str(joint): joints[joint] for joint in required_commands}
        start = _find_start_time(bag, required, [joints[joint] for joint in selection.state])
        stop = min(series.times[-1] + compute_period(series.times) for series in sensors.values())
        width = max(len(selection.state), len(selection.action))
        validate_table_size(bag, "the resampled episode", int((stop - start) * self._fps), width)
        reference = cameras.get(self._frame_topic) or next(
            joints[joint] for joint in selection.state if joint.topic == self._frame_topic
        )
        return compute_frame_times(reference.times, start, stop, self._fps)


def _get_sample_times(topic: Topic) -> np.ndarray:
    """A topic whose messages have different joints is as fast as its first joint."""
    return next((series.times for series in topic.joints.values()), topic.times)


def _validate_gaps(bag: Path, sensors: Mapping[str, TimeSeries]) -> None:
    """Reject a sensor that pauses, or that stops before the others."""
    end_time = max(series.times[-1] for series in sensors.values())
    start_time = min(series.times[0] for series in sensors.values())
    for name, (times, _) in sensors.items():
        gaps = np.diff(times, append=end_time)
        if gaps.max() > max(MAX_GAP_SECONDS, MAX_GAP_PERIODS * compute_period(times)):
            raise DatasetError(
                f"{bag}: {name} has no message for {gaps.max():.2f} s, "
                f"from {times[gaps.argmax()] - start_time:.2f} s into the recording."
            )


def _validate_command_gaps(
    bag: Path, joint: Joint, commands: TimeSeries, measured: TimeSeries, max_drift: float
) -> None:
    """Commands may pause. If the joint then leaves its target, the bag lacks the commands that moved it."""
    stop_times = np.append(commands.times[1:], measured.times[-1:])
    for index in np.flatnonzero(stop_times - commands.times > MAX_GAP_SECONDS):
        frames = slice(*np.searchsorted(measured.times, [commands.times[index], stop_times[index]]))
        distances = np.abs(measured.values[frames] - commands.values[index])
        if (distances - np.minimum.accumulate(distances) > max_drift).any():
            raise DatasetError(
                f"{bag}: {joint} has no command from frame {frames.start} to {frames.stop}, while it moves "
                "away from the last one. To use its next position, set data.action to the state's topic."
            )


def _find_start_time(bag: Path, required: Mapping[str, TimeSeries], state: Sequence[TimeSeries]) -> float:
    """Return the time at which the last topic starts, unless that would cut off a part of the motion."""
    start_times = {name: float(series.times[0]) for name, series in required.items()}
    last_name = max(start_times, key=start_times.__getitem__)
    start_time = start_times[last_name]
    if (delay := start_time - min(start_times.values())) > MAX_STARTUP_SECONDS:
        trimmed_range = max(
            np.ptp(values[: np.searchsorted(times, start_time) + 1]) for times, values in state
        )
        if trimmed_range > MAX_IDLE_FRACTION * max(np.ptp(values) for _, values in state):
            raise DatasetError(
                f"{bag}: {last_name} starts {delay:.1f} s into the recording, after the arm moved."
            )
    return start_time


def _sample_instructions(topics: Mapping[str, Topic], times: np.ndarray) -> list[str]:
    """The first instruction also applies to the frames before it."""
    topic = next((topic for _, topic in sorted(topics.items()) if topic.message_type == STRING), None)
    if topic is None:
        return [""] * len(times)
    series = TimeSeries(np.append(-np.inf, topic.times[1:]), np.arange(len(topic.times)))
    return [topic.messages[index].data for index in series.sample_observations(times)]
