import itertools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from acot.ablation import jobs, runner
from acot.ablation.plot import plot_ablation
from acot.ablation.storage import _drop_nulls
from acot.envs.pick import PickEnv
from acot.errors import AcotError
from acot.experiments import run_comparison
from acot.training.metrics import MetricsLogger
from acot.types import ignore_progress
from tests.conftest import snapshot_files

CONFIG_TEXT = """
data.path = "data"
model = { depth = 1, image_size = 16 }
train = { steps = 2, batch_size = 2, validation_frames = 2 }
ablate = { out = "out", seeds = [0], suites = ["pick"], episodes = 2, devices = ["cpu"] }
variants.none.model.reasoners = false
"""


@pytest.fixture
def run_ablate(cli, demonstrations, tmp_path):
    Path("data").mkdir()
    for file in sorted(demonstrations.glob("*.h5"))[:3]:
        shutil.copy(file, "data")

    def run_command(*overrides, extra_text=""):
        Path("a.toml").write_text(CONFIG_TEXT + extra_text)
        return cli("ablate", "a.toml", "--json", *(f"--set={override}" for override in overrides))

    return run_command


@pytest.fixture
def executed_jobs(monkeypatch):
    """Run the jobs in this process, and list each trained run and each (seed, start, episodes) evaluated."""
    calls = []

    def run_jobs_in_process(stage, pending_jobs, *_):
        failures = {}
        for job in pending_jobs:
            try:
                job.function(ignore_progress, **json.loads(json.dumps(job.get_arguments("cpu"), default=str)))
            except AcotError as error:
                failures[job.name] = str(error)
        return failures

    def record_calls(name, describe_call):
        original = getattr(jobs, name)
        monkeypatch.setattr(
            jobs,
            name,
            lambda *args, **kwargs: calls.append(describe_call(*args, **kwargs)) or original(*args, **kwargs),
        )

    record_calls("train", lambda config, **_: "/".join(config.train.out.parts[-2:]))
    record_calls(
        "evaluate_suite", lambda policy, config, **_: (config.seed, config.start_index, config.episodes)
    )
    monkeypatch.setattr(runner, "run_jobs", run_jobs_in_process)
    monkeypatch.setattr(PickEnv, "max_steps", 2)
    monkeypatch.setattr(MetricsLogger, "plot_losses", lambda self: None)
    monkeypatch.setattr(runner, "plot_ablation", lambda *_: None)
    return calls


def test_ablate_writes_reports_from_subprocess_run(run_ablate):
    result = run_ablate()
    assert result.code == 0, result.err
    summary = result.json()
    assert json.loads(Path("out/ablation.json").read_text()) == summary
    variant = summary["variants"]["none"]
    assert (variant["steps"], variant["suites"]["pick"]["episodes"]) == (2, 2)
    assert variant["cpu_seconds"]["0"] > 0
    assert f"| none    | {variant['parameters']:,} " in Path("out/ablation.md").read_text()
    assert Image.open("out/ablation.png").width > 1000
    assert "from step 0" in Path("out/variants/none/seed-0/run.log").read_text()


def test_variant_validation_logs_each_message_once(run_ablate, monkeypatch):
    monkeypatch.setattr(runner, "run_jobs", lambda *_: {})
    monkeypatch.setattr(runner, "plot_ablation", lambda *_: None)
    assert run_ablate(extra_text="[variants.both]").err.count("Episodes: ") == 1


def test_ablate_runs_only_missing_jobs_and_rejects_changes(run_ablate, executed_jobs):
    def list_new_jobs(*overrides, extra_text=""):
        executed_jobs.clear()
        assert run_ablate(*overrides, extra_text=extra_text).code == 0
        return executed_jobs

    assert list_new_jobs() == ["none/seed-0", (0, 0, 2)]
    assert list_new_jobs("train.save_every=9") == []
    assert list_new_jobs("ablate.scene_seed=1") == [(1, 0, 2)]
    assert list_new_jobs("ablate.episodes=3") == [(0, 2, 3)]
    assert list_new_jobs("ablate.seeds=[0, 1]") == ["none/seed-1", (0, 0, 2)]
    assert list_new_jobs(extra_text="[variants.both]") == ["both/seed-0", (0, 0, 2)]

    files_before = snapshot_files(Path("out"))
    assert (
        "Variant 'none': it has changed since it was trained: train.steps was 2"
        in run_ablate("train.steps=3").err
    )
    assert (
        "Variant 'late'"
        in run_ablate(extra_text="[variants.new]\n[variants.late]\nmodel.action_width = 2").err
    )
    assert "no word of the suite 'pick'" in run_ablate("data.instruction=wave", "ablate.out=other").err
    min(Path("data").iterdir()).unlink()
    assert "the training episodes have changed" in run_ablate().err
    assert snapshot_files(Path("out")) == files_before


