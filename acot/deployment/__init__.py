"""Recorded trials of a policy, on the built-in arm or a real one."""

from acot.deployment.sim import run_in_simulator

__all__ = ["run_in_simulator"]
