"""Confidence intervals of proportions."""

import math

Z_95 = 1.959963984540054


def compute_wilson_interval(success_count: float, trial_count: float) -> tuple[float, float]:
    """The 95% Wilson score interval of a success rate."""
    center = success_count + Z_95**2 / 2
    half_width = Z_95 * math.sqrt(success_count * (trial_count - success_count) / trial_count + Z_95**2 / 4)
    denominator = trial_count + Z_95**2
    return max(0.0, (center - half_width) / denominator), min(1.0, (center + half_width) / denominator)
