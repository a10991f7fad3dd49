"""Tests with real processes: multi-rank training, and killed runs."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from glob import glob  # Unlike Path.glob, it tolerates a directory that is deleted concurrently.

import numpy as np
import psutil
import pytest
import torch

import acot
from acot.checkpoints.manifest import list_saved_steps, read_manifest
from acot.training.distributed import DistributedContext
from acot.training.plan import read_plan
from acot.training.trainer import train
from tests.data.builders import write_acot_episode
from tests.training.runs import (
    LORA_SETTINGS,
    assert_same_training,
    build_toy_config,
    read_checkpoint_tensors,
    write_config,
)

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
NOISE_DRAW_SETTINGS = {"noise_draws": 3, "model": {"delayed_share": 0.5}}
# Compiles without generating kernels. One replica runs out of memory after the forward pass of two samples.
COMPILED_PROGRAM = """
import functools, os, runpy, torch
from acot.model.network import Network

def forward(network, inputs, *arguments, forward=Network.forward, **keywords):
    losses = forward(network, inputs, *arguments, **keywords)
    if os.environ["RANK"] == "0" and len(inputs.state) > 1 and type(network) is Network:
        raise torch.OutOfMemoryError
    return losses

Network.forward = forward
torch.compile = functools.partial(torch.compile, backend=os.environ.get("TEST_BACKEND", "eager"))
runpy.run_module("acot_cli", run_name="__main__")
"""


def build_command(config, world_size, *options):
    config_path = write_config(config, config.train.out.with_suffix(".toml"))
    launcher = [*TORCHRUN, f"--nproc-per-node={world_size}"] if world_size > 1 else [sys.executable]
    return [*launcher, "-m", "acot_cli", "train", str(config_path), "--json", *options]


def run_with_torchrun(config, world_size):
    result = subprocess.run(build_command(config, world_size), capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)  # Only one rank may print it.


def launch_ranks(config, world_size, *options, program=None):
    """Start the ranks as torchrun does, without the cost of its agent process."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    base_environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(world_size),
    }
    base_environment = (
        os.environ | base_environment | {"TORCHELASTIC_USE_AGENT_STORE": "True", "OMP_NUM_THREADS": "1"}
    )
    arguments = build_command(config, 1, *options)
    arguments[1:3] = ["-c", program] if program else arguments[1:3]
    with ExitStack() as stack:
        processes = []
        for rank in map(str, range(world_size)):
            environment = base_environment | {"RANK": rank, "LOCAL_RANK": rank}
            process = subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        output = "".join(process.communicate(timeout=500)[0] for process in processes)
    assert [process.returncode for process in processes] == [0] * world_size
    return json.loads(output)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.002)


@pytest.mark.parametrize("seed", range(20))
def test_partition_indices_covers_batch_with_equal_pass_counts(seed):
    count, world_size, max_size = np.random.default_rng(seed).integers(1, (40, 9, 6)).tolist()
    partitions = [
        DistributedContext(torch.device("cpu"), rank, world_size).partition_indices(count, max_size)
        for rank in range(world_size)
    ]
    assert [index for partition in partitions for indices in partition for index in indices] == list(
        range(count)
    )
    assert len(set(map(len, partitions))) == 1
    assert max(len(indices) for partition in partitions for indices in partition) <= max_size


@pytest.mark.parametrize(
    ("parallel", "options"),
    [
        ("ddp", NOISE_DRAW_SETTINGS),
        ("fsdp", {}),
        ("fsdp", LORA_SETTINGS | {"activation_checkpointing": True}),
    ],
    ids=["ddp", "fsdp", "fsdp-lora"],
)
def test_two_ranks_match_single_rank(demonstrations, tmp_path, parallel, options):
    """Five samples in micro-batches of 1 give one rank an empty pass."""
    single_rank = train(build_toy_config(demonstrations, tmp_path / "one", **options))
    config = build_toy_config(
        demonstrations, tmp_path / "two", parallel=parallel, micro_batch_size=1, **options
    )
    launch = run_with_torchrun if parallel == "ddp" else launch_ranks
    assert launch(config, 2)["validation"] == pytest.approx(single_rank.validation, rel=1e-4)
    assert_same_training(tmp_path / "two", tmp_path / "one")
    shards = read_manifest(acot.load(tmp_path / "two").directory).list_files("model")
    assert len(shards) == (2 if parallel == "fsdp" else 1)

    if "lora" in options:  # Shards resume on one rank and on three.
        for world_size, name in ((1, "one-rank"), (3, "three-ranks")):
            run = shutil.copytree(tmp_path / "two", tmp_path / name, ignore=shutil.ignore_patterns("step-*4"))
            config = build_toy_config(demonstrations, run, parallel="fsdp", **options)
            launch_ranks(config, world_size, "--resume") if world_size > 1 else train(config, resume=True)
            assert_same_training(run, tmp_path / "one")


