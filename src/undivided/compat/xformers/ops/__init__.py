"""The attention in `xformers.ops`."""

from torch import Tensor

from undivided.compat.xformers import _scope
from undivided.compat.xformers.ops import fmha
from undivided.compat.xformers.ops.fmha import (
    AttentionBias,
    AttentionOp,
    AttentionOpBase,
    LowerTriangularMask,
    MemoryEfficientAttentionCkOp,
    MemoryEfficientAttentionCutlassFwdFlashBwOp,
    MemoryEfficientAttentionCutlassOp,
    MemoryEfficientAttentionFlashAttentionOp,
    MemoryEfficientAttentionSplitKCkOp,
    memory_efficient_attention,
    memory_efficient_attention_backward,
    memory_efficient_attention_forward,
    memory_efficient_attention_forward_requires_grad,
)

__all__ = [
    "AttentionBias", "AttentionOp", "AttentionOpBase", "LowerTriangularMask", "MemoryEfficientAttentionCkOp",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp", "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp", "MemoryEfficientAttentionSplitKCkOp", "fmha",
    "memory_efficient_attention", "memory_efficient_attention_backward", "memory_efficient_attention_forward",
    "memory_efficient_attention_forward_requires_grad", "unbind",
]  # fmt: skip
__getattr__ = _scope.missing("xformers.ops")


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    """`torch.unbind`. Models import it beside the attention, to split a packed QKV."""
    return x.unbind(dim)
