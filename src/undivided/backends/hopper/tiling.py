"""Chooses the kernels for a call: the widest tiles that fit in shared memory and in the registers."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from undivided.backends.hopper.configs import SHARED_LIMIT, Backward, Forward, QueryRows, round_up
from undivided.problem import Options, Problem

_DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_THIRD_GROUP_GAIN = 1.19
_HUGE_SCORE = 700  # just under `Reference::HUGE` in softmax.cuh, which is in log2


class Kind(NamedTuple):
    """All about a call's tensors that picks a kernel, lengths aside."""

    dtype: torch.dtype
    dim: int
    dim_v: int
    packed: bool = False
    masked: bool = False
    bias_bits: int = 0
    alibi: bool = False
    sinks: bool = False

    @staticmethod
    def of(problem: Problem, masked: bool, bias_bits: int) -> "Kind":
        q, alibi, sinks = problem.q, problem.alibi_slopes is not None, problem.sinks is not None
        return Kind(q.dtype, q.shape[3], problem.v.shape[3], problem.packed, masked, bias_bits, alibi, sinks)


def prescales(options: Options, has_bias: bool) -> bool:
    """Whether the scale, or the softcap, is applied before the softmax and not in its exponent."""
    if options.softcap is not None:
        return has_bias or not 1e-10 < options.softcap < _HUGE_SCORE
    return has_bias or not 1e-10 < options.scale < 1e10


def _constants(kind: Kind, options: Options) -> dict[str, Any]:
    return kind._asdict() | {
        "dtype": _DTYPE_NAMES[kind.dtype],
        "dim": round_up(kind.dim, 16),
        "dim_v": round_up(kind.dim_v, 16),
        "softcap": options.softcap is not None,
        "dropout": options.dropout > 0,
        "prescale": prescales(options, kind.bias_bits > 0),
    }


def _widths(kind: Kind, widest: int = 128) -> list[int]:
    """A mask's cells need powers of two."""
    return [width for width in ((128, 64, 32) if kind.masked else (128, 96, 64, 48, 32)) if width <= widest]


def _third_group_pays(kind: Kind, options: Options, seq_q: int, seq_k: int) -> bool:
    """At head size 64, a third warpgroup hides more exponentials, but its taller tile wastes more at the edges."""
    if max(kind.dim, kind.dim_v) > 64 or kind.masked or kind.bias_bits == 32 or options.dropout:
        return False
    if kind.bias_bits and (kind.alibi or kind.sinks or options.softcap):
        return False  # it has too few registers
    if options.deterministic:
        return False  # the tile's shape affects rounding, so it must not depend on the batch
    if options.right is None:
        return round_up(seq_q, 192) < _THIRD_GROUP_GAIN * round_up(seq_q, 128)
    reach = seq_k if options.left is None else min(seq_k, 2 * (options.left + options.right))
    return min(seq_q, reach) > 2048


@functools.lru_cache(1024)
def forward(kind: Kind, options: Options, seq_q: int, seq_k: int) -> Forward:
    """For packed sequences, the lengths are typical ones."""
    return _forward(
        kind, options._replace(max_seqlen_q=None, max_seqlen_k=None), _third_group_pays(kind, options, seq_q, seq_k)
    )


@functools.lru_cache(1024)
def _forward(kind: Kind, options: Options, third_group: bool) -> Forward:
    make = functools.partial(
        Forward,
        **_constants(kind, options),
        block_q=192 if third_group else 128,
        stages=3 if max(kind.dim, kind.dim_v) <= 64 else 2,
    )
    buffering = [(1, 2), (1, 1)] if kind.bias_bits else [(2, 1), (1, 1)]
    choices = (
        make(block_k=width, q_buffers=q_buffers, bias_stages=bias_stages)
        for width in _widths(kind, 128 if kind.dim_v <= 128 else 96 if kind.dim_v <= 192 else 64)
        for q_buffers, bias_stages in buffering
    )
    return next(config for config in choices if config.shared_bytes <= SHARED_LIMIT)


def _fitting(kind: Kind, options: Options, widths: list[int], **flags: Any) -> Iterator[Backward]:
    constants = _constants(kind._replace(sinks=False), options)  # sinks are in the saved statistics
    # Of a consumer's 240 registers at most, each option needs some for itself.
    busy = sum(bool(constants[name]) for name in ("masked", "bias_bits", "softcap", "alibi", "dropout")) > 2
    registers = 184 if busy else 208
    buffering = [(2, 2), (2, 1)] if flags.get("fused") else [(3, 1), (2, 1)]
    for width in widths:
        for stages, x_buffers in buffering:
            config = Backward(**constants, **flags, block=width, stages=stages, x_buffers=x_buffers)
            if config.shared_bytes <= SHARED_LIMIT and config.registers <= registers:
                yield config


@functools.lru_cache(1024)
def backward(kind: Kind, options: Options) -> tuple[Backward, ...]:
    """The fewest passes that together give dQ, dK and dV."""
    fitting = functools.partial(_fitting, kind, options)
    if not options.deterministic and kind.dim <= 128:
        width = 128 if kind.dim <= 64 else 64
        if fused := next(fitting([width], by_keys=True, want_dx=True, want_dv=True, fused=True), None):
            return (fused,)
    widths = _widths(kind)
    for_dq = next(fitting(widths, want_dx=True))
    if together := next(fitting(widths, by_keys=True, want_dx=True, want_dv=True), None):
        return for_dq, together
    return for_dq, next(fitting(widths, by_keys=True, want_dx=True)), next(fitting(widths, by_keys=True, want_dv=True))


@functools.lru_cache(1024)
def bias_gradient(kind: Kind, options: Options, bits: int) -> Backward:
    return next(_fitting(kind, options, _widths(kind), dbias_bits=bits))


@functools.cache
def query_rows(kind: Kind, finish: bool) -> QueryRows:
    return QueryRows(
        dtype=_DTYPE_NAMES[kind.dtype], dim=round_up(kind.dim, 64), dim_v=round_up(kind.dim_v, 64), finish=finish
    )
