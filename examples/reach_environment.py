"""Your own environment: a point that must reach a red goal. In this directory, run:

acot check-plugin env reach_environment:ReachSuite
acot data record --suite reach_environment:ReachSuite --episodes 100 --out episodes
acot eval CHECKPOINT --suite reach_environment:ReachSuite
"""

import numpy as np

from acot.envs.protocol import Suite, Task, TaskEnv
from acot.types import Dimension, Embodiment, Limits, Plan, Policy

IMAGE_SIZE = 64
MARKER_RADIUS = 0.06  # In meters, on a table of 1 m by 1 m
ACTIONS = (Dimension("x", "m", "position", state_index=0), Dimension("y", "m", "position", state_index=1))
EMBODIMENT = Embodiment("point", ("x", "y"), ACTIONS, cameras=("top",), fps=10)


class ReachEnv(TaskEnv):
    """One episode."""

    embodiment, instruction, max_steps = EMBODIMENT, "reach the red goal", 40
    limits = Limits(low=np.zeros(2), high=np.ones(2), speed=np.full(2, 0.5))

    def __init__(self, seed):
        rng = np.random.default_rng(seed)  # The seed must determine the episode.
        self.position, self.goal = rng.uniform(0.1, [0.9, 0.3]), rng.uniform([0.1, 0.7], 0.9)

    def state(self):
        return self.position.astype(np.float32)

    def images(self):
        image = np.full((IMAGE_SIZE, IMAGE_SIZE, 3), 200, np.uint8)
        pixel_positions = np.stack(np.meshgrid(*[np.linspace(0, 1, IMAGE_SIZE)] * 2), axis=-1)
        for center, color in ((self.goal, (220, 30, 30)), (self.position, (30, 30, 220))):
            image[np.linalg.norm(pixel_positions - center, axis=-1) < MARKER_RADIUS] = color
        return {"top": image}

    def step(self, command):
        self.position = command  # The guards have limited its range and its speed.

    def hold(self):
        pass

    def has_succeeded(self):
        return np.linalg.norm(self.goal - self.position) < MARKER_RADIUS

    def describe_outcome(self):
        return f"The point is {np.linalg.norm(self.goal - self.position):.2f} m from the goal"

    def create_expert(self):
        return ReachExpert(self.goal)


class ReachExpert(Policy):
    """Only `acot data record` and `acot eval expert` need an expert."""

    embodiment = EMBODIMENT

    def __init__(self, goal):
        self.goal = goal

    def plan_batch(self, requests):
        return [Plan(self.goal[None, None], np.arange(1)) for _ in requests]


class ReachSuite(Suite):
    embodiment, tasks = EMBODIMENT, (Task("reach"),)
    max_concurrent_episodes, replan_every = 100, None

    def __init__(self, name, step_limits):
        self.protocol, self.versions = {"max_steps": ReachEnv.max_steps}, {}  # Stored in each report

    def start_episode(self, scene):
        return ReachEnv(scene.seed)
