"""What about a spec picks its kernels, forward and backward alike."""

from typing import Any

import torch

from undivided.backends.hopper import score_code
from undivided.backends.hopper.configs import round_up
from undivided.core.spec import Spec

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16"}
WIDEST_HEAD = 256  # whose output fits one warpgroup's registers
_HUGE_SCORE = 700  # just under `Reference::HUGE` in reference.cuh, which is in log2


def bias_bits(spec: Spec) -> int:
    return 0 if spec.kernel_bias_dtype is None else 8 * spec.kernel_bias_dtype.itemsize


def prescales(spec: Spec) -> bool:
    """Whether the scale, or the softcap, is applied before the softmax and not in its exponent."""
    options = spec.options
    high = 1e10 if options.softcap is None else _HUGE_SCORE
    descales_first = spec.fp8_cache and (spec.alibi or options.softcap is not None)
    return (
        spec.biased or spec.score is not None or descales_first or not 1e-10 < (options.softcap or options.scale) < high
    )


def needs_depths(spec: Spec) -> bool:
    """Whether something goes by the positions of a tree's nodes."""
    options = spec.options
    return spec.tree and (spec.alibi or spec.score is not None or options.left is not None or options.right is not None)


def may_pair(spec: Spec) -> bool:
    """Whether the heads are too wide for one CTA, in a kind of call that a pair of them can take."""
    is_wide = WIDEST_HEAD < max(spec.dim, spec.dim_v) <= 2 * WIDEST_HEAD
    return is_wide and not (spec.paged or spec.fp8_cache or spec.tree or spec.indexed)


def needs_pair(spec: Spec) -> bool:
    """The loop for wide heads in one CTA is for serving, and for indices."""
    is_wide = max(spec.dim, spec.dim_v) > WIDEST_HEAD and not spec.indexed
    return is_wide and (spec.masked or spec.biased or spec.options.needs_grad)


def of_pair(spec: Spec) -> dict[str, Any]:
    """The fields that differ from `constants` there. A warp stores 32 columns at a time."""
    return {"paired": True, "dim": round_up(spec.dim, 64) // 2, "dim_v": round_up(spec.dim_v, 64) // 2}


def constants(spec: Spec) -> dict[str, Any]:
    """The fields of an `Attention` config that follow from the spec."""
    return {name: getattr(spec, name) for name in ("packed", "masked", "alibi", "sinks", "fp8_cache")} | {
        "dtype": DTYPE_NAMES[spec.out_dtype],
        "dim": round_up(spec.dim, 16),
        "dim_v": round_up(spec.dim_v, 16),
        "mask_key_block": spec.options.mask_key_block,
        "bias_bits": bias_bits(spec),
        "softcap": spec.options.softcap is not None,
        "precise_tanh": (spec.options.softcap or 0) >= _HUGE_SCORE,
        "dropout": spec.options.dropout > 0,
        "prescale": prescales(spec),
        "score": spec.score and spec.score.frozen(),
        "tree": spec.tree,
        "tree_depths": needs_depths(spec),
    }


def widest_for_score(spec: Spec) -> int:
    """A block's code repeats a score function for each of a thread's scores, and ptxas is slow on long code."""
    instructions = score_code.code(spec.score, False).instructions
    return 128 if instructions <= 20 else 64 if instructions <= 60 else 32


def block_widths(spec: Spec, widest: int = 128) -> list[int]:
    """The widest first. A mask's cells, and the threads that widen FP8, need powers of two."""
    widest = min(widest, widest_for_score(spec))
    widths = (128, 64, 32, 16) if spec.fp8_cache else (128, 64, 32) if spec.masked else (128, 96, 64, 48, 32)
    return [width for width in widths if width <= widest]
