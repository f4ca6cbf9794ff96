"""Conversions and functions of tiles.

Kernels are compiled without contraction, so only `tl.fma` fuses: a score is rounded alike in every loop and pass.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
INFINITY = tl.constexpr(float("inf"))
# Triton's interpreter holds bfloat16 as integers, which it multiplies as such and rounds towards zero.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED and dtype == tl.bfloat16:
        bits = widen(x).to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        x = rounded.to(tl.uint16).to(dtype, bitcast=True)
    return x.to(dtype)


@triton.jit
def operand(x: tl.tensor, dtype: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    """Bytes are FP8, which both 16-bit types hold exactly."""
    if x.dtype == tl.uint8:
        if c.converts_fp8 and not INTERPRETED:
            half = x.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:
            # In float16's fields, the exponent is too small by 8, for subnormal numbers too.
            bits = x.to(tl.uint16)
            moved = tl.where(bits & 0x7F == 0x7F, 0x7E00, (bits & 0x80) << 8 | (bits & 0x7F) << 7)
            half = moved.to(tl.uint16).to(tl.float16, bitcast=True) * 256
        x = narrow(half, dtype)
    return x


@triton.jit
def tanh(x: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """The hardware's has 11 bits, which a large softcap would magnify. The exponential's form cancels near 0."""
    square = x * x
    if c.fp32:
        series = tl.fma(square, -929569 / 638512875, 21844 / 6081075)
        series = tl.fma(tl.fma(series, square, -1382 / 155925), square, 62 / 2835)
        series = tl.fma(tl.fma(tl.fma(series, square, -17 / 315), square, 2 / 15), square, -1 / 3) * square
    else:
        series = square * (-1 / 3)
    root = tl.rsqrt(tl.exp2(x * (2 * LOG2_E)) + 1)  # far cheaper than a division
    return tl.where(square < (1 / 4 if c.fp32 else 1 / 256), tl.fma(series, x, x), tl.fma(root * -2, root, 1.0))


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)
