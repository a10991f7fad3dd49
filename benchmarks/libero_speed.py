"""Compare the steps per second of `acot eval` on LIBERO with a loop that renders both cameras at every step.

Usage: python benchmarks/libero_speed.py [--steps 100] [--episodes 1]

Both run the first task of each suite with the same actions, and replan every fifth step. The time includes
loading, resets and settling steps, but not imports. It fails unless both produce identical observations.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from unittest.mock import patch

import numpy as np

from acot.envs.libero import LiberoSuite, suite
from acot.envs.libero.suite import TaskSpec
from acot.envs.pool import PoolConfig
from acot.evaluation.config import SuiteEvaluationConfig
from acot.evaluation.runner import evaluate_suite
from acot.types import Observation, Plan, Policy, Request

REPLAN_INTERVAL = 5
IMAGE_KEYS = {"image": "agentview_image", "wrist_image": "robot0_eye_in_hand_image"}


class RandomReachPolicy(Policy):
    """Moves randomly down toward the objects, and records its observations."""

    embodiment = LiberoSuite.embodiment

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.observations: list[Observation] = []

    def plan_batch(self, requests: Sequence[Request]) -> list[Plan]:
        self.observations += [request.observation for request in requests]
        return [Plan(self._sample_chunk()[None], np.arange(10)) for _ in requests]

    def _sample_chunk(self) -> np.ndarray:
        direction = self.rng.normal([0.2, 0, -0.3, 0, 0, 0, 0], [0.5, 0.5, 0.3, 0.1, 0.1, 0.2, 1])
        return np.clip(direction + self.rng.normal(0, 0.05, (10, 7)), -1, 1).astype(np.float32)


def run_baseline_loop(spec: TaskSpec, policy: Policy, episode_count: int, max_steps: int) -> list[np.ndarray]:
    """Run the standard protocol through LIBERO's own API. Return each episode's final simulator state."""
    from libero.libero.envs import OffScreenRenderEnv
    from robosuite.utils.transform_utils import quat2axisangle

    env = OffScreenRenderEnv(bddl_file_name=spec.bddl_path, camera_heights=256, camera_widths=256)
    env.seed(7)
    final_states = []
    for initial_state in spec.load_initial_states()[:episode_count]:
        env.reset()
        env.set_init_state(initial_state)
        for _ in range(10):
            raw_observation = env.step([0.0] * 6 + [-1.0])[0]
        for step in range(max_steps):
            if step % REPLAN_INTERVAL == 0:
                rotation = quat2axisangle(raw_observation["robot0_eef_quat"].copy())
                observation = Observation(
                    {name: np.rot90(raw_observation[key], 2) for name, key in IMAGE_KEYS.items()},
                    np.concatenate(
                        [raw_observation["robot0_eef_pos"], rotation, raw_observation["robot0_gripper_qpos"]]
                    ),
                    spec.instruction,
                )
                chunk = policy.plan(observation).actions
            raw_observation, _, has_succeeded, _ = env.step(chunk[step % REPLAN_INTERVAL].tolist())
            if has_succeeded:
                break
        final_states.append(env.get_sim_state())
    env.close()
    return final_states


def is_same_observation(actual: Observation, expected: Observation) -> bool:
    return (
        actual.instruction == expected.instruction
        and np.array_equal(actual.state, expected.state)
        and all(np.array_equal(actual.images[name], image) for name, image in expected.images.items())
    )


def time_call(function: Callable[..., object], *arguments: object) -> tuple[float, float]:
    """Return the wall-clock seconds and the CPU seconds."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    function(*arguments)
    return time.perf_counter() - wall_start, time.process_time() - cpu_start


def compare_suite(name: str, episode_count: int, max_steps: int) -> dict[str, object]:
    task, spec = next(iter(LiberoSuite(name).specs.items()))
    baseline_policy, acot_policy = RandomReachPolicy(), RandomReachPolicy()
    baseline_wall, baseline_cpu = time_call(
        run_baseline_loop, spec, baseline_policy, episode_count, max_steps
    )
    pool = PoolConfig(workers=0)  # In this process, so that the simulator's CPU time is counted
    config = SuiteEvaluationConfig(name, tasks=[task], episodes=episode_count, fail_fast=True, pool=pool)
    with patch.dict(suite.DEFAULT_MAX_STEPS, {name: max_steps}):
        acot_wall, acot_cpu = time_call(evaluate_suite, acot_policy, config)
    actual, expected = acot_policy.observations, baseline_policy.observations
    if len(actual) != len(expected) or not all(map(is_same_observation, actual, expected)):
        raise SystemExit(f"{name}: the observations differ from those of the baseline loop.")
    return {
        "suite": name,
        "identical_observations": len(actual),
        "baseline_steps_per_second": round(episode_count * max_steps / baseline_wall, 1),
        "acot_steps_per_second": round(episode_count * max_steps / acot_wall, 1),
        "ratio": round(baseline_wall / acot_wall, 2),
        "cpu_ratio": round(baseline_cpu / acot_cpu, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--episodes", type=int, default=1)
    parser.add_argument("--suites", nargs="+", default=list(suite.DEFAULT_MAX_STEPS))
    options = parser.parse_args()
    spec = next(iter(LiberoSuite(options.suites[0]).specs.values()))
    run_baseline_loop(spec, RandomReachPolicy(), 1, 1)  # Warm-up: compiles the controller and the shaders
    for name in options.suites:
        print(json.dumps(compare_suite(name, options.episodes, options.steps)), flush=True)


if __name__ == "__main__":
    main()
