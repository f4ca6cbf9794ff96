"""The definition of attention, and the tests' oracle. It holds every score, and reads packed offsets on the host."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from undivided.backends.common import dropout, score_functions
from undivided.backends.common.precision import cast_bias, without_autocast
from undivided.core import built_in_scores, index_lists, pages, programs, torch_internals
from undivided.core.problem import Gradients, Problem, Result, Sizes
from undivided.core.spec import EVERY_FEATURE, Spec

FEATURES = EVERY_FEATURE


def refusals(spec: Spec) -> Iterator[str]:
    yield from ()


def size_refusals(problem: Problem, sizes: Sizes) -> Iterator[str]:
    yield from ()


def forward(problem: Problem) -> Result:
    out, lse, largest = _results(problem, problem.lse_dtype)
    stats = torch.stack([largest, lse - largest, largest], dim=-1).contiguous() if problem.options.return_max else None
    return Result(problem.new_out().copy_(out), lse.contiguous(), stats)


def backward(problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
    count, tensors = len(problem.score_tensors or ()), problem.named_tensors()
    inputs = {name: tensors[name] for name in Gradients.names(count)}
    inputs = {name: x for name, x in inputs.items() if name in ("q", "k", "v") or (x is not None and x.requires_grad)}
    # Unlike torch.autograd, torch.func works inside an operator's implementation.
    with torch_internals.allowing_transforms(), without_autocast(problem.q.device):
        (out, lse), pull_back, *_ = torch.func.vjp(lambda x: attend(problem.with_tensors(x), problem.lse_dtype), inputs)
        (gradients,) = pull_back((d_out.to(out.dtype), torch.zeros_like(lse) if d_lse is None else d_lse))
    return Gradients.of(gradients, count)


def attend(problem: Problem, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The output and the LSE, with every step in `dtype`."""
    return _results(problem, dtype)[:2]


