"""A URDF as a ROS package ships it, and a profile class for it."""

import struct

import numpy as np

from acot.robots.base import Driver, Profile

# The fingers slide apart along y, and their meshes extend 4 cm along z, to 2 cm beyond `tcp`.
URDF = """
<?xml version="1.0"?>
<robot name="arm" xmlns:xacro="http://www.ros.org/wiki/xacro">
  <link name="world"/>
  <link name="base"><visual><geometry><mesh filename="package://arm/meshes/base.dae"/></geometry></visual></link>
  <link name="turret"><inertial><mass value="0"/></inertial></link>
  <link name="upper"/><link name="lower"/><link name="tcp"/>
  <link name="hand"><collision><geometry><box size="0.04 0.1 0.04"/></geometry></collision></link>
  <link name="left"><collision><geometry>FINGER</geometry></collision></link>
  <link name="right"><visual><geometry>FINGER</geometry></visual></link>
  <joint name="mount" type="fixed"><parent link="world"/><child link="base"/><origin xyz="1 2 0.8"/></joint>
  <joint name="pan" type="continuous"><parent link="base"/><child link="turret"/><axis xyz="0 0 1"/></joint>
  <joint name="lift" type="revolute">
    <parent link="turret"/><child link="upper"/><origin xyz="0 0 0.3"/><axis xyz="0 1 0"/>
    <limit lower="-3" upper="3" effort="0" velocity="0"/>
  </joint>
  <joint name="elbow" type="continuous">
    <parent link="upper"/><child link="lower"/><origin xyz="0.3 0 0"/><axis xyz="0 1 0"/>
  </joint>
  <joint name="linkage" type="continuous">
    <parent link="lower"/><child link="hand"/><origin xyz="0.2 0 0" rpy="3.141592653589793 0 0"/>
    <axis xyz="0 1 0"/><mimic joint="elbow"/>
  </joint>
  <joint name="tool" type="fixed"><parent link="hand"/><child link="tcp"/><origin xyz="0 0 0.1"/></joint>
  <joint name="finger" type="prismatic">
    <parent link="hand"/><child link="left"/><origin xyz="0 0 0.08"/><axis xyz="0 1 0"/>
    <limit lower="0" upper="0.07"/>
  </joint>
  <joint name="finger_mimic" type="prismatic">
    <parent link="hand"/><child link="right"/><origin xyz="0 0 0.08"/><axis xyz="0 1 0"/>
    <limit lower="-1" upper="1"/><mimic joint="finger" multiplier="-1"/>
  </joint>
  <transmission name="pan"><joint name="pan"/></transmission>
  <gazebo><plugin filename="libgazebo_ros_control.so"/></gazebo>
</robot>
""".replace("FINGER", '<mesh filename="package://arm/meshes/finger.SUFFIX" scale="0.001 0.001 0.001"/>')
TRIANGLE = (0, 0, 0), (10, 0, 0), (0, 0, 40)
MESHES = {
    "STL": b"solid".ljust(80) + struct.pack("<I12fH", 1, 0, 1, 0, *np.ravel(TRIANGLE), 0),
    "stl": "".join(f"  vertex {x:e} {y:e} {z:e}\r\n" for x, y, z in TRIANGLE).encode(),
    "obj": ("vn 0 900 0\n" + "".join(f"v {x} {y} {z}\n" for x, y, z in TRIANGLE)).encode(),
}
KINEMATICS = {"model": "arm-main/urdf/arm.urdf", "end_effector": "tcp"}


def write_urdf(directory, mesh_suffix="STL", text=URDF):
    """The package's directory is not named like the package, as after a download."""
    for name in ("urdf", "meshes"):
        (directory / "arm-main" / name).mkdir(parents=True, exist_ok=True)
    if mesh_suffix in MESHES:
        (directory / f"arm-main/meshes/finger.{mesh_suffix}").write_bytes(MESHES[mesh_suffix])
    (path := directory / KINEMATICS["model"]).write_text(text.replace("SUFFIX", mesh_suffix))
    return path


def compute_tcp_position(pan, lift, elbow):
    radius = 0.3 * np.cos(lift) + 0.2 * np.cos(lift + elbow) - 0.1 * np.sin(lift)
    height = 0.3 - 0.3 * np.sin(lift) - 0.2 * np.sin(lift + elbow) - 0.1 * np.cos(lift)
    return np.array([radius * np.cos(pan), radius * np.sin(pan), height])


class IdealDriver(Driver):
    def __init__(self, pose):
        self.poses, self.is_released = [np.array(pose, float)], False

    def read_pose(self):
        return self.poses[-1]

    def enable(self):
        self.is_released = False

    def send_targets(self, joints, gripper_target):
        assert gripper_target is None
        self.poses.append(joints)

    def release(self):
        self.is_released = True


class ThreeJointProfile(Profile):
    joints = ("pan.pos", "lift.pos", "elbow.pos")
    has_gripper = False

    def get_policy_units(self):
        return "deg", ""

    def get_travel(self):
        return np.full(3, -170), np.full(3, 170)

    def open_driver(self, arm, clock, with_leader):
        return IdealDriver(arm.home)


def create_profile(directory, arms=None, **settings):
    arms = [{"port": f"port{index}", "home": [0, 0, 0]} | arm for index, arm in enumerate(arms or [{}])]
    defaults = {"robot": "arm", "fps": 5, "joint_speed": 180, "kinematics": KINEMATICS}
    return ThreeJointProfile(file=directory / "arm.toml", arms=arms, **defaults | settings)
