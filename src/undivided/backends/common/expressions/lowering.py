"""Turns a program into an expression, by running it on stand-ins. Its derivatives are whatever autograd then runs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from undivided.backends.common.expressions.nodes import ARGUMENTS, SCORE, Graph, Node, needed, widened
from undivided.backends.common.expressions.operators import Recorder
from undivided.core import programs, torch_internals
from undivided.core.programs import Step
from undivided.core.spec import ScoreFunction

SUM_BYTES = 4  # gradients are added up in float32


class Gradient(NamedTuple):
    """For one load. Each pair adds the gradient of its result, times `partial`, at `address`."""

    address: Node
    partial: Node


class Expression(NamedTuple):
    """Partial derivatives may be anything for a hidden pair, so a gradient of 0 must not be multiplied by them."""

    result: Node
    slope: Node | None = None  # with respect to the score
    gradients: tuple[Gradient, ...] = ()

    @property
    def derivatives(self) -> list[Node]:
        return [] if self.slope is None else [self.slope, *(x.partial for x in self.gradients)]

    @property
    def derivatives_read_score(self) -> bool:
        return any(SCORE in x.varies for x in (*self.derivatives, *(x.address for x in self.gradients)))

    def nodes(self) -> list[Node]:
        return needed([self.result, *self.derivatives, *(x.address for x in self.gradients)])

    def arguments(self) -> list[Node]:
        """The nodes whose values a launch gives, in the order of `tensors.values`."""
        return [node for node in self.nodes() if node.op in ARGUMENTS]


@functools.lru_cache(1024)
def lower(function: ScoreFunction, with_derivatives: bool) -> Expression:
    """The result is the same graph either way. Raises NotImplementedError with the name of what has no such form."""
    with torch_internals.unobserved(), torch_internals.with_autograd():
        return _Lowering(function).run(with_derivatives)


def obstacle(function: ScoreFunction, with_derivatives: bool, has_code: Callable[[Node], bool]) -> str | None:
    """Why a back end cannot write the function."""
    try:
        missing = [f"{x.op} of {x.dtype}" for x in lower(function, with_derivatives).nodes() if not has_code(x)]
    except RuntimeError as error:  # also for an operator without a derivative
        missing = [str(error)]
    return f"has no code for {missing[0]}, which the score function or its derivative needs" if missing else None


class _Lowering:
    def __init__(self, function: ScoreFunction) -> None:
        self._function, self._graph = function, Graph()
        self._recorder = Recorder(self._graph)
        self._learned: list[tuple[Tensor, int, list[Node]]] = []  # a load's stand-in, tensor and indices

    def run(self, with_derivatives: bool) -> Expression:
        graph, recorder = self._graph, self._recorder
        score = self._stand_in(graph.apply("mul", graph.input("product"), graph.input("gain"))).requires_grad_()
        values = [score, *(self._stand_in(graph.input(name)) for name in "bhpj")]

        def value(x: Any) -> Any:
            return values[x[0]] if isinstance(x, list) else x

        for op, args, kwargs, dtype in programs.steps_of(self._function.program):
            values.append(self._step(Step(op, [*map(value, args)], {k: value(x) for k, x in kwargs.items()}, dtype)))
        result = recorder.node(values[-1], torch.float32)
        if not with_derivatives:
            return Expression(result)
        leaves = [score, *(load[0] for load in self._learned)]
        partials: Any = [None] * len(leaves)
        if values[-1].requires_grad:
            with recorder.recording():
                partials = torch_internals.gradients(values[-1], leaves, torch.ones_like(values[-1]))
        gradients = [
            Gradient(self._sum_address(number, indices), recorder.node(partial, torch.float32))
            for (_, number, indices), partial in zip(self._learned, partials[1:], strict=True)
            if partial is not None
        ]
        return Expression(
            result, recorder.node(0 if partials[0] is None else partials[0], torch.float32), (*gradients,)
        )

    def _stand_in(self, node: Node) -> Tensor:
        return self._recorder.bind(torch.ones(1, dtype=node.dtype, device="cpu"), node)

    def _step(self, step: Step) -> Tensor:
        graph, recorder, args = self._graph, self._recorder, list(step.args)
        declared = torch.float32 if step.dtype == "float" else getattr(torch, step.dtype)
        dtype = widened(declared)
        if step.op == "load":
            return self._load(args[0], [recorder.node(x, torch.int64) for x in args[1:]])
        if step.op == "size":
            return self._stand_in(graph.argument("size", *args))
        if step.op == "constant":
            return torch.full((1,), args[0], dtype=declared, device="cpu").to(dtype)
        if step.op == "cast" and dtype != declared:  # the gradient passes as through a copy
            return recorder.bind(args[0].to(dtype, copy=True), graph.round_to(recorder.node(args[0]), declared))
        with recorder.recording():
            if step.op in ("cast", "detach"):
                return args[0].to(dtype) if step.op == "cast" else args[0].detach()
            return programs.apply(step.op, args, step.kwargs, dtype)

    def _load(self, number: int, given: list[Node]) -> Tensor:
        graph, (stored, _, is_learned) = self._graph, self._function.tensors[number]
        indices = [self._valid(index, graph.argument("size", number, axis)) for axis, index in enumerate(given)]
        strides = [graph.argument("stride", number, axis) for axis in range(len(given))]
        stand_in = self._stand_in(
            graph.load(self._address(graph.argument("address", number), indices, strides), stored)
        )
        if is_learned:
            self._learned.append((stand_in.requires_grad_(), number, indices))
        return stand_in

    def _valid(self, index: Node, size: Node) -> Node:
        graph, zero = self._graph, self._graph.constant(0)
        from_start = graph.where(graph.apply("lt", index, zero), graph.apply("add", index, size), index)
        return graph.apply("within", from_start, graph.apply("sub", size, graph.constant(1)))

    def _address(self, start: Node, indices: list[Node], strides: list[Node]) -> Node:
        """The terms that vary least come first, so that their sum can be worked out apart."""
        terms = [self._graph.apply("mul", index, stride) for index, stride in zip(indices, strides, strict=True)]
        terms.sort(key=lambda term: (term.level == SCORE, len(term.varies - {"head"})))
        return functools.reduce(functools.partial(self._graph.apply, "add"), terms, start)

    def _sum_address(self, number: int, indices: list[Node]) -> Node:
        """In this worker's copy of a contiguous sum."""
        graph, strides = self._graph, [self._graph.constant(SUM_BYTES)]
        for axis in reversed(range(1, len(indices))):
            strides.insert(0, graph.apply("mul", graph.argument("size", number, axis), strides[0]))
        copy = graph.apply("bitwise_and", graph.input("worker"), graph.argument("copy_mask"))
        start = graph.apply(
            "add", graph.argument("sum", number), graph.apply("mul", copy, graph.argument("copy_stride"))
        )
        return self._address(start, indices, strides[: len(indices)])
