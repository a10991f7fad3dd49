"""The bookkeeping and the assertions that all conformance tests share."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from acot.registry import PluginError, describe_exception
from acot.utils.arrays import describe_array, is_rgb_image


class ConformanceError(PluginError):
    """A plugin violates its interface."""


class Checklist:
    """The checks that a plugin has passed. `subject` names it, as in "The robot 'ur5'"."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.passed_checks: list[str] = []

    @contextmanager
    def run_check(self, name: str) -> Iterator[None]:
        """Any exception in the block fails the check."""
        try:
            yield
        except Exception as error:
            message = f'{self.subject} failed the check "{name}": {describe_exception(error)}'
            raise ConformanceError(message) from error
        if name not in self.passed_checks:
            self.passed_checks.append(name)


def assert_true(condition: object, message: str) -> None:
    if not condition:
        raise ConformanceError(message)


def assert_finite_array(name: str, value: object, shape: tuple[int, ...]) -> None:
    if not (isinstance(value, np.ndarray) and value.shape == shape):
        raise ConformanceError(f"{name} must be an array {list(shape)}, got {describe_array(value)}.")
    assert_true(np.isfinite(value).all(), f"{name} must be finite, but contains NaN or infinity.")


def assert_rgb_image(name: str, value: object) -> None:
    assert_true(is_rgb_image(value), f"{name} must be uint8 [height, width, 3], got {describe_array(value)}.")
