"""A fake of the VLABench API that acot uses. Its end effector reaches each commanded pose instantly.

It reproduces the real API's pitfalls: the IK solver returns its flag before the joints, the state is in the
world frame, a step after success starts a new episode, and loading modifies the episode's config.
"""

import json
import random
import sys
from types import ModuleType, SimpleNamespace

import mujoco
import numpy as np

TRACK_FILES = (
    "1_in_distribution",
    "2_cross_category",
    "3_common_sense",
    "4_semantic_instruction",
    "6_unseen_texture",
)
SERIES = {
    "select_fruit_series": ["select_fruit"],
    "select_poker_series": ["select_poker", "select_nth_largest_poker"],
}
HOME = (0.0, -0.1, 1.2, 0.0, 1.0, 0.0, 0.0)  # Pointing down
BRIGHTNESS = {"right": 10, "left": 60, "front": 110, "wrist": 160}
SUCCESS_HEIGHT = 1.0  # The target's height at success, in the world frame
created_simulators = []


def get_target_position(episode):
    return [0.01 * episode, 0.1, 0.8]


def write_package(directory, assets=("obj", "scenes")):
    """Write an importable `VLABench` to `directory`, with its configs and package metadata."""
    root = directory / "VLABench"
    (tracks := root / "configs/evaluation/tracks").mkdir(parents=True)
    (root / "__init__.py").write_text(f"import {__name__} as fake\nfake.register_modules()\n")
    for name in assets:
        (root / "assets" / name).mkdir(parents=True)
    for track in TRACK_FILES:
        poker = "select_nth_largest_poker" if track == "3_common_sense" else "select_poker"
        counts = {"select_fruit": 1 if track == "2_cross_category" else 3, poker: 3}
        episodes = {
            task: [
                {"task": {"instructions": [f"{track} {task} {index}"], "target": get_target_position(index)}}
                for index in range(count)
            ]
            for task, count in counts.items()
        }
        (tracks / f"track_{track}.json").write_text(json.dumps(episodes))
    settings = {"select_fruit_series": {}, "select_poker_series": {"evaluation": {"max_episode_length": 100}}}
    (root / "configs/task_config.json").write_text(json.dumps(settings))
    for package, version in (("VLABench", "0.1"), ("dm_control", "1.0.22")):
        (info := directory / f"{package}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    return directory


def register_modules():
    utils = {
        "euler_to_quaternion": convert_euler_to_quaternion,
        "quaternion_to_euler": convert_quaternion_to_euler,
        "find_key_by_value": lambda table, task: next(key for key in table if task in table[key]),
    }
    contents = {"envs": {"load_env": Simulator}, "configs": {"name2config": SERIES}, "utils.utils": utils}
    for name in ("envs", "robots", "tasks", "configs", "utils", "utils.utils"):
        sys.modules[f"VLABench.{name}"] = module = ModuleType(f"VLABench.{name}")
        vars(module).update(contents.get(name, {}))


def convert_euler_to_quaternion(roll, pitch, yaw):
    mujoco.mju_euler2Quat(quaternion := np.empty(4), np.array([roll, pitch, yaw], float), "XYZ")
    return tuple(quaternion)


def convert_quaternion_to_euler(quaternion):
    mujoco.mju_quat2Mat(matrix := np.empty(9), np.array(quaternion, float))
    return np.array(
        [np.arctan2(matrix[7], matrix[8]), -np.arcsin(matrix[6]), np.arctan2(matrix[3], matrix[0])]
    )


class Simulator:
    """Its seven "joints" are the end effector's position and quaternion."""

    def __init__(self, task, *, episode_config, random_init, eval, run_mode):
        assert (random_init, eval, run_mode) == (False, False, "eval")
        assert any(task in names for names in SERIES.values())
        self.initial_target = episode_config["task"].pop("target")
        self.task = SimpleNamespace(get_instruction=lambda: episode_config["task"]["instructions"][0])
        self.robot, self.physics, self.random_state = self, object(), np.random.RandomState()
        self.rendered_cameras, self.closed = [], False
        self.reset()
        created_simulators.append(self)

    def reset(self):
        self.pose, self.fingers = np.array(HOME), np.full(2, 0.04)
        self.target = np.array(self.initial_target)
        self.min_distance, self.grasped, self.ended = np.inf, False, False
        self.random_draws = random.random(), np.random.random(), self.random_state.random()

    def get_ee_state(self, physics):
        assert physics is self.physics
        return np.append(self.pose, (self.fingers < 0.035).all())

    def get_qpos_from_ee_pos(self, physics, pos, quat):
        assert physics is self.physics
        return True, np.concatenate([pos, quat])

    def step(self, action):
        if self.ended:
            self.reset()
            return SimpleNamespace(last=lambda: False)
        is_holding = not self.fingers.any() and np.linalg.norm(self.pose[:3] - self.target) < 0.01
        self.pose, self.fingers = action[:7], action[7:].reshape(2)
        self.target = self.pose[:3] if is_holding else self.target
        distance = np.linalg.norm(self.pose[:3] - self.target)
        self.min_distance = min(self.min_distance, distance)
        self.grasped |= distance < 0.01 and not self.fingers.any()
        self.ended = self.target[2] > SUCCESS_HEIGHT
        return SimpleNamespace(last=lambda: self.ended)

    def render(self, *, camera_id, height, width):
        """The top row is black. The array has a negative stride, like dm_control's."""
        self.rendered_cameras.append(camera_id)
        image = np.full((height, width, 3), list(BRIGHTNESS.values())[camera_id], np.uint8)
        image[-1] = 0
        return image[::-1]

    def get_intention_score(self, threshold=0.5):
        return int(self.min_distance < threshold)

    def get_task_progress(self):
        return (int(self.grasped) + int(self.ended)) / 2

    def close(self):
        self.closed = True
