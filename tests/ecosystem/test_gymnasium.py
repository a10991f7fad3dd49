"""Record, train and evaluate in a Gymnasium environment that exists only in the working directory."""

from pathlib import Path

import pytest

ENVIRONMENT_SOURCE = '''
import gymnasium
import numpy as np
from gymnasium import spaces

class Corridor(gymnasium.Env):
    """The observation shows which end of the corridor is the goal. The other end is a failure."""

    metadata = {"render_fps": 10}
    action_space = spaces.Discrete(2)

    def __init__(self, observation):
        self.observation_space = {
            "image": spaces.Box(0, 255, (3, 32, 32), np.uint8), "state": spaces.Box(-8, 255, (3,))
        }[observation]

    def observe(self):
        observation = np.zeros(self.observation_space.shape, self.observation_space.dtype)
        if observation.ndim == 1:
            observation[self.goal], observation[2] = self.brightness, self.position
        else:  # The goal is a red or green marker at its end.
            observation[self.goal, 12:20, 24 * self.goal : 24 * self.goal + 8] = self.brightness
            observation[2, 12:20, 15 + self.position : 17 + self.position] = 255
        return observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal, self.brightness = self.np_random.integers([-4, 0, 100], [5, 2, 256])
        return self.observe(), {}

    def step(self, action):
        self.position += 2 * action - 1
        success = self.position == (2 * self.goal - 1) * 8
        return self.observe(), float(success), abs(self.position) == 8, False, {"is_success": success}

gymnasium.register("Corridor-v0", Corridor, max_episode_steps=16)

def act(observation):
    return int(observation[1].any())
'''


@pytest.mark.parametrize("observation", ["image", "state"])
def test_policy_learns_discrete_gymnasium_task(cli, observation):
    Path("corridor.py").write_text(ENVIRONMENT_SOURCE)
    suite = "--suite", "gym:corridor:Corridor-v0", "--suite-option", f"observation={observation}"
    suite += "--instruction", "walk to the goal", "--episodes", 30
    assert cli("data", "record", *suite, "--expert", "corridor:act", "--out", "data").code == 0
    assert cli("init", "tiny").code == 0
    settings = "train.steps=120", "train.warmup_steps=10", "train.batch_size=16", "model.image_size=32"
    training = cli("train", "config.toml", *(f"--set={setting}" for setting in settings))
    assert training.code == 0, training.err
    report = cli("eval", "runs/tiny", *suite, "--json").json()
    assert report["successes"] >= 27  # A constant action gets half.
