"""Reading and writing video with PyAV, whose wheels bundle FFmpeg."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer, OutputContainer
from av.video.reformatter import VideoReformatter

from acot.data.decoding import DEPTH_HINT
from acot.data.limits import validate_file, validate_image_size
from acot.errors import DatasetError
from acot.utils.filesystem import write_atomically

# FFmpeg detects the format by content, and would follow a playlist named .mp4 to other files or hosts.
ALLOWED_CONTAINERS = "mp4,matroska,webm"
BT601 = 6  # FFmpeg's ID of its default color matrix
SMALL_IMAGE_SIZE = 200  # Pixels
TIMESTAMP_TOLERANCE_SECONDS = 0.002  # Matroska rounds frame times to milliseconds.
# Before version 19, PyAV raises on metadata that is not UTF-8 unless it gets this argument, which 19 removed.
_OPEN_ARGUMENTS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
)


@dataclass(frozen=True)
class Clip:
    """The frames of a file from `start` up to, but not including, `end`, in seconds."""

    file: Path
    start: float = 0.0
    end: float = math.inf  # From the metadata. Some writers store the last frame's time instead.
    next_start: float = math.inf  # Start of the next episode in the file, where reading stops


def read_video(
    clip: Clip, timestep_count: int, timestamps: np.ndarray | None = None, *, apply_rotation: bool = True
) -> Iterator[np.ndarray]:
    """Exactly `timestep_count` uint8 RGB images [height, width, 3], chosen by `select_frames`.

    `apply_rotation` applies the file's display rotation and mirroring, as a video player does.
    """
    selected = set(select_frames(clip, timestep_count, timestamps)[0])
    converter, matrix = VideoReformatter(), None
    for index, frame in enumerate(_decode_clip(clip)):
        if index == 0 and apply_rotation:
            side_data = frame.side_data.get("DISPLAYMATRIX")
            matrix = None if side_data is None else np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)
        if index not in selected:
            continue
        validate_image_size(clip.file, frame.height, frame.width)
        if _is_depth_format(frame.format):
            raise DatasetError(f"{clip.file}: the video is {frame.format.name}. {DEPTH_HINT}")
        image = converter.reformat(frame, format="rgb24").to_ndarray()
        yield np.ascontiguousarray(image if matrix is None else _apply_display_matrix(image, matrix))
        selected.remove(index)
        if not selected:
            return
    if selected:
        raise DatasetError(
            f"{clip.file}: {len(selected)} of {timestep_count} frames cannot be decoded. Copy it again."
        )


def _apply_display_matrix(image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """`matrix` [3, 3] maps a stored pixel's row vector (x, y, 1) to its displayed position."""
    (x_to_x, x_to_y), (y_to_x, y_to_y) = matrix[:2, :2].tolist()
    if abs(x_to_y) > abs(x_to_x):
        return image.swapaxes(0, 1)[:: -1 if x_to_y < 0 else 1, :: -1 if y_to_x < 0 else 1]
    return image[:: -1 if y_to_y < 0 else 1, :: -1 if x_to_x < 0 else 1]


def _decode_clip(clip: Clip) -> Iterator[av.VideoFrame]:
    with _open_clip(clip) as (container, stream, time_offset):
        stream.codec_context.options = {"err_detect": "explode"}  # Disables error concealment
        for frame in container.decode(stream):
            if frame.time >= clip.next_start + time_offset:
                return
            if frame.time >= clip.start + time_offset:
                yield frame


def select_frames(clip: Clip, timestep_count: int, timestamps: np.ndarray | None) -> tuple[list[int], int]:
    """Return the clip's frame index for each timestep, and the clip's frame count, without decoding.

    If `timestamps` [T], in seconds from `clip.start`, are the times of distinct frames, these
    frames are selected, as in LeRobot. Otherwise the clip must have one frame per timestep.
    """
    times = []
    with _open_clip(clip) as (container, stream, time_offset):
        start, stop = clip.start + time_offset, clip.next_start + time_offset
        for packet in container.demux(stream):
            if packet.dts is not None and packet.dts * packet.time_base >= stop:  # pts is never below dts.
                break
            if packet.is_corrupt and (packet.pts or 0) * packet.time_base < stop:
                raise DatasetError(
                    f"{clip.file}: the video cannot be decoded (it is truncated). Copy it again."
                )
            if packet.pts is not None and not packet.is_discard:
                times.append(float(packet.pts * packet.time_base))
        half_period = 0.5 / float(stream.guessed_rate or 1)
    frame_times = np.sort([time - start - half_period for time in times if start <= time < stop])
    frame_count = int((frame_times + half_period < clip.end - clip.start).sum())
    if timestamps is not None:
        indices = np.searchsorted(frame_times, timestamps - TIMESTAMP_TOLERANCE_SECONDS)
        errors = np.append(frame_times, math.inf)[indices] - timestamps
        if (errors <= TIMESTAMP_TOLERANCE_SECONDS).all() and (np.diff(indices) > 0).all():
            return indices.tolist(), max(frame_count, timestep_count)
    if timestep_count <= len(frame_times) and timestep_count in (
        frame_count,
        frame_count + 1,
        len(frame_times),
    ):
        return list(range(timestep_count)), timestep_count
    interval = "" if clip.end == math.inf else f" from {clip.start:g} s to {clip.end:g} s"
    raise DatasetError(
        f"{clip.file}: the video has {frame_count} frames{interval}, but the episode has "
        f"{timestep_count} timesteps, so they cannot be paired. Copy the video again."
    )


