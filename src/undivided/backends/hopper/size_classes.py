"""Sorts a call's sizes into classes, each of which has one forward kernel for its spec."""

import functools
from typing import NamedTuple

from undivided.backends.hopper import block_tiles
from undivided.backends.hopper.configs import GROUP_ROWS
from undivided.backends.hopper.variants import bias_bits, needs_pair
from undivided.core.problem import Sizes
from undivided.core.spec import Spec

TWO_GROUPS, THREE_GROUPS = 2 * GROUP_ROWS, 3 * GROUP_ROWS  # heights of tiles
PROMPT_KEYS = 80  # one block, for the 77 tokens that diffusion models attend to

_FEW_QUERIES = 64  # would leave a tile half empty, unless grouped heads share it
_FEW_KEYS = 256  # make a tile of a step or two
_UNSPLIT_KEYS = 512  # take less time than merging chunks would
_LONG_KEYS = 2048  # from which a split can pay for giving up the kernel for many queries
_UNSPLIT_WAVES = 4  # of tiles of equal cost, which leave SMs idle for little of the time


class SizeClass(NamedTuple):
    """All about a call's sizes that picks among the forward kernels of its spec."""

    page: int = 0
    v_in_k: bool = False  # V is a view of K's first channels
    pack_gqa: int = 0  # if not 0, so many heads share a warpgroup's rows, and so their keys
    split: bool = False  # and the keys may be split
    most_keys: int = 0  # a bound on the keys that a tile sees, if they are few
    height: int = TWO_GROUPS  # of the tiles, where they could have any
    reads_once: bool = False  # a KV head has one of those, or two that run side by side

    @property
    def has_tiny_tiles(self) -> bool:
        return self.most_keys > 0 and self.height == GROUP_ROWS


class _ThirdGroup(NamedTuple):
    width: int  # of the blocks that its registers allow
    gain: float  # in speed, where nothing is wasted
    least_causal_length: int


# By the largest head size.
_THIRD_GROUP = {64: _ThirdGroup(128, 1.19, 1536), 96: _ThirdGroup(96, 1.085, 2048), 128: _ThirdGroup(64, 1.07, 6000)}
_WIDEST_FOR_THREE = max(_THIRD_GROUP)


