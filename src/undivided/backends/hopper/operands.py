"""Describes Q, K, V and their likes to the kernels: as a tensor map for TMA, or as `Rows`."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from undivided.backends.common import layouts
from undivided.backends.common.layouts import Layout
from undivided.backends.hopper.arguments import Rows
from undivided.core.axes import TO_CANONICAL, Order
from undivided.jit.driver import TensorMap, TensorMapWriter

ALIGNMENT = 16  # bytes, at multiples of which TMA needs every row to start
_LINE = 64  # elements in a row of a box


def addressable(tensor: Tensor, order: Order) -> Tensor:
    """The tensor, or a copy if TMA cannot read it."""
    is_aligned = layouts.of(tensor, order).has_rows_aligned_to(ALIGNMENT // tensor.itemsize)
    if is_aligned and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class OperandMap(TensorMapWriter):
    """The tensor map of Q, K or V in the forward pass."""

    def __init__(self, target: TensorMap, order: Order) -> None:
        super().__init__(target)
        self._canonical, self._box = TO_CANONICAL[order], (0, 0, False)
        self._described: Hashable = None

    def set_box(self, rows: int, heads: int = 1, from_memory: bool = False) -> None:
        self._box, self._described = (rows, heads, from_memory), None

    def describe(self, tensor: Tensor, shape: Sequence[int], strides: Sequence[int], address: int) -> Tensor:
        """Returns the tensor, or if TMA cannot read that, a copy that must stay alive until the launch."""
        if (shape, strides) != self._described or address % ALIGNMENT:
            layout = *self._canonical(shape), *self._canonical(strides)
            if address % ALIGNMENT or not lay_out_map(self, layout, tensor.itemsize, *self._box):
                return self.describe_anew(tensor.clone(memory_format=torch.contiguous_format))
            self._described = shape, strides
        self.point_at(address)
        return tensor

    def describe_like(self, other: "OperandMap", address: int) -> None:
        """For an aligned tensor with the shape and the strides that a map of the same box describes."""
        self.copy_from(other)
        self._described = other._described
        self.point_at(address)

    def describe_anew(self, tensor: Tensor) -> Tensor:
        return self.describe(tensor, tensor.shape, tensor.stride(), tensor.data_ptr())


class OperandRows:
    """K or V for a kernel that gathers them. It takes the place of an `OperandMap`."""

    def __init__(self, target: Rows, order: Order) -> None:
        self._rows, self._order = target, order

    def describe(self, tensor: Tensor, *_: object) -> Tensor:
        tensor = addressable(tensor, self._order)
        lay_out_rows(self._rows, layouts.of(tensor, self._order), tensor.itemsize)
        self._rows.data = tensor.data_ptr()
        return tensor

    def point_at(self, address: int) -> None:
        self._rows.data = address


def lay_out_map(
    writer: TensorMapWriter,
    layout: Sequence[int],
    itemsize: int,
    box_rows: int,
    box_heads: int = 1,
    from_memory: bool = False,
) -> bool:
    """For the fields of a `Layout`. False, and nothing changes, if TMA cannot read such rows.

    The map's elements have 16 bits, whatever the tensor's have. `from_memory` says that L2 will not have the rows, so
    that the two halves of 256 bytes are best fetched together.
    """
    batch, seq, heads, dim, batch_stride, row_stride, head_stride, channel_stride = layout
    row_bytes = row_stride * itemsize if seq > 1 else ALIGNMENT
    head_bytes = head_stride * itemsize if heads > 1 else ALIGNMENT
    batch_bytes = batch_stride * itemsize if batch > 1 else ALIGNMENT
    if channel_stride != 1 or (row_bytes | head_bytes | batch_bytes) % ALIGNMENT:
        return False
    width = dim * itemsize // 2
    geometry = width, seq, heads, batch, row_bytes, head_bytes, batch_bytes, _LINE, box_rows, box_heads, 1
    writer.lay_out(geometry, 256 if from_memory and width >= 2 * _LINE else 128)
    return True


def lay_out_rows(rows: Rows, layout: Layout, itemsize: int = 2) -> None:
    _, _, _, dim, batch_stride, row_stride, head_stride, _ = layout
    rows.batch_stride, rows.row_stride = batch_stride * itemsize // 2, row_stride * itemsize // 2
    rows.head_stride, rows.dim = head_stride * itemsize // 2, dim * itemsize // 2
