"""Which query and which heads a program has."""

from typing import NamedTuple

import triton
import triton.language as tl

from undivided.backends.common.batches import Batch
from undivided.backends.triton.kernels.memory import given
from undivided.backends.triton.kernels.sequences import Sequence, boundary_of, sequence_at


class Tile(NamedTuple):
    token: tl.tensor  # the query's row in the tensors
    i: tl.tensor  # and in its sequence
    kv_head: tl.tensor
    heads: tl.tensor  # of each row. Those that only fill the tile repeat the group's last
    is_head: tl.tensor  # false for those


@triton.jit
def locate(program: tl.tensor, batch: "Batch", c: tl.constexpr) -> tuple[Sequence, Tile]:
    """A query's tiles run side by side, and then a KV head's queries, so that they find each other's keys in L2."""
    tiles, kv_heads = (batch.group + c.rows - 1) // c.rows, batch.heads // batch.group
    token, unit = program // tiles % batch.seq_q, program // tiles // batch.seq_q
    number, kv_head = unit // kv_heads, unit % kv_heads
    if given(batch.cu_seqlens_q):
        # Whatever the offsets hold, this ends at a sequence whose boundaries enclose the token.
        number, above = number * 0 - 1, batch.sequences + 1
        while above - number > 1:
            middle = (number + above) // 2
            has_begun = boundary_of(batch.cu_seqlens_q, middle, batch.seq_q, batch) <= token
            number, above = tl.where(has_begun, middle, number), tl.where(has_begun, above, middle)
    sequence = sequence_at(number, batch)
    members = program % tiles * c.rows + tl.arange(0, c.rows)
    heads = kv_head * batch.group + tl.minimum(members, batch.group - 1)
    return sequence, Tile(token, token - sequence.queries.first, kv_head, heads, members < batch.group)
