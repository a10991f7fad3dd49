import json
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import acot
from acot.data.dataset import open_dataset
from acot.envs.gym import suite as gym_suite
from acot.envs.gym.spaces import ActionLayout, ObservationLayout
from acot.envs.options import format_suite_options, parse_suite_options
from acot.envs.pool import PoolConfig, SimulatorPool
from acot.envs.protocol import Scene, SceneSplit
from acot.envs.record import record_demonstrations
from acot.errors import AcotError
from acot.evaluation.config import SuiteEvaluationConfig
from acot.evaluation.runner import evaluate_suite

MODULE = "tests.envs.fake_gym"
SLIDER_SUITE, UNLIMITED_SUITE = f"gym:{MODULE}:fake/Slider-v0", f"gym:{MODULE}:fake/Unlimited-v0"
IMAGE_SPACE = spaces.Box(0, 255, (16, 24, 3), np.uint8)


def build_pool_config(expert="move_right", **options):
    options = {"instruction": "slide right", "expert": expert and f"{MODULE}:{expert}"} | options
    return PoolConfig(workers=0, suite_options=options)


def evaluate_expert(suite=SLIDER_SUITE, **options):
    return evaluate_suite(None, SuiteEvaluationConfig(suite, episodes=2, pool=build_pool_config(**options)))


@pytest.fixture(autouse=True)
def restore_renderer(monkeypatch):
    """A suite in this process sets MUJOCO_GL, which would apply to other tests' import of MuJoCo."""
    monkeypatch.setenv("MUJOCO_GL", "")


@pytest.fixture
def working_module(cli):
    """The module `slider` exists only in the working directory."""
    shutil.copy(Path(__file__).with_name("fake_gym.py"), "slider.py")
    return "--suite", "gym:slider:fake/Slider-v0", "--instruction", "slide right"


def test_record_gym_runs_module_of_working_directory_in_workers(cli, working_module):
    arguments = "--expert", "slider:move_right", "--out", "data", "--episodes", 3, "--workers", 2, "--json"
    result = cli("data", "record", *working_module, *arguments)
    assert result.json()["episodes"] == 3
    dataset = open_dataset(Path("data"))
    assert (dataset.embodiment.cameras, dataset.embodiment.fps) == (("top",), 20)
    episodes = [dataset.read_episode(index) for index in range(3)]
    assert len({episode.fingerprint for episode in episodes}) == 3
    for episode in episodes:
        assert episode.action.tolist() == [[1]] * 3 and episode.instructions[0] == "slide right"
        np.testing.assert_allclose(np.diff(episode.state[:, 0]), 1, atol=1e-6)
    assert [image.tolist() for image in dataset.iter_frames(0, "top")] == [
        np.full((16, 24, 3), step).tolist() for step in range(3)
    ]


def test_eval_gym_writes_videos_resumes_and_replays(cli, working_module):
    command = "eval", "expert", *working_module, "--expert", "slider:hold_position", "--workers", 1, "--json"
    command += "--episodes", 2, "--suite-option", "max_episode_steps=4"
    report = cli(*command).json()
    directory = Path("runs/eval/gym-slider-fake-Slider-v0-001")
    assert (report["successes"], len(report["videos"]), report["protocol"]["max_steps"]) == (0, 2, 4)
    log = directory / "outcomes.jsonl"
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join(lines[:-1]))
    changed = cli(*command, "--out", directory, "--resume", "--suite-option", "success=truncated")
    assert "different protocol (suite_options" in changed.err
    assert cli(*command, "--out", directory, "--resume").code == 0
    assert log.read_text() == "".join(lines)
    assert cli(*shlex.split(report["replay_command"])[1:], "--out", "replay", "--videos", 0).code == 0
    assert json.loads(Path("replay/eval.json").read_text())["outcomes"] == [json.loads(lines[1])]


def test_evaluate_gym_clips_policy_actions_and_isolates_exceptions(tmp_path, monkeypatch):
    config = SuiteEvaluationConfig(SLIDER_SUITE, episodes=4, pool=build_pool_config(None))
    with SimulatorPool(config.suite, config.pool) as pool:

        class ConstantPolicy(acot.Policy):
            embodiment = pool.metadata.embodiment

            def plan_batch(self, requests):
                return [acot.Plan(np.full((1, 4, 1), 7.0), np.arange(4)) for _ in requests]

    monkeypatch.chdir(tmp_path)
    outcomes = evaluate_suite(ConstantPolicy(), config).outcomes
    assert [(outcome["success"], outcome["guard_events"]["range"]) for outcome in outcomes] == [(True, 3)] * 4
    Path("raise").touch()
    result = evaluate_suite(ConstantPolicy(), config)
    assert len(result.errors) == 4 and "the solver diverged" in result.errors[0].error


