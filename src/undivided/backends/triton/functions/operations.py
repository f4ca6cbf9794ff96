"""The Triton code of one node. It names `tl`, `library` and what `kernels/primitives.py` defines.

An integer is held in int32 if its bounds allow that, and otherwise in int64, whatever its dtype.
"""

import math
import struct
from collections.abc import Sequence

import torch

from undivided.backends.common.expressions.nodes import ARGUMENTS, COMPARISONS, Node

_NARROW = {
    torch.int8: "tl.int8",
    torch.uint8: "tl.uint8",
    torch.int16: "tl.int16",
    torch.uint16: "tl.uint16",
    torch.uint32: "tl.uint32",
}
_TYPES = _NARROW | {
    torch.bool: "tl.uint8",  # in memory
    torch.int32: "tl.int32",
    torch.int64: "tl.int64",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.bfloat16",
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
}

_OF_BOOLEANS = {"bitwise_and": "{} & {}", "bitwise_or": "{} | {}", "bitwise_xor": "{} ^ {}", "bitwise_not": "{} == 0"}
_OF_NUMBERS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "neg": "{} * -1",  # Triton's minus subtracts from 0, and so never gives -0
    "abs": "tl.abs({})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "minimum": "minimum({}, {})",
    "maximum": "maximum({}, {})",
}
_OF_INTEGERS = _OF_BOOLEANS | _OF_NUMBERS
_OF_INTEGERS |= {
    "bitwise_not": "{} ^ -1",
    "bitwise_left_shift": "shift_left({}, {})",
    "bitwise_right_shift": "shift_right({}, {})",
    "trunc_divide": "divide({}, {}, False)[0]",
    "fmod": "divide({}, {}, False)[1]",
    "floor_divide": "divide({}, {}, True)[0]",
    "remainder": "divide({}, {}, True)[1]",
    "pow": "power({}, {}, {bits})",
    "within": "within({}, {})",
}
_UNARY = (
    "floor", "ceil", "trunc", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh",
    "erf", "erfc", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh",
)  # fmt: skip
_OF_FLOATS = _OF_NUMBERS | {name: f"library.{name}({{}})" for name in _UNARY}
_OF_FLOATS |= {name: f"library.{name}({{}}, {{}})" for name in ("atan2", "copysign", "fmod", "pow")}
_OF_FLOATS |= {
    "fma": "tl.fma({}, {}, {})",
    "div": "library.div_rn({}, {})",
    "sqrt": "library.sqrt_rn({})",
    "rsqrt": "library.rcp_rn(library.sqrt_rn({}))",
    "round": "library.rint({})",
    "remainder": "with_sign_of(library.fmod({0}, {1}), {1})",
}
# For float32. They err by a few of its last bits, which products in 16 bits hide.
_APPROXIMATE = {
    "div": "{} / {}",
    "sqrt": "tl.sqrt({})",
    "rsqrt": "tl.rsqrt({})",
    "exp": "tl.exp({})",
    "exp2": "tl.exp2({})",
    "log": "library.fast_logf({})",
    "log2": "library.fast_log2f({})",
    "tanh": "tanh({}, c)",
}
_OF_ANY_DTYPE = ARGUMENTS | {"input", "constant", "load", "cast", "round_to", "where"}


def has_code(node: Node) -> bool:
    if node.dtype not in _TYPES or (node.op in ("load", "round_to") and node.value not in _TYPES):
        return False
    return node.op in _OF_ANY_DTYPE or node.op in _table(node)


def held_in(node: Node) -> str:
    """Of a number."""
    if node.dtype.is_floating_point:
        return _TYPES[node.dtype]
    return "tl.int32" if node.fits_32_bits else "tl.int64"


def code(node: Node, names: Sequence[str], is_precise: bool) -> str:
    """From the names of its arguments. Not for an input, or for what a launch gives."""
    if node.op == "constant":
        return _constant(node)
    if node.op == "load":
        value = f"read({names[0]}, {_TYPES[node.value]})"
        return _converted(f"widen({value})" if node.value != node.dtype else value, node)
    if node.op == "round_to":
        return f"widen(narrow({names[0]}, {_TYPES[node.value]}))"
    if node.op == "cast":
        return _converted(names[0], node)
    template = "tl.where({}, {}, {})" if node.op == "where" else _table(node)[node.op]
    if not is_precise and node.dtype is torch.float32:
        template = _APPROXIMATE.get(node.op, template)
    if node.args[-1].bounds is not None:
        return _of_integers(node, names, template)
    text = template.format(*names)
    return f"truth({text})" if node.op in COMPARISONS else text


def _table(node: Node) -> dict[str, str]:
    dtype = node.args[-1].dtype
    return _OF_BOOLEANS if dtype is torch.bool else _OF_FLOATS if dtype.is_floating_point else _OF_INTEGERS


def _of_integers(node: Node, names: Sequence[str], template: str) -> str:
    """In 64 bits if the result or any operand needs them."""
    is_wide = any(x.bounds and not x.fits_32_bits for x in (node, *node.args))
    operands = [f"{y}.to(tl.int64)" if is_wide and x.fits_32_bits else y for x, y in zip(node.args, names, strict=True)]
    _, largest = node.args[-1].bounds or (0, 0)
    text = template.format(*operands, bits=max(largest, 1).bit_length())
    return _converted(f"({text})", node) if node.dtype in _NARROW or (is_wide and node.fits_32_bits) else text


def _converted(value: str, node: Node) -> str:
    if node.dtype is torch.bool:
        return f"truth({value} != 0)"
    text = f"{value}.to({held_in(node)})"
    return f"{text}.to({_NARROW[node.dtype]}).to({held_in(node)})" if node.dtype in _NARROW else text


def _constant(node: Node) -> str:
    if node.dtype is torch.bool:
        return f"tl.full((), {int(node.value)}, tl.int32) != 0"
    if not node.dtype.is_floating_point:
        return f"tl.full((), {int(node.value)}, {held_in(node)})"
    if math.isfinite(node.value) and node.value != 0:
        return f"tl.full((), {float(node.value)!r}, {held_in(node)})"
    # The others have no literal, or lose their sign as one.
    real, whole = ("f", "i") if node.dtype is torch.float32 else ("d", "q")
    (bits,) = struct.unpack(whole, struct.pack(real, node.value))
    return f"tl.full((), {bits}, tl.int{8 * node.dtype.itemsize}).to({held_in(node)}, bitcast=True)"
