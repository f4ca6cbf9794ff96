"""Turns a boolean tensor into bits, and lists the blocks of a mask for each tile."""

import triton
import triton.language as tl

from undivided.backends.triton.arguments import Extent, Flags, Mask, MaskPlan
from undivided.backends.triton.kernels.memory import of_head
from undivided.backends.triton.kernels.numbers import clamp

_STEP = tl.constexpr(16)  # blocks that are looked at together


@triton.jit
def make_bits(flags: "Flags", words: tl.tensor, extent: "Extent", c: tl.constexpr) -> None:
    """A program does one 32-bit word for each of `c.block` keys. The last query fills the words up."""
    program, per_line = tl.program_id(0), tl.cdiv(extent.seq_k, c.block)
    j, half, line = program // 2 % per_line * c.block + tl.arange(0, c.block), program % 2, program // 2 // per_line
    lines = tl.cdiv(extent.seq_q, 64)
    starts = of_head(flags.start, line // lines // extent.heads, line // lines % extent.heads)
    starts += tl.minimum(j, extent.seq_k - 1).to(tl.int64) * flags.key_stride
    found = tl.zeros((c.block,), tl.int32)
    for bit in tl.static_range(32):
        i = tl.minimum(line % lines * 64 + half * 32 + bit, extent.seq_q - 1)
        found |= (tl.load(starts + i.to(tl.int64) * flags.row_stride) != 0).to(tl.int32) << bit
    tl.store(words + (line.to(tl.int64) * extent.seq_k + j) * 2 + half, found, mask=j < extent.seq_k)


@triton.jit
def _low_bits(count: tl.tensor) -> tl.tensor:
    return tl.where(count >= 32, -1, (1 << clamp(count, 0, 31)) - 1)


@triton.jit
def make_plan(mask: "Mask", plan: "MaskPlan", costs: tl.tensor, extent: "Extent", c: tl.constexpr) -> None:
    """A program does one tile. It looks at the pairs as words: 32 queries of one key."""
    queries: tl.constexpr = c.block if c.by_keys else c.rows
    keys: tl.constexpr = c.rows if c.by_keys else c.block
    program, tiles = tl.program_id(0), tl.cdiv(extent.seq_k if c.by_keys else extent.seq_q, c.rows)
    batch, head, tile = program // tiles // extent.heads, program // tiles % extent.heads, program % tiles
    size = plan.blocks + 1
    listed = of_head(plan.lists, batch, head) + tile.to(tl.int64) * 3 * size
    cell = tl.arange(0, (queries + 31) // 32 * keys)[None, :]

    fulls, partials = 0, 0
    for first_block in range(0, size, _STEP):
        blocks = first_block + tl.arange(0, _STEP)
        i = (blocks[:, None] if c.by_keys else tile) * queries + cell // keys * 32
        j = (tile if c.by_keys else blocks[:, None]) * keys + cell % keys
        exists = (i < extent.seq_q) & (j < extent.seq_k)
        pairs = tl.where(exists, _low_bits(tl.minimum(extent.seq_q - i, queries)), 0)
        visible = pairs
        if c.bits:
            words = of_head(mask.bits, batch, head) + (i // 64).to(tl.int64) * mask.line_stride + i // 32 % 2
            visible &= tl.load(words + j // c.key_block * mask.key_stride, mask=exists) >> (i % 32)
        if c.intervals > 0:
            intervals = of_head(mask.intervals, batch, head) + j.to(tl.int64) * (2 * c.intervals)
            for n in range(c.intervals):
                start = tl.maximum(tl.load(intervals + 2 * n, mask=j < extent.seq_k), 0)
                end = tl.maximum(tl.load(intervals + 2 * n + 1, mask=j < extent.seq_k), 0)
                visible &= _low_bits(start - i) | ~_low_bits(end - i)

        some, lacking = tl.max((visible != 0).to(tl.int32), 1), tl.max((visible != pairs).to(tl.int32), 1)
        partial = some if c.all_partial else some * lacking
        full = some - partial
        fulls_before, partials_before = fulls + tl.cumsum(full, 0) - full, partials + tl.cumsum(partial, 0) - partial
        tl.store(listed + tl.where(full != 0, fulls_before, size - 1 - partials_before), blocks, mask=some != 0)
        tl.store(listed + size + blocks, fulls_before, mask=blocks < size)
        tl.store(listed + 2 * size + blocks, partials_before, mask=blocks < size)
        fulls += tl.sum(full, 0)
        partials += tl.sum(partial, 0)
    tl.store(costs + program, fulls + partials)
