import shutil
from pathlib import Path

import pytest

from acot.checkpoints.manifest import Manifest, find_checkpoint, read_manifest, write_manifest
from tests.experiments.conftest import get_checksum, write_suite_report

STORED = Path(__file__).parents[1] / "stored"


def test_info_lists_checkpoints_scores_and_data(cli, create_run, demonstrations):
    create_run(
        "runs/a",
        validation={4: {"action_rmse": 0, "success_rate": 0.75, "success_count": 3, "episode_count": 4}},
    )
    create_run("runs/b")
    write_suite_report("runs/eval/pick-001", "runs/a@4", {0: True, 1: False})
    write_suite_report("runs/eval/pick-002", "runs/b", {0: True, 1: True})
    info = cli("info", "runs/a", "--json").json()
    assert [(item["step"], item["best"]) for item in info["checkpoints"]] == [(4, True), (8, False)]
    assert [(item["path"], item["trained_on"], item["held_out"]) for item in info["data"]] == [
        (str(demonstrations), 22, 2)
    ]
    assert [(item["step"], item["successes"]) for item in info["evaluations"]] == [(4, 1)]
    assert "3 of 4, 75.0% [30.1%, 95.4%]" in cli("info", "runs/a").out
    info = cli("info", "runs/a@8", "--json").json()
    assert (info["type"], len(info["checkpoints"]), info["evaluations"]) == ("checkpoint", 1, [])


def test_info_follows_lineage_only_to_matching_checksums(cli, create_run):
    create_run("a")
    create_run("b", start="a@4")
    create_run("c", start="b")
    lineage = cli("info", "c", "--json").json()["lineage"]
    assert [(item["step"], item["checksum"]) for item in lineage] == [
        (8, get_checksum("b")),
        (4, get_checksum("a@4")),
    ]
    shutil.rmtree("b")
    Path("a").rename("b")
    assert [item["step"] for item in cli("info", "c", "--json").json()["lineage"]] == [None]


def test_info_reports_corrupt_and_missing_checkpoints(cli, create_run):
    create_run("a")
    (find_checkpoint("a") / "checkpoint.json").write_text("{")
    info = cli("info", "a", "--json").json()
    assert [item["step"] for item in info["checkpoints"]] == [4]
    assert "step-0000008" in info["corrupt_checkpoints"][0]
    shutil.rmtree("a/checkpoints")
    assert "no readable checkpoint" in cli("info", "a").out
    assert "missing: no such checkpoint" in cli("info", "missing").err


def test_info_describes_import(cli, trained_run):
    Path("imported").mkdir()
    write_manifest(
        Path("imported"), Manifest(codec=read_manifest(find_checkpoint(str(trained_run))).codec), {}
    )
    text = cli("info", "imported").out
    assert text.startswith("Import") and "are unknown" in text


@pytest.mark.parametrize("path", sorted([*STORED.glob("*/run"), *STORED.glob("*/export-*")]))
def test_info_opens_older_formats(cli, path):
    assert cli("info", path).out.startswith("Run" if path.name == "run" else "Export")
