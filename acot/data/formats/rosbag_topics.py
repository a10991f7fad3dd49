"""Selecting a bag's state, action and camera topics, and matching their joints by name."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from acot.config import DatasetConfig
from acot.data.columns import format_toml, select_cameras
from acot.data.formats.rosbag_messages import JOINT_STATE, JOINT_TRAJECTORY, UNNAMED_JOINT, Topic
from acot.errors import ConfigError, DatasetError, format_truncated_list, suggest_choice
from acot.types import Dimension

COMMAND_TOPIC = re.compile(
    r"(?<![a-z])(action|cmd|command|ctrl|desired|goal|leader|master|setpoint|target|teleop)", re.IGNORECASE
)
GRIPPER_JOINT = re.compile("gripper|finger|knuckle|jaw", re.IGNORECASE)
CAMERA_SUFFIX = re.compile(r"(/(color|rgb))?(/image(_raw|_rect|_color)*)?(/compressed)?$")
AGGREGATE_TOPIC = "/joint_states"  # By convention, it has all joints of the robot.


class Joint(NamedTuple):
    topic: str
    name: str

    def __str__(self) -> str:
        return f"the joint '{self.name}' of {self.topic}" if self.is_named else self.topic + self.name

    @property
    def is_named(self) -> bool:
        return not self.name.startswith(UNNAMED_JOINT)

    @property
    def is_gripper(self) -> bool:
        return bool(GRIPPER_JOINT.search(self.name if self.is_named else self.topic))

    @property
    def qualified_name(self) -> str:
        return f"{self.topic.strip('/')}{'.' if self.is_named else ''}{self.name}"


class TopicSelection:
    """The joints and cameras to read, chosen from the settings and from the topics of a few bags."""

    def __init__(self, path: Path, bags: Sequence[Mapping[str, Topic]], config: DatasetConfig) -> None:
        self._path = path
        self._topics = {name: topic for bag in bags for name, topic in sorted(bag.items())}
        self._joints: dict[str, list[Joint]] = {}
        joint_counts = Counter(
            Joint(name, joint) for bag in bags for name in sorted(bag) for joint in bag[name].joints
        )
        for joint, count in joint_counts.items():
            # An episode may well lack a command, for example for the gripper.
            if 2 * count >= len(bags) or self._is_command(joint.topic):
                self._joints.setdefault(joint.topic, []).append(joint)
        self.warnings: list[str] = []
        self.columns = self._select_columns(config)
        self.state = self._list_joints(self.columns["state"])
        self.state_names = _get_unique_names(self.state)
        # The state dimension that measures each action joint. A state joint's action is its next position.
        self.action = self._match_action_joints()
        self.cameras = self._select_cameras(bags, config)  # The topic of each camera
        self._add_action_warnings(config)

    def create_action_dimensions(self) -> tuple[Dimension, ...]:
        dimensions = []
        for (joint, index), own_name in zip(
            self.action.items(), _get_unique_names(list(self.action)), strict=True
        ):
            name = own_name if index is None else self.state_names[index]
            if joint.is_gripper:
                dimensions.append(Dimension(name, "", "gripper", index))
            elif joint.is_named:
                dimensions.append(Dimension(name, "rad", "position", index))
            else:  # The controller may take positions, velocities or efforts.
                dimensions.append(Dimension(name, state_index=index))
        return tuple(dimensions)

    def _is_command(self, topic: str) -> bool:
        return self._topics[topic].message_type == JOINT_TRAJECTORY or bool(COMMAND_TOPIC.search(topic))

    def _list_joints(self, topics: Sequence[str]) -> list[Joint]:
        return [joint for topic in topics for joint in self._joints[topic]]

    def _select_columns(self, config: DatasetConfig) -> dict[str, list[str]]:
        state, action = (
            self._resolve_topics("state", config.state),
            self._resolve_topics("action", config.action),
        )
        ambiguous = {}
        if not state:
            joint_states = [name for name in self._joints if self._topics[name].message_type == JOINT_STATE]
            measured = [name for name in joint_states if not self._is_command(name)] or joint_states
            state = self._remove_aggregated([name for name in measured if name not in action] or measured)
            if not state or self._is_ambiguous(state):
                ambiguous["state"] = state or list(self._joints)
        if not action:
            action = [name for name in self._joints if self._is_command(name) and name not in state]
            commands = self._list_joints(action)
            if self._is_ambiguous(action):
                ambiguous["action"] = action
            elif len(commands) == 1 < len(self._list_joints(state)) and not commands[0].is_named:
                ambiguous["action"] = state + action  # One value, such as a distance, cannot command the arm.
            elif all(joint.is_named and joint.is_gripper for joint in commands):
                action = action + state  # As when the arm is guided by hand
            elif all(joint.is_named and not joint.is_gripper for joint in commands):
                # Grippers are often commanded through a ROS action, which bags do not record.
                action = action + [
                    name for name in state if any(joint.is_gripper for joint in self._joints[name])
                ]
        if ambiguous:
            raise DatasetError(self._describe_ambiguity(ambiguous))
        return {"state": state, "action": action}

    def _resolve_topics(self, modality: str, requested: Sequence[str] | None) -> list[str]:
        topics = [name if name in self._joints else f"/{name.lstrip('/')}" for name in requested or ()]
        for name in topics:
            if name not in self._joints:
                raise ConfigError(
                    f"{self._path}: data.{modality}: '{name}' is not a topic with joint positions. "
                    f"{suggest_choice(name, self._joints) if self._joints else 'The bags have none.'}"
                )
        return list(dict.fromkeys(topics))

    def _remove_aggregated(self, topics: Sequence[str]) -> list[str]:
        """Remove the topics that AGGREGATE_TOPIC republishes."""
        names = {topic: {joint.name for joint in self._joints[topic]} for topic in topics}
        return [topic for topic in topics if not names[topic] < names.get(AGGREGATE_TOPIC, set())]

    def _is_ambiguous(self, topics: Sequence[str]) -> bool:
        """Topics with a common joint may be two arms, a leader and its follower, or duplicates."""
        joints = self._list_joints(topics)
        is_disjoint = len({joint.name for joint in joints}) == len(joints)
        return len(topics) > 1 and not (is_disjoint and all(joint.is_named for joint in joints))

    def _describe_ambiguity(self, candidates: Mapping[str, list[str]]) -> str:
        if not self._joints:
            return f"{self._path}: no topic has joint positions. Record one, such as {AGGREGATE_TOPIC}."
        lines = [
            f"{self._path}: the topics of the {' and the '.join(candidates)} are ambiguous. The bags have:"
        ]
        for topic, joints in self._joints.items():
            names = format_truncated_list([joint.name for joint in joints if joint.is_named])
            message_type = self._topics[topic].message_type.rpartition("/")[2]
            lines.append(f"  {topic} ({message_type}): {names or f'{len(joints)} unnamed values'}")
        lines += [
            "Set data.state and data.action in the config, with only the topics to concatenate:",
            "  [data]",
        ]
        return "\n".join(lines + [f"  {key} = {format_toml(topics)}" for key, topics in candidates.items()])

    def _match_action_joints(self) -> dict[Joint, int | None]:
        """Matched joints are in the state's order. A state topic adds the joints that have no command."""
        joints = self._list_joints(self.columns["action"])
        matches: dict[Joint, int | None] = {}
        for joint in sorted(joints, key=self.state.__contains__):
            index = self._find_state_index(joint)
            if index is None or index not in matches.values():
                matches[joint] = index
            elif joint not in self.state:
                raise ConfigError(
                    f"{self._path}: data.action: several topics command the joint '{joint.name}'. "
                    f"Keep one of {format_toml(self.columns['action'])}."
                )
        if None in matches.values():
            return {joint: matches[joint] for joint in joints if joint in matches}
        return dict(sorted(matches.items(), key=lambda item: item[1] or 0))

    def _find_state_index(self, joint: Joint) -> int | None:
        """If two arms have the joint's name, use the one with the more similar topic name."""
        similarities = {
            index: SequenceMatcher(None, joint.topic, measured.topic).ratio()
            for index, measured in enumerate(self.state)
            if measured == joint or (joint.is_named and measured.name == joint.name)
        }
        best = [index for index, ratio in similarities.items() if ratio == max(similarities.values())]
        return best[0] if len(best) == 1 else None

    def _add_action_warnings(self, config: DatasetConfig) -> None:
        uncommanded = [joint.name for joint in self.action if joint in self.state]
        if uncommanded and not config.action:
            unused = [
                name for name in self._joints if name not in (*self.columns["state"], *self.columns["action"])
            ]
            hint = f" If one of {', '.join(unused)} has the commands, set data.action." if unused else ""
            self.warnings.append(
                f"no topic commands {format_truncated_list(uncommanded)}, "
                f"so the action is the position in the next frame.{hint}"
            )
        unnamed = sorted({joint.topic for joint in self.action if not joint.is_named})
        if unnamed and not config.action_names:
            self.warnings.append(
                f"{', '.join(unnamed)} has no joint names, so the action is not matched to the state. "
                "Set data.action_names, in the order of the controller's joints."
            )

    def _select_cameras(self, bags: Sequence[Mapping[str, Topic]], config: DatasetConfig) -> dict[str, str]:
        color_topics = [name for name, topic in self._topics.items() if topic.is_camera]
        common_topics = [name for name in color_topics if 2 * sum(name in bag for bag in bags) >= len(bags)]
        topics = [
            name
            for name in common_topics
            if name.removesuffix("/compressed") not in set(common_topics) - {name}
        ]
        names = [CAMERA_SUFFIX.sub("", topic).strip("/").replace("/", "_") for topic in topics]
        cameras = {
            name if name and names.count(name) == 1 else topic.strip("/").replace("/", "_"): topic
            for name, topic in zip(names, topics, strict=True)
        }
        if config.cameras:
            cameras |= {topic: topic for topic in color_topics}
        elif skipped := [
            f"{name} ({topic.encoding:.40})"
            for name, topic in self._topics.items()
            if topic.encoding and name not in topics
        ]:
            self.warnings.append(
                "image topics with depth, an unsupported encoding, a duplicate, or in few bags are skipped: "
                f"{format_truncated_list(skipped)}."
            )
        return {name: cameras[name] for name in select_cameras(self._path, list(cameras), config)}


def _get_unique_names(joints: Sequence[Joint]) -> tuple[str, ...]:
    counts = Counter(joint.name for joint in joints)
    return tuple(
        joint.name if joint.is_named and counts[joint.name] == 1 else joint.qualified_name for joint in joints
    )
