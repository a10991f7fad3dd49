"""External suites, with a fake simulator. The fixture `subprocess_workers` runs it in real processes."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
import venv
from dataclasses import replace
from pathlib import Path

import av
import msgpack
import numpy as np
import psutil
import pytest

import acot
from acot.data.formats.hdf5_files import open_file
from acot.envs import pool
from acot.envs.pool import PoolConfig
from acot.envs.record import record_demonstrations
from acot.envs.registry import SUITES
from acot.envs.worker import InProcessWorker, SubprocessWorker
from acot.evaluation.config import CalibrationConfig, SuiteEvaluationConfig
from acot.evaluation.monitor_calibration import calibrate_monitor
from acot.evaluation.runner import evaluate_suite
from acot.monitoring.monitor import Monitor
from acot.types import PolicyMetadata
from tests.evaluation.fake_suite import SLIDER
from tests.evaluation.test_built_in_suites import RandomWalkPolicy

TEST_DIRECTORY = Path(__file__).parent
PERSISTENT_COUNT = 99  # An occurrence count that no test exhausts
EVAL_COMMAND = ("eval", "run", "--suite", "fake", "--workers", 1, "--videos", 0)


class FakePolicy(acot.Policy):
    """Like a policy trained on a public dataset: different camera names, and no robot name."""

    embodiment = replace(SLIDER, robot="", cameras=("front", "image2"), fps=None)

    def __init__(self):
        self.metadata = PolicyMetadata("run", "first", "float32", 10)
        self.batches, self.after_plan = [], lambda request, actions: None

    def monitor(self, replan_every=None):
        return Monitor(np.ones(1))

    def plan_batch(self, requests):
        self.batches.append(requests)
        plans = []
        for request in requests:
            actions = np.random.default_rng(request.seed).normal(0.55, 0.8, (request.samples, 10, 1))
            self.after_plan(request, actions)
            plans.append(acot.Plan(actions, np.arange(10)))
        return plans

    def get_initial_states(self):
        states = [request.observation.state for batch in self.batches for request in batch]
        return sorted(int(start_id) for x, start_id in states if x == 0)


def configure_suite(**settings):
    Path("fake.json").write_text(json.dumps(settings))


def evaluate_in_workers(policy, workers, suite="fake", **options):
    config = SuiteEvaluationConfig(suite, fail_fast=True, pool=PoolConfig(workers), **options)
    return evaluate_suite(policy, config)


def read_outcomes(directory):
    return json.loads(Path(directory, "eval.json").read_text())["outcomes"]


def read_pids(event):
    return Path(f"{event}.pids").read_text().split()


@pytest.fixture(autouse=True)
def suite_plugin(monkeypatch, tmp_path):
    """Register the suite "fake" through the entry point of an external package."""
    metadata_directory = tmp_path / "site/fake_suite-1.0.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: fake-suite\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text("[acot.envs]\nfake = fake_suite:FakeSuite\n")
    monkeypatch.syspath_prepend(metadata_directory.parent)
    vars(SUITES).pop("_targets", None)
    yield
    vars(SUITES).pop("_targets", None)


@pytest.fixture(autouse=True)
def policy(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(TEST_DIRECTORY))
    monkeypatch.setattr(acot, "load", lambda *_, **__: fake_policy)
    monkeypatch.setattr(
        pool, "SubprocessWorker", lambda spec, replies, python: InProcessWorker(spec, replies)
    )
    monkeypatch.syspath_prepend(TEST_DIRECTORY)
    configure_suite()
    initial_children = set(psutil.Process().children())
    yield (fake_policy := FakePolicy())
    assert set(psutil.Process().children()) <= initial_children


class ShortTimeoutWorker(SubprocessWorker):
    """Times out quickly, but only after an injected hang, so that a slow machine causes no timeout."""

    def get_unresponsive_seconds(self):
        time_scale = 10**4 if Path(f"{self.process.pid}.hangs").exists() else 1
        return super().get_unresponsive_seconds() * time_scale


@pytest.fixture
def subprocess_workers(monkeypatch, policy):
    monkeypatch.setattr(pool, "SubprocessWorker", ShortTimeoutWorker)


@pytest.fixture
def baseline_outcomes(policy):
    """The outcomes without injected faults."""
    outcomes = evaluate_in_workers(FakePolicy(), 0).outcomes
    for log in Path().glob("*.pids"):
        log.unlink()
    assert 0 < sum(outcome["success"] for outcome in outcomes) < len(outcomes) == 10
    return outcomes


@pytest.mark.parametrize(("env_count", "workers"), [(1, 1), (5, 1), (2, 2)])
def test_evaluate_suite_outcomes_do_not_depend_on_batching(
    subprocess_workers, policy, baseline_outcomes, env_count, workers
):
    configure_suite(env_count=env_count)
    assert evaluate_in_workers(policy, workers).outcomes == baseline_outcomes
    assert policy.get_initial_states() == [0, 1, 2, 3, 100, 101, 200, 201, 202, 203]
    assert max(map(len, policy.batches)) <= env_count * workers and len(read_pids("start")) == workers
    plan_counts = [-(-outcome["steps"] // 3) for outcome in baseline_outcomes]  # replan_every is 3.
    assert sum(map(len, policy.batches)) == sum(plan_counts)


def test_actions_per_chunk_sets_replan_interval_and_is_stored(cli, policy):
    intervals = []
    policy.monitor = lambda replan_every=None: intervals.append(replan_every) or Monitor(np.ones(1))
    result = cli(*EVAL_COMMAND, "--actions-per-chunk", 7, "--out", "out", "--json").json()
    assert sum(map(len, policy.batches)) == sum(-(-outcome["steps"] // 7) for outcome in read_outcomes("out"))
    assert (result["actions_per_chunk"], result["full_protocol"], intervals) == (7, False, [7])
    assert "--actions-per-chunk 7" in result["replay_command"]
    assert "--actions-per-chunk (7, not the default)" in cli(*EVAL_COMMAND, "--out", "out", "--resume").err
    assert "at most 10" in cli(*EVAL_COMMAND, "--actions-per-chunk", 11).err


def test_pool_batches_requests_that_arrive_during_planning(subprocess_workers, policy):
    policy.after_plan = lambda request, actions: time.sleep(0.01)
    evaluate_in_workers(policy, 1)
    assert max(map(len, policy.batches)) > 1


def test_built_in_suite_batches_do_not_depend_on_worker_count(subprocess_workers, monkeypatch):
    monkeypatch.setattr(pool, "MAX_CONCURRENT_EPISODES", 2)

    def collect_batches(workers):
        policy = RandomWalkPolicy(1e-2)
        result = evaluate_in_workers(policy, workers, "pick", episodes=3, seed=2**70)
        return result, [
            [(request.seed, request.observation.state.tobytes()) for request in batch]
            for batch in policy.batches
        ]

    assert collect_batches(0) == collect_batches(2)


def test_eval_reports_conditions_groups_and_video(cli, policy, baseline_outcomes):
    run = cli(*EVAL_COMMAND[:-1], 1, "--out", "out", "--first-plans", 1, "--json")
    result = run.json()
    assert (run.code, result["full_protocol"], result["errors"]) == (0, True, [])
    assert (result["checkpoint"], result["precision"], result["flow_steps"]) == ("run", "float32", 10)
    assert result["versions"].keys() == {"acot", "mujoco"} and result["versions"]["mujoco"] == "3.3.7"
    assert (result["protocol"]["max_steps"], result["protocol"]["replan_every"]) == (12, 3)
    by_task = [
        [outcome["scores"]["progress"] for outcome in baseline_outcomes if outcome["task"] == f"Task_{index}"]
        for index in range(3)
    ]
    camera_group = result["groups"]["category"]["Camera Viewpoints"]
    assert camera_group["scores"]["progress"] == pytest.approx(
        np.mean([np.mean(task_scores) for task_scores in by_task[:2]])
    )
    assert (camera_group["episodes"], result["monitor"]["episodes"]) == (6, 10)
    images = policy.batches[0][0].observation.images
    assert {name: image[0, 0, 0] for name, image in images.items()} == {"front": 9, "image2": 200}
    assert result["videos"] == [f"out/episode_{result['failed_episodes'][0]:05d}.mp4"]
    with av.open(*result["videos"]) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    assert len(frames) == 4 and frames[0][200, [160, 480], 0] == pytest.approx([9, 200], abs=4)


def test_eval_marks_unavailable_tasks_as_partial_protocol(subprocess_workers, cli):
    configure_suite(unavailable=True, failing_expert=True)
    text = cli("eval", "expert", "--suite", "fake", "--step-limits", "authors", "--out", "out").out
    assert "not the full protocol: 2 of 3 tasks are unavailable" in text and "1 skipped: no lamp" in text
    assert "The step limits are the ACoT-VLA authors'" in text
    assert (
        all(fragment in text for fragment in ("Viewpoints*", "not run", "Partial")) and "Average" not in text
    )
    assert [outcome["steps"] for outcome in read_outcomes("out")] == [36] * 4
    assert len(list(Path("out").glob("*.mp4"))) == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"robot": "piper"}, "the robot is 'slider'"),
        ({"state_names": ("x",)}, "the state has 2 values"),
        ({"cameras": ("front", "hand_left")}, "no camera 'hand_left'"),
    ],
)
def test_eval_rejects_incompatible_policy(cli, policy, changes, message):
    policy.embodiment = replace(policy.embodiment, **changes)
    assert message in cli(*EVAL_COMMAND, "--out", "new/out").err and not Path("new").exists()


@pytest.mark.parametrize(
    ("event", "fault", "message"),
    [
        ("step-1", "crash", "was killed"),
        ("step-1", "raise", "RuntimeError: the solver diverged"),
        ("reset-1", "exit", "final output"),
        ("reset-1", "hang", "timed out after 300 s"),
    ],
)
def test_eval_retries_simulator_error_once_and_isolates_it(
    subprocess_workers, cli, baseline_outcomes, event, fault, message
):
    configure_suite(faults={event: (fault, PERSISTENT_COUNT)})
    run = cli(*EVAL_COMMAND, "--out", "out", "--json")
    result, unaffected = run.json(), baseline_outcomes[:1] + baseline_outcomes[2:]
    (error,), success_count = result["errors"], sum(outcome["success"] for outcome in unaffected)
    assert (run.code, error["episode"], len(set(read_pids(event)))) == (1, 1, 2)
    assert message in error["error"] and message in run.err
    assert [outcome for outcome in read_outcomes("out") if outcome["episode"] != 1] == unaffected
    assert result["success_rate"] == success_count / 10
    assert result["success_rate_if_errors_succeed"] == (success_count + 1) / 10
    assert 1 not in result["failed_episodes"] and result["full_protocol"] is False


def test_eval_reports_non_finite_state_as_simulator_error(cli):
    configure_suite(faults={"step-1": ("nan", PERSISTENT_COUNT)})
    result = cli(*EVAL_COMMAND, "--json").json()
    assert ([outcome["episode"] for outcome in result["errors"]], result["policy_faults"]) == ([1], [])


def test_eval_recovers_from_transient_simulator_errors(subprocess_workers, cli, baseline_outcomes):
    configure_suite(faults={"start": ("crash", 1), "step-2": ("raise", 1)})
    assert cli(*EVAL_COMMAND, "--out", "out").code == 0 and read_outcomes("out") == baseline_outcomes


def test_worker_sends_heartbeats_during_long_episode(subprocess_workers, monkeypatch):
    receive_times, original_method = set(), ShortTimeoutWorker.get_unresponsive_seconds
    monkeypatch.setattr(
        ShortTimeoutWorker,
        "get_unresponsive_seconds",
        lambda worker: receive_times.add(worker.last_receive_time) or original_method(worker),
    )
    monkeypatch.setattr(pool, "POLL_SECONDS", 0.01)
    configure_suite(step_seconds=0.1, failing_expert=True)
    evaluate_in_workers(None, None, episodes=1)
    assert len(receive_times) > 3  # More than the initial value and the two replies


@pytest.mark.parametrize(
    ("fault", "message", "attempt_count"),
    [("setup", "Error: MuJoCo 3.4.0 changes", 1), ("raise", "failed to start", 2), ("hang", "timed out", 2)],
)
def test_eval_reports_simulator_startup_failure(subprocess_workers, cli, fault, message, attempt_count):
    configure_suite(faults={"start": (fault, PERSISTENT_COUNT)})
    run = cli(*EVAL_COMMAND, "--json")
    assert (run.code, list(run.json()), len(read_pids("start"))) == (1, ["error"], attempt_count)
    assert message in run.err
    assert list(Path("runs/eval").iterdir()) == []


def test_eval_stops_after_consecutive_errors_and_retries_on_resume(cli, baseline_outcomes, monkeypatch):
    monkeypatch.setattr("acot.evaluation.closed_loop.MAX_CONSECUTIVE_ERRORS", 2)
    configure_suite(env_count=1, faults={f"reset-{index}": ("raise", PERSISTENT_COUNT) for index in (0, 1)})
    assert (
        "failed in 2 consecutive episodes" in cli(*EVAL_COMMAND, "--out", "out").err
        and not Path("reset-2.pids").exists()
    )
    run = cli(*EVAL_COMMAND, "--out", "out", "--resume")
    assert (
        run.code == 1
        and "Counting them as successes gives" in run.out
        and read_outcomes("out")[2:] == baseline_outcomes[2:]
    )
    configure_suite()
    assert (
        cli(*EVAL_COMMAND, "--out", "out", "--resume").code == 0 and read_outcomes("out") == baseline_outcomes
    )
    assert len(read_pids("reset-2")) == 1


def test_eval_resume_doubles_consecutive_error_limit(cli, monkeypatch):
    monkeypatch.setattr("acot.evaluation.closed_loop.MAX_CONSECUTIVE_ERRORS", 1)
    configure_suite(
        env_count=1, faults={f"reset-{index}": ("raise", PERSISTENT_COUNT) for index in range(12)}
    )
    attempted_counts = []
    while not Path("out/eval.json").exists():
        assert cli(*EVAL_COMMAND, "--out", "out", "--resume").code == 1
        attempted_counts.append(len(list(Path().glob("reset-*.pids"))))
    assert attempted_counts == [1, 3, 7, 10, 10]


@pytest.mark.parametrize(
    ("event", "fault", "hint"),
    [
        ("start", "extra", f'run: {shlex.quote(sys.executable)} -m pip install ".[fake]"'),
        ("reset-0", "module", f"with: {shlex.quote(sys.executable)} -m pip install"),
        ("reset-0", "library", "apt-get install libgl1"),
    ],
)
def test_eval_import_error_names_worker_interpreter(cli, event, fault, hint):
    configure_suite(faults={event: (fault, PERSISTENT_COUNT)})
    run = cli(*EVAL_COMMAND)
    assert (run.code, run.out, len(read_pids(event))) == (1, "", 1) and hint in run.err


def test_failure_videos_keep_lowest_ids_across_interruption(cli, policy):
    def make_failing_hook(interrupt_start_id):
        def zero_actions(request, actions):
            if request.observation.state[1] == interrupt_start_id:
                raise KeyboardInterrupt
            actions.fill(0)

        return zero_actions

    def list_video_ids(directory):
        return [int(file.stem[-5:]) for file in sorted(Path(directory).glob("*.mp4"))]

    configure_suite(env_count=1)  # The episodes then finish in the order 0, 3, 6, 9, 1, 4, 2.
    policy.after_plan = make_failing_hook(2)
    assert cli(*EVAL_COMMAND[:-2], "--out", "partial").code == 130 and list_video_ids("partial") == [0, 3]
    policy.after_plan = make_failing_hook(None)
    assert cli(*EVAL_COMMAND[:-2], "--out", "partial", "--resume").code == 0 and list_video_ids(
        "partial"
    ) == [0, 1, 3]
    assert cli(*EVAL_COMMAND[:-2], "--out", "complete").code == 0 and list_video_ids("complete") == [0, 1, 2]


def test_calibrate_monitor_is_not_limited_to_fixed_initial_states(policy, monkeypatch):
    monkeypatch.setattr("acot.evaluation.monitor_calibration.DEFAULT_EPISODE_COUNT", 30)
    policy.directory = Path()
    config = CalibrationConfig(SuiteEvaluationConfig("fake", pool=PoolConfig(0)), 0.5)
    calibration = calibrate_monitor(policy, config).calibration
    assert len(list(Path().glob("reset-*.pids"))) == 30 and 0 < calibration.episodes < 30


def test_eval_continues_after_one_broken_task(cli, monkeypatch):
    monkeypatch.setattr("acot.evaluation.closed_loop.MAX_CONSECUTIVE_ERRORS", 2)
    configure_suite(
        env_count=1, faults={f"reset-{index}": ("raise", PERSISTENT_COUNT) for index in (2, 5, 8, 11)}
    )
    assert [outcome["task"] for outcome in cli(*EVAL_COMMAND, "--json").json()["errors"]] == ["Task_2"] * 4


def test_eval_reports_non_finite_plan_as_policy_failure(cli, policy):
    policy.after_plan = lambda request, actions: request.observation.state[0] and actions.fill(np.nan)
    run = cli(*EVAL_COMMAND[:-2], "--out", "out", "--episodes", 2, "--json")
    assert (run.code, run.json()["errors"], run.json()["policy_faults"]) == (0, [], [0, 1])
    assert [(outcome["success"], outcome["steps"]) for outcome in read_outcomes("out")] == [(False, 3)] * 2


def test_eval_resume_requires_equal_conditions(cli, policy, baseline_outcomes):
    def raise_interrupt(request, actions):
        if request.observation.state[1] == 101:
            raise KeyboardInterrupt

    configure_suite(env_count=1)
    policy.after_plan = raise_interrupt
    run = cli(*EVAL_COMMAND, "--json")
    assert (run.code, list(run.json())) == (130, ["error"]) and "--out runs/eval/fake-001 --resume" in run.err
    command, log = (*EVAL_COMMAND, "--out", "runs/eval/fake-001"), Path("runs/eval/fake-001/outcomes.jsonl")
    log.write_bytes(truncated := log.read_bytes()[:-9])

    assert "already contains an evaluation" in cli(*command).err
    for options, message in [
        (("--seed", 1), "a different seed (0, not 1)"),
        (("--step-limits", "authors"), "a different protocol (step_limits: usual, not authors)"),
        (("--shard", "1/2"), "contains shard 1/1"),
    ]:
        assert message in cli(*command, "--resume", *options).err
    configure_suite(mujoco="3.3.0")
    assert "mujoco: 3.3.7, not 3.3.0" in cli(*command, "--resume").err
    configure_suite()
    policy.metadata = replace(policy.metadata, checksum="second")
    assert "a different checkpoint" in cli(*command, "--resume").err and log.read_bytes() == truncated

    policy.__init__()
    policy.metadata = replace(policy.metadata, location="moved")
    assert cli(*command, "--resume").code == 0 and read_outcomes(log.parent) == baseline_outcomes
    assert policy.get_initial_states() == [100, 101, 200, 201, 202, 203]
    assert "not empty" in cli(*EVAL_COMMAND, "--resume", "--out", "runs").err


def test_replay_command_reproduces_failed_episode(cli):
    text = cli(*EVAL_COMMAND, "--seed", 2, "--tasks", 2, 1, "--shard", "2/2", "--out", "shard").out
    failure = next(outcome for outcome in read_outcomes("shard") if not outcome["success"])
    command = shlex.split(text.partition("To replay one:\n")[2].splitlines()[0])
    assert cli(*command[1:], "--videos", 0, "--out", "replay").code == 0
    assert read_outcomes("replay") == [failure]


@pytest.mark.parametrize("tasks", [(), ("--tasks", 1, 2)])
def test_eval_resumes_format_1_log_only_with_same_episode_ids(cli, tasks):
    command = (*EVAL_COMMAND, *tasks, "--episodes", 2)
    for shard_index in (1, 2):
        cli(*command, "--shard", f"{shard_index}/2", "--out", f"new{shard_index}")
        log = shutil.copytree(f"new{shard_index}", Path(f"old{shard_index}")) / "outcomes.jsonl"
        header, *records = map(json.loads, log.read_text().splitlines())
        positions = header["conditions"].pop("episode_ids")
        header["conditions"]["versions"]["acot"] = "0.2.0"
        records = [record | {"episode": positions.index(record["episode"])} for record in records]
        log.write_text(
            "".join(f"{json.dumps(line)}\n" for line in [header | {"format_version": 1}, *records])
        )
    merged = cli("eval-merge", "old1", "old2", "--json").json()
    assert (merged["episodes"], merged["replay_command"]) == (2, None)
    for result in (
        cli("eval-merge", "old1", "new2"),
        cli(*command, "--shard", "1/2", "--out", "old1", "--resume"),
    ):
        assert "the episode ids differ" in result.err if tasks else result.code == 0


def test_eval_merge_combines_and_validates_shards(cli, policy, baseline_outcomes):
    for index in (1, 2, 3):
        assert f"this is shard {index}/3" in cli(*EVAL_COMMAND, "--shard", f"{index}/3", "--out", index).out
    result = cli("eval-merge", 3, 1, 2, "--out", "all", "--json").json()
    assert read_outcomes("all") == baseline_outcomes and result["full_protocol"]

    policy.metadata = replace(policy.metadata, flow_steps=2)
    cli(*EVAL_COMMAND, "--shard", "3/3", "--out", "other")
    shutil.copytree("3", "partial")
    Path("partial/outcomes.jsonl").write_bytes(Path("3/outcomes.jsonl").read_bytes()[:-1])
    shutil.copytree("3", "corrupted")
    Path("corrupted/outcomes.jsonl").write_bytes(Path("3/outcomes.jsonl").read_bytes() + b"[]\n")
    for directories, message in [
        ("1", "Missing shards: 2/3, 3/3"),
        ("1 2 2", "both contain shard 2/3"),
        ("1 2 other", "a different flow step count (2, not 10)"),
        ("1 2 partial", "incomplete (episodes left: 1)"),
        ("1 2 corrupted", "is corrupt"),
        ("1 2 all", "contains shard 1/1"),
        ("1 2 missing", "outcomes.jsonl not found"),
        ("1 2 3 --out 1", "already contains an evaluation"),
    ]:
        run = cli("eval-merge", *directories.split())
        assert (run.code, message in run.err) == (1, True), run.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shard 0/2", "I in [1, N]"),
        ("--resume", "requires --out"),
        ("--episodes 11", "10 fixed initial states"),
        ("--shard 11/11", "only 10 episodes"),
        ("--replay 7", "initial state 2 of 'Task_1', but that task has only 2"),
        ("--replay 1 --episodes 1", "Remove --tasks and --episodes"),
        ("--replay 1 --calibrate", "cannot be used with --calibrate"),
        ("--tasks ,", "The task ',' is empty"),
    ],
)
def test_eval_rejects_invalid_options(cli, arguments, message):
    run = cli(*EVAL_COMMAND, *arguments.split())
    assert (run.code, message in run.err, list(Path().glob("runs/eval/*"))) == (1, True, [])


def test_external_interpreter_needs_only_numpy_and_msgpack(subprocess_workers, cli):
    assert "cannot be run" in cli(*EVAL_COMMAND, "--python", "env/bin/python").err
    venv.create("env", symlinks=True)
    assert "with numpy and msgpack" in cli(*EVAL_COMMAND, "--python", "env/bin/python").err
    (packages,) = Path("env").glob("lib/*/site-packages")
    for module in (np, msgpack):
        (packages / module.__name__).symlink_to(Path(module.__file__).parent)
    Path("numpy.py").write_text("raise SystemExit('the working directory is on sys.path')")
    assert (
        record_demonstrations("fake", ["camera"], Path("local"), range(3), 0, pool_config=PoolConfig(1)) == 1
    )
    command = ("data", "record", "--suite", "fake", "--task", "camera", "--episodes", 3, "--json")
    assert cli(*command, "--out", "external", "--python", "env/bin/python").json()["failed_attempts"] == 1
    path, acot_path = json.loads(Path("path.json").read_text())
    assert acot_path == acot.__file__ and str(Path(np.__file__).parents[1]) not in path
    for index, start_id in enumerate([0, 100, 1]):
        for directory in ("local", "external"):
            with open_file(Path(directory, f"episode_{index:05d}.h5")) as episode:
                np.testing.assert_array_equal(episode["observations/qpos"], [[x, start_id] for x in range(6)])
                assert (episode["action"][()] == 1).all()
                assert (episode["observations/images/wrist_image"][()] == 200).all()


def test_record_stops_at_episode_that_fails_twice(subprocess_workers, cli):
    configure_suite(faults={"step-0": ("crash", 1), "step-2": ("raise", PERSISTENT_COUNT)})
    run = cli("data", "record", "--suite", "fake", "--out", "data", "--workers", 1)
    assert (
        run.code == 1 and "stopped after 2 episodes" in run.err and len(list(Path("data").glob("*.h5"))) == 2
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it requires PR_SET_PDEATHSIG")
def test_hung_worker_exits_with_parent():
    configure_suite(faults={"start": ("hang", PERSISTENT_COUNT)})
    program = (
        "import queue, sys; from acot.envs.worker import SubprocessWorker, SuiteSpec; "
        "spec = SuiteSpec('fake_suite:FakeSuite', '', 'fake', 'usual', '{}'); "
        "SubprocessWorker(spec, queue.SimpleQueue(), None); "
        "sys.stdin.read()"
    )
    environment = os.environ | {"PYTHONPATH": f"{TEST_DIRECTORY}{os.pathsep}{TEST_DIRECTORY.parents[1]}"}
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, env=environment) as parent:
        while parent.poll() is None and not any(Path().glob("*.hangs")):
            time.sleep(0.02)
        worker = psutil.Process(int(*read_pids("start")))
        parent.kill()
    for _ in range(500):
        try:
            if worker.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.02)
    worker.kill()
    pytest.fail("the worker outlived its parent")
