"""The monitor's signals, on plans with a prescribed disagreement."""

import numpy as np
import pytest

from acot.monitoring.monitor import WINDOW_SIZE, Monitor
from acot.types import Plan

CHUNK_STEPS, REFERENCE_STEPS, SCALE = np.arange(10), np.arange(15) * 2, np.array([0.5, 2.0])


def make_plan(step, reference_offset=0.0, chunk_offset=0.0, spread=0.0):
    """Return two samples of a linear trajectory. The offsets and `spread` are in standard deviations."""

    def make_samples(steps, offset):
        trajectory = (step + steps)[:, None] * [0.3, -1] + offset * SCALE
        return trajectory + np.array([0, spread])[:, None, None] * SCALE

    references = make_samples(REFERENCE_STEPS, reference_offset)
    return Plan(make_samples(CHUNK_STEPS, chunk_offset), CHUNK_STEPS, references, REFERENCE_STEPS)


@pytest.mark.parametrize("interval", [1, 4, 5, 9])
def test_assess_scores_consistent_plans_zero(interval):
    monitor = Monitor(SCALE, threshold=1e-6)
    assessments = [monitor.assess(step, make_plan(step)) for step in range(0, 4 * interval, interval)]
    assert max(max(assessment.score, assessment.chunk_score) for assessment in assessments) < 1e-9
    assert len(assessments[-1].signals) == 5
    assert not any(assessment.alarm for assessment in assessments)


def test_assess_computes_each_signal():
    monitor = Monitor(SCALE)
    monitor.assess(0, make_plan(0))
    plan = make_plan(5, reference_offset=3, chunk_offset=1, spread=2**0.5)
    assert monitor.assess(5, plan).signals == pytest.approx(
        {"reference_drift": 3, "chunk_drift": 1, "departure": 2, "reference_spread": 1, "chunk_spread": 1}
    )


def test_assess_clears_alarm_after_window():
    monitor = Monitor(SCALE, threshold=0.01)
    alarms = [
        monitor.assess(5 * index, make_plan(5 * index, spread=index == 1)).alarm
        for index in range(WINDOW_SIZE + 2)
    ]
    assert alarms == [False, *[True] * WINDOW_SIZE, False]


def test_assess_omits_drift_without_overlap():
    monitor = Monitor(SCALE)
    monitor.assess(0, make_plan(0))
    signals = monitor.assess(100, make_plan(100)).signals
    assert set(signals) == {"departure", "reference_spread", "chunk_spread"}


def test_assess_uses_chunk_score_without_reference():
    plan = make_plan(0, spread=2**0.5)
    assessment = Monitor(SCALE, threshold=0.5).assess(0, Plan(plan.action_samples, CHUNK_STEPS))
    assert (assessment.score, assessment.chunk_score, assessment.alarm) == (
        pytest.approx(1),
        pytest.approx(1),
        True,
    )
