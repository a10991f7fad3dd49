"""Decoding text files and images, with errors that name the file."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import ValidationError

from acot.data.limits import MAX_IMAGE_SIZE, MAX_TEXT_BYTES, validate_file, validate_image_size
from acot.errors import DatasetError

JPEG_START_OF_SCAN, JPEG_END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
CORRUPT_FILE_HINT = "Correct the file, or copy it again."
DEPTH_HINT = "That is a depth map, not a color image. List the other cameras in data.cameras."


def read_text(file: Path) -> str:
    validate_file(file)
    if file.stat().st_size > MAX_TEXT_BYTES:
        raise DatasetError(f"{file}: larger than the limit of {MAX_TEXT_BYTES // 2**20} MiB for metadata.")
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DatasetError(f"{file}: not UTF-8 text. Save it as UTF-8.") from None


@contextmanager
def translate_json_errors(file: Path) -> Iterator[None]:
    """Convert JSON parsing and validation errors into a DatasetError that names `file`."""
    try:
        yield
    except ValidationError as error:
        raise DatasetError(format_validation_error(file, error)) from None
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"{file}: not valid JSON ({error}). {CORRUPT_FILE_HINT}") from None


def format_validation_error(file: Path, error: ValidationError) -> str:
    first_error = error.errors()[0]
    cause = ": ".join(filter(None, [".".join(map(str, first_error["loc"])), first_error["msg"]]))
    return f"{file}: {cause}. {CORRUPT_FILE_HINT}"


def is_depth_image(encoded: bytes) -> bool:
    """Read only the header. Return False for a corrupt image, which `decode_image` reports."""
    with suppress(Image.DecompressionBombError, OSError, SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        return _is_depth_mode(Image.open(io.BytesIO(encoded), formats=IMAGE_FORMATS).mode)
    return False


def _is_depth_mode(mode: str) -> bool:
    """Pillow's modes I, I;16 and F have one channel, which a conversion to RGB would clip at 255."""
    return mode.startswith(("I", "F"))


def decode_image(file: Path, description: str, encoded: bytes) -> np.ndarray:
    """Decode to uint8 RGB [height, width, 3]. Trailing padding is ignored."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            image = Image.open(io.BytesIO(encoded), formats=IMAGE_FORMATS)
        validate_image_size(file, image.height, image.width)
        if _is_depth_mode(image.mode):
            raise DatasetError(f"{file}: {description} has one channel of more than 8 bits. {DEPTH_HINT}")
        # In a truncated JPEG, the decoder would read the padding as image data.
        if image.format == "JPEG" and encoded.rfind(JPEG_END_OF_IMAGE) < encoded.find(JPEG_START_OF_SCAN):
            raise DatasetError(f"{file}: {description} is truncated.")
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise DatasetError(
            f"{file}: {description} exceeds the limit of {MAX_IMAGE_SIZE} pixels in width and height."
        ) from None
    except (OSError, SyntaxError, ValueError):
        raise DatasetError(f"{file}: {description} cannot be decoded. Copy the file again.") from None
