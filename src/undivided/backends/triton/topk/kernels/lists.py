"""From a query's list to the keys that it sees.

Entry n fills the `span` places from n * span on, one for each of its keys, and a step takes `c.block` places whatever
entries they belong to. All of a tile's rows see the same keys, so a key that is hidden is never read.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from undivided.backends.common.topk import Lists
from undivided.backends.triton.kernels.blocks import Range, covering, reach, within
from undivided.backends.triton.kernels.sequences import Sequence
from undivided.backends.triton.topk.kernels.queries import Tile

_SCANNED = tl.constexpr(512)  # entries at a time


class Chosen(NamedTuple):
    words: tl.tensor  # of the list's first entry
    seen: Range  # the keys that lengths and the window leave
    entries: Range  # the values that name any of those


@triton.jit
def list_of(lists: "Lists", sequence: Sequence, tile: Tile, c: tl.constexpr) -> Chosen:
    words = lists.words + sequence.batch.to(tl.int64) * lists.batch_stride
    words += tile.token.to(tl.int64) * lists.row_stride + tile.kv_head.to(tl.int64) * lists.head_stride
    seen = reach(sequence, Range(tile.i, tile.i + 1), c)[0]
    return Chosen(words, seen, Range(seen.start // lists.span, (seen.end + lists.span - 1) // lists.span))


@triton.jit
def steps_of(chosen: Chosen, lists: "Lists", c: tl.constexpr) -> Range:
    """From the first entry with a visible key to the last. The early queries of a sequence have mostly empty lists."""
    first, end = tl.zeros((_SCANNED,), tl.int32) + lists.count, tl.zeros((_SCANNED,), tl.int32)
    for start in range(0, lists.count, _SCANNED):
        n = start + tl.arange(0, _SCANNED)
        is_live = within(_entries(chosen, lists, n), chosen.entries)
        first, end = tl.where(is_live, tl.minimum(first, n), first), tl.where(is_live, n + 1, end)
    last = tl.max(end)
    return covering(Range(tl.minimum(tl.min(first), last) * lists.span, last * lists.span), c)


@triton.jit
def keys_at(chosen: Chosen, lists: "Lists", step: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """The logical keys of a step. Those outside `chosen.seen` are hidden, and may lie beyond the tensors.

    Loops ask for this a step ahead: a load that feeds others in the same step would halve Triton's pipeline.
    """
    places = step * c.block + tl.arange(0, c.block)
    n = (places.to(tl.uint32) // tl.cast(lists.span, tl.uint32)).to(tl.int32)
    return _entries(chosen, lists, n) * lists.span + (places - n * lists.span)


@triton.jit
def _entries(chosen: Chosen, lists: "Lists", n: tl.tensor) -> tl.tensor:
    """Any that is negative, too large or not in the list becomes the first value past the visible keys."""
    words, exists, beyond = chosen.words + n.to(tl.int64) * lists.entry_stride, n < lists.count, chosen.entries.end
    low = tl.load(words, mask=exists, other=0)
    high = tl.load(words + 1, mask=exists & (lists.is_wide != 0), other=0)
    return tl.where(exists & (high == 0) & (low >= 0), tl.minimum(low, beyond), beyond)
