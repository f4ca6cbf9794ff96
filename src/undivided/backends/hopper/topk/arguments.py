"""The arguments of the kernels in kernels/topk/."""

from typing import Annotated

from undivided.backends.common.batches import Batch
from undivided.backends.common.topk import Lists
from undivided.backends.hopper.arguments import FloatsOut, Ints, ListTable, Pages, Rows, SavedStatistics, Scoring
from undivided.jit.structs import I32, struct


@struct
class CompactArguments:
    lists: Lists
    batch: Batch
    pages: Pages
    table: ListTable


@struct
class TopkBackwardArguments:
    qk_tile: Rows  # these four are as in `BackwardArguments`
    vdo_tile: Rows
    qk_block: Rows
    vdo_block: Rows
    dq: Rows  # for a pass by queries
    # Contiguous (batch, seq, heads, whole panels). That of the keys has dK, and then dV unless it joins dK.
    kept_sum: FloatsOut  # for a pass by keys
    scattered_sum: FloatsOut  # each 16 channels are in the order 0, 8, 1, 9...
    # For a pass by keys: all the table's pieces of each head in order, and where in that head's rows each stood.
    sorted_pieces: Ints
    sorted_places: Annotated[int, "const i64*"]
    statistics: SavedStatistics
    table: ListTable
    batch: Batch
    scoring: Scoring
    kv_heads: I32
