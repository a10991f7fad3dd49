from dataclasses import replace

import numpy as np
import pytest

from acot.action_space import ActionSpace
from acot.data.formats.format_defaults import create_dimensions
from acot.envs.piper import SimulatedPiper
from acot.errors import ConfigError
from acot.kinematics import piper as kinematics
from acot.types import Embodiment
from acot.viz.trajectories import infer_workspace, integrate_deltas, load_profile_arms
from tests.kinematics.models import compute_tcp_position, create_profile, write_urdf
from tests.viz.trace_builders import (
    make_embodiment,
    make_episode,
    make_joint_embodiment,
    make_piper_embodiment,
    make_sine_episode,
)

ANGLES = np.arange(121) / 20
HELIX = np.stack([0.4 + 0.1 * np.cos(ANGLES), 0.1 * np.sin(ANGLES), 0.2 + 0.02 * ANGLES], 1)
DELTAS = np.diff(HELIX, axis=0)


@pytest.mark.parametrize("stride", [1, 2, 3, 6])
def test_strided_deltas_reconstruct_source_path(stride):
    (end_effector,) = infer_workspace(
        make_embodiment(create_dimensions("dx dy dz", "m", "delta")), make_episode(DELTAS)
    ).end_effectors
    assert end_effector.executed_path == pytest.approx(HELIX[1:] - HELIX[0], abs=1e-6)
    for frame in (0, 17):
        steps = stride * np.arange(15)
        deltas, expected_path = DELTAS[frame + steps], HELIX[frame + steps + 1] - HELIX[0]
        assert np.abs(end_effector.compute_paths(frame, steps, deltas[None])[0] - expected_path).max() < (
            0.0016 if stride > 1 else 1e-6
        )
        # Naive sums, with or without scaling by the stride, are inaccurate.
        for factor in (1, stride) if stride > 1 else ():
            assert np.abs(HELIX[frame] - HELIX[0] + factor * deltas.cumsum(0) - expected_path).max() > 0.004


@pytest.mark.parametrize("seed", range(20))
def test_integrate_deltas_is_exact_for_constant_acceleration(seed):
    rng = np.random.default_rng(seed)
    steps = rng.integers(1, 9) * np.arange(rng.integers(1, 20))
    deltas = rng.normal(size=(4, 1, 3)) + rng.normal(size=(4, 1, 3)) * np.arange(steps[-1] + 1)[:, None]
    assert integrate_deltas(steps, deltas[:, steps]) == pytest.approx(deltas.cumsum(1)[:, steps])


def test_piper_link_positions_match_simulator():
    embodiment = make_piper_embodiment(1)
    episode = make_sine_episode(embodiment, 5)
    workspace = infer_workspace(embodiment, episode)
    arm = SimulatedPiper(initial_pose=episode.state[3])
    assert workspace.link_positions[3, 0, 6] == pytest.approx(arm.data.body("link6").xpos, abs=1e-4)
    # The state lags the action by two frames.
    assert workspace.end_effectors[0].executed_path[1] == pytest.approx(workspace.link_positions[3, 0, -1])


def test_bimanual_piper_uses_separate_joints_and_bases():
    embodiment = make_piper_embodiment(2)
    episode = make_sine_episode(embodiment, 5)
    for end_effector, first_joint, base_y in zip(
        infer_workspace(embodiment, episode).end_effectors, (0, 7), (0.3, -0.3), strict=True
    ):
        expected = np.add(
            kinematics.compute_tool_position(episode.action[4, first_joint : first_joint + 6]), [0, base_y, 0]
        )
        assert end_effector.compute_paths(0, np.arange(5), episode.action[None])[0, 4] == pytest.approx(
            expected
        )


