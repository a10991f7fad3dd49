import pytest


@pytest.fixture(autouse=True)
def unset_api_key(monkeypatch):
    monkeypatch.delenv("ACOT_API_KEY", raising=False)
