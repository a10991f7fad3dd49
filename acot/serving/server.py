"""A websocket server for any Policy. The caller's thread plans; another handles connections and /healthz."""

import asyncio
import hashlib
import hmac
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from http import HTTPStatus

import numpy as np
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request as HandshakeRequest
from websockets.http11 import Response

from acot.compatibility.signature import get_signature
from acot.errors import AcotError, ConfigError, suggest_choice
from acot.serving.address import format_authorization
from acot.serving.batcher import RequestBatcher
from acot.serving.config import ServerConfig
from acot.serving.connection import SILENT_LOGGER
from acot.serving.messages import PolicyDescription, ServerMetadata
from acot.serving.serialization import MEGABYTE
from acot.serving.session import ClientSession
from acot.types import Observation, Policy, Request, ensure_policy

MAX_PENDING_HANDSHAKES = 128  # Each handshake times out after 10 s.
SHUTDOWN_TIMEOUT_SECONDS = 2  # The timeout for the closing handshakes


def describe_policy(policy: Policy) -> PolicyDescription:
    signature, monitor = get_signature(policy), policy.monitor()
    return PolicyDescription(
        embodiment=policy.embodiment,
        state_statistics=signature.state,
        action_statistics=signature.actions,
        relative=dict(signature.relative),
        data_summary=signature.summary,
        image_size=policy.metadata.image_size,
        rotations=monitor.rotations if monitor else None,
        monitor_scale=monitor.scale.tolist() if monitor else None,
        monitor_threshold=monitor.threshold if monitor else None,
        score_conditions=monitor.conditions if monitor else None,
    )


class PolicyServer:
    """Serves one policy in openpi's protocol. Call `process_requests` inside `start_listening`."""

    def __init__(self, policy: Policy, config: ServerConfig) -> None:
        policy = ensure_policy(policy)
        cameras = policy.embodiment.cameras
        for camera in config.cameras:
            if camera not in cameras:
                raise ConfigError(
                    f"--camera: the policy has no camera '{camera}'. {suggest_choice(camera, cameras)}"
                )
        self.config = config
        self.batcher = RequestBatcher(policy, config)
        self.metadata = ServerMetadata(
            policy=describe_policy(policy),
            max_batch=min(config.max_batch, config.max_queue),
            max_message_bytes=config.max_message_mb * MEGABYTE,
        )
        self._connections: set[ServerConnection] = set()
        self._accepted_connections: set[ServerConnection] = set()

    def warm_up(self, instruction: str) -> None:
        """Plan once, so that no client waits for kernels to load, and a broken policy fails early."""
        description = self.metadata.policy
        embodiment, statistics = description.embodiment, description.state_statistics
        image_size = description.image_size or 224
        images = {camera: np.zeros((image_size, image_size, 3), np.uint8) for camera in embodiment.cameras}
        state = np.array(statistics.mean if statistics else [0] * embodiment.state_dim, np.float32)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            self.batcher.policy.plan_batch([Request(Observation(images, state, instruction))])

    def process_requests(self, stop_event: threading.Event) -> None:
        """Plan in the calling thread until `stop_event` is set."""
        while not stop_event.is_set():
            self.batcher.process_batch(timeout=0.05)

    @contextmanager
    def start_listening(self) -> Iterator[str]:
        """Yield the server's URL. Requests are queued until `process_requests` is called."""
        port: Future[int] = Future()
        shutdown: Future[None] = Future()
        thread = threading.Thread(
            target=lambda: asyncio.run(self._serve_connections(port, shutdown)), daemon=True
        )
        thread.start()
        host = f"[{self.config.host}]" if ":" in self.config.host else self.config.host
        try:
            if error := port.exception():
                cause = getattr(error, "strerror", None) or error
                raise AcotError(
                    f"Cannot listen on {host}:{self.config.port}: {cause}. Choose another --port or --host."
                )
            yield f"{'wss' if self.config.tls else 'ws'}://{host}:{port.result()}"
        finally:
            shutdown.set_result(None)
            thread.join()

    async def _serve_connections(self, port: Future[int], shutdown: Future[None]) -> None:
        connections, accepted_connections = self._connections, self._accepted_connections

        class TrackedConnection(ServerConnection):
            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                super().connection_made(transport)
                connections.add(self)
                if len(connections) - len(accepted_connections) > MAX_PENDING_HANDSHAKES:
                    self.transport.abort()

            def connection_lost(self, exc: Exception | None) -> None:
                connections.discard(self)
                accepted_connections.discard(self)
                super().connection_lost(exc)

        try:
            server = await serve(
                self._handle_connection,
                self.config.host,
                self.config.port,
                ssl=self.config.tls,
                process_request=self._process_handshake,
                create_connection=TrackedConnection,
                server_header=None,
                compression=None,
                max_size=self.metadata.max_message_bytes,
                max_queue=1,
                close_timeout=SHUTDOWN_TIMEOUT_SECONDS,
                logger=SILENT_LOGGER,
            )
        except Exception as error:
            port.set_exception(error)
            return
        port.set_result(next(iter(server.sockets)).getsockname()[1])
        await asyncio.wrap_future(shutdown)
        server.close()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(server.wait_closed(), SHUTDOWN_TIMEOUT_SECONDS)
        for connection in list(connections):
            connection.transport.abort()
        await server.wait_closed()

    def _process_handshake(self, connection: ServerConnection, request: HandshakeRequest) -> Response | None:
        """Return an HTTP response, or None to accept the websocket."""
        if "Origin" in request.headers:  # Browsers always send it, and let any page connect to loopback.
            return connection.respond(HTTPStatus.FORBIDDEN, "Connections from web pages are not allowed.\n")
        if request.path.partition("?")[0] == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        authorization = ", ".join(request.headers.get_all("Authorization"))
        if (api_key := self.config.api_key) and not hmac.compare_digest(
            _compute_digest(authorization), _compute_digest(format_authorization(api_key))
        ):
            return connection.respond(
                HTTPStatus.UNAUTHORIZED, "Send the header Authorization: Api-Key KEY.\n"
            )
        if len(self._accepted_connections) >= self.config.max_connections:
            return connection.respond(
                HTTPStatus.SERVICE_UNAVAILABLE,
                f"The limit of {self.config.max_connections} connections (--max-connections) is reached.\n",
            )
        if connection in self._connections:  # Otherwise it has disconnected already.
            self._accepted_connections.add(connection)
        return None

    async def _handle_connection(self, connection: ServerConnection) -> None:
        with suppress(ConnectionClosed):
            await ClientSession(connection, self.metadata, self.batcher).run()


def _compute_digest(text: str) -> bytes:
    """Digests have a fixed length, so a comparison does not leak the key's length."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).digest()
