"""The kernels' arguments. `FIELDS(Name)` in kernels/ stands for the fields of the class of that name.

A pointer to something that the call lacks is null.
"""

from typing import Annotated, Any

from undivided.backends.common.batches import Batch
from undivided.jit.driver import TensorMap
from undivided.jit.structs import F32, I32, I64, U32, struct

SCORE_ARGUMENTS = 48

Ints = Annotated[int, "const int*"]
Floats = Annotated[int, "const float*"]
FloatsOut = Annotated[int, "float*"]


@struct
class Rows:
    """A (batch, seq, heads, dim) tensor for ordinary loads and stores. Strides are in elements of 16 bits."""

    data: Annotated[int, "Element*"]
    batch_stride: I64
    row_stride: I64
    head_stride: I64
    dim: I64


@struct
class PerHead:
    """The first two axes of a tensor that broadcasts over (batch, heads). Strides count T's."""

    data: Annotated[int, "T*"]
    batch_stride: I64
    head_stride: I64


@struct
class BatchIndex:
    """With several batch axes, a mask or a bias may broadcast over some. Each sequence's entry is then in a table."""

    table: Ints


@struct
class Mask:
    intervals: Annotated[PerHead, "PerHead<const int2>"]  # (keys, intervals_per_key) starts and ends
    bits: Annotated[PerHead, "PerHead<const uint2>"]  # (cells of queries, blocks of keys) words of 64 queries
    cell_stride: I64
    key_stride: I32
    intervals_per_key: I32


@struct
class MaskPlan:
    """For tiles of queries, or of keys. A line is 64 of those, and has a bit for each cell along the other axis."""

    cells: Annotated[PerHead, "PerHead<uint2>"]  # (lines, words): x has the bits for "any", y for "all"
    order: Annotated[PerHead, "PerHead<int>"]  # the tiles, of two lines each, from the cheapest to the dearest
    words: I32
    tiles: I32


@struct
class Pages:
    table: Ints  # (sequences, per_sequence)
    per_sequence: I32
    size: I32
    count: I32
    sequences: I32


@struct
class ListBounds:
    """Ranges. The last four count K's rows through the batch, and mean nothing with pages."""

    first: I32  # the keys of the list's row of the table
    end: I32
    visible_from: I32
    visible_to: I32
    sequence_from: I32
    sequence_to: I32


@struct
class ListTable:
    """With a list for each query, and for each KV head if it `has_heads`. See compact.cu."""

    pieces: Annotated[int, "int*"]  # (lists, width); -1 where there is none
    bounds: Annotated[int, "ListBounds*"]
    piece: I32
    width: I32
    queries: I32  # in the whole batch
    has_heads: I32
    kv_rows: I32  # in each of K's sequences or pages


@struct
class Tree:
    flags: Annotated[int, "const unsigned char*"]  # (batch, seq_q, entries)
    depths: Annotated[int, "int*"]  # contiguous (batch, seq_q)
    batch_stride: I64
    row_stride: I64
    entry_stride: I64
    entries: I32
    is_causal: I32


@struct
class Units:
    unit: F32  # of the softmax's scores: the gain, or 1
    exponent: F32  # unit * log2(e)


@struct
class ChunkRecord:
    row: I32  # these three place the tile's first query
    head: I32
    batch: I32
    queries: I32  # of the tile, without padding
    rows_to_write: I32  # and with it
    chunk: I32
    chunks: I32
    first_slot: I32
    slot_stride: I32
    previous_slot: I32  # of the same CTA, or -1
    units: Units


@struct
class Splits:
    """Times count the blocks that one CTA could compute meanwhile."""

    partials: Rows  # (slots, queries, PACK_GQA) rows of floats: the output, and after DIM_V of them its max and sum
    records: Annotated[int, "ChunkRecord*"]  # for each slot
    is_fixed: I32  # a sequence's chunks must not depend on the other sequences
    least_blocks: I32  # in a chunk
    most_chunks: I32  # of a tile
    most_queries: I32  # of a tile that is split, and so of a slot
    jobs_per_cta: I32  # a chunk is no shorter than a CTA's share over this, which bounds the slots
    saturating_ctas: F32  # more of them share the same speed, since they wait for memory
    merge_time: F32  # that any splitting adds
    chunk_time: F32  # that each chunk adds to its CTA


@struct
class Scoring:
    slopes: Floats  # (sequences, heads)
    sinks: Floats  # (heads,)
    seed: Annotated[int, "const u64*"]
    slope_stride: I32  # between sequences
    drop_below: I32  # dropout's threshold
    keep_factor: F32  # 1 / (1 - its rate)
    scale: F32
    cap_scale: F32
    gain: F32
    units: Units


