"""Run a policy in your own control loop.

Usage: python examples/control_loop.py CHECKPOINT [EPISODES], such as runs/demo after `acot demo`.
"""

import sys

import acot
from acot.envs.pick import PickEnv

episode_count = int(sys.argv[2]) if len(sys.argv) > 2 else 3
success_count = 0
policy = acot.load(sys.argv[1])

for episode_index in range(episode_count):
    robot = PickEnv([episode_index], "pick the blue doll")  # Replace it with your robot or simulator.
    # With `arm`, actions pass its range, speed and workspace limits. On hardware, add real_time=True.
    controller = acot.Controller(policy, arm=robot, seed=episode_index)
    for _ in range(robot.max_steps):
        images = robot.images() if controller.needs_images else {}  # Rendering is the slowest part.
        observation = acot.Observation(images, robot.state(), robot.instruction)
        robot.step(controller.select_action(observation))
        if robot.has_succeeded():
            success_count += 1
            break

print(f"{success_count} of {episode_count} episodes succeeded")
