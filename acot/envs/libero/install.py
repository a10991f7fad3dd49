"""Imports the LIBERO package without side effects, and locates its assets and initial states."""

import logging
import os
from functools import cache
from importlib import import_module, metadata, util
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np

from acot.envs.graphics import select_renderer
from acot.errors import AcotError, format_truncated_list, import_extra
from acot.utils import hub

ASSETS_VARIABLE = "ACOT_LIBERO_ASSETS"
HUB_ASSETS = "hf://lerobot/libero-assets"
ASSET_DIRECTORIES = (
    "articulated_objects",
    "scenes",
    "stable_hope_objects",
    "stable_scanned_objects",
    "textures",
    "turbosquid_objects",
)
FIRST_UNSUPPORTED_MUJOCO = (3, 4)


def validate_mujoco_version(version: str) -> None:
    if tuple(int(part) for part in version.split(".")[:2]) >= FIRST_UNSUPPORTED_MUJOCO:
        raise AcotError(
            f"LIBERO does not support MuJoCo {version}: from 3.4 on, objects settle centimeters away from "
            'their intended initial positions. Run: pip install "mujoco>=3.3,<3.4". '
            "Or select an environment with that version using --python."
        )


def find_package_directory() -> Path | None:
    """The directory of `libero.libero`, without importing it."""
    spec = util.find_spec("libero") and util.find_spec("libero.libero")
    return Path(spec.origin).parent if spec and spec.origin else None


def is_libero_plus(directory: Path) -> bool:
    """LIBERO-Plus has the same package name as LIBERO."""
    return (directory / "benchmark" / "task_classification.json").exists()


@cache
def import_libero() -> Any:
    """Import `libero.libero`, which by default prompts for input and writes to the home directory."""
    if not find_package_directory():
        return import_extra("libero.libero", "libero", "LIBERO")
    validate_mujoco_version(metadata.version("mujoco"))
    select_renderer()
    logging.getLogger("robosuite_logs").setLevel(logging.ERROR)  # robosuite warns of an optional file.
    with (
        TemporaryDirectory() as config_directory,
        patch.dict(os.environ, LIBERO_CONFIG_PATH=config_directory),
    ):
        Path(config_directory, "config.yaml").touch()
        libero: Any = import_extra("libero.libero", "libero", "LIBERO")
        import_module("libero.libero.utils")  # This module also prompts on import.
    libero.get_libero_path = lambda key: str(libero.get_default_path_dict()[key])
    return libero


def find_assets() -> Path:
    """The directory of the meshes and textures, which are not in the wheel."""
    if configured_path := os.environ.get(ASSETS_VARIABLE):
        directory, source = (
            Path(configured_path).expanduser().resolve(),
            f"{ASSETS_VARIABLE}={configured_path}",
        )
    else:
        try:
            directory, source = hub.download_snapshot(HUB_ASSETS, "dataset"), HUB_ASSETS
        except AcotError as error:
            raise AcotError(f"{error}\nOr set {ASSETS_VARIABLE} to LIBERO's assets directory.") from None
    if missing := [name for name in ASSET_DIRECTORIES if not (directory / name).is_dir()]:
        raise AcotError(
            f"{source} is missing {format_truncated_list(missing)}. Set {ASSETS_VARIABLE} to a copy of "
            f"{HUB_ASSETS}, or to libero/libero/assets in a checkout of LIBERO."
        )
    return directory


def compute_assets_fingerprint(assets_directory: Path) -> str:
    """Distinguishes copies with different meshes or textures, independently of the machine."""
    files = [
        path for name in ASSET_DIRECTORIES for path in (assets_directory / name).rglob("*") if path.is_file()
    ]
    return f"{len(files)} files, {sum(path.stat().st_size for path in files)} bytes"


def load_initial_states(path: Path) -> np.ndarray:
    """[N, 1 + nq + nv]. The file is a pickle, so only NumPy arrays are allowed in it."""
    import torch

    reconstruct = np.empty(0).__reduce__()[0]
    safe_globals = [
        (reconstruct, "numpy.core.multiarray._reconstruct"),
        np.ndarray,
        np.dtype,
        np.dtypes.Float64DType,
    ]
    with torch.serialization.safe_globals(safe_globals):  # type: ignore[arg-type]
        return np.atleast_2d(torch.load(path, weights_only=True))
