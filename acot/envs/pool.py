"""A pool of simulator workers. A crash or a hang affects only the episode that caused it."""

import json
import queue
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from acot.envs.messages import (
    Command,
    EpisodeJob,
    EpisodeResult,
    RecordingResult,
    Reply,
    SuiteMetadata,
    SuiteSpec,
    WorkerFailure,
)
from acot.envs.protocol import StepLimits
from acot.envs.registry import SUITES, is_built_in_suite
from acot.envs.worker import InProcessWorker, ReplyQueue, SubprocessWorker, Worker
from acot.envs.worker_limits import compute_max_workers
from acot.errors import AcotError, ConfigError
from acot.types import Plan, Request

MAX_CONCURRENT_EPISODES = 50  # Over all workers, but at least one per worker
MAX_ATTEMPTS = 2  # Per job, and per worker startup
EXTERNAL_WORKER_BYTES = 3 * 2**30  # Measured on LIBERO
BUILT_IN_WORKER_BYTES = 2**28
# With fewer episodes, a process's startup time exceeds its speedup.
MIN_EPISODES_PER_WORKER = {"pick": 32, "long": 10, "robust": 10}
DEFAULT_TIMEOUT_SECONDS = 300.0
POLL_SECONDS = 0.1


@dataclass(frozen=True)
class PoolConfig:
    """Settings of the simulator workers."""

    workers: int | None = None
    """Number of worker processes; None uses as many as cores and memory allow, and 0 runs in this process."""
    python: str | None = None
    """Interpreter of the environment that has the simulator; None is the current one."""
    timeout: float = DEFAULT_TIMEOUT_SECONDS
    """Maximum duration of a startup, a reset or a step, in seconds."""
    step_limits: StepLimits = "usual"
    """Maximum episode lengths: "usual" for the benchmark's, or "authors" for the longer ones of ACoT-VLA."""
    suite_options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Keyword arguments of the suite as JSON values, such as the `instruction` of a Gymnasium suite."""
    actions_per_chunk: int | None = None
    """Actions that a policy executes from each chunk; None uses the suite's count, or else half the chunk."""

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 0:
            raise ConfigError(f"workers must be at least 0, got {self.workers}.")
        if self.actions_per_chunk is not None and self.actions_per_chunk < 1:
            raise ConfigError(f"actions_per_chunk must be at least 1, got {self.actions_per_chunk}.")
        if not self.timeout > 0:
            raise ConfigError(f"timeout must be positive, got {self.timeout}.")
        if self.step_limits not in ("usual", "authors"):
            raise ConfigError(f"step_limits must be 'usual' or 'authors', got '{self.step_limits}'.")
        try:
            json.dumps({**self.suite_options})
        except (TypeError, ValueError):
            raise ConfigError(
                f"suite_options must map names to JSON values, got {self.suite_options!r:.200}."
            ) from None


DEFAULT_POOL_CONFIG = PoolConfig()


@dataclass(eq=False)
class Attempt:
    """One execution of a job. A retry starts a new one."""

    job: EpisodeJob
    plans: list[Plan] = field(default_factory=list)
    encoded_images: list[dict[str, bytes]] = field(default_factory=list)  # One per plan, set by the planner
    request: Request | None = None  # Set while the episode waits for a plan


@dataclass(eq=False)
class _WorkerSlot:
    """Holds one worker, which is replaced after a failure."""

    worker: Worker | None = None
    is_ready: bool = False
    failed_start_count: int = 0
    pending_commands: deque[tuple[int, Command]] = field(default_factory=deque)  # (env index, command)
    last_env_index: int | None = None
    last_task: str | None = None


class _JobQueue:
    """A FIFO queue. With `group_by_task`, a worker keeps its task, because loading one takes seconds."""

    def __init__(self, jobs: Sequence[EpisodeJob], group_by_task: bool) -> None:
        self.queues: dict[str, deque[EpisodeJob]] = {}
        for job in jobs:
            self.queues.setdefault(job.scene.task if group_by_task else "", deque()).append(job)

    def __bool__(self) -> bool:
        return bool(self.queues)

    def pop(self, preferred_task: str | None) -> EpisodeJob:
        task = preferred_task if preferred_task in self.queues else next(iter(self.queues))
        task_queue = self.queues.pop(task)
        job = task_queue.popleft()
        if task_queue:
            self.queues[task] = task_queue  # Reinserted last, so that the next idle worker gets another task
        return job


