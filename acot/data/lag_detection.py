"""Measuring a camera's lag, by the cross-correlation of its image motion with the joint speed.

A positive lag means that the image of frame t + lag shows the state of frame t.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from acot.data.image_features import normalize_state
from acot.types import DatasetProblem

MAX_LAG_SECONDS, MAX_LAG_BOUNDS = 1.0, (8, 60)  # The lags that are tested, and bounds in frames
TREND_RADIUS = 8  # Frames
MAX_DEVIATION = 2.5  # In standard deviations, so that a single spike cannot decide the lag
MIN_FRAME_COUNT, MIN_OWN_LAG_FRAME_COUNT = 8, 16  # For an episode to count, and to have its own lag
MAX_SHORT_FRAME_COUNT = 128  # A longer episode shows its lag without a fitted model of the image motion.
MIN_FRAMES_PER_WEIGHT = 10  # For fitting that model


class Evidence(NamedTuple):
    """Thresholds for the peak correlation, and for its gain over the correlation at the expected lag."""

    min_peak: float
    min_gain: float
    # The noise of both falls with the square root of the frame count, and these are the thresholds at 1.
    peak_noise: float
    gain_noise: float


DATASET_EVIDENCE, EPISODE_EVIDENCE = Evidence(0.25, 0.04, 4.0, 1.5), Evidence(0.3, 0.12, 3.0, 1.6)
FITTED_EVIDENCE = EPISODE_EVIDENCE._replace(peak_noise=2.5)


class LagCorrelations(NamedTuple):
    values: np.ndarray  # [2 * max_lag + 1], for the lags from -max_lag to max_lag
    frame_count: int
    # Only for a short episode: the square root of its image motion [T - 1], and its joint speeds [T - 1, S]
    signals: tuple[np.ndarray, np.ndarray] | None = None


def compute_lag_correlations(motion: np.ndarray, state: np.ndarray, fps: float) -> LagCorrelations | None:
    """Correlate the image `motion` [T - 1] with the speed of `state` [T, S], if both vary."""
    speed = np.linalg.norm(np.diff(normalize_state(state), axis=0), axis=1)
    if len(state) < MIN_FRAME_COUNT or not (np.ptp(motion) and np.ptp(speed)):
        return None
    max_lag = int(np.clip(MAX_LAG_SECONDS * fps, *MAX_LAG_BOUNDS))
    # The image motion saturates at high speeds, so the square roots agree better.
    root_motion = np.sqrt(motion, dtype=np.float64)
    is_short = len(state) <= MAX_SHORT_FRAME_COUNT
    signals = (root_motion, np.abs(np.diff(state.astype(np.float64), axis=0))) if is_short else None
    return LagCorrelations(
        _compute_band_correlation(root_motion, np.sqrt(speed), max_lag), len(state), signals
    )


def find_camera_lags(
    camera: str, episodes: Mapping[str, LagCorrelations], fps: float | None
) -> Iterator[DatasetProblem]:
    """Report the lag of the whole dataset, and the episodes whose lag differs from it by 2 frames or more."""
    if not episodes:
        return
    curves, frame_counts, _ = zip(*episodes.values(), strict=True)
    pooled = LagCorrelations(np.average(curves, axis=0, weights=frame_counts), sum(frame_counts))
    if dataset_lag := _estimate_lag(pooled, 0, DATASET_EVIDENCE):
        message = f"the camera '{camera}' {_describe_lag(dataset_lag, fps)}."
        yield DatasetProblem("warning", message, code="camera_lag", camera=camera, lag=dataset_lag)
    if not _has_peak(pooled, DATASET_EVIDENCE):  # The camera does not show the joints' motion.
        return
    fitted = dict(_iter_fitted_correlations(episodes, dataset_lag))
    for name, episode in episodes.items():
        evidence = FITTED_EVIDENCE if name in fitted else EPISODE_EVIDENCE
        lag = _estimate_lag(fitted.get(name, episode), dataset_lag, evidence)
        # A capture delay is positive, so a lead in a single episode is far more likely to be noise.
        is_plausible = lag >= min(dataset_lag, 0) and episode.frame_count >= MIN_OWN_LAG_FRAME_COUNT
        if is_plausible and abs(lag - dataset_lag) > 1:
            message = f"the camera '{camera}' {_describe_lag(lag, fps)}, unlike in the other episodes."
            yield DatasetProblem(
                "warning", message, name, 0, "camera_lag", episode.frame_count - 1, camera, lag
            )


def _iter_fitted_correlations(
    episodes: Mapping[str, LagCorrelations], dataset_lag: int
) -> Iterator[tuple[str, LagCorrelations]]:
    """Correlate each short episode with the image motion that a ridge regression on the others predicts.

    Joints differ in how much of the image they move, so their total speed is a noisy predictor.
    """
    signals = {name: episode.signals for name, episode in episodes.items() if episode.signals}
    if not signals:
        return
    scale = np.concatenate([speeds for _, speeds in signals.values()]).std(0)
    scale += 1e-2 * scale.max()  # An idle joint's noise is not amplified.

    def build_features(speeds: np.ndarray) -> np.ndarray:
        scaled = speeds / scale
        return np.sqrt(np.column_stack([scaled, np.linalg.norm(scaled, axis=1), np.ones(len(scaled))]))

    def compute_moments(root_motion: np.ndarray, speeds: np.ndarray) -> np.ndarray:
        """X.T @ [X, y] for the features X and the image motion y, aligned by `dataset_lag`."""
        frames = np.arange(max(0, -dataset_lag), len(speeds) - max(0, dataset_lag))
        features = build_features(speeds[frames])
        return features.T @ np.column_stack([features, root_motion[frames + dataset_lag]])

    total_moments = sum(compute_moments(*pair) for pair in signals.values())
    for name, (root_motion, speeds) in signals.items():
        moments = total_moments - compute_moments(root_motion, speeds)
        gram, frame_count = moments[:, :-1], moments[-1, -2]  # The last feature is constant.
        if frame_count >= MIN_FRAMES_PER_WEIGHT * len(gram):
            predicted = build_features(speeds) @ np.linalg.solve(gram + np.eye(len(gram)), moments[:, -1])
            values = _compute_band_correlation(root_motion, predicted, len(episodes[name].values) // 2)
            yield name, LagCorrelations(values, episodes[name].frame_count)


def _compute_band_correlation(lagging: np.ndarray, leading: np.ndarray, max_lag: int) -> np.ndarray:
    bands = zip(_split_bands(lagging), _split_bands(leading), strict=True)
    return np.mean([_compute_cross_correlation(*pair, max_lag) for pair in bands], axis=0)


def _split_bands(signal: np.ndarray) -> Iterator[np.ndarray]:
    """`signal` without its mean, and without its trend, which gives a sharper peak."""
    window = np.full(2 * TREND_RADIUS + 1, 1 / (2 * TREND_RADIUS + 1))
    padded = signal.take(np.arange(-TREND_RADIUS, len(signal) + TREND_RADIUS), mode="clip")
    for baseline in (signal.mean(), np.correlate(padded, window)):
        band = signal - baseline
        limit = MAX_DEVIATION * band.std()
        yield band.clip(-limit, limit)


def _compute_cross_correlation(lagging: np.ndarray, leading: np.ndarray, max_lag: int) -> np.ndarray:
    """For each lag, Pearson's correlation of the overlapping parts, scaled down for a small overlap."""
    padding, ones = np.zeros(max_lag), np.ones(len(leading))
    padded, is_overlap = (np.concatenate([padding, signal, padding]) for signal in (lagging, ones))
    counts = np.maximum(np.correlate(is_overlap, ones), 1)
    lagging_sums, leading_sums = np.correlate(padded, ones), np.correlate(is_overlap, leading)
    covariances = np.correlate(padded, leading) - lagging_sums * leading_sums / counts
    lagging_variances = np.correlate(padded**2, ones) - lagging_sums**2 / counts
    leading_variances = np.correlate(is_overlap, leading**2) - leading_sums**2 / counts
    fractions = counts / len(leading)
    return (
        covariances
        * np.sqrt(fractions / np.maximum(lagging_variances * leading_variances, 1e-20))
        * (fractions >= 0.5)
    )


def _has_peak(correlations: LagCorrelations, evidence: Evidence) -> bool:
    threshold = max(evidence.min_peak, evidence.peak_noise * correlations.frame_count**-0.5)
    return bool(correlations.values.max() > threshold)


def _estimate_lag(correlations: LagCorrelations, expected_lag: int, evidence: Evidence) -> int:
    """The lag with the highest correlation, or `expected_lag` if the evidence against it is insufficient."""
    values, max_lag = correlations.values, len(correlations.values) // 2
    min_gain = max(evidence.min_gain, evidence.gain_noise * correlations.frame_count**-0.5)
    if _has_peak(correlations, evidence) and values.max() - values[max_lag + expected_lag] > min_gain:
        return int(values.argmax()) - max_lag
    return expected_lag


def _describe_lag(lag: int, fps: float | None) -> str:
    duration = f" ({1000 * abs(lag) / fps:.0f} ms)" if fps else ""
    frames = "1 frame" if abs(lag) == 1 else f"{abs(lag)} frames"
    return f"{'leads' if lag < 0 else 'lags'} the state by {frames}{duration}"
