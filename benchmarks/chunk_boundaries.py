"""Compare action steps at chunk boundaries with steps within chunks, and measure success under latency.

Usage: python benchmarks/chunk_boundaries.py CKPT [--episodes 100] [--latency-ms 0 200 400]

The built-in arm runs on a simulated clock, and steps are measured before the guards. Each new chunk has two
boundaries: its first executed action, and its first action after the committed prefix. The `unconditioned`
mode executes each chunk as it was sampled, without conditioning on the previous one.
"""

import argparse
import json
from dataclasses import replace

import numpy as np

import acot
from acot.control.async_executor import AsyncChunkExecutor, LatencyTracker, run_loop_async
from acot.control.clock import SimulatedClock
from acot.control.guards import ArmGuard, UnsafeMotionError
from acot.control.loop import create_control_loop, run_loops
from acot.control.planner import SimulatedPlanner
from acot.control.rate_limited_arm import RateLimitedArm
from acot.deployment.sim import SimulatedArm
from acot.envs.pick import TASKS, PickEnv
from acot.envs.protocol import SceneSplit


class RecordingExecutor(AsyncChunkExecutor):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.executed_actions, self.boundary_indices = [], []

    def receive_plan(self, plan):
        request = self.pending_request
        if (is_accepted := super().receive_plan(plan)) and request.previous:
            index = len(self.executed_actions)
            self.boundary_indices += [index, index + max(0, request.delay - self.executed_count)]
        return is_accepted

    def pop_action(self):
        if (action := super().pop_action()) is not None:
            self.executed_actions.append(action)
        return action


class UnconditionedExecutor(RecordingExecutor):
    def create_request(self, *arguments):
        return replace(super().create_request(*arguments), previous=None, executed=0, delay=0)

    def _join_chunks(self, actions, *_):
        return actions


EXECUTORS = {"conditioned": RecordingExecutor, "unconditioned": UnconditionedExecutor}


def measure_boundaries(policy, mode, latency_seconds, episode_count):
    boundary_steps, interior_steps, success_count, guard_stop_count = [], [], 0, 0
    for index in range(episode_count):
        seed = (SceneSplit.EVALUATION, 0, index)
        pick_env, clock = PickEnv(seed, TASKS[index % len(TASKS)]), SimulatedClock()
        if mode == "synchronous":  # The baseline: the simulator pauses during planning, as in `acot eval`.
            loop = create_control_loop(pick_env, seed=seed, max_steps=pick_env.max_steps)
            success_count += run_loops([loop], policy.plan_batch)[0].success
            continue
        env = RateLimitedArm(SimulatedArm(pick_env), pick_env.instruction, clock)
        guard = ArmGuard(env.embodiment, env.limits, env.state())
        tracker = LatencyTracker([latency_seconds], guard.fps, policy.codec.model.action_horizon)
        executor = EXECUTORS[mode](guard, env.embodiment, tracker, clock)
        loop = create_control_loop(
            env,
            seed=seed,
            max_steps=pick_env.max_steps,
            should_stop=pick_env.has_succeeded,
            executor=executor,
        )
        try:
            run_loop_async(loop, SimulatedPlanner(policy, clock, lambda: latency_seconds))
        except UnsafeMotionError:
            guard_stop_count += 1
        success_count += pick_env.has_succeeded()
        steps = np.linalg.norm(np.diff(np.array(executor.executed_actions)[:, :6], axis=0), axis=1)
        is_boundary = np.isin(np.arange(1, len(steps) + 1), executor.boundary_indices)
        boundary_steps += list(steps[is_boundary])
        interior_steps += list(steps[~is_boundary])
    statistics = {
        name: {"count": len(steps), "mean": np.mean(steps).round(4), "q99": np.quantile(steps, 0.99).round(4)}
        for name, steps in (("boundary_rad", boundary_steps), ("interior_rad", interior_steps))
        if steps
    }
    return {
        "episodes": episode_count,
        "successes": int(success_count),
        "guard_stops": guard_stop_count,
    } | statistics


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--latency-ms", type=int, nargs="+", default=[0, 200, 400])
    options = parser.parse_args()
    policy = acot.load(options.checkpoint)
    for latency_ms in options.latency_ms:
        for mode in EXECUTORS if latency_ms else ["synchronous"]:
            result = measure_boundaries(policy, mode, latency_ms / 1000, options.episodes)
            print(json.dumps({"latency_ms": latency_ms, "mode": mode} | result), flush=True)


if __name__ == "__main__":
    main()
