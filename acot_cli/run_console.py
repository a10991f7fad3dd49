"""The key bindings and the live status display of `acot run`."""

import logging
import os
import queue
import select
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from acot.control.signals import catch_motion_stop_signals
from acot.deployment.operator import OperatorCommand, SessionStatus
from acot_cli.terminal import BackgroundLogger, has_terminal, open_key_reader

logger = logging.getLogger(__name__)

# No key is a toggle, so a double press or key repeat never restarts the arm.
KEY_COMMANDS: dict[str, OperatorCommand] = {
    "r": "run",
    "h": "home",
    "i": "instruct",
    "s": "success",
    "f": "failure",
    "x": "skip",
    "q": "quit",
}
KEY_HELP = "space pause, r run, h home, i instruction, s success, f failure, x skip, q quit"
REFRESH_SECONDS, LOG_INTERVAL_SECONDS = 0.2, 5.0
ESCAPE, BACKSPACES = "\x1b", "\x7f\b"
CLEAR_BELOW, CURSOR_UP = "\r\x1b[J", "\x1b[A"


class Console(BackgroundLogger):
    """The `Operator` at the terminal. The logging thread also draws the status, below the log records."""

    def __init__(self, read_key: Callable[[], str], stop_event: threading.Event) -> None:
        super().__init__(stop_event)
        self.is_attended, self.status = has_terminal(), SessionStatus()
        self._read_key = read_key
        self._typed_text: str | None = None
        self._command_counts: deque[tuple[float, int]] = deque(maxlen=10)

    def poll_command(self) -> OperatorCommand | None:
        if self._stop_event.is_set():
            return "interrupted"
        if (key := self._read_key()) == ESCAPE:
            self._discard_keys()  # The rest of an escape sequence must not be read as commands.
        return KEY_COMMANDS.get(key.lower(), "pause") if key else None

    def read_instruction(self) -> str:
        text = self._typed_text = ""
        while (key := self._read_key()) not in ("\n", "\r"):
            if key == ESCAPE or self._stop_event.is_set():
                self._discard_keys()
                text = ""
                break
            if not key:
                time.sleep(0.02)
            elif key in BACKSPACES or key.isprintable():
                text = self._typed_text = text[:-1] if key in BACKSPACES else text + key
        self._discard_keys()  # Further lines of pasted text must not be read as commands.
        self._typed_text = None
        return text.strip()

    def _print_records(self) -> None:
        is_interactive, last_log_time = sys.stderr.isatty(), time.monotonic()
        while True:
            try:
                record = self._records.get(timeout=REFRESH_SECONDS)
                is_finished = record is None
            except queue.Empty:
                record, is_finished = None, False
            if _is_closed(1) or _is_closed(2):
                self._stop_event.set()
            summary, events = self._format_status()
            text = CLEAR_BELOW if is_interactive else ""
            if record:
                print(text, end="", file=sys.stderr)
                self._print_record(record)
            if not is_finished and is_interactive:
                width = _get_terminal_width() - 1
                text += f"{summary[-width:]}\n{events[:width]}{CURSOR_UP}"
            elif not is_finished and time.monotonic() > last_log_time + LOG_INTERVAL_SECONDS:
                text, last_log_time = f"{summary} | {events}\n", time.monotonic()
            print(text, end="", file=sys.stderr, flush=True)
            if is_finished:
                return

    def _format_status(self) -> tuple[str, str]:
        status, counts = self.status, self._command_counts
        if (text := self._typed_text) is not None:
            return f"New instruction: {text}", "Enter confirms, and Esc cancels."
        if counts and counts[-1][1] == status.command_count:
            counts.clear()  # The frequency covers only the current motion.
        counts.append((time.monotonic(), status.command_count))
        parts = [f"Trial {status.trial_number}: {status.phase} {status.elapsed_seconds:.0f} s"]
        if len(counts) > 4:
            parts.append(f"{(counts[-1][1] - counts[1][1]) / (counts[-1][0] - counts[1][0]):.0f} Hz")
        if status.latency_seconds is not None:
            parts.append(f"plan {status.latency_seconds * 1000:.0f} ms")
        if assessment := status.assessment:
            parts.append(f"monitor {assessment.score:.2f}{' ALARM' if assessment.alarm else ''}")
        return " | ".join(parts), f"Guard events: {format_guard_events(dict(status.guard_events))}"

    def _discard_keys(self) -> None:
        while self._read_key():
            pass


def format_guard_events(events: dict[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in events.items() if count) or "none"


@contextmanager
def open_console() -> Iterator[Console]:
    with catch_motion_stop_signals() as stop_event, open_key_reader() as read_key:
        console = Console(read_key, stop_event)
        with console:
            if console.is_attended:
                logger.info(KEY_HELP)
            yield console


def _get_terminal_width() -> int:
    return os.get_terminal_size(sys.stderr.fileno()).columns or shutil.get_terminal_size().columns


def _is_closed(descriptor: int) -> bool:
    """Whether the terminal has hung up, or the pipe's reader has closed it."""
    poll = select.poll()
    poll.register(descriptor, 0)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))
