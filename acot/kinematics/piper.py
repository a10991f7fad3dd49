"""Geometry of the AgileX Piper, in meters and radians."""

from pathlib import Path

import numpy as np

from acot.kinematics.arm import ArmKinematics
from acot.kinematics.model import load_model

MODEL_PATH = Path(__file__).with_name("piper.xml")
MODEL = load_model(MODEL_PATH)
JOINT_NAMES, END_EFFECTOR = [f"joint{index}" for index in range(1, 7)], "tool"
KINEMATICS = ArmKinematics(MODEL, JOINT_NAMES, END_EFFECTOR)

# The model's modified Denavit-Hartenberg parameters, for the scripted experts' closed-form solution
LINK_LENGTH = np.array([0, 0, 0.28503, -0.02198, 0, 0])
LINK_OFFSET = np.array([0.123, 0, 0, 0.25075, 0, 0.091])
ANGLE_OFFSET = np.radians([0, -172.22, -102.78, 0, 0, 0])

JOINT_LOW = np.radians([-150, 0, -170, -100, -70, -120])
JOINT_HIGH = np.radians([150, 180, 0, 100, 70, 120])
GRIPPER_OPENING = 0.07
TOOL_OFFSET = 0.12  # Distance from the flange to the tool center point, along link 6's z axis


def compute_tool_position(joints: np.ndarray) -> np.ndarray:
    """The tool center point [3], between the fingers."""
    return KINEMATICS.compute_pose(joints)[:3, 3]


def solve_ik(position: np.ndarray, tilt: float) -> np.ndarray:
    """Joint angles [6] that put the tool at `position`, pointing `tilt` outwards from straight down.

    The wrist does not roll, so joints 2, 3 and 5 form a planar arm, which has a closed-form solution.
    An unreachable pose gives the nearest angles within the limits.
    """
    upper_arm, forearm = LINK_LENGTH[2], np.hypot(LINK_LENGTH[3], LINK_OFFSET[3])
    wrist_to_tool = LINK_OFFSET[5] + TOOL_OFFSET
    wrist_radius = np.hypot(*position[:2]) - wrist_to_tool * np.sin(tilt)
    wrist_height = position[2] + wrist_to_tool * np.cos(tilt) - LINK_OFFSET[0]
    cosine = (wrist_radius**2 + wrist_height**2 - upper_arm**2 - forearm**2) / (2 * upper_arm * forearm)
    elbow_flexion = np.arccos(np.clip(cosine, -1, 1))
    elevation = np.arctan2(wrist_height, wrist_radius) + np.arctan2(
        forearm * np.sin(elbow_flexion), upper_arm + forearm * np.cos(elbow_flexion)
    )

    # Like the joint angles, these are measured downward from the horizontal.
    shoulder, elbow = -elevation, elbow_flexion + np.arctan2(LINK_OFFSET[3], LINK_LENGTH[3])
    wrist = np.pi - tilt - shoulder - elbow
    joints = np.array([np.arctan2(position[1], position[0]), shoulder, elbow - 2 * np.pi, 0, wrist, 0])
    return np.clip(joints - ANGLE_OFFSET, JOINT_LOW, JOINT_HIGH)
