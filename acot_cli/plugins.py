"""acot plugins and acot check-plugin"""

import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer

from acot_cli.options import SuiteOptions
from acot_cli.output import JsonFlag, print_result
from acot_cli.robot import YesFlag, format_park_hint
from acot_cli.terminal import confirm_action

logger = logging.getLogger(__name__)


def list_plugins(as_json: JsonFlag = False) -> None:
    """List the built-in and installed plugins.

    Each installed plugin is imported, and the error of a broken one is shown.
    """
    from acot.backbones import BACKBONES
    from acot.cameras.camera import CAMERAS
    from acot.data.convert import WRITERS
    from acot.data.formats.registry import DATASET_FORMATS
    from acot.envs.registry import SUITES
    from acot.robots.profile import ROBOTS

    result, lines = {}, []
    for registry in (ROBOTS, CAMERAS, SUITES, DATASET_FORMATS, WRITERS, BACKBONES):
        statuses = {name: registry.get_status(name) for name in registry}
        result[registry.group.removeprefix("acot.")] = {
            name: status._asdict() for name, status in statuses.items()
        }
        lines += [registry.group, f"  built in: {', '.join(registry.built_in)}"]
        for name, (target, package, error) in statuses.items():
            if error or name not in registry.built_in:
                lines.append(f"  {name}: {f'BROKEN. {error}' if error else f'{target} ({package})'}")
    print_result(result, "\n".join(lines), as_json)


def check_plugin(
    kind: Annotated[
        Literal["robot", "camera", "env", "format", "backbone"],
        typer.Argument(metavar="KIND", help="The kind of plugin: robot, camera, env, format or backbone."),
    ],
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="The plugin's name or MODULE:ATTRIBUTE. For a robot or camera, a profile that uses it.",
        ),
    ],
    data_path: Annotated[
        Path | None, typer.Option("--data", help="For a format, a dataset in that format.")
    ] = None,
    move: Annotated[
        bool,
        typer.Option(
            "--move",
            help="For a robot, also enable the motors, and move each joint by 8 degrees and "
            "the gripper by a quarter of its range.",
        ),
    ] = False,
    suite_options: SuiteOptions = None,
    instruction: Annotated[str | None, typer.Option(help="For the env gym:ID, the instruction.")] = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Run the conformance test of a plugin."""
    from acot import conformance
    from acot.envs.options import parse_suite_options
    from acot.errors import ConfigError

    for option, value, required_kind in (
        ("--data", data_path, "format"),
        ("--move", move, "robot"),
        ("--suite-option", suite_options, "env"),
        ("--instruction", instruction, "env"),
    ):
        if value and kind != required_kind:
            raise ConfigError(f"{option} applies only to KIND '{required_kind}', got '{kind}'.")
    with redirect_stdout(sys.stderr):  # The plugin may print.
        if kind == "robot":
            question = "The arm will power on, and move each joint and the gripper. Is its workspace clear?"
            confirm_action(question, yes or not move)
            checks = conformance.check_robot(name, move=move)
            logger.info("%s", format_park_hint(name) if move else "Motion was not tested. Add --move.")
        elif kind == "camera":
            checks = conformance.check_cameras(name)
        elif kind == "env":
            checks = conformance.check_suite(name, **parse_suite_options(suite_options, instruction))
        elif kind == "backbone":
            checks = conformance.check_backbone(name)
        elif data_path:
            checks = conformance.check_dataset_format(name, data_path)
        else:
            raise ConfigError("KIND 'format' requires --data, the path of a dataset in that format.")
    print_result({"passed": checks}, "\n".join(f"Passed: {check}" for check in checks), as_json)
