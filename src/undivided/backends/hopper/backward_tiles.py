"""Chooses the backward kernels: the passes, with the widest blocks that fit."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from undivided.backends.common.plans import Machine
from undivided.backends.hopper import backward_schedules, block_tiles, launch, shared_memory
from undivided.backends.hopper.configs import Backward, Config, PrePost, SumParts, round_up
from undivided.backends.hopper.variants import DTYPE_NAMES, bias_bits, block_widths, constants, may_pair, of_pair
from undivided.core.problem import Problem
from undivided.core.spec import Spec

PRE_POST_ROWS = 32  # that a CTA of pre_post.cu takes


class _Buffers(NamedTuple):
    stages: int = 2
    qk_buffers: int = 1
    queue_depth: int = 0


# The best first.
_BUFFERING = [_Buffers(stages=3), _Buffers()]
_FUSED_BUFFERING = [_Buffers(qk_buffers=2), _Buffers()]
_BACKGROUND_BUFFERING = [_Buffers(qk_buffers=2, queue_depth=2), _Buffers(queue_depth=8), _Buffers(queue_depth=4)]


def kernels(spec: Spec, bias_grad: bool, has_few_keys: bool = False) -> list[Config]:
    """All that the backward pass is likely to launch, besides a mask's."""
    loops = apart(spec) if has_few_keys else (*launch.likely(choices(spec)), *ordered(spec))
    around = [pre_post(spec, postprocess) for postprocess in {False, *(config.fused for config in loops)}]
    of_bias = [bias_gradient(spec, bits) for bits in {bias_bits(spec), 32}] if bias_grad else []
    return [*loops, *around, *of_bias, sum_parts(spec)]


def kernels_for(spec: Spec, problem: Problem, machine: Machine) -> list[Config]:
    has_few_keys = backward_schedules.has_few_keys(spec, problem.sizes(), problem.max_seqlen_k, machine)
    return kernels(spec, problem.bias is not None and problem.bias.requires_grad, has_few_keys)


def choices(spec: Spec) -> list[tuple[Backward, ...]]:
    """For `launch.first_with_room`. A score function may need the registers of the background warps, or still more."""
    found = [passes(spec)]
    if spec.score is not None:
        found += [() if spec.options.deterministic else _fused(spec, _FUSED_BUFFERING)]
        found += [apart(spec, widest) for widest in (128, 64, 32)]
    return [*filter(None, dict.fromkeys(found))]


def passes(spec: Spec) -> tuple[Backward, ...]:
    """The fewest passes that together give dQ, dK and dV, at any size."""
    return apart(spec) if spec.options.deterministic else _fused(spec, _fused_buffering(spec)) or apart(spec)


def ordered(spec: Spec) -> tuple[Backward, ...]:
    """The single pass under `deterministic`, if there is one."""
    if not spec.options.deterministic or spec.masked or spec.score is not None or _planner_would_spill(spec):
        return ()
    return _fused(spec, _FUSED_BUFFERING, ordered=True)


def _fused(spec: Spec, buffering: list[_Buffers], ordered: bool = False) -> tuple[Backward, ...]:
    """The single pass, if it fits."""
    width = 128 if spec.dim <= 64 else 64
    if spec.dim > 128 or may_pair(spec) or width not in block_widths(spec):
        return ()
    fitting = _fitting(spec, [width], buffering, by_keys=True, want_dqk=True, want_dv=True, fused=True, ordered=ordered)
    return tuple(itertools.islice(fitting, 1))


def apart(spec: Spec, widest: int = 128) -> tuple[Backward, ...]:
    """A pass by queries for dQ, which then needs no sum in memory, and one or two by keys."""
    of_keys, of_queries = (block_widths(spec, min(widest, block_tiles.widest_block(spec, x))) for x in (False, True))
    fitting = functools.partial(_fitting, spec, of_queries)
    for_dq = next(_fitting(spec, of_keys, want_dqk=True))
    if together := next(fitting(by_keys=True, want_dqk=True, want_dv=True), None):
        return for_dq, together
    return for_dq, next(fitting(by_keys=True, want_dqk=True)), next(fitting(by_keys=True, want_dv=True))


def bias_gradient(spec: Spec, bits: int) -> Backward:
    """In 16 bits a warp stores 32 columns at a time, and a patch is made of whole stores."""
    widths = [width for width in block_widths(spec) if bits == 32 or width % 32 == 0]
    return next(_fitting(spec, widths, dbias_bits=bits))


def pre_post(spec: Spec, postprocess: bool) -> PrePost:
    return PrePost(
        dtype=DTYPE_NAMES[spec.dtype],
        dim=round_up(spec.dim, 64),
        dim_v=round_up(spec.dim_v, 64),
        postprocess=postprocess,
    )


def sum_parts(spec: Spec) -> SumParts:
    return SumParts(dtype=DTYPE_NAMES[spec.dtype])


def _fitting(spec: Spec, widths: list[int], buffering: list[_Buffers] = _BUFFERING, **flags: Any) -> Iterator[Backward]:
    fields: dict[str, Any] = constants(spec) | flags | {"sinks": False}  # sinks are in the saved statistics
    if flags.get("fused") or (flags.get("want_dqk") and not flags.get("by_keys")):  # the pass that gives dQ
        fields["score"] = spec.score
    shapes = [*itertools.product(widths, buffering)]
    if may_pair(spec):
        fields |= of_pair(spec)
        shapes.append((widths[-1], _Buffers(stages=1)))  # beside a bias, the widest heads leave room for no more
    return filter(_fits, (Backward(**fields, **buffers._asdict(), block=width) for width, buffers in shapes))


def _fits(config: Backward) -> bool:
    is_smallest = config.block == 32 and not (config.want_dqk and config.want_dv)
    may_spill = is_smallest and config.keeps_inputs  # a score function's, beside the widest heads
    has_registers = may_spill or config.registers <= _registers_for_results(config)
    return has_registers and shared_memory.size(config) <= shared_memory.LIMIT


def _fused_buffering(spec: Spec) -> list[_Buffers]:
    return _FUSED_BUFFERING if _planner_would_spill(spec) else _BACKGROUND_BUFFERING + _FUSED_BUFFERING


def _planner_would_spill(spec: Spec) -> bool:
    """Beside a fourth warpgroup, which leaves it 24 registers."""
    return spec.packed and (spec.alibi or spec.options.dropout > 0)


def _registers_for_results(config: Backward) -> int:
    """What a consumer can spare without a spill. Options take some, and so does rounding a block for a product."""
    option_count = config.masked + bool(config.bias_bits) + config.softcap + config.alibi + config.dropout
    scales_apart = config.prescale and not (config.bias_bits or config.score)
    has_dear_bias_gradient = config.want_dbias and (config.dropout or config.bias_bits == 32)
    if option_count > 2 or scales_apart or has_dear_bias_gradient or config.paired:
        return 184
    return 208 if config.block <= 48 else 192
