"""Compare acot's CPU inference latency with LeRobot's pi0.5 and SmolVLA, in each library's precisions.

Usage: python benchmarks/lerobot_speed.py --python LEROBOT_ENV/bin/python [--only pi05|smolvla] [--compile]

LEROBOT_ENV has lerobot[pi,smolvla]. Each row runs in its own process, with random weights, two cameras, a
prompt of 20 tokens and 10 actions. LeRobot takes 10 flow steps, and acot 10 in each of its two experts. The
fastest call after a warm-up is reported. LeRobot receives tensors and token ids, whereas acot's time includes
its codec. pi0.5 in float32 needs 17 GB of memory. lerobot_worker.py times LeRobot.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

WORKER_PATH = Path(__file__).with_name("lerobot_worker.py")
PRECISIONS = ("float32", "bfloat16", "int8")
# LeRobot's precisions, which lerobot_worker.py defines
MODES = {"pi05": ("float32", "bfloat16", "autocast"), "smolvla": ("default", "float32", "autocast")}
TEMPLATES, REPEAT_COUNTS = {"pi05": "pi05", "smolvla": "smolvlm"}, {"pi05": 2, "smolvla": 5}
# SmolVLA's image size, and the 16 layers that it uses of the 500M model
SMOLVLA_SIZES = {
    "image_size": 512,
    "depth": 16,
    "language_width": 960,
    "language_mlp": 2560,
    "heads": 15,
    "kv_heads": 5,
}


class Timing(NamedTuple):
    inference_ms: float
    label: str


def run_benchmark(label: str, *command: str) -> Timing:
    completed = subprocess.run(command, capture_output=True, text=True, check=False)
    if completed.returncode:
        sys.exit(f"{label} failed with exit code {completed.returncode}:\n{completed.stderr[-3000:]}")
    result = json.loads(completed.stdout[completed.stdout.index("{") :])
    time_ms = result["fastest_ms"]
    bound_ratio = f"{time_ms / result['floor_ms']:.2f}" if "floor_ms" in result else ""
    stages = ", ".join(f"{name} {ms:,.0f}" for name, ms in result.get("stages_ms", {}).items())
    memory = result["peak_memory_bytes"] / 1e9
    print(
        f"| {label} | {result['threads']} | {time_ms:,.0f} | {bound_ratio} | {memory:.1f} | {stages} |",
        flush=True,
    )
    return Timing(time_ms, label)


def compare_latency(policy_name: str, python: str, try_compile: bool) -> None:
    def time_acot(precision: str, suffix: str = "", **sizes: int) -> Timing:
        command = [
            "bench",
            "infer",
            TEMPLATES[policy_name],
            "--device=cpu",
            f"--precision={precision}",
            "--json",
        ]
        command += [
            f"--plans={REPEAT_COUNTS[policy_name]}",
            *(f"--set=model.{key}={size}" for key, size in sizes.items()),
        ]
        return run_benchmark(
            f"acot {TEMPLATES[policy_name]}, {precision}{suffix}", sys.executable, "-m", "acot_cli", *command
        )

    def time_lerobot(mode: str, suffix: str = "", compile_mode: str = "none", padded: bool = True) -> Timing:
        padded = padded and policy_name == "pi05"  # By default, SmolVLA's processor does not pad the prompt.
        case = f"precision={mode},compile_mode={compile_mode},padded={str(padded).lower()}"
        arguments = [
            "infer",
            case,
            f"--policy={policy_name}",
            "--device=cpu",
            f"--repeats={REPEAT_COUNTS[policy_name]}",
        ]
        return run_benchmark(f"LeRobot {policy_name}, {mode}{suffix}", python, str(WORKER_PATH), *arguments)

    print("\n| Model and mode | Threads | ms | Ratio to compute bound | Peak GB | Stages, ms |")
    print("|---|---|---|---|---|---|")
    acot_timings, lerobot_timings = {}, {}
    # Alternate, so that a drift in the host's speed affects both equally.
    for precision, mode in zip(PRECISIONS, MODES[policy_name], strict=True):
        acot_timings[precision], lerobot_timings[mode] = time_acot(precision), time_lerobot(mode)
    precision = min(acot_timings, key=acot_timings.__getitem__)
    mode = min(lerobot_timings, key=lerobot_timings.__getitem__)
    fastest_lerobot = lerobot_timings[mode]
    if try_compile:
        fastest_lerobot = min(fastest_lerobot, time_lerobot(mode, ", compiled", "max-autotune"))
    pairs = [
        (acot_timings["float32"], lerobot_timings["float32"]),
        (acot_timings["bfloat16"], fastest_lerobot),
        (acot_timings[precision], fastest_lerobot),
    ]
    if policy_name == "pi05":
        pairs.append((acot_timings[precision], time_lerobot(mode, ", prompt not padded", padded=False)))
    else:
        pairs.append((time_acot(precision, ", at SmolVLA's sizes", **SMOLVLA_SIZES), fastest_lerobot))
    print()
    for timing, baseline in dict.fromkeys(pairs):
        print(
            f"{timing.label}: {timing.inference_ms / baseline.inference_ms:.2f} of {baseline.label}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="The interpreter of LeRobot's environment")
    parser.add_argument("--only", choices=list(MODES))
    parser.add_argument("--compile", action="store_true", help="Also try LeRobot's compile_model (slow)")
    options = parser.parse_args()
    for policy_name in [options.only] if options.only else MODES:
        compare_latency(policy_name, options.python, options.compile)


if __name__ == "__main__":
    main()
