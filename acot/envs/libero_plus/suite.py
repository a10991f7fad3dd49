"""LIBERO-Plus's 10,030 tasks. A task's name encodes its perturbation."""

import io
import json
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from acot.envs.libero import install
from acot.envs.libero.env import LiberoEnv
from acot.envs.libero.simulation import LiberoSimulation
from acot.envs.libero.suite import BaseLiberoSuite, TaskSpec, get_step_limit
from acot.envs.libero_plus.assets import ASSETS_HINT, describe_missing_assets
from acot.envs.libero_plus.noise import add_noise
from acot.envs.protocol import Scene, StepLimits, Task
from acot.envs.versions import get_installed_versions
from acot.errors import AcotError

CATEGORIES = (  # In the order of the paper's columns
    "Camera Viewpoints",
    "Robot Initial States",
    "Language Instructions",
    "Light Conditions",
    "Background Textures",
    "Sensor Noise",
    "Objects Layout",
)
WRAPPER_MODULE = "libero.libero.envs.env_wrapper"


def parse_noise_level(task: str) -> int:
    """The task's sensor noise level, from 1 to 50, or 0 without noise."""
    return int(task.partition("_noise_")[2] or 0)


def get_bddl_filename(task: str) -> str:
    """The name's suffix encodes the camera, initial pose and noise, and is not part of the file name."""
    return task.partition("_view_")[0] + ".bddl"


class LiberoPlusEnv(LiberoEnv):
    def render_raw_image(self, camera: str) -> np.ndarray:
        """LIBERO-Plus adds noise at every step. Here it is added only to the frames that are rendered."""
        image, level = super().render_raw_image(camera), parse_noise_level(self.scene.task)
        if camera != "image" or not level:
            return image
        return add_noise(import_module(WRAPPER_MODULE), image, level, [*self.scene.seed, self.step_count])


class LiberoPlusSuite(BaseLiberoSuite):
    def __init__(self, name: str, step_limits: StepLimits = "usual") -> None:
        package_directory = _find_package()
        assets_directory, benchmark = package_directory / "assets", _import_benchmark()
        classification = json.loads((package_directory / "benchmark/task_classification.json").read_bytes())
        specs, tasks = {}, []
        for suite, entries in classification.items():
            with redirect_stdout(io.StringIO()):  # The constructor prints every task index.
                task_suite = benchmark.get_benchmark(suite)()
            categories = {entry["name"]: entry["category"] for entry in entries}
            bddl_directory = package_directory / "bddl_files" / suite
            for index, task in enumerate(task_suite.tasks):
                load_states = partial(task_suite.get_task_init_states, index)
                specs[task.name] = TaskSpec(
                    suite, task.language, str(bddl_directory / task.bddl_file), load_states
                )
                groups = {"category": categories[task.name], "suite": suite}
                reason = describe_missing_assets(
                    bddl_directory / get_bddl_filename(task.name), assets_directory
                )
                tasks.append(
                    Task(
                        task.name, 1, has_fixed_initial_states=True, groups=groups, unavailable_reason=reason
                    )
                )
        super().__init__(specs, step_limits)
        self.tasks = sorted(tasks, key=lambda task: CATEGORIES.index(task.groups["category"]))
        self.versions |= get_installed_versions(["Wand", "scikit-image", "scipy"])
        self.protocol |= {
            "assets": install.compute_assets_fingerprint(assets_directory),
            # Stored outcome logs are compared with these texts, so their wording is fixed.
            "instruction": "as LIBERO-Plus gives it: outside the language category, with the name's suffix",
            "sensor_noise": "on the front camera, seeded by the scene and the step",
        }

    def create_env(self, simulation: LiberoSimulation, scene: Scene, spec: TaskSpec) -> LiberoPlusEnv:
        return LiberoPlusEnv(
            simulation, scene, spec.instruction, get_step_limit(spec.suite, self.step_limits)
        )


def _find_package() -> Path:
    package_directory = install.find_package_directory()
    if not package_directory or not install.is_libero_plus(package_directory):
        cause = (
            f"{package_directory} is the original LIBERO"
            if package_directory
            else "this environment has no `libero` package"
        )
        raise AcotError(
            f"The suite 'libero_plus' requires LIBERO-Plus, but {cause}. Install it in a separate "
            "environment (see docs/how-to/run-benchmarks.md), and select it with --python."
        )
    if not (package_directory / "assets/scenes").is_dir():
        raise AcotError(
            f"LIBERO-Plus's assets are missing from {package_directory / 'assets'}. {ASSETS_HINT}."
        )
    return package_directory


def _import_benchmark() -> Any:
    try:
        install.import_libero()
        benchmark: Any = import_module("libero.libero.benchmark")
    except ImportError as error:
        raise AcotError(
            f"LIBERO-Plus cannot be imported ({str(error).splitlines()[0]}). In its environment, run: pip "
            "install wand scikit-image gym. On Debian or Ubuntu, also: sudo apt-get install libmagickwand-dev"
        ) from None
    # Keep LIBERO-Plus's lookup of initial-state files, but not its torch.load, which fails from torch 2.6.
    benchmark.torch = SimpleNamespace(load=install.load_initial_states)
    return benchmark
