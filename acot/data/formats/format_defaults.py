"""Dimension names, units and kinds that a format defines by convention, and that its files do not store."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from acot.data.columns import ColumnSelection
from acot.types import ActionKind, Dimension, Embodiment, make_default_names

# By column name. An action dimension and a state dimension with the same name measure the same quantity.
ColumnDimensions = Mapping[str, Sequence[Dimension]]


def create_dimensions(names: str, unit: str = "", kind: ActionKind = "position") -> list[Dimension]:
    """Create one dimension for each of the space-separated `names`."""
    return [Dimension(name, unit, kind) for name in names.split()]


def create_joint_dimensions(prefix: str, count: int) -> list[Dimension]:
    return [Dimension(name, "rad", "position") for name in make_default_names(prefix, count)]


def build_default_embodiment(
    columns: ColumnSelection,
    widths: Mapping[str, int],
    column_dimensions: ColumnDimensions,
    cameras: Sequence[str],
    fps: float | None,
) -> Embodiment:
    """A column whose width differs from its entry in `column_dimensions` gets generic dimensions."""
    matching = {
        column: column_dimensions[column]
        for column, width in widths.items()
        if len(column_dimensions.get(column, ())) == width
    }
    names = {column: [dimension.name for dimension in dimensions] for column, dimensions in matching.items()}
    embodiment = columns.build_embodiment(widths, cameras, fps, declared_names=names)
    dimension_by_name = {
        dimension.name: dimension
        for column in columns.selected["action"]
        for dimension in matching.get(column, ())
    }
    actions = (
        replace(dimension_by_name.get(action.name, action), state_index=action.state_index)
        for action in embodiment.actions
    )
    return replace(embodiment, actions=tuple(actions))
