"""Chooses smaller tiles for a mask of small blocks, taking its selection to be sparse and scattered."""

import math

from undivided.backends.hopper.variants import WIDEST_HEAD
from undivided.core.spec import Spec

# What halving a side must save, as a ratio of pairs, to make up for the slower steps.
_LEAST_SAVING_OF_WIDTH, _LEAST_SAVING_OF_HEIGHT = 1.15, 1.6


def widest_block(spec: Spec, by_keys: bool = False) -> int:
    """Of the keys that a tile streams, or of the queries."""
    options = spec.options
    block = options.mask_query_block if by_keys else options.mask_key_block
    return 64 if options.mask_key_block > 1 and _saving(block) > _LEAST_SAVING_OF_WIDTH else 128


def has_low_tiles(spec: Spec) -> bool:
    """Whether the forward takes 64 queries at a time. A single warpgroup is slower, but skips more."""
    options = spec.options
    if options.mask_key_block == 1 or max(spec.dim, spec.dim_v) > WIDEST_HEAD:
        return False
    is_plain = not (options.dropout or spec.biased or spec.score or spec.fp8_cache or spec.paged or spec.tree)
    return is_plain and _saving(options.mask_query_block) > _LEAST_SAVING_OF_HEIGHT


def _saving(block: int) -> float:
    """The tokens of the tiles of 128 that a lone block meets on average, over those of the tiles of 64."""
    return (block + 128 - math.gcd(block, 128)) / (block + 64 - math.gcd(block, 64))
