"""The public calls."""

import inspect
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from undivided.api import eager
from undivided.api.arguments import caches, outputs, problems
from undivided.api.arguments.shared import Shared
from undivided.api.arguments.tensors import own_mask
from undivided.backends import dispatch
from undivided.core import checks
from undivided.core.axes import CANONICAL, HEADS_FIRST
from undivided.masks import Mask
from undivided.ops import route
from undivided.scores import Score

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask
else:
    BlockMask = Any  # importing it takes a second

_TOKENS_FIRST, _HEADS_FIRST = eager.Dense(CANONICAL), eager.Dense(HEADS_FIRST, heads_first=True)

Descale = tuple[Tensor | float | None, Tensor | float | None, Tensor | float | None]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    kv_starts: Tensor | None = None,
    layout: Literal["bshd", "bhsd"] = "bshd",
    causal: bool | Literal["top_left"] = False,
    window: tuple[int | None, int | None] | None = None,
    q_offset: int | Tensor | None = None,
    mask: Tensor | Mask | BlockMask | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    descale: Descale | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
    score: Score | None = None,
    return_max: bool = False,
    indices: Tensor | None = None,
    index_block: int = 1,
    backend: str | None = None,
) -> Any:
    """Exact attention: softmax(softcap(scale * q.k) + bias + ALiBi) over the visible keys, times v.

    Query i sits at position p = i + Lk - Lq, where L is a sequence's length. A query that sees no key gives 0.

    Args:
        q: (batch..., Sq, heads, dim), with any strides.
        k: (batch..., Sk, kv heads, dim). The kv heads divide the heads.
        v: (batch..., Sk, kv heads, V's dim).
        q_lengths: (batch,) integers. Later queries are padding.
        kv_lengths: (batch,) integers, counted from key 0. Later keys are padding.
        kv_starts: (batch,) integers. Earlier keys are padding.
        layout: "bhsd" puts the heads before the sequence in q, k, v and the output.
        causal: True shows key j if j <= p. "top_left" does the same with p = i.
        window: (left, right) shows key j if p - left <= j <= p + right. None on a side is unbounded.
        q_offset: An integer or (batch,) integers, to set p = i + q_offset.
        indices: (batch..., Sq, kv heads or 1, n) integers, whatever the layout. A query sees only the keys of its
            entries, which are distinct. One that is negative, or lies beyond the keys, is empty.
        index_block: Entry e of `indices` means so many keys, from e * index_block on.
        mask: Booleans that broadcast to (batch..., heads, Sq, Sk), True where visible, a `masks.Mask`, or
            FlexAttention's `BlockMask`.
        bias: Floats that broadcast likewise, added to the scores. It gets a gradient of its own shape.
        scale: By default 1 / sqrt(dim).
        softcap: Turns a score s into softcap * tanh(s / softcap).
        alibi_slopes: (heads,) or (batch, heads). Subtracts slope * abs(p - j).
        score: A `scores.Score`, applied after the softcap, the bias and ALiBi. A result of -inf hides the key.
        sinks: (heads,). One more logit for every query, whose value is zero. It gets a gradient.
        dropout: The probability of dropping a weight. It follows PyTorch's generator.
        descale: For those of (q, k, v) that are float8_e4m3fn, a number, a scalar tensor or (batch, kv heads): the
            real value is the FP8 value times it. k and v may be FP8 under a 16-bit q. FP8 q gives bfloat16. FP8 has no
            gradient.
        out: Write the output here and return it. It has the output's shape, dtype and device and any strides, and
            overlaps neither itself nor an input. Such a call has no gradient.
        return_lse: Also return the natural log-sum-exp of each query's scores. It is differentiable.
        return_max: Also return each query's largest visible score, or -inf. It has no gradient.
        deterministic: Ask for bit-identical gradients. None follows `torch.use_deterministic_algorithms`.
        backend: Force one back end. If it cannot run the call, the error gives its reasons.

    Returns:
        The output, (batch..., Sq, heads, V's dim) and contiguous unless it is `out`. With `return_lse` or
        `return_max`, a tuple of it and those, each (batch..., heads, Sq) in float32 (float64 for float64 inputs).
    """
    heads_first = checks.heads_first(layout)
    own = None if mask is None else own_mask(mask, q, heads_first)
    shared = Shared(
        causal, window, q_offset, scale, softcap, alibi_slopes, sinks, dropout, descale, return_lse, deterministic,
        score, return_max, indices, index_block,
    )  # fmt: skip
    form = _HEADS_FIRST if heads_first else _TOKENS_FIRST
    result, lse, largest = form.attend(q, k, v, shared, backend, q_lengths, kv_lengths, kv_starts, own, bias, out)
    out = result if out is None else route.deliver(result, out)
    return out if lse is largest is None else (out, *[x for x in (lse, largest) if x is not None])


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    kv_lengths: Tensor | None = None,
    kv_starts: Tensor | None = None,
    block_table: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    tree_mask: Tensor | None = None,
    causal: bool | Literal["top_left"] = False,
    window: tuple[int | None, int | None] | None = None,
    q_offset: int | Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    descale: Descale | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
    score: Score | None = None,
    return_max: bool = False,
    indices: Tensor | None = None,
    index_block: int = 1,
    backend: str | None = None,
) -> Any:
    """Attention within each of several sequences that lie end to end. The other options are those of `attention`.

    Args:
        q: (tokens, heads, dim).
        k: (kv tokens, kv heads, dim).
        v: (kv tokens, kv heads, V's dim).
        cu_seqlens_q: (sequences + 1,) offsets into q, rising from 0. Tokens past the last one are padding.
        cu_seqlens_k: The same for k and v. By default `cu_seqlens_q`.
        kv_lengths: (sequences,) integers, to use only the first keys of each sequence.
        kv_starts: (sequences,) integers. A sequence's earlier keys are padding.
        block_table: (sequences, most pages) integers. With it, k and v are caches of (pages, page size, kv heads, dim),
            and `kv_lengths`, which counts this step's tokens too, replaces `cu_seqlens_k`. See `write_cache`.
        max_seqlen_q: An optional upper bound on the query lengths.
        max_seqlen_k: The same for the keys.
        tree_mask: (tokens, at least the most queries of a sequence) booleans. See `attention_with_cache`.
        indices: (tokens, kv heads or 1, n) integers, which count each sequence's keys from its own key 0.

    Returns:
        The output, (tokens, heads, V's dim). With `return_lse` or `return_max`, a tuple of it and those, each
        (heads, tokens).
    """
    shared = Shared(
        causal, window, q_offset, scale, softcap, alibi_slopes, sinks, dropout, descale, return_lse, deterministic,
        score, return_max, indices, index_block,
    )  # fmt: skip
    fields = {
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "kv_lengths": kv_lengths,
        "kv_starts": kv_starts,
        "block_table": block_table,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
        "tree_mask": tree_mask,
    }
    result, lse, largest = eager.attend_packed(q, k, v, shared, backend, out, fields)
    out = result if out is None else route.deliver(result, out)
    return out if lse is largest is None else (out, *[x.squeeze(0) for x in (lse, largest) if x is not None])


