"""The LIBERO-Plus benchmark: LIBERO's tasks with seven perturbation types."""

from acot.envs.libero_plus.suite import LiberoPlusSuite

__all__ = ["LiberoPlusSuite"]
