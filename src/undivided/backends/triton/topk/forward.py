"""The forward pass of top-k attention."""

import functools

from torch import Tensor

from undivided.backends.common import topk
from undivided.backends.common.layouts import Layout
from undivided.backends.common.operands import Operands
from undivided.backends.common.plans import Machine
from undivided.backends.common.results import Results
from undivided.backends.triton import calls, launch
from undivided.backends.triton.calls import address
from undivided.backends.triton.configs import Config
from undivided.backends.triton.topk import backward, tiles
from undivided.backends.triton.topk.arguments import ForwardArguments
from undivided.backends.triton.topk.splits import Splitter
from undivided.backends.triton.variants import Variant
from undivided.core.problem import Problem, Result, Sizes
from undivided.core.spec import Spec
from undivided.jit import structs


class ForwardPass:
    def __init__(self, spec: Spec, machine: Machine) -> None:
        self._spec, self._machine = spec, machine
        self._arguments = arguments = structs.new(ForwardArguments)
        self._lists, self._pages = arguments.lists, arguments.pages
        self._variant = variant = Variant.of(spec, machine.capability)
        axes = spec.options.axes
        q, kv = calls.operand(variant, axes.q, spec.dtype), calls.operand(variant, axes.kv, spec.kv_dtype)
        out = calls.operand(variant, axes.out, spec.out_dtype)
        self._operands = Operands(machine, (q, kv, kv), self._resize)
        self._results = Results(spec, machine, out, functools.partial(calls.lay_out_rows, arguments.call.out))
        self._writer = calls.CallWriter(spec, variant, arguments.call)
        self._splitter = Splitter(spec, machine, variant, arguments)
        self._may_read_v_in_k = tiles.may_read_v_in_k(variant)
        self._descales = [(x, getattr(arguments.descale, x[-1])) for x in spec.given if x.startswith("descale_")]
        self._loaded: dict[tuple[int, bool], tuple[Config, launch.Launch]] = {}

    def __call__(self, problem: Problem, out: Tensor | None) -> Result:
        indices = problem.indices
        assert indices is not None
        self._v_in_k = self._may_read_v_in_k and topk.v_starts_like_k(problem)
        details = topk.geometry(indices), self._v_in_k
        # Until the launches, nothing that the arguments point at may be freed.
        _tensors, (q, k, v) = self._operands.fit(problem, problem.sizes(), (problem.q, problem.k, problem.v), details)
        result = self._results.allocate(out)
        self._arguments.lse, self._lists.words = address(result.lse), indices.data_ptr()
        _copies = self._writer.point_at(problem, q, k, v, result.out.data_ptr(), address(result.stats))
        if problem.block_table is not None:
            self._pages.table = problem.block_table.data_ptr()
        for name, field in self._descales:
            calls.point_per_head(field, getattr(problem, name))
        _workspace = self._splitter.allocate() if self._is_split else None

        self._run(self._programs, self._machine.stream)
        if self._is_split:
            self._splitter.merge()
        return result

    def _resize(self, problem: Problem, sizes: Sizes, given: list[Layout]) -> None:
        pages, choice = self._pages, (sizes.heads // sizes.kv_heads, self._v_in_k)
        config, self._run = self._loaded.get(choice) or self._load(problem, *choice)
        self._writer.resize(sizes, *given)
        self._results.resize(sizes)
        topk.lay_out(self._lists, problem, sizes)
        if self._spec.paged:
            pages.per_sequence, pages.size, pages.total = sizes.seq_k // sizes.kv_rows, sizes.kv_rows, sizes.kv_batch
        count = tiles.count(config, sizes)
        chunks = self._splitter.resize(sizes, count, topk.places(problem, sizes))
        self._programs, self._is_split = count * chunks, chunks > 1

    def _load(self, problem: Problem, group: int, v_in_k: bool) -> tuple[Config, launch.Launch]:
        """The backward's kernel compiles too, while the rest of the model's forward runs."""
        config = tiles.forward(self._variant._replace(v_in_k=v_in_k), group)
        configs = [config]
        if self._spec.options.needs_grad:
            configs.append(tiles.backward(config.variant, group, backward.sums_dv(problem, v_in_k)))
        launch.compile_soon(configs, self._machine)
        self._loaded[group, v_in_k] = loaded = config, launch.bound(config, self._machine, self._arguments)
        return loaded
