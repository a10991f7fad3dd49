"""acot's .h5 episode files, which have the ALOHA layout. See docs/reference/dataset-formats.md."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from acot.data.formats.hdf5_files import open_file
from acot.data.limits import validate_table_size
from acot.types import Embodiment, Episode, Plan
from acot.utils.filesystem import write_atomically

FORMAT_VERSION = 1
VERSION_KEY = "acot_format_version"
ACTION_KEY, STATE_KEY, IMAGES_KEY = "action", "observations/qpos", "observations/images"
INSTRUCTIONS_KEY, PLANS_KEY, APPLIED_SETTINGS_KEY = "instructions", "plans", "applied_settings"
PROVENANCE_KEY, VALIDATION_KEY = "provenance", "validation"
CHUNK_BYTES = 2**20  # Uncompressed size of one HDF5 chunk of images


def write_episode(
    path: Path,
    embodiment: Embodiment,
    episode: Episode,
    images: Mapping[str, Iterable[np.ndarray]],
    *,
    success: bool | None = None,
    plans: Mapping[int, Plan] | None = None,
    applied: Mapping[str, Any] | None = None,
    provenance: Mapping[str, Any] | None = None,
    is_validation: bool = False,
) -> None:
    """Write an episode losslessly and atomically, streaming the images.

    `images` has each camera's T images: all uint8 RGB [height, width, 3], or all encoded as uint8 [bytes].
    `plans` is keyed by frame. Even if empty, it marks a rollout, which readers skip unless `success=True`.
    `applied` has the settings that a conversion applied, and `provenance` the episode's other inputs.
    """
    embodiment_fields = asdict(embodiment)
    # HDF5 strings cannot contain NUL.
    instructions = [text.replace("\0", "") for text in episode.instructions]
    attributes = {
        VERSION_KEY: FORMAT_VERSION,
        "fps": embodiment_fields.pop("fps"),
        "embodiment": json.dumps(embodiment_fields),
        "instruction": next(iter(instructions), ""),
        "color_order": "rgb",
        "success": success,
        APPLIED_SETTINGS_KEY: json.dumps(applied) if applied else None,
        PROVENANCE_KEY: json.dumps(provenance) if provenance else None,
        VALIDATION_KEY: is_validation or None,
    }
    with write_atomically(path) as temporary_path, h5py.File(temporary_path, "w") as root:
        root.attrs.update({name: value for name, value in attributes.items() if value is not None})
        root[ACTION_KEY] = np.asarray(episode.action, np.float32)
        root[STATE_KEY] = np.asarray(episode.state, np.float32)
        if len(set(instructions)) > 1:
            root.create_dataset(INSTRUCTIONS_KEY, data=instructions, dtype=h5py.string_dtype())
        for camera in embodiment.cameras:
            _write_images(root, f"{IMAGES_KEY}/{camera}", images[camera], len(episode))
        if plans is not None:
            root.create_group(PLANS_KEY)
        for frame, plan in (plans or {}).items():
            for field, values in vars(plan).items():
                if values is not None:
                    root[f"{PLANS_KEY}/{frame}/{field}"] = values


def _write_images(root: h5py.File, name: str, images: Iterable[np.ndarray], frame_count: int) -> None:
    remaining = iter(images)
    first_image = next(remaining, np.zeros((1, 1, 3), np.uint8))
    if first_image.ndim == 1:
        encoded = root.create_dataset(name, (frame_count,), h5py.vlen_dtype(np.uint8))
        for frame, image in enumerate(islice(chain([first_image], remaining), frame_count)):
            encoded[frame] = image
        return
    chunk_length = max(1, min(frame_count, CHUNK_BYTES // first_image.size))
    chunks = (chunk_length, *first_image.shape) if frame_count else True
    video = root.create_dataset(
        name,
        (frame_count, *first_image.shape),
        np.uint8,
        chunks=chunks,
        compression="gzip",
        compression_opts=1,
    )
    remaining = chain([first_image], remaining)
    for start in range(0, frame_count, chunk_length):
        video[start : start + chunk_length] = np.stack(list(islice(remaining, chunk_length)))


def read_applied_settings(path: Path) -> dict[str, Any]:
    with open_file(path) as root:
        return dict(json.loads(root.attrs.get(APPLIED_SETTINGS_KEY, "{}")))


def read_provenance(path: Path) -> dict[str, Any]:
    with open_file(path) as root:
        return dict(json.loads(root.attrs.get(PROVENANCE_KEY, "{}")))


def read_plans(path: Path) -> dict[int, Plan]:
    """The plans of a recorded rollout, by the frame of their observation. A demonstration has none."""
    with open_file(path) as root:
        return {
            int(frame): Plan(**{field: _read_plan_field(path, values) for field, values in group.items()})
            for frame, group in sorted(root.get(PLANS_KEY, {}).items(), key=lambda item: int(item[0]))
        }


def _read_plan_field(file: Path, values: h5py.Dataset) -> np.ndarray:
    validate_table_size(file, values.name, math.prod(values.shape[:-1]), values.shape[-1])
    return values[()]
