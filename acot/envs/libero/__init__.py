"""The LIBERO benchmark."""

from acot.envs.libero.suite import LiberoSuite

__all__ = ["LiberoSuite"]
