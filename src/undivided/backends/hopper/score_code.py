"""Writes a user's score function, and its derivatives, as the struct `ScoreCode` of kernels/scores/.

Only numbers, and the names in this file, reach the text.
"""

import functools
import struct
from collections.abc import Iterable
from typing import NamedTuple

import torch

from undivided.backends.common.expressions import nodes
from undivided.backends.common.expressions.lowering import Expression, lower
from undivided.backends.common.expressions.nodes import DISTANCE, HEAD, KEY, QUERY, SCORE, Graph, Node
from undivided.core.spec import ScoreFunction

_LEVELS = {HEAD: "HEAD", QUERY: "QUERY", KEY: "KEY", DISTANCE: "DISTANCE", SCORE: "EACH_SCORE"}
_HOISTED = HEAD, QUERY, KEY, DISTANCE
_NARROW = {torch.int8: "signed char", torch.uint8: "unsigned char", torch.int16: "short"}
_IN_MEMORY = _NARROW | {
    torch.bool: "unsigned char",
    torch.int32: "int",
    torch.int64: "i64",
    torch.float32: "float",
    torch.float64: "double",
}
_SHORT_FLOATS = {torch.bfloat16: "bf16", torch.float16: "f16"}

_COMPARISONS = {"lt": "{0} < {1}", "le": "{0} <= {1}", "eq": "{0} == {1}", "ne": "{0} != {1}"}
_BITS = {"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}"}
_BOOLEANS = _BITS | {"bitwise_not": "!{0}"}
_INTEGERS = _BITS | {
    "add": "wrapping_add({0}, {1})",
    "sub": "wrapping_sub({0}, {1})",
    "mul": "wrapping_mul({0}, {1})",
    "neg": "wrapping_sub<decltype({0})>(0, {0})",
    "abs": "wrapping_abs({0})",
    "minimum": "min({0}, {1})",
    "maximum": "max({0}, {1})",
    "within": "max(min({0}, {1}), decltype({0})(0))",
    "trunc_divide": "{quotient}",
    "floor_divide": "{quotient} - has_other_sign({rest}, {1})",
    "fmod": "{rest}",
    "remainder": "with_sign_of({rest}, {1})",
    "pow": "integer_power({0}, {1})",
    "bitwise_not": "~{0}",
    "bitwise_left_shift": "shift_left({0}, {1})",
    "bitwise_right_shift": "shift_right({0}, {1})",
}
# CUDA's precise functions, by their numbers of arguments. Fast math replaces some of their usual names.
_LIBDEVICE = dict.fromkeys((
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "rsqrt", "tanh", "erf", "erfc", "asin", "acos", "atan",
    "sinh", "cosh", "asinh", "acosh", "atanh",
), 1) | dict.fromkeys(("pow", "atan2", "fmod", "copysign"), 2)  # fmt: skip
_ANY_FLOATS = {
    "neg": "-{0}",
    "abs": "fabs({0})",
    "round": "rint({0})",
    **{op: f"{op}({{0}})" for op in ("floor", "ceil", "trunc")},
    "minimum": "minimum({0}, {1})",
    "maximum": "maximum({0}, {1})",
    "remainder": "with_sign_of(fmod({0}, {1}), {1})",
}


def _from_libdevice(suffix: str) -> dict[str, str]:
    return {op: f"__nv_{op}{suffix}({', '.join(['{0}', '{1}'][:count])})" for op, count in _LIBDEVICE.items()}


# An operation that names its rounding is never fused with another.
_DOUBLES = (
    _ANY_FLOATS
    | _from_libdevice("")
    | {op: f"__d{op}_rn({{0}}, {{1}})" for op in ("add", "sub", "mul", "div")}
    | {op: f"{op}({{0}})" for op in ("sqrt", "sin", "cos", "tan")}
)
_EXACT_FLOATS = (
    _ANY_FLOATS
    | _from_libdevice("f")
    | {op: f"__f{op}_rn({{0}}, {{1}})" for op in ("add", "sub", "mul")}
    | {op: f"__{op}f(within_a_turn({{0}}))" for op in ("sin", "cos", "tan")}
    | {"fma": "fmaf({0}, {1}, {2})", "div": "divide_exactly({0}, {1})", "sqrt": "sqrt_exactly({0})"}
)
_FAST_FLOATS = _EXACT_FLOATS | {
    "div": "__fmul_rn({0}, reciprocal_approx({1}))",
    "exp": "exp2_approx({0} * LOG2_E)",
    "exp2": "exp2_approx({0})",
    "log": "__fmul_rn(__log2f({0}), LN_2)",
    "log2": "__log2f({0})",
    "log1p": "log1p_approx({0})",
    "expm1": "expm1_approx({0})",
    "pow": "power_approx({0}, {1})",
    "sqrt": "sqrtf({0})",
    "tanh": "tanh_approx({0})",
}
_OWN = nodes.ARGUMENTS | {"constant", "input", "load", "cast", "round_to", "where", *_COMPARISONS}


