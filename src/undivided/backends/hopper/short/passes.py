"""The forward and backward passes of short sequences, each of which is one launch."""

import functools

from torch import Tensor

from undivided.backends.common.gradients import Gradient
from undivided.backends.common.layouts import Layout
from undivided.backends.common.operands import Operand, Operands
from undivided.backends.common.plans import Machine
from undivided.backends.common.results import Results
from undivided.backends.hopper.backward import sinks_gradient
from undivided.backends.hopper.operands import ALIGNMENT, lay_out_rows
from undivided.backends.hopper.short import tiles
from undivided.backends.hopper.short.arguments import ShortBackwardArguments, ShortForwardArguments
from undivided.backends.hopper.short.bias_gradients import BiasGradient
from undivided.backends.hopper.short.calls import ShortLaunch
from undivided.backends.hopper.short.configs import ShortBackward
from undivided.core.problem import Gradients, Problem, Result, Sizes
from undivided.core.spec import Spec
from undivided.jit import structs


class ShortForwardPass:
    def __init__(self, spec: Spec, machine: Machine) -> None:
        axes = spec.options.axes
        self._arguments = arguments = structs.new(ShortForwardArguments)
        self._launch, self._out = ShortLaunch(spec, machine, tiles.forward(spec), arguments), arguments.call.out
        q, kv, out = (Operand(order, spec.dtype, ALIGNMENT // 2) for order in axes)
        self._operands = Operands(machine, [q, kv, kv], self._resize)
        self._results = Results(spec, machine, out, functools.partial(lay_out_rows, self._out))

    def __call__(self, problem: Problem, out: Tensor | None, sizes: Sizes) -> Result:
        bounds = problem.max_seqlen_q, problem.max_seqlen_k
        _kept, addresses = self._operands.fit(problem, sizes, problem[:3], bounds)
        result = out, lse, stats, _ = self._results.allocate(out)
        self._out.data = out.data_ptr()
        if lse is not None:
            self._arguments.lse, self._arguments.stats = lse.data_ptr(), 0 if stats is None else stats.data_ptr()
        self._launch(problem, addresses)
        return result

    def _resize(self, problem: Problem, sizes: Sizes, given: list[Layout]) -> None:
        self._results.resize(sizes)
        self._launch.resize(problem, sizes, given)


class ShortBackwardPass:
    def __init__(self, spec: Spec, machine: Machine, config: ShortBackward) -> None:
        self._spec, self._machine, axes = spec, machine, spec.options.axes
        self._arguments = arguments = structs.new(ShortBackwardArguments)
        self._launch = ShortLaunch(spec, machine, config, arguments)
        self._rows = arguments.call.out, arguments.d_out, arguments.dq, arguments.dk, arguments.dv
        self._bias_gradient = BiasGradient(spec, machine, config, arguments.dbias) if config.dbias else None
        q, kv, out = (Operand(order, spec.dtype, ALIGNMENT // 2) for order in axes)
        self._operands = Operands(machine, [q, kv, kv, out, out], self._resize)

    def __call__(
        self, problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None, sizes: Sizes
    ) -> Gradients:
        arguments, empty, sinks = self._arguments, self._machine.empty, problem.sinks
        assert result.stats is not None
        tensors, bounds = (*problem[:3], result.out, d_out), (problem.max_seqlen_q, problem.max_seqlen_k)
        _kept, addresses = self._operands.fit(problem, sizes, tensors, bounds)
        dq, dk, dv = (empty(*geometry) for geometry in self._gradients)
        for rows, address in zip(self._rows, (*addresses[3:], *map(Tensor.data_ptr, (dq, dk, dv))), strict=True):
            rows.data = address
        stats, d_lse = result.stats.contiguous(), None if d_lse is None else d_lse.contiguous()
        delta = self._machine.floats(stats.numel() // 2) if sinks is not None and sinks.requires_grad else None
        arguments.stats = stats.data_ptr()
        arguments.d_lse, arguments.delta = (0 if x is None else x.data_ptr() for x in (d_lse, delta))
        written = self._bias_gradient and self._bias_gradient.allocate(problem)
        self._launch(problem, addresses)
        d_bias = self._bias_gradient.finish(problem, written) if self._bias_gradient and written else None
        return Gradients(dq, dk, dv, d_bias, None if delta is None else sinks_gradient(problem, result, delta, d_lse))

    def _resize(self, problem: Problem, sizes: Sizes, given: list[Layout]) -> None:
        axes = self._spec.options.axes
        gradients = [*map(Gradient, given, (axes.q, axes.kv, axes.kv))]
        self._gradients = [(*gradient.geometry, self._spec.dtype) for gradient in gradients]
        for rows, layout in zip(self._rows, (*given[3:], *(gradient.layout for gradient in gradients)), strict=True):
            lay_out_rows(rows, layout)
        self._launch.resize(problem, sizes, given)
