"""The ranks trade their tokens of all heads for all tokens of some heads, make one ordinary call, and trade back."""

import math

from torch import Tensor

from undivided.core.problem import Problem
from undivided.distributed import _chunks
from undivided.distributed._blocks import as_slice
from undivided.distributed._masks import WholeMask
from undivided.distributed._ranks import Ranks, trade
from undivided.masks import forms
from undivided.ops import route


def attention(shards: Problem, mask: WholeMask | None, ranks: Ranks, candidates: str) -> Tensor:
    q, k, v = shards[:3]
    count = q.shape[2] // ranks.size
    heads = range(ranks.rank * count, (ranks.rank + 1) * count)
    if (copies := ranks.size // math.gcd(ranks.size, k.shape[2])) > 1:  # several ranks need the same KV head
        k, v = (x.unsqueeze(3).expand(-1, -1, -1, copies, -1).flatten(2, 3) for x in (k, v))
    q, k, v = (_all_tokens(x, ranks) for x in (q, k, v))
    sinks = None if shards.sinks is None else shards.sinks[as_slice(heads)]
    problem = Problem(q, k, v, shards.options, sinks=sinks)
    problem = problem if mask is None else forms.given_to(problem, mask.for_heads(heads))
    return _all_heads(route.run(problem, candidates)[0], ranks)


def _all_tokens(shard: Tensor, ranks: Ranks) -> Tensor:
    parts = _chunks.halves(shard).unflatten(3, (ranks.size, -1)).movedim(3, 0)
    return _chunks.collect(trade(parts, ranks))


def _all_heads(whole: Tensor, ranks: Ranks) -> Tensor:
    parts = trade(_chunks.deal(whole, ranks.size), ranks)  # (ranks, 2, batch, chunk, heads, dim)
    return parts.permute(2, 1, 3, 0, 4, 5).contiguous().flatten(3, 4).flatten(1, 2)
