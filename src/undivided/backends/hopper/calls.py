"""Fills `Call`: what the forward and backward kernels both know about a call."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from undivided.backends.common import biases, dropout
from undivided.backends.common.batches import BatchWriter
from undivided.backends.common.biases import Bias
from undivided.backends.common.broadcasting import steps
from undivided.backends.common.expressions import tensors
from undivided.backends.common.layouts import Layout
from undivided.backends.common.plans import Machine
from undivided.backends.common.precision import floats
from undivided.backends.hopper import variants
from undivided.backends.hopper.arguments import Call, Scoring
from undivided.backends.hopper.configs import GROUP_ROWS, MainLoop
from undivided.backends.hopper.mask_plans import MaskPlanner, PlannedMask
from undivided.backends.hopper.operands import lay_out_map
from undivided.backends.hopper.source import STREAM_SLOTS
from undivided.core.problem import Problem, Sizes
from undivided.core.spec import Spec
from undivided.core.torch_internals import PER_THREAD_STREAM
from undivided.jit import driver

_L2_BUDGET = 24 << 20  # of 50 MB, in two halves that each keep a copy of what their SMs read

_LONG_PAIRS = 1 << 27  # of a call that lasts some 50 µs, unless it skips most of them

_SLOTS_LEFT_TO_STREAMS = 256  # however many graphs are captured

# For each context, stream and capture, which of a kernel's own counters its launches use.
_stream_slots: defaultdict[tuple[int, int, int], int] = defaultdict(itertools.count().__next__)


def tiles(spec: Spec, sizes: Sizes, seq: int, heads: int, tile_rows: int) -> int:
    """Of a tensor with so many rows and heads. For packed sequences, about the most that there can be."""
    return heads * (sizes.batch * -(-seq // tile_rows) + spec.packed * sizes.sequences)


class ScoreInputs(NamedTuple):
    """In the form that the kernels read. Some may be copies, which this keeps alive until the launches."""

    mask: PlannedMask | None
    bias: Bias | None
    slopes: Tensor | None
    sinks: Tensor | None


def score_reader(spec: Spec, machine: Machine) -> Callable[[Problem, Sizes], ScoreInputs] | None:
    """None for a spec without any such input."""
    plan_mask, bias_dtype = MaskPlanner(machine) if spec.masked else None, spec.kernel_bias_dtype

    def read(problem: Problem, sizes: Sizes) -> ScoreInputs:
        bias, slopes, sinks = problem.bias, problem.alibi_slopes, problem.sinks
        return ScoreInputs(
            plan_mask(problem, sizes) if plan_mask else None,
            None if bias is None or bias_dtype is None else biases.readable(bias, bias_dtype, problem.batch_shape),
            None if slopes is None else floats(slopes),
            None if sinks is None else floats(sinks),
        )

    return read if spec.masked or spec.biased or spec.alibi or spec.sinks else None


class CallWriter:
    """For a kernel whose tiles are of queries, or with `by_keys` of keys."""

    def __init__(self, spec: Spec, machine: Machine, call: Call, by_keys: bool = False) -> None:
        self._spec, self._machine, self._call, self._by_keys = spec, machine, call, by_keys
        # Each use of a nested struct would make a new object.
        self._scoring, self._schedule, self._pages = call.scoring, call.schedule, call.pages
        self._batch, self._bias_map = BatchWriter(spec, call.batch), driver.TensorMapWriter(call.bias)
        self._descales = [(name, getattr(call, name)) for name in spec.given if name.startswith("descale_")]
        write_numbers(call.scoring, spec)
        # Where all tiles of a head cost the same, the last section needs no more heads than the others. Under a mask,
        # a few dear tiles may have to be balanced by many cheap ones.
        self._last_section_bytes = _L2_BUDGET * (2 if spec.masked else spec.options.right is not None)
        self._has_fields, self._has_packed_keys = bool(spec.given), spec.packed and not spec.paged
        self._counts_in = 0  # the context whose stream 0 has the counter that the schedule names, if any has
        self._of_bias: Hashable = None

    def set_blocks(self, rows: int, row_bytes: int, pack_gqa: int = 1, ordered: bool = False) -> None:
        """For a kernel whose blocks have so many rows, which take `row_bytes` each in L2."""
        self._bias_box = (rows, 1) if self._by_keys else (GROUP_ROWS // pack_gqa, pack_gqa)
        # Ordered tiles of a triangle are half as long, so it takes twice the heads to keep them as far apart.
        section_bytes = (
            _L2_BUDGET * (1 + (self._spec.options.right is not None)) if ordered else self._last_section_bytes
        )
        self._schedule.last_section_rows = section_bytes // row_bytes

    def resize(self, sizes: Sizes) -> None:
        """Also after `set_blocks`."""
        self._sizes, self._of_bias = sizes, None
        self._batch.resize(sizes)
        keys = sizes.seq_k // sizes.sequences if self._has_packed_keys else sizes.seq_k
        self._schedule.is_long = sizes.batch * sizes.heads * sizes.seq_q * keys >= _LONG_PAIRS
        if self._spec.paged:
            self._pages.per_sequence, self._pages.size = sizes.seq_k // sizes.kv_rows, sizes.kv_rows
            self._pages.count, self._pages.sequences = sizes.kv_batch, sizes.sequences

    def point_at_score(self, problem: Problem, config: MainLoop, sums: tensors.Sums | None = None) -> None:
        values = tensors.values(config.score_code.arguments, problem.score_tensors or (), sums)
        self._call.score_arguments[: len(values)] = values

    def point_at(self, problem: Problem, inputs: ScoreInputs | None) -> Tensor | None:
        """Returns counters, if it had to make some, which must stay alive until the launch."""
        if self._has_fields:
            self._batch.point_at(problem)
            if inputs is not None:
                self._point_at_inputs(inputs)
            if problem.seed is not None:
                self._scoring.seed = problem.seed.data_ptr()
            if problem.block_table is not None:
                self._pages.table = problem.block_table.data_ptr()
            for name, field in self._descales:
                factors = getattr(problem, name)
                field.data, (field.batch_stride, field.head_stride) = factors.data_ptr(), steps(factors)
        machine = self._machine
        return self._assign_counters(problem) if machine.stream or machine.context != self._counts_in else None

    def _assign_counters(self, problem: Problem) -> Tensor | None:
        """The launches of a stream run in turn, and can share theirs. So can those that one capture takes from it.

        A graph needs others than its stream, because it may be replayed on any.
        """
        schedule, context, stream = self._schedule, self._machine.context, self._machine.stream
        capture, self._counts_in = stream and driver.capture_id(stream), 0
        owner, slots = (context, stream, capture), STREAM_SLOTS - (_SLOTS_LEFT_TO_STREAMS if capture else 0)
        slot = _stream_slots[owner] if owner in _stream_slots or len(_stream_slots) < slots else STREAM_SLOTS
        if slot < STREAM_SLOTS and stream != PER_THREAD_STREAM:
            schedule.own_counters, schedule.stream_slot, self._counts_in = 0, slot, 0 if stream else context
            return None
        counters = problem.q.new_zeros(3, dtype=torch.int32)
        schedule.own_counters = counters.data_ptr()
        return counters

    def _point_at_inputs(self, inputs: ScoreInputs) -> None:
        call, (mask, bias, slopes, sinks) = self._call, inputs
        if mask is not None:
            planned = mask.arguments
            call.mask, call.mask_plan = planned.mask, planned.by_keys if self._by_keys else planned.by_queries
            call.mask_batch.table = address(mask.batch_table)
        if bias is not None:
            self._point_at_bias(bias)
        if slopes is not None:
            self._scoring.slopes, self._scoring.slope_stride = slopes.data_ptr(), steps(slopes)[0]
        if sinks is not None:
            self._scoring.sinks = sinks.data_ptr()

    def _point_at_bias(self, bias: Bias) -> None:
        values, batch_stride, head_stride, row_stride, has_keys, table = bias
        geometry = values.shape, batch_stride, head_stride, row_stride, has_keys
        if geometry != self._of_bias or table is not None:
            call, sizes, (entries, _, _, keys) = self._call, self._sizes, values.shape
            batch = sizes.batch if table is None else entries
            layout = Layout(batch, sizes.seq_q, sizes.heads, keys, batch_stride, row_stride, head_stride)
            lay_out_map(self._bias_map, layout, values.itemsize, *self._bias_box)
            call.bias_has_keys, call.bias_batch.table = has_keys, address(table)
            self._schedule.batch_first = batch > 1 and batch_stride == 0 and head_stride != 0
            self._of_bias = geometry if table is None else None
        self._bias_map.point_at(values.data_ptr())


def write_numbers(scoring: Scoring, spec: Spec) -> None:
    options = spec.options
    scoring.drop_below, scoring.keep_factor = dropout.threshold(options.dropout), 1 / (1 - options.dropout)
    scoring.scale, scoring.cap_scale = options.scale, options.scale / options.softcap if options.softcap else 0
    scoring.gain = gain = options.softcap or options.scale
    unit = 1 if variants.prescales(spec) else gain
    scoring.units.unit, scoring.units.exponent = unit, unit * math.log2(math.e)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
