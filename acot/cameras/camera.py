"""Threaded RGB cameras with fault detection, and the registry of camera drivers."""

import math
import threading
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from acot.cameras.config import CameraConfig
from acot.control.clock import Clock
from acot.control.guards import UnsafeMotionError
from acot.errors import AcotError, RobotError, import_extra
from acot.registry import Interface, PluginError, Registry, describe_exception
from acot.utils.arrays import describe_array, is_rgb_image

MAX_IMAGE_AGE_SECONDS = 0.5
START_TIMEOUT_SECONDS = 10.0
WARM_UP_SECONDS = 1.0  # Time for auto exposure and white balance to converge
RETRY_SECONDS = 0.02
BLACK_LEVEL, BLACK_GRID_SIZE = 20, (16, 12)  # Black is level 16 in limited-range video.
MAX_BLACK_CONTRAST, CONTRAST_GRID_SIZE = 4, (4, 3)  # Gray-level range over the grid's cells
CHECKSUM_COUNT = 8  # A stalled driver may cycle through its buffers. OpenCV allocates 4.
MIN_FPS_FRACTION, WARNING_FPS_FRACTION = 0.8, 0.9
FPS_WINDOW_SECONDS = 3.0  # The window for measuring the frame rate while the camera is in use
FPS_MEASUREMENT_ATTEMPTS = 3  # CPU load and auto exposure can lower a single measurement.
FAULT_MESSAGES = {
    "missing": "has sent no image for {seconds:g} s. Check its cable. If several cameras use one USB port, "
    "set mjpg = true.",
    "black": "has sent only black images for {seconds:g} s. Check its lens cover and the lighting.",
    "frozen": "is frozen: it has sent only identical images for {seconds:g} s. Reconnect it. For a source "
    "without sensor noise, such as a network stream, set allow_identical_images = true.",
}
VIDEO_DEVICE_DIRECTORY = Path("/sys/class/video4linux")

# A function that waits for the next uint8 RGB image (None on a timeout), and one that closes the device.
FrameSource = tuple[Callable[[], np.ndarray | None], Callable[[], object]]
# Opens a device. The first argument identifies the camera in error messages.
CameraDriver = Callable[[str, CameraConfig], FrameSource]

CAMERAS = Registry[CameraDriver](
    "camera driver",
    "acot.cameras",
    {"opencv": f"{__name__}:open_opencv", "realsense": f"{__name__}:open_realsense"},
    Interface("a function", callable),
)


