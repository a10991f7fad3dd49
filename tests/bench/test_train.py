"""acot bench train, and acot bench data. No test asserts an absolute duration."""

import pytest
import torch

from acot.bench import hardware, training_config
from acot.config import ModelConfig
from acot.model.precision import resolve_precision
from tests.conftest import snapshot_files
from tests.training.runs import LORA_SETTINGS, build_toy_config, write_config

COMMON_KEYS = {"median_ms", "peak_memory_bytes", "parameters", "precision", "device", "stages_ms"}


@pytest.fixture(autouse=True)
def short_measurements(monkeypatch):
    monkeypatch.setattr(training_config, "MEASUREMENT_SECONDS", 0)
    monkeypatch.setattr("acot.bench.data.MEASUREMENT_SECONDS", 0)
    monkeypatch.setattr(hardware, "CPU_MATMUL_SHAPE", (8, 8, 8))


def test_bench_train_flops_scale_with_batch_and_exclude_recomputation(cli, demonstrations, tmp_path):
    config = build_toy_config(
        demonstrations, tmp_path / "run", batch_size=2, micro_batch_size=2, **LORA_SETTINGS
    )
    config_path = write_config(config, tmp_path / "c.toml")
    single_pass = cli("bench", "train", config_path, "--json").json()
    options = "--set=train.batch_size=6", "--set=train.activation_checkpointing=true", "--precision=bfloat16"
    three_passes = cli("bench", "train", config_path, *options, "--json").json()
    assert single_pass.keys() >= COMMON_KEYS
    assert (three_passes["passes"], three_passes["timed_passes"], three_passes["precision"]) == (
        3,
        2,
        "bfloat16",
    )
    assert three_passes["operations"] == 3 * single_pass["operations"] > 0
    assert single_pass["trainable_parameters"] < single_pass["parameters"]
    assert list(tmp_path.iterdir()) == [config_path]


def test_bench_uses_run_settings_without_modifying_run(cli, trained_run):
    files_before = snapshot_files(trained_run)
    assert "ms for 8 samples" in cli("bench", "train", trained_run).out
    result = cli("bench", "data", trained_run, "--json").json()
    assert (result["batch_size"], result["made_up"]) == (8, False)
    assert snapshot_files(trained_run) == files_before


def test_bench_data_uses_temporary_synthetic_episodes(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("ACOT_CACHE", str(tmp_path / "cache"))
    options = "--set=train.batch_size=2", "--set=train.workers=2", "--set=model.depth=1"
    result = cli("bench", "data", "smolvlm", *options, "--json").json()
    assert result.keys() >= COMMON_KEYS
    assert (result["made_up"], result["image_size"], result["workers"]) == (True, 384, 2)
    assert not list(tmp_path.iterdir())


def test_bench_train_rejects_oversized_model_with_hint(cli):
    result = cli("bench", "train", "tiny", "--set=model.ear_width=65536", "--set=model.ear_mlp=65536")
    assert (result.code, result.out) == (1, "")
    assert "GB free" in result.err
    assert "train.lora" in result.err


@pytest.mark.parametrize("has_native_bfloat16", [False, True])
def test_cpu_training_uses_bfloat16_only_for_large_model_with_native_support(
    monkeypatch, has_native_bfloat16
):
    monkeypatch.setattr("acot.kernels.cpu.has_bfloat16", lambda _: has_native_bfloat16)
    cases = ("auto", "pi05"), ("auto", "tiny"), ("float32", "pi05")
    precisions = [
        resolve_precision(requested, ModelConfig(backbone=backbone), torch.device("cpu"), "training")
        for requested, backbone in cases
    ]
    assert precisions == ["bfloat16" if has_native_bfloat16 else "float32", "float32", "float32"]
