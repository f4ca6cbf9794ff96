"""Merges the outputs and LSEs of attention over disjoint keys, in one launch."""

import functools
import itertools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from undivided.backends.common.layouts import contiguous_strides
from undivided.backends.common.plans import Machine
from undivided.backends.hopper import launch, variants
from undivided.backends.hopper.configs import Config
from undivided.backends.hopper.helper_arguments import (
    MOST_LISTED,
    MOST_PIECES,
    PIECE_BYTES,
    MergedParts,
    MergePartsArguments,
    Strided,
)
from undivided.jit import structs

Parts = list[Tensor] | Tensor  # one tensor has them on its first axis

DTYPE_NAMES = variants.DTYPE_NAMES | {torch.float32: "f32"}
# They share the arithmetic on a part's addresses and weight, which is most of a thread's instructions.
_THREAD_PIECES = 2


@dataclass(frozen=True, kw_only=True)
class MergeParts(Config):
    file = "helpers/merge_parts.cu"

    @property
    def derived(self) -> dict[str, int]:
        return {"element_bytes": 4 if self.dtype == "f32" else 2, "thread_pieces": _THREAD_PIECES}


def merge(outs: Parts, lses: Parts, heads_first: bool) -> tuple[Tensor, Tensor] | None:
    """For plain tensors, unchecked, and lists that are not empty. None unless the kernel can take them."""
    first = outs[0] if isinstance(outs, list) else outs
    plan = _plan(first.device, first.dtype)
    return None if plan is None else plan.merge(outs, lses, heads_first)


def kernel(dtype: torch.dtype) -> MergeParts:
    return MergeParts(dtype=DTYPE_NAMES[dtype])


@functools.cache
def _plan(device: torch.device, dtype: torch.dtype) -> "_MergePlan | None":
    return _MergePlan(device, dtype) if dtype in DTYPE_NAMES and launch.is_possible(device) else None


class _Geometry(NamedTuple):
    """Of the outputs or of the LSEs: all but their addresses."""

    is_stacked: bool
    tensors: list[tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]]


class _Layout(NamedTuple):
    """What a valid `_Geometry` comes to."""

    parts: int
    shape: tuple[int, ...]  # of a part
    part_stride: int | None  # None for a list
    strides: list[tuple[int, ...]]  # of each tensor, with one batch axis


