from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from acot.experiments import run_comparison
from acot.viz.losses import format_label
from acot_cli.tables import format_table
from tests.experiments.conftest import write_dataset_report, write_suite_report

SUCCESSES, ERRORS = {0: True, 1: False, 2: False}, {"x": 1.0, "y": 2.0, "z": 4.0}


@pytest.fixture
def compare_runs(cli, create_run, monkeypatch):
    monkeypatch.setattr(run_comparison, "plot_run_curves", lambda *_: None)
    create_run("a")
    create_run("b", learning_rate=0.5)
    return lambda *names: cli("compare", *(names or ("a", "b")), "--json").json()


def test_compare_lists_only_differing_settings(compare_runs):
    comparison = compare_runs()
    assert [run["name"] for run in comparison["runs"]] == ["a", "b"]
    assert comparison["settings"] == {"train.learning_rate": [1.5e-3, 0.5]}
    Path("b/settings.json").unlink()
    comparison = compare_runs()
    assert not comparison["settings"] and "b has no settings.json" in comparison["notes"][0]


def test_compare_pairs_common_scenes_of_newest_evaluated_checkpoint(compare_runs):
    rng = np.random.default_rng(0)
    first, second = (
        dict(zip(rng.permutation(40)[:30].tolist(), (rng.random(30) < 0.5).tolist(), strict=True))
        for _ in range(2)
    )
    error_id, *common_ids = first.keys() & second.keys()
    write_suite_report("eval-a", "a", first | {error_id: None})
    write_suite_report("eval-a4", "a@4", dict.fromkeys(first.keys() - {error_id}, True))
    write_suite_report("runs/eval/pick-001", "b@4", second)
    (pair,) = compare_runs()["differences"]
    assert (pair["episodes"], pair["step"], pair["baseline_step"]) == (len(common_ids), 4, 8)
    assert pair["difference"] == pytest.approx(np.mean([second[key] - first[key] for key in common_ids]))
    assert compare_runs("a@4", "b")["differences"][0]["baseline_value"] == 1


def test_compare_gives_student_interval_of_episode_errors(compare_runs):
    write_dataset_report("eval-a", "a", ERRORS)
    write_dataset_report("eval-b", "b", {"z": 7.0, "other": 99.0, "x": 2.0, "y": 4.0}, data="copy")
    (pair,) = compare_runs()["differences"]
    assert pair["difference_interval"] == pytest.approx(2 + np.array([-1, 1]) * 4.303 / 3**0.5, abs=0.01)


@pytest.mark.parametrize(
    ("write_report", "scores", "conditions", "reason"),
    [
        (write_suite_report, SUCCESSES, {"seed": 1}, "seed is 1, not 0"),
        (write_suite_report, SUCCESSES, {"suite": "long"}, "suite is long"),
        (write_suite_report, SUCCESSES, {"versions": {"mujoco": "4"}}, "mujoco version is 4"),
        (write_suite_report, SUCCESSES, {"protocol": {"step_limits": "authors"}}, "step_limits"),
        (write_suite_report, SUCCESSES, {"actions_per_chunk": 2}, "is 2, not the default"),
        (write_suite_report, {2: True, 3: True}, {}, "common scenes is 1"),
        (write_dataset_report, ERRORS, {"held_out": False}, "was trained on"),
        (write_dataset_report, ERRORS, {"actions_per_chunk": 4}, "is 4, not 10"),
        (write_dataset_report, {"u": 1, "v": 1}, {}, "common held-out episodes is 0"),
    ],
)
def test_compare_does_not_pair_different_conditions(compare_runs, write_report, scores, conditions, reason):
    write_report("eval-a", "a", SUCCESSES if write_report is write_suite_report else ERRORS)
    write_report("eval-b", "b", scores, **conditions)
    comparison = compare_runs()
    assert not comparison["differences"] and reason in comparison["unpaired"][0]["reason"]


def test_compare_pairs_named_evaluations_across_policy_settings(compare_runs, cli):
    write_suite_report("half", "a", SUCCESSES)
    write_suite_report("full", "a", SUCCESSES, actions_per_chunk=10)
    assert "actions_per_chunk 10 vs. default" in cli("compare", "half", "full").out
    Path("half/eval.json").write_text("[]")
    assert "the report is corrupt" in compare_runs("half", "full")["error"]


def test_compare_draws_names_as_text_and_protects_other_files(cli, create_run):
    create_run(name := "_$x^$ 実\n[b]")
    result = cli("compare", name, f"{name}@4")
    assert (result.code, result.err) == (0, "") and Image.open("compare.png").width > 1000
    assert format_label(name, 40) == r"_$x^$ \u5b9f\n[b]"
    assert format_table([["実\n", "1"], ["a", "22"]]) == "実\\n    1\na      22"
    Image.new("RGB", (1, 1)).save("photo.png")
    assert "is not overwritten" in cli("compare", name, "-o", "photo.png").err
