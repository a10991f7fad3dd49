"""Startup, import path and termination of Python child processes. Each caller defines its own protocol."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
PARENT_POLL_SECONDS = 0.2
PR_SET_PDEATHSIG = 1
PACKAGE_INIT_FILE = Path(__file__).parents[1] / "__init__.py"

# acot is loaded by file, because its parent directory may be the site-packages of another environment.
BOOTSTRAP_TEMPLATE = """
import os, sys
sys.path[:] = {import_path}
arguments = {arguments!a}
{preamble}
from importlib.util import module_from_spec, spec_from_file_location
spec = spec_from_file_location("acot", {package_init_file!a})
sys.modules["acot"] = module_from_spec(spec)
spec.loader.exec_module(sys.modules["acot"])
from {module} import {function}
{function}(*arguments)
"""


def start_child(
    function: Callable[..., object],
    *arguments: str | int,
    python: str | None = None,
    inherit_import_path: bool = True,
    preamble: str = "",
    **popen_options: Any,
) -> "subprocess.Popen[bytes]":
    """Call a module-level function in a new interpreter, which imports this copy of acot.

    Args:
        function: The entry point of the child.
        *arguments: Its positional arguments.
        python: The interpreter. Defaults to the current one.
        inherit_import_path: Whether the child uses this process's `sys.path`. Otherwise it uses the default
            path of its interpreter, without the working directory.
        preamble: Source code that runs before acot is imported. It can use `os` and `sys`, and can reassign
            `arguments`.
        **popen_options: Passed to `subprocess.Popen`.
    """
    program = BOOTSTRAP_TEMPLATE.format(
        import_path=ascii(list(map(str, sys.path))) if inherit_import_path else "filter(None, sys.path)",
        arguments=arguments,
        preamble=preamble,
        package_init_file=str(PACKAGE_INIT_FILE),
        module=function.__module__,
        function=function.__name__,
    )
    return subprocess.Popen([python or sys.executable, "-u", "-c", program], **popen_options)


def kill_child(process: "subprocess.Popen[bytes]", *, include_group: bool = False) -> None:
    """Kill and reap `process`. `include_group` requires that it was started with `start_new_session`."""
    if include_group and process.returncode is None and hasattr(os, "killpg"):
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


def set_parent_death_signal(signum: int) -> None:
    """On Linux, the kernel sends `signum` to this process when its parent exits."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signum)


def exit_with_parent(read_parent_pipe: Callable[[], object] | None = None) -> None:
    """Start a thread that terminates this process when its parent exits, even during a long computation.

    `read_parent_pipe` must block until the parent's end of a pipe is closed. Without it, the parent's
    process ID is polled.
    """
    parent_pid = os.getppid()

    def poll_parent_pid() -> None:
        while os.getppid() == parent_pid:
            time.sleep(PARENT_POLL_SECONDS)

    def wait_and_exit() -> None:
        with suppress(EOFError):
            (read_parent_pipe or poll_parent_pid)()
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()
