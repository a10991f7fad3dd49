"""Errors that users can fix, and helpers for their messages."""

import difflib
from collections.abc import Iterable, Sequence
from importlib import import_module
from types import ModuleType

# Defined here because simulator workers import the safety guards, but cannot import `acot.compatibility`.
HOME_HINT = (
    "Put the arm in the pose where the demonstrations start, and set home in the profile to the pose that "
    "`acot robot check` prints."
)


class AcotError(Exception):
    """Invalid input. The message names the file or parameter, its value and the fix."""


class ConfigError(AcotError):
    """An invalid config, robot profile or option."""


class DatasetError(AcotError):
    """A dataset that is missing, corrupt or unusable."""


class CheckpointError(AcotError):
    """A checkpoint or run directory that is missing, corrupt or incompatible."""


class RobotError(AcotError):
    """An arm or a camera that is unavailable, or that reported a fault."""


def suggest_choice(value: str, choices: Iterable[str]) -> str:
    """A sentence with the choice nearest to a mistyped `value`, or with all of them."""
    choices = list(choices)
    nearest = difflib.get_close_matches(value, choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."


def format_truncated_list(names: Sequence[str]) -> str:
    """The first three names, and the count of the others."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or raise with the command that installs its extra."""
    try:
        return import_module(module)
    except ImportError as error:
        hint = f'In acot\'s checkout, run: pip install ".[{extra}]"'
        raise AcotError(f"{purpose} requires an optional dependency ({error}). {hint}") from None
