"""A client's websocket connection: one reply per request, with a timeout."""

import logging
import socket
import ssl
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import CloseCode
from websockets.protocol import State
from websockets.sync.client import connect

from acot.errors import AcotError, ConfigError
from acot.serving.address import (
    API_KEY_VARIABLE,
    ClientOptions,
    format_authorization,
    is_loopback,
    read_api_key,
)
from acot.serving.serialization import MEGABYTE, sanitize_text, unpack_message

MAX_REPLY_MEGABYTES = 64
# The websockets library logs tracebacks and, at debug level, the API key.
SILENT_LOGGER = logging.Logger("acot.serving", logging.CRITICAL)


class ClientConnection:
    """Replies have no request id, so a connection is closed after an unfinished request and never reused."""

    def __init__(self, url: str, options: ClientOptions) -> None:
        self.url, self.options, self._api_key = url, options, read_api_key()
        stack = ExitStack()
        self._finalizer = weakref.finalize(self, stack.close)
        headers = {"Authorization": format_authorization(self._api_key)} if self._api_key else None
        with self._translate_errors(options.connect_timeout, "connect_timeout"):
            websocket = connect(
                url,
                ssl=_create_tls_context(url, options.ca),
                additional_headers=headers,
                proxy=None if is_loopback(urlsplit(url).hostname or "") else True,
                compression=None,
                open_timeout=options.connect_timeout,
                ping_interval=None,  # A stock server does not answer pings during inference.
                close_timeout=1,
                max_size=MAX_REPLY_MEGABYTES * MEGABYTE,
                max_queue=1,
                logger=SILENT_LOGGER,
            )
            self._websocket = stack.enter_context(websocket)
            metadata_frame = self._websocket.recv(options.connect_timeout)
        self.metadata = self._decode_frame(metadata_frame)

    @property
    def is_open(self) -> bool:
        return self._finalizer.alive and self._websocket.protocol.state is State.OPEN

    def close(self) -> None:
        self._finalizer()

    def send_request(self, message: bytes) -> dict[str, Any]:
        with self._translate_errors(self.options.timeout, "timeout"), self._enforce_timeout():
            with suppress(TimeoutError):
                self._websocket.recv(0)
                raise AcotError(f"{self.url}: the server sent an unsolicited message.")
            self._websocket.send(message)
            reply = self._websocket.recv()
        return self._decode_frame(reply)

    def sanitize_text(self, text: object) -> str:
        """Redact the API key from the server's `text`, and make it safe to print."""
        return sanitize_text(str(text).replace(self._api_key, "[key]") if self._api_key else text, 1000)

    def _decode_frame(self, frame: str | bytes) -> dict[str, Any]:
        if isinstance(frame, str):
            if frame.startswith("Traceback"):  # A stock server closes the connection after it.
                self.close()
                frame = "The server failed with " + frame.strip().rpartition("\n")[2]
            raise AcotError(f"{self.url}: {self.sanitize_text(frame)}")
        try:
            return unpack_message(frame)
        except AcotError as error:
            self.close()
            raise AcotError(f"{self.url}: the server's reply cannot be decoded. {error}") from None

    @contextmanager
    def _enforce_timeout(self) -> Iterator[None]:
        """Sending has no timeout of its own, and blocks if the server stops reading."""
        timed_out = threading.Event()

        def handle_timeout() -> None:
            timed_out.set()
            self._shutdown_socket()

        timer = threading.Timer(self.options.timeout, handle_timeout)
        timer.daemon = True
        timer.start()
        try:
            yield
        except BaseException as error:
            self._shutdown_socket()
            if isinstance(error, ConnectionClosed) and timed_out.is_set():
                raise TimeoutError from None
            raise
        finally:
            timer.cancel()

    def _shutdown_socket(self) -> None:
        with suppress(OSError):  # Bypasses TLS, whose shutdown would let a pending send continue unencrypted
            socket.socket.shutdown(self._websocket.socket, socket.SHUT_RDWR)

    @contextmanager
    def _translate_errors(self, timeout: float, option: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, TimeoutError):
                cause = f"timed out after {timeout:g} s. To wait longer, add ?{option}=SECONDS."
            elif isinstance(error, OSError | WebSocketException | ValueError | ImportError):
                cause = self._describe_error(error)
            else:
                raise
            raise AcotError(f"{self.url}: {cause}") from None

    def _describe_error(self, error: Exception) -> str:
        if isinstance(error, ConnectionRefusedError):
            return "connection refused. Start `acot serve`, and wait until it prints 'Serving'."
        if isinstance(error, ssl.SSLCertVerificationError):
            reason = self.sanitize_text(error.verify_message).rstrip(".")
            return f"the server's certificate is not trusted: {reason}. If it is self-signed, add ?ca=FILE."
        if isinstance(error, InvalidStatus):
            if (status := error.response.status_code) == 401:
                cause = "rejected the API key" if self._api_key else "requires an API key"
                return f"the server {cause}. Set {API_KEY_VARIABLE} to the server's key."
            body = bytes(error.response.body or b"").decode(errors="replace")
            return f"the server rejected the connection with HTTP {status}. {self.sanitize_text(body)}"
        if isinstance(error, ConnectionClosed):
            if error.sent and error.sent.code == CloseCode.MESSAGE_TOO_BIG and not error.rcvd_then_sent:
                return f"the server's reply exceeds the limit of {MAX_REPLY_MEGABYTES} MB."
            reason = self.sanitize_text(error.rcvd.reason if error.rcvd else "")
            return f"the connection was lost. {reason}".strip()
        reason = self.sanitize_text(error)
        return f"cannot connect: {reason}. Check the host, the port and the scheme (ws:// or wss://)."


def _create_tls_context(url: str, ca_file: str | None) -> ssl.SSLContext | None:
    if not url.startswith("wss:"):
        if ca_file:
            raise ConfigError(f"{url}: ?ca= requires wss://. ws:// is not encrypted.")
        return None
    try:
        return ssl.create_default_context(cafile=ca_file and Path(ca_file).expanduser())
    except OSError:
        raise ConfigError(f"{ca_file}: no such file, or it contains no certificate in PEM format.") from None
