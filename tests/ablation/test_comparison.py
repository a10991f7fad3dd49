import numpy as np
import pytest

from acot.ablation.comparison import (
    compute_failure_ratio,
    compute_margin,
    compute_paired_difference,
    compute_paired_error_difference,
    compute_success_interval,
    compute_t_quantile,
)
from acot.evaluation.intervals import compute_wilson_interval


def test_t_quantile_matches_published_tables():
    quantiles = [compute_t_quantile(degrees_of_freedom) for degrees_of_freedom in (1, 2, 5, 30, 10**6)]
    assert quantiles == pytest.approx([12.706, 4.303, 2.571, 2.042, 1.960], abs=1e-3)


def compute_probability(logit):
    return 1 / (1 + np.exp(-logit))


@pytest.mark.parametrize(("seed_std", "scene_std"), [(0, 0), (0, 2), (0.3, 1.5), (1, 1)])
def test_intervals_have_nominal_coverage_with_three_seeds(seed_std, scene_std):
    """Scene effects are correlated between the two variants. Seed effects are independent."""
    rng, means, simulation_count = np.random.default_rng(0), (1.5, 1.0), 500
    logit_offsets = np.sqrt(seed_std**2 + 1.25 * scene_std**2) * rng.normal(size=200_000)
    variant_mean, baseline_mean = (compute_probability(mean + logit_offsets).mean() for mean in means)
    coverage_counts = np.zeros(4)
    for _ in range(simulation_count):
        scene_effects = rng.normal(0, scene_std, 200)
        variant_effects = rng.normal(0, scene_std / 2, (2, 1, 200)) + rng.normal(0, seed_std, (2, 3, 1))
        variant, baseline = 1.0 * (
            rng.random(variant_effects.shape)
            < compute_probability(np.reshape(means, (2, 1, 1)) + scene_effects + variant_effects)
        )
        checks = [
            (variant_mean, compute_success_interval(variant)),
            (variant_mean - baseline_mean, compute_paired_difference(variant, baseline)[1]),
            ((1 - variant_mean) / (1 - baseline_mean), compute_failure_ratio(variant, baseline)[1]),
            (variant_mean, compute_wilson_interval(variant.sum(), variant.size)),
        ]
        coverage_counts += [low <= true_value <= high for true_value, (low, high) in checks]
    *coverages, pooled_coverage = coverage_counts / simulation_count
    assert min(coverages) >= 0.93 and max(coverages) < 0.998
    assert pooled_coverage < 0.9 or not scene_std


@pytest.mark.parametrize("seed_count", [1, 3])
def test_error_difference_interval_has_nominal_coverage(seed_count):
    """Ten episodes with log-normal errors. With one seed, the interval is conditional on that seed."""
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(500):
        seed_effects = rng.normal(0, 0.1 * (seed_count > 1), (2, seed_count, 1))
        errors = rng.lognormal(0, 0.5, 10) * rng.lognormal(0, 0.2, (2, seed_count, 10)) + seed_effects
        _, (low, high) = compute_paired_error_difference(errors[0] + 0.1, errors[1])
        covered_count += low <= 0.1 <= high
    assert 0.93 <= covered_count / 500 < 0.998


def test_margin_equals_t_interval_when_only_seeds_differ():
    assert compute_margin(np.tile([[0.5], [0.6], [0.7]], 100)) == pytest.approx(
        4.303 * 0.1 / 3**0.5, rel=1e-3
    )


def test_paired_difference_removes_scene_variance():
    baseline = np.tile(np.arange(200) % 2, (3, 1)).astype(float)
    variant = np.maximum(baseline, np.arange(200) < 20)
    difference, (low, high) = compute_paired_difference(variant, baseline)
    assert difference == 0.05 and 0 < low < difference < high < 0.1
    assert compute_success_interval(variant)[0] < 0.5
    assert compute_failure_ratio(variant, baseline)[0] == pytest.approx(0.9)


def test_intervals_have_positive_width_without_variance():
    all_successes, all_failures = np.ones((3, 100)), np.zeros((3, 100))
    assert compute_success_interval(all_successes) == compute_wilson_interval(100, 100)
    assert compute_paired_difference(all_successes, all_successes) == (0, (-0.03, 0.03))
    assert compute_failure_ratio(all_failures, all_successes) == (None, None)
    assert compute_failure_ratio(all_successes, all_failures) == (0, None)
