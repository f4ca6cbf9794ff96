"""The backward pass over some of the keys, given the output and LSE over all of them, as ring attention calls it.

A back end's backward needs its own forward's results. So an adapter repeats that forward, and sends these gradients
back through it.
"""

import torch
from torch import Tensor


def upstream(d_out: Tensor, out: Tensor, lse: Tensor, own_out: Tensor, own_lse: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the last two. Outputs are (batch, seq, heads..., dim), and LSEs (batch, heads..., seq)."""
    # The whole's weights are this call's times `share`. Its softmax subtracts d_out . out where this call's subtracts
    # d_own . own_out, with d_own as rounded, and a gradient on the LSE makes up the difference.
    share = (own_lse - lse).exp().masked_fill(own_lse == -torch.inf, 0)
    weighted = d_out * share.movedim(-1, 1).reshape(*d_out.shape[:-1], 1)
    d_own = weighted.to(own_out.dtype)
    d_lse = (d_own.to(weighted.dtype) * own_out - weighted * out).sum(-1).movedim(1, -1).reshape(own_lse.shape)
    return d_own, d_lse.to(own_lse.dtype)
