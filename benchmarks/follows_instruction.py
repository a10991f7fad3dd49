"""Measure whether a policy lifts the object that the instruction names. Each scene runs once per object.

Usage: python benchmarks/follows_instruction.py CKPT [SCENES [SEED]]
"""

import sys

import acot
from acot.control.loop import create_control_loop, run_loops
from acot.envs.pick import PickEnv
from acot.envs.protocol import SceneSplit
from acot.evaluation.intervals import compute_wilson_interval


def main(checkpoint: str, scene_count: int = 100, seed: int = 0) -> None:
    policy = acot.load(checkpoint)
    rollout_count = success_count = wrong_object_count = solved_scene_count = 0
    for index in range(scene_count):
        scene_seed = (SceneSplit.EVALUATION, seed, index)
        envs = [PickEnv(scene_seed, f"pick the {target.name}") for target in PickEnv(scene_seed, "").objects]
        loops = [create_control_loop(env, seed=scene_seed, max_steps=env.max_steps) for env in envs]
        successes = [rollout.success for rollout in run_loops(loops, policy.plan_batch)]
        rollout_count += len(envs)
        success_count += sum(successes)
        solved_scene_count += all(successes)
        wrong_object_count += sum(
            any(lifted != env.target for lifted in env.find_lifted_objects()) for env in envs
        )
    low, high = compute_wilson_interval(solved_scene_count, scene_count)
    print(
        f"Lifted the named object in {success_count} of {rollout_count} rollouts, "
        f"and ended holding a wrong object in {wrong_object_count}.\n"
        f"Succeeded for every object in {solved_scene_count} of {scene_count} scenes "
        f"(95% interval {low:.1%} to {high:.1%})."
    )


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
