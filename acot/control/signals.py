"""Converts signals that would terminate the process during a motion into a stop request."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from acot.utils.signals import catch_stop_signals, handle_signals


@contextmanager
def catch_motion_stop_signals(*, is_real_arm: bool = True) -> Iterator[threading.Event]:
    """Like `catch_stop_signals`, but also for SIGHUP and SIGQUIT.

    With `is_real_arm`, Ctrl-Z stops too. Otherwise `fg` would resume the motion unexpectedly.
    """
    extra_signals = [signal.SIGHUP, signal.SIGQUIT] + [signal.SIGTSTP] * is_real_arm
    with catch_stop_signals() as stop_event, handle_signals(lambda *_: stop_event.set(), *extra_signals):
        yield stop_event
