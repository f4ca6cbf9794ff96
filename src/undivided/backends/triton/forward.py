"""The forward pass."""

import functools
from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

from undivided.backends.common.layouts import Layout
from undivided.backends.common.operands import Operands
from undivided.backends.common.plans import Machine
from undivided.backends.common.results import Results
from undivided.backends.common.topk import v_starts_like_k
from undivided.backends.triton import backward, bias_gradients, calls, launch, mask_plans, tf32, tiles, trees
from undivided.backends.triton.arguments import ForwardArguments
from undivided.backends.triton.calls import address
from undivided.backends.triton.configs import Config
from undivided.backends.triton.functions.writer import FunctionWriter
from undivided.backends.triton.splits import SplitWriter
from undivided.backends.triton.variants import Variant, intervals_per_key, may_read_v_in_k
from undivided.core.problem import Problem, Result, Sizes
from undivided.core.spec import Spec
from undivided.jit import structs

_MOST_PACKED_ROWS = 2**30  # of a group's heads together, whose numbers must fit 32 bits


def row_class(spec: Spec, rows: int) -> int:
    """Other tiles round differently, and the backward pass must find the very same scores."""
    return tiles.ANY_ROWS if spec.options.deterministic or spec.options.needs_grad else tiles.row_class(rows)


def kernels(spec: Spec, config: Config, is_split: bool) -> list[Config]:
    """A forward kernel, and those that run with it."""
    depths = [trees.making_depths(config.variant.capability)] if trees.needs_depths(spec) else []
    merge = [tiles.merge(config.variant)] if is_split else []
    return [config, *depths, *mask_plans.kernels(spec, [config]), *merge]


def _keeps_heads_apart(spec: Spec, longest: int) -> bool:
    """In a tile of several heads, a score function would work out for each pair what depends on the head and the key.

    A paged batch may have short sequences beside its longest, and a deterministic one must not go by that.
    """
    options = spec.options
    is_long = longest > tiles.ROW_CLASSES[1] and not (spec.paged or options.deterministic)
    return spec.score is not None and (options.needs_grad or is_long)


class _Kernels(NamedTuple):
    main: launch.Launch
    merge: launch.Launch | None
    plannings: list[Config]