@pytest.mark.parametrize(
    ("unit", "kind", "factor", "has_workspace"),
    [
        ("deg", "position", 180 / np.pi, True),
        ("", "unknown", 1, True),
        ("", "position", 180 / np.pi, False),
        ("ticks", "position", 1, False),
        ("rad", "velocity", 1, False),
    ],
)
def test_piper_workspace_requires_angles(unit, kind, factor, has_workspace):
    episode_in_radians = make_sine_episode(make_piper_embodiment(1), 60)
    embodiment = make_embodiment(create_dimensions("a b c d e f g", unit, kind), name="piper")
    workspace = infer_workspace(
        embodiment, make_episode(episode_in_radians.action * factor, episode_in_radians.state * factor)
    )
    assert bool(workspace) == has_workspace
    if workspace:
        assert workspace.end_effectors[0].executed_path == pytest.approx(
            infer_workspace(make_piper_embodiment(1), episode_in_radians).end_effectors[0].executed_path,
            abs=1e-5,
        )


@pytest.mark.parametrize(
    ("names", "kind", "action", "path"),
    [
        ("x y z", "position", HELIX[1:], HELIX[1:]),
        ("ee.x ee.y ee.z", "unknown", HELIX[1:], HELIX[1:]),
        ("delta_x delta_y delta_z", "unknown", DELTAS, DELTAS.cumsum(0)),
        ("x y z", "unknown", 20 * DELTAS, 20 * DELTAS.cumsum(0)),  # Deltas with the state's names
        ("x y z", "unknown", np.random.default_rng(0).normal(size=DELTAS.shape), None),
        ("rx ry rz", "position", HELIX[1:], None),
        ("quat_x quat_y quat_z", "position", HELIX[1:], None),
        ("x y z", "velocity", DELTAS, None),
    ],
)
def test_infer_workspace_distinguishes_positions_from_deltas(names, kind, action, path):
    workspace = infer_workspace(
        make_embodiment(create_dimensions(names, kind=kind)), make_episode(action, HELIX[:-1])
    )
    assert (
        workspace is None
        if path is None
        else workspace.end_effectors[0].executed_path == pytest.approx(path, abs=1e-4)
    )


def test_infer_workspace_finds_two_end_effectors_and_ignores_unknown_joints():
    actions = create_dimensions("left_x left_y left_z left_grip right_x right_y right_z right_grip")
    embodiment = Embodiment("", ("state_0",), tuple(actions), ())
    end_effectors = infer_workspace(embodiment, make_episode(np.arange(16).reshape(2, 8))).end_effectors
    assert [end_effector.executed_path[0].tolist() for end_effector in end_effectors] == [
        [0, 1, 2],
        [4, 5, 6],
    ]
    assert infer_workspace(make_joint_embodiment(7), make_sine_episode(make_joint_embodiment(7), 5)) is None


@pytest.mark.parametrize("is_velocity", [False, True])
def test_profile_model_draws_any_arm_with_joints_matched_by_name(tmp_path, is_velocity):
    write_urdf(tmp_path)
    degrees = np.linspace([0, -20, 30], [40, -5, 70], 11)
    expected = np.array([compute_tcp_position(*joints) for joints in np.radians(degrees)])
    embodiment = make_embodiment(create_dimensions("elbow.pos lift.pos pan.pos", "deg", "position"))
    actions = degrees[1:, ::-1]
    if is_velocity:
        embodiment = replace(embodiment, action_space=ActionSpace("joint_velocity"))
        actions = (actions - degrees[:-1, ::-1]) * embodiment.fps
    arms = load_profile_arms(create_profile(tmp_path), embodiment)
    workspace = infer_workspace(embodiment, make_episode(actions, degrees[:-1, ::-1]), arms)
    (end_effector,) = workspace.end_effectors
    assert workspace.link_positions[:, 0, -1] == pytest.approx(expected[:-1])
    assert end_effector.executed_path == pytest.approx(expected[1:])
    assert end_effector.compute_paths(2, np.arange(4), actions[None, 2:6])[0] == pytest.approx(expected[3:7])
    with pytest.raises(ConfigError, match="'deg', but the policy has 'rad'"):
        load_profile_arms(create_profile(tmp_path), make_joint_embodiment(3))
