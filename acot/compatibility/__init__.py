"""Checks that a policy or a dataset is compatible with an arm, a suite, a client or another dataset.

Throughout, `expected` is the policy or the first dataset, and `actual` is its counterpart.
Shapes: S state dimensions, A action dimensions.
"""

from acot.compatibility.cameras import match_cameras, rename_cameras, summarize_mix
from acot.compatibility.check import find_mismatches, validate_compatibility, validate_state
from acot.compatibility.conversion import create_converter
from acot.compatibility.limits import find_range_warnings, get_measured_indices, validate_plan
from acot.compatibility.mismatch import Mismatch, raise_mismatches

__all__ = [
    "Mismatch",
    "create_converter",
    "find_mismatches",
    "find_range_warnings",
    "get_measured_indices",
    "match_cameras",
    "raise_mismatches",
    "rename_cameras",
    "summarize_mix",
    "validate_compatibility",
    "validate_plan",
    "validate_state",
]
