"""Converts between Gymnasium's spaces and acot's cameras, state vector and action vector."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from acot.data.limits import MAX_DIMENSIONS
from acot.errors import ConfigError, suggest_choice
from acot.types import Limits, make_default_names

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
MIN_GRAYSCALE_SIZE = 16  # A smaller uint8 matrix, such as a game board, is part of the state.


class Leaf(NamedTuple):
    """A space inside nested Dict and Tuple spaces."""

    path: tuple[str | int, ...]
    space: Any

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    def select_value(self, sample: Any) -> np.ndarray:
        return np.asarray(reduce(getitem, self.path, sample))

    def flatten_value(self, sample: Any) -> np.ndarray:
        """A new float vector, which is one-hot for a discrete space. Raises ValueError on a mismatch."""
        value = self.select_value(sample).reshape(self.space.shape)
        if isinstance(self.space, spaces.Box):
            return value.astype(float).ravel()
        cast_value = value.astype(self.space.dtype)
        if (cast_value != value).any() or cast_value not in self.space:
            raise ValueError(f"{value} is not in {self.space}")
        return np.asarray(spaces.flatten(self.space, cast_value), float)


class ObservationLayout:
    """uint8 images are cameras, and the other arrays form the state, in the order of the space."""

    def __init__(self, space: spaces.Space[Any], excluded_keys: Collection[str]) -> None:
        leaves = [leaf for leaf in _iter_leaves(space) if isinstance(leaf.space, ARRAY_SPACES)]
        for key in excluded_keys:
            if not any(_is_under_key(leaf, key) for leaf in leaves):
                hint = (
                    suggest_choice(key, [leaf.name for leaf in leaves]) if len(leaves) > 1 else "Remove it."
                )
                raise ConfigError(f"--suite-option exclude: the observation has no key '{key}'. {hint}")
        leaves = [leaf for leaf in leaves if not any(_is_under_key(leaf, key) for key in excluded_keys)]
        self.cameras = _assign_camera_names([leaf for leaf in leaves if _is_image(leaf.space)])
        self.state_leaves = [leaf for leaf in leaves if not _is_image(leaf.space)]
        if (size := sum(spaces.flatdim(leaf.space) for leaf in self.state_leaves)) > MAX_DIMENSIONS:
            largest = max(self.state_leaves, key=lambda leaf: spaces.flatdim(leaf.space))
            hint = f"Omit it with --suite-option exclude={largest.name}." if largest.path else ""
            raise ConfigError(
                f"The state would have {size:,} values, but the limit is {MAX_DIMENSIONS:,}. The observation "
                f"{largest.name or 'array'} is {largest.space.dtype} {list(largest.space.shape)}, and a "
                f"camera must be uint8 [height, width, 3] or [3, height, width]. {hint}".strip()
            )
        # A policy needs a state, so an observation of only images gets one constant value.
        self.state_names = _list_dimension_names(self.state_leaves, "state") or ("constant",)

    def extract_state(self, observation: Any) -> np.ndarray:
        """A new float32 array [S]."""
        values = [leaf.flatten_value(observation) for leaf in self.state_leaves]
        return np.concatenate(values or [np.zeros(1)]).astype(np.float32)

    def extract_images(self, observation: Any) -> dict[str, np.ndarray]:
        return {name: convert_image(leaf.select_value(observation)) for name, leaf in self.cameras.items()}


class ActionLayout:
    """Actions are flat vectors [A]. A discrete choice is one-hot, and decodes to its largest value."""

    def __init__(self, space: spaces.Space[Any], use_bounds: bool = True) -> None:
        self.space, self.leaves = space, list(_iter_leaves(space))
        is_supported = all(isinstance(leaf.space, ARRAY_SPACES) for leaf in self.leaves)
        if not (is_supported and 1 <= spaces.flatdim(space) <= MAX_DIMENSIONS):
            raise ConfigError(
                "The action space must consist of Box, Discrete, MultiDiscrete or MultiBinary spaces with "
                f"1 to {MAX_DIMENSIONS:,} values, got {space!s:.200}. Convert it with an ActionWrapper."
            )
        self.names = _list_dimension_names(self.leaves, "action")
        lows, highs = zip(*(_get_bounds(leaf.space, use_bounds) for leaf in self.leaves), strict=True)
        self.limits = Limits(np.concatenate(lows), np.concatenate(highs), np.full(len(self.names), np.inf))

    def flatten_action(self, action: Any) -> np.ndarray:
        return np.concatenate([leaf.flatten_value(action) for leaf in self.leaves])

    def unflatten_action(self, command: np.ndarray) -> Any:
        """The element of the space for a `command` within `limits`."""
        return _decode_action(self.space, command)


def convert_image(image: np.ndarray) -> np.ndarray:
    """A uint8 RGB copy [height, width, 3], since an environment may overwrite its buffer at the next step."""
    image = np.atleast_3d(image)
    if image.dtype != np.uint8 or not _has_image_shape(image.shape):
        raise ValueError(f"An image must be uint8 [height, width, 3], got {image.dtype} {list(image.shape)}")
    if image.shape[2] not in (1, 3, 4):
        image = image.transpose(1, 2, 0)
    return image[..., :3].copy() if image.shape[2] > 1 else image.repeat(3, 2)


def _iter_leaves(space: spaces.Space[Any], path: tuple[str | int, ...] = ()) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, subspace in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _iter_leaves(subspace, (*path, key))
    else:
        yield Leaf(path, space)


def _is_under_key(leaf: Leaf, key: str) -> bool:
    return f"{leaf.name}.".startswith(f"{key}.")


def _has_image_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and (shape[2] in (1, 3, 4) or shape[0] in (1, 3))


def _is_image(space: spaces.Space[Any]) -> bool:
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8:
        return False
    return _has_image_shape(space.shape) or (len(space.shape) == 2 and min(space.shape) >= MIN_GRAYSCALE_SIZE)


def _assign_camera_names(leaves: list[Leaf]) -> dict[str, Leaf]:
    """A camera has its own key if that is unique, and otherwise its full path."""
    keys = [leaf.path[-1] if leaf.path else "image" for leaf in leaves]
    counts = Counter(keys)
    names = (
        key if isinstance(key, str) and counts[key] == 1 else leaf.name
        for key, leaf in zip(keys, leaves, strict=True)
    )
    # In an episode file, a slash would start an HDF5 group.
    return {name.replace("/", "."): leaf for name, leaf in zip(names, leaves, strict=True)}


def _list_dimension_names(leaves: list[Leaf], modality: str) -> tuple[str, ...]:
    """A single array gets the default names, which are compatible with the names of any dataset."""
    prefixes = [modality] if len(leaves) == 1 else [leaf.name for leaf in leaves]
    return tuple(
        name
        for prefix, leaf in zip(prefixes, leaves, strict=True)
        for name in make_default_names(prefix, spaces.flatdim(leaf.space))
    )


def _get_bounds(space: spaces.Space[Any], use_bounds: bool) -> tuple[np.ndarray, np.ndarray]:
    if use_bounds and isinstance(space, spaces.Box):
        return space.low.astype(float).ravel(), space.high.astype(float).ravel()
    unbounded = np.full(spaces.flatdim(space), np.inf)  # Clipping one-hot scores would create ties.
    return -unbounded, unbounded


def _decode_action(space: Any, values: np.ndarray) -> Any:
    """Unlike Gymnasium's `unflatten`, it accepts approximate one-hot vectors and integers."""

    def split_values(sizes: Any) -> list[np.ndarray]:
        return np.split(values, np.cumsum(sizes)[:-1])

    if isinstance(space, spaces.Dict | spaces.Tuple):
        subspaces = list(space.values() if isinstance(space, spaces.Dict) else space)
        parts = map(_decode_action, subspaces, split_values(list(map(spaces.flatdim, subspaces))))
        return dict(zip(space, parts, strict=True)) if isinstance(space, spaces.Dict) else tuple(parts)
    if isinstance(space, spaces.Discrete):
        return int(space.start + values.argmax())
    if isinstance(space, spaces.MultiDiscrete):
        values = space.start.ravel() + [scores.argmax() for scores in split_values(space.nvec.ravel())]
    elif isinstance(space, spaces.MultiBinary):
        values = values > 0.5
    elif space.dtype.kind != "f":
        values = values.round()
    return values.astype(space.dtype).reshape(space.shape)
