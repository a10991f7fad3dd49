"""Jobs for child processes that start quickly, because they import no torch."""

import os
import sys
import time
from pathlib import Path

from acot.errors import AcotError


def run_fake_job(progress, directory, device, behavior):
    Path(directory, f"{behavior}.txt").write_text(f"{device} {os.environ['OMP_NUM_THREADS']} {os.getpid()}")
    print("argv:", *sys.argv)  # Not a status message
    progress("Working", 1, 2, "")
    if behavior == "reject":
        raise AcotError("Invalid input.")
    if behavior == "crash":
        raise RuntimeError("A bug")
    if behavior == "wait":
        time.sleep(600)
