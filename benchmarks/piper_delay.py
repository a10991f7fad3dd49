"""Measure the pick success rate through the Piper driver under added planning latency.

Usage: python -m benchmarks.piper_delay CKPT [--scenes 100 --seed 0 --delays 0 200]

The loop, guards and recorder of `acot run` control the unmodified piper-sdk on python-can's virtual bus. The
bus connects to a fake Piper whose joints and cameras are the simulator's. The clock is simulated: the scene
advances while a plan is delayed, and host load affects only the measured planning time.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np

import acot
from acot.cameras import camera as cameras
from acot.control.planner import SimulatedPlanner
from acot.deployment.operator import SessionStatus
from acot.deployment.preflight import run_preflight
from acot.deployment.session import Session
from acot.deployment.trials import DeploymentConfig
from acot.envs.pick import HOLD_STEPS, TASKS, PickEnv
from acot.envs.piper import FPS
from acot.envs.protocol import SceneSplit
from acot.evaluation.intervals import compute_wilson_interval
from acot.robots import connect
from acot.robots.piper import PiperProfile
from tests.robots.fakes import DeviceClock, FakePiper


class AutomaticOperator:
    """An operator that labels a trial with the suite's success criterion."""

    is_attended = False

    def __init__(self, env):
        self.env, self.status, self.hold_seconds = env, SessionStatus(), 0.0

    def advance_time(self, seconds):
        is_holding_target = self.env.find_lifted_objects() == [self.env.target]
        self.hold_seconds = self.hold_seconds + seconds if is_holding_target else 0.0

    def poll_command(self):
        return "success" if self.hold_seconds >= HOLD_STEPS / FPS - 1e-6 else None

    def close(self):
        pass


def create_env(seed, index):
    return PickEnv((SceneSplit.EVALUATION, seed, index), TASKS[index % len(TASKS)])


def run_trial(policy, env, seed, latency_seconds):
    """Run one `acot run` trial from the scene's initial pose, with the suite's speed and time limits."""
    piper, operator, home = FakePiper(env), AutomaticOperator(env), env.state().astype(float)
    profile = PiperProfile(
        file="benchmark",
        robot="agilex",
        interface="virtual",
        fps=FPS,
        joint_speed=172,
        gripper_speed=350,
        arms=[{"port": piper.port, "home": [*np.degrees(home[:6]), min(70, 1000 * home[6])]}],
        cameras={name: {"device": index} for index, name in enumerate(env.embodiment.cameras)},
    )
    with (
        closing(DeviceClock(piper, operator)) as clock,
        patch.object(cameras, "open_camera", lambda file, name, *_: piper.create_camera(name)),
        tempfile.TemporaryDirectory() as directory,
        patch.dict(os.environ, ACOT_CACHE=directory),
        connect(profile, clock) as arm,
    ):
        config = DeploymentConfig(
            env.instruction, Path(directory), max_seconds=env.max_steps / FPS, seed=seed
        )
        preflight = run_preflight(
            arm, SimulatedPlanner(policy, clock, lambda: latency_seconds), config, clock
        )
        result = Session(preflight, config, operator, prompt_for_label=False).run(0).build_json()
    assert all(piper.powered) and 0x150 not in {frame for frame, _ in piper.received_frames}
    return result


def measure_planning_seconds(policy):
    env, seconds = create_env(0, 0), []
    observation = acot.Observation(env.images(), env.state(), env.instruction)
    for _ in range(10):
        start = time.perf_counter()
        policy.plan(observation)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--scenes", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--delays", type=float, nargs="+", default=[0, 200], help="Added latency in ms")
    options = parser.parse_args()
    policy = acot.load(options.checkpoint)
    planning_seconds, successes = measure_planning_seconds(policy), []
    print(f"Simulated clock at {FPS} Hz. Measured planning time: {planning_seconds * 1000:.0f} ms.")
    for delay in options.delays:
        start = time.perf_counter()
        results = [
            run_trial(policy, create_env(options.seed, index), index, planning_seconds + delay / 1000)
            for index in range(options.scenes)
        ]
        successes.append(np.array([result.get("success") is True for result in results]))
        low, high = compute_wilson_interval(successes[-1].sum(), len(results))
        events = sum((Counter(result.get("guard_events")) for result in results), Counter())
        print(
            f"{delay:g} ms added: {successes[-1].sum()} of {len(results)} "
            f"(95% interval {low:.1%} to {high:.1%}). "
            f"Steps: {sum(result.get('steps', 0) for result in results)}. "
            f"Overlapped: {sum(result['overlapped'] for result in results)}. Guard events: {dict(events)}. "
            f"Wall time: {time.perf_counter() - start:.0f} s."
        )
        for index, result in enumerate(results):
            if result["error"]:
                print(f"  Scene {index} counts as a failure, because it was aborted: {result['error']}")
    for delay, delayed_successes in zip(options.delays[1:], successes[1:], strict=True):
        print(
            f"{delay:g} ms against {options.delays[0]:g} ms, on the same scenes: "
            f"{100 * (delayed_successes.mean() - successes[0].mean()):+.1f} points. "
            f"{(successes[0] & ~delayed_successes).sum()} scenes regressed, "
            f"and {(delayed_successes & ~successes[0]).sum()} improved."
        )


if __name__ == "__main__":
    main()
