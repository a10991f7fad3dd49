"""Decoding the ROS messages sensor_msgs/Image and sensor_msgs/CompressedImage."""

import re
from pathlib import Path
from typing import Any

import av
import numpy as np

from acot.data.decoding import decode_image, is_depth_image
from acot.data.limits import validate_image_size
from acot.errors import DatasetError

IMAGE, COMPRESSED_IMAGE = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"
# By encoding: FFmpeg's pixel format, and the bytes per pixel. 8UC3 is an OpenCV matrix, and so BGR.
PIXEL_FORMATS = {
    "rgb8": ("rgb24", 3),
    "rgba8": ("rgba", 4),
    **dict.fromkeys(("bgr8", "8uc3"), ("bgr24", 3)),
    **dict.fromkeys(("bgra8", "8uc4"), ("bgra", 4)),
    **dict.fromkeys(("mono8", "8uc1"), ("gray", 1)),
    **dict.fromkeys(("uyvy", "yuv422"), ("uyvy422", 2)),
    **dict.fromkeys(("yuyv", "yuv422_yuy2"), ("yuyv422", 2)),
    **{f"bayer_{pattern}8": (f"bayer_{pattern}8", 1) for pattern in ("rggb", "bggr", "gbrg", "grbg")},
}
UNSUPPORTED_COMPRESSION = re.compile("depth|16uc1|32fc1|mono16|h26[45]|hevc|av1", re.IGNORECASE)


def get_encoding(message: Any) -> str:
    return message.encoding if message.__msgtype__ == IMAGE else message.format


def is_color_image(message: Any) -> bool:
    """Return False for depth maps, and for encodings that `decode_image_message` does not support."""
    if message.__msgtype__ == IMAGE:
        return message.encoding.lower() in PIXEL_FORMATS
    return not UNSUPPORTED_COMPRESSION.search(message.format) and not is_depth_image(message.data.tobytes())


def decode_image_message(bag: Path, description: str, message: Any) -> np.ndarray:
    """Return uint8 RGB [height, width, 3]."""
    if not is_color_image(message):
        raise DatasetError(
            f"{bag}: {description} has the unsupported encoding {get_encoding(message)!r:.60}."
        )
    if message.__msgtype__ == COMPRESSED_IMAGE:
        image = decode_image(bag, description, message.data.tobytes())
        # image_transport marks the RGB images that it passed to OpenCV's encoder, which expects BGR.
        is_swapped = "compressed rgb" in message.format
        return np.dstack([image[..., channel] for channel in (2, 1, 0)]) if is_swapped else image
    height, width, step = message.height, message.width, message.step
    validate_image_size(bag, height, width)
    pixel_format, pixel_bytes = PIXEL_FORMATS[message.encoding.lower()]
    row_bytes = width * pixel_bytes
    # Handwritten publishers often leave `step` at 0, or set it to the width.
    step = row_bytes if len(message.data) == height * row_bytes else step
    if step < row_bytes or len(message.data) < height * step:
        raise DatasetError(
            f"{bag}: {description} has {len(message.data):,} bytes and step = {step}, "
            f"which is too few for {width} x {height} pixels of {message.encoding}."
        )
    rows = message.data[: height * step].reshape(height, step)[:, :row_bytes]
    if pixel_format == "rgb24":
        return np.ascontiguousarray(rows).reshape(height, width, 3)
    frame = av.VideoFrame(width, height, pixel_format)
    plane: Any = frame.planes[0]  # PyAV's stubs omit the buffer protocol.
    np.frombuffer(plane, np.uint8).reshape(height, -1)[:, :row_bytes] = rows
    return np.ascontiguousarray(frame.to_ndarray(format="rgb24"))
