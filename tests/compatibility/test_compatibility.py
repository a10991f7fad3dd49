"""The compatibility check, for each kind of counterpart."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from acot.codec.codec import resize_with_padding
from acot.codec.statistics import Statistics
from acot.compatibility import (
    find_mismatches,
    match_cameras,
    summarize_mix,
    validate_compatibility,
    validate_state,
)
from acot.compatibility.orientation import ImageSummary, find_rotations
from acot.compatibility.signature import DataSummary, DeclaredMetadata, Signature
from acot.compatibility.units import infer_servo_unit
from acot.control.compatibility import adapt_arm, get_arm_signature
from acot.control.planner import SimulatedPlanner
from acot.deployment.preflight import run_preflight
from acot.deployment.trials import DeploymentConfig
from acot.envs.piper import HOME, LIMITS
from acot.errors import AcotError
from acot.evaluation.compatibility import validate_suite_compatibility
from acot.types import Dimension, Episode, Limits, PolicyMetadata, make_default_names
from tests.control.fakes import FPS, ROBOT, CirclePolicy, FakeArm, ScriptedOperator, run_session

RAD_TO_DEG = np.degrees(1)
UNNAMED_ROBOT = replace(
    ROBOT,
    robot="",
    state_names=make_default_names("state", 7),
    actions=tuple(map(Dimension, make_default_names("action", 7))),
)


def make_states(seed=0, center=HOME):
    """[300, 7]: a smooth motion around `center`, with a gripper that uses its whole stroke."""
    phases = np.arange(300)[:, None] / 10 + np.random.default_rng(seed).uniform(0, 6.3, 7)
    return np.append(center[:6], 0.035) + np.array([0.3, 0.3, 0.3, 0.3, 0.05, 0.3, 0.035]) * np.sin(phases)


def make_velocities(states):
    return np.column_stack([np.gradient(states[:, :6], axis=0) * 10, states[:, 6]])


def make_data_signature(states, actions=None, embodiment=UNNAMED_ROBOT, source="dataset"):
    actions = np.vstack([states[1:], states[-1]]) if actions is None else actions
    episode = Episode("0", np.float32(states), np.float32(actions), [])
    return replace(Signature.from_episodes(embodiment, [episode]), source=source)


def make_policy_signature(states, targets=None, **changes):
    return make_data_signature(states, targets, replace(UNNAMED_ROBOT, **changes), "policy")


def make_image(seed, height=48, width=64):
    blocks = np.random.default_rng(seed).integers(30, 226, (6, 8, 3), np.uint8)
    return blocks.repeat(height // 6, 0).repeat(width // 8, 1)


def get_mismatch_kinds(expected, actual):
    return {mismatch.kind for mismatch in find_mismatches(expected, actual)}


def make_policy(signature):
    policy = CirclePolicy()
    policy.metadata = PolicyMetadata(signature=signature)
    return policy


@pytest.mark.parametrize(
    ("scale", "changes", "message"),
    [
        (1, {"state_names": tuple("abcdefg")}, "the state is .* set names"),
        (1, {"robot": "ur5"}, "not 'ur5'.*robot_type"),
        (1, {"cameras": ("image",)}, r"no camera 'image'.*\[cameras.NAME\]"),
        (1, {"fps": 30}, "50 Hz, not 30 Hz. Set fps"),
        (1, {"fps": None}, "data_fps = HZ"),
        (1, {"actions": tuple(replace(action, kind="delta") for action in ROBOT.actions)}, "not a delta"),
        (
            1,
            {"actions": tuple(replace(action, unit="deg") for action in UNNAMED_ROBOT.actions)},
            "in rad, not deg",
        ),
        ([RAD_TO_DEG] * 6 + [1], {}, "other units: 'joint.*joint_unit"),
        ([1, RAD_TO_DEG, 1, 1, 1, 1, 1], {}, "other units: 'joint2'"),
        ([1 / RAD_TO_DEG] * 6 + [1], {}, "other units: 'joint"),
        ([1] * 6 + [1 / 0.07], {}, "other units: 'gripper'.*gripper_unit"),
    ],
)
def test_session_rejects_incompatible_policy_before_enabling_arm(tmp_path, scale, changes, message):
    policy = make_policy(make_policy_signature(make_states() * scale, **changes))
    with pytest.raises(AcotError, match=message):
        run_session(tmp_path, arm := FakeArm(), policy)
    assert arm.calls == []


def test_session_rejects_first_plan_in_other_units_before_enabling_arm(tmp_path):
    policy = make_policy(make_policy_signature(make_states()))
    policy.compute_chunk = lambda request: np.degrees(np.tile(HOME, (50, 1)))
    with pytest.raises(AcotError, match="but the policy plans"):
        run_session(tmp_path, arm := FakeArm(), policy)
    assert arm.calls == []


def test_session_checks_first_plan_despite_compatible_statistics(tmp_path):
    policy = make_policy(make_policy_signature(make_states()))
    policy.compute_chunk = lambda request: np.zeros((50, 7))
    result = run_session(tmp_path, arm := FakeArm(), policy)
    assert "first plan" in result["error"] and result["steps"] == 0
    np.testing.assert_allclose(arm.pose, HOME, atol=0.01)


@pytest.mark.parametrize("center", [HOME, np.zeros(7)], ids=["home", "zero"])
def test_adapt_arm_rejects_velocities_declared_as_positions(center):
    states = make_states(center=center)
    policy = make_data_signature(states, make_velocities(states), ROBOT, "policy")
    assert policy.summary.action_types == ("motion",) * 6 + ("unknown",)
    with pytest.raises(AcotError, match=r"not a delta or velocity.*data\.action"):
        adapt_arm(FakeArm(), policy)
    assert get_mismatch_kinds(policy, make_data_signature(states, embodiment=ROBOT)) == {"action_type"}
    assert get_mismatch_kinds(policy, make_data_signature(states, make_velocities(states), ROBOT)) == set()


@pytest.mark.parametrize("relative", [{}, {index: index for index in range(6)}])
def test_adapt_arm_rejects_velocities_by_statistics_without_summary(relative):
    states = make_states()
    targets = make_velocities(states) - states * np.isin(range(7), list(relative))
    policy = replace(make_policy_signature(states, targets), relative=relative, summary=DataSummary())
    with pytest.raises(AcotError, match="does not look like an absolute position"):
        adapt_arm(FakeArm(), policy)


@pytest.mark.filterwarnings("ignore:The policy's training range")
def test_adapt_arm_requires_declared_metadata_for_ambiguous_action_type():
    states = make_states(center=np.zeros(7))
    positions = replace(make_policy_signature(states), summary=DataSummary())
    velocities = replace(
        make_policy_signature(states, make_velocities(states) * ([1.8] * 6 + [1])), summary=DataSummary()
    )
    arm, _ = make_arm(home=np.zeros(7))
    adapt_arm(arm, positions)
    with pytest.raises(AcotError, match=r"absolute position.*data_action_type"):
        adapt_arm(arm, velocities)
    adapt_arm(arm, velocities, DeclaredMetadata(action_type="position"))


@pytest.mark.filterwarnings("error")
def test_adapt_arm_uses_declared_fps_only_if_missing():
    unknown = make_policy_signature(make_states(), fps=None)
    adapt_arm(FakeArm(pose=np.zeros(7)), unknown, DeclaredMetadata(FPS))
    for policy, fps in ((unknown, 30), (make_policy_signature(make_states(), fps=30), FPS)):
        with pytest.raises(AcotError, match="not 30 Hz"):
            adapt_arm(FakeArm(), policy, DeclaredMetadata(fps))


def test_validate_compatibility_rejects_unknown_convention():
    policy = replace(make_policy_signature(make_states()), is_adapt_to_pi_known=False)
    for actual in (
        get_arm_signature(FakeArm()),
        make_data_signature(make_states()),
        Signature(ROBOT, "client"),
    ):
        with pytest.raises(AcotError, match="--adapt-to-pi"):
            validate_compatibility(policy, actual, "")


def test_find_mismatches_requires_any_fps_for_replay():
    for fps, expected in ((None, {"missing_metadata"}), (30, set())):
        dataset = make_data_signature(make_states(), embodiment=replace(UNNAMED_ROBOT, fps=fps))
        assert get_mismatch_kinds(dataset, get_arm_signature(FakeArm())) == expected


@pytest.mark.parametrize(("unit", "stroke"), [("mm", 70), ("fraction", 1)])
def test_adapt_arm_rejects_meters_for_closed_gripper_in_other_unit(unit, stroke):
    arm = FakeArm(pose=np.append(HOME[:6], 0))
    arm.embodiment = replace(ROBOT, actions=(*ROBOT.actions[:6], replace(ROBOT.actions[6], unit=unit)))
    arm.home, arm.limits = arm.pose, replace(LIMITS, high=np.append(LIMITS.high[:6], stroke))
    with pytest.raises(AcotError, match="other units: 'gripper'"):
        adapt_arm(arm, make_policy_signature(make_states()))
    adapt_arm(arm, make_policy_signature(make_states() * ([1] * 6 + [stroke / 0.07])))


def make_arm(joint_unit="rad", gripper_unit="m", home=HOME):
    """Return the arm, and the factors [7] from radians and meters to its units."""
    factors = {"rad": 1, "deg": RAD_TO_DEG, "m": 1, "mm": 1000, "fraction": 1 / 0.07, "percent": 100 / 0.07}
    units = [joint_unit] * 6 + [gripper_unit]
    scale = np.array([factors[unit] for unit in units])
    arm = FakeArm(pose=home * scale)
    actions = tuple(replace(action, unit=unit) for action, unit in zip(ROBOT.actions, units, strict=True))
    arm.embodiment, arm.home = replace(ROBOT, actions=actions), arm.pose
    arm.limits = Limits(LIMITS.low * scale, LIMITS.high * scale, LIMITS.speed * scale)
    return arm, scale


@pytest.mark.filterwarnings("ignore:The policy's training range")
@pytest.mark.parametrize("stroke_fraction", [1, 0.4])
@pytest.mark.parametrize(("unit", "data_unit"), list(product(["m", "fraction", "mm"], repeat=2)))
def test_adapt_arm_rejects_other_gripper_unit_in_state_or_action(unit, data_unit, stroke_fraction):
    arm, scale = make_arm(gripper_unit=unit, home=np.append(HOME[:6], 0))
    states = make_states() * ([1] * 6 + [stroke_fraction])
    converted = states * make_arm(gripper_unit=data_unit)[1]
    for policy in (make_policy_signature(converted), make_policy_signature(states * scale, converted)):
        with nullcontext() if unit == data_unit else pytest.raises(AcotError, match="units: 'gripper'"):
            adapt_arm(arm, policy)


def test_adapt_arm_rejects_single_joint_in_other_unit():
    states = make_states()
    states[:, 0] *= 0.3 * RAD_TO_DEG  # +-5 degrees, which as radians would exceed both limits
    with pytest.raises(AcotError, match="other units: 'joint1'"):
        adapt_arm(FakeArm(), make_policy_signature(states))
    arm, scale = make_arm("deg")
    adapt_arm(arm, make_policy_signature(make_states() * scale))
    with pytest.raises(AcotError, match="other units: 'joint2'"):
        adapt_arm(arm, make_policy_signature(make_states() * np.where(np.arange(7) == 1, 1, scale)))


def test_adapt_arm_accepts_small_motion_with_recorded_unit():
    home = np.array([0, 0.06, -0.06, 0, 0, 0, 0.035])
    arm, scale = make_arm("deg", home=home)
    states = (home + (make_states(center=home) - home) * ([0.2] * 6 + [1])) * scale  # Up to 7 degrees
    adapt_arm(arm, make_policy_signature(states, actions=arm.embodiment.actions))
    with pytest.raises(AcotError, match='data_joint_unit = "deg"'):
        adapt_arm(arm, make_policy_signature(states))


def test_adapt_arm_accepts_idle_gripper_with_declared_unit():
    arm, scale = make_arm(gripper_unit="mm", home=np.append(HOME[:6], 0.07))
    policy = make_policy_signature(make_states() * scale * ([1] * 6 + [0.01]))
    with pytest.raises(AcotError, match='data_gripper_unit = "mm"'):
        adapt_arm(arm, policy)
    with pytest.warns(match="home pose is far.*acot robot check"):
        adapt_arm(arm, policy, DeclaredMetadata(gripper_unit="mm"))


def test_preflight_plans_from_home_pose(tmp_path):
    policy = make_policy(make_policy_signature(make_states()))
    planner = SimulatedPlanner(policy, (arm := FakeArm(pose=np.zeros(7))).clock, lambda: 0.1)
    run_preflight(arm, planner, DeploymentConfig("circle", tmp_path), arm.clock)
    np.testing.assert_allclose(
        [request.observation.state - arm.home for request in policy.requests], 0, atol=1e-6
    )


@pytest.mark.parametrize("commands", [["success", "run"], ["instruct", "run"]], ids=["trial", "instruction"])
def test_session_checks_first_plan_of_later_trial_or_instruction(tmp_path, commands):
    arm, policy = FakeArm(), make_policy(make_policy_signature(make_states()))
    policy.compute_chunk = lambda _: np.tile(
        HOME + np.eye(7)[0] * (arm.clock.get_time() > 2 and bool(arm.calls)), (50, 1)
    )
    operator = ScriptedOperator(arm.clock, zip([1.5, 2.5], commands, strict=True), "turn")
    result = run_session(tmp_path, arm, policy, operator=operator, trial_count=2)
    assert "The first plan starts 'joint1' at 1 rad" in result["error"] and "set home" in result["error"]
    assert np.abs(np.array(arm.commands)[:, 0]).max() < 0.01


def test_adapt_arm_warns_if_training_range_exceeds_limits():
    policy = make_policy_signature(make_states() * ([1] * 6 + [0.1 / 0.07]))
    with pytest.warns(match=r"clipped: 'gripper' ranges from \S+ to 0.1, and is limited to 0 to 0.07 m\."):
        adapt_arm(FakeArm(), policy)


def test_adapt_arm_applies_policy_joint_order_and_camera_names():
    names, camera = ROBOT.state_names[::-1], "observation.images.wrist"
    policy = Signature(replace(UNNAMED_ROBOT, state_names=names, cameras=(camera,)))
    arm = adapt_arm(FakeArm(), policy, DeclaredMetadata(FPS, "rad", "m", "position"))
    assert arm.embodiment.action_names == names
    assert tuple(arm.images()) == arm.embodiment.cameras == ("front", camera)


def make_servo_readings(unit, seed):
    """Return servo readings as LeRobot computes them, with a random calibration."""
    rng = np.random.default_rng(seed)
    low, high = rng.integers(600, 1000, 6), rng.integers(3000, 3500, 6)
    ticks = rng.integers(low + 200, high - 200, (50, 6))
    percent = (ticks - low) / (high - low) * 200 - 100
    values = percent if unit == "percent" else (ticks - (low + high) / 2) * 360 / 4095
    return np.column_stack([values[:, :5], percent[:, 5] / 2 + 50]).astype(np.float32)


@pytest.mark.parametrize("unit", ["deg", "percent"])
def test_infer_servo_unit_detects_grid(unit):
    for seed in range(20):
        joints = make_servo_readings(unit, seed)[:, :5]
        assert infer_servo_unit(np.array([joints.min(0), joints.max(0)])) == unit


def test_find_mismatches_requires_evidence_of_so101_unit():
    joints = [Dimension(f"joint{index}", "deg", "position", index) for index in range(5)]
    actions = (*joints, Dimension("gripper", "percent", "gripper", 5))
    so101 = replace(
        ROBOT, robot="so_follower", state_names=tuple(action.name for action in actions), actions=actions
    )
    arm = Signature(so101, "arm", limits=Limits(*np.full((3, 6), 100) * [[-1], [1], [1]]))
    unitless = replace(so101, actions=tuple(replace(action, unit="") for action in actions))

    def make_so101_signature(readings, robot="so101"):
        statistics = Statistics.from_stream(lambda: enumerate(readings.T), 6)
        return Signature(replace(unitless, robot=robot), "policy", statistics, statistics)

    degrees = make_so101_signature(make_servo_readings("deg", 0))
    for robot in ("", "so100_follower", "SO-ARM100", "bi_so_follower"):
        assert find_mismatches(replace(degrees, embodiment=replace(unitless, robot=robot)), arm) == []
    with pytest.raises(AcotError, match='Set joint_unit = "percent"'):
        validate_compatibility(make_so101_signature(make_servo_readings("percent", 0)), arm, "")
    assert get_mismatch_kinds(degrees, make_so101_signature(make_servo_readings("percent", 1))) == {"units"}
    assert get_mismatch_kinds(degrees, make_so101_signature(make_servo_readings("deg", 1))) == set()
    assert find_mismatches(make_so101_signature(make_servo_readings("deg", 0).round()), arm) == []
    smoothed = make_so101_signature(make_servo_readings("deg", 0) * 0.987)
    with pytest.raises(AcotError, match="data_joint_unit"):
        validate_compatibility(smoothed, arm, "")
    in_degrees, in_percent = (
        replace(arm, declared_metadata=DeclaredMetadata(joint_unit=unit)) for unit in ("deg", "percent")
    )
    unnamed = replace(unitless, actions=tuple(map(Dimension, make_default_names("action", 6))))
    assert find_mismatches(replace(smoothed, embodiment=unnamed), in_degrees) == []
    assert get_mismatch_kinds(smoothed, in_percent) == {"units"}
    assert get_mismatch_kinds(make_so101_signature(make_servo_readings("percent", 0)), in_degrees) == {
        "units"
    }


@pytest.mark.parametrize(
    ("base", "factors"),
    [
        (1, [RAD_TO_DEG] * 6 + [1]),
        (1, [1, 1, 1, RAD_TO_DEG, 1, 1, 1]),
        (RAD_TO_DEG, [1 / RAD_TO_DEG] + [1] * 6),
        (1, [1] * 6 + [1000]),
        (1, [1] * 6 + [1 / 0.07]),
        ([RAD_TO_DEG] * 6 + [1 / 0.07], [1] * 6 + [100]),
    ],
)
def test_find_mismatches_detects_rescaled_dimension_symmetrically(base, factors):
    first, second = (
        make_data_signature(make_states(0) * base),
        make_data_signature(make_states(1) * base * factors),
    )
    assert get_mismatch_kinds(first, second) == get_mismatch_kinds(second, first) == {"units"}
    other_actions = make_data_signature(make_states(1) * base, make_states(1) * base * factors)
    assert get_mismatch_kinds(first, other_actions) == get_mismatch_kinds(other_actions, first) == {"units"}


@pytest.mark.parametrize("unit", [1, [RAD_TO_DEG] * 6 + [1000]], ids=["radians", "degrees"])
def test_find_mismatches_accepts_idle_joint(unit):
    expected = make_data_signature(make_states() * unit)
    wide, narrow = (make_states() * unit * [scale, 1, 1, 1, 1, 1, 1] for scale in (5, 0.25))
    assert find_mismatches(make_data_signature(wide), make_data_signature(narrow)) == []
    for seed, index in enumerate([0, 1, 3, 6]):
        states = make_states(seed)
        states[:, index] = np.random.default_rng(seed).normal(0, 1e-4 if index == 6 else 1e-3, len(states))
        assert find_mismatches(expected, make_data_signature(states * unit)) == []


@pytest.mark.parametrize(
    ("trained_unit", "state_unit"),
    [
        ([RAD_TO_DEG] * 6 + [1000], [1] * 6 + [1000]),
        (1, [RAD_TO_DEG] * 6 + [1]),
        ([1] * 6 + [1000], [RAD_TO_DEG] * 6 + [1000]),
        (1, [1] * 6 + [1 / 0.07]),
    ],
)
def test_validate_state_rejects_other_units(trained_unit, state_unit):
    policy = make_data_signature(make_states() * trained_unit, embodiment=ROBOT, source="policy")
    with pytest.raises(AcotError, match="units of the training data"):
        validate_state(policy, HOME * state_unit)
    for state in [*make_states(1)[::10], np.zeros(7), LIMITS.low, LIMITS.high]:
        validate_state(policy, state * trained_unit)


@pytest.mark.parametrize(
    ("required", "available", "expected"),
    [
        (("front", "wrist"), ("wrist", "front"), ("front", "wrist")),
        (("observation.images.top",), ("top", "side"), ("top",)),
        (("observation.images.image", "observation.images.image2"), ("wrist", "front"), ("front", "wrist")),
        (("image",), ("front", "observation.images.image"), ("observation.images.image",)),
        (("front", "image"), ("image",), (None, "image")),
        (("top_head",), ("head", "cam_high"), (None,)),
        (("wrist",), ("cam_left_wrist",), (None,)),
        (("left/rgb",), ("right/rgb",), (None,)),
    ],
)
def test_match_cameras_resolves_prefixes_and_synonyms(required, available, expected):
    assert tuple(map(match_cameras(required, available).get, required)) == expected


@pytest.mark.parametrize("seed", range(5))
def test_find_rotations_detects_rotation_but_not_other_scene(seed):
    image = make_image(seed)
    expected = ImageSummary.from_images([resize_with_padding(image, 64)])
    for turns, angles in enumerate([(), (270,), (180,), (90,)]):
        assert find_rotations(expected, ImageSummary.from_images([np.rot90(image // 2, turns)])) == angles
    for unrelated_image in (make_image(seed + 5), np.zeros_like(image)):
        assert find_rotations(expected, ImageSummary.from_images([unrelated_image])) == ()
    assert find_rotations(expected, ImageSummary.from_images([make_image(9, 60, 40)])) == (90, 270)


def test_summarize_mix_drops_camera_with_mixed_orientation():
    landscape = make_data_signature(make_states()).attach_images({"front": make_image(0)})
    portrait = landscape.attach_images({"front": make_image(9, 60, 40)})
    policy = replace(landscape, source="policy")
    assert (get_mismatch_kinds(landscape, portrait), get_mismatch_kinds(policy, portrait)) == (
        set(),
        {"orientation"},
    )
    assert summarize_mix([landscape, landscape]) == landscape.summary
    assert (
        get_mismatch_kinds(replace(policy, summary=summarize_mix([landscape, portrait])), portrait) == set()
    )


def test_compatibility_rejects_inverted_camera_for_arm_suite_and_dataset():
    policy = make_policy_signature(make_states(), fps=None).attach_images({"front": make_image(0)})
    arm = FakeArm()
    arm.camera_images["front"] = np.rot90(make_image(0), 2)
    with pytest.raises(AcotError, match=r"'front' needs .* 180 degrees.*rotate in the profile"):
        adapt_arm(arm, policy, DeclaredMetadata(FPS))
    with pytest.raises(AcotError, match="180 degrees"):
        validate_suite_compatibility(policy, "pick", ROBOT, arm.camera_images)
    with pytest.raises(AcotError, match=r"180 degrees.*data\.rotate"):
        validate_compatibility(
            policy, make_data_signature(make_states()).attach_images(arm.camera_images), ""
        )
