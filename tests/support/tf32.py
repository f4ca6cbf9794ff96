"""PyTorch's setting for TF32, and what it does to plain PyTorch, on any device."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode


@contextlib.contextmanager
def allowing_tf32(allowed=True):
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


class rounding_products(TorchDispatchMode):  # noqa: N801
    """Rounds the operands of float32 products to TF32. cuBLAS may do so under that setting, but need not."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.bmm.default, torch.ops.aten.mm.default) and args[0].dtype == torch.float32:
            args = [torch.where(x.isnan(), x, (x.view(torch.int32) + 0x1000 & -0x2000).view(x.dtype)) for x in args]
        return func(*args, **kwargs or {})
