"""A step computes only the FLOPs that its gradients need."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.training.runs import build_toy_config, create_train_state

BACKBONE_TOWERS = ["language", "vision"]


def count_step_flops(data, output_directory, model, **options):
    """Return the FLOPs of the forward pass and of the entire step."""
    state, batches = create_train_state(
        build_toy_config(data, output_directory, model, batch_size=1, lora_rank=1, **options)
    )
    batch = next(batches)
    with FlopCounterMode(display=False) as forward_counter:
        state.network(*batch[:4])
    with FlopCounterMode(display=False) as step_counter:
        state.accumulator.compute_gradients(batch._replace(augmentation=None))
    return torch.tensor([forward_counter.get_total_flops(), step_counter.get_total_flops()])


@pytest.mark.parametrize(
    ("options", "tower", "expected_ratio"),
    [
        ({}, "language", 3),  # Forward, input gradients and weight gradients
        ({"freeze": ["language"]}, "language", 2),  # The vision encoder's gradient passes through it.
        ({"freeze": ["vision"]}, "vision", 1),
        ({"freeze": BACKBONE_TOWERS}, "language", 1),
        ({"freeze": BACKBONE_TOWERS, "activation_checkpointing": True}, "language", 1),
        ({"lora": ["language"], "freeze": ["vision"]}, "language", 2),
        ({"lora": ["head"]}, "head", 2),
    ],
    ids=str,
)
def test_step_flops_include_only_required_backward_passes(
    demonstrations, tmp_path, options, tower, expected_ratio
):
    narrow, wide = (
        count_step_flops(demonstrations, tmp_path, {f"{tower}_width": 128, f"{tower}_mlp": size}, **options)
        for size in (8, 16)
    )
    forward_flops, step_flops = (wide - narrow).tolist()
    assert step_flops / forward_flops == pytest.approx(expected_ratio, abs=0.01)


def test_noise_draws_add_no_backbone_flops(demonstrations, tmp_path):
    narrow, wide = (
        [
            count_step_flops(demonstrations, tmp_path, {"language_mlp": size}, noise_draws=draw_count)
            for draw_count in (1, 3)
        ]
        for size in (8, 16)
    )
    assert (wide[1] - narrow[1]).equal(wide[0] - narrow[0])
    assert (narrow[1] > narrow[0]).all()
