"""The forward pass. A program keeps a tile of queries, and streams the blocks of keys and values that it sees.

A tile's rows are the queries of `grid.heads` heads that share a KV head, token by token. A weight is
exp2((score - row_max) * exponent), where row_max is the row's largest score so far. Subtracting before scaling costs an
instruction, and keeps huge scores and a bias of finfo.min exact.

A head of more than 512 channels has a tail, with tiles and products of its own: 576 is 512 + 64, not 1,024.
"""

import triton
import triton.language as tl

from undivided.backends.triton.arguments import Call, Descale, Grid, MaskPlan, Pages, PerHead, Splits, Tree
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
from undivided.backends.triton.kernels.memory import (
    address,
    block_rows,
    given,
    load_rows,
    of_head,
    page_slots,
    store_pairs,
    store_rows,
)
from undivided.backends.triton.kernels.numbers import INFINITY, LN_2, LOG2_E, operand
from undivided.backends.triton.kernels.primitives import maximum, row_maxima
from undivided.backends.triton.kernels.products import add_product, inner_products, kept_terms, terms_of
from undivided.backends.triton.kernels.scores import Pairs, apply_mask, kept, look_up, score
from undivided.backends.triton.kernels.sequences import Sequence, locate, query_index, sequence_at
from undivided.backends.triton.kernels.trees import by_depth, by_slots, look_up_nodes, narrow_reach, shown


