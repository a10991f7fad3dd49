"""Resampling time series of different rates to one frame rate. Times are in seconds."""

from typing import NamedTuple

import numpy as np

TIME_TOLERANCE_SECONDS = 1e-6  # Times that differ only by rounding are simultaneous.
MAX_RATE_ERROR = 0.03  # Relative. A sensor that is this close to a rate runs at that rate.
COMMAND_WINDOW = 0.75  # In frames. A later command belongs to the next frame, which it precedes by jitter.


class TimeSeries(NamedTuple):
    times: np.ndarray  # [N], ascending, N >= 1
    values: np.ndarray  # [N]

    def sample_observations(self, frame_times: np.ndarray) -> np.ndarray:
        """Return the latest value at each frame, never a later one. No frame may precede the first value."""
        return self.values[np.searchsorted(self.times, frame_times + TIME_TOLERANCE_SECONDS, "right") - 1]

    def sample_commands(self, frame_times: np.ndarray, fps: float, default: np.ndarray) -> np.ndarray:
        """Return each frame's first command, or else the one in effect, or `default` before the first."""
        indices = np.searchsorted(self.times, frame_times - TIME_TOLERANCE_SECONDS)
        indices -= np.append(self.times, np.inf)[indices] >= frame_times + COMMAND_WINDOW / fps
        return np.where(indices >= 0, self.values[indices], default)


def compute_period(times: np.ndarray) -> float:
    """Return the median interval between distinct times, or 0 if there is none."""
    intervals = np.diff(np.unique(times))
    return float(np.median(intervals)) if len(intervals) else 0.0


def estimate_rate(times: np.ndarray) -> float | None:
    """Return a sensor's nominal rate in Hz, which jitter and dropped samples do not change."""
    if not (period := compute_period(times)):
        return None
    intervals = np.diff(np.unique(times))
    return float(np.round(intervals / period).clip(min=1).sum() / intervals.sum())


def round_rate(rate: float) -> float:
    return float(round(rate) if abs(round(rate) - rate) < MAX_RATE_ERROR * rate else f"{rate:.3g}")


def compute_frame_times(sensor_times: np.ndarray, start: float, stop: float, fps: float) -> np.ndarray:
    """Return frame times in [start, stop] that coincide with `sensor_times` where possible.

    On a fixed grid, a sensor's jitter and drift would repeat some of its samples and skip others.
    """
    is_in_range = (sensor_times >= start - TIME_TOLERANCE_SECONDS) & (
        sensor_times <= stop + TIME_TOLERANCE_SECONDS
    )
    times = np.unique(sensor_times[is_in_range])
    if (rate := estimate_rate(times)) is None:
        return times
    if abs(rate - fps) < MAX_RATE_ERROR * fps:  # One frame per sample, and per dropped sample
        frames = np.append(0, np.cumsum(np.round(np.diff(times) * rate).clip(min=1)))
        return np.interp(np.arange(frames[-1] + 1), frames, times)
    tolerance = 0.25 / max(rate, fps)
    grid = times[0] + np.arange(int((times[-1] - times[0] + tolerance) * fps) + 1) / fps
    nearest = times[np.searchsorted(times, grid - tolerance).clip(max=len(times) - 1)]
    return np.where(nearest <= grid + tolerance, nearest, grid)
