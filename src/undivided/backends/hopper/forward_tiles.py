"""Chooses the forward kernel: the widest blocks that fit in shared memory and in the registers."""

import math
from typing import Any, NamedTuple

from undivided.backends.hopper import block_tiles, shared_memory
from undivided.backends.hopper.configs import GROUP_ROWS, Forward, round_up
from undivided.backends.hopper.size_classes import PROMPT_KEYS, THREE_GROUPS, TWO_GROUPS, SizeClass, third_group
from undivided.backends.hopper.variants import WIDEST_HEAD, block_widths, constants, may_pair, needs_pair, of_pair
from undivided.core.spec import Spec

_LEAST_PIECE = 16  # rows of a copy; smaller ones are too many for TMA
_LINE_BYTES = 128
_WIDE_CACHE = 256  # channels of K and V, from which two blocks of 64 keys keep memory busy


class _Buffers(NamedTuple):
    stages: int
    q_buffers: int
    bias_stages: int = 1
    fp8_stages: int = 1


# Each list of choices has the best first.
_TWO_STAGES = [_Buffers(2, 2), _Buffers(2, 1)]
_BUFFERING = [_Buffers(3, 2), *_TWO_STAGES]
_SPLIT_BUFFERING = [_Buffers(3, 2), _Buffers(3, 1), *_TWO_STAGES]
_BIAS_BUFFERING = [_Buffers(3, 1, bias_stages=2), _Buffers(2, 1, bias_stages=2), _Buffers(2, 1)]
_FP8_BUFFERING = [_Buffers(3, 2), _Buffers(3, 1), _Buffers(2, 1)]
_LATENT_BUFFERING = [_Buffers(3, 1), _Buffers(2, 1)]
_WIDENED_BUFFERING = [_Buffers(2, 2, fp8_stages=2), _Buffers(2, 1, fp8_stages=2)]
_FP8_QK_BUFFERING = [_Buffers(*counts, fp8_stages=2) for counts in ((3, 2), (3, 1), (2, 1))]


def may_read_v_in_k(spec: Spec) -> bool:
    """Whether two warpgroups can each read half of V, in whole panels of 64 columns, from K's block."""
    return WIDEST_HEAD < spec.dim_v <= spec.dim and round_up(spec.dim_v, 128) <= round_up(spec.dim, 64)


def choices(spec: Spec, sizes: SizeClass) -> list[tuple[Forward]]:
    """For `launch.first_with_room`. A score function may need registers that only smaller tiles leave."""
    found = [choose(spec, sizes)]
    if spec.score is not None:
        lower = sizes._replace(height=min(sizes.height, TWO_GROUPS))
        found += [choose(spec, lower, widest_block) for widest_block in (128, 64, 32)]
    return [(config,) for config in dict.fromkeys(found)]


def choose(spec: Spec, sizes: SizeClass, widest_block: int = 128) -> Forward:
    fields, widest = (
        constants(spec) | {"return_max": spec.options.return_max, "indexed": spec.indexed},
        max(spec.dim, spec.dim_v),
    )
    widest_block = min(widest_block, block_tiles.widest_block(spec))
    if spec.fp8_q:
        fields["dim"] = round_up(spec.dim, 32)
    if sizes.pack_gqa:
        # L2 must keep a line that two heads share.
        reads_once = sizes.reads_once and (spec.dim | spec.dim_v) * spec.kv_dtype.itemsize % _LINE_BYTES == 0
        fields |= {"pack_gqa": sizes.pack_gqa, "split": sizes.split, "block_q": sizes.height, "reads_once": reads_once}
    elif _has_both_products_in_fp8(spec):
        fields |= {"fp8_mma": True, "fp8_cache": False, "prescale": False}
        # The products are so quick that a step's fixed costs tell, so blocks are as wide as the registers allow.
        return _first_that_fits(fields, [224 if spec.dim_v <= 128 else 128], _FP8_BUFFERING)
    elif needs_pair(spec) or (may_pair(spec) and not sizes.v_in_k):
        buffering = _BIAS_BUFFERING[1:] if spec.biased else _TWO_STAGES
        return _first_that_fits(fields | of_pair(spec), block_widths(spec, min(widest_block, 64)), buffering)
    elif sizes.most_keys and _suits_few_keys(spec):
        # A tile of a step or two is too short to store its output from a buffer of Q and then to refill that.
        width = PROMPT_KEYS if sizes.most_keys == PROMPT_KEYS else 128 if widest <= 64 else 64
        fields["block_q"] = sizes.height if widest <= 64 else TWO_GROUPS
        return _first_that_fits(fields, [width], [_Buffers(3, 3)])

    fields |= {"gathers": sizes.page % _LEAST_PIECE > 0, "fp8_qk": spec.fp8_q}
    width = 128 if spec.dim_v <= 128 else 96 if spec.dim_v <= 192 else 64
    if widest > WIDEST_HEAD:
        fields["block_q"] = GROUP_ROWS
        if spec.dim_v > WIDEST_HEAD:  # the other warpgroup takes half of the output
            fields |= {"dim_v": round_up(spec.dim_v, 128), "v_in_k": sizes.v_in_k and not spec.fp8_q}
    elif sizes.height == THREE_GROUPS:
        fields["block_q"], width = THREE_GROUPS, third_group(widest).width
    elif sizes.height == GROUP_ROWS and not spec.fp8_cache:
        # With little in flight, the first block comes soon and the SMs finish close together.
        width = 64 if sizes.has_tiny_tiles or spec.dim + spec.dim_v >= _WIDE_CACHE else width
    elif fields["gathers"] and spec.tree and spec.dim_v > 192:
        width = 32  # the registers would not do for more
    return _first_that_fits(fields, block_widths(spec, min(widest_block, width)), _buffering(spec, fields), sizes.page)


def _buffering(spec: Spec, fields: dict[str, Any]) -> list[_Buffers]:
    """Steps with little to compute need a third stage, unless TMA brings their keys straight from memory."""
    if fields.get("v_in_k"):
        # FP8 lands in the ring itself. Gathered rows are widened before the next are copied.
        lands_ahead = spec.fp8_cache and not fields["gathers"]
        return [x._replace(fp8_stages=x.stages) if lands_ahead else x for x in _LATENT_BUFFERING]
    if spec.fp8_cache:
        return _FP8_QK_BUFFERING if spec.fp8_q else _WIDENED_BUFFERING
    block_q = fields.get("block_q", TWO_GROUPS)
    if fields.get("split") and not spec.biased:
        is_streamed = block_q == GROUP_ROWS or fields["reads_once"]
        return _TWO_STAGES if is_streamed and not fields["gathers"] else _SPLIT_BUFFERING
    is_narrow = max(spec.dim, spec.dim_v) <= 64 or block_q == THREE_GROUPS or block_tiles.widest_block(spec) == 64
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


def _suits_few_keys(spec: Spec) -> bool:
    extras = spec.packed, spec.paged, spec.masked, spec.biased, spec.tree, spec.fp8_cache, spec.options.deterministic
    return not any(extras) and spec.score is None and max(spec.dim, spec.dim_v) <= 128


def _has_both_products_in_fp8(spec: Spec) -> bool:
    """Other calls with FP8 queries have only QK in FP8, and widen V."""
    scoring = spec.masked, spec.biased, spec.tree, spec.alibi, spec.options.softcap, spec.options.dropout
    others = spec.packed, spec.paged, spec.score, spec.options.return_max
    return spec.fp8_q and not any(scoring + others) and max(spec.dim, spec.dim_v) <= WIDEST_HEAD
