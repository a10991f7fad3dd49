"""Converts another project's statistics, so that the codec reproduces its normalization exactly."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from acot.codec.statistics import STANDARD_NORMAL_Q99, Statistics, estimate_range
from acot.errors import CheckpointError
from acot.interop.import_options import Normalization

OPENPI_EPSILON = 1e-6  # An unbounded codec adds the same epsilon.


@dataclass(frozen=True)
class SourceStatistics:
    """The source's statistics of one quantity. `columns` has a subset of mean, std, q01, ..., each [D]."""

    file: Path
    quantity: str
    columns: Mapping[str, np.ndarray]

    def __post_init__(self) -> None:
        shapes = {column.shape for column in self.columns.values()}
        is_finite = all(np.isfinite(column).all() for column in self.columns.values())
        if len(shapes) != 1 or len(shapes.pop()) != 1 or not is_finite or not self.width:
            raise CheckpointError(
                f"{self.file}: the statistics of {self.quantity} must be finite lists of one length."
            )

    @property
    def width(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.columns:
            raise CheckpointError(
                f"{self.file}: {self.quantity} has no '{name}', which the normalization needs."
            )
        return self.columns[name]


# A project's normalization: returns the center and the scale, each [D].
ScalingRule = Callable[[SourceStatistics], tuple[np.ndarray, np.ndarray]]


def compute_range_scaling(low: np.ndarray, span: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the center and the scale that map `low` to -1 and `low + span` to 1."""
    return low + span / 2, span / 2


OPENPI_RULES: dict[Normalization, ScalingRule] = {
    "mean_std": lambda source: (source["mean"], source["std"] + OPENPI_EPSILON),
    "quantile": lambda source: compute_range_scaling(
        source["q01"], source["q99"] - source["q01"] + OPENPI_EPSILON
    ),
}


def convert_statistics(
    source: SourceStatistics, rule: ScalingRule, method: Normalization, width: int
) -> Statistics:
    """Return statistics of the first `width` dimensions, whose unbounded scaling by `method` equals `rule`.

    Missing statistics are estimated. They are used only to detect states in other units.
    """
    center, scale = rule(source)
    if (scale <= 0).any():
        raise CheckpointError(f"{source.file}: the statistics of {source.quantity} have a negative scale.")
    columns = {"mean": center, "std": scale, **source.columns}
    half_range = STANDARD_NORMAL_Q99 * columns["std"]
    columns = {"q01": columns["mean"] - half_range, "q99": columns["mean"] + half_range} | columns
    low, high = estimate_range(columns["mean"], columns["std"], columns["q01"], columns["q99"])
    columns = {"min": low, "max": high} | columns
    if method == "mean_std":
        columns |= {"mean": center, "std": scale - OPENPI_EPSILON}
    else:
        # A gripper often equals q01 exactly. Rounding must not normalize it below -1, into another bin.
        margin = 8 * np.spacing(np.abs(center) + scale + OPENPI_EPSILON)
        columns |= {"q01": center - scale - margin, "q99": center + scale - OPENPI_EPSILON}
    return Statistics(
        **{name: tuple(columns[name][:width].tolist()) for name in Statistics.__dataclass_fields__}
    )
