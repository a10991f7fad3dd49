"""The suite `gym:ID`: one task, whose episodes are seeded resets of a Gymnasium environment."""

import math
import random
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import gymnasium
import numpy as np

from acot.envs.graphics import select_renderer
from acot.envs.gym.spaces import ActionLayout, ObservationLayout, convert_image
from acot.envs.gym.success import SuccessCriterion, Transition
from acot.envs.protocol import Scene, StepLimits, Suite, Task, TaskEnv, validate_default_step_limits
from acot.envs.versions import get_installed_versions
from acot.errors import AcotError, ConfigError
from acot.registry import describe_exception, is_target, load_plugin
from acot.types import Dimension, Embodiment, Plan, Policy, Request

MAX_UNLIMITED_STEPS = 2000  # Without max_episode_steps, the environment must end an episode by then.
RENDER_CAMERA, BLANK_CAMERA = "render", "blank"
BLANK_IMAGE_SHAPE = (32, 32, 3)
# gym-aloha declares [-1, 1], but takes joint angles beyond it: its elbows start at 1.16 rad.
PACKAGES_WITH_WRONG_BOUNDS = {"gym_aloha"}
SPLIT_COUNT, SEEDS_PER_SPLIT = 4, 2**29  # Every seed fits the int32 that some simulators require.


class GymSuite(Suite):
    max_concurrent_episodes = 1
    replan_every = None

    def __init__(
        self,
        name: str,
        step_limits: StepLimits,
        /,
        instruction: str | None = None,
        expert: str | None = None,
        success: str | None = None,
        render_fps: float | None = None,
        exclude: str | Sequence[str] = (),
        clip_actions: bool | None = None,
        **make_arguments: Any,
    ) -> None:
        """`exclude` lists observation keys. `make_arguments` are passed to `gymnasium.make`."""
        validate_default_step_limits(name, step_limits)
        if not (env_id := name.partition(":")[2]):
            raise ConfigError(f"The suite '{name}' needs an environment ID, as in gym:ID or gym:MODULE:ID.")
        if not isinstance(instruction, str) or not any(map(str.isalnum, instruction)):
            raise ConfigError(
                f"The suite '{name}' requires --instruction with its task, such as \"push the block\"."
            )
        if clip_actions not in (None, False, True):
            raise ConfigError(f"--suite-option clip_actions must be true or false, got {clip_actions!r}.")
        with suppress(AcotError):  # Only an environment that renders with MuJoCo needs its libraries.
            select_renderer()
        self.name, self.instruction, self.expert_name = name, instruction, expert
        self.expert = None if expert is None else _load_expert(expert)
        self.success_criterion = SuccessCriterion(None if success is None else str(success))

        self.env = _create_env(env_id, make_arguments)
        if not isinstance(exclude, list | tuple):
            exclude = str(exclude or "").replace(",", " ").split()
        self.observation_layout = ObservationLayout(self.env.observation_space, exclude)
        package = type(self.env.unwrapped).__module__.partition(".")[0]
        if clip_actions is None:
            clip_actions = package not in PACKAGES_WITH_WRONG_BOUNDS
        self.action_layout = ActionLayout(self.env.action_space, clip_actions)
        cameras = tuple(self.observation_layout.cameras)
        can_render = "rgb_array" in self.env.metadata.get("render_modes", ())
        if (
            not cameras
            and can_render
            and self.env.render_mode is None
            and "render_mode" not in make_arguments
        ):
            self.env.close()
            self.env = _create_env(env_id, make_arguments | {"render_mode": "rgb_array"})
        self.embodiment = Embodiment(
            "",  # No robot name, so that a policy can be evaluated on a variant with another ID
            self.observation_layout.state_names,
            tuple(map(Dimension, self.action_layout.names)),
            cameras or (RENDER_CAMERA if self.env.render_mode == "rgb_array" else BLANK_CAMERA,),
            _validate_fps(name, self.env.metadata.get("render_fps") if render_fps is None else render_fps),
        )
        assert self.env.spec
        self.step_limit = self.env.spec.max_episode_steps
        self.tasks = [Task(self.env.spec.id)]
        self.protocol = {"max_steps": self.step_limit, "success": "at any step"}
        self.versions = get_installed_versions(["gymnasium", "mujoco", package])

    def start_episode(self, scene: Scene) -> "GymEnv":
        return GymEnv(self, compute_reset_seed(scene))


