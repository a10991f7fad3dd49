"""Selecting and renaming state and action dimensions."""

from dataclasses import replace
from pathlib import Path

from acot.config import DatasetConfig, find_dimensions
from acot.data.columns import infer_action_dimensions
from acot.errors import ConfigError
from acot.types import Embodiment, make_default_names


def select_dimensions(
    path: Path, embodiment: Embodiment, config: DatasetConfig
) -> tuple[Embodiment, list[int], list[int]]:
    """Return the reduced embodiment, and the selected indices in the stored state and action."""
    state_indices, state_names = _select_modality_dimensions(
        path, "state", embodiment.state_names, config.state_dims, config.state_names
    )
    action_indices, action_names = _select_modality_dimensions(
        path, "action", embodiment.action_names, config.action_dims, config.action_names
    )
    new_state_indices = {old_index: new_index for new_index, old_index in enumerate(state_indices)}
    actions = []
    for index, inferred in zip(
        action_indices, infer_action_dimensions(action_names, state_names), strict=True
    ):
        stored = embodiment.actions[index]
        state_index = None if stored.state_index is None else new_state_indices.get(stored.state_index)
        kind = inferred.kind if stored.kind == "unknown" else stored.kind
        if state_index is None and (config.state_names or config.action_names):
            state_index = inferred.state_index
        dimension = replace(stored, name=inferred.name, state_index=state_index)
        actions.append(replace(dimension, kind=kind) if config.action_names else dimension)
    return replace(embodiment, state_names=state_names, actions=tuple(actions)), state_indices, action_indices


def _select_modality_dimensions(
    path: Path,
    modality: str,
    stored_names: tuple[str, ...],
    requested: list[int | str] | None,
    names: list[str] | None,
) -> tuple[list[int], tuple[str, ...]]:
    if not stored_names:  # The columns are ambiguous, which is reported separately.
        return [], ()
    indices = (
        find_dimensions(f"{path}: data.{modality}_dims", requested, stored_names)
        if requested
        else list(range(len(stored_names)))
    )
    if names and not len(names) == len(set(names)) == len(indices):
        raise ConfigError(
            f"{path}: data.{modality}_names must have {len(indices)} unique names, one per dimension, "
            f"got {names}."
        )
    if not names and stored_names == make_default_names(modality, len(stored_names)):
        return indices, make_default_names(modality, len(indices))
    return indices, tuple(names or (stored_names[index] for index in indices))