@pytest.mark.parametrize(("parallel", "final_size"), [("ddp", 1), ("fsdp", 2)])
def test_compiled_ranks_match_one_eager_rank(demonstrations, tmp_path, parallel, final_size):
    options = LORA_SETTINGS | {"batch_size": 4, "steps": 2}
    train(build_toy_config(demonstrations, tmp_path / "one", **options))
    options |= {"parallel": parallel, "compile": True, "activation_checkpointing": True}
    launch_ranks(
        config := build_toy_config(demonstrations, tmp_path / "two", **options), 2, program=COMPILED_PROGRAM
    )
    assert_same_training(tmp_path / "two", tmp_path / "one")
    assert read_plan(config.train).micro_batch_size == final_size


def test_two_ranks_resume_bit_identically(tmp_path):
    data = write_acot_episode(tmp_path / "data/only.h5", frames=10)
    options = {"batch_size": 2, "steps": 7, "save_every": 100, "keep_every": 1}
    launch_ranks(build_toy_config(data, tmp_path / "uninterrupted", **options), 2)
    run = shutil.copytree(
        tmp_path / "uninterrupted", tmp_path / "resumed", ignore=shutil.ignore_patterns("step-*[2-7]")
    )
    assert launch_ranks(build_toy_config(data, run, **options), 2, "--resume")["step"] == 7
    torch.testing.assert_close(
        read_checkpoint_tensors(run), read_checkpoint_tensors(tmp_path / "uninterrupted"), atol=0, rtol=0
    )


def test_signal_to_one_rank_saves_and_stops_all(demonstrations, tmp_path):
    config = build_toy_config(
        demonstrations, tmp_path / "run", steps=10**6, save_every=10**6, parallel="fsdp"
    )
    metrics_path = tmp_path / "run/metrics.jsonl"
    with subprocess.Popen(
        build_command(config, 2), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        wait_until(lambda: metrics_path.exists() and metrics_path.stat().st_size, process)
        matching_ranks = [
            child for child in psutil.Process(process.pid).children() if child.environ().get("RANK") == "1"
        ]
        matching_ranks[0].terminate()
        process.communicate(timeout=500)
    assert [acot.load(tmp_path / "run").manifest.step] == list_saved_steps(tmp_path / "run")


def test_repeatedly_killed_run_matches_uninterrupted_run(demonstrations, tmp_path):
    """Every step saves a checkpoint, so SIGKILL interrupts steps, saves and pruning."""
    options = LORA_SETTINGS | {"steps": 12, "save_every": 1, "keep": 1, "log_every": 1}
    train(build_toy_config(demonstrations, tmp_path / "uninterrupted", **options))
    run = tmp_path / "killed"
    config = build_toy_config(demonstrations, run, **options)
    # Kill when the pattern matches, or at this step if the matching file was too short-lived.
    kill_patterns = {2: ".acot-draft-*/step-*1", 5: ".acot-draft-*/step-*[3-9]/model*", 8: "step-*7"}
    for last_step, pattern in kill_patterns.items():

        def should_kill(last_step=last_step, pattern=pattern):
            has_file = bool(glob(f"{run}/checkpoints/{pattern}"))  # noqa: PTH207
            return has_file or max(list_saved_steps(run), default=0) >= last_step

        with subprocess.Popen(build_command(config, 1, "--resume"), stderr=subprocess.PIPE) as process:
            wait_until(should_kill, process)
            os.kill(process.pid, signal.SIGKILL)
    assert train(config, resume=True).finished
    torch.testing.assert_close(
        read_checkpoint_tensors(run), read_checkpoint_tensors(tmp_path / "uninterrupted"), atol=0, rtol=0
    )
    losses = [
        [
            (record["step"], record["loss"])
            for record in map(json.loads, (directory / "metrics.jsonl").read_text().splitlines())
        ]
        for directory in (run, tmp_path / "uninterrupted")
    ]
    assert losses[0] == losses[1]
    assert not list(run.rglob(".acot-draft-*"))
