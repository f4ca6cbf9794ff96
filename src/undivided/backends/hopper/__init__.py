"""Our sm_90a kernels: `tiling` chooses them, `source` writes them out, and `outputs` and `gradients` launch them."""

from collections.abc import Iterator

import torch

from undivided import devices, jit
from undivided.backends.hopper.gradients import backward
from undivided.backends.hopper.outputs import forward
from undivided.problem import FP8, Problem

__all__ = ["backward", "forward", "refusals"]

_DTYPES = (torch.bfloat16, torch.float16)
_MOST_ROWS = 2**29  # sums of a few row numbers must fit 32 bits
_MOST_TILES = 2**30


def refusals(problem: Problem) -> Iterator[str]:
    q = problem.q
    gpu = devices.describe(q.device)
    if gpu is None or gpu.rocm or gpu.capability != (9, 0):
        yield f"needs a Hopper GPU (compute capability 9.0), not {gpu.name if gpu else q.device}"
    elif obstacle := jit.obstacle():
        yield obstacle
    if q.dtype not in _DTYPES:
        yield f"takes float16 and bfloat16, not {q.dtype}"
    if problem.block_table is not None:
        yield "takes no paged cache"
    if problem.k.dtype is FP8:
        yield "takes no FP8"
    batch, seq_q, heads, dim = q.shape
    _, seq_k, _, dim_v = problem.v.shape
    if dim % 8 or dim_v % 8 or dim > 256 or dim_v > 256:
        yield f"takes head sizes that are multiples of 8 up to 256, not {dim} and {dim_v}"
    longest = max(seq_q, seq_k)
    packed = 0 if problem.cu_seqlens_q is None else problem.cu_seqlens_q.shape[0]
    if longest > _MOST_ROWS or heads * (batch * (longest // 64 + 1) + packed) > _MOST_TILES:
        yield "takes at most 2^29 rows and 2^30 tiles of 64 rows"
