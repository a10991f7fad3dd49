"""The NumPy interface between a policy and an inference backend. All values are normalized.

Shapes: B requests, N samples, C cameras, P prompt tokens, H action horizon, R reference horizon, A action
dimensions.
"""

from typing import NamedTuple, Protocol

import numpy as np

from acot.config import ModelConfig


class InputArrays(NamedTuple):
    images: np.ndarray  # `model_config.image_dtype` [B, C, size, size, 3]
    image_mask: np.ndarray  # bool [B, C]
    tokens: np.ndarray  # int64 [B, P]
    token_mask: np.ndarray  # bool [B, P]
    state: np.ndarray  # float32 [B, state_dim]

    def trim_padding(self, model_config: ModelConfig, min_camera_count: int = 0) -> "InputArrays":
        """Drop trailing cameras and prompt positions that no request uses, unless the IAR reads padding."""
        if model_config.keeps_padding:
            return self
        camera_count, prompt_length = (
            np.flatnonzero(mask.any(0)).max(initial=-1) + 1 for mask in (self.image_mask, self.token_mask)
        )
        camera_count = max(camera_count, min_camera_count)
        return InputArrays(
            self.images[:, :camera_count],
            self.image_mask[:, :camera_count],
            self.tokens[:, :prompt_length],
            self.token_mask[:, :prompt_length],
            self.state,
        )


class ActionArrays(NamedTuple):
    actions: np.ndarray  # float32 [N, H, A]
    reference: np.ndarray  # float32 [N, R, A]


class Sampler(Protocol):
    @property
    def precision(self) -> str: ...

    @property
    def device(self) -> str: ...

    @property
    def flow_steps(self) -> int:
        """The number of Euler steps for each expert."""

    def sample(
        self,
        inputs: InputArrays,
        noise: ActionArrays,
        request_indices: np.ndarray,
        has_reference: np.ndarray,
        action_prefix_mask: np.ndarray,
    ) -> ActionArrays:
        """`request_indices` [N] is the request of each sample, in ascending order.

        Where `has_reference` [N] is True, `noise.reference` holds a reference to use unchanged. Where
        `action_prefix_mask` [N, H] is True, `noise.actions` holds an action to use unchanged.
        """

    def warm_up(self, requests: int = 1, samples: int = 1) -> None:
        """Compile ahead of time for calls with up to `requests` requests, of 1 or `samples` samples each."""
