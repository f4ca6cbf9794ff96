"""The backward pass: a launch by queries for dQ, one or two by keys for dK and dV, and the optional gradients."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from undivided.backends.common import gradients, layouts
from undivided.backends.common.gradients import Gradient
from undivided.backends.common.layouts import Layout
from undivided.backends.common.operands import Operands
from undivided.backends.common.plans import Machine
from undivided.backends.common.precision import floats
from undivided.backends.triton import bias_gradients, calls, launch, mask_plans, tf32, tiles
from undivided.backends.triton.arguments import BackwardArguments, Grid, Rows
from undivided.backends.triton.calls import address
from undivided.backends.triton.configs import Config
from undivided.backends.triton.functions.writer import FunctionWriter
from undivided.backends.triton.mask_plans import PlannedMask
from undivided.backends.triton.variants import Variant, intervals_per_key
from undivided.core.axes import Order
from undivided.core.problem import Gradients, Problem, Result, Sizes
from undivided.core.spec import Spec
from undivided.jit import structs

_WAVES = 3  # of tiles over the SMs, for the load to even out


def kernels(spec: Spec, variant: Variant, bias_axes: str) -> list[Config]:
    passes = tiles.backward(variant, bias_axes)
    return [*passes, *mask_plans.kernels(spec, passes)]


class _Step:
    """One launch, and its own part of the arguments."""

    def __init__(self, config: Config, run: launch.Launch, plan: int) -> None:
        self.config, self.run, self.plan = config, run, plan  # `plan` is a place among the plannings
        self.grid, self.programs = structs.new(Grid), 0


class _Kernels(NamedTuple):
    by_queries: list[_Step]
    by_keys: list[_Step]
    plannings: list[Config]


class BackwardPass:
    def __init__(self, spec: Spec, machine: Machine) -> None:
        self._spec, self._machine = spec, machine
        self._arguments = arguments = structs.new(BackwardArguments)
        self._call, self._grid, self._back = arguments.call, arguments.grid, arguments.back
        self._d_out, self._dv, self._d_bias = self._back.d_out, self._back.dv, self._back.d_bias
        self._dq, self._dk = structs.new(Rows), structs.new(Rows)
        variant, axes = Variant.of(spec, machine.capability), spec.options.axes
        operands = [calls.operand(variant, x, spec.dtype) for x in (axes.q, axes.kv, axes.kv, axes.out, axes.out)]
        self._operands = Operands(machine, operands, self._resize)
        self._writer = calls.CallWriter(spec, variant, arguments.call)
        self._plan_mask = mask_plans.MaskPlanner(machine) if spec.masked else None
        self._write_function = FunctionWriter(spec.score, True, arguments.of_score) if spec.score else None
        self._may_take_tf32 = variant.bf16x6
        self._tf32_settings: tuple[bool, ...] = (False,)
        self._loaded: dict[tuple[int, str, tuple[bool, ...]], _Kernels] = {}

    def __call__(self, problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
        assert result.lse is not None
        machine, back, sizes, bias, sinks = self._machine, self._back, problem.sizes(), problem.bias, problem.sinks
        bias_axes = bias_gradients.axes_of(bias)
        if self._may_take_tf32:
            self._tf32_settings = tf32.for_backward()
        # Until the launches, nothing that the arguments point at may be freed.
        _tensors, (q, k, v, out, self._d_out.data) = self._operands.fit(
            problem,
            sizes,
            (problem.q, problem.k, problem.v, result.out, d_out),
            (intervals_per_key(problem), bias_axes, self._tf32_settings),
        )
        by_queries, by_keys, plannings = self._kernels
        stats = gradients.own_stats(problem, result)
        _copies = self._writer.point_at(problem, q, k, v, out, stats.data_ptr())
        masks = self._plan_mask(problem, sizes, plannings) if self._plan_mask else None
        d_lse = None if d_lse is None else d_lse.where(result.lse != -torch.inf, 0).contiguous()
        summary, huge = machine.empty(*self._of_summary, torch.float32), machine.floats(sizes.sequences * sizes.heads)
        back.d_lse, back.summary, back.huge = address(d_lse), summary.data_ptr(), huge.data_ptr()
        machine.clear(back.huge, sizes.sequences * sizes.heads)
        _, of_dk, of_dv = self._gradients
        dq, dk, dv = (machine.empty(*x.geometry, self._spec.dtype) for x in self._gradients)
        d_bias = bias_gradients.of_rows(problem, sizes, bias_axes) if bias_axes in ("q", "k") else None
        self._dv.data, self._d_bias.data, self._d_bias.sharing = dv.data_ptr(), address(d_bias), 1
        self._dq.data, self._dk.data = dq.data_ptr(), dk.data_ptr()
        score_tensors = problem.score_tensors or ()
        sums = self._write_function(score_tensors) if self._write_function else None

        back.dx = self._dq
        if bias is not None and bias_axes == "qk":
            d_bias = self._run_with_bias_pairs(by_queries, masks, problem, sizes, bias)
        else:
            for step in by_queries:
                self._turn_to(step, masks)
                step.run(step.programs, machine.stream)
        back.dx = self._dk
        for step in by_keys:
            self._turn_to(step, masks)
            step.run(step.programs, machine.stream)

        d_sinks = None
        if bias is not None and d_bias is not None:
            d_bias = bias_gradients.total(d_bias, bias)
        if sinks is not None and sinks.requires_grad:
            d_sinks = gradients.sinks_gradient(floats(sinks.detach()), result.lse, summary[..., 1]).to(sinks.dtype)
        d_score = sums.gradients() if sums else (None,) * len(score_tensors)
        return Gradients(dq, of_dk.total(dk, machine.empty), of_dv.total(dv, machine.empty), d_bias, d_sinks, d_score)

    def _turn_to(self, step: _Step, masks: list[PlannedMask] | None) -> None:
        self._arguments.grid = step.grid
        if masks is not None:
            self._call.mask, self._arguments.plan, _ = masks[step.plan]

    def _run_with_bias_pairs(
        self, steps: list[_Step], masks: list[PlannedMask] | None, problem: Problem, sizes: Sizes, bias: Tensor
    ) -> Tensor:
        grid, target = self._grid, self._d_bias
        pairs = bias_gradients.of_pairs(problem, sizes, bias, self._call.scoring.bias.columns)
        target.data, target.sharing = pairs.copies.data_ptr(), pairs.sharing
        for step, chosen in itertools.product(steps, pairs.rounds):
            self._turn_to(step, masks)
            grid.chosen, grid.units = chosen.data_ptr(), chosen.numel()
            grid.section = min(grid.section, grid.units)
            step.run(grid.units * grid.tiles, self._machine.stream)
        target.data, target.sharing = 0, 1
        return pairs.summed(sizes.seq_k)

    def _resize(self, problem: Problem, sizes: Sizes, given: list[Layout]) -> None:
        spec, axes, sms, (q, k, v, out, d_out) = self._spec, self._spec.options.axes, self._machine.sms, given
        choice = intervals_per_key(problem), bias_gradients.axes_of(problem.bias), self._tf32_settings
        self._kernels = self._loaded.get(choice) or self._load(*choice)
        by_queries, by_keys, _ = self._kernels
        group = sizes.heads // sizes.kv_heads
        parts = _parts_of_group(group, k.batch * k.heads * -(-k.seq // by_keys[0].config.tiles.rows), sms)
        self._gradients = _gradient(q, axes.q, 1), _gradient(k, axes.kv, parts), _gradient(v, axes.kv, parts)
        self._of_summary = layouts.of_stats(sizes)

        self._writer.resize(sizes, q, k, v, out)
        calls.lay_out_rows(self._d_out, d_out)
        for rows, gradient in zip((self._dq, self._dk, self._dv), self._gradients, strict=True):
            calls.lay_out_rows(rows, gradient.layout)
        for step in by_queries + by_keys:
            heads = group // parts if step.config.by_keys else 1
            step.programs = calls.lay_out_grid(step.grid, spec, sizes, step.config, heads, sms)
        self._back.launches_both = len(by_queries) > 1

    def _load(self, intervals: int, bias_axes: str, settings: tuple[bool, ...]) -> _Kernels:
        spec, machine, arguments = self._spec, self._machine, self._arguments
        plain = Variant.of(spec, machine.capability, intervals)
        variants = [plain._replace(tf32=x) for x in settings]
        launch.compile_soon([x for variant in variants for x in kernels(spec, variant, bias_axes)], machine)
        planned = {x: mask_plans.planning(spec, x) for variant in variants for x in tiles.backward(variant, bias_axes)}
        plannings = [*dict.fromkeys(planned.values())]
        steps = [_Step(x, launch.bound(x, machine, arguments), plannings.index(planned[x])) for x in planned]
        self._loaded[intervals, bias_axes, settings] = loaded = _Kernels(
            [step for step in steps if not step.config.by_keys],
            [step for step in steps if step.config.by_keys],
            plannings,
        )
        return loaded


def _parts_of_group(group: int, key_tiles: int, multiprocessors: int) -> int:
    """Among how many tiles the query heads of a KV head are shared out: one, unless that would leave SMs idle."""
    wanted = _WAVES * multiprocessors / key_tiles
    return next((parts for parts in range(1, group) if group % parts == 0 and parts >= wanted), group)


def _gradient(like: Layout, order: Order, parts: int) -> Gradient:
    return Gradient(like, order, parts, heads_first=like.heads * parts * like.dim >= calls.ROW_STRIDE_LIMIT)
