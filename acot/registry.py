"""Named implementations that are imported on first use, and that other packages can extend.

A target is a "MODULE:ATTRIBUTE" string. Importing one runs code, so a target must come from the user or from
an installed package. A name that was read from a checkpoint or a dataset must pass `is_trusted` first.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from functools import cached_property
from importlib.machinery import PathFinder
from importlib.util import find_spec
from inspect import isabstract
from pathlib import Path
from pkgutil import resolve_name
from traceback import walk_tb
from typing import Any, Generic, NamedTuple, TypeVar

from acot.errors import AcotError, ConfigError, suggest_choice

PLUGINS_VARIABLE = "ACOT_PLUGINS"  # Comma-separated targets. Worker processes inherit it.

Entry = TypeVar("Entry")

_plugin_packages: set[str] = set()  # The top-level packages of the plugins that this process has loaded


class PluginError(ConfigError):
    """A plugin that cannot be loaded, or that violates its interface."""


class Registration(NamedTuple):
    target: str
    package: str


class Status(NamedTuple):
    """The field names are keys of `acot plugins --json`."""

    target: str
    package: str
    error: str | None


class Interface(NamedTuple):
    """The type of a registry's entries."""

    description: str  # Such as "a function"
    matches: Callable[[Any], bool]

    @classmethod
    def from_base_class(cls, base: type) -> "Interface":
        return cls(
            f"a subclass of {base.__module__}.{base.__name__}",
            lambda entry: isinstance(entry, type) and issubclass(entry, base),
        )


class Registry(Generic[Entry]):
    """Maps names to targets: the built-in ones, then an entry-point group's. A target is its own name."""

    def __init__(
        self, kind: str, group: str, built_in: Mapping[str, str], interface: Interface | None = None
    ) -> None:
        """`kind` is the noun for an entry in error messages, such as "robot"."""
        self.kind, self.group, self.built_in, self.interface = kind, group, built_in, interface

    def __iter__(self) -> Iterator[str]:
        """Built-in names come first, so a search that ends among them scans no packages."""
        yield from self.built_in
        yield from (name for name in self._targets if name not in self.built_in)

    def __contains__(self, name: str) -> bool:
        return name in self.built_in or is_target(name) or name in self._targets

    def is_trusted(self, name: str) -> bool:
        """False for a target that neither the user nor an installed package has named."""
        return (
            not is_target(name)
            or name in list_added_plugins()
            or any(entry.target == name for entries in self._targets.values() for entry in entries)
        )

    def get_target(self, name: str) -> str:
        """The import string, which can be sent to a worker process. Nothing is imported."""
        if name not in self:
            raise ConfigError(f"Unknown {self.kind} '{name}'. {suggest_choice(name, self)}")
        if name in self.built_in or is_target(name):
            return self.built_in.get(name, name)
        return self.get_registration(name).target

    def get_registration(self, name: str) -> Registration:
        """Raises if several packages register `name`. `get_target` then still resolves a built-in name."""
        registration, *duplicates = self._targets[name]
        if duplicates:
            sources = " and ".join(f"by {package} as {target}" for target, package in self._targets[name])
            raise PluginError(
                f"The {self.kind} '{name}' is registered more than once in {self.group}: {sources}. "
                "Uninstall or rename a plugin, or select it as MODULE:ATTRIBUTE."
            )
        return registration

    def load(self, name: str) -> Entry:
        target = self.get_target(name)
        if name in self.built_in:
            return import_target(target)
        entry = load_plugin(target, self.describe_entry(name))
        if self.interface and not self.interface.matches(entry):
            raise PluginError(
                f"{self.describe_entry(name)} must be {self.interface.description}, got {entry!r:.80}."
            )
        if isabstract(entry):
            methods = ", ".join(sorted(entry.__abstractmethods__))
            raise PluginError(f"{self.describe_entry(name)} must define {methods}.")
        return entry

    def get_status(self, name: str) -> Status:
        """Import an installed plugin to find its error. Built-in entries are not imported."""
        target, package = self._targets[name][0]
        try:
            self.get_registration(name)
            if name not in self.built_in:
                self.load(name)
        except PluginError as error:
            return Status(target, package, str(error))
        return Status(target, package, None)

    def describe_entry(self, name: str) -> str:
        """The subject of an error message, with the plugin's target and package."""
        if name in self.built_in or is_target(name):
            return f"The {self.kind} '{name}'"
        target, package = self.get_registration(name)
        return f"The {self.kind} '{name}' ({target}, from the package {package})"

    @cached_property
    def _targets(self) -> dict[str, list[Registration]]:
        """Not evaluated for built-in names, since scanning the installed packages slows startup."""
        from importlib.metadata import entry_points

        targets = {name: [Registration(target, "acot")] for name, target in self.built_in.items()}
        for entry_point in entry_points(group=self.group):
            assert entry_point.dist
            target = entry_point.value.partition("[")[0].replace(" ", "")  # Extras may follow in brackets.
            registrations = targets.setdefault(entry_point.name, [])
            if all(registration.target != target for registration in registrations):
                registrations.append(Registration(target, entry_point.dist.name))
        return targets


