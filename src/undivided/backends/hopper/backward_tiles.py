"""Chooses the backward kernels: the fewest passes, with the widest blocks that fit."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from undivided.backends.hopper import shared_memory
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


def kernels(spec: Spec, bias_grad: bool) -> list[Config]:
    """All that the backward pass may launch, besides a mask's."""
    loops = passes(spec)
    around = [pre_post(spec, postprocess) for postprocess in {False, loops[0].fused}]
    of_bias = [bias_gradient(spec, bits) for bits in {bias_bits(spec), 32}] if bias_grad else []
    return [*loops, *around, *of_bias, sum_parts(spec)]


def kernels_for(spec: Spec, problem: Problem) -> list[Config]:
    return kernels(spec, problem.bias is not None and problem.bias.requires_grad)


def passes(spec: Spec) -> tuple[Backward, ...]:
    """The fewest passes that together give dQ, dK and dV."""
    fitting = functools.partial(_fitting, spec)
    if not spec.options.deterministic and spec.dim <= 128 and not may_pair(spec):
        width = 128 if spec.dim <= 64 else 64
        if fused := next(fitting([width], by_keys=True, want_dqk=True, want_dv=True, fused=True), None):
            return (fused,)
    widths = block_widths(spec)
    for_dq = next(fitting(widths, want_dqk=True))
    if together := next(fitting(widths, by_keys=True, want_dqk=True, want_dv=True), None):
        return for_dq, together
    return for_dq, next(fitting(widths, by_keys=True, want_dqk=True)), next(fitting(widths, by_keys=True, want_dv=True))


def bias_gradient(spec: Spec, bits: int) -> Backward:
    return next(_fitting(spec, block_widths(spec), dbias_bits=bits))


def pre_post(spec: Spec, postprocess: bool) -> PrePost:
    return PrePost(
        dtype=DTYPE_NAMES[spec.dtype],
        dim=round_up(spec.dim, 64),
        dim_v=round_up(spec.dim_v, 64),
        postprocess=postprocess,
    )


def sum_parts(spec: Spec) -> SumParts:
    return SumParts(dtype=DTYPE_NAMES[spec.dtype])


def _fitting(spec: Spec, widths: list[int], **flags: Any) -> Iterator[Backward]:
    fields: dict[str, Any] = constants(spec) | flags | {"sinks": False}  # sinks are in the saved statistics
    buffering = _fused_buffering(spec) if flags.get("fused") else _BUFFERING
    choices = [*itertools.product(widths, buffering)]
    if may_pair(spec):
        fields |= of_pair(spec)
        choices.append((widths[-1], _Buffers(stages=1)))  # beside a bias, the widest heads leave room for no more
    return filter(_fits, (Backward(**fields, **buffers._asdict(), block=width) for width, buffers in choices))


def _fits(config: Backward) -> bool:
    return config.registers <= _registers_for_results(config) and shared_memory.size(config) <= shared_memory.LIMIT


def _fused_buffering(spec: Spec) -> list[_Buffers]:
    # Beside the background warps it has 24 registers.
    planner_would_spill = spec.packed and (spec.alibi or spec.options.dropout)
    return _FUSED_BUFFERING if planner_would_spill else _BACKGROUND_BUFFERING + _FUSED_BUFFERING


def _registers_for_results(config: Backward) -> int:
    """What a consumer can spare without a spill. Options take some, and so does rounding a block for a product."""
    option_count = config.masked + bool(config.bias_bits) + config.softcap + config.alibi + config.dropout
    scales_apart = config.prescale and not config.bias_bits
    has_dear_bias_gradient = config.want_dbias and (config.dropout or config.bias_bits == 32)
    if option_count > 2 or scales_apart or has_dear_bias_gradient or config.paired:
        return 184
    return 208 if config.block <= 48 else 192
