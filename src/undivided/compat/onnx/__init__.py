"""The standard ONNX `Attention` operator on torch tensors.

A model that calls `undivided.attention` exports to that operator without importing this.
"""

from undivided.compat.onnx._operator import attention

__all__ = ["attention"]