class Camera:
    """Keeps the latest image. A thread drains the driver's queue, so a read never returns a buffered one.

    Black and frozen images are dropped, so `MAX_IMAGE_AGE_SECONDS` covers every camera fault. Sensor noise
    makes each image of a static scene differ, so only bit-identical images count as frozen.
    """

    def __init__(
        self, name: str, source: FrameSource, rotate: int, clock: Clock, allow_identical_images: bool = False
    ) -> None:
        self._name, self._quarter_turns, self._clock = name, rotate // 90, clock
        self._latest_frame: tuple[float, np.ndarray] | None = None
        self._checksums: deque[int] = deque(maxlen=0 if allow_identical_images else CHECKSUM_COUNT)
        self._timestamps: deque[float] = deque(maxlen=1024)  # Arrival times of the accepted images
        self._fault = "missing"  # The key of FAULT_MESSAGES that applies if `_latest_frame` is stale
        self._driver_error = ""  # Set if an exception ended the thread
        self._min_fps, self._next_fps_check_time, self._is_slow = 0.0, math.inf, False
        self.first_frame_event, self._stop_event = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._read_frames, args=source, daemon=True)
        self._thread.start()

    def read_latest(self) -> np.ndarray:
        frame = self._latest_frame
        if frame is None or self._clock.get_time() - frame[0] > MAX_IMAGE_AGE_SECONDS:
            raise UnsafeMotionError(f"The camera '{self._name}' {self.describe_fault(MAX_IMAGE_AGE_SECONDS)}")
        if self._clock.get_time() >= self._next_fps_check_time:
            self._warn_if_slow()
        return np.ascontiguousarray(np.rot90(frame[1], self._quarter_turns))

    def set_min_fps(self, min_fps: float) -> None:
        """From now on, `read_latest` warns whenever the frame rate has fallen below `min_fps`."""
        self._min_fps, self._next_fps_check_time = min_fps, self._clock.get_time() + FPS_WINDOW_SECONDS

    def describe_fault(self, seconds: float) -> str:
        return self._driver_error or FAULT_MESSAGES[self._fault].format(seconds=seconds)

    def measure_fps(self, seconds: float) -> float | None:
        """Wait `seconds`, and return the frame rate of the images accepted meanwhile, or None if none was."""
        self._timestamps.clear()
        self._clock.sleep(seconds)
        if not (timestamps := self._timestamps.copy()):
            return None
        duration = timestamps[-1] - timestamps[0]
        return (len(timestamps) - 1) / duration if duration else len(timestamps) / seconds

    def close(self) -> None:
        self._stop_event.set()
        self._thread.join(2)  # A frozen camera may block its reader for longer.

    def _warn_if_slow(self) -> None:
        now = self._clock.get_time()
        frame_count = sum(now - timestamp < FPS_WINDOW_SECONDS for timestamp in self._timestamps.copy())
        fps = frame_count / FPS_WINDOW_SECONDS
        self._next_fps_check_time = now + FPS_WINDOW_SECONDS
        if fps < self._min_fps and not self._is_slow:
            warnings.warn(
                f"The camera '{self._name}' has slowed to {fps:.3g} fps, so images repeat. Add light, "
                "set mjpg = true, or lower width and height.",
                stacklevel=1,
            )
        self._is_slow = fps < self._min_fps

    def _read_frames(
        self, read_frame: Callable[[], np.ndarray | None], close_device: Callable[[], object]
    ) -> None:
        try:
            while not self._stop_event.is_set():
                if (image := read_frame()) is None:
                    self._fault = "missing"
                    self._stop_event.wait(RETRY_SECONDS)
                elif not is_rgb_image(image):
                    raise RobotError(
                        f"an image must be uint8 [height, width, 3], got {describe_array(image)}."
                    )
                elif _is_black(image):
                    self._fault = "black"
                elif (checksum := zlib.crc32(np.ascontiguousarray(image).data)) in self._checksums:
                    self._fault = "frozen"
                else:
                    self._latest_frame, self._fault = (self._clock.get_time(), image), "missing"
                    self._checksums.append(checksum)
                    self._timestamps.append(self._latest_frame[0])
                    self.first_frame_event.set()
        except Exception as error:  # `read_latest` reports it once the last image is stale.
            self._driver_error = f"failed: {describe_exception(error)}"
            self.first_frame_event.set()
        finally:
            close_device()


def _is_black(image: np.ndarray) -> bool:
    """Whether `image` is dark and uniform. Block means remove noise, but not a lit object or a dim scene."""
    block_means = Image.fromarray(image[::2, ::2]).resize(BLACK_GRID_SIZE, Image.Resampling.BOX)
    levels = np.asarray(block_means.convert("L").resize(CONTRAST_GRID_SIZE, Image.Resampling.BOX))
    return bool(np.asarray(block_means).max() <= BLACK_LEVEL and np.ptp(levels) <= MAX_BLACK_CONTRAST)


def open_frame_source(description: str, config: CameraConfig) -> FrameSource:
    source = CAMERAS.load(config.driver_name)(description, config)
    if not (isinstance(source, Sequence) and len(source) == 2 and all(map(callable, source))):
        raise PluginError(
            f"{CAMERAS.describe_entry(config.driver_name)} must return two functions, (read_frame, close), "
            f"got {source!r:.80}."
        )
    return source


