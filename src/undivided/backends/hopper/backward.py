"""The backward pass: preprocessing, one launch of backward.cu or more, postprocessing, and the optional gradients."""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from undivided.backends.common import gradients
from undivided.backends.common.expressions.tensors import Sums
from undivided.backends.common.gradients import Gradient
from undivided.backends.common.layouts import Layout
from undivided.backends.common.operands import Operand, Operands
from undivided.backends.common.plans import Machine
from undivided.backends.hopper import backward_schedules, backward_tiles, calls, launch
from undivided.backends.hopper.arguments import BackwardArguments, PrePost
from undivided.backends.hopper.backward_schedules import Sharing, run_length
from undivided.backends.hopper.bias_gradients import BiasGradient
from undivided.backends.hopper.calls import ScoreInputs
from undivided.backends.hopper.configs import GROUP_ROWS, Backward, round_up
from undivided.backends.hopper.operands import ALIGNMENT, lay_out_map, lay_out_rows
from undivided.backends.hopper.partial_sums import PartialSums
from undivided.core.problem import Gradients, Problem, Result, Sizes
from undivided.core.spec import Spec
from undivided.jit import driver, structs

_LINE_FLOATS = 32


class _Layouts(NamedTuple):
    q: Layout
    k: Layout
    v: Layout
    d_out: Layout
    dq: Layout
    dk: Layout  # these two have a head for each tile that has the same keys
    dv: Layout


class _Workspace(NamedTuple):
    """Offsets in bytes. The sum of dQ comes first, if there is one."""

    floats: int  # in all
    delta: int
    counters: int  # those of background.cuh or of ordered_dq.cuh, which start as zeros
    counter_words: int
    dk_parts: int  # 0 where the kernels write dK and dV themselves
    dv_parts: int


class _Loop:
    """One launch of backward.cu."""

    def __init__(self, spec: Spec, machine: Machine, config: Backward) -> None:
        self._spec, self._machine, self._config, self._by_keys = spec, machine, config, config.by_keys
        self.arguments = arguments = structs.new(BackwardArguments)
        self._launch = launch.bound(config, machine, arguments)
        self._call = calls.CallWriter(spec, machine, arguments.call, config.by_keys)
        self._dqk, self._dv, self._statistics = arguments.dqk, arguments.dv, arguments.statistics
        self._schedule = arguments.call.schedule
        kept, streamed = (arguments.qk_tile, arguments.vdo_tile), (arguments.qk_block, arguments.vdo_block)
        of_queries, of_keys = (streamed, kept) if config.by_keys else (kept, streamed)
        self._q, self._d_out, self._k, self._v = map(driver.TensorMapWriter, (*of_queries, *of_keys))
        # Tiles that skip blocks pass sooner, so a third warp must preprocess for them.
        arguments.preprocessing_warps = 3 if spec.masked or spec.options.right is not None else 2

    def resize(self, sizes: Sizes, of: _Layouts, sharing: Sharing, tiles: int | None = None) -> None:
        config = self._config
        query_rows, key_rows = (config.block, GROUP_ROWS) if config.by_keys else (GROUP_ROWS, config.block)
        lay_out_map(self._q, of.q, 2, query_rows)
        lay_out_map(self._d_out, of.d_out, 2, query_rows)
        lay_out_map(self._k, of.k, 2, key_rows)
        lay_out_map(self._v, of.v, 2, key_rows)
        dqk = of.dk if config.by_keys else of.dq
        lay_out_rows(self._dqk, dqk)
        lay_out_rows(self._dv, of.dv)
        heads = sizes.heads // (sizes.kv_heads * sharing.parts) if config.by_keys else 1
        self.arguments.heads_per_tile = heads
        self._schedule.runs, self._schedule.run_length = sharing.runs, run_length(sizes.seq_q, sharing.runs)
        row_bytes = heads * (config.row_bytes + 4 * config.dim * config.fused)
        self._call.set_blocks(config.block, row_bytes, ordered=config.ordered)
        self._call.resize(sizes)
        tiles = tiles or calls.tiles(self._spec, sizes, dqk.seq, dqk.heads, config.tile_rows)
        self._blocks = config.blocks(tiles, self._machine.sms)

    def __call__(
        self,
        problem: Problem,
        inputs: ScoreInputs | None,
        addresses: tuple[int, ...],
        pre_post: PrePost,
        sums: Sums | None,
    ) -> None:
        q, k, v, d_out, dq, dk, dv, stats, delta, progress, turns = addresses
        self._q.point_at(q)
        self._k.point_at(k)
        self._v.point_at(v)
        self._d_out.point_at(d_out)
        self._dqk.data, self._dv.data = dk if self._by_keys else dq, dv
        self._statistics.base_and_shift, self._statistics.delta = stats, delta
        self.arguments.pre_post, self.arguments.progress, self.arguments.turns = pre_post, progress, turns
        _counter = self._call.point_at(problem, inputs)
        if problem.score_tensors is not None:
            self._call.point_at_score(problem, self._config, sums)
        self._launch(self._blocks, self._machine.stream)