def is_depth_video(file: Path) -> bool:
    with _open_clip(Clip(file)) as (_, stream, _):
        return _is_depth_format(stream.codec_context.format)


def _is_depth_format(pixel_format: av.VideoFormat | None) -> bool:
    return pixel_format is not None and len(pixel_format.components) == 1 and pixel_format.bits_per_pixel > 8


@contextmanager
def _open_clip(clip: Clip) -> Iterator[tuple[InputContainer, av.VideoStream, float]]:
    """Yield the container at the keyframe before `clip.start`, its video stream, and a time offset."""
    validate_file(clip.file)
    try:
        with av.open(
            str(clip.file.absolute()),
            container_options={"format_whitelist": ALLOWED_CONTAINERS},
            **_OPEN_ARGUMENTS,
        ) as container:
            stream = next(iter(container.streams.video), None)
            if stream is None or not (stream.codec_context and stream.time_base and stream.guessed_rate):
                raise DatasetError(f"{clip.file}: there is no video in this file. Copy it again.")
            validate_image_size(clip.file, stream.codec_context.height, stream.codec_context.width)
            # Boundaries fall midway between frames, so that rounding cannot move a frame across one.
            time_offset = float((stream.start_time or 0) * stream.time_base - 1 / (2 * stream.guessed_rate))
            if clip.start > 0:
                container.seek(int((clip.start + time_offset) / stream.time_base), stream=stream)
            yield container, stream, time_offset
    except av.FFmpegError as error:
        raise DatasetError(
            f"{clip.file}: the video cannot be decoded ({error.strerror}). Copy it again."
        ) from None


def convert_fps_to_fraction(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(1001)


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    """Write uint8 RGB images [height, width, 3] as a browser-compatible H.264 mp4."""
    first_image, images = _get_first_image(path, map(_pad_to_even_size, frames))
    _encode_video(path, images, first_image.shape, convert_fps_to_fraction(fps), "yuv420p", {"crf": "18"})


def write_training_video(path: Path, frames: Iterable[np.ndarray], fps: Fraction) -> None:
    """Like `write_video`, but unpadded, fast to seek, and compatible with `concatenate_videos`."""
    first_image, images = _get_first_image(path, iter(frames))
    height, width = first_image.shape[:2]
    # Training downscales large images, which hides most compression artifacts.
    crf = "8" if min(height, width) < SMALL_IMAGE_SIZE else "18"
    options = {"crf": crf, "g": "2", "bf": "0", "x264-params": "stitchable=1"}
    _encode_video(path, images, first_image.shape, fps, select_pixel_format(height, width), options)


def select_pixel_format(height: int, width: int) -> str:
    """4:2:0 chroma subsampling needs even dimensions, and would blur the objects in a small image."""
    return "yuv444p" if height % 2 or width % 2 or min(height, width) < SMALL_IMAGE_SIZE else "yuv420p"


def concatenate_videos(path: Path, input_files: Sequence[Path], fps: Fraction) -> None:
    """Concatenate equally sized videos from `write_training_video` without re-encoding."""
    with _create_mp4(path) as container:
        stream, frame_index = None, 0
        for input_file in input_files:
            with av.open(str(input_file.absolute())) as source:
                if stream is None:
                    # Without `opaque`, PyAV 15.0 opens an encoder for the stream, which can fail.
                    stream = container.add_stream_from_template(source.streams.video[0], opaque=True)
                    stream.time_base = 1 / fps
                for packet in source.demux():
                    if packet.size:  # The last packet is an empty end-of-stream marker.
                        packet.stream, packet.time_base = stream, 1 / fps
                        packet.pts, packet.dts, packet.duration = frame_index, frame_index, 1
                        container.mux(packet)
                        frame_index += 1


@contextmanager
def _create_mp4(path: Path) -> Iterator[OutputContainer]:
    with (
        write_atomically(path) as temporary_path,
        av.open(
            str(temporary_path.absolute()), "w", format="mp4", options={"movflags": "faststart"}
        ) as container,
    ):
        yield container


def _get_first_image(path: Path, images: Iterator[np.ndarray]) -> tuple[np.ndarray, Iterator[np.ndarray]]:
    if (first_image := next(images, None)) is None:
        raise DatasetError(f"{path}: there are no images to write.")
    return first_image, chain([first_image], images)


def _encode_video(
    path: Path,
    images: Iterable[np.ndarray],
    shape: tuple[int, ...],
    fps: Fraction,
    pixel_format: str,
    options: dict[str, str],
) -> None:
    with _create_mp4(path) as container:
        stream = container.add_stream("libx264", fps, {"preset": "veryfast"} | options)
        encoder = stream.codec_context
        encoder.height, encoder.width = shape[:2]
        encoder.pix_fmt, encoder.colorspace = pixel_format, BT601
        for image in images:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _pad_to_even_size(image: np.ndarray) -> np.ndarray:
    """Repeat the last row or column if needed, since yuv420p requires even dimensions."""
    height, width = image.shape[:2]
    return np.pad(image, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
