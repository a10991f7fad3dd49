"""The optimized inference network matches the trained network."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import acot
from acot.checkpoints.manifest import MODEL_KIND, find_checkpoint, read_manifest, write_manifest
from acot.checkpoints.tensor_io import convert_weights, open_policy_weights, write_tensors
from acot.kernels import cpu
from acot.kernels.linear import Fp8Linear, Int8Linear, quantize_fp8
from acot.kernels.quantization import dequantize_int8, quantize_int8
from acot.model.meta_init import use_meta_init
from tests.golden.cases import CASES, GoldenCase
from tests.model.test_network import build_network
from tests.networks import build_optimized_network

CPU = torch.device("cpu")
requires_x86 = pytest.mark.skipif(not cpu.has_onednn(CPU), reason="int8 requires an x86 CPU")
REDUCED_PRECISIONS = ["bfloat16", pytest.param("int8", marks=requires_x86)]
ARCHITECTURES = [
    ("tiny", True, "downsample", {}),
    ("tiny", False, "none", {"tiny_vision": "pointers", "predicts": "rows"}),
    ("pi05", True, "pooling", {"agp": "authors"}),
    ("smolvlm", False, "query", {"agp": "authors", "state_token": True}),
]
HAS_REFERENCE, ACTION_PREFIX_MASK = torch.tensor([False, True]), torch.arange(10) < torch.tensor([[3], [0]])


def sample_with_and_without_masks(network, inputs, noise, steps=3):
    with torch.inference_mode():
        context = network.encode(inputs)
        results = [
            network.sample(context, noise, *masks, steps)
            for masks in ((None, None), (HAS_REFERENCE, ACTION_PREFIX_MASK))
        ]
        return torch.cat([part for samples in results for part in samples], 1)


def make_request(seed=0):
    rng = np.random.default_rng(seed)
    images = {name: rng.integers(256, size=(64, 64, 3), dtype=np.uint8) for name in ("front", "wrist")}
    return acot.Request(acot.Observation(images, np.full(7, 0.1), "pick the red cube"), seed)


@pytest.mark.parametrize("name", CASES)
def test_optimized_network_matches_golden_actions(name, large_model_kernels):
    case = GoldenCase(name)
    case.network = build_optimized_network(case.network)
    actions, reference = case.sample()
    torch.testing.assert_close(actions, case.expected["sampled_actions"], atol=5e-3, rtol=0)
    if case.config.ear:
        torch.testing.assert_close(reference, case.expected["sampled_coarse_actions"], atol=5e-3, rtol=0)


@pytest.mark.parametrize(("backbone", "ear", "iar", "changes"), ARCHITECTURES)
@pytest.mark.parametrize("processor", ["native", "without bfloat16", "Arm"])
def test_optimized_network_is_accurate_at_each_precision(
    backbone, ear, iar, changes, processor, large_model_kernels, monkeypatch
):
    if processor != "native":
        monkeypatch.setattr(cpu, "has_bfloat16" if processor != "Arm" else "has_onednn", lambda _: False)
    network, inputs, noise = build_network(backbone, ear, iar, **changes)
    expected = sample_with_and_without_masks(network, inputs, noise)
    tolerances = {"float32": 1e-4, "bfloat16": 0.02} | ({"int8": 0.04} if cpu.has_onednn(CPU) else {})
    errors = []
    for precision in tolerances:
        actual = sample_with_and_without_masks(build_optimized_network(network, precision, 3), inputs, noise)
        errors.append((actual - expected).std() / expected.std())
    assert np.less(errors, list(tolerances.values())).all(), errors
    assert errors[0] < errors[1] / 10


@pytest.mark.parametrize(("backbone", "ear", "iar", "changes"), ARCHITECTURES)
def test_attention_arguments_have_one_dtype(backbone, ear, iar, changes, monkeypatch):
    """CUDA rejects a float32 mask with bfloat16 queries, which a CPU accepts."""
    monkeypatch.setattr(cpu, "has_bfloat16", lambda _: True)
    monkeypatch.setattr(cpu, "has_onednn", lambda _: False)
    dtypes = set()

    class AttentionDtypeRecorder(TorchFunctionMode):
        def __torch_function__(self, func, _, args=(), kwargs=None):
            if func is torch.nn.functional.scaled_dot_product_attention:
                dtypes.update(part.dtype for part in args if part is not None)
            return func(*args, **kwargs or {})

    network, inputs, noise = build_network(backbone, ear, iar, **changes)
    optimized = build_optimized_network(network, "bfloat16", 1)
    with AttentionDtypeRecorder():
        sample_with_and_without_masks(optimized, inputs, noise, 1)
    assert dtypes - {torch.bool} == {torch.bfloat16}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_apply_gelu_matches_torch(dtype):
    values = torch.cat([torch.linspace(-12, 12, 9001), torch.tensor([-1e4, 1e4, -1e20, 1e20])]).to(dtype)
    expected = torch.nn.functional.gelu(values.double(), approximate="tanh")
    tolerances = {"atol": 1e-6, "rtol": 1e-6} if dtype == torch.float32 else {"atol": 6e-4, "rtol": 2**-8}
    torch.testing.assert_close(cpu.apply_gelu(values).double(), expected, **tolerances)


@pytest.mark.parametrize("input_count", [7, 24, 80, 576])
def test_quantize_int8_round_trip_is_exact(input_count):
    torch.manual_seed(input_count)
    weight = torch.randn(200, input_count) * torch.logspace(-6, 3, 200)[:, None]
    weight[5] = 0
    quantized, scales = quantize_int8(weight)
    dequantized = dequantize_int8(quantized, scales)
    assert ((dequantized - weight).norm(dim=1) <= 0.015 * weight.norm(dim=1)).all()
    torch.testing.assert_close(quantize_int8(dequantized), (quantized, scales), atol=0, rtol=0)


def compute_outlier_error():
    """Two input channels and one row are outliers. As is typical, the weights ignore those channels."""
    torch.manual_seed(0)
    rows, weight, bias = torch.randn(40, 256), torch.randn(64, 256), torch.randn(64)
    rows[:, [3, 100]], weight[:, [3, 100]] = 60, 0
    rows[0] *= 1000
    rows[1] = 0
    dtype = torch.bfloat16 if cpu.has_bfloat16(CPU) else torch.float32
    actual, expected = Int8Linear(weight, bias, dtype)(rows), rows @ weight.T + bias
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


@requires_x86
def test_int8_linear_is_accurate_with_outliers():
    assert compute_outlier_error() < 0.085  # Without the Hadamard transform, the error is 0.14.


@requires_x86
def test_int8_linear_does_not_saturate_without_vnni():
    program = """
