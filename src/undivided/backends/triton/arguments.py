"""The kernels' arguments. These fields are their signatures too, so no value of an argument compiles a kernel.

A pointer to something that the call lacks is null. `signatures` says what the types Element, Q, KV and B are. The
`ALIGNED` fields of a struct are multiples of one access to its tensor: 16 bytes, or for `Rows` the variant's `vector`.
"""

from typing import Annotated

from undivided.backends.common.batches import Batch, Ints
from undivided.jit.structs import F32, I32, I64, struct

Floats = Annotated[int, "float*"]

MOST_SCORE_ARGUMENTS = 256  # with the others, they must fit the 4 KiB of a kernel's parameters


@struct
class Rows:
    """A (batch or pages, seq, heads, dim) tensor with dense rows. Offsets within a tile fit 32 bits."""

    ALIGNED = "data", "batch_stride", "row_stride", "head_stride"
    data: Annotated[int, "T*"]
    batch_stride: I64
    row_stride: I32
    head_stride: I64


@struct
class Grid:
    """A unit is one batch entry's run of `heads` query heads, and a program is one tile of a unit."""

    units: I32
    tiles: I32
    heads: I32
    section: I32  # units whose tiles take turns, so that the dear ones start early
    chosen: Ints  # the units, if not all in order


@struct
class Pages:
    table: Ints
    per_sequence: I32
    size: I32
    total: I32


@struct
class PerHead:
    data: Annotated[int, "T*"]
    batch_stride: I64
    head_stride: I64


@struct
class Bias:
    ALIGNED = "data", "batch_stride", "head_stride", "row_stride", "columns"
    data: Annotated[int, "B*"]
    batch_table: Ints  # each sequence's entry, if it broadcasts over some of several batch axes
    batch_stride: I64
    head_stride: I64
    row_stride: I64
    columns: I32
    has_keys: I32  # if not, each row holds a tile's worth of copies


@struct
class Scoring:
    factor: F32  # of a product, if the variant is `scaled`
    unit: F32  # turns a score as the kernels hold it into the real one
    scale: F32
    softcap: F32
    keep_factor: F32
    threshold: I32
    seed: Annotated[int, "const i64*"]
    sinks: Floats
    slopes: Annotated[PerHead, "PerHead<float>"]
    bias: Bias


@struct
class Descale:
    q: Annotated[PerHead, "PerHead<float>"]
    k: Annotated[PerHead, "PerHead<float>"]
    v: Annotated[PerHead, "PerHead<float>"]


@struct
class Mask:
    intervals: Annotated[PerHead, "PerHead<int>"]
    bits: Annotated[PerHead, "PerHead<int>"]  # as 32-bit words
    line_stride: I64  # of the bits, for 64 queries
    key_stride: I32
    batch_table: Ints


@struct
class MaskPlan:
    """Each tile has three lists of `blocks + 1` numbers.

    The first holds its full blocks from the front and its partial ones from the back. The others count the full and
    the partial blocks before each block.
    """

    lists: Annotated[PerHead, "PerHead<int>"]
    order: Annotated[PerHead, "PerHead<i64>"]  # of the tiles, from the dearest
    blocks: I32


@struct
class Call:
    """What the forward and backward kernels both know about a call."""

    q: Annotated[Rows, "Rows<Q>"]
    k: Annotated[Rows, "Rows<KV>"]
    v: Annotated[Rows, "Rows<KV>"]
    out: Annotated[Rows, "Rows<Element>"]
    # A query that saw no key has a shift of inf. No shift is negative, so its sign bit says that products were in TF32.
    # Under `return_max`, the forward pass writes a third entry: the largest score.
    stats: Floats  # (batch, heads, Sq, 2): a probability is exp2((score - row_max) * unit * log2(e) - shift)
    batch: Batch
    scoring: Scoring
    mask: Mask


@struct
class Splits:
    """The keys of a sequence with at most `queries` queries are cut into `chunks`, each with a program of its own."""

    ALIGNED = ("outs",)
    outs: Floats  # (sequences, queries, heads, chunks, V's width), not yet divided by the totals
    stats: Floats  # (sequences, queries, heads, chunks, 2): row maxima and totals
    chunks: I32
    queries: I32
    tiles: I32  # that those queries fill
    least_blocks: I32  # in a chunk


@struct
class Tree:
    """A `tree_mask` as bytes."""

    entries: Annotated[int, "const u8*"]
    batch_stride: I64
    row_stride: I64
    column_stride: I64
    depths: Annotated[int, "int*"]  # (batch, Sq), only for a window, ALiBi or a score function
    columns: I32
    is_causal: I32


@struct
class ScoreArguments:
    """The values of `Expression.arguments`. A kernel takes only those that it has, as a plain tuple."""

    words: Annotated[list[int], "i64", MOST_SCORE_ARGUMENTS]


@struct
class BiasGradient:
    """For pairs, (slots, Sq, the bias's columns), and zero at first. For rows, (batch, heads, rows)."""

    ALIGNED = ("data",)
    data: Floats
    sharing: I32  # consecutive units that add to one slot


@struct
class Backward:
    d_out: Annotated[Rows, "Rows<Element>"]
    dx: Annotated[Rows, "Rows<Element>"]
    dv: Annotated[Rows, "Rows<Element>"]
    d_lse: Floats
    # The pass by queries writes these two.
    summary: Floats  # (batch, heads, Sq, 2): a level, and delta = sum(out * d_out) - d_lse
    huge: Annotated[int, "int*"]  # (sequences, heads), zero at first: whether any query has huge scores
    d_bias: BiasGradient
    launches_both: I32  # kernels with TF32 and without, and only those that match the stats may work


@struct
class Flags:
    """A boolean tensor as bytes."""

    start: Annotated[PerHead, "PerHead<u8>"]
    row_stride: I64
    key_stride: I64


@struct
class Extent:
    heads: I32
    seq_q: I32
    seq_k: I32


# A kernel finds each of its parameters, by name, in one of the following.


@struct
class ForwardArguments:
    call: Call
    lse: Floats
    grid: Grid
    plan: MaskPlan
    pages: Pages
    descale: Descale
    splits: Splits
    tree: Tree
    of_score: ScoreArguments


@struct
class BackwardArguments:
    call: Call
    back: Backward
    grid: Grid
    plan: MaskPlan
    of_score: ScoreArguments


@struct
class DepthsArguments:
    batch: Batch
    tree: Tree


@struct
class MaskBitsArguments:
    flags: Flags
    words: Annotated[int, "int*"]
    extent: Extent


@struct
class MaskPlanArguments:
    mask: Mask
    plan: MaskPlan
    costs: Annotated[int, "int*"]
    extent: Extent
