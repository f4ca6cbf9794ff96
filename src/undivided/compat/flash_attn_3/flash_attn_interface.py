"""FlashAttention 3's functions. The signatures are spelled out because transformers reads them.

`sm_margin` is the number of SMs that Hopper's persistent kernels leave free, as for NCCL, forward and backward.
`num_splits`, `pack_gqa` and `scheduler_metadata` tune the original's kernels. Ours plan their own work.
"""

from typing import Any

import torch
from torch import Tensor

import undivided as ud
from undivided.compat import _flash, _flash_cache, _flash_layouts
from undivided.compat._flash_sequences import Sequences
from undivided.compat.flash_attn_3 import _extras
from undivided.compat.flash_attn_3._passes import _flash_attn_backward, _flash_attn_forward  # noqa: F401
from undivided.core import checks

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over (batch, seq, heads, dim). `return_attn_probs` gives the output and the LSE."""
    options = _flash.options(softmax_scale, causal, window_size, softcap, return_attn_probs, deterministic)
    options["descale"] = _extras.descale(q, k, q_descale, k_descale, v_descale)
    _extras.add_margin(options, sm_margin)
    chunk = _flash.integer("attention_chunk", attention_chunk)
    if qv is None and chunk <= 0 and options["descale"] is None:
        return ud.attention(q, k, v, **options)
    return _flash_layouts.attend(q, k, v, qv, Sequences(), options, chunk)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`, with qkv of (batch, seq, 3, heads, dim) or (batch, seq, num_heads_q + 2 kv heads, dim)."""
    q, k, v = _flash.unpack_qkv(qkv, num_heads_q)
    shared = softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    return flash_attn_func(
        q, k, v, *shared, deterministic=deterministic, sm_margin=sm_margin, return_attn_probs=return_attn_probs
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over packed (tokens, heads, dim). Only the first `seqused_*` tokens of each sequence count."""
    options = _flash.options(softmax_scale, causal, window_size, softcap, return_attn_probs, deterministic)
    options["descale"] = _extras.descale(q, k, q_descale, k_descale, v_descale)
    _extras.add_margin(options, sm_margin)
    where = Sequences(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    chunk = _flash.integer("attention_chunk", attention_chunk)
    return _flash_layouts.attend(q, k, v, qv, where, options, chunk, max_seqlen_q, max_seqlen_k)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Rotate q and k, append k and v in place at `cache_seqlens`, and attend to the cache. It has no gradient.

    `return_softmax_lse` gives the output, the LSE, and two empty tensors in place of the original's scratch.
    """
    options = _flash.options(softmax_scale, causal, window_size, softcap, return_softmax_lse)
    options["descale"] = _extras.descale(q, k_cache, q_descale, k_descale, v_descale)
    _extras.add_margin(options, sm_margin)
    chunk, result = _flash.integer("attention_chunk", attention_chunk), None
    rotary = _flash_cache.Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens)
    plain = qv is cache_batch_idx is cu_seqlens_q is cu_seqlens_k_new is None
    if plain and chunk <= 0 and isinstance(cache_seqlens, Tensor):
        tensors = q, k_cache, v_cache, k, v
        result = _flash_cache.direct(tensors, cache_seqlens, page_table, cache_leftpad, rotary, options)
    if result is None:
        tokens = _flash_cache.Tokens(q, k, v, cu_seqlens_q, cu_seqlens_k_new).checked()
        cache = _flash_cache.cache(
            tokens, k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table, "page_table"
        )
        result = _extras.attend_to_cache(tokens, cache, qv, rotary, options, chunk, max_seqlen_q)
    return (*result, result[1].new_empty(0), result[1].new_empty(0)) if return_softmax_lse else result


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merge (parts, batch, seq, heads, dim) by their LSEs of (parts, batch, seq, heads)."""
    if checks.tensor("out_partial", out_partial, checks.FLOATS).ndim != 5:
        raise ValueError(f"out_partial must have shape (parts, batch, seq, heads, dim), got {tuple(out_partial.shape)}")
    merged, lse = _flash.combined(out_partial, lse_partial, out, out_dtype)
    return merged if out is None else out.copy_(merged), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty int32 tensor: there is nothing to prepare, as each kernel works out its schedule from the lengths."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)
