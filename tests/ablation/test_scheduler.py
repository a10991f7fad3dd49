import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from acot.ablation.scheduler import Job, run_jobs
from acot.types import ignore_progress
from tests.ablation.fake_jobs import run_fake_job


def run_fake_jobs(directory, behaviors, devices=("cpu",), stop_event=None, progress=ignore_progress):
    jobs = [
        Job(
            behavior,
            run_fake_job,
            lambda device, behavior=behavior: {
                "directory": directory,
                "device": device,
                "behavior": behavior,
            },
            directory / behavior,
        )
        for behavior in behaviors
    ]
    return run_jobs("Runs", jobs, devices, stop_event or threading.Event(), progress)


def test_run_jobs_continues_after_failures(tmp_path):
    failures = run_fake_jobs(tmp_path, ["reject", "crash", "succeed"], ["cpu", "cpu"])
    assert failures == {"reject": "Invalid input.", "crash": f"Exited with code 1. See {tmp_path / 'crash'}."}
    assert "RuntimeError: A bug" in (tmp_path / "crash").read_text()
    assert (tmp_path / "succeed.txt").read_text().startswith("cpu 1 ")


def test_job_process_inherits_command_line(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["acot", "ablate", "modules.toml"])
    assert run_fake_jobs(tmp_path, ["succeed"]) == {}
    assert "argv: acot ablate modules.toml\n" in (tmp_path / "succeed").read_text()


def test_run_jobs_terminates_running_jobs_on_stop(tmp_path):
    stop_event = threading.Event()

    def stop_at_50_percent(stage, completed_count, total_count, status):
        if status == "wait working 50%":
            stop_event.set()

    assert (
        run_fake_jobs(tmp_path, ["wait", "succeed"], stop_event=stop_event, progress=stop_at_50_percent) == {}
    )
    assert not psutil.pid_exists(int((tmp_path / "wait.txt").read_text().split()[-1]))
    assert not (tmp_path / "succeed.txt").exists()


def test_job_process_exits_when_parent_is_killed(tmp_path):
    program = f"from {__name__} import *; run_fake_jobs(Path({str(tmp_path)!r}), ['wait'])"
    with subprocess.Popen([sys.executable, "-c", program], cwd=Path(__file__).parents[2]) as parent:
        while not (tmp_path / "wait.txt").exists():
            assert parent.poll() is None
            time.sleep(0.02)
        (child,) = psutil.Process(parent.pid).children()
        parent.kill()
    deadline = time.monotonic() + 120
    with suppress(psutil.NoSuchProcess):
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)
