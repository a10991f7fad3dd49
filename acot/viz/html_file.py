"""Offline HTML files that embed their script, style and data. web/ has the source."""

import base64
import hashlib
import html
import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from acot.utils.filesystem import write_atomically


def write_html(
    file: Path, template: str, scripts: Sequence[str], title: str, document: Mapping[str, Any], **markup: str
) -> None:
    """Render web/`template`.html and .css. `document` is embedded as JSON, and `markup` without escaping."""
    script = "\n".join(_read_asset(f"{name}.js") for name in ("dom", *scripts))
    style = _read_asset("base.css") + _read_asset(f"{template}.css")
    page = Template(_read_asset("head.html") + _read_asset(f"{template}.html")).substitute(
        markup,
        title=html.escape(title),
        script=script,
        script_hash=_compute_csp_hash(script),
        style=style,
        style_hash=_compute_csp_hash(style),
        # Escape "<", so that no string can close the enclosing <script> element.
        document=json.dumps(document, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"),
    )
    with write_atomically(file) as temporary_path:
        temporary_path.write_bytes(page.encode(errors="replace"))  # File names may contain lone surrogates.


def _read_asset(name: str) -> str:
    return (files("acot.viz") / "web" / name).read_text(encoding="utf-8")


def _compute_csp_hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
