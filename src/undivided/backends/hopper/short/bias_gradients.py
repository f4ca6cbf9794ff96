"""The memory that bias_gradient.cuh fills."""

import math
from typing import NamedTuple

from torch import Tensor

from undivided.backends.common.broadcasting import flat_batch, steps
from undivided.backends.common.layouts import contiguous_strides
from undivided.backends.common.plans import Machine
from undivided.backends.hopper import calls, launch
from undivided.backends.hopper.configs import round_up
from undivided.backends.hopper.short.arguments import BiasTotalArguments, ShortBias
from undivided.backends.hopper.short.configs import WARP_ROWS, ShortBackward
from undivided.core.problem import Problem
from undivided.core.spec import LENGTHS, Spec
from undivided.jit import structs


class Written(NamedTuple):
    """All of it must stay alive until the launch."""

    gradient: Tensor
    sum: Tensor | None  # of floats, in whole squares, if the bias is shared
    table: Tensor | None


class BiasGradient:
    def __init__(self, spec: Spec, machine: Machine, config: ShortBackward, field: ShortBias) -> None:
        assert spec.kernel_bias_dtype is not None
        self._machine, self._dtype, self._field, self._batch = machine, spec.kernel_bias_dtype, field, field.batch
        self._skips_steps = not spec.features.isdisjoint(LENGTHS | {"left", "right"})
        self._arguments, self._config = structs.new(BiasTotalArguments), config.total
        self._total = launch.bound(config.total, machine, self._arguments) if config.sums_dbias else None

    def allocate(self, problem: Problem) -> Written:
        assert problem.bias is not None
        machine, field, shape = self._machine, self._field, tuple(problem.bias.shape)
        target = gradient = machine.empty(shape, contiguous_strides(shape), self._dtype)
        *planes, queries, keys = shape
        if self._total:
            padded = *planes, round_up(queries, WARP_ROWS), round_up(keys, WARP_ROWS)
            target = machine.floats(math.prod(padded))
            machine.clear(target.data_ptr(), target.numel())
            target, keys = target.view(padded), padded[-1]
        elif self._skips_steps:
            gradient.zero_()
        flat, table = (target, None) if problem.batch_shape is None else flat_batch(target, problem.batch_shape)
        field.batch_stride, field.head_stride, _, _ = steps(flat)
        field.data, field.query_stride, self._batch.table = target.data_ptr(), keys, calls.address(table)
        return Written(gradient, target if self._total else None, table)

    def finish(self, problem: Problem, written: Written) -> Tensor:
        gradient, arguments = written.gradient, self._arguments
        assert problem.bias is not None
        if self._total and written.sum is not None:
            arguments.sum, arguments.gradient = written.sum.data_ptr(), gradient.data_ptr()
            *_, arguments.seq_q, arguments.seq_k = gradient.shape
            arguments.elements = elements = gradient.numel()
            self._total(-(-elements // self._config.threads), self._machine.stream)
        return gradient if problem.bias.dtype is self._dtype else gradient.to(problem.bias.dtype)