def test_ablate_discards_outcomes_of_replaced_weights(run_ablate, executed_jobs):
    assert run_ablate().code == 0
    file = Path("out/variants/none/seed-0/eval-pick-0.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"weights_id": "other"}))
    assert run_ablate().code == 0
    assert executed_jobs[-1] == (0, 0, 2)

    file = Path("out/variants/none/variant.json")
    record = json.loads(file.read_text())
    record["inputs"]["start_weights_id"] = "other"
    file.write_text(json.dumps(record))
    assert "train.start has different weights" in run_ablate().err


def test_drop_nulls_removes_unset_keys():
    assert _drop_nulls([{"path": "data", "split": None}]) == _drop_nulls([{"path": "data"}])


def test_ablate_does_not_overwrite_unrelated_report(run_ablate):
    Path("out").mkdir()
    Path("out/ablation.md").write_text("notes")
    assert "would overwrite" in run_ablate().err
    assert Path("out/ablation.md").read_text() == "notes"


def test_summary_pairs_outcomes_by_seed_and_scene(run_ablate, executed_jobs):
    diverging_variant = "variants.diverging.train = { learning_rate = 1e30, warmup_steps = 0 }"
    result = run_ablate(extra_text=f"{diverging_variant}\n[variants.both]")
    assert (result.code, list(result.json()["failures"])) == (1, ["diverging/seed-0"])
    assert "`diverging/seed-0`: `Training stopped" in Path("out/ablation.md").read_text()
    assert result.json()["variants"]["both"]["suites"]["pick"]["episodes"] == 2

    for (name, seed), success_count in {
        ("none", 0): 7,
        ("none", 1): 7,
        ("both", 0): 10,
        ("both", 1): 12,
    }.items():
        (file := Path(f"out/variants/{name}/seed-{seed}/eval-robust-0.json")).parent.mkdir(exist_ok=True)
        file.write_text(json.dumps({"outcomes": [{"success": scene < success_count} for scene in range(21)]}))
    overrides = "ablate.seeds=[0, 1]", "ablate.suites=[robust]", "ablate.episodes=14"
    scores = run_ablate(*overrides, extra_text="[variants.both]").json()["variants"]["both"]["suites"][
        "robust"
    ]
    assert (scores["successes"], scores["episodes"], scores["by_seed"]) == (
        22,
        28,
        {"0": 10 / 14, "1": 12 / 14},
    )
    assert (scores["difference"], scores["failure_ratio"]) == pytest.approx((8 / 28, 6 / 14))
    assert [task["successes"] for task in scores["tasks"].values()] == [4, 4, 4, 3, 3, 2, 2]
    assert "| Variant | camera " in Path("out/ablation.md").read_text()


def test_ablate_without_suites_pairs_held_out_episodes(
    run_ablate, executed_jobs, monkeypatch, cli, demonstrations
):
    """The baseline's two held-out episodes score both variants, over the shorter of their chunks."""
    monkeypatch.setattr(runner, "plot_ablation", plot_ablation)
    for file in sorted(demonstrations.glob("*.h5"))[3:6]:
        shutil.copy(file, "data")
    directory = Path("data").rename("$x^$ `<b>")
    overrides = (
        f"data.path={directory}",
        "ablate.suites=[]",
        "data.validation_episodes=[0, 1]",
        "model.flow_steps=1",
    )
    variant = "variants.short.model = { reasoners = false, action_horizon = 4 }"
    summary = run_ablate(*overrides, extra_text=variant).json()
    (baseline,), (scores,) = (summary["variants"][name]["datasets"].values() for name in ("none", "short"))
    assert (scores["episodes"], scores["actions_per_chunk"], baseline["difference"]) == (2, 4, None)
    assert scores["difference"] == pytest.approx(scores["action_rmse"] - baseline["action_rmse"])
    assert scores["difference_interval"][0] < scores["difference"] < scores["difference_interval"][1]
    assert f"## `` {directory.resolve()} ``: 2 held-out episodes" in Path("out/ablation.md").read_text()

    monkeypatch.setattr(run_comparison, "plot_run_curves", lambda *_: None)
    (pair,) = cli("compare", *sorted(Path().glob("out/variants/*/seed-0")), "--json").json()["differences"]
    assert pair["difference_interval"] == pytest.approx(scores["difference_interval"])

    monkeypatch.setattr(runner, "plot_ablation", lambda *_: None)
    executed_jobs.clear()
    assert run_ablate(*overrides, extra_text=variant).json() == summary and not executed_jobs
    for setting, message in (
        ("validation_episodes = [1, 2]", "variant 'other' leaves 1."),
        ("action_shift = 1", "settings of variant 'other' change"),
    ):
        assert message in run_ablate(*overrides, extra_text=f"variants.other.data.{setting}").err


def test_ablate_uses_held_out_episodes_if_default_suites_cannot_run(run_ablate, cli):
    Path("a.toml").write_text(CONFIG_TEXT.replace('suites = ["pick"], ', ""))
    command = "ablate", "a.toml", "--set", "data.robot=ur5"
    assert "needs 2 or more held-out episodes" in cli(*command).err
    assert "set ablate.suites = []" in cli(*command, "--set", "ablate.suites=[long]").err


def test_cpu_budget_is_measured_once(run_ablate, executed_jobs, monkeypatch):
    """The fake clock advances by 1 s per call, and by 100 s during the warm-up."""
    timestamps = itertools.chain(range(0, 500, 100), itertools.count(500))
    monkeypatch.setattr(jobs, "time", SimpleNamespace(process_time=lambda: next(timestamps)))
    for _ in range(2):
        result = run_ablate("ablate.cpu_minutes=0.05", extra_text="variants.fixed.train.steps = 1")
        variants = result.json()["variants"]
        assert (variants["none"]["steps"], variants["fixed"]["steps"]) == (3, 1)
    assert len([call for call in executed_jobs if isinstance(call, str)]) == 3  # One trial and two runs
    assert "ablate.cpu_minutes was 0.05" in run_ablate("ablate.cpu_minutes=1").err


def test_select_devices_returns_one_per_gpu_or_core(monkeypatch):
    monkeypatch.setattr(runner, "count_available_cpus", lambda: 3)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert runner.select_devices("auto", has_cpu_budget=False) == ["cuda:0", "cuda:1"]
    assert runner.select_devices("auto", has_cpu_budget=True) == ["cpu"] * 3
    assert runner.select_devices(["cuda:1", "cuda:1"], has_cpu_budget=False) == ["cuda:1", "cuda:1"]
    with pytest.raises(AcotError, match="requires CPU devices"):
        runner.select_devices("cuda", has_cpu_budget=True)