def is_target(name: str) -> bool:
    """Whether `name` has the form MODULE:ATTRIBUTE."""
    module, _, attribute = name.partition(":")
    return all(map(str.isidentifier, f"{module}.{attribute}".split(".")))


def import_target(target: str) -> Any:
    """Import MODULE:ATTRIBUTE. A module that is not installed is searched for in the working directory."""
    package = _get_package_name(target)
    if not (package in sys.modules or find_spec(package)) and PathFinder.find_spec(
        package, [str(Path.cwd())]
    ):
        sys.path.append(str(Path.cwd()))  # Last, so that its files cannot shadow an installed module
    return resolve_name(target)


def load_plugin(target: str, description: str) -> Any:
    """Import third-party code. Any failure is a PluginError that starts with `description`."""
    if (package := _get_package_name(target)) != "acot":
        _plugin_packages.add(package)
    try:
        with redirect_stdout(sys.stderr):  # With --json, standard output holds only the result.
            return import_target(target)
    except (Exception, SystemExit) as error:
        module = target.partition(":")[0]
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            cause = f"the module {module} is neither installed nor in the working directory."
            cause += " Write its name without .py." if module.endswith(".py") else ""
        else:
            cause = describe_exception(error)
        raise PluginError(f"{description} cannot be loaded: {cause}") from error


def locate_plugin_error(error: BaseException) -> str:
    """The innermost line of the traceback that belongs to a plugin, or "" if there is none."""
    location = ""
    for frame, line_number in walk_tb(error.__traceback__):
        if (package := _get_package_name(frame.f_globals.get("__name__", ""))) in _plugin_packages:
            location = f"the plugin {package} ({frame.f_code.co_filename}, line {line_number})"
    return location


def describe_exception(error: BaseException) -> str:
    """One sentence that replaces the traceback of a plugin's exception."""
    if isinstance(error, AcotError):
        return str(error)
    location = locate_plugin_error(error)
    return f"{type(error).__name__}: {str(error).rstrip('.'):.300}{location and f', in {location}'}."


def _get_package_name(target: str) -> str:
    return target.partition(":")[0].partition(".")[0]


def add_plugin(target: str) -> None:
    """Use a backbone or a dataset format without installing it, in this process and in its workers.

    Checkpoints may then name the backbone, and the format is tried first. This is the option `--plugin`.

    Args:
        target: `MODULE:ATTRIBUTE`, where the module is installed or in the working directory.

    Raises:
        ConfigError: `target` cannot be imported.
    """
    if not is_target(target) or target.startswith("__main__:"):
        raise PluginError(
            "A plugin must be MODULE:ATTRIBUTE, with a module that worker processes can import, such as "
            f"my_format:Reader for my_format.py, got '{target}'."
        )
    load_plugin(target, f"The plugin '{target}'")
    os.environ[PLUGINS_VARIABLE] = ",".join(dict.fromkeys([*list_added_plugins(), target]))


def list_added_plugins() -> list[str]:
    return os.environ.get(PLUGINS_VARIABLE, "").replace(",", " ").split()
