"""Brings a call's mask into the form that the kernels read, and plans its tiles, on the GPU and without a sync."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from undivided.backends.common.broadcasting import collapse, flat_batch, steps
from undivided.backends.common.kept_plans import kept
from undivided.backends.common.plans import Machine
from undivided.backends.hopper import configs, launch
from undivided.backends.hopper.arguments import Mask, MaskBitsArguments, MaskPlanArguments, PerHead
from undivided.core.problem import Problem, Sizes
from undivided.core.spec import Spec
from undivided.jit import driver, structs

_CELL = 64
_WORD = 32  # cells
_TILE = 2 * _CELL
_KEYS_PER_THREAD = 4  # in mask_bits.cu
_ENTRY_BYTES = 8  # of a word of bits, a word of cells, an interval, and a tile's rank with its scratch


class PlannedMask(NamedTuple):
    arguments: MaskPlanArguments
    memory: Tensor  # of its plans, and of its bits if they were made for it
    batch_table: Tensor | None = None


def kernels(spec: Spec, sizes: Sizes) -> list[configs.Config]:
    """Those that such a call may launch."""
    if not spec.masked:
        return []
    of_booleans = [configs.MaskBits(aligned=aligned) for aligned in (False, True)] if "mask" in spec.given else []
    return [*of_booleans, *_planning(sizes.seq_q, sizes.seq_k, spec.options.mask_key_block)]


def _planning(seq_q: int, seq_k: int, key_block: int) -> list[configs.MaskPlan]:
    is_one_launch = max(seq_q, seq_k) <= _CELL * _WORD
    first = configs.MaskPlan(classify=True, sort=is_one_launch, mask_key_block=key_block)
    return [first] if is_one_launch else [first, configs.MaskPlan(classify=False, sort=True)]


class MaskPlanner:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._bits, self._plan = structs.new(MaskBitsArguments), structs.new(MaskPlanArguments)
        plan = self._plan
        self._parts = plan.by_queries.cells, plan.by_keys.cells, plan.by_queries.order, plan.by_keys.order
        self._source, self._mask_bits = self._bits.source, plan.mask.bits
        self._bound = functools.cache(functools.partial(_bound, machine, self._bits, plan))
        self._geometry: Hashable = None

    def __call__(self, problem: Problem, sizes: Sizes) -> PlannedMask:
        if problem.mask is not None:
            return self._of_booleans(problem.mask, problem.batch_shape, sizes)
        return kept(problem, sizes, __name__, lambda: self._of_forms(problem, sizes))

    def _of_booleans(self, flags: Tensor, batch_shape: tuple[int, ...] | None, sizes: Sizes) -> PlannedMask:
        table = None
        if batch_shape is not None:
            flags, table = flat_batch(collapse(flags), batch_shape)
        address = flags.data_ptr()
        geometry = flags.shape, flags.stride(), address % _KEYS_PER_THREAD, sizes.seq_q, sizes.seq_k
        if geometry != self._geometry:
            self._geometry = None
            self._resize_booleans(flags, sizes)
            self._geometry = geometry
        memory = self._machine.empty((self._plan_entries + self._bit_entries,), (1,), torch.int64)
        self._source.data = address
        self._bits.bits = self._mask_bits.data = memory.data_ptr() + _ENTRY_BYTES * self._plan_entries
        self._make_bits(self._bit_blocks, self._machine.stream)
        return self._planned(memory, table)

    def _of_forms(self, problem: Problem, sizes: Sizes) -> PlannedMask:
        intervals, bits = problem.mask_intervals, problem.mask_bits
        point_at_forms(self._plan.mask, intervals, bits)
        batch, heads = (max(x.shape[axis] for x in (intervals, bits) if x is not None) for axis in (0, 1))
        self._resize_plans(batch, heads, sizes, problem.options.mask_key_block)
        return self._planned(self._machine.empty((self._plan_entries,), (1,), torch.int64), None)

    def _planned(self, memory: Tensor, table: Tensor | None) -> PlannedMask:
        start = memory.data_ptr()
        for part, offset in zip(self._parts, self._offsets, strict=True):
            part.data = start + offset
        for run, blocks in self._planning:
            run(blocks, self._machine.stream)
        return PlannedMask(structs.copy(self._plan), memory, table)

    def _resize_booleans(self, flags: Tensor, sizes: Sizes) -> None:
        strides, arguments = steps(flags), self._bits
        batch, heads, seq_q, seq_k = (size if step else 1 for size, step in zip(flags.shape, strides, strict=True))
        lines = -(-seq_q // _CELL)
        _lay_out(self._source, *strides[:2])
        arguments.query_stride, arguments.key_stride = strides[2:]
        arguments.heads, arguments.seq_q, arguments.seq_k = heads, seq_q, seq_k
        arguments.threads = batch * heads * lines * -(-seq_k // _KEYS_PER_THREAD)
        aligned = strides[3] == 1 and all(x % _KEYS_PER_THREAD == 0 for x in (flags.data_ptr(), seq_k, *strides[:3]))
        config = configs.MaskBits(aligned=aligned)
        self._make_bits, self._bit_blocks = self._bound(config), -(-arguments.threads // config.threads)
        self._bit_entries = batch * heads * lines * seq_k
        of_bits = (batch > 1) * heads * lines * seq_k, (heads > 1) * lines * seq_k, (lines > 1) * seq_k, seq_k > 1
        _lay_out_bits(self._plan.mask, of_bits)
        self._resize_plans(batch, heads, sizes)

    def _resize_plans(self, batch: int, heads: int, sizes: Sizes, key_block: int = 1) -> None:
        plan, seq_q, seq_k = self._plan, sizes.seq_q, sizes.seq_k
        plan.heads, plan.seq_q, plan.seq_k = heads, seq_q, seq_k
        plan.by_keys.words = query_words = -(-seq_q // (_CELL * _WORD))
        plan.by_queries.words = key_words = -(-seq_k // (_CELL * _WORD))
        plan.by_queries.tiles, plan.by_keys.tiles = tiles = -(-seq_q // _TILE), -(-seq_k // _TILE)

        # The entries of a head in each part. An order's strides count halves of an entry.
        cells, self._offsets, self._plan_entries = _WORD * query_words * key_words, [], 0
        for part, entries, items in zip(self._parts, (cells, cells, *tiles), (1, 1, 2, 2), strict=True):
            _lay_out(part, (batch > 1) * heads * entries * items, (heads > 1) * entries * items)
            self._offsets.append(_ENTRY_BYTES * self._plan_entries)
            self._plan_entries += batch * heads * entries
        self._planning = [
            (self._bound(config), batch * heads * (query_words * key_words if config.classify else 2))
            for config in _planning(seq_q, seq_k, key_block)
        ]


def point_at_forms(mask: Mask, intervals: Tensor | None, bits: Tensor | None) -> None:
    """A spec has the same forms in every call."""
    if intervals is not None:
        batch_stride, head_stride, *_ = steps(intervals)
        _lay_out(field := mask.intervals, batch_stride // 2, head_stride // 2)
        field.data, mask.intervals_per_key = intervals.data_ptr(), intervals.shape[3]
    if bits is not None:
        _lay_out_bits(mask, steps(bits))
        mask.bits.data = bits.data_ptr()


def _lay_out_bits(mask: Mask, strides: Sequence[int]) -> None:
    _lay_out(mask.bits, *strides[:2])
    mask.cell_stride, mask.key_stride = strides[2:]


def _bound(machine: Machine, bits: MaskBitsArguments, plan: MaskPlanArguments, config: configs.Config) -> driver.Launch:
    return launch.bound(config, machine, bits if isinstance(config, configs.MaskBits) else plan)


def _lay_out(field: PerHead, batch_stride: int, head_stride: int) -> None:
    field.batch_stride, field.head_stride = batch_stride, head_stride
