"""Chooses the backward kernels: the fewest passes, with the widest blocks that fit."""

import functools
from collections.abc import Iterator
from typing import Any

from undivided.backends.hopper.configs import SHARED_LIMIT, Backward, QueryRows, round_up
from undivided.backends.hopper.kinds import DTYPE_NAMES, Kind, block_widths, constants
from undivided.problem import Options


@functools.lru_cache(1024)
def passes(kind: Kind, options: Options) -> tuple[Backward, ...]:
    """The fewest passes that together give dQ, dK and dV."""
    fitting = functools.partial(_fitting, kind, options)
    if not options.deterministic and kind.dim <= 128:
        width = 128 if kind.dim <= 64 else 64
        if fused := next(fitting([width], by_keys=True, want_dx=True, want_dv=True, fused=True), None):
            return (fused,)
    widths = block_widths(kind)
    for_dq = next(fitting(widths, want_dx=True))
    if together := next(fitting(widths, by_keys=True, want_dx=True, want_dv=True), None):
        return for_dq, together
    return for_dq, next(fitting(widths, by_keys=True, want_dx=True)), next(fitting(widths, by_keys=True, want_dv=True))


@functools.lru_cache(1024)
def bias_gradient(kind: Kind, options: Options, bits: int) -> Backward:
    return next(_fitting(kind, options, block_widths(kind), dbias_bits=bits))


@functools.cache
def query_rows(kind: Kind, finish: bool) -> QueryRows:
    return QueryRows(
        dtype=DTYPE_NAMES[kind.dtype], dim=round_up(kind.dim, 64), dim_v=round_up(kind.dim_v, 64), finish=finish
    )


def _fused_buffering(kind: Kind, options: Options) -> list[tuple[int, int, int]]:
    """Stages, X buffers and the depth of the chores' queues, the best first."""
    planner_spills = kind.packed and (kind.alibi or options.dropout)
    return ([] if planner_spills else [(2, 2, 2), (2, 1, 8), (2, 1, 4)]) + [(2, 2, 0), (2, 1, 0)]


def _fitting(kind: Kind, options: Options, widths: list[int], **flags: Any) -> Iterator[Backward]:
    fields = constants(kind._replace(sinks=False), options)  # sinks are in the saved statistics
    # Of a consumer's registers, each option needs some for itself.
    many = sum(bool(fields[name]) for name in ("masked", "bias_bits", "softcap", "alibi", "dropout")) > 2
    spills = (fields["prescale"] and not kind.bias_bits) or (
        flags.get("dbias_bits") and (options.dropout or kind.bias_bits == 32)
    )
    buffering = _fused_buffering(kind, options) if flags.get("fused") else [(3, 1, 0), (2, 1, 0)]
    for width in widths:
        # Packing a block for its second product takes some too.
        registers = 184 if many or spills else 208 if width <= 48 else 192
        for stages, x_buffers, depth in buffering:
            config = Backward(**fields, **flags, block=width, stages=stages, x_buffers=x_buffers, chore_depth=depth)
            if config.shared_bytes <= SHARED_LIMIT and config.registers <= registers:
                yield config
