"""A scripted expert for libero_object, whose tasks move one grocery item from the floor into a basket."""

from collections.abc import Sequence

import numpy as np

from acot.envs.libero.geometry import compute_box_corners
from acot.envs.libero.simulation import LiberoSimulation
from acot.types import Embodiment, Plan, Policy, Request

GRIPPER_OPEN, GRIPPER_CLOSE = -1.0, 1.0
POSITION_SCALE = 0.025  # The position error that saturates the action, in meters
ROTATION_SCALE = 0.25  # The same for rotation, in radians
DOWNWARD_ORIENTATION = np.array([[0, 1, 0], [1, 0, 0], [0, 0, -1]])  # The fingers close along y.
# In meters
ALIGNMENT_TOLERANCE = 0.008
GRIP_DEPTH = 0.03
MIN_GRASP_HEIGHT = 0.008
HOVER_HEIGHT = 0.16
RIM_CLEARANCE = 0.035
BASKET_TOLERANCE = 0.03


class BasketExpert(Policy):
    """Plans one step from the privileged state. It is stateless, so it recovers from perturbations."""

    def __init__(self, simulation: LiberoSimulation, embodiment: Embodiment) -> None:
        self.simulation, self.embodiment = simulation, embodiment
        self.robot = simulation.env.robots[0]
        self.target_object, self.basket = map(simulation.env.get_object, simulation.env.obj_of_interest)

    def plan_batch(self, requests: Sequence[Request]) -> list[Plan]:
        return [Plan(self._compute_action()[None, None], np.arange(1)) for _ in requests]

    def _compute_action(self) -> np.ndarray:
        eef_site = self.simulation.data.site(self.robot.eef_site_id)
        if self.simulation.env._check_grasp(self.robot.gripper, self.target_object):
            offset, gripper_action = self._compute_carry_motion()
        else:
            offset, gripper_action = self._compute_grasp_motion(eef_site.xpos)
        rotation_error = 0.5 * np.cross(eef_site.xmat.reshape(3, 3).T, DOWNWARD_ORIENTATION.T).sum(0)
        # Scale x and y together, because clipping each would change the direction.
        offset[:2] /= max(1, np.abs(offset[:2]).max() / POSITION_SCALE)
        return np.clip([*offset / POSITION_SCALE, *rotation_error / ROTATION_SCALE, gripper_action], -1, 1)

    def _compute_grasp_motion(self, eef_position: np.ndarray) -> tuple[np.ndarray, float]:
        """The end effector's offset to its target [3], and the gripper action."""
        low, high = self._compute_bounds(self.target_object.contact_geoms)
        offset = np.append((low + high)[:2] / 2, max(high[2] - GRIP_DEPTH, MIN_GRASP_HEIGHT)) - eef_position
        # Grasp long objects (the cream cheese) at the near end, so that the palm clears adjacent objects.
        offset[0] -= max(0, (high[0] - low[0] - 0.05) / 2)
        lateral_error = np.hypot(*offset[:2])
        opening = np.ptp(self.simulation.get_arm_state()[6:])
        is_open_enough = opening > min(high[1] - low[1], 0.06) - 0.015
        tolerance = ALIGNMENT_TOLERANCE * (1.5 if opening > 0.072 else 2.5)  # Hysteresis, once closing
        if is_open_enough and lateral_error < tolerance and -offset[2] < 1.5 * tolerance:
            return offset, GRIPPER_CLOSE
        # Descend only as the lateral error shrinks.
        min_height = 0 if is_open_enough else GRIP_DEPTH + ALIGNMENT_TOLERANCE
        offset[2] += np.clip(2 * (lateral_error - ALIGNMENT_TOLERANCE), min_height, HOVER_HEIGHT)
        return offset, GRIPPER_OPEN

    def _compute_carry_motion(self) -> tuple[np.ndarray, float]:
        low, high = self._compute_bounds(self.target_object.contact_geoms)
        basket_low, basket_high = self._compute_bounds(self.basket.contact_geoms)
        lateral_offset = (basket_low + basket_high - low - high)[:2] / 2
        height_above_rim = low[2] - basket_high[2]
        if np.hypot(*lateral_offset) < BASKET_TOLERANCE:
            gripper_action = GRIPPER_OPEN if height_above_rim < -RIM_CLEARANCE else GRIPPER_CLOSE
            return np.append(lateral_offset, -POSITION_SCALE), gripper_action
        # No item is taller than the basket, so limit lateral speed while the object is below the rim.
        speed_factor = np.clip(1 + height_above_rim / 0.08, 0, 1)
        lateral_step = lateral_offset * speed_factor * min(1, POSITION_SCALE / np.abs(lateral_offset).max())
        return np.append(lateral_step, RIM_CLEARANCE - height_above_rim), GRIPPER_CLOSE

    def _compute_bounds(self, geom_names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The minimum and maximum corners [3] of the geoms' axis-aligned bounding box."""
        geoms, boxes = map(self.simulation.data.geom, geom_names), self.simulation.model.geom_aabb
        corners = np.vstack([compute_box_corners(geom.xpos, geom.xmat, boxes[geom.id]) for geom in geoms])
        return corners.min(0), corners.max(0)
