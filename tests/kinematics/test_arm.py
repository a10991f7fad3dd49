import numpy as np
import pytest

from acot.envs.piper import HOME, LIMITS, SimulatedPiper
from acot.errors import ConfigError
from acot.kinematics import piper
from acot.kinematics.arm import ArmKinematics
from acot.kinematics.errors import InverseKinematicsError
from acot.kinematics.model import load_model
from acot.kinematics.piper import KINEMATICS
from tests.kinematics.models import MESHES, URDF, compute_tcp_position, write_urdf

JOINT_NAMES = ["pan", "lift", "elbow"]


def solve_ik(pose, command):
    return KINEMATICS.solve_ik(pose, command, LIMITS.low, LIMITS.high)


def test_piper_model_matches_simulator_and_specification():
    flange = ArmKinematics(piper.MODEL, piper.JOINT_NAMES, "link6")
    assert flange.compute_pose(np.zeros(6))[:3, 3] == pytest.approx([0.056128, 0, 0.213266], abs=1e-5)
    for pose in np.random.default_rng(0).uniform(LIMITS.low, LIMITS.high, (5, 7)):
        arm = SimulatedPiper(initial_pose=pose)
        body = arm.data.body("link6")
        assert flange.compute_pose(pose)[:3] == pytest.approx(np.c_[body.xmat.reshape(3, 3), body.xpos])
    assert pytest.approx(np.array([piper.JOINT_LOW, piper.JOINT_HIGH])) == arm.model.jnt_range[:6].T


def test_closed_form_ik_inverts_forward_kinematics():
    for position in np.random.default_rng(0).uniform([0.2, -0.15, 0], [0.33, 0.15, 0.12], (50, 3)):
        assert piper.compute_tool_position(piper.solve_ik(position, 0.25)) == pytest.approx(position)


def test_solve_ik_reaches_nearby_poses_within_limits():
    rng = np.random.default_rng(0)
    for start in rng.uniform(LIMITS.low, LIMITS.high, (100, 7)):
        target = KINEMATICS.compute_pose(np.clip(start + rng.uniform(-0.1, 0.1, 7), LIMITS.low, LIMITS.high))
        solution = solve_ik(target, start)
        assert KINEMATICS.compute_pose(solution)[:3, 3] == pytest.approx(target[:3, 3], abs=0.001)
        assert (solution.clip(LIMITS.low, LIMITS.high) == solution).all() and solution[6] == start[6]


@pytest.mark.parametrize("x", [0.9, 1e300, np.nan])
def test_solve_ik_rejects_unreachable_target(x):
    target = KINEMATICS.compute_pose(HOME)
    target[0, 3] = x
    with pytest.raises(InverseKinematicsError, match="unreachable"):
        solve_ik(target, HOME)


def test_solve_ik_rejects_crossing_singularity_but_leaves_it():
    start = np.array([0, 1.1, -1.0, 0, 0, 0, 0])  # Joints 4 and 6 are aligned.
    sideways, downward = ([0, 0, 0, roll, 0.05, -roll, 0] for roll in (1.5, 0))
    with pytest.raises(InverseKinematicsError, match="singularity"):
        solve_ik(KINEMATICS.compute_pose(start + sideways), start)
    assert solve_ik(KINEMATICS.compute_pose(start + downward), start)[4] == pytest.approx(0.05, abs=0.001)


def test_urdf_kinematics_follow_mimic_joints_and_fixed_links(tmp_path):
    arm, rng = ArmKinematics(load_model(write_urdf(tmp_path)), JOINT_NAMES, "tcp"), np.random.default_rng(0)
    for joints in rng.uniform([-3, -1, 1], [3, 0, 2], (20, 3)):
        assert arm.compute_pose(joints)[:3, 3] == pytest.approx(compute_tcp_position(*joints))
        target = arm.compute_pose(joints)
        target[:3, 3] += rng.uniform(-0.01, 0.01, 3)  # Three joints cannot also keep the orientation.
        solution = arm.solve_ik(target, joints, np.full(3, -4), np.full(3, 4))
        assert compute_tcp_position(*solution) == pytest.approx(target[:3, 3], abs=0.001)


@pytest.mark.parametrize("mesh_suffix", MESHES)
def test_gripper_shape_covers_meshes_over_full_travel(tmp_path, mesh_suffix):
    arm = ArmKinematics(load_model(write_urdf(tmp_path, mesh_suffix)), JOINT_NAMES, "tcp")
    extents = arm.compute_gripper_extents(np.zeros((1, 3))).min((1, 2))
    assert extents == pytest.approx([0.48, -0.07, 0.18, -0.52, -0.07, -0.32])


@pytest.mark.filterwarnings("error")
def test_missing_gripper_mesh_warns_unless_gripper_box_is_set(tmp_path):
    model, box = load_model(write_urdf(tmp_path, "dae")), np.array([[0, 0, 0], [0, 0, 0.05]])
    with pytest.warns(UserWarning, match="finger.dae.*gripper_box"):
        arms = [ArmKinematics(model, JOINT_NAMES, "tcp")]
    arms.append(ArmKinematics(model, JOINT_NAMES, "tcp", gripper_box=box))
    heights = [arm.compute_gripper_extents(np.zeros((1, 3)))[2].min() for arm in arms]
    assert heights == pytest.approx([0.2, 0.15])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (URDF.replace('<link name="upper"/>', '<xacro:include filename="a"/>'), "xacro arm.urdf >"),
        (URDF.replace("0.3 0 0", "${length} 0 0"), "xacro macros"),
        (URDF[:400], "not a valid MJCF or URDF"),
        (URDF.replace('<link name="upper"/>', ""), "not a valid MJCF or URDF"),
        (URDF.replace('mimic joint="elbow"', 'mimic joint="tool"'), "'linkage' mimics 'tool'"),
        ("<sdf/>", "<sdf>"),
    ],
    ids=range(6),
)
def test_load_model_names_cause(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        load_model(write_urdf(tmp_path, text=text))
