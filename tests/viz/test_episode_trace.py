from dataclasses import replace

import numpy as np
import pytest

from acot.data.dataset import open_dataset
from acot.data.episode_file import read_plans
from acot.monitoring.monitor import MONITOR_SAMPLE_COUNT, Monitor
from acot.types import Plan
from tests.control import fakes
from tests.viz.trace_builders import (
    ACTION_STD,
    execute_with_delay,
    make_joint_embodiment,
    make_plans,
    make_sine_episode,
    make_trace,
)

EMBODIMENT = make_joint_embodiment(3)
EPISODE = make_sine_episode(EMBODIMENT, 120)


def test_trace_errors_use_step_offsets_and_worst_plans_are_spaced():
    plans = make_plans(EPISODE, stride=3)
    for frame, error in ((40, 3), (45, 2), (100, 1)):
        plans[frame].reference_samples[0] += error * ACTION_STD
    plans[115].reference_samples[0, 2:] += 9  # After the episode's end
    trace = make_trace(EMBODIMENT, EPISODE, plans)
    errors = dict(zip(trace.plan_frames, trace.references.errors, strict=True))
    assert errors == pytest.approx(dict.fromkeys(plans, 0) | {40: 3, 45: 2, 100: 1}, abs=1e-4)
    assert trace.plan_frames[trace.worst_plan_indices[:2]].tolist() == [40, 100]
    assert not trace.chunks.errors.any()


def test_trace_scores_use_calibrated_sample_count():
    plans, monitor = make_plans(EPISODE, noise=0.05), Monitor(np.full(3, ACTION_STD))
    expected = [
        monitor.assess(
            frame,
            Plan(
                plan.action_samples[:MONITOR_SAMPLE_COUNT],
                plan.action_steps,
                plan.reference_samples[:MONITOR_SAMPLE_COUNT],
                plan.reference_steps,
            ),
        ).score
        for frame, plan in plans.items()
    ]
    trace = make_trace(EMBODIMENT, EPISODE, plans, threshold=np.median(expected))
    assert trace.scores == pytest.approx(expected)
    assert trace.alarms.tolist() == (expected > np.median(expected)).tolist()


@pytest.mark.parametrize("plan_options", [{"sample_count": 1}, {"replan_interval": 3}])
def test_trace_omits_threshold_for_uncalibrated_conditions(plan_options):
    trace = make_trace(
        EMBODIMENT, EPISODE, make_plans(EPISODE, noise=0.05, **plan_options), threshold=0, is_recorded=True
    )
    assert trace.threshold is None and not trace.alarms.any()
    assert "threshold is not shown" in trace.notes[0]


@pytest.mark.parametrize("delay", range(5))
def test_trace_distinguishes_prefix_from_modified_commands(delay):
    plans = make_plans(EPISODE, noise=0.05)
    rollout = execute_with_delay(EPISODE, plans, delay)
    rollout.action[[14, 60], [0, 2]] += 0.02
    trace = make_trace(EMBODIMENT, rollout, plans, is_recorded=True)
    assert trace.prefix_lengths.tolist() == [0] + [delay] * 23
    assert np.argwhere(trace.modified_mask).tolist() == [[14, 0], [60, 2]]
    demonstration = make_trace(EMBODIMENT, rollout, plans)
    assert not demonstration.prefix_lengths.any() and not demonstration.modified_mask.any()


@pytest.mark.parametrize("delay_steps", [4, 15])
def test_trace_recovers_delay_of_asynchronous_rollout(tmp_path, delay_steps):
    seconds = (delay_steps - 0.5) / fakes.FPS
    fakes.run_session(
        tmp_path,
        fakes.FakeArm(),
        fakes.CirclePolicy(noise_amplitude=0.1),
        lambda: seconds,
        warm_up_latency=seconds,
    )
    (file,) = tmp_path.glob("*.h5")
    trace = make_trace(
        fakes.ROBOT,
        open_dataset(file).source.read_episode(0),
        read_plans(file),
        threshold=1,
        is_recorded=True,
    )
    assert trace.prefix_lengths[0] == 0 and set(trace.prefix_lengths[1:]) == {delay_steps}
    assert trace.threshold == 1 and not trace.modified_mask.any()


def test_trace_lists_instruction_changes():
    episode = replace(EPISODE, instructions=["a"] * 50 + [""] * 20 + ["a"] * 50)
    assert make_trace(EMBODIMENT, episode, make_plans(episode)).instruction_changes == [
        (0, "a"),
        (50, ""),
        (70, "a"),
    ]


def test_trace_ignores_negligible_modification():
    plans = make_plans(EPISODE, noise=0.05)
    rollout = execute_with_delay(EPISODE, plans, 0)
    rollout.action[:, 0] += 0.0005
    rollout.action[14, 1] += 0.02
    plans[5].action_samples[0, 9, 1] = rollout.action[14, 1] + 0.001  # Near a superseded plan
    trace = make_trace(EMBODIMENT, rollout, plans, is_recorded=True)
    assert np.argwhere(trace.modified_mask).tolist() == [[14, 1]]


def test_trace_locates_peak_error_within_episode():
    plans = make_plans(EPISODE)
    plans[110].reference_samples[0, [3, 4, 14], [2, 1, 0]] += [-0.3, 0.2, 9]  # The last is after the end.
    peak = make_trace(EMBODIMENT, EPISODE, plans).get_peak_error(22)
    assert (peak["dimension"], peak["frame"]) == (EMBODIMENT.actions[2].name, 116)
    assert (peak["error"], peak["standard_deviations"]) == pytest.approx((0.3, 3), rel=1e-4)
