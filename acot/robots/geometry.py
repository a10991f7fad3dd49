"""The `[kinematics]` and `[workspace]` tables of a profile. Lengths are in meters."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from acot.action_space import validate_degrees
from acot.config.fields import ConfigPath, ConfigSection, Name, Names, Number

MAX_COORDINATE_METERS = 10
MAX_KEEP_OUT_COUNT = 32
BOX_FORM = "[[x_min, y_min, z_min], [x_max, y_max, z_max]]"


def _validate_meters(value: float) -> float:
    if abs(value) > MAX_COORDINATE_METERS:
        raise ValueError(f"{value:g} exceeds {MAX_COORDINATE_METERS} m. Write lengths in meters")
    return value


def _validate_box_shape(corners: Any) -> Any:
    if not isinstance(corners, list) or [isinstance(row, list) and len(row) for row in corners] != [3, 3]:
        raise ValueError(f"A box is {BOX_FORM}, and keep_out is a list of boxes")
    return corners


def _validate_box_order(corners: list[list[float]]) -> list[list[float]]:
    if any(low > high for low, high in zip(*corners, strict=True)):
        raise ValueError(f"A minimum exceeds its maximum. A box is {BOX_FORM}")
    return corners


Meters = Annotated[Number, AfterValidator(_validate_meters)]
Degrees = Annotated[list[Number], AfterValidator(validate_degrees)]
Position = Annotated[list[Meters], Field(min_length=3, max_length=3)]
Box = Annotated[list[list[Meters]], BeforeValidator(_validate_box_shape), AfterValidator(_validate_box_order)]


class KinematicsConfig(ConfigSection):
    """The `[kinematics]` table, which describes one arm."""

    model: ConfigPath | None = None
    """An MJCF or URDF file, relative to the profile; the Piper has a built-in one."""
    end_effector: Name | None = None
    """The model's link or site that end-effector poses refer to."""
    joints: Names | None = None
    """The model's name for each joint, without the gripper; by default the robot's names, without `.pos`."""
    signs: list[Literal[1, -1]] | None = None
    """For each joint, -1 if it turns the opposite way in the model, or else 1."""
    offsets: Degrees | None = None
    """For each joint, the model's angle in degrees when the robot reports zero."""
    gripper_box: Box | None = None
    """A box in the end effector's frame, for a gripper, tool or camera that the model lacks."""


class WorkspaceConfig(ConfigSection):
    """The `[workspace]` table. A box is `[[x_min, y_min, z_min], [x_max, y_max, z_max]]`, in meters."""

    min_height: Meters | None = None
    """The height that the gripper stays above; by default that of the arm's base."""
    bounds: Box | None = None
    """The box that the gripper stays inside."""
    keep_out: Annotated[list[Box], Field(max_length=MAX_KEEP_OUT_COUNT)] = Field([])
    """The boxes that the gripper stays out of."""