JobResult = tuple[Attempt, EpisodeResult | RecordingResult | WorkerFailure]


class SimulatorPool:
    """Runs a suite's episodes. One worker starts immediately, to report `metadata` and download assets."""

    def __init__(self, suite_name: str, config: PoolConfig = DEFAULT_POOL_CONFIG) -> None:
        self.suite_name, self.config = suite_name, config
        self.suite_spec = SuiteSpec(
            SUITES.get_target(suite_name),
            SUITES.describe_entry(suite_name) if SUITES.is_plugin(suite_name) else "",
            suite_name,
            config.step_limits,
            json.dumps(dict(config.suite_options)),
        )
        self.is_built_in = is_built_in_suite(suite_name)
        self.replies: ReplyQueue = queue.SimpleQueue()
        self.slots = [_WorkerSlot()]
        needs_subprocess = config.workers or config.python or config.timeout != DEFAULT_TIMEOUT_SECONDS
        self.is_in_process = config.workers == 0 or (self.is_built_in and not needs_subprocess)
        try:
            self._start_worker(self.slots[0])
            while not self.slots[0].is_ready:
                self._handle_startup_reply(*self._receive_reply())
        except BaseException:
            self.close()
            raise

    @property
    def replan_every(self) -> int | None:
        """Steps between a policy's plans. None is half a chunk."""
        return self.config.actions_per_chunk or self.metadata.replan_every

    def __enter__(self) -> "SimulatorPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for slot in self.slots:
            if slot.worker:
                slot.worker.close()
        self.slots = []

    def run_jobs(
        self, jobs: Sequence[EpisodeJob], planner: Callable[[list[Attempt]], list[Plan]] | None = None
    ) -> Iterator[JobResult]:
        """Yield each job once, when it ends. A `WorkerFailure` means that its retry failed too.

        `planner` answers all pending requests in one batch, while the other workers simulate. Built-in suites
        run in lockstep instead, so that the batches, and their rounding, do not depend on the worker count.
        """
        self._allocate_slots(len(jobs))
        env_count = slot_count = len(self.slots)
        if planner:
            capacity = slot_count * self.metadata.max_concurrent_episodes
            env_count = min(capacity, max(slot_count, MAX_CONCURRENT_EPISODES))
        is_lockstep = bool(planner) and self.is_built_in
        attempts: list[Attempt | None] = [None] * env_count  # Env i runs in slot i % slot_count.
        # Recording keeps the round-robin order, so that an interrupted recording covers every task.
        group_by_task = not self.is_built_in and all(job.mode != "record" for job in jobs)
        job_queue = _JobQueue(jobs, group_by_task)
        failure_counts: Counter[EpisodeJob] = Counter()

        def send_command(env_index: int, command: Command) -> None:
            slot = self.slots[env_index % slot_count]
            slot.pending_commands.append((env_index, command))
            if not slot.worker:
                self._start_worker(slot)
            elif slot.is_ready:
                slot.worker.send(env_index, command)

        def start_job(env_index: int, job: EpisodeJob) -> None:
            attempts[env_index] = Attempt(job)
            send_command(env_index, job)

        def restart_jobs(slot: _WorkerSlot, failure: WorkerFailure) -> Iterator[JobResult]:
            """The failure is attributed to the worker's current command, or to its last if it was idle."""
            failed_index = slot.pending_commands[0][0] if slot.pending_commands else slot.last_env_index
            failure = self._stop_worker(slot, failure)
            slot.pending_commands.clear()
            env_indices = range(self.slots.index(slot), env_count, slot_count)
            for env_index in sorted(env_indices, key=lambda index: index != failed_index):
                if attempt := attempts[env_index]:
                    failure_counts[attempt.job] += env_index == failed_index
                    if failure_counts[attempt.job] < MAX_ATTEMPTS:
                        start_job(env_index, attempt.job)
                    else:
                        attempts[env_index] = None
                        yield attempt, failure

        def is_busy() -> bool:
            return any(slot.pending_commands for slot in self.slots)

        while job_queue or any(attempts):
            if not (is_lockstep and is_busy()):
                for env_index in range(env_count):
                    if job_queue and not attempts[env_index]:
                        slot = self.slots[env_index % slot_count]
                        start_job(env_index, job := job_queue.pop(slot.last_task))
                        slot.last_task = job.scene.task
            batch = {index: attempt for index, attempt in enumerate(attempts) if attempt and attempt.request}
            if planner and batch and not (is_busy() and (is_lockstep or not self.replies.empty())):
                plans = planner(list(batch.values()))
                for (env_index, attempt), plan in zip(batch.items(), plans, strict=True):
                    attempt.request = None
                    attempt.plans.append(plan)
                    send_command(env_index, plan)
            slot, reply = self._receive_reply()
            if not slot.is_ready:
                self._handle_startup_reply(slot, reply)
            elif isinstance(reply, WorkerFailure):
                yield from restart_jobs(slot, reply)
            else:
                slot.last_env_index = env_index = slot.pending_commands.popleft()[0]
                current_attempt = attempts[env_index]
                assert current_attempt and not isinstance(reply, SuiteMetadata)
                if isinstance(reply, Request):
                    current_attempt.request = reply
                else:
                    attempts[env_index] = None
                    yield current_attempt, reply

    def _allocate_slots(self, job_count: int) -> None:
        """A slot's worker starts with its first command."""
        if (worker_count := self.config.workers) is None:
            limit = compute_max_workers(BUILT_IN_WORKER_BYTES if self.is_built_in else EXTERNAL_WORKER_BYTES)
            worker_count = min(limit, job_count // MIN_EPISODES_PER_WORKER.get(self.suite_name, 1))
        if self.is_built_in:
            worker_count = min(worker_count, MAX_CONCURRENT_EPISODES)
        slot_count = max(1, min(worker_count, job_count))
        if self.is_in_process and slot_count > 1:
            self.close()
            self.is_in_process = False
        self.slots += [_WorkerSlot() for _ in range(len(self.slots), slot_count)]

    def _start_worker(self, slot: _WorkerSlot) -> None:
        if self.is_in_process:
            slot.worker = InProcessWorker(self.suite_spec, self.replies)
        else:
            slot.worker = SubprocessWorker(self.suite_spec, self.replies, self.config.python)

    def _handle_startup_reply(self, slot: _WorkerSlot, reply: Reply) -> None:
        """Send the queued commands, or restart the worker if its startup failed."""
        if isinstance(reply, SuiteMetadata):
            self.metadata = reply
            slot.is_ready, slot.failed_start_count = True, 0
            assert slot.worker
            for env_index, command in slot.pending_commands:
                slot.worker.send(env_index, command)
            return
        assert isinstance(reply, WorkerFailure)
        failure = self._stop_worker(slot, reply)
        slot.failed_start_count += 1
        if slot.failed_start_count == MAX_ATTEMPTS:
            raise AcotError(f"The suite '{self.suite_name}' failed to start. {format_failure(failure)}")
        self._start_worker(slot)

    def _stop_worker(self, slot: _WorkerSlot, failure: WorkerFailure) -> WorkerFailure:
        """Return `failure`, with the tail of the worker's stderr if it has no traceback."""
        assert slot.worker
        stderr_tail = slot.worker.close()
        slot.is_ready = False
        slot.worker = slot.last_env_index = slot.last_task = None
        return replace(failure, details=failure.details or stderr_tail)

    def _receive_reply(self) -> tuple[_WorkerSlot, Reply]:
        """Discards replies of stopped workers, and reports a timeout as a `WorkerFailure`."""
        timeout = self.config.timeout
        while True:
            for slot in self.slots:
                if slot.worker and slot.worker.get_unresponsive_seconds() > timeout:
                    failure = WorkerFailure(f"The simulator timed out after {timeout:g} s (see --timeout)")
                    self.replies.put((slot.worker, failure))  # Queued, so its earlier replies come first
            try:
                worker, reply = self.replies.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(reply, WorkerFailure) and reply.is_setup_error:
                raise AcotError(reply.cause)
            for slot in self.slots:
                if slot.worker is worker:
                    return slot, reply


def format_failure(failure: WorkerFailure) -> str:
    """The cause, followed by the last lines of the details."""
    lines = [line for line in failure.details.splitlines() if line.strip(" ^~") and "<frozen " not in line]
    return "\n".join([f"{failure.cause[:500].rstrip('.')}.", *(f"  | {line[:200]}" for line in lines[-6:])])
