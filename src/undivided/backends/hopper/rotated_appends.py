"""Rotates Q and K by their positions, appends K and V to their caches and finds the new lengths, in one launch."""

import functools
import threading
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from undivided.backends.common.layouts import contiguous_strides
from undivided.backends.common.plans import Machine
from undivided.backends.hopper import appends, launch
from undivided.backends.hopper.configs import Config
from undivided.backends.hopper.helper_arguments import MOST_PIECES, PIECE_BYTES, RotateAppendArguments
from undivided.backends.hopper.variants import DTYPE_NAMES
from undivided.core.fp8 import FP8
from undivided.core.problem import Append, Rotation
from undivided.jit import structs

_TABLE_DTYPES = (*DTYPE_NAMES, torch.float32)
_ENTRIES = 4  # of a table, that a thread loads at once


@dataclass(frozen=True, kw_only=True)
class RotateAppend(Config):
    file = "helpers/rotate_append.cu"

    quantize: bool


@functools.cache
def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype in DTYPE_NAMES and launch.is_possible(device)


def append(job: Append, q: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor] | None:
    """Where `has_kernel` for q. Returns the rotated q and the new lengths, or None if the kernel cannot take them."""
    return _plan(q.device, q.dtype, job.k_cache.dtype).append(job, q, rotation) if job.k.dtype is q.dtype else None


def kernel(dtype: torch.dtype, cache_dtype: torch.dtype) -> RotateAppend:
    return RotateAppend(dtype=DTYPE_NAMES[dtype], quantize=cache_dtype is FP8)


@functools.cache
def _plan(device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype) -> "_RotatedAppendPlan":
    return _RotatedAppendPlan(device, dtype, cache_dtype)


class _RotatedAppendPlan(threading.local):
    def __init__(self, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype) -> None:
        self._machine, self._arguments = Machine(device), structs.new(RotateAppendArguments)
        self._config = kernel(dtype, cache_dtype)
        self._launch = launch.bound(self._config, self._machine, self._arguments)
        self._writes = appends.Writes(self._arguments.append, self._machine, dtype, cache_dtype)
        self._rotation, self._queries = rotation, queries = self._arguments.rotation, self._arguments.q
        self._inputs = queries.source, rotation.cos, rotation.sin
        self._geometry: Hashable = None

    def append(self, job: Append, q: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor] | None:
        machine, writes, target, queries = self._machine, self._writes, self._rotation, self._queries
        if not machine.follow():
            with torch.cuda.device(machine.index):
                return self.append(job, q, rotation)
        cos, sin, starts, interleaved, queries.advance = rotation
        strides = q.stride(), cos.stride(), sin.stride(), starts.stride()
        geometry = q.shape, cos.shape, strides, cos.dtype, sin.dtype, starts.dtype, interleaved
        if geometry != self._geometry and not self._resize(q, rotation, geometry):
            return None
        at_q, at_cos, at_sin = q.data_ptr(), cos.data_ptr(), sin.data_ptr()
        if at_q % PIECE_BYTES or at_cos % (_ENTRIES * cos.itemsize) or at_sin % (_ENTRIES * sin.itemsize):
            return None
        if (lengths := writes.prepare(job)) is None:
            return None
        # Other threads read a piece too, so rotating in place would be a race.
        if writes.may_reach(job.k.data_ptr(), writes.k_extent) or writes.may_reach(at_q, self._q_extent):
            return None

        q_rows, cos_rows, sin_rows = self._inputs
        q_rows.start, cos_rows.start, sin_rows.start, target.starts = at_q, at_cos, at_sin, starts.data_ptr()
        rotated = machine.empty(*self._rotated)
        queries.out, self._arguments.appending_blocks = rotated.data_ptr(), writes.blocks
        self._launch(writes.blocks + self._q_blocks, machine.stream)
        torch.autograd.graph.increment_version((job.k_cache, job.v_cache))  # as any of PyTorch's writes would
        return rotated, lengths

    def _resize(self, q: Tensor, rotation: Rotation, geometry: Hashable) -> bool:
        """False, and nothing changes, unless there is something to rotate and all rows are dense and aligned."""
        target, queries, tables = self._rotation, self._queries, (rotation.cos, rotation.sin)
        (positions, pairs), pieces = rotation.cos.shape, q.numel() // appends.CHANNELS
        rotated_run = 2 * pairs if rotation.interleaved else pairs  # channels that must end with a piece
        if not (0 < pieces <= MOST_PIECES and positions and pairs and appends.has_whole_pieces(q)):
            return False
        if rotated_run % appends.CHANNELS:
            return False
        if any(x.dtype not in _TABLE_DTYPES or x.stride(1) != 1 or x.stride(0) % _ENTRIES for x in tables):
            return False
        self._geometry = None
        for rows, table in zip((target.cos, target.sin), tables, strict=True):
            rows.row_stride = table.stride(0)
            rows.is_f32, rows.is_f16 = table.dtype is torch.float32, table.dtype is torch.float16
        target.positions, target.pairs, target.interleaved = positions, pairs, rotation.interleaved
        target.start_stride, target.wide_starts = rotation.starts.stride(0), rotation.starts.dtype is torch.int64
        queries.source.outer_stride, queries.source.row_stride, queries.source.head_stride, _ = q.stride()
        queries.pieces, (_, queries.tokens, queries.heads, queries.dim) = pieces, q.shape
        self._rotated, self._q_extent = (tuple(q.shape), contiguous_strides(q.shape), q.dtype), appends.extent(q)
        self._q_blocks, self._geometry = -(-pieces // self._config.threads), geometry
        return True
