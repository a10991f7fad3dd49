"""The suite `long`: put two named objects into a bowl, in order."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from acot.codec.tokenizer import split_words
from acot.envs.expert import CARRY_HEIGHT, ScriptedExpert, ToolTarget, solve_tool_ik
from acot.envs.objects import BOWL_RADIUS, COLORS, SHAPES, Bowl, SceneObject
from acot.envs.piper import FPS
from acot.envs.tabletop import (
    MAX_AZIMUTH,
    MIN_OBJECT_DISTANCE,
    RADIUS_RANGE,
    TabletopEnv,
    sample_initial_pose,
)
from acot.errors import AcotError
from acot.kinematics import piper as kinematics
from acot.types import Policy

INSTRUCTION_TEMPLATE = "put the {} and then the {} in the bowl"
_COLOR_PAIRS = zip(COLORS, [*COLORS][2:] + [*COLORS][:2], strict=True)
# Each group of four tasks has the same objects and the same words, so only word order distinguishes them.
TASKS = tuple(
    INSTRUCTION_TEMPLATE.format(f"{colors[0]} {shapes[0]}", f"{colors[1]} {shapes[1]}")
    for shape_pair, color_pair in zip(itertools.combinations(SHAPES, 2), _COLOR_PAIRS, strict=True)
    for shapes in (shape_pair, shape_pair[::-1])
    for colors in (color_pair, color_pair[::-1])
)
BOWL_CLEARANCE = BOWL_RADIUS + 0.05  # Between centers, so that the open gripper fits
MID_TASK_RNG_STREAM = 100  # Appended to the seed, for a separate random stream
SETTLE_STEPS = FPS // 2
HOVER_START_PROBABILITY = 0.5  # A demonstration starts above a random object.
MID_TASK_START_PROBABILITY = 0.35  # A demonstration starts with the first object in the bowl.
DROP_HEIGHT = 0.075  # Meters above the table
DROP_OFFSET = 0.022  # Meters from the bowl's center


@dataclass(frozen=True)
class Layout:
    objects: list[SceneObject]  # The two targets in order, then the distractors
    bowl: Bowl
    initial_pose: np.ndarray  # [7]


def parse_object_names(instruction: str) -> list[tuple[str, str]]:
    """The (color, shape) pairs in `instruction`, in order."""
    pairs = itertools.pairwise(split_words(instruction))
    return [(color, shape) for color, shape in pairs if color in COLORS and shape in SHAPES]


def sample_layout(
    object_names: Sequence[tuple[str, str]], rng: np.random.Generator, margin: float = 0
) -> Layout:
    """Rejection-sample the bowl and the objects. `margin` enlarges the sampling area, in meters."""
    body_count, max_azimuth = len(object_names) + 1, MAX_AZIMUTH + margin / RADIUS_RANGE[1]
    min_distances = np.full((body_count, body_count), MIN_OBJECT_DISTANCE)
    min_distances[0] = min_distances[:, 0] = BOWL_CLEARANCE
    np.fill_diagonal(min_distances, 0)
    while True:  # Most samples are rejected, so they are drawn in batches.
        radii = rng.uniform(RADIUS_RANGE[0] - margin, RADIUS_RANGE[1] + margin, (512, body_count))
        positions = radii * np.exp(1j * rng.uniform(-max_azimuth, max_azimuth, radii.shape))
        distances = abs(positions[:, None] - positions[:, :, None])
        if len(accepted := positions[(distances >= min_distances).all((1, 2))]):
            break
    objects = [
        SceneObject(color, shape, position.real, position.imag, rng.uniform(0, 360))
        for (color, shape), position in zip(object_names, accepted[0, 1:], strict=True)
    ]
    return Layout(objects, Bowl(accepted[0, 0].real, accepted[0, 0].imag), sample_initial_pose(rng))


class LongHorizonEnv(TabletopEnv):
    """Two target objects, and two distractors with the targets' colors and shapes swapped.

    Succeeds when both targets rest in the bowl for 0.5 s. Fails if any object is placed out of order.
    """

    tasks = TASKS
    max_steps = 15 * FPS
    image_size = 96  # At 64, balls and cubes are hard to distinguish.
    has_success_criterion = True

    def __init__(self, seed: Sequence[int], task: str, *, inject_noise: bool = False) -> None:
        self.rng = np.random.default_rng(seed)
        self.instruction, self.inject_noise = task, inject_noise
        layout = self.create_layout(_list_scene_objects(task))
        self.objects, self.bowl, initial_pose = layout.objects, layout.bowl, layout.initial_pose
        mid_task_rng = np.random.default_rng([*seed, MID_TASK_RNG_STREAM])
        if inject_noise and mid_task_rng.random() < MID_TASK_START_PROBABILITY:
            x, y = self.rng.normal(_compute_drop_position(self.bowl, 0), 0.005)
            self.objects[0] = replace(self.objects[0], x=x, y=y)
            initial_pose = self._sample_hover_pose(self.objects[0])
        if inject_noise and self.rng.random() < HOVER_START_PROBABILITY:
            initial_pose = self._sample_hover_pose(self.objects[self.rng.integers(len(self.objects))])
        objects_xml = "".join(scene_object.build_xml() for scene_object in self.objects)
        super().__init__(objects_xml + self.bowl.build_xml(), initial_pose)
        self.placed_objects: list[SceneObject] = []
        self.settled_step_count = 0

    def create_layout(self, object_names: list[tuple[str, str]]) -> Layout:
        return sample_layout(object_names, self.rng)

    def find_objects_in_bowl(self) -> list[SceneObject]:
        return [
            scene_object
            for scene_object in self.objects
            if self.bowl.contains_point(self.get_position(scene_object))
            and not self.is_grasping(scene_object)
        ]

    def step(self, command: np.ndarray) -> None:
        super().step(command)
        objects_in_bowl = self.find_objects_in_bowl()
        self.placed_objects += [
            scene_object for scene_object in objects_in_bowl if scene_object not in self.placed_objects
        ]
        is_complete = objects_in_bowl == self.placed_objects == self.objects[:2]
        self.settled_step_count = self.settled_step_count + 1 if is_complete else 0

    def has_succeeded(self) -> bool:
        return self.settled_step_count >= SETTLE_STEPS

    def has_failed(self) -> bool:
        return self.placed_objects != self.objects[:2][: len(self.placed_objects)]

    def describe_outcome(self) -> str:
        names = [scene_object.name for scene_object in self.placed_objects]
        return f"Put in the bowl: {', then '.join(names) or 'nothing'}"

    def create_expert(self) -> Policy:
        return LongHorizonExpert(self)

    def _sample_hover_pose(self, scene_object: SceneObject) -> np.ndarray:
        """A pose above the object, as after a wrong approach or a missed grasp, for learning to recover."""
        x, y = self.rng.normal([scene_object.x, scene_object.y], 0.02)
        gripper_opening = kinematics.GRIPPER_OPENING * (self.rng.random() < 0.6)
        return np.append(solve_tool_ik(np.array([x, y, self.rng.uniform(0.085, 0.125)])), gripper_opening)


def _list_scene_objects(instruction: str) -> list[tuple[str, str]]:
    targets = parse_object_names(instruction)
    if len(targets) != 2 or any(first == second for first, second in zip(*targets, strict=True)):
        raise AcotError(
            f"A bowl task must name two objects that differ in color and shape, such as '{TASKS[0]}'."
        )
    (first_color, first_shape), (second_color, second_shape) = targets
    return [*targets, (first_color, second_shape), (second_color, first_shape)]


class LongHorizonExpert(ScriptedExpert[LongHorizonEnv]):
    def compute_target(self, tool_position: np.ndarray, gripper_opening: float) -> ToolTarget:
        env = self.env
        center = np.array([env.bowl.x, env.bowl.y])
        for object_index, scene_object in enumerate(env.objects[:2]):
            if env.is_grasping(scene_object):
                position = _compute_drop_position(env.bowl, object_index)
                lateral_error = np.hypot(*(position - tool_position[:2]))
                target = np.append(position, min(DROP_HEIGHT + lateral_error, CARRY_HEIGHT))
                return ToolTarget(
                    _add_vertical_clearance(tool_position, target),
                    kinematics.GRIPPER_OPENING * (lateral_error < 0.015),
                )
            if np.hypot(*(env.get_position(scene_object)[:2] - center)) >= BOWL_RADIUS:
                target, target_opening = self.compute_grasp_target(
                    scene_object, tool_position, gripper_opening
                )
                return ToolTarget(_add_vertical_clearance(tool_position, target), target_opening)
        return ToolTarget(np.append(center, CARRY_HEIGHT), kinematics.GRIPPER_OPENING)


def _compute_drop_position(bowl: Bowl, object_index: int) -> np.ndarray:
    """The two positions differ, so that the second object does not knock the first out of the bowl."""
    center = np.array([bowl.x, bowl.y])
    return center * (1 + (-1) ** object_index * DROP_OFFSET / np.hypot(*center))


def _add_vertical_clearance(tool_position: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Scale down lateral motion while the tool is low, so that it rises above the objects first."""
    lateral_offset = target[:2] - tool_position[:2]
    if np.hypot(*lateral_offset) < 0.05:
        return target
    return np.append(
        tool_position[:2] + lateral_offset * np.clip((tool_position[2] - 0.045) / 0.04, 0.05, 1) ** 2,
        target[2],
    )
