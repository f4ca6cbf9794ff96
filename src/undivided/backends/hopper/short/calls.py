"""Fills `ShortCall`, and launches a short kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from undivided.backends.common import biases
from undivided.backends.common.batches import BatchWriter
from undivided.backends.common.broadcasting import collapse, flat_batch, steps
from undivided.backends.common.layouts import Layout
from undivided.backends.common.plans import Machine
from undivided.backends.common.precision import floats
from undivided.backends.hopper import calls, launch, mask_plans
from undivided.backends.hopper.operands import ALIGNMENT, lay_out_rows
from undivided.backends.hopper.short import tiles
from undivided.backends.hopper.short.arguments import ShortBackwardArguments, ShortForwardArguments
from undivided.backends.hopper.short.configs import WARP, WARP_ROWS, Short, ShortBackward
from undivided.core.problem import Problem, Sizes
from undivided.core.spec import Spec

_TILES_PER_SEGMENT = 4  # of packed sequences. Each further segment that there might be costs a search
_WAVES = 4  # of CTAs, each of which may take several jobs. With fewer, SMs would idle after uneven jobs
_LONGEST_RUN = 4
_WIDEST_UNALIGNED = 128  # keys of a bias that is quicker to read element by element than to copy


class ShortLaunch:
    def __init__(
        self, spec: Spec, machine: Machine, config: Short, arguments: ShortForwardArguments | ShortBackwardArguments
    ) -> None:
        self._spec, self._machine, self._config = spec, machine, config
        self._launch = launch.bound(config, machine, arguments)
        # Each use of a nested struct would make a new object.
        self._call = call = arguments.call
        self._rows, self._scoring, self._jobs = (call.q, call.k, call.v), call.scoring, call.jobs
        self._bias, self._bias_batch = call.bias, call.bias.batch
        self._flags, self._planes = call.flags, call.flags.planes
        self._batch, self._has_fields = BatchWriter(spec, call.batch), bool(spec.given)
        calls.write_numbers(call.scoring, spec)

    def resize(self, problem: Problem, sizes: Sizes, layouts: Sequence[Layout]) -> None:
        """The layouts start with those of Q, K and V."""
        config, jobs, is_backward = self._config, self._jobs, isinstance(self._config, ShortBackward)
        for rows, layout in zip(self._rows, layouts, strict=False):
            lay_out_rows(rows, layout)
        self._batch.resize(sizes)
        warps = tiles.warps(config, -(-max(tiles.lengths_of(problem, sizes)) // WARP_ROWS))
        self._launch.reshape(warps * WARP, config.shared_bytes(warps))
        keys = sizes.seq_k if is_backward else 1  # only the backward has tiles of them
        if self._spec.packed:
            jobs.segment = segment = _TILES_PER_SEGMENT * warps * WARP_ROWS
            jobs.query_marks, jobs.key_marks = (sizes.seq_q - 1) // segment, (keys - 1) // segment
            segments, slots = 1, jobs.query_marks + jobs.key_marks + sizes.sequences + 2
        else:
            jobs.segment = segment = warps * WARP_ROWS
            jobs.segments = segments = -(-max(sizes.seq_q, keys) // segment)
            slots = segments * sizes.sequences
        heads = sizes.kv_heads if is_backward else sizes.heads
        ctas = _WAVES * self._machine.sms * tiles.ctas_per_sm(config, warps)
        # A run's heads share the cost of finding the sequence, but each would load its own bias.
        longest = 1 if is_backward or self._spec.biased else min(slots * heads // ctas, _LONGEST_RUN)
        jobs.run = run = next((n for n in range(longest, 1, -1) if heads % n == 0), 1)
        jobs.runs, jobs.count = heads // run, heads // run * slots
        # With a multiple of this, all jobs of a CTA have the same heads and tile, and so the same shared bias.
        period = heads // run * segments
        self._blocks = min(jobs.count, max(ctas // period, 1) * period)

    def __call__(self, problem: Problem, addresses: Sequence[int]) -> None:
        q, k, v = self._rows
        q.data, k.data, v.data = addresses[:3]
        _copies = self._has_fields and self._point_at(problem)
        self._launch(self._blocks, self._machine.stream)

    def _point_at(self, problem: Problem) -> list[object]:
        """Returns what must stay alive until the launch."""
        spec, scoring, kept = self._spec, self._scoring, list[object]()
        self._batch.point_at(problem)
        if problem.bias is not None and spec.kernel_bias_dtype is not None:
            kept.append(self._point_at_bias(problem.bias, spec.kernel_bias_dtype, problem.batch_shape))
        if problem.mask is not None:
            kept.append(self._point_at_booleans(problem.mask, problem.batch_shape))
        elif spec.masked:
            mask_plans.point_at_forms(self._call.mask, problem.mask_intervals, problem.mask_bits)
        if problem.alibi_slopes is not None:
            kept.append(slopes := floats(problem.alibi_slopes))
            scoring.slopes, scoring.slope_stride = slopes.data_ptr(), steps(slopes)[0]
        if problem.sinks is not None and self._config.sinks:
            kept.append(sinks := floats(problem.sinks))
            scoring.sinks = sinks.data_ptr()
        if problem.seed is not None:
            scoring.seed = problem.seed.data_ptr()
        return kept

    def _point_at_bias(self, bias: Tensor, dtype: torch.dtype, batch_shape: tuple[int, ...] | None) -> object:
        field, table = self._bias, None
        if bias.dtype is not dtype or bias.shape[-1] > _WIDEST_UNALIGNED:
            bias, *_, has_keys, table = biases.readable(bias, dtype, batch_shape)
            bias = bias if has_keys else bias[..., :1]
        elif batch_shape is not None:
            bias, table = flat_batch(collapse(bias.detach()), batch_shape)
        field.batch_stride, field.head_stride, field.query_stride, field.key_stride = batch, head, row, key = steps(
            bias
        )
        field.data, self._bias_batch.table = bias.data_ptr(), calls.address(table)
        field.is_aligned = key == 1 and not (bias.data_ptr() | bias.itemsize * (batch | head | row)) % ALIGNMENT
        return bias, table

    def _point_at_booleans(self, mask: Tensor, batch_shape: tuple[int, ...] | None) -> object:
        flags, planes, table = self._flags, self._planes, None
        if batch_shape is not None:
            mask, table = flat_batch(collapse(mask), batch_shape)
            self._call.mask_batch.table = calls.address(table)
        planes.data = mask.data_ptr()
        planes.batch_stride, planes.head_stride, flags.query_stride, flags.key_stride = steps(mask)
        return mask, table
