"""The policy server's address, defaults and resource limits."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NoReturn

from acot.errors import ConfigError
from acot.serving.address import API_KEY_VARIABLE, is_loopback


@dataclass(frozen=True)
class ServerConfig:
    """The options of `acot serve`."""

    host: str = "127.0.0.1"
    port: int = 8000  # 0 selects a free port.
    api_key: str | None = field(default=None, repr=False)
    tls: ssl.SSLContext | None = None
    instruction: str | None = None  # For requests without a prompt
    cameras: dict[str, str] = field(default_factory=dict)  # Policy camera name -> client camera name
    reset_pose: tuple[float, ...] | None = None  # The home pose of an ALOHA client's arms, in radians
    droid_actions: Literal["velocity", "position"] = "velocity"  # The action type of a DROID client
    seed: int = 0  # Seeds each connection's generator, for requests without a seed
    max_connections: int = 32
    max_queue: int = 64  # Pending requests
    max_batch: int = 8
    max_samples: int = 64  # Per request, and per batch
    max_message_mb: int = 32
    max_image_size: int = 4096  # Height and width, in pixels

    def __post_init__(self) -> None:
        if not self.api_key and not is_loopback(self.host):
            raise ConfigError(
                f"--host '{self.host}' is reachable from other machines, so it requires an API key. Set "
                f"{API_KEY_VARIABLE} on the server and each client, for example to `openssl rand -hex 24`."
            )


def create_tls_context(certificate: Path | None, private_key: Path | None) -> ssl.SSLContext | None:
    """Load PEM files. The `certificate` file may also contain the private key."""
    if certificate is None:
        if private_key:
            raise ConfigError("--tls-key requires --tls-cert.")
        return None

    def reject_password() -> NoReturn:
        raise ConfigError(f"{private_key or certificate}: the key is encrypted. Use one without a password.")

    for file in filter(None, (certificate, private_key)):
        if not file.is_file():
            raise ConfigError(f"{file}: no such file.")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, private_key, reject_password)
    except ssl.SSLError:
        raise ConfigError(
            f"{certificate}: --tls-cert and --tls-key must be a PEM certificate and its private key."
        ) from None
    return context
