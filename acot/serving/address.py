"""Parses a policy server's address and client options, and reads the API key."""

import ipaddress
import os
import re
from typing import Annotated
from urllib.parse import parse_qsl, urlsplit

from pydantic import BaseModel, Field, ValidationError

from acot.errors import ConfigError, suggest_choice

API_KEY_VARIABLE = "ACOT_API_KEY"
Seconds = Annotated[float, Field(gt=0, le=86_400)]


class ClientOptions(BaseModel):
    """The options in the query string of a server's address."""

    timeout: Seconds = 60
    """Timeout for each reply, in seconds; a stock openpi server compiles during the first request."""
    connect_timeout: Seconds = 10
    """Timeout for opening the connection, in seconds."""
    ca: str | None = None
    """A PEM file of certificates to trust instead of the system's."""
    layout: str | None = None
    """The request layout of a stock openpi server: libero, aloha, agilex or own."""
    cameras: str | None = None
    """The comma-separated cameras to send to a stock openpi server, in the layout's order."""
    reference_stride: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Control steps between the waypoints of a stock server's `coarse_actions`; required to use them."""


def parse_address(address: str) -> tuple[str, ClientOptions]:
    """Split `address` into its URL and its options. Errors omit the parts that could contain a secret."""
    try:
        parts = urlsplit(address)
        if not parts.hostname or parts.port == 0 or parts.fragment:
            raise ValueError
    except ValueError:
        raise ConfigError("A server address must have the form ws://host:8000 or wss://host:8000.") from None
    key_hint = f"Put the API key in {API_KEY_VARIABLE}."
    if "@" in parts.netloc:
        raise ConfigError(f"A server address must not contain a user name or password. {key_hint}")
    url = f"{parts.scheme}://{parts.netloc}{parts.path}"
    query = dict(parse_qsl(parts.query.replace("+", "%2B"), keep_blank_values=True))
    for name, value in query.items():
        if not value:
            raise ConfigError(f"{url}: write each option as name=value, as in ?timeout=5&layout=aloha.")
        if name not in ClientOptions.model_fields:
            hint = key_hint if "key" in name else suggest_choice(name, ClientOptions.model_fields)
            raise ConfigError(f"{url}: unknown option '{name}'. {hint}")
    try:
        return url, ClientOptions.model_validate(query)
    except ValidationError as error:
        detail = error.errors()[0]
        raise ConfigError(f"{url}: {detail['loc'][0]}: {detail['msg']}.") from None


def is_server_address(name: str) -> bool:
    return name.lower().startswith(("ws://", "wss://"))


def is_loopback(host: str) -> bool:
    """The only accepted host name is localhost, because DNS records can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def read_api_key() -> str | None:
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not re.fullmatch(r"[ -~]{0,1024}", key):
        raise ConfigError(f"{API_KEY_VARIABLE} must be one line of at most 1024 printable ASCII characters.")
    return key or None


def format_authorization(key: str) -> str:
    """Return the Authorization header's value, in the format of openpi's client."""
    return f"Api-Key {key}"
