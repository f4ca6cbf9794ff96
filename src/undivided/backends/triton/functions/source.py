"""Writes an expression as Triton functions. Only our own names and numbers reach the text.

    result(x, c)                         the new scores
    pull_back(x, d, counts, c)           the gradient of the old ones, from that of the new
    learn(x, d, counts, corner, c)       adds to the gradients of the tensors, in a pass by queries

`x` is a block's `Inputs`, and `counts` says which of its pairs may reach a gradient. A value has only the axes that it
varies with. Each function works out all that it needs: the compiler merges what they share, and moves out of a loop
what does not change in it.
"""

from collections.abc import Iterator

from undivided.backends.common.expressions.lowering import Expression
from undivided.backends.common.expressions.nodes import DISTANCE, HEAD, KEY, QUERY, SCORE, Node, must_be_exact, needed
from undivided.backends.triton.functions import operations

# For each level of an address, what is added there.
_TOTALS = {
    HEAD: "tl.sum(tl.sum(terms, 1), 0)",
    QUERY: "tl.sum(terms, 1)[:, None]",
    KEY: "tl.sum(terms, 0)[None, :]",
    SCORE: "terms",
}
_INPUTS = {name: f"x.{name}" for name in ("product", "gain", "b", "h", "p", "j")} | {"worker": "tl.program_id(0)"}


def of(expression: Expression, is_precise: bool) -> str:
    writer = _Writer(expression, is_precise)
    functions = {"result(x, c)": writer.result()}
    if expression.slope is not None:
        functions["pull_back(x, d, counts, c)"] = writer.pull_back(expression.slope)
    if expression.gradients:
        functions["learn(x, d, counts, corner, c)"] = writer.learn()
    return "\n\n".join(
        f"@triton.jit\ndef {head.removesuffix(')')}: tl.constexpr):\n" + "".join(f"    {line}\n" for line in lines)
        for head, lines in functions.items()
    )


class _Writer:
    def __init__(self, expression: Expression, is_precise: bool) -> None:
        self._expression = expression
        self._places = {node: place for place, node in enumerate(expression.arguments())}
        # Whether a node is precise depends on nothing but the result's graph, so all passes find the same scores.
        self._precise = must_be_exact(expression.result)
        self._precise |= {node for node in expression.nodes() if is_precise or node.level == HEAD}

    def result(self) -> Iterator[str]:
        yield from self._lines([self._expression.result])
        yield f"return tl.broadcast_to({_name(self._expression.result)}, x.product.shape)"

    def pull_back(self, slope: Node) -> Iterator[str]:
        if slope.is_constant(1):
            yield "return d"
        else:
            yield from self._lines([slope])
            yield f"return {_terms(slope)}"

    def learn(self) -> Iterator[str]:
        gradients = self._expression.gradients
        yield from self._lines([x.partial for x in gradients] + [x.address for x in gradients])
        for address, partial in gradients:
            yield f"terms = {_terms(partial)}"
            if address.level == DISTANCE:
                yield "totals, p, j = diagonals(terms, corner)"
                yield from self._lines([address], "w", _INPUTS | {"p": "p", "j": "j"})
                yield f"add_at({_name(address, 'w')}, totals)"
            else:
                yield f"add_at({_name(address)}, {_TOTALS[address.level]})"

    def _lines(self, outputs: list[Node], prefix: str = "v", inputs: dict[str, str] = _INPUTS) -> Iterator[str]:
        for node in needed(outputs):
            if node.op == "input":
                text = inputs[node.value]
            elif node in self._places:
                text = f"x.arguments[{self._places[node]}].to({operations.held_in(node)})"
            else:
                text = operations.code(node, [_name(x, prefix) for x in node.args], node in self._precise)
            yield f"{_name(node, prefix)} = {text}"


def _name(node: Node, prefix: str = "v") -> str:
    return f"{prefix}{node.number}"


def _terms(partial: Node) -> str:
    return f"tl.where(counts, d * {_name(partial)}, 0.0)"
