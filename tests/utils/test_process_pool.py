import multiprocessing
import os
import subprocess
import sys
import time

import pytest

from acot import AcotError
from acot.utils import process_pool


@pytest.fixture(autouse=True)
def force_workers(monkeypatch):
    monkeypatch.setattr(process_pool, "MIN_SERIAL_SECONDS", 0)
    monkeypatch.setattr(process_pool, "MIN_SECONDS_PER_WORKER", 1e-12)
    monkeypatch.setattr(process_pool, "count_available_cpus", lambda: 2)


def test_map_preserves_order():
    assert list(process_pool.map_in_parallel(abs, range(0, -50, -1))) == list(range(50))


def test_map_propagates_exception():
    with pytest.raises(ValueError, match="'x'"):
        list(process_pool.map_in_parallel(int, "123x5"))


def test_map_raises_when_worker_dies():
    with pytest.raises(AcotError, match="worker process died"):
        list(process_pool._map_in_workers(os._exit, [1, 1], 2))


def test_workers_exit_when_generator_closes():
    results = process_pool.map_in_parallel(time.sleep, [0, 0, 10**6, 10**6])
    assert [next(results), next(results)] == [None, None]
    results.close()
    assert multiprocessing.active_children() == []


def test_workers_do_not_rerun_main_script(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from acot.utils.process_pool import _map_in_workers\nprint(sum(_map_in_workers(abs, [-1, -2], 2)))"
    )
    assert subprocess.run([sys.executable, script], capture_output=True, timeout=120).stdout.split() == [b"3"]


def test_workers_exit_when_parent_is_killed():
    program = (
        "import os, time; from acot.utils.process_pool import _map_in_workers; "
        "results = _map_in_workers(time.sleep, [0, 10**6, 10**6], 2); next(results); os._exit(9)"
    )
    # The workers inherit the output pipes, so this returns only after all of them have exited.
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120).returncode == 9
