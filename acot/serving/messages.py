"""acot's extension of openpi's protocol, with which a remote plan equals a local one."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from acot.codec.rotations import Rotations
from acot.codec.statistics import Statistics
from acot.compatibility.signature import DataSummary, Signature
from acot.errors import AcotError
from acot.monitoring.monitor import ScoreConditions
from acot.serving.serialization import parse_numeric_array, sanitize_text
from acot.types import Embodiment, Observation, Plan, Request

# Message keys that no other client or server uses
ACOT_KEY = "acot"
BATCH_KEY = "acot_batch"
CHECK_KEY = "acot_check"
INTEGER_OPTIONS = ("seed", "samples", "executed", "delay")
Count = Annotated[int, Field(ge=1)]


class PolicyDescription(BaseModel):
    """The wire format of a policy's metadata and monitor. A field is None if it is unknown."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    embodiment: Embodiment
    state_statistics: Statistics | None = None
    action_statistics: Statistics | None = None
    relative: dict[int, int] = {}  # Relative action index -> index of the state that was subtracted
    data_summary: DataSummary = DataSummary()
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None  # The longer edge after resizing
    monitor_scale: tuple[Annotated[float, Field(gt=0)], ...] | None = None  # One per action dimension
    monitor_threshold: float | None = None
    score_conditions: ScoreConditions | None = None  # Identifies the weights, precision and flow steps
    rotations: Rotations | None = None

    @property
    def signature(self) -> Signature:
        statistics = self.state_statistics, self.action_statistics
        return Signature(self.embodiment, "policy", *statistics, self.relative, self.data_summary)

    @model_validator(mode="after")
    def _validate_dimensions(self) -> "PolicyDescription":
        embodiment = self.embodiment
        state_dim, action_dim = embodiment.state_dim, embodiment.action_dim
        state, actions = self.state_statistics, self.action_statistics
        rotations = self.rotations.actions if self.rotations else ()
        if (
            any(not 0 <= (action.state_index or 0) < state_dim for action in embodiment.actions)
            or (embodiment.fps is not None and embodiment.fps <= 0)
            or (state and any(len(values) != state_dim for values in vars(state).values()))
            or (actions and any(len(values) != action_dim for values in vars(actions).values()))
            or not set(self.relative) <= set(range(action_dim))
            or not set(self.relative.values()) <= set(range(state_dim))
            or len(self.data_summary.action_types) not in (0, action_dim)
            or len(self.data_summary.motion_gains) not in (0, action_dim)
            or any(not 0 <= rotation.start < rotation.indices.stop <= action_dim for rotation in rotations)
            or (self.monitor_scale is not None and len(self.monitor_scale) != action_dim)
        ):
            raise ValueError("the fields are inconsistent with the embodiment")
        return self


class ServerMetadata(BaseModel):
    """The first message that the server sends on a connection."""

    version: Literal[1] = 1
    policy: PolicyDescription
    max_batch: Count
    max_message_bytes: Count


def encode_options(request: Request) -> dict[str, Any]:
    """Encode all fields of `request` except its observation."""
    return {name: getattr(request, name) for name in INTEGER_OPTIONS} | {
        "reference": None if request.reference is None else np.asarray(request.reference),
        "previous": request.previous and encode_plan(request.previous),
    }


def decode_options(options: Any, observation: Observation, default_seed: int, action_dim: int) -> Request:
    valid_keys = (*INTEGER_OPTIONS, "reference", "previous")
    if not isinstance(options, dict) or any(key not in valid_keys for key in options):
        raise AcotError(f"'{ACOT_KEY}' must be a map with keys from: {', '.join(valid_keys)}.")
    fields: dict[str, Any] = {"seed": default_seed} | options
    for name in INTEGER_OPTIONS:
        if name in fields and (type(fields[name]) is not int or fields[name] < 0):
            raise AcotError(
                f"'{name}' must be a non-negative integer, got {sanitize_text(fields[name], 30)}."
            )
    if fields.get("reference") is not None:
        fields["reference"] = parse_numeric_array("reference", fields["reference"], None, action_dim)
    if fields.get("previous") is not None:
        fields["previous"] = decode_plan(fields["previous"], action_dim)
    return Request(observation, **fields)


def encode_plan(plan: Plan) -> dict[str, Any]:
    return {name: None if value is None else np.asarray(value) for name, value in vars(plan).items()}


def decode_plan(fields: Any, action_dim: int, sample_count: int | None = None) -> Plan:
    if not isinstance(fields, dict):
        raise AcotError(f"A plan must be a map, got {type(fields).__name__}.")
    chunks, steps = _decode_trajectory(fields, "action", sample_count, action_dim)
    if fields.get("reference_samples") is None:
        return Plan(chunks, steps)
    return Plan(chunks, steps, *_decode_trajectory(fields, "reference", sample_count, action_dim))


def _decode_trajectory(
    fields: dict[str, Any], prefix: str, sample_count: int | None, action_dim: int
) -> tuple[np.ndarray, np.ndarray]:
    samples_key, steps_key = f"{prefix}_samples", f"{prefix}_steps"
    samples = parse_numeric_array(samples_key, fields.get(samples_key), sample_count, None, action_dim)
    steps = parse_numeric_array(steps_key, fields.get(steps_key), samples.shape[1])
    if samples.dtype.kind != "f":
        raise AcotError(f"'{samples_key}' must have a floating-point dtype, got {samples.dtype}.")
    if steps[0] < 0 or (steps[1:] <= steps[:-1]).any():
        raise AcotError(f"'{steps_key}' must be non-negative and strictly increasing.")
    return samples, steps
