"""Synthetic embodiments, episodes and plans with known ground truth."""

from dataclasses import replace

import numpy as np

from acot.control.chunk_executor import get_replan_interval
from acot.data.episode_file import write_episode
from acot.envs.piper import ACTIONS, HOME
from acot.monitoring.monitor import Monitor
from acot.types import Dimension, Embodiment, Episode, Plan
from acot.viz.episode_trace import build_trace

ACTION_STD = 0.1


def make_embodiment(actions, cameras=(), fps=10, name=""):
    """The state has one dimension per action dimension."""
    actions = tuple(replace(action, state_index=index) for index, action in enumerate(actions))
    return Embodiment(name, tuple(action.name for action in actions), actions, tuple(cameras), fps)


def make_joint_embodiment(action_dim, **options):
    return make_embodiment(
        [Dimension(f"joint_{index}", "rad", "position") for index in range(action_dim)], **options
    )


def make_piper_embodiment(arm_count, **options):
    prefixes = ("left_", "right_") if arm_count == 2 else ("",)
    return make_embodiment(
        [replace(action, name=prefix + action.name) for prefix in prefixes for action in ACTIONS],
        name="piper",
        **options,
    )


def make_episode(action, state=None, instructions="wave", name="episode_0.h5"):
    action = np.asarray(action, np.float32)
    frame_instructions = [instructions] * len(action) if isinstance(instructions, str) else instructions
    return Episode(
        name, action if state is None else np.asarray(state, np.float32), action, frame_instructions
    )


def make_sine_episode(embodiment, frame_count, **options):
    """Smooth motion about the Piper's home pose. The state lags by two frames."""
    rng, action_dim = np.random.default_rng(0), embodiment.action_dim
    waves = np.sin(
        np.arange(-2, frame_count)[:, None] / rng.uniform(8, 30, action_dim) + rng.uniform(0, 6, action_dim)
    )
    motion = np.resize(HOME, action_dim) + waves * np.resize(
        [0.5, 0.3, 0.3, 0.2, 0.05, 0.4, 0.02], action_dim
    )
    return make_episode(motion[2:], motion[:-2], **options)


def make_plans(episode, *, horizon=10, stride=2, ear=True, sample_count=8, noise=0.0, replan_interval=None):
    """The episode's future actions, plus noise that grows with the timestep."""
    rng, frame_count = np.random.default_rng(1), len(episode)

    def sample_future(frame, steps):
        future_actions = episode.action[np.minimum(frame + steps, frame_count - 1)]
        drift = rng.normal(0, noise, (sample_count, *future_actions.shape)).cumsum(1) * episode.action.std(0)
        return (future_actions + drift).astype(np.float32), steps

    return {
        frame: Plan(
            *sample_future(frame, np.arange(horizon)),
            *(sample_future(frame, stride * np.arange(15)) if ear else ()),
        )
        for frame in range(0, frame_count, replan_interval or get_replan_interval(horizon))
    }


def make_trace(embodiment, episode, plans, threshold=None, is_recorded=False):
    monitor = Monitor(np.full(embodiment.action_dim, ACTION_STD), threshold)
    return build_trace(
        embodiment, episode, plans, monitor, is_recorded=is_recorded, caption=f"{episode.name}: synthetic."
    )


def execute_with_delay(episode, plans, delay):
    """Replace the actions with those of the plans. Each becomes active `delay` steps after its frame."""
    action = episode.action.copy()
    for frame, plan in plans.items():
        start = frame + (delay if frame else 0)
        action[start : frame + len(plan.actions)] = plan.actions[start - frame : len(action) - frame]
    return replace(episode, action=action)


def get_frame_color(frame, camera):
    """A color that encodes the frame and the camera."""
    return 20 + 24 * (frame % 10), 20 + 24 * (frame // 10 % 10), 30 + 60 * camera


def fill_buffer(buffer, embodiment):
    """Fill a VideoBuffer or a KeyframeBuffer with solid-color images of several shapes."""
    shapes = [(48, 64), (64, 64), (45, 81), (64, 36)]
    for frame in sorted(buffer.frames):
        images = {
            name: np.full((*shapes[camera], 3), get_frame_color(frame, camera), np.uint8)
            for camera, name in enumerate(embodiment.cameras)
        }
        buffer.add(frame, images)
    return buffer


def write_dataset(directory, names, instruction="wave", nan_frame=None):
    """Episode i has 20 + i frames. The first episode has a NaN action at `nan_frame`."""
    embodiment = make_piper_embodiment(1, cameras="a")
    for index, name in enumerate(names):
        episode = make_sine_episode(embodiment, 20 + index, instructions=f"{instruction} {index}")
        episode = replace(episode, state=episode.state + index / 100, action=episode.action + index / 100)
        if index == 0 and nan_frame is not None:
            episode.action[nan_frame, 0] = np.nan
        images = np.random.default_rng(index).integers(0, 256, (len(episode), 8, 8, 3), np.uint8)
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        write_episode(directory / name, embodiment, episode, {"a": images})
    return directory