class GymEnv(TaskEnv):
    """Ends at the first success, at termination or at truncation."""

    def __init__(self, suite: GymSuite, reset_seed: int) -> None:
        self.suite, self.reset_seed = suite, reset_seed
        self.embodiment, self.instruction = suite.embodiment, suite.instruction
        self.limits, self.max_steps = suite.action_layout.limits, suite.step_limit or MAX_UNLIMITED_STEPS
        # Some environments and experts sample from the global generators.
        random.seed(reset_seed)
        np.random.seed(reset_seed)
        suite.env.action_space.seed(reset_seed)
        observation, info = suite.env.reset(seed=reset_seed)
        self.transition = Transition(observation, 0.0, False, False, info)
        self.step_count, self.total_reward = 0, 0.0
        self.success: bool | None = None  # None until a step reports it

    def state(self) -> np.ndarray:
        return self.suite.observation_layout.extract_state(self.transition.observation)

    def images(self) -> dict[str, np.ndarray]:
        if self.suite.observation_layout.cameras:
            return self.suite.observation_layout.extract_images(self.transition.observation)
        if self.embodiment.cameras == (BLANK_CAMERA,):
            return {BLANK_CAMERA: np.zeros(BLANK_IMAGE_SHAPE, np.uint8)}
        try:
            return {RENDER_CAMERA: convert_image(np.asarray(self.suite.env.render()))}
        except Exception as error:
            if "mujoco" in sys.modules:
                select_renderer()  # Raises with the name of a missing library.
            if isinstance(error, gymnasium.error.DependencyNotInstalled):
                raise ConfigError(f"The suite '{self.suite.name}' cannot render: {error}") from None
            raise

    def step(self, command: np.ndarray) -> None:
        criterion = self.suite.success_criterion
        self.transition = Transition(*self.suite.env.step(self.suite.action_layout.unflatten_action(command)))
        self.step_count += 1
        self.total_reward += float(np.sum(self.transition.reward))
        if (success := criterion.evaluate_transition(self.transition)) is not None:
            self.success = self.success or success
        if self.success is None and self.has_failed():
            raise criterion.create_missing_key_error(self.transition.info)
        if self.step_count == self.max_steps and not (self.success or self.has_failed()):
            raise ConfigError(
                f"The suite '{self.suite.name}' has no max_episode_steps, and an episode did not end within "
                f"{self.max_steps:,} steps. Pass --suite-option max_episode_steps=N."
            )

    def hold(self) -> None:
        """The simulation advances only in `step`."""

    def has_succeeded(self) -> bool:
        return bool(self.success)

    def has_failed(self) -> bool:
        return not self.success and bool(self.transition.terminated or self.transition.truncated)

    def describe_outcome(self) -> str:
        ending = "Truncated" if self.transition.truncated else "Stopped"
        ending = "Succeeded" if self.success else "Terminated" if self.transition.terminated else ending
        return f"{ending} with a return of {self.total_reward:.4g}, after reset(seed={self.reset_seed})"

    def create_expert(self) -> Policy:
        if self.suite.expert is None:
            raise ConfigError(
                f"The suite '{self.suite.name}' has no expert. Pass --expert MODULE:FUNCTION, a function "
                "that takes the observation and returns an action."
            )
        return GymExpert(self, self.suite.expert)


class GymExpert(Policy):
    """Calls the user's function with the environment's own observation."""

    def __init__(self, env: GymEnv, function: Callable[[Any], Any]) -> None:
        self.env, self.function, self.embodiment = env, function, env.embodiment

    def plan_batch(self, requests: Sequence[Request]) -> list[Plan]:
        subject, layout = f"The expert '{self.env.suite.expert_name}'", self.env.suite.action_layout
        try:
            action = self.function(self.env.transition.observation)
        except Exception as error:
            raise ConfigError(f"{subject} raised {describe_exception(error)}") from None
        with suppress(ValueError, TypeError, LookupError):
            if np.isfinite(command := layout.flatten_action(action)).all():
                return [Plan(command[None, None], np.arange(1)) for _ in requests]
        raise ConfigError(f"{subject} must return a finite action of {layout.space}, got {action!r:.200}.")


def compute_reset_seed(scene: Scene) -> int:
    """Each split has its own range of seeds, in which one command's episodes are consecutive."""
    split, seed, episode_id, *attempt = scene.seed
    offset = int(np.random.SeedSequence([split, seed, *attempt]).generate_state(1)[0])
    return split % SPLIT_COUNT * SEEDS_PER_SPLIT + (offset + episode_id) % SEEDS_PER_SPLIT


def _create_env(env_id: str, arguments: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    module, _, registered_id = env_id.rpartition(":")
    if module:
        load_plugin(module, f"The environment '{env_id}'")
    try:
        return gymnasium.make(registered_id, **arguments)
    except gymnasium.error.UnregisteredEnv as error:
        hint = "" if module else f" If a module registers it on import, pass --suite gym:MODULE:{env_id}."
        raise ConfigError(f"Unknown environment '{env_id}' ({str(error).rstrip('.')}).{hint}") from None
    except (gymnasium.error.Error, TypeError, ValueError, AssertionError) as error:
        raise ConfigError(
            f"The environment '{env_id}' cannot be created: {describe_exception(error)}"
        ) from None


def _load_expert(target: str) -> Callable[[Any], Any]:
    if not is_target(str(target)):
        raise ConfigError(
            f"--expert must be MODULE:FUNCTION, such as my_env:act for my_env.py, got '{target}'."
        )
    if not callable(function := load_plugin(target, f"The expert '{target}'")):
        raise ConfigError(f"The expert '{target}' must be a function, got {function!r:.80}.")
    return function


def _validate_fps(suite: str, fps: Any) -> float:
    if isinstance(fps, bool) or not isinstance(fps, Real) or not 0 < float(fps) < math.inf:
        raise ConfigError(
            f"The suite '{suite}' needs a positive control frequency in metadata[\"render_fps\"], "
            f"got {fps!r}. Set it in the environment, or pass --suite-option render_fps=HZ."
        )
    return float(fps)
