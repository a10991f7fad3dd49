"""Forward and inverse kinematics of one arm, from MuJoCo's Jacobians.

A command [A] has the joint positions of all arms and grippers, in the policy's units. A pose is a [4, 4]
transform in meters. The base frame has the model's axes, and the origin of the first joint's parent link.
"""

import copy
import threading
from collections.abc import Sequence

import mujoco
import numpy as np

from acot.errors import ConfigError, suggest_choice
from acot.kinematics.errors import InverseKinematicsError
from acot.kinematics.gripper_shape import BOX_CORNERS, compute_gripper_hulls
from acot.kinematics.model import RobotModel

MAX_POSITION_ERROR, MAX_ROTATION_ERROR = 0.005, 0.15  # Accepted residuals, in meters and radians
ROTATION_WEIGHT = 0.05  # Meters per radian
UNDERACTUATED_ROTATION_WEIGHT = 0.02  # An arm with fewer than six joints prioritizes the position.
MAX_ITERATION_COUNT = 12
MAX_TARGET_METERS = 100
CONVERGED_ERROR, CONVERGED_STEP = 2e-5, 2e-3  # Meters; radians
MIN_DAMPING, DAMPING_GAIN = 1e-6, 0.5  # Levenberg-Marquardt damping grows with the squared error.
# Near a singularity, a small motion of the end effector needs a large one of the joints.
MAX_RADIANS_PER_METER, MIN_SINGULAR_STEP_RADIANS = 30.0, 0.15
MIN_SINGULAR_VALUE = 0.002  # Meters per radian


