"""Measure policies that are trained on `pick` with joint velocities, and with end-effector deltas.

Usage: python -m benchmarks.action_spaces [--out runs/action_spaces] [--scenes 200]

Both datasets are derived from the demo's demonstrations, and trained with its settings. Each policy then runs
on unseen scenes in both loops of `acot run`: that of `--robot sim`, and that of a real arm, where each plan
arrives 200 ms late. Completed recordings and trainings in the output directory are reused.
"""

import argparse
import json
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np

import acot
from acot.action_space import ActionSpace
from acot.codec.action_converter import ActionConverter
from acot.codec.action_layout import build_policy_embodiment
from acot.control.clock import SimulatedClock
from acot.control.planner import SimulatedPlanner
from acot.data.episode_file import write_episode
from acot.demo import CONFIG_TEMPLATE
from acot.deployment.preflight import run_preflight
from acot.deployment.session import Session
from acot.deployment.sim import SimulatedArm, run_in_simulator
from acot.deployment.trials import DeploymentConfig
from acot.envs.pick import TASKS, PickEnv
from acot.envs.piper import EMBODIMENT, FPS, LIMITS
from acot.envs.protocol import SceneSplit
from acot.envs.record import get_episode_path, record_demonstrations
from acot.evaluation.intervals import compute_wilson_interval
from tests.control.fakes import ScriptedOperator

EPISODE_COUNT, STEP_COUNT, LATENCY_SECONDS = 1800, 3000, 0.2
OPENING = (0.0, float(LIMITS.high[-1]))
ACTION_SPACES = {
    "joint_velocity": ActionSpace(
        "joint_velocity", origin="state", joint_unit="rad", gripper=OPENING, state_gripper=(OPENING,)
    ),
    "end_effector_delta": ActionSpace(  # LIBERO's scales and gripper values
        "end_effector_delta",
        origin="state",
        frame="base",
        rotation="axis_angle",
        joint_unit="rad",
        length_unit="m",
        angle_unit="rad",
        scale=(0.05, 0.05, 0.05, 0.5, 0.5, 0.5),
        gripper=(1, -1),
        state="joint_position",
        state_gripper=(OPENING,),
    ),
}


def derive_dataset(source_directory, output_directory, space):
    """Write each demonstration with its joint commands expressed in `space`."""
    converter = ActionConverter(build_policy_embodiment(EMBODIMENT, LIMITS, space), EMBODIMENT, LIMITS)
    dataset = acot.open_dataset(source_directory)
    for index in range(len(dataset)):
        if (path := get_episode_path(output_directory, index)).exists():
            continue
        episode = dataset.read_episode(index)
        last_commands = [episode.state[0], *episode.action[:-1]]
        actions = np.array(list(map(converter.encode_action, episode.action, last_commands, episode.state)))
        images = {camera: dataset.iter_frames(index, camera) for camera in EMBODIMENT.cameras}
        write_episode(path, converter.embodiment, replace(episode, action=actions), images, success=True)


def run_simulator_trial(policy, task, seed, directory):
    # Rendering the video would take most of the time, and does not affect the trial.
    with patch("acot.deployment.sim.SimulationVideo"), patch("acot.deployment.sim.write_video"):
        trial = run_in_simulator(policy, task, seed, directory / "trial.h5")
    return trial.success, trial.guard_events


def run_arm_trial(policy, task, seed, directory):
    """The simulated arm as a real one: time advances during planning, and all hardware guards apply."""
    env, clock = PickEnv((SceneSplit.EVALUATION, seed, 0), task), SimulatedClock()
    arm, operator = SimulatedArm(env), ScriptedOperator(clock)
    arm.home = env.state()
    operator.poll_command = lambda: "success" if env.has_succeeded() else None
    config = DeploymentConfig(task, directory, max_seconds=env.max_steps / FPS, seed=seed)
    preflight = run_preflight(arm, SimulatedPlanner(policy, clock, lambda: LATENCY_SECONDS), config, clock)
    result = Session(preflight, config, operator, prompt_for_label=False).run(0)
    (trial,) = result.trials
    return trial.success, trial.guard_events | {"error": int(bool(result.error))}


def measure_success(policy, run_trial, seeds):
    success_count, guard_events = 0, Counter()
    for seed in seeds:
        with tempfile.TemporaryDirectory() as directory:
            success, events = run_trial(policy, TASKS[seed % len(TASKS)], seed, Path(directory))
        success_count += bool(success)
        guard_events += Counter(events)
    interval = np.round(compute_wilson_interval(success_count, len(seeds)), 3).tolist()
    return {"successes": success_count, "scenes": len(seeds), "interval": interval, "events": guard_events}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/action_spaces"))
    parser.add_argument("--scenes", type=int, default=200)
    parser.add_argument("--types", nargs="+", choices=ACTION_SPACES, default=list(ACTION_SPACES))
    options = parser.parse_args()

    (source_directory := options.out / "demonstrations").mkdir(parents=True, exist_ok=True)
    indices = [
        index for index in range(EPISODE_COUNT) if not get_episode_path(source_directory, index).exists()
    ]
    record_demonstrations("pick", (), source_directory, indices, 0)
    for name in options.types:
        (data_directory := options.out / name / "data").mkdir(parents=True, exist_ok=True)
        derive_dataset(source_directory, data_directory, ACTION_SPACES[name])
        config_file = data_directory.with_name("config.toml")
        config_file.write_text(CONFIG_TEMPLATE.format(header="", episodes=EPISODE_COUNT, steps=STEP_COUNT))
        policy = acot.load(acot.train(config_file, resume=True).checkpoint, real_time=False)
        for loop, run_trial in (("sim", run_simulator_trial), ("arm", run_arm_trial)):
            metrics = measure_success(policy, run_trial, range(options.scenes))
            print(json.dumps({"type": name, "loop": loop} | metrics), flush=True)


if __name__ == "__main__":
    main()
