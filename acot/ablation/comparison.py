"""95% confidence intervals for outcomes [seeds, scenes], where every seed is evaluated on the same scenes.

Seeds and scenes are both random samples, so this is a two-way random-effects analysis of variance.
The margin is Banerjee's, which weights each variance component by its Student t quantile.
"""

import math
from functools import cache

import numpy as np

from acot.evaluation.intervals import Z_95, compute_wilson_interval

METHOD = "two-way random effects of seeds and scenes, with Banerjee's interval"

Interval = tuple[float, float]


@cache
def compute_t_quantile(degrees_of_freedom: int) -> float:
    """Student's 97.5% quantile. With t = sqrt(dof) * tan(a), the density of a is a power of cos(a)."""
    edges = np.linspace(0, math.atan(15 / math.sqrt(degrees_of_freedom)), 20_001)
    log_gamma_ratio = math.lgamma(degrees_of_freedom / 2) - math.lgamma((degrees_of_freedom + 1) / 2)
    normalizer = math.sqrt(math.pi) / 2 * math.exp(log_gamma_ratio)
    cdf = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees_of_freedom - 1)) * edges[1] / normalizer
    return math.sqrt(degrees_of_freedom) * math.tan(np.interp(0.95, cdf, edges[1:]))


def compute_margin(values: np.ndarray) -> float:
    """The half-width of the mean's interval. With one seed, it covers only the variance of the scenes."""
    seed_count, scene_count = values.shape
    if scene_count < 2:
        return 1.0
    seed_means, scene_means = values.mean(1), values.mean(0)
    scene_variance = scene_means.var(ddof=1) / scene_count
    squared_margin = compute_t_quantile(scene_count - 1) ** 2 * scene_variance
    if seed_count > 1:
        residuals = values - seed_means[:, None] - scene_means + values.mean()
        # The variances of the seed means and of the scene means both include this term.
        residual_variance = np.square(residuals).sum() / (seed_count - 1) / (scene_count - 1) / values.size
        seed_term = compute_t_quantile(seed_count - 1) ** 2 * seed_means.var(ddof=1) / seed_count
        scene_term = compute_t_quantile(scene_count - 1) ** 2 * max(0, scene_variance - residual_variance)
        squared_margin = max(squared_margin, seed_term + scene_term)
    return math.sqrt(squared_margin)


def compute_success_interval(successes: np.ndarray) -> Interval:
    """The Wilson interval at the effective sample size that gives the same margin."""
    success_rate, margin = float(successes.mean()), compute_margin(successes)
    trial_count = (
        min(successes.size, Z_95**2 * success_rate * (1 - success_rate) / margin**2) if margin else 0
    )
    trial_count = trial_count or successes.shape[1]
    return compute_wilson_interval(success_rate * trial_count, trial_count)


def compute_paired_difference(successes: np.ndarray, baseline: np.ndarray) -> tuple[float, Interval]:
    """Paired by seed and scene. If no pair differs, the rule of three keeps the width above zero."""
    differences = successes - baseline
    mean, margin = float(differences.mean()), max(compute_margin(differences), 3 / differences.shape[1])
    return mean, (max(-1.0, mean - margin), min(1.0, mean + margin))


def compute_paired_error_difference(errors: np.ndarray, baseline: np.ndarray) -> tuple[float, Interval]:
    """For real values [seeds, episodes], paired by seed and episode. It requires two episodes."""
    differences = errors - baseline
    mean, margin = float(differences.mean()), compute_margin(differences)
    return mean, (mean - margin, mean + margin)


def compute_failure_ratio(
    successes: np.ndarray, baseline: np.ndarray
) -> tuple[float | None, Interval | None]:
    """The failure rate divided by the baseline's. The interval uses the delta method on the logarithm."""
    failures, baseline_failures = 1 - successes, 1 - baseline
    if not baseline_failures.any():
        return None, None
    ratio = float(failures.mean() / baseline_failures.mean())
    if not ratio:
        return ratio, None
    margin = max(
        compute_margin(failures / failures.mean() - baseline_failures / baseline_failures.mean()),
        3 / baseline_failures.shape[1] / baseline_failures.mean(),
    )
    margin = min(margin, 20)
    return ratio, (ratio * math.exp(-margin), ratio * math.exp(margin))
