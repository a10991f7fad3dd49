"""Real arms and their cameras."""

from acot.robots.composite_arm import connect

__all__ = ["connect"]
