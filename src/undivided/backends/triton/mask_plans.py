"""Brings a call's mask into the form that the kernels read, and plans its tiles, on the GPU and without a sync."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from undivided.backends import triton as backend
from undivided.backends.common.broadcasting import collapse, flat_batch, steps
from undivided.backends.common.kept_plans import kept
from undivided.backends.common.plans import Machine
from undivided.backends.triton import launch
from undivided.backends.triton.arguments import Mask, MaskBitsArguments, MaskPlan, MaskPlanArguments
from undivided.backends.triton.calls import address, point_per_head
from undivided.backends.triton.configs import Config, Tiles
from undivided.backends.triton.variants import Variant
from undivided.core.problem import Problem, Sizes
from undivided.core.spec import Spec
from undivided.jit import structs

_BITS_TILES = Tiles(32, 256, 8, 1)
_LINE = 64  # queries, which are two words of bits
_FEWEST_SORTED_TILES = 8


class PlannedMask(NamedTuple):
    mask: Mask
    plan: MaskPlan
    memory: tuple[Tensor | None, ...]  # all that they point at, but for the tensors of a `Mask`


def planning(spec: Spec, config: Config) -> Config:
    """The kernel that plans a mask for another's tiles."""
    variant, (rows, block, _, _) = config.variant, config.tiles
    bare = Variant.bare(variant.capability)
    shared = bare._replace(bits=variant.bits, intervals=variant.intervals, key_block=variant.key_block)
    # Whether a block is full depends on the padding in its tile, and decides the order in which blocks are summed.
    all_partial = spec.options.deterministic and config.function == "forward"
    return Config("make_plan", shared, Tiles(rows, block, 8, 1), config.by_keys, all_partial=all_partial)


def kernels(spec: Spec, configs: Sequence[Config]) -> list[Config]:
    """Those that run before these."""
    of_booleans = [_making_bits(configs[0].variant.capability)] if "mask" in spec.given else []
    return [*of_booleans, *(planning(spec, config) for config in configs if spec.masked)]


def _making_bits(capability: tuple[int, int]) -> Config:
    return Config("make_bits", Variant.bare(capability), _BITS_TILES)


class MaskPlanner:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._bits, self._arguments = structs.new(MaskBitsArguments), structs.new(MaskPlanArguments)
        self._mask, self._plan, self._extent = self._arguments.mask, self._arguments.plan, self._arguments.extent
        self._flags, self._words, self._lists = self._bits.flags.start, self._mask.bits, self._plan.lists
        self._bound = functools.cache(functools.partial(_bound, machine, self._bits, self._arguments))
        self._geometry: Hashable = None

    def __call__(self, problem: Problem, sizes: Sizes, plannings: Sequence[Config]) -> list[PlannedMask]:
        if problem.mask is None:
            return [kept(problem, sizes, x, functools.partial(self._of_forms, problem, sizes, x)) for x in plannings]
        memory = self._make_bits(problem.mask, problem.batch_shape)
        return [self._planned(sizes, config, memory) for config in plannings]

    def _make_bits(self, flags: Tensor, batch_shape: tuple[int, ...] | None) -> tuple[Tensor, Tensor | None]:
        table = None
        if batch_shape is not None:
            flags, table = flat_batch(collapse(flags), batch_shape)
        geometry = flags.shape, flags.stride()
        if geometry != self._geometry:
            self._geometry = None
            self._resize_booleans(flags)
            self._geometry = geometry
        bits = self._machine.empty((self._bit_entries,), (1,), torch.int64)
        self._flags.data, self._mask.batch_table = flags.data_ptr(), address(table)
        self._bits.words = self._words.data = bits.data_ptr()
        self._launch_bits(self._bit_programs, self._machine.stream)
        return bits, table

    def _resize_booleans(self, flags: Tensor) -> None:
        strides, source, extent = steps(flags), self._bits.flags, self._bits.extent
        batch, heads, seq_q, seq_k = (size if step else 1 for size, step in zip(flags.shape, strides, strict=True))
        source.start.batch_stride, source.start.head_stride, source.row_stride, source.key_stride = strides
        extent.heads, extent.seq_q, extent.seq_k = heads, seq_q, seq_k
        lines = -(-seq_q // _LINE)
        self._batch, self._heads, self._bit_entries = batch, heads, batch * heads * lines * seq_k
        self._launch_bits = self._bound(_making_bits(backend.target(self._machine.capability)))
        self._bit_programs = 2 * batch * heads * lines * -(-seq_k // _BITS_TILES.block)
        self._lay_out_bits(
            ((batch > 1) * heads * lines * seq_k, (heads > 1) * lines * seq_k, (lines > 1) * seq_k, seq_k > 1)
        )

    def _of_forms(self, problem: Problem, sizes: Sizes, config: Config) -> PlannedMask:
        """A spec has the same forms in every call."""
        intervals, bits = problem.mask_intervals, problem.mask_bits
        if intervals is not None:
            point_per_head(self._mask.intervals, intervals)
        if bits is not None:
            self._lay_out_bits(steps(bits))
            self._words.data = bits.data_ptr()
        self._batch, self._heads = (max(x.shape[axis] for x in (intervals, bits) if x is not None) for axis in (0, 1))
        return self._planned(sizes, config, ())

    def _lay_out_bits(self, strides: Sequence[int]) -> None:
        """From strides that count 64 bits."""
        words, mask = self._words, self._mask
        words.batch_stride, words.head_stride, mask.line_stride, mask.key_stride = (2 * x for x in strides)

    def _planned(self, sizes: Sizes, config: Config, memory: tuple[Tensor | None, ...]) -> PlannedMask:
        machine, extent, batch, heads = self._machine, self._extent, self._batch, self._heads
        extent.heads, extent.seq_q, extent.seq_k = heads, sizes.seq_q, sizes.seq_k
        own, other = (sizes.seq_k, sizes.seq_q) if config.by_keys else (sizes.seq_q, sizes.seq_k)
        tiles, blocks = -(-own // config.tiles.rows), -(-other // config.tiles.block)
        entries = tiles * 3 * (blocks + 1)  # in the lists of a head
        lists = machine.empty((batch * heads * entries,), (1,), torch.int32)
        costs = machine.empty((batch, heads, tiles), (heads * tiles, tiles, 1), torch.int32)
        self._lists.batch_stride, self._lists.head_stride = (batch > 1) * heads * entries, (heads > 1) * entries
        self._lists.data, self._plan.blocks, self._arguments.costs = lists.data_ptr(), blocks, costs.data_ptr()
        self._bound(config)(batch * heads * tiles, machine.stream)

        plan, order = structs.copy(self._plan), None
        if tiles >= _FEWEST_SORTED_TILES:
            order = costs.argsort(descending=True)
            point_per_head(plan.order, order)
        return PlannedMask(structs.copy(self._mask), plan, (lists, order, *memory))


def _bound(machine: Machine, bits: MaskBitsArguments, plan: MaskPlanArguments, config: Config) -> launch.Launch:
    return launch.bound(config, machine, bits if config.function == "make_bits" else plan)
