"""Attention with two additive terms, where the API takes one. Their sum is never held if it outgrows both.

In triangle attention the mask has a row for each sequence and all sequences share the bias, so the sum is cubic.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import undivided as ud

_CHANNELS = 8  # the kernels take head sizes that are multiples of this


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    q_lengths: Tensor | None,
    kv_lengths: Tensor | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """The output and LSE for (B, seq, heads, dim) tensors and a scale of 1. Sequence b reads bias[b mod len(bias)]."""

    def rounds(x: Any) -> Any:
        """(B / Bb, Bb, ...), over whose first axis the bias broadcasts."""
        return x if x is None or bias is None else x.unflatten(0, (-1, len(bias)))

    run = functools.partial(
        ud.attention, q_lengths=rounds(q_lengths), kv_lengths=rounds(kv_lengths), scale=1.0, dropout=dropout,
        return_lse=True,
    )  # fmt: skip
    if bias is None:
        return run(q, k, v, bias=mask)
    q, k, v, mask = (rounds(x) for x in (q, k, v, mask))
    if mask is None:
        out, lse = run(q, k, v, bias=bias)
    elif len(q) == 1 or mask.shape[2:] == bias.shape[1:]:
        out, lse = _summed(run, q, k, v, mask, bias)
    elif mask.shape[3] == 1:
        out, lse = _in_channels(run, q, k, v, mask, bias)
    else:
        out, lse = _head_by_head(run, q, k, v, mask, bias)
    return out.flatten(0, 1), lse.flatten(0, 1)


def _summed(run: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bias: Tensor) -> Any:
    return run(q, k, v, bias=bias.to(torch.promote_types(bias.dtype, torch.float32)) + mask)


def _in_channels(run: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bias: Tensor) -> Any:
    """A mask that is alike for all queries becomes one more channel of k, which meets a 1 in q."""
    visible = mask != -math.inf  # in a product, -inf would give NaN
    channel = mask.where(visible, 0).movedim(-1, 2).expand(*k.shape[:-1], 1)
    spare = _CHANNELS - q.shape[4] % _CHANNELS
    k = torch.cat([k, F.pad(channel, (0, spare - 1))], dim=-1)
    return run(F.pad(q, (0, spare), value=1), k, v, mask=visible, bias=bias)


def _head_by_head(run: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bias: Tensor) -> Any:
    """One head's sum is as large as the mask. The backward makes it again."""
    heads = zip(q.split(1, 3), k.split(1, 3), v.split(1, 3), bias.split(1, 1), strict=True)
    results = [checkpoint(_summed, run, *qkv, mask, own_bias, use_reentrant=False) for *qkv, own_bias in heads]
    return torch.cat([out for out, _ in results], 3), torch.cat([lse for _, lse in results], 2)
