"""The public calls."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from undivided.api.arguments import problems
from undivided.api.arguments.shared import Shared
from undivided.backends import dispatch
from undivided.core import checks
from undivided.core.problem import Problem
from undivided.distributed import _agreement, _chunks, _heads, _ring
from undivided.distributed._masks import WholeMask
from undivided.distributed._ranks import ranks_of, trade
from undivided.masks import Mask, forms
from undivided.ops import route

_STRATEGIES = {"ring": _ring.attention, "heads": _heads.attention}


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup | DeviceMesh | None = None,
    strategy: Literal["auto", "ring", "heads"] = "auto",
    causal: bool | Literal["top_left"] = False,
    window: tuple[int | None, int | None] | None = None,
    mask: Mask | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool | None = None,
    backend: str | None = None,
) -> Tensor:
    """This rank's shard of self-attention over the whole sequence. Every rank of the group calls it alike.

    The options are those of `undivided.attention`, in the positions of the whole sequence.

    Args:
        q: (batch, tokens of this rank, heads, dim), with the tokens that `shard` picks.
        k: (batch, the same tokens, kv heads, dim).
        v: (batch, the same tokens, kv heads, V's dim).
        group: A process group or one dimension of a device mesh. By default all ranks.
        strategy: "ring" passes K and V from rank to rank. "heads" trades tokens for heads, and needs a number of heads
            that the ranks divide. "auto" is "heads" if the ranks divide the kv heads, and otherwise "ring".
        mask: A `Mask` of the whole sequence, the same on every rank.
        sinks: (heads,), the same on every rank. The ranks' gradients add up to the whole one.

    Returns:
        (batch, tokens of this rank, heads, V's dim), contiguous.
    """

    def check(size: int) -> _Call:
        _check_shards(q, k, v, size)
        shared = Shared(causal, window, scale=scale, softcap=softcap, sinks=sinks, deterministic=deterministic)
        shards = problems.dense(q, k, v, shared)
        whole = None if mask is None else WholeMask(mask, shards, size)
        return _Call(shards, whole, _strategy(strategy, shards, size), dispatch.candidates(backend))

    def run() -> Tensor:
        ranks = ranks_of(group)
        call = _agreement.agreed(ranks, lambda: check(ranks.size), _Call.facts)
        if ranks.size > 1 and q.numel() > 0:
            return _STRATEGIES[call.strategy](call.shards, call.mask, ranks, call.candidates)
        alone = call.shards if call.mask is None else forms.given_to(call.shards, call.mask.forms)
        return route.run(alone, call.candidates)[0]

    # Importing the compiler takes a second, so it is not done for a decorator.
    return torch.compiler.disable(run)() if torch.compiler.is_compiling() else run()


def shard(x: Tensor, group: ProcessGroup | DeviceMesh | None = None) -> Tensor:
    """This rank's tokens of x, which is (batch, seq, ...) in any dtype. It does not communicate.

    Of 2W equal chunks for W ranks, rank r gets chunks r and 2W - 1 - r.
    """
    ranks = ranks_of(group)
    length, multiple = _length(x), 2 * ranks.size
    if ranks.size == 1:
        return x
    if length % multiple:
        raise ValueError(
            f"the length of x on axis 1 must be a multiple of {multiple} to be sharded over {ranks.size} ranks, "
            f"got {length}; pad it to {length + -length % multiple}"
        )
    return _chunks.shard_of(x, ranks.rank, ranks.size)


def unshard(x: Tensor, group: ProcessGroup | DeviceMesh | None = None) -> Tensor:
    """The inverse of `shard`: every rank gets the whole sequence. A shard's gradient is the sum over the ranks."""
    ranks = ranks_of(group)
    _agreement.agreed(ranks, lambda: _check_shard("x", x, ranks.size), lambda _: _agreement.facts("x", x))
    if ranks.size == 1:
        return x
    halves = _chunks.halves(x)
    return _chunks.collect(trade(halves.expand(ranks.size, *halves.shape), ranks))


class _Call(NamedTuple):
    shards: Problem
    mask: WholeMask | None
    strategy: str
    candidates: str

    def facts(self) -> dict[str, object]:
        """What the ranks must agree on."""
        options, sinks = self.shards.options, self.shards.sinks
        facts: dict[str, object] = {}
        for name, x in zip("qkv", self.shards[:3], strict=True):
            facts |= _agreement.facts(name, x)
        return facts | {
            "strategy": self.strategy,
            "backend": self.candidates or None,
            "the window that causal and window make": (options.left, options.right),
            **{name: getattr(options, name) for name in ("scale", "softcap", "deterministic")},
            "sinks": None if sinks is None else sinks.tolist(),
            "whether sinks needs a gradient": sinks is not None and sinks.requires_grad and options.needs_grad,
            "the checksum of mask": None if self.mask is None else self.mask.checksums(),
        }


def _check_shards(q: Tensor, k: Tensor, v: Tensor, size: int) -> None:
    for name, x in zip("qkv", (q, k, v), strict=True):
        if checks.tensor(name, x, checks.FLOATS).ndim != 4:
            raise ValueError(f"{name} must have shape (batch, seq, heads, dim), got {tuple(x.shape)}")
    if q.shape[1] != k.shape[1]:
        raise ValueError(f"q and k must be shards of the same tokens, got {q.shape[1]} and {k.shape[1]} tokens")
    for name, x in zip("qkv", (q, k, v), strict=True):
        _check_shard(name, x, size)


def _length(x: object) -> int:
    x = checks.plain("x", x)
    if x.ndim < 2:
        raise ValueError(f"x must have shape (batch, seq, ...), got {tuple(x.shape)}")
    return x.shape[1]


def _check_shard(name: str, x: Tensor, size: int) -> None:
    length = _length(x)
    if size == 1:
        return
    if hasattr(x, "to_local"):  # importing DTensor takes a second
        raise TypeError(f"{name} must be a plain tensor as shard gives it, got a DTensor, whose shards lie otherwise")
    if length % 2:
        raise ValueError(
            f"{name} must hold two equal chunks on axis 1, as shard gives them, got {length} tokens; "
            f"the whole length must be a multiple of {2 * size} for {size} ranks"
        )


def _strategy(strategy: str, shards: Problem, size: int) -> str:
    heads, kv_heads = shards.q.shape[2], shards.k.shape[2]
    if not isinstance(strategy, str) or strategy not in ("auto", *_STRATEGIES):
        raise ValueError(f'strategy must be "auto", "ring" or "heads", got {strategy!r}')
    if strategy == "heads" and heads % size:
        raise ValueError(f'strategy="heads" needs a multiple of {size} heads for {size} ranks, got {heads}; use "ring"')
    if strategy == "auto":
        return "ring" if kv_heads % size else "heads"
    return strategy
