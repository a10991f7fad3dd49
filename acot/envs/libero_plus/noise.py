"""Applies LIBERO-Plus's sensor noise functions to a single image."""

from collections.abc import Sequence
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

NOISE_FUNCTIONS = ("motion_blur", "gaussian_blur", "zoom_blur", "fog", "glass_blur")
SEVERITY_COUNT = 10  # Levels 1 to 10 use the first function, 11 to 20 the second, and so on.
RANDINT_BATCH_SIZE = 2**14


class BatchedRandomState:
    """Replaces `np.random` in the noise functions. It yields the same values as after seeding."""

    def __init__(self, seed: Sequence[int]) -> None:
        self._rng = np.random.RandomState(np.random.SeedSequence(seed).generate_state(4))
        self.uniform = self._rng.uniform
        self._pairs: list[list[int]] = []

    def randint(self, low: int, high: int, size: tuple[int]) -> list[int]:
        """Glass blur calls this per pixel with constant arguments, which takes seconds without batching."""
        if not self._pairs:
            self._pairs = self._rng.randint(low, high, (RANDINT_BATCH_SIZE, *size))[::-1].tolist()
        return self._pairs.pop()


def add_noise(wrapper: ModuleType, image: np.ndarray, level: int, seed: Sequence[int]) -> np.ndarray:
    """uint8 [height, width, 3] in and out. `wrapper` is LIBERO-Plus's `env_wrapper`."""
    from PIL import Image

    function_index, severity = divmod(level - 1, SEVERITY_COUNT)
    # The module uses two names that NumPy 2 removed, and the noise must not depend on earlier images.
    overrides: dict[str, Any] = {
        "fromstring": np.frombuffer,
        "float_": np.float64,
        "random": BatchedRandomState(seed),
    }
    with patch.object(wrapper, "np", SimpleNamespace(**vars(np) | overrides)):
        noisy_image = getattr(wrapper, NOISE_FUNCTIONS[function_index])(
            Image.fromarray(image), severity=severity + 1
        )
    return noisy_image.astype(np.uint8)
