"""Appends K and V to their caches, and finds the new lengths, in one launch."""

import functools
import math
import threading
from collections.abc import Hashable

import torch
from torch import Tensor

from undivided.backends.common.broadcasting import steps
from undivided.backends.common.plans import Machine
from undivided.backends.hopper import configs, launch
from undivided.backends.hopper.helper_arguments import AppendArguments
from undivided.backends.hopper.variants import DTYPE_NAMES
from undivided.core.fp8 import FP8
from undivided.core.problem import Append
from undivided.jit import structs

CHANNELS = 8  # that a thread moves at once


def append(job: Append) -> Tensor | None:
    """For a job on a CUDA device. Returns the new lengths or the slots, or None if the kernel cannot take it."""
    plan = _plan(job.k.device, job.k.dtype, job.k_cache.dtype)
    return None if plan is None else plan.append(job)


def kernel(dtype: torch.dtype, cache_dtype: torch.dtype) -> configs.Append:
    return configs.Append(dtype=DTYPE_NAMES[dtype], quantize=cache_dtype is FP8)


def has_whole_pieces(x: Tensor) -> bool:
    """Whether the rows of these four axes are dense, and lie at multiples of `CHANNELS` from the first."""
    return x.stride(3) == 1 and math.gcd(x.shape[3], *x.stride()[:3]) % CHANNELS == 0


def extent(x: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    return _extent(x.shape, x.stride()) * x.itemsize


@functools.lru_cache(256)
def _extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@functools.cache
def _plan(device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype) -> "_AppendPlan | None":
    return _AppendPlan(device, dtype, cache_dtype) if dtype in DTYPE_NAMES and launch.is_possible(device) else None


class _AppendPlan(threading.local):
    def __init__(self, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype) -> None:
        self._machine, arguments = Machine(device), structs.new(AppendArguments)
        self._launch = launch.bound(kernel(dtype, cache_dtype), self._machine, arguments)
        self._writes = Writes(arguments, self._machine, dtype, cache_dtype)

    def append(self, job: Append) -> Tensor | None:
        machine, writes = self._machine, self._writes
        if not machine.follow():
            with torch.cuda.device(machine.index):
                return self.append(job)
        if (lengths := writes.prepare(job)) is not None:
            self._launch(writes.blocks, machine.stream)
            torch.autograd.graph.increment_version((job.k_cache, job.v_cache))  # as any of PyTorch's writes would
        return lengths


class Writes:
    """Keeps the arguments of append.cuh filled in, for one thread."""

    def __init__(
        self, arguments: AppendArguments, machine: Machine, dtype: torch.dtype, cache_dtype: torch.dtype
    ) -> None:
        self._machine, self._arguments = machine, arguments
        self._sides = k, v = arguments.k, arguments.v
        self._rows = k.cache, v.cache, k.source, v.source
        self._cache_bytes, self._source_bytes = CHANNELS * cache_dtype.itemsize, CHANNELS * dtype.itemsize
        self._quantizes = cache_dtype is FP8
        self._geometry: Hashable = None

    def prepare(self, job: Append) -> Tensor | None:
        """Returns the tensor for the new lengths, or the slots, or None if the kernel cannot take the job."""
        machine, arguments = self._machine, self._arguments
        k_cache, v_cache, k, v, starts, table = job.k_cache, job.v_cache, job.k, job.v, job.starts, job.block_table
        at_k_cache, at_v_cache, at_k, at_v = k_cache.data_ptr(), v_cache.data_ptr(), k.data_ptr(), v.data_ptr()
        if (at_k_cache | at_v_cache) % self._cache_bytes or (at_k | at_v) % self._source_bytes:
            return None
        strides = k_cache.stride(), v_cache.stride(), k.stride(), v.stride()
        geometry = k_cache.shape, v.shape, strides, starts.dtype, job.by_slot, table is None or table.shape
        if geometry != self._geometry and not self._resize(job.canonical(), geometry):
            return None

        k_cache_rows, v_cache_rows, k_rows, v_rows = self._rows
        k_cache_rows.start, v_cache_rows.start, k_rows.start, v_rows.start = at_k_cache, at_v_cache, at_k, at_v
        if self._quantizes:
            for side, factors in zip(self._sides, (job.descale_k, job.descale_v), strict=True):
                side.factors = 0 if factors is None else factors.data_ptr()
                side.factor_sequence_stride, side.factor_head_stride = (0, 0) if factors is None else steps(factors)
        # Where V's rows are channels of K's, writing both would be a race.
        self._sides[1].dim = 0 if 0 <= at_v_cache - at_k_cache <= self._spare_bytes else self._dim_v
        arguments.starts, arguments.block_table = starts.data_ptr(), 0 if table is None else table.data_ptr()
        lengths = starts if job.by_slot else machine.empty((self._sequences,), (1,), torch.int32)
        arguments.lengths = 0 if job.by_slot else lengths.data_ptr()
        return lengths

    def may_reach(self, address: int, size: int) -> bool:
        """Whether any of these bytes lies between the first and the last of a cache of the prepared job."""
        (k_rows, v_rows, _, _), (k_extent, v_extent) = self._rows, self._cache_extents
        return -size < address - k_rows.start < k_extent or -size < address - v_rows.start < v_extent

    def _resize(self, job: Append, geometry: Hashable) -> bool:
        """False, and nothing changes, unless there is something to write and all rows are dense and aligned."""
        arguments, tensors = self._arguments, (job.k_cache, job.v_cache, job.k, job.v)
        if not (job.k.numel() and job.k_cache.numel() and job.capacity):
            return False
        if not all(map(has_whole_pieces, tensors)):
            return False
        self._geometry = None
        for rows, tensor in zip(self._rows, tensors, strict=True):
            rows.outer_stride, rows.row_stride, rows.head_stride, _ = tensor.stride()
        self._sequences, arguments.new_tokens, arguments.heads, self._dim_v = job.v.shape
        arguments.pages, arguments.page_size, _, arguments.k.dim = job.k_cache.shape
        arguments.capacity, arguments.most_pages = job.capacity, job.capacity // arguments.page_size
        arguments.wide_starts = job.starts.dtype is torch.int64
        lie_alike = job.v_cache.stride() == job.k_cache.stride()
        self._spare_bytes = (arguments.k.dim - self._dim_v) * job.k_cache.itemsize if lie_alike else -1
        self._cache_extents, self.k_extent = (extent(job.k_cache), extent(job.v_cache)), extent(job.k)
        self.blocks, self._geometry = self._sequences * arguments.new_tokens, geometry
        return True