def _results(problem: Problem, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Also each query's largest visible score."""
    with without_autocast(problem.q.device):
        return _packed(problem, dtype) if problem.packed else _padded(problem, dtype)


def _padded(problem: Problem, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    options = problem.options
    q, k, v = problem[:3]
    if problem.block_table is not None:
        k, v = (pages.gather(x, problem.block_table, torch.arange(problem.seq_k(), device=q.device)) for x in (k, v))
    factors = problem.descale_q, problem.descale_k, problem.descale_v
    q, k, v = (_real(x, factor, dtype).transpose(1, 2) for x, factor in zip((q, k, v), factors, strict=True))
    (batch, heads, seq_q, _), seq_k = q.shape, k.shape[2]
    b, h, i, j = (
        torch.arange(size, device=q.device).view([size if other == axis else 1 for other in range(4)])
        for axis, size in enumerate((batch, heads, seq_q, seq_k))
    )

    def flat_batch(x: Tensor) -> Tensor:
        return x if x.dim() == 4 else x.expand(*(problem.batch_shape or ()), -1, -1, -1).flatten(0, -4)

    length_q = seq_q if problem.q_lengths is None else problem.q_lengths[b].clamp(0, seq_q)
    length_k = seq_k if problem.kv_lengths is None else problem.kv_lengths[b].clamp(0, seq_k)
    start_k = 0 if problem.kv_starts is None else problem.kv_starts[b]
    offset = problem.q_offset if problem.q_offsets is None else problem.q_offsets[b]
    offset = length_k - length_q if offset is None else offset
    p, key_position = i + offset, j

    key_exists = (start_k <= j) & (j < length_k)
    visible = key_exists & (i < length_q)
    if options.tree_causal:
        visible = visible & (j <= p)
    if problem.tree_mask is not None:
        tree = F.pad(problem.tree_mask, (0, seq_q - problem.tree_mask.shape[2])).expand(batch, -1, -1)
        depths = (tree[:, None] & (i.mT < length_q)).sum(-1)[:, 0] - 1
        first_node = length_k - length_q
        node = (j - first_node).clamp(0, seq_q - 1)
        visible = visible & ((j < first_node) | tree[b, i, node])
        p, key_position = offset + depths[b, i], torch.where(j < first_node, j, first_node + depths[b, node])
    if options.left is not None:
        visible = visible & (p - key_position <= options.left)
    if options.right is not None:
        visible = visible & (key_position - p <= options.right)
    if problem.block_table is not None:
        key_exists = visible.any(-2, keepdim=True)  # pages outside every window may be gone
    if problem.mask is not None:
        visible = visible & flat_batch(problem.mask)
    if problem.mask_intervals is not None:
        for pair in problem.mask_intervals[:, :, None].unbind(-2):
            visible = visible & ~((pair[..., 0] <= i) & (i < pair[..., 1]))
    if problem.mask_bits is not None:
        key_block = options.mask_key_block
        words = problem.mask_bits.expand(-1, -1, (seq_q + 63) // 64, (seq_k + key_block - 1) // key_block)
        words = words[:, :, i.flatten() // 64][..., j.flatten() // key_block]
        visible = visible & ((words >> i % 64) & 1 == 1)
    if problem.indices is not None:
        visible = visible & _chosen(problem.indices, options.index_block, heads, seq_k)

    # Padding may hold NaN, which a weight of zero would not remove.
    sees_keys = visible.any(-1, keepdim=True)
    q = q.where(sees_keys, 0)
    k, v = (x.where(key_exists.mT, 0).repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))

    scores = q @ k.mT * options.scale
    if options.softcap is not None:
        scores = programs.evaluate(built_in_scores.softcap(options.softcap), (scores,), ())
    if problem.bias is not None:
        bias = cast_bias(flat_batch(problem.bias), dtype)
        # The load names every element in order, so it needs no gather, and its gradient no scatter.
        scores = programs.evaluate(built_in_scores.BIAS, (scores, b, h, i, j), (bias,), lambda *_: bias)
    if problem.alibi_slopes is not None:
        scores = programs.evaluate(built_in_scores.ALIBI, (scores, b, h, p, key_position), (problem.alibi_slopes,))
    if options.score is not None:
        scores = score_functions.apply(problem, scores, (b, h, p, key_position), ~visible)
    scores = scores.where(visible, -torch.inf)
    largest = scores.detach().amax(-1)
    if problem.sinks is not None:
        scores = torch.cat([scores, problem.sinks.to(dtype)[h].expand(batch, heads, seq_q, 1)], dim=-1)

    # The derivative of logsumexp uses its rounded result, which is too coarse unless the maximum is taken out first.
    peak = scores.detach().amax(-1, keepdim=True)
    empty = peak == -torch.inf
    scores = scores.masked_fill(empty, 0)
    lse = peak + (scores - peak.masked_fill(empty, 0)).logsumexp(-1, keepdim=True)
    weights = scores.softmax(-1)[..., :seq_k]
    if problem.seed is not None:
        weights = weights * dropout.factors(options.dropout, problem.seed, b, h, i, j, like=weights)
    out = (weights @ v).where(sees_keys & ~empty, 0)
    return out.transpose(1, 2), lse.squeeze(-1), largest


def _chosen(indices: Tensor, block: int, heads: int, seq_k: int) -> Tensor:
    """(batch, heads, Sq, Sk)."""
    named = index_lists.named(indices.transpose(1, 2), (seq_k + block - 1) // block)
    chosen = named[..., torch.arange(seq_k, device=indices.device) // block]
    return chosen.repeat_interleave(heads // chosen.shape[1], dim=1)


def _real(x: Tensor, factors: Tensor | None, dtype: torch.dtype) -> Tensor:
    if factors is None:
        return x.to(dtype)
    factors = factors.repeat_interleave(x.shape[2] // factors.shape[1], dim=1)
    return (x.to(dtype) * factors[:, None, :, None]).to(dtype)


def _packed(problem: Problem, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Packed sequences mean the same as a padded batch of them."""
    assert problem.cu_seqlens_q is not None
    rows_q, lengths_q = _rows(problem.cu_seqlens_q, problem.q_lengths, problem.q.shape[1])
    q, k, v, lengths_k = problem.q.to(dtype)[0, rows_q], problem.k, problem.v, problem.kv_lengths
    if problem.cu_seqlens_k is not None:
        rows_k, lengths_k = _rows(problem.cu_seqlens_k, problem.kv_lengths, problem.seq_k())
        k, v = k.to(dtype)[0, rows_k], v.to(dtype)[0, rows_k]
    tree, indices = (None if x is None else x[rows_q] for x in (problem.tree_mask, problem.indices))
    padded = problem._replace(q=q, k=k, v=v, q_lengths=lengths_q, kv_lengths=lengths_k, tree_mask=tree, indices=indices)
    out, lse, largest = _padded(padded, dtype)

    # Tokens outside every sequence are queries that see no key.
    tokens, heads = problem.q.shape[1:3]
    exists = torch.arange(rows_q.shape[1], device=q.device) < lengths_q[:, None]
    unseen = lse.new_full((heads,), -torch.inf) if problem.sinks is None else problem.sinks.to(dtype)
    out = out.new_zeros(tokens, *out.shape[2:]).index_put((rows_q[exists],), out[exists])
    lse = unseen.repeat(tokens, 1).index_put((rows_q[exists],), lse.mT[exists])
    largest = largest.new_full((tokens, heads), -torch.inf).index_put((rows_q[exists],), largest.mT[exists])
    return out[None], lse.mT[None], largest.mT[None]


def _rows(offsets: Tensor, limits: Tensor | None, tokens: int) -> tuple[Tensor, Tensor]:
    """The token in each slot of the padded batch, and each sequence's length."""
    offsets = offsets.clamp(0, tokens)
    lengths = (offsets.diff() if limits is None else offsets.diff().minimum(limits)).clamp(min=0)
    rows = offsets[:-1, None] + torch.arange(max(int(lengths.max()), 1), device=offsets.device)
    return rows.clamp(max=tokens - 1), lengths
