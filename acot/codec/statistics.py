"""Exact per-dimension statistics, and the normalization derived from them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

MAX_NORMALIZED_VALUE = 10.0
STANDARD_NORMAL_Q99 = 2.33
PASS_COUNT = 2
BUCKET_COUNT = 2**16
FIRST_NEGATIVE_BUCKET = 2**15  # Buckets from this index on have the sign bit set.


@dataclass(frozen=True)
class Statistics:
    mean: tuple[float, ...]
    std: tuple[float, ...]
    min: tuple[float, ...]
    q01: tuple[float, ...]
    q99: tuple[float, ...]
    max: tuple[float, ...]

    @classmethod
    def from_stream(
        cls, read_blocks: Callable[[], Iterable[tuple[int, np.ndarray]]], dimension_count: int
    ) -> "Statistics":
        """`read_blocks` yields (dimension index, float32 values), and is called `PASS_COUNT` times."""
        accumulators = [_StatisticsAccumulator() for _ in range(dimension_count)]
        for add_values in (_StatisticsAccumulator.add_first_pass, _StatisticsAccumulator.add_second_pass):
            for dimension, values in read_blocks():
                add_values(accumulators[dimension], np.ascontiguousarray(values, np.float32).ravel())
        results = [accumulator.compute_result() for accumulator in accumulators]
        return cls(*map(tuple, np.transpose(results).tolist()))

    def compute_scaling(
        self, method: Literal["mean_std", "quantile"], bounded: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """The center and the scale of each dimension.

        If `bounded`, the scale has lower bounds, so that the noise of a nearly constant dimension is not
        amplified to unit variance, and no training value exceeds `MAX_NORMALIZED_VALUE`. Corrupt values must
        therefore be repaired before the statistics are computed.
        """
        if method == "mean_std":
            center, scale = np.array(self.mean), np.array(self.std)
        else:
            center, scale = np.add(self.q99, self.q01) / 2, np.subtract(self.q99, self.q01) / 2
        if not bounded:  # openpi adds 1e-6 to the standard deviation, or to the quantile range.
            return (center, scale + 1e-6) if method == "mean_std" else (center + 5e-7, scale + 5e-7)
        max_deviation = np.maximum(self.max - center, center - self.min)
        scale = np.maximum.reduce([scale, max_deviation / MAX_NORMALIZED_VALUE, 0.01 * np.abs(center)])
        return center, np.maximum(scale, 1e-3)

    def has_estimated_range(self) -> bool:
        """Whether `min` and `max` came from `estimate_range` instead of the data."""
        estimate = estimate_range(*np.array([self.mean, self.std, self.q01, self.q99]))
        return np.allclose([self.min, self.max], estimate, atol=1e-5)

    def compute_outlier_mask(self, values: np.ndarray) -> np.ndarray:
        """True where `values` [T, D] are too far outside this range to be in the same unit."""
        margin = np.maximum(np.subtract(self.max, self.min), np.abs(self.mean) / 2).clip(min=0.1)
        return (values < self.min - margin) | (values > self.max + margin)


def estimate_range(mean: np.ndarray, std: np.ndarray, q01: np.ndarray, q99: np.ndarray) -> np.ndarray:
    """A minimum and a maximum [2, D], for a source that stores neither."""
    half_width = STANDARD_NORMAL_Q99 * std
    return np.array([np.minimum(q01, mean - half_width), np.maximum(q99, mean + half_width)])


class _StatisticsAccumulator:
    """Computes one dimension's exact statistics in constant memory, by radix selection.

    Floats are ordered like their bits. The first pass histograms the upper 16 bits, which locates each
    quantile's bucket. The second pass histograms the lower 16 bits within those buckets.
    """

    def __init__(self) -> None:
        self.count, self.total, self.squared_deviations = 0, 0.0, 0.0
        self.minimum, self.maximum = math.inf, -math.inf
        self.coarse_counts = np.zeros(BUCKET_COUNT, np.int64)
        self.fine_counts: dict[int, np.ndarray] = {}

    def add_first_pass(self, values: np.ndarray) -> None:
        self.count += len(values)
        self.total += values.sum(dtype=np.float64)
        self.minimum = min(self.minimum, float(values.min()))
        self.maximum = max(self.maximum, float(values.max()))
        self.coarse_counts += np.bincount(values.view(np.uint32) >> 16, minlength=BUCKET_COUNT)

    def add_second_pass(self, values: np.ndarray) -> None:
        deviations = np.subtract(values, self.total / self.count, dtype=np.float64)
        self.squared_deviations += np.square(deviations, out=deviations).sum()
        bits = values.view(np.uint32)
        upper_bits = bits >> 16
        for bucket in {bucket for bucket, _ in self._quantile_neighbors}:
            counts = np.bincount(bits[upper_bits == bucket] & 0xFFFF, minlength=BUCKET_COUNT)
            self.fine_counts[bucket] = counts + self.fine_counts.get(bucket, 0)

    def compute_result(self) -> list[float]:
        """In the order of Statistics' fields. Quantiles are interpolated as in `numpy.quantile`."""
        bounds = np.reshape([self._select_value(*location) for location in self._quantile_neighbors], (2, 2))
        quantiles = (
            np.quantile(pair, rank % 1) for pair, rank in zip(bounds, self._quantile_ranks, strict=True)
        )
        return [
            self.total / self.count,
            math.sqrt(self.squared_deviations / self.count),
            self.minimum,
            *quantiles,
            self.maximum,
        ]

    @cached_property
    def _quantile_ranks(self) -> list[float]:
        return [fraction * (self.count - 1) for fraction in (0.01, 0.99)]

    @cached_property
    def _quantile_neighbors(self) -> list[tuple[int, int]]:
        """For the value below and the value above each quantile: its bucket, and its rank in the bucket."""
        ascending = np.r_[BUCKET_COUNT - 1 : FIRST_NEGATIVE_BUCKET - 1 : -1, :FIRST_NEGATIVE_BUCKET]
        offsets = np.r_[0, self.coarse_counts[ascending].cumsum()]
        ranks = [round_rank(rank) for rank in self._quantile_ranks for round_rank in (math.floor, math.ceil)]
        indices = np.searchsorted(offsets, ranks, "right") - 1
        return list(zip(ascending[indices].tolist(), (ranks - offsets[indices]).tolist(), strict=True))

    def _select_value(self, bucket: int, rank: int) -> float:
        ascending = np.arange(BUCKET_COUNT)[:: -1 if bucket >= FIRST_NEGATIVE_BUCKET else 1]
        lower_bits = ascending[np.searchsorted(self.fine_counts[bucket][ascending].cumsum(), rank, "right")]
        return float(np.uint32(bucket << 16 | lower_bits).view(np.float32))
