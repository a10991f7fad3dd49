"""Conversion between physical observations and actions, and the network's normalized arrays."""

from acot.codec.codec import Codec

__all__ = ["Codec"]
