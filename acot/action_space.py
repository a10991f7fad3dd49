"""The declaration of what a dataset's or a policy's action and state values mean."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

import numpy as np

Modality = Literal["state", "action"]
RotationForm = Literal[
    "euler_xyz_extrinsic",
    "euler_xyz_intrinsic",
    "euler_zyx_intrinsic",
    "axis_angle",
    "quaternion_wxyz",
    "quaternion_xyzw",
    "6d_columns",
    "6d_rows",
    "none",
]
# By the first word of a rotation form
ROTATION_VALUE_COUNTS = {"euler": 3, "axis": 3, "quaternion": 4, "6d": 6, "none": 0}
RADIAN_TOLERANCE = 0.005  # Covers a multiple of pi / 4 that is rounded to two decimals


def count_rotation_values(form: RotationForm) -> int:
    return ROTATION_VALUE_COUNTS[form.partition("_")[0]]


def validate_degrees(angles: Sequence[float]) -> Sequence[float]:
    """Reject multiples of pi / 4, because URDF and ROS write these angles in radians."""
    for angle in angles:
        if 0.5 < abs(angle) < 5 and abs(math.remainder(angle, math.pi / 4)) < RADIAN_TOLERANCE:
            raise ValueError(
                f"{angle:g} seems to be in radians. Write {math.degrees(angle):.0f} degrees, or round a "
                f"small angle in degrees to {angle:.1f}"
            )
    return angles


@dataclass(frozen=True)
class ActionSpace:
    """The `[data.action_space]` table. Each arm has its joints or its pose, and then its gripper values."""

    type: Literal[
        "joint_position", "joint_delta", "joint_velocity", "end_effector_pose", "end_effector_delta"
    ]
    """What an action commands; a velocity is per second, and a delta per control step."""
    origin: Literal["command", "state"] | None = None
    """Whether a delta or a velocity applies to the previous `"command"` or to the measured `"state"`;
    required for deltas, and `"command"` by default for velocities."""
    frame: Literal["base", "tool"] | None = None
    """The axes of an end-effector delta, which always rotates about the tool; a pose is in the base frame."""
    rotation: RotationForm | None = None
    """The rotation form that follows x, y and z in an end-effector action; `"none"` keeps the orientation."""
    joint_unit: Literal["rad", "deg", "percent"] | None = None
    """The unit of the joint values in the action and the state, which must equal the arm's."""
    length_unit: Literal["m", "cm", "mm"] | None = None
    """The unit of x, y and z in the action and the state."""
    angle_unit: Literal["rad", "deg"] | None = None
    """The unit of Euler angles and axis-angle vectors in the action and the state."""
    scale: tuple[float, ...] | float | None = None
    """The factor from a delta or a velocity to its unit: one number, or one per value of an arm."""
    clip: float | None = None
    """The maximum magnitude of each value of a delta or a velocity, before `scale` applies."""
    gripper: tuple[float, float] | None = None
    """The action values for the gripper's lower (closed) and upper (open) limit; without them, the gripper
    values must be in the arm's unit."""
    binary_gripper: bool | None = None
    """Move the gripper to whichever of the two `gripper` values is nearer to the action."""
    state: Literal["joint_position", "end_effector_pose"] | None = None
    """What the state measures; required for end-effector actions, and otherwise `"joint_position"`."""
    state_rotation: RotationForm | None = None
    """The rotation form of an end-effector state."""
    state_gripper: tuple[tuple[float, float], ...] | None = None
    """Each gripper value of the state at the lower and the upper limit, such as `[[0, 1]]`; without them, the
    state has one value in the arm's unit, or none."""
    base_position: tuple[float, float, float] | None = None
    """The position of the arm's base in the data's frame, in meters, if it is not the origin."""
    tool_rotation: tuple[float, float, float] | None = None
    """Roll, pitch and yaw in degrees of the data's tool frame in the model's end-effector frame."""

    def __post_init__(self) -> None:
        is_applicable = {
            **dict.fromkeys(("origin", "scale", "clip"), self.is_motion),
            **dict.fromkeys(("frame", "rotation"), self.is_cartesian("action")),
        }
        for key in is_applicable:
            if getattr(self, key) is not None and not is_applicable[key]:
                raise ValueError(f'{key} does not apply to type = "{self.type}"')
        if self.frame == "tool" and not self.is_motion:
            raise ValueError('frame = "tool" applies only to type = "end_effector_delta"')
        if self.state_rotation and self.state != "end_effector_pose":
            raise ValueError('state_rotation applies only to state = "end_effector_pose"')
        if self.scale is not None and not (np.size(self.scale) and np.all(self.scale)):
            raise ValueError(f"scale must be nonzero, got {self.scale}")
        if self.clip is not None and not 0 < self.clip < math.inf:
            raise ValueError(f"clip must be positive, got {self.clip}")
        for key, pairs in (("gripper", [self.gripper]), ("state_gripper", self.state_gripper or ())):
            if any(pair and pair[0] == pair[1] for pair in pairs):
                raise ValueError(f"{key} must have different values for closed and open")
        try:
            validate_degrees(self.tool_rotation or ())
        except ValueError as error:
            raise ValueError(f"in tool_rotation, {error}") from None

    @property
    def is_motion(self) -> bool:
        """Whether an action is a delta or a velocity."""
        return self.type not in ("joint_position", "end_effector_pose")

    @property
    def is_state_comparable(self) -> bool:
        """Whether the state measures the quantity that the actions command."""
        return self.is_cartesian("state") == self.is_cartesian("action")

    def is_cartesian(self, modality: Modality) -> bool:
        return (self.type if modality == "action" else self.state or "").startswith("end_effector")

    def get_rotation_form(self, modality: Modality) -> RotationForm:
        return (self.rotation if modality == "action" else self.state_rotation) or "none"

    def count_pose_values(self, modality: Modality) -> int:
        return 3 + count_rotation_values(self.get_rotation_form(modality))

    def get_declared_values(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {key: value for key, value in values.items() if value is not None}

    def list_conflicts(self, other: "ActionSpace") -> list[str]:
        """Describe each key that both declare with different values, as "KEY is OTHER, not OWN"."""
        values = self.get_declared_values()
        return [
            f"{key} is {value!r}, not {values[key]!r}"
            for key, value in other.get_declared_values().items()
            if values.get(key, value) != value
        ]

    def list_missing_keys(self) -> list[str]:
        """The keys without which the actions cannot be executed."""
        modalities: tuple[Modality, ...] = ("action", "state")
        is_cartesian = [self.is_cartesian(modality) for modality in modalities]
        value_counts = [count_rotation_values(self.get_rotation_form(modality)) for modality in modalities]
        is_required = {
            "origin": self.type.endswith("delta"),
            "frame": self.type == "end_effector_delta",
            "rotation": is_cartesian[0],
            "joint_unit": not is_cartesian[0] or self.state == "joint_position",
            "length_unit": any(is_cartesian),
            "angle_unit": 3 in value_counts,
            "gripper": bool(self.binary_gripper),
            "state": is_cartesian[0],
            "state_rotation": is_cartesian[1],
        }
        return [key for key in is_required if is_required[key] and getattr(self, key) is None]
