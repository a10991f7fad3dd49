"""The bounded queue between the connections and the policy. Pending requests are planned as one batch."""

import threading
import time
import warnings
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from acot.errors import AcotError
from acot.serving.config import ServerConfig
from acot.types import Plan, Policy, Request


@dataclass
class Job:
    """A queued request. If `request` is None, only `instruction` is checked."""

    instruction: str
    request: Request | None = None
    future: Future[Plan | None] = field(default_factory=Future)
    warning: str = ""
    inference_ms: float = 0  # Inference time of the whole batch

    @property
    def sample_count(self) -> int:
        return self.request.samples if self.request else 0


class RequestBatcher:
    """Any thread may submit and cancel jobs. Only the thread that calls `process_batch` uses the policy."""

    def __init__(self, policy: Policy, config: ServerConfig) -> None:
        self.policy, self.config = policy, config
        self.pending_jobs: deque[Job] = deque()
        self._queue_changed = threading.Condition()

    def submit(self, jobs: Sequence[Job]) -> None:
        """Enqueue all of `jobs`, or raise and enqueue none."""
        max_samples = self.config.max_samples
        for job in jobs:
            if job.request and not 1 <= job.sample_count <= max_samples:
                raise AcotError(
                    f"'samples' must be from 1 to {max_samples} on this server, got {job.sample_count}."
                )
        with self._queue_changed:
            if len(self.pending_jobs) + len(jobs) > self.config.max_queue:
                raise AcotError(f"The server is busy: {len(self.pending_jobs)} requests are queued. Retry.")
            self.pending_jobs.extend(jobs)
            self._queue_changed.notify()

    def cancel_jobs(self, jobs: Sequence[Job]) -> None:
        """Remove those of `jobs` that have not started from the queue."""
        with self._queue_changed:
            for job in jobs:
                if job.future.cancel():
                    self.pending_jobs = deque(queued for queued in self.pending_jobs if queued is not job)

    def process_batch(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for a job, and process one batch. It never waits to fill the batch."""
        with self._queue_changed:
            self._queue_changed.wait_for(lambda: self.pending_jobs, timeout)
            batch: list[Job] = []
            sample_capacity = self.config.max_samples
            while (
                self.pending_jobs
                and len(batch) < self.config.max_batch
                and self.pending_jobs[0].sample_count <= sample_capacity
            ):
                if (job := self.pending_jobs.popleft()).future.set_running_or_notify_cancel():
                    batch.append(job)
                    sample_capacity -= job.sample_count
        if valid_jobs := [job for job in batch if self._check_instruction(job)]:
            self._plan_jobs(valid_jobs)

    def _check_instruction(self, job: Job) -> bool:
        """Return whether the job still needs a plan."""
        try:
            with warnings.catch_warnings(record=True) as records:
                warnings.simplefilter("always", UserWarning)  # The default filter would store every message.
                self.policy.check_instruction(job.instruction)
        except Exception as error:
            job.future.set_exception(error)
            return False
        job.warning = " ".join(str(record.message) for record in records)
        if job.request is None:
            job.future.set_result(None)
        return job.request is not None

    def _plan_jobs(self, jobs: list[Job]) -> None:
        start_time = time.perf_counter()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # `_check_instruction` has recorded them.
                plans = self.policy.plan_batch([job.request for job in jobs if job.request])
            results = list(zip(jobs, plans, strict=True))
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].future.set_exception(error.with_traceback(None))
                return
        else:
            for job, plan in results:
                job.inference_ms = 1000 * (time.perf_counter() - start_time)
                if np.isfinite(plan.action_samples).all():
                    job.future.set_result(plan)
                else:  # openpi's clients would send it to the arm.
                    job.future.set_exception(AcotError("The plan contains NaN or infinity."))
            return
        # Bisect to isolate an invalid request, or until the batch fits in memory. Outside the `except`
        # block, the failed batch's tensors have been freed.
        self._plan_jobs(jobs[: len(jobs) // 2])
        self._plan_jobs(jobs[len(jobs) // 2 :])
