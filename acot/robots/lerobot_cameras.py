"""The cameras of a LeRobot robot, as frame sources for acot's threads and fault detection."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from pydantic import ValidationError

from acot.cameras.camera import FrameSource
from acot.cameras.config import CameraConfig
from acot.errors import ConfigError, RobotError
from acot.robots.base import ARM_PREFIXES
from acot.robots.lerobot_connection import DeviceConnection
from acot.robots.lerobot_devices import decode_config, import_lerobot, translate_errors

DATASET_PREFIX = "observation.images."  # LeRobot's datasets prepend it to a camera's name.
FREEZE_SETTING = "allow_identical_images"  # The only key of a camera's table that is not LeRobot's


class LeRobotCameraConfig(CameraConfig):
    driver: str = f"{__name__}:open_lerobot_camera"
    open_source: Callable[[str], FrameSource]


def open_lerobot_camera(description: str, config: LeRobotCameraConfig) -> FrameSource:
    return config.open_source(description)


def split_camera_tables(table: Mapping[str, Any], prefix: str = "") -> tuple[dict[str, Any], dict[str, Any]]:
    """The robot's table without its cameras, and their tables by name, including those of each arm.

    The robot does not open them, so that a camera fault cannot prevent reading and holding the arm.
    """
    robot_table, camera_tables = dict(table), {}
    if isinstance(table.get("cameras"), dict):
        camera_tables = {prefix + name: camera_table for name, camera_table in table["cameras"].items()}
        robot_table["cameras"] = {}
        if camera_tables and all(
            _is_table(value) and "type" not in value for value in camera_tables.values()
        ):
            del robot_table["cameras"]  # Without a type, they only set FREEZE_SETTING on built-in cameras.
    for arm_prefix in ARM_PREFIXES:
        if _is_table(table.get(key := f"{arm_prefix}arm_config")):
            robot_table[key], arm_camera_tables = split_camera_tables(table[key], arm_prefix)
            camera_tables |= arm_camera_tables
    return robot_table, camera_tables


def create_camera_configs(
    robot: DeviceConnection, camera_tables: Mapping[str, Any], control_fps: float
) -> dict[str, LeRobotCameraConfig]:
    """The cameras in `camera_tables` and the robot's built-in ones, by their names in datasets."""
    shapes = {
        name: shape
        for name, shape in robot.device.observation_features.items()
        if isinstance(shape, tuple) and shape[2:] == (3,)  # Depth images are not used.
    }
    tables: dict[str, Any] = {name: {} for name in shapes} | dict(camera_tables)
    configs = {}
    for name, table in tables.items():
        description = f"{robot.description}, camera '{name}'"
        if not _is_table(table):
            raise ConfigError(
                f"{description} must be a table with type, width, height and fps, got {table!r}."
            )
        lerobot_table = {key: value for key, value in table.items() if key != FREEZE_SETTING}
        if name in shapes and not lerobot_table:
            (height, width, _), fps = shapes[name], round(control_fps)
            open_source = partial(_open_built_in_camera, robot, name, control_fps)
        else:
            config = _decode_camera_config(lerobot_table, description)
            height, width, fps = config.height, config.width, round(config.fps)
            open_source = partial(_open_separate_camera, config)
        try:
            configs[DATASET_PREFIX + name] = LeRobotCameraConfig(
                device=name,
                width=width,
                height=height,
                fps=fps,
                allow_identical_images=table.get(FREEZE_SETTING, False),
                open_source=open_source,
            )
        except ValidationError as error:
            entry = error.errors()[0]
            raise ConfigError(
                f"{description}: {entry['loc'][0]} = {entry['input']!r}: {entry['msg']}."
            ) from None
    return configs


def _is_table(value: object) -> bool:
    return isinstance(value, dict)


def _decode_camera_config(table: Mapping[str, Any], description: str) -> Any:
    config = decode_config("camera", table, description)
    if missing_keys := [key for key in ("width", "height", "fps") if getattr(config, key) is None]:
        raise ConfigError(f"{description}: set {' and '.join(missing_keys)}.")
    if getattr(config, "color_mode", "rgb") != "rgb":
        raise ConfigError(f'{description}: color_mode must be "rgb", got {table.get("color_mode")!r}.')
    return config


def _open_separate_camera(config: Any, description: str) -> FrameSource:
    with translate_errors(description, RobotError):
        (camera,) = import_lerobot("cameras").make_cameras_from_configs({"camera": config}).values()
        camera.connect()

    def read_frame() -> np.ndarray | None:
        with suppress(TimeoutError):
            return np.array(camera.async_read())  # A copy, because a plugin may reuse its buffer.
        return None

    return read_frame, camera.disconnect


def _open_built_in_camera(robot: DeviceConnection, name: str, fps: float, description: str) -> FrameSource:
    if not robot.is_open:
        raise RobotError(f"{description} is part of the robot, which is not connected.")
    next_frame_time = time.monotonic()

    def read_frame() -> np.ndarray:
        nonlocal next_frame_time
        now = time.monotonic()
        next_frame_time = max(now, next_frame_time + 1 / fps)
        time.sleep(next_frame_time - now)
        return np.array(robot.read(robot.device.get_observation)[name])

    return read_frame, lambda: None
