"""Compare inference, training and restart times on one CUDA device with LeRobot's pi0.5.

Usage: python benchmarks/gpu_speed.py [--python LEROBOT_ENV/bin/python] [--only PATTERN]

Weights are random, and templates are unmodified except as a row's label states. `--only` selects the rows
whose label matches a regular expression: by default the main rows, and with `.` all. LEROBOT_ENV has
lerobot[pi,peft]. Without it, there are no LeRobot rows.
"""

import argparse
import gc
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from acot.bench.infer import benchmark_inference
from acot.bench.target import INSTRUCTION, BenchmarkTarget, create_random_weights, open_benchmark_target
from acot.checkpoints.manifest import FROZEN_KIND, MODEL_KIND, write_manifest
from acot.checkpoints.tensor_io import build_meta_network, write_tensors
from acot.monitoring.monitor import MONITOR_SAMPLE_COUNT
from acot.training.estimate import CUDA_CONTEXT_BYTES
from acot.training.finetuning import configure_finetuning

BENCHMARK_DIRECTORY = Path(__file__).parent
DEFAULT_ROW_PATTERN = r"^(?!infer tiny|.*(reasoners|cameras|samples|fp8|sizes|500M|without warm_up))"
NO_REASONERS = ["model.reasoners=false"]
LARGE_INPUT = ['data.cameras=["a","b","c"]', "model.action_horizon=50"]
# No kernel launch configuration was tuned on these sizes.
UNTUNED_SIZES = ["model.ear_width=768", "model.ear_mlp=3072", "model.head_width=1280", "model.head_mlp=5120"]
SMOLVLM_500M = ["model.language_width=960", "model.language_mlp=2560", "model.heads=15", "model.kv_heads=5"]
SMOLVLM_500M += ["model.depth=32", "model.image_size=512"]

TRAIN_PROGRAM = """
import sys, torch
from acot_cli.main import main
if limit := int(sys.argv.pop(1)):
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
main()
"""
RESTART_PROGRAM = f"""
import json, sys, time
import numpy as np
import acot
policy = acot.load(sys.argv[1])
if sys.argv[2] == "warm_up":
    policy.warm_up(1, {MONITOR_SAMPLE_COUNT})
images = {{name: np.zeros((224, 224, 3), np.uint8) for name in policy.embodiment.cameras}}
observation, times = acot.Observation(images, np.zeros(8), {INSTRUCTION!r}), []
while len(times) < 20 or not (policy.sampler.graphs.is_fused or times[-1] > times[0] + 90):
    policy.plan(observation)
    times.append(time.time())
print(json.dumps(times))
"""


def open_template(name: str, overrides: Sequence[str] = ()) -> BenchmarkTarget:
    return open_benchmark_target(
        BENCHMARK_DIRECTORY.parent / "templates" / f"{name}.toml", overrides, is_template=True
    )


