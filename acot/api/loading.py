"""`acot.load`, and the forms in which other functions accept a policy."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from acot.errors import ConfigError
from acot.serving.address import is_server_address
from acot.types import Embodiment, Plan, Request
from acot.utils.arguments import PathArgument, parse_path, translate_os_errors, validate_type

if TYPE_CHECKING:  # Each is imported when needed, so that a client does not import a checkpoint's modules.
    from acot.policies.network_policy import NetworkPolicy
    from acot.serving.client import RemotePolicy


class CustomPolicy(Protocol):
    """The members of `acot.Policy` that have no default."""

    @property
    def embodiment(self) -> Embodiment:
        """The robot that the policy controls."""
        ...

    def plan_batch(self, requests: Sequence[Request], /) -> list[Plan]:
        """Return one plan per request."""
        ...


PolicyArgument = PathArgument | CustomPolicy


def load(
    checkpoint: PathArgument,
    *,
    device: str = "auto",
    precision: str = "auto",
    flow_steps: int | None = None,
    embodiment: Embodiment | str | None = None,
    real_time: bool = True,
    adapt_to_pi: bool | None = None,
) -> NetworkPolicy | RemotePolicy:
    """Load a policy, or connect to a policy server.

    Args:
        checkpoint: A checkpoint, an export, a run directory (also `RUN@best` or `RUN@STEP`),
            `hf://owner/name`, or a server's `ws://` or `wss://` address.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        precision: `auto`, `float32`, `bfloat16`, `fp8` or `int8`. For an export, `auto` is the stored one.
        flow_steps: Euler steps of each expert. None uses the checkpoint's.
        embodiment: For a co-trained checkpoint, the name of one of its embodiments, as in `CKPT#NAME`, or a
            robot that exactly one matches. For an openpi server, which sends no metadata, its robot.
        real_time: On CUDA, whether kernels compile in the background. With False a plan waits for them, so
            that repeated runs give bit-identical results.
        adapt_to_pi: Whether training used openpi's ALOHA conversion. Only for an imported checkpoint with
            14 action dimensions that does not record it.

    Returns:
        The policy. A `RemotePolicy` for a server, which needs no torch.

    Raises:
        ConfigError: An argument is invalid, or has no effect on a server.
        AcotError: The checkpoint is missing or corrupt, or the server is unreachable.
    """
    parse_path("checkpoint", checkpoint)  # Only validated, because Path would alter a URL.
    checkpoint = os.fsdecode(checkpoint)
    validate_type("device", device, str, "a string such as 'cpu' or 'cuda:0'")
    validate_type("precision", precision, str, "a string such as 'float32'")
    validate_type("embodiment", embodiment, Embodiment | str | None, "an acot.Embodiment, a name or None")
    validate_type("adapt_to_pi", adapt_to_pi, bool | None, "True, False or None")
    if is_server_address(checkpoint):
        if (precision, flow_steps, adapt_to_pi) != ("auto", None, None):
            raise ConfigError(
                f"{checkpoint}: --precision, --flow-steps and --adapt-to-pi have no effect on a server. "
                "Pass them to `acot serve`."
            )
        if isinstance(embodiment, str) or "#" in checkpoint:
            raise ConfigError(
                f"{checkpoint}: a server has one embodiment. Select it with `acot serve CKPT#NAME`."
            )
        if device != "auto":
            warnings.warn(f"{checkpoint}: the device '{device}' has no effect on a server.", stacklevel=2)
        from acot.serving.client import RemotePolicy

        return RemotePolicy(checkpoint, embodiment)
    from acot.policies.network_policy import load_policy

    with translate_os_errors():
        return load_policy(checkpoint, device, precision, flow_steps, real_time, adapt_to_pi, embodiment)
