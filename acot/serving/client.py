"""The client of a policy server: `acot serve`, or a stock openpi server."""

import hashlib
import json
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from pydantic import ValidationError

from acot.checkpoints.manifest import Manifest
from acot.codec.codec import Codec, resize_image, resize_with_padding
from acot.compatibility.signature import Signature
from acot.control.blending import blend_with_previous
from acot.errors import AcotError
from acot.monitoring.monitor import Monitor, ThresholdWarning
from acot.serving.address import parse_address
from acot.serving.connection import ClientConnection
from acot.serving.layouts import build_stock_request, select_layout
from acot.serving.messages import (
    ACOT_KEY,
    BATCH_KEY,
    CHECK_KEY,
    PolicyDescription,
    ServerMetadata,
    decode_plan,
    encode_options,
)
from acot.serving.serialization import MEGABYTE, pack_message, parse_numeric_array
from acot.types import Embodiment, Observation, Plan, Policy, PolicyMetadata, Request

STOCK_IMAGE_SIZE = 224  # As in openpi's clients


class ServerWarning(UserWarning):
    """A warning of the served policy, such as one about out-of-vocabulary words."""


class CheckpointUnavailableError(AcotError, AttributeError):
    """An attribute of the checkpoint was requested from a remote policy."""


class RemotePolicy(Policy):
    """A policy that runs on a server. Create one with `acot.load("ws://host:port")`.

    After a timeout or a lost connection, the next request reconnects. No request is sent twice.

    Args:
        address: `ws://host:port` or `wss://host:port`, with client options in its query string.
        embodiment: The robot, for a stock openpi server. `acot serve` sends its own.

    Raises:
        AcotError: If `address` is invalid, the connection fails, or a required `embodiment` is missing.
    """

    def __init__(self, address: str, embodiment: Embodiment | None = None) -> None:
        self.url, self.options = parse_address(address)
        self._connection, self._lock = ClientConnection(self.url, self.options), threading.Lock()
        self._server_metadata = self._parse_server_metadata(self._connection)
        if self._server_metadata:
            self.description = self._server_metadata.policy
        elif embodiment:
            self.description = PolicyDescription(embodiment=embodiment)
            order = self.options.cameras.split(",") if self.options.cameras else None
            self._layout, self._cameras = select_layout(embodiment.cameras, self.options.layout, order)
        else:
            self.close()
            raise AcotError(
                f"{self.url}: this is a stock openpi server, which sends no embodiment. "
                "Use it with `acot run` or `acot eval --suite`, or pass embodiment to acot.load."
            )
        self.embodiment = self.description.embodiment
        self.metadata = self._build_metadata()

    def _build_metadata(self) -> PolicyMetadata:
        description = self.description
        # A stock server does not confirm `embodiment`, so an arm's profile must declare units and frequency.
        is_stock = self._server_metadata is None
        signature = Signature(self.embodiment.keep_only_names()) if is_stock else description.signature
        metadata = PolicyMetadata(self.url, image_size=description.image_size, signature=signature)
        if conditions := description.score_conditions:
            return replace(
                metadata,
                checksum=conditions.checksum,
                precision=conditions.precision,
                flow_steps=conditions.flow_steps,
            )
        # The weights are unknown. Evaluation logs store this digest, so its input must not change.
        options = self.options.model_dump(include={"layout", "cameras"})
        later_fields = {"embodiment": {"action_space"}, "data_summary": {"motion_gains"}}
        identity = json.dumps(
            [self.url, description.model_dump_json(exclude=later_fields), options], sort_keys=True
        )
        return replace(metadata, checksum=hashlib.blake2b(identity.encode(), digest_size=8).hexdigest())

    @property
    def manifest(self) -> Manifest:
        """Not available from a server."""
        self._raise_checkpoint_unavailable()

    @property
    def codec(self) -> Codec:
        """Not available from a server."""
        self._raise_checkpoint_unavailable()

    @property
    def directory(self) -> Path:
        """Not available from a server."""
        self._raise_checkpoint_unavailable()

    def _raise_checkpoint_unavailable(self) -> NoReturn:
        raise CheckpointUnavailableError(
            f"{self.url}: this operation needs the checkpoint directory, but a server returns only plans."
        )

    def close(self) -> None:
        """Close the connection. A later request reconnects."""
        self._connection.close()

    def monitor(self, replan_every: int | None = None) -> Monitor | None:
        """Create a failure monitor for one episode.

        Args:
            replan_every: Control steps between plans. None is half a chunk, the only interval for which a
                server provides a threshold.

        Returns:
            A new monitor, or None if the server sends no action statistics.
        """
        scale, threshold = self.description.monitor_scale, self.description.monitor_threshold
        conditions = self.description.score_conditions
        if threshold is not None and conditions and replan_every not in (None, conditions.replan_interval):
            threshold = None
            warnings.warn(
                f"{self.url}: the threshold was calibrated for replan interval "
                f"{conditions.replan_interval}, not {replan_every}, so the monitor raises no alarms.",
                ThresholdWarning,
                stacklevel=1,
            )
        if scale is None:
            return None
        return Monitor(np.array(scale), threshold, conditions, self.description.rotations)

    def check_instruction(self, instruction: str) -> None:
        """Let the served policy validate an instruction. Its warnings become a `ServerWarning`.

        Args:
            instruction: The task, in natural language.

        Raises:
            AcotError: If the policy rejects `instruction`. For a stock server, only if it is empty.
        """
        if self._server_metadata:
            self._emit_server_warning(self._send_request({CHECK_KEY: instruction}))
        elif not instruction.strip():
            raise AcotError("The instruction is empty.")

    def plan_batch(self, requests: Sequence[Request]) -> list[Plan]:
        """Send requests to the server, split into batches within its limits.

        Args:
            requests: The requests, possibly none.

        Returns:
            One plan per request.

        Raises:
            AcotError: If a request is invalid, the connection fails or times out, or a reply is invalid.
        """
        if not self._server_metadata:
            return [self._plan_on_stock_server(request) for request in requests]
        messages = [self._encode_request(request) for request in requests]
        max_bytes = self._server_metadata.max_message_bytes
        request_bytes = max((len(pack_message({BATCH_KEY: [message]})) for message in messages), default=1)
        if request_bytes > max_bytes:
            raise AcotError(
                f"{self.url}: a request has {request_bytes / MEGABYTE:.1f} MB, but the server's limit is "
                f"{max_bytes / MEGABYTE:.3g} MB. Increase its --max-message-mb."
            )
        batch_size = min(self._server_metadata.max_batch, max_bytes // request_bytes)
        action_dim, plans = self.embodiment.action_dim, []
        for start in range(0, len(requests), batch_size):
            batch = requests[start : start + batch_size]
            replies = self._send_request({BATCH_KEY: messages[start : start + batch_size]}).get(BATCH_KEY)
            with self._translate_reply_errors():
                if not isinstance(replies, list) or list(map(type, replies)) != [dict] * len(batch):
                    raise AcotError(f"'{BATCH_KEY}' must be a list of {len(batch)} maps.")
                for request, reply in zip(batch, replies, strict=True):
                    plans.append(decode_plan(reply.get(ACOT_KEY), action_dim, request.samples))
                    self._emit_server_warning(reply)
        return plans

    def _encode_request(self, request: Request) -> dict[str, Any]:
        """Resize the images as the policy would, which shrinks the message without changing the plan."""
        observation, image_size = request.observation, self.description.image_size
        cameras = {camera: camera for camera in self.embodiment.cameras}
        return {
            "images": _prepare_images(observation, cameras, resize_image, image_size),
            "state": parse_numeric_array("state", observation.state, self.embodiment.state_dim),
            "prompt": observation.instruction,
            ACOT_KEY: encode_options(request),
        }

    def _plan_on_stock_server(self, request: Request) -> Plan:
        """A stock server draws its own noise and ignores the previous plan, so the client blends chunks."""
        if request.reference is not None:
            raise AcotError(f"{self.url}: a stock openpi server accepts no reference.")
        if request.samples < 1:
            raise AcotError(f"Request.samples must be at least 1, got {request.samples}.")
        observation, action_dim = request.observation, self.embodiment.action_dim
        images = _prepare_images(observation, self._cameras, resize_with_padding, STOCK_IMAGE_SIZE)
        state = parse_numeric_array("state", observation.state, self.embodiment.state_dim)
        message = build_stock_request(self._layout, images, state, observation.instruction)
        try:
            replies = [self._send_request(message) for _ in range(request.samples)]
        except AcotError as error:
            if "KeyError" not in str(error) and "ValueError" not in str(error):
                raise
            raise AcotError(
                f"{error}. The request had layout '{self._layout}' and cameras {', '.join(self._cameras)}. "
                "To change them, add ?layout=NAME&cameras=A,B."
            ) from None

        def stack_trajectories(key: str, stride: int) -> tuple[np.ndarray, np.ndarray]:
            samples = [parse_numeric_array(key, reply.get(key), None, action_dim) for reply in replies]
            if len(lengths := {len(sample) for sample in samples}) > 1:
                raise AcotError(f"'{key}' must have the same length in all samples, got {sorted(lengths)}.")
            return np.array(samples, np.float32), np.arange(len(samples[0])) * stride

        with self._translate_reply_errors():
            chunks, steps = stack_trajectories("actions", 1)
            references = reference_steps = None
            if stride := self.options.reference_stride:  # The reply has no timesteps for the reference.
                references, reference_steps = stack_trajectories("coarse_actions", stride)
        return Plan(blend_with_previous(chunks, request, self.embodiment), steps, references, reference_steps)

    def _send_request(self, message: dict[str, Any]) -> dict[str, Any]:
        data = pack_message(message)
        with self._lock:
            if not self._connection.is_open:
                self._connection.close()
                connection = ClientConnection(self.url, self.options)
                metadata = self._parse_server_metadata(connection)
                if (metadata and metadata.policy) != (self._server_metadata and self._server_metadata.policy):
                    connection.close()
                    raise AcotError(f"{self.url}: the served policy has changed. Restart the client.")
                self._connection, self._server_metadata = connection, metadata
            return self._connection.send_request(data)

    def _parse_server_metadata(self, connection: ClientConnection) -> ServerMetadata | None:
        """Return None for a stock openpi server."""
        if ACOT_KEY not in connection.metadata:
            return None
        try:  # JSON encoding rejects NumPy arrays, which would expand into millions of objects.
            return ServerMetadata.model_validate_json(json.dumps(connection.metadata[ACOT_KEY]))
        except (ValidationError, TypeError):
            connection.close()
            raise AcotError(
                f"{self.url}: the server's metadata is invalid, or from a newer release of acot."
            ) from None

    def _emit_server_warning(self, reply: dict[str, Any]) -> None:
        if isinstance(warning := reply.get("warning"), str):
            warnings.warn(self._connection.sanitize_text(warning), ServerWarning, stacklevel=1)

    @contextmanager
    def _translate_reply_errors(self) -> Iterator[None]:
        try:
            yield
        except AcotError as error:
            self.close()
            raise AcotError(f"{self.url}: the server's reply is not a valid plan. {error}") from None


def _prepare_images(
    observation: Observation,
    cameras: Mapping[str, str],
    resize: Callable[[np.ndarray, int], np.ndarray],
    image_size: int | None,
) -> dict[str, np.ndarray]:
    """`cameras` maps each name in the request to the observation's camera."""
    images = {}
    for name, camera in cameras.items():
        image = np.asarray(observation.images.get(camera, ()))
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
            actual = f"{image.dtype} {image.shape}" if camera in observation.images else "none"
            raise AcotError(
                f"The camera '{camera}' must have a uint8 RGB image (height, width, 3), got {actual}."
            )
        images[name] = resize(image, image_size) if image_size else image
    return images