def attention_with_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_lengths: Tensor,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    block_table: Tensor | None = None,
    kv_starts: Tensor | None = None,
    tree_mask: Tensor | None = None,
    causal: bool | Literal["top_left"] = False,
    window: tuple[int | None, int | None] | None = None,
    q_offset: int | Tensor | None = None,
    mask: Tensor | Mask | BlockMask | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    descale: Descale | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
    score: Score | None = None,
    return_max: bool = False,
    indices: Tensor | None = None,
    index_block: int = 1,
    backend: str | None = None,
) -> Any:
    """Append k and v to a cache in place, then attend to it. The other options are those of `attention`.

    Positions count from the length after the append, and a mask or bias indexes the logical slots.

    Args:
        q: (batch, Sq, heads, dim).
        k_cache: (batch, capacity, kv heads, dim), or (pages, page size, kv heads, dim) with `block_table`.
        v_cache: Likewise, with V's dim. It may be a view of `k_cache`, as in latent attention.
        cache_lengths: (batch,) integers: the tokens in the cache before the append. It is not modified.
        k: (batch, new tokens, kv heads, dim), or None to append nothing. An FP8 cache gets k over its `descale`.
        v: Likewise.
        block_table: (batch, most pages) integers: key j of sequence b lies in page [b, j // page size]. Entries past
            the length or outside every query's window may hold anything.
        kv_starts: (batch,) integers. Earlier keys are padding.
        tree_mask: (batch or 1, Sq, Sq) booleans. A query sees the keys before the last Sq, and key t of those if entry
            t of its row is True. For the window, ALiBi and `score`, a node lies at its depth: its row's count of True,
            less one.

    Returns:
        What `attention` returns.
    """
    own = None if mask is None else own_mask(mask, q, heads_first=False)
    shared = Shared(
        causal, window, q_offset, scale, softcap, alibi_slopes, sinks, dropout, descale, return_lse, deterministic,
        score, return_max, indices, index_block,
    )  # fmt: skip
    fields = {
        "cache_lengths": cache_lengths,
        "k": k,
        "v": v,
        "block_table": block_table,
        "kv_starts": kv_starts,
        "mask": own,
        "bias": bias,
        "tree_mask": tree_mask,
    }
    result, lse, largest = eager.attend_cached(q, k_cache, v_cache, shared, backend, out, fields)
    out = result if out is None else route.deliver(result, out)
    return out if lse is largest is None else (out, *[x for x in (lse, largest) if x is not None])


