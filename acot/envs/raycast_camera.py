"""A ray-casting renderer, which needs no graphics library.

MuJoCo 3.3 returns no surface normals. They are computed here, so every version renders the same image.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import mujoco
import numpy as np

BACKGROUND_COLOR = np.array([236, 239, 244], np.uint8)
BOX, CYLINDER, CAPSULE = (
    int(getattr(mujoco.mjtGeom, f"mjGEOM_{name}")) for name in ("BOX", "CYLINDER", "CAPSULE")
)
MULTI_RAY_KWARGS = {"normal": None} if "normal" in mujoco.mj_multiRay.__doc__ else {}


@dataclass(frozen=True)
class RenderStyle:
    """The lighting and the table's texture."""

    light_direction: tuple[float, ...] = (0.4, -0.3, 0.866)  # Unit vector toward the light
    ambient: float = 0.6  # Brightness of a surface that faces away from the light
    tint: tuple[float, ...] | None = None  # RGB multipliers
    checker_color: tuple[float, ...] | None = None  # RGB in [0, 1] of the table's checkerboard squares
    checker_size: tuple[float, ...] = (0.1, 0.1)  # Meters


def render_image(model: Any, data: Any, camera: str, image_size: int, style: RenderStyle) -> np.ndarray:
    """The camera's square view as uint8 RGB, [size, size, 3]."""
    camera_id = model.camera(camera).id
    origin = data.cam_xpos[camera_id]
    rays = (
        _compute_pixel_rays(image_size, float(model.cam_fovy[camera_id]))
        @ data.cam_xmat[camera_id].reshape(3, 3).T
    )
    geoms, distances = np.empty(len(rays), np.int32), np.empty(len(rays))
    mujoco.mj_multiRay(
        model,
        data,
        origin,
        rays.ravel(),
        None,
        True,
        -1,
        geoms,
        distances,
        nray=len(rays),
        cutoff=mujoco.mjMAXVAL,
        **MULTI_RAY_KWARGS,
    )
    colors = np.vstack([model.geom_rgba[:, :3] * 255, BACKGROUND_COLOR])  # A miss is geom -1: the last row.
    image = colors.astype(np.uint8).take(geoms, 0)

    table_id = model.geom("table").id
    if style.checker_color:
        squares = ((origin + rays * distances[:, None])[:, :2] // style.checker_size).sum(1)
        image[(geoms == table_id) & (squares % 2 == 1)] = np.multiply(style.checker_color, 255)
    shaded_pixels = np.flatnonzero(geoms > table_id)
    hit_geoms = geoms[shaded_pixels]
    cosines = _compute_light_cosines(
        model, data, hit_geoms, origin + rays[shaded_pixels] * distances[shaded_pixels, None], style
    )
    image[shaded_pixels] = (
        colors[hit_geoms] * (style.ambient + (1 - style.ambient) * cosines.clip(0, 1))[:, None]
    )
    if style.tint:
        image = (image * style.tint).clip(0, 255).astype(np.uint8)
    return image.reshape(image_size, image_size, 3)


def project_points(model: Any, data: Any, camera: str, image_size: int, points: np.ndarray) -> np.ndarray:
    """Project world `points` [N, 3] to the pixel coordinates [N, 2] of `render_image`: x right, y down."""
    camera_id = model.camera(camera).id
    local_points = (points - data.cam_xpos[camera_id]) @ data.cam_xmat[camera_id].reshape(3, 3)
    normalized_points = (
        local_points[:, :2] / -local_points[:, 2:] / np.tan(np.radians(model.cam_fovy[camera_id]) / 2)
    )
    return (1 + normalized_points * [1, -1]) * image_size / 2


@cache
def _compute_pixel_rays(image_size: int, field_of_view: float) -> np.ndarray:
    """Unit rays through the pixel centers, [size * size, 3]. A camera looks along -z, with y up."""
    centers = ((np.arange(image_size) + 0.5) / image_size * 2 - 1) * np.tan(np.radians(field_of_view) / 2)
    right, up = np.meshgrid(centers, -centers)
    rays = np.stack([right, up, -np.ones_like(up)], -1).reshape(-1, 3)
    return rays / np.linalg.norm(rays, axis=1, keepdims=True)


def _compute_light_cosines(
    model: Any, data: Any, geoms: np.ndarray, points: np.ndarray, style: RenderStyle
) -> np.ndarray:
    """The cosine between the light and the surface normal, at `points` [N, 3] on `geoms` [N]."""
    axes, geom_type, geom_size = (
        data.geom_xmat.reshape(-1, 3, 3),
        model.geom_type[geoms],
        model.geom_size[geoms],
    )
    local_points = np.einsum("ni,nij->nj", points - data.geom_xpos[geoms], axes[geoms])
    half_length = np.where((geom_type == CAPSULE) | (geom_type == CYLINDER), geom_size[:, 1], 0)
    normals = local_points.copy()
    # Round surfaces face away from their axis.
    normals[:, 2] -= local_points[:, 2].clip(-half_length, half_length)
    is_cap = (geom_type == CYLINDER) & (np.abs(local_points[:, 2]) > half_length - 1e-6)
    normals[is_cap] = local_points[is_cap] * [0, 0, 1]
    is_box = geom_type == BOX
    normals[is_box] = np.sign(local_points[is_box]) * (
        np.abs(local_points[is_box]) > geom_size[is_box] - 1e-6
    )
    dot_products = np.einsum("ni,ni->n", normals, (style.light_direction @ axes)[geoms])
    return dot_products / np.sqrt(np.einsum("ni,ni->n", normals, normals))