def size_class(
    spec: Spec, sizes: Sizes, sms: int, v_in_k: bool = False, longest: int | None = None, mask_has_heads: bool = False
) -> SizeClass:
    """`longest` bounds the queries of a packed sequence. It only guides the choice, and need not be true.

    Under `deterministic`, no choice that affects rounding depends on what the rest of the batch sets.
    """
    options, page = spec.options, sizes.kv_rows if spec.paged else 0
    seq_q, seq_k, sequences = sizes.seq_q, sizes.seq_k, sizes.sequences
    if spec.packed:
        longest = min(longest, seq_q) if longest else max(seq_q - sequences + 1, 1)
        # If lengths are spread evenly from 0, the work lies in sequences of nearly twice the mean.
        seq_q = 2 * seq_q // max(sequences, 2)
        seq_k = seq_k if page else 2 * seq_k // max(sequences, 2)
    else:
        longest = seq_q

    is_training = options.needs_grad or options.dropout
    if not (is_training or needs_pair(spec) or (options.deterministic and (spec.masked or spec.biased))):
        pack_gqa = _heads_in_a_warpgroup(sizes.heads // sizes.kv_heads)
        if options.deterministic:
            # Packed keys give no bound on a sequence's length, and so none on the memory for its chunks.
            return SizeClass(page, v_in_k, pack_gqa, page > 0 or not spec.packed)
        reach = _reach(spec, longest, seq_k)
        # Pages may mix few queries with many.
        if page or seq_q <= _FEW_QUERIES or _leaves_sms_idle(spec, seq_q, reach, sequences * sizes.heads, sms):
            # A tile has one list of blocks, which must come from one tile of the mask's plan.
            if mask_has_heads or (spec.masked and sizes.seq_q > TWO_GROUPS):
                pack_gqa = 1
            span = GROUP_ROWS // pack_gqa
            height = GROUP_ROWS if longest <= span else TWO_GROUPS
            if reach <= _UNSPLIT_KEYS:
                return SizeClass(page, v_in_k, pack_gqa, False, _UNSPLIT_KEYS, height)
            reads_once = longest <= 2 * span and 2 * pack_gqa >= sizes.heads // sizes.kv_heads
            return SizeClass(page, v_in_k, pack_gqa, True, 0, height, reads_once)

    if block_tiles.has_low_tiles(spec):
        return SizeClass(page, v_in_k, 1, height=GROUP_ROWS)
    most_keys = PROMPT_KEYS if seq_k <= PROMPT_KEYS else _FEW_KEYS if seq_k <= _FEW_KEYS else 0
    is_tall = _third_group_pays(spec, seq_q, seq_k, sequences * sizes.heads, sms)
    return SizeClass(page, v_in_k, 0, False, most_keys, THREE_GROUPS if is_tall else TWO_GROUPS)


def of_lists(spec: Spec, sizes: Sizes, sms: int, v_in_k: bool, piece: int, keys: int) -> SizeClass:
    """With indices, whose table has pieces in the place of pages, and room for so many keys."""
    options, pack_gqa = spec.options, _heads_in_a_warpgroup(sizes.heads // sizes.kv_heads)
    is_few = sizes.batch * sizes.seq_q * sizes.heads // pack_gqa < _UNSPLIT_WAVES * sms
    split = is_few and keys > _UNSPLIT_KEYS and not (options.needs_grad or options.deterministic)
    reads_once = sizes.batch * sizes.seq_q <= sizes.sequences and not options.deterministic
    return SizeClass(piece, v_in_k, pack_gqa, split, 0, GROUP_ROWS, reads_once)


def _reach(spec: Spec, queries: int, seq_k: int) -> int:
    """The most keys that a sequence's queries see between them."""
    left, right = spec.options.left, spec.options.right
    if left is None or (right is None and not spec.given.isdisjoint(("q_offset", "q_offsets"))):
        return seq_k
    return min(seq_k, left + queries + (right or 0))


def _leaves_sms_idle(spec: Spec, seq_q: int, keys: int, all_heads: int, sms: int) -> bool:
    """With whole tiles, and by enough to pay for merging chunks and for giving up a faster kernel."""
    if keys < _LONG_KEYS:
        return False
    height = THREE_GROUPS if _third_group_pays(spec, seq_q, keys, all_heads, sms) else TWO_GROUPS
    tiles = all_heads * -(-seq_q // height)
    if keys < 4 * seq_q:  # a causal mask would make them unlike
        return 2 * tiles <= sms
    return tiles < (0.6 if spec.fp8_q else 0.8) * sms * _waves(seq_q, height, all_heads, sms)


def _third_group_pays(spec: Spec, seq_q: int, seq_k: int, all_heads: int, sms: int) -> bool:
    """A third warpgroup hides more of the softmax and shares each block, but wastes more at the edges."""
    options, widest = spec.options, max(spec.dim, spec.dim_v)
    if widest > _WIDEST_FOR_THREE or spec.masked or options.dropout or options.deterministic:
        return False
    if (spec.score is not None and widest > 64) or (options.return_max and widest > 96):
        return False  # narrower blocks pay more often for what each step adds
    if spec.fp8_cache or spec.paged or spec.tree:
        return False  # the registers would not do for its warps
    if spec.biased and (widest > 64 or bias_bits(spec) == 32 or spec.alibi or spec.sinks or options.softcap):
        return False  # it has too few registers
    third, waves = third_group(widest), _waves(seq_q, THREE_GROUPS, all_heads, sms)
    if options.right is None:
        return 3 * waves < third.gain * 2 * _waves(seq_q, TWO_GROUPS, all_heads, sms)
    reach = seq_k if options.left is None else min(seq_k, 2 * (options.left + options.right))
    return min(seq_q, reach) > third.least_causal_length and waves > 2


@functools.cache
def third_group(widest: int) -> _ThirdGroup:
    return next(third for dim, third in _THIRD_GROUP.items() if widest <= dim)


def _waves(seq_q: int, height: int, all_heads: int, sms: int) -> int:
    """The most tiles that an SM gets."""
    return -(-all_heads * -(-seq_q // height) // sms)


@functools.cache
def _heads_in_a_warpgroup(group: int) -> int:
    return max(heads for heads in range(1, GROUP_ROWS + 1) if group % heads == 0)