def write_cache(
    k_cache: Tensor, v_cache: Tensor, slots: Tensor, k: Tensor, v: Tensor, *, descale: Descale | None = None
) -> None:
    """Write packed tokens into their slots of a cache, in place, as `attention_varlen` with `block_table` needs.

    Args:
        k_cache: (pages, page size, kv heads, dim). A cache without pages counts as one page for each sequence.
        v_cache: Likewise, with V's dim. It may be a view of `k_cache`.
        slots: (tokens,) distinct integers, each page * page size + the place in the page. -1 skips a token.
        k: (tokens, kv heads, dim).
        v: (tokens, kv heads, V's dim).
        descale: For an FP8 cache, the triple that attention gets. The factors of k and v are numbers, or tensors that
            broadcast to (tokens, kv heads); that of q is not used.
    """
    eager.write_cache(k_cache, v_cache, slots, k, v, descale)


def explain(*tensors: Tensor, **options: Any) -> dispatch.Explanation:
    """Say which back end a call would take, and why not the others, without running it.

    It takes q, k and v, by position or by name. The options are those of `attention`, or of `attention_varlen` if
    `cu_seqlens_q` is among them, or of `attention_with_cache` if `cache_lengths` is. There, k and v are the caches;
    once the caches are given, `k=` and `v=` are the tokens to append.
    """
    packed, cached = "cu_seqlens_q" in options, "cache_lengths" in options
    function: Any = attention_varlen if packed else attention_with_cache if cached else attention
    if len(tensors) > 3:
        raise TypeError(f"explain takes only q, k and v by position, got {len(tensors)} arguments; name the others")
    for name in ("q", "k", "v")[max(len(tensors), 1) :]:
        if cached and name in options and f"{name}_cache" not in options:
            options[f"{name}_cache"] = options.pop(name)
    call = inspect.signature(function).bind(*tensors, **options)
    call.apply_defaults()
    given = call.arguments
    backend, shared = given.pop("backend"), Shared(*(given.pop(name) for name in Shared._fields))
    out, heads_first = given.pop("out"), checks.heads_first(given.pop("layout", "bshd"))
    if given.get("mask") is not None:
        given["mask"] = own_mask(given["mask"], given["q"], heads_first)
    if cached:
        problem = caches.cached(**given, shared=shared)[0]
    elif packed:
        problem = problems.packed(**given, shared=shared)
    else:
        axes = HEADS_FIRST if heads_first else CANONICAL
        problem = problems.dense(**given, shared=shared, axes=axes, heads_first=heads_first)
    if out is not None:
        outputs.check(out, problem, given["q"], (given["k"], given["v"]) if cached else ())
    if problem.options.dropout:  # drawing a seed would move the generator
        problem = problem._replace(seed=problem.q.new_zeros((), dtype=torch.int64))
    return dispatch.explain(problem, dispatch.candidates(backend))
