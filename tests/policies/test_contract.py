"""The `Policy` contract, for every kind of implementation."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import acot
from acot.compatibility.signature import get_signature
from acot.envs.pick import PickEnv, PickExpert
from acot.monitoring.monitor import MONITOR_SAMPLE_COUNT
from acot.types import Observation, Plan, PolicyMetadata, Request, ensure_policy
from tests.serving.peers import make_embodiment, make_image, run_server, run_stock_server

STORED_DIRECTORY = Path(__file__).parents[1] / "stored/v3"
INSTRUCTION = "pick the cube"
CHECKPOINT_KINDS = ("torch", "onnx", "remote")


class DuckTypedPolicy:
    """A user's policy that does not inherit from `Policy`, and has an unrelated `metadata` attribute."""

    def __init__(self, embodiment):
        self.embodiment, self.metadata = embodiment, {"author": "user"}

    def plan_batch(self, requests):
        return [Plan(request.observation.state[None, None], np.arange(1)) for request in requests]


@pytest.fixture(scope="module")
def env():
    return PickEnv([0], "pick the blue doll")


@pytest.fixture(scope="module", params=[*CHECKPOINT_KINDS, "stock_server", "scripted", "duck_typed"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def policy(kind, env):
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).delenv("ACOT_API_KEY", raising=False)
        if kind == "scripted":
            yield PickExpert(env)
        elif kind == "duck_typed":
            yield ensure_policy(DuckTypedPolicy(env.embodiment))
        elif kind == "stock_server":
            url = stack.enter_context(run_stock_server(lambda request: {"actions": np.zeros((10, 7))}))
            yield acot.load(url, embodiment=env.embodiment)
        else:
            local = acot.load(STORED_DIRECTORY / ("export-onnx" if kind == "onnx" else "run"), device="cpu")
            yield acot.load(stack.enter_context(run_server(local)).url) if kind == "remote" else local


@pytest.fixture(scope="module")
def observation(policy, env):
    images = dict.fromkeys(policy.embodiment.cameras, make_image(0))
    statistics = get_signature(policy).state
    return Observation(images, np.array(statistics.mean) if statistics else env.state(), INSTRUCTION)


def test_policy_has_metadata(policy, kind):
    metadata = policy.metadata
    assert ensure_policy(policy) is policy
    assert get_signature(policy).embodiment.action_names == policy.embodiment.action_names
    if kind in ("scripted", "duck_typed"):
        assert metadata == PolicyMetadata()
        return
    assert metadata.location and metadata.checksum
    assert metadata.precision == ("float32" if kind in CHECKPOINT_KINDS else None)
    assert bool(metadata.flow_steps and metadata.image_size) == (kind in CHECKPOINT_KINDS)


def test_policy_returns_one_deterministic_plan_per_request(policy, observation):
    policy.check_instruction(INSTRUCTION)
    policy.warm_up(2, MONITOR_SAMPLE_COUNT)
    assert policy.plan_batch([]) == []
    _, plan = policy.plan_batch([Request(observation, seed=1), Request(observation, seed=2)])
    assert plan.actions.shape == (len(plan.action_steps), policy.embodiment.action_dim)
    np.testing.assert_allclose(policy.plan(observation, seed=2).actions, plan.actions, atol=1e-4)


def test_policy_creates_independent_monitors(policy, kind, observation):
    monitor = policy.monitor()
    assert (monitor is not None) == (kind in CHECKPOINT_KINDS)
    if monitor:
        assert monitor is not policy.monitor()
        assert monitor.conditions.checksum == policy.metadata.checksum
        assert monitor.assess(0, policy.plan(observation, samples=MONITOR_SAMPLE_COUNT)).score > 0


def test_policy_close_is_idempotent(policy):
    policy.close()
    policy.close()


def test_ensure_policy_delegates_optional_methods():
    user_policy, calls = DuckTypedPolicy(make_embodiment()), []
    user_policy.monitor = lambda: "monitor"
    user_policy.warm_up = lambda *arguments: calls.append(arguments)
    policy = ensure_policy(user_policy)
    policy.warm_up(2, 3)
    assert (policy.monitor(), calls) == ("monitor", [(2, 3)])


def test_types_module_imports_no_higher_layer():
    program = (
        "import sys, acot.types; sys.exit(bool({'acot.compatibility', 'acot.monitoring'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
