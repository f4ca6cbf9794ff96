"""What about a call picks its kernels, forward and backward alike."""

import math
from typing import NamedTuple

import torch

from undivided.backends import triton as backend
from undivided.core.problem import Problem
from undivided.core.spec import ScoreFunction, Spec

# A head that is wider than a tile can be is held as two tiles: its first channels, and a tail.
WIDEST_TILE, TAIL_WIDTH = 512, 64
_WIDEST_TERMS = 128  # beyond which the terms of the backward's float32 operands fit no card's shared memory


class Variant(NamedTuple):
    """Lengths, windows, packing, sinks and page sizes are run-time values."""

    capability: tuple[int, int]  # of the target, which may be older than the card
    dtype: torch.dtype  # of the output, and of the products' operands
    dim: int
    dim_v: int
    fp8_q: bool = False
    fp8: bool = False
    paged: bool = False
    scaled: bool = False  # products are multiplied before the softmax, and not within its exponent
    softcap: bool = False
    alibi: bool = False
    dropout: bool = False
    bias: torch.dtype | None = None
    bits: bool = False
    intervals: int = 0  # for each key
    tree: bool = False
    v_in_k: bool = False  # V is a view of K's first channels, and is taken from K's block
    tf32: bool = False
    score: ScoreFunction | None = None
    return_max: bool = False
    key_block: int = 1  # keys for each word of bits

    @staticmethod
    def of(spec: Spec, capability: tuple[int, int], intervals: int = 0, v_in_k: bool = False) -> "Variant":
        options, softcap = spec.options, spec.options.softcap is not None
        changes_scores = softcap or spec.alibi or spec.biased or spec.score is not None
        return Variant(
            backend.target(capability),
            spec.out_dtype,
            spec.dim,
            spec.dim_v,
            fp8_q=spec.fp8_q,
            fp8=spec.fp8_cache,
            paged=spec.paged,
            # The exponent can take over a scale only if that is positive, and safe from underflow and overflow.
            scaled=spec.fp8_cache or changes_scores or not 2**-100 < options.scale < 2**100,
            softcap=softcap,
            alibi=spec.alibi,
            dropout=options.dropout > 0,
            bias=spec.bias_dtype if spec.bias_dtype in (None, spec.out_dtype) else torch.float32,
            bits=not spec.given.isdisjoint(("mask", "mask_bits")),
            intervals=intervals,
            tree=spec.tree,
            v_in_k=v_in_k,
            score=spec.score,
            return_max=options.return_max,
            key_block=options.mask_key_block,
        )

    @staticmethod
    def bare(capability: tuple[int, int]) -> "Variant":
        """Of a kernel that calls of all dtypes and head sizes share."""
        return Variant(capability, torch.float16, 0, 0)

    @property
    def masked(self) -> bool:
        return self.bits or self.intervals > 0

    @property
    def bf16x6(self) -> bool:
        """Whether a float32 product is made of six in bfloat16. A call with such products may take TF32 instead."""
        return self.dtype is torch.float32 and max(self.dim, self.dim_v) <= _WIDEST_TERMS and not self.tf32

    @property
    def widths(self) -> tuple[int, int]:
        """The head sizes as Triton's tiles hold them, without their tails.

        Rows of under 128 bytes get another swizzle, and ptxas 12.8 gives wrong results for some kernels whose wgmma
        meet several. So on Hopper all operands have the same.
        """
        width, width_v = _width(self.dim), _width(self.dim_v)
        least = 0 if self.capability != (9, 0) else 64 if width != width_v else 32 * (self.dtype is torch.float32)
        return max(width, least), max(width_v, least)

    @property
    def tails(self) -> tuple[int, int]:
        """The channels of K and of V that lie beyond `widths`."""
        return max(self.dim - WIDEST_TILE, 0), max(self.dim_v - WIDEST_TILE, 0)

    @property
    def chunk_width(self) -> int:
        """Of a row of output in the workspace of split keys."""
        return self.widths[1] + (TAIL_WIDTH if self.tails[1] else 0)

    def vector(self, dtype: torch.dtype) -> int:
        """The elements in one access to a row."""
        return math.gcd(self.dim, self.dim_v, 16 // dtype.itemsize)


def _width(dim: int) -> int:
    return min(max(1 << (dim - 1).bit_length(), 16), WIDEST_TILE)


def may_read_v_in_k(spec: Spec) -> bool:
    """Whether K has a tail, as in latent attention, and V's tiles are as wide as K's."""
    return spec.dim > WIDEST_TILE and WIDEST_TILE // 2 < spec.dim_v <= spec.dim


def intervals_per_key(problem: Problem) -> int:
    """A part of a variant that is a size, and so no part of a spec."""
    return 0 if problem.mask_intervals is None else problem.mask_intervals.shape[3]
