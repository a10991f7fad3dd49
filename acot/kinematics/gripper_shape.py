"""The shape of a gripper, as the vertices of one convex hull per link."""

import itertools
import warnings

import mujoco
import numpy as np

from acot.kinematics.model import RobotModel, read_mesh_vertices

POSITION_COUNT = 11  # Samples of each finger joint. It is prime, so that they form an orthogonal array.
# A hull keeps its farthest vertex in each of these directions.
DIRECTIONS = np.array([point for point in itertools.product(range(-3, 4), repeat=3) if 3 in np.abs(point)])
DIRECTIONS = DIRECTIONS / np.linalg.norm(DIRECTIONS, axis=1, keepdims=True)
BOX_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))


def compute_gripper_hulls(model: RobotModel, wrist_id: int, *, warn_if_incomplete: bool) -> list[np.ndarray]:
    """The vertices [N, 3] of the body `wrist_id` and of each descendant, in the frame of `wrist_id`.

    A finger's hull covers its full travel, because a gripper that holds an object is not at its command.
    A link without a shape contributes the line from its parent's origin to its own.
    """
    mujoco_model, data = model.mujoco_model, mujoco.MjData(model.mujoco_model)
    body_ids = [index for index in range(mujoco_model.nbody) if wrist_id in model.list_ancestors(index)]
    geom_ids = np.flatnonzero(np.isin(mujoco_model.geom_bodyid, body_ids))
    geom_vertices = {geom_id: _get_geom_vertices(model, geom_id) for geom_id in geom_ids.tolist()}
    unread_uris = [
        model.mesh_files[mujoco_model.geom(geom_id).name].uri
        for geom_id, vertices in geom_vertices.items()
        if not len(vertices)
    ]
    if warn_if_incomplete and (unread_uris or not geom_vertices):
        cause = f"{unread_uris[0]} is not a readable STL or OBJ file" if unread_uris else "it has no geometry"
        warnings.warn(
            f"{model.path}: the gripper's shape is incomplete, because {cause}. The workspace check uses the "
            "origins of its links instead. Add the meshes, or set gripper_box in [kinematics].",
            stacklevel=1,
        )
    finger_ids = [
        joint_id
        for joint_id in np.flatnonzero(np.isin(mujoco_model.jnt_bodyid, body_ids[1:])).tolist()
        if mujoco_model.jnt_limited[joint_id] and mujoco_model.joint(joint_id).name not in model.couplings
    ]
    matrix, offset = model.compute_coupling_map(finger_ids)
    points: dict[int, list[np.ndarray]] = {body_id: [] for body_id in body_ids}
    shapeless_ids = set(body_ids) - {
        mujoco_model.geom_bodyid[geom_id] for geom_id, vertices in geom_vertices.items() if len(vertices)
    }
    low, high = mujoco_model.jnt_range[finger_ids].T
    # Every combination of any two joints occurs, which covers the passive joints of a four-bar linkage.
    starts, strides = np.indices((POSITION_COUNT, POSITION_COUNT)).reshape(2, -1, 1)
    for levels in np.unique((starts + strides * np.arange(len(low))) % POSITION_COUNT, axis=0):
        data.qpos[:] = offset + matrix @ (low + (high - low) * levels / (POSITION_COUNT - 1))
        mujoco.mj_kinematics(mujoco_model, data)
        for geom_id, vertices in geom_vertices.items():
            rotation = data.geom_xmat[geom_id].reshape(3, 3)
            points[mujoco_model.geom_bodyid[geom_id]].append(vertices @ rotation.T + data.geom_xpos[geom_id])
        for body_id in shapeless_ids:
            parent_id = max(wrist_id, mujoco_model.body_parentid[body_id])
            points[body_id].append(data.xpos[[parent_id, body_id]])
    origin, rotation = data.xpos[wrist_id], data.xmat[wrist_id].reshape(3, 3)
    return [_select_hull_vertices((np.vstack(arrays) - origin) @ rotation) for arrays in points.values()]


def _get_geom_vertices(model: RobotModel, geom_id: int) -> np.ndarray:
    """[N, 3] in the geom's frame. Empty if its mesh file cannot be read."""
    mujoco_model, geom_type = model.mujoco_model, mujoco.mjtGeom(model.mujoco_model.geom_type[geom_id])
    size, cap_centers = mujoco_model.geom_size[geom_id], np.sign(DIRECTIONS) * [0, 0, 1]
    if mesh_file := model.mesh_files.get(mujoco_model.geom(geom_id).name):
        vertices = read_mesh_vertices(mesh_file.path) if mesh_file.path else np.empty((0, 3))
        return _select_hull_vertices(vertices * mesh_file.scale) if len(vertices) else vertices
    if geom_type == mujoco.mjtGeom.mjGEOM_MESH:
        mesh = mujoco_model.mesh(mujoco_model.geom_dataid[geom_id])
        return _select_hull_vertices(mujoco_model.mesh_vert[mesh.vertadr[0] :][: mesh.vertnum[0]])
    if geom_type in (mujoco.mjtGeom.mjGEOM_SPHERE, mujoco.mjtGeom.mjGEOM_CAPSULE):
        return size[0] * DIRECTIONS + size[1] * cap_centers
    if geom_type == mujoco.mjtGeom.mjGEOM_CYLINDER:
        angles = np.arctan2(DIRECTIONS[:, 1], DIRECTIONS[:, 0])
        return size[0] * np.column_stack([np.cos(angles), np.sin(angles), 0 * angles]) + size[1] * cap_centers
    return BOX_CORNERS * size


def _select_hull_vertices(points: np.ndarray) -> np.ndarray:
    return points[np.unique([(points @ direction).argmax() for direction in DIRECTIONS])]
