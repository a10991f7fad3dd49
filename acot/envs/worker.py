"""Simulator workers, which run an `EpisodeRunner` in this process or in a child of any Python environment."""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any, Protocol

from acot.envs import messages
from acot.envs.episode_runner import EpisodeRunner
from acot.envs.messages import Command, Reply, SuiteSpec, WorkerFailure
from acot.envs.registry import SUITES
from acot.errors import ConfigError
from acot.utils.subprocesses import THREAD_COUNT_VARIABLES, kill_child, set_parent_death_signal, start_child

HANDSHAKE = b"acot worker\n"  # Earlier output, such as a wrapper script's, is skipped.
# Move the pipes off stdin and stdout before any import, so that a print or a prompt cannot corrupt them.
WORKER_PREAMBLE = """
if sys.version_info < (3, 10):
    sys.exit("This is Python %d.%d." % sys.version_info[:2])
arguments = os.dup(0), os.dup(1)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
"""
SIMULATOR_THREAD_VARIABLES = (
    "NUMBA_NUM_THREADS",
    "LP_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "MAGICK_THREAD_LIMIT",
)
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(THREAD_COUNT_VARIABLES + SIMULATOR_THREAD_VARIABLES, "1")
HEARTBEAT_SECONDS = 0.1
STDERR_TAIL_BYTES = 2000


class Worker(Protocol):
    """Puts `(self, reply)` into its reply queue: first for opening the suite, then for each command."""

    def send(self, env_index: int, command: Command) -> None: ...

    def get_unresponsive_seconds(self) -> float:
        """Time since the last message or heartbeat while a reply is pending, and otherwise 0."""
        ...

    def close(self) -> str:
        """Kill the worker, and return the tail of its stderr."""
        ...


ReplyQueue = queue.SimpleQueue[tuple[Worker, Reply]]


class InProcessWorker(Worker):
    """For jobs that take less time than starting a process."""

    def __init__(self, suite_spec: SuiteSpec, reply_queue: ReplyQueue) -> None:
        self.runner, self.reply_queue = EpisodeRunner(), reply_queue
        reply_queue.put((self, self.runner.open_suite(suite_spec)))

    def send(self, env_index: int, command: Command) -> None:
        self.reply_queue.put((self, self.runner.handle_command(env_index, command)))

    def get_unresponsive_seconds(self) -> float:
        return 0.0

    def close(self) -> str:
        return ""


class SubprocessWorker(Worker):
    """Threads service the pipes, so the child simulates during planning and cannot block its parent."""

    def __init__(self, suite_spec: SuiteSpec, reply_queue: ReplyQueue, python: str | None) -> None:
        try:
            self.process = start_child(
                run_worker_process,
                python=python,
                # The user's modules may be beside their script. No such file may shadow a benchmark.
                inherit_import_path=not python and suite_spec.name not in SUITES.built_in,
                preamble=WORKER_PREAMBLE,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=os.environ | SINGLE_THREAD_ENVIRONMENT,
                start_new_session=True,  # Only the parent receives Ctrl-C.
            )
        except OSError as error:
            raise ConfigError(
                f"{python or sys.executable}: cannot be run ({error.strerror}). "
                "--python takes an environment's interpreter, such as venv/bin/python."
            ) from None
        self.reply_queue, self.python = reply_queue, python
        self.send_queue: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.pending_send_times: deque[float] = deque()  # One per message that awaits a reply
        self.last_receive_time, self.stderr_tail = 0.0, b""
        self._enqueue_message(suite_spec)
        self.stderr_thread = threading.Thread(target=self._read_stderr, daemon=True)
        self.stderr_thread.start()
        for target in (self._write_commands, self._read_replies):
            threading.Thread(target=target, daemon=True).start()

    def send(self, env_index: int, command: Command) -> None:
        self._enqueue_message((env_index, command))

    def get_unresponsive_seconds(self) -> float:
        try:
            return time.monotonic() - max(self.last_receive_time, self.pending_send_times[0])
        except IndexError:
            return 0.0

    def close(self) -> str:
        self.send_queue.put(None)
        kill_child(self.process, include_group=True)
        self.stderr_thread.join(1)
        return self.stderr_tail.decode(errors="replace").strip()

    def _enqueue_message(self, message: Any) -> None:
        self.pending_send_times.append(time.monotonic())
        self.send_queue.put(messages.pack_message(message))

    def _write_commands(self) -> None:
        assert self.process.stdin
        with suppress(OSError), self.process.stdin as pipe:  # `_read_replies` reports a dead worker.
            for data in iter(self.send_queue.get, None):
                messages.write_message(pipe, data)

    def _read_replies(self) -> None:
        assert self.process.stdout
        with self.process.stdout as pipe:
            has_handshake = any(line.endswith(HANDSHAKE) for line in pipe)
            for reply in messages.read_messages(pipe):
                self.last_receive_time = time.monotonic()
                if reply is not None:
                    self.pending_send_times.popleft()
                    self.reply_queue.put((self, reply))
        exit_code = self.process.wait()
        if exit_code < 0:
            cause = f"The simulator's process was killed ({signal.strsignal(-exit_code)})"
        else:
            cause = f"The simulator's process exited with code {exit_code}"
        if exit_code == -9:
            cause += ", possibly out of memory. Try fewer --workers"
        elif not has_handshake and self.python:
            cause += f". {self.python} must be Python 3.10 or newer, with numpy and msgpack"
        self.reply_queue.put((self, WorkerFailure(cause)))

    def _read_stderr(self) -> None:
        assert self.process.stderr
        with self.process.stderr as pipe:
            while output := os.read(pipe.fileno(), 2**16):
                self.stderr_tail = (self.stderr_tail + output)[-STDERR_TAIL_BYTES:]


def run_worker_process(command_fd: int, reply_fd: int) -> None:
    """The child's entry point. It exits when the command pipe closes, such as when the parent is killed."""
    command_pipe, reply_pipe = os.fdopen(command_fd, "rb"), os.fdopen(reply_fd, "wb")
    if sys.platform != "win32":  # Covers a simulator that hangs while it holds the GIL.
        set_parent_death_signal(signal.SIGKILL)
    command_queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
    last_heartbeat_time = 0.0

    def read_commands() -> None:
        for message in messages.read_messages(command_pipe):
            command_queue.put(message)
        os._exit(0)

    def send_heartbeat() -> None:
        nonlocal last_heartbeat_time
        if (now := time.monotonic()) > last_heartbeat_time + HEARTBEAT_SECONDS:
            last_heartbeat_time = now
            messages.write_message(reply_pipe, messages.pack_message(None))

    threading.Thread(target=read_commands, daemon=True).start()
    reply_pipe.write(HANDSHAKE)
    reply_pipe.flush()
    runner = EpisodeRunner(send_heartbeat)
    messages.write_message(reply_pipe, messages.pack_message(runner.open_suite(command_queue.get())))
    while True:
        messages.write_message(reply_pipe, messages.pack_message(runner.handle_command(*command_queue.get())))
