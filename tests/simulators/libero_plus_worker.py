"""Runs in LIBERO-Plus's environment. Compares the adapter with the upstream loop, and prints JSON."""

import json
from collections import Counter
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from acot.envs.libero_plus.noise import add_noise
from acot.envs.libero_plus.suite import WRAPPER_MODULE, LiberoPlusSuite
from acot.envs.protocol import Scene, SceneSplit

MILK_TASK = "pick_up_the_milk_and_place_it_in_the_basket"
ACTIONS = [[0, 0, 0, 0, 0, 0, -1]] * 10 + [[0.5, -0.3, -0.6, 0.1, 0, -0.2, 1]] * 3


def find_task(suite, category, prefix):
    tasks = [
        task for task in suite.tasks if task.groups["category"] == category and not task.unavailable_reason
    ]
    return next(task.name for task in tasks if task.name.startswith(prefix))


def start_episode(suite, task, seed=0):
    return suite.start_episode(Scene(task, (SceneSplit.EVALUATION, seed, 0)))


def compare_rollout(suite, wrapper, task):
    """The end-effector position error and the differing pixel counts, relative to the upstream loop."""
    env, spec = start_episode(suite, task), suite.specs[task]
    for action in ACTIONS[10:]:
        env.step(np.array(action))
    position, images = env.state()[:3], env.images()
    upstream_env = wrapper.OffScreenRenderEnv(
        bddl_file_name=spec.bddl_path, camera_heights=256, camera_widths=256
    )
    upstream_env.seed(7)
    upstream_env.reset()
    upstream_env.set_init_state(spec.load_initial_states()[0])
    observation = [upstream_env.step(action)[0] for action in ACTIONS][-1]
    upstream_env.close()
    return [
        float(np.abs(position - observation["robot0_eef_pos"]).max()),
        int((images["image"] != observation["agentview_image"][::-1, ::-1]).sum()),
        int((images["wrist_image"] != observation["robot0_eye_in_hand_image"][::-1, ::-1]).sum()),
    ]


def compare_noise(wrapper, image, level):
    """Differing pixel counts, relative to upstream `step` with the same seed and to the clean image."""
    fake_env = SimpleNamespace(step=lambda action: [{"agentview_image": image.copy()}])
    np.random.seed(np.random.SeedSequence([level]).generate_state(4))
    with patch.dict(vars(np), fromstring=np.frombuffer, float_=np.float64):
        (expected,) = wrapper.ControlEnv.step(SimpleNamespace(env=fake_env, noise=level), None)
    actual = add_noise(wrapper, image, level, [level])
    return [int((actual != expected["agentview_image"]).sum()), int((actual != image).sum())]


def main():
    suite, wrapper = LiberoPlusSuite("libero_plus"), import_module(WRAPPER_MODULE)
    results = {"categories": Counter(task.groups["category"] for task in suite.tasks)}
    results["instructions"] = [
        suite.specs[find_task(suite, category, MILK_TASK)].instruction
        for category in ("Robot Initial States", "Language Instructions")
    ]
    results["rollout_errors"] = [
        compare_rollout(suite, wrapper, find_task(suite, category, name))
        for category, name in [
            ("Camera Viewpoints", MILK_TASK),
            ("Robot Initial States", MILK_TASK),
            ("Objects Layout", "put_the_bowl_on_the_plate_moved_level"),
        ]
    ]
    fog_task = f"{MILK_TASK}_view_0_0_100_0_0_initstate_0_noise_34"
    env = start_episode(suite, fog_task)
    clean = {name: camera.render_image().copy() for name, camera in env.simulation.cameras.items()}
    initial, repeated = env.images(), env.images()
    env.step_count += 1  # The same frame, at a later step
    later, reseeded = env.images(), start_episode(suite, fog_task, seed=1).images()
    results["is_front_image_equal"] = [
        bool((initial["image"] == images["image"]).all()) for images in (repeated, later, reseeded)
    ]
    results["is_noise_free"] = {
        name: bool((initial[name][::-1, ::-1] == clean[name]).all()) for name in clean
    }
    results["noise"] = [compare_noise(wrapper, clean["image"], level) for level in (1, 10, 11, 23, 40, 47)]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
