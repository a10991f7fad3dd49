"""Differences from the paper: the timed AGP, no teacher forcing, action prefixes and the pointer encoder."""

import pytest
import torch

from acot.config import ModelConfig
from acot.model.backbone import DataShape, NetworkInputs
from acot.model.network import ActionTensors, Network
from acot.model.query_keypoints import pool_prompt_embeddings
from tests.model.test_network import SIZES, build_network


def sample_chunk(network, inputs, noise, reference):
    return network.sample(
        network.encode(inputs), ActionTensors(noise.actions, reference), torch.ones(2, dtype=bool)
    ).actions


@pytest.mark.parametrize("agp", ["timed", "authors"])
def test_agp_depends_on_reference_order_only_if_timed(agp):
    network, inputs, targets = build_network(agp=agp)
    original, flipped = (
        sample_chunk(network, inputs, targets, variant)
        for variant in (targets.reference, targets.reference.flip(1))
    )
    assert torch.allclose(original, flipped, atol=1e-4) == (agp == "authors")


def test_timed_agp_is_identity_at_initialization():
    agp = Network(ModelConfig(**SIZES), DataShape(1, 1, 1, 1)).agp
    tokens = torch.randn(2, 10, 20)
    assert torch.equal(
        agp(tokens, {"explicit": torch.randn(2, 15, 16), "implicit": torch.randn(2, 3, 20)}), tokens
    )


@pytest.mark.parametrize("predicts", ["velocity", "rows"])
def test_head_uses_ear_estimate_without_teacher_forcing(predicts):
    """At flow time 1 that estimate equals a one-step sample, regardless of the ground-truth reference."""
    network, inputs, targets = build_network(predicts=predicts, flow_steps=1)
    noise, time = ActionTensors(*map(torch.randn_like, targets)), torch.ones(2)
    loss = network(inputs, targets, noise, time).action
    sampled = network.sample(network.encode(inputs), noise).reference
    loss.backward()
    assert all(weight.grad is None for weight in network.ear.layers.parameters())
    network.config = network.config.model_copy(update={"teacher_forcing": True})
    expected_loss, sampled_targets = pytest.approx(loss.item(), 1e-5), targets._replace(reference=sampled)
    assert network(inputs, sampled_targets, noise, time).action.item() == expected_loss
    assert network(inputs, targets, noise, time).action.item() != expected_loss


@pytest.mark.parametrize("predicts", ["velocity", "rows"])
def test_action_prefix_is_preserved_and_conditions_chunk(predicts):
    network, inputs, noise = build_network(predicts=predicts)
    context, prefix_mask = network.encode(inputs), torch.arange(10) < torch.tensor([[3], [0]])
    unconditioned = network.sample(context, noise).actions
    conditioned = network.sample(context, noise, action_prefix_mask=prefix_mask).actions
    assert torch.equal(conditioned[0, :3], noise.actions[0, :3])
    assert (conditioned[0, 3:] - unconditioned[0, 3:]).abs().max() > 1e-3
    torch.testing.assert_close(conditioned[1], unconditioned[1])


def test_loss_ignores_noise_in_action_prefix():
    network, inputs, targets = build_network()
    noise, time = ActionTensors(*map(torch.randn_like, targets)), torch.rand(2)
    prefix_mask = (torch.arange(10) < 4).expand(2, -1)
    perturbed_noise = ActionTensors(noise.actions + prefix_mask[:, :, None], noise.reference)
    assert (
        network(inputs, targets, noise, time, prefix_mask).total
        == network(inputs, targets, perturbed_noise, time, prefix_mask).total
    )


@pytest.mark.parametrize("seed", range(5))
def test_pool_prompt_embeddings_sums_all_tokens_except_padding(seed):
    torch.manual_seed(seed)
    embeddings, mask = torch.randn(6, 9, 4), torch.arange(9) < torch.randint(1, 10, (6, 1))
    expected = (embeddings * mask[..., None]).sum(1) / mask.sum(1, True).sqrt()
    torch.testing.assert_close(pool_prompt_embeddings(embeddings, mask).sum(1), expected)


@pytest.mark.parametrize("encoder", ["pointers", "modulated"])
def test_vision_encoder_depends_on_word_order_only_with_pointers(encoder):
    network, inputs, targets = build_network(tiny_vision=encoder)
    network(inputs, targets, ActionTensors(*map(torch.randn_like, targets)), torch.rand(2)).total.backward()
    assert all(weight.grad.any() for weight in network.backbone.vision.parameters())
    swapped = inputs.tokens.clone()
    swapped[:, :8] = swapped[:, :8].flip(1)
    image_tokens = [
        network.backbone.embed_inputs(NetworkInputs(*inputs[:2], variant, *inputs[3:]))[0][:, :2]
        for variant in (inputs.tokens, swapped)
    ]
    assert torch.allclose(*image_tokens, atol=1e-5) == (encoder == "modulated")


def test_iar_reads_padding_implies_paper_defaults():
    model_config = ModelConfig(iar_reads_padding=True, delayed_share=0.5)
    assert (model_config.agp, model_config.teacher_forcing, model_config.delayed_share) == (
        "authors",
        True,
        0.5,
    )
    assert (ModelConfig().agp, ModelConfig().teacher_forcing) == ("timed", False)
