"""The graph's nodes, and what is known of each: what it varies with, and the range of an integer.

op                          value                            args
constant                    the number
input                       a name in `INPUTS`
address, sum, size, stride  a tensor's number, and its axis   (see tensors.py)
copy_mask, copy_stride
load                        the dtype in memory              an address in bytes
within                                                       an index and the last valid one: clamps it, whatever it is
cast                                                         one value
round_to                    a dtype of 16 bits               a float32, which it stays
where                                                        a boolean, and two values
lt, le, eq, ne                                               two values of one dtype
the others                                                   of the node's own dtype. They mean what PyTorch's do
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from undivided.core.checks import MAX_POSITION

# What a node may vary with, within a sequence. A function of j - p alone varies with the distance, and not with either.
SCORE, HEAD, QUERY, KEY, DISTANCE = "score", "head", "query", "key", "distance"
POSITIONS = frozenset({QUERY, KEY, DISTANCE})
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
ARGUMENTS = frozenset({"address", "sum", "size", "stride", "copy_mask", "copy_stride"})
LONGEST_AXIS = MAX_POSITION

Bounds = tuple[int, int]

# The score is `product * gain`. `worker` is any number that differs between the CTAs that run at one time.
INPUTS: dict[str, tuple[torch.dtype, frozenset[str], Bounds | None]] = {
    "product": (torch.float32, frozenset({SCORE}), None),
    "gain": (torch.float32, frozenset(), None),
    "b": (torch.int64, frozenset(), (0, 2 * MAX_POSITION)),
    "h": (torch.int64, frozenset({HEAD}), (0, 2 * MAX_POSITION)),
    "p": (torch.int64, frozenset({QUERY}), (-MAX_POSITION, 2 * MAX_POSITION)),
    "j": (torch.int64, frozenset({KEY}), (-1, MAX_POSITION)),  # a tree's node may have a depth of -1
    "worker": (torch.int64, frozenset(), (0, 2**31 - 1)),
}
_JUMPS = COMPARISONS | {"floor", "ceil", "trunc", "round", "fmod", "remainder"}


@dataclass(frozen=True, eq=False)
class Node:
    """Equal nodes of a graph are one object, and `number` puts each after its arguments."""

    number: int
    op: str
    args: tuple["Node", ...]
    dtype: torch.dtype  # never a float of 16 bits
    value: Any
    varies: frozenset[str]
    # Of an integer. They hold for valid positions and visible pairs, so only `within` makes an index safe.
    bounds: Bounds | None
    steps: tuple[int, int] | None  # of an integer that is linear in p and j: what one more of each adds

    @property
    def level(self) -> str:
        """For what it has to be worked out: each HEAD, QUERY, KEY or DISTANCE, or else each SCORE."""
        varies = self.varies - {HEAD}
        return HEAD if not varies else next(iter(varies)) if len(varies) == 1 else SCORE

    @property
    def fits_32_bits(self) -> bool:
        return self.bounds is not None and _lies_in(self.bounds, torch.int32)

    def is_constant(self, number: float) -> bool:
        return self.op == "constant" and self.value == number


def needed(outputs: Iterable[Node], given: Iterable[Node] = ()) -> list[Node]:
    """What it takes to work out some nodes from others, in order."""
    found, known, waiting = set(), set(given), list(outputs)
    while waiting:
        if (node := waiting.pop()) not in found and node not in known:
            found.add(node)
            waiting += node.args
    return sorted(found, key=lambda node: node.number)


def must_be_exact(result: Node) -> set[Node]:
    """Floats that decide an integer or a choice, as the logarithm of T5's buckets does: the last bit may tip those.

    What follows from the score has no exact value to keep.
    """
    jumps = (x for x in needed([result]) if x.op in _JUMPS or (x.op == "cast" and not x.dtype.is_floating_point))
    return {x for x in needed(x for x in jumps if SCORE not in x.varies) if x.dtype.is_floating_point}


class Graph:
    """Makes nodes, and simplifies them as it goes."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def input(self, name: str) -> Node:
        return self._node("input", (), INPUTS[name][0], name)

    def argument(self, op: str, *which: int) -> Node:
        return self._node(op, (), torch.int64, which)

    def constant(self, number: Any, dtype: torch.dtype = torch.int64) -> Node:
        exact = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu")
        return self._node("constant", (), dtype, exact.to(dtype).item())

    def load(self, address: Node, stored: torch.dtype) -> Node:
        return self._node("load", (address,), widened(stored), stored)

    def round_to(self, x: Node, dtype: torch.dtype) -> Node:
        return self._node("round_to", (self.cast(x, torch.float32),), torch.float32, dtype)

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        if x.dtype == dtype:
            return x
        return self.constant(x.value, dtype) if x.op == "constant" else self._node("cast", (x,), dtype)

    def where(self, condition: Node, chosen: Node, other: Node) -> Node:
        if condition.op == "constant" or chosen is other:
            return chosen if condition.value else other
        return self._node("where", (condition, chosen, other), chosen.dtype)

    def apply(self, op: str, *args: Node) -> Node:
        """For operands of one dtype."""
        dtype = torch.bool if op in COMPARISONS else args[0].dtype
        if op in ("add", "mul", "minimum", "maximum") and len(args[0].varies) < len(args[1].varies):
            args = args[::-1]
        simpler = self._simplified(op, *args) if len(args) == 2 else None
        return simpler or self._node(op, args, dtype)

    def _simplified(self, op: str, x: Node, y: Node) -> Node | None:
        if op in ("add", "mul") and x.op == y.op == "constant":
            return self.constant(x.value + y.value if op == "add" else x.value * y.value, x.dtype)
        if (op in ("add", "sub") and y.is_constant(0)) or (op in ("mul", "div") and y.is_constant(1)):
            return x
        if (op == "add" and x.is_constant(0)) or (op == "mul" and x.is_constant(1)):
            return y
        if x.bounds and y.bounds and op == "lt" and x.bounds[0] >= y.bounds[1]:
            return self.constant(False, torch.bool)
        if x.bounds and y.bounds and op == "maximum" and x.bounds[0] >= y.bounds[1]:
            return x
        return self._for_scores(op, x, y) if x.dtype == torch.float32 and SCORE in x.varies | y.varies else None

    def _for_scores(self, op: str, x: Node, y: Node) -> Node | None:
        """Saves instructions. A compiler must not fuse by itself, or two kernels might round a score differently."""
        if op == "div" and y.level != SCORE:
            one = self.constant(1.0, y.dtype)
            is_known = y.op == "constant" and y.value != 0
            return self.apply("mul", x, self.constant(1 / y.value, y.dtype) if is_known else self.apply("div", one, y))
        if op == "mul" and x.op == "mul" and y.level == HEAD == x.args[1].level:
            return self.apply("mul", x.args[0], self.apply("mul", x.args[1], y))
        if op in ("add", "sub") and x.op == "mul" and x.level == SCORE:
            return self._node("fma", (*x.args, y if op == "add" else self.apply("neg", y)), x.dtype)
        if op in ("add", "sub") and y.op == "mul" and y.level == SCORE:
            return self._node(
                "fma", (y.args[0], y.args[1] if op == "add" else self.apply("neg", y.args[1]), x), x.dtype
            )
        return None

    def _node(self, op: str, args: tuple[Node, ...], dtype: torch.dtype, value: Any = None) -> Node:
        key = op, args, dtype, repr(value)  # in which NaN is itself, and the two zeros differ
        if key in self._nodes:
            return self._nodes[key]
        varies = INPUTS[value][1] if op == "input" else frozenset().union(*(x.varies for x in args))
        bounds = steps = None
        if dtype != torch.bool and not dtype.is_floating_point:
            bounds = _bounds(op, args, value)
            wraps = bounds is None or not _lies_in(bounds, dtype)
            bounds = (torch.iinfo(dtype).min, torch.iinfo(dtype).max) if wraps else bounds
            steps = None if wraps and dtype != torch.int64 else _steps(op, args, value)
            if varies.isdisjoint(POSITIONS | {SCORE}):
                steps = 0, 0
            elif steps and steps[0] == -steps[1]:
                varies = varies - POSITIONS | {DISTANCE}
        elif op in COMPARISONS and (apart := _steps("sub", args, None)) and apart[0] == -apart[1] != 0:
            varies = varies - POSITIONS | {DISTANCE}
        self._nodes[key] = node = Node(len(self._nodes), op, args, dtype, value, varies, bounds, steps)
        return node


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _lies_in(bounds: Bounds, dtype: torch.dtype) -> bool:
    return torch.iinfo(dtype).min <= bounds[0] and bounds[1] <= torch.iinfo(dtype).max


