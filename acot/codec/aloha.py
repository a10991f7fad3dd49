"""Conversion between ALOHA's joint space and the one that openpi's ALOHA configs train in (`adapt_to_pi`).

Each arm has six joints and then a gripper. Shapes: S state dimensions, of which the first 14 are the arms'.
"""

from dataclasses import replace

import numpy as np

from acot.types import Embodiment

ACTION_DIM, GRIPPER_INDICES = 14, [6, 13]
MIRRORED_INDICES = [1, 2, 8, 9]  # The shoulder and elbow joints have the opposite sign.
# ALOHA reports finger travel, and is commanded by motor angle. Each is normalized from its range to [0, 1].
FINGER_TRAVEL_RANGE = (0.01844, 0.058)  # Meters
MOTOR_ANGLE_RANGE = (-0.6213, 1.491)  # Radians
CRANK_LENGTH, ROD_LENGTH = 0.022, 0.036  # Meters, of the linkage between the motor and the fingers
# Motor angles in radians at openpi's gripper states 0 and 1. Its gripper actions are offsets from the first.
PI_ANGLE_RANGE = (0.5476, 1.6296)


def has_aloha_shape(state_dim: int, action_dim: int) -> bool:
    return action_dim == ACTION_DIM <= state_dim


def annotate_aloha_actions(embodiment: Embodiment) -> Embodiment:
    """A copy with the action kinds and units that the conversion implies."""
    actions = tuple(
        replace(action, kind="gripper", state_index=index)
        if index in GRIPPER_INDICES
        else replace(action, kind="position", unit="rad", state_index=index)
        for index, action in enumerate(embodiment.actions)
    )
    return replace(embodiment, actions=actions)


def convert_state_to_pi(state: np.ndarray) -> np.ndarray:
    """[..., S]"""
    converted = _flip_joint_signs(state)
    travel = np.maximum(
        FINGER_TRAVEL_RANGE[0] + np.ptp(FINGER_TRAVEL_RANGE) * state[..., GRIPPER_INDICES], 1e-6
    )
    angle = np.arcsin(
        np.clip((CRANK_LENGTH**2 + travel**2 - ROD_LENGTH**2) / (2 * CRANK_LENGTH * travel), -1, 1)
    )
    converted[..., GRIPPER_INDICES] = (angle - PI_ANGLE_RANGE[0]) / np.ptp(PI_ANGLE_RANGE)
    return converted


def convert_state_from_pi(state: np.ndarray) -> np.ndarray:
    """[..., S]"""
    converted = _flip_joint_signs(state)
    angle = np.clip(
        PI_ANGLE_RANGE[0] + np.ptp(PI_ANGLE_RANGE) * state[..., GRIPPER_INDICES], -np.pi / 2, np.pi / 2
    )
    travel = CRANK_LENGTH * np.sin(angle) + np.sqrt(ROD_LENGTH**2 - (CRANK_LENGTH * np.cos(angle)) ** 2)
    converted[..., GRIPPER_INDICES] = (travel - FINGER_TRAVEL_RANGE[0]) / np.ptp(FINGER_TRAVEL_RANGE)
    return converted


def convert_actions_to_pi(actions: np.ndarray) -> np.ndarray:
    """[..., 14]"""
    converted = _flip_joint_signs(actions)
    converted[..., GRIPPER_INDICES] = (
        actions[..., GRIPPER_INDICES] * np.ptp(MOTOR_ANGLE_RANGE) + MOTOR_ANGLE_RANGE[0] - PI_ANGLE_RANGE[0]
    )
    return converted


def convert_actions_from_pi(actions: np.ndarray) -> np.ndarray:
    """[..., 14]"""
    converted = _flip_joint_signs(actions)
    converted[..., GRIPPER_INDICES] = (
        actions[..., GRIPPER_INDICES] + PI_ANGLE_RANGE[0] - MOTOR_ANGLE_RANGE[0]
    ) / np.ptp(MOTOR_ANGLE_RANGE)
    return converted


def _flip_joint_signs(values: np.ndarray) -> np.ndarray:
    mirrored = values.copy()
    mirrored[..., MIRRORED_INDICES] *= -1
    return mirrored
