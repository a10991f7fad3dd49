"""Freezing, LoRA, precision and memory."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import acot
from acot.checkpoints.manifest import (
    FROZEN_KIND,
    MODEL_KIND,
    TRAINING_KIND,
    get_checkpoint_directory,
    list_saved_steps,
)
from acot.config import Config, ModelConfig, TrainConfig
from acot.data.prepare import prepare_training_data
from acot.model.network import Network
from acot.training.estimate import estimate_training_cost
from acot.training.trainer import train
from tests.conftest import build_small_config
from tests.networks import load_stored_network
from tests.training.runs import (
    LORA_SETTINGS,
    assert_same_training,
    build_toy_config,
    create_train_state,
    read_checkpoint_tensors,
    write_config,
)


@pytest.mark.parametrize("option", [{"micro_batch_size": 2}, {"activation_checkpointing": True}], ids=str)
def test_memory_settings_give_same_update(demonstrations, tmp_path, option):
    train(build_toy_config(demonstrations, tmp_path / "baseline"))
    train(build_toy_config(demonstrations, tmp_path / "low-memory", **option))
    assert_same_training(tmp_path / "low-memory", tmp_path / "baseline")


@pytest.mark.parametrize(
    ("options", "frozen"),
    [
        ({}, set()),
        ({"freeze": ["vision"]}, {"vision"}),
        ({"freeze": ["language"]}, {"words", "layers", "last_layer"}),
        ({"freeze": ["language"], "train_embedding": True}, {"layers", "last_layer"}),
    ],
)
def test_frozen_weights_are_unchanged_and_have_no_optimizer_state_or_ema(
    demonstrations, tmp_path, options, frozen
):
    state, batches = create_train_state(
        build_toy_config(demonstrations, tmp_path, weight_decay=0.1, **options)
    )
    initial_weights = {name: weight.clone() for name, weight in state.parameters.items()}
    state.train_step(next(batches))
    frozen_names = {
        name for name in initial_weights if name.startswith("backbone.") and name.split(".")[1] in frozen
    }
    assert {
        name for name, weight in state.parameters.items() if weight.equal(initial_weights[name])
    } >= frozen_names
    assert state.ema_weights.keys() == initial_weights.keys() - frozen_names
    assert state.optimizer_state.keys() == state.ema_weights.keys()


def test_frozen_weights_are_hard_linked_between_checkpoints(demonstrations, tmp_path):
    train(build_toy_config(demonstrations, tmp_path / "run", **LORA_SETTINGS))
    first, second = (get_checkpoint_directory(tmp_path / "run", step) for step in (2, 4))
    assert (first / "frozen.safetensors").samefile(second / "frozen.safetensors")
    assert not any(
        name.partition("/")[2] in read_checkpoint_tensors(second, [FROZEN_KIND])
        for name in read_checkpoint_tensors(second, [TRAINING_KIND])
    )
    shutil.rmtree(first)
    assert acot.load(second).manifest.step == 4
    with pytest.raises(acot.AcotError, match="the trainable parameters have changed"):
        train(build_toy_config(demonstrations, tmp_path / "run", steps=6, lora=[]), resume=True)


def test_lora_starts_at_zero_and_is_merged_on_load(demonstrations, tmp_path):
    base = train(build_toy_config(demonstrations, tmp_path / "base")).checkpoint
    config = build_toy_config(
        demonstrations, tmp_path / "lora", start=base, learning_rate=0.02, **LORA_SETTINGS
    )
    state, batches = create_train_state(config)
    first_batch, *later_batches = batches
    inputs = first_batch[:4]
    assert state.network(*inputs).total.item() == load_stored_network(base)(*inputs).total.item()

    for batch in (first_batch, *later_batches):
        state.train_step(batch)
    with state.use_ema_weights() as network:
        unmerged_loss = network(*inputs).total.item()
    merged = load_stored_network(train(config).checkpoint)
    assert merged(*inputs).total.item() == pytest.approx(unmerged_loss, rel=1e-5)
    name = "backbone.layers.0.down.weight"
    assert (
        torch.linalg.matrix_rank(merged.get_parameter(name) - read_checkpoint_tensors(base)[name], atol=1e-6)
        == 3
    )


def test_bfloat16_training_accumulates_small_updates(demonstrations, tmp_path):
    """1.0 + 1e-5 is 1.0 in bfloat16, so without float32 master weights no weight would change."""
    updates = {}
    for precision in ("float32", "bfloat16"):
        options = {"learning_rate": 1e-5, "final_rate_fraction": 1, "warmup_steps": 0, "precision": precision}
        state, batches = create_train_state(
            build_toy_config(demonstrations, tmp_path, {"reasoners": False}, **options)
        )
        norm_weight, batch = state.network.backbone.vision.norm.weight, next(batches)
        assert (norm_weight == 1).all()
        for _ in range(100):
            state.train_step(batch)
        updates[precision] = norm_weight.detach() - 1
    assert updates["float32"].abs().max() == pytest.approx(1e-3, rel=0.1)
    assert (updates["bfloat16"] - updates["float32"]).abs().median() < 5e-5


def test_bfloat16_run_saves_and_validates_float32_ema(demonstrations, tmp_path):
    options = {"precision": "bfloat16", "freeze": ["language"], "learning_rate": 0.05}
    result = train(build_toy_config(demonstrations, tmp_path / "run", **options))
    tensors = read_checkpoint_tensors(tmp_path / "run")
    assert tensors["backbone.layers.0.down.weight"].dtype == torch.bfloat16
    assert {tensor.dtype for tensor in read_checkpoint_tensors(tmp_path / "run", [MODEL_KIND]).values()} == {
        torch.float32
    }
    result_without_ema = train(build_toy_config(demonstrations, tmp_path / "raw", ema_decay=0, **options))
    assert read_checkpoint_tensors(tmp_path / "raw")["head.out.weight"].equal(
        tensors["weight/head.out.weight"]
    )
    assert result_without_ema.validation != result.validation

    observation = acot.Observation(
        dict.fromkeys(("front", "wrist"), np.ones((9, 9, 3), np.uint8)), np.zeros(7), "pick"
    )
    float32_plan, bfloat16_plan = (
        acot.load(tmp_path / "run", precision=name).plan(observation) for name in ("auto", "bfloat16")
    )
    assert 0 < np.abs(float32_plan.actions - bfloat16_plan.actions).max() < 0.05


@pytest.mark.parametrize(
    "error", [lambda: torch.empty(2**60, dtype=torch.uint8), torch.OutOfMemoryError()], ids=["cpu", "cuda"]
)
def test_out_of_memory_error_lists_settings(demonstrations, tmp_path, monkeypatch, error):
    def raise_out_of_memory(*_, **__):
        raise error() if callable(error) else error

    with monkeypatch.context() as patch:
        patch.setattr(Network, "forward", raise_out_of_memory)
        with pytest.raises(acot.AcotError, match=r"(?s)out of memory.*train\.precision.*train\.freeze"):
            train(build_small_config(demonstrations, tmp_path))
    assert train(build_small_config(demonstrations, tmp_path, micro_batch_size=4, steps=1)).finished


def test_train_rejects_insufficient_memory_or_disk_before_allocating(demonstrations, tmp_path, monkeypatch):
    with pytest.raises(acot.AcotError, match=r"(?s)optimizer state alone need \d+.*train\.lora"):
        train(
            build_toy_config(
                demonstrations, tmp_path, {"language_width": 65_536, "language_mlp": 65_536, "depth": 99}
            )
        )
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(acot.AcotError, match="a checkpoint takes"):
        train(build_toy_config(demonstrations, tmp_path))


def test_dry_run_matches_training_and_writes_nothing(cli, demonstrations, tmp_path):
    config = build_toy_config(demonstrations, tmp_path / "run", **LORA_SETTINGS)
    estimate = cli("train", write_config(config, tmp_path / "c.toml"), "--dry-run", "--json").json()
    assert not (tmp_path / "run").exists()
    assert "minutes" in cli("train", "c.toml", "--dry-run").out
    train(config)
    counts = [
        sum(map(torch.numel, read_checkpoint_tensors(tmp_path / "run", kinds).values()))
        for kinds in ([MODEL_KIND], [FROZEN_KIND])
    ]
    assert (estimate["trainable_parameters"], estimate["parameters"]) == (counts[0], sum(counts))
    assert estimate["disk_bytes"] == 2 * 16 * counts[0] + 4 * counts[1]


def test_dry_run_reflects_memory_settings(demonstrations, tmp_path):
    def estimate_memory_bytes(**options):
        sizes = {"image_size": 224, "depth": 4, "language_mlp": 20_000}
        return estimate_training_cost(
            build_toy_config(demonstrations, tmp_path, sizes, batch_size=16, **options)
        ).memory_bytes

    defaults = {"micro_batch_size": 16, "activation_checkpointing": False}
    baseline_bytes = estimate_memory_bytes(**defaults)
    for option in ({"activation_checkpointing": True}, {"micro_batch_size": 2}, {"precision": "bfloat16"}):
        assert estimate_memory_bytes(**defaults | option) < baseline_bytes - 2e9


def test_schedule_and_horizons_scale_with_data():
    scaled = TrainConfig(epochs=10, batch_size=20, warmup_fraction=0.1).resolve_schedule(30_000)
    assert (scaled.steps, scaled.warmup_steps) == (15_000, 1500)
    assert TrainConfig(epochs=10, steps=7).resolve_schedule(30_000).steps == 7
    model_config = ModelConfig(action_seconds=1, reference_seconds=3)
    assert [
        (config.action_horizon, config.reference_stride)
        for config in map(model_config.resolve_horizons, (10, 30))
    ] == [
        (10, 2),
        (30, 6),
    ]
    assert ModelConfig(action_seconds=1, action_horizon=4).resolve_horizons(30).action_horizon == 4
    with pytest.raises(acot.AcotError, match=r"data\.fps"):
        model_config.resolve_horizons(None)
    assert Config(model={"reasoners": False, "ear": True}).model.ear is False


@pytest.mark.parametrize(
    ("stored_precision", "expected_precision"),
    [("auto", "float32"), ("float32", "float32"), ("bfloat16", "bfloat16")],
)
def test_resumed_run_keeps_precision(
    demonstrations, tmp_path, monkeypatch, caplog, stored_precision, expected_precision
):
    """Runs that recorded `auto` trained in float32 on every CPU."""
    train(build_toy_config(demonstrations, tmp_path, steps=1, precision="float32"))
    settings_path = tmp_path / "settings.json"
    settings_path.write_text(settings_path.read_text().replace('"float32"', f'"{stored_precision}"'))
    monkeypatch.setattr("acot.kernels.cpu.has_bfloat16", lambda _: True)
    monkeypatch.setattr("acot.model.precision.MIN_CPU_BFLOAT16_TRAINING_WIDTH", 0)

    train(build_toy_config(demonstrations, tmp_path, steps=2), resume=True)
    assert f"in {expected_precision}, from step 1" in caplog.messages[-1]
    assert f'"precision": "{expected_precision}"' in settings_path.read_text()


def test_pruning_keeps_milestones(demonstrations, tmp_path):
    train(
        Config(
            data={"path": demonstrations, "held_out": 0},
            train=build_small_config(None, tmp_path, save_every=2, keep=1, keep_every=3).train,
        )
    )
    assert list_saved_steps(tmp_path) == [3, 6, 8]


def test_dry_run_rejects_invalid_runs(demonstrations, tmp_path):
    train(build_toy_config(demonstrations, tmp_path / "run", steps=1))
    for config, message in (
        (
            build_toy_config(demonstrations, tmp_path / "run", **LORA_SETTINGS),
            "the trainable parameters have changed",
        ),
        (
            build_toy_config(demonstrations, tmp_path / "run/loss.png/below"),
            "not a writable directory",
        ),
        (
            build_toy_config(demonstrations, tmp_path / "other", {"vocabulary": 3}),
            "the tokenizer produces the ID",
        ),
    ):
        with pytest.raises(acot.AcotError, match=message):
            estimate_training_cost(config, resume=True)


def test_partial_checkpoint_is_removed_before_disk_check(demonstrations, tmp_path, monkeypatch):
    (partial_checkpoint := tmp_path / "checkpoints/.acot-draft-x").mkdir(parents=True)
    config = build_toy_config(demonstrations, tmp_path, steps=1)
    prepare_training_data(config)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=0 if partial_checkpoint.exists() else 10**12)
    )
    assert train(config, resume=True).finished
