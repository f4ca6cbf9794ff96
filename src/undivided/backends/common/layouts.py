"""Where the elements of a call's tensors lie, worked out from numbers alone: making a view would take longer."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from undivided.core.axes import FROM_CANONICAL, TO_CANONICAL, Order
from undivided.core.problem import Sizes


class Layout(NamedTuple):
    """Of a (batch, seq, heads, dim) tensor. Strides count elements."""

    batch: int
    seq: int
    heads: int
    dim: int
    batch_stride: int
    row_stride: int
    head_stride: int
    channel_stride: int = 1

    def has_rows_aligned_to(self, elements: int) -> bool:
        """Whether every row is dense, and starts a multiple of this power of two after the first."""
        batch, seq, heads, dim, batch_stride, row_stride, head_stride, channel_stride = self
        steps = (batch > 1 and batch_stride) | (seq > 1 and row_stride) | (heads > 1 and head_stride)
        return (channel_stride == 1 or dim == 1) and not steps % elements

    def in_order(self, order: Order) -> tuple[Sequence[int], Sequence[int]]:
        """The shape and the strides of such a tensor, as its caller has it."""
        restored = FROM_CANONICAL[order]
        return restored(self[:4]), restored(self[4:])


def of(tensor: Tensor, order: Order) -> Layout:
    canonical = TO_CANONICAL[order]
    return Layout(*canonical(tensor.shape), *canonical(tensor.stride()))


def dense(batch: int, seq: int, heads: int, dim: int, heads_first: bool) -> Layout:
    if heads_first:
        return Layout(batch, seq, heads, dim, heads * seq * dim, dim, seq * dim)
    return Layout(batch, seq, heads, dim, seq * heads * dim, heads * dim, dim)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def of_lse(sizes: Sizes) -> tuple[Sequence[int], Sequence[int]]:
    return (sizes.batch, sizes.heads, sizes.seq_q), (sizes.heads * sizes.seq_q, sizes.seq_q, 1)


def of_stats(sizes: Sizes, return_max: bool = False) -> tuple[Sequence[int], Sequence[int]]:
    n = 2 + return_max
    return (sizes.batch, sizes.heads, sizes.seq_q, n), (n * sizes.heads * sizes.seq_q, n * sizes.seq_q, n, 1)
