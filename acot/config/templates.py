"""The files that `acot init` writes."""

from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path


def list_templates() -> dict[str, Path]:
    """Each template's file, by name."""
    # The package exists only once acot is installed. Otherwise, use the checkout's templates directory.
    directory = (
        files("acot_templates") if find_spec("acot_templates") else Path(__file__).parents[2] / "templates"
    )
    return {file.stem: file for file in sorted(Path(str(directory)).glob("*.toml"))}
