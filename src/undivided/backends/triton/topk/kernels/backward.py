"""The backward pass. A program has the forward's query, heads and keys, and rebuilds P and dS from the stats.

    dQ += dS K                          stays in registers
    dK += dS^T Q and dV += P^T d_out    are added atomically to sums in float32, since queries share keys

Without `c.dv`, V is a view of K whose gradient joins K's before that is added.
"""

import triton
import triton.language as tl

from undivided.backends.common.topk import Lists
from undivided.backends.triton.arguments import Call
from undivided.backends.triton.kernels.blocks import within
from undivided.backends.triton.kernels.memory import address, given, load_rows, store_rows
from undivided.backends.triton.kernels.numbers import INFINITY, LOG2_E, widen
from undivided.backends.triton.kernels.products import add_product, inner_products, terms_of
from undivided.backends.triton.kernels.scores import Pairs, look_up, score
from undivided.backends.triton.kernels.sequences import query_index
from undivided.backends.triton.topk.arguments import Backward
from undivided.backends.triton.topk.kernels.lists import keys_at, list_of, steps_of
from undivided.backends.triton.topk.kernels.queries import locate


@triton.jit
def topk_backward(call: "Call", lists: "Lists", back: "Backward", c: tl.constexpr) -> None:
    sequence, tile = locate(tl.program_id(0), call.batch, c)
    batch, kv_head, position, scale = sequence.batch, tile.kv_head, tile.i + sequence.offset, call.scoring.scale
    index = query_index(sequence, tile.heads, tile.i, call.batch)
    row_max = tl.load(call.stats + 2 * index)
    shift = tl.load(call.stats + 2 * index + 1, mask=tile.is_head, other=INFINITY)
    live = shift != INFINITY  # a head that saw no key adds nothing, whatever its q and d_out hold

    q_rows = address(call.q, batch, tile.token, tile.heads)
    q = terms_of(load_rows(q_rows, live, c.dim, c.width), c)
    if c.tail:
        q_tail = (load_rows(q_rows + c.width, live, c.tail, c.tail_width),)
    upstream = load_rows(address(back.d_out, batch, tile.token, tile.heads), live, c.dim_v, c.width_v)
    out = load_rows(address(call.out, batch, tile.token, tile.heads), live, c.dim_v, c.width_v)
    delta = tl.sum(widen(out) * widen(upstream), 1)
    delta -= tl.load(back.d_lse + index, mask=tile.is_head & given(back.d_lse), other=0.0)
    tl.store(back.deltas + index, delta, mask=tile.is_head & given(back.deltas))
    d_out = terms_of(upstream, c)

    chosen = list_of(lists, sequence, tile, c)
    steps = steps_of(chosen, lists, c)
    head = look_up(call, sequence, kv_head * call.batch.group, tile.heads[:, None], call.scoring.factor, c)
    exponent = call.scoring.unit * LOG2_E

    dq = tl.zeros((c.rows, c.width), tl.float32)
    dq_tail = tl.zeros((c.rows, c.tail_width), tl.float32)
    ahead = keys_at(chosen, lists, steps.start, c)
    for step in range(steps.start, steps.end):
        j, visible = ahead, within(ahead, chosen.seen)
        ahead = keys_at(chosen, lists, step + 1, c)
        slot = sequence.keys.first + j
        k_rows = address(call.k, batch, slot, kv_head)
        k = terms_of(load_rows(k_rows, visible, c.dim, c.width), c)
        v_rows = address(call.v, batch, slot, kv_head)
        v = k if c.v_in_k else terms_of(load_rows(v_rows, visible, c.dim_v, c.width_v), c)
        products = inner_products(q, k, c)
        if c.tail:
            k_tail = (load_rows(k_rows + c.width, visible, c.tail, c.tail_width),)
            products = inner_products(q_tail, k_tail, c, products)
        scores, capped = score(products, Pairs(tile.i, j[None, :], tile.i, position), head, call, True, c)

        counts = live[:, None] & visible[None, :]
        p = tl.where(counts, tl.exp2(tl.fma(scores - row_max[:, None], exponent, -shift[:, None])), 0.0)
        ds = p * (inner_products(d_out, v, c) - delta[:, None])
        if c.softcap:
            ds *= tl.fma(-capped, capped, 1.0)
        ds = tl.where(counts, ds, 0.0)

        dq = add_product(dq, None, ds, k, c)
        dk_rows = address(back.dk, batch, slot, kv_head)
        dk = _for_keys(ds, q, c) * scale
        if not c.dv:
            dk = add_product(dk, None, tl.trans(p), d_out, c)
        _add_rows(dk_rows, dk, visible, c.dim)
        if c.dv:
            _add_rows(address(back.dv, batch, slot, kv_head), _for_keys(p, d_out, c), visible, c.dim_v)
        if c.tail:
            dq_tail = add_product(dq_tail, None, ds, k_tail, c)
            _add_rows(dk_rows + c.width, _for_keys(ds, q_tail, c) * scale, visible, c.tail)

    dq_rows = address(back.dq, batch, tile.token, tile.heads)
    store_rows(dq_rows, tl.where(live[:, None], dq * scale, 0.0), tile.is_head, c.dim)
    if c.tail:
        store_rows(dq_rows + c.width, tl.where(live[:, None], dq_tail * scale, 0.0), tile.is_head, c.tail)


@triton.jit
def _for_keys(weights: tl.tensor, rows: tl.tuple, c: tl.constexpr) -> tl.tensor:
    """weights^T @ rows, a sum over the tile's heads."""
    return add_product(tl.zeros((c.block, rows[0].shape[1]), tl.float32), None, tl.trans(weights), rows, c)


@triton.jit
def _add_rows(starts: tl.tensor, values: tl.tensor, wanted: tl.tensor, dim: tl.constexpr) -> None:
    """As a column of strips, each a warp wide. A warp then has keys of its own, and each thread few to look up."""
    keys: tl.constexpr = values.shape[0]
    strips: tl.constexpr = (values.shape[1] + 31) // 32
    strip: tl.constexpr = values.shape[1] // strips
    firsts, channels = tl.arange(0, strips)[:, None] * strip, tl.arange(0, strip)[None, :]
    pointers = tl.reshape(starts[None, :] + firsts, (strips * keys,))[:, None] + channels
    ends = tl.reshape(tl.where(wanted[None, :], dim - firsts, 0), (strips * keys,))
    column = tl.reshape(tl.permute(tl.reshape(values, (keys, strips, strip)), (1, 0, 2)), (strips * keys, strip))
    tl.atomic_add(pointers, column, channels < ends[:, None], sem="relaxed")
