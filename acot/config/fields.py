"""Validated field types, shared by training configs and robot profiles."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt

MAX_SMALL_COUNT = 1000
PATH_HINT = "Write paths with / or in 'single quotes'."


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):  # pydantic would read `steps = true` as 1.
        raise ValueError("Input should be a number")
    return value


def _validate_path(value: Any) -> Any:
    if value == "":  # Path("") is the current directory.
        raise ValueError("Input should name a file or directory")
    if isinstance(value, str) and any(char < " " for char in value):  # TOML reads "data\train" with a tab.
        raise ValueError(f"The path contains a control character. {PATH_HINT.rstrip('.')}")
    return value


Integer = Annotated[int, BeforeValidator(_reject_boolean)]
Number = Annotated[float, BeforeValidator(_reject_boolean)]
Count = Annotated[Integer, Field(ge=1)]
Size = Annotated[Integer, Field(ge=1, le=65_536)]
SmallCount = Annotated[Integer, Field(ge=1, le=MAX_SMALL_COUNT)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
PositiveFloat = Annotated[Number, Field(gt=0)]
NonNegativeFloat = Annotated[Number, Field(ge=0)]
ConfigPath = Annotated[Path, BeforeValidator(_validate_path)]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], Field(min_length=1)]
IndexOrName = StrictInt | str  # Selects an episode or a dimension
Dimensions = Annotated[list[IndexOrName], Field(min_length=1)]
ColorOrder = Annotated[Literal["rgb", "bgr"], BeforeValidator(lambda value: str(value).lower())]
RotationDegrees = Annotated[Literal[0, 90, 180, 270, -90], BeforeValidator(_reject_boolean)]


class ConfigSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
