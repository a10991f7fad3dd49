"""A reason why two signatures are incompatible, and the setting that resolves it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np

from acot.compatibility.signature import Source
from acot.errors import AcotError

MismatchKind = Literal[
    "robot",
    "names",
    "convention",
    "missing_metadata",
    "action_type",
    "units",
    "range",
    "fps",
    "cameras",
    "orientation",
]

DECLARATION_TABLES = "[data.action_space] of the config, or [data_action_space] of the profile"
ACTION_SPACE_HINT = f"Declare actions other than joint positions in {DECLARATION_TABLES}."
# The setting that resolves a mismatch, by the source of `actual`
HINTS: dict[Source, dict[MismatchKind, str]] = {
    "arm": {
        "robot": 'If it is the same robot, set robot_type = "" in the profile.',
        "names": "If they are the same joints, set names in the profile.",
        "action_type": f"{ACTION_SPACE_HINT} data.action selects another column.",
        "units": "Set joint_unit and gripper_unit in the profile to the units of the data.",
        "fps": "Set fps in the profile to that of the data.",
        "cameras": "Name the profile's [cameras.NAME] tables as in the training data.",
        "orientation": "Add that angle to the camera's rotate in the profile.",
    },
    "dataset": {
        "robot": "If it is the same robot, set data.robot.",
        "names": "Select and order the values with data.state_dims and data.action_dims, or rename them "
        "with data.state_names and data.action_names.",
        "action_type": "Select another column with data.action.",
        "units": "Select columns in the same units with data.state and data.action, or convert the values.",
        "fps": "If the stored frequency is wrong, set data.fps.",
        "cameras": 'Select or rename cameras with data.cameras = { NAME = "STORED_NAME" }.',
        "orientation": "Add that angle to data.rotate, or set data.rotate = 0 to accept the stored images.",
    },
    "client": {
        "action_type": "openpi's DROID example executes joint velocities. Set `acot serve --droid-actions` "
        "to what this client executes: velocity or position.",
        "orientation": "Rotate the image in the client.",
    },
}


@dataclass(frozen=True)
class Mismatch:
    """`description` is a clause about `actual`. `hint` replaces the entry of HINTS."""

    kind: MismatchKind
    description: str
    hint: str = ""

    def __str__(self) -> str:
        return self.description


def raise_mismatches(
    mismatches: Collection[Mismatch], source: Source, message_prefix: str, final_hint: str = ""
) -> None:
    """Raise "PREFIX: MISMATCHES. HINTS" if there are `mismatches`. `source` is `actual.source`."""
    if mismatches:
        hints = (mismatch.hint or HINTS.get(source, {}).get(mismatch.kind, "") for mismatch in mismatches)
        message = f"{message_prefix}: {'; '.join(map(str, mismatches))}."
        raise AcotError(" ".join([message, *filter(None, dict.fromkeys([*hints, final_hint]))]))


def format_range(bounds: np.ndarray, index: int) -> str:
    return f"{bounds[0, index]:.3g} to {bounds[1, index]:.3g}"
