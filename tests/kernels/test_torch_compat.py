"""Private torch APIs are used only in `torch_compat`, and its fallbacks match them."""

import re
from pathlib import Path

import pytest
import torch

import acot
from acot.kernels import cpu, torch_compat
from acot.kernels.linear import DenseLinear, create_linear

PRIVATE_API = re.compile(r"\btorch(\.\w+)*(\._[a-zA-Z]| import (\w+, )*_)|\btorch\.ops\.(?!aten\.)")


class TorchWithoutPrivateApis:
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(torch, name)


def test_private_torch_apis_are_isolated():
    root = Path(acot.__file__).parent
    files = [file for file in root.rglob("*.py") if PRIVATE_API.search(file.read_text(encoding="utf-8"))]
    assert files == [root / "kernels/torch_compat.py"]


def run_tensor_updates():
    torch.manual_seed(0)
    parameters, gradients, means, squares = ([torch.rand(3, 5), torch.rand(7)] for _ in range(4))
    torch_compat.add_tensors_(parameters, gradients, alpha=-0.5)
    torch_compat.scale_tensors_(parameters, 0.9)
    torch_compat.scale_tensors_(gradients, torch.tensor(0.7))
    torch_compat.interpolate_tensors_(means, gradients, 0.1)
    options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.95, "weight_decay": 0.01, "eps": 1e-8}
    for step, is_skipped in ((1, False), (2, True), (2, False)):
        flags = {"grad_scale": torch.tensor(2.0), "found_inf": torch.tensor(float(is_skipped))}
        torch_compat.apply_fused_adamw_(parameters, gradients, means, squares, step, **options, **flags)
    return parameters, means, squares


def test_tensor_update_fallbacks_match_private_apis(monkeypatch):
    expected = run_tensor_updates()
    monkeypatch.setattr(torch_compat, "torch", TorchWithoutPrivateApis())
    torch.testing.assert_close(run_tensor_updates(), expected, atol=0, rtol=0)


@pytest.mark.parametrize("feature", ["avx512_bf16", "amx_tile"])
def test_has_cpu_feature_works_without_get_capabilities(feature, monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    monkeypatch.setattr(torch.cpu, f"_is_{feature}_supported", lambda: True, raising=False)
    assert torch_compat.has_cpu_feature(feature)
    monkeypatch.delattr(torch.cpu, f"_is_{feature}_supported")
    assert not torch_compat.has_cpu_feature(feature)


def test_create_linear_falls_back_without_onednn_operators(monkeypatch):
    monkeypatch.setitem(torch_compat._ONEDNN_OPERATORS, "mkldnn", ("_removed_operator",))
    monkeypatch.setattr(torch_compat, "has_onednn_operators", torch_compat.has_onednn_operators.__wrapped__)
    assert not cpu.has_onednn(torch.device("cpu"))
    assert type(create_linear(torch.eye(4), None, torch.float32, torch.float32)) is DenseLinear
