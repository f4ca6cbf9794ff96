"""Packs the structures that the kernels take. Each function names the C++ structure that it mirrors."""

import functools
import math
import struct

import torch
from torch import Tensor

from undivided.backends.hopper.configs import needs_prescale
from undivided.problem import Problem

_OPEN_SIDE = 2**40
_LINE = 64  # elements in a row of a TMA box
_BATCH = struct.Struct("6P3q6i")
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


def sequence_count(problem: Problem) -> int:
    return problem.q.shape[0] if problem.cu_seqlens_q is None else problem.cu_seqlens_q.shape[0] - 1


def batch(problem: Problem) -> bytes:
    """`Batch`."""
    options = problem.options
    _, seq_q, heads, _ = problem.q.shape
    _, seq_k, kv_heads, _ = problem.k.shape
    return _BATCH.pack(
        address(problem.cu_seqlens_q),
        address(problem.cu_seqlens_k),
        address(problem.q_lengths),
        address(problem.kv_lengths),
        address(problem.kv_starts),
        address(problem.q_offsets),
        _OPEN_SIDE if options.left is None else options.left,
        _OPEN_SIDE if options.right is None else options.right,
        options.q_offset or 0,
        options.q_offset is None,
        sequence_count(problem),
        seq_q,
        seq_k,
        heads,
        heads // kv_heads,
    )


def scale(value: float) -> bytes:
    """`Scale`."""
    return struct.pack("2f", value, math.log2(math.e) * (1 if needs_prescale(value) else value))