def open_camera(
    profile_file: Path, name: str, config: CameraConfig, clock: Clock, control_fps: float = 0
) -> Camera:
    """Open a camera, and validate its size and its frame rate. `profile_file` is for error messages."""
    description = f"{profile_file}: the camera '{name}'"
    source = open_frame_source(description, config)
    camera = Camera(name, source, config.rotate, clock, config.allow_identical_images)
    try:
        if not camera.first_frame_event.wait(START_TIMEOUT_SECONDS):
            raise RobotError(f"{description} opened, but {camera.describe_fault(START_TIMEOUT_SECONDS)}")
        height, width, _ = np.rot90(camera.read_latest(), -config.rotate // 90).shape
        if (width, height) != (config.width, config.height):
            raise RobotError(
                f"{description} delivers {width}x{height}, not {config.width}x{config.height}. "
                "Set width and height to a supported resolution."
            )
        _validate_fps(camera, description, config.fps, control_fps)
        camera.read_latest()  # Raises if the camera failed during the warm-up.
    except BaseException:
        camera.close()
        raise
    return camera


def _validate_fps(camera: Camera, description: str, requested_fps: int, control_fps: float) -> None:
    """Reject a camera that is slower than the control loop, unless the profile requests that frame rate."""
    min_fps = MIN_FPS_FRACTION * min(requested_fps, control_fps)
    for _ in range(FPS_MEASUREMENT_ATTEMPTS):
        if (fps := camera.measure_fps(WARM_UP_SECONDS)) is None or fps >= min_fps:
            break
    camera.set_min_fps(min_fps)
    if fps is None or fps >= WARNING_FPS_FRACTION * control_fps:
        return
    message = f"{description} delivers {fps:.3g} fps, below the control frequency of {control_fps:g} Hz"
    if fps < min_fps:
        raise RobotError(
            f"{message}. Set mjpg = true, lower width and height, or add light. "
            f"To accept repeated images, set fps = {round(fps)} in the camera's table."
        )
    warnings.warn(f"{message}, so images will repeat.", stacklevel=1)


def open_opencv(description: str, config: CameraConfig) -> FrameSource:
    cv2 = import_extra("cv2", "opencv", description)
    getattr(cv2.utils, "logging", cv2).setLogLevel(0)  # Disable logging. Before 4.13, cv2 has the setter.
    device = str(config.device)
    if device.startswith("/dev/"):  # Some builds would choose FFmpeg, which ignores the settings below.
        capture = cv2.VideoCapture(device, cv2.CAP_V4L2)
    else:
        capture = cv2.VideoCapture(int(device) if device.isdecimal() else device)
    if not capture.isOpened():
        raise RobotError(
            f"{description} cannot be opened as device {device}. Plug it in, and close other programs that "
            "use it. `acot robot check` lists the cameras."
        )
    if config.mjpg:  # Set first, because the format determines the supported resolutions.
        capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))
    capture.set(cv2.CAP_PROP_FRAME_WIDTH, config.width)
    capture.set(cv2.CAP_PROP_FRAME_HEIGHT, config.height)
    capture.set(cv2.CAP_PROP_FPS, config.fps)

    def read_frame() -> np.ndarray | None:
        has_frame, bgr = capture.read()
        return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB) if has_frame else None

    return read_frame, capture.release


def open_realsense(description: str, config: CameraConfig) -> FrameSource:
    rs = import_extra("pyrealsense2", "realsense", description)
    stream_config = rs.config()
    stream_config.enable_device(str(config.realsense))
    stream_config.enable_stream(rs.stream.color, config.width, config.height, rs.format.rgb8, config.fps)
    try:
        pipeline = rs.pipeline()
        pipeline.start(stream_config)
    except RuntimeError as error:
        raise RobotError(
            f"{description}: the RealSense {config.realsense} does not start ({error}). "
            "Check its serial number with `acot robot check`, and that it supports width, height and fps."
        ) from None

    def read_frame() -> np.ndarray | None:
        try:
            frames = pipeline.wait_for_frames(200)
            return np.array(frames.get_color_frame().get_data())  # A copy, because the buffer is reused.
        except RuntimeError:  # Timed out or disconnected
            return None

    return read_frame, pipeline.stop


def list_cameras() -> list[str]:
    """One profile line per connected camera. Video devices are listed only on Linux."""
    stable_paths = {link.resolve().name: link for link in Path("/dev/v4l/by-id").glob("*")}
    lines = []
    for node in sorted(VIDEO_DEVICE_DIRECTORY.glob("video*")):
        if _read_device_attribute(node, "index") == "0":  # A camera's other nodes carry only metadata.
            path = stable_paths.get(node.name, Path("/dev", node.name))
            lines.append(f'device = "{path}"  # {_read_device_attribute(node, "name")}')
    with suppress(AcotError, RuntimeError):  # The extra is not installed, or USB is unavailable.
        rs = import_extra("pyrealsense2", "realsense", "Listing RealSense cameras")
        for device in rs.context().query_devices():
            serial, name = map(device.get_info, (rs.camera_info.serial_number, rs.camera_info.name))
            lines.append(f'realsense = "{serial}"  # {name}')
    return lines


def _read_device_attribute(node: Path, name: str) -> str:
    return (node / name).read_text(errors="replace").strip()
