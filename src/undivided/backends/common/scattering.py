"""Reads and adds at indices that may repeat, so that every run sums in the same order.

`index_add_` does on a CPU and uses atomics on a GPU. With `index_put_` it is the other way round.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def take(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """`x[indices]`, with one for each axis, for the sake of its gradient."""
    if not x.is_cpu or not indices:
        return x[tuple(indices)]
    flat = _flat(indices, x.shape)
    return x.reshape(-1).index_select(0, flat.flatten()).view(flat.shape)


def add(sums: Tensor, indices: Sequence[Tensor], values: Tensor) -> None:
    """To a contiguous tensor, at indices for its first axes. The values are summed where all indices broadcast."""
    if not indices:
        sums.add_(values.sum())
        return
    flat, rest = _flat(indices, sums.shape), sums.shape[len(indices) :]
    values = values.sum_to_size(*flat.shape, *rest).reshape(-1, *rest).to(sums.dtype)
    if sums.is_cpu:
        sums.view(-1, *rest).index_add_(0, flat.flatten(), values)
    else:
        sums.view(-1, *rest).index_put_((flat.flatten(),), values, accumulate=True)


def _flat(indices: Sequence[Tensor], shape: torch.Size) -> Tensor:
    flat = indices[0]
    for index, size in zip(indices[1:], shape[1:], strict=False):
        flat = flat * size + index
    return flat
