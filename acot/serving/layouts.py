"""The request layouts of openpi's clients and servers: camera keys and axis order."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from acot.compatibility import match_cameras
from acot.errors import ConfigError, suggest_choice

# The camera keys of each layout. "own" has ALOHA's structure, with the robot's camera names as keys.
LAYOUTS: dict[str, tuple[str, ...]] = {
    "libero": ("image", "wrist_image"),
    "aloha": ("cam_high", "cam_left_wrist", "cam_right_wrist", "cam_low"),
    "agilex": ("top_head", "hand_left", "hand_right"),
    "own": (),
}
FLAT_KEY_PREFIX = "observation/"  # The key prefix in LIBERO and DROID requests


def select_layout(
    cameras: Sequence[str], layout: str | None, order: Sequence[str] | None
) -> tuple[str, dict[str, str]]:
    """Return the layout for a stock server, and the robot's camera for each of the layout's keys.

    `order` lists the cameras to send, in the order of the layout's keys.
    """
    if layout is not None and layout not in LAYOUTS:
        raise ConfigError(f"Unknown layout '{layout}'. {suggest_choice(layout, LAYOUTS)}")
    for camera in order or ():
        if camera not in cameras:
            raise ConfigError(f"The robot has no camera '{camera}'. {suggest_choice(camera, cameras)}")
    cameras = order or cameras
    if layout is None:
        exact_matches = [name for name, keys in LAYOUTS.items() if set(cameras) <= set(keys)]
        # A server that was trained with LeRobot's dotted names usually expects them unchanged.
        undotted_cameras = [camera for camera in cameras if "." not in camera]
        is_libero = len(match_cameras(LAYOUTS["libero"], undotted_cameras)) == len(cameras)
        layout = exact_matches[0] if exact_matches else "libero" if is_libero else "own"
    if layout == "own":
        return layout, {camera: camera for camera in cameras}
    keys = LAYOUTS[layout]
    matches = dict(zip(keys, order, strict=False)) if order else match_cameras(keys, cameras)
    if len(matches) != len(cameras):
        raise ConfigError(
            f"The layout '{layout}' has cameras {', '.join(keys)}, but the robot has {', '.join(cameras)}. "
            "List the cameras to send in the layout's order, as in ?layout=NAME&cameras=A,B."
        )
    return layout, matches


def build_stock_request(
    layout: str, images: dict[str, np.ndarray], state: np.ndarray, prompt: str
) -> dict[str, Any]:
    """`images` maps the layout's camera keys to arrays [height, width, 3]."""
    if layout == "libero":
        arrays = {FLAT_KEY_PREFIX + key: value for key, value in (images | {"state": state}).items()}
        return arrays | {"prompt": prompt}
    channels_first = {key: image.transpose(2, 0, 1) for key, image in images.items()}
    return {"images": channels_first, "state": state, "prompt": prompt}