@pytest.mark.parametrize(
    ("options", "success", "step_count"),
    [
        ({}, True, 3),
        ({"success_key": "success"}, True, 3),
        ({"success_key": "solved", "success": "solved"}, True, 3),
        ({"success_key": "solved", "success": "is_success"}, False, 6),
        ({"success": f"{MODULE}:is_past_two"}, True, 2),
        ({"expert": "hold_position"}, False, 6),
        ({"expert": "hold_position", "success": "truncated"}, True, 6),
        ({"ending": "terminated"}, False, 2),
        ({"ending": "terminated", "success": "terminated"}, True, 2),
        ({"ending": "terminated", "success": "truncated"}, False, 2),
        ({"ending": "truncated", "suite": UNLIMITED_SUITE}, False, 2),
        ({"fps": None, "render_fps": 5}, True, 3),
    ],
)
def test_gym_episode_ends_at_success_termination_or_truncation(options, success, step_count):
    outcomes = evaluate_expert(**options).outcomes
    assert [(outcome["success"], outcome["steps"]) for outcome in outcomes] == [(success, step_count)] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"success_key": "solved"}, r"'is_success' or 'success' \(its keys: solved\).*success=RULE"),
        ({"success": "solvd"}, "never had the key 'solvd'"),
        ({"fps": None}, "got None.*--suite-option render_fps=HZ"),
        ({"render_fps": "fast"}, "got 'fast'"),
        ({"suite": UNLIMITED_SUITE, "expert": "hold_position"}, "within 9 steps.*max_episode_steps=N"),
        ({"max_episode_steps": "many"}, "max_episode_steps"),
        ({"clip_actions": "no"}, "true or false, got 'no'"),
        ({"instruction": None}, "requires --instruction"),
        ({"expert": None}, "Pass --expert MODULE:FUNCTION"),
        ({"expert": "missing"}, "The expert '.*:missing' cannot be loaded"),
        ({"expert": "np"}, "must be a function"),
        ({"expert": "return_two_values"}, r"must return a finite action of Box.*array\(\[0., 0.\]\)"),
        ({"expert": "return_nan"}, r"got \[nan\]"),
        ({"expert": "read_missing_key"}, "raised KeyError: 'goal'.*fake_gym.py, line"),
        ({"exclude": "positon"}, "Did you mean 'position'"),
        ({"colour": "red"}, "cannot be created.*colour"),
        ({"suite": "gym"}, "gym:ID"),
        ({"suite": "gym:Absent-v0"}, "pass --suite gym:MODULE:Absent-v0"),
        ({"suite": "gym:absent_module:Slider-v0"}, "absent_module is neither installed"),
        ({"suite": "pick"}, "does not take --instruction"),
    ],
)
def test_gym_invalid_setup_names_cause_and_fix(options, message, monkeypatch):
    monkeypatch.setattr(gym_suite, "MAX_UNLIMITED_STEPS", 9)
    with pytest.raises(AcotError, match=message):
        evaluate_expert(**options)


@pytest.mark.parametrize(
    ("options", "camera", "state_names", "brightness"),
    [
        ({"observation": "state"}, "render", ("state_0",), [0, 1, 2]),
        ({"observation": "state", "render_mode": None}, "blank", ("state_0",), [0, 0, 0]),
        ({"observation": "image"}, "image", ("constant",), [0, 1, 2]),
        ({"exclude": "pixels"}, "render", ("state_0",), [0, 1, 2]),
    ],
)
def test_record_gym_always_has_camera_and_state(options, camera, state_names, brightness, tmp_path):
    record_demonstrations(SLIDER_SUITE, (), tmp_path, [0], 0, pool_config=build_pool_config(**options))
    dataset = open_dataset(tmp_path)
    assert (dataset.embodiment.cameras, dataset.embodiment.state_names) == ((camera,), state_names)
    assert [image.max() for image in dataset.iter_frames(0, camera)] == brightness


def test_record_rejects_directory_of_another_embodiment(tmp_path):
    record_demonstrations(SLIDER_SUITE, (), tmp_path, [0], 0, pool_config=build_pool_config())
    with pytest.raises(AcotError, match="was recorded with different settings"):
        record_demonstrations(
            SLIDER_SUITE, (), tmp_path, [1], 0, pool_config=build_pool_config(exclude=("pixels",))
        )
    assert len(open_dataset(tmp_path)) == 1


def test_evaluate_finds_environment_that_caller_registered():
    import_module(MODULE)
    options = {"instruction": "slide right", "expert": f"{MODULE}:move_right"}
    assert acot.evaluate("expert", "gym:fake/Slider-v0", episodes=1, suite_options=options).success_rate == 1


def test_gym_actions_are_unclipped_on_request_or_for_known_packages(monkeypatch):
    def read_upper_limit(**options):
        suite = gym_suite.GymSuite(SLIDER_SUITE, "usual", instruction="slide", **options)
        return suite.action_layout.limits.high.item()

    assert (read_upper_limit(), read_upper_limit(clip_actions=False)) == (1, np.inf)
    monkeypatch.setattr(gym_suite, "PACKAGES_WITH_WRONG_BOUNDS", {"tests"})
    assert (read_upper_limit(), read_upper_limit(clip_actions=True)) == (np.inf, 1)