class _MergePlan(threading.local):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._machine, self._arguments = Machine(device), structs.new(MergePartsArguments)
        self._device, self._dtype, self._config = device, dtype, kernel(dtype)
        self._launch = launch.bound(self._config, self._machine, self._arguments)
        self._outs, self._lses = [*_listed(self._arguments.outs)], [*_listed(self._arguments.lses)]
        self._geometry: object = None

    def merge(self, outs: Parts, lses: Parts, heads_first: bool) -> tuple[Tensor, Tensor] | None:
        machine, arguments = self._machine, self._arguments
        if not machine.follow():
            with torch.cuda.device(machine.index):
                return self.merge(outs, lses, heads_first)
        (out_tensors, of_outs), (lse_tensors, of_lses) = _described(outs), _described(lses)
        geometry = of_outs, of_lses, heads_first
        if geometry != self._geometry:
            if not self._resize(*geometry):
                return None
            self._geometry = geometry
        if len(out_tensors) > MOST_LISTED or len(lse_tensors) > MOST_LISTED:
            return self.merge(_stacked(outs), _stacked(lses), heads_first)

        for rows, tensor in zip(self._outs, out_tensors, strict=False):
            rows.start = address = tensor.data_ptr()
            if address % PIECE_BYTES:
                return None
        for rows, tensor in zip(self._lses, lse_tensors, strict=False):
            rows.start = tensor.data_ptr()
        out, lse = machine.empty(*self._out), machine.empty(*self._lse)
        arguments.out, arguments.lse = out.data_ptr(), lse.data_ptr()
        self._launch(self._blocks, machine.stream)
        return out, lse

    def _resize(self, of_outs: _Geometry, of_lses: _Geometry, heads_first: bool) -> bool:
        """False, and nothing changes, unless the parts agree, are not empty, and have dense and aligned rows."""
        outs, lses = _layout(of_outs, self._dtype, self._device, 3), _layout(of_lses, torch.float32, self._device, 2)
        if outs is None or lses is None:
            return False
        head_axis, token_axis = (-3, -2) if heads_first else (-2, -3)
        heads, tokens, dim = outs.shape[head_axis], outs.shape[token_axis], outs.shape[-1]
        if outs.parts != lses.parts or lses.shape != (*outs.shape[:-3], heads, tokens):
            return False
        channels = PIECE_BYTES // self._dtype.itemsize
        rows, row_pieces = math.prod(lses.shape), dim // channels
        if any(x[3] != 1 or math.gcd(dim, outs.part_stride or 0, *x[:3]) % channels for x in outs.strides):
            return False
        if rows * row_pieces > MOST_PIECES:
            return False

        arguments, self._geometry = self._arguments, None
        arguments.rows, arguments.tokens, arguments.heads, arguments.dim = rows, tokens, heads, dim
        arguments.parts, arguments.heads_first = outs.parts, heads_first
        _fill(arguments.outs, outs, token_axis, head_axis, self._dtype)
        _fill(arguments.lses, lses, -1, -2, torch.float32)
        self._out = outs.shape, contiguous_strides(outs.shape), self._dtype
        self._lse = lses.shape, contiguous_strides(lses.shape), torch.float32
        self._blocks = -(-rows * math.ceil(row_pieces / _THREAD_PIECES) // self._config.threads)
        return True


def _described(parts: Parts) -> tuple[list[Tensor], _Geometry]:
    tensors = parts if isinstance(parts, list) else [parts]
    return tensors, _Geometry(tensors is not parts, [(x.shape, x.stride(), x.dtype, x.device) for x in tensors])


def _stacked(parts: Parts) -> Tensor:
    return torch.stack(parts) if isinstance(parts, list) else parts


def _layout(geometry: _Geometry, dtype: torch.dtype, device: torch.device, inner_axes: int) -> _Layout | None:
    """`inner_axes` follow the batch axes, of which there may be any number."""
    is_stacked, tensors = geometry
    whole = tensors[0][0]
    if len(whole) < is_stacked + inner_axes or 0 in whole:
        return None
    shape, strides = tuple(whole[is_stacked:]), []
    for its_shape, its_strides, its_dtype, its_device in tensors:
        if (its_shape, its_dtype, its_device) != (whole, dtype, device):
            return None
        moves = [stride if size > 1 else 0 for size, stride in zip(whole, its_strides, strict=True)]
        batch_stride = _flat_stride(shape[:-inner_axes], moves[is_stacked:-inner_axes])
        if batch_stride is None:
            return None
        strides.append((batch_stride, *moves[-inner_axes:]))
    return _Layout(whole[0], shape, moves[0], strides) if is_stacked else _Layout(len(tensors), shape, None, strides)


def _flat_stride(sizes: Sequence[int], strides: Sequence[int]) -> int | None:
    """That of these axes as one, if they can be."""
    axes = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    if any(outer != size * stride for (_, outer), (size, stride) in itertools.pairwise(axes)):
        return None
    return axes[-1][1] if axes else 0


def _listed(parts: MergedParts) -> Sequence[Strided]:
    return cast(Sequence[Strided], parts.listed)


def _fill(target: MergedParts, layout: _Layout, token_axis: int, head_axis: int, dtype: torch.dtype) -> None:
    target.is_stacked, target.part_bytes = layout.part_stride is not None, (layout.part_stride or 0) * dtype.itemsize
    for rows, strides in zip(_listed(target), layout.strides, strict=False):
        rows.outer_stride, rows.row_stride, rows.head_stride = strides[0], strides[token_axis], strides[head_axis]
