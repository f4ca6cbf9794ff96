"""Which tile a program has, and where its sequence lies. Every value read from memory is clamped to its tensor."""

from typing import NamedTuple

import triton
import triton.language as tl

from undivided.backends.common.batches import Batch
from undivided.backends.triton.arguments import Call, Grid, MaskPlan
from undivided.backends.triton.kernels.memory import entry, given, of_head
from undivided.backends.triton.kernels.numbers import clamp


class Span(NamedTuple):
    """A sequence's rows in a tensor. Counting from `first`, those from `start` to `end` are not padding."""

    first: tl.tensor
    size: tl.tensor
    start: tl.tensor
    end: tl.tensor


class Sequence(NamedTuple):
    """Query i is at position i + offset, and its window is i + lower <= j < i + upper."""

    number: tl.tensor
    batch: tl.tensor  # the index on the tensors' first axis
    queries: Span
    keys: Span
    offset: tl.tensor
    lower: tl.tensor
    upper: tl.tensor


@triton.jit
def boundary_of(offsets: tl.tensor, number: tl.tensor, rows: tl.tensor, batch: "Batch") -> tl.tensor:
    """A packed batch has two more sequences, -1 and `sequences`: the rows before its first offset and past its last."""
    inside = (number >= 0) & (number <= batch.sequences)
    return clamp(tl.load(offsets + number, mask=given(offsets) & inside, other=tl.where(number < 0, 0, rows)), 0, rows)


@triton.jit
def _span(
    offsets: tl.tensor, starts: tl.tensor, lengths: tl.tensor, number: tl.tensor, rows: tl.tensor, batch: "Batch"
) -> Span:
    first = tl.where(given(offsets), boundary_of(offsets, number, rows, batch), 0)
    size = tl.maximum(boundary_of(offsets, number + 1, rows, batch) - first, 0)
    real = clamp(number, 0, batch.sequences - 1)
    end = tl.where(number == real, clamp(entry(lengths, real, rows), 0, size), 0)
    return Span(first, size, end * 0 if starts is None else clamp(entry(starts, real, 0), 0, end), end)


@triton.jit
def sequence_at(number: tl.tensor, batch: "Batch") -> Sequence:
    queries = _span(batch.cu_seqlens_q, None, batch.q_lengths, number, batch.seq_q, batch)
    keys = _span(batch.cu_seqlens_k, batch.kv_starts, batch.kv_lengths, number, batch.seq_k, batch)
    number = clamp(number, 0, batch.sequences - 1)
    offset = entry(batch.q_offsets, number, tl.where(batch.from_end != 0, keys.end - queries.end, batch.q_offset))
    lower = clamp(offset.to(tl.int64) - batch.left, -queries.end, keys.end).to(tl.int32)
    upper = clamp(offset.to(tl.int64) + batch.right + 1, -queries.end, keys.end).to(tl.int32)
    return Sequence(number, tl.where(given(batch.cu_seqlens_q), 0, number), queries, keys, offset, lower, upper)


@triton.jit
def locate(
    program: tl.tensor, call: "Call", grid: "Grid", plan: "MaskPlan", pack_gqa: tl.tensor, c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The unit's place in the grid, its sequence and first head, and the tile. A token fills `pack_gqa` rows."""
    batch = call.batch
    start = program // (grid.section * grid.tiles) * grid.section
    size = tl.minimum(grid.section, grid.units - start)
    within = program - start * grid.tiles
    place, turn = start + within % size, within // size
    runs = batch.heads // grid.heads
    if c.bias_pairs:
        unit = tl.load(grid.chosen + place)
        number, head = unit // runs, unit % runs * grid.heads
    elif c.bias:  # sequences that share a bias run side by side
        number, head = place % batch.sequences, place // batch.sequences * grid.heads
    else:
        number, head = place // runs, place % runs * grid.heads

    # Under a causal mask, the last queries and the first keys are the dearest.
    tile = turn if c.by_keys else grid.tiles - 1 - turn
    if c.masked:
        order = of_head(plan.order, entry(call.mask.batch_table, number, number), head)
        tile = tl.load(order + turn, mask=given(plan.order.data), other=tile.to(tl.int64)).to(tl.int32)

    offsets = batch.cu_seqlens_k if c.by_keys else batch.cu_seqlens_q
    if given(offsets):
        # Packed sequence n begins at tile first row // c.rows + n + 1, which leaves each of them enough.
        rows = batch.seq_k if c.by_keys else batch.seq_q
        number, above, first_tile = number * 0 - 1, batch.sequences + 1, tile * 0
        while above - number > 1:
            middle = (number + above) // 2
            begins = boundary_of(offsets, middle, rows, batch) * pack_gqa // c.rows + middle + 1
            number = tl.where(begins <= tile, middle, number)
            first_tile = tl.where(begins <= tile, begins, first_tile)
            above = tl.where(begins <= tile, above, middle)
        tile -= first_tile
    return place, number, head, tile


@triton.jit
def query_index(sequence: Sequence, head: tl.tensor, i: tl.tensor, batch: "Batch") -> tl.tensor:
    """Into a (batch, heads, Sq) array."""
    return (sequence.batch * batch.heads + head).to(tl.int64) * batch.seq_q + sequence.queries.first + i
