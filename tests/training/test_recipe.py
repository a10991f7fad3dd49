"""Optimizers, CPU backends, initial-frame sampling, the learning rate schedule and noise draws."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch

from acot.config import DataConfig, ModelConfig, TrainConfig
from acot.data.sampling import FrameSubset, MixtureSampler
from acot.errors import AcotError
from acot.kernels.kernel_set import TORCH_KERNELS
from acot.model.network import ActionTensors
from acot.training.adamw import AdamW
from acot.training.backend_selection import use_training_backends
from acot.training.soap import MAX_PRECONDITIONED_SIZES, MAX_UPDATE_MAGNITUDE, Soap, create_soap_state
from acot.training.train_state import compute_learning_rate
from acot.training.trainer import train
from tests.conftest import build_small_config
from tests.training.runs import build_toy_config, create_train_state, read_checkpoint_tensors

SOAP_SETTINGS = {"optimizer": "soap", "opening_steps": 3, "vision_rate_factor": 2, "log_every": 50}
POINTER_MODEL = {"tiny_vision": "pointers", "predicts": "rows"}


def test_soap_outperforms_adamw_on_ill_conditioned_problem():
    def compute_final_loss(optimizer_class):
        torch.manual_seed(0)
        inputs = torch.randn(200, 12) * torch.logspace(0, -2.5, 12) @ torch.linalg.qr(torch.randn(12, 12)).Q
        weight = torch.nn.Parameter(torch.randn(5, 12))
        optimizer = optimizer_class({"weight": weight}, (0.9, 0.99), 0)
        for step in range(200):
            weight.grad = None
            (loss := (inputs @ weight.T).square().mean()).backward()
            optimizer.step(step + 1, 0.1 * (1 - step / 200))
        return loss.item()

    assert compute_final_loss(Soap) < compute_final_loss(AdamW) / 100


def run_optimizer_steps(weights, apply_step):
    """Run 25 steps, which is past SOAP's warm-up. A weight's gradients depend only on its name."""
    for step in range(1, 26):
        for name, weight in weights.items():
            weight.grad = torch.randn(
                weight.shape, generator=torch.Generator().manual_seed(100 * name + step)
            )
        apply_step(step, 0.01)
    return weights


def create_weights(*shapes):
    return {name: torch.ones(shape, requires_grad=True) for name, shape in enumerate(shapes)}


def test_adamw_matches_torch_optim():
    actual, expected = create_weights((4, 3), (5,)), create_weights((4, 3), (5,))
    reference = torch.optim.AdamW(expected.values(), 0.01, (0.8, 0.9), weight_decay=0.5)
    torch.testing.assert_close(
        run_optimizer_steps(actual, AdamW(actual, (0.8, 0.9), 0.5).step),
        run_optimizer_steps(expected, lambda *_: reference.step()),
    )


def test_soap_batched_update_matches_individual_updates():
    shapes = [(4, 4), (5,), (4, 4), (4, 1, 2, 2), (4, 1, 2, 2), (5,)]
    batched_weights = create_weights(*shapes)
    run_optimizer_steps(batched_weights, Soap(batched_weights, (0.9, 0.99), 0.5).step)
    for name, weight in create_weights(*shapes).items():
        run_optimizer_steps({name: weight}, Soap({name: weight}, (0.9, 0.99), 0.5).step)
        torch.testing.assert_close(batched_weights[name], weight)


@pytest.mark.parametrize("seed", range(5))
def test_soap_update_is_bounded_for_low_rank_gradients(seed):
    """A small batch gives low-rank gradients."""
    generator, weight = torch.Generator().manual_seed(seed), torch.zeros(32, 32)
    optimizer = Soap({"weight": weight}, (0.9, 0.95), 0)
    for step in range(1, 25):
        previous, factors = weight.clone(), torch.randn(2, 32, generator=generator)
        weight.grad = torch.outer(*factors) * 10.0 ** -(step % 4)
        optimizer.step(step, 1)
        assert (weight - previous).square().mean().sqrt() < 2 * MAX_UPDATE_MAGNITUDE


def test_cpu_backends_keep_float32_accuracy_and_are_restored():
    matrix = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    with use_training_backends(torch.device("cpu"), ModelConfig(), torch.float32):
        result = matrix @ matrix
    torch.testing.assert_close(result, (matrix.double() @ matrix.double()).float(), atol=1e-4, rtol=0)
    assert torch.get_float32_matmul_precision() == "highest"


def test_bfloat16_attention_matches_float32_and_is_restored(monkeypatch):
    monkeypatch.setattr("acot.kernels.cpu.has_bfloat16", lambda _: True)
    heads = torch.randn(3, 1, 2, 40, 16, generator=torch.Generator().manual_seed(0))
    with use_training_backends(torch.device("cpu"), ModelConfig(backbone="pi05"), torch.bfloat16):
        bfloat16_output = TORCH_KERNELS.compute_attention(*heads.bfloat16(), None)
    torch.testing.assert_close(
        bfloat16_output.float(), TORCH_KERNELS.compute_attention(*heads, None), atol=0.03, rtol=0
    )
    assert not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()


def test_soap_does_not_precondition_long_axis():
    assert sorted(create_soap_state(torch.empty(MAX_PRECONDITIONED_SIZES["rows"] + 1, 3))) == [
        "columns_basis",
        "columns_covariance",
        "exp_avg",
        "exp_avg_sq",
    ]


def test_soap_resumes_bit_identically_and_rejects_other_optimizer(demonstrations, tmp_path):
    config = partial(
        build_small_config, demonstrations, model=POINTER_MODEL, steps=4, save_every=2, **SOAP_SETTINGS
    )
    train(config(tmp_path / "uninterrupted"))
    shutil.copytree(
        tmp_path / "uninterrupted", tmp_path / "resumed", ignore=shutil.ignore_patterns("step-0000004")
    )
    with pytest.raises(AcotError, match='optimizer was "soap"'):
        train(config(tmp_path / "resumed", optimizer="adamw"), resume=True)
    train(config(tmp_path / "resumed"), resume=True)
    torch.testing.assert_close(
        read_checkpoint_tensors(tmp_path / "resumed"),
        read_checkpoint_tensors(tmp_path / "uninterrupted"),
        atol=0,
        rtol=0,
    )


def test_soap_resume_keeps_preconditioned_axes(demonstrations, tmp_path, monkeypatch):
    config = partial(build_toy_config, demonstrations, optimizer="soap", validation_frames=1)
    train(config(tmp_path / "uninterrupted"))
    shutil.copytree(
        tmp_path / "uninterrupted", tmp_path / "resumed", ignore=shutil.ignore_patterns("step-0000004")
    )
    monkeypatch.setitem(MAX_PRECONDITIONED_SIZES, "rows", 8)
    train(config(tmp_path / "resumed"), resume=True)
    torch.testing.assert_close(
        read_checkpoint_tensors(tmp_path / "resumed"),
        read_checkpoint_tensors(tmp_path / "uninterrupted"),
        atol=0,
        rtol=0,
    )


def test_soap_rejects_fsdp(demonstrations, tmp_path):
    with pytest.raises(AcotError, match="does not support sharded tensors"):
        train(build_small_config(demonstrations, tmp_path, optimizer="soap", parallel="fsdp"))


def test_vision_rate_factor_scales_vision_updates(demonstrations, tmp_path):
    state, batches = create_train_state(build_small_config(demonstrations, tmp_path, vision_rate_factor=3))
    previous = {name: weight.clone() for name, weight in state.trainable_parameters.items()}
    learning_rate = state.train_step(next(batches))["learning_rate"]
    for name, factor in (("backbone.vision.heatmaps.weight", 3), ("head.out.weight", 1)):
        assert (state.trainable_parameters[name] - previous[name]).abs().max().item() == pytest.approx(
            factor * learning_rate, 0.01
        )


def test_initial_frames_stay_within_their_segment():
    segments = [range(5, 7), range(10, 40), range(50, 90)]
    mixture = MixtureSampler([FrameSubset(segments[1:]), FrameSubset(segments[:1])], [5, 1])
    frames = mixture.sample_frames(0, range(300))
    initial_frames = mixture.map_to_initial_frames(frames, 3)
    assert set(initial_frames) == {5, 6, 10, 11, 12, 50, 51, 52}
    assert np.array_equal(np.digitize(frames, [10, 50]), np.digitize(initial_frames, [10, 50]))


def test_learning_rate_is_constant_before_decay():
    config = TrainConfig(steps=1000, steady_fraction=0.5, learning_rate=1, final_rate_fraction=0)
    assert [compute_learning_rate(config, step) for step in (100, 500, 750)] == pytest.approx([1, 1, 0.5])


def test_pointer_encoder_fine_tunes_to_more_cameras(demonstrations, tmp_path):
    config = build_small_config(demonstrations, tmp_path / "one", POINTER_MODEL, steps=1)
    parent = train(config.model_copy(update={"data": DataConfig(path=demonstrations, cameras=["front"])}))
    state, _ = create_train_state(
        build_small_config(demonstrations, tmp_path / "two", start=parent.checkpoint)
    )
    for name in ("camera_queries", "to_tokens.weight"):
        parent_weight, weight = (
            weights[f"backbone.vision.{name}"]
            for weights in (read_checkpoint_tensors(parent.checkpoint), state.trainable_parameters)
        )
        assert torch.equal(weight[: len(parent_weight)], parent_weight)
        assert 0.5 < weight[len(parent_weight) :].std() / parent_weight.std() < 2


def test_noise_draws_give_same_update_for_any_micro_batch_size(demonstrations, tmp_path):
    config = partial(build_toy_config, demonstrations, tmp_path, {"delayed_share": 0.5}, noise_draws=3)
    state, batches = create_train_state(config())
    split_state, split_batches = create_train_state(config(micro_batch_size=2))
    batch = next(batches).apply_augmentation()
    assert (len(batch.inputs.state), len(batch.time.unique()), len(batch.action_prefix_mask)) == (5, 15, 15)
    with torch.no_grad():
        single_draw_losses = [
            state.network(
                batch.inputs,
                batch.targets,
                ActionTensors(*(noise[draw::3] for noise in batch.noise)),
                batch.time[draw::3],
                batch.action_prefix_mask[draw::3],
            ).total
            for draw in range(3)
        ]
    metrics = state.train_step(batch)
    assert metrics["loss"] == pytest.approx(np.mean(single_draw_losses), 1e-5)
    assert split_state.train_step(next(split_batches)) == pytest.approx(metrics, 1e-5)
