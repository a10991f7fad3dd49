"""A camera's table in a robot profile."""

from typing import Annotated

from pydantic import Field, StrictInt, model_validator

from acot.config.fields import ConfigSection, Integer, Name, RotationDegrees

Pixels = Annotated[Integer, Field(ge=16, le=4096)]


class CameraConfig(ConfigSection):
    """A `[cameras.NAME]` table. NAME is the camera's name in the training data."""

    device: Annotated[StrictInt, Field(ge=0, le=999)] | Name | None = None
    """OpenCV's device index or a path, preferably one in /dev/v4l/by-id, which is stable across reboots."""
    realsense: Name | StrictInt | None = None
    """The serial number of a RealSense camera, instead of `device`."""
    driver: Name | None = None
    """A plugin from the entry-point group `acot.cameras`, or `MODULE:ATTRIBUTE`, to open `device` with."""
    width: Pixels = 640
    """The image width in pixels, before rotation."""
    height: Pixels = 480
    """The image height in pixels, before rotation."""
    fps: Annotated[Integer, Field(ge=1, le=240)] = 30
    """The frame rate to request from the camera."""
    rotate: RotationDegrees = 0
    """The counterclockwise rotation in degrees; LeRobot's is clockwise, so its 90 is -90 here."""
    mjpg: bool = False
    """Whether to request MJPG compression, which lets several cameras use one USB port."""
    allow_identical_images: bool = False
    """Whether to disable freeze detection, for a source without sensor noise such as a network stream."""

    @property
    def driver_name(self) -> str:
        return self.driver or ("opencv" if self.realsense is None else "realsense")

    @model_validator(mode="after")
    def _validate_source(self) -> "CameraConfig":
        if (self.device is None) == (self.realsense is None):
            raise ValueError('Set either device, such as 0 or "/dev/video0", or realsense, a serial number')
        if (self.driver_name == "realsense") == (self.realsense is None):
            required_key = "realsense" if self.realsense is None else "device"
            raise ValueError(f'driver = "{self.driver}" requires {required_key}')
        return self
