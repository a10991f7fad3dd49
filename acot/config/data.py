"""The [data] table."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    StrictBool,
    StrictInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from acot.action_space import ActionSpace
from acot.config.fields import (
    MAX_SMALL_COUNT,
    ColorOrder,
    ConfigPath,
    ConfigSection,
    Dimensions,
    Fraction,
    IndexOrName,
    Name,
    Names,
    PositiveFloat,
    RotationDegrees,
)
from acot.errors import ConfigError, suggest_choice

ALL_SPLITS = "all"


def _validate_action_space(table: Any, validate: ValidatorFunctionWrapHandler) -> ActionSpace:
    """Name the invalid key, which the messages of configs and profiles omit inside a nested table."""
    try:
        space: ActionSpace = validate(table)
        return space
    except ValidationError as error:
        details = error.errors()[-1]
    if details["type"] == "dataclass_type":
        raise ValueError("it must be a table, with type and the keys of that type")
    if not details["loc"]:
        raise ValueError(details["msg"].removeprefix("Value error, "))
    key = str(details["loc"][0])
    if key not in (keys := [field.name for field in fields(ActionSpace)]):
        raise ValueError(f"unknown key '{key}'. {suggest_choice(key, keys).rstrip('.')}")
    raise ValueError(f"{key} = {table[key]!r}: {details['msg']}" if key in table else f"{key} is missing")


def _split_selectors(value: Any) -> Any:
    """Accept 3, "0-9,12" and "[a.h5,b.h5]", which is what --set receives after a shell removes the quotes."""
    if isinstance(value, str):
        return [key for part in value.strip("[] ").split(",") if (key := part.strip(" \"'"))]
    return [value] if isinstance(value, int) else value


ActionSpaceTable = Annotated[ActionSpace, WrapValidator(_validate_action_space)]
EpisodeSelectors = Annotated[list[IndexOrName], BeforeValidator(_split_selectors)]
FrameOffset = Annotated[StrictInt, Field(ge=-MAX_SMALL_COUNT, le=MAX_SMALL_COUNT)]


class DatasetConfig(ConfigSection):
    """The location of one dataset, and metadata that its files lack or that replaces theirs."""

    path: ConfigPath | None = None
    """The dataset's path, or `hf://owner/name`; required unless `mix` is set."""
    instruction: str | None = None
    """One language instruction for all episodes, which replaces the stored instructions."""
    instructions: ConfigPath | dict[str, str] | None = None
    """Per-episode instructions that override `instruction`: a table such as `{ 3 = "wave" }`, or a CSV file
    with the columns `episode` and `instruction`."""
    instruction_map: dict[str, Name] = {}
    """Replacements for whole stored instructions, such as `{ "grab cube" = "pick the cube" }`."""
    segments: bool = True
    """Use per-subtask instructions (AgiBot's segments, LeRobot's `language_persistent`), not the task's."""
    robot: Name | None = None
    """The robot's name; in a mix, datasets with different names are co-trained as different embodiments."""
    fps: PositiveFloat | None = None
    """The frame rate in Hz; ROS 2 bags are resampled to it, and other formats only relabeled."""
    cameras: Names | Annotated[dict[Name, str], Field(min_length=1)] | None = None
    """The cameras to use, in order; a table such as `{ front = "cam_high" }` also renames them."""
    color_order: ColorOrder | dict[str, ColorOrder] | None = None
    """The stored channel order, `"rgb"` or `"bgr"`, or a table by camera, unless a file declares it."""
    color_order_scope: Literal["ambiguous", "default", "all"] | None = None
    """The episodes that `color_order` applies to: `"ambiguous"` ones (compressed ALOHA files; the default if
    any exist), those with a `"default"` order, or `"all"`."""
    rotate: RotationDegrees | dict[str, RotationDegrees] | None = None
    """Counterclockwise image rotation in degrees, or a table by camera, which replaces the format's rotation
    and a video's display rotation."""
    camera_lag: dict[str, FrameOffset] = {}
    """The frames by which each camera lags the state: with `{ wrist = 3 }`, frame t uses the stored image
    t + 3, and the last 3 frames are dropped."""
    state: Names | None = None
    """The columns, or a bag's topics, that are concatenated into the state, in order."""
    action: Names | None = None
    """The columns, or a bag's topics, that are concatenated into the action, in order."""
    state_dims: Dimensions | None = None
    """The state dimensions to use, in order, as names, indices and inclusive ranges such as `"0-5"`."""
    action_dims: Dimensions | None = None
    """The action dimensions to use, in order, as names, indices and inclusive ranges such as `"0-5"`."""
    state_names: Names | None = None
    """Names for the selected state dimensions."""
    action_names: Names | None = None
    """Names for the selected action dimensions; a state dimension of the same name measures that action."""
    action_space: ActionSpaceTable | None = None
    """The table that declares what the actions and the state mean, which an arm needs unless both are joint
    positions."""
    action_shift: FrameOffset = 0
    """Frame t uses the stored action t + `action_shift`, and frames without one are dropped; 1 corrects
    actions that equal the state."""
    trim_idle: bool = False
    """Drop the frames of idle starts, pauses and ends."""
    split: Name | None = None
    """The robomimic mask or RLDS split to read; `"all"` reads every episode."""
    episodes: Annotated[EpisodeSelectors, Field(min_length=1)] | None = None
    """The only episodes to use besides `validation_episodes`, by ID, inclusive range or name, such as
    `[3, "10-19", "episode_7.hdf5"]`."""
    exclude: EpisodeSelectors = []
    """Episodes to exclude, written as in `episodes`, even if another setting lists them."""
    validation_episodes: Annotated[EpisodeSelectors, Field(min_length=1)] | None = None
    """The validation split, written as in `episodes`, which replaces `held_out` and a validation mask."""
    success: dict[Annotated[str, BeforeValidator(str)], StrictBool] = {}
    """Success labels that replace the stored ones, such as `{ "0-49" = true, 3 = false }`, where the
    narrowest entry wins."""
    keep_failed: bool = False
    """Include failed episodes, and policy rollouts without a success label."""

    @property
    def camera_sources(self) -> dict[str, str]:
        """Maps the policy's name of each camera in `cameras` to its stored name."""
        return self.cameras if isinstance(self.cameras, dict) else {name: name for name in self.cameras or ()}

    def reset_keys(self, keys: Iterable[str]) -> "DatasetConfig":
        """A copy in which the settings `keys` have their defaults."""
        return self.model_copy(update={key: DatasetConfig.model_fields[key].get_default() for key in keys})

    def has_rotation(self, stored_camera: str) -> bool:
        """Whether `rotate` covers the camera with this stored name, and so replaces the format's rotation."""
        if not isinstance(self.rotate, dict):
            return self.rotate is not None
        return any(self.camera_sources.get(name, name) == stored_camera for name in self.rotate)


