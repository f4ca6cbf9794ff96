"""Matrix products. An operand is a tuple of terms that add up to it: three for `c.bf16x6`, and otherwise one.

Three bfloat16 terms hold the 24 bits of a float32. Of their nine products, the three smallest lie below its rounding.
The terms' exponents reach only as far down as a float32's, so a number is kept to a multiple of 2^-133.
"""

import triton
import triton.language as tl

from undivided.backends.triton.kernels.numbers import INTERPRETED, narrow, widen

_LARGEST_BF16 = tl.constexpr(3.3895313892515355e38)
# The first two terms saturate, so no finite number becomes infinite. An infinity goes to the last term, which only
# meets the other operand's first. It would make NaN with any later one, which may be 0 or have the other sign.
_SPLIT_PAIR = tl.constexpr("""{
    .reg .b32 x, y, term;
    mov.b32 x, $3;
    mov.b32 y, $4;
    cvt.rn.satfinite.bf16x2.f32 $0, y, x;
    shl.b32 term, $0, 16;
    sub.rn.f32 x, x, term;
    and.b32 term, $0, 0xFFFF0000;
    sub.rn.f32 y, y, term;
    cvt.rn.satfinite.bf16x2.f32 $1, y, x;
    shl.b32 term, $1, 16;
    sub.rn.f32 x, x, term;
    and.b32 term, $1, 0xFFFF0000;
    sub.rn.f32 y, y, term;
    cvt.rn.bf16x2.f32 $2, y, x;
}""")


@triton.jit
def terms_of(x: tl.tensor, c: tl.constexpr) -> tl.tuple:
    if c.bf16x6:
        terms = _split(x)
    elif c.tf32:
        terms = (_round_to_tf32(x),)
    else:
        terms = (x,)
    return terms


@triton.jit
def kept_terms(x: tl.tensor, rows: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """Of the operand that a program keeps, whose rows start at these pointers."""
    terms = terms_of(x, c)
    if c.wgmma and c.bf16x6:
        terms = _as_loaded(terms[0], rows), _as_loaded(terms[1], rows), _as_loaded(terms[2], rows)
    elif c.wgmma and c.tf32:
        terms = (_as_loaded(terms[0], rows),)
    return terms


@triton.jit
def inner_products(x: tl.tuple, y: tl.tuple, c: tl.constexpr, total: tl.tensor = None) -> tl.tensor:
    """Of each row of x with each row of y. Only a head's tail, which is never split, has a `total`."""
    if c.bf16x6:
        products = _six_products(x, (tl.trans(y[0]), tl.trans(y[1]), tl.trans(y[2])), c.by_keys)
    else:
        products = _dot(x[0], tl.trans(y[0]), total, c.tf32)
    return products


@triton.jit
def add_product(total: tl.tensor, shrink: tl.tensor, a: tl.tensor, b: tl.tuple, c: tl.constexpr) -> tl.tensor:
    """total * shrink + a @ b, where `a` is in float32 and `shrink` may be None."""
    if c.bf16x6:
        # The tensor cores truncate when they add, which over a long sequence would show in float32.
        product = _six_products(_split(a), b, False)
        total = total + product if shrink is None else tl.fma(total, shrink[:, None], product)
    else:
        a = terms_of(narrow(a, b[0].dtype), c)[0]
        total = _dot(a, b[0], total if shrink is None else total * shrink[:, None], c.tf32)
    return total


@triton.jit
def _six_products(a: tl.tuple, b: tl.tuple, is_transposed: tl.constexpr) -> tl.tensor:
    """From the smallest. A transposed product adds the same numbers in the same order, and so has the same bits."""
    first: tl.constexpr = 1 if is_transposed else 0
    total = _dot(a[2 * first], b[2 - 2 * first])
    total = _dot(a[2 - 2 * first], b[2 * first], total)
    total = _dot(a[1], b[1], total)
    total = _dot(a[first], b[1 - first], total)
    total = _dot(a[1 - first], b[first], total)
    return _dot(a[0], b[0], total)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None, tf32: tl.constexpr = False) -> tl.tensor:
    if INTERPRETED:
        a, b = widen(a), widen(b)
    return tl.dot(a, b, total, input_precision="tf32" if tf32 else "ieee")


@triton.jit
def _split(x: tl.tensor) -> tl.tuple:
    if INTERPRETED:
        high = _saturated(x)
        middle = _saturated(x - widen(high))
        low = narrow(x - widen(high) - widen(middle), tl.bfloat16)
    else:
        # If it were pure, Triton would repeat it for each use, and before Hopper in each warp.
        high, middle, low = tl.inline_asm_elementwise(
            _SPLIT_PAIR, "=r,=r,=r,r,r", [x], (tl.bfloat16, tl.bfloat16, tl.bfloat16), is_pure=False, pack=2
        )
    return high, middle, low


@triton.jit
def _saturated(x: tl.tensor) -> tl.tensor:
    """NaN stays."""
    return narrow(
        tl.where(x > _LARGEST_BF16, _LARGEST_BF16, tl.where(x < -_LARGEST_BF16, -_LARGEST_BF16, x)), tl.bfloat16
    )


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    """The tensor cores would truncate, which makes every product too small."""
    if INTERPRETED:
        bits = (x.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13
        x = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    else:
        x = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=False, pack=1)
    return x


@triton.jit
def _as_loaded(term: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """A load that reads nothing. Triton 3.6 gives wgmma its left operand in shared memory only if that was loaded."""
    pointers = rows.to(tl.pointer_type(term.dtype))[:, None] + tl.arange(0, term.shape[1])[None, :]
    return tl.load(pointers, mask=tl.program_id(0) < 0, other=term)
