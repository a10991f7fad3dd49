import numpy as np
import pytest

from acot.control.guards import UnsafeMotionError
from acot.control.loop import create_control_loop, run_loops
from acot.envs.piper import EMBODIMENT, FPS, HOME, LIMITS
from acot.types import Plan


class FakeEnv:
    embodiment, limits, instruction = EMBODIMENT, LIMITS, "wave"

    def __init__(self, start_pose=HOME):
        self.commands, self.hold_count, self.image_read_count = [start_pose], 0, 0

    def state(self):
        return self.commands[-1]

    def images(self):
        self.image_read_count += 1
        return {}

    def step(self, command):
        self.commands.append(command)

    def hold(self):
        self.hold_count += 1

    def has_succeeded(self):
        return False


def run_envs(envs, make_chunk, max_steps=20):
    loops = [create_control_loop(env, seed=[0], max_steps=max_steps) for env in envs]
    return run_loops(loops, lambda requests: [Plan(make_chunk()[None], np.arange(10)) for _ in requests])


@pytest.mark.parametrize("seed", range(20))
def test_loop_keeps_random_plans_within_limits(seed):
    rng, env = np.random.default_rng(seed), FakeEnv()
    run_envs([env], lambda: rng.standard_cauchy((10, 7)) * 10.0 ** rng.integers(-3, 30), max_steps=100)
    commands = np.array(env.commands)
    assert ((commands >= LIMITS.low) & (commands <= LIMITS.high)).all()
    assert (np.abs(np.diff(commands, axis=0)) <= LIMITS.speed / FPS + 1e-12).all()


def test_loop_executes_half_of_each_chunk_unchanged():
    env, chunk = FakeEnv(), HOME - np.arange(10)[:, None] * 0.001
    (result,) = run_envs([env], lambda: chunk, max_steps=10)
    np.testing.assert_array_equal(env.commands[1:], [*chunk[:5], *chunk[:5]])
    assert (env.image_read_count, env.hold_count) == (2, 1)
    assert result.guard_events == {"range": 0, "speed": 0, "workspace": 0}


def test_loop_limits_speed_of_arm_outside_range():
    env = FakeEnv(np.array([3.1, *HOME[1:]]))
    run_envs([env], lambda: np.tile(HOME, (10, 1)), max_steps=1)
    assert env.commands[1][0] == pytest.approx(2.8)


@pytest.mark.parametrize(
    "chunk", [np.full((10, 7), np.nan), np.vstack([np.zeros((9, 7)), np.full(7, np.inf)]), np.zeros((10, 6))]
)
def test_loop_holds_every_arm_on_invalid_plan(chunk):
    envs = [FakeEnv(), FakeEnv()]
    with pytest.raises(UnsafeMotionError):
        run_envs(envs, lambda: chunk)
    assert [(len(env.commands), env.hold_count) for env in envs] == [(1, 1), (1, 1)]


def test_loop_holds_arm_on_interrupt_during_planning():
    def raise_interrupt():
        raise KeyboardInterrupt

    env = FakeEnv()
    with pytest.raises(KeyboardInterrupt):
        run_envs([env], raise_interrupt)
    assert env.hold_count == 1
