"""Sends each call of a spec to the short kernels or to the general ones. A pass is built when it is first wanted."""

import functools
from collections.abc import Hashable

from torch import Tensor

from undivided.backends.common.plans import Machine
from undivided.backends.hopper import backward_tiles, launch
from undivided.backends.hopper.backward import BackwardPass
from undivided.backends.hopper.forward import ForwardPass
from undivided.backends.hopper.short import tiles
from undivided.backends.hopper.short.passes import ShortBackwardPass, ShortForwardPass
from undivided.core.problem import Gradients, Problem, Result
from undivided.core.spec import Spec


class ForwardChoice:
    def __init__(self, spec: Spec, machine: Machine) -> None:
        self._spec, self._machine = spec, machine
        self._keys_axis = None if spec.packed else spec.options.axes.kv.index("s")
        self._shapes: Hashable = None

    @functools.cached_property
    def _general(self) -> ForwardPass:
        return ForwardPass(self._spec, self._machine)

    @functools.cached_property
    def _short(self) -> ShortForwardPass:
        return ShortForwardPass(self._spec, self._machine)

    def __call__(self, problem: Problem, out: Tensor | None) -> Result:
        of_keys, axis, offsets = problem.k.shape, self._keys_axis, problem.cu_seqlens_q
        if axis and of_keys[axis] > tiles.LONGEST:
            return self._general(problem, out)
        shapes = problem.q.shape, of_keys, offsets is None or (offsets.shape, problem.numbers())
        if shapes != self._shapes:
            self._shapes = None
            self._choose(problem)
            self._shapes = shapes
        return self._short(problem, out, self._sizes) if self._is_short else self._general(problem, out)

    def _choose(self, problem: Problem) -> None:
        """Also starts to compile the backward's kernels. `ForwardPass` does that itself for the general ones."""
        spec, self._sizes = self._spec, problem.sizes()
        self._is_short = tiles.forward_pays(spec, self._sizes, tiles.lengths_of(problem, self._sizes))
        if spec.options.needs_grad:
            if config := tiles.backward_for(spec, problem, self._sizes, self._machine.sms):
                launch.compile_soon(config.kernels)
            elif self._is_short:
                launch.compile_soon(backward_tiles.kernels_for(spec, problem, self._machine))


class BackwardChoice:
    def __init__(self, spec: Spec, machine: Machine) -> None:
        self._spec, self._machine = spec, machine
        self._short = functools.cache(functools.partial(ShortBackwardPass, spec, machine))

    @functools.cached_property
    def _general(self) -> BackwardPass:
        return BackwardPass(self._spec, self._machine)

    def __call__(self, problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
        sizes = problem.sizes()
        if config := tiles.backward_for(self._spec, problem, sizes, self._machine.sms):
            return self._short(config)(problem, result, d_out, d_lse, sizes)
        return self._general(problem, result, d_out, d_lse)
