"""Cuts the attention of one shard's queries to another's keys into a few ordinary calls."""

import functools
import itertools
from typing import NamedTuple

from undivided.core.problem import Problem
from undivided.distributed import _chunks
from undivided.masks.forms import Forms, given_to

Pairs = frozenset[tuple[int, int]]  # of a half of the queries' shard and a half of the keys'
ALL_PAIRS: Pairs = frozenset(itertools.product((0, 1), (0, 1)))


class Block(NamedTuple):
    """Rows and keys count within their shards. Unless a mask hides them, every row sees a key."""

    rows: range
    keys: range
    # As in a `Problem`, within the block.
    left: int | None = None
    right: int | None = None
    q_offset: int | None = None
    mask: Forms = Forms(None, None)

    def of(self, shards: Problem) -> Problem:
        """From a problem that has the queries of one shard, and the keys and values of another."""
        rows, keys = as_slice(self.rows), as_slice(self.keys)
        options = shards.options._replace(left=self.left, right=self.right)
        q, k, v = shards.q[:, rows], shards.k[:, keys], shards.v[:, keys]
        return given_to(Problem(q, k, v, options, q_offset=self.q_offset), self.mask)


Plan = tuple[tuple[Block, ...], ...]  # the blocks against each rank's keys


class Geometry(NamedTuple):
    size: int  # of the group
    chunk: int
    left: int | None
    right: int | None

    def blocks(self, rank: int, source: int, shown: Pairs = ALL_PAIRS) -> tuple[Block, ...]:
        """For the queries of `rank` and the keys of `source`, leaving out the pairs that are not `shown`."""
        cropped = {pair: self._cropped(rank, source, *pair) for pair in sorted(shown)}
        blocks = {pair: block for pair, block in cropped.items() if block is not None}
        if len(blocks) < 2:
            return tuple(blocks.values())
        (first_row, first_key), (last_row, last_key) = min(blocks), max(blocks)
        if rank == source and (self.left, self.right) == (None, 0) and len(blocks) == 3:
            # A shard's tokens are in order, so causal means the same within it.
            return (Block(range(2 * self.chunk), range(2 * self.chunk), None, 0, 0),)
        is_rectangle = len(blocks) == 4 or (len(blocks) == 2 and (first_row == last_row or first_key == last_key))
        if is_rectangle and all(self._is_full(block) for block in blocks.values()):
            rows = range(first_row * self.chunk, (last_row + 1) * self.chunk)
            return (Block(rows, range(first_key * self.chunk, (last_key + 1) * self.chunk)),)
        return tuple(blocks.values())

    def _cropped(self, rank: int, source: int, row_half: int, key_half: int) -> Block | None:
        """The part of a pair of chunks that the window reaches."""
        chunk, left, right = self.chunk, self.left, self.right
        # Row i is at the position of key i + offset.
        offset = chunk * (_chunks.held_by(rank, self.size)[row_half] - _chunks.held_by(source, self.size)[key_half])
        lower = -chunk if left is None else offset - left
        upper = chunk if right is None else offset + right
        rows = range(max(-upper, 0), min(chunk - lower, chunk))
        keys = range(max(lower, 0), min(chunk + upper, chunk))
        if not rows:
            return None
        left = left if rows[-1] + lower > keys[0] else None
        right = right if rows[0] + upper < keys[-1] else None
        q_offset = None if left is None and right is None else offset + rows.start - keys.start
        return Block(_moved(rows, row_half * chunk), _moved(keys, key_half * chunk), left, right, q_offset)

    def _is_full(self, block: Block) -> bool:
        return block.q_offset is None and len(block.rows) == len(block.keys) == self.chunk


@functools.lru_cache(64)
def plan(geometry: Geometry, rank: int) -> Plan:
    return tuple(geometry.blocks(rank, source) for source in range(geometry.size))


@functools.lru_cache(64)
def of_all_ranks(geometry: Geometry) -> tuple[Block, ...]:
    """Each distinct block that some rank has, in an order that all ranks agree on."""
    pairs = itertools.product(range(geometry.size), repeat=2)
    return tuple(dict.fromkeys(block for rank, source in pairs for block in geometry.blocks(rank, source)))


def as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)


def _moved(indices: range, by: int) -> range:
    return range(indices.start + by, indices.stop + by)
