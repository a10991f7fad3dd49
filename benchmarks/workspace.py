"""Measure the time that inverse kinematics and the workspace check add to a tick, and the guard's effect.

Usage: python benchmarks/workspace.py [--checkpoint CKPT] [--episodes 200]

Each tick moves the Piper's end-effector target by up to 0.3 m/s at 30 Hz. With a checkpoint for `pick`,
success is also measured with and without the default workspace, on the same scenes.
"""

import argparse
import json
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np

import acot
from acot.control.guards import ArmGuard
from acot.control.loop import create_control_loop, run_loops
from acot.envs.pick import TASKS, PickEnv
from acot.envs.piper import EMBODIMENT, HOME, LIMITS
from acot.envs.protocol import SceneSplit
from acot.evaluation.intervals import compute_wilson_interval
from acot.kinematics.errors import InverseKinematicsError
from acot.kinematics.piper import KINEMATICS
from acot.kinematics.workspace import Workspace

FPS, TICK_COUNT, MAX_STEP_METERS = 30, 3000, 0.01
BOUNDS = np.array([[0, -0.4, -1], [0.6, 0.4, 0.6]])
BOXES = [np.array([[0.3, y, 0], [0.35, y + 0.01, 0.1]]) for y in np.linspace(0.1, 0.3, 32)]


def time_ticks(workspace, height_range):
    """CPU microseconds per tick of inverse kinematics and of the guard."""
    rng, durations = np.random.default_rng(0), []
    guard = ArmGuard(replace(EMBODIMENT, fps=FPS), replace(LIMITS, workspace=workspace), HOME)
    for tick in range(TICK_COUNT):
        if tick % FPS == 0:
            goal = rng.uniform([0.25, -0.2, height_range[0]], [0.38, 0.2, height_range[1]])
        action = state = guard.last_command
        start_time = time.thread_time()
        pose = KINEMATICS.compute_pose(state)
        pose[:3, 3] += (goal - pose[:3, 3]) * min(0.3, MAX_STEP_METERS / np.linalg.norm(goal - pose[:3, 3]))
        with suppress(InverseKinematicsError):
            action = KINEMATICS.solve_ik(pose, state, LIMITS.low, LIMITS.high)
        solved_time = time.thread_time()
        guard.validate_state(state)
        guard.limit_action(action)
        durations.append((solved_time - start_time, time.thread_time() - solved_time))
    return 1e6 * np.array(durations), guard.events["workspace"]


def measure_tick_time(name, workspace, height_range):
    baseline = np.median(time_ticks(None, height_range)[0][:, 1])
    durations, event_count = time_ticks(workspace, height_range)
    added = durations.sum(1) - baseline
    return {
        "case": name,
        "blocked_ticks": event_count,
        "ik_median_us": round(np.median(durations[:, 0])),
        "added_median_us": round(np.median(added)),
        "added_p99_us": round(np.percentile(added, 99)),
    }


def measure_success(policy, workspace, episode_count):
    envs = [
        PickEnv((SceneSplit.EVALUATION, 1, index), TASKS[index % len(TASKS)])
        for index in range(episode_count)
    ]
    for env in envs:
        env.limits = replace(LIMITS, workspace=workspace)
    loops = [
        create_control_loop(env, seed=[index], max_steps=env.max_steps) for index, env in enumerate(envs)
    ]
    results = run_loops(loops, policy.plan_batch)
    success_count = sum(result.success for result in results)
    return {
        "workspace": workspace is not None,
        "successes": success_count,
        "episodes": episode_count,
        "interval": compute_wilson_interval(success_count, episode_count),
        "mean_steps": np.mean([result.steps for result in results]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint")
    parser.add_argument("--episodes", type=int, default=200)
    arguments = parser.parse_args()
    for case in (
        ("above the table", LIMITS.workspace, (0.05, 0.2)),
        ("aiming below the table", LIMITS.workspace, (-0.1, 0)),
        ("bounds and 32 boxes", Workspace([KINEMATICS], None, BOUNDS, BOXES), (-0.1, 0.1)),
    ):
        print(json.dumps(measure_tick_time(*case)))
    if arguments.checkpoint:
        policy = acot.load(arguments.checkpoint)
        for workspace in (None, LIMITS.workspace):
            print(json.dumps(measure_success(policy, workspace, arguments.episodes)))


if __name__ == "__main__":
    main()
