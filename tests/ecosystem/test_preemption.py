"""SIGUSR1 under torchrun."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

from acot.checkpoints.manifest import list_saved_steps
from tests.training.small_runs import build_config, write_dataset
from tests.training.test_distributed import build_command, wait_until


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux signals the ranks when torchrun dies")
def test_sigusr1_to_torchrun_saves_and_stops_all_ranks(tmp_path):
    run = tmp_path / "run"
    config = build_config(write_dataset(tmp_path / "data", range(2)), run, steps=10**6, save_every=10**6)
    with subprocess.Popen(
        build_command(config, 2), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        wait_until(lambda: (run / "plan.json").exists(), process)
        ranks = psutil.Process(process.pid).children()
        try:
            process.send_signal(signal.SIGUSR1)
            output, _ = process.communicate(timeout=120)  # The ranks hold the pipes until they exit.
        finally:
            for rank in filter(psutil.Process.is_running, ranks):
                rank.kill()
    result = json.loads(output)
    assert (result["finished"], [result["step"]]) == (False, list_saved_steps(run))
    assert (run / "acot.log").read_text().count("Stopped by a signal") == 1
    assert len((run / "launches.jsonl").read_text().splitlines()) == 1
