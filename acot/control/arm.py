"""The hardware interface of the control loop."""

from typing import Protocol

import numpy as np

from acot.types import Embodiment, Limits


class Arm(Protocol):
    """One or more connected arms and their cameras. It has no timer, and moves only when commanded.

    Each action dimension is an absolute position that the state measures, in the embodiment's units.
    Closing the connection never disables the motors.

    Attributes:
        embodiment: Joint names, units, cameras and control frequency.
        limits: Range and maximum speed of each action dimension.
        home: The pose [A] in which a trial starts.
    """

    embodiment: Embodiment
    limits: Limits
    home: np.ndarray

    def state(self) -> np.ndarray:
        """Read the joints.

        Returns:
            The latest measured state [S].

        Raises:
            UnsafeMotionError: The measurement is stale, or an arm reports a fault.
        """
        ...

    def images(self) -> dict[str, np.ndarray]:
        """Read the cameras.

        Returns:
            The latest uint8 RGB image [height, width, 3] of each camera, by name.

        Raises:
            UnsafeMotionError: An image is stale, frozen or black.
        """
        ...

    def enable(self) -> None:
        """Power the motors at their current position. No motion command is sent before this call.

        Raises:
            RobotError: An arm has a fault, is outside its range, or is in use by another process.
        """
        ...

    def send(self, command: np.ndarray) -> None:
        """Set the joint targets, without waiting for the motion.

        Args:
            command: Absolute positions [A] that have passed the guards.

        Raises:
            UnsafeMotionError: The arm is not enabled, or the command is invalid or could not be sent.
        """
        ...

    def hold(self) -> None:
        """Stop every arm in place, and keep the gripper targets. Never raises. A no-op before `enable`."""
        ...

    def release(self) -> None:
        """Power the motors off, which lets the arm fall. Only `acot robot park` calls this."""
        ...
