"""One LIBERO episode, in the conventions of the public training data."""

from pathlib import Path

import numpy as np

from acot.envs.libero.expert import BasketExpert
from acot.envs.libero.simulation import CAMERAS, LiberoSimulation
from acot.envs.protocol import Scene, SceneSplit, TaskEnv
from acot.errors import AcotError
from acot.types import Dimension, Embodiment, Limits, Policy

FPS = 20
WAIT_STEPS = 10  # Before the episode starts, so that the objects settle
NOOP_ACTION = np.array([0, 0, 0, 0, 0, 0, -1.0])  # No motion, gripper open
# Demonstrations are perturbed, so that they include recovery behavior.
PERTURBATION_STD = np.array([0.6, 0.6, 0.4, 0.1, 0.1, 0.15, 0])
PERTURBATION_PROBABILITY = 0.25
PERTURBATION_STEPS = 3
GRIPPER_CLOSE_PROBABILITY = 0.15  # A perturbation also closes the gripper, as in a premature grasp.
EMBODIMENT = Embodiment(
    robot="",  # The public datasets have panda, franka or no name.
    state_names=("x", "y", "z", "rx", "ry", "rz", "gripper_finger_0", "gripper_finger_1"),
    actions=(
        *(Dimension(name, kind="delta") for name in ("dx", "dy", "dz", "drx", "dry", "drz")),
        Dimension("gripper", kind="gripper"),
    ),
    cameras=tuple(CAMERAS),
    fps=FPS,
)


class LiberoEnv(TaskEnv):
    """`simulation` must be in its initial state. Succeeds when the goal predicates hold after a step."""

    embodiment = EMBODIMENT
    # The controller clips to this range itself.
    limits = Limits(low=np.full(7, -1.0), high=np.full(7, 1.0), speed=np.full(7, np.inf))

    def __init__(self, simulation: LiberoSimulation, scene: Scene, instruction: str, max_steps: int) -> None:
        self.simulation, self.scene = simulation, scene
        self.instruction, self.max_steps = instruction, max_steps
        self.step_count, self._has_succeeded = 0, False
        self._rng, self._perturbation = np.random.default_rng(scene.seed), np.zeros(7)
        for _ in range(WAIT_STEPS):
            simulation.step(NOOP_ACTION)

    def state(self) -> np.ndarray:
        return self.simulation.get_arm_state()

    def images(self) -> dict[str, np.ndarray]:
        """Rotated by 180 degrees, as in the training data. The result is upright, but mirrored."""
        return {name: self.render_raw_image(name)[::-1, ::-1].copy() for name in CAMERAS}

    def render_raw_image(self, camera: str) -> np.ndarray:
        """The image as LIBERO returns it. It is cached, so callers must not modify it."""
        return self.simulation.cameras[camera].render_image()

    def step(self, command: np.ndarray) -> None:
        if self.scene.split == SceneSplit.DEMONSTRATION:
            if self.step_count % PERTURBATION_STEPS == 0:
                perturbation = self._rng.normal(0, PERTURBATION_STD)
                perturbation[6] = 2 * (self._rng.random() < GRIPPER_CLOSE_PROBABILITY)
                self._perturbation = perturbation * (self._rng.random() < PERTURBATION_PROBABILITY)
            command = command + self._perturbation
        self._has_succeeded = self.simulation.step(np.asarray(command, np.float64))
        self.step_count += 1

    def hold(self) -> None:
        """The simulation advances only in `step`."""

    def has_succeeded(self) -> bool:
        return self._has_succeeded

    def describe_outcome(self) -> str:
        env = self.simulation.env
        satisfied_goals = [
            " ".join(goal) for goal in env.parsed_problem["goal_state"] if env._eval_predicate(goal)
        ]
        return f"Goals met: {', '.join(satisfied_goals) or 'none'}"

    def create_expert(self) -> Policy:
        if Path(self.simulation.bddl_path).parent.name != "libero_object":
            raise AcotError(
                f"There is no scripted expert for '{self.instruction}'. Only libero_object has one."
            )
        return BasketExpert(self.simulation, self.embodiment)
