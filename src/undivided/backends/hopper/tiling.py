"""Chooses the kernels for a call: the widest tiles that fit in shared memory and in the registers."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from undivided.backends.hopper.configs import (
    GROUP_ROWS,
    SHARED_LIMIT,
    Backward,
    Forward,
    MergeSplits,
    QueryRows,
    round_up,
)
from undivided.problem import Options

_DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_THIRD_GROUP_GAIN = 1.19
_WIDEST_HEAD = 256  # whose output fits one warpgroup's registers
_FEW_QUERIES = 64
_FP8_WIDTH = 224
_MOST_SPLIT_SEQUENCES = 1024  # every planner reads all their lengths before it starts
LEAST_CHUNK_KEYS = 256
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
    fp8_cache: bool = False
    fp8_q: bool = False
    v_in_k: bool = False  # V is a view of K's first channels, and wider than 256


class Sizes(NamedTuple):
    """What else picks among the forward kernels. For packed sequences, the lengths are typical ones."""

    seq_q: int
    seq_k: int
    sequences: int = 1
    group: int = 1
    page: int = 0


def prescales(kind: Kind, options: Options) -> bool:
    """Whether the scale, or the softcap, is applied before the softmax and not in its exponent."""
    high = 1e10 if options.softcap is None else _HUGE_SCORE
    return kind.bias_bits > 0 or kind.fp8_cache or not 1e-10 < (options.softcap or options.scale) < high


def _constants(kind: Kind, options: Options) -> dict[str, Any]:
    flags = kind._asdict()
    del flags["fp8_q"]  # which only opens the way to `fp8_mma`
    return flags | {
        "dtype": _DTYPE_NAMES[kind.dtype],
        "dim": round_up(kind.dim, 16),
        "dim_v": round_up(kind.dim_v, 16),
        "softcap": options.softcap is not None,
        "dropout": options.dropout > 0,
        "prescale": prescales(kind, options),
    }


def _widths(kind: Kind, widest: int = 128) -> list[int]:
    """A mask's cells, and the threads that widen FP8, need powers of two."""
    return [
        width
        for width in ((128, 64, 32) if kind.masked or kind.fp8_cache else (128, 96, 64, 48, 32))
        if width <= widest
    ]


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


def _for_few_queries(kind: Kind, options: Options, sizes: Sizes) -> dict[str, Any]:
    """The constants that make a few queries read their keys once, on all SMs. Empty if there are many queries.

    Under `deterministic`, nothing may depend on the sizes that the rest of the batch sets.
    """
    if options.needs_grad or options.dropout or kind.masked or kind.bias_bits:
        return {}
    if not (options.deterministic or sizes.page or sizes.seq_q <= _FEW_QUERIES):
        return {}
    pack = max(heads for heads in range(1, GROUP_ROWS + 1) if sizes.group % heads == 0)
    if options.deterministic:
        # Packed keys give no bound on a sequence's length, and so none on the memory for its chunks.
        return {"pack": pack, "split": sizes.page > 0 or not kind.packed}
    split = sizes.seq_k > 2 * LEAST_CHUNK_KEYS and sizes.sequences <= _MOST_SPLIT_SEQUENCES
    return {"pack": pack, "split": split, "block_q": GROUP_ROWS if sizes.seq_q <= GROUP_ROWS // pack else 128}


def _takes_fp8_tensor_cores(kind: Kind, options: Options) -> bool:
    """Other calls with FP8 queries widen them, which is exact but slower."""
    extras = kind.packed, kind.masked, kind.bias_bits, kind.alibi, options.softcap, options.dropout
    return kind.fp8_q and not any(extras)


@functools.lru_cache(256)
def _fp8_forward(items: tuple[tuple[str, Any], ...]) -> Forward:
    constants = dict(items)
    # The products are so quick that a step's fixed costs tell, so blocks are as wide as the registers allow.
    width = _FP8_WIDTH if constants["dim_v"] <= 128 else 128
    choices = (
        Forward(**constants, block_k=width, stages=stages, q_buffers=q_buffers)
        for stages, q_buffers in ((3, 2), (3, 1), (2, 1))
    )
    return next(config for config in choices if config.shared_bytes <= SHARED_LIMIT)


def forward(kind: Kind, options: Options, sizes: Sizes) -> Forward:
    shape = _for_few_queries(kind, options, sizes)
    if not shape and _takes_fp8_tensor_cores(kind, options):
        shape = {"fp8_mma": True, "fp8_cache": False, "prescale": False, "dim": round_up(kind.dim, 32)}
        return _fp8_forward(tuple((_constants(kind, options) | shape).items()))
    if kind.fp8_cache or max(kind.dim, kind.dim_v) > _WIDEST_HEAD:
        shape["block_q"] = GROUP_ROWS  # the other warpgroup widens the cache, or takes half of the output
    elif not shape and _third_group_pays(kind, options, sizes.seq_q, sizes.seq_k):
        shape["block_q"] = 192
    return _forward(kind, sizes.page, tuple((_constants(kind, options) | shape).items()))


@functools.lru_cache(1024)
def _forward(kind: Kind, page: int, items: tuple[tuple[str, Any], ...]) -> Forward:
    constants = dict(items)
    widths = _widths(kind, 128 if kind.dim_v <= 128 else 96 if kind.dim_v <= 192 else 64)
    # (stages, Q buffers, bias stages), the best first.
    buffering = [(3, 2, 1)] * (max(kind.dim, kind.dim_v) <= 64 or constants.get("block_q") == GROUP_ROWS)
    buffering += [(2, 2, 1), (2, 1, 1)]
    if kind.bias_bits:
        buffering = [(3, 1, 2)] * (max(kind.dim, kind.dim_v) <= 64) + [(2, 1, 2), (2, 1, 1)]
    if kind.fp8_cache:
        buffering = [choice for choice in buffering if choice[0] == 2]
    if kind.v_in_k:
        buffering = [(4, 1, 1), (3, 1, 1)]  # a block is held until the next one's scores are done
    if kind.dim_v > _WIDEST_HEAD:
        constants["dim_v"] = round_up(kind.dim_v, 128)
    choices = (
        Forward(
            **constants,
            block_k=width,
            piece=page and math.gcd(page, width),
            stages=stages,
            q_buffers=q_buffers,
            bias_stages=bias_stages,
        )
        for width in widths
        for stages, q_buffers, bias_stages in buffering
    )
    return next(config for config in choices if config.shared_bytes <= SHARED_LIMIT)


@functools.cache
def merge_splits(config: Forward) -> MergeSplits:
    shared = {name: getattr(config, name) for name in ("dtype", "dim_v", "packed", "sinks", "pack", "tile_span")}
    return MergeSplits(**shared, dim=0)


def _fitting(kind: Kind, options: Options, widths: list[int], **flags: Any) -> Iterator[Backward]:
    constants = _constants(kind._replace(sinks=False), options)  # sinks are in the saved statistics
    del constants["v_in_k"]
    # Of a consumer's 240 registers at most, each option needs some for itself.
    many = sum(bool(constants[name]) for name in ("masked", "bias_bits", "softcap", "alibi", "dropout")) > 2
    spills = (constants["prescale"] and not kind.bias_bits) or (flags.get("dbias_bits") and options.dropout)
    registers = 184 if many or spills else 208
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
