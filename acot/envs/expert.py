"""Base class of the built-in scripted experts. They are stateless, so they recover from perturbations."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from acot.envs.objects import SceneObject
from acot.envs.tabletop import TabletopEnv
from acot.kinematics import piper as kinematics
from acot.types import Plan, Policy, Request

# In meters
MAX_STEP_DISTANCE = 0.035
HOVER_HEIGHT = 0.08  # Above the object
CARRY_HEIGHT = 0.11  # Above the table
ALIGNMENT_TOLERANCE = 0.008

EnvT = TypeVar("EnvT", bound=TabletopEnv)


class ToolTarget(NamedTuple):
    position: np.ndarray  # [3]
    gripper_opening: float


def solve_tool_ik(position: np.ndarray) -> np.ndarray:
    """Joint angles [6]. The tool tilts outward with height, since joint 5 cannot keep it vertical."""
    return kinematics.solve_ik(position, np.clip(2.5 * (position[2] - 0.05), 0, 0.45))


class ScriptedExpert(Policy, Generic[EnvT]):
    """Plans one step from the simulator's privileged state."""

    def __init__(self, env: EnvT) -> None:
        self.env, self.embodiment = env, env.embodiment

    def compute_target(self, tool_position: np.ndarray, gripper_opening: float) -> ToolTarget:
        raise NotImplementedError

    def plan_batch(self, requests: Sequence[Request]) -> list[Plan]:
        actions = (self._compute_action(request.observation.state) for request in requests)
        return [Plan(action[None, None], np.arange(1)) for action in actions]

    def compute_grasp_target(
        self, scene_object: SceneObject, tool_position: np.ndarray, gripper_opening: float
    ) -> ToolTarget:
        target = self.env.get_position(scene_object).copy()
        lateral_error = np.hypot(*(target - tool_position)[:2])
        height_error = tool_position[2] - target[2]
        is_closing = gripper_opening < 0.9 * kinematics.GRIPPER_OPENING
        if (
            lateral_error < ALIGNMENT_TOLERANCE * (1 + is_closing)
            and height_error < ALIGNMENT_TOLERANCE * (1.2 + is_closing)
            and gripper_opening > 0.015
        ):
            return ToolTarget(target, 0.0)
        # Descend only as the lateral error shrinks.
        target[2] += np.clip(2 * (lateral_error - ALIGNMENT_TOLERANCE), 0, HOVER_HEIGHT)
        return ToolTarget(target, kinematics.GRIPPER_OPENING)

    def _compute_action(self, state: np.ndarray) -> np.ndarray:
        tool_position = kinematics.compute_tool_position(state[:6])
        target = self.compute_target(tool_position, state[6])
        offset = target.position - tool_position
        displacement = offset * MAX_STEP_DISTANCE / np.maximum(np.linalg.norm(offset), MAX_STEP_DISTANCE)
        return np.append(solve_tool_ik(tool_position + displacement), target.gripper_opening)
