"""Says which calls the short kernels take, and shapes their CTAs."""

import functools
import math
from typing import Any, NamedTuple

from undivided.backends.hopper import shared_memory
from undivided.backends.hopper.configs import GROUP_ROWS
from undivided.backends.hopper.short.configs import Short, ShortBackward, ShortForward
from undivided.backends.hopper.size_classes import TWO_GROUPS
from undivided.backends.hopper.variants import constants
from undivided.core.problem import Problem, Sizes
from undivided.core.spec import Spec

LONGEST = 512  # no longer sequence is short, whatever the call

_WIDEST_HEAD = 128
# By the largest head size: the longest sequence without a bias's gradient, and with one.
_BACKWARD_LIMITS = {32: (256, LONGEST), 64: (160, 224), _WIDEST_HEAD: (128, 160)}
_OVERHANG = 32  # rows beyond whole warpgroups, up to which the general forward is the slower for narrow heads
_MOST_CTAS = 32  # on an SM
_RESERVED_BYTES = 1024  # of shared memory, for each CTA
_TINY = 32  # tokens of a mean packed sequence, up to which a few long ones among them cost little


class Lengths(NamedTuple):
    """Of a call's sequences. For packed ones they are guesses, which only guide the choice."""

    queries: int
    keys: int


def serves(spec: Spec) -> bool:
    """Under `deterministic`, the kernel must not depend on the lengths of other sequences."""
    others = spec.paged or spec.fp8_cache or spec.tree or spec.options.deterministic
    others = others or spec.score is not None or spec.options.return_max or spec.options.mask_key_block > 1
    return not others and max(spec.dim, spec.dim_v) <= _WIDEST_HEAD


def lengths_of(problem: Problem, sizes: Sizes) -> Lengths:
    if problem.cu_seqlens_q is None:
        return Lengths(sizes.seq_q, sizes.seq_k)
    of_queries = _typical(sizes.seq_q, sizes.sequences, problem.max_seqlen_q)
    return Lengths(of_queries, _typical(sizes.seq_k, sizes.sequences, problem.max_seqlen_k))


def _typical(tokens: int, sequences: int, bound: int | None) -> int:
    """If lengths are spread evenly from 0, the longest is twice the mean."""
    mean, longest = -(-tokens // sequences), min(bound or tokens, tokens)
    if mean > _TINY or (bound or 0) > LONGEST:
        return longest
    # Empty sequences may have lowered the mean, so tiles stay high enough for all others to reach the bound.
    return min(longest, max(2 * mean, min((bound or 0) // 4, GROUP_ROWS)))


def forward(spec: Spec) -> ShortForward:
    return ShortForward(**constants(spec), booleans="mask" in spec.given)


@functools.lru_cache(256)
def backward(spec: Spec, dbias: bool, sums_dbias: bool) -> ShortBackward:
    fields: dict[str, Any] = constants(spec) | {"sinks": False}  # they are in the saved statistics
    return ShortBackward(**fields, booleans="mask" in spec.given, dbias=dbias, sums_dbias=sums_dbias)


def forward_pays(spec: Spec, sizes: Sizes, lengths: Lengths) -> bool:
    """The general kernel is the quicker once its tiles are fairly full, and the sooner, the larger the heads are."""
    longest = max(lengths)
    if sizes.heads > sizes.kv_heads and 2 * lengths.queries < lengths.keys:  # decoding heads should share a tile
        return False
    is_narrow = max(spec.dim, spec.dim_v) <= 32
    if longest > TWO_GROUPS:
        return is_narrow and longest <= TWO_GROUPS + _OVERHANG
    # The general kernel has to plan a mask, and most packed sequences are shorter than the longest.
    return spec.masked or spec.packed or longest <= GROUP_ROWS + is_narrow * _OVERHANG


def backward_pays(spec: Spec, sizes: Sizes, lengths: Lengths, sms: int, dbias: bool) -> bool:
    """The general kernels sum dQ in memory, and take one more pass for a bias's gradient."""
    if sizes.heads > sizes.kv_heads and 2 * sizes.sequences * sizes.kv_heads < sms:  # a CTA takes a whole group
        return False
    limit = next(limits[dbias] for dim, limits in _BACKWARD_LIMITS.items() if max(spec.dim, spec.dim_v) <= dim)
    return max(lengths) <= (limit * 2 // 3 if spec.packed else limit)  # uneven sequences leave warps idle


def backward_for(spec: Spec, problem: Problem, sizes: Sizes, sms: int) -> ShortBackward | None:
    """None if the general kernels are quicker, or have to sum a bias's gradient over queries or keys."""
    of_bias = problem.bias.shape if problem.bias is not None and problem.bias.requires_grad else None
    if not backward_pays(spec, sizes, lengths_of(problem, sizes), sms, of_bias is not None):
        return None
    if of_bias is None:
        return backward(spec, False, False)
    if of_bias[-2:] != (sizes.seq_q, sizes.seq_k):
        return None
    return backward(spec, True, math.prod(of_bias[:-2]) < sizes.batch * sizes.heads)


def ctas_per_sm(config: Short, warps: int) -> int:
    by_memory = (shared_memory.LIMIT + _RESERVED_BYTES) // (config.shared_bytes(warps) + _RESERVED_BYTES)
    return min(config.warps_per_sm // warps, by_memory, _MOST_CTAS)


@functools.lru_cache(1024)
def warps(config: Short, steps: int) -> int:
    """For sequences of so many times 16 rows: the fewest tiles that leave an SM two CTAs, to fill each other's waits.

    The backward reads a single tile only once, which is worth more.
    """
    if isinstance(config, ShortBackward) and ctas_per_sm(config, steps):
        return steps
    return next(n for tiles in range(1, steps + 1) if ctas_per_sm(config, n := -(-steps // tiles)) >= 2)
