"""Signals, pipes, terminals and other processes."""

import json
import logging
import os
import pty
import signal
import subprocess
import sys
import termios
import threading
import time
import warnings
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from operator import attrgetter, methodcaller
from pathlib import Path

import numpy as np
import psutil
import pytest

from acot.compatibility.signature import DeclaredMetadata
from acot.control.planner import ProcessPlanner, SimulatedPlanner
from acot.data.dataset import open_dataset
from acot.data.episode_file import read_plans
from acot.deployment.session import Session
from acot.envs.piper import HOME
from acot.errors import AcotError
from acot_cli import run as run_command
from acot_cli.output import _StderrHandler
from acot_cli.run_console import Console
from acot_cli.terminal import BackgroundLogger
from tests.control.fakes import CirclePolicy, FakeArm
from tests.serving.peers import run_stock_server

ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 300  # Reached only if a test fails
SELF_KILLING_PROGRAM = """
import os, pathlib, time
from acot.control.planner import ProcessPlanner
from acot.control.recorder import Recorder
from acot.control.loop import Tick
from acot.types import Observation
from tests.control.fakes import ROBOT, CirclePolicy, FakeArm
arm = FakeArm()
planner, recorder = ProcessPlanner(CirclePolicy), Recorder(pathlib.Path("a.h5"), ROBOT)
for _ in range(7):
    recorder.add(Tick(Observation(arm.images(), arm.state(), "wave"), arm.state()))
print(planner._process.pid, flush=True)
while recorder._log.frame_count < 7:
    time.sleep(0.01)
os.kill(os.getpid(), 9)
"""


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def start_python(*arguments, directory, **streams):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=directory, env=environment, **streams)


def test_process_planner_ignores_sigint_and_reports_errors():
    with closing(ProcessPlanner(partial(CirclePolicy, 12))) as planner:
        assert planner.call_with_policy(attrgetter("horizon"), TIMEOUT_SECONDS) == 12
        planner._process.send_signal(signal.SIGINT)
        with pytest.raises(RuntimeError, match="no attribute 'missing_method'"):
            planner.call_with_policy(methodcaller("missing_method"), TIMEOUT_SECONDS)
        planner._process.send_signal(signal.SIGSTOP)
        with pytest.raises(AcotError, match="did not respond"):
            planner.call_with_policy(attrgetter("horizon"), 0.01)
        planner._process.kill()
        with pytest.raises(AcotError, match="process died"):
            planner.call_with_policy(attrgetter("horizon"), TIMEOUT_SECONDS)


def test_sigkill_recovers_episode_and_terminates_planner(tmp_path):
    def has_planner_exited():
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(planner_pid).status() == psutil.STATUS_ZOMBIE
        return True

    with start_python("-c", SELF_KILLING_PROGRAM, directory=tmp_path, stdout=subprocess.PIPE) as process:
        planner_pid = int(process.stdout.readline())
    assert process.returncode == -signal.SIGKILL
    wait_until(lambda: has_planner_exited() and (tmp_path / "a.h5").exists())
    assert len(open_dataset(tmp_path / "a.h5").source.read_episode(0)) == 7


@pytest.fixture
def fake_arm(monkeypatch):
    """`acot run --robot fake` in this process. Returns the arm, whose `on_motion` is called during motion."""
    arm = FakeArm()
    planner = SimulatedPlanner(CirclePolicy(), arm.clock, lambda: 0.1)
    planner.close = lambda: None
    arm.apply_command = lambda command: len(arm.commands) >= 60 and arm.on_motion()
    monkeypatch.setattr("acot.control.clock.RealClock", lambda: arm.clock)
    monkeypatch.setattr("acot.control.planner.ProcessPlanner", lambda load: planner)
    connection = nullcontext(arm), "checkpoint", DeclaredMetadata()
    monkeypatch.setattr(run_command, "_find_arm", lambda *_: connection)
    return arm


RUN_ARGUMENTS = ("run", "--robot", "fake", "--task", "circle", "--json")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGTSTP"])
def test_run_holds_arm_and_saves_episode_on_signal(cli, fake_arm, name):
    fake_arm.on_motion = lambda: signal.raise_signal(getattr(signal, name))
    result = cli(*RUN_ARGUMENTS, "--yes")
    assert (result.code, len(fake_arm.commands), fake_arm.calls[-1]) == (130, 60, "hold")
    assert len(open_dataset(Path(result.json()["episode"])).source.read_episode(0)) == result.json()["steps"]


def test_run_holds_arm_when_stdout_closes(cli, fake_arm, monkeypatch):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    original_stdout_fd, run = os.dup(1), Session.run

    def run_with_closed_stdout(session, first_episode_index):
        fake_arm.on_motion = lambda: (
            os.dup2(write_fd, 1),
            wait_until(session.operator.poll_command),
            os.dup2(original_stdout_fd, 1),
        )
        return run(session, first_episode_index)

    monkeypatch.setattr(Session, "run", run_with_closed_stdout)
    result = cli(*RUN_ARGUMENTS, "--yes")
    assert (result.code, len(fake_arm.commands), fake_arm.calls[-1]) == (130, 60, "hold")
    os.close(write_fd)
    os.close(original_stdout_fd)


