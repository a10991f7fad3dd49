import json
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import acot
from acot.checkpoints.manifest import find_best_step, get_checkpoint_directory, list_saved_steps
from acot.config import AugmentConfig, TrainConfig
from acot.errors import CheckpointError
from acot.model.devices import resolve_device
from acot.training import trainer
from acot.training.augment import Augmentation
from acot.training.train_state import compute_learning_rate
from acot.training.trainer import train
from acot.utils.filesystem import lock_directory
from tests.conftest import build_small_config, snapshot_files
from tests.networks import load_stored_network


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_metrics_contain_losses_and_validation(trained_run):
    records = read_metrics(trained_run)
    assert [record["step"] for record in records] == [1, 2, 4, 6, 8]
    assert all(
        record["loss"] == pytest.approx((record["action_loss"] + record["reference_loss"]) / 2)
        for record in records
    )
    assert [record["step"] for record in records if "validation_reference_rmse" in record] == [4, 8]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_run_resumes_bit_identically(signal_number, demonstrations, trained_run, tmp_path):
    def send_signal(stage, completed_count, *_):
        if (stage, completed_count) == ("Training", 2):
            os.kill(os.getpid(), signal_number)

    config = build_small_config(demonstrations, tmp_path, workers=2)  # The uninterrupted run has no workers.
    stopped = train(config, progress=send_signal)
    assert (stopped.step, stopped.finished) == (3, False)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4}\n{"ste')  # Simulates a crash during a write
    assert train(config, resume=True).finished
    assert [record["step"] for record in read_metrics(tmp_path)] == [1, 2, 3, 4, 6, 8]
    for name in ("model.safetensors", "training.safetensors"):
        resumed, uninterrupted = (
            load_file(get_checkpoint_directory(run, 8) / name) for run in (tmp_path, trained_run)
        )
        torch.testing.assert_close(resumed, uninterrupted, atol=0, rtol=0)


def test_checkpoint_stores_ema_weights(trained_run):
    ema_weights, state = (
        load_file(get_checkpoint_directory(trained_run, 8) / f"{name}.safetensors")
        for name in ("model", "training")
    )
    assert 0 < (ema_weights["head.out.weight"] - state["weight/head.out.weight"]).abs().max() < 0.01


def test_non_finite_loss_keeps_last_good_checkpoint(demonstrations, tmp_path, monkeypatch):
    def iter_nan_batches(*arguments, iter_batches=trainer.iter_batches):
        for step, batch in enumerate(iter_batches(*arguments)):
            yield batch._replace(time=batch.time * torch.nan) if step == 6 else batch

    monkeypatch.setattr(trainer, "iter_batches", iter_nan_batches)
    with pytest.raises(acot.AcotError, match=r"loss became nan.*step-0000004"):
        train(build_small_config(demonstrations, tmp_path))
    assert list_saved_steps(tmp_path) == [4]
    assert all(weight.isfinite().all() for weight in load_stored_network(tmp_path).parameters())


def test_diverged_final_weights_are_not_saved(demonstrations, tmp_path):
    with pytest.raises(acot.AcotError, match="Nothing was saved"):
        train(build_small_config(demonstrations, tmp_path, steps=1, learning_rate=1e30))
    assert list_saved_steps(tmp_path) == []


def test_train_does_not_modify_existing_run(demonstrations, trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    smaller_dataset = shutil.copytree(
        demonstrations, tmp_path / "data", ignore=shutil.ignore_patterns("*1?.h5")
    )
    files_before = snapshot_files(run)
    with pytest.raises(CheckpointError, match="already contains a run"):
        train(build_small_config(demonstrations, run))
    with pytest.raises(acot.AcotError, match=r"model\.ear was True"):
        train(build_small_config(demonstrations, run, {"ear": False}, steps=12), resume=True)
    with pytest.raises(acot.AcotError, match="training episodes"):
        train(build_small_config(smaller_dataset, run, steps=12), resume=True)
    with lock_directory(run, "training"), pytest.raises(acot.AcotError, match="another process"):
        train(build_small_config(demonstrations, run, steps=12), resume=True)
    assert train(build_small_config(demonstrations, run, steps=2), resume=True).step == 8
    assert snapshot_files(run) == files_before


def test_failed_save_leaves_no_partial_checkpoint(demonstrations, trained_run, tmp_path, monkeypatch):
    def raise_disk_full(tensors, file):
        file.write_bytes(b"partial")
        raise OSError("No space left on device")

    run = shutil.copytree(trained_run, tmp_path / "run")
    monkeypatch.setattr("acot.checkpoints.tensor_io.save_file", raise_disk_full)
    with pytest.raises(acot.AcotError, match=r"No space.*last good checkpoint is .*step-0000008"):
        train(build_small_config(demonstrations, run, steps=9), resume=True)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-0000004", "step-0000008"]


def test_only_corrupt_latest_checkpoint_prevents_resume(demonstrations, trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    (get_checkpoint_directory(run, 4) / "checkpoint.json").write_text("{")
    assert train(build_small_config(demonstrations, run, steps=9), resume=True).finished
    (get_checkpoint_directory(run, 9) / "training.safetensors").write_text("partial")
    with pytest.raises(CheckpointError, match=r"corrupt.*move .*step-0000009 out"):
        train(build_small_config(demonstrations, run, steps=10), resume=True)


def test_checkpoint_files_have_same_permissions(trained_run):
    assert len({file.stat().st_mode for file in get_checkpoint_directory(trained_run, 8).iterdir()}) == 1


def test_pruning_keeps_newest_and_best_checkpoints(demonstrations, tmp_path, monkeypatch):
    errors = iter([5, 4, 1, 2, 3, 4, 5, 6])
    monkeypatch.setattr(trainer, "compute_validation_metrics", lambda *_: {"action_rmse": next(errors)})
    train(build_small_config(demonstrations, tmp_path, save_every=1, keep=2))
    assert find_best_step(tmp_path) == 3
    assert list_saved_steps(tmp_path) == [3, 7, 8]


def test_learning_rate_has_warmup_and_cosine_decay():
    config = TrainConfig(steps=110, warmup_steps=10, learning_rate=1, final_rate_fraction=0.2)
    assert [compute_learning_rate(config, step) for step in (0, 9, 10, 60, 110)] == pytest.approx(
        [0.1, 1, 1, 0.6, 0.2]
    )


def augment_images(images, cameras, config, draws):
    return Augmentation.from_draws(cameras, config, draws).transform_images(images)


def test_augmentation_preserves_hue_and_wrist_geometry():
    images = torch.full((20, 2, 32, 32, 3), 120, dtype=torch.uint8)
    images[:, :, 12:20, 12:20] = torch.tensor([20, 60, 230], dtype=torch.uint8)
    augmented = augment_images(
        images,
        ["front", "left_wrist"],
        AugmentConfig(shift=0.1, rotation=5),
        np.random.default_rng(0).uniform(-1, 1, (20, 2, 8)),
    )
    blue = augmented[..., 2] > augmented[..., :2].amax(-1) + 40
    assert (blue[:, 1] == (images[:, 1, ..., 2] == 230)).all()
    assert (blue[:, 0] != blue[:, 1]).any()
    assert augmented[:, 1, 0, 0, 0].std() > 1


def test_hue_jitter_rotates_only_selected_images():
    red = torch.tensor([200, 0, 0], dtype=torch.uint8).expand(2, 1, 4, 4, 3)
    draws = np.zeros((2, 1, 8))
    draws[:, 0, 6:] = (1, -0.1), (1, 0.1)
    augmented = augment_images(red, ["wrist"], AugmentConfig(hue=1 / 3, color_probability=0.5), draws)
    np.testing.assert_allclose(augmented[:, 0, 0, 0], [[0, 200, 0], [200, 0, 0]], atol=1e-3)


@pytest.mark.parametrize(
    ("cuda", "mps", "expected"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_resolve_device_prefers_cuda_then_mps(monkeypatch, cuda, mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(cuda))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert resolve_device("auto").type == expected
    with pytest.raises(acot.AcotError, match="no device 'cuda:3'"):
        resolve_device("cuda:3")