class ArmKinematics:
    """The model's joint positions are `scale * command[joint_indices] + offsets`, in radians or meters.

    `gripper_box` [2, 3] has two opposite corners in the end effector's frame, and extends the model's shape.
    `base_pose` is the base frame's pose in the workspace frame.
    """

    def __init__(
        self,
        model: RobotModel,
        joint_names: Sequence[str],
        end_effector: str,
        *,
        scale: np.ndarray | float = 1.0,
        offsets: np.ndarray | float = 0.0,
        gripper_box: np.ndarray | None = None,
        base_pose: np.ndarray | None = None,
        first_index: int = 0,
        has_gripper: bool = True,
    ) -> None:
        self._model = mujoco_model = model.mujoco_model
        self.joint_indices = first_index + np.arange(len(joint_names))
        self.gripper_index = first_index + len(joint_names) if has_gripper else None
        self.base_pose = np.eye(4) if base_pose is None else base_pose
        self.scale = np.broadcast_to(scale, len(joint_names))
        self._data_by_thread: dict[int, mujoco.MjData] = {}

        joint_ids = [_find_joint(model, name) for name in joint_names]
        is_prismatic = mujoco_model.jnt_type[joint_ids] == int(mujoco.mjtJoint.mjJNT_SLIDE)
        if not np.allclose(np.abs(self.scale[is_prismatic]), 1):
            raise ConfigError(
                f"{model.path} has a prismatic arm joint, so the joint unit must be rad, with meters."
            )
        body_id, local_pose = _find_frame(model, end_effector)
        matrix, offset = model.compute_coupling_map(joint_ids)
        self._qpos_matrix = matrix * self.scale
        self._qpos_offset = offset + matrix @ np.broadcast_to(offsets, len(joint_ids))
        moving_ids = _validate_chain(model, joint_ids, matrix, end_effector, body_id)
        self._dof_matrix = np.zeros((mujoco_model.nv, len(joint_ids)))
        self._dof_matrix[mujoco_model.jnt_dofadr[moving_ids]] = matrix[mujoco_model.jnt_qposadr[moving_ids]]
        self._link_ids = np.unique(mujoco_model.jnt_bodyid[moving_ids])
        self._wrist_id = int(self._link_ids[-1])

        data = self._update_data(np.zeros(len(joint_ids)))
        self._origin = data.xpos[mujoco_model.body_parentid[self._link_ids[0]]].copy()
        wrist_pose, body_pose = (
            make_pose(data.xpos[index], data.xmat[index]) for index in (self._wrist_id, body_id)
        )
        self._tool_pose = np.linalg.inv(wrist_pose) @ body_pose @ local_pose  # In the wrist's frame
        hulls = compute_gripper_hulls(model, self._wrist_id, warn_if_incomplete=gripper_box is None)
        tool_points = np.zeros((1, 3)) if gripper_box is None else np.where(BOX_CORNERS < 0, *gripper_box)
        hulls.append(tool_points @ self._tool_pose[:3, :3].T + self._tool_pose[:3, 3])
        self._hull_starts = np.cumsum([0, *map(len, hulls[:-1])])
        self._vertices = np.vstack(hulls).T  # [3, N] in the wrist's frame
        if not np.isfinite(self.compute_gripper_extents(np.zeros((1, len(joint_ids))))).all():
            raise ConfigError(f"{model.path}: a joint's origin or a gripper mesh has a non-finite value.")
        link_positions = self.compute_link_positions(np.zeros((1, len(joint_ids))))[0, :-1]
        self.reach = float(  # An upper bound on the gripper's distance from the base, in meters
            np.linalg.norm(np.diff(link_positions, axis=0), axis=1).sum()
            + np.linalg.norm(self._vertices, axis=0).max()
            + np.abs(mujoco_model.jnt_range[joint_ids][is_prismatic]).sum()
        )

    def reorder_actions(self, action_indices: Sequence[int]) -> "ArmKinematics":
        """The same arm, for commands that are permuted as `command[action_indices]`."""
        arm, new_indices = copy.copy(self), np.argsort(action_indices)
        arm.joint_indices = new_indices[self.joint_indices]
        arm.gripper_index = None if self.gripper_index is None else int(new_indices[self.gripper_index])
        return arm

    def compute_pose(self, command: np.ndarray) -> np.ndarray:
        """The end effector's pose in the base frame."""
        return self._compute_pose(command[self.joint_indices])

    def compute_link_positions(self, joints: np.ndarray) -> np.ndarray:
        """The base, each link and the end effector [T, links + 2, 3] in the workspace frame.

        `joints` [T, J] are this arm's.
        """
        positions = np.zeros((len(joints), len(self._link_ids) + 2, 3))
        for index, joint_positions in enumerate(joints):
            positions[index, -1] = self._compute_pose(joint_positions)[:3, 3]
            positions[index, 1:-1] = self._get_data().xpos[self._link_ids] - self._origin
        return positions @ self.base_pose[:3, :3].T + self.base_pose[:3, 3]

    def compute_gripper_extents(self, joints: np.ndarray) -> np.ndarray:
        """The bounding box of each gripper link in the workspace frame, for this arm's `joints` [T, J].

        The result [6, T, links] has the minimum of x, y, z, -x, -y and -z.
        """
        data, positions, rotations = self._get_data(), np.empty((len(joints), 3)), np.empty((len(joints), 9))
        position, rotation = data.xpos[self._wrist_id], data.xmat[self._wrist_id]  # Views
        for index, qpos in enumerate(self._qpos_offset + joints @ self._qpos_matrix.T):
            data.qpos = qpos
            mujoco.mj_kinematics(self._model, data)
            positions[index], rotations[index] = position, rotation
        base_rotation = self.base_pose[:3, :3]
        positions = (positions - self._origin) @ base_rotation.T + self.base_pose[:3, 3]
        vertices = base_rotation @ rotations.reshape(-1, 3, 3) @ self._vertices + positions[..., None]
        low = np.minimum.reduceat(vertices, self._hull_starts, axis=2)
        high = np.maximum.reduceat(vertices, self._hull_starts, axis=2)
        return np.concatenate([low, -high], axis=1).swapaxes(0, 1)

    def solve_ik(
        self, target_pose: np.ndarray, command: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> np.ndarray:
        """A copy of `command` whose end effector is at `target_pose`, within `low` and `high` [A].

        Raises InverseKinematicsError if the target is unreachable, or beyond a singularity.
        """
        if not (np.abs(target_pose) < MAX_TARGET_METERS).all():  # Also NaN
            raise InverseKinematicsError("unreachable")
        initial_error = _compute_pose_error(self.compute_pose(command), target_pose)
        solution = self.solve_least_squares(target_pose, command, low, high, MAX_ITERATION_COUNT)
        error = _compute_pose_error(self.compute_pose(solution), target_pose)
        if np.linalg.norm(error[:3]) > MAX_POSITION_ERROR or (
            len(self.joint_indices) >= 6 and np.linalg.norm(error[3:]) > MAX_ROTATION_ERROR
        ):
            jacobian = self._compute_jacobian(self.compute_pose(command))
            is_singular = np.linalg.svd(jacobian, compute_uv=False)[-1] < MIN_SINGULAR_VALUE
            raise InverseKinematicsError("singularity" if is_singular else "unreachable")
        distance = np.linalg.norm(initial_error[:3]) + ROTATION_WEIGHT * np.linalg.norm(initial_error[3:])
        joint_step = np.abs((solution - command)[self.joint_indices] * self.scale).max()
        if joint_step > MIN_SINGULAR_STEP_RADIANS + MAX_RADIANS_PER_METER * distance:
            raise InverseKinematicsError("singularity")
        return solution

    def solve_least_squares(
        self,
        target_pose: np.ndarray,
        command: np.ndarray,
        low: np.ndarray,
        high: np.ndarray,
        iteration_count: int,
    ) -> np.ndarray:
        """A copy of `command` after damped least-squares steps toward `target_pose`."""
        joints = command[self.joint_indices].astype(float)
        low, high = np.minimum(low[self.joint_indices], joints), np.maximum(high[self.joint_indices], joints)
        for _ in range(iteration_count):
            error = _compute_pose_error(pose := self._compute_pose(joints), target_pose)
            error[3:] *= self._rotation_weight
            if (squared_error := error @ error) < CONVERGED_ERROR**2:
                break
            jacobian = self._compute_jacobian(pose)
            # A joint at its limit is excluded, so that the other joints compensate for it.
            gradient = error @ jacobian * self.scale
            jacobian[:, np.where(gradient > 0, joints >= high, joints <= low)] = 0
            hessian = jacobian.T @ jacobian
            hessian.flat[:: len(joints) + 1] += MIN_DAMPING + DAMPING_GAIN * squared_error
            step = np.linalg.solve(hessian, error @ jacobian)
            joints = np.minimum(np.maximum(joints + step / self.scale, low), high)
            if step @ step < CONVERGED_STEP**2:
                break
        solution = command.astype(float)
        solution[self.joint_indices] = joints
        return solution

    @property
    def _rotation_weight(self) -> float:
        return ROTATION_WEIGHT if len(self.joint_indices) >= 6 else UNDERACTUATED_ROTATION_WEIGHT

    def _get_data(self) -> mujoco.MjData:
        if (data := self._data_by_thread.get(thread_id := threading.get_ident())) is None:
            data = self._data_by_thread[thread_id] = mujoco.MjData(self._model)
        return data

    def _update_data(self, joints: np.ndarray) -> mujoco.MjData:
        data = self._get_data()
        data.qpos = self._qpos_offset + self._qpos_matrix @ joints
        mujoco.mj_kinematics(self._model, data)
        return data

    def _compute_pose(self, joints: np.ndarray) -> np.ndarray:
        data = self._update_data(joints)
        return (
            make_pose(data.xpos[self._wrist_id] - self._origin, data.xmat[self._wrist_id]) @ self._tool_pose
        )

    def _compute_jacobian(self, pose: np.ndarray) -> np.ndarray:
        """[6, J] per radian, with weighted rotation rows. `pose` must be this thread's last computed pose."""
        data, jacobian, position = self._get_data(), np.empty((6, self._model.nv)), pose[:3, 3] + self._origin
        mujoco.mj_comPos(self._model, data)
        mujoco.mj_jac(self._model, data, jacobian[:3], jacobian[3:], position, self._wrist_id)
        jacobian[3:] *= self._rotation_weight
        return jacobian @ self._dof_matrix


def make_pose(position: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    """A [4, 4] transform from a position [3] and a rotation matrix, which may be flattened."""
    pose = np.zeros((4, 4))
    pose[:3, :3], pose[:3, 3], pose[3, 3] = rotation.reshape(3, 3), position, 1
    return pose


def _compute_pose_error(pose: np.ndarray, target_pose: np.ndarray) -> np.ndarray:
    """The translation and the rotation vector [6] from `pose` to `target_pose`."""
    error, quaternion = np.empty(6), np.empty(4)
    error[:3] = target_pose[:3, 3] - pose[:3, 3]
    mujoco.mju_mat2Quat(quaternion, (target_pose[:3, :3] @ pose[:3, :3].T).ravel())
    mujoco.mju_quat2Vel(error[3:], quaternion, 1)
    return error


def _find_joint(model: RobotModel, name: str) -> int:
    mujoco_model = model.mujoco_model
    joint_ids = np.flatnonzero(mujoco_model.jnt_type >= int(mujoco.mjtJoint.mjJNT_SLIDE)).tolist()
    ids_by_name = {mujoco_model.joint(joint_id).name: joint_id for joint_id in joint_ids}
    if name not in ids_by_name:
        raise ConfigError(
            f"{model.path} has no revolute or prismatic joint '{name}'. Set joints in [kinematics] to the "
            f"model's name for each joint of the arm. It has: {', '.join(ids_by_name)}."
        )
    return ids_by_name[name]


def _find_frame(model: RobotModel, name: str) -> tuple[int, np.ndarray]:
    """The body of the site or link `name`, and the frame's pose in that body."""
    mujoco_model = model.mujoco_model
    site_names = [mujoco_model.site(index).name for index in range(mujoco_model.nsite)]
    body_names = [mujoco_model.body(index).name for index in range(mujoco_model.nbody)]
    if name in site_names:
        site, rotation = mujoco_model.site(name), np.empty(9)
        mujoco.mju_quat2Mat(rotation, site.quat)
        return int(site.bodyid[0]), make_pose(site.pos, rotation)
    if name not in body_names:
        hint = suggest_choice(name, list(filter(None, site_names + body_names[:0:-1])))
        raise ConfigError(f"end_effector = '{name}' is not a link or site of {model.path}. {hint}")
    return body_names.index(name), np.eye(4)


def _validate_chain(
    model: RobotModel, joint_ids: list[int], matrix: np.ndarray, end_effector: str, body_id: int
) -> list[int]:
    """Return the IDs of the joints that move the end effector: `joint_ids` and their mimic joints."""
    mujoco_model = model.mujoco_model
    chain_ids = np.flatnonzero(np.isin(mujoco_model.jnt_bodyid, model.list_ancestors(body_id))).tolist()
    for joint_id in set(joint_ids) - set(chain_ids):
        raise ConfigError(
            f"{model.path}: the joint '{mujoco_model.joint(joint_id).name}' does not move end_effector = "
            f"'{end_effector}'. Set end_effector to a link or site after the arm's last joint."
        )
    moving_ids = [joint_id for joint_id in chain_ids if matrix[mujoco_model.jnt_qposadr[joint_id]].any()]
    for joint_id in set(chain_ids[chain_ids.index(moving_ids[0]) :]) - set(moving_ids):
        raise ConfigError(
            f"{model.path}: '{mujoco_model.joint(joint_id).name}' is not a joint of the arm, but moves "
            f"end_effector = '{end_effector}'. Set end_effector to a link or site before that joint."
        )
    return moving_ids
