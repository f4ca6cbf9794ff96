"""PyTorch's `scaled_dot_product_attention`, and a block within which existing models use it."""

from undivided.compat.torch._function import scaled_dot_product_attention
from undivided.compat.torch._override import override_sdpa

__all__ = ["override_sdpa", "scaled_dot_product_attention"]
