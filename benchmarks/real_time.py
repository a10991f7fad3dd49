"""Measure whether an arm ever waits for a plan, at 50 Hz with 50-action chunks that take 100 to 300 ms.

Usage: python -m benchmarks.real_time [--ticks 10000] [--cameras 3 --fps 30]

Only the arm and the policy are fake. The clock, the planning process and the recorder are those of
`acot run`. The policy traces a circle, so the commands reveal a repeated or skipped action.
"""

import argparse
import json
import tempfile
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from acot.control.clock import RealClock
from acot.control.planner import ProcessPlanner
from acot.deployment.preflight import run_preflight
from acot.deployment.session import Session
from acot.deployment.trials import DeploymentConfig
from tests.control.fakes import ROBOT, CirclePolicy, FakeArm, ScriptedOperator, compute_step_increments

SESSION_KEYS = ("error", "guard_events", "late_ticks", "median_latency_ms", "max_latency_ms")


def create_camera_image(rng):
    """Return smooth shapes with sensor noise, which cost about as much to encode as a real camera image."""
    shapes = Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8)).resize((640, 480))
    return rng.normal(np.asarray(shapes), 3).clip(0, 255).astype(np.uint8)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ticks", type=int, default=10_000)
    parser.add_argument("--fps", type=int, default=50)
    parser.add_argument("--cameras", type=int, default=0, help="Number of additional 640 x 480 cameras")
    options = parser.parse_args()

    clock, rng, resident_bytes = RealClock(), np.random.default_rng(0), []
    arm, policy = FakeArm(clock), CirclePolicy(latency_range=(0.1, 0.3))
    extra_cameras = tuple(f"large_{index}" for index in range(options.cameras))
    policy.embodiment = replace(ROBOT, fps=options.fps)
    arm.embodiment = replace(policy.embodiment, cameras=ROBOT.cameras + extra_cameras)
    images = cycle([create_camera_image(rng) for _ in range(7)])
    arm.images = lambda: arm.camera_images | {name: next(images).copy() for name in extra_cameras}
    operator = ScriptedOperator(clock)

    def poll_command():
        if len(arm.commands) % 100 == 0:
            resident_bytes.append(psutil.Process().memory_info().rss)
        # The additional two seconds cover homing and the wait for the first plan.
        return "quit" if len(arm.commands) > options.ticks + 2 * options.fps else None

    operator.poll_command = poll_command
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(ProcessPlanner(partial(next, iter([policy])))) as planner,
    ):
        config = DeploymentConfig("circle", Path(directory), max_seconds=1e6)
        session = Session(
            run_preflight(arm, planner, config, clock), config, operator, prompt_for_label=False
        )
        result = session.run(0).build_json()
        save_seconds = clock.get_time() - arm.command_times[-1]
        episode_bytes = result["episode"].stat().st_size
    increments = compute_step_increments(arm.commands[-options.ticks - 1 :])
    tick_ms = np.diff(arm.command_times[-options.ticks - 1 :]) * 1000
    quantiles = {"min": 0, "median": 0.5, "q99": 0.99, "max": 1}
    metrics = {
        "ticks": len(increments),
        "repeated_actions": int((increments < 0.5).sum()),
        "skipped_actions": int((increments > 1.5).sum()),
        "tick_ms": {name: np.quantile(tick_ms, fraction).round(1) for name, fraction in quantiles.items()},
        "memory_growth_mb": round((resident_bytes[-1] - resident_bytes[len(resident_bytes) // 2]) / 1e6, 1),
        "episode_mb": round(episode_bytes / 1e6, 1),
        "save_seconds": round(save_seconds, 1),
    }
    print(json.dumps(metrics | {key: result[key] for key in SESSION_KEYS}, indent=2))


if __name__ == "__main__":
    main()