import torch
from acot.kernels.linear import Int8Linear
linear = Int8Linear(torch.ones(32, 256), None, torch.float32)
print(linear.zero_point, round(linear(torch.ones(20, 256)).mean().item()))
"""
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    completed = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
    )
    assert completed.stdout.split() == ["64", "256"]


@requires_x86
def test_int8_linear_propagates_nan():
    rows = torch.ones(2, 64)
    rows[0, 5] = torch.nan
    actual = Int8Linear(torch.ones(8, 64), None, torch.float32)(rows)
    assert actual[0].isnan().all()
    assert actual[1].isfinite().all()


@pytest.mark.parametrize("precision", REDUCED_PRECISIONS)
def test_converted_weights_give_identical_actions(precision, trained_run, tmp_path):
    manifest = read_manifest(directory := find_checkpoint(str(trained_run)))
    tensors = dict(convert_weights(precision, manifest.codec, open_policy_weights(directory, manifest)))
    assert tensors["head.layers.0.down.weight"].dtype == getattr(torch, precision)
    write_manifest(tmp_path, manifest, write_tensors(tmp_path, MODEL_KIND, tensors.items()))
    source, stored = (acot.load(name, precision=precision, device="cpu") for name in (directory, tmp_path))
    expected, actual = (policy.plan_batch([make_request()])[0].actions for policy in (source, stored))
    assert (actual == expected).all()


def test_plan_batch_is_thread_safe(trained_run):
    policy = acot.load(trained_run, flow_steps=3)
    assert policy.flow_steps == 3
    requests = [[replace(make_request(seed), samples=1 + seed % 2)] for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for batch, (plan,) in zip(requests, pool.map(policy.plan_batch, requests), strict=True):
            np.testing.assert_allclose(plan.actions, policy.plan_batch(batch)[0].actions, atol=1e-5)


def test_fp8_quantizes_only_aligned_backbone_matrices(monkeypatch):
    monkeypatch.setattr(cpu, "has_onednn", lambda _: False)
    monkeypatch.setattr(cpu, "has_bfloat16", lambda _: True)
    network, inputs, noise = build_network(
        "pi05", language_width=32, language_mlp=24, vision_width=16, depth=2
    )
    quantized_network = build_optimized_network(network, "fp8", 3)
    names = {name for name, module in quantized_network.named_modules() if isinstance(module, Fp8Linear)}
    assert {name.rpartition(".")[2] for name in names} == {
        *("query", "key", "value", "out", "up", "down", "qkv", "attention_out", "gate_up")
    }
    assert all(name.startswith("backbone.") for name in names)
    assert "backbone.layers.0.down" not in names  # It has 24 inputs.
    expected = sample_with_and_without_masks(network, inputs, noise)
    assert (
        sample_with_and_without_masks(quantized_network, inputs, noise) - expected
    ).std() < 0.04 * expected.std()


def test_fp8_linear_is_accurate_at_any_input_scale():
    torch.manual_seed(0)
    rows, weight = torch.randn(6, 64) * torch.logspace(-6, 6, 6)[:, None], torch.randn(32, 64)
    actual, expected = Fp8Linear(*quantize_fp8(weight), None, torch.float32)(rows), rows @ weight.T
    assert ((actual - expected).norm(dim=1) < 0.06 * expected.norm(dim=1)).all()


def test_meta_init_applies_in_place_transpose():
    with use_meta_init():
        assert torch.empty(2, 3).normal_().t_().shape == (3, 2)


def test_load_works_after_main_thread_exits(trained_run):
    program = f"""
import threading, acot, acot.inference.torch_sampler
def load_policy():
    threading.main_thread().join()
    print(acot.load({str(trained_run)!r}, device="cpu").precision)
threading.Thread(target=load_policy).start()
"""
    completed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert completed.stdout == "float32\n", completed.stderr
