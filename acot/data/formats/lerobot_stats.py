"""The normalization statistics that LeRobot's training reads, with LeRobot's keys and shapes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from acot.data.formats.lerobot_tables import flatten_column

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
MAX_QUANTILE_ROWS = 200_000
BIN_COUNT = 256
MIN_SAMPLED_SIZE = 32  # Pixels that the histogram samples along an image's longer axis

Stats = dict[str, list[Any]]


def compute_array_stats(values: np.ndarray) -> Stats:
    """`values` is [T, width]."""
    values = values.astype(np.float64)
    stats = {name: getattr(values, name)(0).tolist() for name in ("min", "max", "mean", "std")}
    quantiles = np.quantile(values, list(QUANTILES.values()), axis=0).tolist()
    return stats | {"count": [len(values)]} | dict(zip(QUANTILES, quantiles, strict=True))


def compute_column_stats(files: Sequence[Path], name: str, width: int, frame_count: int) -> Stats:
    """Aggregate over parquet files, one at a time. Quantiles use a sample of about MAX_QUANTILE_ROWS rows."""
    rng, samples, moments = np.random.default_rng(0), [], []
    for file in files:
        with pq.ParquetFile(file) as table:
            column = table.read([name], use_threads=False)[name]
        values = flatten_column(column)[0].to_numpy().reshape(-1, width).astype(np.float64)
        samples.append(values[rng.random(len(values)) < MAX_QUANTILE_ROWS / frame_count])
        moments.append(
            [np.full(width, len(values)), values.min(0), values.max(0), values.mean(0), values.var(0)]
        )
    counts, minima, maxima, means, variances = np.swapaxes(moments, 0, 1)  # Each [files, width]
    mean = np.average(means, 0, counts)
    std = np.sqrt(np.average(variances + (means - mean) ** 2, 0, counts))
    return compute_array_stats(np.concatenate(samples)) | {
        "min": minima.min(0).tolist(),
        "max": maxima.max(0).tolist(),
        "mean": mean.tolist(),
        "std": std.tolist(),
        "count": [frame_count],
    }


def compute_histogram(image: np.ndarray) -> np.ndarray:
    """Return the per-channel histogram [3, BIN_COUNT] of a subsampled uint8 image."""
    stride = max(1, max(image.shape[:2]) // MIN_SAMPLED_SIZE)
    bins = image[::stride, ::stride] + BIN_COUNT * np.arange(3)
    return np.bincount(bins.ravel(), minlength=3 * BIN_COUNT).reshape(3, BIN_COUNT)


def compute_image_stats(histogram: np.ndarray, frame_count: int) -> Stats:
    """Each statistic is [3, 1, 1], for intensities in [0, 1]."""
    intensities, cumulative = np.linspace(0, 1, BIN_COUNT), histogram.cumsum(1)
    probabilities = histogram / cumulative[:, -1:]
    mean = probabilities @ intensities

    def compute_quantile(fraction: float) -> np.ndarray:
        return intensities[(cumulative >= np.maximum(1, fraction * cumulative[:, -1:])).argmax(1)]

    std = np.sqrt((probabilities * (intensities - mean[:, None]) ** 2).sum(1))
    stats = {"min": compute_quantile(0), "max": compute_quantile(1), "mean": mean, "std": std}
    stats |= {name: compute_quantile(fraction) for name, fraction in QUANTILES.items()}
    return {name: values.reshape(3, 1, 1).tolist() for name, values in stats.items()} | {
        "count": [frame_count]
    }
