"""The forward pass."""

from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

from undivided.backends.common import topk
from undivided.backends.common.layouts import Layout
from undivided.backends.common.operands import Operand
from undivided.backends.common.plans import Machine
from undivided.backends.common.results import Results
from undivided.backends.hopper import backward_tiles, calls, forward_tiles, fp8, launch, mask_plans, trees
from undivided.backends.hopper.arguments import ForwardArguments
from undivided.backends.hopper.configs import GROUP_ROWS, Config, Forward
from undivided.backends.hopper.operands import ALIGNMENT, OperandMap, OperandRows, lay_out_map, lay_out_rows
from undivided.backends.hopper.size_classes import SizeClass, of_lists, size_class
from undivided.backends.hopper.splits import SplitWriter
from undivided.backends.hopper.topk import lists
from undivided.backends.hopper.topk import tiles as topk_tiles
from undivided.core import torch_internals
from undivided.core.problem import Problem, Result, Sizes
from undivided.core.spec import Spec
from undivided.jit import driver, structs

Hints = tuple[bool, int | None, bool]  # the last arguments of `size_class`
_NO_HINTS = False, None, False


def kernels(config: Forward) -> list[Config]:
    """A forward kernel, and those that run with it."""
    return [config, *trees.kernels(config), *([fp8.transposing(config)] if config.fp8_mma else [])]


class _Kernels(NamedTuple):
    """Those of one class of sizes."""

    config: Forward
    is_staged: bool
    main: driver.Launch
    fp8_operands: fp8.Fp8Operands | None