class ForwardPass:
    def __init__(self, spec: Spec, machine: Machine) -> None:
        self._spec, self._machine = spec, machine
        self._arguments = arguments = structs.new(ForwardArguments)
        self._call, self._grid, self._pages = arguments.call, arguments.grid, arguments.pages
        variant, axes = Variant.of(spec, machine.capability), spec.options.axes
        q, kv = calls.operand(variant, axes.q, spec.dtype), calls.operand(variant, axes.kv, spec.kv_dtype)
        out = calls.operand(variant, axes.out, spec.out_dtype)
        self._operands = Operands(machine, (q, kv, kv), self._resize)
        self._results = Results(spec, machine, out, functools.partial(calls.lay_out_rows, arguments.call.out))
        self._writer = calls.CallWriter(spec, variant, arguments.call)
        self._splits = SplitWriter(spec, machine, arguments.splits, variant.chunk_width)
        self._plan_mask = mask_plans.MaskPlanner(machine) if spec.masked else None
        self._write_tree = trees.TreeWriter(spec, machine, arguments) if variant.tree else None
        self._write_function = FunctionWriter(spec.score, False, arguments.of_score) if spec.score else None
        self._may_read_v_in_k = may_read_v_in_k(spec)
        self._descales = [(x, getattr(arguments.descale, x[-1])) for x in spec.given if x.startswith("descale_")]
        self._packs_gqa = not (spec.masked or spec.biased or variant.dropout)
        self._may_take_tf32 = variant.bf16x6
        self._is_tf32_allowed = False
        self._configs: dict[tuple[int, int, bool, bool, bool], Config] = {}
        self._loaded: dict[tuple[Config, bool], _Kernels] = {}

    def __call__(self, problem: Problem, out: Tensor | None) -> Result:
        arguments, stream, sizes = self._arguments, self._machine.stream, problem.sizes()
        tree, starts_alike = problem.tree_mask, self._may_read_v_in_k and v_starts_like_k(problem)
        details: Hashable
        details = problem.max_seqlen_q, intervals_per_key(problem), starts_alike, tree is None or tree.shape[-1]
        if self._may_take_tf32:
            self._is_tf32_allowed = tf32.for_forward(self._spec.options.needs_grad)
            details = details, self._is_tf32_allowed
        # Until the launches, nothing that the arguments point at may be freed.
        _tensors, (q, k, v) = self._operands.fit(problem, sizes, (problem.q, problem.k, problem.v), details)
        main, merge, plannings = self._kernels
        result = self._results.allocate(out)
        arguments.lse = address(result.lse)
        _copies = self._writer.point_at(problem, q, k, v, result.out.data_ptr(), address(result.stats))
        if problem.block_table is not None:
            self._pages.table = problem.block_table.data_ptr()
        for name, field in self._descales:
            calls.point_per_head(field, getattr(problem, name))
        if self._plan_mask:
            (planned,) = self._plan_mask(problem, sizes, plannings)
            self._call.mask, arguments.plan = planned.mask, planned.plan
        if self._write_tree and tree is not None:
            _depths = self._write_tree(tree, sizes)
        if self._write_function:
            self._write_function(problem.score_tensors or ())
        _workspace = self._splits.allocate() if merge else None

        main(self._programs, stream)
        if merge:
            merge(self._splits.merging_programs, stream)
        return result

    def _resize(self, problem: Problem, sizes: Sizes, given: list[Layout]) -> None:
        spec, splits, pages, group = self._spec, self._splits, self._pages, sizes.heads // sizes.kv_heads
        pack_gqa = group if self._packs_gqa and sizes.seq_q * group <= _MOST_PACKED_ROWS else 1
        longest = min(problem.max_seqlen_q or sizes.seq_q, sizes.seq_q)
        if problem.tree_mask is not None:
            longest = min(longest, problem.tree_mask.shape[-1])
        if _keeps_heads_apart(spec, longest):
            pack_gqa = 1
        one_head = spec.score is not None and pack_gqa == 1
        v_in_k = self._may_read_v_in_k and v_starts_like_k(problem)
        # A few queries gain little from TF32, and PyTorch's product with a vector does not take it.
        in_tf32 = self._is_tf32_allowed and row_class(spec, longest) > tiles.ROW_CLASSES[0]
        rows, intervals = row_class(spec, longest * pack_gqa), intervals_per_key(problem)
        size_class = rows, intervals, v_in_k, in_tf32, one_head
        if (config := self._configs.get(size_class)) is None:
            variant = Variant.of(spec, self._machine.capability, intervals, v_in_k)._replace(tf32=in_tf32)
            config = self._configs[size_class] = tiles.forward(variant, rows)._replace(one_head=one_head)

        self._writer.resize(sizes, *given)
        self._results.resize(sizes)
        if spec.paged:
            pages.per_sequence, pages.size, pages.total = sizes.seq_k // sizes.kv_rows, sizes.kv_rows, sizes.kv_batch
        splits.resize(sizes, config, pack_gqa, longest)
        programs = calls.lay_out_grid(self._grid, spec, sizes, config, pack_gqa, self._machine.sms, pack_gqa)
        self._programs, is_split = programs + splits.added_programs, splits.merging_programs > 0
        self._kernels = self._loaded.get((config, is_split)) or self._load(config, is_split, problem)

    def _load(self, config: Config, is_split: bool, problem: Problem) -> _Kernels:
        """The backward's kernels compile too, while the rest of the model's forward runs."""
        spec, machine, arguments = self._spec, self._machine, self._arguments
        launch.compile_soon(kernels(spec, config, is_split), machine)
        if spec.options.needs_grad:
            launch.compile_soon(backward.kernels(spec, config.variant, bias_gradients.axes_of(problem.bias)), machine)
        self._loaded[config, is_split] = _Kernels(
            launch.bound(config, machine, arguments),
            launch.bound(tiles.merge(config.variant), machine, arguments) if is_split else None,
            [mask_plans.planning(spec, config)],
        )
        return self._loaded[config, is_split]
