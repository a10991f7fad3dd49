"""Conformance tests for the authors of plugins. `acot check-plugin` runs them, and so can a test suite.

Each function returns the names of the checks that passed, or raises `ConformanceError` at the first failure.
"""

from importlib import import_module
from typing import Any

from acot.conformance.checklist import ConformanceError as ConformanceError

# Imported on first use: the robots import MuJoCo, which fixes its renderer before a suite can select one.
_MODULES_BY_NAME = {
    "check_backbone": "backbone",
    "check_cameras": "camera",
    "check_dataset_format": "dataset_format",
    "check_robot": "robot",
    "check_suite": "suite",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module '{__name__}' has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)
