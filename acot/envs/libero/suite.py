"""LIBERO's task suites and their initial states."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from acot.envs.graphics import select_renderer
from acot.envs.libero import install
from acot.envs.libero.env import EMBODIMENT, WAIT_STEPS, LiberoEnv
from acot.envs.libero.simulation import IMAGE_SIZE, LiberoSimulation
from acot.envs.protocol import Scene, SceneSplit, StepLimits, Suite, Task
from acot.envs.versions import get_installed_versions
from acot.errors import AcotError

DEFAULT_MAX_STEPS = {"libero_spatial": 220, "libero_object": 280, "libero_goal": 300, "libero_10": 520}
HORIZON = 1000  # LIBERO raises after this many steps, which the ACoT-VLA script counts as a failure.
# As in the evaluation scripts of openpi and ACoT-VLA
INITIAL_STATE_COUNT = 50
FURNITURE_SEED = 7  # Seeds the poses of the fixtures, such as the cabinet and the stove
JOINT_NOISE_STD = 0.02  # Radians. It matches the benchmark's initial states; LIBERO's reset adds none.


def get_step_limit(suite: str, step_limits: StepLimits) -> int:
    max_steps = DEFAULT_MAX_STEPS[suite]
    return max_steps if step_limits == "usual" else min(3 * max_steps, HORIZON - WAIT_STEPS)


@dataclass(frozen=True)
class TaskSpec:
    suite: str
    instruction: str
    bddl_path: str
    load_initial_states: Callable[[], np.ndarray]


class BaseLiberoSuite(Suite):
    """Shared by LIBERO and LIBERO-Plus. `specs` is keyed by task name."""

    embodiment = EMBODIMENT
    max_concurrent_episodes = 1
    replan_every: int | None = 5

    def __init__(self, specs: Mapping[str, TaskSpec], step_limits: StepLimits) -> None:
        self.specs, self.step_limits = specs, step_limits
        self.protocol: dict[str, Any] = {
            "step_limits": step_limits,
            "max_steps": {spec.suite: get_step_limit(spec.suite, step_limits) for spec in specs.values()},
            "wait_steps": WAIT_STEPS,
            "furniture_seed": FURNITURE_SEED,
            # Stored outcome logs are compared with this key and text, so their wording is fixed.
            "pictures": f"{IMAGE_SIZE}x{IMAGE_SIZE}, turned by 180 degrees",
            "renderer": select_renderer(),
        }
        self.versions = get_installed_versions(["hf-libero", "libero", "robosuite", "mujoco", "numpy"])

    def start_episode(self, scene: Scene) -> LiberoEnv:
        spec = self.specs[scene.task]
        simulation = LiberoSimulation.get_instance(spec.bddl_path)
        if scene.split == SceneSplit.EVALUATION:
            initial_states = spec.load_initial_states()
            if scene.repeat_index >= len(initial_states):
                raise AcotError(
                    f"'{scene.task}' has only {len(initial_states)} initial states. Lower --episodes."
                )
            simulation.sample_layout(FURNITURE_SEED, reset_index=scene.repeat_index)
            simulation.set_state(initial_states[scene.repeat_index])
        else:  # The benchmark's initial states are reserved for evaluation.
            simulation.sample_layout(np.random.SeedSequence(scene.seed).generate_state(4).tolist())
            state = simulation.get_sim_state()
            state[1:8] += np.random.normal(0, JOINT_NOISE_STD, 7)
            simulation.set_state(state)
        return self.create_env(simulation, scene, spec)

    def create_env(self, simulation: LiberoSimulation, scene: Scene, spec: TaskSpec) -> LiberoEnv:
        return LiberoEnv(simulation, scene, spec.instruction, get_step_limit(spec.suite, self.step_limits))


class LiberoSuite(BaseLiberoSuite):
    """One of the four suites, or all 40 tasks under the name `libero`. A task's name is its instruction."""

    def __init__(self, name: str, step_limits: StepLimits = "usual") -> None:
        libero = install.import_libero()
        package_directory = Path(libero.__file__).parent
        if install.is_libero_plus(package_directory):
            raise AcotError(
                f"{package_directory} is LIBERO-Plus, which replaces LIBERO. For '{name}', pass --python "
                'with an environment that has the extra: pip install ".[libero]"'
            )
        assets_directory = install.find_assets()
        libero._assets_path_cache = str(assets_directory)  # LIBERO ignores the assets path in its config.
        task_maps = import_module("libero.libero.benchmark").task_maps
        specs = {}
        for suite in DEFAULT_MAX_STEPS if name == "libero" else [name]:
            for task in task_maps[suite].values():
                bddl_path = package_directory / "bddl_files" / suite / task.bddl_file
                states_path = package_directory / "init_files" / suite / task.init_states_file
                load_states = cache(partial(install.load_initial_states, states_path))
                specs[task.language] = TaskSpec(suite, task.language, str(bddl_path), load_states)
        super().__init__(specs, step_limits)
        self.protocol["assets"] = install.compute_assets_fingerprint(assets_directory)
        self.tasks = [
            Task(
                task,
                INITIAL_STATE_COUNT,
                has_fixed_initial_states=True,
                groups={"suite": spec.suite} if name == "libero" else {},
            )
            for task, spec in specs.items()
        ]
