"""A threshold applies only under the conditions that it was calibrated in."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import acot
from acot.checkpoints.manifest import read_manifest
from acot.codec.rotations import Rotation, Rotations
from acot.control.monitor_threshold import export_calibration, get_score_conditions, resolve_threshold
from acot.evaluation.conditions import describe_policy
from acot.monitoring.calibration import CALIBRATION_FILE, Calibration, read_calibration, write_calibration
from acot.monitoring.monitor import MONITOR_SAMPLE_COUNT, Monitor, ScoreConditions, ThresholdWarning
from tests.serving.peers import run_server

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
CHECKPOINT_PATH = "run/checkpoints/step-0000002"
pytestmark = pytest.mark.filterwarnings("error::acot.monitoring.monitor.ThresholdWarning")


def create_policy(directory, **overrides):
    """A fake with only the attributes that `resolve_threshold` reads."""
    manifest = read_manifest(directory)
    settings = {"precision": "float32", "flow_steps": manifest.codec.model.flow_steps} | overrides
    return SimpleNamespace(directory=directory, manifest=manifest, **settings)


def store_calibration(policy, replan_every=None):
    conditions = get_score_conditions(policy.manifest, policy.precision, policy.flow_steps, replan_every)
    calibration = Calibration(threshold=0.5, false_alarm_rate=0.1, episodes=9, source="pick")
    write_calibration(policy.directory, calibration.model_copy(update={"conditions": conditions}))


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(STORED_DIRECTORY / "v3" / CHECKPOINT_PATH, tmp_path / "checkpoint")


@pytest.mark.parametrize(
    ("overrides", "replan_every", "message"),
    [
        ({"flow_steps": 7}, None, r"flow steps \d+, not 7"),
        ({"precision": "bfloat16"}, None, "precision float32, not bfloat16"),
        ({}, 99, "replan interval"),
    ],
)
def test_threshold_requires_calibrated_settings(checkpoint, overrides, replan_every, message):
    default_policy, other_policy = create_policy(checkpoint), create_policy(checkpoint, **overrides)
    shutil.copy(STORED_DIRECTORY / "v2" / CHECKPOINT_PATH / CALIBRATION_FILE, checkpoint)  # Format 1
    for _ in ("format 1", "format 2"):
        assert resolve_threshold(default_policy, None)[0] == 0.5
        with pytest.warns(ThresholdWarning, match=message):
            assert resolve_threshold(other_policy, replan_every)[0] is None
        store_calibration(default_policy)
    store_calibration(other_policy, replan_every)
    assert resolve_threshold(other_policy, replan_every)[0] == 0.5
    with pytest.warns(ThresholdWarning):
        assert resolve_threshold(default_policy, None)[0] is None


def test_threshold_requires_calibrated_weights(checkpoint, tmp_path):
    store_calibration(create_policy(checkpoint))
    other_checkpoint = shutil.copytree(STORED_DIRECTORY / "v1" / CHECKPOINT_PATH, tmp_path / "other")
    shutil.copy(checkpoint / CALIBRATION_FILE, other_checkpoint)
    with pytest.warns(ThresholdWarning, match="checksum"):
        assert resolve_threshold(create_policy(other_checkpoint), None)[0] is None


def test_format_1_threshold_keeps_benchmark_replan_interval(checkpoint):
    stored = json.loads((STORED_DIRECTORY / "v2" / CHECKPOINT_PATH / CALIBRATION_FILE).read_text())
    (checkpoint / CALIBRATION_FILE).write_text(json.dumps(stored | {"source": "libero_10"}))
    assert resolve_threshold(create_policy(checkpoint), 5)[0] == 0.5
    with pytest.warns(ThresholdWarning, match="replan interval"):
        assert resolve_threshold(create_policy(checkpoint), 1)[0] is None


def test_export_calibration_requires_export_precision(checkpoint, tmp_path):
    export_directory = shutil.copytree(STORED_DIRECTORY / "v3/export-bfloat16", tmp_path / "export")
    store_calibration(create_policy(checkpoint))
    with pytest.warns(ThresholdWarning, match="Calibrate the export"):
        assert export_calibration(checkpoint, export_directory) is read_calibration(export_directory) is None
    store_calibration(create_policy(checkpoint, precision="bfloat16"))
    export_calibration(checkpoint, export_directory)
    assert resolve_threshold(create_policy(export_directory, precision="bfloat16"), None)[0] == 0.5


def test_monitor_scores_calibrated_sample_count():
    conditions = ScoreConditions("", "float32", 2, 2, MONITOR_SAMPLE_COUNT)
    plan = acot.Plan(np.random.default_rng(0).normal(size=(16, 4, 3)), np.arange(4))

    def assess_samples(sample_count):
        subset = replace(plan, action_samples=plan.action_samples[:sample_count])
        return Monitor(np.ones(3), 0.0, conditions).assess(0, subset)

    assert (
        assess_samples(16) == assess_samples(MONITOR_SAMPLE_COUNT)
        and assess_samples(MONITOR_SAMPLE_COUNT).alarm
    )
    with pytest.warns(ThresholdWarning, match="samples=4, but a plan has 2"):
        assert not assess_samples(2).alarm


def test_monitor_ignores_angle_wrap():
    monitor = Monitor(np.ones(1), rotations=Rotations(actions=(Rotation("angle", 0),)))
    monitor.assess(0, acot.Plan(np.full((1, 4, 1), np.pi), np.arange(4)))
    assert monitor.assess(2, acot.Plan(np.full((1, 4, 1), -np.pi), np.arange(4))).score == pytest.approx(0)


def test_server_reports_conditions_of_loaded_policy(checkpoint, monkeypatch):
    monkeypatch.delenv("ACOT_API_KEY", raising=False)
    store_calibration(create_policy(checkpoint, flow_steps=7))
    with pytest.warns(ThresholdWarning, match="flow steps 7, not"):
        assert acot.load(checkpoint, device="cpu").monitor().threshold is None
    policy = acot.load(checkpoint, device="cpu", flow_steps=7)
    with run_server(policy) as server:
        remote = acot.load(server.url)
        assert describe_policy(remote) == describe_policy(policy) | {"checkpoint": server.url}
        assert remote.monitor().threshold == 0.5
        with pytest.warns(ThresholdWarning, match="replan interval"):
            assert remote.monitor(99).threshold is None
        remote.close()
