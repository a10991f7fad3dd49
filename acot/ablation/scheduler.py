"""Runs jobs in child processes, one per device at a time.

A child reads its job as one line of JSON, and reports its status in JSON lines. It exits when its stdin
closes, which also happens when the parent is killed.
"""

import json
import logging
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from acot.errors import AcotError
from acot.registry import import_target
from acot.types import ProgressCallback
from acot.utils.process_pool import count_available_cpus
from acot.utils.subprocesses import THREAD_COUNT_VARIABLES, exit_with_parent, start_child

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    name: str
    function: Callable[..., None]  # Module-level. Takes a ProgressCallback and the keyword arguments.
    get_arguments: Callable[[str], dict[str, Any]]  # Maps a device to the keyword arguments.
    log_file: Path


def run_jobs(
    stage: str,
    jobs: Sequence[Job],
    devices: Sequence[str],
    stop_event: threading.Event,
    progress: ProgressCallback,
) -> dict[str, str]:
    """Return the error message of each failed job, by name.

    Once `stop_event` is set, running jobs save their state and exit, and no further job starts.
    """
    free_devices: queue.SimpleQueue[str] = queue.SimpleQueue()
    for device in devices:
        free_devices.put(device)
    children: dict[str, subprocess.Popen[bytes]] = {}
    statuses: dict[str, str] = {}
    failures: dict[str, str] = {}

    def run_job(job: Job) -> None:
        device, error = free_devices.get(), ""
        try:
            if stop_event.is_set():
                return
            thread_count = 1 if device == "cpu" else max(1, count_available_cpus() // len(devices))
            with _start_job_process(job, thread_count) as child:
                children[job.name] = child
                assert child.stdin and child.stdout
                with suppress(BrokenPipeError):
                    target = f"{job.function.__module__}:{job.function.__name__}"
                    request = json.dumps([target, job.get_arguments(device), sys.argv], default=str)
                    os.write(child.stdin.fileno(), f"{request}\n".encode())
                for message in map(json.loads, child.stdout):
                    statuses[job.name], error = message.get("status", ""), message.get("error", "")
                child.wait()  # Closing the child's stdin first would terminate it.
            if child.returncode and not stop_event.is_set():
                failures[job.name] = error or f"Exited with code {child.returncode}. See {job.log_file}."
                logger.warning("%s failed: %s", job.name, failures[job.name])
        finally:
            statuses.pop(job.name, None)
            free_devices.put(device)

    with ThreadPoolExecutor(len(devices)) as pool:
        futures = [pool.submit(run_job, job) for job in jobs]
        pending = set(futures)
        try:
            while pending:
                pending = wait(pending, timeout=0.25).not_done
                if stop_event.is_set():
                    for child in list(children.values()):  # Repeated: in training, SIGTERM only sets a flag.
                        child.terminate()
                else:
                    status_text = ", ".join(f"{name} {status}" for name, status in list(statuses.items())[:4])
                    progress(stage, len(jobs) - len(pending), len(jobs), status_text)
        except BaseException:
            stop_event.set()
            for child in list(children.values()):
                child.kill()
            raise
    for future in futures:
        future.result()
    return failures


def _start_job_process(job: Job, thread_count: int) -> "subprocess.Popen[bytes]":
    job.log_file.parent.mkdir(parents=True, exist_ok=True)
    with job.log_file.open("a") as log:
        return start_child(
            run_job_process,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | dict.fromkeys(THREAD_COUNT_VARIABLES, str(thread_count)) | {"WORLD_SIZE": "1"},
        )


def run_job_process() -> None:
    """The child's entry point."""
    # A run records `sys.argv` as its command line, so the parent's replaces this process's ["-c"].
    target, arguments, sys.argv = json.loads(sys.stdin.readline())
    exit_with_parent(lambda: os.read(0, 1))
    status_pipe, last_status = os.fdopen(os.dup(1), "w"), ""
    os.dup2(2, 1)  # All other output goes to the log file.
    logging.basicConfig(format="%(levelname)s: %(message)s")
    logging.getLogger("acot").setLevel(logging.INFO)

    def report_progress(stage: str, completed_count: int, total_count: int, status_text: str) -> None:
        nonlocal last_status
        if (status := f"{stage.lower()} {100 * completed_count // max(1, total_count)}%") != last_status:
            last_status = status
            print(json.dumps({"status": status}), file=status_pipe, flush=True)

    try:
        import_target(target)(report_progress, **arguments)
    except (AcotError, OSError, KeyboardInterrupt) as error:
        print(json.dumps({"error": str(error) or "Interrupted by a signal."}), file=status_pipe, flush=True)
        sys.exit(1)
