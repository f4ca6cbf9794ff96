"""`xformers.ops.fmha`."""

from undivided.compat.xformers import _scope
from undivided.compat.xformers.ops.fmha import _operators, attn_bias
from undivided.compat.xformers.ops.fmha._functions import (
    memory_efficient_attention,
    memory_efficient_attention_backward,
    memory_efficient_attention_forward,
    memory_efficient_attention_forward_requires_grad,
    memory_efficient_attention_partial,
    merge_attentions,
)
from undivided.compat.xformers.ops.fmha._inputs import Inputs
from undivided.compat.xformers.ops.fmha._operators import AttentionOp, AttentionOpBase
from undivided.compat.xformers.ops.fmha.attn_bias import AttentionBias, BlockDiagonalMask, LowerTriangularMask

__all__ = [
    "AttentionBias", "AttentionOp", "AttentionOpBase", "BlockDiagonalMask", "Inputs", "LowerTriangularMask",
    "MemoryEfficientAttentionCkOp", "MemoryEfficientAttentionCutlassFwdFlashBwOp", "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp", "MemoryEfficientAttentionSplitKCkOp", "attn_bias", "cutlass", "flash",
    "flash3", "memory_efficient_attention", "memory_efficient_attention_backward", "memory_efficient_attention_forward",
    "memory_efficient_attention_forward_requires_grad", "memory_efficient_attention_partial", "merge_attentions",
    "triton_splitk",
]  # fmt: skip
__getattr__ = _scope.missing("xformers.ops.fmha")

# Each of xFormers' kernels is replaced by the same pair of operators.
cutlass = flash = flash3 = triton_splitk = _operators
MemoryEfficientAttentionCutlassOp = (_operators.FwOp, _operators.BwOp)
MemoryEfficientAttentionFlashAttentionOp = MemoryEfficientAttentionCutlassOp
MemoryEfficientAttentionCutlassFwdFlashBwOp = MemoryEfficientAttentionCutlassOp
MemoryEfficientAttentionCkOp = MemoryEfficientAttentionCutlassOp
MemoryEfficientAttentionSplitKCkOp = MemoryEfficientAttentionCutlassOp
