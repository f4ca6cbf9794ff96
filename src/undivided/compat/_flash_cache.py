"""`flash_attn_with_kvcache` of both versions. Nothing here copies a cache, or reads a GPU's lengths on the host."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import undivided as ud
from undivided.api import eager
from undivided.api.arguments.shared import Shared
from undivided.compat import _flash, _flash_sequences, _rotary, _values
from undivided.compat._flash import Options
from undivided.compat._flash_sequences import Sequences
from undivided.core import checks
from undivided.core.problem import Rotation

_UNUSED = dict.fromkeys(("mask", "bias", "tree_mask"))


class Rotary(NamedTuple):
    """As the caller gave it."""

    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    starts: Tensor | None = None  # by default, the lengths before the append


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    lengths: Tensor  # before the append
    table: Tensor | None
    starts: Tensor | None


class Tokens(NamedTuple):
    """The queries and the tokens to append. Each is packed if it has offsets."""

    q: Tensor
    k: Tensor | None
    v: Tensor | None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None

    def checked(self) -> "Tokens":
        q, k, v, cu_q, cu_k = self
        if (k is None) != (v is None):
            raise ValueError(f"k and v must be given together, got no {'k' if k is None else 'v'}")
        if k is None and cu_k is not None:
            raise ValueError("cu_seqlens_k_new goes with k and v, got neither")
        device = checks.tensor("q", q, checks.INPUTS).device
        batch = q.shape[0] if cu_q is None else _flash.offsets("cu_seqlens_q", cu_q, device).shape[0] - 1
        if cu_k is not None:
            _flash.integers("cu_seqlens_k_new", cu_k, batch + 1, device, "(batch + 1,)")
        for name, x, offsets in (("q", q, cu_q), ("k", k, cu_k), ("v", v, cu_k)):
            if x is None:
                continue
            checks.tensor(name, x, checks.INPUTS, device)
            if x.ndim != 3 if offsets is not None else x.ndim != 4 or x.shape[0] != batch:
                axes = f"batch = {batch}, seq" if offsets is None else "tokens"
                raise ValueError(f"{name} must have shape ({axes}, heads, dim), got {tuple(x.shape)}")
        return self

    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1


def direct(
    tensors: tuple[Any, ...],
    lengths: Any,
    table: Tensor | None,
    starts: Tensor | None,
    rotary: Rotary,
    options: Options,
) -> Any:
    """A decode step's usual call needs no translation, which would double its time on the host.

    `tensors` are q, the caches, k and v. None means that the API refused them or cannot rotate them, which it says
    before it writes: the long way then takes the call, or raises in the original's terms.
    """
    q, k_cache, v_cache, k, v = tensors
    try:
        with torch.no_grad():
            if rotary.cos is rotary.sin is None:
                return ud.attention_with_cache(
                    q, k_cache, v_cache, lengths, k=k, v=v, block_table=table, kv_starts=starts, **options
                )
            fields = {"cache_lengths": lengths, "k": k, "v": v, "block_table": table, "kv_starts": starts, **_UNUSED}
            rotation = _rotation(rotary, lengths, options)
            results = eager.attend_rotated(q, k_cache, v_cache, Shared(**options), fields, rotation)
    except (TypeError, ValueError):
        return None
    return None if results is None else results[:2] if options["return_lse"] else results[0]


def direct_if_rotary(tokens: Tokens, cache: Cache, rotary: Rotary, options: Options) -> Any:
    """`direct` again, for a call that rotates and whose cache needed translating."""
    if rotary.cos is None or not tokens.cu_seqlens_q is tokens.cu_seqlens_k is None:
        return None
    tensors = tokens.q, cache.k, cache.v, tokens.k, tokens.v
    return direct(tensors, cache.lengths, cache.table, cache.starts, rotary, options)


def is_ordered(options: Options) -> bool:
    return options["causal"] or options["window"] is not None


def _rotation(rotary: Any, lengths: Tensor, options: Options) -> Rotation:
    """Unchecked."""
    starts = lengths if rotary.starts is None else rotary.starts
    return Rotation(rotary.cos, rotary.sin, starts, bool(rotary.interleaved), is_ordered(options))


def cache(
    tokens: Tokens,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    table: Tensor | None,
    table_name: str,
) -> Cache:
    batch, device = tokens.batch(), tokens.q.device
    for name, x in (("k_cache", k_cache), ("v_cache", v_cache)):
        if checks.tensor(name, x, checks.INPUTS, device).ndim != 4:
            raise ValueError(f"{name} must have shape (rows or pages, slots, kv heads, dim), got {tuple(x.shape)}")
    if table is not None and checks.tensor(table_name, table, checks.INTEGERS, device).ndim != 2:
        raise ValueError(f"{table_name} must have shape (batch, most pages), got {tuple(table.shape)}")
    if cache_batch_idx is not None:
        rows = _flash.integers("cache_batch_idx", cache_batch_idx, batch, device)
        count = k_cache.shape[0] if table is None else table.shape[0]
        if _values.readable(rows) and ((rows < 0) | (rows >= count)).any():
            raise ValueError(f"cache_batch_idx must be between 0 and {count - 1}, got {rows.tolist()}")
        table = rows[:, None] if table is None else table[rows.clamp(0, count - 1)]  # a row is one long page
    elif table is not None:
        checks.shape(table_name, table, "(batch, most pages)", (batch, table.shape[1]))
    elif k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]

    if cache_seqlens is None:
        if tokens.k is not None:
            raise ValueError("cache_seqlens must say where k and v go, got None")
        cache_seqlens = _capacity(k_cache, table)
    if isinstance(cache_seqlens, Tensor):
        lengths = _flash.integers("cache_seqlens", cache_seqlens, batch, device)
    else:
        lengths = torch.full((batch,), _flash.integer("cache_seqlens", cache_seqlens), dtype=torch.int32, device=device)
    if cache_leftpad is not None:
        _flash.integers("cache_leftpad", cache_leftpad, batch, device)
    found = Cache(k_cache, v_cache, lengths, table, cache_leftpad)
    if _values.readable(lengths):
        _check_room(found, tokens)
    return found


def rotated(
    tokens: Tokens, cos: Tensor | None, sin: Tensor | None, interleaved: bool, starts: Tensor, ordered: bool
) -> Tokens:
    """Unless the call is `ordered` by causal, a window or chunks, all queries of a sequence take its first position."""
    if cos is None and sin is None:
        return tokens
    q, k, v, cu_q, cu_k = tokens
    if cos is None or sin is None or k is None:
        missing = "rotary_cos" if cos is None else "rotary_sin" if sin is None else "k"
        raise ValueError(f"rotary_cos, rotary_sin, k and v must be given together, got no {missing}")
    q = _rotary.rotate(q, cos, sin, _rotary.positions(q, starts, cu_q, ordered), interleaved, "rotary_")
    k = _rotary.rotate(k, cos, sin, _rotary.positions(k, starts, cu_k), interleaved, "rotary_")
    return Tokens(q, k, v, cu_q, cu_k)


def attend(tokens: Tokens, cache: Cache, options: Options, chunk: int = 0, max_seqlen_q: int | None = None) -> Any:
    """Append and attend. As in the originals, the result has no gradient."""
    q, k, v, cu_q, cu_k = tokens
    k_cache, v_cache, lengths, table, starts = cache
    if chunk > 0 and cu_q is None:
        chunk = min(chunk, checks.MAX_POSITION)
        starts = torch.zeros_like(lengths) if starts is None else starts
        first_query = lengths + _new(tokens) - q.shape[1]
        if q.shape[1] == 1:  # a mask would keep the keys from being split over the GPU
            starts = starts.maximum(first_query - (first_query - starts) % chunk).minimum(first_query + 1)
        else:
            options = {**options, "mask": _flash.chunks(chunk, _capacity(k_cache, table), first_query, starts)}
    with torch.no_grad():
        if cu_q is not None or cu_k is not None:
            return _attend_packed(tokens, cache._replace(starts=starts), options, chunk, max_seqlen_q)
        return ud.attention_with_cache(
            q, k_cache, v_cache, lengths, k=k, v=v, block_table=table, kv_starts=starts, **options
        )


def _attend_packed(tokens: Tokens, cache: Cache, options: Options, chunk: int, max_seqlen_q: int | None) -> Any:
    """With packed queries or new tokens, the append is a call of its own."""
    q, k, _, cu_q, _ = tokens
    k_cache, v_cache, lengths, table, starts = cache
    if table is None:
        checks.shape("k_cache", k_cache, "(batch, slots, kv heads, dim)", (tokens.batch(), *k_cache.shape[1:]))
    rows = torch.arange(tokens.batch(), dtype=torch.int32, device=q.device)[:, None] if table is None else table
    after = lengths if k is None else lengths + _new(tokens)
    function: Any = ud.attention_with_cache
    descale = options.get("descale")
    if cu_q is None:
        options = {**options, "cache_lengths": after, "block_table": table, "kv_starts": starts}
    else:
        function, options = ud.attention_varlen, {**options, **_flash.bounds(max_seqlen_q, None)}
        where = Sequences(cu_q, used_k=after, starts=starts, table=rows)
        options |= _flash_sequences.arguments(q, k_cache, where, chunk, descale)
    if k is not None:
        # Wrong arguments must raise before the write. `explain` finds all but wrong values, and one head those.
        if not torch.compiler.is_compiling():
            ud.explain(q, k_cache, v_cache, **options)
        if _values.readable(q):
            function(*(x[..., :1, :] for x in (q, k_cache, v_cache)), **options | {"descale": None})
        _write(tokens, cache, rows, descale)
    return function(q, k_cache, v_cache, **options)


def _write(tokens: Tokens, cache: Cache, table: Tensor, descale: Any) -> None:
    _, k, v, _, offsets = tokens
    assert k is not None
    assert v is not None
    if offsets is None:
        offsets = torch.arange(k.shape[0] + 1, device=k.device) * k.shape[1]
        k, v = k.flatten(0, 1), v.flatten(0, 1)
    sequence, place, real = _flash.locate(offsets, k.shape[0])
    place = (cache.lengths[sequence] + place).long()
    size, capacity = cache.k.shape[1], _capacity(cache.k, table)
    slots = table[sequence, place.clamp(0, capacity - 1) // size].long() * size + place % size
    if descale is not None:
        descale = tuple(x[sequence] if x is not None and x.ndim == 2 and x.shape[0] > 1 else x for x in descale)
    ud.write_cache(cache.k, cache.v, slots.where(real & (place >= 0) & (place < capacity), -1), k, v, descale=descale)


def _new(tokens: Tokens) -> Tensor | int:
    """How many tokens each sequence appends."""
    if tokens.k is None:
        return 0
    return tokens.k.shape[1] if tokens.cu_seqlens_k is None else tokens.cu_seqlens_k.diff()


def _capacity(k_cache: Tensor, table: Tensor | None) -> int:
    return k_cache.shape[1] * (1 if table is None else table.shape[1])


def _check_room(cache: Cache, tokens: Tokens) -> None:
    new, capacity = _new(tokens), _capacity(cache.k, cache.table)
    if tokens.k is not None and (offsets := tokens.cu_seqlens_k) is not None:
        rising = offsets[0] == 0 and (offsets.diff() >= 0).all()
        if not rising or offsets[-1] > tokens.k.shape[0]:
            raise ValueError(f"cu_seqlens_k_new must rise from 0 to at most {len(tokens.k)}, got {offsets.tolist()}")
    if ((cache.lengths < 0) | (cache.lengths + new > capacity)).any():
        raise ValueError(
            f"cache_seqlens must be at least 0 and leave room for the new tokens in a capacity of {capacity}, "
            f"got {cache.lengths.tolist()}"
        )
