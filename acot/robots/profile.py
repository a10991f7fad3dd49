"""The registry of robots, and the lookup and validation of profiles."""

from pathlib import Path
from typing import Any, get_args

from platformdirs import user_config_path
from pydantic import BaseModel, ValidationError

from acot.config.fields import PATH_HINT
from acot.config.loading import read_toml
from acot.errors import ConfigError, suggest_choice
from acot.registry import Interface, PluginError, Registry
from acot.robots.base import Profile
from acot.utils.filesystem import expand_user

ROBOTS = Registry[type[Profile]](
    "robot",
    "acot.robots",
    {
        "agilex": "acot.robots.piper:PiperProfile",
        "so101": "acot.robots.so101:So101Profile",
        "lerobot": "acot.robots.lerobot_profile:LeRobotProfile",
    },
    Interface.from_base_class(Profile),
)
TABLE_HINTS = {
    "arms": "Write [[arms]], in double brackets, above each arm's keys. A profile has one or two arms",
    "cameras": "Write [cameras.NAME] above each camera's keys. A profile has at most 8 cameras",
}


def find_profile(name_or_file: str | Path) -> Profile:
    """Find, read and validate a robot profile.

    Args:
        name_or_file: The path of a TOML file, or a NAME. NAME.toml is searched for in the working directory,
            and then in the user's config directory (~/.config/acot on Linux).

    Returns:
        The profile, to pass to `acot.robots.connect`.

    Raises:
        ConfigError: The file is missing or invalid.
    """
    name = str(name_or_file)
    if name.lower().endswith(".toml") or Path(name).name != name:
        if not expand_user(name).is_file():
            raise ConfigError(f"{name}: no such profile. `acot init {'|'.join(ROBOTS.built_in)}` writes one.")
        return _read_profile(expand_user(name))
    config_directory = user_config_path("acot")
    for file in (Path(f"{name}.toml"), config_directory / f"{name}.toml"):
        if file.is_file():
            return _read_profile(file)
    if name in ROBOTS.built_in:
        hint = f"Run `acot init {name}`, and edit it."
    else:
        hint = f'Create it with robot = "{name}".' if name in ROBOTS else suggest_choice(name, ROBOTS)
    raise ConfigError(
        f"There is no profile {name}.toml in the working directory or in {config_directory}. {hint}"
    )


def _read_profile(file: Path) -> Profile:
    settings = read_toml(file)
    robot = settings.get("robot")
    if not isinstance(robot, str):
        choices = " or ".join(f'robot = "{name}"' for name in ROBOTS)
        raise ConfigError(f"{file}: a robot's profile starts with {choices}. `acot init ROBOT` writes one.")
    if robot not in ROBOTS:
        raise ConfigError(
            f"{file}: there is no driver for the robot '{robot}'. {suggest_choice(robot, ROBOTS)}"
        )
    if "file" in settings:
        raise ConfigError(f"{file}: unknown key 'file'. A profile cannot include another.")
    try:
        profile_class = ROBOTS.load(robot)
    except PluginError as error:
        raise PluginError(f"{file}: {error}") from error
    try:
        profile = profile_class.model_validate(settings | {"file": file})
    except ValidationError as error:
        causes = (
            f"{file}: {_format_validation_error(profile_class, entry)}" for entry in error.errors()[:10]
        )
        raise ConfigError("\n".join(dict.fromkeys(causes))) from None
    if profile.checkpoint is None or "://" in profile.checkpoint:
        return profile
    if not profile.checkpoint.isprintable():  # TOML reads "runs\task" with a tab.
        raise ConfigError(f"{file}: checkpoint = {profile.checkpoint!r}. {PATH_HINT}")
    return profile.model_copy(update={"checkpoint": str(file.parent / expand_user(profile.checkpoint))})


def _find_table_class(annotation: Any) -> type[BaseModel] | None:
    """The model in an annotation such as `Sequence[ArmConfig]` or `WorkspaceConfig | None`."""
    if arguments := get_args(annotation):
        return next(filter(None, map(_find_table_class, arguments)), None)
    return annotation if isinstance(annotation, type) and issubclass(annotation, BaseModel) else None


def _format_validation_error(profile_class: type[Profile], error: Any) -> str:
    location, cause = error["loc"], error["msg"].removeprefix("Value error, ")
    if not location:
        return f"{cause}."
    valid_keys = {"": [key for key in profile_class.model_fields if key != "file"]} | {
        name: list(table_class.model_fields)
        for name, field in profile_class.model_fields.items()
        if (table_class := _find_table_class(field.annotation))
    }
    table = location[0] if location[0] in valid_keys else ""
    if table in TABLE_HINTS and (len(location) == 1 or error["type"] == "model_type"):
        return f"{TABLE_HINTS[table]}."
    if table and len(location) == 1 and error["type"] in ("model_type", "missing"):
        return f"{table} must be a table. Write [{table}] above its keys."
    context, key_index = "", 0
    if table:
        context, key_index = f"[{table}]", 1
        if table in TABLE_HINTS:
            context = f"[[arms]] number {location[1] + 1}" if table == "arms" else f"[cameras.{location[1]}]"
            key_index = 2
        if len(location) == key_index:
            return f"{context}: {cause}."
        context = f" in {context}"
    key, *nested_keys = (part for part in location[key_index:] if isinstance(part, str))
    if error["type"] in ("extra_forbidden", "missing") and nested_keys:  # In an inline table
        return f"{key}{context}: {nested_keys[-1]}: {cause}."
    if error["type"] == "extra_forbidden":
        correct_table = next((name for name, keys in valid_keys.items() if key in keys), None)
        key_locations = {
            "": "above the first table",
            "arms": "under [[arms]]",
            "cameras": "under [cameras.NAME]",
        }
        hint = (
            suggest_choice(key, valid_keys[table])
            if correct_table is None
            else f"It belongs {key_locations.get(correct_table, f'under [{correct_table}]')}."
        )
        if table == "cameras" and isinstance(error["input"], dict):
            hint = 'Put a name with dots in quotes, such as [cameras."observation.images.front"].'
        return f"unknown key '{key}'{context}. {hint}"
    if error["type"] == "missing" and location[-1] == key:
        return f"{key}{context} is missing."
    return f"{key} = {error['input']!r:.80}{context}: {cause}."
