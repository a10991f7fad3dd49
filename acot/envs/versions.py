"""Looks up the versions of a simulator's packages."""

from collections.abc import Iterable
from importlib import metadata


def get_installed_versions(packages: Iterable[str]) -> dict[str, str]:
    """Omits a package that has no metadata, such as one that is only on PYTHONPATH."""
    distributions = {name: next(iter(metadata.distributions(name=name)), None) for name in packages}
    return {name: distribution.version for name, distribution in distributions.items() if distribution}
