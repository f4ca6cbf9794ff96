"""Our sm_90a kernels: `*_tiles` choose them, `source` writes them out, and `forward` and `backward` launch them."""

from collections.abc import Iterator
from typing import Any

import torch

from undivided import jit
from undivided.backends.common.batches import fits_32_bits
from undivided.backends.common.expressions import tensors
from undivided.backends.common.plans import KernelPlan
from undivided.backends.hopper import score_code, variants
from undivided.backends.hopper.arguments import SCORE_ARGUMENTS
from undivided.backends.hopper.backward import BackwardPass
from undivided.backends.hopper.configs import GROUP_ROWS
from undivided.backends.hopper.forward import ForwardPass
from undivided.backends.hopper.short import tiles as short_tiles
from undivided.backends.hopper.short.choice import BackwardChoice, ForwardChoice
from undivided.backends.hopper.topk import lists
from undivided.backends.hopper.topk.backward import TopkBackwardPass
from undivided.core import devices
from undivided.core.fp8 import FP8
from undivided.core.problem import Problem, Sizes
from undivided.core.spec import FIRST_RELEASE, INDICES, MASK_BLOCKS, SCORE_FUNCTIONS, TREES, Spec

__all__ = ["FEATURES", "plan", "refusals", "size_refusals"]

FEATURES = FIRST_RELEASE | TREES | SCORE_FUNCTIONS | INDICES | MASK_BLOCKS | {"return_max"}

_DTYPES = (torch.bfloat16, torch.float16, FP8)


def refusals(spec: Spec) -> Iterator[str]:
    if reason := _obstacle(spec.device):
        yield reason
        yield from _plain_refusals(spec)  # lowering a function takes a while, which a call on a CPU is spared
    else:
        yield from kernel_refusals(spec)


def _obstacle(device: torch.device) -> str | None:
    gpu = devices.describe(device)
    if gpu is None or not gpu.is_hopper:
        return f"needs a Hopper GPU (compute capability 9.0), not {gpu.name if gpu else device}"
    return jit.obstacle() if gpu.present else jit.compiler_obstacle()


def kernel_refusals(spec: Spec) -> Iterator[str]:
    """Those that hold on every machine."""
    yield from _plain_refusals(spec)
    if not spec.indexed:
        yield from tensors.refusals(spec, score_code.has_code, SCORE_ARGUMENTS)


def _plain_refusals(spec: Spec) -> Iterator[str]:
    """All but those of a score function."""
    if spec.dtype not in _DTYPES:
        yield f"takes float16, bfloat16 and FP8, not {spec.dtype}"
    dim, dim_v, step = spec.dim, spec.dim_v, 16 if spec.fp8_cache else 8
    if dim % step or dim_v % step:
        yield f"takes head sizes that are multiples of {step}, not {dim} and {dim_v}"
    if dim > 576 or dim_v > 512:
        yield f"takes head sizes up to 576 and 512, not {dim} and {dim_v}"
    elif variants.needs_pair(spec) and max(dim, dim_v) > 512:
        yield f"takes head sizes above 512 ({dim} and {dim_v}) only without gradients, a mask or a bias"
    elif variants.needs_pair(spec) and not variants.may_pair(spec):
        yield f"takes a mask or a bias at head sizes above 256 ({dim} and {dim_v}) only without pages, FP8 or a tree"
    if spec.tree and spec.options.needs_grad:
        yield "takes a tree_mask only without gradients"
    if spec.indexed:
        yield from lists.refusals(spec)


def size_refusals(problem: Problem, sizes: Sizes) -> Iterator[str]:
    if not fits_32_bits(sizes, GROUP_ROWS):
        yield "takes at most 2^29 rows and 2^30 tiles of 64 rows"
    if problem.indices is not None:
        yield from lists.size_refusals(problem, sizes)
    if problem.score_tensors is not None:
        yield from tensors.size_refusals(problem)


class _Plan(KernelPlan):
    """Under `sm_margin` its passes see a GPU of fewer SMs, though enough for one CTA or one pair."""

    def __init__(self, spec: Spec, *passes: Any) -> None:
        super().__init__(spec, *passes)
        if margin := spec.options.sm_margin:
            self._machine.sms = max(self._machine.sms - margin, 2 if variants.may_pair(spec) else 1)
            self._machine.may_start_early = False  # the next kernel's CTAs would wait on the SMs that were left free


def plan(spec: Spec) -> KernelPlan:
    if spec.indexed:
        return _Plan(spec, ForwardPass, TopkBackwardPass)
    if short_tiles.serves(spec):
        return _Plan(spec, ForwardChoice, BackwardChoice)
    return _Plan(spec, ForwardPass, BackwardPass)


def compile_obstacle(capability: tuple[int, int]) -> str | None:
    if not devices.typical(capability).is_hopper:
        return "needs compute capability 9.0, not {}.{}".format(*capability)
    return jit.compiler_obstacle()
