"""The conformance test of a camera driver."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from acot.cameras.camera import RETRY_SECONDS, START_TIMEOUT_SECONDS, open_camera, open_frame_source
from acot.conformance.checklist import Checklist, ConformanceError, assert_rgb_image, assert_true
from acot.control.clock import RealClock
from acot.errors import ConfigError
from acot.robots.base import Profile
from acot.robots.profile import find_profile

FRAME_COUNT = 10  # More than the buffers of a typical driver


def check_cameras(profile: str | Path | Profile) -> list[str]:
    """Test the driver of each camera in a profile, given also by name or path. No arm is connected."""
    profile = profile if isinstance(profile, Profile) else find_profile(profile)
    if not profile.cameras:
        raise ConfigError(f"{profile.file}: there is no camera. Add a [cameras.NAME] table with its driver.")
    checklist = Checklist("")
    for name, config in profile.cameras.items():
        checklist.subject = f"The driver '{config.driver_name}' of the camera '{name}'"
        with checklist.run_check("each frame is a new uint8 array"):
            read_frame, close_device = open_frame_source(f"The camera '{name}'", config)
            try:
                first_image = _wait_for_frame(read_frame)
                expected = first_image.copy()
                for _ in range(FRAME_COUNT):
                    _wait_for_frame(read_frame)
                    assert_true(
                        np.array_equal(first_image, expected),
                        "read_frame() overwrites an earlier image. Copy it.",
                    )
            finally:
                close_device()
        with checklist.run_check("the device reopens, with the configured size and frame rate"):
            open_camera(profile.file, name, config, RealClock(), profile.fps).close()
    return checklist.passed_checks


def _wait_for_frame(read_frame: Callable[[], np.ndarray | None]) -> np.ndarray:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while (image := read_frame()) is None:
        if time.monotonic() > deadline:
            raise ConformanceError(f"read_frame() returned only None for {START_TIMEOUT_SECONDS:g} s.")
        time.sleep(RETRY_SECONDS)
    assert_rgb_image("read_frame()", image)
    return image
