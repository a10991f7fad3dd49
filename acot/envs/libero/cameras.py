"""Lazy rendering that produces the same pixels as LIBERO."""

from typing import Any

import mujoco
import numpy as np

from acot.envs.libero.geometry import compute_box_corners

MESH, PLANE, BOX = (int(getattr(mujoco.mjtGeom, f"mjGEOM_{name}")) for name in ("MESH", "PLANE", "BOX"))
CULLING_MARGIN = 0.02  # In normalized image coordinates, so that rounding never culls a visible mesh
IMAGE_BOUNDS = np.array([[-1.0, -1.0], [1.0, 1.0]])  # Minimum and maximum normalized coordinates


class LazyCamera:
    """Captures the scene at the substep where robosuite would render, and renders it only on demand."""

    def __init__(self, sim: Any, name: str, image_size: int) -> None:
        self.model, self.data, self.context = sim.model._model, sim.data._data, sim._render_context_offscreen
        self.image_size = image_size
        self.scene = mujoco.MjvScene(self.model, maxgeom=self.context.scn.maxgeom)
        self.view = mujoco.MjvCamera()
        self.view.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self.view.fixedcamid = self.model.camera(name).id
        self._image: np.ndarray | None = None

    def capture_scene(self) -> None:
        options, categories = self.context.vopt, mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self.model, self.data, options, None, self.view, categories, self.scene)
        self._image = None

    def render_image(self) -> np.ndarray:
        """uint8 RGB [size, size, 3] of the last captured scene, with the bottom row first as in robosuite."""
        if self._image is None:
            self._discard_invisible_meshes()
            self._image = np.empty((self.image_size, self.image_size, 3), np.uint8)
            viewport = mujoco.MjrRect(0, 0, self.image_size, self.image_size)
            self.context.gl_ctx.make_current()
            mujoco.mjr_render(viewport, self.scene, self.context.con)
            mujoco.mjr_readPixels(self._image, None, viewport, self.context.con)
        return self._image

    def _discard_invisible_meshes(self) -> None:
        """Frustum culling, which MuJoCo does not do. Triangle count dominates software rendering time."""
        scene = self.scene
        if any(light.castshadow for light in scene.lights[: scene.nlight]):
            return
        geoms = scene.geoms[: scene.ngeom]
        meshes = [geom for geom in geoms if geom.type == MESH]
        corners = np.array(
            [compute_box_corners(geom.pos, geom.mat, self.model.geom_aabb[geom.objid]) for geom in meshes]
        )
        visible_mask = self._compute_visibility_mask(corners, IMAGE_BOUNDS)
        # MuJoCo renders the scene again for each flat reflective surface, such as the stove top.
        mirrors = [geom for geom in geoms if geom.type in (PLANE, BOX) and geom.reflectance > 0]
        mirror_bounds = [self._compute_mirror_bounds(mirror) for mirror in mirrors]
        scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = any(bounds is not None for bounds in mirror_bounds)
        for mirror, bounds in zip(mirrors, mirror_bounds, strict=True):
            if bounds is not None:
                normal = mirror.mat[:, 2]
                heights = (corners - mirror.pos) @ normal - mirror.size[2] * (mirror.type == BOX)
                visible_mask |= self._compute_visibility_mask(
                    corners - 2 * heights[..., None] * normal, bounds
                )
        for geom, is_visible in zip(meshes, visible_mask, strict=True):
            if not is_visible:
                geom.dataid = -1

    def _compute_mirror_bounds(self, mirror: Any) -> np.ndarray | None:
        """The mirror's bounding box [2, 2] in normalized image coordinates, or None if it is not visible."""
        if mirror.type == PLANE:
            return IMAGE_BOUNDS
        corners = compute_box_corners(mirror.pos, mirror.mat, np.append(np.zeros(3), mirror.size))
        if not self._compute_visibility_mask(corners[None], IMAGE_BOUNDS)[0]:
            return None
        offsets, depth = self._project_points(corners)
        if depth.min() <= 0:
            return IMAGE_BOUNDS
        return np.clip([(offsets / depth).min(0), (offsets / depth).max(0)], *IMAGE_BOUNDS)

    def _compute_visibility_mask(self, corners: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """For boxes [N, 8, 3]: False where all corners are outside the same edge of `bounds`."""
        offsets, depth = self._project_points(corners)
        is_outside = np.dstack(
            [offsets < (bounds[0] - CULLING_MARGIN) * depth, offsets > (bounds[1] + CULLING_MARGIN) * depth]
        )
        return ~np.any(np.all(np.dstack([is_outside, depth < 0]), axis=1), axis=1)

    def _project_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Offsets [..., 2] and depths [..., 1], whose ratio is the normalized image coordinate."""
        camera = mujoco.mjv_averageCamera(*self.scene.camera)
        axes = np.array([np.cross(camera.forward, camera.up), camera.up, camera.forward])
        local_points = (points - camera.pos) @ axes.T
        return local_points[..., :2] * camera.frustum_near / camera.frustum_top, local_points[..., 2:]