@triton.jit
def forward(
    call: "Call",
    lse: tl.tensor,
    grid: "Grid",
    plan: "MaskPlan",
    pages: "Pages",
    descale: "Descale",
    splits: "Splits",
    tree: "Tree",
    of_score: tl.tuple,
    c: tl.constexpr,
) -> None:
    dtype: tl.constexpr = call.out.data.dtype.element_ty  # type: ignore[attr-defined]
    pack_gqa = grid.heads
    number, first_head, tile, chunk = _locate_chunk(call, grid, plan, splits, c)
    sequence = sequence_at(number, call.batch)
    if c.tree:
        sequence = by_slots(sequence, tree)
    split = _is_split(sequence, splits)
    if (tile * c.rows >= sequence.queries.size * pack_gqa) | ((chunk > 0) & ~split):
        return

    rows = tile * c.rows + tl.arange(0, c.rows)
    i, heads, kv_head = rows // pack_gqa, first_head + rows % pack_gqa, first_head // call.batch.group
    queries = Range(tile * c.rows // pack_gqa, (tile * c.rows + c.rows - 1) // pack_gqa + 1)
    seen, seen_by_all = reach(sequence, queries, c)
    if c.tree:
        nodes = look_up_nodes(tree, sequence, i, call.batch)
        seen, seen_by_all = narrow_reach(seen, seen_by_all, nodes)
    wanted = chunk_of(covering(seen, c), chunk, tl.where(split, splits.chunks, 1), splits.least_blocks)
    blocks = list_blocks(wanted, seen_by_all, call.mask, plan, sequence, first_head, tile, c)
    window = seen_by(sequence, i[:, None], i[:, None], c)

    factor = call.scoring.factor
    if c.fp8:
        factor = descale_of(descale.q, sequence, kv_head) * descale_of(descale.k, sequence, kv_head) * factor
    head = look_up(call, sequence, first_head, heads[:, None], factor, c)
    exponent = call.scoring.unit * LOG2_E
    q_rows = address(call.q, sequence.batch, sequence.queries.first + i, heads)
    q = kept_terms(operand(load_rows(q_rows, i < sequence.queries.end, c.dim, c.width), dtype, c), q_rows, c)
    if c.tail:
        q_tail = operand(load_rows(q_rows + c.width, i < sequence.queries.end, c.tail, c.tail_width), dtype, c)

    row_max = tl.full((c.rows,), -INFINITY, tl.float32)
    total = tl.zeros((c.rows,), tl.float32)
    out = tl.zeros((c.rows, c.width_v), tl.float32)
    out_tail = tl.zeros((c.rows, c.tail_width), tl.float32) if c.tail_v else None
    for partial in tl.static_range(2):
        block = block_at(blocks, 0, partial, c)
        for n in range(count_blocks(blocks, partial)):
            first = block * c.block
            block = block_at(blocks, n + 1, partial, c)
            j = first + tl.arange(0, c.block)
            present = within(j, seen) if partial else None
            if c.paged:
                page, slot = page_slots(pages, sequence.number, j, present)
                k_rows, v_rows = address(call.k, page, slot, kv_head), address(call.v, page, slot, kv_head)
            else:
                k_rows = block_rows(call.k, sequence.batch, sequence.keys.first + first, kv_head, c.block)
                v_rows = block_rows(call.v, sequence.batch, sequence.keys.first + first, kv_head, c.block)

            pairs = Pairs(i[:, None], j[None, :], queries.start, first)
            positions = by_depth(pairs, nodes, tree, partial) if c.tree and (c.alibi or c.score) else pairs
            if c.tree and partial:  # after the product, Triton 3.6 would move the softmax to the layout of its loads
                visible = shown(first, i, sequence, nodes, tree, c)
            k = terms_of(operand(load_rows(k_rows, present, c.dim, c.width), dtype, c), c)
            products = inner_products(q, k, c)
            if c.tail:
                k_tail = operand(load_rows(k_rows + c.width, present, c.tail, c.tail_width), dtype, c)
                products = inner_products((q_tail,), (k_tail,), c, products)
            if c.score:
                h = first_head if c.one_head else heads[:, None]
                inputs = inputs_of(products, positions, sequence.number, h, head, call, of_score, partial, c)[0]
                scores = c.result(inputs, c)
            else:
                scores = score(products, positions, head, call, partial, c)[0]
            if partial:
                if not c.tree:
                    visible = within(pairs.j, window)
                scores = tl.where(apply_mask(visible, pairs, head, call, c), scores, -INFINITY)

            if c.return_max:
                new_max = maximum(row_max, row_maxima(scores, 1))
            else:
                new_max = tl.maximum(row_max, tl.max(scores, 1))
            base = finite_or_zero(new_max)
            weights = tl.exp2((scores - base[:, None]) * exponent)
            shrink = tl.exp2((row_max - base) * exponent)
            row_max, total = new_max, tl.fma(total, shrink, tl.sum(weights, 1))
            if c.dropout:
                weights = tl.where(kept(pairs, head, call), weights, 0.0)
            v = k if c.v_in_k else terms_of(operand(load_rows(v_rows, present, c.dim_v, c.width_v), dtype, c), c)
            out = add_product(out, shrink, weights, v, c)
            if c.tail_v:
                v_tail = k_tail if c.v_in_k else load_rows(v_rows + c.width_v, present, c.tail_v, c.tail_width)
                out_tail = add_product(out_tail, shrink, weights, (operand(v_tail, dtype, c),), c)

    if c.fp8:
        out *= descale_of(descale.v, sequence, kv_head)
        if c.tail_v:
            out_tail *= descale_of(descale.v, sequence, kv_head)
    for_merge = split & (i < sequence.queries.end)
    if split:
        slots = _first_slot(sequence, i, heads, call, splits) + chunk
        store_rows(splits.outs + slots * c.chunk_width, out, for_merge, c.width_v)
        if c.tail_v:
            store_rows(splits.outs + slots * c.chunk_width + c.width_v, out_tail, for_merge, c.tail_width)
        store_pairs(splits.stats, slots, row_max, total, for_merge)
    if chunk == 0:
        unsplit = (i < sequence.queries.size) & ~for_merge
        finish_rows(out, out_tail, row_max, total, i, heads, unsplit, sequence, call, lse, c)


@triton.jit
def merge(call: "Call", lse: tl.tensor, splits: "Splits", c: tl.constexpr) -> None:
    """A program joins the chunks of one query and head, of which there are at most `c.block`."""
    program, heads = tl.program_id(0), call.batch.heads
    sequence = sequence_at(program // heads // splits.queries, call.batch)
    i, head = program // heads % splits.queries, program % heads
    if _is_split(sequence, splits) & (i < sequence.queries.end):
        chunks = tl.arange(0, c.block)
        slots, used = _first_slot(sequence, i, head, call, splits) + chunks, chunks < splits.chunks
        maxima = tl.load(splits.stats + 2 * slots, mask=used, other=-INFINITY)
        totals = tl.load(splits.stats + 2 * slots + 1, mask=used, other=0.0)
        outs = load_rows(splits.outs + slots * c.chunk_width, used, c.width_v, c.width_v)
        row_max = row_maxima(maxima, 0, True) if c.return_max else tl.max(maxima, 0, keep_dims=True)
        shrink = tl.exp2((maxima - finite_or_zero(row_max)) * (call.scoring.unit * LOG2_E))
        out, total = tl.sum(outs * shrink[:, None], 0, keep_dims=True), tl.sum(totals * shrink, 0, keep_dims=True)
        out_tail = None
        if c.tail_v:
            tails = load_rows(splits.outs + slots * c.chunk_width + c.width_v, used, c.tail_width, c.tail_width)
            out_tail = tl.sum(tails * shrink[:, None], 0, keep_dims=True)
        row = tl.arange(0, 1)
        finish_rows(out, out_tail, row_max, total, i + row, head + row, row == 0, sequence, call, lse, c)


@triton.jit
def _locate_chunk(
    call: "Call", grid: "Grid", plan: "MaskPlan", splits: "Splits", c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The sequence, first head, tile and chunk. The first programs take the later chunks of split sequences."""
    pack_gqa, runs = grid.heads, call.batch.heads // grid.heads
    program, per_chunk = tl.program_id(0), call.batch.sequences * runs * splits.tiles
    if program < per_chunk * (splits.chunks - 1):
        unit, chunk = program % per_chunk // splits.tiles, program // per_chunk + 1
        number, first_head, tile = unit // runs, unit % runs * pack_gqa, program % splits.tiles
    else:
        _, number, first_head, tile = locate(program - per_chunk * (splits.chunks - 1), call, grid, plan, pack_gqa, c)
        chunk = program * 0
    return number, first_head, tile, chunk


@triton.jit
def finish_rows(
    out: tl.tensor,
    out_tail: tl.tensor,
    row_max: tl.tensor,
    total: tl.tensor,
    i: tl.tensor,
    heads: tl.tensor,
    wanted: tl.tensor,
    sequence: Sequence,
    call: "Call",
    lse: tl.tensor,
    c: tl.constexpr,
) -> None:
    scoring = call.scoring
    fully_masked = (total == 0) | (i >= sequence.queries.end)
    shift = tl.log2(total)
    log_sum = tl.where(fully_masked, -INFINITY, tl.fma(row_max, scoring.unit, shift * LN_2))
    factor = scoring.keep_factor / total
    if given(scoring.sinks):
        # The sink's weight over that of all keys, and how much it makes the sum grow, both in log2.
        sink = tl.load(scoring.sinks + heads)
        lead = tl.fma(-row_max, scoring.unit, sink) * LOG2_E - shift
        beyond_larger = tl.log2(1 + tl.exp2(-tl.abs(lead)))
        growth = tl.maximum(lead, 0.0) + beyond_larger
        log_sum = tl.where(fully_masked, sink, tl.where(lead > 0, sink, log_sum) + beyond_larger * LN_2)
        factor *= tl.exp2(-growth)
        shift += growth

    out_rows = address(call.out, sequence.batch, sequence.queries.first + i, heads)
    store_rows(out_rows, tl.where(fully_masked[:, None], 0.0, out * factor[:, None]), wanted, c.dim_v)
    if c.tail_v:
        tail = tl.where(fully_masked[:, None], 0.0, out_tail * factor[:, None])
        store_rows(out_rows + c.width_v, tail, wanted, c.tail_v)
    index = query_index(sequence, heads, i, call.batch)
    tl.store(lse + index, log_sum, mask=wanted & given(lse))
    if c.return_max:
        tl.store(call.stats + 3 * index + 2, tl.where(fully_masked, -INFINITY, row_max * scoring.unit), mask=wanted)
    row_max, shift = tl.where(fully_masked, 0.0, finite_or_zero(row_max)), tl.where(fully_masked, INFINITY, shift)
    if c.bf16x6 or c.tf32:  # `Call.stats` says what the sign is for
        bits = tl.abs(shift).to(tl.uint32, bitcast=True)
        shift = (bits | 0x80000000 if c.tf32 else bits).to(tl.float32, bitcast=True)
    pairs = call.stats + index if c.return_max else call.stats  # then a query has three entries
    store_pairs(pairs, index, row_max, shift, wanted & given(call.stats))


@triton.jit
def finite_or_zero(row_max: tl.tensor) -> tl.tensor:
    return tl.where(row_max == -INFINITY, 0.0, row_max)


@triton.jit
def descale_of(factors: "PerHead", sequence: Sequence, kv_head: tl.tensor) -> tl.tensor:
    return tl.load(of_head(factors, sequence.number, kv_head), mask=given(factors.data), other=1.0)


@triton.jit
def _is_split(sequence: Sequence, splits: "Splits") -> tl.tensor:
    return (splits.chunks > 1) & (sequence.queries.end <= splits.queries)


@triton.jit
def chunk_of(blocks: Range, chunk: tl.tensor, chunks: tl.tensor, least: tl.tensor) -> Range:
    size = tl.maximum((blocks.end - blocks.start + chunks - 1) // chunks, least)
    start = tl.minimum(blocks.start + chunk * size, blocks.end)
    return Range(start, tl.minimum(start + size, blocks.end))


@triton.jit
def _first_slot(sequence: Sequence, i: tl.tensor, head: tl.tensor, call: "Call", splits: "Splits") -> tl.tensor:
    return ((sequence.number.to(tl.int64) * splits.queries + i) * call.batch.heads + head) * splits.chunks
