"""Fused, exact attention for PyTorch, with nothing to build."""

from undivided import masks
from undivided.api import attention, attention_varlen, explain
from undivided.dispatch import use_backends
from undivided.merging import merge

__version__ = "0.1.0"
__all__ = ["attention", "attention_varlen", "explain", "masks", "merge", "use_backends"]
