"""Selecting a dataset's columns and cameras, and naming the state and action dimensions."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from acot.config import DatasetConfig
from acot.data.limits import validate_table_size
from acot.errors import ConfigError, suggest_choice
from acot.types import DatasetProblem, Dimension, Embodiment, make_default_names

MODALITIES = ("state", "action")
# By modality, the column lists that a format's own tools concatenate. The first complete list is used.
DefaultColumns = Mapping[str, Sequence[Sequence[str]]]

_MODALITY_PREFIX = re.compile(r"^(?:(?:observation|obs|state|action)s?[./])+")
_ACTION_NAME = re.compile("action|command|cmd", re.IGNORECASE)
_FUTURE_NAME = re.compile(r"(?:^|[./])(?:next|reward|done)", re.IGNORECASE)


def format_toml(value: object) -> str:
    """Format a string or a list as a TOML value."""
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class ColumnSelection:
    """The columns to concatenate for "state" and "action". An ambiguous modality has no columns."""

    selected: dict[str, list[str]]
    problems: list[DatasetProblem]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(column for modality in MODALITIES for column in self.selected[modality]))

    def join_values(
        self, file: Path, modality: str, values: Mapping[str, np.ndarray], row_count: int
    ) -> np.ndarray:
        """Concatenate the columns, each [row_count, width], into float32 [row_count, total width]."""
        arrays = [values[column] for column in self.selected[modality]]
        if not arrays:
            return np.zeros((row_count, 0), np.float32)
        validate_table_size(file, f"the {modality}", row_count, sum(array.shape[1] for array in arrays))
        with np.errstate(over="ignore"):  # Validation reports the infinity and its frame.
            return np.concatenate(arrays, axis=1, dtype=np.float32)

    def build_embodiment(
        self,
        widths: Mapping[str, int],
        cameras: Sequence[str],
        fps: float | None = None,
        robot: str = "",
        declared_names: Mapping[str, Sequence[str]] | None = None,
    ) -> Embodiment:
        """`widths` and `declared_names` are keyed by column."""
        state, action = (
            _get_dimension_names(modality, self.selected[modality], widths, declared_names or {})
            for modality in MODALITIES
        )
        return Embodiment(robot, state, infer_action_dimensions(action, state), tuple(cameras), fps)


def select_columns(
    path: Path, numeric_columns: Sequence[str], defaults: DefaultColumns, config: DatasetConfig
) -> ColumnSelection:
    """Select data.state and data.action, or else the format's defaults."""
    action = _resolve_columns(path, "action", config.action, numeric_columns, numeric_columns, defaults)
    # A state that contains the action or its outcome would leak the target into the policy's input.
    state_candidates = [
        name
        for name in numeric_columns
        if any(name in columns for columns in defaults["state"])
        or not (name in action or _ACTION_NAME.search(name) or _FUTURE_NAME.search(name))
    ]
    selected = {
        "state": _resolve_columns(path, "state", config.state, numeric_columns, state_candidates, defaults),
        "action": action,
    }
    candidates = {
        "state": [name for name in state_candidates if "state" in name] or state_candidates,
        "action": [name for name in numeric_columns if _ACTION_NAME.search(name)]
        or [name for name in numeric_columns if name not in selected["state"]],
    }
    problems = [
        DatasetProblem(
            "error",
            f"there is no column that can be the {modality}. Add one to the dataset, or set data.{modality}.",
            code="missing_column",
        )
        for modality in MODALITIES
        if not selected[modality] and not candidates[modality]
    ]
    if ambiguous_modalities := [
        modality for modality in MODALITIES if not selected[modality] and candidates[modality]
    ]:
        heading = (
            f"the columns of the {' and the '.join(ambiguous_modalities)} are ambiguous. "
            "Add this to the config, and keep only the columns to concatenate:"
        )
        lines = [f"{modality} = {format_toml(candidates[modality])}" for modality in ambiguous_modalities]
        problems.append(
            DatasetProblem("error", "\n  ".join([heading, "[data]", *lines]), code="ambiguous_columns")
        )
    return ColumnSelection(selected, problems)


def _resolve_columns(
    path: Path,
    modality: str,
    requested: list[str] | None,
    numeric_columns: Sequence[str],
    candidates: Sequence[str],
    defaults: DefaultColumns,
) -> list[str]:
    """The requested columns, or else the format's defaults, or else none."""
    columns = [name if name in numeric_columns else name.lstrip("/") for name in requested or ()]
    for name in columns:
        if name not in numeric_columns:
            raise ConfigError(
                f"{path}: data.{modality}: '{name}' is not a numeric column. "
                f"{suggest_choice(name, candidates)}"
            )
    return columns or next(
        (list(default) for default in defaults[modality] if set(default) <= set(numeric_columns)), []
    )


def select_cameras(path: Path, available: Sequence[str], config: DatasetConfig) -> tuple[str, ...]:
    """The stored names of the cameras in data.cameras, in that order, or else all available cameras."""
    requested = list(config.camera_sources.values())
    for name in requested:
        if name not in available:
            hint = suggest_choice(name, available) if available else "The dataset has none."
            raise ConfigError(f"{path}: data.cameras: there is no camera '{name}'. {hint}")
    return tuple(dict.fromkeys(requested or available))


def infer_action_dimensions(names: Sequence[str], state_names: Sequence[str]) -> tuple[Dimension, ...]:
    """Infer the grippers and each action's state dimension from the names. Other kinds are "unknown"."""
    state_suffixes = [_MODALITY_PREFIX.sub("", name) for name in state_names]

    def find_state_index(name: str) -> int | None:
        if name in state_names:
            return state_names.index(name)
        suffix = _MODALITY_PREFIX.sub("", name)
        return state_suffixes.index(suffix) if state_suffixes.count(suffix) == 1 else None

    return tuple(
        Dimension(
            name,
            kind="gripper" if "gripper" in name.lower() else "unknown",
            state_index=find_state_index(name),
        )
        for name in names
    )


def _get_dimension_names(
    modality: str,
    columns: Sequence[str],
    widths: Mapping[str, int],
    declared_names: Mapping[str, Sequence[str]],
) -> tuple[str, ...]:
    """A unique name for each dimension of the concatenated columns."""
    column_name_pairs = []
    for column in columns:
        width, names = widths[column], declared_names.get(column, ())
        if not len(names) == len(set(names)) == width:
            if len(columns) == 1:
                return make_default_names(modality, width)
            names = [column] if width == 1 else make_default_names(column, width)
        column_name_pairs += [(column, name) for name in names]
    name_counts = Counter(name for _, name in column_name_pairs)
    return tuple(name if name_counts[name] == 1 else f"{column}.{name}" for column, name in column_name_pairs)
