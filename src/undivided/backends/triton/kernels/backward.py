"""The backward pass. A program keeps a tile of one side, and streams the blocks of the other side that it sees.

                keeps       streams     sums
                x, x_v      y, y_v      dx, dv
    by queries  Q, d_out    K, V        dQ += dS K
    by keys     K, V        Q, d_out    dK += dS^T Q and dV += P^T d_out

Both rebuild P and dS. That makes seven products where five would do, but no two programs add to one gradient, so the
results are the same in every run. Only the gradient of a bias that several heads or sequences share is added up
atomically, and those of a score function's tensors. The pass by queries does both.

Full blocks get a probability from one FMA, as exp2(score * exponent - level). For huge scores the level's rounding
would show, so a tile that meets any takes all its blocks for partial, where the row max is subtracted first. In
float32 it would show at any size, so there the row max is always subtracted first.
"""

import triton
import triton.language as tl

from undivided.backends.triton.arguments import Backward, Call, Grid, MaskPlan
from undivided.backends.triton.kernels.blocks import (
    Range,
    block_at,
    count_blocks,
    covering,
    list_blocks,
    reach,
    seen_by,
    within,
)
from undivided.backends.triton.kernels.functions import inputs_of
from undivided.backends.triton.kernels.memory import block_rows, given, load_rows, store_pairs, store_rows
from undivided.backends.triton.kernels.numbers import INFINITY, LOG2_E, widen
from undivided.backends.triton.kernels.products import add_product, inner_products, kept_terms, terms_of
from undivided.backends.triton.kernels.scores import Pairs, apply_mask, kept, look_up, score
from undivided.backends.triton.kernels.sequences import locate, query_index, sequence_at

_HUGE = tl.constexpr(1024.0)  # a level of this size is rounded to 2^-13


