"""The forward pass. A program keeps some heads of one query, and gathers the keys of its list a block at a time.

The softmax, a head's tail and what is stored are those of the dense forward pass.
"""

import triton
import triton.language as tl

from undivided.backends.common.topk import Lists
from undivided.backends.triton.arguments import Call, Descale, Pages, Splits
from undivided.backends.triton.kernels.blocks import within
from undivided.backends.triton.kernels.forward import chunk_of, descale_of, finish_rows, finite_or_zero
from undivided.backends.triton.kernels.memory import address, load_rows, page_slots, store_pairs, store_rows
from undivided.backends.triton.kernels.numbers import INFINITY, LOG2_E, operand
from undivided.backends.triton.kernels.products import add_product, inner_products, terms_of
from undivided.backends.triton.kernels.scores import Pairs, look_up, score
from undivided.backends.triton.topk.kernels.lists import keys_at, list_of, steps_of
from undivided.backends.triton.topk.kernels.queries import locate


@triton.jit
def topk_forward(
    call: "Call", lse: tl.tensor, lists: "Lists", pages: "Pages", descale: "Descale", splits: "Splits", c: tl.constexpr
) -> None:
    dtype: tl.constexpr = call.out.data.dtype.element_ty  # type: ignore[attr-defined]
    chunk = tl.program_id(0) % splits.chunks
    sequence, tile = locate(tl.program_id(0) // splits.chunks, call.batch, c)
    kv_head, position = tile.kv_head, tile.i + sequence.offset
    q_rows = address(call.q, sequence.batch, tile.token, tile.heads)
    q = terms_of(operand(load_rows(q_rows, tile.is_head, c.dim, c.width), dtype, c), c)
    if c.tail:
        q_tail = operand(load_rows(q_rows + c.width, tile.is_head, c.tail, c.tail_width), dtype, c)
    chosen = list_of(lists, sequence, tile, c)
    steps = chunk_of(steps_of(chosen, lists, c), chunk, splits.chunks, 1)

    factor = call.scoring.factor
    if c.fp8:
        factor = descale_of(descale.q, sequence, kv_head) * descale_of(descale.k, sequence, kv_head) * factor
    head = look_up(call, sequence, kv_head * call.batch.group, tile.heads[:, None], factor, c)
    exponent = call.scoring.unit * LOG2_E

    row_max = tl.full((c.rows,), -INFINITY, tl.float32)
    total = tl.zeros((c.rows,), tl.float32)
    out = tl.zeros((c.rows, c.width_v), tl.float32)
    ahead = keys_at(chosen, lists, steps.start, c)
    for step in range(steps.start, steps.end):
        j, visible = ahead, within(ahead, chosen.seen)
        ahead = keys_at(chosen, lists, step + 1, c)
        if c.paged:
            page, slot = page_slots(pages, sequence.number, j, visible)
        else:
            page, slot = sequence.batch, sequence.keys.first + j
        k_rows = address(call.k, page, slot, kv_head)
        k = terms_of(operand(load_rows(k_rows, visible, c.dim, c.width), dtype, c), c)
        products = inner_products(q, k, c)
        if c.tail:
            k_tail = operand(load_rows(k_rows + c.width, visible, c.tail, c.tail_width), dtype, c)
            products = inner_products((q_tail,), (k_tail,), c, products)
        scores = score(products, Pairs(tile.i, j[None, :], tile.i, position), head, call, True, c)[0]
        scores = tl.where(visible[None, :], scores, -INFINITY)

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        base = finite_or_zero(new_max)
        weights = tl.exp2((scores - base[:, None]) * exponent)
        shrink = tl.exp2((row_max - base) * exponent)
        row_max, total = new_max, tl.fma(total, shrink, tl.sum(weights, 1))
        v_rows = address(call.v, page, slot, kv_head)
        v = k if c.v_in_k else terms_of(operand(load_rows(v_rows, visible, c.dim_v, c.width_v), dtype, c), c)
        out = add_product(out, shrink, weights, v, c)

    if c.fp8:
        out *= descale_of(descale.v, sequence, kv_head)
    if splits.chunks > 1:
        query = sequence.batch.to(tl.int64) * call.batch.seq_q + tile.token
        slots = (query * call.batch.heads + tile.heads) * splits.chunks + chunk
        store_rows(splits.outs + slots * c.chunk_width, out, tile.is_head, c.width_v)
        store_pairs(splits.stats, slots, row_max, total, tile.is_head)
    else:
        finish_rows(out, None, row_max, total, tile.i, tile.heads, tile.is_head, sequence, call, lse, c)
