"""Chooses the forward kernel: the widest blocks that fit in shared memory and in the registers."""

import functools
import math
from typing import Any, NamedTuple

from undivided.backends.hopper import shared_memory
from undivided.backends.hopper.configs import GROUP_ROWS, Forward, round_up
from undivided.backends.hopper.variants import bias_bits, block_widths, constants
from undivided.core.problem import Sizes
from undivided.core.spec import Spec

_FEW_QUERIES = 64
_TWO_GROUPS, _THREE_GROUPS = 2 * GROUP_ROWS, 3 * GROUP_ROWS  # heights of tiles
_LEAST_SPLIT_KEYS = 512
_LONG_KEYS = 2048
_LEAST_PIECE = 16  # rows of a copy; smaller ones are too many for TMA
_FEW_KEYS = 256
_PROMPT_KEYS = 80  # one block, for the 77 tokens that diffusion models attend to
_WIDE_CACHE = 256  # channels of K and V, from which two blocks of 64 keys keep memory busy
_WIDEST_HEAD = 256  # whose output fits one warpgroup's registers


class SizeClass(NamedTuple):
    """All about a call's sizes that picks among the forward kernels of its spec."""

    page: int = 0
    v_in_k: bool = False  # V is a view of K's first channels
    pack_gqa: int = 0  # if not 0, so many heads share a warpgroup's rows, and so their keys
    split: bool = False  # and the keys may be split
    most_keys: int = 0  # a bound on the keys that a tile sees, if they are few
    height: int = _TWO_GROUPS  # of the tiles, where they could have any


class _Buffers(NamedTuple):
    stages: int
    q_buffers: int
    bias_stages: int = 1
    fp8_stages: int = 1


class _ThirdGroup(NamedTuple):
    width: int  # of the blocks that its registers allow
    gain: float  # in speed, where nothing is wasted
    least_causal_length: int