@struct
class Schedule:
    last_section_rows: I32  # about so many are streamed, over all its heads
    batch_first: I32  # sequences run through before heads do, because they share a bias
    own_counters: Annotated[int, "int*"]  # three zeros, or null for stream_counters[stream_slot]
    stream_slot: I32
    takes_turns: I32  # in the place of drawing tickets
    is_long: I32  # so that one more trip to the counter does not show
    runs: I32  # into which a pass by keys cuts the queries
    run_length: I32


@struct
class Call:
    """What the forward and backward kernels both know about a call."""

    bias: TensorMap  # as 16-bit elements, expanded to every head and query
    bias_batch: BatchIndex
    bias_has_keys: I64  # or else its one value for each query is repeated for a block's width
    mask: Mask
    mask_plan: MaskPlan
    mask_batch: BatchIndex
    descale_q: Annotated[PerHead, "PerHead<const float>"]  # by KV head
    descale_k: Annotated[PerHead, "PerHead<const float>"]
    descale_v: Annotated[PerHead, "PerHead<const float>"]
    pages: Pages
    tree: Tree
    splits: Splits
    batch: Batch
    scoring: Scoring
    schedule: Schedule
    score_arguments: Annotated[Any, "i64", SCORE_ARGUMENTS]  # see expressions/tensors.py
    table: ListTable


@struct
class ForwardArguments:
    q: TensorMap
    k: TensorMap
    v: TensorMap
    out_map: TensorMap
    out: Rows
    k_rows: Rows  # in the place of the maps, for gather.cuh; two FP8 numbers take the place of an element
    v_rows: Rows
    lse: FloatsOut  # (batch, heads, seq_q)
    stats: Annotated[int, "float2*"]  # likewise: each row's base and shift (see statistics.cuh, and `stats_at`)
    fp8_sums: Annotated[int, "float4*"]  # see fp8_accumulator.cuh
    call: Call


@struct
class Fp8ValuesArguments:
    v: Rows  # two FP8 numbers take the place of an element
    target: Annotated[int, "uint4*"]
    batch: Batch


@struct
class TreeDepthsArguments:
    tree: Tree
    batch: Batch


@struct
class BiasGradient:
    """Counts are given for (batch, heads, tiles, blocks)."""

    # As 16-bit elements, expanded to every head. Where the bias broadcasts over queries or keys, it has a whole tile
    # or block of them, which are still to be summed.
    values: Rows
    # These two are null where the sequences that share an entry lie next to each other.
    entries: Ints  # for each sequence, its index on the first axis of `values`
    sequences: Ints  # the other way round: (entries, members)
    patches: Annotated[Any, "u32", 4]
    members: Annotated[Any, "u32", 4]


@struct
class SavedStatistics:
    """Both are (batch, heads, seq_q)."""

    base_and_shift: Annotated[int, "const float2*"]  # the shift is +inf for a query that saw no key
    delta: Floats


@struct
class PrePost:
    """Of pre_post.cu too."""

    out: Rows
    d_out: Rows
    dq: Rows
    d_lse: Floats  # (batch, heads, seq_q)
    delta: FloatsOut  # likewise
    dq_sum: FloatsOut  # see dq_sum.cuh
    seq_q: U32
    heads: U32
    scale: F32


@struct
class BackwardArguments:
    qk_tile: TensorMap  # K in a pass by keys, and otherwise Q
    vdo_tile: TensorMap  # V, or dO
    qk_block: TensorMap  # Q, or K
    vdo_block: TensorMap  # dO, or V
    dqk: Rows  # the gradient of `qk_tile`
    dv: Rows
    dbias: BiasGradient
    statistics: SavedStatistics
    pre_post: PrePost
    progress: Annotated[int, "Progress*"]
    turns: Annotated[int, "int*"]  # a zero for each line of the sum of dQ; see ordered_dq.cuh
    heads_per_tile: I32  # query heads whose gradients one tile of keys sums
    preprocessing_warps: I32  # of the four warps in the background
    call: Call


@struct
class PartialSums:
    """Counts are of vectors of 16 bytes."""

    parts: Annotated[int, "const uint4*"]  # (runs, parts, run)
    total: Annotated[int, "uint4*"]  # (runs, run)
    vectors: I64  # of the total
    run: I64


@struct
class SumPartsArguments:
    dk: PartialSums
    dv: PartialSums
    parts: I32


@struct
class MaskBitsArguments:
    source: Annotated[PerHead, "PerHead<const unsigned char>"]
    query_stride: I64
    key_stride: I64
    bits: Annotated[int, "u64*"]  # contiguous (batch, heads, cells of queries, seq_k)
    threads: I64
    heads: I32
    seq_q: I32
    seq_k: I32


@struct
class MaskPlanArguments:
    """A plan's lines are padded to a multiple of 32, and its order is followed by as much scratch."""

    mask: Mask
    by_queries: MaskPlan
    by_keys: MaskPlan
    heads: I32
    seq_q: I32
    seq_k: I32
