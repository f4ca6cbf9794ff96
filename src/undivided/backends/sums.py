"""The sums that follow the backward kernels of `hopper` and `triton`: over the parts of a group, and for the sinks."""

import torch
from torch import Tensor

_WAVES = 3  # of tiles over the SMs, for the load to even out


def parts_of_group(group: int, key_tiles: int, multiprocessors: int) -> int:
    """Among how many tiles the query heads of a KV head are shared out: one, unless that would leave SMs idle."""
    wanted = _WAVES * multiprocessors / key_tiles
    return next((parts for parts in range(1, group) if group % parts == 0 and parts >= wanted), group)


def over_parts(gradient: Tensor, parts: int) -> Tensor:
    """dK or dV, from one with `parts` heads for each KV head."""
    return gradient.unflatten(2, (-1, parts)).sum(3) if parts > 1 else gradient


def sinks_gradient(logits: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink's value is 0, so each query adds -weight * delta, where delta = sum(out * d_out) - d_lse."""
    weights = (logits[:, None] - lse).exp().where(lse != -torch.inf, 0)
    return -(weights * delta).sum((0, 2))
