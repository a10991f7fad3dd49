"""Each Triton kernel matches its torch reference, in bfloat16 on a GPU or in Triton's interpreter."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from acot.inference import optimization
from acot.inference.buckets import Bucket, create_probe, repeat_probe
from acot.inference.cuda_graphs import sample_actions
from acot.inference.fused import copy_with_triton_kernels
from acot.kernels import cpu
from acot.kernels.kernel_set import TORCH_KERNELS
from acot.kernels.linear import quantize_fp8
from acot.kernels.triton import tuning
from acot.kernels.triton.attention import AttentionConfig, run_attention
from acot.kernels.triton.launch import GpuTarget
from acot.kernels.triton.linear import LinearConfig
from acot.kernels.triton.norm import quantize_rows
from acot.model.transformer import RotaryEmbedding
from tests.model.test_network import build_network
from tests.networks import build_optimized_network

HAS_CUDA = torch.cuda.is_available()
DEVICE, PRECISION, TOLERANCE = ("cuda", "bfloat16", 0.02) if HAS_CUDA else ("cpu", "float32", 1e-5)
DTYPE = getattr(torch, PRECISION)
TARGET = GpuTarget.from_device(torch.device(DEVICE)) if HAS_CUDA else GpuTarget(80, 4)
SIZES = {
    "head_dim": 20,
    "head_width": 44,
    "head_mlp": 40,
    "language_width": 36,
    "vision_width": 24,
    "depth": 2,
}
LINEAR_CONFIGS = {
    "cublas": None,
    "one chunk": LinearConfig(16, 32, 128),
    "one chunk, split": LinearConfig(16, 16, 32, 4),
    "loop": LinearConfig(32, 32, 16),
    "loop, split": LinearConfig(16, 32, 16, 2, 2),
}


@pytest.fixture(autouse=True)
def use_cuda_code_paths(monkeypatch):
    monkeypatch.setattr(cpu, "has_onednn", lambda _: False)
    monkeypatch.setattr(optimization.FoldedTime, "forward", lambda _, time: time)
    with torch.inference_mode():
        yield


@pytest.fixture(params=LINEAR_CONFIGS)
def linear_config(request, monkeypatch):
    monkeypatch.setattr(tuning, "select_linear_config", lambda *_: LINEAR_CONFIGS[request.param])


def build_networks(backbone, steps=4, **changes):
    reference = build_optimized_network(
        build_network(backbone, **SIZES | changes)[0], PRECISION, steps, DEVICE
    )
    return reference, copy_with_triton_kernels(reference, DTYPE, TARGET)


def make_random_tensor(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_matches(actual, expected, tolerance=TOLERANCE):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual - expected).float().norm() <= tolerance * expected.float().norm()


@pytest.mark.parametrize(
    ("backbone", "component"), [("pi05", "head"), ("smolvlm", "head"), ("smolvlm", "backbone")]
)
def test_layer_kernels_match_torch(backbone, component, linear_config):
    """The second norm is fused into the preceding residual update, and the first is a separate kernel."""
    reference, fused = build_networks(backbone)
    layer, is_expert = getattr(reference, component).layers[0], component == "head"
    tokens, attended = (
        make_random_tensor(2, 9, 44 if is_expert else 36),
        make_random_tensor(2, 9, 80, dtype=DTYPE),
    )
    times = torch.randint(5, (2, 9 if backbone == "pi05" else 1)).to(DEVICE) / 4 if is_expert else None
    rope = RotaryEmbedding.from_positions(torch.randint(99, (2, 9)).to(DEVICE), reference.config)

    def run_operations(kernel_set):
        projection = layer.projection
        *heads, gate = kernel_set.project_heads(tokens, projection.norm, times, projection.qkv, rope, 4, 2)
        updated = kernel_set.add_linear(tokens, attended, layer.attention_out, gate)
        hidden, gate = kernel_set.project_gated(
            updated, layer.mlp_norm, times, layer.gate_up, layer.activation
        )
        return (
            *heads,
            updated - tokens,
            hidden,
            kernel_set.add_linear(updated, hidden, layer.down, gate) - updated,
        )

    for actual, expected in zip(
        run_operations(fused.head.kernels), run_operations(TORCH_KERNELS), strict=True
    ):
        assert_matches(actual, expected)


def test_vision_layer_matches_torch(linear_config):
    tokens = make_random_tensor(2, 9, 24) + 1
    reference, fused = (
        network.backbone.vision.layers[0](tokens) - tokens for network in build_networks("pi05")
    )
    assert_matches(fused, reference)


@pytest.mark.parametrize("seed", range(12))
def test_attention_matches_torch(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    prefix_count, samples_per_prefix, kv_heads, group_size = rng.integers(1, 3, 4).tolist()
    token_count, head_dim = int(rng.integers(1, 20)), int(rng.choice([8, 20, 32]))
    prefix_length = int(rng.integers(1, 70)) if seed % 3 else 0
    sample_count = prefix_count * samples_per_prefix
    queries = 3 * make_random_tensor(sample_count, token_count, kv_heads * group_size, head_dim, dtype=DTYPE)
    keys, values = (
        make_random_tensor(sample_count, token_count, kv_heads, head_dim, dtype=DTYPE) for _ in range(2)
    )
    prefix_cache = tuple(
        make_random_tensor(prefix_count, prefix_length, kv_heads, head_dim, dtype=DTYPE) for _ in range(2)
    )
    visible = torch.rand(sample_count, 1, token_count if seed % 2 else 1, prefix_length + token_count) < 0.7
    visible[..., :32] &= seed % 4 > 0  # Whole blocks may be masked.
    visible[..., -1] = True
    mask = torch.where(visible, 0.0, -torch.inf).repeat(1, 1, group_size if seed % 2 else 1, 1).to(DEVICE)
    arguments = queries, keys, values, mask, prefix_cache if prefix_length else None
    config = AttentionConfig(16, 16, int(rng.choice([1, 2, 8])))
    assert_matches(run_attention(*arguments, config, TARGET), TORCH_KERNELS.attend_grouped(*arguments))


@pytest.mark.skipif(TARGET.capability < 89, reason="The interpreter does not round FP8 as a GPU does")
def test_quantize_rows_matches_torch():
    rows = make_random_tensor(5, 80, dtype=DTYPE) * torch.tensor(
        [[0], [1e-4], [1], [7], [1e4]], device=DEVICE, dtype=DTYPE
    )
    (quantized, scales), (expected_quantized, expected_scales) = (
        quantize_rows(rows, TARGET),
        quantize_fp8(rows),
    )
    torch.testing.assert_close(scales, expected_scales)
    assert_matches(quantized.float(), expected_quantized.float())


@pytest.mark.parametrize(
    ("backbone", "changes"), [("smolvlm", {"depth": 3}), ("pi05", {"iar_reads_padding": True})]
)
def test_fused_network_matches_torch_network(backbone, changes):
    small_sizes = {
        "image_size": 16,
        "patch_size": 8,
        "pixel_shuffle": 1,
        "prompt_length": 12,
        "action_horizon": 4,
        "reference_horizon": 3,
        "heads": 2,
    }
    networks = build_networks(backbone, 1, kv_heads=1, **small_sizes | changes)
    arrays = repeat_probe(create_probe(networks[0], 2, range(9)), Bucket(1, 2, 12))[0]
    tensors = [torch.as_tensor(array, device=DEVICE) for array in arrays]
    reference, fused = (
        sample_actions(network, 1, *tensors) - torch.cat(tensors[5:7], 1) for network in networks
    )
    assert_matches(fused, reference)
