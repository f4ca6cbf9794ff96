"""The operator `undivided::append`, and the one implementation under it."""

from typing import Any

import torch
from torch import Tensor

from undivided import value_checks
from undivided.backends import appends
from undivided.problem import Append, as_promised


def run(job: Append) -> Tensor:
    """Write checked, real tensors. Returns the lengths after it, which are empty under `by_slot`."""
    if job.k.numel() and job.k_cache.numel() and job.capacity:
        if job.k.is_cuda:
            from undivided.backends.hopper import appends as hopper

            if hopper.applies(job):
                return hopper.append(job)
        with torch.no_grad():
            appends.append(job)
    return job.starts.new_empty(0, dtype=torch.int32) if job.by_slot else appends.lengths_after(job)


@torch.library.custom_op(
    "undivided::append",
    mutates_args=("k_cache", "v_cache"),
    schema="(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor starts, Tensor? block_table, "
    "Tensor? descale_k, Tensor? descale_v, bool by_slot) -> Tensor",
)
def operator(*args: Any) -> Tensor:
    job = Append(*as_promised(Append._fields, args))
    value_checks.append(job)
    return run(job)


@operator.register_fake
def _(*args: Any) -> Tensor:
    job = Append(*args)
    return job.starts.new_empty(0 if job.by_slot else job.starts.shape, dtype=torch.int32)