class Code(NamedTuple):
    text: str
    words: dict[str, int]  # that are worked out apart, for each level but that of the score
    arguments: list[Node]
    derivatives_read_score: bool
    has_constant_slope: bool
    has_gradients: bool
    instructions: int  # about so many for each score


def has_code(node: Node) -> bool:
    return node.op in _OWN or node.op in _table(node, False)


@functools.lru_cache(1024)
def code(function: ScoreFunction | None, with_derivatives: bool) -> Code:
    """Without a function, that of the identity, which the kernels compile and never run."""
    return _Writer(lower(function, with_derivatives) if function else Expression(Graph().input("product"))).code()


class _Writer:
    def __init__(self, expression: Expression) -> None:
        self._expression, self._arguments = expression, expression.arguments()
        self._exact = nodes.must_be_exact(expression.result)
        self._sums_by_score = [x.address for x in expression.gradients if x.address.level == SCORE]
        outputs = [expression.result, *expression.derivatives, *self._sums_by_score]
        operands = {x for node in nodes.needed(outputs) if node.level == SCORE for x in node.args}
        self._words = dict.fromkeys(_HOISTED, 0)
        self._places: dict[Node, int] = {}  # among the words of its level
        for node in sorted(filter(_is_worth_hoisting, operands.union(outputs)), key=lambda node: node.number):
            self._places[node] = self._words[node.level]
            self._words[node.level] += 2 if _type(node) in ("i64", "double") else 1

    def code(self) -> Code:
        expression, gradients = self._expression, self._expression.gradients
        slope = expression.slope or expression.result  # which is never asked for then
        hoisted = [(f"LEVEL == {_LEVELS[level]}", self._hoisting(level)) for level in _HOISTED]
        terms = [(f"LOAD == {n}", self._chained(x.partial)) for n, x in enumerate(gradients)]
        sums = [
            (x.address.level == SCORE, (f"LOAD == {n}", self._returning(x.address, "reinterpret_cast<float*>({})")))
            for n, x in enumerate(gradients)
        ]
        sum_levels = "".join(f"load == {n} ? {_LEVELS[x.address.level]} : " for n, x in enumerate(gradients))
        words = "".join(f"LEVEL == {_LEVELS[level]} ? {count} : " for level, count in self._words.items())
        text = f"""#pragma once
{_declarations()}
struct ScoreCode {{
  static constexpr int LOADS = {len(gradients)};  // that get a gradient
  static DEVICE constexpr Level sum_level(int load) {{ return {sum_levels}HEAD; }}

  template <Level LEVEL> using Hoisted = Words<({words}0)>;
  struct Operands {{
    Pair at;
    float product;
    Hoisted<HEAD> head;
    Hoisted<QUERY> query;
    Hoisted<KEY> key;
    Hoisted<DISTANCE> distance;
  }};

  template <Level LEVEL> static DEVICE Hoisted<LEVEL> hoisted(const Pair& at) {{
    Hoisted<LEVEL> values = {{}};{_cases(hoisted)}
    return values;
  }}
  static DEVICE float result(const Operands& in) {{ {self._returning(expression.result, "{}", True)} }}
  static DEVICE float slope(const Operands& in) {{ {self._returning(slope, "{}", True)} }}
  static DEVICE float of_input(const Operands& in, float gradient) {{ {self._chained(slope)} }}
  template <int LOAD> static DEVICE float term(const Operands& in, float gradient) {{{_cases(terms)}
  }}
  template <int LOAD> static DEVICE float* sum(const Pair& at) {{{_cases(x for each, x in sums if not each)}
  }}
  template <int LOAD> static DEVICE float* sum_of_score(const Operands& in) {{{_cases(x for each, x in sums if each)}
  }}
}};
"""
        instructions = sum(_instructions(node) for node in expression.nodes() if node.level == SCORE)
        facts = expression.derivatives_read_score, slope.op == "constant", bool(gradients), instructions
        return Code(text, self._words, self._arguments, *facts)

    def _hoisting(self, level: str) -> str:
        own = [node for node in self._places if node.level == level]
        stores = (f"values.set({self._places[x]}, {_in_words(x)}(v{x.number}));" for x in own)
        return " ".join([*self._lines(own, False), *stores])

    def _chained(self, derivative: Node) -> str:
        if derivative.is_constant(1):
            return "return gradient;"
        is_finite = derivative.op == "constant" and abs(derivative.value) < torch.inf
        return self._returning(derivative, "gradient * {}" if is_finite else "chained(gradient, {})", True)

    def _returning(self, node: Node, form: str, has_operands: bool = False) -> str:
        lines = self._lines([node], has_operands or node.level == SCORE)
        return " ".join([*lines, f"return {form.format(f'v{node.number}')};"])

    def _lines(self, outputs: list[Node], has_operands: bool) -> list[str]:
        """From an `Operands` named `in`, or from a `Pair` named `at` alone."""
        places = self._places if has_operands else {}
        steps = nodes.needed(outputs, places)
        read = sorted(places.keys() & {*outputs, *(x for node in steps for x in node.args)}, key=lambda x: x.number)
        values = [(x, f"in.{x.level}.get<{_in_words(x)}>({places[x]})") for x in read]
        values += [(x, self._value(x, "in.at" if has_operands else "at")) for x in steps]
        return [f"{_type(x)} v{x.number} = {value};" for x, value in values]

    def _value(self, node: Node, pair: str) -> str:
        op, names = node.op, [f"v{x.number}" for x in node.args]
        if op == "constant":
            return _literal(node)
        if op == "input":
            return {"product": "in.product", "worker": "blockIdx.x"}.get(node.value, f"{pair}.{node.value}")
        if op in nodes.ARGUMENTS:
            return f"{pair}.arguments[{self._arguments.index(node)}]"
        if op == "load" and node.value in _SHORT_FLOATS:
            return f"widen_{_SHORT_FLOATS[node.value]}(load_at<Element>({names[0]}))"
        if op == "load":
            return f"load_at<{_IN_MEMORY[node.value]}>({names[0]})"
        if op == "round_to":
            return f"round_to_{_SHORT_FLOATS[node.value]}({names[0]})"
        if op in _COMPARISONS or op == "where":
            return _COMPARISONS.get(op, "{0} ? {1} : {2}").format(*names)
        if node.bounds and op != "cast":
            widest = "int" if all(x.fits_32_bits for x in (node, *node.args)) else "i64"
            names = [f"{widest}({name})" for name in names]
        x, y = names[0], names[-1]
        quotient = f"{x} / {y}" if node.args[-1].op == "constant" else f"quotient({x}, {y})"  # the first multiplies
        form = "{0}" if op == "cast" else _table(node, node in self._exact)[op]
        value = form.format(*names, quotient=quotient, rest=f"wrapping_sub({x}, wrapping_mul({quotient}, {y}))")
        return f"static_cast<{_NARROW[node.dtype]}>(i64({value}))" if node.dtype in _NARROW else value


