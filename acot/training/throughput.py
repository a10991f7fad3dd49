"""Throughput metrics for the training log."""

import time
from collections.abc import Iterable, Iterator, Mapping

from acot.training.batches import Batch
from acot.training.device_throughput import DeviceThroughput
from acot.training.distributed import DistributedContext


class ThroughputMeter:
    def __init__(
        self,
        batch_size: int,
        flops_per_sample: int,
        device_throughput: DeviceThroughput,
        context: DistributedContext,
    ) -> None:
        self._batch_size, self._context = batch_size, context
        self._max_samples_per_second = (
            context.world_size * device_throughput.flops_per_second / flops_per_sample
        )
        self.reset()

    def reset(self) -> None:
        self._start_time, self._wait_seconds = time.perf_counter(), 0.0

    def time_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the batches, and accumulate the time spent waiting for them."""
        start = time.perf_counter()
        for batch in batches:
            self._wait_seconds += time.perf_counter() - start
            yield batch
            start = time.perf_counter()

    def compute_metrics(self, step_count: int) -> dict[str, float]:
        """Metrics of the `step_count` steps since `reset`. Call on every rank, to gather the data wait."""
        seconds = time.perf_counter() - self._start_time
        samples_per_second = step_count * self._batch_size / seconds
        return {
            "samples_per_second": samples_per_second,
            "matmul_rate_fraction": samples_per_second / self._max_samples_per_second,
            "data_wait_fraction": max(self._context.gather_objects(self._wait_seconds / seconds)),
        }


def format_throughput(metrics: Mapping[str, float]) -> str:
    """Format for the progress line. MFU is the model FLOPs utilization."""
    template = "  {samples_per_second:.{digits}f} samples/s  MFU {matmul_rate_fraction:.0%}"
    digits = int(metrics["samples_per_second"] < 100)
    return (template + "  data wait {data_wait_fraction:.0%}").format(digits=digits, **metrics)
