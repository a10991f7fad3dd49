"""VLABench's five tracks, with the protocol of its official evaluator.

This adapter follows VLABench at commit 47b04bf. It has not been run with the benchmark's assets.
"""

import copy
import json
import random
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from acot.envs.graphics import select_renderer
from acot.envs.protocol import (
    Scene,
    SceneSplit,
    StepLimits,
    Suite,
    Task,
    TaskEnv,
    validate_default_step_limits,
)
from acot.envs.versions import get_installed_versions
from acot.errors import AcotError
from acot.types import Dimension, Embodiment, Limits, Policy

TRACKS = {  # The paper's columns and their config files. Track 5 has no file.
    "in_distribution": "track_1_in_distribution.json",
    "category": "track_2_cross_category.json",
    "commonsense": "track_3_common_sense.json",
    "instruction": "track_4_semantic_instruction.json",
    "texture": "track_6_unseen_texture.json",
}
CAMERAS = {"image": 2, "wrist_image": 3}  # Indices into (right, left, front, wrist)
IMAGE_SIZE = 480
ROBOT_POSITION = np.array([0.0, -0.4, 0.78])  # World position of the robot frame, in meters
GRIPPER_OPEN_THRESHOLD = 0.1  # Of the gripper action
OPEN_FINGER_POSITION = 0.04  # Meters
INTENTION_DISTANCE = 0.1  # Meters
DEFAULT_MAX_STEPS = 200  # Unless the task's config overrides it

POSE_DIMENSIONS = (
    *(Dimension(name, "m", "position", index) for index, name in enumerate("xyz")),
    *(Dimension(name, "rad", "position") for name in ("roll", "pitch", "yaw")),
)
FRANKA = Embodiment(
    robot="franka",
    state_names=(*(dimension.name for dimension in POSE_DIMENSIONS), "gripper_closed"),
    actions=(*POSE_DIMENSIONS, Dimension("gripper_open", kind="gripper")),
    cameras=tuple(CAMERAS),
    fps=10,
)


class VlabenchEnv(TaskEnv):
    embodiment = FRANKA
    limits = Limits(np.full(7, -np.inf), np.full(7, np.inf), np.full(7, np.inf))

    def __init__(self, env: Any, utils: ModuleType, max_steps: int) -> None:
        self._env, self._utils, self.max_steps = env, utils, max_steps
        self.instruction = env.task.get_instruction()
        self._has_succeeded = False

    def state(self) -> np.ndarray:
        position, quaternion, is_closed = np.split(self._env.robot.get_ee_state(self._env.physics), [3, 7])
        angles = self._utils.quaternion_to_euler(quaternion)
        return np.concatenate([position - ROBOT_POSITION, angles, is_closed]).astype(np.float32)

    def images(self) -> dict[str, np.ndarray]:
        # VLABench's `get_observation` would also render ten more images and two point clouds.
        return {
            name: np.ascontiguousarray(self._env.render(camera_id=index, height=IMAGE_SIZE, width=IMAGE_SIZE))
            for name, index in CAMERAS.items()
        }

    def step(self, command: np.ndarray) -> None:
        if self._has_succeeded:  # One more step would start a new episode, and clear its scores.
            return
        # As in the official evaluator, an unreachable pose uses the IK solver's last iterate.
        _, joints = self._env.robot.get_qpos_from_ee_pos(
            physics=self._env.physics,
            pos=command[:3] + ROBOT_POSITION,
            quat=self._utils.euler_to_quaternion(*command[3:6]),
        )
        fingers = np.full(2, OPEN_FINGER_POSITION if command[6] >= GRIPPER_OPEN_THRESHOLD else 0.0)
        # The env has no time limit, so `last()` means success.
        self._has_succeeded = bool(self._env.step(np.concatenate([joints, fingers])).last())

    def hold(self) -> None:
        """The simulation advances only in `step`."""

    def has_succeeded(self) -> bool:
        return self._has_succeeded

    def compute_scores(self) -> dict[str, float]:
        return {
            "intention": float(self._env.get_intention_score(threshold=INTENTION_DISTANCE)),
            "progress": float(self._env.get_task_progress()),
        }

    def describe_outcome(self) -> str:
        if self._has_succeeded:
            return "Task completed"
        scores = self.compute_scores()
        approach = "Approached" if scores["intention"] else "Did not approach"
        return f"{approach} the target; task progress {scores['progress']:.0%}"

    def create_expert(self) -> Policy:
        raise AcotError("VLABench has no scripted expert in acot. Pass a checkpoint.")


