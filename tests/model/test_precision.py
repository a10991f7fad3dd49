import pytest
import torch

from acot.config import ModelConfig
from acot.errors import ConfigError
from acot.kernels import cpu, torch_compat
from acot.model.precision import resolve_precision

MODES = ("training", "resume_float32", "inference")
FP32, BF16 = "float32", "bfloat16"


@pytest.mark.parametrize(
    ("settings", "device", "expected"),
    [
        ({"backbone": "tiny"}, "cpu", (FP32, FP32, FP32)),
        ({"backbone": "tiny"}, "cuda", (FP32, FP32, FP32)),
        ({"backbone": "tiny", "language_width": 2048, "language_mlp": 2048}, "cpu", (FP32, FP32, FP32)),
        ({"backbone": "pi05"}, "cpu", (BF16, FP32, BF16)),
        ({"backbone": "pi05"}, "cuda", (BF16, BF16, BF16)),
        ({"backbone": "pi05"}, "mps", (FP32, FP32, FP32)),
        ({"backbone": "smolvlm"}, "cpu", (BF16, FP32, BF16)),
        ({"backbone": "smolvlm", "language_width": 384}, "cpu", (FP32, FP32, BF16)),
        ({"backbone": "smolvlm", "language_width": 512, "language_mlp": 1024}, "cpu", (BF16, FP32, FP32)),
        ({"backbone": "smolvlm", "language_width": 64}, "cuda", (BF16, BF16, FP32)),
    ],
)
@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_resolve_precision_auto(settings, device, expected, has_bfloat16, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16)
    monkeypatch.setattr(cpu, "has_onednn", lambda device: device.type == "cpu")
    monkeypatch.setattr(torch_compat, "has_cpu_feature", lambda _: has_bfloat16)
    config = ModelConfig(**settings)
    actual = tuple(resolve_precision("auto", config, torch.device(device), mode) for mode in MODES)
    assert actual == (expected if has_bfloat16 else (FP32, FP32, FP32))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("requested", [FP32, BF16])
def test_resolve_precision_keeps_explicit_value(requested, mode):
    assert resolve_precision(requested, ModelConfig(), torch.device("cpu"), mode) == requested


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_resolve_precision_rejects_int8_without_cpu(device):
    with pytest.raises(ConfigError, match="Choose bfloat16"):
        resolve_precision("int8", ModelConfig(), torch.device(device), "inference")


@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_resolve_precision_rejects_fp8_without_cuda(device):
    with pytest.raises(ConfigError, match=f"compute capability 8.9.*'{device}'"):
        resolve_precision("fp8", ModelConfig(), torch.device(device), "inference")


def test_resolve_precision_rejects_quantized_training():
    with pytest.raises(ConfigError, match=r"'int8'\. Choose from: auto, float32, bfloat16\."):
        resolve_precision("int8", ModelConfig(), torch.device("cpu"), "training")
