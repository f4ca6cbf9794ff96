"""The arguments of the short kernels, declared as in ../arguments.py."""

from typing import Annotated

from undivided.backends.common.batches import Batch
from undivided.backends.hopper.arguments import BatchIndex, Floats, FloatsOut, Mask, PerHead, Rows, Scoring
from undivided.jit.structs import I32, I64, U32, struct


@struct
class Jobs:
    count: U32
    run: I32  # query heads of a job in the forward. The backward's has one KV head
    runs: U32
    segment: I32  # rows
    segments: U32  # of each sequence, unless they are packed
    query_marks: I32  # if they are: see jobs.cuh
    key_marks: I32


@struct
class ShortBias:
    """A bias, or its gradient. Strides count elements."""

    data: Annotated[int, "char*"]
    batch: BatchIndex
    batch_stride: I64
    head_stride: I64
    query_stride: I64
    key_stride: I64
    is_aligned: I64  # its rows are dense, and start at multiples of 16 bytes


@struct
class Flags:
    """A boolean mask as its caller has it."""

    planes: Annotated[PerHead, "PerHead<const unsigned char>"]
    query_stride: I64
    key_stride: I64


@struct
class ShortCall:
    q: Rows
    k: Rows
    v: Rows
    out: Rows
    bias: ShortBias
    flags: Flags
    mask: Mask
    mask_batch: BatchIndex
    batch: Batch
    scoring: Scoring
    jobs: Jobs


@struct
class ShortForwardArguments:
    call: ShortCall
    lse: FloatsOut  # (batch, heads, seq_q)
    stats: Annotated[int, "float2*"]  # likewise


@struct
class ShortBackwardArguments:
    call: ShortCall
    d_out: Rows
    dq: Rows
    dk: Rows
    dv: Rows
    dbias: ShortBias
    stats: Annotated[int, "const float2*"]  # (batch, heads, seq_q)
    d_lse: Floats  # likewise
    delta: FloatsOut  # likewise, for the sinks' gradient


@struct
class BiasTotalArguments:
    sum: Floats
    gradient: Annotated[int, "void*"]
    elements: I64  # of the gradient
    seq_q: I32
    seq_k: I32
