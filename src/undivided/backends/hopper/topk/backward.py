"""The backward pass of top-k attention: the lists' table, preprocessing, topk_backward.cu, and the sums' conversion."""

import functools

import torch
from torch import Tensor

from undivided.backends.common import layouts
from undivided.backends.common.batches import BatchWriter
from undivided.backends.common.gradients import Gradient, own_stats
from undivided.backends.common.layouts import Layout
from undivided.backends.common.operands import Operand, Operands
from undivided.backends.common.plans import Machine
from undivided.backends.common.topk import geometry
from undivided.backends.hopper import backward_tiles, calls, launch
from undivided.backends.hopper.arguments import PrePost
from undivided.backends.hopper.backward import sinks_gradient
from undivided.backends.hopper.operands import ALIGNMENT, lay_out_rows
from undivided.backends.hopper.topk import lists, tiles
from undivided.backends.hopper.topk.arguments import TopkBackwardArguments
from undivided.backends.hopper.topk.configs import PANEL, panels
from undivided.core import axes
from undivided.core.problem import Gradients, Problem, Result, Sizes
from undivided.core.spec import Spec
from undivided.jit import structs


class TopkBackwardPass:
    def __init__(self, spec: Spec, machine: Machine) -> None:
        self._spec, self._machine, order = spec, machine, spec.options.axes
        self._arguments = arguments = structs.new(TopkBackwardArguments)
        self._pre_post = structs.new(PrePost)
        self._preprocess = launch.bound(backward_tiles.pre_post(spec, postprocess=False), machine, self._pre_post)
        self._bound = functools.cache(lambda config: launch.bound(config, machine, arguments))
        self._batch = BatchWriter(spec, arguments.batch)
        self._lists = lists.ListWriter(spec, machine, arguments.table, arguments.batch)
        calls.write_numbers(arguments.scoring, spec)
        orders = order.q, order.kv, order.kv, order.out, order.out
        self._operands = Operands(machine, [Operand(x, spec.dtype, ALIGNMENT // 2) for x in orders], self._resize)

    def __call__(self, problem: Problem, result: Result, d_out: Tensor, d_lse: Tensor | None) -> Gradients:
        assert problem.indices is not None
        machine, arguments, pre_post, sizes = self._machine, self._arguments, self._pre_post, problem.sizes()
        self._config = config = tiles.for_call(self._spec, problem, sizes)
        tensors = problem.q, problem.k, problem.v, result.out, d_out
        # Until the launches, nothing that the arguments point at may be freed.
        _kept, addresses = self._operands.fit(problem, sizes, tensors, (geometry(problem.indices), config))
        for field, address in zip(self._fields, addresses, strict=True):
            field.data = address
        stats, delta = own_stats(problem, result), machine.floats(sizes.batch * sizes.heads * sizes.seq_q)
        d_lse = None if d_lse is None else d_lse.contiguous()
        pre_post.d_out.data, pre_post.d_lse, pre_post.delta = addresses[-1], calls.address(d_lse), delta.data_ptr()
        arguments.statistics.base_and_shift, arguments.statistics.delta = stats.data_ptr(), delta.data_ptr()
        self._batch.point_at(problem)

        table = self._lists(problem)
        self._preprocess(self._pre_post_blocks, machine.stream)
        dq, dk, dv = self._by_keys(table) if config.by_keys else self._by_queries()

        d_sinks = None
        if problem.sinks is not None and problem.sinks.requires_grad:
            d_sinks = sinks_gradient(problem, result, delta, d_lse)
        return Gradients(dq, dk, dq.new_zeros(()).expand(problem.v.shape) if dv is None else dv, sinks=d_sinks)

    def _by_queries(self) -> tuple[Tensor, Tensor, Tensor | None]:
        (of_dq, of_dk, of_dv), config = self._gradients, self._config
        dq = self._machine.empty(*of_dq.geometry, self._spec.dtype)
        total = self._new_sum(of_dk, of_dv) if not config.joins_dv else self._new_sum(of_dk)
        self._arguments.dq.data, self._arguments.scattered_sum = dq.data_ptr(), total.data_ptr()
        self._bound(config)(self._blocks, self._machine.stream)
        dk, order = self._converted(total, of_dk, True), self._spec.options.axes.kv
        dv = None if config.joins_dv else self._converted(total[..., PANEL * panels(config.dim) :], of_dv, True)
        return dq, axes.restored(dk, order), None if dv is None else axes.restored(dv, order)

    def _by_keys(self, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (of_dq, of_dk, of_dv), arguments, (heads, entries) = self._gradients, self._arguments, self._lists.shape
        pieces, places = table[-heads * entries :].view(torch.int32).view(heads, entries).sort()
        of_queries, of_keys = self._new_sum(of_dq), self._new_sum(of_dk, of_dv)
        arguments.sorted_pieces, arguments.sorted_places = pieces.data_ptr(), places.data_ptr()
        arguments.scattered_sum, arguments.kept_sum = of_queries.data_ptr(), of_keys.data_ptr()
        self._bound(self._config)(self._blocks, self._machine.stream)
        order, of_values = self._spec.options.axes, of_keys[..., PANEL * panels(self._config.dim) :]
        return (
            axes.restored(self._converted(of_queries, of_dq, True), order.q),
            axes.restored(self._converted(of_keys, of_dk, False), order.kv),
            axes.restored(self._converted(of_values, of_dv, False), order.kv),
        )

    def _new_sum(self, *gradients: Gradient) -> Tensor:
        shape = *gradients[0].layout[:3], PANEL * sum(panels(x.layout.dim) for x in gradients)
        total = self._machine.empty(shape, layouts.contiguous_strides(shape), torch.float32)
        self._machine.clear(total.data_ptr(), total.numel())
        return total

    def _converted(self, total: Tensor, gradient: Gradient, is_scattered: bool) -> Tensor:
        """From a sum's first channels, as (batch, seq, heads, dim)."""
        layout, dim = gradient.layout, gradient.layout.dim
        converted = self._machine.empty(tuple(layout[:4]), tuple(layout[4:]), self._spec.dtype)
        if not is_scattered:
            return converted.copy_(total[..., :dim])
        in_order = total.unflatten(-1, (-1, 8, 2)).mT  # sixteens of two eights
        converted[..., : dim // 16 * 16].unflatten(-1, (dim // 16, 2, 8)).copy_(in_order[..., : dim // 16, :, :])
        if dim % 16:
            converted[..., -8:] = in_order[..., dim // 16, 0, :]
        return converted

    def _resize(self, problem: Problem, sizes: Sizes, given: list[Layout]) -> None:
        arguments, pre_post, config, order = self._arguments, self._pre_post, self._config, self._spec.options.axes
        q, k, v, _, d_out = given
        kept, streamed = (arguments.qk_tile, arguments.vdo_tile), (arguments.qk_block, arguments.vdo_block)
        (at_q, at_d_out), (at_k, at_v) = (streamed, kept) if config.by_keys else (kept, streamed)
        self._fields = at_q, at_k, at_v, pre_post.out, at_d_out
        for field, layout in zip((*self._fields, pre_post.d_out), (*given, d_out), strict=True):
            lay_out_rows(field, layout)
        self._gradients = Gradient(q, order.q), Gradient(k, order.kv), Gradient(v, order.kv)
        lay_out_rows(arguments.dq, self._gradients[0].layout)
        self._batch.resize(sizes)
        self._lists.resize(problem, sizes)
        arguments.kv_heads, pre_post.seq_q, pre_post.heads = sizes.kv_heads, q.seq, q.heads
        self._pre_post_blocks = q.batch * q.heads * -(-q.seq // backward_tiles.PRE_POST_ROWS)
        if config.by_keys:
            self._blocks = sizes.kv_heads * -(-self._lists.shape[1] // config.chunk)
        else:
            self._blocks = sizes.kv_heads * q.batch * q.seq * -(-(q.heads // k.heads) // config.tile_rows)