def test_blocked_status_display_does_not_stall_arm(cli, fake_arm, monkeypatch):
    is_unblocked = threading.Event()
    monkeypatch.setattr(Console, "_format_status", lambda *_: is_unblocked.wait() and ("", ""))
    fake_arm.on_motion = lambda: len(fake_arm.commands) > 200 and is_unblocked.set()
    assert cli(*RUN_ARGUMENTS, "--yes", "--max-seconds", 2, "--trials", 2).json()["steps"] > 90
    assert is_unblocked.is_set()


@pytest.mark.filterwarnings("always:Slow camera")
def test_blocked_log_handler_does_not_stall_arm(cli, fake_arm, monkeypatch):
    is_unblocked, emit, timeouts = threading.Event(), _StderrHandler.emit, []

    def emit_blocking(handler, record):
        if fake_arm.commands and not is_unblocked.wait(30):
            timeouts.append(record)
        emit(handler, record)

    def log_during_motion():
        if len(fake_arm.commands) == 60:
            logging.getLogger("acot.control.loop").info("First record")
            warnings.warn("Slow camera", stacklevel=1)
        if len(fake_arm.commands) == 100:
            is_unblocked.set()

    monkeypatch.setattr(_StderrHandler, "emit", emit_blocking)
    fake_arm.on_motion = log_during_motion
    result = cli(*RUN_ARGUMENTS, "--yes", "--max-seconds", 2)
    assert (result.code, timeouts) == (0, [])
    assert "First record\nWarning: Slow camera\n" in result.err


def test_background_logger_requests_stop_on_write_error(monkeypatch):
    class BrokenHandler(logging.Handler):
        def emit(self, record):
            raise BrokenPipeError

    logger, handler, stop_event = logging.getLogger("acot"), BrokenHandler(), threading.Event()
    monkeypatch.setattr(logger, "handlers", [handler])
    with BackgroundLogger(stop_event):
        logger.warning("Lost")
        assert stop_event.wait(TIMEOUT_SECONDS)
    assert logger.handlers == [handler]


def test_run_requires_confirmation_without_terminal(cli, fake_arm):
    result = cli(*RUN_ARGUMENTS)
    assert (result.code, list(result.json()), "pass --yes" in result.err) == (1, ["error"], True)
    assert cli(*RUN_ARGUMENTS, "--dry-run").json()["steps"] > 200
    assert fake_arm.calls == []


def test_run_reports_completed_simulated_trials_after_server_error(cli, monkeypatch):
    monkeypatch.delenv("ACOT_API_KEY", raising=False)
    responses = [{"actions": np.tile(HOME, (2, 1))}] * 3
    with run_stock_server(lambda _: responses.pop() if responses else "Lost") as url:
        options = ("--task", "pick the red can", "--checkpoint", url, "--max-seconds", 0.2, "--trials", 3)
        result = cli("run", "--robot", "sim", *options, "--json")
    assert (result.code, result.json()["judged"], "Lost" in result.json()["error"]) == (1, 1, True)
    assert open_dataset(Path("runs/sim")).failed_names == ["episode_00000.h5", "episode_00001.h5"]


@contextmanager
def run_in_terminal(*arguments, directory):
    """Yield the process, and a function that waits for a text and then sends keys."""
    controller_fd, device_fd = pty.openpty()
    original_settings, terminal_output = termios.tcgetattr(device_fd), bytearray()

    def read_terminal_output():
        with suppress(OSError):
            while text := os.read(controller_fd, 4096):
                terminal_output.extend(text)

    def send_keys_after(text, keys):
        wait_until(lambda: text.encode() in terminal_output or process.poll() is not None)
        assert text.encode() in terminal_output, terminal_output.decode()
        del terminal_output[: terminal_output.index(text.encode()) + len(text)]
        os.write(controller_fd, keys.encode())

    threading.Thread(target=read_terminal_output, daemon=True).start()
    with start_python(
        *arguments, directory=directory, stdin=device_fd, stderr=device_fd, stdout=subprocess.PIPE
    ) as process:
        try:
            yield process, send_keys_after
            assert termios.tcgetattr(device_fd) == original_settings
        finally:
            process.kill()
            os.close(device_fd)
    os.close(controller_fd)


def test_run_controls_fake_piper_from_terminal(trained_run, tmp_path):
    command = ("run", "--robot", "agilex", "--task", "pick the blue doll", "--checkpoint", trained_run)
    options = ("--trials", 2, "--max-seconds", 3, "--json")
    with run_in_terminal(
        "-m", "tests.control.fake_piper_cli", "simulated", *command, *options, directory=tmp_path
    ) as (process, send_keys_after):
        send_keys_after("Move it? [y/N]", "y\n")
        send_keys_after("Time limit reached", "f")
        send_keys_after("press r for trial 2", "ipick the red cat\x7fn\n")
        send_keys_after("The instruction is 'pick the red can'", "r")
        send_keys_after("Time limit reached", "s")
        result = json.loads(process.communicate(timeout=TIMEOUT_SECONDS)[0])
    assert (process.returncode, result["error"], result["success_rate"]) == (0, None, 0.5)
    assert [trial["task"] for trial in result["trials"]] == ["pick the blue doll", "pick the red can"]
    assert read_plans(tmp_path / result["episode"])[0].reference is not None
    arm = json.loads((tmp_path / "arm.json").read_text())
    assert (all(arm["powered"]), 0x155 in arm["ids"], 0x150 in arm["ids"]) == (True, True, False)


def test_console_treats_arrow_key_as_pause():
    keys = iter("\x1b[F")
    console = Console(lambda: next(keys, ""), threading.Event())
    assert (console.poll_command(), console.poll_command()) == ("pause", None)