def _bounds(op: str, args: tuple[Node, ...], value: Any) -> Bounds | None:
    """Before the result wraps around. None where nothing is known."""
    if not args:
        known = {"constant": (value, value), "size": (1, LONGEST_AXIS)}
        return INPUTS[value][2] if op == "input" else known.get(op)
    ranges = [(0, 1) if x.dtype == torch.bool else x.bounds for x in args]
    if op == "load" or None in ranges:
        return None
    (low, high), (other_low, other_high) = (x or (0, 0) for x in (ranges[op == "where"], ranges[-1]))
    largest, products = max(-low, high), [x * y for x in (low, high) for y in (other_low, other_high)]
    rules = {
        "cast": (low, high),
        "neg": (-high, -low),
        "abs": (0, largest),
        "add": (low + other_low, high + other_high),
        "sub": (low - other_high, high - other_low),
        "mul": (min(products), max(products)),
        "minimum": (min(low, other_low), min(high, other_high)),
        "maximum": (max(low, other_low), max(high, other_high)),
        "where": (min(low, other_low), max(high, other_high)),
        "within": (0, other_high),
        "floor_divide": (-largest, largest),
        "trunc_divide": (-largest, largest),
        "fmod": (-largest, largest),
        "remainder": (min(other_low, 0), max(other_high, 0)),
        "bitwise_right_shift": (min(low, 0), max(high, 0)),
    }
    if other_low > 0:
        rules["floor_divide"] = min(low // other_low, low // other_high), max(high // other_low, high // other_high)
    if other_low >= 0:
        rules["bitwise_and"] = 0, other_high
    return rules.get(op)


def _steps(op: str, args: tuple[Node, ...], value: Any) -> tuple[int, int] | None:
    if op == "input":
        return {"p": (1, 0), "j": (0, 1)}.get(value)
    factors = {"cast": (1,), "neg": (-1,), "add": (1, 1), "sub": (1, -1)}.get(op)
    if op == "mul" and args[1].op == "constant":
        factors = args[1].value, 0
    steps = [x.steps for x in args if x.steps]
    if factors is None or len(steps) < len(args):
        return None
    of_p, of_j = (sum(map(math.prod, zip(factors, own, strict=True))) for own in zip(*steps, strict=True))
    return of_p, of_j
