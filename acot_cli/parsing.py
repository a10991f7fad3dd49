"""Rejects repeated options, since the parser would silently use only the last value."""

import warnings
from collections import Counter
from typing import Any

import typer
from typer.core import TyperCommand


class StrictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        parameter: Any
        for parameter, count in Counter(occurrences).items():
            # Repeating a flag loses nothing, unless it has a --no- form.
            if count > 1 and not parameter.multiple and (parameter.secondary_opts or not parameter.is_flag):
                names = " / ".join(parameter.opts + parameter.secondary_opts)
                ctx.fail(f"{names} was passed {count} times, but takes one value. Pass it once.")
        return super().parse_args(ctx, args)


def install_strict_parsing(app: typer.Typer) -> None:
    """Use `StrictCommand` for every command registered so far, including those in subgroups."""
    for command in app.registered_commands:
        command.cls = StrictCommand
    for group in app.registered_groups:
        assert group.typer_instance
        install_strict_parsing(group.typer_instance)


def warn_on_repeated_keys(assignments: list[str] | None) -> list[str] | None:
    """The callback of --set. The last value of a key applies, so a script can override its defaults."""
    values: dict[str, str] = {}
    for assignment in assignments or ():
        key, _, value = map(str.strip, assignment.partition("="))
        if values.get(key, value) != value:
            warnings.warn(f"--set {key}={value} replaces the earlier {key}={values[key]}.", stacklevel=1)
        values[key] = value
    return assignments
