"""The forward and backward passes as separate calls, for ring attention and for Megatron's inference.

The original renamed some arguments without a new version. Callers use both sets of names, so the earlier ones follow
as keywords.
"""

from functools import partial

from torch import Tensor

from undivided.compat import _flash, _flash_cache, _flash_layouts, _shares
from undivided.compat._flash_sequences import Sequences
from undivided.compat.flash_attn_3 import _extras
from undivided.core import checks, fp8


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    *,
    out: Tensor | None = None,
    window_size: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the LSE, and two empty tensors in place of the original's scratch."""
    window = _window(window_size_left, window_size_right, window_size)
    options = _flash.options(softmax_scale, causal, window, softcap, True)
    options["descale"] = _extras.descale(q, k, q_descale, k_descale, v_descale)
    _extras.add_margin(options, sm_margin)
    chunk, out = _flash.integer("attention_chunk", attention_chunk), out if out_ is None else out_
    if out is not None:
        checks.tensor("out", out, (fp8.out_dtype(q.dtype),), q.device)
        checks.shape("out", out, "of q with the head size of v", (*q.shape[:-1], v.shape[-1]))

    if k_new is v_new is cu_seqlens_k_new is kv_batch_idx is rotary_cos is rotary_sin is None:
        where = Sequences(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, leftpad_k, page_table)
        result, lse = _flash_layouts.attend(q, k, v, qv, where, options, chunk, max_seqlen_q, max_seqlen_k)
    elif seqused_q is cu_seqlens_k is None:
        tokens = _flash_cache.Tokens(q, k_new, v_new, cu_seqlens_q, cu_seqlens_k_new).checked()
        cache = _flash_cache.cache(tokens, k, v, seqused_k, kv_batch_idx, leftpad_k, page_table, "page_table")
        rotary = _flash_cache.Rotary(rotary_cos, rotary_sin, rotary_interleaved, seqlens_rotary)
        result, lse = _extras.attend_to_cache(tokens, cache, qv, rotary, options, chunk, max_seqlen_q)
    else:
        name = "cu_seqlens_k" if seqused_q is None else "seqused_q"
        raise NotImplementedError(f"{name} must be None with k_new, kv_batch_idx or rotary_cos")
    return result if out is None else out.copy_(result), lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # the original's spelling
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
    *,
    causal: bool = False,
    window_size: tuple[int, int] | None = None,
) -> Tensor:
    """Fills dq, dk and dv, and returns each row's dout.out. `out` and the LSE may cover more keys than k has."""
    checks.tensor("k", k, checks.FLOATS)
    window = _window(window_size_left, window_size_right, window_size)
    options = _flash.options(softmax_scale, is_causal or causal, window, softcap, True, deterministic)
    _extras.add_margin(options, sm_margin)
    attend = partial(
        _flash_layouts.attend,
        qv=None,
        where=Sequences(cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k),
        options=options,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
    )
    return _shares.backward(attend, (q, k, v), dout, out, softmax_lse, (dq, dk, dv))


def _window(left: int, right: int, pair: tuple[int, int] | None) -> tuple[int, int]:
    """Megatron passes every name that the signature has."""
    if pair is None:
        return left, right
    if (left, right) not in ((-1, -1), tuple(pair)):
        raise ValueError(f"window_size must agree with window_size_left and _right, got {pair} and {(left, right)}")
    return pair
