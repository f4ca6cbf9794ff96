"""Fused, exact attention for PyTorch, with nothing to build."""

from undivided import masks, scores
from undivided.api import attention, attention_varlen, attention_with_cache, explain, merge, quantize_fp8, write_cache
from undivided.backends.scope import use_backends

__version__ = "0.1.0"
__all__ = [
    "attention",
    "attention_varlen",
    "attention_with_cache",
    "explain",
    "masks",
    "merge",
    "quantize_fp8",
    "scores",
    "use_backends",
    "write_cache",
]
