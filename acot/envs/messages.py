"""The messages between a simulator worker and its parent, and their msgpack encoding.

Pickle is not used, because the two processes may have different versions of Python and NumPy.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from os import PathLike
from typing import IO, Any, Literal

import msgpack
import numpy as np

from acot.action_space import ActionSpace
from acot.control.loop import Tick
from acot.envs.protocol import Scene, StepLimits, Task
from acot.types import Dimension, Embodiment, Observation, Plan, Request

LENGTH_PREFIX = struct.Struct("<Q")
JobMode = Literal["policy", "expert", "record"]
Keyframe = tuple[int, Mapping[str, np.ndarray]]  # (step, image by camera)


@dataclass(frozen=True)
class SuiteSpec:
    """A worker's first command: the suite's class, and the arguments of its constructor."""

    target: str  # MODULE:ATTRIBUTE
    plugin_description: str  # The subject of an import error's message. Empty for acot's own suites.
    name: str
    step_limits: StepLimits
    options_json: str  # In msgpack, lists would become tuples.


@dataclass(frozen=True)
class SuiteMetadata:
    """A worker's first message: the attributes of its `Suite`."""

    embodiment: Embodiment
    tasks: Sequence[Task]
    max_concurrent_episodes: int
    replan_every: int | None
    protocol: dict[str, Any]
    versions: dict[str, str]


@dataclass(frozen=True)
class EpisodeJob:
    """One episode. In "record" mode, the expert retries with new seeds until it succeeds."""

    scene: Scene
    mode: JobMode
    output_path: str = ""  # For the recording. If empty, the worker returns the ticks instead.
    capture_keyframes: bool = False  # Whether to return keyframes if the expert fails
    policy_embodiment: Embodiment | None = None  # Set if the actions are converted to joint positions
    state_mean: tuple[float, ...] | None = None  # Of that policy's training data
    replan_every: int | None = None  # In steps. None uses the suite's.


@dataclass(frozen=True)
class EpisodeResult:
    outcome: dict[str, Any]
    plan_steps: Sequence[int]
    plans: Sequence[Plan] = ()  # Only if the expert failed
    keyframes: Sequence[Keyframe] = ()  # Only if the expert failed


@dataclass(frozen=True)
class RecordingResult:
    failed_attempt_count: int
    embodiment: Embodiment
    ticks: Sequence[Tick] = ()


@dataclass(frozen=True)
class WorkerFailure:
    cause: str
    details: str = ""  # A traceback, or the tail of the worker's stderr
    is_setup_error: bool = False  # If True, the job is not retried.


Command = EpisodeJob | Plan
Reply = SuiteMetadata | Request | EpisodeResult | RecordingResult | WorkerFailure
MESSAGE_TYPES = (
    SuiteSpec,
    SuiteMetadata,
    EpisodeJob,
    EpisodeResult,
    RecordingResult,
    WorkerFailure,
    Scene,
    Task,
    Tick,
    Embodiment,
    Dimension,
    ActionSpace,
    Observation,
    Plan,
    Request,
)
ARRAY_TYPE_CODE, BIG_INTEGER_TYPE_CODE = len(MESSAGE_TYPES), len(MESSAGE_TYPES) + 1


def pack_message(message: Any) -> bytes:
    return msgpack.packb(message, default=_encode_extension)


def unpack_message(data: bytes) -> Any:
    """Lists are decoded as tuples."""
    return msgpack.unpackb(data, ext_hook=_decode_extension, use_list=False, strict_map_key=False)


def write_message(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(LENGTH_PREFIX.pack(len(data)))
    pipe.write(data)
    pipe.flush()


def read_messages(pipe: IO[bytes]) -> Iterator[Any]:
    """Yield messages until EOF. A truncated last message is dropped."""
    while len(prefix := pipe.read(LENGTH_PREFIX.size)) == LENGTH_PREFIX.size:
        (length,) = LENGTH_PREFIX.unpack(prefix)
        if len(data := pipe.read(length)) < length:
            return
        yield unpack_message(data)


def _encode_extension(value: Any) -> Any:
    for code, message_type in enumerate(MESSAGE_TYPES):
        if isinstance(value, message_type):
            return msgpack.ExtType(
                code, pack_message([getattr(value, field.name) for field in fields(message_type)])
            )
    if isinstance(value, np.ndarray):
        return msgpack.ExtType(ARRAY_TYPE_CODE, pack_message([value.dtype.str, value.shape, value.tobytes()]))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, int):  # A seed of more than 64 bits
        return msgpack.ExtType(BIG_INTEGER_TYPE_CODE, str(value).encode())
    if isinstance(value, PathLike):
        return str(value)
    return dict(value) if isinstance(value, Mapping) else list(value)


def _decode_extension(code: int, data: bytes) -> Any:
    if code == BIG_INTEGER_TYPE_CODE:
        return int(data)
    if code == ARRAY_TYPE_CODE:
        dtype, shape, buffer = unpack_message(data)
        return np.frombuffer(buffer, dtype).reshape(shape).copy()
    return MESSAGE_TYPES[code](*unpack_message(data))