@triton.jit
def backward(
    call: "Call", back: "Backward", grid: "Grid", plan: "MaskPlan", of_score: tl.tuple, c: tl.constexpr
) -> None:
    if c.bf16x6 or c.tf32:  # noqa: SIM102  (the first test is a constant)
        if _is_for_other_products(call, back, c):
            return
    place, number, first_head, tile = locate(tl.program_id(0), call, grid, plan, 1, c)
    sequence = sequence_at(number, call.batch)
    own, other = (sequence.keys, sequence.queries) if c.by_keys else (sequence.queries, sequence.keys)
    first_row = tile * c.rows
    if first_row >= own.size:
        return

    rows = first_row + tl.arange(0, c.rows)
    batch, token, kv_head = sequence.batch, own.first + first_row, first_head // call.batch.group
    seen, seen_by_all = reach(sequence, Range(first_row, first_row + c.rows), c)
    window = seen_by(sequence, rows[:, None], rows[:, None], c)
    exponent = call.scoring.unit * LOG2_E
    huge_flags = back.huge + sequence.number.to(tl.int64) * call.batch.heads

    live = within(rows, Range(own.start, own.end))
    if c.by_keys:
        x_rows = block_rows(call.k, batch, token, kv_head, c.rows)
        x_v_rows = block_rows(call.v, batch, token, kv_head, c.rows)
        x, x_v = load_rows(x_rows, live, c.dim, c.width), load_rows(x_v_rows, live, c.dim_v, c.width_v)
    else:
        index = query_index(sequence, first_head, rows, call.batch)
        row_max = tl.load(call.stats + 2 * index, mask=live, other=0.0)
        shift = tl.load(call.stats + 2 * index + 1, mask=live, other=INFINITY)
        if c.tf32:
            shift = tl.abs(shift)
        x_rows = block_rows(call.q, batch, token, first_head, c.rows)
        x_v_rows = block_rows(back.d_out, batch, token, first_head, c.rows)
        x, x_v = load_rows(x_rows, live, c.dim, c.width), load_rows(x_v_rows, live, c.dim_v, c.width_v)
        out = load_rows(block_rows(call.out, batch, token, first_head, c.rows), live, c.dim_v, c.width_v)
        # A query that saw no key gets a dQ of 0, whatever its q and d_out hold.
        live = shift != INFINITY
        delta = tl.where(live, tl.sum(widen(out) * widen(x_v), 1), 0.0)
        delta -= tl.load(back.d_lse + index, mask=(rows < own.size) & given(back.d_lse), other=0.0)
        level = tl.fma(row_max, exponent, shift)
        store_pairs(back.summary, index, level, delta, rows < own.size)
        huge = tl.max(tl.abs(row_max * exponent)) > _HUGE
        tl.store(huge_flags + first_head, 1, mask=huge)
        row_max, shift, level, delta = row_max[:, None], shift[:, None], level[:, None], delta[:, None]

    x_terms = kept_terms(x, x_rows, c)
    x_v_terms = kept_terms(x_v, x_v_rows, c) if c.dx else None
    dx = tl.zeros((c.rows, c.width), tl.float32)
    dv = tl.zeros((c.rows, c.width_v), tl.float32)
    for member in range(grid.heads if c.by_keys else 1):
        q_head = first_head + member
        head = look_up(call, sequence, q_head, q_head, call.scoring.factor, c)
        if c.by_keys:
            huge = tl.load(huge_flags + q_head) != 0
        unmasked = Range(seen_by_all.start, tl.where(huge, 0, seen_by_all.end))
        blocks = list_blocks(covering(seen, c), unmasked, call.mask, plan, sequence, q_head, tile, c)
        streamed, streamed_v, y_head = (call.q, back.d_out, q_head) if c.by_keys else (call.k, call.v, kv_head)
        d_bias = tl.zeros((c.rows,), tl.float32)
        for partial in tl.static_range(2):
            block = block_at(blocks, 0, partial, c)
            for n in range(count_blocks(blocks, partial)):
                first = block * c.block
                block = block_at(blocks, n + 1, partial, c)
                columns = first + tl.arange(0, c.block)
                present = within(columns, seen) if partial else None
                y_rows = block_rows(streamed, batch, other.first + first, y_head, c.block)
                y_v_rows = block_rows(streamed_v, batch, other.first + first, y_head, c.block)
                y = terms_of(load_rows(y_rows, present, c.dim, c.width), c)
                y_v = terms_of(load_rows(y_v_rows, present, c.dim_v, c.width_v), c)
                if c.by_keys:
                    pairs = Pairs(columns[None, :], rows[:, None], first, first_row)
                    queries = query_index(sequence, q_head, first, call.batch)
                    row_max, shift = _of_columns(call.stats + 2 * queries, present, c)
                    if c.tf32:
                        shift = tl.abs(shift)
                    level, delta = _of_columns(back.summary + 2 * queries, present, c)
                else:
                    pairs = Pairs(rows[:, None], columns[None, :], first_row, first)

                products = inner_products(x_terms, y, c)
                if c.score:
                    inputs, capped = inputs_of(
                        products, pairs, sequence.number, q_head, head, call, of_score, partial, c
                    )
                    scores = c.result(inputs, c)
                else:
                    scores, capped = score(products, pairs, head, call, partial, c)
                if partial:
                    visible = apply_mask(within(columns[None, :], window), pairs, head, call, c)
                    scores = tl.where(visible, scores, -INFINITY)
                if partial or c.fp32:
                    p = tl.exp2(tl.fma(scores - row_max, exponent, -shift))
                else:
                    p = tl.exp2(tl.fma(scores, exponent, -level))
                keep = kept(pairs, head, call) if c.dropout else None
                if c.dv:
                    dv = add_product(dv, None, tl.where(keep, p, 0.0) if c.dropout else p, y_v, c)
                if c.dx:
                    dp = inner_products(x_v_terms, y_v, c)
                    if c.dropout:
                        dp = tl.where(keep, dp * call.scoring.keep_factor, 0.0)
                    ds = p * (dp - delta)
                    if c.learns:
                        c.learn(inputs, ds, (p != 0) & live[:, None], (first_row + head.offset, first), c)
                    if c.score:  # where a pair has no weight, the function's derivatives may be anything
                        ds = c.pull_back(inputs, ds, p != 0, c)
                    if c.bias_rows:
                        d_bias += tl.sum(ds, 1)
                    if c.bias_pairs:
                        _add_to_bias(ds, pairs, live, place, call, back)
                    if c.softcap:
                        ds *= tl.fma(-capped, capped, 1.0)
                    dx = add_product(dx, None, ds, y, c)
        if c.bias_rows:
            line = (batch * call.batch.heads + q_head).to(tl.int64) * own.size
            tl.store(back.d_bias.data + line + rows, tl.where(live, d_bias, 0.0), mask=rows < own.size)

    # Rows that are padding went through the full blocks unmasked, and hold anything.
    run = first_head // grid.heads
    if c.dx:
        dx = tl.where(live[:, None], dx * call.scoring.scale, 0.0)
        store_rows(block_rows(back.dx, batch, token, run, c.rows), dx, rows < own.size, c.dim)
    if c.dv:
        dv = tl.where(live[:, None], dv * call.scoring.keep_factor, 0.0)
        store_rows(block_rows(back.dv, batch, token, run, c.rows), dv, rows < own.size, c.dim_v)


@triton.jit
def _is_for_other_products(call: "Call", back: "Backward", c: tl.constexpr) -> tl.tensor:
    """Whether the forward pass multiplied in another way, whose kernels have been launched too."""
    is_negative = tl.load(call.stats + 1).to(tl.int32, bitcast=True) < 0
    return (back.launches_both != 0) & (is_negative != c.tf32)


@triton.jit
def _of_columns(first: tl.tensor, present: tl.tensor, c: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Two floats for each column, in one load: Triton has every thread copy those of all its columns."""
    pointers = first.to(tl.pointer_type(tl.int64)) + tl.arange(0, c.block)
    both = (tl.load(pointers) if present is None else tl.load(pointers, mask=present, other=0))[None, :]
    return both.to(tl.int32).to(tl.float32, bitcast=True), (both >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _add_to_bias(
    ds: tl.tensor, pairs: Pairs, live: tl.tensor, place: tl.tensor, call: "Call", back: "Backward"
) -> None:
    columns = call.scoring.bias.columns
    rows = (place // back.d_bias.sharing).to(tl.int64) * call.batch.seq_q + pairs.i
    tl.atomic_add(back.d_bias.data + rows * columns + pairs.j, ds, live[:, None] & (pairs.j < columns), sem="relaxed")
