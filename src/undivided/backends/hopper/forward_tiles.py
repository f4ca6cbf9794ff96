"""Chooses the forward kernel: the widest blocks that fit in shared memory and in the registers."""

import functools
import math
from typing import Any, NamedTuple

from undivided.backends.hopper.configs import GROUP_ROWS, SHARED_LIMIT, Forward, MergeSplits, round_up
from undivided.backends.hopper.kinds import Kind, block_widths, constants
from undivided.problem import Options

LEAST_CHUNK_KEYS = 256
_FEW_QUERIES = 64
_MOST_SPLIT_SEQUENCES = 1024  # every planner reads all their lengths before it starts
_THIRD_GROUP_GAIN = 1.19
_WIDEST_HEAD = 256  # whose output fits one warpgroup's registers


class Sizes(NamedTuple):
    """What else picks among the forward kernels. For packed sequences, the lengths are typical ones."""

    seq_q: int
    seq_k: int
    sequences: int = 1
    group: int = 1
    page: int = 0


@functools.lru_cache(1024)
def choose(kind: Kind, options: Options, sizes: Sizes) -> Forward:
    shape = _for_few_queries(kind, options, sizes)
    fields = constants(kind, options) | shape
    if not shape and _takes_fp8_tensor_cores(kind, options):
        fields |= {"fp8_mma": True, "fp8_cache": False, "prescale": False, "dim": round_up(kind.dim, 32)}
        # The products are so quick that a step's fixed costs tell, so blocks are as wide as the registers allow.
        return _first_that_fits(fields, [224 if kind.dim_v <= 128 else 128], [(3, 2, 1), (3, 1, 1), (2, 1, 1)])
    if kind.fp8_cache or max(kind.dim, kind.dim_v) > _WIDEST_HEAD:
        fields["block_q"] = GROUP_ROWS  # the other warpgroup widens the cache, or takes half of the output
    elif not shape and _third_group_pays(kind, options, sizes.seq_q, sizes.seq_k):
        fields["block_q"] = 192
    if kind.dim_v > _WIDEST_HEAD:
        fields |= {"dim_v": round_up(kind.dim_v, 128), "v_in_k": kind.v_in_k}
    widths = block_widths(kind, 128 if kind.dim_v <= 128 else 96 if kind.dim_v <= 192 else 64)
    return _first_that_fits(fields, widths, _buffering(kind, fields.get("block_q") == GROUP_ROWS), sizes.page)


@functools.cache
def merge_splits(config: Forward) -> MergeSplits:
    shared = {name: getattr(config, name) for name in ("dtype", "dim_v", "packed", "sinks", "pack", "tile_span")}
    return MergeSplits(**shared, dim=0)


def _buffering(kind: Kind, is_low: bool) -> list[tuple[int, int, int]]:
    """Stages, Q buffers and bias stages, the best first. Steps with little to compute need a third stage."""
    if kind.v_in_k:
        return [(4, 1, 1), (3, 1, 1)]  # a block is held until the next one's scores are done
    is_narrow = max(kind.dim, kind.dim_v) <= 64
    deep, *others = [(3, 1, 2), (2, 1, 2), (2, 1, 1)] if kind.bias_bits else [(3, 2, 1), (2, 2, 1), (2, 1, 1)]
    wants_depth = is_narrow or (is_low and not kind.bias_bits)
    return [deep, *others] if wants_depth and not kind.fp8_cache else others  # FP8 has stages of its own too


def _first_that_fits(
    fields: dict[str, Any], widths: list[int], buffering: list[tuple[int, int, int]], page: int = 0
) -> Forward:
    choices = (
        Forward(
            **fields,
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
    """The constants that make a few queries read their keys once, on all SMs. Empty for the ordinary kernel.

    A paged batch may mix few queries with many. Under `deterministic`, nothing may
    depend on the sizes that the rest of the batch sets.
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
