"""Decides from a call's sizes how the backward's work is shared out among tiles, warps and launches."""

import math
import sys
from typing import NamedTuple

from undivided.backends.common.plans import Machine
from undivided.backends.hopper import calls
from undivided.backends.hopper.configs import Backward, round_up
from undivided.backends.hopper.variants import may_pair
from undivided.core.problem import Sizes
from undivided.core.spec import Spec

# Fitted to an H200's times at head size 128. Costs count the queries that a tile could stream in that time.
_TILE_COST, _PART_COST = 128, 64  # to start and end a tile, and to add up its part
_LAUNCH_COST = 384  # of adding up parts at all, which a host that is behind feels too
_UNEVEN_TAIL = 1.4  # in average tiles: how long SMs idle at the end, where tiles differ in length
_UNEVEN_LOAD = 1.2  # of the busiest SM, over the average, where tiles are few
_LEAST_GAIN = 1.03  # that is worth the memory and the rounding of more parts
_MOST_BYTES = 256 << 20  # of parts, once the tiles make so many waves:
_ENOUGH_WAVES = 3
_SLIDING_CHANNELS = 1024  # of Q and dO in a tile's heads, that L2 keeps until the next tile's window reaches them
_LONG_MASK = 4096  # queries, from which parts cost so little that any mask is taken for a sliding window
_RUNS = (2, 3, 4, 8, 16)
_MOST_WAVES_OF_RUNS = 8

# For the pre- and postprocessing to run in the background of the loop:
_LEAST_WAVES = 5  # the first wave waits for its preprocessing, and the last wave's postprocessing comes after it
_MOST_QUERIES_PER_KEY = 2  # it is shared out by tiles of keys
_SHORT = 768  # keys, up to which a causal pass over large heads is itself bound by memory

# For the ordered pass, in which tiles wait until they are a few steps apart:
_ORDERED_WAVES = 3
_ORDERED_QUERIES = 1024  # of a tile

# For two passes to be quicker than one:
_CACHED_SUM_BYTES = 14 << 20  # of dQ's sum, which L2 keeps beside the operands
_SUM_TRIPS = 4  # of a larger sum between L2 and memory: once cleared, before and after its additions, and to convert it
_SCORE_CHANNELS = 200  # whose products take as long as a score's exponential and derivative
_OPTION_CHANNELS = 150  # likewise for each option that changes the scores
_SM_FLOPS = 8.5e12  # fitted to where the two ways tie on an H100


class Sharing(NamedTuple):
    """Runs, the ordered pass and the background exclude each other, and the kernel counts on that."""

    parts: int  # into which a KV head's query heads are cut, each for tiles of its own
    runs: int = 1  # likewise for the queries
    is_ordered: bool = False
    has_background: bool = False

    @property
    def copies(self) -> int:
        """Of dK and dV."""
        return self.parts * self.runs


class _Reach(NamedTuple):
    """Of a tile of keys, in the queries of one head."""

    mean: int
    longest: int
    is_even: bool


def has_few_keys(spec: Spec, sizes: Sizes, bound: int | None, machine: Machine) -> bool:
    """Whether a query sees so few that computing S and dP twice takes less time than its sum of dQ in memory.

    `bound` is `max_seqlen_k`. What a score function costs is not known here.
    """
    sum_bytes = 4 * round_up(spec.dim, 64)
    if spec.score is not None or sizes.batch * sizes.heads * sizes.seq_q * sum_bytes <= _CACHED_SUM_BYTES:
        return False
    options = sum(map(bool, (spec.biased, spec.alibi, spec.options.softcap, spec.options.dropout)))
    channels = spec.dim + spec.dim_v + _SCORE_CHANNELS + options * _OPTION_CHANNELS
    flops = 2 * _keys_of_a_query(spec, sizes, bound) * channels
    return flops * machine.bandwidth < _SUM_TRIPS * sum_bytes * machine.sms * _SM_FLOPS


def _longest(spec: Spec, sizes: Sizes, bound: int | None) -> int:
    """Of the sequences of keys. A bound need not be true, so under `deterministic` it does not count."""
    return sizes.seq_k if spec.options.deterministic else min(bound or sizes.seq_k, sizes.seq_k)


def _window(spec: Spec) -> int:
    """The most columns that a tile's rows see between them."""
    left, right = spec.options.left, spec.options.right
    return sys.maxsize if left is None or right is None else left + right + Backward.tile_rows


