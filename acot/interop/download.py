"""Resolves a local path, a Hub repository or a GCS prefix to a local model directory."""

from collections.abc import Sequence
from pathlib import Path

from acot.types import ProgressCallback
from acot.utils.filesystem import expand_user
from acot.utils.gcs import download_directory
from acot.utils.hub import download_snapshot, is_hub_uri, is_remote


def fetch_model(name: Path, patterns: Sequence[str], progress: ProgressCallback) -> Path:
    """Return the model's directory. Of a remote model, only files that match `patterns` are downloaded."""
    if name.name == "params":  # openpi's configs point to params/, but the statistics are in its parent.
        name = name.parent
    if is_hub_uri(name):
        return download_snapshot(name, "model", list(patterns))
    return download_directory(name, patterns, progress) if is_remote(name) else expand_user(name)
