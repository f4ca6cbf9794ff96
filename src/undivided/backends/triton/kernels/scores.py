"""From products to scores, and which pairs are visible or dropped.

`i` and `j` are the queries and the keys of a block, one as a column and the other as a row, so that the same code
serves a pass by keys, whose blocks are transposed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from undivided.backends.triton.arguments import Call
from undivided.backends.triton.kernels.memory import entry, of_head
from undivided.backends.triton.kernels.numbers import tanh, widen
from undivided.backends.triton.kernels.sequences import Sequence


class Head(NamedTuple):
    """What a program looks up once. The fields of an option that is off mean nothing."""

    factor: tl.tensor
    slope: tl.tensor
    offset: tl.tensor
    bias: tl.tensor
    bits: tl.tensor
    intervals: tl.tensor
    query_hash: tl.tensor
    key_hash: tl.tensor


class Pairs(NamedTuple):
    i: tl.tensor
    j: tl.tensor
    first_query: tl.tensor
    first_key: tl.tensor


@triton.jit
def _hash(state: tl.tensor, word: tl.tensor) -> tl.tensor:
    """backends/common/dropout.py defines it."""
    x = state + (word + 1).to(tl.uint32) * 0x9E3779B9
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def look_up(
    call: "Call", sequence: Sequence, head: tl.tensor, row_heads: tl.tensor, factor: tl.tensor, c: tl.constexpr
) -> Head:
    """Rows have heads of their own only without a mask, a bias and dropout."""
    scoring, number = call.scoring, sequence.number
    slope = tl.load(of_head(scoring.slopes, number, row_heads)) if c.alibi else 0.0
    bias = scoring.bias
    own = entry(bias.batch_table, number, number).to(tl.int64)
    bias_start = bias.data + own * bias.batch_stride + head.to(tl.int64) * bias.head_stride
    own = entry(call.mask.batch_table, number, number)
    state = tl.full((), 0, tl.uint32)
    if c.dropout:
        seed = tl.load(scoring.seed)
        state = _hash(_hash(_hash(state, seed), seed >> 32), number)
    bits, intervals = of_head(call.mask.bits, own, head), of_head(call.mask.intervals, own, head)
    query_hash, key_hash = _hash(state, 2 * head), _hash(state, 2 * head + 1)
    return Head(factor, slope, sequence.offset, bias_start, bits, intervals, query_hash, key_hash)


@triton.jit
def _bias(pairs: Pairs, head: Head, call: "Call", partial: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    bias = call.scoring.bias
    i = tl.arange(0, c.block if c.by_keys else c.rows)[:, None]
    j = tl.arange(0, c.rows if c.by_keys else c.block)[None, :]
    if partial or not c.by_keys:
        i = tl.minimum(i, call.batch.seq_q - 1 - pairs.first_query)
    corner = head.bias + pairs.first_query.to(tl.int64) * bias.row_stride + pairs.first_key * bias.has_keys
    inside = pairs.first_key + j < bias.columns if partial or c.by_keys else None
    values = tl.load(corner + (i.to(tl.int64) * bias.row_stride + j), mask=inside)
    return tl.trans(values) if c.by_keys else values


@triton.jit
def score(
    products: tl.tensor, pairs: Pairs, head: Head, call: "Call", partial: tl.constexpr, c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scores, and with a softcap the tanh in them."""
    scores, factor, capped = products, head.factor, products
    if c.softcap:
        capped = tanh(products * factor, c)
        scores, factor = capped, call.scoring.softcap
    if c.bias:
        scores = tl.fma(scores, factor, widen(_bias(pairs, head, call, partial, c)))
    elif c.scaled:
        scores *= factor
    if c.alibi:
        # Converting the rows and the columns is cheaper than converting each pair.
        distance = (pairs.i + head.offset - pairs.first_key).to(tl.float32) - (pairs.j - pairs.first_key).to(tl.float32)
        scores = tl.fma(tl.abs(distance), -head.slope, scores)
    return scores, capped


@triton.jit
def _words(key: tl.tensor, first_query: tl.tensor, head: Head, call: "Call", c: tl.constexpr) -> tl.tensor:
    """For each pair, the 32 bits that hold its own. Each word is loaded once."""
    queries: tl.constexpr = c.block if c.by_keys else c.rows
    count: tl.constexpr = (queries + 31) // 32
    word = first_query // 32 + tl.arange(0, count)
    line = tl.minimum(word >> 1, (call.batch.seq_q - 1) // 64).to(tl.int64)
    starts = head.bits + line * call.mask.line_stride + (word & 1)
    words = tl.load((starts[None, :] if c.by_keys else starts[:, None]) + key // c.key_block * call.mask.key_stride)
    if c.by_keys:
        spread = tl.broadcast_to(words[:, :, None], (c.rows, count, queries // count))
    else:
        spread = tl.broadcast_to(words[:, None, :], (count, queries // count, c.block))
    return tl.reshape(spread, (c.rows, c.block))


@triton.jit
def _outside(interval: tl.tensor, i: tl.tensor) -> tl.tensor:
    return (i < tl.load(interval)) | (i >= tl.load(interval + 1))


@triton.jit
def apply_mask(visible: tl.tensor, pairs: Pairs, head: Head, call: "Call", c: tl.constexpr) -> tl.tensor:
    key = tl.minimum(pairs.j, call.batch.seq_k - 1)
    if c.bits:
        visible &= _words(key, pairs.first_query, head, call, c) & (1 << (pairs.i & 31)) != 0
    intervals = head.intervals + key.to(tl.int64) * (2 * c.intervals)
    if c.intervals <= 4:  # Triton pipelines only innermost loops
        for n in tl.static_range(c.intervals):
            visible &= _outside(intervals + 2 * n, pairs.i)
    else:
        for m in range(c.intervals):
            visible &= _outside(intervals + 2 * m, pairs.i)
    return visible


@triton.jit
def kept(pairs: Pairs, head: Head, call: "Call") -> tl.tensor:
    product = (_hash(head.query_hash, pairs.i) | 1) * (_hash(head.key_hash, pairs.j) | 1)
    return product.to(tl.int32, bitcast=True) >= call.scoring.threshold
