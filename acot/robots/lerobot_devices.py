"""Creates LeRobot's robots, teleoperators and cameras from a profile's tables, without connecting them."""

import logging
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import is_dataclass
from difflib import SequenceMatcher
from importlib import import_module
from typing import Any, Literal

from acot.errors import AcotError, ConfigError, import_extra, suggest_choice
from acot.registry import PluginError, load_plugin

DeviceKind = Literal["robot", "teleoperator", "camera"]
PLUGIN_PREFIXES = ("lerobot_robot_", "lerobot_teleoperator_", "lerobot_camera_")
RELEASE_SETTING = "disable_torque_on_disconnect"


def import_lerobot(module: str) -> Any:
    with restore_root_handlers():
        return import_extra(f"lerobot.{module}", "lerobot", 'robot = "lerobot", on Python 3.12 or newer,')


def create_device(kind: Literal["robot", "teleoperator"], table: Mapping[str, Any], description: str) -> Any:
    config = decode_config(kind, table, description)
    _keep_torque_on_disconnect(config)
    with translate_errors(description, ConfigError):
        return getattr(import_lerobot(f"{kind}s"), f"make_{kind}_from_config")(config)


def _keep_torque_on_disconnect(config: Any) -> None:
    if hasattr(config, RELEASE_SETTING):
        setattr(config, RELEASE_SETTING, False)
    for nested_config in filter(is_dataclass, vars(config).values()):
        _keep_torque_on_disconnect(nested_config)


def decode_config(kind: DeviceKind, table: Mapping[str, Any], description: str) -> Any:
    """Decode `table` as LeRobot decodes its command line. `description` names the table in error messages."""
    package = import_lerobot(f"{kind}s")
    base_class = getattr(package, f"{kind.title()}Config")
    if not isinstance(device_type := table.get("type"), str):
        raise ConfigError(f"{description}: type must be the name of a LeRobot {kind}, got {device_type!r}.")
    with translate_errors(description, ConfigError):
        _register_type(package, base_class, device_type, description)
        return import_module("draccus").decode(base_class, dict(table))


def _register_type(package: Any, base_class: Any, device_type: str, description: str) -> None:
    """Import modules until one registers `device_type`. Importing all of them would take seconds."""
    from importlib.metadata import distributions

    # LeRobot's own discovery also imports policy plugins, and only logs an error.
    names = {(distribution.name or "").replace("-", "_") for distribution in distributions()}
    modules = sorted(name for name in names if name.startswith(PLUGIN_PREFIXES))
    modules += [
        module.name
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
        if module.ispkg
    ]
    modules.sort(key=lambda module: -SequenceMatcher(None, device_type, module.split(".")[-1]).ratio())
    import_errors = []
    for module in modules:
        try:
            load_plugin(f"{module}:__name__", f"The package {module}")
        except PluginError as error:
            import_errors.append(str(error))
        if device_type in base_class.get_known_choices():
            return
    hints = [suggest_choice(device_type, sorted(base_class.get_known_choices())), *import_errors]
    raise ConfigError(f"{description}: unknown type '{device_type}'. {' '.join(hints)}")


@contextmanager
def translate_errors(description: str, error_class: type[AcotError]) -> Iterator[None]:
    """Run LeRobot's code, which raises built-in exceptions. It must not be used in a camera's thread."""
    try:
        with restore_root_handlers(), redirect_stdout(sys.stderr):  # Standard output is reserved for --json.
            yield
    except AcotError:
        raise
    except Exception as error:
        # LeRobot's factories wrap the cause in a message that lists the whole config.
        cause = error.__cause__ if str(error).startswith("Error creating ") else error
        message = " ".join(str(cause).split()).rstrip(".") or type(cause).__name__
        raise error_class(f"{description}: {message:.600}.") from error


@contextmanager
def restore_root_handlers() -> Iterator[None]:
    """LeRobot calls `logging.debug`, which adds a root handler that would repeat every message."""
    handlers = list(logging.root.handlers)
    try:
        yield
    finally:
        logging.root.handlers = handlers