class VlabenchSuite(Suite):
    """Tasks are named TRACK/TASK. The ACoT-VLA paper specifies no step limits for VLABench."""

    embodiment = FRANKA
    max_concurrent_episodes = 1
    replan_every = 4

    def __init__(self, name: str, step_limits: StepLimits) -> None:
        validate_default_step_limits(name, step_limits)
        renderer = select_renderer()
        config_directory = _import_vlabench() / "configs"
        self._envs, self._utils = import_module("VLABench.envs"), import_module("VLABench.utils.utils")
        self._current_env: Any = None
        self._episode_configs = {
            f"{track}/{task}": episodes
            for track, filename in TRACKS.items()
            for task, episodes in json.loads(
                (config_directory / "evaluation/tracks" / filename).read_bytes()
            ).items()
        }
        self.tasks = [
            Task(task, len(episodes), has_fixed_initial_states=True, groups={"track": task.partition("/")[0]})
            for task, episodes in self._episode_configs.items()
        ]
        task_configs = json.loads((config_directory / "task_config.json").read_bytes())
        tasks_by_series = import_module("VLABench.configs").name2config
        self._max_steps = {
            task: task_configs.get(self._utils.find_key_by_value(tasks_by_series, task), {})
            .get("evaluation", {})
            .get("max_episode_length", DEFAULT_MAX_STEPS)
            for task in sorted({name.partition("/")[2] for name in self._episode_configs})
        }
        self.versions = get_installed_versions(["VLABench", "dm_control", "mujoco", "numpy"])
        self.protocol = {
            "follows": "VLABench's own evaluator and openpi client, not its author's fork of openpi",
            "max_steps": self._max_steps,
            "simulator_steps_per_action": 1,
            "intention_distance": INTENTION_DISTANCE,
            "gripper_opens_from": GRIPPER_OPEN_THRESHOLD,
            "cameras": {"image": "front", "wrist_image": "wrist"},
            "picture_size": IMAGE_SIZE,  # The stored key of the image size
            "renderer": renderer,
        }

    def start_episode(self, scene: Scene) -> VlabenchEnv:
        if scene.split == SceneSplit.CALIBRATION:
            raise AcotError(
                "VLABench has only evaluation scenes, and calibrating on them would bias the monitor's "
                "metrics. Calibrate with --data."
            )
        if scene.split == SceneSplit.VALIDATION:
            raise AcotError(
                "VLABench has only evaluation scenes, and choosing a checkpoint on them would bias its "
                "success rate. Remove train.eval_suite."
            )
        if self._current_env is not None:
            self._current_env.close()
            self._current_env = None
        task = scene.task.partition("/")[2]
        # VLABench uses three RNGs to sample the values that an episode's config leaves unspecified.
        python_seed, numpy_seed, env_seed = np.random.SeedSequence(scene.seed).generate_state(3).tolist()
        random.seed(python_seed)
        np.random.seed(numpy_seed)
        episode_config = self._episode_configs[scene.task][scene.repeat_index]
        self._current_env = self._envs.load_env(
            task,
            episode_config=copy.deepcopy(episode_config),  # `load_env` modifies it.
            random_init=False,
            eval=False,  # The config already lists the unseen objects.
            run_mode="eval",  # Otherwise scores are not tracked.
        )
        self._current_env.random_state.seed(env_seed)
        self._current_env.reset()  # The official evaluator also resets again after `load_env`.
        return VlabenchEnv(self._current_env, self._utils, self._max_steps[task])


def _import_vlabench() -> Path:
    """Register VLABench's robots and tasks, and return the package's directory."""
    try:
        root = Path(import_module("VLABench").__path__[0])
        if missing := [name for name in ("obj", "scenes") if not (root / "assets" / name).is_dir()]:
            raise AcotError(
                f"VLABench's assets are missing: {root / 'assets'} has no {' or '.join(missing)} directory. "
                "In its checkout, run: python scripts/download_assets.py"
            )
        for module in ("envs", "robots", "tasks"):
            import_module(f"VLABench.{module}")
    except ImportError as error:
        raise AcotError(
            f"The suite 'vlabench' requires VLABench and its dependencies ({error}). Install them in a "
            "separate environment (see docs/how-to/run-benchmarks.md), and select it with --python."
        ) from None
    return root
