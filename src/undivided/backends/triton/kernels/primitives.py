"""The operations of score functions that Triton lacks, or means otherwise than PyTorch. Operands have one dtype."""

import triton
import triton.language as tl

from undivided.backends.triton.kernels.numbers import INTERPRETED, clamp


@triton.jit
def read(address: tl.tensor, stored: tl.constexpr) -> tl.tensor:
    """Each thread reads the values of its own pairs.

    Triton would give a `tl.load` another layout than the scores', and a buffer in shared memory for each stage.
    """
    if INTERPRETED:
        values = tl.load(address.to(tl.pointer_type(stored)))
    elif stored.primitive_bitwidth == 64:
        values = tl.inline_asm_elementwise("ld.global.nc.b64 $0, [$1];", "=l,l", [address], tl.int64, True, 1)
    elif stored.primitive_bitwidth == 32:
        values = tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [address], tl.int32, True, 1)
    elif stored.primitive_bitwidth == 16:
        values = tl.inline_asm_elementwise("ld.global.nc.u16 $0, [$1];", "=r,l", [address], tl.int32, True, 1)
        values = values.to(tl.int16)
    else:
        values = tl.inline_asm_elementwise("ld.global.nc.u8 $0, [$1];", "=r,l", [address], tl.int32, True, 1)
        values = values.to(tl.int8)
    return values.to(stored, bitcast=True)


@triton.jit
def within(index: tl.tensor, last: tl.tensor) -> tl.tensor:
    """In PTX, since LLVM may drop a clamp of what it takes for undefined, such as an integer made from NaN."""
    if INTERPRETED:
        index = clamp(index, 0, last)
    elif index.dtype == tl.int64:
        wide: tl.constexpr = "{ .reg .s64 x; max.s64 x, $1, 0; min.s64 $0, x, $2; }"
        index = tl.inline_asm_elementwise(wide, "=l,l,l", [index, last], tl.int64, True, 1)
    else:
        usual: tl.constexpr = "{ .reg .s32 x; max.s32 x, $1, 0; min.s32 $0, x, $2; }"
        index = tl.inline_asm_elementwise(usual, "=r,r,r", [index, last], tl.int32, True, 1)
    return index


@triton.jit
def truth(x: tl.tensor) -> tl.tensor:
    """Triton's interpreter spreads a comparison of two float scalars as floats, which `&` does not take."""
    if INTERPRETED:
        x = x.to(tl.int32) != 0
    return x


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """NaN wins. The hardware has that only for float32."""
    if x.dtype == tl.float64:
        x, y = tl.broadcast(x, y)
        least = tl.where((x < y) | (x != x), x, y)
    else:
        least = tl.minimum(x, y, tl.PropagateNan.ALL)
    return least


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        x, y = tl.broadcast(x, y)
        most = tl.where((x > y) | (x != x), x, y)
    else:
        most = tl.maximum(x, y, tl.PropagateNan.ALL)
    return most


@triton.jit
def row_maxima(x: tl.tensor, axis: tl.constexpr, keep_dims: tl.constexpr = False) -> tl.tensor:
    """NaN wins. The interpreter would reduce with a function of ours one element at a time."""
    if INTERPRETED:
        nans = tl.sum(tl.where(x == x, 0.0, x), axis, keep_dims=keep_dims)
        most = tl.max(x, axis, keep_dims=keep_dims) + nans
    else:
        most = tl.reduce(x, axis, maximum, keep_dims=keep_dims)
    return most


@triton.jit
def divide(x: tl.tensor, y: tl.tensor, floors: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The quotient and the remainder of integers, from their magnitudes.

    Triton takes a dividend for positive when it works out which of a thread's quotients are equal.
    """
    unsigned: tl.constexpr = tl.uint64 if x.dtype == tl.int64 else tl.uint32
    quotient = (tl.abs(x).to(unsigned) // tl.maximum(tl.abs(y).to(unsigned), 1)).to(x.dtype)
    is_negative = (x ^ y) < 0
    quotient = tl.where(is_negative, -quotient, quotient)
    if floors:
        quotient -= (is_negative & (quotient * y != x)).to(x.dtype)
    return quotient, x - quotient * y


@triton.jit
def with_sign_of(rest: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Python's remainder of floats, from C's."""
    rest, divisor = tl.broadcast(rest, divisor)
    return tl.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)


@triton.jit
def shift_left(x: tl.tensor, places: tl.tensor) -> tl.tensor:
    last: tl.constexpr = x.dtype.primitive_bitwidth - 1
    return tl.where((places < 0) | (places > last), 0, x << (places & last))


@triton.jit
def shift_right(x: tl.tensor, places: tl.tensor) -> tl.tensor:
    last: tl.constexpr = x.dtype.primitive_bitwidth - 1
    return x >> tl.where((places < 0) | (places > last), last, places)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """Of integers, for an exponent of so many bits."""
    square, rest = tl.broadcast(base, exponent)
    product = ((rest >= 0) | (tl.abs(square) == 1)).to(base.dtype)
    for _ in range(bits):
        product = tl.where(rest & 1 != 0, product * square, product)
        square, rest = square * square, rest >> 1
    return product
