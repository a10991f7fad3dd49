"""Building modules on the meta device without running their initializers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

SCALING_FUNCTIONS = ("mul", "div")
# In-place functions that must still run. In torch 2.8, `orthogonal_` calls `t_`.
NON_INITIALIZING_FUNCTIONS = ("requires_grad_", "t_")


@contextmanager
def use_meta_init() -> Iterator[None]:
    """Initializers are skipped because arithmetic on the meta device imports the compiler, which is slow."""
    with torch.device("meta"), _SkipInitialization():
        yield


class _SkipInitialization(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        is_in_place = name.endswith("_") and not name.endswith("__")
        is_initializer = is_in_place and name not in NON_INITIALIZING_FUNCTIONS
        if is_initializer or (name in SCALING_FUNCTIONS and not torch.is_tensor(args[1])):
            return args[0] if args else kwargs["tensor"]
        if func is torch.randn:
            return torch.empty(*args, **kwargs)
        if func in (torch.randn_like, torch.empty_like):
            return torch.empty(args[0].shape)
        if func is torch.linspace:
            return torch.empty(args[2])
        return func(*args, **kwargs)