def _keys_of_a_query(spec: Spec, sizes: Sizes, bound: int | None) -> int:
    """On average, with the hidden ones in its tiles. It knows nothing of masks, padding and offsets."""
    right, queries, keys = spec.options.right, sizes.seq_q, sizes.seq_k
    if spec.packed:  # most queries are in the longer sequences
        keys = (keys // sizes.sequences + _longest(spec, sizes, bound)) // 2
        queries = keys * queries // sizes.seq_k
    if right is None:
        return keys
    of_triangle = keys - max(min(queries, keys) - 2 * right - Backward.tile_rows, 0) // 2
    return min(of_triangle, _window(spec))


def choose(
    spec: Spec, sizes: Sizes, bound: int | None, sms: int, masks_by_head: bool, first: Backward, may_order: bool
) -> Sharing:
    """`first` is the first of the passes to run, unless the ordered one is chosen."""
    group, reach = sizes.heads // sizes.kv_heads, _reach(spec, sizes)
    tiles = calls.tiles(spec, sizes, sizes.seq_k, sizes.kv_heads, Backward.tile_rows)
    # Heads with different lists of blocks cannot share a tile.
    most_heads = 1 if masks_by_head else _heads_in_l2(spec, sizes, bound, first.fused or may_order)
    parts = group if most_heads == 1 or group == 1 else _parts(spec, sizes, reach, tiles, sms, most_heads)
    tiles, heads = tiles * parts, group // parts
    if may_order and tiles >= _ORDERED_WAVES * sms and heads * reach.mean >= _ORDERED_QUERIES:
        return Sharing(parts, is_ordered=True)
    if first.queue_depth and _hides_pre_post(spec, sizes, tiles, sms):
        return Sharing(parts, has_background=True)
    return Sharing(parts, _runs(spec, sizes, reach, tiles, heads, sms))


def run_length(seq_q: int, runs: int) -> int:
    return round_up(-(-seq_q // runs), Backward.tile_rows)


def _reach(spec: Spec, sizes: Sizes) -> _Reach:
    queries, window = sizes.seq_q // (sizes.sequences if spec.packed else 1), _window(spec)
    if spec.options.right is not None and window >= queries:
        return _Reach(queries // 2 + Backward.tile_rows // 2, queries, False)
    return _Reach(min(queries, window), min(queries, window), not (spec.packed or spec.masked))


def _heads_in_l2(spec: Spec, sizes: Sizes, bound: int | None, sums_dq: bool) -> int:
    """Under a sliding window, a tile reaches a query only after its neighbour has left it, for all of their heads."""
    slides = _window(spec) < _longest(spec, sizes, bound)
    if not (slides or (spec.masked and sizes.seq_q >= _LONG_MASK)):
        return sizes.heads
    return 1 if sums_dq else max(_SLIDING_CHANNELS // (spec.dim + spec.dim_v), 1)


def _parts(spec: Spec, sizes: Sizes, reach: _Reach, tiles: int, sms: int, most_heads: int) -> int:
    """More parts leave SMs idle for less time at the end, but each has its costs."""
    group = sizes.heads // sizes.kv_heads
    part_bytes = 2 * sizes.batch * sizes.seq_k * sizes.kv_heads * (spec.dim + spec.dim_v)
    divisors = [parts for parts in range(-(-group // most_heads), group + 1) if group % parts == 0]
    best, least = divisors[0], math.inf
    for parts in divisors:
        if parts * part_bytes > _MOST_BYTES and tiles * best >= _ENOUGH_WAVES * sms:
            break
        waves = tiles * parts / sms
        waves = math.ceil(waves) if reach.is_even else waves + _UNEVEN_TAIL
        time = waves * (group // parts * reach.mean + _TILE_COST + _PART_COST * (parts > 1))
        if time * _LEAST_GAIN < least:
            best, least = parts, time
    return best


def _runs(spec: Spec, sizes: Sizes, reach: _Reach, tiles: int, heads: int, sms: int) -> int:
    """Likewise, where tiles are so few that the last wave tells. A window's would be empty in most runs."""
    if spec.packed or reach.longest < sizes.seq_q or heads * reach.longest <= _LAUNCH_COST:
        return 1
    workers = sms // 2 if may_pair(spec) else sms
    of_memory = 2 * sizes.batch * sizes.heads * sizes.seq_q / workers  # half of the SMs can keep it busy

    def time(runs: int) -> float:
        fixed = _TILE_COST + _PART_COST * (runs > 1)
        longest = heads * run_length(sizes.seq_q, runs) + fixed
        if reach.is_even:
            of_loop: float = math.ceil(tiles * runs / workers) * longest
        else:
            of_loop = max(longest, _UNEVEN_LOAD * tiles * (heads * reach.mean + runs * fixed) / workers)
        return max(of_loop, of_memory) + _LAUNCH_COST * (runs > 1)

    best, least = 1, time(1)
    for runs in _RUNS:
        if tiles * runs > _MOST_WAVES_OF_RUNS * workers:
            break
        if (found := time(runs)) * _LEAST_GAIN < least:
            best, least = runs, found
    return best


def _hides_pre_post(spec: Spec, sizes: Sizes, tiles: int, sms: int) -> bool:
    """Whether the tensor cores have enough work for that."""
    is_short_triangle = spec.options.right is not None and sizes.seq_k <= _SHORT and spec.dim > 64
    has_keys_enough = sizes.seq_q <= _MOST_QUERIES_PER_KEY * sizes.seq_k
    return tiles >= _LEAST_WAVES * sms and has_keys_enough and not is_short_triangle
