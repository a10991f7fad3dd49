"""Temporary signal handlers, which defer Ctrl-C, SIGTERM and SIGUSR1 to a safe point."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from acot.errors import AcotError
from acot.utils.subprocesses import set_parent_death_signal

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
PREEMPTION_SIGNALS = () if sys.platform == "win32" else (signal.SIGUSR1,)


class PreemptedError(AcotError):
    """SIGUSR1 arrived before there was anything to save."""


class Preemption:
    """A signal handler that records the signal."""

    is_requested = False

    def __call__(self, signum: int, frame: object) -> None:
        self.is_requested = True


class _SignalAbort(KeyboardInterrupt):
    """Unwinds like Ctrl-C, so no `except Exception` mistakes it for a failure of the interrupted work."""


@contextmanager
def handle_signals(handler: Any, *signals: signal.Signals) -> Iterator[None]:
    """Install `handler` within the block. Does nothing outside the main thread, where Python forbids it."""
    if threading.current_thread() is not threading.main_thread():
        signals = ()
    previous_handlers = {signum: signal.signal(signum, handler) for signum in signals}
    try:
        yield
    finally:
        for signum, previous_handler in previous_handlers.items():
            signal.signal(signum, previous_handler)


@contextmanager
def catch_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that Ctrl-C or SIGTERM sets. A second Ctrl-C raises KeyboardInterrupt."""
    stop_event = threading.Event()

    def request_stop(signum: int, frame: object) -> None:
        if stop_event.is_set() and signum == signal.SIGINT:
            raise KeyboardInterrupt
        stop_event.set()

    with handle_signals(request_stop, *STOP_SIGNALS):
        yield stop_event


@contextmanager
def catch_preemption() -> Iterator[Preemption]:
    """Record SIGUSR1 instead of terminating. Nested blocks share the record.

    By default, SIGUSR1 kills torchrun and orphans its ranks. On Linux, they then receive it too.
    """
    for signum in PREEMPTION_SIGNALS:
        if isinstance(outer_handler := signal.getsignal(signum), Preemption):
            yield outer_handler
            return
    with handle_signals(preemption := Preemption(), *PREEMPTION_SIGNALS):
        if PREEMPTION_SIGNALS and "TORCHELASTIC_RUN_ID" in os.environ:
            set_parent_death_signal(signal.SIGUSR1)
        yield preemption


@contextmanager
def abort_on_signals(*signals: signal.Signals) -> Iterator[None]:
    """Exit the block at the first of `signals`, after calling its current Python handler."""
    outer_handlers: dict[int, Any] = {signum: signal.getsignal(signum) for signum in signals}
    is_aborting = False

    def abort_block(signum: int, frame: object) -> None:
        nonlocal is_aborting
        outer_handlers[signum](signum, frame)
        if not is_aborting:  # A repeated signal must not interrupt the cleanup.
            is_aborting = True
            raise _SignalAbort

    with suppress(_SignalAbort), handle_signals(abort_block, *signals):
        yield
