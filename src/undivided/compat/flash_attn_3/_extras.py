"""Translates the arguments that only FlashAttention 3 has."""

import operator
from typing import Any

from torch import Tensor

from undivided.api.arguments.shared import WithMargin
from undivided.api.calls import Descale
from undivided.compat import _flash, _flash_cache, _flash_qv
from undivided.compat._flash_cache import Cache, Rotary, Tokens
from undivided.core import checks
from undivided.core.fp8 import FP8


def descale(
    q: Tensor, k: Tensor, q_descale: Tensor | None, k_descale: Tensor | None, v_descale: Tensor | None
) -> Descale | None:
    """The factors belong to FP8 tensors. Servers pass them whatever the dtype, and the original reads no others."""
    if checks.tensor("k", k, checks.INPUTS).dtype is not FP8:
        return None
    return q_descale if q.dtype is FP8 else None, k_descale, v_descale


def add_margin(options: _flash.Options, sm_margin: object) -> None:
    if type(sm_margin) is int and not sm_margin:
        return
    margin = operator.index(_flash.integer("sm_margin", sm_margin))  # a tracer must fix it, for the operator
    if margin < 0:
        raise ValueError(f"sm_margin must be at least 0, got {margin}; it counts the SMs to leave free")
    if margin:
        options["deterministic"] = WithMargin(options["deterministic"], margin)


def attend_to_cache(
    tokens: Tokens,
    cache: Cache,
    qv: Tensor | None,
    rotary: Rotary,
    options: _flash.Options,
    chunk: int,
    max_seqlen_q: int | None,
) -> Any:
    starts = cache.lengths
    if rotary.starts is not None:
        starts = _flash.integers("rotary_seqlens", rotary.starts, tokens.batch(), tokens.q.device)
    result = _flash_cache.direct_if_rotary(tokens, cache, rotary, options) if qv is None and chunk <= 0 else None
    if result is not None:
        return result
    ordered = chunk > 0 or _flash_cache.is_ordered(options)
    tokens = _flash_cache.rotated(tokens, rotary.cos, rotary.sin, rotary.interleaved, starts, ordered)
    if qv is not None:
        tokens, cache = _flash_qv.latent(tokens, cache, qv)
    return _flash_cache.attend(tokens, cache, options, chunk, max_seqlen_q)
