import mujoco
import numpy as np
import pytest

import acot
from acot.control.loop import create_control_loop, run_loops
from acot.envs import pool, raycast_camera
from acot.envs.objects import COLORS
from acot.envs.pick import TASKS, PickEnv
from acot.envs.piper import HOME
from acot.envs.protocol import SceneSplit
from acot.envs.tabletop import MIN_OBJECT_DISTANCE
from acot.evaluation.config import SuiteEvaluationConfig
from acot.evaluation.intervals import compute_wilson_interval
from acot.evaluation.runner import evaluate_suite


def test_pick_scenes_are_varied_and_contain_target():
    for seed in range(100):
        env = PickEnv([seed], TASKS[seed % len(TASKS)])
        assert env.instruction == f"pick the {env.target.name}"
        assert len({scene_object.color for scene_object in env.objects}) == len(env.objects) >= 3
        assert len({scene_object.shape for scene_object in env.objects}) >= 2
        assert all(
            np.hypot(first.x - second.x, first.y - second.y) >= MIN_OBJECT_DISTANCE
            for first in env.objects
            for second in env.objects
            if first is not second
        )


def test_pick_scene_does_not_depend_on_instruction():
    reference_env = PickEnv([5], TASKS[0])
    envs = [PickEnv([5], f"pick the {scene_object.name}") for scene_object in PickEnv([5], "pick").objects]
    assert len({env.target for env in envs}) >= 3
    assert all((env.images()["front"] == envs[0].images()["front"]).all() for env in envs)
    assert (reference_env.state() == envs[0].state()).all()


@pytest.mark.parametrize("color", COLORS)
def test_render_shows_object_color_at_projected_position(color):
    env = PickEnv([0], f"{color} ball")
    ((x, y),) = raycast_camera.project_points(
        env.model, env.data, "front", 128, env.get_position(env.target)[None]
    ).astype(int)
    pixel, expected_rgb = env.render("front", 128)[y, x], np.array(COLORS[color].split(), float)
    np.testing.assert_allclose(pixel / pixel.max(), expected_rgb / expected_rgb.max(), atol=0.02)


def test_shading_matches_mujoco_normals():
    if not raycast_camera.MULTI_RAY_KWARGS:
        pytest.skip("this MuJoCo version returns no normals")
    env = PickEnv([1], "red doll")
    origin = np.array([0.6, 0.1, 0.4])
    rays = np.random.default_rng(0).uniform([0, -0.2, 0], [0.36, 0.2, 0.2], (20_000, 3)) - origin
    geoms, distances, normals = np.empty(len(rays), np.int32), np.empty(len(rays)), np.empty(rays.size)
    mujoco.mj_multiRay(
        env.model, env.data, origin, rays.ravel(), None, True, -1, geoms, distances, normals, len(rays), 9
    )
    hit_mask = geoms > 0
    actual = raycast_camera._compute_light_cosines(
        env.model, env.data, geoms[hit_mask], (origin + rays * distances[:, None])[hit_mask], env.render_style
    )
    expected = normals.reshape(-1, 3)[hit_mask] @ raycast_camera.RenderStyle().light_direction
    assert np.quantile(np.abs(actual - expected), 0.999) < 1e-6


def test_render_is_independent_of_mujoco_version():
    """The expected sums are from MuJoCo 3.3.7."""
    sums = [image.sum((0, 1)).tolist() for image in PickEnv([3], "pick the blue doll").images().values()]
    np.testing.assert_allclose(sums, [[576713, 566361, 552933], [498153, 488673, 480799]], atol=20)


def test_expert_solves_suite():
    config = SuiteEvaluationConfig("pick", episodes=120, fail_fast=True)
    assert evaluate_suite(None, config).success_rate >= 0.98


def test_pick_env_has_no_target_for_unknown_object():
    tasks = ("pick the pink cube", "pick the red banana", "pick up the cube", "go and fetch a red cube")
    assert [PickEnv([0], task).target is not None for task in tasks] == [False, False, True, True]


def test_pick_env_succeeds_only_for_grasped_target():
    env = PickEnv([0], "pick the red cube")
    expert = env.create_expert()
    env.target = next(scene_object for scene_object in env.objects if scene_object != expert.target)
    assert not run_loops([create_control_loop(env, seed=[0], max_steps=50)], expert.plan_batch)[0].success
    assert env.find_lifted_objects() == [expert.target]
    for _ in range(10):
        env.step(np.append(env.state()[:6], HOME[6]))
    assert env.find_lifted_objects() == []


def test_evaluation_scenes_differ_from_demonstration_scenes():
    for episode_id in range(20):
        assert (
            PickEnv((SceneSplit.EVALUATION, 0, episode_id), "").objects
            != PickEnv((SceneSplit.DEMONSTRATION, 0, episode_id, 0), "").objects
        )


def test_scenes_do_not_depend_on_batch_size(trained_run, monkeypatch):
    policy, received = acot.load(trained_run), []
    plan_batch = policy.plan_batch
    monkeypatch.setattr(PickEnv, "max_steps", 1)
    monkeypatch.setattr(
        policy, "plan_batch", lambda requests: received.extend(requests) or plan_batch(requests)
    )
    for env_count in (1, 5):
        monkeypatch.setattr(pool, "MAX_CONCURRENT_EPISODES", env_count)
        evaluate_suite(policy, SuiteEvaluationConfig("pick", episodes=10, fail_fast=True))
    initial_inputs = [(request.seed, request.observation.images["front"].tobytes()) for request in received]
    assert initial_inputs[:10] == initial_inputs[10:]
    assert len(set(initial_inputs)) == 10


def test_wilson_interval_matches_reference_values():
    assert compute_wilson_interval(180, 200) == pytest.approx((0.8506, 0.9343), abs=1e-4)
    assert compute_wilson_interval(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)
    assert compute_wilson_interval(10, 10) == pytest.approx((0.7225, 1), abs=1e-4)
