"""Base class of the built-in envs: the arm at a table with objects."""

import numpy as np

from acot.envs.objects import SceneObject
from acot.envs.piper import HOME, LIMITS, SimulatedPiper

# Objects are sampled in polar coordinates around the arm's base.
RADIUS_RANGE = (0.20, 0.36)  # Meters
MAX_AZIMUTH = 0.6  # Radians
MIN_OBJECT_DISTANCE = 0.085  # Meters
INITIAL_POSE_RANGE = np.array([0.15, 0.1, 0.1, 0.05, 0.05, 0.1, 0])  # Maximum offset from HOME
ACTION_NOISE_STD = np.array([0.07, 0.05, 0.05, 0.03, 0.05, 0.03, 0])
ACTION_NOISE_PROBABILITY = 0.3


def sample_initial_pose(rng: np.random.Generator) -> np.ndarray:
    return np.clip(HOME + rng.uniform(-INITIAL_POSE_RANGE, INITIAL_POSE_RANGE), LIMITS.low, LIMITS.high)


class TabletopEnv(SimulatedPiper):
    objects: list[SceneObject]
    rng: np.random.Generator
    inject_noise: bool  # Set for demonstrations, so that they include recovery behavior

    def step(self, command: np.ndarray) -> None:
        if self.inject_noise:
            noise = self.rng.normal(0, ACTION_NOISE_STD)
            command = command + noise * (self.rng.random() < ACTION_NOISE_PROBABILITY)
        super().step(command)

    def compute_scores(self) -> dict[str, float]:
        return {}

    def get_position(self, scene_object: SceneObject) -> np.ndarray:
        return self.data.body(scene_object.name).xpos

    def is_grasping(self, scene_object: SceneObject) -> bool:
        """Whether the gripper is commanded closed, and both fingers touch the object."""
        model = self.model
        if self.data.ctrl[6] >= 0.01:
            return False
        body_pairs = model.geom_bodyid[self.data.contact.geom]
        contact_bodies = set(body_pairs[(body_pairs == model.body(scene_object.name).id).any(1)].ravel())
        return {model.body("left_finger").id, model.body("right_finger").id} <= contact_bodies
