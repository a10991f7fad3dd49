"""The error of inverse kinematics, which the control loop catches without importing MuJoCo."""

from typing import Literal

from acot.errors import RobotError


class InverseKinematicsError(RobotError):
    """No joint positions near the current ones reach the target pose."""

    def __init__(self, reason: Literal["unreachable", "singularity"]) -> None:
        super().__init__(f"Inverse kinematics found no solution for the target pose: {reason}.")
        self.reason = reason
