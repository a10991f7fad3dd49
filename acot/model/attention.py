"""Standard multi-head attention, for the vision encoder, the IAR and the AGP.

Shapes: B batch, S queries, T keys, W width, d head size.
"""

from collections.abc import Callable

from torch import Tensor, nn

from acot.kernels.kernel_set import TORCH_KERNELS, KernelSet

TokenTransform = Callable[[Tensor], Tensor]


def compute_multihead_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    heads: int,
    mask: Tensor | None = None,
    kernels: KernelSet = TORCH_KERNELS,
) -> Tensor:
    """From queries [B, S, W], keys and values [B, T, W] and a key `mask` [B, T] to [B, S, heads, d]."""
    query, key, value = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in (queries, keys, values))
    mask = None if mask is None else mask[:, None, None]
    return kernels.compute_attention(query, key, value, mask).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.kernels = heads, TORCH_KERNELS
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def bind_keys_values(self, keys: Tensor, values: Tensor) -> TokenTransform:
        """Project `keys` and `values` [B, T, W] once, and return a function of the queries [B, S, W]."""
        keys, values = self.key(keys), self.value(values)

        def apply_attention(queries: Tensor) -> Tensor:
            queries = self.query(queries)
            attended = compute_multihead_attention(queries, keys, values, self.heads, None, self.kernels)
            return self.out(attended.flatten(2))

        return apply_attention
