"""The built-in arm: an AgileX Piper in MuJoCo, with a front and a wrist camera."""

from importlib.resources import files

import mujoco
import numpy as np

from acot.envs import raycast_camera
from acot.kinematics import piper as kinematics
from acot.kinematics.workspace import Workspace
from acot.types import Dimension, Embodiment, Limits

FPS = 10
HOME = np.array([0, 1.1, -1.0, 0, 1.15, 0, kinematics.GRIPPER_OPENING])
JOINTS = tuple(Dimension(f"joint{index + 1}", "rad", "position", index) for index in range(6))
ACTIONS = (*JOINTS, Dimension("gripper", "m", "gripper", 6))
EMBODIMENT = Embodiment("piper", tuple(action.name for action in ACTIONS), ACTIONS, ("front", "wrist"), FPS)
LIMITS = Limits(
    low=np.append(kinematics.JOINT_LOW, 0),
    high=np.append(kinematics.JOINT_HIGH, kinematics.GRIPPER_OPENING),
    speed=np.array([3.0] * 6 + [0.35]),
    workspace=Workspace([kinematics.KINEMATICS]),
)
# One actuator moves both fingers, each by half the opening.
ACTUATOR_SCALE = np.array([1] * 6 + [0.5])
SCENE_XML = files("acot.envs").joinpath("piper.xml").read_text(encoding="utf-8")


class SimulatedPiper:
    """The robot part of an Env. Subclasses add the objects, the instruction and the success criterion."""

    embodiment = EMBODIMENT
    limits = LIMITS
    image_size = 64
    render_style = raycast_camera.RenderStyle()

    def __init__(self, objects_xml: str = "", initial_pose: np.ndarray = HOME) -> None:
        self.model = mujoco.MjModel.from_xml_string(SCENE_XML.replace("<!-- objects -->", objects_xml))
        self.data = mujoco.MjData(self.model)
        self.data.ctrl[:] = self.data.qpos[:7] = initial_pose * ACTUATOR_SCALE
        self.data.qpos[7] = self.data.qpos[6]
        mujoco.mj_forward(self.model, self.data)

    def state(self) -> np.ndarray:
        return np.append(self.data.qpos[:6], self.data.qpos[6:8].sum()).astype(np.float32)

    def images(self) -> dict[str, np.ndarray]:
        return {camera: self.render(camera, self.image_size) for camera in self.embodiment.cameras}

    def render(self, camera: str, image_size: int) -> np.ndarray:
        return raycast_camera.render_image(self.model, self.data, camera, image_size, self.render_style)

    def step(self, command: np.ndarray) -> None:
        self.data.ctrl[:] = command * ACTUATOR_SCALE
        mujoco.mj_step(self.model, self.data, round(1 / FPS / self.model.opt.timestep))
        mujoco.mj_forward(self.model, self.data)  # mj_step leaves the poses one physics step behind.

    def hold(self) -> None:
        self.data.ctrl[:6] = self.data.qpos[:6]
