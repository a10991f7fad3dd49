"""openpi's wire format: msgpack, with NumPy arrays as tagged maps. Incoming data is untrusted."""

import math
import re
from collections.abc import Sized
from numbers import Real
from typing import Any

import msgpack
import numpy as np

from acot.errors import AcotError

MEGABYTE = 2**20
MAX_DEPTH = 12
# One byte can unpack to a 64-byte object, so the size of a message does not bound its memory.
MAX_ITEMS = 100_000  # Total items in all lists and maps of a message
MAX_LENGTH = 2048  # Items in one list or map
MAX_AXES = 8
DTYPE_PATTERN = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248]|[SU][1-9][0-9]{0,4})")


def pack_message(message: Any) -> bytes:
    try:
        return msgpack.packb(message, default=_encode_numpy)
    except (TypeError, ValueError, OverflowError):
        raise AcotError("A message may contain only strings, numeric arrays and 64-bit numbers.") from None


def _encode_numpy(value: Any) -> dict[bytes, Any]:
    if not isinstance(value, np.ndarray | np.generic) or not DTYPE_PATTERN.fullmatch(value.dtype.str):
        raise TypeError
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}


def unpack_message(data: bytes) -> dict[Any, Any]:
    """Decode a message. Its arrays are read-only, and NumPy scalars become Python scalars."""
    item_count = 0

    def count_items(container: Sized) -> Sized:
        nonlocal item_count
        if (item_count := item_count + 1 + len(container)) > MAX_ITEMS:
            raise ValueError
        return container

    try:
        raw_message = msgpack.unpackb(
            data,
            list_hook=count_items,
            object_hook=count_items,
            max_array_len=MAX_LENGTH,
            max_map_len=MAX_LENGTH,
        )
    except (ValueError, TypeError, msgpack.UnpackException):
        raise AcotError(
            f"The message is not msgpack, or has over {MAX_LENGTH} items in a list or {MAX_ITEMS} in total. "
            "Send images as arrays, with openpi's msgpack_numpy."
        ) from None
    if not isinstance(message := _decode_value(raw_message, MAX_DEPTH), dict):
        raise AcotError(f"The message must be a map, got {type(message).__name__}.")
    return message


def _decode_value(value: Any, max_depth: int) -> Any:
    if not isinstance(value, list | dict):
        return value
    if not max_depth:
        raise AcotError(f"The message is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, list):
        return [_decode_value(item, max_depth - 1) for item in value]
    if b"__ndarray__" in value:
        return _decode_array(value.get(b"data"), value.get(b"dtype"), value.get(b"shape"))
    if b"__npgeneric__" in value:
        return _decode_value(value.get(b"data"), max_depth - 1)
    return {key: _decode_value(item, max_depth - 1) for key, item in value.items()}


def _decode_array(data: Any, dtype: Any, shape: Any) -> np.ndarray:
    if not isinstance(dtype, str) or not DTYPE_PATTERN.fullmatch(dtype):
        raise AcotError("An array's dtype must be a NumPy scalar type string, such as '<f4' or '|u1'.")
    if not (
        isinstance(data, bytes)
        and isinstance(shape, list)
        and len(shape) <= MAX_AXES
        and all(type(size) is int and size >= 0 for size in shape)
        and math.prod(size or 1 for size in shape) < 2**32
        and math.prod(shape) * np.dtype(dtype).itemsize == len(data)
    ):
        raise AcotError("An array's data size does not match its shape and dtype.")
    return np.frombuffer(data, dtype).reshape(shape)


def parse_numeric_array(name: str, value: Any, *shape: int | None) -> np.ndarray:
    """Return a finite, writable copy of an array or a list. None in `shape` matches any size except 0."""
    try:
        values = np.array(value if isinstance(value, np.ndarray) or _is_numeric(value) else None)
    except ValueError:  # A ragged list
        values = np.array(None)
    if values.dtype.kind not in "iuf":
        raise AcotError(f"'{name}' must be an array of numbers.")
    has_valid_shape = values.ndim == len(shape) and all(
        expected in (None, actual) for expected, actual in zip(shape, values.shape, strict=True)
    )
    if not has_valid_shape or not values.size:
        expected_shape = ", ".join(str(size or "any") for size in shape)
        raise AcotError(f"'{name}' has shape {list(values.shape)}, but must have [{expected_shape}].")
    if not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise AcotError(f"'{name}' contains a value that is not finite in float32.")
    return values


def _is_numeric(value: Any) -> bool:
    """Check before converting, because NumPy would widen every item of a list to its longest string."""
    return all(map(_is_numeric, value)) if isinstance(value, list | tuple) else isinstance(value, Real)


def sanitize_text(text: object, max_length: int = 300) -> str:
    """Truncate a peer's text to one line, and escape the terminal control characters in it."""
    full_text = str(text)
    line = " ".join(full_text[:max_length].split()) + ("..." if len(full_text) > max_length else "")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
