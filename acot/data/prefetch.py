"""Loading batches in background threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Batch = TypeVar("Batch")


def prefetch_batches(
    load_batch: Callable[[int], Batch], steps: Iterable[int], worker_count: int
) -> Generator[Batch, None, None]:
    """Yield `load_batch(step)` for each step, in order. Threads suffice, since decoding releases the GIL."""
    if not worker_count:
        yield from map(load_batch, steps)
        return
    pool, pending = ThreadPoolExecutor(worker_count), deque[Future[Batch]]()
    try:
        for step in steps:
            pending.append(pool.submit(load_batch, step))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
