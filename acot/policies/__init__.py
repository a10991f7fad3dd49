"""Implementations of `acot.Policy`."""