# Each list of choices has the best first.
_TWO_STAGES = [_Buffers(2, 2), _Buffers(2, 1)]
_BUFFERING = [_Buffers(3, 2), *_TWO_STAGES]
_SPLIT_BUFFERING = [_Buffers(3, 2), _Buffers(3, 1), *_TWO_STAGES]
_BIAS_BUFFERING = [_Buffers(3, 1, bias_stages=2), _Buffers(2, 1, bias_stages=2), _Buffers(2, 1)]
_FP8_BUFFERING = [_Buffers(3, 2), _Buffers(3, 1), _Buffers(2, 1)]
_LATENT_BUFFERING = [_Buffers(3, 1), _Buffers(2, 1)]
_WIDENED_BUFFERING = [_Buffers(2, 2, fp8_stages=2), _Buffers(2, 1, fp8_stages=2)]
_FP8_QK_BUFFERING = [_Buffers(*counts, fp8_stages=2) for counts in ((3, 2), (3, 1), (2, 1))]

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
        longest = longest or max(seq_q - sequences + 1, 1)
        # If lengths are spread evenly from 0, the work lies in sequences of nearly twice the mean.
        seq_q = 2 * seq_q // max(sequences, 2)
        seq_k = seq_k if page else 2 * seq_k // max(sequences, 2)
    else:
        longest = seq_q

    if not (options.needs_grad or options.dropout):
        pack_gqa = _heads_in_a_warpgroup(sizes.heads // sizes.kv_heads)
        if options.deterministic and not (spec.masked or spec.biased):
            # Packed keys give no bound on a sequence's length, and so none on the memory for its chunks.
            return SizeClass(page, v_in_k, pack_gqa, page > 0 or not spec.packed)
        reach = seq_k if options.left is None else min(seq_k, options.left + longest + (options.right or 0))
        # Pages may mix few queries with many.
        serves = page or seq_q <= _FEW_QUERIES or _leaves_sms_idle(seq_q, reach, sequences * sizes.heads, sms)
        if serves and not options.deterministic:
            # A tile has one list of blocks, which must come from one tile of the mask's plan.
            pack_gqa = 1 if mask_has_heads or (spec.masked and seq_q > _TWO_GROUPS) else pack_gqa
            split = reach > _LEAST_SPLIT_KEYS
            height = GROUP_ROWS if longest <= GROUP_ROWS // pack_gqa else _TWO_GROUPS
            return SizeClass(page, v_in_k, pack_gqa, split, _LEAST_SPLIT_KEYS * (reach <= _LEAST_SPLIT_KEYS), height)

    most_keys = _PROMPT_KEYS if seq_k <= _PROMPT_KEYS else _FEW_KEYS if seq_k <= _FEW_KEYS else 0
    is_tall = _third_group_pays(spec, seq_q, seq_k, sequences * sizes.heads, sms)
    return SizeClass(page, v_in_k, 0, False, most_keys, _THREE_GROUPS if is_tall else _TWO_GROUPS)


def may_read_v_in_k(spec: Spec) -> bool:
    """Whether two warpgroups can each read half of V, in whole panels of 64 columns, from K's block."""
    return _WIDEST_HEAD < spec.dim_v <= spec.dim and round_up(spec.dim_v, 128) <= round_up(spec.dim, 64)


def choose(spec: Spec, sizes: SizeClass) -> Forward:
    fields, widest = constants(spec), max(spec.dim, spec.dim_v)
    if spec.fp8_q:
        fields["dim"] = round_up(spec.dim, 32)
    if sizes.pack_gqa:
        fields |= {"pack_gqa": sizes.pack_gqa, "split": sizes.split, "block_q": sizes.height}
    elif _has_both_products_in_fp8(spec):
        fields |= {"fp8_mma": True, "fp8_cache": False, "prescale": False}
        # The products are so quick that a step's fixed costs tell, so blocks are as wide as the registers allow.
        return _first_that_fits(fields, [224 if spec.dim_v <= 128 else 128], _FP8_BUFFERING)
    widths = block_widths(spec, 128 if spec.dim_v <= 128 else 96 if spec.dim_v <= 192 else 64)
    fields |= {"gathers": sizes.page % _LEAST_PIECE > 0, "fp8_qk": spec.fp8_q}
    if widest > _WIDEST_HEAD:
        fields["block_q"] = GROUP_ROWS
        if spec.dim_v > _WIDEST_HEAD:  # the other warpgroup takes half of the output
            fields |= {"dim_v": round_up(spec.dim_v, 128), "v_in_k": sizes.v_in_k and not spec.fp8_q}
    elif sizes.height == GROUP_ROWS and sizes.split and spec.dim + spec.dim_v >= _WIDE_CACHE and not spec.fp8_cache:
        # With little in flight, the SMs finish close together.
        buffering = _BIAS_BUFFERING if spec.biased else _TWO_STAGES
        return _first_that_fits(fields, block_widths(spec, 64), buffering, sizes.page)
    elif sizes.most_keys and not sizes.pack_gqa and _suits_few_keys(spec):
        # A tile of a step or two is too short to store its output from a buffer of Q and then to refill that.
        width = _PROMPT_KEYS if sizes.most_keys == _PROMPT_KEYS else 128 if widest <= 64 else 64
        fields["block_q"] = sizes.height if widest <= 64 else _TWO_GROUPS
        return _first_that_fits(fields, [width], [_Buffers(3, 3)])
    elif sizes.height == _THREE_GROUPS:
        fields["block_q"], widths = _THREE_GROUPS, block_widths(spec, _third_group(widest).width)
    return _first_that_fits(fields, widths, _buffering(spec, fields), sizes.page)


def _buffering(spec: Spec, fields: dict[str, Any]) -> list[_Buffers]:
    """Steps with little to compute need a third stage."""
    if fields.get("v_in_k"):
        # FP8 lands in the ring itself. Gathered rows are widened before the next are copied.
        lands_ahead = spec.fp8_cache and not fields["gathers"]
        return [x._replace(fp8_stages=x.stages) if lands_ahead else x for x in _LATENT_BUFFERING]
    if spec.fp8_cache:
        return _FP8_QK_BUFFERING if spec.fp8_q else _WIDENED_BUFFERING
    block_q = fields.get("block_q", _TWO_GROUPS)
    if fields.get("split") and not spec.biased:
        return _TWO_STAGES if block_q == GROUP_ROWS else _SPLIT_BUFFERING
    is_narrow = max(spec.dim, spec.dim_v) <= 64 or block_q == _THREE_GROUPS
    deep, *others = _BIAS_BUFFERING if spec.biased else _BUFFERING
    return [deep, *others] if is_narrow or (block_q == GROUP_ROWS and not spec.biased) else others


def _first_that_fits(fields: dict[str, Any], widths: list[int], buffering: list[_Buffers], page: int = 0) -> Forward:
    page = min(page, 1) if fields.get("gathers") else page
    choices = (
        Forward(**fields, **buffers._asdict(), block_k=width, piece=page and math.gcd(page, width))
        for width in widths
        for buffers in buffering
    )
    return next(config for config in choices if shared_memory.size(config) <= shared_memory.LIMIT)


def _leaves_sms_idle(seq_q: int, keys: int, all_heads: int, sms: int) -> bool:
    """With whole tiles, and for long enough to pay for merging chunks."""
    if keys < _LONG_KEYS:
        return False
    tiles = all_heads * -(-seq_q // _TWO_GROUPS)
    are_alike = keys >= 4 * seq_q  # even under a causal mask
    return tiles < 0.8 * sms * _waves(seq_q, _TWO_GROUPS, all_heads, sms) if are_alike else 2 * tiles <= sms


def _suits_few_keys(spec: Spec) -> bool:
    is_plain = not (spec.packed or spec.masked or spec.biased or spec.options.deterministic or spec.paged)
    is_plain = is_plain and not spec.fp8_cache and "tree_mask" not in spec.given
    return is_plain and max(spec.dim, spec.dim_v) <= 128


def _third_group_pays(spec: Spec, seq_q: int, seq_k: int, all_heads: int, sms: int) -> bool:
    """A third warpgroup hides more of the softmax and shares each block, but wastes more at the edges."""
    options, widest = spec.options, max(spec.dim, spec.dim_v)
    if widest > _WIDEST_FOR_THREE or spec.masked or options.dropout or options.deterministic:
        return False
    if spec.fp8_cache or spec.paged or "tree_mask" in spec.given:
        return False  # the registers would not do for its warps
    if spec.biased and (widest > 64 or bias_bits(spec) == 32 or spec.alibi or spec.sinks or options.softcap):
        return False  # it has too few registers
    third, waves = _third_group(widest), _waves(seq_q, _THREE_GROUPS, all_heads, sms)
    if options.right is None:
        return 3 * waves < third.gain * 2 * _waves(seq_q, _TWO_GROUPS, all_heads, sms)
    reach = seq_k if options.left is None else min(seq_k, 2 * (options.left + options.right))
    return min(seq_q, reach) > third.least_causal_length and waves > 2


@functools.cache
def _third_group(widest: int) -> _ThirdGroup:
    return next(third for dim, third in _THIRD_GROUP.items() if widest <= dim)


def _waves(seq_q: int, height: int, all_heads: int, sms: int) -> int:
    """The most tiles that an SM gets."""
    return -(-all_heads * -(-seq_q // height) // sms)


@functools.cache
def _heads_in_a_warpgroup(group: int) -> int:
    return max(heads for heads in range(1, GROUP_ROWS + 1) if group % heads == 0)


def _has_both_products_in_fp8(spec: Spec) -> bool:
    """Other calls with FP8 queries have only QK in FP8, and widen V."""
    extras = spec.packed, spec.paged, spec.masked, spec.biased, spec.alibi, spec.options.softcap, spec.options.dropout
    return (
        spec.fp8_q and not any(extras) and "tree_mask" not in spec.given and max(spec.dim, spec.dim_v) <= _WIDEST_HEAD
    )
