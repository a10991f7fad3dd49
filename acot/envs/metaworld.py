"""Meta-World's MT10, with images, a language instruction and proprioceptive state as observations."""

import atexit
import warnings
from collections.abc import Sequence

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
from acot.errors import import_extra
from acot.types import Dimension, Embodiment, Limits, Plan, Policy, Request

INSTRUCTIONS = {
    "reach": "reach the red marker",
    "push": "push the puck to the green marker",
    "pick-place": "pick up the puck and carry it to the blue marker",
    "door-open": "open the door",
    "drawer-open": "open the drawer",
    "drawer-close": "close the drawer",
    "button-press-topdown": "press the button from above",
    "peg-insert-side": "insert the peg into the hole",
    "window-open": "open the window",
    "window-close": "close the window",
}
CAMERAS = {"corner": "corner4", "top": "topview", "wrist": "gripperPOV"}  # Values are Meta-World's names.
ROTATED_CAMERAS = {"corner"}  # Mounted upside down
IMAGE_SIZE = 96
EPISODES_PER_TASK = 50
MAX_STEPS = 500
REPLAN_EVERY = 5
MAX_DEMONSTRATION_STEPS = 200  # An expert that needs more is stuck.
# Demonstrations are perturbed, so that they include recovery behavior. The stds are in action units.
ACTION_NOISE_STD = 0.15
PERTURBATION_STD = 0.7
PERTURBATION_PROBABILITY = 0.035
PERTURBATION_STEPS = 5

EMBODIMENT = Embodiment(
    "metaworld_sawyer",
    ("hand_x", "hand_y", "hand_z", "finger_gap"),
    (*(Dimension(f"move_{axis}", "cm", "delta") for axis in "xyz"), Dimension("grip", kind="gripper")),
    tuple(CAMERAS),
    fps=80,
)


class MetaWorldSuite(Suite):
    def __init__(self, name: str, step_limits: StepLimits) -> None:
        validate_default_step_limits(name, step_limits)
        renderer = select_renderer()
        import_extra("metaworld", "metaworld", "Meta-World")
        self.embodiment, self.max_concurrent_episodes, self.replan_every = EMBODIMENT, 1, REPLAN_EVERY
        self.tasks = [Task(task, EPISODES_PER_TASK) for task in INSTRUCTIONS]
        self.protocol = {
            "max_steps": MAX_STEPS,
            "success": "at any step",
            "cameras": CAMERAS,
            "picture_size": IMAGE_SIZE,  # The stored key of the image size
            "renderer": renderer,
        }
        self.versions = get_installed_versions(["metaworld", "mujoco"])
        self._simulations: dict[str, MetaWorldSimulation] = {}

    def start_episode(self, scene: Scene) -> "MetaWorldEnv":
        if scene.task not in self._simulations:
            self._simulations[scene.task] = MetaWorldSimulation(scene.task)
        return MetaWorldEnv(self._simulations[scene.task], scene)


class MetaWorldSimulation:
    """One task's simulator and renderer. They are cached, since creating them is slower than an episode."""

    def __init__(self, task: str) -> None:
        import mujoco
        from metaworld import env_dict, policies

        self.env = env_dict.MT10_V3[f"{task}-v3"]()
        self.scripted_policy = policies.ENV_POLICY_MAP[f"{task}-v3"]()
        # Sample a new layout at each reset, as MT10 samples its 50. The scripted policy needs the goal.
        self.env._freeze_rand_vec = self.env._partially_observable = False
        self.env._set_task_called = self.env.seeded_rand_vec = True
        del self.env.sawyer_observation_space  # This cached property would clip the goal to zero.

        # Without a GPU, shadows, reflections and antialiasing would dominate the run time.
        quality = self.env.model.vis.quality
        quality.offsamples = quality.shadowsize = 0
        quality.numslices, quality.numstacks, quality.numquads = 12, 8, 1
        self.renderer = mujoco.Renderer(self.env.model, IMAGE_SIZE, IMAGE_SIZE, max_geom=200)
        atexit.register(self.renderer.close)  # It prints errors if closed after OpenGL is unloaded.
        for effect in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self.renderer.scene.flags[effect] = False

    def reset(self, seed: int) -> np.ndarray:
        """Meta-World's observation, [39]. Only the first four values are proprioceptive."""
        import mujoco

        self.env.seed(seed)
        self.env.reset()
        # Otherwise the first image shows the previous layout's goal.
        mujoco.mj_forward(self.env.model, self.env.data)
        return np.asarray(self.env._get_obs())

    def render_image(self, camera: str) -> np.ndarray:
        self.renderer.update_scene(self.env.data, CAMERAS[camera])
        image = self.renderer.render()
        return np.ascontiguousarray(image[::-1, ::-1] if camera in ROTATED_CAMERAS else image)


class MetaWorldEnv(TaskEnv):
    def __init__(self, simulation: MetaWorldSimulation, scene: Scene) -> None:
        self.simulation, self.rng = simulation, np.random.default_rng(scene.seed)
        self.embodiment, self.instruction = EMBODIMENT, INSTRUCTIONS[scene.task]
        self.limits = Limits(np.full(4, -1.0), np.full(4, 1.0), np.full(4, np.inf))
        self.inject_noise = scene.split == SceneSplit.DEMONSTRATION
        self.max_steps = MAX_DEMONSTRATION_STEPS if self.inject_noise else MAX_STEPS
        self.privileged_observation = simulation.reset(int(self.rng.integers(2**63)))
        self._has_succeeded = False
        self._perturbation = np.zeros(3)
        self._perturbation_steps_left = 0

    def state(self) -> np.ndarray:
        return self.privileged_observation[:4].astype(np.float32)

    def images(self) -> dict[str, np.ndarray]:
        return {camera: self.simulation.render_image(camera) for camera in CAMERAS}

    def step(self, command: np.ndarray) -> None:
        action = command.astype(np.float32)
        if self.inject_noise:
            action[:3] = self._perturb_action(action[:3]).clip(-1, 1)
        self.privileged_observation, _, _, _, info = self.simulation.env.step(action)
        self._has_succeeded |= bool(info["success"])

    def _perturb_action(self, translation: np.ndarray) -> np.ndarray:
        self._perturbation_steps_left -= 1
        if self.rng.random() < PERTURBATION_PROBABILITY:
            self._perturbation = self.rng.normal(0, PERTURBATION_STD, 3)
            self._perturbation_steps_left = PERTURBATION_STEPS
        if self._perturbation_steps_left > 0:
            translation = self._perturbation
        return translation + self.rng.normal(0, ACTION_NOISE_STD, 3)

    def hold(self) -> None:
        """The simulation advances only in `step`."""

    def has_succeeded(self) -> bool:
        return self._has_succeeded

    def describe_outcome(self) -> str:
        return "The task is done" if self._has_succeeded else "The task is not done"

    def create_expert(self) -> Policy:
        return MetaWorldExpert(self)


class MetaWorldExpert(Policy):
    """Wraps Meta-World's scripted policy, which plans one step from the privileged observation."""

    def __init__(self, env: MetaWorldEnv) -> None:
        self.env, self.embodiment = env, env.embodiment

    def plan_batch(self, requests: Sequence[Request]) -> list[Plan]:
        observation = self.env.privileged_observation.copy()  # Some scripted policies modify it.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Constant")  # Emitted for every action that will be clipped
            action = self.env.simulation.scripted_policy.get_action(observation)
        return [Plan(action.clip(-1, 1)[None, None], np.arange(1)) for _ in requests]
