"""CUDA's mathematical functions. Triton's interpreter has none of them, and gets PyTorch's in their place."""

import functools
from typing import Any

import torch
import triton.language as tl
from triton.language.extra import libdevice

from undivided.backends.triton.kernels.numbers import INTERPRETED

_IN_PYTORCH = {
    "div_rn": "div",
    "sqrt_rn": "sqrt",
    "rcp_rn": "reciprocal",
    "rint": "round",
    "fast_logf": "log",
    "fast_log2f": "log2",
}


def functions() -> Any:
    return _Interpreted() if INTERPRETED else libdevice


class _Interpreted:
    def __getattr__(self, name: str) -> Any:
        return functools.partial(_apply, getattr(torch, _IN_PYTORCH.get(name, name)))


def _apply(function: Any, *operands: tl.tensor) -> tl.tensor:
    from triton.runtime.interpreter import TensorHandle

    like, _ = tl.broadcast(operands[0], operands[-1])
    values = function(*(torch.from_numpy(x.handle.data.copy()) for x in operands))
    return tl.tensor(TensorHandle(values.numpy(), like.dtype), like.type)
