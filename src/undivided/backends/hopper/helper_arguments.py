"""The arguments of the kernels that run on their own, outside a pass. `arguments` says how they are read."""

from typing import Annotated

from undivided.backends.hopper.arguments import Floats, Ints
from undivided.jit.structs import I32, I64, struct


@struct
class Strided:
    """Strides count elements, and rows are dense and aligned for eight of them."""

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
