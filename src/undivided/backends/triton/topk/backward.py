"""The backward pass of top-k attention: one launch, which writes dQ and adds dK and dV to sums in float32."""

import torch
from torch import Tensor

from undivided.backends.common import gradients, layouts, topk
from undivided.backends.common.gradients import Gradient
from undivided.backends.common.layouts import Layout
from undivided.backends.common.operands import Operands
from undivided.backends.common.plans import Machine
from undivided.backends.common.precision import floats
from undivided.backends.triton import calls, launch
from undivided.backends.triton.calls import address
from undivided.backends.triton.configs import Config
from undivided.backends.triton.topk import tiles
from undivided.backends.triton.topk.arguments import BackwardArguments, Sum
from undivided.backends.triton.variants import Variant
from undivided.core.problem import Gradients, Problem, Result, Sizes
from undivided.core.spec import Spec
from undivided.jit import structs


def sums_dv(problem: Problem, v_in_k: bool) -> bool:
    """Whether dV needs a sum of its own, which doubles the atomic additions."""
    return not (v_in_k and topk.v_descends_from_k(problem))


class BackwardPass:
    def __init__(self, spec: Spec, machine: Machine) -> None:
        self._spec, self._machine = spec, machine
        self._arguments = arguments = structs.new(BackwardArguments)
        self._lists, self._back = arguments.lists, arguments.back
        self._d_out, self._dq, self._dk, self._dv = self._back.d_out, self._back.dq, self._back.dk, self._back.dv
        self._variant = variant = Variant.of(spec, machine.capability)
        axes = spec.options.axes
        operands = [calls.operand(variant, x, spec.dtype) for x in (axes.q, axes.kv, axes.kv, axes.out, axes.out)]
        self._operands = Operands(machine, operands, self._resize)
        self._writer = calls.CallWriter(spec, variant, arguments.call)
        self._may_read_v_in_k = tiles.may_read_v_in_k(variant)
        self._loaded: dict[tuple[int, bool, bool], tuple[Config, launch.Launch]] = {}

    def __call__(self, problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
        assert result.lse is not None
        assert problem.indices is not None
        machine, back, dtype, sinks = self._machine, self._back, self._spec.dtype, problem.sinks
        self._v_in_k = self._may_read_v_in_k and topk.v_starts_like_k(problem)
        self._sums_dv = sums_dv(problem, self._v_in_k)
        # Until the launch, nothing that the arguments point at may be freed.
        _tensors, (q, k, v, out, self._d_out.data) = self._operands.fit(
            problem,
            problem.sizes(),
            (problem.q, problem.k, problem.v, result.out, d_out),
            (topk.geometry(problem.indices), self._v_in_k, self._sums_dv),
        )
        stats = gradients.own_stats(problem, result)
        _copies = self._writer.point_at(problem, q, k, v, out, stats.data_ptr())
        d_lse = None if d_lse is None else d_lse.where(result.lse != -torch.inf, 0).contiguous()
        deltas = machine.empty(*self._of_deltas) if sinks is not None and sinks.requires_grad else None
        back.d_lse, back.deltas, self._lists.words = address(d_lse), address(deltas), problem.indices.data_ptr()
        of_dq, of_dk, of_dv = self._gradients
        dq, dk, self._dv.data = machine.empty(*of_dq.geometry, dtype), self._new_sum(of_dk, self._dk), 0
        dv = self._new_sum(of_dv, self._dv) if self._sums_dv else None
        self._dq.data = dq.data_ptr()

        self._run(self._programs, machine.stream)

        d_sinks = None
        if sinks is not None and deltas is not None:
            d_sinks = gradients.sinks_gradient(floats(sinks.detach()), result.lse, deltas).to(sinks.dtype)
        dv = dq.new_zeros(()).expand(problem.v.shape) if dv is None else dv.to(dtype)
        return Gradients(dq, dk.to(dtype), dv, sinks=d_sinks)

    def _new_sum(self, gradient: Gradient, field: Sum) -> Tensor:
        total = self._machine.empty(*gradient.geometry, torch.float32)
        field.data = total.data_ptr()
        self._machine.clear(field.data, total.numel())
        return total

    def _resize(self, problem: Problem, sizes: Sizes, given: list[Layout]) -> None:
        axes, (q, k, v, out, d_out) = self._spec.options.axes, given
        choice = sizes.heads // sizes.kv_heads, self._v_in_k, self._sums_dv
        config, self._run = self._loaded.get(choice) or self._load(*choice)
        self._programs = tiles.count(config, sizes)
        self._of_deltas = *layouts.of_lse(sizes), torch.float32
        dq = Gradient(q, axes.q, heads_first=q.heads * q.dim >= calls.ROW_STRIDE_LIMIT)
        self._gradients = _, dk, dv = dq, Gradient(k, axes.kv), Gradient(v, axes.kv)
        self._writer.resize(sizes, q, k, v, out)
        topk.lay_out(self._lists, problem, sizes)
        calls.lay_out_rows(self._d_out, d_out)
        calls.lay_out_rows(self._dq, dq.layout)
        for field, gradient in ((self._dk, dk), (self._dv, dv)):
            field.batch_stride, field.row_stride, field.head_stride = gradient.layout[4:7]

    def _load(self, group: int, v_in_k: bool, has_dv: bool) -> tuple[Config, launch.Launch]:
        config = tiles.backward(self._variant._replace(v_in_k=v_in_k), group, has_dv)
        self._loaded[group, v_in_k, has_dv] = loaded = config, launch.bound(config, self._machine, self._arguments)
        return loaded
