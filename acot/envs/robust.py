"""The suite `robust`: the scenes of `long`, each with one of LIBERO-Plus's seven perturbation types."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import mujoco
import numpy as np
from PIL import Image, ImageFilter

from acot.envs import long_horizon
from acot.envs.objects import COLORS, SHAPES
from acot.envs.piper import LIMITS
from acot.envs.raycast_camera import RenderStyle
from acot.kinematics import piper as kinematics

# "start" perturbs the arm's initial pose, and "wording" paraphrases the instruction.
TASKS = ("camera", "start", "wording", "light", "background", "noise", "layout")
PARAPHRASE_TEMPLATES = (
    "first place the {0} in the bowl, then the {1}",
    "please drop the {0} into the bowl, followed by the {1}",
    "the bowl should get the {0} first and the {1} second",
    "i am tidying the table, so move the {0} and then the {1} to the white bowl",
    "{0}, then {1}, both in the bowl",
    "put the {1} in the bowl after the {0}",
)
WORKSPACE_CENTER = np.array([0.25, 0, 0])
MIN_INITIAL_TOOL_HEIGHT = 0.1  # Meters; higher than every object


class RobustEnv(long_horizon.LongHorizonEnv):
    """Each task is a perturbation type. The seed determines the instruction, and a strength in [0.2, 1)."""

    tasks = TASKS

    def __init__(self, seed: Sequence[int], task: str, *, inject_noise: bool = False) -> None:
        self.perturbation = task
        self.perturbation_rng = np.random.default_rng([*seed, 1 + TASKS.index(task)])
        self.strength = self.perturbation_rng.uniform(0.2, 1)
        super().__init__(
            seed, str(self.perturbation_rng.choice(long_horizon.TASKS)), inject_noise=inject_noise
        )
        self.noise_type = (
            self.perturbation_rng.choice(["gaussian", "blur", "fog"]) if task == "noise" else None
        )
        if task == "camera":
            self._perturb_camera()
        elif task == "wording":
            template = self.perturbation_rng.choice(PARAPHRASE_TEMPLATES)
            self.instruction = template.format(*(scene_object.name for scene_object in self.objects))
        elif task == "light":
            self._perturb_light()
        elif task == "background":
            self._perturb_background()

    def create_layout(self, object_names: list[tuple[str, str]]) -> long_horizon.Layout:
        if self.perturbation == "layout":
            candidates = [pair for pair in itertools.product(COLORS, SHAPES) if pair not in object_names]
            added_indices = self.perturbation_rng.choice(
                len(candidates), 1 + (self.strength > 0.6), replace=False
            )
            return long_horizon.sample_layout(
                object_names + [candidates[index] for index in added_indices], self.rng, 0.03 * self.strength
            )
        layout = super().create_layout(object_names)
        if self.perturbation == "start":
            return replace(layout, initial_pose=self._perturb_initial_pose(layout.initial_pose))
        return layout

    def images(self) -> dict[str, np.ndarray]:
        images = super().images()
        if self.noise_type:
            return {camera: self._add_sensor_noise(image) for camera, image in images.items()}
        return images

    def _sample_offset(self, size: int) -> np.ndarray:
        """A random vector whose norm is `strength`."""
        direction = self.perturbation_rng.normal(size=size)
        return self.strength * direction / np.linalg.norm(direction)

    def _perturb_initial_pose(self, pose: np.ndarray) -> np.ndarray:
        while True:
            perturbed_pose = np.clip(
                pose + np.append(0.5 * self._sample_offset(6), 0), LIMITS.low, LIMITS.high
            )
            if kinematics.compute_tool_position(perturbed_pose[:6])[2] > MIN_INITIAL_TOOL_HEIGHT:
                return perturbed_pose

    def _perturb_camera(self) -> None:
        """Orbit the front camera around the workspace, and change its distance."""
        azimuth, elevation, zoom = self._sample_offset(3) * [np.radians(30), np.radians(15), 0.25]
        camera, rotation = self.model.camera("front"), np.empty(4)
        mujoco.mju_euler2Quat(rotation, np.array([0, elevation, azimuth]), "XYZ")
        mujoco.mju_rotVecQuat(camera.pos, (camera.pos - WORKSPACE_CENTER) * (1 + zoom), rotation)
        camera.pos += WORKSPACE_CENTER
        mujoco.mju_mulQuat(camera.quat, rotation, camera.quat.copy())
        mujoco.mj_forward(self.model, self.data)

    def _perturb_light(self) -> None:
        light_direction = self.render_style.light_direction + self._sample_offset(3)
        light_direction[2] = abs(light_direction[2])
        brightness = 2 ** (self.strength * self.perturbation_rng.choice([-1, 0.5]))
        self.render_style = RenderStyle(
            light_direction=tuple(light_direction / np.linalg.norm(light_direction)),
            ambient=self.render_style.ambient * (1 - self.strength / 2),
            tint=tuple(brightness * (1 + 0.25 * self._sample_offset(3))),
        )

    def _perturb_background(self) -> None:
        color = self.model.geom("table").rgba[:3]
        checker_color = tuple(color + 0.3 * self._sample_offset(3))
        color += 0.3 * self._sample_offset(3)
        self.render_style = RenderStyle(
            checker_color=checker_color, checker_size=tuple(self.perturbation_rng.uniform(0.03, 0.3, 2))
        )

    def _add_sensor_noise(self, image: np.ndarray) -> np.ndarray:
        if self.noise_type == "blur":
            return np.asarray(Image.fromarray(image).filter(ImageFilter.GaussianBlur(1.5 * self.strength)))
        if self.noise_type == "fog":
            return (image + 0.6 * self.strength * (220.0 - image)).astype(np.uint8)
        # Seeded by the simulation time, so that the noise does not depend on the number of renders.
        rng = np.random.default_rng([int(self.strength * 2**32), round(self.data.time * 1000)])
        return (image + rng.normal(0, 40 * self.strength, image.shape)).clip(0, 255).astype(np.uint8)
