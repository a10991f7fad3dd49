"""The suite `pick`: lift the named object out of three or four."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from acot.codec.tokenizer import split_words
from acot.envs.expert import CARRY_HEIGHT, ScriptedExpert, ToolTarget, solve_tool_ik
from acot.envs.objects import COLORS, SHAPES, SceneObject
from acot.envs.piper import FPS
from acot.envs.tabletop import (
    MAX_AZIMUTH,
    MIN_OBJECT_DISTANCE,
    RADIUS_RANGE,
    TabletopEnv,
    sample_initial_pose,
)
from acot.types import Policy

TASKS = tuple(f"pick the {color} {shape}" for shape, color in itertools.product(SHAPES, COLORS))
MISSED_GRASP_PROBABILITY = 0.2  # A demonstration starts in the pose after a missed grasp.
STOP_WORDS = {"pick", "lift", "grab", "up", "please", "the", "a", "one", "object", "thing"}
LIFT_HEIGHT = 0.05  # Meters
HOLD_STEPS = FPS


class PickEnv(TabletopEnv):
    """Succeeds when the target, and no other object, stays 5 cm above its rest height for one second.

    The layout depends only on the seed, so one scene can be tested with several instructions. If the
    instruction names an absent object, one object is replaced with it.
    """

    tasks = TASKS
    max_steps = 10 * FPS

    def __init__(self, seed: Sequence[int], instruction: str, *, inject_noise: bool = False) -> None:
        self.rng = np.random.default_rng(seed)
        self.instruction, self.inject_noise = instruction, inject_noise
        objects = _sample_objects(self.rng)
        initial_pose = sample_initial_pose(self.rng)
        self.objects, self.target = _resolve_target(objects, instruction, self.rng)
        if inject_noise and self.target and self.rng.random() < MISSED_GRASP_PROBABILITY:
            initial_pose = self._sample_missed_grasp_pose(self.target)
        super().__init__("".join(scene_object.build_xml() for scene_object in self.objects), initial_pose)
        self.hold_step_count = 0

    @property
    def has_success_criterion(self) -> bool:
        return self.target is not None

    def find_lifted_objects(self) -> list[SceneObject]:
        return [
            scene_object
            for scene_object in self.objects
            if self.get_position(scene_object)[2] > scene_object.rest_height + LIFT_HEIGHT
        ]

    def step(self, command: np.ndarray) -> None:
        super().step(command)
        self.hold_step_count = self.hold_step_count + 1 if self.find_lifted_objects() == [self.target] else 0

    def has_succeeded(self) -> bool:
        return self.hold_step_count >= HOLD_STEPS

    def has_failed(self) -> bool:
        return False  # A wrong object can be put back.

    def describe_outcome(self) -> str:
        names = [scene_object.name for scene_object in self.find_lifted_objects()]
        return f"Lifted: {', '.join(names) or 'nothing'}"

    def create_expert(self) -> Policy:
        return PickExpert(self)

    def _sample_missed_grasp_pose(self, scene_object: SceneObject) -> np.ndarray:
        """A closed gripper above the object. The expert rarely misses, but a policy must learn to retry."""
        x, y = self.rng.normal([scene_object.x, scene_object.y], 0.025)
        return np.append(solve_tool_ik(np.array([x, y, self.rng.uniform(0.085, 0.125)])), 0)


def _sample_objects(rng: np.random.Generator) -> list[SceneObject]:
    object_count = rng.integers(3, 5)
    while True:
        radii = rng.uniform(*RADIUS_RANGE, object_count)
        positions = radii * np.exp(1j * rng.uniform(-MAX_AZIMUTH, MAX_AZIMUTH, object_count))  # x + iy
        if all(
            abs(first - second) >= MIN_OBJECT_DISTANCE
            for first, second in itertools.combinations(positions, 2)
        ):
            break
    colors, shapes = rng.permutation(list(COLORS)), rng.permutation(list(SHAPES))
    return [
        SceneObject(str(color), str(shape), position.real, position.imag, rng.uniform(0, 360))
        for color, shape, position in zip(colors, shapes, positions, strict=False)
    ]


def _resolve_target(
    objects: list[SceneObject], instruction: str, rng: np.random.Generator
) -> tuple[list[SceneObject], SceneObject | None]:
    """Return the objects, including the target, and the target. It is None unless exactly one is named."""
    words = set(split_words(instruction))
    colors, shapes = words & set(COLORS), words & set(SHAPES)
    if not (colors or shapes) or len(colors) > 1 or len(shapes) > 1:
        return objects, None
    # In "the pink cube" or "the red banana", the unknown word describes an object that cannot exist here.
    if not (colors and shapes) and words - colors - shapes - STOP_WORDS:
        return objects, None
    matches = [
        candidate
        for candidate in objects
        if (candidate.color in colors if colors else candidate.shape in shapes)
    ]
    replaced_object = matches[0] if matches else objects[rng.integers(len(objects))]
    target = replace(
        replaced_object,
        color=next(iter(colors), replaced_object.color),
        shape=next(iter(shapes), replaced_object.shape),
    )
    return [target if scene_object is replaced_object else scene_object for scene_object in objects], target


class PickExpert(ScriptedExpert[PickEnv]):
    def __init__(self, env: PickEnv) -> None:
        super().__init__(env)
        assert env.target is not None
        self.target = env.target

    def compute_target(self, tool_position: np.ndarray, gripper_opening: float) -> ToolTarget:
        if self.env.is_grasping(self.target):
            return ToolTarget(np.array([self.target.x, self.target.y, CARRY_HEIGHT]), 0.0)
        return self.compute_grasp_target(self.target, tool_position, gripper_opening)