class ForwardPass:
    def __init__(self, spec: Spec, machine: Machine) -> None:
        self._spec, self._machine, axes = spec, machine, spec.options.axes
        self._arguments = arguments = structs.new(ForwardArguments)
        self._q = OperandMap(arguments.q, axes.q)
        self._maps = OperandMap(arguments.k, axes.kv), OperandMap(arguments.v, axes.kv)
        self._rows = OperandRows(arguments.k_rows, axes.kv), OperandRows(arguments.v_rows, axes.kv)
        self._k: OperandMap | OperandRows
        self._v: OperandMap | OperandRows
        self._tree = trees.TreeWriter(spec, machine, arguments.call) if spec.tree else None
        call = arguments.call
        self._lists = lists.ListWriter(spec, machine, call.table, call.batch, call.pages) if spec.indexed else None
        self._out_map, self._out = driver.TensorMapWriter(arguments.out_map), arguments.out
        self._call = calls.CallWriter(spec, machine, arguments.call)
        self._schedule = arguments.call.schedule
        self._read_scores = calls.score_reader(spec, machine)
        self._splits = SplitWriter(spec, machine, arguments.call.splits)
        self._results = Results(spec, machine, Operand(axes.out, spec.out_dtype, ALIGNMENT // 2), self._lay_out_output)
        self._may_share_keys = forward_tiles.may_read_v_in_k(spec)
        self._is_v_like_k = spec.dim == spec.dim_v  # in its shape, and without FP8 queries in its box
        # Than Q and K tell.
        self._has_more_sizes = spec.packed or spec.paged or spec.masked or spec.indexed or self._may_share_keys
        self._by_class: dict[SizeClass, _Kernels] = {}
        self._kernels: _Kernels | None = None
        self._geometry: Hashable = None
        self._queries: Hashable = None

    def __call__(self, problem: Problem, out: Tensor | None) -> Result:
        machine, q, k, v = self._machine, problem.q, problem.k, problem.v
        more_sizes = self._more_sizes(problem) if self._has_more_sizes else None
        geometry = q.shape, k.shape, q.stride(), k.stride(), v.stride(), more_sizes
        at_q, at_k, at_v = q.data_ptr(), k.data_ptr(), v.data_ptr()
        is_as_before = geometry == self._geometry and not (at_q | at_k | at_v) % ALIGNMENT
        if not is_as_before:
            self._geometry = None
            self._resize(problem, more_sizes[0] if more_sizes else _NO_HINTS)
        assert self._kernels is not None
        config, is_staged, main, fp8_operands = self._kernels

        result = out, lse, stats, _ = self._results.allocate(out)
        if lse is not None:
            self._arguments.lse, self._arguments.stats = lse.data_ptr(), 0 if stats is None else stats.data_ptr()
        self._out.data = address = out.data_ptr()
        if is_staged:
            self._out_map.point_at(address)

        # Until the launches, nothing that the arguments point at may be freed.
        inputs = self._read_scores and self._read_scores(problem, self._sizes)
        _counters = self._call.point_at(problem, inputs)
        if problem.score_tensors is not None:
            self._call.point_at_score(problem, config)
        _workspace = config.split and self._splits.allocate()
        _depths = self._tree and self._tree.point_at(problem)
        _table = self._lists and self._lists(problem)
        if is_as_before:
            self._q.point_at(at_q)
            self._k.point_at(at_k)
            self._v.point_at(at_v)
        elif fp8_operands:
            v, _sums = fp8_operands(v)
            q, k, v = map(OperandMap.describe_anew, (self._q, *self._maps), (q, k, v))
        else:
            of_q, of_k, q_strides, k_strides, v_strides, _ = geometry
            q, k = self._q.describe(q, of_q, q_strides, at_q), self._k.describe(k, of_k, k_strides, at_k)
            is_v_like_k = self._is_v_like_k and v_strides == k_strides and k is problem.k and not config.gathers
            if is_v_like_k and not at_v % ALIGNMENT:
                self._maps[1].describe_like(self._maps[0], at_v)
            else:
                v = self._v.describe(v, v.shape, v_strides, at_v)
            if q is problem.q and k is problem.k and v is problem.v:  # or the next call needs copies too
                self._geometry = geometry
        main(self._blocks, machine.stream)
        return result

    def _more_sizes(self, problem: Problem) -> tuple[Hints, Hashable, Hashable, Hashable]:
        offsets, table, indices = problem.cu_seqlens_q, problem.block_table, problem.indices
        v_in_k = self._may_share_keys and topk.v_starts_like_k(problem)
        hints = v_in_k, problem.max_seqlen_q, self._spec.masked and _mask_has_heads(problem)
        return (
            hints,
            offsets is None or offsets.shape,
            table is None or table.shape,
            indices is None or topk.geometry(indices),
        )

    def _resize(self, problem: Problem, hints: Hints) -> None:
        spec, sms = self._spec, self._machine.sms
        self._sizes = sizes = problem.sizes()
        keys = sizes.seq_k  # that a tile may stream
        if self._lists is None:
            of_sizes = size_class(spec, sizes, sms, *hints)
        else:
            piece = lists.piece(spec, sizes)
            keys = piece * lists.width(spec, problem, sizes)
            of_sizes = of_lists(spec, sizes, sms, hints[0], piece, keys)
        kernels = self._by_class.get(of_sizes) or self._load(of_sizes, problem, sizes)
        config, queries = kernels.config, (sizes.batch, sizes.seq_q, sizes.heads)
        if kernels is not self._kernels:
            self._switch_to(kernels)
        if queries != self._queries:
            self._results.resize(sizes)
            self._queries = queries
        self._call.resize(sizes)
        if self._lists is not None:
            self._lists.resize(problem, sizes)
        self._schedule.takes_turns = of_sizes.has_tiny_tiles
        jobs = calls.tiles(spec, sizes, sizes.seq_q, sizes.heads, config.tile_span) // config.pack_gqa
        if config.split:
            jobs += self._splits.resize(sizes, config, keys)
        self._blocks = config.blocks(jobs, sms)

    def _switch_to(self, kernels: _Kernels) -> None:
        config = kernels.config
        self._q.set_box(config.group_span, config.pack_gqa)
        (k, v), rows = self._maps, config.piece or config.block_k
        k.set_box(rows, from_memory=config.reads_once)
        v.set_box(config.dim_v if config.fp8_mma else rows, from_memory=config.reads_once)
        self._k, self._v = self._rows if config.gathers else self._maps
        self._call.set_blocks(config.block_k, config.row_bytes, config.pack_gqa)
        self._kernels = kernels

    def _lay_out_output(self, out: Layout) -> None:
        lay_out_rows(self._out, out)
        lay_out_map(self._out_map, out, 2, GROUP_ROWS)

    def _load(self, of_sizes: SizeClass, problem: Problem, sizes: Sizes) -> _Kernels:
        """The backward's kernels compile too, while the rest of the model's forward runs."""
        spec, machine, arguments = self._spec, self._machine, self._arguments
        choices = forward_tiles.choices(spec, of_sizes)
        needs_grad, (best,) = spec.options.needs_grad, choices[0]
        of_backward = self._backward_kernels(problem) if needs_grad else []
        launch.compile_soon([*kernels(best), *mask_plans.kernels(spec, sizes), *of_backward, *launch.likely(choices)])
        if needs_grad and launch.leaves_time(best):
            torch_internals.import_for_backward()
        (config,) = launch.first_with_room(choices)
        self._by_class[of_sizes] = _Kernels(
            config,
            config.staged,
            launch.bound(config, machine, arguments),
            fp8.Fp8Operands(config, machine, arguments, spec.options.axes.kv) if config.fp8_mma else None,
        )
        return self._by_class[of_sizes]

    def _backward_kernels(self, problem: Problem) -> list[Config]:
        if self._spec.indexed:
            return topk_tiles.kernels_for(self._spec, problem)
        return backward_tiles.kernels_for(self._spec, problem, self._machine)


def _mask_has_heads(problem: Problem) -> bool:
    if problem.mask is not None:
        return problem.mask.shape[-3] > 1 and problem.mask.stride(-3) != 0
    return any(x is not None and x.shape[1] > 1 for x in (problem.mask_intervals, problem.mask_bits))
