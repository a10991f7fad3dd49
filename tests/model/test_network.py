"""Properties that hold for every backbone, with several key-value heads."""

import itertools

import pytest
import torch

from acot.config import ModelConfig
from acot.kernels.kernel_set import KernelSet, MatmulAttentionKernels, set_kernels
from acot.model.backbone import DataShape, NetworkInputs
from acot.model.network import ActionTensors, Network

SIZES = {
    "depth": 3,
    "heads": 4,
    "kv_heads": 2,
    "head_dim": 8,
    "image_size": 32,
    "flow_steps": 2,
    "iar_group": 2,
}
SIZES |= {"language_width": 24, "ear_width": 16, "head_width": 20, "vision_width": 8}
SIZES |= {f"{component}_mlp": 16 for component in ("language", "ear", "head", "vision")}
SIZES |= {"patch_size": 4, "vision_depth": 1, "vision_heads": 2}
VARIANTS = list(
    itertools.product(["tiny", "pi05", "smolvlm"], [True, False], ["downsample", "query", "pooling", "none"])
)


def build_network(backbone="tiny", ear=True, iar="downsample", **changes):
    torch.manual_seed(0)
    network = Network(
        ModelConfig(backbone=backbone, ear=ear, iar=iar, **SIZES | changes), DataShape(3, 5, 4, 9)
    )
    with torch.no_grad():
        for weight in network.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.05)
    inputs = NetworkInputs(
        torch.randint(256, (2, 3, 32, 32, 3), dtype=torch.uint8),
        torch.tensor([[True, False, True], [True, False, False]]),
        torch.randint(1, 9, (2, 12)),
        torch.arange(12) < torch.tensor([[10], [8]]),
        torch.randn(2, 5),
    )
    return network, inputs, ActionTensors(torch.randn(2, 10, 4), torch.randn(2, 15, 4))


@pytest.mark.parametrize(("backbone", "ear", "iar"), VARIANTS)
def test_backward_reaches_every_parameter(backbone, ear, iar):
    network, inputs, targets = build_network(backbone, ear, iar)
    losses = network(inputs, targets, ActionTensors(*map(torch.randn_like, targets)), torch.rand(2))
    losses.total.backward()
    assert [name for name, weight in network.named_parameters() if weight.grad is None] == []
    assert losses.total.item() == pytest.approx(
        (0.5 * losses.action + (0.5 * losses.reference if ear else 0)).item()
    )


@pytest.mark.parametrize(("backbone", "ear", "iar"), VARIANTS)
def test_sample_ignores_padding_and_absent_cameras(backbone, ear, iar):
    """The second sample's padding is trimmed when it is encoded alone, and masked in the batch."""
    network, inputs, noise = build_network(backbone, ear, iar)
    batched = network.encode(inputs)
    single = network._encode_prefix(network.backbone(NetworkInputs(*(part[1:] for part in inputs))))
    assert single.prefix.valid.all()
    assert not batched.prefix.valid[1].all()
    expected = network.sample(single, ActionTensors(*(part[1:] for part in noise))).actions
    torch.testing.assert_close(network.sample(batched, noise).actions[1:], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("backbone", "causal"), [("tiny", False), ("pi05", False), ("smolvlm", True)])
def test_state_token_affects_other_tokens_unless_causal(backbone, causal):
    network, inputs, _ = build_network(backbone, state_token=True)
    original, shifted = (network.backbone(inputs._replace(state=inputs.state + shift)) for shift in (0, 1))
    changed = (original.keys[-1] != shifted.keys[-1]).flatten(2).any(2)[0]
    assert changed.sum() == (1 if causal else len(changed))


def test_backbone_runs_once_per_loss_and_per_sample():
    network, inputs, targets = build_network()
    calls = []
    network.backbone.register_forward_hook(lambda *_: calls.append(1))
    network(inputs, targets, targets, torch.rand(2))
    network.sample(network.encode(inputs), targets)
    assert len(calls) == 2


def test_expert_accepts_per_token_flow_times():
    network, inputs, targets = build_network()
    tokens, prefix = network.head.embed(targets.actions), network.encode(inputs).prefix
    times = torch.full((2, 10), 0.4)
    shared = network.head(tokens, times[:, :1], prefix)
    torch.testing.assert_close(network.head(tokens, times, prefix), shared)
    times[:, 0] = 0.9
    change = (network.head(tokens, times, prefix) - shared).abs().mean((0, 2))
    assert change[0] > 2 * change[1:].max()


@pytest.mark.parametrize("kernels", [KernelSet(), MatmulAttentionKernels()], ids=["fused", "matmul"])
def test_shared_prefix_matches_copied_prefix(kernels):
    network, inputs, _ = build_network("smolvlm")
    noise = ActionTensors(torch.randn(6, 10, 4), torch.randn(6, 15, 4))
    expected = network.sample(network.encode(inputs).select_samples(torch.arange(6) // 3), noise)
    set_kernels(network, kernels)
    torch.testing.assert_close(network.sample(network.encode(inputs).repeat_samples(3), noise), expected)
