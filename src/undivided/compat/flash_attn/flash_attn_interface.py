"""FlashAttention 2's functions. The signatures are spelled out because transformers reads them."""

from functools import partial
from typing import Any

from torch import Tensor

import undivided as ud
from undivided.compat import _flash, _flash_cache, _forward_only
from undivided.compat.flash_attn._passes import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
    marked,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

# In the original these are operators. diffusers gives up on the whole package unless it can import the first two.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over (batch, seq, heads, dim). `return_attn_probs` gives the output, the LSE and an empty tensor."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _results(ud.attention(q, k, v, **_options(*tail)))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`, with qkv of (batch, seq, 3, heads, dim)."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _flash.unpack("qkv", qkv, ("batch", "seq"))
    return flash_attn_func(q, k, v, *tail)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`, with kv of (batch, seq, 2, kv heads, dim)."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _flash.unpack("kv", kv, ("batch", "seq"))
    return flash_attn_func(q, k, v, *tail)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over packed (tokens, heads, dim). With `block_table`, k and v are (pages, page size, kv heads, dim)."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    options = _options(*tail) | _flash.bounds(max_seqlen_q, max_seqlen_k)
    if block_table is None:
        return _results(ud.attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **options))
    lengths = _flash.offsets("cu_seqlens_k", cu_seqlens_k, q.device).diff()
    attend = partial(ud.attention_varlen, q, k, v, cu_seqlens_q, kv_lengths=lengths, block_table=block_table, **options)
    return _results(_forward_only.call("a paged cache", attend, q, k, v))


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_varlen_func`, with qkv of (tokens, 3, heads, dim)."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _flash.unpack("qkv", qkv, ("tokens",))
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *tail)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_varlen_func`, with kv of (tokens, 2, kv heads, dim)."""
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _flash.unpack("kv", kv, ("tokens",))
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *tail)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Rotate q and k, append k and v in place at `cache_seqlens`, and attend to the cache. It has no gradient.

    `num_splits` only tunes the original's kernels.
    """
    options = _flash.options(softmax_scale, causal, window_size, softcap, return_softmax_lse)
    options["alibi_slopes"] = alibi_slopes
    rotary, result = _flash_cache.Rotary(rotary_cos, rotary_sin, rotary_interleaved), None
    if cache_batch_idx is None and isinstance(cache_seqlens, Tensor):
        tensors = q, k_cache, v_cache, k, v
        result = _flash_cache.direct(tensors, cache_seqlens, block_table, cache_leftpad, rotary, options)
    if result is None:
        tokens = _flash_cache.Tokens(q, k, v).checked()
        cache = _flash_cache.cache(
            tokens, k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table, "block_table"
        )
        result = _flash_cache.direct_if_rotary(tokens, cache, rotary, options)
        if result is None:
            ordered = _flash_cache.is_ordered(options)
            tokens = _flash_cache.rotated(tokens, rotary_cos, rotary_sin, rotary_interleaved, cache.lengths, ordered)
            result = _flash_cache.attend(tokens, cache, options)
    return (result[0], marked(result[1])) if return_softmax_lse else result


def _options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
) -> _flash.Options:
    if return_attn_probs and dropout_p:
        raise NotImplementedError(
            f"return_attn_probs needs dropout_p=0, got {dropout_p}: the dropped probabilities are never stored"
        )
    options = _flash.options(softmax_scale, causal, window_size, softcap, return_attn_probs, deterministic)
    options["dropout"] = dropout_p if type(dropout_p) is float else _flash.number(dropout_p)
    options["alibi_slopes"] = alibi_slopes.detach() if isinstance(alibi_slopes, Tensor) else alibi_slopes
    return options


def _results(result: Tensor | tuple[Tensor, Tensor]) -> Any:
    if isinstance(result, Tensor):
        return result
    out, lse = result
    return out, marked(lse), out.new_empty(0)
