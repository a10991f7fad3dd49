from statistics import NormalDist

import numpy as np
import pytest

from acot.evaluation.auroc import compute_auroc
from acot.evaluation.intervals import compute_wilson_interval
from acot.evaluation.monitor_calibration import compute_conformal_threshold, compute_min_episode_count
from acot.evaluation.monitor_metrics import compute_monitor_metrics


def make_outcome(task, success, scores, chunk_score=0.0):
    plans = [
        {"step": 5 * index, "score": score, "chunk_score": chunk_score, "alarm": score > 5}
        for index, score in enumerate(scores)
    ]
    return {"task": task, "success": success, "steps": 5 * len(scores), "plans": plans}


@pytest.mark.parametrize("seed", range(3))
def test_auroc_equals_fraction_of_concordant_pairs(seed):
    rng = np.random.default_rng(seed)
    failures, successes = rng.integers(1, 6, 9), rng.integers(0, 5, 14)
    outcomes = [make_outcome("a", False, [score]) for score in failures]
    metrics = compute_monitor_metrics(
        outcomes + [make_outcome("a", True, [score]) for score in successes], 1, None, 10
    )
    expected = np.mean(np.sign(failures[:, None] - successes) / 2 + 0.5)
    assert (metrics.auroc, metrics.chunk_auroc) == pytest.approx((expected, 0.5))
    assert metrics.auroc_interval[0] < expected < metrics.auroc_interval[1]
    assert metrics.auroc_gain == pytest.approx(expected - 0.5)
    assert metrics.alarms is None


def test_auroc_interval_matches_rank_sum_test_width():
    scores = np.random.default_rng(0).random(200)
    outcomes = [make_outcome("a", index % 2 == 0, [score]) for index, score in enumerate(scores)]
    low, high = compute_monitor_metrics(outcomes, 1, None, 10).auroc_interval
    assert high - low == pytest.approx(2 * 1.96 * (201 / 12 / 100**2) ** 0.5, rel=0.1)


@pytest.mark.parametrize(("task_count", "episode_count", "failure_rate"), [(24, 8, 0.1), (7, 40, 0.3)])
def test_auroc_intervals_cover_true_value_with_few_failures(task_count, episode_count, failure_rate):
    rng, true_values = np.random.default_rng(0), {"auroc": 0.85, "chunk_auroc": 0.7, "auroc_gain": 0.15}
    shift = [2**0.5 * NormalDist().inv_cdf(true_value) for true_value in (0.85, 0.7)]

    def sample_scores(count):
        return 0.8 * rng.normal(size=(count, 1)) + 0.6 * rng.normal(size=(count, 2))

    covered = []
    for _ in range(200):
        counts = [count for count in rng.binomial(episode_count, failure_rate, task_count) if count]
        metrics = compute_auroc(
            [(sample_scores(count) + shift, sample_scores(episode_count - count)) for count in counts]
        )
        intervals = [getattr(metrics, f"{name}_interval") for name in true_values]
        covered.append(
            [
                low <= true_value <= high
                for true_value, (low, high) in zip(true_values.values(), intervals, strict=True)
            ]
        )
    assert all(0.92 <= coverage < 1 for coverage in np.mean(covered, 0))


def test_auroc_interval_of_one_pair_equals_wilson_interval():
    metrics = compute_monitor_metrics(
        [make_outcome("a", False, [1]), make_outcome("a", True, [0])], 1, None, 10
    )
    assert metrics.auroc_interval == pytest.approx(compute_wilson_interval(1, 1), abs=1e-4)


def test_auroc_ignores_later_plans_short_episodes_and_task_difficulty():
    outcomes = [
        make_outcome("easy", True, [0, 1, 0]),
        make_outcome("easy", False, [0, 2, 9, 9]),
        make_outcome("hard", True, [0, 4, 6]),
        make_outcome("hard", False, [0, 3, 0, 0, 0, 9]),
        make_outcome("hard", False, [1]),
        make_outcome("unsolved", False, [9, 9]),
    ]
    metrics = compute_monitor_metrics(outcomes, 2, 5, 10)
    assert [task.auroc for task in metrics.tasks.values()] == [1, 0, None]
    assert (metrics.auroc, metrics.tasks_ranked) == (0.5, 2)
    assert (metrics.episodes, metrics.failures, metrics.ended_earlier) == (5, 3, 1)
    alarms = metrics.alarms
    assert (alarms.false_alarms.rate, alarms.failures_caught.rate) == (0.5, 0.75)
    assert (alarms.step.median, alarms.seconds_before_end.median) == (10, 1)


@pytest.mark.parametrize(
    ("false_alarm_rate", "min_count"), [(0.1, 9), (0.05, 19), (0.3, 3), (0.01, 99), (0.7, 1)]
)
def test_conformal_threshold_is_maximum_at_min_episode_count(false_alarm_rate, min_count):
    assert compute_min_episode_count(false_alarm_rate) == min_count
    assert compute_conformal_threshold(range(min_count), false_alarm_rate) == min_count - 1


def test_conformal_threshold_bounds_false_alarm_rate():
    assert compute_conformal_threshold(range(9), 0.7) == 2
    for count in (9, 14, 50):
        peak_scores = np.random.default_rng(count).random((2000, count))
        # For uniformly distributed scores
        false_alarm_rate = 1 - np.mean([compute_conformal_threshold(row, 0.1) for row in peak_scores])
        assert 0.1 - 1 / (count + 1) < false_alarm_rate < 0.105
