"""Declaring an action space, and checking it against an arm and the data."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from acot.action_space import ActionSpace
from acot.compatibility import create_converter, find_mismatches
from acot.compatibility.signature import DeclaredMetadata, Signature
from acot.config import load_config
from acot.control.compatibility import adapt_arm, get_arm_signature
from acot.data.dataset import open_dataset
from acot.envs.piper import HOME, LIMITS
from acot.errors import AcotError
from acot.kinematics.piper import KINEMATICS
from acot.serving.messages import PolicyDescription
from acot.types import Episode
from tests.compatibility.test_compatibility import UNNAMED_ROBOT, make_states
from tests.control.fakes import ROBOT, FakeArm
from tests.control.test_action_spaces import DELTA, POSE, VELOCITY
from tests.control.test_action_spaces import create_converter as create_piper_converter

POSITION = replace(VELOCITY, type="joint_position")
DOCUMENTATION = Path(__file__).parents[2] / "docs/reference/action-spaces.md"


def make_signature(space):
    """A policy that records nothing, and whose training data is in `space`."""
    converter, positions = create_piper_converter(space), make_states()[:100]
    states = np.array(list(map(converter.encode_state, positions)))
    actions = np.array(list(map(converter.encode_action, positions[1:], positions, positions)))
    signature = Signature.from_episodes(UNNAMED_ROBOT, [Episode("", states[:-1], actions, [])])
    return replace(signature, source="policy")


@pytest.fixture(scope="module")
def signatures():
    return {space: make_signature(space) for space in (POSITION, VELOCITY, POSE, DELTA)}


def read_documented_space(name, directory):
    table = re.search(rf"```toml\n# {name}\b(.*?)\n(.*?)```", DOCUMENTATION.read_text(), re.DOTALL)[2]
    (file := directory / "config.toml").write_text(table)
    return load_config(file).data


@pytest.mark.filterwarnings("ignore:The policy's training range")
def test_true_declaration_is_accepted(signatures):
    for space, signature in signatures.items():
        declared = DeclaredMetadata(action_space=space)
        arm = adapt_arm(FakeArm(), signature, declared)
        assert create_converter(signature, get_arm_signature(arm, declared)).space == space


@pytest.mark.parametrize(
    ("actual", "declared", "message"),
    [
        (VELOCITY, None, r"Declare .* \[data.action_space\]"),
        (DELTA, None, r"Declare .* \[data.action_space\]"),
        (VELOCITY, POSITION, "actions are deltas or velocities"),
        (POSITION, VELOCITY, "actions are absolute positions"),
        (POSE, DELTA, "actions are absolute positions"),
        (VELOCITY, replace(VELOCITY, type="joint_delta", origin="command"), "too large"),
        (VELOCITY, replace(VELOCITY, scale=10), "moved 0.1 times as far"),
        (VELOCITY, replace(VELOCITY, joint_unit="deg"), "is in rad, not deg"),
        (VELOCITY, replace(VELOCITY, scale=(1, 1)), "scale has 2 values"),
        (DELTA, replace(DELTA, rotation="6d_rows"), "action has 7 values, but its action space implies 10"),
        (DELTA, replace(DELTA, base_position=(0, 0, 0.9)), "at the home pose.*base_position"),
        (DELTA, replace(DELTA, length_unit="mm"), "at the home pose"),
        *(
            (DELTA, replace(DELTA, **{key: None}), f"lacks {key}\\.")
            for key in (
                "origin",
                "frame",
                "rotation",
                "length_unit",
                "angle_unit",
                "state_rotation",
                "gripper",
            )
        ),
        (DELTA, replace(DELTA, state=None, state_rotation=None), "lacks state\\."),
        (VELOCITY, replace(VELOCITY, joint_unit=None), "lacks joint_unit"),
        (VELOCITY, replace(VELOCITY, state_gripper=None), "lacks state_gripper"),
    ],
)
def test_wrong_or_incomplete_declaration_is_rejected(signatures, actual, declared, message):
    with pytest.raises(AcotError, match=message):
        adapt_arm(FakeArm(), signatures[actual], DeclaredMetadata(action_space=declared))


def test_declaration_completes_but_never_overrides_recorded_space(signatures):
    signature = signatures[DELTA].merge_action_space(replace(DELTA, frame=None))
    assert (
        signature.merge_action_space(ActionSpace(DELTA.type, frame="base")).embodiment.action_space == DELTA
    )
    with pytest.raises(AcotError, match="origin is 'state', not 'command'"):
        signature.merge_action_space(replace(DELTA, origin="state"))
    other_dataset = replace(signatures[DELTA].merge_action_space(replace(DELTA, scale=2)), source="dataset")
    (mismatch,) = find_mismatches(
        signatures[DELTA].merge_action_space(replace(DELTA, scale=1)), other_dataset
    )
    assert mismatch.description.startswith("scale is 2, not 1")


def test_end_effector_space_requires_kinematics(signatures):
    (arm := FakeArm()).limits = replace(LIMITS, workspace=None)
    with pytest.raises(AcotError, match=r"\[kinematics\]"):
        adapt_arm(arm, signatures[DELTA], DeclaredMetadata(action_space=DELTA))


def test_converter_follows_joint_order_of_policy():
    order = [6, 2, 1, 0, 3, 4, 5]
    space = replace(DELTA, state="joint_position", state_rotation=None, joint_unit="rad")
    names = tuple(ROBOT.state_names[index] for index in order)
    signature = Signature(replace(UNNAMED_ROBOT, state_names=names, action_space=space))
    converter = create_converter(signature, get_arm_signature(adapt_arm(FakeArm(), signature)))
    np.testing.assert_allclose(converter.encode_state(HOME[order]), [1, *HOME[order[1:]]], rtol=1e-6)
    target = converter.decode_action(np.array([0, 0.01, 0, 0, 0, 0, 1]), HOME[order], HOME[order])
    pose = KINEMATICS.compute_pose(target[np.argsort(order)])
    assert target[0] == 0 and pose[1, 3] == pytest.approx(0.01, abs=1e-4)


def test_server_metadata_keeps_action_space(signatures):
    signature = signatures[DELTA].merge_action_space(replace(DELTA, scale=(1.0,) * 6))
    description = PolicyDescription(embodiment=signature.embodiment, data_summary=signature.summary)
    assert PolicyDescription.model_validate_json(description.model_dump_json()) == description


@pytest.mark.filterwarnings("ignore:The (policy's training range|home pose)")
@pytest.mark.parametrize(
    ("name", "sample"), [("CR5", "lerobot_v21_cr5_real"), ("Bridge", "rlds_bridge_real")]
)
def test_documented_declaration_fits_sample(name, sample, samples, tmp_path):
    dataset = open_dataset(samples / sample, read_documented_space(name, tmp_path))
    embodiment = replace(dataset.embodiment, cameras=())
    signature = Signature.from_episodes(embodiment, [dataset.read_episode(index) for index in range(5)])
    arm = replace(ROBOT, robot="", state_names=(*embodiment.state_names[:6], "gripper"), fps=embodiment.fps)
    assert find_mismatches(signature, Signature(arm, "arm", limits=LIMITS)) == []
    wrong = replace(embodiment, action_space=replace(embodiment.action_space, scale=0.1))
    (mismatch,) = find_mismatches(replace(signature, embodiment=wrong), Signature(arm, "arm", limits=LIMITS))
    assert "times as far" in mismatch.description


def test_documented_libero_declaration_is_complete(tmp_path):
    space = read_documented_space("LIBERO", tmp_path).action_space
    converter = create_piper_converter(space)
    assert not space.list_missing_keys() and converter.embodiment.action_dim == 7
    np.testing.assert_allclose(converter.encode_state(HOME)[6:], [0.04, -0.04], rtol=1e-6)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('"joint_delta"', "must be a table"),
        ('{ frame = "base" }', "type is missing"),
        ('{ type = "joint_delta", orgin = "state" }', "unknown key 'orgin'. Did you mean 'origin'"),
        ('{ type = "end_effector_pose", rotation = "euler" }', "rotation = 'euler'.*euler_xyz_extrinsic"),
        ('{ type = "joint_delta", frame = "base" }', "frame does not apply"),
        ('{ type = "joint_delta", scale = [1, 0] }', "scale must be nonzero"),
        ('{ type = "joint_delta", scale = nan }', "scale = nan"),
        ('{ type = "joint_delta", gripper = [1, 1] }', "gripper must have different values"),
    ],
)
def test_invalid_table_names_its_key(table, message, tmp_path):
    (file := tmp_path / "config.toml").write_text(f"[data]\naction_space = {table}")
    with pytest.raises(AcotError, match=message):
        load_config(file)
