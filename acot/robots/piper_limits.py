"""Reads a Piper's limits from its controller. They differ by model, firmware and gripper."""

import struct
import warnings
from functools import partial

import numpy as np

from acot.kinematics import piper as kinematics
from acot.robots.piper_bus import GRIPPER_PARAMETERS_ID, JOINT_LIMITS_ID, PiperBus

QUERY_ANGLE_LIMITS, QUERY_GRIPPER = 1, 4
MAX_ANGLE_DEGREES = 360.0
STANDARD_OPENING_MM, WIDE_OPENING_MM = 70, 100


def read_travel(bus: PiperBus, port: str, configured_opening: int | None) -> np.ndarray:
    """The minimum and maximum pose [2, 7], in degrees and millimeters. The queries move nothing."""
    joint_limits = _read_joint_limits(bus)
    if joint_limits is None:
        # The fallback is safe on any model: the controller reports a fault for a target beyond its limits.
        warnings.warn(
            f"{port}: the arm does not report valid joint limits, so the standard Piper's limits apply. "
            "Its firmware must be V1.5-2 or newer.",
            stacklevel=1,
        )
        joint_limits = np.degrees([kinematics.JOINT_LOW, kinematics.JOINT_HIGH]).round(6)
    reported_opening = _read_gripper_opening(bus)
    opening = min(filter(None, (configured_opening, reported_opening)), default=STANDARD_OPENING_MM)
    if configured_opening and reported_opening and configured_opening != reported_opening:
        warnings.warn(
            f"{port}: the arm is configured for a {reported_opening} mm gripper, but gripper_opening is "
            f"{configured_opening}, so it opens to {opening} mm. Correct gripper_opening in the profile, or "
            "the arm's setting with piper_sdk's GripperTeachingPendantParamConfig.",
            stacklevel=1,
        )
    return np.column_stack([joint_limits, [0, opening]])


def _read_joint_limits(bus: PiperBus) -> np.ndarray | None:
    """[2, 6] in degrees, or None if a reply is missing or invalid."""
    limits = []
    for joint_id in range(1, 7):
        send = partial(bus.sdk.SearchMotorMaxAngleSpdAccLimit, joint_id, QUERY_ANGLE_LIMITS)
        if (payload := bus.query_parameter(send, JOINT_LIMITS_ID, bytes([joint_id]))) is None:
            return None
        high, low = (tenths / 10 for tenths in struct.unpack_from(">hh", payload, 1))
        if not -MAX_ANGLE_DEGREES <= low < high <= MAX_ANGLE_DEGREES:
            return None
        limits.append((low, high))
    return np.transpose(limits)


def _read_gripper_opening(bus: PiperBus) -> int | None:
    """In millimeters, or None if the arm has no setting."""
    payload = bus.query_parameter(
        partial(bus.sdk.ArmParamEnquiryAndConfig, QUERY_GRIPPER), GRIPPER_PARAMETERS_ID
    )
    return payload[1] if payload and payload[1] in (STANDARD_OPENING_MM, WIDE_OPENING_MM) else None