class MixedDatasetConfig(DatasetConfig):
    """One [[data.mix]] table."""

    path: ConfigPath
    """The dataset's path, or `hf://owner/name`."""
    weight: Annotated[PositiveFloat, Field(le=1e9)] | None = None
    """The dataset's relative sampling weight; without weights, every frame is equally likely."""


class DataConfig(DatasetConfig):
    """The training data and its preprocessing."""

    mix: list[MixedDatasetConfig] = []
    """Several datasets instead of `path`, each a `[[data.mix]]` table that inherits from `[data]`."""
    relative: bool | list[IndexOrName] = True
    """The action dimensions that are learned as offsets from the state: `true` for those of kind `position`,
    `false` for none, or a list of names, indices and ranges such as `["0-5"]`; fine-tuning inherits it."""
    normalization: Literal["mean_std", "quantile"] = "mean_std"
    """`"mean_std"` standardizes, and `"quantile"` maps the 1st and 99th percentiles to -1 and 1; fine-tuning
    inherits it."""
    bounded: bool = True
    """Give normalization scales a lower bound and clip the state, where `false` normalizes as openpi does;
    fine-tuning inherits it."""
    unwrap_rotations: bool = True
    """Make wrapping angles, quaternions and rotation vectors continuous."""
    repair_outliers: bool = True
    """Replace corrupt state and action values in training, each with a warning."""
    sample: Literal["frames", "subtasks"] = "frames"
    """`"subtasks"` trains only on annotated segments, from their start to their success, truncates a "reset",
    "return" or "default" segment of over 91 frames to 46, and uses an episode without segments whole."""
    held_out: Fraction = 0.1
    """The fraction of episodes in the validation split (at least 1, at most 100, never all; 0 for none),
    unless the dataset has `validation_episodes` or a validation mask."""
    cache: ConfigPath | None = None
    """The directory for decoded images, which is safe to delete between runs; by default `$ACOT_CACHE` or the
    user's cache directory."""

    @model_validator(mode="after")
    def _validate_mix(self) -> "DataConfig":
        if self.mix and self.path:
            raise ValueError("set either data.path or [[data.mix]] tables, not both")
        if len({dataset.weight is None for dataset in self.mix}) > 1:
            raise ValueError("set weight in every [[data.mix]] table or in none")
        return self

    def list_dataset_configs(self) -> list[DatasetConfig]:
        """One config per dataset. A [[data.mix]] table inherits its unset keys from [data]."""
        keys = set(DatasetConfig.model_fields)
        inherited = self.model_dump(include=keys, exclude_unset=True)
        return [
            DatasetConfig(**inherited | dataset.model_dump(include=keys, exclude_unset=True))
            for dataset in list[DatasetConfig](self.mix) or [self]
        ]

    def get_dataset_config(self, path: Path) -> DatasetConfig:
        """The config of the dataset at `path`, or the settings under [data] if no dataset has that path."""
        matches = (config for config in self.list_dataset_configs() if config.path in (path, path.resolve()))
        default = self.model_copy(update={"mix": []}).list_dataset_configs()[0]
        return next(matches, default.model_copy(update={"path": self.mix[0].path}) if self.mix else default)


def find_dimensions(setting: str, selectors: Sequence[int | str], names: Sequence[str]) -> list[int]:
    """Resolve names, 0-based indices and inclusive ranges such as "0-5" to indices into `names`.

    `setting` is the config key or option that error messages name.
    """
    indices: list[int] = []
    for selector in selectors:
        if selector in names:
            indices.append(names.index(selector))
        elif not (bounds := re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", str(selector))):
            hint = suggest_choice(str(selector), names)
            raise ConfigError(f"{setting}: unknown dimension '{selector}'. {hint}")
        elif (first := int(bounds[1])) <= (last := int(bounds[2] or first)) < len(names):
            indices += range(first, last + 1)
        else:
            raise ConfigError(f"{setting}: '{selector}' is not within 0-{len(names) - 1}, the valid indices.")
    if duplicates := [names[index] for index, count in Counter(indices).items() if count > 1]:
        raise ConfigError(f"{setting}: '{duplicates[0]}' is listed twice.")
    return indices
