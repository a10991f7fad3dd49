"""The suites that run on the built-in arm."""

from collections.abc import Sequence

import mujoco

from acot.codec.tokenizer import split_words
from acot.envs.long_horizon import LongHorizonEnv
from acot.envs.pick import PickEnv
from acot.envs.protocol import (
    Scene,
    SceneSplit,
    StepLimits,
    Suite,
    Task,
    TaskEnv,
    validate_default_step_limits,
)
from acot.envs.robust import RobustEnv
from acot.errors import ConfigError, suggest_choice

BUILT_IN_ENVS: dict[str, type[PickEnv] | type[LongHorizonEnv]] = {
    "pick": PickEnv,
    "long": LongHorizonEnv,
    "robust": RobustEnv,
}


class BuiltInSuite(Suite):
    max_concurrent_episodes = 1000  # Each episode has a separate, small MuJoCo model.
    replan_every = None

    def __init__(self, name: str, step_limits: StepLimits) -> None:
        validate_default_step_limits(name, step_limits)
        self.env_class = BUILT_IN_ENVS[name]
        self.embodiment = self.env_class.embodiment
        self.tasks = [Task(task) for task in self.env_class.tasks]
        self.protocol = {"max_steps": self.env_class.max_steps, "image_size": self.env_class.image_size}
        self.versions = {"mujoco": mujoco.__version__}

    def start_episode(self, scene: Scene) -> TaskEnv:
        return self.env_class(scene.seed, scene.task, inject_noise=scene.split == SceneSplit.DEMONSTRATION)


def get_built_in_env_class(name: str) -> type[PickEnv] | type[LongHorizonEnv]:
    if name not in BUILT_IN_ENVS:
        raise ConfigError(f"Unknown built-in suite '{name}'. {suggest_choice(name, BUILT_IN_ENVS)}")
    return BUILT_IN_ENVS[name]


def create_env_for_instruction(instruction: str, seed: Sequence[int]) -> PickEnv | LongHorizonEnv:
    """Create an env for a free-form instruction. Its `has_success_criterion` may be False."""
    return (LongHorizonEnv if "bowl" in split_words(instruction) else PickEnv)(seed, instruction)
