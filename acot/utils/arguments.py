"""Validation of the public API's arguments, so that a wrong type raises an AcotError that names it."""

import os
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any

from acot.errors import AcotError, ConfigError

PathArgument = str | os.PathLike[str]


def validate_type(name: str, value: object, expected_type: Any, description: str) -> None:
    """`description` completes the sentence "`name` must be ..."."""
    if not isinstance(value, expected_type):
        raise ConfigError(f"{name} must be {description}, got {describe_value(value)}.")


def validate_list(name: str, values: Any, item_type: Any, description: str) -> None:
    """A string is rejected, although it is a sequence of strings."""
    is_list = isinstance(values, Sequence) and not isinstance(values, str | bytes)
    if not is_list or not all(isinstance(value, item_type) for value in values):
        raise ConfigError(f"{name} must be a list of {description}, got {describe_value(values)}.")


def parse_integer(name: str, value: Any, minimum: int) -> int:
    """Return a built-in int also for a NumPy integer, which JSON cannot serialize."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ConfigError(f"{name} must be an integer, got {describe_value(value)}.")
    if int(value) < minimum:
        raise ConfigError(f"{name} must be at least {minimum}, got {value}.")
    return int(value)


def parse_path(name: str, value: Any) -> Path:
    """Expand ~, as a shell does for a command's argument."""
    validate_type(name, value, str | os.PathLike, "a string or a path")
    if not (text := os.fsdecode(value)) or "\0" in text:  # Path("") is the working directory.
        raise ConfigError(f"{name} must name a file or directory, got {text!r}.")
    return Path(os.path.expanduser(text))  # noqa: PTH111


def describe_value(value: object) -> str:
    """A short literal for a built-in type, and otherwise the type's name."""
    is_literal = type(value).__module__ == "builtins"
    return reprlib.repr(value) if is_literal else f"an object of type {type(value).__name__}"


@contextmanager
def translate_os_errors() -> Iterator[None]:
    """Raise an AcotError for an OSError, such as that of an unreadable file or a read-only directory."""
    try:
        yield
    except OSError as error:
        raise AcotError(f"{error.filename}: {error.strerror}." if error.filename else str(error)) from error
