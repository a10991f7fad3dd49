import shutil

import h5py
import numpy as np
import pytest
from PIL import Image, ImageColor

import acot
from acot.checkpoints.manifest import find_checkpoint
from acot.config import DatasetConfig
from acot.control.loop import Tick
from acot.data.episode_file import write_episode
from acot.envs.built_in import BUILT_IN_ENVS
from acot.envs.piper import EMBODIMENT, HOME
from acot.evaluation.dataset import open_evaluation_dataset
from acot.monitoring.calibration import Calibration, write_calibration
from acot.types import Observation, Plan
from acot.viz import CHUNK_COLOR, REFERENCE_COLOR, reference
from acot.viz.figure import write_figure
from acot.viz.frame_buffers import KeyframeBuffer
from acot.viz.simulation_video import draw_frame
from tests.viz.trace_builders import (
    execute_with_delay,
    fill_buffer,
    make_episode,
    make_joint_embodiment,
    make_plans,
    make_sine_episode,
    make_trace,
)


@pytest.fixture(scope="module")
def calibrated_checkpoint(trained_run, tmp_path_factory):
    directory = shutil.copytree(
        find_checkpoint(str(trained_run)), tmp_path_factory.mktemp("viz") / "checkpoint"
    )
    write_calibration(directory, Calibration(threshold=0, false_alarm_rate=0.05, episodes=20, source="pick"))
    return directory


def write_rollout(file, idle_frame_count=0, noise=0.05, **plan_options):
    steps = np.maximum(np.arange(-idle_frame_count, 20), 0)
    episode = make_episode(HOME + np.outer(steps, [0.01, 0.02, 0, 0, 0, 0, 0]), instructions="pick")
    plans = make_plans(episode, noise=noise, **plan_options)
    images = dict.fromkeys(EMBODIMENT.cameras, np.zeros((len(steps), 8, 8, 3), np.uint8))
    write_episode(file, EMBODIMENT, execute_with_delay(episode, plans, 2), images, plans=plans)
    return plans


def test_visualize_demonstration_plans_every_half_chunk(calibrated_checkpoint, demonstrations, tmp_path):
    policy = acot.load(calibrated_checkpoint)
    evaluation_dataset = open_evaluation_dataset(demonstrations / "episode_00000.h5", policy.manifest)
    trace = reference.visualize_episode(policy, evaluation_dataset, 0, tmp_path / "page.html", seed=3)
    assert trace.plan_frames.tolist() == list(range(0, len(trace.episode), 5))
    assert trace.threshold == 0 and trace.alarms.all()
    for frame, observation in evaluation_dataset.iter_observations(0, trace.plan_frames[[1, -1]]):
        expected = policy.plan(observation, seed=3 + frame).reference
        assert trace.references.samples[frame // 5, 0] == pytest.approx(expected, abs=1e-3)


def test_visualize_rollout_uses_recorded_plans(calibrated_checkpoint, tmp_path):
    plans, policy = write_rollout(tmp_path / "run.h5", sample_count=4), acot.load(calibrated_checkpoint)
    trace = reference.visualize_episode(
        policy,
        open_evaluation_dataset(tmp_path / "run.h5", policy.manifest, keep_failed=True),
        0,
        tmp_path / "a.html",
    )
    assert np.array_equal(trace.references.samples, [plan.reference_samples for plan in plans.values()])
    assert trace.prefix_lengths.tolist() == [0, 2, 2, 2] and trace.alarms.all()


def test_recorded_plans_stay_with_their_frames_under_trim_idle(calibrated_checkpoint, tmp_path):
    plans = write_rollout(tmp_path / "run.h5", idle_frame_count=17, noise=0)
    policy = acot.load(calibrated_checkpoint)
    evaluation_dataset = open_evaluation_dataset(
        tmp_path / "run.h5", policy.manifest, DatasetConfig(trim_idle=True), keep_failed=True
    )
    trace = reference.visualize_episode(policy, evaluation_dataset, 0, tmp_path / "a.html")
    assert len(trace.episode) == 20 and trace.plan_frames.tolist() == [3, 8, 13, 18]
    expected = [plans[stored_frame].reference_samples for stored_frame in (20, 25, 30, 35)]
    assert np.array_equal(trace.references.samples, expected)


def test_viz_ref_reports_invalid_recorded_plans(cli, calibrated_checkpoint, tmp_path):
    write_rollout(tmp_path / "run.h5", stride=3)
    with h5py.File("run.h5", "r+") as root:
        root["plans/5/action_samples"][0, 0, 0] = np.nan
    result = cli("viz-ref", calibrated_checkpoint, "run.h5", "--json")
    assert (result.json()["recorded"], result.json()["plans"], result.json()["alarm_frames"]) == (
        True,
        3,
        None,
    )
    assert "another checkpoint" in result.err and "not finite" in result.err
    with h5py.File("run.h5", "r+") as root:
        del root["plans/10/reference_samples"]
    assert "the plan at frame 10 has the shape" in cli("viz-ref", calibrated_checkpoint, "run.h5").err


def test_viz_ref_rejects_server_and_oversized_episode(cli, calibrated_checkpoint, tmp_path, monkeypatch):
    assert "Pass the checkpoint directory" in cli("viz-ref", "ws://", "run.h5").err
    monkeypatch.setattr(reference, "MAX_PAGE_FRAMES", 19)
    write_rollout(tmp_path / "run.h5")
    assert "the limit for a page is 19" in cli("viz-ref", calibrated_checkpoint, "run.h5").err
    assert not (tmp_path / "reference.html").exists()


def count_pixels(image, color):
    return (np.asarray(image)[..., :3] == ImageColor.getrgb(color)).all(-1).sum()


@pytest.mark.parametrize(("cameras", "ear"), [((), False), ((r"$\frac$",), True)])
def test_figure_handles_any_text_without_camera_reference_or_fps(tmp_path, cameras, ear):
    embodiment = make_joint_embodiment(1, cameras=cameras, fps=None)
    episode = make_sine_episode(embodiment, 3, instructions="$\\frac$ \udcff\x00 " * 40)
    trace = make_trace(embodiment, episode, make_plans(episode, ear=ear, noise=0.1), threshold=0.01)
    write_figure(trace, fill_buffer(KeyframeBuffer(3), embodiment), tmp_path / "figure.png")
    with Image.open(tmp_path / "figure.png") as figure:
        assert figure.width == 2100 and count_pixels(figure, CHUNK_COLOR)
        assert bool(count_pixels(figure, REFERENCE_COLOR)) == ear


@pytest.mark.parametrize(("suite", "task"), [("long", 0), ("robust", 3)])
def test_draw_frame_shows_reference_and_full_instruction(suite, task):
    env = BUILT_IN_ENVS[suite]((0,), BUILT_IN_ENVS[suite].tasks[task])
    actions = (env.state() + np.outer(np.arange(15), [0.04, 0.02, 0, 0, 0, 0, 0]))[None]
    plan = Plan(actions[:, :5], np.arange(5), actions, 2 * np.arange(15))
    frame, longer_frame = (
        draw_frame(env, Tick(Observation(env.images(), env.state(), text), actions[0, 0], plan), plan)
        for text in (env.instruction, env.instruction + " now")
    )
    assert (
        count_pixels(frame[64:, :480], REFERENCE_COLOR) > 200
        and count_pixels(frame[64:, :480], CHUNK_COLOR) > 10
    )
    assert (frame != longer_frame).any()
