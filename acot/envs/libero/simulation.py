"""One task's simulation. It is loaded once, and each reset restores the state of a fresh load."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np

from acot.envs.libero.geometry import convert_to_axis_angle

CAMERAS = {"image": "agentview", "wrist_image": "robot0_eye_in_hand"}
IMAGE_SIZE = 256  # Pixels, as in the training data
ARM_SENSORS = ("robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos")
MAX_PLACEMENT_ATTEMPTS = 20  # LIBERO's reset retries forever, on any error.


class LiberoSimulation:
    _instance: ClassVar["LiberoSimulation | None"] = None

    @classmethod
    def get_instance(cls, bddl_path: str) -> "LiberoSimulation":
        """One instance per process: garbage-collecting an old one would free the new one's GL resources."""
        if cls._instance and cls._instance.bddl_path != bddl_path:
            cls._instance._release_resources()
            cls._instance = None
        cls._instance = cls._instance or cls(bddl_path)
        return cls._instance

    def __init__(self, bddl_path: str) -> None:
        from libero.libero.envs import OffScreenRenderEnv
        from robosuite.utils.observables import Observable, sensor

        # Deferred: these import MuJoCo, which reads MUJOCO_GL on import.
        from acot.envs.libero.cameras import LazyCamera
        from acot.envs.libero.physics import PhysicsStepper

        self.bddl_path = bddl_path
        self.env = env = OffScreenRenderEnv(
            bddl_file_name=bddl_path, use_camera_obs=False, hard_reset=False
        ).env
        self.model, self.data = env.sim.model._model, env.sim.data._data
        self.cameras = {
            name: LazyCamera(env.sim, libero_name, IMAGE_SIZE) for name, libero_name in CAMERAS.items()
        }
        self._stepper = PhysicsStepper(env)
        self._reset_sim_data, env.sim.reset = env.sim.reset, self._restore_loaded_state
        self._site_colors = self.model.site_rgba.copy()
        self._joint_samplers = list(env.object_property_initializers)
        self._seed: int | Sequence[int] | None = None
        # (NumPy's RNG state, joint samplers) before each reset since `_seed` was set
        self._reset_snapshots: list[tuple[Any, list[Any]]] = []
        self._arm_sensors = [env._observables[name]._sensor for name in ARM_SENSORS]
        # One observable replaces dozens. robosuite still determines the substep at which it is sampled.
        read_sensor = sensor(modality="all")(lambda cache: self._read_sensors())
        env._observables = {"all": Observable("all", read_sensor, sampling_rate=env.control_freq)}

    def sample_layout(self, seed: int | Sequence[int], reset_index: int = 0) -> None:
        """Reproduce the layout of LIBERO's reset number `reset_index` after seeding with `seed`.

        This samples the furniture poses, which the benchmark's initial states do not include.
        """
        if seed != self._seed:
            np.random.seed(seed)
            self._seed, self._reset_snapshots = seed, [(np.random.get_state(), self._joint_samplers)]
        for index in range(min(reset_index, len(self._reset_snapshots) - 1), reset_index + 1):
            rng_state, samplers = self._reset_snapshots[index]
            np.random.set_state(rng_state)
            self.env.object_property_initializers = list(samplers)
            self._reset_with_retries()
            if index == len(self._reset_snapshots) - 1:
                self._reset_snapshots.append((np.random.get_state(), self.env.object_property_initializers))

    def set_state(self, state: np.ndarray) -> None:
        """`state` is the time, qpos and qvel, concatenated."""
        self.env.sim.set_state_from_flattened(state)
        self.env.sim.forward()
        self.env._post_process()
        self.env._update_observables(force=True)

    def get_sim_state(self) -> np.ndarray:
        return self.env.sim.get_state().flatten()

    def step(self, action: np.ndarray) -> bool:
        """Return whether the task's goal predicates hold."""
        self._stepper.step(action)
        self.env._post_process()
        return bool(self.env._check_success())

    def get_arm_state(self) -> np.ndarray:
        """[8]: end-effector position (m), axis-angle orientation (rad) and two finger positions (m)."""
        position, quaternion, fingers = np.split(self.env._observables["all"].obs, [3, 7])
        return np.concatenate([position, convert_to_axis_angle(quaternion), fingers])

    def _release_resources(self) -> None:
        context = self.env.sim._render_context_offscreen
        context.gl_ctx.make_current()
        context.con.free()
        context.gl_ctx.free()
        self.cameras.clear()
        self.env.close()

    def _read_sensors(self) -> np.ndarray:
        for camera in self.cameras.values():
            camera.capture_scene()
        return np.concatenate([read_sensor({}) for read_sensor in self._arm_sensors])

    def _reset_with_retries(self) -> None:
        from robosuite.utils.errors import RandomizationError

        for _ in range(MAX_PLACEMENT_ATTEMPTS):
            with suppress(RandomizationError):
                self.env.reset()
                return
        raise RandomizationError(
            f"{self.bddl_path}: object placement failed in {MAX_PLACEMENT_ATTEMPTS} attempts."
        )

    def _restore_loaded_state(self) -> None:
        """Has the same effect as reloading the model, which would take seconds."""
        env: Any = self.env
        for fixture in env.fixtures:
            body, element = self.model.body(fixture.root_body), fixture.get_obj()
            body.pos = np.array(element.get("pos", "0 0 0").split(), float)
            body.quat = np.array(element.get("quat", "1 0 0 0").split(), float)
        self.model.site_rgba[:] = self._site_colors  # The stove's burner color
        env.robots[0].gripper.current_action = np.zeros(1)
        # LIBERO appends these again at each load, and they consume the same random stream as the furniture.
        env.object_property_initializers += self._joint_samplers
        self._reset_sim_data()
        for _ in range(2):  # As in loading. The solver is warm-started, so the count affects the last bit.
            env.sim.forward()
