"""The forward and backward passes as separate calls, from which diffusers and others build ring attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

import undivided as ud
from undivided.compat import _flash, _shares

_ROWS = 128  # the original rounds the length of `softmax_d` up to a multiple of this


def marked(lse: Tensor) -> Tensor:
    """FlashAttention 2 gives a query without keys an LSE of +inf."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the LSE, and the probabilities and generator state, which mean nothing without dropout."""
    _refuse_dropout(dropout_p)
    if return_softmax:
        raise NotImplementedError("return_softmax must be False: the probabilities are never stored")
    options = _flash.options(softmax_scale, causal, (window_size_left, window_size_right), softcap, True)
    with torch.no_grad():
        out, lse = ud.attention(q, k, v, alibi_slopes=alibi_slopes, **options)
    return out, marked(lse), out.new_empty(0), out.new_zeros(2, dtype=torch.int64)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Fills dq, dk and dv, and returns each row's dout.out. `out` and the LSE may cover more keys than k has."""
    _refuse_dropout(dropout_p)
    options = _flash.options(softmax_scale, causal, (window_size_left, window_size_right), softcap, True, deterministic)
    options["alibi_slopes"] = None if alibi_slopes is None else alibi_slopes.detach()
    with torch.no_grad():
        own, pull_back, *_ = torch.func.vjp(lambda *qkv: ud.attention(*qkv, **options), q, k, v)
        gradients = pull_back(_shares.upstream(dout, out, softmax_lse, *own))
        for target, gradient in zip((dq, dk, dv), gradients, strict=True):
            if target is not None:
                target.copy_(gradient)
        row_sums = (dout.to(own[1].dtype) * out).sum(-1).mT
    return F.pad(row_sums, (0, -q.shape[1] % _ROWS))


def _refuse_dropout(dropout_p: float) -> None:
    if dropout_p:
        raise NotImplementedError(f"dropout_p must be 0 in a separate pass, got {dropout_p}; flash_attn_func takes it")
