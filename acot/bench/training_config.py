"""The training config and the stage timer that `bench train` and `bench data` use."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator

import torch
from pydantic import ValidationError

from acot.bench.target import BenchmarkTarget
from acot.checkpoints.manifest import SETTINGS_FILE
from acot.config import Config
from acot.errors import ConfigError
from acot.training.device_throughput import get_synchronized_time

# A measurement continues until both minimums are reached, excluding the warm-up round.
MEASUREMENT_SECONDS = 3
MIN_ROUND_COUNT = 3


def get_training_config(target: BenchmarkTarget) -> Config:
    """A checkpoint uses its run's settings, or the defaults if it is outside a run directory."""
    if target.checkpoint_directory is None:
        assert target.config is not None
        return target.config
    config, file = Config(), target.checkpoint_directory.resolve().parent.parent / SETTINGS_FILE
    if target.checkpoint_directory.resolve().parent.name == "checkpoints" and file.is_file():
        try:
            config = Config.model_validate_json(file.read_bytes())
        except ValidationError as error:
            raise ConfigError(f"{file}: {error.errors()[0]['msg']}. Pass the run's config instead.") from None
    return config.model_copy(update={"model": target.codec.model})


class Stopwatch:
    """`laps` has one entry per round, with the milliseconds of each stage."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._last_time = device, 0.0
        self.laps: list[dict[str, float]] = []

    def iter_rounds(self, min_round_count: int = MIN_ROUND_COUNT) -> Iterator[int]:
        """Yield round indices until the measurement is complete. Round 0 is a warm-up, and is discarded."""
        round_index, deadline = 0, 0.0
        while round_index <= min_round_count or time.perf_counter() < deadline:
            if round_index == 1:
                self.laps, deadline = [], time.perf_counter() + MEASUREMENT_SECONDS
            self.laps.append(defaultdict(float))
            self._last_time = get_synchronized_time(self.device)
            yield round_index
            round_index += 1

    def record_lap(self, stage: str, scale: float = 1) -> None:
        """Add the time since the previous lap, multiplied by `scale`, to `stage`."""
        previous_time, self._last_time = self._last_time, get_synchronized_time(self.device)
        self.laps[-1][stage] += 1000 * (self._last_time - previous_time) * scale

    def compute_round_totals(self) -> list[float]:
        return [sum(stages.values()) for stages in self.laps]

    def compute_median_ms(self) -> float:
        return statistics.median(self.compute_round_totals())

    def compute_stage_medians(self) -> dict[str, float]:
        return {stage: statistics.median(lap[stage] for lap in self.laps) for stage in self.laps[0]}
