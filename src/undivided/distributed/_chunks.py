"""Which tokens a rank holds: of 2W equal chunks, an early and a late one, so that causal work is the same for all."""

import torch
from torch import Tensor


def held_by(rank: int, size: int) -> tuple[int, int]:
    return rank, 2 * size - 1 - rank


def shard_of(whole: Tensor, rank: int, size: int) -> Tensor:
    chunks = _split(whole, 2 * size)
    return torch.cat([chunks[index] for index in held_by(rank, size)], dim=1)


def halves(shard: Tensor) -> Tensor:
    """A view of (batch, 2 chunks, ...) as (2, batch, chunk, ...)."""
    return shard.unflatten(1, (2, shard.shape[1] // 2)).transpose(0, 1)


def deal(whole: Tensor, size: int) -> Tensor:
    """The `halves` of every rank's shard, stacked."""
    chunks = _split(whole, 2 * size)
    return torch.stack([chunks[index] for index in _order(size)]).unflatten(0, (size, 2))


def collect(dealt: Tensor) -> Tensor:
    """The inverse of `deal`."""
    chunks = dict(zip(_order(len(dealt)), dealt.flatten(0, 1).unbind(), strict=True))
    return torch.cat([chunks[index] for index in sorted(chunks)], dim=1)


def _order(size: int) -> list[int]:
    return [index for rank in range(size) for index in held_by(rank, size)]


def _split(whole: Tensor, count: int) -> tuple[Tensor, ...]:
    return whole.split([whole.shape[1] // count] * count, dim=1)
