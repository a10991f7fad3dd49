"""acot run through the drivers, against a stock openpi server."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from acot.config import DatasetConfig
from acot.control.clock import RealClock
from acot.control.planner import SimulatedPlanner
from acot.data.dataset import open_dataset
from acot.envs.piper import HOME, SimulatedPiper
from tests.robots.fakes import FakePiper
from tests.serving.peers import run_stock_server

DECLARED_METADATA = 'fps = 10\ndata_fps = 10\ndata_action_type = "position"\n'
PIPER_SETTINGS = f'{DECLARED_METADATA}data_joint_unit = "rad"\ndata_gripper_unit = "m"'
SO101_SETTINGS = f'{DECLARED_METADATA}data_joint_unit = "deg"\ndata_gripper_unit = "percent"'


@pytest.fixture
def run_with_server(cli, monkeypatch):
    """A loopback server answers with `handler`. Each plan takes 0.1 s of simulated time."""
    monkeypatch.delenv("ACOT_API_KEY", raising=False)
    with ExitStack() as stack:

        def create_planner(load):
            planner = SimulatedPlanner(policy := load(), RealClock(), lambda: 0.1)
            planner.close = policy.close
            return planner

        def run_command(robot, handler, *options):
            url = stack.enter_context(run_stock_server(handler))
            arguments = ("--robot", robot, "--checkpoint", url, "--task", "turn", "--max-seconds", 2)
            return cli("run", *arguments, "--yes", *options)

        monkeypatch.setattr("acot.control.planner.ProcessPlanner", create_planner)
        yield run_command


def create_ramp_handler(per_step):
    """Without cameras, a request has LIBERO's keys."""
    offsets = np.outer(np.arange(1, 11), per_step)
    return lambda request: {"actions": request.get("state", request.get("observation/state")) + offsets}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", 'data_fps = HZ, data_joint_unit = "deg", data_action_type = "position", data_gripper_unit'),
        (SO101_SETTINGS.replace("data_fps = 10", "data_fps = 50"), "10 Hz, not 50 Hz"),
        (SO101_SETTINGS.replace('"percent"', '"fraction"'), "gripper.pos is in percent, not fraction"),
    ],
)
def test_run_requires_matching_metadata_for_stock_server(settings, expected, so101, run_with_server):
    so101.create_profile(settings)
    result = run_with_server("so101", create_ramp_handler([1, 0, 0, 0, 0, 0]))
    assert expected in result.err and not any(so101.follower.get_power_states())


def test_run_homes_so101_and_follows_server(so101, run_with_server):
    so101.create_profile(SO101_SETTINGS, camera="observation.images.front")
    result = run_with_server("so101", create_ramp_handler([1, 0, 0, 0, 0, 0]), "--json")
    episode = open_dataset(Path(result.json()["episode"]), DatasetConfig(keep_failed=True)).read_episode(0)
    assert (result.code, all(so101.follower.get_power_states())) == (0, True)
    assert np.allclose(episode.action[:, 0], np.arange(1, len(episode) + 1), atol=0.2) and len(episode) > 15
    assert abs(so101.follower.get_ticks()[1] - 732) <= 1  # -90 percent in the tick range 612 to 3012


def test_run_holds_both_pipers_and_saves_trials_after_server_error(create_piper_profile, run_with_server):
    fakes = [FakePiper(SimulatedPiper(initial_pose=np.radians([0, 18, -21, 0, 14, 0, 4]))) for _ in range(2)]
    create_piper_profile(*fakes, settings=PIPER_SETTINGS, camera_views={"top_head": "front"})
    handler, remaining_responses = (
        create_ramp_handler((np.eye(14)[0] - np.eye(14)[7]) * 0.02),
        iter(range(14)),
    )
    result = run_with_server(
        "agilex",
        lambda request: handler(request) if next(remaining_responses, None) is not None else "Lost",
        "--trials",
        3,
    )
    assert (
        result.code == 1
        and "Trial 2: stopped by an error" in result.out
        and "park --robot agilex" in result.out
    )
    dataset = open_dataset(Path("runs/agilex"))  # One has no label, and an error stopped the other.
    assert (len(dataset), dataset.failed_names) == (0, ["episode_00000.h5", "episode_00001.h5"])
    left, right = (fake.sim.state()[0] for fake in fakes)
    assert left > 0.1 and right == pytest.approx(-left, abs=0.01) and all(fakes[0].powered + fakes[1].powered)


@pytest.mark.parametrize("action", [[0.001] * 7, [0.3, -0.5, 0.1, 0, 0, 0, -0.1]], ids=["radians", "scaled"])
@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_run_rejects_delta_actions_from_server(action, options, create_piper_profile, run_with_server):
    create_piper_profile(fake := FakePiper(), settings=PIPER_SETTINGS, camera_views={"top_head": "front"})
    result = run_with_server("agilex", lambda _: {"actions": np.tile(action, (10, 1))}, "--json", *options)
    assert (result.code, result.json()["steps"]) == (1, 0) and "absolute positions" in result.err
    pose = HOME[:6] if options else np.radians([0, 18, -21, 0, 14, 0])
    assert np.allclose(fake.sim.state()[:6], pose, atol=0.03)
