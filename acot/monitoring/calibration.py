"""Reads and writes the monitor's calibrated threshold, which is stored in the checkpoint directory."""

import tempfile
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from acot.errors import CheckpointError
from acot.monitoring.monitor import ScoreConditions
from acot.utils.filesystem import write_text
from acot.utils.hub import is_hub_uri

CALIBRATION_FILE = "monitor.json"
FORMAT_VERSION = 2  # Version 2 added `conditions`.


class Calibration(BaseModel):
    """The contents of CALIBRATION_FILE."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    format_version: Annotated[int, Field(le=FORMAT_VERSION)] = FORMAT_VERSION
    threshold: Annotated[float, Field(ge=0)]
    false_alarm_rate: Annotated[float, Field(gt=0, lt=1)]  # Fraction of successful episodes with any alarm
    episodes: int  # Number of successful calibration episodes
    source: str  # The calibration suite or dataset
    conditions: ScoreConditions | None = None  # None in format 1


def validate_local_checkpoint(name: str) -> None:
    """Reject a Hub checkpoint before its download. The next revision would discard a cached threshold."""
    if is_hub_uri(name):
        raise CheckpointError(
            f"{name}: calibration writes to the checkpoint directory, but this checkpoint is on the Hub. "
            "Copy it with `hf download OWNER/NAME --local-dir DIR`, and calibrate DIR."
        )


def validate_writable_checkpoint(checkpoint: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=checkpoint).close()
    except OSError as error:
        raise CheckpointError(
            f"{checkpoint}: calibration writes to this directory, which cannot be written "
            f"({error.strerror}). Calibrate a copy of it."
        ) from None


def write_calibration(checkpoint: Path, calibration: Calibration) -> None:
    write_text(checkpoint / CALIBRATION_FILE, calibration.model_dump_json(indent=1))


def read_calibration(checkpoint: Path) -> Calibration | None:
    if not (file := checkpoint / CALIBRATION_FILE).exists():
        return None
    try:
        return Calibration.model_validate_json(file.read_bytes())
    except ValidationError:
        raise CheckpointError(
            f"{file}: the calibration is corrupt, or from a newer release. "
            "Delete it, and run `acot eval --calibrate` again."
        ) from None
