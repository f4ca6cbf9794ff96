"""The arguments of the kernels that run on their own, outside a pass. `arguments` says how they are read."""

from typing import Annotated

from undivided.backends.hopper.arguments import Floats, FloatsOut, Ints
from undivided.jit.structs import I32, I64, U32, struct

PIECE_BYTES = 16  # that a thread moves at once
MOST_PIECES = 2**31  # of a result, so that 32 bits count them
MOST_LISTED = 48  # parts of a merge, each with an address of its own. A kernel's arguments must fit in 4 KiB

Pieces = Annotated[int, "uint4*"]


@struct
class Strided:
    """Strides count elements. Rows are dense, and aligned for as many as a thread moves at once."""

    start: Annotated[int, "char*"]
    outer_stride: I64
    row_stride: I64
    head_stride: I64


@struct
class AppendSide:
    source: Strided
    cache: Strided
    factors: Floats
    factor_sequence_stride: I32
    factor_head_stride: I32
    dim: I64  # 0 leaves this side out


@struct
class AppendArguments:
    k: AppendSide
    v: AppendSide
    starts: Annotated[int, "const void*"]
    block_table: Ints
    lengths: Annotated[int, "int*"]  # null if `starts` counts through the whole cache
    capacity: I64
    pages: I64
    page_size: I64
    most_pages: I64
    new_tokens: I32
    heads: I32
    wide_starts: I32


@struct
class RotaryTable:
    """Its rows are dense, and aligned for four entries. They are bf16 unless a flag says otherwise."""

    start: Annotated[int, "const char*"]
    row_stride: I64
    is_f32: I32
    is_f16: I32


@struct
class Rotation:
    cos: RotaryTable
    sin: RotaryTable
    starts: Annotated[int, "const void*"]  # the position of each sequence's first token
    start_stride: I64
    positions: I64  # the tables' rows
    pairs: I32  # their columns
    interleaved: I32
    wide_starts: I32


@struct
class RotatedQueries:
    source: Strided
    out: Pieces
    pieces: U32
    tokens: U32
    heads: U32
    dim: U32
    advance: I32  # otherwise all of a sequence's queries take its first position


@struct
class RotateAppendArguments:
    append: AppendArguments
    rotation: Rotation
    q: RotatedQueries
    appending_blocks: U32


@struct
class MergedParts:
    part_bytes: I64  # from one stacked part to the next, and 0 for a list
    is_stacked: I32  # then only the first part is listed
    listed: Annotated[Strided, "Strided", MOST_LISTED]


@struct
class MergePartsArguments:
    out: Pieces
    lse: FloatsOut
    rows: U32
    tokens: U32
    heads: U32
    dim: U32
    parts: I32
    heads_first: I32
    outs: MergedParts
    lses: MergedParts
