"""Takes a merge straight to a kernel, if PyTorch has no need to see its operations."""

import torch
from torch import Tensor

from undivided.backends.hopper import merges as hopper
from undivided.backends.hopper.merges import Parts
from undivided.core import torch_internals


def by_kernel(outs: Parts, lses: Parts, heads_first: bool) -> tuple[Tensor, Tensor] | None:
    """The parts are unchecked. None leaves them to the checks, and to PyTorch's operations."""
    if torch.compiler.is_dynamo_compiling() or torch_internals.eager_modes() is None:
        return None
    return hopper.merge(outs, lses, heads_first) if _are_plain(outs) and _are_plain(lses) else None


def _are_plain(parts: Parts) -> bool:
    tensors, records = parts if isinstance(parts, list) else [parts], torch.is_grad_enabled()
    for x in tensors:
        is_special = type(x) is not Tensor or x.is_nested or x.layout is not torch.strided or x.is_neg()
        if is_special or (records and x.requires_grad):
            return False
    return bool(tensors)
