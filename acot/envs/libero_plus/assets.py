"""Detects missing scenes, textures and objects without loading a simulation."""

import re
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

ASSETS_HINT = "Unzip assets.zip from hf://Sylvest/LIBERO-plus into its libero/libero/assets"


def parse_problem(text: str) -> tuple[str, list[str]]:
    """A BDDL file's problem name and movable object types, in lower case as in LIBERO's registries."""
    problem, objects = re.findall(r"\((?:problem|:objects)\s([^)]*)\)", text)
    return problem.strip().lower(), re.findall(r"\s-\s+(\S+)", objects.lower())


@cache
def describe_missing_assets(bddl_path: Path, assets_directory: Path) -> str:
    """Empty if the task can run. The text has no local path, since it must be equal across shards."""
    problem, objects = parse_problem(bddl_path.read_text(encoding="utf-8"))
    if not _has_scene(problem, assets_directory):
        return f"LIBERO-Plus's additional scenes and textures are missing. {ASSETS_HINT}"
    if not all(map(_has_object, objects)):
        return f"LIBERO-Plus's additional objects are missing. {ASSETS_HINT}"
    return ""


@cache
def _has_scene(problem: str, assets_directory: Path) -> bool:
    """A problem class exposes its files only in the arguments that it passes to its base constructor."""
    domain: Any = import_module("libero.libero.envs.bddl_base_domain")
    get_texture_filename = import_module("libero.libero.envs.arenas.style").get_texture_filename
    view_keys = ("horizon_view", "vertical_view", "scale_factor", "end_point_rot", "end_point_vertical")
    base_kwargs: dict[str, Any] = {}
    with patch.object(domain.BDDLBaseDomain, "__init__", lambda *_, **kwargs: base_kwargs.update(kwargs)):
        domain.TASK_MAPPING[problem]("", robots=[], init_state=0, **dict.fromkeys(view_keys, 0))
    textures = [
        get_texture_filename(surface, base_kwargs["scene_properties"][f"{surface}_style"])
        for surface in ("floor", "wall")
    ]
    return all(
        (assets_directory / filename).exists()
        for filename in [base_kwargs["scene_xml"], *map("textures/{}".format, textures)]
    )


@cache
def _has_object(object_type: str) -> bool:
    try:
        import_module("libero.libero.envs.objects").get_object_fn(object_type)(name=object_type)
    except Exception as error:  # Other errors are reported by the episodes that they affect.
        return not isinstance(error, FileNotFoundError)
    return True