def test_observation_layout_splits_nested_spaces():
    space = spaces.Dict(
        arm=spaces.Tuple([spaces.Box(-1, 1, (2, 1)), spaces.Discrete(2, start=5)]),
        board=spaces.Box(0, 9, (1, 2), np.uint8),
        left=spaces.Dict(rgb=IMAGE_SPACE),
        mission=spaces.Text(5),
        right=spaces.Dict(rgb=spaces.Box(0, 255, (16, 24, 4), np.uint8)),
        wrist=spaces.Dict({"ir/0": spaces.Box(0, 255, (16, 24), np.uint8)}),
        seed=0,
    )
    layout, observation = ObservationLayout(space, ()), space.sample()
    assert layout.state_names == ("arm.0_0", "arm.0_1", "arm.1_0", "arm.1_1", "board_0", "board_1")
    joints, mode = observation["arm"]
    expected_state = [*joints[:, 0], mode == 5, mode == 6, *observation["board"][0]]
    assert layout.extract_state(observation).tolist() == expected_state
    np.testing.assert_equal(
        layout.extract_images(observation),
        {
            "left.rgb": observation["left"]["rgb"],
            "right.rgb": observation["right"]["rgb"][..., :3],
            "ir.0": np.dstack([observation["wrist"]["ir/0"]] * 3),
        },
    )


def test_layouts_reject_unsupported_spaces():
    with pytest.raises(AcotError, match=r"4,096 values.*float32 \[64, 64\].*exclude=depth"):
        ObservationLayout(spaces.Dict(depth=spaces.Box(0, 1, (64, 64)), rgb=IMAGE_SPACE), ())
    with pytest.raises(AcotError, match="got Text"):
        ActionLayout(spaces.Text(5))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-np.inf, np.inf, (2, 3), float),
        spaces.Box(-0.1, 0.3, (), np.float32),
        spaces.Box(0, 9, (2,), np.int32),
        spaces.Discrete(4, start=-1),
        spaces.MultiDiscrete([[2, 3]], start=[[1, -1]]),
        spaces.Dict(arm=spaces.Box(-1, 1, (2,)), tool=spaces.Tuple([spaces.MultiBinary(2)])),
    ],
)
def test_action_layout_round_trips_and_decodes_into_space(space):
    layout, rng = ActionLayout(space), np.random.default_rng(0)
    space.seed(0)
    for _ in range(20):
        action = space.sample()
        np.testing.assert_equal(layout.unflatten_action(layout.flatten_action(action)), action)
        command = rng.normal(0, 5, len(layout.names)).clip(layout.limits.low, layout.limits.high)
        assert layout.unflatten_action(command) in space


def test_action_layout_rejects_invalid_discrete_action():
    for action in (-1, 0.5, 3):
        with pytest.raises(ValueError, match="is not in Discrete"):
            ActionLayout(spaces.Discrete(3)).flatten_action(action)


@pytest.mark.parametrize("seed", [0, 1, 2**70])
def test_reset_seeds_are_distinct_across_splits_and_episodes(seed):
    scenes = [Scene("", (split, seed, episode_id)) for split in SceneSplit for episode_id in range(100)]
    scenes += [Scene("", (SceneSplit.DEMONSTRATION, seed, 0, attempt)) for attempt in range(1, 20)]
    reset_seeds = list(map(gym_suite.compute_reset_seed, scenes))
    assert len(set(reset_seeds)) == len(scenes) and max(reset_seeds) < 2**31
    ranges = [value // gym_suite.SEEDS_PER_SPLIT for value in reset_seeds]
    pairs = set(zip(ranges, (scene.split for scene in scenes), strict=True))
    assert len(pairs) == len(set(ranges)) == len(SceneSplit)


def test_suite_options_parse_literals_and_round_trip():
    options = parse_suite_options(["a=False", "b=false", "c=[1, 2.5]", "d=rgb_array", "e='7'", "f=x=y z"])
    assert options == {"a": False, "b": False, "c": [1, 2.5], "d": "rgb_array", "e": "7", "f": "x=y z"}
    assert parse_suite_options(format_suite_options(options)[1::2]) == options
    for assignments, message in (["a"], "KEY=VALUE"), (["a=1", "a=2"], "set twice"):
        with pytest.raises(AcotError, match=message):
            parse_suite_options(assignments)
    with pytest.raises(AcotError, match="JSON values"):
        PoolConfig(suite_options={"a": object()})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise OSError('no license')", "'plugin:Suite' cannot be loaded: OSError: no license"),
        ("Suite = 3", "'plugin:Suite' must be a Suite class, got 3"),
    ],
)
def test_worker_names_broken_suite_plugin(cli, source, message):
    Path("plugin.py").write_text(source)
    result = cli("eval", "expert", "--suite", "plugin:Suite")
    assert result.code and message in result.err
