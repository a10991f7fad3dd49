"""A faster, bit-exact replacement of robosuite's control step."""

from typing import Any

import mujoco
import numpy as np


class PhysicsStepper:
    """robosuite solves the dynamics three times per substep, and each solution warm-starts the next.

    All three solves are needed for identical results. The state does not change between them, so collisions
    and inertias are computed only once.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.model, self.data = env, env.sim.model._model, env.sim.data._data
        self.robot = robot = env.robots[0]
        self.substep_count = int(env.control_timestep / env.model_timestep)
        self.arm_actuator_indices = np.array(robot._ref_joint_actuator_indexes)
        self.finger_actuator_indices = np.array(robot._ref_joint_gripper_actuator_indexes)
        self.torque_limits = robot.torque_limits
        low, high = self.model.actuator_ctrlrange[self.finger_actuator_indices].T
        self.finger_range_center, self.finger_half_range = 0.5 * (high + low), 0.5 * (high - low)
        self.qpos_indices = np.array(robot.controller.qpos_index)
        self.qvel_indices = np.array(robot.controller.qvel_index)
        self.jacobian = np.zeros((6, self.model.nv))
        self.inertia = np.zeros((self.model.nv, self.model.nv))
        assert self.model.opt.integrator == mujoco.mjtIntegrator.mjINT_EULER

    def step(self, action: np.ndarray) -> None:
        model, data, controller = self.model, self.data, self.robot.controller
        for substep in range(self.substep_count):
            mujoco.mj_forward(model, data)
            # False in an episode's first substep, where robosuite uses the pose from before `set_state`
            if controller.new_update:
                self._solve_dynamics()
                self._update_controller(controller)
            if substep == 0:
                controller.set_goal(action[:6])
            data.ctrl[self.arm_actuator_indices] = controller.run_controller().clip(*self.torque_limits)
            finger_action = self.robot.gripper.format_action(action[6:])
            finger_targets = self.finger_range_center + self.finger_half_range * finger_action
            data.ctrl[self.finger_actuator_indices] = finger_targets
            mujoco.mj_checkPos(model, data)
            mujoco.mj_checkVel(model, data)
            self._solve_dynamics()
            mujoco.mj_checkAcc(model, data)
            mujoco.mj_Euler(model, data)
            self.env._update_observables()

    def _solve_dynamics(self) -> None:
        mujoco.mj_forwardSkip(self.model, self.data, mujoco.mjtStage.mjSTAGE_VEL, True)

    def _update_controller(self, controller: Any) -> None:
        """Equivalent to `controller.update`, without its forward pass."""
        data, site_id = self.data, self.robot.eef_site_id
        linear, angular = self.jacobian[:3], self.jacobian[3:]
        mujoco.mj_jacSite(self.model, data, linear, angular, site_id)
        mujoco.mj_fullM(self.model, self.inertia, data.qM)
        controller.ee_pos = data.site_xpos[site_id].copy()
        controller.ee_ori_mat = data.site_xmat[site_id].reshape(3, 3).copy()
        controller.ee_pos_vel, controller.ee_ori_vel = np.dot(linear, data.qvel), np.dot(angular, data.qvel)
        controller.joint_pos = data.qpos[self.qpos_indices]
        controller.joint_vel = data.qvel[self.qvel_indices]
        controller.J_pos, controller.J_ori = linear[:, self.qvel_indices], angular[:, self.qvel_indices]
        controller.J_full = np.vstack([controller.J_pos, controller.J_ori])
        controller.mass_matrix = self.inertia[self.qvel_indices][:, self.qvel_indices]
        controller.new_update = False
