"""Loads and stores of tiles. A row that is not wanted is never read, since it may hold NaN or not exist."""

import triton
import triton.language as tl

from undivided.backends.triton.arguments import Pages, PerHead, Rows
from undivided.backends.triton.kernels.numbers import clamp, narrow


@triton.jit
def given(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64, bitcast=True) != 0


@triton.jit
def entry(pointer: tl.tensor, index: tl.tensor, default: tl.tensor) -> tl.tensor:
    """Of an array that may be null."""
    return tl.load(pointer + index, mask=given(pointer), other=default)


@triton.jit
def of_head(x: "PerHead", batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x.data + batch.to(tl.int64) * x.batch_stride + head.to(tl.int64) * x.head_stride


@triton.jit
def address(x: "Rows", batch: tl.tensor, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    offset = batch.to(tl.int64) * x.batch_stride + head.to(tl.int64) * x.head_stride
    return x.data + offset + row.to(tl.int64) * x.row_stride


@triton.jit
def load_rows(starts: tl.tensor, wanted: tl.tensor, dim: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    """From a pointer for each row. `wanted` is None if all are."""
    channels = tl.arange(0, width)[None, :]
    pointers = starts[:, None] + channels
    if wanted is None and dim >= width:
        values = tl.load(pointers)
    else:
        mask = channels < dim if wanted is None else wanted[:, None] & (channels < dim)
        values = tl.load(pointers, mask=mask, other=0.0)
    return values


@triton.jit
def store_rows(starts: tl.tensor, values: tl.tensor, wanted: tl.tensor, dim: tl.constexpr) -> None:
    channels = tl.arange(0, values.shape[1])[None, :]
    tl.store(starts[:, None] + channels, narrow(values, starts.dtype.element_ty), wanted[:, None] & (channels < dim))


@triton.jit
def store_pairs(pairs: tl.tensor, index: tl.tensor, first: tl.tensor, second: tl.tensor, wanted: tl.tensor) -> None:
    tl.store(pairs + 2 * index, first, mask=wanted)
    tl.store(pairs + 2 * index + 1, second, mask=wanted)


@triton.jit
def block_rows(x: "Rows", batch: tl.tensor, first: tl.tensor, head: tl.tensor, count: tl.constexpr) -> tl.tensor:
    return address(x, batch, first, head) + tl.arange(0, count) * x.row_stride


@triton.jit
def page_slots(pages: "Pages", sequence: tl.tensor, keys: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    place = (keys.to(tl.uint32) // tl.cast(pages.size, tl.uint32)).to(tl.int32)
    page = tl.load(pages.table + sequence.to(tl.int64) * pages.per_sequence + place, mask=wanted)
    return clamp(page, 0, pages.total - 1), keys - place * pages.size
