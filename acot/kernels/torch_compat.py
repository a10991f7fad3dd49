"""Every private torch API that acot uses, with a public fallback where one exists.

Private APIs may change in any torch release, so each is looked up when it is called, never on import.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

_ONEDNN_OPERATORS = {
    "mkldnn": ("_is_mkldnn_bf16_supported", "_reorder_linear_weight", "_linear_pointwise"),
    "onednn": ("qlinear_prepack", "qlinear_pointwise"),
}
_WEIGHT_ZERO_POINT = torch.zeros(1, dtype=torch.int64)


def has_cpu_feature(feature: Literal["avx512_bf16", "amx_tile"]) -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(feature))
    return getattr(torch.cpu, f"_is_{feature}_supported", lambda: False)()


@cache
def has_onednn_operators() -> bool:
    """Whether the oneDNN functions below work. Otherwise, use `functional.linear` on unpacked weights."""
    return torch.backends.mkldnn.is_available() and all(
        hasattr(getattr(torch.ops, namespace), name)
        for namespace, names in _ONEDNN_OPERATORS.items()
        for name in names
    )


def has_onednn_bfloat16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def pack_onednn_weight(weight: Tensor, row_count: int) -> Tensor:
    """Reorder `weight` [N, K] into the layout that oneDNN prefers for inputs [`row_count`, K]."""
    if weight.dtype == torch.int8:
        return torch.ops.onednn.qlinear_prepack(weight, [row_count, weight.shape[1]])
    return torch.ops.mkldnn._reorder_linear_weight(weight, row_count)


def apply_packed_linear(inputs: Tensor, packed_weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` through oneDNN, on a packed or a dense weight."""
    return torch.ops.mkldnn._linear_pointwise(inputs, packed_weight, bias, "none", [], "")


def apply_int8_linear(
    inputs: Tensor, zero_point: int, packed_weight: Tensor, scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """Multiply uint8 `inputs` [M, K], minus `zero_point`, by an int8 weight with `scales` [N].

    Signed inputs would need no zero point, but on packed weights they select a kernel 1,000 times slower.
    """
    return torch.ops.onednn.qlinear_pointwise(
        inputs,
        1.0,
        zero_point,
        packed_weight,
        scales,
        _WEIGHT_ZERO_POINT,
        None,
        1.0,
        0,
        dtype,
        "none",
        [],
        "",
    )


def apply_fp8_linear(
    inputs: Tensor,
    input_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Multiply FP8 `inputs` [M, K] by an FP8 `weight` [N, K], with float32 scales [M, 1] and [N, 1].

    A CPU dequantizes both, which reproduces the rounding error without a GPU.
    """
    if not inputs.is_cpu and hasattr(torch, "_scaled_mm"):
        return torch._scaled_mm(
            inputs, weight.T, input_scales, weight_scales.view(1, -1), bias, out_dtype=dtype
        )
    bias = None if bias is None else bias.float()
    return functional.linear(inputs.float() * input_scales, weight.float() * weight_scales, bias).to(dtype)


def add_tensors_(tensors: Sequence[Tensor], addends: Sequence[Tensor], alpha: float = 1) -> None:
    """`tensor += alpha * addend` for each pair, in one kernel launch."""
    if hasattr(torch, "_foreach_add_"):
        torch._foreach_add_(list(tensors), list(addends), alpha=alpha)
    else:
        for tensor, addend in zip(tensors, addends, strict=True):
            tensor.add_(addend, alpha=alpha)


def scale_tensors_(tensors: Sequence[Tensor], factor: float | Tensor) -> None:
    """`tensor *= factor` for each tensor, in one kernel launch."""
    if hasattr(torch, "_foreach_mul_"):
        torch._foreach_mul_(list(tensors), factor)
    else:
        for tensor in tensors:
            tensor.mul_(factor)


def interpolate_tensors_(tensors: Sequence[Tensor], targets: Sequence[Tensor], weight: float) -> None:
    """`tensor.lerp_(target, weight)` for each pair, in one kernel launch."""
    if hasattr(torch, "_foreach_lerp_"):
        torch._foreach_lerp_(list(tensors), list(targets), weight)
    else:
        for tensor, target in zip(tensors, targets, strict=True):
            tensor.lerp_(target, weight)


def apply_fused_adamw_(
    parameters: list[Tensor],
    gradients: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    step: int,
    **options: Any,
) -> None:
    """One AdamW update. `step` counts from 1.

    `options` are `lr`, `beta1`, `beta2`, `weight_decay`, `eps`, `grad_scale` and `found_inf`, as in torch.
    """
    tensors = (parameters, gradients, exp_avgs, exp_avg_sqs)
    options |= {"amsgrad": False, "maximize": False}
    if hasattr(torch, "_fused_adamw_"):
        torch._fused_adamw_(*tensors, [], [exp_avgs[0].new_full((), step)] * len(parameters), **options)
        return
    from torch.optim.adamw import adamw

    # The public function increments a counter for each parameter, which takes a kernel launch each.
    adamw(*tensors, [], [exp_avgs[0].new_full((), step - 1) for _ in parameters], fused=True, **options)


def override_recompile_limit(limit: int) -> AbstractContextManager[object]:
    """Allow `limit` compilations of each function inside the context."""
    if hasattr(torch.compiler.config, "recompile_limit"):
        return torch.compiler.config.patch(recompile_limit=limit)  # type: ignore[attr-defined]
    return torch._dynamo.config.patch(recompile_limit=limit)


def is_compiler_error(error: BaseException) -> bool:
    """Whether `torch.compile` raised `error`. Imports the compiler, which takes about a second."""
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


def create_fake_tensor_mode() -> Any:
    """A context in which tensors have a shape and a device, but no data. `from_tensor` converts a tensor."""
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def flatten_tree(tree: Any) -> tuple[list[Any], Any]:
    """The leaves of nested containers, and the structure that `unflatten_tree` restores."""
    from torch.utils._pytree import tree_flatten

    return tree_flatten(tree)


def unflatten_tree(leaves: Sequence[Any], structure: Any) -> Any:
    from torch.utils._pytree import tree_unflatten

    return tree_unflatten(leaves, structure)
