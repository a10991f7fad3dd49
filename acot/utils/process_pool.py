"""CPU limits, and a parallel `map` over worker processes."""

import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from itertools import islice
from multiprocessing import get_context
from types import ModuleType
from typing import Any, TypeVar

from acot.errors import AcotError
from acot.utils.cgroups import read_cpu_quotas
from acot.utils.signals import handle_signals
from acot.utils.subprocesses import exit_with_parent

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_WORKER_COUNT = 16
MIN_SERIAL_SECONDS = 0.25  # Serial work from which the remaining time is estimated
MIN_SECONDS_PER_WORKER = 1.5  # With less work, a worker's startup costs more than it saves.

_worker_function: Callable[[Any], Any]  # Set only in worker processes


def count_available_cpus() -> int:
    """The CPUs that this process may use, within its affinity mask and its container's quota."""
    return min([_count_schedulable_cpus(), *read_cpu_quotas()])


def configure_openmp() -> None:
    """Set defaults for OpenMP's variables. OpenMP reads them once, when torch is imported."""
    # On busy CPUs, a spinning thread takes CPU time from the descheduled thread that it waits for.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # A count of 0 slows inference on idle CPUs.
    if (cpu_count := count_available_cpus()) < _count_schedulable_cpus():  # OpenMP ignores the quota.
        os.environ.setdefault("OMP_NUM_THREADS", str(cpu_count))


def _count_schedulable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_parallel(
    function: Callable[[Item], Result], items: Sequence[Item]
) -> Generator[Result, None, None]:
    """Like `map`, but switches to worker processes once the remaining work justifies their startup.

    The workers exit when the generator is closed or this process exits.
    """
    start_time = time.perf_counter()
    for completed_count, item in enumerate(items, 1):
        yield function(item)
        elapsed_seconds = time.perf_counter() - start_time
        remaining_count = len(items) - completed_count
        useful_worker_count = int(
            elapsed_seconds / completed_count * remaining_count / MIN_SECONDS_PER_WORKER
        )
        worker_count = min(count_available_cpus(), MAX_WORKER_COUNT, remaining_count, useful_worker_count)
        if worker_count > 1 and elapsed_seconds >= MIN_SERIAL_SECONDS:
            yield from _map_in_workers(function, items[completed_count:], worker_count)
            return


def _map_in_workers(
    function: Callable[[Item], Result], items: Sequence[Item], worker_count: int
) -> Generator[Result, None, None]:
    context, pending_items = get_context("spawn"), iter(items)
    child_pipe, parent_pipe = context.Pipe(duplex=False)
    with (
        ProcessPoolExecutor(worker_count, context, _initialize_worker, (function, child_pipe)) as pool,
        child_pipe,
        parent_pipe,
    ):
        # Workers inherit SIG_IGN, so only this process receives Ctrl-C.
        with handle_signals(signal.SIG_IGN, signal.SIGINT), _mask_main_module():
            futures = deque(
                pool.submit(_process_item, item) for item in islice(pending_items, 4 * worker_count)
            )
        try:
            while futures:
                yield futures.popleft().result()
                futures.extend(pool.submit(_process_item, item) for item in islice(pending_items, 1))
        except BrokenProcessPool:
            raise AcotError("A worker process died, possibly out of memory. Run the command again.") from None
        pool.shutdown()


@contextmanager
def _mask_main_module() -> Iterator[None]:
    """A spawned worker would rerun the user's script, and deadlock on the locks that it holds."""
    main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


def _initialize_worker(function: Callable[[Any], Any], child_pipe: Any) -> None:
    global _worker_function
    _worker_function = function
    exit_with_parent(child_pipe.recv)


def _process_item(item: Any) -> Any:
    return _worker_function(item)
