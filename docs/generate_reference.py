"""Write the command and settings references from the CLI's help and the config fields' docstrings."""

import json
from collections.abc import Iterable, Iterator
from enum import EnumMeta
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import griffe
import typer
from pydantic import BaseModel
from pydantic.dataclasses import dataclass

from acot.ablation.config import AblateConfig
from acot.action_space import ActionSpace
from acot.backbones import BACKBONES
from acot.cameras.config import CameraConfig
from acot.config import AugmentConfig, DataConfig, ModelConfig, TrainConfig
from acot.robots.geometry import KinematicsConfig, WorkspaceConfig
from acot.robots.lerobot_profile import LeRobotArmConfig, LeRobotProfile
from acot.robots.piper import PiperArmConfig, PiperProfile
from acot.robots.so101 import So101ArmConfig, So101Profile
from acot_cli.main import app

DOCS = Path(__file__).parent
SOURCE = griffe.load("acot", search_paths=[DOCS.parent])
PROFILE_TABLES = {
    "Piper": PiperProfile,
    "Piper `[[arms]]`": PiperArmConfig,
    "SO-101": So101Profile,
    "SO-101 `[[arms]]`": So101ArmConfig,
    "LeRobot": LeRobotProfile,
    "LeRobot `[[arms]]`": LeRobotArmConfig,
    "`[cameras.NAME]`": CameraConfig,
    "`[kinematics]`": KinematicsConfig,
    "`[workspace]`": WorkspaceConfig,
}


def format_table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.replace("\b", "").split()).replace("|", r"\|") for cell in row] for row in lines)
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def format_value(value: Any) -> str:
    is_omitted = value is None or isinstance(value, BaseModel)  # A nested table has its own section.
    return "" if is_omitted else f"`{json.dumps(value, default=str)}`"


def iter_command_sections(name: str, command: Any) -> Iterator[str]:
    if subcommands := getattr(command, "commands", None):
        for subcommand_name, subcommand in subcommands.items():
            yield from iter_command_sections(f"{name} {subcommand_name}", subcommand)
        return
    annotations = get_type_hints(command.callback)
    rows = []
    for parameter in (parameter for parameter in command.params if not parameter.hidden):
        is_option = parameter.param_type_name == "option"
        names = (
            parameter.opts + parameter.secondary_opts
            if is_option
            else [parameter.metavar or parameter.name.upper()]
        )
        has_default = parameter.default is not False and parameter.default not in ([], (), "")
        default = "required" if parameter.required else format_value(parameter.default) if has_default else ""
        if not parameter.help:
            raise ValueError(f"{name}: {names[0]} has no help text.")
        description = append_choices(parameter.help, annotations.get(parameter.name))
        rows.append([", ".join(f"`{spelling}`" for spelling in names), default, description])
    yield f"## {name}\n\n{command.help}\n\n{format_table(['Argument', 'Default', 'Meaning'], rows)}"


def get_field_docstring(model: type[BaseModel], name: str) -> str:
    """From the nearest class that documents the field, since a subclass may change only its default."""
    for base in model.__mro__:
        if base.__module__.startswith("acot."):
            member = SOURCE[f"{base.__module__.removeprefix('acot.')}.{base.__name__}"].members.get(name)
            if member and member.docstring:
                return member.docstring.value
    raise ValueError(f"{model.__name__}.{name} has no docstring.")


def iter_choices(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif isinstance(annotation, EnumMeta):
        yield from (member.value for member in annotation.__members__.values())
    else:
        for argument in get_args(annotation):
            yield from iter_choices(argument)


def append_choices(description: str, annotation: Any) -> str:
    """Append the valid values of a `Literal` or enum `annotation`, unless `description` has them."""
    choices = list(dict.fromkeys(iter_choices(annotation)))
    if len(choices) < 2 or all(str(choice) in description for choice in choices):
        return description
    return f"{description} Values: {', '.join(map(format_value, choices))}."


def format_settings_table(model: type[BaseModel]) -> str:
    rows = []
    for name, field in model.__pydantic_fields__.items():
        is_profile_path = model in PROFILE_TABLES.values() and name == "file"
        if is_profile_path or (model, name) == (LeRobotArmConfig, "port"):  # Set by the loader
            continue
        default = (
            "required" if field.is_required() else format_value(field.get_default(call_default_factory=True))
        )
        for backbone in BACKBONES.built_in if model is ModelConfig else ():
            if name in (defaults := BACKBONES.load(backbone).defaults):
                default += f"{'; ' * bool(default)}{backbone}: {format_value(defaults[name])}"
        description = append_choices(get_field_docstring(model, name), field.annotation)
        rows.append([f"`{field.alias or name}`", default, description])
    return format_table(["Key", "Default", "Meaning"], rows)


def write_page(name: str, title: str, sections: Iterable[str]) -> None:
    heading = f"<!-- Generated by `make docs`. Edit the source instead. -->\n# {title}"
    (DOCS / "reference" / name).write_text("\n\n".join([heading, *sections]) + "\n", encoding="utf-8")


def main() -> None:
    write_page("commands.md", "Commands", iter_command_sections("acot", typer.main.get_command(app)))
    tables = {
        "data": DataConfig,
        "data.action_space": dataclass(ActionSpace, frozen=True),
        "model": ModelConfig,
        "augment": AugmentConfig,
        "train": TrainConfig,
        "ablate": AblateConfig,
    }
    sections = [f"## `[{name}]`\n\n{format_settings_table(model)}" for name, model in tables.items()]
    sections.append("## Robot profiles")
    sections += [f"### {name}\n\n{format_settings_table(model)}" for name, model in PROFILE_TABLES.items()]
    write_page("settings.md", "Settings", sections)


if __name__ == "__main__":
    main()
