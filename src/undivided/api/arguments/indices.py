"""Checks `indices` and `index_block`."""

import operator
from collections.abc import Sequence

from torch import Tensor

from undivided.core import checks
from undivided.core.checks import INTEGERS, MAX_POSITION


def lists(value: object, queries: Sequence[int], kv_heads: int, q: Tensor) -> Tensor:
    """`queries` has the caller's axes before the heads: (batch..., Sq), or (tokens,). Batch axes are flattened."""
    indices = checks.tensor("indices", value, INTEGERS, q.device)
    shape = tuple(indices.shape)
    if len(shape) != len(queries) + 2 or shape[:-2] != tuple(queries) or (shape[-2] != 1 and shape[-2] != kv_heads):
        axes = "tokens" if len(queries) == 1 else "batch, Sq"
        sizes = ", ".join([str(size) for size in queries])
        raise ValueError(
            f"indices must have shape ({axes}, kv heads or 1, n) = ({sizes}, {kv_heads} or 1, n), got {shape}"
        )
    if shape[-1] == 0:
        indices = indices.new_full((*shape[:-1], 1), -1)
    return indices.flatten(0, -4) if indices.ndim > 4 else indices


def block(value: object, has_indices: bool) -> int:
    size = checks.integer("index_block", value)
    if not 1 <= size <= MAX_POSITION:
        raise ValueError(f"index_block must be between 1 and {MAX_POSITION}, got {size}")
    if size != 1 and not has_indices:
        raise ValueError(f"index_block must be 1 without indices, got {size}")
    return operator.index(size)  # which makes a tracer fix it, as the operator's description needs
