import pytest

from acot.kernels import cpu, linear
from acot.model import weight_dtypes


@pytest.fixture
def large_model_kernels(monkeypatch):
    """Make small networks select the same kernels as full-size ones."""
    monkeypatch.setattr(weight_dtypes, "SMALL_MATRIX_ELEMENTS", 0)
    monkeypatch.setattr(cpu, "MIN_GELU_ELEMENTS", 0)
    monkeypatch.setattr(cpu, "MIN_ATTENTION_MULTIPLICATIONS", 0)
    monkeypatch.setattr(linear, "SMALL_MATRIX_ELEMENTS", 0)
    monkeypatch.setattr(linear, "MIN_ONEDNN_MULTIPLICATIONS", 0)
