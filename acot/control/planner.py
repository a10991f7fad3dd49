"""Planners, which compute plans without blocking the control loop."""

import os
import signal
import subprocess
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Protocol, TypeVar

from acot.control.clock import Clock
from acot.control.guards import UnsafeMotionError
from acot.errors import AcotError
from acot.types import Plan, Policy, Request
from acot.utils.subprocesses import exit_with_parent, kill_child, start_child

Result = TypeVar("Result")


class Planner(Protocol):
    latencies: list[float]  # In seconds, one per plan that `poll` returned

    def submit(self, request: Request) -> None:
        """Start planning, and return immediately. An earlier plan that was not polled is discarded."""
        ...

    def poll(self) -> Plan | None:
        """Return the plan, or None if it is not ready. Re-raises the policy's exception."""
        ...

    def call_with_policy(self, job: Callable[[Any], Result], timeout_seconds: float | None) -> Result:
        """Return `job(policy)`. Raises UnsafeMotionError after `timeout_seconds`."""
        ...


class SimulatedPlanner:
    """Plans synchronously, and delays each plan by `sample_latency()` seconds of `clock`."""

    def __init__(self, policy: Policy, clock: Clock, sample_latency: Callable[[], float]) -> None:
        self.policy, self.clock, self.sample_latency = policy, clock, sample_latency
        self.latencies: list[float] = []

    def submit(self, request: Request) -> None:
        self._request = request
        self._submit_time = self.clock.get_time()
        self._latency_seconds = self.sample_latency()

    def poll(self) -> Plan | None:
        if self.clock.get_time() < self._submit_time + self._latency_seconds - 1e-9:
            return None
        self.latencies.append(self._latency_seconds)
        return self.policy.plan_batch([self._request])[0]

    def call_with_policy(self, job: Callable[[Any], Result], timeout_seconds: float | None) -> Result:
        return job(self.policy)


class ThreadPlanner:
    """Runs a loaded policy in one background thread. torch and sockets release the GIL while they work."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.latencies: list[float] = []
        self._thread_pool = ThreadPoolExecutor(1, "acot-planner")

    def submit(self, request: Request) -> None:
        self._plan_future = self._thread_pool.submit(self._compute_plan, request)

    def poll(self) -> Plan | None:
        return self.wait_for_plan() if self._plan_future.done() else None

    def wait_for_plan(self) -> Plan:
        plan, latency_seconds = self._plan_future.result()
        self.latencies.append(latency_seconds)
        return plan

    def close(self) -> None:
        """Wait for a running plan, so that the policy can be closed afterwards."""
        self._thread_pool.shutdown(cancel_futures=True)

    def _compute_plan(self, request: Request) -> tuple[Plan, float]:
        start_time = time.monotonic()
        return self.policy.plan_batch([request])[0], time.monotonic() - start_time


class ProcessPlanner:
    """Runs the policy in a child process, where it cannot block the control loop.

    The child has its own session, so it does not receive Ctrl-C. It exits when this process does.
    """

    def __init__(self, load_policy: Callable[[], Policy]) -> None:
        self.latencies: list[float] = []
        self._connection, child_connection = Pipe()
        with child_connection:
            self._process = start_child(
                run_planner_process,
                child_connection.fileno(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[child_connection.fileno()],
                start_new_session=True,
            )
        self._send_executor = ThreadPoolExecutor(1)  # Sending images blocks until the child reads them.
        self._connection.send(load_policy)

    def submit(self, request: Request) -> None:
        self._submit_time = time.monotonic()
        self._plan_future = self._send_executor.submit(self._send_and_receive, request)

    def poll(self) -> Plan | None:
        if not self._plan_future.done():
            return None
        plan, _, arrival_time = self._plan_future.result()
        self.latencies.append(arrival_time - self._submit_time)
        return plan

    def call_with_policy(self, job: Callable[[Any], Result], timeout_seconds: float | None) -> Result:
        """The job's warnings are reissued in this process."""
        future: Future[tuple[Result, Sequence[str], float]] = self._send_executor.submit(
            self._send_and_receive, job
        )
        if not wait([future], timeout_seconds).done:
            raise UnsafeMotionError(f"The policy did not respond within {timeout_seconds:.3g} s.")
        result, warning_messages, _ = future.result()
        for message in warning_messages:
            warnings.warn(message, stacklevel=1)
        return result

    def close(self) -> None:
        kill_child(self._process)
        self._send_executor.shutdown(cancel_futures=True)
        self._connection.close()

    def _send_and_receive(self, job: object) -> tuple[Any, Sequence[str], float]:
        try:
            self._connection.send(job)
            result, warning_messages = self._connection.recv()
        except (EOFError, OSError):
            raise UnsafeMotionError("The planning process died, possibly out of memory.") from None
        if isinstance(result, Exception):
            raise result
        return result, warning_messages, time.monotonic()


def run_planner_process(connection_fd: int) -> None:
    """The child's entry point. The policy is loaded with the first job."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    connection, policy = Connection(connection_fd), None
    exit_with_parent()
    with suppress(EOFError, OSError):
        load_policy = connection.recv()
        while True:
            job = connection.recv()
            with warnings.catch_warnings(record=True) as caught_warnings:
                try:
                    policy = policy or load_policy()
                    result = policy.plan_batch([job])[0] if isinstance(job, Request) else job(policy)
                except (AcotError, OSError) as error:
                    result = AcotError(str(error))
                except Exception:
                    result = RuntimeError(f"In the planning process:\n{traceback.format_exc()}")
            connection.send((result, [str(warning.message) for warning in caught_warnings]))
    os._exit(1)
