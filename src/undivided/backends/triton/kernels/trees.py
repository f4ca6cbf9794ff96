"""A `tree_mask`, whose nodes are a sequence's queries and also its last Lq keys. A block with nodes is partial.

Causal compares slots, as without a tree. The window, ALiBi and a score function take positions, which for nodes go by
depth.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from undivided.backends.common.batches import Batch
from undivided.backends.triton.arguments import Tree
from undivided.backends.triton.kernels.blocks import Range, seen_by, within
from undivided.backends.triton.kernels.memory import given
from undivided.backends.triton.kernels.numbers import clamp
from undivided.backends.triton.kernels.scores import Pairs
from undivided.backends.triton.kernels.sequences import Sequence, sequence_at

_STEP = tl.constexpr(16)  # entries of a row that are read at once


class Nodes(NamedTuple):
    """What a program looks up once. A query's window is depth + lower <= a key's position < depth + upper."""

    keys: Range
    depths: tl.tensor  # points at those of the sequence
    entries: tl.tensor  # points at the mask's row, for each row of the tile
    depth: tl.tensor  # of each row of the tile
    lower: tl.tensor
    upper: tl.tensor


@triton.jit
def make_depths(batch: "Batch", tree: "Tree", c: tl.constexpr) -> None:
    """Every sequence has as many programs, which take turns at its tiles."""
    program, turns = tl.program_id(0), tl.num_programs(0) // batch.sequences
    sequence = sequence_at(program // turns, batch)
    nodes = sequence.queries.end
    columns = tl.minimum(nodes, tree.columns)
    for first_row in range(program % turns * c.rows, nodes, turns * c.rows):
        i = first_row + tl.arange(0, c.rows)
        entries, counts = _entries(tree, sequence, i), tl.zeros((c.rows,), tl.int32)
        for first in range(0, columns, c.block):
            node = first + tl.arange(0, c.block)[None, :]
            flags = tl.load(entries[:, None] + node.to(tl.int64) * tree.column_stride, mask=node < columns, other=0)
            counts += tl.sum((flags != 0).to(tl.int32), 1)
        tl.store(_depths(tree, sequence, batch) + i, counts - 1, mask=i < nodes)


@triton.jit
def by_slots(sequence: Sequence, tree: "Tree") -> Sequence:
    """With causal in place of its window."""
    queries, keys, offset = sequence.queries, sequence.keys, sequence.offset
    upper = tl.where(tree.is_causal != 0, clamp(offset, -queries.end, keys.end) + 1, keys.end)
    return Sequence(sequence.number, sequence.batch, queries, keys, offset, -queries.end, upper)


@triton.jit
def look_up_nodes(tree: "Tree", sequence: Sequence, i: tl.tensor, batch: "Batch") -> Nodes:
    """A row of padding gets the depth of the last query, so that it widens no tile's reach."""
    count, end, depths = sequence.queries.end, sequence.keys.end, _depths(tree, sequence, batch)
    depth = tl.load(depths + tl.minimum(i, count - 1), mask=given(tree.depths) & (count > 0), other=0)
    # A depth is at least -1 and less than `count`, so no position less a depth lies outside these bounds.
    offset, least, most = sequence.offset.to(tl.int64), -2 * count, end + 1
    lower = clamp(offset - batch.left, least, most).to(tl.int32)
    upper = clamp(offset + batch.right + 1, least, most).to(tl.int32)
    return Nodes(Range(end - count, end), depths, _entries(tree, sequence, i), depth, lower, upper)


@triton.jit
def narrow_reach(seen: Range, seen_by_all: Range, nodes: Nodes) -> tuple[Range, Range]:
    """From what `reach` gives by slots. Pages before both the nodes and every window may be gone."""
    least, most = tl.min(nodes.depth, 0), tl.max(nodes.depth, 0)
    start = clamp(tl.minimum(least + nodes.lower, nodes.keys.start), seen.start, seen.end)
    full_end = tl.minimum(seen_by_all.end, tl.minimum(least + nodes.upper, nodes.keys.start))
    return Range(start, seen.end), Range(tl.maximum(seen_by_all.start, most + nodes.lower), full_end)


@triton.jit
def by_depth(pairs: Pairs, nodes: Nodes, tree: "Tree", partial: tl.constexpr) -> Pairs:
    """With the depths for `i`, and the keys' positions for `j`."""
    j = _positions(pairs.j, nodes, tree) if partial else pairs.j
    return Pairs(nodes.depth[:, None], j, pairs.first_query, pairs.first_key)


@triton.jit
def shown(
    first_key: tl.tensor, i: tl.tensor, sequence: Sequence, nodes: Nodes, tree: "Tree", c: tl.constexpr
) -> tl.tensor:
    """The pairs of a block that the lengths, causal, the tree and the window leave visible.

    A row's pairs are gathered as bits, a few at a time, and transposed so that a thread has one row. A whole block of
    bytes and bounds would spill.
    """
    tl.static_assert(c.block <= 64)
    slots = seen_by(sequence, i[None, :], i[None, :], c)
    window = Range(nodes.depth[None, :] + nodes.lower, nodes.depth[None, :] + nodes.upper)
    words, places = tl.zeros((c.rows,), tl.int64), tl.arange(0, _STEP)[:, None]
    for step in range(0, tl.minimum(nodes.keys.end - first_key, c.block), _STEP):
        j = first_key + step + places
        node = j - nodes.keys.start
        entries = nodes.entries[None, :] + node.to(tl.int64) * tree.column_stride
        flags = tl.load(entries, mask=(node >= 0) & (node < tree.columns), other=0)
        visible = ((node < 0) | (flags != 0)) & within(j, slots) & within(_positions(j, nodes, tree), window)
        words |= tl.sum(visible.to(tl.int32) << places, 0).to(tl.int64) << step
    columns = tl.arange(0, c.block)[None, :]
    halves = tl.where(columns < 32, words.to(tl.int32)[:, None], (words >> 32).to(tl.int32)[:, None])
    return halves >> (columns & 31) & 1 != 0


@triton.jit
def _positions(j: tl.tensor, nodes: Nodes, tree: "Tree") -> tl.tensor:
    is_node = within(j, nodes.keys)
    depths = tl.load(nodes.depths + (j - nodes.keys.start), mask=is_node & given(tree.depths), other=0)
    return tl.where(is_node, nodes.keys.start + depths, j)


@triton.jit
def _entries(tree: "Tree", sequence: Sequence, i: tl.tensor) -> tl.tensor:
    row = sequence.queries.first + tl.minimum(i, sequence.queries.size - 1)
    return tree.entries + sequence.batch.to(tl.int64) * tree.batch_stride + row.to(tl.int64) * tree.row_stride


@triton.jit
def _depths(tree: "Tree", sequence: Sequence, batch: "Batch") -> tl.tensor:
    return tree.depths + sequence.batch.to(tl.int64) * batch.seq_q + sequence.queries.first
