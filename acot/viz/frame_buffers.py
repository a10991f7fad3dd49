"""Buffers for an episode's streamed images: a size-limited video, or a few keyframes."""

import io
import math
from collections.abc import Mapping
from typing import Any

import av
import numpy as np
from PIL import Image

from acot.codec.codec import resize_image
from acot.data.video import BT601

MAX_VIDEO_BYTES = 11_500_000
MAX_VIDEO_FRAMES = 3000  # More frames would make the bitrate too low.
MAX_VIDEO_PIXELS = 3 * 320 * 240  # Per video frame, in which the cameras are tiled horizontally
VIDEO_FPS = 30  # The page seeks by frame index, so the episode's own fps is irrelevant.
GOP_SIZE = 15  # A seek decodes up to this many frames.
KEYFRAME_COUNT, KEYFRAME_SIZE = 8, 320


class VideoBuffer:
    """An in-memory H.264 video of at most `max_bytes`, regardless of the image content."""

    def __init__(self, frame_count: int, max_bytes: int = MAX_VIDEO_BYTES) -> None:
        self.stride = math.ceil(frame_count / MAX_VIDEO_FRAMES)
        self.frames = range(0, frame_count, self.stride)
        self.camera_sizes: dict[str, tuple[int, int]] = {}  # (width, height) in the video
        self._max_bytes, self._buffer = max_bytes, io.BytesIO()
        self._container = av.open(self._buffer, "w", format="mp4")
        self._stream: Any = None

    def add(self, frame: int, images: Mapping[str, np.ndarray]) -> None:
        if not images:
            return
        if self._stream is None:
            self._create_stream(images)
        tiled = np.hstack([_resize_image(images[name], size) for name, size in self.camera_sizes.items()])
        self._container.mux(self._stream.encode(av.VideoFrame.from_ndarray(tiled, format="rgb24")))

    def finish_video(self) -> bytes:
        """Flush the encoder and return the mp4 file, which is empty if there is no camera."""
        if self._stream is not None:
            self._container.mux(self._stream.encode())
        self._container.close()
        return self._buffer.getvalue()

    def _create_stream(self, images: Mapping[str, np.ndarray]) -> None:
        aspect_ratios = {name: image.shape[1] / image.shape[0] for name, image in images.items()}
        max_height = math.sqrt(MAX_VIDEO_PIXELS / sum(aspect_ratios.values()))
        source_height = max(len(image) for image in images.values())
        # Upscale small images by an even factor, because of the 2 x 2 chroma subsampling.
        height = _round_to_even(
            min(max_height, source_height * (2 * (max_height // source_height // 2) or 1))
        )
        self.camera_sizes = {
            name: (_round_to_even(height * aspect_ratio), height)
            for name, aspect_ratio in aspect_ratios.items()
        }
        # x264 never exceeds bufsize + maxrate * duration. The remaining 2% are for the container's index.
        max_bits, seconds = 8 * self._max_bytes, len(self.frames) / VIDEO_FPS
        options = {
            "preset": "veryfast",
            "crf": "20",
            "maxrate": str(int(min(0.94 * max_bits / seconds, 1e8))),
            "bufsize": str(int(0.04 * max_bits)),
            "g": str(GOP_SIZE),
            "bf": "0",
            "threads": "1",  # Multithreaded rate control is nondeterministic.
        }
        self._stream = self._container.add_stream("libx264", VIDEO_FPS, options)
        self._stream.width = sum(width for width, _ in self.camera_sizes.values())
        self._stream.height = height
        self._stream.pix_fmt = "yuv420p"
        self._stream.codec_context.colorspace = BT601


class KeyframeBuffer:
    """The images of a few evenly spaced frames, by frame and camera."""

    def __init__(self, frame_count: int) -> None:
        self.frames = set(np.linspace(0, frame_count - 1, KEYFRAME_COUNT, dtype=int).tolist())
        self.images: dict[int, dict[str, np.ndarray]] = {}

    def add(self, frame: int, images: Mapping[str, np.ndarray]) -> None:
        self.images[frame] = {
            name: resize_image(image, min(KEYFRAME_SIZE, max(image.shape[:2])))
            for name, image in images.items()
        }


def _round_to_even(value: float) -> int:
    return max(2, 2 * round(value / 2))


def _resize_image(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """A box filter denoises when downscaling, and preserves sharp pixels when upscaling."""
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BOX, reducing_gap=1.0))
