"""A Gymnasium environment that prints, reuses its buffers and validates its actions, with its expert."""

import os
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

print("noise during import")


class SliderEnv(gymnasium.Env):
    """Succeeds at position 3. The image's brightness is the step count."""

    metadata = {"render_fps": 20, "render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, observation="dict", success_key="is_success", fps=20, ending=None, render_mode=None):
        self.metadata = self.metadata | {"render_fps": fps}
        self.kind, self.success_key, self.render_mode = observation, success_key, render_mode
        self.ending = ending  # "terminated" or "truncated" at step 2
        self.position, self.image = np.zeros(1), np.zeros((3, 16, 24), np.uint8)
        position_space = spaces.Box(-np.inf, np.inf, (1,), float)
        image_space = spaces.Box(0, 255, self.image.shape, np.uint8)
        self.observation_space = {
            "dict": spaces.Dict(pixels=spaces.Dict(top=image_space), position=position_space),
            "state": position_space,
            "image": image_space,
        }[observation]
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)

    def get_observation(self):
        observation = {"pixels": {"top": self.image}, "position": self.position}
        return {"dict": observation, "state": self.position, "image": self.image}[self.kind]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position[:], self.image[:] = self.np_random.uniform(0, 0.5) + np.random.uniform(0, 0.5), 0
        return self.get_observation(), {}

    def step(self, action):
        print("noise during a step")
        assert action.dtype == np.float32 and action in self.action_space
        if Path("raise").exists() and self.position[0] > 1.5:
            raise RuntimeError(f"the solver diverged in process {os.getpid()}")
        self.position += action
        self.image += 1
        ending = self.ending if self.image.max() == 2 else None
        info = {self.success_key: self.position[0] >= 3}
        return self.get_observation(), 1.0, ending == "terminated", ending == "truncated", info

    def render(self):
        return self.image.transpose(1, 2, 0)


gymnasium.register("fake/Slider-v0", SliderEnv, max_episode_steps=6, disable_env_checker=True)
gymnasium.register("fake/Unlimited-v0", SliderEnv, disable_env_checker=True)


def move_right(observation):
    return [2.0]  # A list, and outside the bounds


def hold_position(observation):
    return np.zeros(1)


def return_two_values(observation):
    return np.zeros(2)


def return_nan(observation):
    return [np.nan]


def read_missing_key(observation):
    return observation["goal"]


def is_past_two(observation, reward, terminated, truncated, info):
    return observation["position"][0] >= 2
