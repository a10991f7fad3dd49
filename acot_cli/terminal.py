"""Confirmation prompts, key input and non-blocking logging, for commands that move an arm."""

import logging
import os
import queue
import select
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler

from acot_cli.output import LOGGER_NAMES, escape_control_characters

FLUSH_TIMEOUT_SECONDS = 1


class BackgroundLogger:
    """A context manager that runs the log handlers in a thread, so a blocked terminal cannot stall an arm.

    If the terminal is lost, it sets `stop_event`, because the operator can no longer supervise the motion.
    """

    def __init__(self, stop_event: threading.Event) -> None:
        self._stop_event = stop_event
        self._records: queue.SimpleQueue[logging.LogRecord | None] = queue.SimpleQueue()  # None: shut down
        self._handlers = {name: logging.getLogger(name).handlers for name in LOGGER_NAMES}
        self._thread = threading.Thread(target=self._run_thread, daemon=True)

    def __enter__(self) -> None:
        self._thread.start()
        for name in self._handlers:
            logging.getLogger(name).handlers = [QueueHandler(self._records)]

    def __exit__(self, *_: object) -> None:
        for name, handlers in self._handlers.items():
            logging.getLogger(name).handlers = handlers
        self._records.put(None)
        self._thread.join(FLUSH_TIMEOUT_SECONDS)

    def _run_thread(self) -> None:
        try:
            self._print_records()
        except (OSError, ValueError):
            self._stop_event.set()

    def _print_records(self) -> None:
        for record in iter(self._records.get, None):
            self._print_record(record)

    def _print_record(self, record: logging.LogRecord) -> None:
        for handler in self._handlers[record.name.partition(".")[0]]:
            handler.handle(record)


def has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def confirm_action(question: str, is_confirmed: bool) -> None:
    """Raise AcotError unless the user confirms, interactively or with --yes."""
    from acot.errors import AcotError

    if is_confirmed:
        return
    if not has_terminal():
        raise AcotError(f"No terminal is available for this prompt: {question} To confirm, pass --yes.")
    if _prompt_line(f"{question} [y/N] ").lower() not in ("y", "yes"):
        raise AcotError("Not confirmed, so nothing was sent to the arm.")


def _prompt_line(question: str) -> str:
    """Read one line. Input that was typed before the prompt is discarded."""
    import termios

    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    print(escape_control_characters(question), end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip()


@contextmanager
def open_key_reader() -> Iterator[Callable[[], str]]:
    """Yield a non-blocking function that returns the next key, or "" without a key press or a terminal.

    Ctrl-C still interrupts. The terminal settings are restored on exit.
    """
    if not has_terminal():
        yield lambda: ""
        return
    import codecs
    import termios
    import tty

    terminal_fd, decoder = sys.stdin.fileno(), codecs.getincrementaldecoder(sys.stdin.encoding)("ignore")

    def read_key() -> str:
        with suppress(OSError):  # The terminal has hung up.
            while select.select([terminal_fd], [], [], 0)[0] and (byte := os.read(terminal_fd, 1)):
                if key := decoder.decode(byte):
                    return key
        return ""

    original_settings = termios.tcgetattr(terminal_fd)
    try:
        tty.setcbreak(terminal_fd)
        yield read_key
    finally:
        with suppress(termios.error):
            termios.tcsetattr(terminal_fd, termios.TCSAFLUSH, original_settings)
