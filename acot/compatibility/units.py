"""Infers from magnitudes that values are in different units, since most datasets declare none.

A range is an array [2, D] of lower and upper bounds. Masks are boolean arrays [D].
"""

from typing import Literal

import numpy as np

MAX_RADIANS = 7.0  # A larger magnitude is not in radians, meters or fractions.
NOISE_FLOOR = 0.01  # The unit of a smaller magnitude cannot be inferred.
UNIT_RATIO = 15  # Degrees to radians is 57, and two motions in one unit differ by far less.
GRIPPER_FACTORS = (100, 1000)  # Fraction to percent, and meters to millimeters
GRIPPER_STROKES = (0.04, 0.07, 0.1)  # Meters. A gripper's opening divided by its stroke is a fraction.
LOOSE_OVERLAP, MIN_OVERLAP, STRICT_OVERLAP = 0.3, 0.6, 0.8  # Intersection over union of two ranges
IDLE_FRACTION = 0.1  # A joint below this fraction of the median magnitude may be idle.
STATE_RATIO, GRIPPER_RATIO = 10, 5  # Maximum ratios of a state's magnitude to the training magnitude

HALF_TICK = 180 / 4095  # Degrees. Zero is the middle of a range, which may lie between two ticks.
TICK_RANGES = np.arange(512, 4096)  # The tick counts that a calibration may map to -100 to 100
ROUNDING_TOLERANCE = 2e-5  # Bounds the rounding error of a float32 below 256
MIN_READING_COUNT = 3  # Minimum number of readings that are not round numbers


def find_rescaled_dimensions(
    expected: np.ndarray, actual: np.ndarray, absolute_mask: np.ndarray
) -> np.ndarray:
    """The mask of dimensions whose two ranges are in different units, in either direction.

    A dimension outside `absolute_mask`, such as a delta, counts only if the majority of dimensions differ.
    """
    expected_is_smaller = np.abs(expected).max(0) < np.abs(actual).max(0)
    small, large = (np.where(expected_is_smaller, *pair) for pair in ((expected, actual), (actual, expected)))
    small_magnitude, large_magnitude = np.abs(small).max(0), np.abs(large).max(0)
    is_comparable = (large_magnitude > NOISE_FLOOR) & (small_magnitude > 0)
    is_disparate = is_comparable & (large_magnitude > UNIT_RATIO * small_magnitude)
    if 2 * is_disparate.sum() > is_comparable.sum():
        return is_disparate
    # A single small dimension may be an idle joint, so its range must match after a conversion. The match
    # may be looser if its magnitude is near the median, and it is not a gripper that stays almost closed.
    median_magnitudes = (np.median(np.abs(bounds).max(0)) for bounds in (expected, actual))
    median_magnitude = np.where(expected_is_smaller, *median_magnitudes)
    is_active = (median_magnitude < MAX_RADIANS) & (small_magnitude > IDLE_FRACTION * median_magnitude)
    is_active &= np.abs(small).min(0) > IDLE_FRACTION * small_magnitude
    min_overlap = np.where(is_active, LOOSE_OVERLAP, STRICT_OVERLAP)
    matches_converted = _compute_overlap(np.degrees(small), large) > min_overlap
    matches_converted |= is_active & (_compute_overlap(1000 * small, large) > LOOSE_OVERLAP)
    is_rescaled = (large_magnitude > MAX_RADIANS) & matches_converted
    is_rescaled |= _find_rescaled_openings(small, large)
    return is_rescaled & absolute_mask & (np.ptp(small, axis=0) > NOISE_FLOOR)


def _find_rescaled_openings(small: np.ndarray, large: np.ndarray) -> np.ndarray:
    """The mask of dimensions where `small` is the gripper range `large` in meters or as a fraction."""
    matches_converted = np.any(
        [_compute_overlap(small * factor, large) > MIN_OVERLAP for factor in GRIPPER_FACTORS], 0
    )
    is_fraction = _compute_overlap(large, np.array([[0.0], [1.0]])) > MIN_OVERLAP
    is_stroke = np.any(
        [_compute_overlap(small / stroke, large) > MIN_OVERLAP for stroke in GRIPPER_STROKES], 0
    )
    is_opening = (np.ptp(small, axis=0) > NOISE_FLOOR) & (np.ptp(small, axis=0) < 1.1 * np.abs(small).max(0))
    return is_opening & (
        (matches_converted & (np.abs(large).max(0) > MAX_RADIANS)) | (is_fraction & is_stroke)
    )


def find_rescaled_values(
    training_range: np.ndarray, state: np.ndarray, gripper_mask: np.ndarray
) -> np.ndarray:
    """The mask of values in one `state` [D] that are in another unit than `training_range`."""
    training_magnitude, magnitude = np.abs(training_range).max(0), np.abs(state)
    is_too_large = magnitude > STATE_RATIO * max(training_magnitude.max(), 0.5)
    if np.median(training_magnitude) < MAX_RADIANS:
        is_too_large |= magnitude > np.maximum(STATE_RATIO * training_magnitude, MAX_RADIANS)
    gripper_limit = np.maximum(GRIPPER_RATIO * training_magnitude, 0.5)
    is_too_large |= gripper_mask & (training_magnitude > NOISE_FLOOR) & (magnitude > gripper_limit)
    if is_too_large.any():
        return is_too_large
    # Radians resemble a pose near zero degrees, which is valid wherever training included it.
    degree_mask = (training_magnitude > MAX_RADIANS) & ~gripper_mask
    candidate_mask = degree_mask & (magnitude < MAX_RADIANS)
    margin = 0.05 * np.ptp(training_range, axis=0)
    low, high = training_range[0] - margin, training_range[1] + margin
    is_in_range, is_converted_in_range = (
        ((values >= low) & (values <= high))[candidate_mask].all() for values in (state, np.degrees(state))
    )
    is_majority = 3 * candidate_mask.sum() >= 2 * degree_mask.sum()
    return candidate_mask & (is_majority and is_converted_in_range and not is_in_range)


def infer_servo_unit(readings: np.ndarray) -> Literal["deg", "percent", "round", "unknown"]:
    """The unit of an SO-101's `readings` [N, joints]. Round numbers lie on many grids.

    Degrees and percent are computed from integer servo ticks, so each has its own grid.
    """
    readings = np.asarray(readings, np.float64)
    if np.count_nonzero(~_is_on_grid(readings, 0.001)) < MIN_READING_COUNT:
        return "round"
    if _is_on_grid(readings, HALF_TICK).all():
        return "deg"
    is_on_percent_grid = _is_on_grid(readings[..., None] + 100, 200 / TICK_RANGES).all(0).any(-1).all()
    return "percent" if is_on_percent_grid else "unknown"


def _compute_overlap(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union [D] of two ranges."""
    intersection = np.minimum(first[1], second[1]) - np.maximum(first[0], second[0])
    return intersection / (np.maximum(first[1], second[1]) - np.minimum(first[0], second[0])).clip(min=1e-9)


def _is_on_grid(values: np.ndarray, step: float | np.ndarray) -> np.ndarray:
    return np.abs(values - np.rint(values / step) * step) < ROUNDING_TOLERANCE