def run_python(python: str, *arguments: object) -> str:
    completed = subprocess.run([python, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True)
    return completed.stdout


def time_inference(template: str, overrides: Sequence[str] = (), **options: Any) -> str:
    torch.cuda.reset_peak_memory_stats()
    plan_count = 5 if options.get("batch_size") == 32 else 30
    result = benchmark_inference(
        open_template(template, overrides), device="cuda", plan_count=plan_count, **options
    )
    kernels = "fused" if result.fused_kernels else "torch's"
    eager_ms, memory = sum(result.stages_ms.values()), result.peak_memory_bytes / 1e9
    return f"{result.median_ms:.2f} ms | {kernels} kernels; eager {eager_ms:.0f} ms; {memory:.1f} GB"


def time_training(template: str, gibibytes: int = 0, overrides: Sequence[str] = ()) -> str:
    limit = gibibytes and gibibytes * 2**30 - CUDA_CONTEXT_BYTES
    command = "bench", "train", template, "--json", *(f"--set={override}" for override in overrides)
    result = json.loads(run_python(sys.executable, "-c", TRAIN_PROGRAM, limit, *command))
    peak, estimate = (result[f"{name}_memory_bytes"] / 1e9 for name in ("peak", "estimated"))
    return (
        f"{result['samples_per_second']:.1f} samples/s, {result['median_ms']:.2f} ms per step | "
        f"{result['share_of_best_rate']:.0%} of {result['best_rate'] / 1e12:.0f} TFLOP/s; "
        f"{peak:.1f} GB, estimated {estimate:.1f}; "
        f"first step {result['first_step_seconds']:.0f} s; {result['plan']}"
    )


def write_checkpoint(directory: Path) -> None:
    """Write a checkpoint like the pi05 template's: frozen bfloat16 matrices and unmerged LoRA weights."""
    target = open_template("pi05", ["model.state_in_prompt=false"])  # True needs the pretrained tokenizer.
    network = configure_finetuning(build_meta_network(target.codec), target.config.train, torch.bfloat16)
    weights, checksums = create_random_weights(target.codec, torch.device("cuda")), {}
    for kind in (MODEL_KIND, FROZEN_KIND):
        tensors = (
            (
                name,
                weights[name].read().to(parameter.dtype)
                if name in weights
                else torch.randn(parameter.shape) / 100,
            )
            for name, parameter in network.named_parameters()
            if parameter.requires_grad == (kind == MODEL_KIND)
        )
        checksums |= write_tensors(directory, kind, tensors)
    write_manifest(directory, target.manifest, checksums)


def time_restart(directory: Path, mode: str) -> str:
    """Time a new process until its first plan, with the checkpoint's files in the page cache."""
    if not any(directory.iterdir()):
        write_checkpoint(directory)
    start = time.time()
    times = json.loads(run_python(sys.executable, "-c", RESTART_PROGRAM, directory, mode))
    durations_ms = 1000 * np.diff(times)
    return (
        f"{times[0] - start:.1f} s | later plans: median {np.median(durations_ms):.0f} ms, "
        f"longest {durations_ms.max():.0f} ms; fused within {times[-1] - times[0]:.1f} s"
    )


def time_lerobot(python: str, task: str, *cases: str) -> str:
    """Report the fastest of `cases`."""
    lines = run_python(python, BENCHMARK_DIRECTORY / "lerobot_worker.py", task, *cases).splitlines()
    print(*lines, sep="\n", file=sys.stderr)
    results = dict(zip(cases, map(json.loads, lines), strict=True))
    case = max(cases, key=lambda case: results[case].get("samples_per_second", 0))
    template = "{median_ms:.1f} ms" if task == "infer" else "{samples_per_second:.1f} samples/s"
    return f"{template.format_map(results[case])} | {case}"


def list_rows(python: str | None, directory: Path) -> dict[str, Callable[[], str]]:
    infer, train = partial(partial, time_inference), partial(partial, time_training)
    rows = {
        "infer pi05": infer("pi05"),
        "infer pi05, 1 flow step": infer("pi05", flow_steps=1),
        "infer pi05, batch of 32": infer("pi05", batch_size=32),
        f"infer pi05, {MONITOR_SAMPLE_COUNT} samples": infer("pi05", sample_count=MONITOR_SAMPLE_COUNT),
        "infer pi05, fp8": infer("pi05", precision="fp8"),
        "infer pi05, no reasoners": infer("pi05", NO_REASONERS),
        "infer pi05, 3 cameras, 50 actions": infer("pi05", LARGE_INPUT),
        "infer pi05, 3 cameras, 50 actions, no reasoners": infer("pi05", LARGE_INPUT + NO_REASONERS),
        "infer pi05, other expert sizes": infer("pi05", UNTUNED_SIZES),
        "infer smolvlm": infer("smolvlm"),
        "infer smolvlm, 500M, 512 px": infer("smolvlm", SMOLVLM_500M),
        "infer tiny": infer("tiny"),
        "restart pi05, first time, without warm_up": partial(time_restart, directory, "plan"),
        "restart pi05, first time, with warm_up": partial(time_restart, directory, "warm_up"),
        "restart pi05, with warm_up": partial(time_restart, directory, "warm_up"),
        "train pi05": train("pi05"),
        "train pi05, 24 GB": train("pi05", 24),
        "train pi05, 12 GB, frozen vision": train("pi05", 12, ['train.freeze=["vision"]']),
        "train pi05, no reasoners, 1 noise draw": train("pi05", 0, [*NO_REASONERS, "train.noise_draws=1"]),
        "train smolvlm": train("smolvlm"),
        "train tiny": train("tiny"),
    }
    if python:
        lerobot, mixed = partial(partial, time_lerobot, python), "precision=mixed,padded=false"
        for label, shape in {"": "cameras=2", ", 3 cameras, 50 actions": "cameras=3,actions=50"}.items():
            case = f"{shape},padded=false,precision=autocast"
            rows[f"LeRobot infer, eager{label}"] = lerobot("infer", f"{shape},padded=false", case)
            rows[f"LeRobot infer, compiled{label}"] = lerobot("infer", f"{case},compile_mode=reduce-overhead")
        rows["LeRobot train, eager"] = lerobot("train", f"{mixed},batch_size=16", f"{mixed},batch_size=20")
        rows["LeRobot train, compiled"] = lerobot("train", f"{mixed},batch_size=20,compile_mode=default")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="The interpreter of LeRobot's environment")
    parser.add_argument("--only", default=DEFAULT_ROW_PATTERN, metavar="PATTERN")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device, and torch found none")
    print(f"| {torch.cuda.get_device_name()}, torch {torch.__version__} | Result | Details |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for label, measure in list_rows(options.python, Path(directory)).items():
            if re.search(options.only, label):
                print(f"| {label} | {measure()} |", flush=True)
                gc.collect()
                torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