def _is_worth_hoisting(node: Node) -> bool:
    """One operation costs no more than reading its result would."""
    steps = nodes.needed([node])
    is_dear = any(x.op == "load" for x in steps) or sum(bool(x.args) and x.level != HEAD for x in steps) > 1
    return is_dear and node.level != SCORE


def _instructions(node: Node) -> int:
    if node.op in ("trunc_divide", "floor_divide", "fmod", "remainder"):
        return (5 if node.args[1].op == "constant" else 25) * (1 if node.args[0].fits_32_bits else 3)
    return 8 if node.op in ("pow", "log1p", "expm1") else 25 if "__nv_" in _table(node, False).get(node.op, "") else 1


def _table(node: Node, is_exact: bool) -> dict[str, str]:
    floats = _EXACT_FLOATS if is_exact else _FAST_FLOATS
    return {torch.bool: _BOOLEANS, torch.float32: floats, torch.float64: _DOUBLES}.get(node.dtype, _INTEGERS)


def _type(node: Node) -> str:
    others = {torch.bool: "bool", torch.float32: "float", torch.float64: "double"}
    return others.get(node.dtype, "int" if node.fits_32_bits else "i64")


def _in_words(node: Node) -> str:
    return "int" if node.dtype == torch.bool else _type(node)


def _literal(node: Node) -> str:
    if node.dtype == torch.float32:
        return "__uint_as_float({:#x}u)".format(*struct.unpack("I", struct.pack("f", node.value)))
    if node.dtype == torch.float64:
        return "__longlong_as_double({:#x}ull)".format(*struct.unpack("Q", struct.pack("d", node.value)))
    return f"i64({int(node.value) % 2**64:#x}ull)"


def _cases(cases: Iterable[tuple[str, str]]) -> str:
    return "".join(f"\n    if constexpr ({condition}) {{ {body} }}" for condition, body in cases)


@functools.cache
def _declarations() -> str:
    return "\n".join(
        f'extern "C" __device__ {kind} __nv_{op}{suffix}({", ".join([kind] * count)});'
        for op, count in _LIBDEVICE.items()
        for kind, suffix in (("float", "f"), ("double", ""))
    )
