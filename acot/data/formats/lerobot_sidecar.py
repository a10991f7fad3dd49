"""meta/acot.json: metadata that the LeRobot format lacks. lerobot warns about unknown keys in info.json."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, model_validator

from acot.data.decoding import read_text, translate_json_errors
from acot.errors import DatasetError
from acot.types import Embodiment

SIDECAR_PATH = "meta/acot.json"
FORMAT_VERSION = 1


class Sidecar(BaseModel):
    format_version: int = FORMAT_VERSION
    embodiment: Embodiment
    applied: dict[str, Any] = {}  # The [data] settings that the conversion applied
    succeeded: list[int] = []  # Indices of the episodes that are labeled as successful
    failed: list[int] = []  # Indices of the failed episodes
    validation: list[int] = []  # Indices of the episodes in the source's validation split

    @model_validator(mode="after")
    def _validate_state_indices(self) -> "Sidecar":
        state_dim = self.embodiment.state_dim
        for action in self.embodiment.actions:
            if action.state_index not in (None, *range(state_dim)):
                raise ValueError(
                    f"state_index {action.state_index} of '{action.name}' is out of range [0, {state_dim})"
                )
        return self


def read_sidecar(root: Path) -> Sidecar | None:
    if not (file := root / SIDECAR_PATH).is_file():
        return None
    with translate_json_errors(file):
        sidecar = Sidecar.model_validate_json(read_text(file))
    if sidecar.format_version > FORMAT_VERSION:
        raise DatasetError(f"{file}: format version {sidecar.format_version} needs a newer acot. Upgrade it.")
    return sidecar


def build_camera_keys(cameras: Sequence[str]) -> dict[str, str]:
    """Map each camera to a feature key: a unique directory name with the prefix that LeRobot expects."""
    keys: dict[str, str] = {}
    for camera in cameras:
        key = re.sub(r"[^\w.-]|\.$", "_", camera)
        key = key if key.startswith("observation.image") else f"observation.images.{key}"
        while key.lower() in map(str.lower, keys.values()):
            key += "_"
        keys[camera] = key
    return keys