class BackwardPass:
    def __init__(self, spec: Spec, machine: Machine) -> None:
        self._spec, self._machine = spec, machine
        self._passes, self._ordered = launch.first_with_room(backward_tiles.choices(spec)), backward_tiles.ordered(spec)
        self._read_scores = calls.score_reader(spec, machine)
        self._loop = functools.cache(functools.partial(_Loop, spec, machine))
        self._pre_post = pre_post = structs.new(PrePost)
        self._out, self._d_out, self._dq = pre_post.out, pre_post.d_out, pre_post.dq
        axes = spec.options.axes
        pre_post.scale = spec.options.scale
        self._preprocess = launch.bound(backward_tiles.pre_post(spec, postprocess=False), machine, pre_post)
        orders = axes.q, axes.kv, axes.kv, axes.out, axes.out
        self._operands = Operands(machine, [Operand(x, spec.dtype, ALIGNMENT // 2) for x in orders], self._resize)

    @functools.cached_property
    def _apart(self) -> tuple[Backward, ...]:
        return backward_tiles.apart(self._spec)

    @functools.cached_property
    def _postprocess(self) -> driver.Launch:
        return launch.bound(backward_tiles.pre_post(self._spec, postprocess=True), self._machine, self._pre_post)

    @functools.cached_property
    def _partial_sums(self) -> PartialSums:
        return PartialSums(self._spec, self._machine)

    def __call__(self, problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
        machine, pre_post = self._machine, self._pre_post
        bias, sizes, score = problem.bias, problem.sizes(), self._spec.score
        stats = gradients.own_stats(problem, result)
        sums = Sums(score, problem.score_tensors or ()) if score and score.learns else None
        inputs = self._read_scores(problem, sizes) if self._read_scores else None
        self._masks_by_head = inputs is not None and inputs.mask is not None and inputs.mask.arguments.heads > 1
        of_bias = bias is not None and bias.requires_grad and (bias.shape, problem.batch_shape)
        details = self._masks_by_head, of_bias, problem.max_seqlen_k
        tensors = problem.q, problem.k, problem.v, result.out, d_out
        _kept, (at_q, at_k, at_v, at_out, at_d_out) = self._operands.fit(problem, sizes, tensors, details)

        dq, dk, dv = machine.empty(*self._of_dq), machine.empty(*self._of_dk), machine.empty(*self._of_dv)
        workspace = machine.floats(self._workspace.floats)
        start = workspace.data_ptr()
        _, delta, counters, counter_words, dk_parts, dv_parts = self._workspace
        at_dk, at_dv = (start + dk_parts, start + dv_parts) if dk_parts else (dk.data_ptr(), dv.data_ptr())
        d_lse = None if d_lse is None else d_lse.contiguous()
        pre_post.dq_sum, pre_post.delta = delta and start, start + delta
        pre_post.d_lse = 0 if d_lse is None else d_lse.data_ptr()
        self._out.data, self._d_out.data, self._dq.data = at_out, at_d_out, dq.data_ptr()
        addresses: tuple[int, ...] = at_q, at_k, at_v, at_d_out, dq.data_ptr(), at_dk, at_dv
        has_background = self._has_background
        addresses += stats.data_ptr(), start + delta, has_background and start + counters, start + counters

        if counter_words:
            machine.clear(start + counters, counter_words)
        if not has_background:
            self._preprocess(self._pre_post_blocks, machine.stream)
        for loop in self._loops:
            loop(problem, inputs, addresses, pre_post, sums)
        if self._is_fused and not has_background:
            self._postprocess(self._pre_post_blocks, machine.stream)
        if dk_parts:
            self._partial_sums(at_dk, at_dv, dk.data_ptr(), dv.data_ptr())

        d_bias = d_sinks = None
        if self._bias_gradient is not None:
            loop = self._loop(self._bias_gradient.config)
            written = self._bias_gradient.allocate(loop.arguments.dbias)
            loop(problem, inputs, addresses, pre_post, sums)
            d_bias = self._bias_gradient.total(written.values)
        if problem.sinks is not None and problem.sinks.requires_grad:
            d_sinks = sinks_gradient(problem, result, workspace[delta // 4 :][: stats.numel() // 2], d_lse)
        d_score = sums.gradients() if sums else (None,) * len(self._spec.score_tensors)
        return Gradients(dq, dk, dv, d_bias, d_sinks, d_score)

    def _resize(self, problem: Problem, sizes: Sizes, given: list[Layout]) -> None:
        spec, axes, (q, k, v, of_out, of_d_out) = self._spec, self._spec.options.axes, given
        machine, bound, passes, ordered = self._machine, problem.max_seqlen_k, self._passes, self._ordered
        if backward_schedules.has_few_keys(spec, sizes, bound, machine):
            passes, ordered = self._apart, ()
        first, may_order = passes[0], bool(ordered)
        sharing = backward_schedules.choose(spec, sizes, bound, machine.sms, self._masks_by_head, first, may_order)
        copies, configs = sharing.copies, ordered if sharing.is_ordered else passes
        launch.compile_soon(configs)  # those that the forward's sizes did not foretell
        dq, dk, dv = Gradient(q, axes.q), Gradient(k, axes.kv, copies), Gradient(v, axes.kv, copies)
        self._of_dq, self._of_dk, self._of_dv = ((*(x.total_geometry or x.geometry), spec.dtype) for x in (dq, dk, dv))
        of = _Layouts(q, k, v, of_d_out, dq.layout, dk.layout, dv.layout)
        self._loops = [self._loop(config) for config in configs]
        for loop in self._loops:
            loop.resize(sizes, of, sharing)

        lay_out_rows(self._out, of_out)
        lay_out_rows(self._d_out, of_d_out)
        lay_out_rows(self._dq, of.dq)
        self._pre_post.seq_q, self._pre_post.heads = q.seq, q.heads
        self._pre_post_blocks = q.batch * q.heads * -(-q.seq // backward_tiles.PRE_POST_ROWS)
        self._is_fused, self._has_background = configs[0].fused, sharing.has_background
        self._workspace = self._lay_out_workspace(sizes, of, sharing)

        self._bias_gradient = None
        if problem.bias is not None and problem.bias.requires_grad:
            self._bias_gradient = gradient = BiasGradient(spec, machine, sizes, problem.bias, problem.batch_shape)
            loop = self._loop(gradient.config)
            loop.resize(sizes, of, sharing, gradient.patches)
            gradient.lay_out(loop.arguments.dbias)

    def _lay_out_workspace(self, sizes: Sizes, of: _Layouts, sharing: Sharing) -> _Workspace:
        queries, copies = sizes.batch * sizes.heads * sizes.seq_q, sharing.copies
        progress = sharing.has_background * 2 * (1 + (sizes.sequences + 2 * self._spec.packed) * of.dk.heads)
        dk, dv = self._partial_sums.resize(of.dk, of.dv, copies) if copies > 1 else (0, 0)
        lines = self._is_fused * queries * -(-of.q.dim // 64)
        counters = lines if sharing.is_ordered else progress
        floats = 64 * lines, queries, counters, dk, dv
        ends = [4 * end for end in itertools.accumulate(round_up(count, _LINE_FLOATS) for count in floats)]
        return _Workspace(ends[4] // 4, ends[0], ends[1], counters, dk and ends[2], ends[3])


def sinks_gradient(problem: Problem, result: Result, delta: Tensor, d_lse: Tensor | None) -> Tensor:
    """`delta` is flat."""
    assert problem.sinks is not None
    assert result.lse is not None
    assert result.stats is not None
    # A query that saw no key has only the sink, and may have anything as its d_out.
    fully_masked = result.stats[..., 1] == torch.inf
    delta = torch.where(fully_masked, 0 if d_lse is None else -d_lse, delta.view(fully_masked.shape))
    return gradients.sinks_gradient(problem.sinks.detach().float(), result.lse, delta).to(problem.sinks.dtype)
