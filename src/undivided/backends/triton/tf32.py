"""Follows PyTorch's permission to multiply float32 matrices in TF32, which may change at any time.

A backward pass must find the very scores of its forward pass, and all that it gets from a traced one are tensors. So
the forward leaves a mark in its stats. The host cannot read that, but knows which settings forward passes have met. If
they have met both, it launches the kernels of both, and the wrong ones return at once.
"""

import os

import torch

_IS_FORBIDDEN = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"  # cuBLAS obeys it whatever PyTorch allows
_met: set[bool] = set()


def is_allowed() -> bool:
    """The older settings all write to this one, and unlike them it can be read however it was set."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and not _IS_FORBIDDEN


def for_forward(needs_grad: bool) -> bool:
    allowed = is_allowed()
    if needs_grad:
        _met.add(allowed)
    return allowed


def for_backward() -> tuple[bool, ...]:
    """The settings that its forward pass may have had."""
    return tuple(_met) if len(_met) == 1 else (False, True)
