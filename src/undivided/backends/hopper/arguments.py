"""Packs tensors as the kernels take them. Each function names the C++ structure that it mirrors."""

import functools
import struct

import torch
from torch import Tensor

_LINE = 64  # elements in a row of a TMA box
_ROWS = struct.Struct("P4q")


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def addressable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if TMA cannot read it: rows must be dense and start at multiples of 16 bytes."""
    if tensor.data_ptr() % 16 == 0 and _has_aligned_rows(tensor.shape, tensor.stride()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@functools.lru_cache(1024)
def _has_aligned_rows(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return strides[3] == 1 and all(shape[axis] == 1 or strides[axis] % 8 == 0 for axis in range(3))


def tensor_map(tensor: Tensor, box_rows: int) -> bytes:
    """`TensorMap` of an addressable tensor."""
    return _tensor_map(tensor.get_device(), tensor.data_ptr(), tensor.shape, tensor.stride(), box_rows)


@functools.lru_cache(4096)
def _tensor_map(device: int, start: int, shape: tuple[int, ...], strides: tuple[int, ...], box_rows: int) -> bytes:
    from undivided.jit import driver

    batch, seq, heads, dim = shape
    byte_strides = [2 * strides[axis] if shape[axis] > 1 else 16 for axis in (1, 2, 0)]
    return driver.tensor_map(device, start, (dim, seq, heads, batch), byte_strides, (_LINE, box_rows, 1, 1))


def rows(tensor: Tensor) -> bytes:
    """`Rows` of an addressable tensor."""
    batch_stride, row_stride, head_stride, _ = tensor.stride()
    return _ROWS.pack(tensor.data_ptr(), batch_stride, row_stride, head_stride, tensor.shape[3])
