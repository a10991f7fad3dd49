"""Headless rendering, for the simulators that use OpenGL."""

import os
import sys
from ctypes.util import find_library
from pathlib import Path

from acot.errors import AcotError

# For each value of MUJOCO_GL: each set of alternative libraries, and its Debian and Ubuntu package
REQUIRED_LIBRARIES: dict[str, dict[tuple[str, ...], str]] = {
    "osmesa": {("OSMesa",): "libosmesa6"},
    "egl": {("EGL",): "libegl1", ("OpenGL", "GL"): "libopengl0"},
}


def select_renderer() -> str:
    """Set MUJOCO_GL unless it is already set, and return it. MuJoCo reads it once, on import."""
    if sys.platform != "linux":
        return os.environ.get("MUJOCO_GL", "default")
    has_gpu = Path("/dev/nvidiactl").exists() and find_library("EGL_nvidia")
    renderer = os.environ.get("MUJOCO_GL", "").strip().lower() or ("egl" if has_gpu else "osmesa")
    os.environ["MUJOCO_GL"] = renderer
    if renderer in ("glfw", "glx") and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise AcotError(f"MUJOCO_GL={renderer} requires a display, but none is set. Run: unset MUJOCO_GL")
    required = REQUIRED_LIBRARIES.get(renderer, {})
    if missing := [names for names in required if not any(map(find_library, names))]:
        raise AcotError(
            f"Headless rendering (MUJOCO_GL={renderer}) requires the system library lib{missing[0][0]}. "
            f"On Debian or Ubuntu, run: sudo apt-get install {' '.join(required[names] for names in missing)}"
        )
    return renderer
