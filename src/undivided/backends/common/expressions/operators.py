"""Records ATen's pointwise operators as nodes, as they run on tensors of one element that stand in for those.

An operator without a rule here is decomposed by PyTorch, or else becomes a node of its own name.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from undivided.backends.common.expressions.nodes import Graph, Node, widened
from undivided.core import programs, torch_internals

_PRIMITIVES = frozenset({
    "mul", "neg", "abs", "minimum", "maximum", "fmod", "remainder", "floor", "ceil", "trunc", "exp", "exp2", "expm1",
    "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "sin", "cos", "tan", "tanh", "erf", "erfc", "asin", "acos",
    "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh", "copysign", "bitwise_and", "bitwise_or", "bitwise_xor",
    "bitwise_not", "bitwise_left_shift", "bitwise_right_shift",
})  # fmt: skip
_OTHER_NAMES = {
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "__xor__": "bitwise_xor",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "clamp_min": "maximum",
    "clamp_max": "minimum",
}
_ON_BOOLEANS = {"add": "bitwise_or", "maximum": "bitwise_or", "mul": "bitwise_and", "minimum": "bitwise_and"}
_COMPARISONS = {"lt": "lt", "le": "le", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}
# With one element, a change of shape changes nothing.
_COPIES = frozenset({
    "_to_copy", "clone", "detach", "alias", "expand", "view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "sum",
    "convert_element_type", "broadcast_in_dim", "view_of", "_conj_physical", "conj_physical",
})  # fmt: skip
_MOST_FACTORS = 8  # of a power that is multiplied out


class Recorder:
    """A stand-in is known by its memory, which its views and autograd's saved copies share. Any other is a constant."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes: dict[int, tuple[Node, Tensor]] = {}  # it keeps the tensor, so that no other gets its memory

    def recording(self) -> torch_internals.dispatching_to:
        return torch_internals.dispatching_to(self._record)

    def bind(self, stand_in: Tensor, node: Node) -> Tensor:
        self._nodes[stand_in.data_ptr()] = node, stand_in
        return stand_in

    def node(self, x: Any, dtype: torch.dtype | None = None) -> Node:
        """Of a tensor or a number, in some dtype or in its own."""
        dtype = widened(dtype or x.dtype)
        if self._is_known(x):
            return self._graph.cast(self._nodes[x.data_ptr()][0], dtype)
        return self._graph.constant(x.item() if isinstance(x, Tensor) else x, dtype)

    def _is_known(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.data_ptr() in self._nodes

    def _record(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, _, overload = operator.__name__.partition(".")
        makes_a_constant = name.endswith("_like") or name.startswith("new_") or name == "fill"
        if makes_a_constant or not any(map(self._is_known, torch_internals.leaves((args, kwargs)))):
            return operator(*args, **kwargs)
        if name.endswith("_") and not name.endswith("__"):
            pure = programs.operator_named(f"{name[:-1]}.{overload}")
            result = args[1] if name in ("copy_", "fill_") else self._record(pure, args, kwargs)
            return self.bind(args[0], self.node(result, args[0].dtype))
        name = _OTHER_NAMES.get(name, name)
        if (rule := self._rule(name, overload)) is None:
            with self.recording():
                if (decomposed := torch_internals.decomposed(operator, args, kwargs)) is not NotImplemented:
                    return decomposed
        if not isinstance(result := operator(*args, **kwargs), Tensor):
            raise NotImplementedError(name)
        return self.bind(result, (rule or functools.partial(self._primitive, name))(result.dtype, *args, **kwargs))

    def _rule(self, name: str, overload: str) -> Callable[..., Node] | None:
        """A function of the result's dtype and of the operator's arguments."""
        if name in _PRIMITIVES:
            return functools.partial(self._primitive, name)
        if name in _COMPARISONS:
            return functools.partial(self._compare, name)
        if name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
            return functools.partial(self._primitive, name.replace("logical", "bitwise"))
        if name in _COPIES:
            return lambda dtype, x, /, *_, **__: self.node(x, dtype)
        rules: dict[str, Callable[..., Node]] = {
            "add": functools.partial(self._add, "add"),
            "sub": functools.partial(self._add, "sub"),
            "rsub": lambda dtype, x, y, alpha=1: self._add("sub", dtype, y, x, alpha),
            "div": self._divide,
            "floor_divide": functools.partial(self._divide, rounding_mode="floor"),
            "reciprocal": lambda dtype, x: self._divide(dtype, 1, x),
            "pow": self._power,
            "clamp": self._clamp,
            "where": self._where,
            "masked_fill": lambda dtype, x, mask, value: self._where(dtype, mask, value, x),
            "sign": self._sign,
            "sgn": self._sign,
            "isnan": lambda dtype, x: self._compare("ne", dtype, x, x),
            "signbit": lambda dtype, x: self._graph.apply(
                "lt", self._primitive("copysign", torch.float32, 1, x), self.node(0, torch.float32)
            ),
        }
        return functools.partial(self._primitive, name) if (name, overload) == ("round", "default") else rules.get(name)

    def _primitive(self, name: str, dtype: torch.dtype, *operands: Any, **others: Any) -> Node:
        if others or not all(isinstance(x, (Tensor, int, float)) for x in operands):
            raise NotImplementedError(name)
        nodes = [self.node(x, dtype) for x in operands]
        if name in ("floor", "ceil", "trunc", "round") and not dtype.is_floating_point:
            return nodes[0]
        return self._graph.apply(_ON_BOOLEANS.get(name, name) if dtype == torch.bool else name, *nodes)

    def _compare(self, name: str, _: torch.dtype, x: Any, y: Any) -> Node:
        dtype = torch.result_type(x, y)
        nodes = [self.node(operand, torch.int32 if dtype == torch.bool else dtype) for operand in (x, y)]
        return self._graph.apply(_COMPARISONS[name], *(nodes[::-1] if name in ("gt", "ge") else nodes))

    def _add(self, name: str, dtype: torch.dtype, x: Any, y: Any, alpha: Any = 1) -> Node:
        if alpha == 1:
            return self._primitive(name, dtype, x, y)
        return self._graph.apply(name, self.node(x, dtype), self._primitive("mul", dtype, y, alpha))

    def _divide(self, dtype: torch.dtype, x: Any, y: Any, rounding_mode: str | None = None) -> Node:
        graph, (top, bottom) = self._graph, (self.node(operand, dtype) for operand in (x, y))
        if not dtype.is_floating_point:
            return graph.apply("floor_divide" if rounding_mode == "floor" else "trunc_divide", top, bottom)
        if rounding_mode == "floor":  # a quotient may round up to a whole number, which the remainder gives away
            whole = graph.apply("sub", top, graph.apply("remainder", top, bottom))
            return graph.apply("round", graph.apply("div", whole, bottom))
        quotient = graph.apply("div", top, bottom)
        return graph.apply("trunc", quotient) if rounding_mode else quotient

    def _power(self, dtype: torch.dtype, x: Any, y: Any) -> Node:
        graph, base, exponent = self._graph, self.node(x, dtype), self.node(y, dtype)
        one, times = graph.constant(1, base.dtype), exponent.value if exponent.op == "constant" else torch.inf
        if abs(times) == 0.5:
            return graph.apply("sqrt" if times > 0 else "rsqrt", base)
        if base.is_constant(2) and dtype.is_floating_point:
            return graph.apply("exp2", exponent)
        if not (abs(times) <= _MOST_FACTORS and times == int(times) and (times >= 0 or dtype.is_floating_point)):
            return graph.apply("pow", base, exponent)
        product = functools.reduce(functools.partial(graph.apply, "mul"), [base] * abs(int(times)), one)
        return product if times >= 0 else graph.apply("div", one, product)

    def _clamp(self, dtype: torch.dtype, x: Any, min: Any = None, max: Any = None) -> Node:
        node = self.node(x, dtype)
        for op, bound in (("maximum", min), ("minimum", max)):
            node = node if bound is None else self._graph.apply(op, node, self.node(bound, dtype))
        return node

    def _where(self, dtype: torch.dtype, condition: Any, chosen: Any, other: Any) -> Node:
        return self._graph.where(self.node(condition, torch.bool), self.node(chosen, dtype), self.node(other, dtype))

    def _sign(self, dtype: torch.dtype, x: Any) -> Node:
        if dtype == torch.bool:
            return self.node(x)
        above, below = (self._graph.cast(self._compare(name, dtype, x, 0), dtype) for name in ("gt", "lt"))
        return self._graph.apply("sub", above, below)
