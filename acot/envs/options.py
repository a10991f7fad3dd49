"""Suite options: the keyword arguments of a suite's constructor, and their command-line form."""

import ast
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from acot.errors import ConfigError, suggest_choice

DEDICATED_FLAGS = {"instruction": "--instruction", "expert": "--expert"}


def parse_suite_options(
    assignments: Sequence[str] | None, instruction: str | None = None, expert: str | None = None
) -> dict[str, Any]:
    """Parse KEY=VALUE strings. A value is a JSON or Python literal, or otherwise a string."""
    provided = {"instruction": instruction, "expert": expert}
    options: dict[str, Any] = {key: value for key, value in provided.items() if value is not None}
    for assignment in assignments or ():
        key, separator, text = map(str.strip, assignment.partition("="))
        if not (separator and key.isidentifier()):
            raise ConfigError(
                f"--suite-option must be KEY=VALUE, such as max_episode_steps=200, got '{assignment}'."
            )
        if key in options:
            raise ConfigError(f"The suite option '{key}' is set twice. Pass it once.")
        options[key] = _parse_value(text)
    return options


def format_suite_options(options: Mapping[str, Any]) -> list[str]:
    """The command-line arguments that `parse_suite_options` converts to `options`."""
    arguments = []
    for key, value in options.items():
        if key in DEDICATED_FLAGS:
            arguments += [DEDICATED_FLAGS[key], value]
        else:
            is_bare_string = isinstance(value, str) and _parse_value(value.strip()) == value
            arguments += ["--suite-option", f"{key}={value if is_bare_string else json.dumps(value)}"]
    return arguments


def validate_suite_options(suite: str, constructor: Callable[..., Any], options: Mapping[str, Any]) -> None:
    """Raise for an option that `constructor` has no parameter for."""
    parameters = list(inspect.signature(constructor).parameters.values())
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        return
    names = [parameter.name for parameter in parameters[2:]]  # After the name and the step limits
    for key in options:
        if key == "instruction" and key not in names:
            raise ConfigError(
                f"The suite '{suite}' does not take --instruction, because its tasks have their own. "
                "Select them with --tasks, or with --task when recording."
            )
        if key not in names:
            flag = DEDICATED_FLAGS.get(key, f"--suite-option {key}")
            hint = suggest_choice(key, names) if names and key not in DEDICATED_FLAGS else "Remove it."
            raise ConfigError(f"The suite '{suite}' does not take {flag}. {hint}")


def _parse_value(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):  # Both, so that neither false nor False is a truthy string
        with suppress(ValueError, SyntaxError, TypeError):
            return parse(text)
    return text
