"""ONNX Runtime's `com.microsoft.MultiHeadAttention` on torch tensors."""

from undivided.compat.onnxruntime._operator import multi_head_attention

__all__ = ["multi_head_attention"]
